"""`ss.plot` and the command: what is read, ranked, left out and marked."""

import base64
import io
import json
import math
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import stepsignal as ss
from helpers import ROOT, DictControls, run_python
from plotted_runs import EVENTS, data_of_page, write_eventful_run, write_run
from stepsignal.cli.main import main


def page(*arguments, status=0):
    assert main(["plot", *arguments, "-o", "runs.html"]) == status
    return data_of_page("runs.html")


def curves(plot):
    return {
        axes.get_title("left"): [line.get_xydata().tolist() for line in axes.lines]
        for axes in plot.figure.axes
    }


def events(data):
    return [(event["places"][0], event["text"]) for event in data["runs"][0]["events"]]


def test_a_file_a_folder_a_history_and_a_window_give_the_same_curves():
    history = ss.History()
    with ss.Tracker([history, ss.JsonLines("a/run.jsonl")]) as tracker:
        for loss in (4, 2.5, 1):
            tracker.record(loss=loss, vector=np.ones(2))
        with tracker.run("eval"):
            tracker.record(loss=7.0)
            tracker.record(loss=9.0)
        tracker.report({"eval/loss": 8})
    expected = {"loss": [[[1, 4], [2, 2.5], [3, 1]]], "eval/loss": [[[3, 8]]]}
    for source in ("a", Path("a/run.jsonl"), ["a"], Path().glob("a"), history):
        assert curves(ss.plot(source)) == expected
    for window in (history.window(), ss.read_run("a")):
        assert curves(ss.plot(window)) == {"loss": expected["loss"]}
    assert curves(ss.plot(history.window("eval"))) == {"loss": [[[1, 7], [2, 9]]]}
    both = ss.plot({"mine": history}, "a", names="loss")
    assert both.figure.legends[0].texts[0].get_text() == "mine"
    assert curves(both) == {"loss": expected["loss"] * 2}


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([], {}, "nothing to draw"),
        ([[1.0, 2.0]], {}, "got a float"),
        ([ss.History()], {}, "no training rows"),
        ([{"mine": "a"}], {}, "'mine' is a str"),
        (["none"], {}, "none: No such file"),
        (["a"], {"names": "los"}, r"choose names= among \['loss'\]"),
        (["a"], {"names": [3]}, "name of a value"),
        (["a"], {"x": "tokens"}, "no number named 'tokens'"),
        (["a"], {"by": "accuracy"}, 'mode="max"'),
        (["a"], {"by": "accuracy", "mode": "max"}, "no number named 'accuracy'"),
        (["a"], {"mode": "max"}, "name that score"),
        (["a"], {"smooth": 0.9}, "smooth"),
    ],
)
def test_bad_input_is_refused_with_its_cause(sources, options, message):
    write_run("a", [1])
    with pytest.raises((TypeError, ValueError), match=message):
        ss.plot(*sources, **options)


def test_an_unknown_kind_of_output_is_refused_before_any_run_is_read(capsys):
    assert main(["plot", "none", "-o", "runs.htlm"]) == 1
    assert "choose a .html, .png" in capsys.readouterr().err


def test_the_page_without_plotly_names_the_extra(tmp_path):
    code = "import sys; sys.modules['plotly'] = None; from stepsignal.cli.main import main;"
    result = run_python(code + "main(['plot', '.', '-o', 'a.html'])", tmp_path)
    assert 'pip install ".[plot]"' in result.stderr


@pytest.mark.parametrize("seed", range(3))
def test_each_kept_point_of_a_long_run_is_a_row_and_the_spikes_are_among_them(seed):
    draw, rows, tokens = random.Random(seed), [], 0
    for _ in range(20_000):
        tokens += draw.randrange(1, 9)
        rows.append({"loss": draw.randrange(100), "tokens": tokens})
    spike, dip, hole = draw.sample(range(20_000), 3)
    rows[spike]["loss"], rows[dip]["loss"], rows[hole]["loss"] = 10**6, -5, math.nan
    write_run("a", rows)
    data = page("a", "--x", "tokens", "--name", "loss")
    (curve,) = data["panels"][0]["curves"]
    axis = data["runs"][0]["axes"][data["options"]["axis"]]
    steps, places = curve["places"][0], curve["places"][axis]
    assert len(steps) < 8010
    assert {spike + 1, dip + 1, hole + 1, 1, 20_000} <= set(steps)
    assert curve["values"] == [None if at == hole + 1 else rows[at - 1]["loss"] for at in steps]
    assert places == [rows[step - 1]["tokens"] for step in steps]
    assert data["columns"][:2] == [["lowest loss", ["-5"]], ["at step", [str(dip + 1)]]]


def test_rounding_keeps_a_small_change_of_a_large_value():
    write_run("a", [1e9 + 0.25, 1e9 + 0.5, 10**400, True])
    close = [0, *(1e6 + step / 100 for step in range(9))]
    write_run("b", close)
    assert page("a")["panels"][0]["curves"][0]["values"][2:] == [None, 1]
    assert page("b")["panels"][0]["curves"][0]["values"] == close


def test_runs_are_ranked_by_a_validation_and_never_by_a_test():
    for name, loss, scores in (("a", 1, (5, 0, 9)), ("b", 2, (4, 9, 1)), ("c", 0, ())):
        names = ("val_loss", "test/loss", "accuracy")
        write_run(f"runs/{name}", [loss], reports=[dict(zip(names, scores))] if scores else [])

    def ranking(*options):
        data = page("runs", *options)
        return data["columns"][0][0], "".join(run["name"] for run in data["runs"])

    assert ranking() == ("lowest val_loss", "bac")
    assert ranking("--by", "loss") == ("lowest loss", "cab")
    assert ranking("--by", "accuracy", "--mode", "max") == ("highest accuracy", "abc")


@pytest.mark.parametrize(
    "names",
    [
        ["val_loss", "test_loss"],
        ["val/loss", "train/loss", "val/aux_loss", "val/error"],
        ["wer", "epoch/loss"],
        ["loss", "train_loss", "test/loss"],
        ["eval/loss", *(f"eval/accuracy_{number}" for number in range(250))],
    ],
)
def test_the_first_of_these_reported_names_ranks_the_runs(names):
    write_run("a", [1], reports=[{name: 2} for name in reversed(names)][-99:])
    write_run("b", [1], reports=[dict.fromkeys(reversed(names), 2)])
    for run in "ab":
        assert page(run)["columns"][0][0] == f"lowest {names[0]}"


@pytest.mark.parametrize("seed", range(4))
def test_the_ranking_is_that_of_compare(seed, capsys):
    draw = random.Random(seed)
    for number in range(6):
        for _ in range(2):  # the second run supersedes the first
            rows = [{"loss/total": draw.random()} for _ in range(5)]
            reports = [{"loss/total": draw.random() / 2} for _ in range(draw.randrange(3))]
            write_run(f"runs/{number}", rows, {"number": number}, reports)
    paths = sorted(map(str, Path("runs").glob("*/*.jsonl")))
    assert main(["compare", *paths, "--by", "loss/total", "--json"]) == 0
    expected = [str(run["config"]["number"]) for run in json.loads(capsys.readouterr().out)]
    for options in ([], ["--by", "loss/total"]):
        data = page(*paths, *options)
        assert dict(data["columns"])["number"] == [*expected, *"------"]
        assert "loss/total" not in data["axes"]


def test_the_best_runs_are_found_although_the_first_ones_suggest_another_score(monkeypatch):
    monkeypatch.setattr("stepsignal.plotting.sweep.MOST_RUNS", 2)
    for number in range(9):
        early = {"eval/loss": -number} if number < 4 else {}  # in the end, too few runs have it
        write_run(f"runs/{number}", [1], reports=[{"error": number, **early}])
    data = page("runs")
    assert data["columns"][0] == ["lowest error", [*"012345678"]]


def test_names_choose_among_texts_too_and_may_be_a_rows_position():
    write_run("a", [{"loss": 1, "prompt": "private", "answer": "x" * 20_005}])
    data = page("a", "--name", "answer", "--name", "epoch")
    ((slide,),) = (gallery["slides"] for gallery in data["galleries"])
    assert slide["text"] == "x" * 20_000 + "... (5 more characters)"
    assert [(one["name"], one["curves"][0]["values"]) for one in data["panels"]] == [("epoch", [0])]
    assert (data["notes"], page("a", "--name", "loss")["galleries"]) == ([], [])


def test_of_too_many_runs_the_best_are_shown_and_the_rest_are_counted():
    losses = random.Random(0).sample(range(70), 70)
    for loss in losses:
        write_run(f"runs/{losses.index(loss)}", [99, loss], {"seed": loss})
    data = page("runs")
    assert data["columns"][0] == ["lowest loss", [*map(str, range(50))]]
    assert data["notes"] == ["These are the 50 runs with the lowest loss. 20 runs are left out."]
    plot = ss.plot("runs")
    assert [line[1][1] for line in curves(plot)["loss"]] == [one for one in losses if one < 30]
    assert "40 runs are left out" in plot.figure.texts[0].get_text()
    assert main(["plot", "runs", "-o", "runs.png"]) == 0
    with PIL.Image.open("runs.png") as picture:
        assert max(picture.size) < 1100


def test_of_too_many_names_the_loss_and_the_scores_stay():
    row = {**{f"grad/{layer}": 1.0 for layer in range(500)}, "lr": 0.1, "loss": 2.0}
    write_run("a", [row], reports=[{"eval/accuracy": 0.5}])
    data = page("a")
    assert [panel["name"] for panel in data["panels"][:3]] == ["loss", "eval/accuracy", "lr"]
    assert data["notes"] == ["303 names are left out; use --name to choose."]
    assert list(curves(ss.plot("a")))[:3] == ["loss", "eval/accuracy", "lr"]
    assert [panel["name"] for panel in page("a", "--name", "grad/499")["panels"]] == ["grad/499"]


@pytest.mark.parametrize(("paths", "status"), [(["runs"], 0), (["runs/a", "runs/b/run.jsonl"], 1)])
def test_a_damaged_run_is_named_and_the_others_are_drawn(paths, status, capsys):
    for name in "ab":
        write_run(f"runs/{name}", [3, 2])
    with open("runs/b/run.jsonl", "a") as file:
        file.write("oops\n")
    data = page(*paths, status=status)
    assert [run["name"] for run in data["runs"]] == ["a"]
    (problem,) = data["problems"]
    assert "run.jsonl, line 3" in problem
    assert problem in capsys.readouterr().err
    with pytest.warns(UserWarning, match="line 3"):
        assert len(curves(ss.plot(paths))["loss"]) == 1


@pytest.mark.parametrize("paths", [["runs"], ["runs/"], ["runs/a", "runs/b", "runs/c/run.jsonl"]])
@pytest.mark.parametrize("is_absolute", [True, False])
def test_a_page_reveals_no_folder_above_the_runs(paths, is_absolute, tmp_path):
    for name in "abc":
        write_run(f"runs/{name}", [3, 2])
    Path("runs/b/run.jsonl").write_text('{"step": 1, "epoch": 0, "phase": "train", "time": 1}\n?\n')
    next(Path("runs/c").glob("*meta*")).write_text("?")
    data = page(*(os.path.join(Path.cwd() if is_absolute else "", path) for path in paths))
    damaged_rows, damaged_meta = sorted(data["problems"], key=lambda problem: "meta" in problem)
    assert os.path.join("b", "run.jsonl") in damaged_rows
    assert os.path.join("c", "run.jsonl") in damaged_meta
    assert tmp_path.name not in Path("runs.html").read_text(encoding="utf-8")


def test_a_branch_has_a_mark_on_its_curve_and_names_its_parent():
    for name, total, parent in (("a", 3, None), ("b", 6, "runs/a")):
        callbacks = ss.defaults(f"runs/{name}", start_from=parent)
        with ss.Tracker(callbacks, controls=DictControls(w=0), total_steps=total) as tracker:
            for step in tracker.steps():
                tracker.record(loss=9 - step)
    data = page("runs")
    assert dict(data["columns"])["branched from"] == ["a", "-"]
    assert (4, "branched from step 3") in events(data)
    assert dict(page("runs/b")["columns"])["branched from"] == ["another run"]
    assert "branched from" not in dict(page("runs/a")["columns"])
    assert "resumed" in ss.plot("runs/b").figure.texts[0].get_text()


def test_the_marks_are_where_the_run_was_saved_stopped_resumed_and_rolled_back():
    write_eventful_run("a")
    data = page("a")
    assert events(data) == EVENTS
    assert "rollback/to_step" not in [panel["name"] for panel in data["panels"]]
    marks = ss.plot("a", names="loss").figure.axes[0].collections
    assert [mark.get_offsets().tolist() for mark in marks] == [
        [[10, 90], [20, 80], [30, 70], [40, 60]],
        [[25, 75], [47, 53]],
        [[20, 80]],
        [[35, 5000]],
    ]
    write_run("a", [1, 2])  # another run takes the file's place
    assert events(page("a")) == []


def test_a_mark_is_drawn_only_where_its_curve_has_steps():
    with ss.Tracker(ss.defaults("a"), controls=DictControls(w=0), total_steps=9) as tracker:
        for _ in range(6):  # it is saved at steps 0 and 6
            tracker.record(loss=1)
            if tracker.step in (2, 4):
                tracker.report({"eval/loss": 2})
    loss, validation = ss.plot("a", names=["loss", "eval/loss"]).figure.axes
    assert [mark.get_offsets().tolist() for mark in loss.collections] == [[[6, 1]], [[6, 1]]]
    assert not validation.collections
    assert events(page("a"))[-1] == (6, "finished (before the 9 steps that were expected)")


def test_epochs_have_a_fraction_also_where_the_rows_cover_only_part_of_one():
    history = ss.History(last=9)
    with ss.Tracker([history, ss.JsonLines("a/run.jsonl")]) as tracker:
        for _ in tracker.epochs(3):
            for _ in tracker.steps(range(4)):
                tracker.record(loss=1)
                if tracker.step == 11:
                    tracker.request_stop("enough")
            if tracker.step < 11:
                tracker.report({"eval/loss": 2})
    for source, first in (("a", 1), (history, 3)):
        drawn = curves(ss.plot(source, x="epoch"))
        assert drawn["loss"] == [[[step / 4, 1] for step in range(first, 12)]]
        assert drawn["eval/loss"] == [[[1, 2], [2, 2]]]


def test_a_history_that_is_used_again_is_drawn_as_two_runs():
    history = ss.History()
    for loss in (5, 7):
        with ss.Tracker([history]) as tracker:
            tracker.record(loss=loss)
            tracker.record(loss=loss + 1)
            tracker.report(score=-loss)
    assert curves(ss.plot(history)) == {
        "loss": [[[1, 5], [2, 6]], [[1, 7], [2, 8]]],
        "score": [[[2, -5]], [[2, -7]]],
    }


def test_a_second_call_or_a_finished_run_that_is_started_again_is_no_resume():
    tracker = ss.Tracker([ss.JsonLines("a/run.jsonl")])
    for _ in range(2):
        with tracker:
            tracker.record(loss=1)
        callbacks = ss.defaults("b", snapshot=ss.AtEnd())
        with ss.Tracker(callbacks, controls=DictControls(w=0), total_steps=3) as again:
            for _ in again.steps():
                again.record(loss=1)
    assert (events(page("a")), events(page("b"))) == ([], [(3, "saved")])


def test_a_killed_run_keeps_its_last_save_and_its_stop_also_after_a_resume(tmp_path):
    code = f"""
import os, stepsignal as ss
controls = ss.Controls(save=lambda path: open(path, "w").close(), load=lambda path: None)
saver = ss.Snapshot("a/{{step}}", ss.Every(4), background=False)
callbacks = [ss.JsonLines("a/run.jsonl"), ss.Resume("a/{{step}}"), saver]
with ss.Tracker(callbacks, controls=controls, total_steps=7) as tracker:
    is_first = tracker.step == 0
    for step in tracker.steps():
        if is_first and step == 5:
            os.kill(os.getpid(), {int(signal.SIGKILL)})
        tracker.record(loss=1)
"""
    marks = [(4, "saved"), (4, "interrupted (its process is gone)")]
    for expected in (marks, [(4, "resumed"), *marks]):
        run_python(code, tmp_path)
        assert events(page("a")) == expected


def test_a_resume_in_the_same_process_is_marked():
    for total in (2, 4):
        callbacks = ss.defaults("a", snapshot=ss.AtEnd())
        with ss.Tracker(callbacks, controls=DictControls(w=0), total_steps=total) as tracker:
            for _ in tracker.steps():
                tracker.record(loss=1)
    assert events(page("a")) == [(2, "resumed"), (2, "saved"), (4, "saved")]


def test_a_meta_file_with_odd_fields_costs_only_its_marks():
    write_eventful_run("a")
    meta = json.loads(Path("a/run.meta.json").read_text())
    meta["starts"][0].update(snapshots=[None, "x", 10**30, 10], last_step=[1], state={})
    meta["starts"][1].update(snapshots=7, first_step="20", reason=["why"])
    Path("a/run.meta.json").write_text(json.dumps(meta))
    assert [step for step, _ in events(page("a"))] == [10, 35, 47]


def test_a_run_of_the_last_release_is_drawn_and_its_config_is_masked_anew(capsys):
    for name in "ab":
        shutil.copytree(ROOT / "tests/samples/0.2/run", f"runs/{name}")
        path = Path(f"runs/{name}/run.meta.json")
        config = {"lr": name, "auth": f"hunter{name}", "data": f"https://me:hunter{name}@{name}/x"}
        meta = json.loads(path.read_text())
        meta["starts"][1]["pid"] += 1  # the sample's two starts were in one process
        path.write_text(json.dumps({**meta, "config": config}))
    data = page("runs")
    assert dict(data["columns"])["data"] == ["https://***@a/x", "https://***@b/x"]
    assert events(data) == [(3, "resumed")]
    assert main(["compare", "runs", "--by", "loss", "--json"]) == 0
    assert "hunter" not in json.dumps(data) + capsys.readouterr().out


def test_the_page_tells_neither_the_host_nor_the_folders_above_the_runs(tmp_path):
    write_eventful_run("runs/a")
    ss.plot({"a/x": ss.read_run("runs/a"), "b/x": ss.read_run("runs/a")}).save("memory.html")
    data = data_of_page("memory.html")
    assert (data["title"], [run["name"] for run in data["runs"]]) == ("", ["a/x", "b/x"])
    text = json.dumps(page(str(tmp_path / "runs")))
    assert tmp_path.name not in text
    assert '"pid"' not in text


def pixels_of(slide):
    return np.array(PIL.Image.open(io.BytesIO(base64.b64decode(slide["image"].split(",")[1]))))


def test_images_come_from_files_or_memory_and_no_other_file_is_opened():
    history, picture = ss.History(), np.arange(30, dtype=np.uint8).reshape(5, 6)
    PIL.Image.fromarray(picture).save("private.png")
    paths = ["../private.png", "run.media/../../private.png", os.path.abspath("private.png")]
    with ss.Tracker([history, ss.JsonLines("a/run.jsonl")]) as tracker:
        for step, path in enumerate(paths):
            tracker.record(picture=ss.Image(picture + step), path=path)
    ss.plot(history).save("memory.html")
    for data in (page("a"), data_of_page("memory.html")):
        pictures, texts = (
            sorted(one["slides"], key=lambda slide: slide["step"]) for one in data["galleries"]
        )
        np.testing.assert_equal([*map(pixels_of, pictures)], [picture + step for step in range(3)])
        assert [slide["text"] for slide in texts] == paths
    first, second, _ = sorted(Path("a/run.media").iterdir())
    first.unlink()
    second.write_bytes(second.read_bytes()[:50])
    texts = [slide.get("text", "") for slide in page("a")["galleries"][0]["slides"]]
    assert sum(text.endswith("is missing or damaged") for text in texts) == 2


def test_of_too_many_images_each_run_keeps_its_last(monkeypatch):
    monkeypatch.setattr("stepsignal.plotting.slides._BYTES", 20_000)
    noise = np.random.RandomState(0).rand(40, 40)
    for name in "abc":
        write_run(f"runs/{name}", [{"picture": ss.Image(noise)}] * 9)
    data = page("runs")
    kept = sorted((slide["step"], slide["run"]) for slide in data["galleries"][0]["slides"])
    assert kept[:3] + kept[-3:] == [(step, run) for step in (1, 9) for run in range(3)]
    assert data["notes"] == [f"{27 - len(kept)} of the 27 images and texts are left out."]


def test_a_page_is_drawn_from_a_url_and_saved_to_one():
    import fsspec

    url = f"memory://plots-{os.getpid()}"
    write_eventful_run(f"{url}/a")
    write_run(f"{url}/b", [{"loss": 99, "picture": ss.Image(np.zeros((5, 6), np.uint8))}])
    ss.plot(url).save(f"{url}/runs.html")
    fsspec.filesystem("memory").get(f"{url}/runs.html", "runs.html")
    data = data_of_page("runs.html")
    assert set(EVENTS[-3:]) <= set(events(data))  # a snapshot that is pruned may not be uploaded
    assert pixels_of(data["galleries"][0]["slides"][0]).shape == (5, 6)


def test_live_plot_does_nothing_outside_a_notebook(tmp_path):
    code = """
import sys, threading, stepsignal as ss
from stepsignal.testing import FakeDevice
names = set()
note = ss.when(ss.Every(150))(lambda _: names.update(one.name for one in threading.enumerate()))
FakeDevice().train(ss.Tracker([note, ss.LivePlot()]), steps=300)
assert "MainThread" in names and "stepsignal-plot" not in names
assert not {"matplotlib", "plotly", "IPython"} & set(sys.modules)
"""
    result = run_python(code, tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
