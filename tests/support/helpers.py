"""Shared by the tests of every environment."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import stepsignal as ss
from stepsignal.layers.saves import Saves

ROOT = Path(__file__).resolve().parents[2]


class Stages(ss.Callback):
    """Notes every stage as "phase stage step", and keeps the windows."""

    def __init__(self):
        self.seen, self.windows, self.exit_error = [], [], None

    def _note(self, tracker, stage):
        self.seen.append(f"{tracker.phase} {stage} {tracker.step}")

    def __enter__(self):
        self.seen.append("enter")
        return self

    def __exit__(self, kind, error, traceback):
        self.seen.append("exit")
        self.exit_error = error

    def on_begin(self, tracker):
        self._note(tracker, "begin")

    def on_epoch_begin(self, tracker):
        self._note(tracker, "epoch_begin")

    def on_step_begin(self, tracker):
        self._note(tracker, "step_begin")

    def on_step_end(self, tracker):
        self._note(tracker, "step_end")

    def on_window(self, tracker, window):
        self.windows.append(window)
        self.seen.append(f"{window.phase} window {window.steps.tolist()}")

    def on_epoch_end(self, tracker):
        self._note(tracker, "epoch_end")

    def on_end(self, tracker):
        self._note(tracker, "end")

    def count(self, stage, phase="train"):
        return sum(line.startswith(f"{phase} {stage} ") for line in self.seen)

    @property
    def lengths(self):
        return [len(window) for window in self.windows]


class DictControls(ss.Controls):
    """A model and its optimizer as one dict."""

    def __init__(self, **state):
        self.state = state

    def get(self, name):
        if name not in self.state:
            raise ValueError(f"no setting {name!r} among {list(self.state)}")
        return self.state[name]

    def scale(self, name, factor):
        self.state[name] = self.get(name) * factor

    def save(self, path):
        Path(path).write_text(json.dumps(self.state))

    def load(self, path):
        self.state.update(json.loads(Path(path).read_text()))

    def load_weights(self, path):
        self.state["weight"] = json.loads(Path(path).read_text())["weight"]


def settle(tracker):
    """Wait until the snapshot that is being written is whole, to look at its files mid-run."""
    Saves.of(tracker).settle(tracker)


def remote_array_type():
    """A new class of arrays, the function that registers it, and the size of each fetch."""

    class Remote:
        def __init__(self, data):
            self.data, self.shape, self.dtype = data, data.shape, data.dtype

    def fetch(arrays):
        fetched.append(len(arrays))
        return [array.data for array in arrays]

    def register():
        ss.register_array_type(Remote, copy=lambda array: Remote(array.data.copy()), fetch=fetch)

    fetched = []
    return Remote, register, fetched


def firings(trigger, **options):
    """Return a callback, and the list of steps at which it has fired."""
    steps = []
    return ss.when(trigger, **options)(lambda tracker: steps.append(tracker.step)), steps


def recorded(*rows, **options):
    """Record each mapping as a step, and return the window of them all."""
    history = ss.History()
    with ss.Tracker([history], **options) as tracker:
        for row in rows:
            tracker.record(row)
    return history.window()


def timeless(window):
    return [{name: value for name, value in row.items() if name != "time"} for row in window.rows()]


def contents(folder):
    """Every file and folder below it, with each file's bytes."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def run_python(code, cwd, *arguments, timeout=180):
    script = Path(cwd) / "script.py"
    script.write_text(textwrap.dedent(code))
    return run_script(script, cwd, *arguments, timeout=timeout)


def run_script(script, cwd, *arguments, timeout=300):
    command = [sys.executable, str(script), *map(str, arguments)]
    return subprocess.run(
        command, cwd=os.fspath(cwd), capture_output=True, text=True, timeout=timeout
    )


def check_demo(framework, folder):
    """Run it twice in one process, which saves importing the framework again."""
    path = folder / "runs" / f"digits-{framework}" / "run.jsonl"
    code = f"""
    import pathlib, runpy, sys

    sys.path.insert(0, {str(ROOT / "examples")!r})
    for _ in range(2):
        if {framework == "tensorflow"} and "tensorflow" in sys.modules:
            sys.modules["tensorflow"].compat.v1.reset_default_graph()
        runpy.run_module("digits_{framework}", run_name="__main__")
        print("size", pathlib.Path({str(path)!r}).stat().st_size)
    """
    result = run_python(code, folder, timeout=300)
    assert result.returncode == 0, result.stderr
    first, second = (line for line in result.stdout.splitlines() if line.startswith("size"))
    assert (first, "had already finished at step 675" in result.stderr) == (second, True)
    assert ss.read_run(path).steps.tolist() == list(range(1, 15 * 45 + 1))
    accuracy = ss.read_run(path, "report")["eval/accuracy"]
    assert len(accuracy) == 15
    assert accuracy[-1] > 0.9
    spike, alarms = firings(ss.Spike())
    with ss.Tracker([spike]) as tracker:
        tracker.record_loop(15 * 45, each={"loss": ss.read_run(path)["loss"]})
    assert alarms == []


def check_device(capsys, monkeypatch, *flags):
    """Run the hardware check with a short benchmark. Return its status, and its table by title."""
    from stepsignal.testing.check import command, cost

    monkeypatch.setattr(cost, "CASE_SECONDS", 0)
    monkeypatch.setattr(cost, "ROUNDS", 2)
    status = command.main(flags)
    return status, dict(
        line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines()[2:]
    )


def check_passes_on(framework, capsys, monkeypatch):
    status, table = check_device(capsys, monkeypatch, "--framework", framework)
    assert (status, list(table.values()).count("pass")) == (0, 4), table


def sections_of(name):
    """Return the text of a page by its headings of the second level. Its beginning is under ""."""
    first, *others = (ROOT / name).read_text(encoding="utf-8").split("\n## ")
    return {"": first, **dict(section.split("\n", 1) for section in others)}


def check_page(name, folder, *headings, **steps):
    """Run the Python blocks of a page, or of some of its sections, as one program.

    Blocks fenced as `py` are only sketches. ``steps`` gives the length of each run that the program
    must have recorded and saved in the folder `runs`.
    """
    sections = sections_of(name)
    blocks = "\n".join(sections[one] for one in headings or sections).split("```python\n")[1:]
    assert blocks, f"{name} has no example"
    result = run_python("\n".join(block.split("```")[0] for block in blocks), folder)
    assert result.returncode == 0, result.stderr
    for run, count in steps.items():
        assert ss.read_run(folder / "runs" / run).steps_of("loss").tolist() == [
            *range(1, count + 1)
        ]
        assert (folder / "runs" / run / "snapshots" / str(count) / "snapshot.json").is_file()


def check_length_limit(path, exact=True):
    """The curriculum examples admit a length of 2 + step // 10."""
    longest = ss.read_run(path)["longest"].reshape(10, 10).max(axis=1).tolist()
    assert all(length <= limit for length, limit in zip(longest, range(2, 12)))
    assert longest == list(range(2, 12)) if exact else min(longest[5:]) >= 7 < longest[-1]
