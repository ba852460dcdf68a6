"""Each trainer reads the device as often with our callback as without, plus once a window."""

import os
import signal
import tempfile

import pytest
import torch

import stepsignal as ss
from fake_torch_device import DEVICE, SECOND, reads
from stepsignal.testing import Job


def lightning(job, tracker):
    from lightning_model import Scale, loader, trainer_for
    from stepsignal.adapters.lightning import TrackerCallback

    weight = torch.ones(()).to(DEVICE).requires_grad_()  # not registered, so it stays there

    class OnTheDevice(Scale):
        def training_step(self, x):
            self.log("x", x.sum().to(DEVICE))
            return weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD([weight], 0.1, foreach=False)

    trainer = trainer_for(job, *map(TrackerCallback, tracker), accumulate_grad_batches=2)
    trainer.fit(OnTheDevice(job), loader(job.batches * 2))


def transformers(job, tracker, **options):
    import transformers

    from stepsignal.adapters.transformers import TrackerCallback
    from transformers_model import trainer_for

    callback = TrackerCallback(*tracker) if tracker else transformers.TrainerCallback()
    trainer = trainer_for(job, callback, logging_nan_inf_filter=False, **options)
    vars(trainer.args)["_setup_devices"] = DEVICE
    trainer._prepare_inputs = lambda inputs: inputs
    trainer.accelerator.backward = trainer.accelerator.free_memory = lambda *_: None
    trainer.model.register_forward_hook(lambda _, __, out: {"loss": out["loss"].to(DEVICE)})
    trainer.train()


def transformers_evaluation(job, tracker):
    import transformers

    from stepsignal.adapters.transformers import TrackerCallback
    from transformers_model import trainer_for

    callback = TrackerCallback(*tracker) if tracker else transformers.TrainerCallback()
    trainer = trainer_for(job, callback)
    trainer.prediction_step = lambda *_, **__: (torch.ones(()).to(DEVICE), None, None)
    trainer.evaluate([{"labels": x} for x in job.batches])


def keras(job, tracker):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from stepsignal.adapters.keras import TrackerCallback

    with keras.device(str(DEVICE)):
        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        model.compile(keras.optimizers.SGD(0.01), "mse")
        model._symbolic_build = lambda **_: None  # it needs random numbers on the device
        inputs = torch.tensor(job.batches)[:, None].numpy()
        model.fit(inputs, inputs, 1, verbose=0, callbacks=list(map(TrackerCallback, tracker)))


@pytest.mark.parametrize("train", [lightning, transformers, transformers_evaluation, keras])
def test_an_adapter_adds_one_read_a_window(train, tmp_path):
    def reads_added(steps):
        job, history, counts = Job(tmp_path, 1, batches=(1.0,) * steps), ss.History(), []
        for tracker in ([], [ss.Tracker([history], flush_every=10)]):
            reads.clear()
            train(job, tracker)
            counts.append(len(reads))
        phase = "eval" if train is transformers_evaluation else "train"
        assert len(history.window(phase)["loss"]) == steps
        return counts[1] - counts[0]

    assert reads_added(40) - reads_added(10) == 3


def test_the_trainers_log_is_reported_after_its_own_wait(tmp_path):
    job, counts = Job(tmp_path, 1, batches=(1.0,) * 12), []
    for tracker in ([], [ss.Tracker([ss.History()])]):
        reads.clear()
        transformers(job, tracker, logging_steps=4)
        counts.append(len(reads))
    assert counts[1] - counts[0] == 3  # each just before one of the Trainer's


@pytest.mark.parametrize("train", [lightning, transformers])
def test_monitors_and_a_rollback_that_waits_add_no_read(train, tmp_path):
    def reads_of(steps, *callbacks):
        reads.clear()
        train(Job(tmp_path, 1, batches=(1.0,) * steps), [ss.Tracker(callbacks, flush_every=10)])
        return len(reads)

    def watchers():
        monitors = ss.OptimizerSettings(), ss.GradientNorms(), ss.Throughput(), ss.Memory()
        path = tempfile.mkdtemp(dir=tmp_path) + "/{step}"
        return [*monitors, ss.Snapshot(path, ss.AtEnd()), ss.Rollback(path, ss.Spike())]

    assert reads_of(30, *watchers()) - reads_of(10, *watchers()) == reads_of(30) - reads_of(10)


def test_lightning_repeats_the_devices_draws_after_a_sigterm_in_a_validation(tmp_path):
    from lightning_model import Scale, loader, trainer_for
    from stepsignal.adapters.lightning import TrackerCallback

    class Noisy(Scale):
        def training_step(self, x):
            return self.weight * 0 + torch.rand((), device=SECOND).cpu()

        def validation_step(self, x):
            torch.rand((), device=SECOND)
            if self.global_step == self.stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().validation_step(x)

    def losses(folder, stop_at=None):
        torch.manual_seed(0)
        job, history = Job(tmp_path, 2, validation=(1.0, 2.0)), ss.History()
        module = Noisy(job)
        module.stop_at, module.far = stop_at, torch.nn.Parameter(torch.ones(1, device=SECOND))
        module.to = module.cpu = lambda *_: module
        saving = ss.Snapshot(tmp_path / folder, ss.AtEnd()), ss.Resume(tmp_path / folder)
        trainer = trainer_for(job, TrackerCallback(ss.Tracker([history, *saving])))
        trainer.fit(module, loader(job.batches), loader(job.validation))
        return history.window()["loss"].tolist()

    with pytest.raises(SystemExit):
        losses("stopped", stop_at=3)
    assert losses("stopped") == losses("whole")[3:]


def test_the_trainers_own_data_parallel_has_its_devices_draws_restored(tmp_path):
    import transformers

    from stepsignal.adapters.transformers.controls import TransformersControls
    from transformers_model import trainer_for

    trainer = trainer_for(Job(tmp_path, 1), transformers.TrainerCallback())
    vars(trainer.args).update(_setup_devices=DEVICE, _n_gpu=2)
    controls = TransformersControls(trainer)
    state, expected = controls.rank_state(), torch.rand(3, device=SECOND).tolist()
    controls.load_rank_state(state)
    assert torch.rand(3, device=SECOND).tolist() == expected
