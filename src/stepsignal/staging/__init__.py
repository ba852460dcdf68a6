"""Copies a model's state into host memory, so that it can be written while training continues."""
