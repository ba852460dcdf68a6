"""What becomes of recording and of each action if transformers renames a private name."""

import warnings
from contextlib import nullcontext

import pytest
import transformers

import stepsignal as ss
from renaming import gone, listing_patches, private_names_in, renamed
from stepsignal.testing import Job
from transformers_model import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:safe points come before")
IS_OLD = transformers.__version__.startswith("4.")
OF_BOTH = {
    "_maybe_log_save_evaluate": "RestoreWeights",
    "_load_best_model": "Snapshot",  # with load_best_model_at_end
    "_load_rng_state": "Resume",
    "_globalstep_last_logged": "Resume",
    "losses": None,  # a variable of evaluation_loop, for an evaluation outside training
}
OF_5 = {
    "_run_epoch": "Snapshot",
    "_initial_global_step": "Resume",
    "epochs_trained": "Resume",
    "steps_trained_in_current_epoch": "Resume",
}
OF_4 = {
    "_inner_training_loop": "Resume",
    "current_gradient_accumulation_steps": "Resume",
    "skip_first_batches": "Resume",
}
#: Without it, only the count of tokens that TRL logs starts afresh at a resume.
OF_TRL = ["_total_train_tokens"]
#: For each name, the first of `actions` that is refused without it.
REFUSED = {**OF_BOTH, **(OF_4 if IS_OLD else OF_5)}


def actions(folder):
    return {
        "RestoreWeights": ss.RestoreWeights(folder / "s", ss.At(99)),
        "Snapshot": ss.Snapshot(folder / "s", ss.AtEnd()),
        "Resume": ss.Resume(folder / "s"),
        None: None,
    }


def prepared(job, *callbacks, **options):
    from stepsignal.adapters.transformers import TrackerCallback

    history = ss.History()
    return trainer_for(job, TrackerCallback(ss.Tracker([history, *callbacks])), **options), history


@pytest.mark.parametrize("name", REFUSED)
def test_recording_goes_on_and_what_needs_the_name_is_refused(name, tmp_path):
    job, folder, refused = Job(tmp_path, validation=(1.0,)), tmp_path / "run", REFUSED[name]
    best = {"load_best_model_at_end": True, "save_strategy": "epoch"}
    with renamed(name):
        if refused is not None:
            callbacks = ss.JsonLines(folder / "run.jsonl"), actions(folder)[refused]
            with pytest.raises(ValueError, match=f"{refused} cannot work: .*{gone(name)}"):
                prepared(job, *callbacks, **best)[0].train()
            assert (job.steps_begun, folder.exists()) == (0, False)
        trainer, history = prepared(job, **best)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*stepsignal relies on")
            trainer.train()
        allowed = list(actions(folder).values())[: list(actions(folder)).index(refused)]
        steering = ss.Decay("lr", 0.25, ss.At(2)), ss.StopWhen(ss.At(epoch=1)), *allowed
        trainer, steered = prepared(job, *steering)
        trainer.train()
    rows, reports = history.window(), history.window("report")
    assert rows["loss"].tolist() == pytest.approx([*map(job.loss_of, range(1, 7))])
    assert (rows.epochs.tolist(), reports.epochs.tolist()) == ([0, 0, 0, 1, 1, 1], [0, 1])
    scores = [job.weight_after(step) ** 2 for step in (3, 6)]
    assert reports["eval/loss"].tolist() == pytest.approx(scores)
    expected = [job.loss_of(step, 2, 0.25) for step in (1, 2, 3)]
    assert steered.window()["loss"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["_maybe_log_save_evaluate", "_run_epoch"])
def test_checkpoints_have_the_trackers_state_and_an_error_ends_the_run(name, tmp_path):
    def run(fail_at, checkpoint):
        job = Job(tmp_path, 9, validation=(1.0,), fail_at=fail_at)
        stop = ss.StopWhen(ss.Stalled("eval/loss", 3, mode="max"))
        trainer, history = prepared(job, stop, save_strategy="epoch")
        with pytest.raises(FloatingPointError) if fail_at else nullcontext():
            trainer.train(checkpoint)
        return history.window().steps.tolist()

    with renamed(name):
        assert (run(8, False)[-1], run(None, True)) == (7, [7, 8, 9, 10, 11, 12])


def test_without_its_variable_the_first_batch_of_an_evaluation_has_no_loss(tmp_path):
    with renamed("losses"):
        trainer, history = prepared(Job(tmp_path))
    with pytest.warns(UserWarning, match="first batch has no loss") as caught:
        trainer.evaluate([{"labels": x} for x in (1.0, 2.0, 3.0)])
    assert sum("relies on" in str(one.message) for one in caught) == 1
    assert (len(history.window("eval")), history.window("eval")["loss"].tolist()) == (3, [4, 9])


def test_the_table_has_every_private_name():
    found = private_names_in("transformers", "torch_trainers.py", "torch_validation.py")
    ours = {"_Controls", "_holds_reports", "_is_standalone", "_runtime"}
    assert found - ours <= {*OF_BOTH, *OF_4, *OF_5, *OF_TRL}


def test_the_patches_of_a_run_that_only_records(tmp_path):
    with listing_patches() as patches:
        job = Job(tmp_path, validation=(1.0,))
        prepared(job, ss.JsonLines(tmp_path / "run.jsonl"), save_strategy="epoch")[0].train()
    own = ["training_step", "save_model", "evaluate", "evaluation_loop", "prediction_step"]
    others = set()
    if IS_OLD:  # these, or `_run_epoch`, end the run on an error
        own += ["get_batch_samples", "_maybe_log_save_evaluate"]
        others = {"CallbackHandler.call_event", "Accelerator.clip_grad_norm_"}
        others.add("AcceleratedOptimizer.step")
    else:
        own.append("_run_epoch")
    of_framework = {patch for patch in patches if not patch.startswith("Evaluations.")}
    assert of_framework == {f"InOrder.{name}" for name in own} | others
