"""A run goes from 2 ranks to 1 and on to 3, against one with a plain model that nothing stops."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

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


@pytest.mark.parametrize(
    "layout", ["tied", "tensor parallel", "factored", "compiled", "replicated"]
)
def test_it_goes_on_whatever_the_layout(moved, layout, tmp_path):
    runpy.run_path(str(SCRIPT))["train"](layout, 9, tmp_path)
    found, whole = (ss.read_run(one / f"{layout}.jsonl") for one in (moved[0], tmp_path))
    assert found["calls"].tolist() == [1, 2, 3, 4, 5, 6, 7, 3, 4]
    for name in ("loss", "grad/norm", "average"):
        assert found[name].tolist() == pytest.approx(whole[name].tolist(), 1e-4)


@pytest.mark.parametrize("layout", ["tied", "replicated"])
@pytest.mark.parametrize(("name", "ranks"), [("early", 2), ("last", 3)])
def test_each_rank_has_written_and_checksummed_a_file(moved, layout, name, ranks):
    """The early snapshot was written in the background, and the last one in the loop."""
    manifest = json.loads((moved[0] / layout / name / "snapshot.json").read_text())
    expected = {f"model.pt.shards/__{rank}_0.distcp": rank for rank in range(1, ranks)}
    assert manifest["writers"] == expected


def test_pytorchs_own_tools_read_the_shards(moved, tmp_path):
    dcp_to_torch_save(moved[0] / "replicated/early/model.pt.shards", tmp_path / "whole.pt")
    runpy.run_path(str(SCRIPT))["train"]("replicated", 2, tmp_path)
    expected = torch.load(tmp_path / "replicated/early/model.pt")["model"]["0.weight"]
    found = torch.load(tmp_path / "whole.pt")[repr(("model", "0.weight"))]
    torch.testing.assert_close(found, expected)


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
