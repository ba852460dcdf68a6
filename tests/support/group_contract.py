"""What every group does, with two real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

import stepsignal as ss
from helpers import ROOT, timeless

SECONDS = 180
PATHS = os.pathsep.join(filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_all(commands, folder):
    """Each is a command and its variables. Return their exit codes, and all that they printed."""
    with open(folder / "output", "w+") as output:
        options = {"cwd": folder, "stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        processes = [
            subprocess.Popen(command, env={**os.environ, "PYTHONPATH": PATHS, **own}, **options)
            for command, own in commands
        ]
        deadline = time.monotonic() + SECONDS
        try:
            codes = [one.wait(max(0, deadline - time.monotonic())) for one in processes]
        finally:
            for process in processes:
                process.kill()
        output.seek(0)
        return codes, output.read()[-6000:]


def ranks_of(script, *arguments, size=2):
    """For a transport that needs no launcher."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "SIZE": str(size)}
    command = [sys.executable, str(script), *arguments]
    return [(command, {**shared, "GLOO_SOCKET_IFNAME": "lo", "PLACE": str(n)}) for n in range(size)]


class GroupContract:
    """A subclass has ``commands(scenario)``, which starts `Worker.run` on two ranks."""

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("group")
        for scenario in ("signal_to_one", "signal_to_all", "plain"):
            codes, output = run_all(cls.commands(scenario), folder)
        assert not any(codes), output
        return folder, [json.loads((folder / f"plain.{n}.json").read_text()) for n in (0, 1)]

    def test_rank_0_writes_rows_that_are_merged_by_the_rules(self, run):
        rows = ss.read_run(run[0] / "rows.jsonl")
        assert rows["loss"].tolist() == pytest.approx([step + 0.9 for step in range(6)])
        merged = [set(rows[name].tolist()) for name in ("tokens", "overflow", "plain")]
        assert merged == [{100}, {True}, {0.25}]
        assert [rank["rows"][:2] for rank in run[1]] == [[pytest.approx(5.9), 600]] * 2

    def test_a_report_from_one_rank_reaches_all(self, run):
        (report,) = ss.read_run(run[0] / "rows.jsonl", "report").rows()
        assert (report["step"], len(report["note"])) == (6, 200_000)
        assert [rank["rows"][2] for rank in run[1]] == [0.25, 0.25]

    def test_a_stop_from_one_rank_ends_all_on_one_step(self, run):
        assert [rank["stop"] for rank in run[1]] == [[8, "rank 1 is done"]] * 2

    def test_rank_0s_config_decides_whether_all_resume(self, run):
        expected = [1, 2, "the config's 'seed' was 1, and is now 2"]
        assert [rank["config"] for rank in run[1]] == [expected] * 2

    def test_each_rank_of_a_branch_has_its_own_random_state_from_the_parent(self, run):
        whole, branch = (ss.read_run(run[0] / name / "run.jsonl") for name in ("whole", "branch"))
        assert [rank["branched"] for rank in run[1]] == [[0, 7]] * 2
        for name in ("loss", "weight"):
            assert branch[name].tolist() == whole[name][7:].tolist()

    def test_a_path_has_the_rank(self, run):
        assert [ss.read_run(run[0] / f"own.{n}.jsonl")["rank"][0] for n in (0, 1)] == [0, 1]

    def test_ranks_that_disagree_get_an_error_that_names_both(self, run):
        for rank in run[1]:
            assert "rank 0 is at ('flush', 2) and rank 1 at ('flush', 3)" in rank["uneven"]
            assert "{'loss': 'max'} and rank 1 reduce={'loss': 'min'}" in rank["rules"]

    @pytest.mark.parametrize(("scenario", "fails"), [("failure", 1), ("failure of 0", 0)])
    def test_a_rank_that_fails_is_not_waited_for(self, run, scenario, fails):
        assert "by zero" in run[1][fails][scenario]
        assert "another rank has failed or left" in run[1][1 - fails][scenario]

    @pytest.mark.parametrize("name", ["one", "all"])
    def test_after_sigterm_all_end_and_resume_exactly(self, run, name):
        assert not list(run[0].glob(f"signal_to_{name}.*.json"))
        (whole, one, both), other = (rank["resumed"] for rank in run[1])
        assert (whole, 6 <= one <= 12, both, other) == (0, True, 8, [whole, one, both])
        resumed, whole = (ss.read_run(run[0] / one / "run.jsonl") for one in (name, "whole"))
        assert timeless(resumed) == timeless(whole)

    def test_when_a_rank_dies_the_job_ends_and_the_exchanged_rows_stay(self, tmp_path):
        codes, output = run_all(self.commands("death"), tmp_path)
        assert all(codes), output
        assert ss.read_run(tmp_path / "death.jsonl")["loss"].tolist()[:4] == [0.5] * 4
