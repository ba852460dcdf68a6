"""A run goes from 2 ranks to 1 and on to 3, against one with a plain model that nothing stops."""

import runpy
from pathlib import Path

import pytest

import stepsignal as ss
from group_contract import ranks_of, run_all

SCRIPT = Path(__file__).with_name("layouts.py")


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder, outputs = tmp_path_factory.mktemp("layouts"), []
    for size, total in ((2, 3), (1, 5), (3, 9)):
        codes, output = run_all(ranks_of(SCRIPT, str(total), size=size), folder)
        assert not any(codes), output
        outputs.append((output, ss.read_run(folder / "tied.jsonl").times[-1]))
    return folder, outputs


@pytest.mark.parametrize("layout", ["tied", "tensor parallel", "factored", "compiled"])
def test_it_goes_on_whatever_the_layout(moved, layout, tmp_path):
    runpy.run_path(str(SCRIPT))["train"](layout, 9, tmp_path)
    found, whole = (ss.read_run(one / f"{layout}.jsonl") for one in (moved[0], tmp_path))
    assert found["calls"].tolist() == [1, 2, 3, 4, 5, 6, 7, 3, 4]
    for name in ("loss", "grad/norm", "average"):
        assert found[name].tolist() == pytest.approx(whole[name].tolist(), 1e-4)


def test_no_start_was_afresh(moved):
    times = ss.read_run(moved[0] / "tied.jsonl").times
    assert [times[2], times[4], times[8]] == [time for _, time in moved[1]]


def test_the_first_fsdp_is_refused_by_name(moved):
    for label in ("Snapshot", "GradientNorms"):
        assert f"{label} cannot work: no rank holds all that FullySharded" in moved[1][0][0]


def test_the_stages_of_a_pipeline_are_refused(moved):
    for cause in ("a mesh of only some ranks", "weights of other shapes"):
        assert cause in moved[1][0][0]
    assert not (moved[0] / "refused").exists()
