from lightning_model import build, loader
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.testing import RECIPES, AdapterContract


class TestLightning(AdapterContract, ReleasedSample, Resuming):
    sample, recipes = "lightning", RECIPES
    monitors = ("OptimizerSettings", "GradientNorms")

    def train(self, tracker, job):
        trainer, module, data = build(job, TrackerCallback(tracker))
        path = job.folder / "own.ckpt"
        trainer.fit(
            module, data, loader(job.validation), ckpt_path=path if job.epochs_done else None
        )
        trainer.save_checkpoint(path)
