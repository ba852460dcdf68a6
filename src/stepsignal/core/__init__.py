"""Counts steps, holds their values, closes windows and calls callbacks.

This package stands alone. It imports only `rows`, `arrays` and `support`, and has no code for
models, snapshots, signals or messages between processes. Start reading at recorder.py.
"""
