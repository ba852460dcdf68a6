from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.transformers import TrackerCallback
from stepsignal.testing import RECIPES, AdapterContract
from transformers_model import trainer_for


class TestTrainer(AdapterContract, ReleasedSample, Resuming):
    sample, recipes = "transformers", RECIPES
    monitors = ("OptimizerSettings", "GradientNorms")
    lacks = {"two optimizers": "the Trainer takes one"}
    refuses = {"endless data": "Endless is opened afresh"}

    def train(self, tracker, job):
        trainer = trainer_for(job, TrackerCallback(tracker), save_strategy="epoch")
        trainer.train(resume_from_checkpoint=job.epochs_done > 0)
