"""Softmax regression on handwritten digits, in a hand-written NumPy loop."""

import numpy as np

import shared
import stepsignal as ss

RUN_FILE = "runs/digits-numpy.jsonl"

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


tracker = ss.Tracker(shared.callbacks(RUN_FILE))
with tracker:
    for _ in tracker.epochs(shared.EPOCHS):
        for images, labels in tracker.steps(loader):
            tracker.record(loss=train_step(images, labels))
        tracker.report({"eval/accuracy": accuracy()})

shared.summarize(RUN_FILE)
