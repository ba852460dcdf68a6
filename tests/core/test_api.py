import pytest

import stepsignal as ss
from helpers import run_python
from public_api import check_api


@pytest.mark.parametrize("module", ["stepsignal", "stepsignal.adapters", "stepsignal.testing"])
def test_the_public_signatures_stand(module):
    check_api(module)


def test_the_import_loads_no_framework_and_no_sink(tmp_path):
    result = run_python("import sys, stepsignal; print(*sys.modules)", tmp_path)
    loaded = set(result.stdout.split())
    assert "stepsignal.core.callback" in loaded
    assert loaded.isdisjoint({"torch", "tensorflow", "jax", "tqdm", "stepsignal.sinks"})
    assert "stepsignal.layers" not in loaded


def test_every_public_name_can_be_found():
    assert set(ss.__all__) <= set(dir(ss))
    with pytest.raises(AttributeError, match="Trakcer"):
        _ = ss.Trakcer
