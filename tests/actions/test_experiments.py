"""A folder holds one experiment: what a resume refuses, what it accepts, and how a run ends."""

import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from helpers import DictControls, contents, firings


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loop(tracker):
    """The weight is the sum of the rates so far."""
    state = tracker.controls.state
    for _ in tracker.steps():
        state["weight"] += state["lr"]
        tracker.record(loss=1.0, tokens=10)
    return tracker


def train(steps, *more, config=None, lr=1.0, folder="run", is_late=False, **options):
    """With ``is_late`` the controls come as an adapter's do inside ``with tracker:``."""
    controls = DictControls(weight=0, lr=lr)
    callbacks = [*ss.defaults(folder, **options), *more]
    own = {} if is_late else {"controls": controls}
    with ss.Tracker(callbacks, total_steps=steps, config=config, **own) as tracker:
        if is_late:
            tracker.begin("train", controls=controls)
        return loop(tracker)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_refusal_lists_each_difference_and_the_line_to_add_and_changes_nothing(is_late):
    train(2, config={"seed": 0, "model": {"depth": 2}, "old": 1, "same": [1]})
    before, config = contents("."), {"seed": 1, "model": {"depth": 3}, "new": "a", "same": (1,)}
    with pytest.raises(ValueError, match="another experiment") as caught:
        train(4, config=config, lr=0.5, best="val_loss", accept_changes=["seed"], is_late=is_late)
    assert contents(".") == before
    assert str(caught.value).splitlines() == [
        f"{Path('run/snapshots/2')} is of another experiment, so it is not resumed:",
        "  the config's 'model.depth' was 2, and is now 3",
        "  the config's 'old' was 1, and is now not given",
        "  the config's 'new' was not given, and is now 'a'",
        "  the setting 'lr' was 1, and is now 0.5",
        "A folder holds one experiment. Do one of these:",
        "  to start afresh, use another folder;",
        "  to go on with the changes, pass "
        'accept_changes=["seed", "model.depth", "old", "new", "lr"]'
        " to defaults or Resume;",
        "  to branch off, use another folder and pass "
        f"start_from={json.dumps(str(Path('run/snapshots/2')))}.",
    ]
    accepted = ["seed", "model.depth", "old", "new", "lr"]
    tracker = train(4, config=config, lr=0.5, accept_changes=accepted, is_late=is_late)
    assert tracker.controls.state["weight"] == 3


@pytest.mark.parametrize(
    ("accepted", "is_enough"),
    [
        (True, True),
        (["data"], True),
        (["size[0]"], True),
        (["d*"], True),
        (["*.x"], False),
        ([], False),
    ],
)
def test_a_change_is_accepted_by_its_name_by_a_part_of_it_or_by_a_pattern(accepted, is_enough):
    train(1, config={"data": {"size[0]": 1}})
    try:
        step = train(2, config={"data": {"size[0]": 2}}, accept_changes=accepted).step
    except ValueError:
        step = None
    assert step == (2 if is_enough else None)


@pytest.mark.parametrize("wrong", ["lr", 1, None, [1], {"lr": 0.1}])
def test_a_wrong_type_is_refused_when_the_callback_is_made(wrong):
    for make in (ss.defaults, ss.Resume):
        with pytest.raises(TypeError, match="accept_changes must be True or a list of names"):
            make("run", accept_changes=wrong)


def test_an_accepted_rate_keeps_earlier_decays_and_needs_no_accepting_again():
    def start(steps, lr, **options):
        return train(steps, ss.Decay("lr", 0.5, ss.Every(2)), lr=lr, **options).controls.state

    assert start(2, 1.0) == {"weight": 2, "lr": 0.5}
    assert start(4, 8.0, accept_changes=["lr"]) == {"weight": 10, "lr": 2}
    assert start(5, 8.0) == {"weight": 12, "lr": 2}
    assert start(6, 16.0, accept_changes=True) == {"weight": 16, "lr": 2}
    before = contents(".")
    with pytest.raises(ValueError, match="'lr' was 16, and is now 1"):
        start(7, 1.0)
    assert contents(".") == before


class Client:
    def __repr__(self):
        return f"<Client session={random.random()}>"


def test_text_that_only_stands_for_an_object_is_not_compared():
    kept = []

    def config():
        kept.append([object(), lambda: 0])  # so that the next have other addresses
        return {"a": kept[-1], "b": repr(kept[-1]), "client": Client(), "token": str(kept)}

    train(1, config={**config(), "pad": "<pad>", "act": min})
    assert train(2, config={**config(), "pad": "<pad>", "act": min}).step == 2
    with pytest.raises(ValueError, match="(?s)'pad' was.*'act' was"):
        train(3, config={**config(), "pad": "<eos>", "act": max})


def test_the_text_of_a_thread_is_not_compared():
    assert [train(n, config={"feeder": threading.Thread()}).step for n in (1, 2)] == [1, 2]


def test_what_is_added_to_the_config_during_the_run_is_not_compared():
    noting = ss.when(ss.Every(1))(lambda tracker: tracker.config.update(seen=tracker.step))
    assert [train(steps, noting, config={"a": 1}).step for steps in (1, 2)] == [1, 2]


def test_a_rank_without_a_group_is_not_held_to_rank_0s_config(monkeypatch):
    train(1, config={"local_rank": 0})
    monkeypatch.setenv("RANK", "1")
    resuming = [ss.Resume("run/snapshots/{step}")]
    tracker = ss.Tracker(resuming, controls=DictControls(lr=1.0), config={"local_rank": 1})
    with pytest.warns(UserWarning, match="callbacks have changed"), tracker:
        assert tracker.step == 1


class Crash(Exception):
    pass


def in_stages(folder, set_rate, crash_at=None, has_one_tracker=True):
    """Three stages of four steps. Return the model."""
    controls, tracker = DictControls(weight=0, lr=1.0), None

    @ss.when(ss.Every(1))
    def crash(tracker):
        if tracker.step == crash_at:
            raise Crash

    for stage in (1, 2, 3):
        if tracker is None or not has_one_tracker:
            accepted = False if has_one_tracker or stage == 1 else ["stage", "lr"]
            callbacks = ss.defaults(
                folder, snapshot=ss.Every(1) | ss.AtEnd(), accept_changes=accepted
            )
            tracker = ss.Tracker(
                [*callbacks, ss.Decay("lr", 0.5, ss.At(2)), crash], controls=controls
            )
        controls.state["lr"] = set_rate(stage, controls.state["lr"])
        tracker.total_steps, tracker.config = 4 * stage, {"stage": stage}
        with tracker:
            loop(tracker)
    return controls.state


@pytest.mark.parametrize("crash_at", [3, 5, 7, 11, None])
@pytest.mark.parametrize(
    ("set_rate", "has_one_tracker"),
    [
        (lambda stage, rate: 10.0**stage, True),
        (lambda stage, rate: rate, True),
        (lambda stage, rate: rate * 10, True),
        (lambda stage, rate: 10.0**stage, False),
    ],
    ids=["new rates", "the same rate", "scaled rates", "a tracker for each"],
)
def test_a_script_in_stages_is_compared_with_the_stage_that_saved(
    set_rate, has_one_tracker, crash_at
):
    expected = in_stages("whole", set_rate, None, has_one_tracker)
    try:
        in_stages("cut", set_rate, crash_at, has_one_tracker)
    except Crash:
        assert crash_at
    assert in_stages("cut", set_rate, None, has_one_tracker) == expected


def test_a_change_to_the_stage_that_saved_is_refused():
    with pytest.raises(Crash):
        in_stages("run", lambda stage, rate: 1.0, crash_at=7)
    with pytest.raises(ValueError, match="'lr' was 1, and is now 3"):
        in_stages("run", lambda stage, rate: 3.0 if stage == 2 else 1.0)


def test_loading_everything_says_which_settings_it_replaces(caplog):
    train(1)
    ss.load_snapshot("run/snapshots/1", DictControls(lr=1.0), weights_only=False)
    assert not caplog.messages
    ss.load_snapshot("run/snapshots/1", DictControls(lr=0.25), weights_only=False)
    assert "'lr' from 0.25 to 1.0" in caplog.text
    assert "start_from" in caplog.text


def test_a_finished_run_calls_nothing_twice_and_can_still_be_made_longer(caplog):
    validate = ss.when(ss.AtEnd())(lambda tracker: tracker.report(val=1))
    for steps in (2, 2, 2, 3):
        train(steps, validate)
    assert ss.read_run("run/run.jsonl", "report").steps.tolist() == [2, 3]
    assert caplog.text.count("had already finished at step 2") == 2


def test_an_end_that_failed_after_its_snapshot_is_done_again():
    upload, fired = firings(ss.AtEnd(), priority=-200)
    with pytest.raises(ZeroDivisionError):
        train(2, ss.when(ss.AtEnd(), priority=-200)(lambda tracker: 1 / 0))
    for _ in range(2):
        train(2, upload)
    assert fired == [2]


@pytest.mark.filterwarnings("ignore:the callbacks have changed")
@pytest.mark.parametrize(("later", "step"), [([2], 2), ([], 9), ([5], 5), ([7, 2], 2)])
def test_a_final_stop_lasts_while_its_callback_is_in_the_list(later, step, caplog):
    train(9, ss.StopWhen(ss.At(2)))
    assert train(9, *(ss.StopWhen(ss.At(one)) for one in later)).step == step
    assert ("to train on, change or remove StopWhen(At(2))" in caplog.text) == (step == 2)


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize("fails_afterwards", [False, True])
def test_only_a_final_stop_outlasts_a_restart(final, fails_afterwards):
    class Stopper(ss.Callback):
        priority = -200

        def on_step_end(self, tracker):
            if tracker.step == 2:
                tracker.request_stop("enough", final=final)

        def on_end(self, tracker):
            if failures:
                raise failures.pop()

    failures = [Crash] * fails_afterwards
    try:
        train(9, Stopper())
    except Crash:
        assert fails_afterwards
    assert train(9, Stopper()).step == (2 if final else 9)


def test_a_range_that_starts_at_the_step_is_not_passed_over_as_well():
    seen = []
    for until in (3, 8):
        with ss.Tracker(ss.defaults("run"), controls=DictControls()) as tracker:
            for step in tracker.steps(range(tracker.step, until)):
                seen.append(step)
                tracker.record(loss=1.0)
    assert seen == list(range(8))


@pytest.mark.parametrize("total_steps", [None, 9])
def test_a_loop_that_counts_its_own_epochs_is_told_that_it_repeats_them(total_steps, caplog):
    for crash_at in (5, None):
        callbacks = ss.defaults("run", snapshot=ss.Every(1))
        tracker = ss.Tracker(callbacks, controls=DictControls(), total_steps=total_steps)
        try:
            with tracker:
                for _ in range(3):
                    for _ in tracker.steps("abc"):
                        tracker.record(loss=1.0)
                        if tracker.step == crash_at:
                            raise Crash
        except Crash:
            assert crash_at
    assert ("loop over tracker.epochs(n)" in caplog.text) == (tracker.step > 9) == (not total_steps)


@pytest.mark.parametrize("begins_steps", [False, True])
@pytest.mark.parametrize("kind", ["plain", "steps", "safe points"])
def test_a_resumed_loop_that_the_tracker_cannot_move_is_told_so(kind, begins_steps, caplog):
    for told in (False, kind == "plain"):
        with ss.Tracker(ss.defaults("run"), controls=DictControls()) as tracker:
            items = range(tracker.step, tracker.step + 3)
            for _ in tracker.steps(items) if kind == "steps" else items:
                if kind == "safe points":
                    tracker.safe_point()
                if begins_steps:
                    tracker.begin_step()
                tracker.record(loss=1.0)
        assert caplog.text.count("has already taken 3 steps, and its loop repeats them") == told


@pytest.mark.parametrize("begins_steps", [False, True])
def test_a_long_epoch_without_steps_warns_that_it_starts_again(begins_steps):
    def start(crash_at=None):
        callbacks = ss.defaults("run", snapshot=ss.Every(150))
        with ss.Tracker(callbacks, controls=DictControls()) as tracker:
            for _ in tracker.epochs(1):
                for _ in range(200):
                    if tracker.step == crash_at:
                        raise Crash
                    if begins_steps:
                        tracker.begin_step()
                    tracker.record(loss=1.0)

    with pytest.raises(Crash):
        start(crash_at=160)
    with pytest.warns(UserWarning, match="had trained on 150 items before the resume"):
        start()


def test_a_stage_that_stopped_early_stays_stopped_when_a_later_one_is_resumed():
    def start(crash_at=None):
        crash = ss.when(ss.At(crash_at or 99))(lambda tracker: 1 / 0)
        callbacks = [*ss.defaults("run", snapshot=ss.Every(1)), ss.StopWhen(ss.At(2)), crash]
        tracker, ends = ss.Tracker(callbacks, controls=DictControls(weight=0, lr=1.0)), []
        for tracker.total_steps in (50, 6):
            with tracker:
                ends.append(loop(tracker).step)
        return ends

    with pytest.raises(ZeroDivisionError):
        start(crash_at=4)
    assert start() == [3, 6]


def test_the_order_of_a_set_inside_an_objects_text_is_not_compared_and_a_ufunc_is():
    train(1, config={"filter": "partial(keep, {'a', 'b'})", "act": np.tanh})
    train(2, config={"filter": "partial(keep, {'b', 'a'})", "act": np.tanh})
    with pytest.raises(ValueError, match="'act' was"):
        train(3, config={"filter": "partial(keep, {'b', 'a'})", "act": np.exp})
