import stepsignal as ss
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.transformers import TrackerCallback
from stepsignal.testing import RECIPES, AdapterContract, Job
from transformers_model import trainer_for


class TestTrainer(AdapterContract, ReleasedSample, Resuming):
    sample, recipes = "transformers", RECIPES
    monitors = ("OptimizerSettings", "GradientNorms")
    has_loader_workers = True
    lacks = {"two optimizers": "the Trainer takes one"}
    refuses = {"endless data": "Endless is opened afresh"}

    def train(self, tracker, job):
        trainer = trainer_for(job, TrackerCallback(tracker), save_strategy="epoch")
        trainer.train(resume_from_checkpoint=job.epochs_done > 0)
        return trainer

    def evaluate_after(self, tracker, trainer, batches, phase):
        trainer.evaluate([{"labels": x} for x in batches])

    def test_the_arguments_are_the_config(self, tmp_path):
        tracker = ss.Tracker()
        self.train(tracker, Job(folder=tmp_path, epochs=2, lr=0.125))
        config = tracker.config
        assert [config["num_train_epochs"], config["per_device_train_batch_size"]] == [2, 1]
