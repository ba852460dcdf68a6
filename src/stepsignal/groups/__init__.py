"""Agreement between the processes that train together."""
