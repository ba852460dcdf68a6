"""Each lowest version that pyproject.toml allows is one that some environment runs."""

from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FLOORS = {
    (requirement.name, clause.version)
    for texts in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for requirement in map(Requirement, texts)
    for clause in requirement.specifier
    if clause.operator == ">="
}


@pytest.mark.parametrize(("name", "floor"), sorted(FLOORS))
def test_a_floor_is_pinned_somewhere(name, floor):
    lines = [line for file in ROOT.glob("requirements/*") for line in file.read_text().splitlines()]
    pinned = [Version(line.split("==")[1]) for line in lines if line.startswith(f"{name}==")]
    wanted = (*Version(floor).release, 0)[: max(2, len(Version(floor).release))]
    assert wanted in [version.release[: len(wanted)] for version in pinned]
