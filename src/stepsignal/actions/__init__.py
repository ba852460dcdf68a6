"""Callbacks that steer training: they save, load or change the model, or stop the run.

Begin with action.py, the base of those that reach the model through `Controls`. Then snapshot.py
and resume.py each open with the course of one save or one resume. A snapshot is a checkpoint.
"""
