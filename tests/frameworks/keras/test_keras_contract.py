import pytest

import stepsignal as ss
from keras_model import BACKEND, IS_KERAS_2, VERSION, BeforeStep, data, fit, recipe_for
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.keras import TrackerCallback
from stepsignal.testing import RECIPES, AdapterContract, Job


class TestKeras(AdapterContract, ReleasedSample, Resuming):
    sample, recipes = "keras", RECIPES
    refuses = {"own schedule": "LearningRateScheduler would overwrite"}
    monitors = ("OptimizerSettings",)
    has_loader_workers = True
    lacks = {}
    if IS_KERAS_2:
        lacks["accumulation"] = "Keras 2's optimizers do not accumulate"
    if BACKEND == "jax" and VERSION < (3, 16):
        lacks["two optimizers"] = "on JAX that takes a MultiOptimizer"

    def train(self, tracker, job):
        model, others, options = recipe_for(job)
        validation = data(job.validation) if job.validation else None
        with TrackerCallback(tracker) as callback:
            listed = [callback, *others] if job.adapter_first else [*others, callback]
            fit(model, job, BeforeStep(job), *listed, validation_data=validation, **options)
        return model

    def evaluate_after(self, tracker, model, batches, phase):
        model.evaluate(*data(batches), callbacks=[TrackerCallback(tracker)], verbose=0)

    def check_sample(self, *arguments):
        if IS_KERAS_2:
            pytest.skip("the samples were written under Keras 3")
        super().check_sample(*arguments)

    def test_the_arguments_are_the_config(self, tmp_path):
        tracker = ss.Tracker()
        self.train(tracker, Job(folder=tmp_path, epochs=2, lr=0.125))
        config = tracker.config
        assert [config["epochs"], config["optimizer"]["learning_rate"]] == [2, 0.125]
