"""The tracker and its parts. No framework and no file I/O."""
