"""Training in an eager or ``tf.function`` loop: the controls."""
