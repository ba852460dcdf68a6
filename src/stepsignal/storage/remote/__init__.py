"""What run files and snapshots at a URL both need: the calls to the store, a lock, and retries."""
