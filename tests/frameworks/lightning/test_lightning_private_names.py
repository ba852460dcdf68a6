"""What becomes of recording and of each action if Lightning renames a private name."""

import importlib
import re
import warnings

import pytest

import stepsignal as ss
from lightning_model import Scale, loader, pl, trainer_for
from renaming import ADAPTERS, gone, listing_patches, private_names_in, renamed
from stepsignal.testing import Job
from torch_optimizers import LooksAhead

ENVIRONMENTS = importlib.import_module(f"{pl.__name__}.plugins.environments")
#: The names without which each action is refused. The actions above it do not need them.
REFUSED = {
    "RestoreWeights": "fit_loop epoch_loop val_loop on_advance_end run",
    "Snapshot": "_load_combined_loader_states on_run_start _logger_connector _callback_metrics",
    "Resume": """
        _restarting _batches_that_stepped _data_fetcher done epoch_progress batch_progress
        optim_progress manual_optimization optim_step_progress completed on_iteration_done
    """,
}
#: For each warning, the names whose lack brings it.
WARNED = {
    "some of what training gives to self.log is left out": """
        fit_loop epoch_loop _results _forward_cache _forked_name _get_cache has_reset meta fx
    """,
    "a step has the values of its last forward pass": "fit_loop epoch_loop _training_step",
    "what on_train_epoch_end logs is left out": "_logger_connector on_epoch_end",
    "the config has no hyperparameters": "_log_hyperparams",
    "trainer.validate after a fit is taken for a test": "fit_loop epoch_loop val_loop _data_source",
}
FOR_THROUGHPUT = ["_on_before_fetch", "_on_after_fetch"]
FOR_SLURM = ["_accelerator_connector", "_signal_connector", "_slurm_sigusr_handler_fn"]
#: tests/frameworks/distributed shows that a snapshot of several ranks is refused without these.
FOR_RANKS = ["_signal_connector", "_sigterm_notifier_fn"]
NAMES = {
    *" ".join([*REFUSED.values(), *WARNED.values()]).split(),
    *(FOR_THROUGHPUT + FOR_SLURM + FOR_RANKS),
}


class Logging(Scale):
    """It uses all that the adapter reads through a private name."""

    def __init__(self, job):
        super().__init__(job)
        self.save_hyperparameters({"width": 8})

    def training_step(self, x):
        self.log("x", x.sum(), on_epoch=True)
        return (self.weight * x).square().mean()

    def configure_optimizers(self):
        return LooksAhead(self.parameters(), self.job.lr, self.job.momentum)


def fit(module, *callbacks, **options):
    """Return the history, and what each warning about a private name says is the consequence."""
    from stepsignal.adapters.lightning import TrackerCallback

    history, job = ss.History(), module.job
    trainer = trainer_for(job, TrackerCallback(ss.Tracker([history, *callbacks])), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, loader(job.batches), loader(job.validation))
    parts = (str(one.message).partition(": stepsignal relies on ") for one in caught)
    return history, sorted(consequence for consequence, found, _ in parts if found)


def actions(folder):
    return {
        "RestoreWeights": ss.RestoreWeights(folder / "s", ss.At(99)),
        "Snapshot": ss.Snapshot(folder / "s", ss.AtEnd()),
        "Resume": ss.Resume(folder / "s"),
    }


@pytest.mark.parametrize("name", sorted(NAMES))
def test_recording_goes_on_and_what_needs_the_name_is_refused(name, tmp_path):
    if name == "on_iteration_done" and pl.__version__.startswith("2.4"):
        pytest.skip("it came with Lightning 2.5")
    job, folder = Job(tmp_path, validation=(1.0,)), tmp_path / "run"
    refused = next((label for label in REFUSED if name in REFUSED[label].split()), None)
    is_first_pass = name not in WARNED["a step has the values of its last forward pass"].split()
    with renamed(name):
        history, warned = fit(Logging(job))
        if refused is not None:
            with pytest.raises(ValueError, match=f"{refused} cannot work: .*{gone(name)}, which"):
                fit(Scale(job), ss.JsonLines(folder / "run.jsonl"), actions(folder)[refused])
            assert (job.steps_begun, folder.exists()) == (0, False)
        allowed = list(actions(folder).items())
        allowed = allowed[: list(REFUSED).index(refused)] if refused else allowed
        decayed = fit(Scale(job), ss.Decay("lr", 0.25, ss.At(2)), *dict(allowed).values())[0]
    assert warned == sorted(text for text in WARNED if name in WARNED[text].split())
    rows, reports = history.window(), history.window("report")
    assert (rows.steps.tolist(), rows.epochs.tolist()) == ([1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 1, 1])
    if is_first_pass:
        assert rows["loss"].tolist() == pytest.approx([*map(job.loss_of, range(1, 7))])
    scores = [job.weight_after(step) ** 2 for step in (3, 6)]
    assert reports["eval/loss"].tolist() == pytest.approx(scores)
    assert set(reports.names) <= {"eval/loss", "epoch/x"}
    expected = [job.loss_of(step, 2, 0.25) for step in range(1, 7)]
    assert decayed.window()["loss"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", FOR_THROUGHPUT)
def test_speed_is_measured_without_the_wait_for_data(name, tmp_path):
    with renamed(name):
        history, warned = fit(Scale(Job(tmp_path)), ss.Throughput())
    assert warned == ["the wait for data is not measured"]
    assert "speed/steps_per_second" in history.window()


@pytest.mark.parametrize("name", FOR_SLURM)
def test_under_slurm_one_warning_says_what_becomes_of_its_notice(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    with renamed(name):
        history, warned = fit(Scale(Job(tmp_path)), plugins=[ENVIRONMENTS.SLURMEnvironment()])
    assert ([text[:14] for text in warned], len(history.window())) == (["Slurm's notice"], 6)


def test_the_tables_have_every_private_name():
    source = (ADAPTERS / "lightning/internals.py").read_text(encoding="utf-8")
    in_paths = set(re.findall(r'(?<=[."])_[a-z]\w*', source))
    assert in_paths | private_names_in("lightning") <= NAMES


@pytest.mark.parametrize(
    ("kind", "checkpoints", "expected"),
    [
        (Scale, False, {"_LoggerConnector.on_epoch_end"}),
        (Scale, True, {"ModelCheckpoint.on_train_epoch_end"}),
        (
            Logging,
            False,
            {"_LoggerConnector.on_epoch_end", "_AutomaticOptimization._training_step"},
        ),
    ],
)
def test_the_patches_of_a_run_that_only_records(kind, checkpoints, expected, tmp_path):
    with listing_patches() as patches:
        module = kind(Job(tmp_path, validation=(1.0,)))
        fit(module, ss.JsonLines(tmp_path / "run.jsonl"), enable_checkpointing=checkpoints)
    assert patches == expected
