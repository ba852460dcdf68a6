"""What happens when a release of Chainer renames a private name that the adapter uses."""

import shutil
import warnings

import pytest
from chainer.training import extensions

import stepsignal as ss
from chainer_model import RELEASED, released_recipe, run, trainer_for
from helpers import contents
from renaming import gone, listing_patches, private_names_in, renamed
from stepsignal.testing import Job

SAVING = ("Snapshot", "Resume", "Rollback")
#: The actions that need each name. Recording needs none.
NEEDED_BY = {
    "_extensions": (*SAVING, "Decay"),
    "priority": (*SAVING, "Decay"),  # of each entry there, as are "extension" and "trigger"
    "_iterators": ("Snapshot", "Resume"),
    "_attr": ("Snapshot", "Resume", "Decay"),
    "_optimizer": ("Snapshot", "Resume", "Decay"),
    "_t": ("Snapshot", "Resume"),
    "_last_value": ("Resume",),
    "_rate": ("Snapshot", "Resume"),
    "_loss_scaling_is_dynamic": (*SAVING, "GradientNorms"),
    "_loss_scale": (*SAVING, "GradientNorms"),
    "_loss_scaling_isnan_ever": SAVING,
    "_fp32_param": ("Resume", "Rollback", "RestoreWeights"),
    "_state": ("Rollback",),
    "_make_snapshot": (),  # only Throughput uses it, and warns
    "_interval_trigger": (),  # only a resume from a snapshot of release 0.2 uses these two
    "_summary": (),
    "is_changed": (),  # only a resume under ChainerMN uses it, which multi_node.py tries
}
ACTIONS = {
    "Snapshot": lambda path: [ss.Snapshot(path, ss.At(2))],
    "Resume": lambda path: [ss.Resume(path)],
    "Rollback": lambda path: [ss.Rollback(path, ss.Spike())],
    "RestoreWeights": lambda path: [ss.RestoreWeights(path, ss.At(99))],
    "Decay": lambda path: [ss.Decay("lr", 0.5, ss.At(2))],
    "GradientNorms": lambda path: [ss.GradientNorms()],
}


def trainer_with_snapshots(job):
    trainer = trainer_for(job)
    trainer.extend(extensions.snapshot(writer=lambda *_: None))
    return trainer


@pytest.mark.parametrize("name", NEEDED_BY)
def test_recording_goes_on_and_only_the_actions_that_need_the_name_are_refused(name, tmp_path):
    job = Job(tmp_path, validation=(1.0,))
    with renamed(name), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        history = run(trainer_with_snapshots(job))
        said = [str(one.message) for one in caught if one.category is UserWarning]
        for action, make in ACTIONS.items():
            trainer, folder = trainer_for(job), tmp_path / action
            callbacks = ss.JsonLines(folder / "run"), *make(folder / "s")
            if action in NEEDED_BY[name]:
                with pytest.raises(ValueError, match=f"{action}.* cannot work.*{gone(name)}"):
                    run(trainer, *callbacks)
                assert (trainer.updater.iteration, folder.exists()) == (0, False)
            elif action != "Rollback":  # that needs a Snapshot as well
                assert len(run(trainer, *callbacks).window()) == 6
    assert history.window()["loss"].tolist() == pytest.approx([*map(job.loss_of, range(1, 7))])
    scores = history.window("report")["eval/loss"].tolist()
    assert scores == pytest.approx([job.weight_after(step) ** 2 for step in (3, 6)])
    is_degraded = name in ("_extensions", "priority")
    assert len(history.window("eval")) == (0 if is_degraded else 2)
    assert [gone(name) in message for message in said] == [True] * is_degraded


def test_a_speed_that_includes_chainers_snapshots_is_warned_of(tmp_path):
    with renamed("_make_snapshot"), pytest.warns(UserWarning, match="speed includes") as caught:
        history = run(trainer_with_snapshots(Job(tmp_path)), ss.Throughput())
    assert (len(history.window()), [one.category for one in caught].count(UserWarning)) == (6, 1)


@pytest.mark.parametrize("name", ["_interval_trigger", "_summary"])
def test_the_patience_that_release_0_2_saved_is_not_dropped(name, tmp_path):
    shutil.copytree(RELEASED, tmp_path / "s")
    before = contents(tmp_path / "s")
    with renamed(name), pytest.raises(ValueError, match=f"Resume cannot work.*{gone(name)}"):
        released_recipe(tmp_path)
    assert contents(tmp_path / "s") == before


def test_the_table_is_complete():
    assert private_names_in("chainer") <= NEEDED_BY.keys()


def test_the_patches_for_recording(tmp_path):
    with listing_patches() as patches:
        run(trainer_with_snapshots(Job(tmp_path, validation=(1.0,))))
    assert patches == {"Trainer.stop_trigger", "Evaluator.evaluate", "Reporter.report"}
