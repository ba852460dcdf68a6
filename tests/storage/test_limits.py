"""Past a limit, the refusal names the value or the line, and no other row is lost."""

import sys
import tracemalloc

import numpy as np
import pytest

import stepsignal as ss
from helpers import recorded, run_python
from stepsignal.storage.runfile.reader import iter_rows
from stepsignal.support import limits

ROW = '{"step":1,"epoch":0,"phase":"train","time":1.5,"x":%s}\n'
LARGEST = 10**4300 - 1
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")

CAPPED = """
import os, resource
import numpy as np
import stepsignal as ss

def allow(mebibytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + mebibytes * 2**20, -1))

def attempt(function, *arguments):
    try:
        function(*arguments)
    except ValueError as error:
        print(error)
"""


def nested(depth, wrap=lambda inner: [inner], value=1):
    for _ in range(depth):
        value = wrap(value)
    return value


def holding_itself(container, key):
    container[key] = container
    return container


class Count(int):
    pass


PAST_A_LIMIT = {
    "lists": (lambda: nested(70), "30 levels"),
    "just too deep": (lambda: nested(31), "30 levels"),
    "dicts": (lambda: nested(5000, lambda inner: {"a": inner}), "30 levels"),
    "both": (lambda: nested(5000, lambda inner: [{"a": inner}]), "30 levels"),
    "dict in itself": (lambda: holding_itself({}, "a"), "30 levels"),
    "list in itself": (lambda: holding_itself([0], 0), "30 levels"),
    "list later in itself": (lambda: holding_itself([0, 0], 1), "30 levels"),
    "axes": (lambda: np.zeros([1] * 31), "30 levels"),
    "axes in lists": (lambda: nested(20, value=np.zeros([1] * 20)), "30 levels"),
    "integer": (lambda: 10**5000, "4,300 digits"),
    "just too long": (lambda: -LARGEST - 1, "4,300 digits"),
    "subclass": (lambda: Count(10**5000), "4,300 digits"),
    "listed integer": (lambda: [[0.5, 10**5000]], "4,300 digits"),
}


@pytest.mark.parametrize("call", ["record", "add", "report"])
@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_value_is_refused_by_name_and_costs_no_row(call, case, tmp_path):
    make, limit = PAST_A_LIMIT[case]
    with ss.Tracker([ss.JsonLines(tmp_path / "run")]) as tracker:
        tracker.record(odd=1)
        with pytest.raises(ValueError, match=f"cannot record 'odd.*{limit}") as caught:
            getattr(tracker, call)(odd=make())
        tracker.record(odd=2)
    assert len(str(caught.value)) < 300
    assert [(row["step"], row["odd"]) for row in iter_rows(tmp_path / "run")] == [(1, 1), (2, 2)]


@pytest.mark.parametrize("case", ["dict in itself", "list in itself", "integer"])
def test_the_loops_own_state_is_refused_by_name(case):
    tracker = ss.Tracker()
    tracker.state["odd"] = PAST_A_LIMIT[case][0]()
    with pytest.raises(ValueError, match=r"tracker.state\['odd'\].* holds (itself|an integer)"):
        tracker.state_dict()


def test_what_is_at_a_limit_comes_back(tmp_path):
    with ss.Tracker([ss.JsonLines(tmp_path / "run")]) as tracker:
        tracker.record(deep=nested(30), long=-LARGEST, empty=np.zeros((2**24, 0)))
        tracker.record(named=nested(30, lambda inner: {"a": inner}))
    window = ss.read_run(tmp_path / "run")
    assert window["deep"].tolist() == [nested(30)]
    assert window["long"].tolist() == [-LARGEST]
    assert window["empty"].shape == (1, 2**24, 0)
    assert window["named" + "/a" * 30].tolist() == [1]


def test_a_sum_past_the_limit_is_left_out_of_its_row(tmp_path):
    tracker = ss.Tracker([ss.JsonLines(tmp_path / "run")], reduce={"n": "sum"})
    with pytest.raises(ValueError, match="'n' of step 2 is left out.*4,300 digits"), tracker:
        tracker.record(n=1, loss=0.5)
        tracker.add(n=LARGEST)
        tracker.record(n=LARGEST, loss=0.25)
    window = ss.read_run(tmp_path / "run")
    assert (window["loss"].tolist(), window["n"].tolist()) == ([0.5, 0.25], [1])


def test_the_writer_and_the_readers_agree_on_the_longest_line(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(limits, "LINE_BYTES", 20_000)
    monkeypatch.setattr("stepsignal.rows.closed.as_unix_times", lambda times: [1.5] * len(times))
    room = 20_000 - len(ROW % '"","y":1')
    with ss.Tracker([ss.JsonLines(tmp_path / "run")], on_sink_error="warn") as tracker:
        for length in (room, room + 1, 3):
            tracker.record(x="a" * length, y=1)
    window = ss.read_run(tmp_path / "run")
    assert (window.steps_of("x").tolist(), window.steps_of("y").tolist()) == ([1, 3], [1, 2, 3])
    assert "'x' of step 2 is left out" in caplog.text


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("[" * 31 + "]" * 31, "'x' is nested deeper"),
        ("[" * 10**5 + "]" * 10**5, "nested deeper"),
        ('{"real":' * 10**5 + "1" + "}" * 10**5, "nested deeper"),
        ("1" * 10**6, "4,300 digits"),
        ('{"empty":[1000000000000,0]}', "'x' has the shape.*16,777,216 items"),
        ('{"empty":%s}' % ([0] * 70), "'x' is nested deeper"),
        (f'{{"empty":[0,{10**30}]}}', "no value of this format"),
        ('{"empty":[0,-1]}', "no value of this format"),
        (f'{{"real":{10**400},"imag":0}}', "no value of this format"),
        ('{"other":"%s"}' % ("a" * 10**6), "no value of this format"),
    ],
    ids=range(10),
)
def test_a_line_past_a_limit_is_named(value, problem, tmp_path):
    (tmp_path / "run").write_text(ROW % 1 + ROW % value)
    for read in (ss.read_run, lambda path: list(iter_rows(path))):
        with pytest.raises(ValueError, match=f"run, line 2: .*{problem}") as caught:
            read(tmp_path / "run")
        assert len(str(caught.value)) < 400


@needs_linux
def test_a_line_of_gigabytes_is_named_within_little_memory(tmp_path):
    code = f"""
from stepsignal.cli.follow import Follower
allow(400)
for name, rows in ("first", 0), ("third", 2):
    with open(name, "w") as file:
        file.write({ROW % 1!r} * rows + '{{"step":')
        file.truncate(1_500_000_000)
    attempt(ss.Tracker([ss.JsonLines(name)]).begin, "train")
    assert os.path.getsize(name) == 1_500_000_000
attempt(ss.read_run, "third")
attempt(Follower("third", "x").catch_up)
os.remove("first"), os.remove("third")
"""
    result = run_python(CAPPED + code, tmp_path)
    found = [line.rpartition("/")[2].partition(" MiB")[0] for line in result.stdout.splitlines()]
    places = ["first, line 1", *["third, line 3"] * 3]
    assert found == [f"{at}: longer than the limit of 256" for at in places], result.stderr


@needs_linux
def test_a_huge_value_is_left_out_within_little_memory(tmp_path):
    code = """
mask = np.zeros((2**24 + 1, 1), bool)
values = {"text": "a" * (2**28 + 1), "mask": mask, "no": mask[:, :0]}
allow(100)
with ss.Tracker([ss.JsonLines("run")], flush_every=1) as tracker:
    for name, value in values.items():
        attempt(tracker.record, {"loss": 0.5, name: value})
"""
    result = run_python(CAPPED + code, tmp_path)
    named = [line.partition(" is left out")[0] for line in result.stdout.splitlines()]
    assert named == ["'text' of step 1", "'mask' of step 2", "'no' of step 3"], result.stderr
    assert ss.read_run(tmp_path / "run")["loss"].tolist() == [0.5] * 3


class Note(str):
    pass


@pytest.mark.parametrize("form", [str, Note, lambda text: np.array([[text, "b"]])])
def test_one_long_text_does_not_widen_the_others(form, tmp_path):
    values = [form("ok")] * 500 + [form("x" * 20_000)]
    history = ss.History()
    with ss.Tracker([history, ss.JsonLines(tmp_path / "run")]) as tracker:
        for value in values:
            tracker.record(note=value)
    for window in (history.window(), ss.read_run(tmp_path / "run")):
        assert window["note"].nbytes < 10_000
        assert window["note"].tolist() == [np.array(value).tolist() for value in values]


def test_an_array_with_one_long_text_keeps_its_shape(tmp_path):
    notes = np.array([["ok"] * 500, ["ok"] * 499 + ["x" * 20_000]], object)
    with ss.Tracker([ss.JsonLines(tmp_path / "run")]) as tracker:
        tracker.record(notes=notes)
    found = ss.read_run(tmp_path / "run")["notes"]
    assert (found.shape, found.nbytes, found[0].tolist()) == ((1, 2, 500), 8000, notes.tolist())


def test_usual_text_is_numpys_own():
    assert recorded({"note": "a"}, {"note": "better"})["note"].dtype == "U6"


@pytest.mark.parametrize("shape", [(70_000,), (300, 300), (2, 70_000), (1, 2, 40_000)])
@pytest.mark.parametrize("kind", ["float32", "int64", "bool", "complex128"])
def test_a_large_array_is_written_exactly(shape, kind, tmp_path):
    array = np.random.RandomState(0).randint(-3, 9, shape).astype(kind)
    if kind == "float32":
        array /= 7
        array.flat[[5, -2, -1]] = np.nan, np.inf, -np.inf
    with ss.Tracker([ss.JsonLines(tmp_path / "run")]) as tracker:
        tracker.record(first=1, x=array, last=2)
    (row,) = ss.read_run(tmp_path / "run").rows()
    np.testing.assert_array_equal(row["x"], array)
    assert list(row)[4:] == ["first", "x", "last"]


def test_the_text_of_an_array_past_the_line_limit_is_never_made(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 2**22)
    array = np.random.RandomState(0).rand(2048, 1024).astype("float32")  # 40 MB as text
    tracker = ss.Tracker([ss.JsonLines(tmp_path / "run")])
    with pytest.raises(ValueError, match="'x' of step 2 is left out"), tracker:
        tracker.record(loss=1.0)
        tracker.record(loss=2.0, x=array)
        tracemalloc.start()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (ss.read_run(tmp_path / "run")["loss"].tolist(), peak < 2**24) == ([1, 2], True)
