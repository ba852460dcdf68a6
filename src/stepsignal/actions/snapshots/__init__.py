"""Snapshots: their names, their folders, and the actions that save and load them."""
