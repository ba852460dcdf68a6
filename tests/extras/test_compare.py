"""`compare`, and how the commands find and name many runs."""

import json
import math
import os
import shutil
import subprocess
import sys
from os.path import normpath
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import stepsignal as ss
from helpers import ROOT, run_script
from stepsignal.cli.main import main
from stepsignal.plotting.labels import legend_labels
from stepsignal.storage.runfile.finding import find_runs
from systems import IS_WINDOWS, needs_terminal


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(path, losses, stop=None, name="loss", **config):
    with ss.Tracker([ss.JsonLines(path)], config=config or None) as tracker:
        for loss in losses:
            tracker.record({name: loss})
        if stop:
            tracker.request_stop(stop)


def ranking(capsys, *arguments):
    assert main(["compare", *arguments, "--json"]) == 0
    out, err = capsys.readouterr()
    return json.loads(out, parse_constant=pytest.fail), err.splitlines()


@pytest.fixture
def plot(monkeypatch):
    """Runs the command, and gives the figure that it saved."""
    figures, save = [], Figure.savefig

    def keep(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    def run(*arguments):
        assert main(["plot", *arguments, "-o", "out.svg"]) == 0
        return figures[-1]

    monkeypatch.setattr(Figure, "savefig", keep)
    return run


def points(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def test_the_table_has_the_best_its_step_what_differs_and_the_end(capsys):
    train("runs/a.jsonl", [3, 2, 2, 5], optimizer={"lr": 0.1, "kind": "sgd"})
    train("runs/b.jsonl", [4, 3, 1], "enough", optimizer={"lr": 1e-5, "kind": "sgd"}, 模型="大")
    assert main(["compare", "runs", "--by", "loss"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "#  min loss  step  run           optimizer.lr  模型  status",
        f"1  1         3     runs{os.sep}b.jsonl  1e-05         大    finished (enough)",
        f"2  2         2     runs{os.sep}a.jsonl  0.1           -     finished",
    ]
    assert ranking(capsys, "runs", "--by", "loss", "--mode", "max")[0][0] == {
        "path": normpath("runs/a.jsonl"),
        "best": 5,
        "step": 4,
        "status": "finished",
        "config": {"optimizer": {"lr": 0.1, "kind": "sgd"}},
    }


@pytest.mark.parametrize(("mode", "choose"), [("min", np.nanargmin), ("max", np.nanargmax)])
def test_the_best_of_a_long_run_is_its_first_finite_extreme(mode, choose, capsys):
    losses = np.random.RandomState(0).randint(0, 2000, 9000) / 8
    losses[[0, 4000]] = math.nan
    train("run.jsonl", [*losses, math.inf, -math.inf, "text", np.zeros(2)], limit=math.inf)
    (run,), _ = ranking(capsys, "run.jsonl", "--by", "loss", "--mode", mode)
    assert (run["best"], run["step"]) == (losses[choose(losses)], choose(losses) + 1)


def test_runs_that_cannot_be_ranked_are_named_and_the_rest_ranked(capsys):
    for name, loss in (("damaged", 0), ("diverged", math.nan), ("good", 2), ("no-meta", 1)):
        train(f"runs/{name}.jsonl", [loss], lr=0.1)
    with ss.Tracker([ss.JsonLines("runs/other.jsonl")]) as tracker:
        tracker.record(cost=0, note="no number")
    with open("runs/damaged.jsonl", "a") as file:
        file.write("oops\n")
    Path("runs/no-meta.meta.json").write_text("{")
    runs, problems = ranking(capsys, "runs", "gone", "--by", "loss")
    assert [(run["path"], run["status"], run["config"]) for run in runs] == [
        (normpath("runs/no-meta.jsonl"), "unknown", {}),
        (normpath("runs/good.jsonl"), "finished", {"lr": 0.1}),
    ]
    causes = ["damaged.jsonl, line 2", "diverged.jsonl has no finite", "['cost']", "gone: No such"]
    assert len(problems) == 5
    assert all(cause in line for cause, line in zip([*causes, "no-meta.meta.json"], problems))
    assert main(["compare", "runs", "--by", "typo"]) == 1


def test_a_search_passes_over_what_is_no_run_and_keeps_what_is_damaged():
    for path in ("2", "2", "10", "wiped", "snapshots/5/in", ".ipynb_checkpoints/copy"):
        train(f"runs/{path}.jsonl", [1])
    assert Path("runs/2.superseded.jsonl").exists()
    Path("runs/snapshots/5/snapshot.json").write_text("{}")
    Path("runs/data.jsonl").write_text('{"text": "\\"phase\\": a", "step": 1}\n' * 9)
    Path("runs/wiped.jsonl").write_text("oops\n")
    Path("runs/bad-start.jsonl").write_text("oops\n" + Path("runs/2.jsonl").read_text())
    Path("runs/zeros.jsonl").write_bytes(bytes(500))
    if not IS_WINDOWS:
        os.mkfifo("runs/pipe.jsonl")
        os.symlink("nowhere", "runs/link.jsonl")
    found = [Path(run).stem for run in find_runs(["runs", "./runs/2.jsonl"])]
    assert found == ["2", "10", "bad-start", *["link"] * (not IS_WINDOWS), "wiped", "zeros"]
    with pytest.raises(ValueError, match="runs/snapshots holds no run file"):
        find_runs(["runs/snapshots"])


@pytest.mark.parametrize("end", [".jsonl", ".json", ""])
def test_rows_that_were_replaced_do_not_rank_beside_their_run(end, capsys):
    train(f"run{end}", [1])
    train(f"run{end}", [2])
    runs, _ = ranking(capsys, f"run{end}", f"run.superseded{end}", "--by", "loss")
    assert [run["best"] for run in runs] == [2]


def test_text_stays_text_and_close_values_stay_apart(capsys):
    name = "\x1b[2J"
    train(
        "\x9b.jsonl" if IS_WINDOWS else f"{name}.jsonl",
        [0.1234561],
        name,
        name,
        **{name: "\x9b1m", "seed": 1},
    )
    train("b.jsonl", [0.1234562], None, name, **{name: "\x07", "seed": "1"})
    assert main(["compare", ".", "--by", name, "--mode", "min"]) == 0
    out = capsys.readouterr().out
    assert out.replace("\n", "").isprintable()
    assert {"0.1234561", "0.1234562", "\\x9b1m", '"1"'} <= set(out.split())


@needs_terminal
def test_a_terminal_gets_progress_and_a_table_that_fits_with_no_extra_installed():
    import fcntl
    import termios

    for run in "ab":
        train(f"{run}.jsonl", [1], **{f"setting{key}": run for key in range(20)})
    reader, writer = os.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, np.array([24, 60, 0, 0], np.uint16).tobytes())
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['rich', 'pandas', 'matplotlib']));"
        "from stepsignal.cli.main import main; sys.exit(main(['compare', '.', '--by', 'loss']))"
    )
    env = {**os.environ, "COLUMNS": "60"}
    subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=writer, env=env, check=True)
    os.close(writer)
    text = ""
    while "status" not in text:
        text += os.read(reader, 10_000).decode()
    os.close(reader)
    assert "0/2" in text
    assert all(f"setting{key}" in text for key in range(20))
    assert max(map(len, text.splitlines())) <= 60


def test_summary_goes_on_past_a_damaged_run(capsys):
    for run in "abc":
        train(f"runs/{run}.jsonl", [1])
    Path("runs/b.jsonl").write_text("oops\n")
    assert main(["summary", "runs"]) == 1
    out, err = capsys.readouterr()
    assert [part.splitlines()[0] for part in out.split("\n\n")] == [
        normpath(f"runs/{run}.jsonl") for run in "ac"
    ]
    assert err.startswith(f"stepsignal: runs{os.sep}b.jsonl")


def test_a_folder_with_one_run_stands_for_it(capsys):
    train("runs/a/run.jsonl", [1])
    assert main(["export", "runs", "-o", "out.csv"]) == 0
    assert main(["export", "runs", "-o", "runs/a/run.jsonl"]) == 1
    train("runs/b/run.jsonl", [1])
    assert main(["export", "runs", "-o", "out.csv"]) == 1
    assert "runs holds 2 runs" in capsys.readouterr().err


def test_run_files_of_the_first_release_work_in_each_command(plot, capsys):
    shutil.copytree(ROOT / "tests" / "samples", "samples")
    folders = sorted(str(path.parent) for path in Path("samples").glob("*/run.jsonl"))
    runs, problems = ranking(capsys, *folders, "--by", "loss")
    assert (len(runs), problems) == (len(folders), [])
    for run in runs:
        rows = map(json.loads, Path(run["path"]).read_text().splitlines())
        assert run["best"] == min(row.get("loss", math.inf) for row in rows)
    assert main(["summary", "samples"]) == 0
    assert legend(plot(*folders)) == [normpath(f"{folder}/run.jsonl") for folder in folders]


def test_each_name_gets_a_panel_and_a_report_the_latest_x(plot):
    with ss.Tracker([ss.JsonLines("run.jsonl")]) as tracker:
        for loss, frames in ((4, 100), (2, 250), (9, 300)):
            tracker.record(loss=loss, frames=frames)
            if frames > 100:
                tracker.report({"return": -loss})
    figure = plot("run.jsonl", "--name", "loss", "--name", "return", "--x", "frames", "--smooth=3")
    assert points(figure.axes[0]) == [[[100, 4], [250, 3], [300, 5]]]
    assert points(figure.axes[1]) == [[[250, -2], [300, -9]]]  # too few to smooth
    times = ss.read_run("run.jsonl").times
    (line,) = plot("run.jsonl", "--x", "time").axes[0].lines
    assert list(line.get_xdata()) == list(times - times[0])


def test_plot_names_a_run_that_lacks_the_value_and_fails_if_it_was_asked_for(plot, capsys):
    train("runs/a.jsonl", [1])
    train("runs/b.jsonl", [1], name="cost")
    assert legend(plot("runs")) == [normpath("runs/a.jsonl")]
    assert f"runs{os.sep}b.jsonl has no number named 'loss'" in capsys.readouterr().err
    assert main(["plot", "runs/a.jsonl", "runs/b.jsonl", "-o", "rest.png"]) == 1
    assert Path("rest.png").exists()
    assert main(["plot", "runs/a.jsonl", "--name=loss", "--name=typo", "-o", "out.png"]) == 1
    assert main(["plot", "runs/a.jsonl", "--x", "typo", "-o", "out.png"]) == 1
    assert "choose --x among ['loss']" in capsys.readouterr().err
    assert not Path("out.png").exists()


@pytest.mark.parametrize("count", [2, 12])
def test_a_legend_names_what_differs_as_text_and_no_two_lines_look_alike(count, plot):
    for run in range(count):
        train(f"runs/{run}.jsonl", [1, 2], _price=f"$\\{run}$", same=1)
    figure = plot("runs")
    assert legend(figure) == [f"_price=\\$\\{run}\\$" for run in range(count)]
    assert len({line.get_color() for line in figure.axes[0].lines}) == count


def test_paths_join_the_legend_where_the_settings_do_not_tell_runs_apart():
    runs = [f"sweep/{name}/run.jsonl" for name in "abcd"]
    labels = legend_labels(runs, [{"lr": 1}, {"lr": 1}, {"lr": 2}, {}])
    assert labels == ["a: lr=1", "b: lr=1", "c: lr=2", "d"]
    many = [{"folder": run * 9, **{f"key{n}": run[6] for n in range(30)}} for run in runs]
    labels = legend_labels(runs, many)
    assert len(set(labels)) == 4
    assert max(map(len, labels)) < 70
    long = [f"{'before-' * 9}seed-{seed}{'-after' * 9}.jsonl" for seed in (10, 110)]
    assert legend_labels(long, [{}, {}]) == ["...-seed-10-after...", "...-seed-110-after..."]


def test_the_sweep_ends_in_a_ranking_and_a_picture(tmp_path):
    result = run_script(ROOT / "examples" / "sweep.py", tmp_path)
    assert result.returncode == 0, result.stderr
    table = result.stdout.split("\n\n")[0].splitlines()[-7:]
    assert table[0].split()[-3:] == ["lr", "batch_size", "status"]
    first, last = table[1].split(), table[-1].split()
    assert (first[4], last[4]) == ("1", "0.01")
    assert float(first[1]) > 0.93
    assert Path("runs/sweep/curves.png").exists()
    assert Path("runs/sweep/runs.html").exists()


def test_a_job_that_never_started_is_named_and_the_rest_are_ranked(capsys):
    train("runs/a/run.jsonl", [1.0], lr=0.1)
    os.mkdir("runs/b")
    meta = Path("runs/a/run.meta.json")
    meta.write_text(meta.read_text().replace('"lr": 0.1', '"lr": 1e999'))
    (run,), (problem,) = ranking(capsys, "runs/a", "runs/b", "--by", "loss")
    assert (run["config"], "runs/b holds no run file" in problem) == ({"lr": "1e999"}, True)


def test_a_name_that_is_no_loss_needs_a_mode(capsys):
    for name, scores in (("good", [0.5, 0.9]), ("poor", [0.1, 0.3])):
        train(f"runs/{name}.jsonl", scores, name="eval/accuracy")
    assert main(["compare", "runs", "--by", "eval/accuracy"]) == 1
    assert "--mode max if higher is better, or --mode min" in capsys.readouterr().err
    ranked = ranking(capsys, "runs", "--by", "eval/accuracy", "--mode", "max")[0]
    assert [run["best"] for run in ranked] == [0.9, 0.3]
