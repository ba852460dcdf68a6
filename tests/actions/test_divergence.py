"""A skipped update is no divergence, and only broken weights keep a model from being saved."""

import json
import math
import os
from pathlib import Path

import pytest

import stepsignal as ss
from helpers import DictControls

PATH = "run/snapshots/{step}"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Checked(DictControls):
    def find_non_finite(self):
        return {name: value for name, value in self.state.items() if not math.isfinite(value)}

    def has_loss_scaler(self):
        return True


class Failing(DictControls):
    def find_non_finite(self):
        raise RuntimeError("no such kernel")


def train(controls, bad=(), ruined_at=None, name="loss", more=(), **options):
    """The loss is infinite at the ``bad`` steps, and NaN once the weight is."""
    callbacks = [*ss.defaults("run"), *more]
    with ss.Tracker(callbacks, controls=controls, total_steps=100, **options) as tracker:
        for step in tracker.steps():
            loss = math.inf if step + 1 in bad else 1 + controls.state["weight"]
            controls.state["weight"] += math.nan if step + 1 == ruined_at else 0
            tracker.record({name: loss})
    return tracker


def outcome():
    state = json.loads(Path("run/run.meta.json").read_text())["starts"][-1]["state"]
    return state, max(map(int, os.listdir("run/snapshots")))


@pytest.mark.parametrize("name", ["loss", "gen/loss"])
@pytest.mark.parametrize("flush_every", [1, 7, 100])
def test_skipped_updates_neither_stop_a_run_nor_roll_it_back(name, flush_every):
    rollback = ss.Rollback(PATH, ss.Spike(name))
    bad = {1, *range(40, 59), 60, 100}
    tracker = train(Checked(weight=0.0), bad, name=name, more=[rollback], flush_every=flush_every)
    assert (outcome(), "rollback/to_step" in tracker.latest) == (("finished", 100), False)


@pytest.mark.parametrize("flush_every", [1, 10])
def test_a_loss_that_stays_infinite_is_divergence_and_its_sound_weights_are_saved(flush_every):
    tracker = train(Checked(weight=0.0), range(41, 101), flush_every=flush_every)
    assert tracker.stop_reason == "loss is inf at step 60, the 20th such value in a row"
    assert outcome() == ("diverged", 60)
    assert (train(Checked(weight=0.0)).step, outcome()) == (100, ("finished", 100))


@pytest.mark.parametrize("name", ["loss", "gen/loss"])
def test_broken_weights_are_divergence_at_once(name):
    tracker = train(Checked(weight=0.0), ruined_at=40, name=name, flush_every=1)
    assert (tracker.stop_reason, outcome()) == (f"{name} is nan at step 41", ("diverged", 0))


@pytest.mark.parametrize("kind", [DictControls, Failing])
def test_where_the_weights_cannot_be_checked_the_loss_decides(kind):
    assert train(kind(weight=0.0), [40], flush_every=1).step == 40
    assert outcome() == ("diverged", 0)
    train(kind(weight=0.0))
    assert outcome() == ("finished", 100)


def test_a_last_update_that_breaks_the_weights_is_an_error():
    with pytest.raises(RuntimeError, match="has ended, but .*100 is not saved.*weight holds nan"):
        train(Checked(weight=0.0), ruined_at=100)
    assert outcome() == ("failed", 0)


def test_an_infinity_from_the_start_is_a_mask_only_if_it_is_negative():
    train(Checked(weight=0.0, mask=-math.inf))
    assert outcome() == ("finished", 100)
    tracker = ss.Tracker([ss.Snapshot("s", ss.AtEnd())], controls=Checked(weight=math.inf))
    with pytest.raises(RuntimeError, match="weight holds inf"), tracker:
        tracker.record()


def test_other_losses_are_not_watched_beside_the_loss():
    with ss.Tracker([ss.StopOnNonFinite()]) as tracker:
        tracker.record({"loss": 1.0, "aux/loss": math.nan})
        tracker.report({"eval/loss": math.nan})
    assert tracker.stop_reason is None


def test_the_losses_of_a_gan_are_watched_after_a_stage_that_had_one_loss():
    with ss.Tracker([ss.StopOnNonFinite()], flush_every=1) as tracker:
        tracker.record(loss=1.0)
        tracker.record({"gen/loss": math.nan})
    assert tracker.stop_reason == "gen/loss is nan at step 2"


@pytest.mark.parametrize("flush_every", [1, 100])
def test_means_leave_out_a_skipped_update(flush_every):
    history = ss.History()
    callbacks = [history, ss.MovingMean("loss", 2), ss.Averages()]
    with ss.Tracker(callbacks, controls=Checked(), flush_every=flush_every) as tracker:
        for _ in tracker.epochs(1):
            for loss in tracker.steps([math.inf, 1.0, math.inf, 3.0]):
                tracker.record(loss=loss)
    rows = history.window()
    assert (rows.steps_of("loss/mean").tolist(), rows["loss/mean"].tolist()) == ([2, 4], [1, 2])
    assert tracker.latest["epoch/loss"] == 2
