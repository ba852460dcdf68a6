"""The optimizers of a Keras model: which there are, their state, and their settings."""
