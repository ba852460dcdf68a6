"""Hold a value without waiting for its device, and fetch many at once."""
