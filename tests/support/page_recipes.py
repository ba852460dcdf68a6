"""Runs the manual's recipes, as its pages show them."""

import re

import numpy as np

import stepsignal as ss
from helpers import sections_of

#: The scores of three steps, of which the second is the best.
SCORES = (0.9, 0.2, 0.7)


def run_recipe(page, heading, **names):
    """Run a section's last block with the names that it leaves to the reader. Return its names."""
    section = sections_of(f"docs/{page}.md")[heading]
    names.update(ss=ss)
    exec(re.findall(r"```py(?:thon)?\n(.*?)```", section, re.DOTALL)[-1], names)
    return names


class ScoredRun:
    """Scores each step by `SCORES`, and keeps what ``predict`` has returned after it."""

    folder = "runs/a"

    def __init__(self, predict):
        self.outputs = []

        @ss.when(ss.Every(1))
        def validate(tracker):
            self.outputs.append(np.array(predict()))
            tracker.report({"eval/loss": SCORES[tracker.step - 1]})

        self.callbacks = [*ss.defaults(self.folder, best="eval/loss"), validate]

    def train(self, controls, step):
        """Train in a loop of our own, where ``step`` makes an update and returns its loss."""
        with ss.Tracker(self.callbacks, controls=controls) as tracker:
            for _ in tracker.steps(SCORES):
                tracker.record(loss=step())

    def check_is_best(self, output):
        matches = [np.allclose(output, one, rtol=1e-5, atol=1e-6) for one in self.outputs]
        assert matches == [False, True, False], (output, self.outputs)
