import csv
import json
import os
import subprocess
import sys

import numpy as np
import pyte
import pytest
from matplotlib.image import imread

import stepsignal as ss
from stepsignal.cli.follow import Follower
from stepsignal.cli.main import main
from systems import lacking_on_windows, needs_terminal

COMMANDS = [
    ["summary"],
    pytest.param(["watch"], marks=pytest.mark.newer_python),
    ["export", "-o", "out.csv"],
    ["plot", "-o", "out.png"],
]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(rows, path="run.jsonl"):
    with open(path, "w") as file:
        for step, row in enumerate(rows, 1):
            fields = {"step": step, "epoch": 0, "phase": "train", "time": step / 4, **row}
            print(json.dumps(fields), file=file)


def test_summary(capsys):
    rows = [{"loss": loss} for loss in ("NaN", 2, 0.5, 9)]
    write([*rows, {"loss": 1, "time": 9000}, {"step": 5, "phase": "report", "note": "ok"}])
    assert main(["summary", "run.jsonl"]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "steps 1 to 5, in 5 rows, 4 steps/s",
        "phase name last lowest highest values",
        "train loss 1 0.5 9 5 (1 NaN)",
        "report note ok - - 1",
    ]


def test_export_gives_late_names_a_column_and_keeps_formulas_as_text():
    write([{"loss": -1.5}, {"loss": [1, 2]}, {"=late": "=1+1", "loss": 'a,\n"b'}])
    assert main(["export", "run.jsonl", "-o", "out.csv"]) == 0
    with open("out.csv", newline="") as file:
        assert [line[4:] for line in csv.reader(file)] == [
            ["loss", "'=late"],
            ["-1.5", ""],
            ["[1, 2]", ""],
            ['a,\n"b', "'=1+1"],
        ]


def test_export_spells_out_control_codes_and_gives_each_name_its_own_header():
    names = ["=a", "'=a", "\x1b[2J", "\\x1b[2J", "it's\u200c\xa0é"]
    write([dict(zip(names, ["\x9b1m\x07", "'ok", "\uff1d1", "\udc80", "a\tb"]))])
    assert main(["export", "run.jsonl", "-o", "out.csv"]) == 0
    with open("out.csv", newline="", encoding="utf-8") as file:
        assert [line[4:] for line in csv.reader(file)] == [
            ["'=a", "''=a", "\\x1b[2J", "\\x1b[2J_", names[-1]],
            ["\\x9b1m\\x07", "'ok", "'\uff1d1", "\\udc80", "a\tb"],
        ]


@pytest.mark.parametrize(
    "command", ["summary", pytest.param("watch", marks=pytest.mark.newer_python)]
)
def test_the_steps_of_a_device_loop_count_only_with_the_time_that_they_took(command, capsys):
    ends = [0.5, 1, 1.5, 9000, 9000.5]  # with a wait for a resume
    write([{"time": end} for end in ends for _ in range(500)])
    assert main([command, "run.jsonl"]) == 0
    assert " 1000 steps/s" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    [["summary"], ["export", "-o", "/dev/stdout"], ["compare", "--by", "loss"]],
    ids=lambda command: command[0],
)
@lacking_on_windows("/dev/stdin")
def test_a_pipe_reads_as_the_file_does(command):
    write([{"loss": 1 / step} for step in range(1, 3000)], "the-file.j")  # as long as /dev/stdin
    with open("the-file.j", "rb") as file:
        piped, direct = (
            subprocess.check_output(
                [sys.executable, "-m", "stepsignal", *command, path], input=data
            )
            for path, data in (("/dev/stdin", file.read()), ("the-file.j", b""))
        )
    assert piped.replace(b"/dev/stdin", b"the-file.j") == direct


def test_an_output_never_replaces_the_run(capsys):
    write([{}])
    assert main(["export", "run.jsonl", "-o", "./run.jsonl"]) == 1
    assert len(ss.read_run("run.jsonl")) == 1


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_damage_and_a_missing_file_are_named(command, capsys):
    write([{"loss": 1}, {"step": "\x1b[2J"}])
    assert main([*command, "run.jsonl"]) == main([*command, "none"]) == 1
    damaged, missing = capsys.readouterr().err.splitlines()
    assert damaged.startswith("stepsignal: run.jsonl, line 2: 'step'")
    assert damaged.isprintable()
    assert missing == "stepsignal: none: No such file or directory"
    assert os.listdir() == ["run.jsonl"]


@pytest.mark.parametrize(
    "command", ["summary", pytest.param("watch", marks=pytest.mark.newer_python)]
)
def test_an_editors_copy_reads_the_same_and_no_control_code_gets_out(command, capsys, tmp_path):
    write([{"loss": 1, "\x1b[2J": "\x9b1m[/red]\x07"}, {"loss": 2}])
    path, outputs = tmp_path / "run.jsonl", []
    for content in (
        path.read_text(),
        "\ufeff" + path.read_text().strip().replace("\n", "\r\n\r\n"),
    ):
        path.write_bytes(content.encode())
        assert main([command, "run.jsonl"]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert "\\x9b1m[/red]\\x07" in outputs[0]
    assert outputs[0].replace("\n", "").isprintable()


def test_a_one_step_spike_shows_in_the_picture():
    write([{"loss": 100 if step == 15_000 else 1} for step in range(30_000)], "_$a$.jsonl")
    assert main(["plot", "_$a$.jsonl", "-o", "out.png"]) == 0
    picture = imread("out.png")
    blue = picture[..., 2] - picture[..., 0] > 0.2
    assert np.max(blue.sum(axis=0)) > 0.6 * len(picture)


def test_plot_lists_the_names_there_are(capsys):
    write([{"cost": 1}])
    assert main(["plot", "run.jsonl", "-o", "out.png"]) == 1
    assert "among ['cost']" in capsys.readouterr().err


def test_a_half_written_line_waits_for_its_end():
    with ss.Tracker([ss.JsonLines("run.jsonl")]), open("run.jsonl", "a") as file:
        follower = Follower("run.jsonl", "loss")
        for part, step in (('{"step":4,"epoch":0,', 0), ('"phase":"train","time":1}\n', 4)):
            print(part, end="", file=file, flush=True)
            follower.catch_up()
            assert follower.step == step
        follower.close()


@needs_terminal
@pytest.mark.newer_python
def test_watch_follows_a_crash_and_a_resume_in_a_terminal():
    screen, (reader, writer) = pyte.Screen(80, 24), os.openpty()
    stream = pyte.ByteStream(screen)

    def wait_for(*texts):
        while not all(text in "\n".join(screen.display) for text in texts):
            stream.feed(os.read(reader, 10_000))  # which fails once the watcher has gone

    def run(start, steps, loss):
        tracker = ss.Tracker([ss.JsonLines("run.jsonl")], start_step=start, total_steps=30)
        tracker.begin("train")
        for _ in range(steps):
            tracker.record(loss=loss)
        tracker.flush()
        return tracker

    first = run(0, 20, 5.0)
    command = ["timeout", "60", sys.executable, "-m", "stepsignal", "watch", "run.jsonl"]
    options = {"stdin": writer, "stdout": writer, "env": {**os.environ, "TERM": "xterm"}}
    with subprocess.Popen([*command, "--interval", "0.05"], **options) as watcher:
        os.close(writer)
        wait_for("step 20 of 30", "ETA", "loss=5", "running", "└")
        first.end(MemoryError())
        wait_for("ended (MemoryError); waiting")
        second = run(10, 5, 2.0)
        wait_for("step 15 of 30", "loss=2")
        second.end()
        wait_for("the run has ended  ")
    assert watcher.returncode == 0


@pytest.mark.newer_python
def test_watch_in_another_process_follows_a_resume_through_a_narrow_encoding():
    def run(start, steps):
        tracker = ss.Tracker([ss.JsonLines("run.jsonl")], start_step=start, total_steps=30)
        tracker.begin("train")
        for _ in range(steps):
            tracker.record(loss=tracker.step)
        return tracker

    run(0, 20).end(MemoryError())
    command = [sys.executable, "-m", "stepsignal", "watch", "run.jsonl", "--interval", "0.05"]
    env = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, encoding="cp1252") as watcher:
        try:
            assert "step 20 of 30" in watcher.stdout.readline()
            run(10, 5).end()
            shown = watcher.communicate(timeout=60)[0]
        finally:
            watcher.kill()
    assert (watcher.returncode, "step 15 of 30" in shown, "\\u" in shown) == (0, True, False)
    assert ss.read_run("run.jsonl").steps.tolist() == list(range(1, 16))
