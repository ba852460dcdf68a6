"""The data that every digits example uses."""

import numpy as np
from sklearn.datasets import load_digits

import stepsignal as ss

EPOCHS = 15
BATCH_SIZE = 32


def load_data():
    """Return (images, labels) for training and for validation."""
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    images = (digits.data[order] / 16).astype(np.float32)
    labels = digits.target[order].astype(np.int32)
    return (images[:1440], labels[:1440]), (images[1440:], labels[1440:])


def batches(images, labels):
    starts = range(0, len(labels), BATCH_SIZE)
    return [(images[at : at + BATCH_SIZE], labels[at : at + BATCH_SIZE]) for at in starts]


def summarize(folder):
    run_file = f"{folder}/run.jsonl"
    steps = len(ss.read_run(run_file))
    accuracy = ss.read_run(run_file, phase="report")["eval/accuracy"][-1]
    print(f"{steps} steps in {run_file}; validation accuracy {accuracy:.1%}")
