"""Real signals, to a script with a scheduler, a validation and loader workers."""

import os
import signal
import subprocess
import sys

import pytest

import stepsignal as ss

SCRIPT = """
import multiprocessing, os, signal, sys, time
import torch
import stepsignal as ss
from stepsignal.adapters.torch import TorchControls

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if (where, index, tracker.epoch) == ("fetch", 5, 1):
            time.sleep(0.5)  # until the main process waits for this one
            os.killpg(0, signal.SIGTERM)
        return torch.full((2,), float(index))

where = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")
tracker = ss.Tracker(
    ss.defaults("."), controls=TorchControls(model=model, optimizer=optimizer, scheduler=scheduler)
)
with tracker:
    for epoch in tracker.epochs(3):
        for x in tracker.steps(loader):
            loss = model(x).square().mean()
            loss.backward()
            if tracker.batch % 2:
                if (where, tracker.step) == ("workers first", 5):
                    pids = [one.pid for one in multiprocessing.active_children()] + [os.getpid()]
                    script = "; sleep 0.1; ".join(f"kill {pid}" for pid in pids)
                    os.spawnlp(os.P_NOWAIT, "sh", "sh", "-c", script)
                    time.sleep(1)
                if (where, tracker.step) == ("step", 5):
                    os.killpg(0, signal.SIGTERM)
                    time.sleep(0.5)
                optimizer.step()
                optimizer.zero_grad()
                tracker.record(loss=loss, lr=scheduler.get_last_lr()[0])
        scheduler.step()
        if (where, epoch) == ("validation", 1):
            os.killpg(0, signal.SIGTERM)
        tracker.report(weight=model.weight.sum())
"""


def run(folder, where):
    command = [sys.executable, "-c", SCRIPT, where]
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(command, cwd=folder, start_new_session=True, **options)


def outcome(folder):
    assert run(folder, "nowhere").returncode == 0
    steps, reports = (ss.read_run(folder / "run.jsonl", phase) for phase in ("train", "report"))
    return steps["loss"].tolist(), steps["lr"][::4].tolist(), reports["weight"].tolist()


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return outcome(tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize("where", ["step", "workers first", "fetch", "validation"])
def test_sigterm_to_the_whole_process_group(where, uninterrupted, tmp_path):
    result = run(tmp_path, where)
    assert result.returncode == -signal.SIGTERM, result.stderr
    assert len(os.listdir(tmp_path / "snapshots")) == 2, result.stderr
    assert outcome(tmp_path) == uninterrupted
    assert uninterrupted[1] == [0.001, 0.0005, 0.00025]
