import os
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("helpers", "public_api", "released", "resuming", "faults")
pytest.register_assert_rewrite(
    "dashboard_runs", "torch_staging", "forked_ranks", "stepsignal.testing"
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# A shell's background job starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        bases = item.cls.__mro__ if item.cls else ()
        if any(base.__module__.startswith("stepsignal.testing") for base in bases):
            item.add_marker("contract")


@pytest.fixture
def signal_variables(monkeypatch):
    """Unset Ascend's variables, and return a function that reads them."""
    names = ("STEP_NOW", "TOTAL_STEP", "LOSS_NOW", "TARGET_LOSS")
    for name in names:
        monkeypatch.setenv(name, "")  # so that it is put back afterwards
        monkeypatch.delenv(name)
    return lambda: {name: os.environ[name] for name in names if name in os.environ}
