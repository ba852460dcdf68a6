import sys
from pathlib import Path

import numpy as np

import stepsignal as ss
from group_contract import GroupContract, ranks_of, run_all
from public_api import check_api
from stores import ToyStore

SCRIPT = Path(__file__).with_name("transports.py")


class TestTorch(GroupContract):
    @staticmethod
    def commands(scenario):
        return ranks_of(SCRIPT, scenario, "torch")


class TestJax(GroupContract):
    @staticmethod
    def commands(scenario):
        return ranks_of(SCRIPT, scenario, "jax")

    def test_each_process_saves_and_resumes_its_part_of_an_array(self, tmp_path, monkeypatch):
        from stepsignal.adapters.jax import JaxControls

        codes, output = run_all(ranks_of(SCRIPT.with_name("jax_ranks.py")), tmp_path)
        assert codes == [0, 0], output
        monkeypatch.setattr(ToyStore, "root", tmp_path / "toy")
        values = np.random.default_rng(0).random((64, 64), "f4")
        state = {"params": 0 * values, "everywhere": 0 * values}
        ss.load_snapshot("toy://bucket/large", JaxControls(state), weights_only=False)
        np.testing.assert_array_equal([state["params"], state["everywhere"]], [values, -values])


class TestMpi(GroupContract):
    @staticmethod
    def commands(scenario):
        launcher = [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1", "-n", "2"]
        variables = {"MPIEXEC_TIMEOUT": "170", "HYDRA_IFACE": "lo"}
        return [([*launcher, sys.executable, SCRIPT, scenario, "mpi"], variables)]

    def test_the_public_signatures_stand(self, tmp_path):
        check_api("stepsignal.adapters.mpi")
