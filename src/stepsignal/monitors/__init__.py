"""The built-in monitors. They use the public API alone."""
