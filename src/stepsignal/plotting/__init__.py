"""Draws runs, for the ``stepsignal plot`` command and for notebooks.

Rows from any source go into a `Run` (run.py), which keeps each name as a thinned `Curve`. A `Sweep`
(sweep.py) is the best of several runs. It is drawn as a picture with Matplotlib (picture.py), or as
an interactive page with Plotly (page.py).
"""
