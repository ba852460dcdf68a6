"""What `LivePlot` adds to a loop in a real notebook. The steps are pure Python, of about 1 ms."""

import nbclient
import nbformat

from harness import print_ratio

CELL = """
from time import perf_counter
import stepsignal as ss

with ss.Tracker({callbacks}) as tracker:
    start = perf_counter()
    for step in tracker.steps(range(5000)):
        loss = sum(number % 7 for number in range(20_000)) / (1 + step)
        tracker.record(loss=loss, accuracy=-loss, lr=0.1, norm=loss**2)
    seconds = perf_counter() - start
print(seconds)
"""
REPEATS = 15

cells = [CELL.format(callbacks=callbacks) for callbacks in ("[]", "[ss.LivePlot()]")] * REPEATS
notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
nbclient.NotebookClient(notebook, timeout=600).execute()
seconds = [float(cell.outputs[-1].text) for cell in notebook.cells]
print_ratio("with LivePlot / without", seconds[1::2], seconds[::2], at_most=1.05)
