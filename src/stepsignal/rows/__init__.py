"""Carries values from `record` to the window in which callbacks receive them."""
