"""Callbacks that show or store the recorded values, and never change training."""
