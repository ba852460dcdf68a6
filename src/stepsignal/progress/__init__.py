"""Callbacks and helpers that tell others where training is."""
