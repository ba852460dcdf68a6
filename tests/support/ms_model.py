"""A MindSpore model of one weight, for the jobs of the adapter contract."""

import mindspore as ms
import numpy as np
from mindspore import boost, nn, ops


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
        self.job.before_micro_batch()
        is_update = run_context.original_args().cur_step_num % 2 == 0
        if is_update or self.job.recipe != "accumulation":
            self.job.before_step()


def dataset(batches, workers=0):
    inputs = np.array(batches, np.float32)[:, None]
    if workers:
        pairs = list(zip(inputs, inputs * 0))
        options = {"num_parallel_workers": workers, "shuffle": False}
        return ms.dataset.GeneratorDataset(pairs, ["x", "y"], **options)
    return ms.dataset.NumpySlicesDataset((inputs, inputs * 0), ["x", "y"], shuffle=False)


def model_for(job, loss_fn=None, **options):
    network = Scale(job.weight)
    optimizer = nn.SGD(network.trainable_params(), job.lr, job.momentum)
    options.setdefault("metrics", {"loss"})
    return ms.Model(network, loss_fn or nn.MSELoss(), optimizer, **options)


class ScalesOnTheCpu(nn.TrainOneStepWithLossScaleCell):
    def get_overflow_status(self, status, gradients):
        """MindSpore's own checks have no CPU kernel."""
        return ops.logical_not(ops.isfinite(gradients[0]).all())


class Accumulating(nn.TrainOneStepCell):
    def __init__(self, network, optimizer):
        super().__init__(network, optimizer)
        self.accumulate = boost.GradientAccumulation(2, optimizer)

    def construct(self, x, y):
        loss, gradients = ms.value_and_grad(self.network, None, self.weights)(x, y)
        return self.accumulate(loss, gradients)


class TwoPasses(nn.TrainOneStepCell):
    def construct(self, x, y):
        loss, gradients = ms.value_and_grad(self.network, None, self.weights)(x, y)
        ops.assign(self.weights[0], self.weights[0] * 2)
        second = self.network(x, y)
        ops.assign(self.weights[0], self.weights[0] / 2)
        self.optimizer(gradients)
        return loss, second


class TwoOptimizers(nn.Cell):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def construct(self, x, y):
        return (self.first(x, y) + self.second(x, y)) / 2


class SwapsWeights(ms.train.Callback):
    def __init__(self, weight):
        self.weight = weight

    def on_eval_begin(self, run_context):
        self.trained = self.weight.asnumpy().copy()
        ops.assign(self.weight, ms.Tensor((self.trained + 1) / 2))

    def on_eval_end(self, run_context):
        ops.assign(self.weight, ms.Tensor(self.trained))


def _scaling(network, optimizer):
    return ScalesOnTheCpu(network, optimizer, nn.FixedLossScaleUpdateCell(4.0))


CELLS = {"accumulation": Accumulating, "skipped update": _scaling, "two passes": TwoPasses}


def model_with_own_cell(job, kind):
    def cell(network):
        optimizer = nn.SGD(network.trainable_params(), job.lr, job.momentum)
        return kind(nn.WithLossCell(network, nn.MSELoss()), optimizer)

    network = Scale(job.weight)
    trains = cell(network)
    if job.recipe == "two optimizers":
        trains = TwoOptimizers(trains, cell(Scale(job.weight)))
    evaluates = nn.WithEvalCell(network, nn.MSELoss())
    return ms.Model(trains, eval_network=evaluates, metrics={"loss"}, eval_indexes=[0, 1, 2])


def fit(job, callback, *others, **options):
    """Run the job's recipe, and return the model."""
    if job.recipe in (*CELLS, "two optimizers"):
        model = model_with_own_cell(job, CELLS.get(job.recipe, nn.TrainOneStepCell))
    else:
        model = model_for(job)
    if job.recipe == "swapped weights":
        others += (SwapsWeights(model.predict_network.weight),)
    elif job.recipe == "own schedule":
        others += (
            ms.train.LearningRateScheduler(lambda lr, step: job.lr_after(step)),
            ms.train.ModelCheckpoint("own", str(job.folder), ms.train.CheckpointConfig(3)),
        )
    callbacks = [callback, *others] if job.adapter_first else [*others, callback]
    model.fit(
        job.epochs,
        dataset(job.micro_batches if job.recipe == "accumulation" else job.batches, job.workers),
        dataset(job.validation) if job.validation else None,
        callbacks=[BeforeStep(job), *callbacks],
        initial_epoch=job.epochs_done,
        **options,
    )
    return model
