import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from dashboard_runs import (
    ENDINGS,
    MARKUP,
    ODD_CONFIG,
    media,
    pixels,
    tracker_for,
    train,
    train_and_be_refused,
    train_and_branch,
    train_branch,
    train_from_an_older_snapshot,
    train_on_tokens,
    train_parent,
    train_until,
    train_with_media,
)

pytestmark = pytest.mark.newer_python
in_either_thread = pytest.mark.parametrize("wrap", [lambda sink: sink, ss.Background])


@pytest.fixture
def mlflow(offline, tmp_path):
    """On the file store, which is the strictest, and the quickest to make."""
    import mlflow

    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())
    yield mlflow
    mlflow.end_run()


def runs(mlflow):
    return mlflow.MlflowClient().search_runs(["0"], order_by=["start_time ASC"])


def history(mlflow, run, name):
    metrics = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
    return sorted((metric.step, metric.value) for metric in metrics)


def test_it_joins_the_active_run_within_the_limits_of_a_database(mlflow, tmp_path):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/store.db")
    odd = {"top@1": 1, "top#1": 2, "../a//b/": 3, "x" * 300: 4, "bad": math.nan, "loss/aux": 5}
    with mlflow.start_run() as run:
        train(ss.MLflow(), 200, config=ODD_CONFIG, **odd)
        assert mlflow.active_run().info.run_id == run.info.run_id
    assert history(mlflow, run, "loss") == [(step, step) for step in range(1, 201)]
    last = mlflow.get_run(run.info.run_id).data.metrics
    assert math.isnan(last.pop("bad"))
    assert last.pop("loss/aux") == 5
    assert sorted(last.values()) == [0.5, 1, 2, 3, 4, 200]


@in_either_thread
def test_it_ends_its_own_run_and_a_resume_goes_on_in_it(mlflow, wrap):
    state = train(wrap(ss.MLflow()), 2)
    state["callbacks"]["MLflow"] = {"run": state["callbacks"]["MLflow"]["run"]}  # as released
    train(ss.MLflow(), 1, state)
    (run,) = runs(mlflow)
    assert (mlflow.active_run(), run.info.status) == (None, "FINISHED")
    assert history(mlflow, run, "loss") == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("for_good", [False, True])
def test_a_deleted_run_is_followed_by_a_new_one(mlflow, caplog, for_good):
    state = train(ss.MLflow(), 2)
    old = runs(mlflow)[0].info.run_id
    if for_good:
        shutil.rmtree(f"mlruns/0/{old}")
    else:
        mlflow.delete_run(old)
    train(ss.MLflow(), 1, train(ss.MLflow(), 1, state))
    (run,) = runs(mlflow)
    assert history(mlflow, run, "loss") == [(3, 3), (4, 4)]
    assert caplog.text.count(f"{old} was deleted") == 1


@in_either_thread
@pytest.mark.parametrize("ends_first", [False, True])
def test_it_finds_a_run_that_starts_later(mlflow, wrap, ends_first):
    with ss.Tracker([wrap(ss.MLflow())]) as tracker:
        mlflow.start_run(run_name="mine")
        tracker.record(loss=1)
        if ends_first:
            mlflow.end_run()
    (run,) = runs(mlflow)
    assert (run.info.run_name, history(mlflow, run, "loss")) == ("mine", [(1, 1)])


def test_a_run_nested_in_its_own_does_not_take_the_points(mlflow):
    with ss.Tracker([ss.MLflow()], flush_every=1) as tracker:
        tracker.record(loss=1)
        own = mlflow.active_run()
        with mlflow.start_run(nested=True):
            tracker.record(loss=2)
    assert history(mlflow, own, "loss") == [(1, 1), (2, 2)]


def test_names_that_clash_as_paths_are_all_logged(mlflow):
    names = {"a": 1, "a/b": 2, "c/d": 3, "c": 4, "損" * 200: 5, "損" * 201: 6, "mine/x": 7}
    with mlflow.start_run() as run:
        mlflow.log_metric("mine", 8)
        state = train(ss.MLflow(), 1, **names)
        train(ss.MLflow(), 1, state, **dict(reversed(names.items())))
    series = [history(mlflow, run, name) for name in runs(mlflow)[0].data.metrics]
    assert len(series) == 10
    assert all([(1, value), (2, value)] in series for value in names.values())


def test_x_goes_on_after_a_resume(mlflow):
    train_on_tokens(ss.MLflow(x="seen"), 1, train_on_tokens(ss.MLflow(x="seen"), 2))
    (run,) = runs(mlflow)
    assert history(mlflow, run, "loss") == [(10, 1), (20, 2), (30, 3)]
    assert history(mlflow, run, "before") == [(0, 1), (20, 1)]


def test_the_config_is_the_parameters(mlflow):
    many = {f"p{number}": number for number in range(150)}
    with ss.Tracker([ss.MLflow()], config={**ODD_CONFIG, "a": 1, "a/b": 2, "": 3}) as tracker:
        tracker.config.update(many)
    found = runs(mlflow)[0].data.params
    assert "hunter2" not in found.pop("api_key")
    assert found == {
        "lr": "0.1",
        "model.depth": "2",
        "model.sizes": "[1, 2]",
        "model.bias": "True",
        "model.act": "None",
        "_/top_1": "up",
        "long": "x" * 5000,
        "seed": str(2**63 + 1),
        "a": "1",
        "a_b": "2",
        "__2": "3",
        **{key: str(value) for key, value in many.items()},
    }


def test_a_changed_parameter_becomes_a_tag(mlflow, caplog):
    def stored():
        data = runs(mlflow)[0].data
        return data.params, {key: one for key, one in data.tags.items() if "config." in key}

    with mlflow.start_run():
        mlflow.log_params({"mine": "a", "same": 1})
        state = train(ss.MLflow(), 1, config={"mine": "b", "same": 1, "lr": 1})
        state = train(ss.MLflow(), 1, state, config={"lr": 2, "new": 3})
        parameters = {"mine": "a", "same": "1", "lr": "1", "new": "3"}
        assert stored() == (parameters, {"config.mine": "b", "config.lr": "2"})
        train(ss.MLflow(), 1, state, config={"lr": 1})
    assert stored()[1]["config.lr"] == "1"
    assert "keeps its parameter 'lr'" in caplog.text


def artifacts(mlflow):
    (run,) = runs(mlflow)
    return Path(mlflow.artifacts.download_artifacts(run_id=run.info.run_id))


def test_media_are_there_once_after_a_resume(mlflow):
    import PIL.Image

    train_with_media(ss.MLflow)
    (run,) = runs(mlflow)
    folder = artifacts(mlflow)
    assert run.data.metrics == {}
    assert len([file for file in folder.rglob("*") if file.is_file()]) == 4 * 4
    for prefix, step, shade in (("", 1, 10), ("", 2, 21), ("", 3, 31), ("eval_", 1, 51)):
        (image,) = folder.glob(f"images/{prefix}image?step?{step}?timestamp*.png")
        assert np.array_equal(PIL.Image.open(image), pixels(shade))
        bins = f"{run.info.artifact_uri}/histograms/{prefix}weights/step_{step:09d}.json"
        bins = mlflow.artifacts.load_dict(bins)
        assert (sum(bins["counts"]), bins["edges"][-1]) == (shade, shade - 1)
        text = folder / f"texts/{prefix}sample/step_{step:09d}.txt"
        assert text.read_bytes().decode() == f"{shade}{MARKUP}"


def test_a_report_that_a_snapshot_has_seen_is_not_sent_again(mlflow):
    state = None
    for _ in range(2):
        with tracker_for([ss.MLflow()], state) as tracker:
            for _ in tracker.steps(range(0 if state else 1)):
                tracker.record()
            tracker.report(score=1)
            state = tracker.state_dict()
    assert history(mlflow, runs(mlflow)[0], "score") == [(1, 1)]


def test_odd_media_stay_in_their_folders(mlflow):
    with ss.Tracker([ss.MLflow()]) as tracker:
        for name in ("../../up", "/root", "損" * 300, "損" * 301):
            tracker.report({name: media(5)})
        tracker.report(strip=ss.Image(np.zeros((5, 2000), np.uint8)), twice=ss.Text("a"))
        tracker.report(twice=ss.Text("b"))
    folder = artifacts(mlflow)
    files = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
    assert len(files) == 4 * 4 + 3
    assert all(re.match(r"(images|texts|histograms|strips)/", file) for file in files)


@in_either_thread
def test_each_step_is_there_once_after_a_resume_from_an_older_snapshot(mlflow, wrap):
    train_from_an_older_snapshot(lambda: wrap(ss.MLflow()))
    (run,) = runs(mlflow)
    for name in ("loss", "score"):
        assert history(mlflow, run, name) == [(step, step) for step in range(1, 7)]


@in_either_thread
@pytest.mark.parametrize(
    ("state", "status"), list(zip(ENDINGS, ["FINISHED", "KILLED", "FAILED", "FAILED"]))
)
def test_it_agrees_with_the_meta_file_on_how_the_run_ended(mlflow, wrap, state, status):
    train_until(state, wrap(ss.MLflow()))
    (run,) = runs(mlflow)
    assert (run.info.status, run.data.tags["stepsignal.state"]) == (status, state)


def test_a_refused_resume_changes_nothing(mlflow):
    train_and_be_refused(ss.MLflow)


def test_a_branch_has_a_run_of_its_own(mlflow):
    train_and_branch(ss.MLflow())
    losses = sorted(history(mlflow, run, "loss") for run in runs(mlflow))
    assert losses == [[(1, 1), (2, 2)], [(3, 3), (4, 4)]]


def test_a_branch_is_kept_out_of_its_parents_run(mlflow, monkeypatch):
    with mlflow.start_run() as run:
        train_parent(ss.MLflow())
        with pytest.raises(ValueError, match="is the parent's"):
            train_branch(ss.MLflow())
    monkeypatch.setenv("MLFLOW_RUN_ID", run.info.run_id)
    with pytest.raises(ValueError, match="is the parent's"):
        train_branch(ss.MLflow())
    assert [history(mlflow, run, "loss") for run in runs(mlflow)] == [[(1, 1), (2, 2)]]
