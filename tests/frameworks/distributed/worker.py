"""What each rank runs: worker.py SCENARIO. It leaves its outcome in RANK.json."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import stepsignal as ss
from stepsignal.adapters.torch import DistributedGroup, TorchControls
from stepsignal.testing import Job

RANK = int(os.environ["RANK"])


class Counting(DistributedGroup):
    exchanges = 0

    def exchange(self, message, merge):
        self.exchanges += 1
        return super().exchange(message, merge)


def names():
    outcome = []
    for count, overlap in ((1, False), (50, False), (1, True)):
        group, sink = Counting(), ss.JsonLines(f"names-{count}-{overlap}.jsonl")
        options = {"flush_every": 4, "overlap": overlap}
        with ss.Tracker([sink], group=group, **options) as tracker:
            for step in range(1, 13):
                extra = {f"n{index}": 1.0 for index in range(count)}
                tracker.record(extra, loss=float(RANK + step), who=RANK, **{f"of{RANK}": 0.1})
                if step == 6 and RANK == 0:
                    with tracker.run("eval"):
                        for _ in range(9):
                            tracker.record(loss=5.0)
            outcome.append(group.exchanges)
    return outcome


def rules():
    @ss.when(ss.At(2))
    def late(tracker):
        tracker.flush()
        if RANK == 0:
            tracker.add(late=1)

    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    sharded = DTensor.from_local(torch.tensor([RANK + 1.0]), mesh, [Shard(0)])
    reduce = {"tokens": "sum", "overflow": "max", "counts": "sum", "eval/n": "sum", "tag": "last"}
    reduce.update({"loss": ss.Weighted("tokens"), "eval/accuracy": ss.Weighted("eval/n")})
    callbacks = [ss.JsonLines("rules.jsonl"), late]
    with ss.Tracker(callbacks, group=DistributedGroup(), reduce=reduce) as tracker:
        for _ in range(3):
            tracker.add(loss=1.0 * RANK, tokens=10 * RANK + 5)
            tracker.add(loss=1.0, tokens=5, counts=[1, RANK], tag=f"rank {RANK}")
            tracker.record(overflow=RANK == 1, whole=sharded, total=sharded.sum())
        tracker.report(eval={"accuracy": float(RANK == 0), "n": 9 if RANK == 0 else 1})


def stop():
    fired = []
    clock = ss.when(ss.Every(1e-9, "second"))(lambda tracker: fired.append(tracker.step))
    with ss.Tracker([clock], group=DistributedGroup(), flush_every=4) as tracker:
        for _ in tracker.steps(range(100)):
            tracker.record()
            if (RANK, tracker.step) == (1, 6):
                tracker.request_stop("rank 1 is done")
    return tracker.step, tracker.stop_reason, fired


def steering():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer, worse = torch.optim.SGD(model.parameters(), 0.1), ss.Stalled("score", mode="min")
    callbacks = [
        ss.Snapshot("best", ss.Improved("score", mode="min")),
        ss.RestoreWeights("best", worse),
    ]
    callbacks += [ss.Decay("lr", 0.5, worse), ss.StopWhen(ss.Stalled("score", 2, mode="min"))]
    controls, weights = TorchControls(model=model, optimizer=optimizer), []
    with ss.Tracker(callbacks, group=DistributedGroup(), controls=controls) as tracker:
        for epoch in tracker.epochs(9):
            for _ in tracker.steps(range(3)):
                optimizer.zero_grad()
                model(torch.full((2,), RANK + 1.0)).square().sum().backward()
                optimizer.step()
                tracker.record()
            tracker.report({"score": float(epoch)} if RANK == 0 else {})
            weights.append(model.module.weight.tolist())
    return weights, optimizer.param_groups[0]["lr"]


def own_noise():
    def draws(path, total):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1337 + RANK)
        loop, seen = {"ahead": torch.rand(())}, []
        controls = TorchControls(model=torch.nn.Linear(1, 1), loop=loop)
        callbacks = [ss.Resume(path), ss.Snapshot(path, ss.AtEnd())]
        tracker = ss.Tracker(callbacks, group=DistributedGroup(), controls=controls)
        tracker.total_steps = total
        with tracker:
            for _ in tracker.epochs(2):
                for x in tracker.steps(torch.randperm(4).tolist()):
                    tracker.state["sum"] = tracker.state.get("sum", RANK) + random.random()
                    seen.append((x, loop["ahead"].item(), np.random.rand(), tracker.state["sum"]))
                    loop["ahead"] = torch.rand(())
                    tracker.record()
        return seen, tracker.run_id

    (first, run_id), (second, same_id) = draws("cut-{rank}", 6), draws("cut-{rank}", 8)
    draws("halfway", 2)
    return first + second, draws("whole", 8)[0], run_id, same_id


def evaluation_on_a_multiple():
    @ss.when(ss.Every(4))
    def evaluate(tracker):
        if RANK == 0:
            with tracker.run("eval"):
                tracker.record()

    callbacks = [evaluate, ss.StopOnNonFinite()]
    with ss.Tracker(callbacks, group=DistributedGroup(), flush_every=4) as tracker:
        for _ in tracker.steps(range(100)):
            distributed.barrier()
            tracker.record(loss=float("nan"))
    return tracker.step


def recovery():
    """Rank 1 alone meets a poisoned batch, and rank 0 alone has 9 of the validation's examples."""
    weight = torch.nn.Parameter(torch.zeros(()))
    path, history = "recovery/{step}", ss.JsonLines("recovery.jsonl")
    callbacks = [ss.Snapshot(path, ss.Every(4, at_start=True)), ss.Rollback(path, ss.Spike())]
    callbacks += [history, ss.StopOnNonFinite(), ss.Total("n"), ss.Averages("loss", "n")]
    options = {"reduce": {"*n": "sum", "loss": ss.Weighted("n")}, "flush_every": 2, "overlap": True}
    controls = TorchControls(weight=weight)
    with ss.Tracker(callbacks, group=DistributedGroup(), controls=controls, **options) as tracker:
        for step in tracker.steps(range(1, 11)):
            weight.data += 1
            tracker.record(loss=float("nan") if (RANK, step) == (1, 5) else 1.0, n=1)
        with tracker.run("eval"):
            for _ in range({0: 9, 2: 1}.get(RANK, 0)):
                tracker.record(loss=float(RANK == 0), n=1)
    return weight.item(), tracker.stop_reason, tracker.latest["eval/loss"]


def uneven():
    try:
        with ss.Tracker(group=DistributedGroup()) as tracker:
            tracker.record_loop(3 + RANK)
    except RuntimeError as error:
        return str(error)


def failure():
    """The failing rank lives on, so only our own group's closing can wake the others."""
    try:
        with ss.Tracker(group=DistributedGroup(), flush_every=4) as tracker:
            for _ in range(8):
                tracker.record(loss=1 / (RANK != 1 or tracker.step < 5))
    except (ZeroDivisionError, RuntimeError) as error:
        distributed.barrier()
        return type(error).__name__


def plain():
    distributed.init_process_group("gloo")
    parts = (names, rules, stop, steering, own_noise, evaluation_on_a_multiple, recovery)
    parts += (uneven, failure)
    return {part.__name__: part() for part in parts}


def death():
    distributed.init_process_group("gloo")
    with ss.Tracker(
        [ss.JsonLines("run.jsonl")], group=DistributedGroup(), flush_every=4
    ) as tracker:
        for _ in range(100):
            distributed.barrier()  # as a step's gradients would
            tracker.record(loss=float(RANK))
            if (RANK, tracker.step) == (1, 6):
                os.kill(os.getpid(), signal.SIGKILL)


JOB = Job(Path("."), epochs=9, batches=(1.0, 2.0) * 3, validation=(1.0, 1.0), lr=0.01)


def trainer_tracker():
    worse = ss.Stalled("eval/loss", mode="max")
    best = ss.Snapshot("best", ss.Improved("eval/loss", mode="max"))
    steering = [best, ss.RestoreWeights("best", worse), ss.StopWhen(worse)]
    return ss.Tracker([ss.JsonLines("run.jsonl"), *steering])


def lightning():
    from lightning_model import Scale, loader, trainer_for
    from stepsignal.adapters.lightning import TrackerCallback

    module, tracker = Scale(JOB), trainer_tracker()
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    trainer = trainer_for(JOB, TrackerCallback(tracker), enable_checkpointing=True, **options)
    trainer.fit(module, loader(JOB.batches[RANK::2]), loader(JOB.validation))
    return tracker.step, module.weight.item()


def transformers():
    from transformers import TrainerCallback

    from stepsignal.adapters.transformers import TrackerCallback
    from transformers_model import trainer_for

    tracker = trainer_tracker()
    trainer = trainer_for(JOB, TrackerCallback(tracker), ddp_backend="gloo", save_strategy="epoch")

    class LogsOnRank0(TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            if not RANK:
                trainer.log({"own": state.global_step})

    trainer.add_callback(LogsOnRank0())
    trainer.train()
    return tracker.step, trainer.model.weight.item()


Path(f"{RANK}.json").write_text(json.dumps(globals()[sys.argv[1]]()))
distributed.destroy_process_group()
