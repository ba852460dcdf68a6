"""A sweep over the learning rate and the batch size, on the digits. It ends in a ranking."""

import itertools
import subprocess
import sys

import numpy as np

import shared
import stepsignal as ss

FOLDER, EPOCHS = "runs/sweep", 8

(train_images, train_labels), (validation_images, validation_labels) = shared.load_data()


def train(folder, lr, batch_size):
    weights, bias = np.zeros((64, 10)), np.zeros(10)
    cuts = range(batch_size, len(train_labels), batch_size)
    loader = list(zip(np.split(train_images, cuts), np.split(train_labels, cuts)))
    config = {"lr": lr, "batch_size": batch_size, "epochs": EPOCHS}
    with ss.Tracker(ss.defaults(folder, snapshot=None), config=config) as tracker:
        for _ in tracker.epochs(EPOCHS):
            for images, labels in tracker.steps(loader):
                scores = images @ weights + bias
                chances = np.exp(scores - scores.max(axis=1, keepdims=True))
                chances /= chances.sum(axis=1, keepdims=True)
                gradient = (chances - np.eye(10)[labels]) / len(labels)
                weights -= lr * images.T @ gradient
                bias -= lr * gradient.sum(axis=0)
                tracker.record(loss=-np.log(chances[np.arange(len(labels)), labels]).mean())
            guesses = (validation_images @ weights + bias).argmax(axis=1)
            tracker.report({"eval/accuracy": np.mean(guesses == validation_labels)})


def stepsignal(arguments):
    print(f"\n$ stepsignal {arguments}", flush=True)
    subprocess.run([sys.executable, "-m", "stepsignal", *arguments.split()], check=True)


for number, settings in enumerate(itertools.product((0.01, 0.1, 1.0), (32, 96)), 1):
    train(f"{FOLDER}/{number}", *settings)

stepsignal(f"compare {FOLDER} --by eval/accuracy --mode max")
stepsignal(f"plot {FOLDER} --name loss --name eval/accuracy --smooth 10 -o {FOLDER}/curves.png")
stepsignal(f"plot {FOLDER} --by eval/accuracy --mode max -o {FOLDER}/runs.html")
