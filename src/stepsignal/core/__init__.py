"""Counts steps, holds their values, closes windows and calls callbacks.

This package stands alone. It imports only `rows`, `arrays` and `support`, and it knows nothing of
models, snapshots, signals or other processes. Start reading at recorder.py.
"""
