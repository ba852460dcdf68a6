import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from helpers import ROOT
from systems import IS_WINDOWS

SAMPLE = ROOT / "tests" / "samples" / "format-1.jsonl"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "run.jsonl"


def write(path, rows, **options):
    history = ss.History()
    with ss.Tracker([ss.JsonLines(path), history], **options) as tracker:
        for row in rows:
            tracker.record(row)
    return history.window()


def strict(line):
    return json.loads(line, parse_constant=lambda name: pytest.fail(f"bare {name}"))


names = st.text(min_size=1).filter(lambda name: name not in ("step", "epoch", "phase", "time"))
values = (
    st.floats() | st.integers() | st.booleans() | st.text() | st.sampled_from(["NaN", "-Infinity"])
)


@given(st.lists(st.dictionaries(st.just("%s") | names, values, max_size=3), max_size=8))
def test_any_rows_come_back_from_strict_json(rows):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.jsonl"
        written = write(path, rows, flush_every=3)
        assert [strict(line)["step"] for line in path.read_text().splitlines()] == [
            *range(1, len(rows) + 1)
        ]
        for found, expected in zip(ss.read_run(path).rows(), written.rows()):
            assert repr(sorted(found.items())) == repr(sorted(expected.items()))


@pytest.mark.parametrize(
    "array",
    [
        np.array([[0.1, np.nan], [np.inf, 1]], np.float32),
        np.array([2**64 - 1, 1], np.uint64),
        np.array(["NaN", "x"]),
        np.array([True, False]),
        np.array([1j, complex(np.inf, 2)]),
        np.zeros((0, 3)),
    ],
)
def test_arrays_come_back(array, path):
    write(path, [{"x": array}])
    strict(path.read_text())
    found = ss.read_run(path)["x"][0]
    assert (found.shape, repr(found.tolist())) == (array.shape, repr(array.tolist()))


def test_format_1_stays_readable():
    window = ss.read_run(SAMPLE)
    assert window.steps.tolist() == [1, 2, 3]
    np.testing.assert_equal(window["loss"], [0.5, math.nan, -math.inf])
    assert window["note"].tolist() == ["é", "NaN"]
    assert window["z"].tolist() == [1 + 2j]
    assert [array.shape for array in window["grid"]] == [(2, 2), (0, 3)]
    assert ss.read_run(SAMPLE, "report").rows() == [
        {"step": 3, "epoch": 0, "phase": "report", "time": 1700000003.0, "eval/tokens": 2**62 + 1}
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_reads_the_same(encoding, tmp_path):
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(SAMPLE.read_text().rstrip().replace("\n", "\r\n\r\n").encode(encoding))
    for phase in ("train", "report"):
        assert repr(ss.read_run(saved, phase).rows()) == repr(ss.read_run(SAMPLE, phase).rows())


@pytest.mark.parametrize(
    "line",
    [b"{oops", b"[1]", b'{"step":1}', b"\xff", b'{"step":1,"epoch":0,"phase":"x","time":1}'],
)
def test_a_damaged_line_is_named(line, path):
    write(path, [{}])
    path.write_bytes(path.read_bytes() + line + b"\n")
    with pytest.raises(ValueError, match=r"run\.jsonl, line 2: "):
        ss.read_run(path)


@pytest.mark.parametrize(("cut", "whole_rows"), [(1, 3), (10, 2)])
def test_a_torn_last_line_is_passed_over_and_then_mended(cut, whole_rows, path):
    write(path, [{"loss": 1.0}] * 3)
    path.write_bytes(path.read_bytes()[:-cut])
    assert len(ss.read_run(path)) == whole_rows
    write(path, [{"loss": 2.0}], start_step=whole_rows)
    assert ss.read_run(path)["loss"].tolist() == [1.0] * whole_rows + [2.0]


def test_replayed_steps_move_the_old_rows_to_a_sibling(path, caplog):
    with ss.Tracker([ss.JsonLines(path)]) as tracker:
        for step in range(1, 3001):
            tracker.record(run="old")
            if step in (10, 12):
                tracker.report(accuracy=step)
    write(path, [{"run": "new"}] * 2, start_step=10)
    assert ss.read_run(path).steps.tolist() == list(range(1, 13))
    assert ss.read_run(path)["run"].tolist() == ["old"] * 10 + ["new"] * 2
    assert ss.read_run(path, "report").steps.tolist() == [10]
    sibling = path.with_name("run.superseded.jsonl")
    assert ss.read_run(sibling).steps.tolist() == list(range(11, 3001))
    assert ss.read_run(sibling, "report").steps.tolist() == [12]
    assert len(caplog.messages) == 1
    assert "moved 2991 rows" in caplog.text


def test_a_rerun_keeps_the_report_it_made_before_its_first_step(path):
    for run in (1, 2):
        with ss.Tracker([ss.JsonLines(path)]) as tracker:
            tracker.report(run=run)
            tracker.record(run=run)
    assert ss.read_run(path, "report")["run"].tolist() == ss.read_run(path)["run"].tolist() == [2]


def test_only_arriving_train_rows_supersede(path):
    write(path, [{}] * 5)
    with ss.Tracker([ss.JsonLines(path)]) as tracker:  # at step 0 until the framework speaks
        tracker.report(accuracy=0.1)
        tracker.begin("train", step=5)
        tracker.record()
    assert ss.read_run(path).steps.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_second_writer_is_refused(path):
    write(path, [{}])
    with ss.Tracker([ss.JsonLines(path)], flush_every=1) as first:
        first.record()  # replaces the file, which must stay locked
        with pytest.raises(RuntimeError, match="another run"):
            write(path, [{}])
        first.record()
    assert len(ss.read_run(path)) == 2


OTHER_FILES = [
    (b"notes, for later", "not valid JSON"),
    (b'{"step":1,"loss":0.5}\n', "'epoch' must be"),
    (b"\x89PNG\r\n", "not UTF-8 text"),
    (bytes(10_000), "not valid JSON"),
    (b"epoch,step,train_loss\r\n0,49,0.5\r\n", "not valid JSON"),
    (json.dumps({"log_history": [{"step": 1}]}, indent=2).encode(), "not valid JSON"),
    (json.dumps([{"main/loss": 0.5, "iteration": 1}]).encode(), "not a JSON object"),
]


@pytest.mark.parametrize(("content", "cause"), OTHER_FILES, ids=range(len(OTHER_FILES)))
def test_some_other_file_is_refused_and_left_alone(content, cause, tmp_path):
    (tmp_path / "other").write_bytes(content)
    for use in (ss.read_run, lambda path: write(path, [{}])):
        with pytest.raises(ValueError, match=f"other, line 1: not a run file.*{cause}"):
            use(tmp_path / "other")
    assert (tmp_path / "other").read_bytes() == content


def test_a_file_in_another_encoding_is_not_continued(tmp_path):
    content = SAMPLE.read_text().encode("utf-16")
    (tmp_path / "run").write_bytes(content)
    with pytest.raises(ValueError, match="UTF-16 text.*save it as UTF-8"):
        write(tmp_path / "run", [{}])
    assert (tmp_path / "run").read_bytes() == content


@pytest.mark.parametrize(("kept", "whole_rows"), [(-30, 1), (None, 2), (5, 0)])
def test_zeros_after_a_power_cut_are_mended(kept, whole_rows, path):
    write(path, [{"loss": 1.0}] * 2)
    path.write_bytes(path.read_bytes()[:kept] + bytes(200_000))
    assert len(ss.read_run(path)) == whole_rows
    write(path, [{"loss": 2.0}], start_step=whole_rows)
    assert ss.read_run(path)["loss"].tolist() == [1.0] * whole_rows + [2.0]


def test_whole_numbers_that_a_tool_gave_a_point_are_read_and_continued(tmp_path):
    rows = [json.loads(line, parse_int=float) for line in SAMPLE.read_text().splitlines()]
    (tmp_path / "run").write_text("".join(json.dumps(row) + "\n" for row in rows))
    window = ss.read_run(tmp_path / "run")
    assert repr([row["step"] for row in window.rows()]) == "[1, 2, 3]"
    assert window["grid"][1].shape == (0, 3)
    write(tmp_path / "run", [{"new": 1}], start_step=2)
    window = ss.read_run(tmp_path / "run")
    assert (window.steps.tolist(), window.steps_of("new").tolist()) == ([1, 2, 3], [3])


def test_a_name_of_another_phase_is_pointed_to():
    with pytest.raises(KeyError, match='eval/tokens.*phase="report"'):
        ss.read_run(SAMPLE)["eval/tokens"]
    with pytest.raises(KeyError, match='phase="train"'):
        ss.read_run(SAMPLE, "report").steps_of("note")


@pytest.mark.parametrize(("fate", "first"), [("replaced", 1), ("removed", 3), ("emptied", 3)])
def test_writing_goes_on_at_the_path(fate, first, tmp_path, caplog):
    if IS_WINDOWS and fate != "emptied":
        pytest.skip("Windows lacks the removal of an open file")
    path = tmp_path / "out" / "run.jsonl"
    with ss.Tracker([ss.JsonLines(path)], flush_every=2) as tracker:
        for _ in tracker.steps(range(6)):
            tracker.record()
            if tracker.step == 3 and fate == "replaced":
                os.replace(shutil.copy(path, tmp_path / "edited"), path)
            elif tracker.step == 3:
                shutil.rmtree(path.parent) if fate == "removed" else path.write_text("")
    assert ss.read_run(path).steps.tolist() == list(range(first, 7))
    assert caplog.text.count("writing goes on") == 1
