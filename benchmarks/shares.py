"""What each rank reads of a sharded snapshot. Run it with torchrun on 4 ranks, under Linux."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import stepsignal as ss
from stepsignal.adapters.torch import DistributedGroup, TorchControls

warnings.filterwarnings("ignore", "the callbacks have changed")
distributed.init_process_group("gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(8)))
whole = sum(weight.nbytes for weight in model.parameters())
fully_shard(model)
shared = [tempfile.mkdtemp() if rank == 0 else None]
distributed.broadcast_object_list(shared)
folder = Path(shared[0])


def bytes_read():
    """Return what this process has asked for, and what of that had to come from the disk."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return torch.tensor([int(counts["rchar"]), int(counts["read_bytes"])], dtype=torch.float64)


def run(callback):
    """Return the most that a rank has read, as a share of the whole snapshot."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:  # as on a new machine, nothing is cached
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    distributed.barrier()
    before, controls = bytes_read(), TorchControls(model=model)
    with ss.Tracker([callback], controls=controls, group=DistributedGroup()) as tracker:
        tracker.record(loss=1.0)
    shares = (bytes_read() - before) / whole
    distributed.all_reduce(shares, distributed.ReduceOp.MAX)
    return shares.tolist()


for name in ("imports", "last"):
    saving, resuming = run(ss.Snapshot(folder / name, ss.AtEnd())), run(ss.Resume(folder / name))
if rank == 0:
    print(
        f"Of a snapshot of {whole / 1e6:.0f} MB, the share of each of {size} ranks is {1 / size}."
    )
    for label, (asked, from_disk) in {"save": saving, "resume": resuming}.items():
        print(f"to {label}, a rank reads {from_disk:.2f} from the disk, and {asked:.2f} in all")
    shutil.rmtree(folder)
distributed.destroy_process_group()
