import pytest
import tensorflow as tf

from page_recipes import ScoredRun, run_recipe
from stepsignal.adapters.tensorflow import TensorFlowControls

X = [1.0, 2.0]


class Scale(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(1.0)

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def __call__(self, x):
        return self.weight * x


@pytest.mark.varies
@pytest.mark.parametrize("is_new", [False, True], ids=["trained model", "new model"])
def test_the_recipe_exports_the_best_model(is_new, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer = Scale(), tf.keras.optimizers.Adam(0.1)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, model.weight), model.weight)])
        return loss

    run = ScoredRun(lambda: model(X))
    run.train(TensorFlowControls(model=model, optimizer=optimizer), step)

    run_recipe(
        "tensorflow",
        "Eager loops",
        tf=tf,
        TensorFlowControls=TensorFlowControls,
        folder=run.folder,
        model=Scale() if is_new else model,
    )
    run.check_is_best(tf.saved_model.load("exported")(X))
