"""A copy is made only if it fits well within the memory that the process may still use."""

import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from stepsignal.actions import capture
from stepsignal.process.memory import available_bytes, available_on_linux
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls

MACHINE = {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 800 kB\nHugePages_Total: 0\n"}
V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        (MACHINE, 800 * 1024),
        (
            {
                **MACHINE,
                "proc/self/cgroup": "0::/\n",
                f"{V2}/memory.max": "max\n",
                f"{V2}/memory.current": "300\n",
            },
            800 * 1024,
        ),
        (
            {
                **MACHINE,
                "proc/self/cgroup": "0::/\n",
                f"{V2}/memory.max": "1000\n",
                f"{V2}/memory.current": "900\n",
                f"{V2}/memory.stat": "anon 500\nactive_file 50\ninactive_file 300\nshmem 50\n",
            },
            450,
        ),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                f"{V2}/job/step/memory.max": "max\n",
                f"{V2}/job/step/memory.current": "100\n",
                f"{V2}/job/memory.max": "1000\n",
                f"{V2}/job/memory.high": "700\n",
                f"{V2}/job/memory.current": "400\n",
            },
            300,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
                f"{V1}/memory.limit_in_bytes": "1000\n",
                f"{V1}/memory.usage_in_bytes": "800\n",
                f"{V1}/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
            },
            300,
        ),
    ],
    ids=["nothing", "a machine", "no limit", "a container", "a job's step", "version 1"],
)
def test_the_tightest_limit_counts_and_cached_files_do_not(files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_on_linux(tmp_path) == expected


def test_this_machine_has_some_memory_free():
    assert 2**20 < available_bytes() < (2**50 if sys.maxsize > 2**32 else 2**40)


class Weights(StagingControls):
    """A megabyte of weights. It notes how each snapshot was made."""

    def __init__(self):
        self.weights, self.ways = np.zeros(2**20, np.uint8), []

    def save(self, path):
        self.ways.append("loop")
        self.weights.tofile(path)

    def copy_state(self, buffers):
        (copy,) = buffers.copy([self.weights])
        self.ways.append("copy")
        return Staged(copy.tofile)


def ways_with(free_megabytes, folder, monkeypatch, **options):
    controls = Weights()
    saving = ss.Snapshot(folder / "{step}", ss.Every(1), **options)
    with ss.Tracker([saving], controls=controls) as tracker:
        for free in tracker.steps(free_megabytes):
            monkeypatch.setattr(capture, "available_bytes", lambda free=free: free * 2**20)
            controls.weights += 1
            tracker.record()
    steps = range(1, len(free_megabytes) + 1)
    assert [(folder / f"{step}/model").read_bytes()[-1] for step in steps] == [*steps]
    return controls.ways


@pytest.fixture(autouse=True)
def without_a_launcher(monkeypatch):
    for name in capture._LOCAL_SIZES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("background", "expected"),
    [
        (None, ["loop", "copy", "copy", "loop", "loop"]),
        (True, ["copy"] * 5),
        (False, ["loop"] * 5),
    ],
)
def test_each_save_goes_by_the_memory_that_is_free(background, expected, tmp_path, monkeypatch):
    """The third save fits because it has the buffers already. The fourth gives them back."""
    free = [1.5, 2.5, 1.5, 0.5, 1.5]
    assert ways_with(free, tmp_path, monkeypatch, background=background) == expected


def test_a_stage_that_cannot_copy_this_state_gives_way_to_save(tmp_path):
    def stage():
        raise NotImplementedError

    controls = ss.Controls(save=Weights().save, stage=stage)
    saving = ss.Snapshot(tmp_path / "s", ss.At(1), background=True)
    with ss.Tracker([saving], controls=controls) as tracker:
        tracker.record()
    assert (tmp_path / "s/model").stat().st_size == 2**20


def test_the_ranks_of_one_machine_share_its_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert ways_with([7, 9], tmp_path, monkeypatch) == ["loop", "copy"]


DTYPES = st.sampled_from(["?", "u1", "f2", ">f4", "c16", "U3"])
ARRAYS = st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=3), DTYPES), max_size=5)


@given(st.lists(ARRAYS, max_size=4))
def test_copies_are_equal_and_apart_whatever_came_before(saves):
    buffers, random = HostBuffers(), np.random.RandomState(0)
    for layouts in saves:
        arrays = [np.array(random.randint(9, size=shape)).astype(kind).T for shape, kind in layouts]
        for copy, array in zip(buffers.copy(arrays), arrays):
            assert (copy.dtype, copy.shape) == (array.dtype, array.shape)
            assert np.array_equal(copy, array)
            assert not np.shares_memory(copy, array)
