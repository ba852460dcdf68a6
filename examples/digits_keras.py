"""A small Keras network on handwritten digits, five steps to a device call."""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras

import shared
import stepsignal as ss
from stepsignal.adapters.keras import TrackerCallback

FOLDER = "runs/digits-keras"

keras.utils.set_random_seed(0)
train, validation = shared.load_data()
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
loss, optimizer = "sparse_categorical_crossentropy", keras.optimizers.Adam(0.01)
model.compile(optimizer, loss, metrics=["accuracy"], steps_per_execution=5)

with TrackerCallback(ss.Tracker(ss.defaults(FOLDER))) as callback:
    model.fit(*train, shared.BATCH_SIZE, shared.EPOCHS, 0, [callback], validation_data=validation)

shared.summarize(FOLDER)
