import numpy as np
import pytest

import stepsignal as ss
from keras_model import keras
from page_recipes import SCORES, ScoredRun, run_recipe
from stepsignal.adapters.keras import TrackerCallback

X = np.arange(8, dtype=np.float32).reshape(4, 2)


def new_model():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])


@pytest.mark.varies
def test_the_recipe_exports_the_best_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    model = new_model()
    model.compile(keras.optimizers.Adam(0.01), "mse")
    # During a fit on JAX, the weights can be read only through a Keras callback's `model`.
    reader = keras.callbacks.Callback()

    def predict():
        kernel, bias = reader.model.get_weights()
        return X @ kernel + bias

    run = ScoredRun(predict)
    with TrackerCallback(ss.Tracker(run.callbacks)) as callback:
        model.fit(X, X[:, :1] + 100, epochs=len(SCORES), callbacks=[reader, callback], verbose=0)

    run_recipe("tensorflow", "Keras", folder=run.folder, model=new_model())
    run.check_is_best(keras.models.load_model("model.keras").predict_on_batch(X))
