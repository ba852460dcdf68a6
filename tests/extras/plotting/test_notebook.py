"""`plot`, `LivePlot` and the displays, in a real notebook that a real browser then shows."""

import base64
import io
import time
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import PIL.Image
import pytest
from nbconvert import HTMLExporter

CELLS = {
    "setup": """
import threading, time, numpy as np, psutil, stepsignal as ss
from stepsignal.testing import FakeDevice

def train(callbacks, losses, seconds=0):
    with ss.Tracker(callbacks, flush_every=5) as tracker:
        for loss in losses:
            tracker.record(loss=loss)
            time.sleep(seconds)

history = ss.History()
with ss.Tracker([history, ss.JsonLines("run.jsonl")]) as tracker:
    for step in range(30):
        tracker.record({"loss": 1 / (1 + step), "<b>$a$</b>": "<i>x</i>"})
    tracker.report(sample=ss.Image(np.eye(8)))
""",
    "last value": "ss.plot(history)",
    "statements": "for log in (False, True):\n    plot = ss.plot('run.jsonl', log=log)",
    "shown again": "plot",
    "history": "history",
    "image": "ss.Image(np.eye(8))",
    "recorded image": "history.window('report')['sample'][0]",
    "live": "train([ss.LivePlot()], [1.0] * 399 + [50.0], seconds=0.01)",
    "same run": "history = ss.History()\ntrain([history], [1.0] * 399 + [50.0])\nss.plot(history)",
    "many calls": """
tracker = ss.Tracker([ss.LivePlot()])
for loss in [1.0] * 399 + [50.0]:
    with tracker:
        tracker.record(loss=loss)
""",
    "two runs": "live = ss.LivePlot()\ntrain([live], [1, 2])\ntrain([live], [2, 1])",
    "wrong name": "train([ss.LivePlot('los')], [1, 2])",
    "no steps": "train([ss.LivePlot()], [])",
    "waits": """
devices = FakeDevice(), FakeDevice()
for device, callbacks in zip(devices, ([ss.History()], [ss.History(), ss.LivePlot()])):
    device.train(ss.Tracker(callbacks), steps=1000)
print([(device.waits, device.transfers) for device in devices])
""",
    "error": "train([ss.LivePlot()], (1 / (7 - step) for step in range(9)))",
    "lost painter": """
def losses():
    yield from [1] * 5
    while not psutil.Process().children():
        time.sleep(0.01)
    psutil.Process().children()[0].kill()
    yield from [2] * 5
train([ss.LivePlot()], losses())
print("trained")
""",
    "leftovers": """
names = [thread.name for thread in threading.enumerate() if thread.name == "stepsignal-plot"]
print(psutil.Process().children(), names)
""",
}


class Client(nbclient.NotebookClient):
    """Also counts each cell's redraws, and notes how long it ran."""

    def process_message(self, message, cell, cell_index):
        cell.metadata.setdefault("began", time.monotonic())
        cell.metadata["seconds"] = time.monotonic() - cell.metadata.began
        is_redraw = message["msg_type"] == "update_display_data"
        cell.metadata["redraws"] = cell.metadata.get("redraws", 0) + is_redraw
        return super().process_message(message, cell, cell_index)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS.values())])
    resources = {"metadata": {"path": tmp_path_factory.mktemp("notebook")}}
    Client(notebook, timeout=120, allow_errors=True, resources=resources).execute()
    return notebook


@pytest.fixture(scope="module")
def cells(notebook):
    return dict(zip(CELLS, notebook.cells))


def pictures(cell):
    found = [output.get("data", {}).get("image/png") for output in cell.outputs]
    return [np.array(PIL.Image.open(io.BytesIO(base64.b64decode(png)))) for png in found if png]


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def test_only_the_cell_that_divides_by_zero_fails(cells):
    errors = [(name, one.get("ename")) for name, cell in cells.items() for one in cell.outputs]
    assert [error for error in errors if error[1]] == [("error", "ZeroDivisionError")]


def test_each_call_of_plot_shows_one_picture(cells):
    for name, count in (("last value", 1), ("statements", 2), ("shown again", 1)):
        assert len(cells[name].outputs) == len(pictures(cells[name])) == count


def test_an_image_shows_its_pixels_enlarged(cells):
    for name in ("image", "recorded image"):
        np.testing.assert_equal(pictures(cells[name]), [np.kron(np.eye(8), np.full((32, 32), 255))])


@pytest.mark.parametrize("name", ["live", "many calls"])
def test_a_live_plot_ends_as_plot_draws_the_run_and_redraws_once_a_second(cells, name):
    cell = cells[name]
    assert len(cell.outputs) == 1
    np.testing.assert_equal(pictures(cell), pictures(cells["same run"]))
    assert (2 if name == "live" else 1) <= cell.metadata.redraws <= cell.metadata.seconds + 1


def test_a_live_plot_adds_no_wait_for_the_device(cells):
    assert printed(cells["waits"]) == "[(10, 1000), (10, 1000)]\n"


def test_each_run_gets_its_figure_also_if_it_fails(cells):
    assert (len(pictures(cells["two runs"])), len(pictures(cells["error"]))) == (2, 1)


def test_a_live_plot_that_cannot_draw_says_why_and_training_continues(cells):
    assert "choose names= among ['loss']" in cells["wrong name"].outputs[0].data["text/plain"]
    assert cells["no steps"].outputs[0].data["text/plain"] == "no steps were taken"
    assert "LivePlot has stopped drawing" in printed(cells["lost painter"])
    assert "trained" in printed(cells["lost painter"])


def test_no_process_or_thread_outlives_its_cell(cells):
    assert printed(cells["leftovers"]) == "[] []\n"


def test_a_browser_shows_the_rows_as_text(notebook, browser):
    html, _ = HTMLExporter(template_name="basic").from_notebook_node(notebook)
    Path("notebook.html").write_text(html, encoding="utf-8")
    page = browser.new_page(offline=True)
    page.goto(Path("notebook.html").absolute().as_uri())
    rows = [row.locator("th, td").all_text_contents() for row in page.locator("tr").all()]
    assert rows[0] == ["step", "epoch", "loss", "<b>$a$</b>"]
    assert (rows[2], rows[6]) == (["2", "0", "0.5", "<i>x</i>"], ["..."] * 4)
    assert [row[0] for row in rows[7:]] == ["26", "27", "28", "29", "30", "step", "30"]
    assert page.locator("td img").evaluate("image => image.naturalWidth") == 8
