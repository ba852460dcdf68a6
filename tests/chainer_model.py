"""A Chainer model of one weight, for the jobs of the adapter contract."""

import chainer
import numpy as np
from chainer import training


class Scale(chainer.Link):
    def __init__(self, job):
        super().__init__()
        self.job = job
        with self.init_scope():
            self.weight = chainer.Parameter(np.array([job.weight], np.float32))

    def forward(self, x):
        if chainer.config.train:
            self.job.before_step()
        loss = chainer.functions.mean((self.weight * x[:, None]) ** 2)
        chainer.report({"loss": loss}, self)
        return loss


def iterator(batches, size=1, **options):
    data = np.array(batches, np.float32)
    return chainer.iterators.SerialIterator(data, size, shuffle=False, **options)


def trainer_for(job, batch_size=1, stop=None):
    model = Scale(job)
    optimizer = chainer.optimizers.MomentumSGD(job.lr, job.momentum).setup(model)
    updater = training.StandardUpdater(iterator(job.batches, batch_size), optimizer)
    trainer = training.Trainer(updater, stop or (job.epochs, "epoch"), str(job.folder))
    if job.validation:
        trainer.extend(training.extensions.Evaluator(iterator(job.validation, repeat=False), model))
    return trainer
