"""Snapshots (checkpoints): how they are named, written, found and pruned."""
