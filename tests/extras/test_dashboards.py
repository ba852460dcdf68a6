"""Each sink, read back from what the real library has stored."""

import json
import math
import struct

import numpy as np
import pytest

import stepsignal as ss


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))


def train(sink, steps, state=None, scale=1, **values):
    tracker = ss.Tracker([sink], flush_every=10_000)
    if state:
        tracker.load_state_dict(state)
    with tracker:
        for _ in range(steps):
            tracker.record(values, loss=scale * (tracker.step + 1), note="a", grid=np.ones(2))
        state = tracker.state_dict()
        with tracker.run("eval"):
            tracker.record(loss=-1)
        tracker.report({"eval/accuracy": 0.5})
    return state


def test_tensorboard_shows_each_step_once_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    state = train(ss.TensorBoard("events"), 2)
    train(ss.TensorBoard("events"), 3, state)
    train(ss.TensorBoard("events"), 2, state, scale=10)
    events = EventAccumulator("events").Reload()
    found = [(event.step, event.value) for event in events.Scalars("loss")]
    assert found == [(1, 1), (2, 2), (3, 30), (4, 40)]
    assert [event.step for event in events.Scalars("eval/accuracy")] == [2, 4]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/store.db"


@pytest.fixture
def mlflow(store, offline):
    import mlflow

    mlflow.set_tracking_uri(store)
    return mlflow


def history(mlflow, run_id, name):
    metrics = mlflow.MlflowClient().get_metric_history(run_id, name)
    return sorted((metric.step, metric.value) for metric in metrics)


@pytest.mark.parametrize("wrap", [lambda sink: sink, ss.Background])
def test_mlflow_joins_the_active_run_within_its_limits(mlflow, wrap):
    odd = {"top@1": 1, "top#1": 2, "../a//b/": 3, "x" * 300: 4, "bad": math.nan}
    with mlflow.start_run() as run:
        train(wrap(ss.MLflow()), 200, **odd)
        assert mlflow.active_run().info.run_id == run.info.run_id
    assert history(mlflow, run.info.run_id, "loss") == [(step, step) for step in range(1, 201)]
    last = mlflow.get_run(run.info.run_id).data.metrics
    assert math.isnan(last.pop("bad"))
    assert sorted(last.values()) == [0.5, 1, 2, 3, 4, 200]


def test_mlflow_ends_its_own_run_and_a_resume_goes_on_in_it(mlflow):
    train(ss.MLflow(), 1, train(ss.MLflow(), 2))
    run = mlflow.last_active_run()
    assert (mlflow.active_run(), run.info.status) == (None, "FINISHED")
    assert history(mlflow, run.info.run_id, "loss") == [(1, 1), (2, 2), (3, 3)]


def wandb_rows(folder):
    """An offline run is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, payload = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, part = struct.unpack_from("<IHB", data, at)
        payload += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if part in (1, 4):
            items, payload = Record.FromString(payload).history.item, b""
            if items:
                yield {one.key or one.nested_key[0]: json.loads(one.value_json) for one in items}


@pytest.mark.parametrize("started_by_the_user", [True, False])
def test_wandb_gets_each_step(started_by_the_user, tmp_path):
    import wandb

    if started_by_the_user:
        wandb.init().log({"mine": 1}, step=1000)
    train(ss.WandB(), 3, **{"_step": 7, "top*": 8})
    assert (wandb.run is not None) == started_by_the_user
    wandb.finish()
    wandb.teardown()
    rows = list(wandb_rows(tmp_path))
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == [(1, 1), (2, 2), (3, 3)]
    assert (rows[0]["x_step"], rows[0]["top_"], rows[-1]["eval/accuracy"]) == (7, 8, 0.5)
