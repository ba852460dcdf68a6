"""A PyTorch model under a Chainer trainer, judged by LogReport and by runs without a tracker."""

import json
import runpy
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import chainer
import numpy as np
import pytest
import torch
from chainer.training import extensions, triggers

import stepsignal as ss
from chainer_model import run, run_with_restarts
from helpers import ROOT, timeless
from stepsignal.adapters.chainer import TrackerExtension
from stepsignal.adapters.torch import TorchControls
from stepsignal.storage.snapshots.worker import Job

EXAMPLE = str(ROOT / "examples" / "speech_chainer.py")
speech = SimpleNamespace(**runpy.run_path(EXAMPLE))
BATCHES, STEPS = 8, 3  # of an epoch, in groups of 3, 3 and 2


class Cut(Exception):
    pass


def train(folder, cut_at=None, extend=lambda trainer: None, nested=False):
    """``cut_at`` counts this start's batches."""
    trainer, model, optimizer = speech.make_trainer(str(folder))
    losses = []

    def note(trainer):
        losses.append(trainer.observation["main/loss"])
        if len(losses) == cut_at:
            raise Cut

    trainer.extend(note, trigger=lambda trainer: True, priority=500)
    # The example's own sees only the batches that end an iteration.
    of_batches = extensions.LogReport(filename="batches")
    trainer.extend(of_batches, "batches", lambda trainer: trainer.updater.iteration > 0)
    extend(trainer)
    tracker = speech.make_tracker(folder, model, optimizer)
    trainer.extend(TrackerExtension(tracker))
    with tracker if nested else nullcontext():
        trainer.run(show_loop_exception_msg=False)
    assert "save" not in vars(tracker.controls)
    return outcome(folder, model), losses


def log_of(folder, name="log"):
    return [{**entry, "elapsed_time": 0} for entry in json.loads((folder / name).read_text())]


def weights_of(state):
    return {name: one.tolist() for name, one in state.items()}


def rows_of(folder, phase):
    """Without their times and speeds, which no two runs share."""
    rows = timeless(ss.read_run(folder / "run.jsonl", phase))
    return [{name: row[name] for name in row if not name.startswith("speed/")} for row in rows]


def outcome(folder, model):
    phases = ("train", "eval", "report")
    return {
        **{phase: rows_of(folder, phase) for phase in phases},
        "log": log_of(folder),
        "of batches": log_of(folder, "batches"),
        "weights": weights_of(model.state_dict()),
        "best": weights_of(torch.load(folder / "best" / "model.pt")["model"]),
    }


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"))


def test_the_rows_agree_with_log_report(whole):
    found, losses = whole
    log, epochs = found["log"], len(found["log"])
    groups = [part for one in np.reshape(losses, (-1, BATCHES)) for part in np.split(one, [3, 6])]
    rows = np.array([row["loss"] for row in found["train"]])
    assert rows == pytest.approx([group.mean() for group in groups])
    means = np.average(rows.reshape(epochs, STEPS), 1, weights=(3, 3, 2))
    assert means[1:] == pytest.approx([entry["main/loss"] for entry in found["of batches"][1:]])
    reported = [(row["step"], row["eval/loss"]) for row in found["report"]]
    assert reported == [(entry["iteration"], entry["validation/main/loss"]) for entry in log]
    batches = np.reshape([row["loss"] for row in found["eval"]], (epochs, 4))
    assert batches.mean(1) == pytest.approx([score for _, score in reported])


def test_it_steers_as_a_recipe_written_without_the_tracker(whole, tmp_path):
    trainer, model, optimizer = speech.make_trainer(str(tmp_path))
    kept = SimpleNamespace(score=np.inf, weights=None, setbacks=0)

    def steer(trainer):
        score = trainer.observation["validation/main/loss"]
        if score < kept.score:
            kept.score, kept.setbacks = score, 0
            kept.weights = {name: one.clone() for name, one in model.state_dict().items()}
        else:
            kept.setbacks += 1
            model.load_state_dict(kept.weights)
            optimizer.param_groups[0]["eps"] *= 0.1

    trainer.extend(steer, trigger=(1, "epoch"))
    trainer.stop_trigger = lambda t: kept.setbacks == 3 or t.updater.epoch == speech.EPOCHS
    trainer.run()
    found, log = whole[0], log_of(tmp_path)
    assert (found["log"], found["best"]) == (log, weights_of(kept.weights))
    assert found["weights"] == weights_of(model.state_dict())
    assert log[-1]["eps"] < log[0]["eps"], "nothing was steered"
    assert kept.score < log[0]["validation/main/loss"] / 2


def test_a_run_that_is_cut_again_and_again_equals_an_uninterrupted_one(whole, tmp_path):
    def keep_best(trainer):
        best = triggers.MinValueTrigger("validation/main/loss")
        trainer.extend(lambda trainer: improved.add(trainer.updater.epoch), "best", best)

    improved, starts, found = set(), 0, None
    while found is None:
        starts += 1
        assert starts < 20
        try:
            found, _ = train(tmp_path, cut_at=20, extend=keep_best)
        except Cut:
            continue
    assert starts > 3
    assert found == whole[0]
    scores = [entry["validation/main/loss"] for entry in found["log"]]
    assert improved == {n for n, score in enumerate(scores, 1) if score == min(scores[:n])}
    assert train(tmp_path) == (found, [])  # a finished run stays as it is


def test_the_script_runs(whole, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert capsys.readouterr().out.startswith(f"{len(whole[0]['log'])} epochs")


def test_without_controls_for_pytorch_a_snapshot_is_refused_at_once(tmp_path):
    trainer = speech.make_trainer(str(tmp_path))[0]
    trainer.extend(TrackerExtension(ss.Tracker([ss.Snapshot(tmp_path / "s", (1, "epoch"))])))
    with pytest.raises(ValueError, match=r"Adadelta.*TorchControls"):
        trainer.run()
    assert trainer.updater.epoch_detail == 0


def test_a_trainer_inside_the_trackers_block_resumes_too(whole, tmp_path):
    with pytest.raises(Cut):
        train(tmp_path, cut_at=20, nested=True)
    assert train(tmp_path, nested=True)[0] == whole[0]
    assert train(tmp_path, nested=True) == (whole[0], [])


def test_a_resume_from_a_snapshot_that_was_written_late_is_exact(tmp_path, monkeypatch):
    def start():
        trainer, model, optimizer = speech.make_trainer(str(tmp_path))
        saving = ss.Resume(path), ss.Snapshot(path, ss.At(2))
        callbacks = *saving, ss.when(ss.At(7))(release), ss.StopWhen(ss.At(8))
        history = run(trainer, *callbacks, controls=TorchControls(model=model, optimizer=optimizer))
        return history.window()["loss"].tolist(), weights_of(model.state_dict())

    def run_late(job):
        has_trained_on.wait(60)
        run_job(job)

    def release(tracker):
        written.extend(tmp_path.rglob("model*"))
        has_trained_on.set()

    path, written, has_trained_on, run_job = tmp_path / "s", [], threading.Event(), Job.run
    monkeypatch.setattr(Job, "run", run_late)
    losses, weights = start()
    assert not written
    assert (path / "model.pt.trainer.npz").exists()
    assert start() == (losses[2:], weights)


def test_a_trainer_that_cannot_be_serialized_is_refused_at_once(tmp_path):
    trainer, model, optimizer = speech.make_trainer(str(tmp_path))
    trainer.updater.get_iterator("main").serialize = lambda serializer: serializer("a", {1: 2})
    callbacks = [ss.Snapshot(tmp_path / "s", ss.At(1)), ss.StopWhen(ss.At(1))]
    controls = TorchControls(model=model, optimizer=optimizer)
    trainer.extend(TrackerExtension(ss.Tracker(callbacks, controls=controls)))
    with pytest.raises(ValueError, match="Snapshot.*cannot be serialized.*no plain arrays"):
        trainer.run()
    assert (trainer.updater.epoch_detail, [*tmp_path.iterdir()]) == (0, [])


@pytest.mark.parametrize("has_controls", [False, True])
def test_monitors_see_pytorchs_updates(has_controls, tmp_path):
    (trainer, model, optimizer), history, norms = (
        speech.make_trainer(str(tmp_path)),
        ss.History(),
        [],
    )
    layer = model.output[1]
    optimizer.register_step_post_hook(
        lambda *_: norms.append(
            torch.cat([one.grad.flatten() for one in layer.parameters()]).norm()
        )
    )
    monitors = ss.GradientNorms(per_layer=True), ss.OptimizerSettings("rho")
    callbacks = [history, *monitors, ss.StopWhen(ss.At(4)), ss.Resume(tmp_path / "none")]
    controls = TorchControls(model=model, optimizer=optimizer) if has_controls else None
    trainer.extend(TrackerExtension(ss.Tracker(callbacks, controls=controls)))
    trainer.run()
    assert history.window()["grad/output.1"].tolist() == pytest.approx([*map(float, norms)])
    assert history.window()["rho"].tolist() == [0.95] * 4


def test_a_rollback_leaves_the_trainer_where_it_is(tmp_path):
    trainer, model, optimizer = speech.make_trainer(str(tmp_path))
    history, path = ss.History(), tmp_path / "{step}"
    ruin = ss.when(ss.At(4))(lambda _: model.output[1].bias.data.fill_(np.nan))
    actions = ss.Snapshot(path, ss.Every(3)), ss.Rollback(path, ss.Spike()), ss.StopWhen(ss.At(9))
    controls = TorchControls(model=model, optimizer=optimizer)
    trainer.extend(TrackerExtension(ss.Tracker([history, ruin, *actions], controls=controls)))
    trainer.run()
    assert history.window("report")["rollback/to_step"].tolist() == [3]
    assert np.isfinite(history.window()["loss"][6:]).all()
    assert (trainer.updater.iteration, trainer.updater.epoch) == (9, 3)


def test_tensors_in_the_log_and_weights_swapped_for_an_evaluation_are_saved(tmp_path):
    trainer, model, optimizer = speech.make_trainer(str(tmp_path))
    model.register_buffer("statistic", torch.ones(1))
    bias, evaluator = model.output[1].bias, trainer.get_extension("validation")
    plain = evaluator.evaluate

    def evaluate():
        trained, bias.data = bias.data, torch.zeros_like(bias)
        model.statistic = torch.zeros(1)
        scores, bias.data, model.statistic = plain(), trained, torch.ones(1)
        return scores

    evaluator.evaluate = evaluate
    trainer.extend(lambda t: chainer.report({"size": bias.detach().norm()}), "size", priority=300)
    trainer.extend(extensions.LogReport(trigger=(9, "epoch"), filename=None))
    best = ss.Snapshot(tmp_path / "best", ss.Improved("eval/loss"))
    controls = TorchControls(model=model, optimizer=optimizer)
    trainer.extend(
        TrackerExtension(ss.Tracker([best, ss.StopWhen(ss.At(STEPS))], controls=controls))
    )
    trainer.run()
    saved = torch.load(tmp_path / "best" / "model.pt")["model"]
    assert not saved["output.1.bias"].any()
    assert not saved["statistic"]
    assert bias.all()


class Loader:
    """Wraps a DataLoader for Chainer. It serializes its counters, but not its place in the pass."""

    def __init__(self, data):
        self.loader = torch.utils.data.DataLoader(data, 4, shuffle=True, collate_fn=list)
        self.batches, self.epoch, self.done, self.is_new_epoch = None, 0, 0, False

    @property
    def epoch_detail(self):
        return self.epoch + self.done / len(self.loader)

    def next(self):
        if self.batches is None or not self.done:
            self.batches = iter(self.loader)
        self.is_new_epoch, self.done = divmod(self.done + 1, len(self.loader))
        self.epoch += self.is_new_epoch
        return next(self.batches)

    def serialize(self, serializer):
        self.epoch, self.done = serializer("epoch", self.epoch), serializer("done", self.done)

    def finalize(self):
        pass


def test_a_shuffled_loader_and_a_trigger_with_a_tensor_resume_exactly(tmp_path, caplog):
    def train(folder, steps):
        def start(stopper):
            trainer, model, optimizer = speech.make_trainer(str(folder))
            trainer.updater._iterators["main"] = Loader(speech.utterances(32, seed=1))
            trainer.stop_trigger = chainer.training.get_trigger((3, "epoch"))
            bias, before = model.output[1].bias, None

            def has_risen(trainer):
                nonlocal before
                earlier, before = before, bias.detach().clone()
                return earlier is not None and bool((before - earlier)[0] > 0)

            def decay(trainer):
                optimizer.param_groups[0]["eps"] *= 0.9

            trainer.extend(decay, trigger=has_risen)
            controls = TorchControls(model=model, optimizer=optimizer)
            run(trainer, *ss.defaults(folder), stopper, controls=controls)
            return (
                rows_of(folder, "train"),
                rows_of(folder, "report"),
                weights_of(model.state_dict()),
            )

        return run_with_restarts(start, steps)

    assert train(tmp_path / "cut", [1, 3, 4, 5]) == train(tmp_path / "whole", [])
    assert "not restored" not in caplog.text
