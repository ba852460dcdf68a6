"""Saves, loads and steers a Chainer trainer."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import chainer
import numpy as np

from stepsignal.adapters.chainer import internals
from stepsignal.adapters.chainer.gradients import gradient_norms
from stepsignal.adapters.chainer.saving import TrainerFile
from stepsignal.adapters.chainer.trainer import hyperparameters, is_chainers, numbers_of
from stepsignal.adapters.chainer.weights import accelerators, load_link, on_host, state_of
from stepsignal.adapters.replaying import non_finite_among
from stepsignal.adapters.settings import chosen_optimizers, plain_settings, unknown_setting
from stepsignal.controls import Controls
from stepsignal.layers.protocols import KnowsWeights


class ChainerControls(Controls, KnowsWeights):
    def __init__(self, trainer: Any, file: TrainerFile) -> None:
        self._trainer, self._file = trainer, file
        self._optimizers: dict[str, Any] = trainer.updater.get_all_optimizers()
        self._of_torch: Controls | None = None

    def why_unable(self, operation: str) -> str | None:
        if operation in ("get", "gradient_norms") and self._torch_reader() is not None:
            return None
        return None if operation == "load" else self._why_foreign()  # there may be no snapshot

    def _why_foreign(self) -> str | None:
        for name, optimizer in self._optimizers.items():
            if not is_chainers(optimizer):
                return (
                    f"the optimizer {name!r} is a {type(optimizer).__name__} that Chainer does not "
                    "know; for PyTorch, pass "
                    "Tracker(controls=TorchControls(model=..., optimizer=...))"
                )
        return None

    def _torch_reader(self) -> Controls | None:
        """For monitors alone: a snapshot needs to be told the whole model."""
        optimizers = self._optimizers.values()
        if self._of_torch is None and all(
            hasattr(one, "register_step_pre_hook") for one in optimizers
        ):
            from stepsignal.adapters.torch import TorchControls

            own = vars(self._trainer.updater).items()
            modules = {name: one for name, one in own if hasattr(one, "named_buffers")}
            self._of_torch = TorchControls(**{**modules, **self._optimizers})
        return self._of_torch

    def _settings(self, name: str) -> list[tuple[Any, Any, str]]:
        """The optimizer, the owner and the attribute of each number that the name means."""
        optimizers, setting = chosen_optimizers(name, self._optimizers)
        found: list[tuple[Any, Any, str]] = []
        known: set[str] = set()
        for optimizer in optimizers:
            owners = hyperparameters(optimizer).values()
            keys = {key for owner in owners for key in numbers_of(owner)}
            key = _key_among(keys, setting)
            found += [(optimizer, owner, key) for owner in owners if key in numbers_of(owner)]
            known |= keys
        if not found:
            raise unknown_setting(setting, known)
        return found

    def scale(self, name: str, factor: float) -> None:
        settings = self._settings(name)
        for entry in internals.extension_entries(self._trainer).values():
            shifted = internals.shifted_setting(entry.extension, self._optimizers.get("main"))
            if shifted in [(optimizer, key) for optimizer, _, key in settings]:
                raise ValueError(f"{type(entry.extension).__name__} would overwrite {name!r}")
        for _, owner, key in settings:
            setattr(owner, key, getattr(owner, key) * factor)

    def get(self, name: str) -> Any:
        if self._of_torch is not None:
            return self._of_torch.get(name)
        optimizers, setting = chosen_optimizers(name, self._optimizers)
        for optimizer in optimizers:  # without a walk over the parameters, at each step
            numbers = numbers_of(getattr(optimizer, "hyperparam", optimizer))
            if _key_among(numbers, setting) in numbers:
                return numbers[_key_among(numbers, setting)]
        return getattr(*self._settings(name)[0][1:])

    def watch_updates(self, function: Callable[[str], object]) -> Callable[[], object] | None:
        if self._of_torch is not None:
            return self._of_torch.watch_updates(function)
        hooks, label = ExitStack(), f"stepsignal {id(function)}"
        for name, optimizer in self._optimizers.items():  # the last hook: after any clipping
            optimizer.add_hook(lambda _, name=name: function(name), label, "pre")
            hooks.callback(optimizer.remove_hook, label)
        return hooks.close

    def gradient_norms(self, optimizer: str, per_layer: bool) -> Any:
        if self._of_torch is not None:
            return self._of_torch.gradient_norms(optimizer, per_layer)
        prefix = f"{optimizer}." if len(self._optimizers) > 1 else ""
        norms = gradient_norms(self._optimizers[optimizer], per_layer)
        return norms and (norms[0], {prefix + name: one for name, one in norms[1].items()})

    def device_bytes(self) -> int | None:
        of_torch = self._why_foreign() and self._torch_reader()
        if of_torch:
            return of_torch.device_bytes()
        sizes = []
        for device in accelerators(self._trainer):
            if isinstance(device, chainer.backend.GpuDevice):
                with chainer.using_device(device):  # the pool answers for the current one
                    sizes.append(device.xp.get_default_memory_pool().used_bytes())
        return sum(sizes) if sizes else None

    def snapshot_file_name(self) -> str:
        return "model.npz"

    def learning_rates(self) -> Sequence[float]:
        owners = (getattr(one, "hyperparam", one) for one in self._optimizers.values())
        rates = (one.get(_key_among(one, "lr")) for one in map(numbers_of, owners))
        return [rate for rate in rates if rate is not None]

    def optimizer_settings(self) -> Mapping[str, Any]:
        found = {f"{name}.class": type(one).__name__ for name, one in self._optimizers.items()}
        found.update({name: getattr(owner, key) for name, owner, key in self._each_setting()})
        for name, shift in self._shifts().items():
            found.update(plain_settings(name, internals.arguments_of_shift(shift)))
        return found

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        for name, owner, key in self._each_setting():
            if name in settings:
                setattr(owner, key, settings[name])
        for shift in self._shifts().values():
            internals.shift_again(shift, self._trainer)

    def _each_setting(self) -> Iterator[tuple[str, Any, str]]:
        """Yield each one's name, its owner and its attribute. Adam's ``alpha`` is named "lr"."""
        for name, optimizer in self._optimizers.items():
            for path, owner in hyperparameters(optimizer).items():
                rate = _key_among(numbers_of(owner), "lr")
                for key in numbers_of(owner):
                    yield f"{name}{path}.{'lr' if key == rate else key}", owner, key

    def _shifts(self) -> dict[str, Any]:
        entries = internals.extension_entries(self._trainer).items()
        return {
            name: entry.extension for name, entry in entries if internals.is_shift(entry.extension)
        }

    def weight_objects(self) -> Iterable[object]:
        models = (one.target for one in self._optimizers.values() if is_chainers(one))
        return [parameter for model in models for parameter in model.params()]

    def find_non_finite(self) -> Mapping[str, float]:
        state: dict[str, Any] = {}
        for name, optimizer in self._optimizers.items():
            for path, weight in optimizer.target.namedparams(include_uninit=False):
                state[f"model:{name}{path}"] = weight.array
            state.update(state_of(optimizer, f"optimizer:{name}/"))
        return non_finite_among((key, on_host(one)) for key, one in state.items())

    def has_loss_scaler(self) -> bool:
        return any(map(internals.skips_overflows, self._optimizers.values()))

    def save(self, path: str) -> None:
        self._file.save(path)

    def load(self, path: str) -> None:
        if self._why_foreign():
            raise ValueError(f"cannot load {path}: {self._why_foreign()}")
        self.load_weights(path)  # which is strict; the list of extensions may have changed
        self._file.load(path)

    def load_weights(self, path: str) -> None:
        with np.load(path, allow_pickle=False) as saved:
            for name, optimizer in self._optimizers.items():
                load_link(saved, f"updater/model:{name}/", optimizer.target)

    def rank_state(self) -> bytes:
        return self._file.own_part()

    def load_rank_state(self, state: bytes) -> None:
        self._file.load_own_part(state)

    def roll_back(self, path: str) -> None:
        self._file.roll_back(path)


def _key_among(keys: Any, setting: str) -> str:
    return "alpha" if setting == "lr" and setting not in keys else setting  # as Adam calls it
