"""One rank of Lightning jobs: lightning_ranks.py SCENARIO."""

import importlib
import os
import signal
import sys
from contextlib import suppress

import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import stepsignal as ss
from lightning_model import pl
from renaming import renamed

RANK, SIZE = int(os.environ.get("PLACE", 0)), int(os.environ.get("SIZE", 1))
ENVIRONMENTS = importlib.import_module(f"{pl.__name__}.plugins.environments")


class Module(pl.LightningModule):
    def __init__(self, signals, is_sharded):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))
        self.signals, self.is_sharded = signals, is_sharded
        torch.manual_seed(RANK)

    def configure_model(self):
        if self.is_sharded:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def send(self, place):
        number = self.signals.pop((RANK, place, self.global_step), None)
        if number:
            os.kill(os.getpid(), number)

    def state_dict(self, *arguments, **options):
        self.send("snapshot")
        return super().state_dict(*arguments, **options)

    def load_state_dict(self, *arguments, **options):
        self.send("load")
        return super().load_state_dict(*arguments, **options)

    def loss(self, x):
        return (self.net(x) - x[:, :1]).square().mean()

    def training_step(self, x):
        self.send("forward")
        is_noisy = isinstance(self.trainer.strategy, pl.strategies.DDPStrategy)
        return self.loss(x + is_noisy * torch.randn(x.shape))

    def on_before_optimizer_step(self, optimizer):
        self.send("update")

    def on_train_batch_end(self, *details):
        self.send("end")

    def validation_step(self, x):
        self.send("validation")
        self.log("val_loss", self.loss(x), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(name, callbacks, epochs=3, signals=(), strategy="auto", environment=None, flush_every=None):
    """An epoch has 5 steps."""
    from stepsignal.adapters.lightning import TrackerCallback

    is_sharded = isinstance(strategy, pl.strategies.ModelParallelStrategy)
    data = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    tracker = ss.Tracker([ss.JsonLines(f"{name}/run.jsonl"), *callbacks], flush_every=flush_every)
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=SIZE,
        strategy=strategy,
        plugins=[environment or ENVIRONMENTS.LightningEnvironment()],
        max_epochs=epochs,
        default_root_dir=name,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        callbacks=[TrackerCallback(tracker)],
        **dict.fromkeys(quiet, False),
    )
    loaders = (torch.utils.data.DataLoader(data, 4, shuffle) for shuffle in (not is_sharded, False))
    if strategy == "auto":
        loaders = [torch.utils.data.DataLoader(data, 4)] * 2
    with suppress(SystemExit):
        trainer.fit(Module(dict(signals), is_sharded), *loaders)
    print(f"{name}: rank {RANK} ended at step {tracker.step}\n", end="", flush=True)
    return tracker


def resumable(name, trigger):
    return [ss.Resume(f"{name}/last"), ss.Snapshot(f"{name}/last", trigger)]


def sharding():
    return pl.strategies.ModelParallelStrategy(SIZE, 1)


def steered(name, epochs, strategy, signals=()):
    """The best weights come back at step 13."""
    best = f"{name}/best"
    callbacks = [*resumable(name, ss.AtEnd()), ss.GradientNorms(1), ss.OptimizerSettings()]
    callbacks += [ss.Snapshot(best, ss.Improved("eval/loss")), ss.RestoreWeights(best, ss.At(13))]
    fit(name, [*callbacks, ss.Decay("lr", 0.5, ss.Every(4))], epochs, signals, strategy)


TERM = signal.SIGTERM
SIGTERMS = {
    "to all": {(0, "forward", 0): TERM, (1, "end", 1): TERM},
    "a step apart": {(0, "forward", 6): TERM, (1, "forward", 7): TERM},
    "to rank 0": {(0, "forward", 5): TERM},
    "to rank 1": {(1, "forward", 6): TERM},
    "in a validation": {(0, "validation", 5): TERM, (1, "validation", 5): TERM},
    "at an epoch's end": {(0, "forward", 4): TERM, (1, "forward", 4): TERM},
}


def sigterm():
    fit("whole", [], strategy="ddp", flush_every=4)
    for name, signals in SIGTERMS.items():
        for sent in (signals, {}):
            fit(name, resumable(name, ss.AtEnd()), signals=sent, strategy="ddp", flush_every=4)
    for signals in ({(0, "snapshot", 0): TERM}, {(1, "load", 0): TERM}, {}):
        saving = resumable("early", ss.Every(99, at_start=True) | ss.AtEnd())
        fit("early", saving, signals=signals, strategy="ddp", flush_every=4)


def slurm():
    places = {"PROCID": RANK, "LOCALID": RANK, "NODEID": 0, "NTASKS": SIZE, "JOB_ID": 7}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in places.items()})
    os.environ.update(SLURM_NTASKS_PER_NODE=str(SIZE), SLURM_JOB_NAME="job")
    notice = {(1, "update", 3): signal.SIGUSR1, (0, "end", 4): signal.SIGUSR1}
    killed = {(rank, "forward", 6): TERM for rank in range(SIZE)}
    for signals in ({**notice, **killed}, {}):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        fit("slurm", [], 3, signals, "ddp", ENVIRONMENTS.SLURMEnvironment())


class OnCpu(pl.strategies.FSDPStrategy):
    """Lightning gives its own class a GPU or nothing."""

    def _setup_model(self, model):
        model.net = FullyShardedDataParallel(model.net, device_id=torch.device("cpu"))
        return model


def first_fsdp():
    fit("decayed", [ss.Decay("lr", 0.5, ss.At(2)), ss.OptimizerSettings()], 1, strategy=OnCpu())
    for callback in (ss.Snapshot("no", ss.AtEnd()), ss.Resume("no"), ss.GradientNorms()):
        try:
            fit("refused", [callback], strategy=OnCpu())
        except ValueError as error:
            print(f"{error}\n", end="", flush=True)


def renamed_names():
    for name in ("_signal_connector", "_sigterm_notifier_fn"):
        with renamed(name):
            fit(name, [], 1, strategy="ddp")
            try:
                fit("unsaved", resumable("unsaved", ss.AtEnd()), strategy="ddp")
            except ValueError as error:
                print(f"{error}\n", end="", flush=True)
    with renamed("_get_default_store"):
        for sent in (SIGTERMS["in a validation"], {}):
            saving = resumable("without a store", ss.AtEnd())
            fit("without a store", saving, signals=sent, strategy="ddp", flush_every=4)


def two():
    sigterm()
    steered("cut", 1, sharding())
    for signals in (SIGTERMS["a step apart"], {}):
        steered("preempted", 3, sharding(), signals)
    first_fsdp()
    renamed_names()
    slurm()


def three():
    steered("cut", 3, sharding())


if __name__ == "__main__":
    os.environ.update(LOCAL_RANK=str(RANK), NODE_RANK="0")
    globals()[sys.argv[1]]()
    distributed.destroy_process_group()
