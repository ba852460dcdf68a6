"""An accelerator made of NumPy and a virtual clock."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from stepsignal.arrays.holders import register_array_type
from stepsignal.arrays.pending import Started
from stepsignal.support import checks
from stepsignal.testing.ascend_runtime import PrecisionRule
from stepsignal.tracker import Tracker


class DeviceFault(RuntimeError):
    """Raised on reading a result that the fake device failed to compute."""


class _Result(NamedTuple):
    data: Any
    failed: bool


class FakeArray:
    """An array on a `FakeDevice`. Reading it makes the host wait; copying it does not."""

    def __init__(self, device: FakeDevice, result: _Result) -> None:
        self.device = device
        self.result = result  # the device's memory, which only `FakeDevice` reads

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.data.shape)

    @property
    def dtype(self) -> Any:
        return self.result.data.dtype

    def copy(self) -> FakeArray:
        return FakeArray(self.device, self.result)

    def numpy(self) -> Any:
        return self.device.fetch([self])[0]

    def item(self) -> Any:
        return self.numpy().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __repr__(self) -> str:
        return f"<FakeArray of shape {self.shape}, {self.dtype}>"


class _Copy:
    """A copy to the host that is under way. Calling it waits, and returns the NumPy arrays."""

    def __init__(
        self, device: FakeDevice, results: list[_Result], arrives_at: float, fault_at: int | None
    ) -> None:
        self._device, self._results = device, results
        self._arrives_at, self._fault_at = arrives_at, fault_at
        self._is_known_done = False

    def is_done(self) -> bool:
        self._is_known_done = self._device.now >= self._arrives_at
        return self._is_known_done

    def __call__(self) -> list[Any]:
        device = self._device
        if not self._is_known_done:
            device.waits += 1
            device.now = max(device.now, self._arrives_at)
        if any(result.failed for result in self._results):
            raise DeviceFault(f"the fake device failed at step {self._fault_at}")
        device.transfers += len(self._results)
        return [result.data.copy() for result in self._results]


def _falling_loss(step: int) -> Mapping[str, Any]:
    return {"loss": 1 / step}


class FakeDevice:
    """Runs steps on an asynchronous queue, and counts what reading their results costs.

    Args:
        model: Gives the values of a step, numbered from 1. By default ``loss`` is ``1 / step``.
        step_seconds: Virtual time that the device needs for a step.
        transfer_seconds: Virtual time that a read takes once its results are ready.
        iterations_per_loop: Steps in one `run`. Above 1, outputs have a leading axis of steps.
        fault_at: The step that fails. As on a real device, that shows only at the next read.
        accelerate_train_mode: As on Ascend, such as ``"fast|step|0.9"``: read the progress
            signal before each `run`, and switch to full precision when it says so.

    Attributes:
        step: Steps queued so far.
        now: The host's virtual clock.
        waits: Times that the host has stopped to read, other than a copy that it knew was done.
        transfers: Arrays that the host has read.
        idle_seconds: Time between steps in which the queue was empty.
        precision: The dtype that the device pretends to compute in.
        switched_at: The first step in full precision, once the device has switched.
    """

    def __init__(
        self,
        model: Callable[[int], Mapping[str, Any]] = _falling_loss,
        *,
        step_seconds: float = 0.01,
        transfer_seconds: float = 0.001,
        iterations_per_loop: int = 1,
        fault_at: int | None = None,
        accelerate_train_mode: str | None = None,
    ) -> None:
        checks.function("model", model)
        self.iterations_per_loop = checks.whole_number(
            "iterations_per_loop", iterations_per_loop, 1
        )
        self.step = self.waits = self.transfers = 0
        self.now = self.idle_seconds = 0.0
        self._model = model
        self._step_seconds = checks.positive_number("step_seconds", step_seconds)
        self._transfer_seconds = checks.positive_number("transfer_seconds", transfer_seconds)
        self._fault_at = checks.optional_whole_number("fault_at", fault_at, 1)
        self._rule = None if accelerate_train_mode is None else PrecisionRule(accelerate_train_mode)
        self.precision = "float32" if self._rule is None else self._rule.low_precision
        self.switched_at: int | None = None
        self._busy_until: float | None = None
        self._outputs: dict[str, FakeArray] = {}

    def run(self, steps: int | None = None) -> dict[str, FakeArray]:
        """Queue one loop of ``iterations_per_loop`` steps, or only ``steps``, and return at once.

        The outputs are the same buffers every time: the next call overwrites them.
        """
        count = checks.optional_whole_number("steps", steps, 1) or self.iterations_per_loop
        if count > self.iterations_per_loop:
            raise ValueError(f"steps must be at most {self.iterations_per_loop}, got {count}")
        if (
            self._rule
            and self.switched_at is None
            and self._rule.switches(self.iterations_per_loop)
        ):
            self.precision = "float32"
            self.switched_at = self.step + 1
        results = [self._model(self.step + offset) for offset in range(1, count + 1)]
        self.step += count

        start = self.now if self._busy_until is None else max(self.now, self._busy_until)
        self.idle_seconds += start - (self._busy_until or start)
        self._busy_until = start + count * self._step_seconds
        failed = self._fault_at is not None and self.step >= self._fault_at
        for name in results[0]:
            data = np.array([result[name] for result in results])
            data = data if self.iterations_per_loop > 1 else data[0, ...]
            result = _Result(data, failed)
            self._outputs.setdefault(name, FakeArray(self, result)).result = result
        return {name: self._outputs[name] for name in results[0]}

    def host_work(self, seconds: float) -> None:
        """Let virtual time pass on the host, as loading a batch does."""
        self.now += checks.positive_number("seconds", seconds)

    def fetch(self, arrays: Sequence[FakeArray]) -> list[Any]:
        """Read arrays with one wait. Like a blocking copy, this waits for all queued steps."""
        return self.start_fetch(arrays)()

    def start_fetch(self, arrays: Sequence[FakeArray]) -> _Copy:
        """Queue the copy, and return the function that waits for it."""
        arrives_at = max(self.now, self._busy_until or 0.0) + self._transfer_seconds
        return _Copy(self, [array.result for array in arrays], arrives_at, self._fault_at)

    def train(self, tracker: Tracker, steps: int) -> None:
        """Run a training loop of ``steps`` more steps under ``tracker``, or until it stops."""
        size = self.iterations_per_loop
        loops = [min(size, steps - done) for done in range(0, steps, size)]
        with tracker:
            self.step = tracker.step
            for count in tracker.steps(loops):
                if tracker.total_steps is not None:
                    count = min(count, tracker.total_steps - tracker.step)
                if size == 1:
                    tracker.record(self.run())
                else:
                    tracker.record_loop(count, each=self.run(count))


def _start_copies(arrays: Sequence[FakeArray]) -> Started:
    """Start one copy on each of the arrays' devices."""
    devices = dict.fromkeys(array.device for array in arrays)
    started = {
        device: device.start_fetch([array for array in arrays if array.device is device])
        for device in devices
    }

    def finish() -> list[Any]:
        arrived = {device: iter(complete()) for device, complete in started.items()}
        return [next(arrived[array.device]) for array in arrays]

    return finish, lambda: all(copy.is_done() for copy in started.values())


register_array_type(
    FakeArray,
    copy=FakeArray.copy,
    fetch=lambda arrays: _start_copies(arrays)[0](),
    start=_start_copies,
)
