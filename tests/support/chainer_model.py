"""A Chainer model of one weight, for the jobs of the adapter contract."""

import os
import signal
from dataclasses import replace

import chainer
import numpy as np
import pytest
from chainer import training
from chainer.training import extensions, triggers

import stepsignal as ss
from released import SAMPLES
from stepsignal.testing import Job
from stepsignal.testing.stopping_contract import ending_by_sigterm

#: Release 0.2.0 wrote it with `released_recipe(folder, fail_at=8)`.
RELEASED = SAMPLES / "0.2" / "chainer-before-swap-back"
needs_chainer_7 = pytest.mark.skipif(chainer.__version__ < "7", reason="Chainer 6 lacks it")


class Scale(chainer.Link):
    def __init__(self, job):
        super().__init__()
        with self.init_scope():
            self.weight = chainer.Parameter(np.array([job.weight], np.float32))

    def forward(self, x):
        loss = chainer.functions.mean((self.weight * x[:, None]) ** 2)
        chainer.report({"loss": loss}, self)
        return loss


class Updater(training.StandardUpdater):
    job = None

    def update_core(self):
        self.job.before_step()
        super().update_core()

    def next_batch(self):
        return self.converter(self.get_iterator("main").next())


class Accumulating(Updater):
    """Each call takes one batch, and an iteration is an update from two."""

    has_gradient = False

    def update(self):
        optimizer, x = self.get_optimizer("main"), self.next_batch()
        if not self.has_gradient:
            optimizer.target.cleargrads()
        self.job.before_micro_batch()
        chainer.report({"x": x[0]}, optimizer.target)
        (optimizer.target(x) / 2).backward()
        self.has_gradient = not self.has_gradient
        if not self.has_gradient:
            self.job.before_step()
            optimizer.update()
            self.iteration += 1


class TwoOptimizers(Updater):
    def update_core(self):
        self.job.before_step()
        x, losses = self.next_batch(), []
        for optimizer in self.get_all_optimizers().values():
            losses.append(optimizer.target(x))
            optimizer.update(lambda: losses[-1])
        chainer.report({"loss": sum(losses) / 2})


class TwoPasses(Updater):
    def update_core(self):
        self.job.before_step()
        optimizer, x = self.get_optimizer("main"), self.next_batch()
        model = optimizer.target
        model.cleargrads()
        model(x).backward()
        model.weight.array *= 2
        self.second_pass(model, x)
        model.weight.array /= 2
        optimizer.update()

    def second_pass(self, model, x):
        model(x)


UPDATERS = {"accumulation": Accumulating, "two optimizers": TwoOptimizers, "two passes": TwoPasses}


class SwapsWeights(training.Extension):
    """Before the evaluator it puts an average in, and its `back` the trained weights."""

    trigger, priority = (1, "epoch"), 400

    def __init__(self, model):
        self.weight, self.trained = model.weight, np.zeros(1, np.float32)

    def __call__(self, trainer):
        self.trained[...] = self.weight.array
        self.weight.array[...] = (self.trained + 1) / 2

    def back(self, trainer):
        self.weight.array[...] = self.trained

    def serialize(self, serializer):
        serializer("trained", self.trained)


def iterator(batches, size=1, workers=0, **options):
    data = np.array(batches, np.float32)
    if workers:
        # With shuffle=False, Chainer cannot serialize this iterator.
        options = {"n_processes": workers, "order_sampler": lambda order, position: order}
        return chainer.iterators.MultiprocessIterator(data, size, **options)
    return chainer.iterators.SerialIterator(data, size, shuffle=False, **options)


def trainer_for(job, batch_size=1, stop=None, kind=None):
    names = ("first", "second") if job.recipe == "two optimizers" else ("main",)
    optimizers = {
        name: chainer.optimizers.MomentumSGD(job.lr, job.momentum).setup(Scale(job))
        for name in names
    }
    optimizer, epoch = optimizers[names[0]], (1, "epoch")
    data = {"accumulation": job.micro_batches, "endless data": job.stream}.get(job.recipe)
    kind = kind or UPDATERS.get(job.recipe, Updater)
    updater = kind(iterator(data or job.batches, batch_size, job.workers), optimizers)
    updater.job = job
    if job.recipe == "endless data":
        epoch = (len(job.batches), "iteration")
    trainer = training.Trainer(updater, stop or (job.epochs * epoch[0], epoch[1]), str(job.folder))
    if job.validation:
        validation = iterator(job.validation, repeat=False)
        trainer.extend(extensions.Evaluator(validation, optimizer.target), trigger=epoch)
    priority = -200 if job.adapter_first else 200
    if job.recipe == "skipped update":
        optimizer.loss_scaling(interval=1000)
    elif job.recipe == "swapped weights":
        swap = SwapsWeights(optimizer.target)
        trainer.extend(swap)
        trainer.extend(lambda trainer: swap.back(trainer), "back", epoch, priority)
    elif job.recipe == "own schedule":
        trainer.extend(extensions.StepShift("lr", 0.5, len(job.batches)), priority=priority)
        trainer.extend(extensions.snapshot(), priority=priority)
    return trainer


def run(trainer, *callbacks, **options):
    """Train with a tracker, and return its history."""
    from stepsignal.adapters.chainer import TrackerExtension  # a test may import it afresh

    history = ss.History()
    trainer.extend(TrackerExtension(ss.Tracker([history, *callbacks], **options)))
    trainer.run(show_loop_exception_msg=False)
    return history


def run_with_restarts(start, steps):
    """Call ``start(callback)`` until SIGTERM has ended it at each of the steps, and once more."""

    def stopper():
        return ss.when(ss.At(steps or [10**6]))(lambda _: os.kill(os.getpid(), signal.SIGTERM))

    for _ in steps:
        with ending_by_sigterm():
            start(stopper())
    return start(stopper())


def released_recipe(folder, fail_at=None):
    """The swap back and a shift come after our extension, and Chainer's patience ends the run."""
    stop = triggers.EarlyStoppingTrigger((1, "epoch"), "main/loss", 2, "max")
    job = Job(folder, validation=(1.0,), recipe="swapped weights", adapter_first=True)
    trainer = trainer_for(replace(job, fail_at=fail_at), stop=stop)
    trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(1, "epoch"), priority=-300)
    saving = ss.Resume(folder / "s"), ss.Snapshot(folder / "s", ss.Improved("eval/loss"))
    saving[1].priority = 1  # so the snapshot holds the restore as a call that is still due
    restore = ss.RestoreWeights(folder / "s", ss.Stalled("eval/loss", mode="max"))
    return run(trainer, *saving, restore).window()["loss"].tolist()
