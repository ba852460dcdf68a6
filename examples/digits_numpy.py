"""Softmax regression on handwritten digits, in a hand-written NumPy loop."""

import numpy as np

import shared
import stepsignal as ss

FOLDER = "runs/digits-numpy"

train, (validation_images, validation_labels) = shared.load_data()
loader = shared.batches(*train)
weights, bias = np.zeros((64, 10)), np.zeros(10)


def train_step(images, labels, lr=0.5):
    scores = images @ weights + bias
    chances = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    gradient = (chances - np.eye(10)[labels]) / len(labels)
    weights[:] -= lr * images.T @ gradient
    bias[:] -= lr * gradient.sum(axis=0)
    return -np.log(chances[np.arange(len(labels)), labels]).mean()


def accuracy():
    return np.mean((validation_images @ weights + bias).argmax(axis=1) == validation_labels)


def save(path):
    np.savez(f"{path}.npz", weights=weights, bias=bias)


def load(path):
    with np.load(f"{path}.npz") as saved:
        weights[:], bias[:] = saved["weights"], saved["bias"]


with ss.Tracker(ss.defaults(FOLDER), controls=ss.Controls(save=save, load=load)) as tracker:
    for _ in tracker.epochs(shared.EPOCHS):
        for images, labels in tracker.steps(loader):
            tracker.record(loss=train_step(images, labels))
        tracker.report({"eval/accuracy": accuracy()})

shared.summarize(FOLDER)
