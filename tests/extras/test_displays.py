"""The progress bar in a real terminal and a real notebook kernel."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios

import nbclient
import nbformat
import pyte

SCRIPT = """
import stepsignal as ss
with ss.Tracker([ss.ProgressBar(), *{more}], start_step=10) as tracker:
    for _ in tracker.epochs(2):
        for _ in tracker.steps(range(20)):
            tracker.record(loss=0.25)
        with tracker.run("eval"):
            tracker.record(loss=9.0)
"""


def test_a_terminal_shows_one_bar_below_the_log_lines():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    script = SCRIPT.format(more="[ss.Log((1, 'epoch'))]")
    subprocess.run([sys.executable, "-c", script], stderr=theirs, check=True)
    os.close(theirs)
    screen = pyte.Screen(100, 24)
    stream = pyte.ByteStream(screen)
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        for data in iter(lambda: terminal.read(4096), b""):
            stream.feed(data)
    first, second, bar = filter(None, map(str.strip, screen.display))
    assert (first, second) == ("step 30, epoch 1: loss=0.25", "step 50, epoch 2: loss=0.25")
    assert re.fullmatch(r"train: 100%\|.*\| 50/50 \[\S+<\S+, .*step/s, loss=0.25\]", bar)


def test_a_notebook_shows_one_widget_and_no_text():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SCRIPT.format(more=[]))])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    (output,) = notebook.cells[0].outputs
    assert "application/vnd.jupyter.widget-view+json" in output.data
    assert re.search(r"50/50.*loss=0.25", str(notebook.metadata.widgets))
