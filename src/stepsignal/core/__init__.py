"""The tracker. Read state.py for what a run is, and tracker.py for the order of events."""
