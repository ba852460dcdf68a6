"""Writing and reading by column give what one value and one line at a time do."""

import json
import math
import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from stepsignal.cli.main import main
from stepsignal.cli.rate import StepRate
from stepsignal.storage.runfile import reader
from stepsignal.storage.runfile.format import encode_value

AWKWARD = [2**63, -(2**63) - 1, 2**64, 10**30, 1e19, -0.0, math.nan, -math.inf, 1 + 2j]
AWKWARD += ["NaN", "null", "a,b", "{", "[", "\udc80", "\u2028"]
KINDS = [
    st.floats(),
    st.integers(-(2**63), 2**63),
    st.booleans(),
    st.text(max_size=3),
    st.sampled_from(AWKWARD),
    st.lists(st.floats(), min_size=1, max_size=2).map(np.array),
]
NAMES = st.sampled_from(["loss", "a", "100%", '"', "é{"])


@st.composite
def runs(draw):
    """Stretches of rows in which names and kinds repeat, as they do in training."""
    rows = []
    for _ in range(draw(st.integers(1, 4))):
        kinds = draw(st.dictionaries(NAMES, st.sampled_from(KINDS)))
        rows += draw(st.lists(st.fixed_dictionaries(kinds), min_size=1, max_size=6))
    return rows


def spelled(row):
    """Tells apart whatever the format does: 1, 1.0 and True, or 0.0 and -0.0."""
    return {name: json.dumps(encode_value(value)) for name, value in row.items()}


def read_with_chunks_of(characters, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_CHUNK_CHARACTERS", characters)
        return ss.read_run(path).rows()


@given(runs(), st.integers(1, 12), st.integers(1, 1000))
def test_every_value_comes_back_exactly(tmp_path_factory, rows, flush_every, chunk):
    path, history = tmp_path_factory.mktemp("run") / "run.jsonl", ss.History()
    with ss.Tracker([history, ss.JsonLines(path)], flush_every=flush_every) as tracker:
        for row in rows:
            tracker.record(row)
    times = history.window().times.tolist()
    expected = [
        spelled({"step": step, "epoch": 0, "phase": "train", "time": time, **row})
        for step, (time, row) in enumerate(zip(times, rows), 1)
    ]
    lines = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    assert [{name: json.dumps(one) for name, one in line.items()} for line in lines] == expected
    for found in (
        history.window().rows(),
        reader.iter_rows(path),
        read_with_chunks_of(chunk, path),
    ):
        assert list(map(spelled, found)) == expected


ROW = '{"step":1,"epoch":0,"phase":"train","time":2.5,"loss":0.5}'
PIECES = [
    "null",
    "true",
    "-1",
    "1.0",
    "1e400",
    "NaN",
    str(2**64),
    '"NaN"',
    '"eval"',
    "[1]",
    "{}",
    "",
]
EDITS = [(old, new) for old in ("1", "0", "2.5", "0.5", '"train"') for new in PIECES]
EDITS += [(f'"{name}"', '"x"') for name in ("step", "epoch", "phase", "time", "loss")]
EDITS += [(ROW, other) for other in ("", "[]", "3", '"phase"', ROW + ROW, f"{ROW},{ROW}")]


def outcome(read):
    try:
        return list(map(spelled, read()))
    except reader.RunFileError as error:
        return str(error)


@given(st.lists(st.sampled_from([("", "")] * 60 + EDITS), max_size=6), st.integers(1, 400))
def test_an_edited_file_is_read_or_refused_alike(tmp_path_factory, edits, chunk):
    path = tmp_path_factory.mktemp("run") / "run.jsonl"
    path.write_text("".join(ROW.replace(*edit, 1) + "\n" for edit in edits))
    by_line = outcome(lambda: [one for one in reader.iter_rows(path) if one["phase"] == "train"])
    assert outcome(lambda: read_with_chunks_of(chunk, path)) == by_line


@given(st.lists(st.tuples(st.integers(-1, 3), st.sampled_from([-1, 0, 0.5, 2, 90, 500]))))
def test_the_pace_of_a_column_is_that_of_its_rows(moves):
    steps, times = np.cumsum([(1, 0), *moves], axis=0).T.tolist()
    together, in_turn = StepRate(), StepRate()
    for start in range(0, len(steps), 3):
        together.extend(steps[start : start + 3], times[start : start + 3])
    for step, time in zip(steps, times):
        in_turn.add(step, time)
    assert together.rate == in_turn.rate


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_pipe_reads_like_the_file(tmp_path, capsys, encoding):
    path, pipe, csv = tmp_path / "run.jsonl", tmp_path / "pipe", tmp_path / "run.csv"
    with ss.Tracker([ss.JsonLines(path)]) as tracker:
        for step in range(3000):
            tracker.record({"loss": step / 7, "é": step} if step > 500 else {"loss": 1.0})
    os.mkfifo(pipe)

    def outputs(source, feed):
        feed()
        assert main(["summary", str(source)]) == 0
        feed()
        assert main(["export", str(source), "-o", str(csv)]) == 0
        feed()
        return capsys.readouterr().out, csv.read_bytes(), ss.read_run(source).rows()

    def feed():
        data = path.read_text().encode(encoding)
        threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()

    expected = outputs(path, lambda: None)
    assert outputs(pipe, feed) == expected
    assert "steps 1 to 3000" in expected[0]
    assert {line.count(b",") for line in expected[1].splitlines()} == {5}
