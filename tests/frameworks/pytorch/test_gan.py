import runpy

import numpy as np
import PIL.Image

import stepsignal as ss
from helpers import ROOT


def test_it_learns_the_digits_margins_and_a_resume_draws_the_same_samples(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples/gan.py"))
    for name, steps in (("whole", 200), ("resumed", 70), ("resumed", 200)):
        flags = [str(tmp_path / name), "--steps", str(steps), "--sample-every", "50"]
        example["train"](example["parse"](flags))
    whole, resumed = (
        ss.read_run(tmp_path / one / "run.jsonl", "report") for one in ("whole", "resumed")
    )
    assert resumed["samples"].tolist() == whole["samples"].tolist()
    assert len(list((tmp_path / "resumed/run.media").iterdir())) == len(whole) == 4
    assert resumed["verdicts/counts"].sum(axis=1).tolist() == [1440] * 4
    with PIL.Image.open(tmp_path / "resumed" / resumed["samples"][-1]) as image:
        grid = np.array(image)
    assert grid.shape == (38, 38)
    assert grid[:, ::10].mean() < 25 < 75 < grid[:, 4::10].mean()  # the digits' left edge is blank
