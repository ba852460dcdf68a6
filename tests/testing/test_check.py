"""The hardware check, on devices that are each broken in one way."""

import re

import numpy as np
import pytest

import stepsignal as ss
from helpers import check_device, run_python
from stepsignal.testing.check.checks import CHECKS
from stepsignal.testing.check.rigs import numpy as numpy_rig

EXACT, KEPT, OVERLAP, DRAWS = CHECKS


def rig_with(**parts):
    class Remote(np.ndarray):
        pass

    class Device(numpy_rig.NumpyRig):
        def put(self, array):
            return np.array(array).view(Remote)

        def seeded(self, seed):
            controls, draw = super().seeded(seed)
            return controls, parts["draws"](seed) if "draws" in parts else draw

    ss.register_array_type(
        Remote,
        copy=parts.get("copy", lambda array: array.copy()),
        fetch=parts.get("fetch", list),
        start=parts.get("start"),
    )
    return Device()


def through_float32(arrays):
    return [array.astype(np.float32).astype(array.dtype) for array in arrays]


def read_too_early(arrays):
    return lambda: [np.zeros_like(array) for array in arrays]


def fail(arrays):
    raise RuntimeError("device |lost\n\x1b[2J")


@pytest.mark.parametrize(
    ("fault", "failures"),
    [
        ({}, {}),
        ({"fetch": through_float32}, {EXACT: "step 1, count is 123456792, not 123456789"}),
        ({"copy": lambda array: array}, {KEPT: "step 1, loss is 5.0, not 0.0"}),
        ({"start": read_too_early}, {OVERLAP: "step 1, loss is 0.0, not 0.333"}),
        ({"draws": lambda seed: np.random.RandomState(seed).rand}, {DRAWS: "step 4, loss is"}),
        ({"draws": lambda seed: lambda: 0.5}, {DRAWS: "the same number twice"}),
        (
            {"fetch": fail},
            dict.fromkeys([EXACT, KEPT, OVERLAP, "Cost of logging"], r"device \|lost \x1b[2J"),
        ),
    ],
)
def test_each_check_fails_on_its_own_fault_alone(capsys, monkeypatch, fault, failures):
    monkeypatch.setattr(numpy_rig, "make", lambda device: rig_with(**fault))
    status, table = check_device(capsys, monkeypatch, "--framework", "numpy")
    failed = {title: text for title, text in table.items() if text.startswith("FAIL")}
    assert (status, failed.keys()) == (bool(failures), failures.keys())
    assert all(failures[title] in text for title, text in failed.items()), failed


def test_it_measures_both_costs(capsys, monkeypatch):
    table = check_device(capsys, monkeypatch, "--framework", "numpy")[1]
    for other in ("no logging", "`float(loss)`"):
        assert re.match(r"\d+\.\d{3} of the time", table[f"Logging each step, against {other}"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--device", "cuda"], "numpy on cuda"), (["--import", "no_such"], "named 'no_such'")],
)
def test_the_command_names_what_it_cannot_use(tmp_path, flags, cause):
    code = "import runpy; runpy.run_module('stepsignal.testing.check', run_name='__main__')"
    result = run_python(code, tmp_path, "--framework", "numpy", *flags)
    assert (result.returncode, cause in result.stderr) == (2, True)
