"""Snapshots: their names, their folders, and their writing."""
