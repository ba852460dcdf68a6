import math
import runpy

import pytest

import stepsignal as ss
from helpers import ROOT

STEPS = 160


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/char_transformer.py"))


def train(example, folder, *flags):
    return example["train"](example["parse"]([str(folder), "--steps", str(STEPS), *flags]))


def test_it_recovers_from_poison_also_across_a_resume(example, tmp_path, monkeypatch):
    clean = train(example, tmp_path / "clean")
    rows = ss.read_run(tmp_path / "clean/run.jsonl")
    assert rows["lr"].tolist() == [example["rate_at"](step, STEPS) for step in range(STEPS)]
    assert (rows["tokens/total"][-1], "rollback/to_step" in clean.latest) == (STEPS * 512, False)
    assert max(rows["grad/norm"]) == pytest.approx(1, rel=1e-4)

    def fail_once(step, total):
        if step == 110:
            monkeypatch.undo()
            raise InterruptedError
        return example["rate_at"](step, total)

    monkeypatch.setitem(example["train"].__globals__, "rate_at", fail_once)
    with pytest.raises(InterruptedError):
        train(example, tmp_path / "poisoned", "--poison")
    recovered = train(example, tmp_path / "poisoned", "--poison")
    assert ss.read_run(tmp_path / "poisoned/run.jsonl").steps.tolist() == [*range(1, STEPS + 1)]
    assert recovered.latest["rollback/to_step"] == 80
    assert recovered.latest["eval/loss"] == pytest.approx(clean.latest["eval/loss"], rel=0.05)
    assert clean.latest["eval/loss"] < math.log(128) / 1.8


def test_without_rollback_it_is_ruined(example, tmp_path):
    assert "loss is nan" in train(example, tmp_path, "--poison", "--no-rollback").stop_reason
