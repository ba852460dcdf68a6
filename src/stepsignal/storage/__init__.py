"""Run files and snapshots on the disk."""
