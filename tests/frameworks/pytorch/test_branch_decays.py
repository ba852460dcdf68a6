import runpy

import numpy as np
import pytest

import stepsignal as ss
from helpers import ROOT


def test_each_decay_follows_its_curve_and_beats_the_trunk(tmp_path, monkeypatch, capfd):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/branch_decays.py"))
    done = np.arange(135) / 135
    curves = {"linear": 1 - done, "cosine": np.cos(np.pi * done / 2) ** 2, "sqrt": 1 - done**0.5}
    first_losses = set()
    for name, curve in curves.items():
        rows = ss.read_run(f"runs/decays/{name}/run.jsonl")
        assert rows.steps.tolist() == list(range(361, 496))
        assert rows["lr"] == pytest.approx(0.03 * curve)
        first_losses.add(rows["loss"][0])
    assert len(first_losses) == 1  # all begin with the same weights and the same batch
    ranked = [line.split()[-2] for line in capfd.readouterr().out.splitlines()[-4:]]
    assert (set(ranked[:3]), ranked[3]) == (set(curves), "none")
