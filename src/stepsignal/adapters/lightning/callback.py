"""Turns Lightning's hooks into the tracker's stages."""

from __future__ import annotations

import copy
import math
from contextlib import ExitStack
from typing import Any

from stepsignal.adapters import validation_data
from stepsignal.adapters.base import Adapter, record_steps, without_prefix
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.lightning import internals
from stepsignal.adapters.lightning.controls import SCORE_CALLBACKS, callbacks_of, controls_for
from stepsignal.adapters.lightning.logged import LoggedValues, loss_in
from stepsignal.adapters.lightning.packages import Callback
from stepsignal.adapters.lightning.signals import exit_on_sigterm
from stepsignal.adapters.lightning.steering import Steering, pass_on_stop, steering_for
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import warn_of_lack
from stepsignal.adapters.torch.group import DistributedGroup, is_distributed
from stepsignal.adapters.torch_trainers import has_only_sinks, remade_from_trainer, report_saved
from stepsignal.core.filters import AdditionFilter
from stepsignal.rows.names import flatten
from stepsignal.tracker import Tracker

_ARGUMENTS = "max_epochs max_steps accumulate_grad_batches gradient_clip_val precision"


class TrackerCallback(Adapter, Callback):
    """Records each optimizer step of a ``Trainer``. The tracker's state is in its checkpoints.

    It serves both ``lightning.pytorch`` and ``pytorch_lightning``. The loss is what
    ``training_step`` returns, undivided. A value that is logged with ``on_epoch=True``, or in
    ``on_train_epoch_end``, is reported as ``epoch/<name>``. With several validation loaders, the
    names have Lightning's suffix, as in ``eval/loss/dataloader_idx_0``. A value that is logged in
    ``on_train_batch_end`` misses that step's row. The sanity check is not recorded. A stop waits
    for ``min_epochs`` and ``min_steps``.

    A snapshot has the ``state_dict`` of Lightning's other callbacks, except for ``Timer``. If one
    of them swaps an average of the weights in for a validation, a best snapshot has that average as
    its model, and a resume continues from the trained weights. An action with `AtEnd` sees a final
    average only if the averaging callback is listed before this one. Lightning's own averaging
    callbacks copy a frozen base too, so the snapshots then hold it. A rollback takes back each
    callback whose state has a tensor in the shape of a weight.

    To resume with ``ModelPruning``, give a ``before_load`` that calls
    ``torch.nn.utils.prune.identity`` on each layer that had been pruned. A branch must begin before
    the first epoch of ``StochasticWeightAveraging``.

    On Slurm's notice, Lightning saves its own checkpoint and requeues the job. That checkpoint
    lacks the random state and the position in the data, which the snapshots of `defaults` have.
    """

    # Lightning spends microseconds on calling even an empty hook, but skips one that is None.
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(tracker)
        self._loaded_state: dict[str, Any] = {}
        # Each of these undoes the patches that last for one part of the run.
        self._sanity_check, self._setup, self._epoch_end = ExitStack(), ExitStack(), ExitStack()
        self._logged = LoggedValues(tracker)
        self._steering: Steering | None = None

    def __reduce__(self) -> Any:
        raise TypeError("a tracker cannot be sent to a spawned process; use strategy='ddp'")

    def __deepcopy__(self, memo: dict[int, Any]) -> TrackerCallback:
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(vars(self), memo))
        return clone

    def state_dict(self) -> dict[str, Any]:
        self.tracker.flush()
        if self._steering is not None and self._steering.is_validating:
            return {**self.tracker.state_dict(), **self._steering.validation.state_dict()}
        return self.tracker.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Only training applies it, so that testing the best checkpoint does not rewind the tracker.
        self._loaded_state = state_dict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._steering = steering_for(self, trainer, self._setup)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._loaded_state = {}
        self._sanity_check.close()
        self._setup.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.teardown(trainer, module, "")  # Lightning does not call it after an error
        self.end_phases(exception)

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        AdditionFilter.of(self.tracker).ignore_while(lambda: True, self._sanity_check)

    def on_sanity_check_end(self, trainer: Any, module: Any) -> None:
        self._sanity_check.close()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._setup.close()
        self._join_process_group(trainer)
        self._loop, self._logged = TrainerLoop(self), LoggedValues(self.tracker)
        controls = self._controls = remade_from_trainer(controls_for, trainer, module)
        steering = self._steering
        if steering is not None:
            steering.prepare(self._loop, controls)
        if self._loaded_state:
            self.tracker.load_state_dict(self._loaded_state)
        validation_data.remember(self.tracker, self._validation_data(trainer))
        total = trainer.estimated_stepping_batches if module.automatic_optimization else -1
        self.offer_config(self._arguments(trainer))
        is_resumed = self.begin_training(
            trainer,
            trainer_states=() if steering is None else steering.validation.trainer_states,
            step=trainer.global_step,
            epoch=trainer.current_epoch,
            total_steps=int(total) if 0 <= total < math.inf else None,
            controls=controls,
        )
        self.undo.push(self._epoch_end)
        size = trainer.num_training_batches
        batches_done = self.batches_done(int(size) if size < math.inf else None)
        if steering is not None:
            steering.begin(is_resumed, batches_done)
        if not is_resumed and internals.has_restart_stages(trainer):
            report_saved(self.tracker, self._loaded_state)
        self._logged.watch_forward_passes(self.undo, trainer)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and not has_only_sinks(self.tracker):
            wrap(self.undo, scaler, "step", controls.note_settings)
        pass_on_stop(self, trainer)

    def _join_process_group(self, trainer: Any) -> None:
        if trainer.world_size > 1 and is_distributed():
            self.join(DistributedGroup())

    def _arguments(self, trainer: Any) -> dict[str, Any]:
        """Return the trainer's arguments, and the hyperparameters that its loggers would get."""
        arguments = {name: getattr(trainer, name) for name in _ARGUMENTS.split()}
        for owner in (trainer.datamodule, trainer.lightning_module):
            try:
                if owner is not None and owner.hparams and internals.logs_hyperparameters(owner):
                    arguments.update(owner.hparams)
            except AttributeError as error:
                lack = internals.lack_in_error(trainer, error)
                warn_of_lack(self.tracker, lack, "the config has no hyperparameters")
        return arguments

    def _validation_data(self, trainer: Any) -> list[Any]:
        """Return the loaders that the running call validates on, or the module that makes them."""
        is_fit = trainer.state.fn == "fit"
        path = internals.FIT_VALIDATION_DATA if is_fit else internals.VALIDATION_DATA
        lack = internals.lacking_in(trainer, path)
        if lack is not None:
            warn_of_lack(self.tracker, lack, "trainer.validate after a fit is taken for a test")
        source = None if lack else internals.value_at(trainer, path)
        if isinstance(source, (list, tuple, dict)):
            return list(source.values() if isinstance(source, dict) else source)
        return [] if source is None else [source]

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._loop.begin_epoch()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._loop.begin_batch()  # Lightning skips the epoch's hook if it restarts in mid-epoch

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        steps = max(0, trainer.global_step - self.tracker.step)
        if steps:
            self.set_batch(index + 1)
        self._loop.end_batch(self._logged.of_batch(trainer, outputs), steps)
        self._controls.settings_at_step.clear()
        if self._steering is None:
            self._loop.at_rest()
        else:
            self._steering.has_stepped = steps > 0
        pass_on_stop(self, trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Arrange to end the epoch after the module's own hook, and before any checkpoint.

        The module's hook runs after this one, and may log more values.
        """

        def end_epoch_first(original: Any, *arguments: Any) -> None:
            self._epoch_end.close()
            self._end_epoch(trainer)
            original(*arguments)

        score_callbacks = callbacks_of(trainer, *SCORE_CALLBACKS)
        if score_callbacks:
            wrap(self._epoch_end, score_callbacks[0], "on_train_epoch_end", end_epoch_first)
            return
        lack = internals.wrap_at(self._epoch_end, trainer, internals.LOGGED_EPOCH, end_epoch_first)
        if lack is not None:
            warn_of_lack(self.tracker, lack, "what on_train_epoch_end logs is left out")
            self._loop.leave_rest()
            self._end_epoch(trainer)

    def _end_epoch(self, trainer: Any) -> None:
        """Report the epoch's logged values, and count the epoch unless a stop cut it short."""
        self._loop.flush_and_roll_back()
        metrics = self._logged.of_epoch(trainer)
        if metrics or trainer.world_size > 1:
            self.tracker.report(self.recordable({f"epoch/{k}": v for k, v in metrics.items()}))
        is_cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        has_seen_all = trainer.is_last_batch or self.tracker.batch == trainer.num_training_batches
        is_uncounted = self.tracker.epoch <= trainer.current_epoch
        self._loop.end_epoch(is_uncounted and (has_seen_all or not is_cut_short))
        pass_on_stop(self, trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.end_phases()
        exit_on_sigterm(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._join_process_group(trainer)
            self._earlier_metrics = dict(trainer.callback_metrics)
            self.tracker.flush()  # all ranks flush here, so no evaluation row waits for them
            if trainer.testing:
                self.begin_phase("test", trainer)
            else:
                self.begin_evaluation(trainer, self._validation_data(trainer), module.parameters())

    def on_validation_batch_start(self, trainer: Any, *details: Any) -> None:
        if self._steering is not None and self._steering.is_validating:
            self._steering.before_validation_batch()
        if not trainer.sanity_checking:
            self.tracker.begin_step()

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, *rest: Any) -> None:
        if not trainer.sanity_checking:
            loss = loss_in(outputs)
            record_steps(self.tracker, 1, {} if loss is None else {"loss": loss})

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking:
            return
        logged = self._logged.of_epoch(trainer, self._earlier_metrics)
        metrics = without_prefix("val|valid|validation|eval", logged)
        if self._steering is not None and self._steering.is_validating:
            self._steering.validation.reports.append(flatten({"eval": metrics}))
            return
        self.report_evaluation(metrics)
        self.end_phase()
        if self.is_running:
            pass_on_stop(self, trainer)

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def on_predict_start(self, trainer: Any, module: Any) -> None:
        self._join_process_group(trainer)
        self.begin_phase("predict", trainer)

    def on_predict_batch_start(self, *details: Any) -> None:
        self.tracker.begin_step()

    def on_predict_batch_end(self, *details: Any) -> None:
        self.tracker.record()

    def on_predict_end(self, trainer: Any, module: Any) -> None:
        self.end_phase()
