import importlib.util
import sys
from pathlib import Path

import pytest

from group_contract import GroupContract, run_all
from tf_cluster import workers_of

HERE = Path(__file__).parent
KERAS_2 = "tf_keras" if importlib.util.find_spec("tf_keras") else "keras"


def check(commands, folder):
    codes, output = run_all(commands, folder)
    assert codes == [0], output


class TestGroup(GroupContract):
    @staticmethod
    def commands(scenario):
        return workers_of(HERE / "contract_worker.py", scenario)


def test_a_loop_on_two_workers(tmp_path):
    check(workers_of(HERE / "loop_worker.py"), tmp_path)


def test_a_loop_on_two_devices(tmp_path):
    check([([sys.executable, HERE / "loop_worker.py"], {})], tmp_path)


def test_fit_on_two_workers(tmp_path):
    check(workers_of(HERE / "keras_worker.py", KERAS_2), tmp_path)


@pytest.mark.parametrize("keras", sorted({"keras", KERAS_2}))
def test_fit_on_two_devices(tmp_path, keras):
    command = [sys.executable, HERE / "keras_worker.py", keras]
    check([(command, {"KERAS_BACKEND": "tensorflow"})], tmp_path)
