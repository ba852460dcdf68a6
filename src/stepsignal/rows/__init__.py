"""Values on their way from `record` to a window."""
