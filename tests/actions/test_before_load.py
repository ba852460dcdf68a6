"""``before_load`` gives a model the shape that it has in the snapshot."""

import json
from pathlib import Path

import pytest

import stepsignal as ss
from helpers import DictControls, contents


class Growing(DictControls):
    """It has a rate for each of its parts, and loads only what has the same parts."""

    def load(self, path):
        missing = json.loads(Path(path).read_text()).keys() - self.state.keys()
        if missing:
            raise self.mismatch(*missing)
        super().load(path)

    def optimizer_settings(self):
        return {name: value for name, value in self.state.items() if name != "weight"}

    def set_optimizer_settings(self, settings):
        self.state.update(settings)

    mismatch = RuntimeError


def train(folder, steps, controls, **options):
    """A part with the rate 10 is added after step 2. The weight is the sum of all rates so far."""
    callbacks, state = ss.defaults(folder, **options), controls.state
    with ss.Tracker(callbacks, controls=controls, total_steps=steps) as tracker:
        for step in tracker.steps():
            if step == 2:
                state["head.lr"] = 10
            state["weight"] += sum(controls.optimizer_settings().values())
            tracker.record(loss=0.5)
    return state["weight"]


def with_head(rate, seen, lr=1):
    controls = Growing(weight=0, lr=lr)

    def add_head(found):
        seen.append((found.step, found.epoch, found.latest["loss"], controls.state["weight"]))
        controls.state["head.lr"] = rate

    return {"controls": controls, "before_load": add_head}


def test_it_is_called_before_a_load_and_not_for_a_new_or_a_refused_run(tmp_path):
    seen = []
    train(tmp_path, 3, **with_head(10, seen))
    with pytest.raises(ValueError, match="'lr' was 1, and is now 2"):
        train(tmp_path, 4, **with_head(10, seen, lr=2))
    assert seen == []
    assert [train(tmp_path, steps, **with_head(0, seen)) for steps in (4, 5)] == [24, 35]
    assert seen == [(3, 0, 0.5, 0), (4, 0, 0.5, 0)]


def test_a_branch_keeps_the_settings_that_it_adds(tmp_path):
    train(tmp_path / "parent", 3, Growing(weight=0, lr=1))
    options = {"start_from": tmp_path / "parent/snapshots/3"}
    weights = [train(tmp_path / "new", n, **with_head(100, [], lr=2), **options) for n in (4, 5)]
    assert weights == [13 + 102, 13 + 204]


@pytest.mark.parametrize(("raised", "kind"), [(RuntimeError, RuntimeError), (KeyError, ValueError)])
def test_the_error_of_a_mismatch_names_it(tmp_path, raised, kind):
    train(tmp_path, 3, Growing(weight=0, lr=1))
    before, controls = contents(tmp_path), Growing(weight=0, lr=1)
    controls.mismatch = raised
    with pytest.raises(kind, match=r"head\.lr'?\nIf training has changed .* before_load=function"):
        train(tmp_path, 4, controls)
    assert contents(tmp_path) == before


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(TypeError, match="before_load"):
        ss.defaults(tmp_path, before_load=3)
    with pytest.raises(ValueError, match="before_load need snapshots"):
        ss.defaults(tmp_path, snapshot=None, before_load=print)
