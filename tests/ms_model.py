"""A MindSpore model of one weight, for the jobs of the adapter contract."""

import mindspore as ms
import numpy as np
from mindspore import nn


class Scale(nn.Cell):
    def __init__(self, weight):
        super().__init__()
        self.weight = ms.Parameter(ms.Tensor([weight], ms.float32), name="weight")

    def construct(self, x):
        return self.weight * x


class BeforeStep(ms.train.Callback):
    def __init__(self, job):
        self.job = job

    def on_train_step_begin(self, run_context):
        self.job.before_step()


def dataset(batches):
    inputs = np.array(batches, np.float32)[:, None]
    return ms.dataset.NumpySlicesDataset((inputs, inputs * 0), ["x", "y"], shuffle=False)


def model_for(job, loss_fn=None, **options):
    network = Scale(job.weight)
    optimizer = nn.SGD(network.trainable_params(), job.lr, job.momentum)
    options.setdefault("metrics", {"loss"})
    return ms.Model(network, loss_fn or nn.MSELoss(), optimizer, **options)
