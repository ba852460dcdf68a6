import tensorflow as tf

from public_api import check_api
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.tensorflow import TrackerHook
from stepsignal.testing import RECIPES, AdapterContract
from tf_model import session, v1
from tf_recipes import Recipe, batches_of, dtype_of


class TestSession(AdapterContract, ReleasedSample, Resuming):
    sample = "tensorflow"
    counts_batches = False
    recipes = RECIPES
    monitors = ("OptimizerSettings",)

    def train(self, tracker, job):
        size = len(job.batches)
        with tf.Graph().as_default():
            x = v1.placeholder(dtype_of(job), [])
            recipe = Recipe(job, x)
            weight, tensors = recipe.weight, None
            if job.recipe == "two optimizers":
                tensors = {"loss": recipe.loss, "other": recipe.other_loss}
            hook = TrackerHook(tracker, tensors, steps_per_epoch=size)

            def validate():
                trained = monitored.run(weight)
                if job.recipe == "swapped weights":
                    weight.load((trained + 1) / 2, monitored)
                self.evaluate(
                    TrackerHook(tracker) if tensors else hook, job, float(monitored.run(weight))
                )
                if job.recipe == "swapped weights":
                    weight.load(trained, monitored)

            own_files = str(job.folder / "own") if job.recipe in (None, "own schedule") else None
            with session(hook, checkpoint_dir=own_files) as monitored:
                if tracker.step > tracker.epoch * size and tracker.step % size == 0:
                    validate()  # resumed before it
                for done in range(tracker.step, job.epochs * size):
                    if monitored.should_stop():
                        break
                    job.before_step()
                    for batch in batches_of(job, done):
                        job.before_micro_batch()
                        for op in recipe.runs:
                            monitored.run(op, {x: batch})
                    if job.validation and (done + 1) % size == 0:
                        validate()

    def evaluate(self, hook, job, weight):
        with tf.Graph().as_default():
            v1.add_to_collection(v1.GraphKeys.EVAL_STEP, tf.constant(0))
            x = v1.placeholder(tf.float64, [])
            loss = tf.square(weight * x, name="loss")
            with v1.train.MonitoredSession(hooks=[hook]) as monitored:
                for batch in job.validation:
                    monitored.run(loss, {x: batch})


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.tensorflow")
    check_api("stepsignal.adapters.ascend")
