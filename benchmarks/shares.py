"""What each rank reads of a sharded snapshot, and what it uploads and downloads at a URL.

Run it with torchrun on 4 ranks, under Linux. An argument names a URL to save at. Without one, the
ranks reach a local folder through fsspec.
"""

import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import stepsignal as ss
from stepsignal.adapters.torch import DistributedGroup, TorchControls
from stepsignal.storage.remote import store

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


def moved(callback, verb):
    """Return the share of the whole snapshot that each rank has uploaded or downloaded."""
    shares, function = torch.zeros(size), getattr(store, verb)

    def counted(source, target):
        result, file = function(source, target), Path(source if verb == "upload" else target)
        shares[rank] += file.stat().st_size / whole if file.exists() else 0
        return result

    setattr(store, verb, counted)
    run(callback)
    distributed.all_reduce(shares)
    return ", ".join(f"{share:.3f}" for share in shares)


for name in ("imports", "last"):
    saving, resuming = run(ss.Snapshot(folder / name, ss.AtEnd())), run(ss.Resume(folder / name))
url = sys.argv[1] if sys.argv[1:] else f"local://{folder}/remote"
up, down = moved(ss.Snapshot(url, ss.AtEnd()), "upload"), moved(ss.Resume(url), "download")
if rank == 0:
    print(
        f"Of a snapshot of {whole / 1e6:.0f} MB, the share of each of {size} ranks is {1 / size}."
    )
    for label, (asked, from_disk) in {"save": saving, "resume": resuming}.items():
        print(f"to {label}, a rank reads {from_disk:.2f} from the disk, and {asked:.2f} in all")
    print(f"at a URL, the ranks upload {up}, and download {down}")
    shutil.rmtree(folder)
distributed.destroy_process_group()
