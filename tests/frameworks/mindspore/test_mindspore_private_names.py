"""Recording outlives a change to any private name, and an action that needs one is refused."""

import warnings

import mindspore as ms
import pytest
from mindspore import boost, nn

import stepsignal as ss
from ms_model import Accumulating, dataset, model_for, model_with_own_cell
from renaming import gone, listing_patches, private_names_in, renamed
from stepsignal.testing import Job

#: Each name, with the action that needs it, and the consequence that recording warns of.
NAMES = {
    "_CallbackManager": ("Snapshot", "must be the last of the callbacks"),
    "_stack": ("Resume", None),
    "ITERATORS_LIST": ("Resume", None),
    "_Iterator__ori_dataset": ("Resume", None),
    "_reset": ("Resume", None),
    "_dataset_helper": ("Resume", None),
    "_config": ("Resume", None),
    "_last_triggered_step": ("Resume", None),
    "_per_print_times": ("Resume", None),
    "_last_print_time": ("Resume", None),
    "best": ("Resume", None),
    "wait": ("Snapshot", None),
    "cooldown_counter": ("Snapshot", None),
    "_wait_async_thread_save_ckpt": ("Snapshot", None),
    "_wait_async_process_save_ckpt": ("Snapshot", None),
    "use_parallel": ("Snapshot", None),
    "global_step": ("OptimizerSettings", None),
    "_max_accumulation_step": ("Snapshot", "each batch counts as a step"),
    "_accumulation_step": ("Resume", "each batch counts as a step"),
    "_grad_accumulation": ("Rollback", None),
    "max_accumulation_step": ("Resume", "each batch counts as a step"),
    "accumulation_step": ("Snapshot", "each batch counts as a step"),
    "grad_accumulation": ("Rollback", None),
    "_KERNEL_SEED": (None, None),
}
ACTIONS = {
    "Resume": lambda path: [ss.Resume(path)],
    "Snapshot": lambda path: [ss.Snapshot(path, ss.At(1))],
    "Rollback": lambda path: [ss.Rollback(path, ss.Spike()), ss.Snapshot(path, ss.At(1))],
    "OptimizerSettings": lambda path: [ss.OptimizerSettings()],
}


def train(tracker, folder, name="", sinks=False):
    """Run two steps beside all of the callbacks whose names the adapter knows."""
    from stepsignal.adapters.mindspore import TrackerCallback

    job = Job(folder)
    model, batches = model_for(job), job.batches[:2]
    if "accumulation" in name:
        model, batches = model_with_own_cell(job, accumulating(name)), job.micro_batches[:4]
    others = [
        ms.train.ModelCheckpoint("n", str(folder / "own")),
        ms.train.LossMonitor(),
        ms.train.EarlyStopping(patience=9),
    ]
    if "accumulation" not in name:  # it needs the optimizer to have been given to the Model
        others.append(ms.train.ReduceLROnPlateau())
    model.fit(1, dataset(batches), dataset([1]), 1, [*others, TrackerCallback(tracker)], sinks)


def accumulating(name):
    """Return a cell that updates after two batches, and has MindSpore's attribute of this name."""

    class Boosted(Accumulating):
        """The boost level's cell runs only as a graph, so it comes along here without running."""

        def __init__(self, network, optimizer):
            nn.TrainOneStepCell.__init__(self, network, optimizer)
            self.boosted = boost.BoostTrainOneStepCell(network, optimizer, 1.0)
            self.boosted.max_accumulation_step = 2
            self.boosted.grad_accumulation = self.weights.clone("gathered")
            self.accumulate = boost.GradientAccumulation(2, optimizer)
            self.boosted.accumulation_step = self.accumulate._accumulation_step

    return Accumulating if name.startswith("_") else Boosted


@pytest.mark.parametrize("name", NAMES)
def test_recording_goes_on_and_the_action_is_refused(name, tmp_path, request, caplog):
    action, consequence = NAMES[name]
    job, history, path = Job(tmp_path), ss.History(), tmp_path / "run" / "{step}"
    with renamed(name):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(ss.Tracker([history]), tmp_path, name)
        if name == "_dataset_helper":
            request.getfixturevalue("sinking")
        if action is None:  # a resume then always says that random ops are not restored
            for _ in range(2):
                train(ss.Tracker([ss.Resume(path), ss.Snapshot(path, ss.At(1))]), tmp_path)
            assert "mindspore.ops is not restored" in caplog.text
        else:
            tracker = ss.Tracker([*ACTIONS[action](path), ss.JsonLines(tmp_path / "run.jsonl")])
            with pytest.raises(ValueError, match=f"{action} cannot work.*{gone(name)}"):
                train(tracker, tmp_path, name, sinks=name == "_dataset_helper")
            assert (tracker.step, [*tmp_path.glob("run*")]) == (0, [])
    losses = [job.loss_of(1), job.loss_of(2)]
    if "accumulation" in name and consequence:
        losses = [loss * share for loss in losses for share in (0.5, 1.5)]
    assert history.window()["loss"].tolist() == pytest.approx(losses, rel=1e-4)
    assert history.window("report")["eval/loss"] == pytest.approx([job.weight_after(2) ** 2])
    said = [str(one.message) for one in caught if "stepsignal relies" in str(one.message)]
    assert [consequence in text and gone(name) in text for text in said] == [True] * bool(
        consequence
    )


def test_the_table_has_every_private_name():
    assert private_names_in("mindspore") <= set(NAMES)


def test_recording_patches_only_three_hooks_of_the_manager(tmp_path):
    with listing_patches() as patches:
        train(ss.Tracker([ss.History(), ss.JsonLines(tmp_path / "run.jsonl")]), tmp_path)
    hooks = "on_train_epoch_begin", "on_train_step_end", "on_train_epoch_end"
    assert patches == {f"CallbackManager.{hook}" for hook in hooks}
