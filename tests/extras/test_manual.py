import re
import subprocess

import numpy as np
import pandas as pd
import pytest

import stepsignal as ss
from helpers import ROOT, check_demo, check_page, run_python


def test_the_numpy_demo_learns_and_a_rerun_leaves_each_step_once(tmp_path):
    check_demo("numpy", tmp_path)


@pytest.mark.parametrize(
    "page", ["tutorial", "how-it-works", "recording", "steering", "viewing", "extending"]
)
def test_the_examples_on_a_page_run(page, tmp_path):
    check_page(f"docs/{page}.md", tmp_path)


def test_the_reference_has_every_public_name_and_every_link_leads_somewhere():
    names = re.findall(r":(\w+)", (ROOT / "tests/support/public_api.txt").read_text())
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert {name for name in names if f"`{name}`" not in reference} == set()
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def test_pandas_reads_a_run_file(tmp_path):
    losses = [0.5, np.nan, np.inf, -np.inf]
    with ss.Tracker([ss.JsonLines(tmp_path / "run.jsonl")]) as tracker:
        for loss in losses:
            tracker.record(loss=loss)
    frame = pd.read_json(tmp_path / "run.jsonl", lines=True)
    assert frame["step"].tolist() == [1, 2, 3, 4]
    np.testing.assert_equal(frame["loss"].to_numpy(), losses)


@pytest.mark.parametrize(
    ("adapter", "extra"),
    [
        ("torch", "torch"),
        ("tensorflow", "tensorflow"),
        ("ascend", "tensorflow"),
        ("mindspore", "mindspore"),
        ("chainer", "chainer"),
        ("keras", "keras"),
        ("jax", "jax"),
        ("lightning", "lightning"),
        ("transformers", "transformers"),
    ],
)
def test_an_adapter_without_its_framework_names_the_extra(adapter, extra, tmp_path):
    result = run_python(f"import stepsignal.adapters.{adapter}", tmp_path)
    assert f'pip install ".[{extra}]"' in result.stderr


@pytest.mark.parametrize(
    ("training", "job", "asked"), [(0, 0, ""), (3, 3, ""), (138, 0, "requeue 7\n")]
)
def test_the_slurm_script_ends_as_the_training_does(training, job, asked, tmp_path):
    script = (ROOT / "docs/processes.md").read_text().split("```sh\n#!/bin/bash")[1].split("```")[0]
    commands = f'srun() {{ return {training}; }}; scontrol() {{ echo "$@"; }}; SLURM_JOB_ID=7'
    result = subprocess.run(["bash", "-c", commands + script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (job, asked)
