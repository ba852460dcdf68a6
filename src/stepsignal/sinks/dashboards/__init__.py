"""Sinks that write through another project's library."""
