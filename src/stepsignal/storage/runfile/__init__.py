"""The run file: its format, its one writer, and its readers."""
