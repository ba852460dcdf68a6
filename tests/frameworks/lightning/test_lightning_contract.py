import stepsignal as ss
from lightning_model import build, loader
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.testing import RECIPES, AdapterContract, Job


class TestLightning(AdapterContract, ReleasedSample, Resuming):
    sample, recipes = "lightning", RECIPES
    monitors = ("OptimizerSettings", "GradientNorms")
    has_loader_workers = True

    def train(self, tracker, job):
        trainer, module, data = build(job, TrackerCallback(tracker))
        path = job.folder / "own.ckpt"
        trainer.fit(
            module, data, loader(job.validation), ckpt_path=path if job.epochs_done else None
        )
        trainer.save_checkpoint(path)
        return trainer

    def evaluate_after(self, tracker, trainer, batches, phase):
        trainer.limit_val_batches = 1.0
        evaluate = trainer.test if phase == "test" else trainer.validate
        evaluate(trainer.lightning_module, loader(batches), verbose=False)

    def test_hyperparameters_that_are_kept_from_loggers_stay_out_of_the_config(self, tmp_path):
        tracker = ss.Tracker()
        trainer, module, data = build(Job(folder=tmp_path, epochs=1), TrackerCallback(tracker))
        module.save_hyperparameters({"login": "hunter2"}, logger=False)
        trainer.fit(module, data)
        assert (module.hparams.login, "login" in tracker.config) == ("hunter2", False)

    def test_the_hyperparameters_are_the_config(self, tmp_path):
        tracker = ss.Tracker()
        trainer, module, data = build(Job(folder=tmp_path, epochs=1), TrackerCallback(tracker))
        module.save_hyperparameters({"width": 8, "hub_token": "abc", "data": list(range(200_000))})
        trainer.fit(module, data)
        found = [tracker.config.get(key) for key in ("width", "hub_token", "data", "max_epochs")]
        assert found == [8, "***", None, 1]
