"""Callbacks that observe."""
