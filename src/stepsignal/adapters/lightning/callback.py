"""Lightning's hooks, as the tracker's stages."""

from __future__ import annotations

import copy
import math
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from stepsignal.adapters.base import Adapter, coming_step, record_steps
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.lightning import internals, logged
from stepsignal.adapters.lightning.controls import averaging_of, controls_for
from stepsignal.adapters.torch.group import DistributedGroup
from stepsignal.adapters.torch.random_state import random_state, set_random_state
from stepsignal.core.tracker import Tracker
from stepsignal.replay.randomness import host_state, set_host_state
from stepsignal.rows.values import hold_value


class TrackerCallback(Adapter, Callback):
    """Records each optimizer step of a ``Trainer``. The tracker's state is in its checkpoints."""

    # Lightning spends microseconds on calling even an empty hook, and passes over these.
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(tracker)
        self._loaded: dict[str, Any] | None = None
        self._sanity_check, self._setup = ExitStack(), ExitStack()
        self._random_at_first_order: dict[str, Any] | None = None

    def __reduce__(self) -> Any:
        raise TypeError("a tracker cannot be sent to a spawned process; use strategy='ddp'")

    def __deepcopy__(self, memo: dict[int, Any]) -> TrackerCallback:
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(vars(self), memo))
        return clone

    def state_dict(self) -> dict[str, Any]:
        self.tracker.flush()
        return self.tracker.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # for training alone: testing the best model winds nothing back

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._loaded = None
        self._setup.close()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        internals.check(trainer)
        if stage == "fit":
            internals.wrap_first_order(self._setup, trainer, self._note_first_order)

    def _note_first_order(self, original: Any) -> None:
        original()
        self._random_at_first_order = _all_random_state()

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        replace(self._sanity_check, self.tracker.internals, "ignores_additions", lambda: True)

    def on_sanity_check_end(self, trainer: Any, module: Any) -> None:
        self._sanity_check.close()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._setup.close()
        self._join(trainer)
        if self._loaded is not None:
            self.tracker.load_state_dict(self._loaded)
        self._step_values = logged.StepValues()
        self._in_epoch = self._has_stepped = False
        self._random_before_validation: dict[str, Any] | None = None
        total = trainer.estimated_stepping_batches if module.automatic_optimization else -1
        resumed = self.begin_training(
            trainer,
            step=trainer.global_step,
            epoch=trainer.current_epoch,
            total_steps=int(total) if 0 <= total < math.inf else None,
            controls=controls_for(trainer),
        )
        size = trainer.num_training_batches
        self._to_skip = self.batches_done(int(size) if size < math.inf else None)
        if resumed:
            internals.move_loops(trainer, self.tracker.step, self.tracker.epoch, self._to_skip)
        if averaging_of(trainer) is not None:
            wrap(self.undo, averaging_of(trainer), "on_train_end", self._end_before_averaging)
        internals.wrap_loops(
            self.undo,
            trainer,
            start_pass=self._start_pass,
            finish_batch=self._finish_batch,
            validate=self._validate,
            finish_epoch=self._finish_epoch,
        )
        self._pass_on_stop(trainer)

    def _join(self, trainer: Any) -> None:
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            self.join(DistributedGroup())

    def _start_pass(self, original: Any, fetcher: Any) -> None:
        trainer = self.tracker.native
        count, self._to_skip = self._to_skip, 0
        at_first_order, self._random_at_first_order = self._random_at_first_order, None
        if at_first_order is not None and trainer.current_epoch == 0:
            self._mind_first_order(at_first_order, fetcher, skipping=count > 0)
        self.before_pass(skipping=count > 0)
        original(fetcher)
        if count:
            internals.skip_batches(trainer, fetcher, count)
            self.after_skipping()
            internals.finish_batch(trainer, fetcher)  # a validation that was due

    def _mind_first_order(self, then: dict[str, Any], fetcher: Any, skipping: bool) -> None:
        """Loaders with workers have drawn it already, so an unseeded script has another now."""
        loaders, tracker = internals.train_loaders(self.tracker.native), self.tracker
        has_workers = any(getattr(one, "num_workers", 0) for one in loaders)
        if not has_workers or any(getattr(one, "generator", None) for one in loaders):
            return
        now = _all_random_state()
        _set_all_random_state(then)
        tracker.internals.replay.tell(tracker.controls, "before_epoch", skipping)
        if skipping:
            fetcher.teardown()  # or persistent workers would not draw their seed
            iter(fetcher)
        _set_all_random_state(now)

    def _finish_batch(self, original: Any, fetcher: Any) -> None:
        if self._has_stepped:
            self._reach_safe_point()
        original(fetcher)

    def _validate(self, original: Any) -> Any:
        self._random_before_validation = self._random_before_validation or _all_random_state()
        return original()

    def _finish_epoch(self, original: Any) -> None:
        original()
        self._reach_safe_point()

    def _reach_safe_point(self) -> None:
        self._has_stepped, self._random_before_validation = False, None
        self.safe_point()
        self._pass_on_stop(self.tracker.native)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._in_epoch = True
        self.tracker.begin_epoch()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if not self._in_epoch:  # a restart inside an epoch has no such hook
            self.on_train_epoch_start(trainer, module)
        self.tracker.begin_step()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        fresh, factor = self._step_values.fresh(trainer), trainer.accumulate_grad_batches
        loss, logged_loss = logged.loss_in(outputs), fresh.pop("loss", None)
        if loss is not None and factor > 1:
            loss = loss.detach().float() * factor  # Lightning has divided it
        loss = logged_loss if loss is None else loss
        if loss is not None:
            coming_step(self.tracker).offer_loss(hold_value(loss))
        if fresh:
            self.tracker.add(self.recordable(fresh))
        steps = trainer.global_step - self.tracker.step
        if steps > 0:
            self.set_batch(index + 1)
            record_steps(self.tracker, steps, {})
            self._has_stepped = True
            self._pass_on_stop(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """The module's own hook comes next, and may log; checkpoints come after both."""
        undo, own_hook = ExitStack(), module.on_train_epoch_end

        def both() -> None:
            undo.close()
            own_hook()
            self._end_epoch(trainer)

        replace(undo, module, "on_train_epoch_end", both)
        self.undo.push(undo)

    def _end_epoch(self, trainer: Any) -> None:
        self._in_epoch, self._random_before_validation = False, None
        metrics = logged.epoch_values(trainer)
        if metrics or trainer.world_size > 1:
            self.tracker.report(self.recordable({f"epoch/{k}": v for k, v in metrics.items()}))
        cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        whole = internals.has_seen_all_batches(trainer) or not cut_short
        if whole and self.tracker.epoch <= trainer.current_epoch:
            self.tracker.end_epoch()
        self._pass_on_stop(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.end_phases()

    def _end_before_averaging(self, original: Any, *arguments: Any) -> None:
        """It overwrites the weights that a last snapshot needs."""
        self.end_phases()
        original(*arguments)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._sanity_check.close()
        self._setup.close()
        if not (isinstance(exception, SIGTERMException) and self.is_running):
            self.end_phases(exception)
            return
        self.end_phases(exception, keep=1)  # it comes between steps, so training ends cleanly
        if self.tracker.phase == "train" and self._random_before_validation is not None:
            _set_all_random_state(self._random_before_validation)  # a resume validates again
        self.tracker.internals.interrupt("SIGTERM")
        self.end_phases(None)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._join(trainer)
            self.tracker.flush()  # on every rank, so that no evaluation row waits for an exchange
            self.begin_phase("eval", trainer)

    def on_validation_batch_start(self, trainer: Any, *details: Any) -> None:
        if not trainer.sanity_checking:
            self.tracker.begin_step()

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, *rest: Any) -> None:
        if not trainer.sanity_checking:
            loss = logged.loss_in(outputs)
            record_steps(self.tracker, 1, {} if loss is None else {"loss": loss})

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self.report_evaluation(logged.without_prefix(logged.epoch_values(trainer)))
            self.end_phase()
            if self.is_running:
                self._pass_on_stop(trainer)

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def _pass_on_stop(self, trainer: Any) -> None:
        if self.tracker.stop_reason is not None:
            trainer.should_stop = True


def _all_random_state() -> dict[str, Any]:
    return {**random_state(), **host_state()}


def _set_all_random_state(state: dict[str, Any]) -> None:
    set_random_state(state)
    set_host_state(state)
