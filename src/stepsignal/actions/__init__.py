"""Callbacks that steer."""
