"""Saves, loads and steers a Chainer trainer."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import chainer
import numpy as np

from stepsignal.adapters.chainer import internals, weights
from stepsignal.adapters.chainer.gradients import gradient_norms
from stepsignal.adapters.chainer.npz import as_arrays, write_npz
from stepsignal.adapters.chainer.saving import TrainerFile
from stepsignal.adapters.chainer.weights import hyperparameters, is_chainer_optimizer, numbers_of
from stepsignal.adapters.private import actions_needing, refuse_actions
from stepsignal.adapters.ranks import check_ungrouped
from stepsignal.adapters.replaying import non_finite_among
from stepsignal.adapters.settings import chosen_optimizers, plain_settings, unknown_setting
from stepsignal.controls import OPERATIONS, Controls
from stepsignal.layers.attached import Attached, remade_later
from stepsignal.layers.protocols import Branches, ExpectsPosition, KnowsWeights, Position
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls
from stepsignal.tracker import Tracker


def checked_controls(tracker: Tracker, trainer: Any, file: TrainerFile) -> Controls:
    """Return the trainer's controls, or raise if one of the tracker's actions could not work."""
    for rank, size in internals.multi_node_ranks(trainer.updater)[:1]:
        if size > 1:
            check_ungrouped(tracker, rank, "mpi")
    is_only_beside = Attached.of(tracker).own_controls is not None
    for operation in ("save", "load", "roll_back") if is_only_beside else OPERATIONS:
        if actions_needing(tracker, operation):
            refuse_actions(tracker, internals.why_unable(trainer, operation), operation)
    if actions_needing(tracker, "save"):
        refuse_actions(tracker, file.why_unsavable(), "save")
    return remade_later(ChainerControls(trainer, file), ChainerControls, trainer=trainer)


class ChainerControls(StagingControls, KnowsWeights, Branches, ExpectsPosition):
    """The controls of a whole trainer. With PyTorch's optimizers, they can only read."""

    def __init__(self, trainer: Any, file: TrainerFile | None = None) -> None:
        self._trainer, self._file = trainer, file or TrainerFile(trainer)
        self._optimizers: dict[str, Any] = trainer.updater.get_all_optimizers()
        self._torch_controls: Controls | None = None
        #: Whether the next load is of a later stage, whose model may have grown since this one.
        self._is_in_later_stage = False

    def why_unable(self, operation: str) -> str | None:
        if operation in ("get", "gradient_norms") and self._find_torch_controls() is not None:
            return None
        # `load` refuses only when it is called, since there may be no snapshot to load.
        foreign = None if operation == "load" else self._why_foreign()
        return foreign or internals.why_unable(self._trainer, operation)

    def _why_foreign(self) -> str | None:
        """Return an error message if an optimizer is not Chainer's, and otherwise None."""
        for name, optimizer in self._optimizers.items():
            if not is_chainer_optimizer(optimizer):
                return (
                    f"the optimizer {name!r} is a {type(optimizer).__name__} that Chainer does not "
                    "know; for PyTorch, pass "
                    "Tracker(controls=TorchControls(model=..., optimizer=...))"
                )
        return None

    def _find_torch_controls(self) -> Controls | None:
        """Return controls for PyTorch if all the optimizers are PyTorch's, and otherwise None.

        They serve only monitors. For a snapshot, the user must say what the whole model is.
        """
        optimizers = self._optimizers.values()
        if self._torch_controls is None and all(
            hasattr(optimizer, "register_step_pre_hook") for optimizer in optimizers
        ):
            from stepsignal.adapters.torch import TorchControls

            attributes = vars(self._trainer.updater).items()
            modules = {name: value for name, value in attributes if hasattr(value, "named_buffers")}
            self._torch_controls = TorchControls(**{**modules, **self._optimizers})
        return self._torch_controls

    def _settings(self, name: str) -> list[tuple[Any, Any, str]]:
        """Return the optimizer, the owner and the attribute of each number that the name means."""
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
        if self._torch_controls is not None:
            return self._torch_controls.get(name)
        optimizers, setting = chosen_optimizers(name, self._optimizers)
        for optimizer in optimizers:  # this runs at each step, so it avoids walking the parameters
            numbers = numbers_of(getattr(optimizer, "hyperparam", optimizer))
            if _key_among(numbers, setting) in numbers:
                return numbers[_key_among(numbers, setting)]
        _, owner, key = self._settings(name)[0]
        return getattr(owner, key)

    def watch_updates(self, function: Callable[[str], object]) -> Callable[[], object] | None:
        if self._torch_controls is not None:
            return self._torch_controls.watch_updates(function)
        hooks = ExitStack()
        label = f"stepsignal {id(function)}"
        for name, optimizer in self._optimizers.items():  # added last, it runs after any clipping
            optimizer.add_hook(lambda _, name=name: function(name), label, "pre")
            hooks.callback(optimizer.remove_hook, label)
        return hooks.close

    def gradient_norms(self, optimizer: str, per_layer: bool) -> Any:
        if self._torch_controls is not None:
            return self._torch_controls.gradient_norms(optimizer, per_layer)
        prefix = f"{optimizer}." if len(self._optimizers) > 1 else ""
        norms = gradient_norms(self._optimizers[optimizer], per_layer)
        return norms and (norms[0], {prefix + name: norm for name, norm in norms[1].items()})

    def device_bytes(self) -> int | None:
        torch_controls = self._find_torch_controls() if self._why_foreign() else None
        if torch_controls is not None:
            return torch_controls.device_bytes()
        sizes = []
        for device in weights.accelerators(self._trainer).values():
            if isinstance(device, chainer.backend.GpuDevice):
                with chainer.using_device(device):  # the pool answers for the current device
                    sizes.append(device.xp.get_default_memory_pool().used_bytes())
        return sum(sizes) if sizes else None

    def snapshot_file_name(self) -> str:
        return "model.npz"

    def learning_rates(self) -> Sequence[float]:
        owners = (getattr(one, "hyperparam", one) for one in self._optimizers.values())
        rates = (numbers.get(_key_among(numbers, "lr")) for numbers in map(numbers_of, owners))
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
        """Yield each setting's name, owner and attribute. Adam's ``alpha`` is named "lr"."""
        for name, optimizer in self._optimizers.items():
            for path, owner in hyperparameters(optimizer).items():
                rate = _key_among(numbers_of(owner), "lr")
                for key in numbers_of(owner):
                    yield f"{name}{path}.{'lr' if key == rate else key}", owner, key

    def _shifts(self) -> dict[str, Any]:
        entries = internals.extension_entries(self._trainer).items()
        return {name: one.extension for name, one in entries if internals.is_shift(one.extension)}

    def weight_objects(self) -> Iterable[object]:
        optimizers = filter(is_chainer_optimizer, self._optimizers.values())
        models = (optimizer.target for optimizer in optimizers)
        return [parameter for model in models for parameter in model.params()]

    def find_non_finite(self) -> Mapping[str, float]:
        trained = self._trained_state().items()
        return non_finite_among((key, weights.on_host(value)) for key, value in trained)

    def _trained_state(self) -> dict[str, Any]:
        """Return the weights and the optimizers' state by name, without a copy."""
        state: dict[str, Any] = {}
        for name, optimizer in self._optimizers.items():
            for path, weight in optimizer.target.namedparams(include_uninit=False):
                state[f"model:{name}{path}"] = weight.array
            state.update(weights.state_of(optimizer, f"optimizer:{name}/"))
        return as_arrays(state)

    def has_loss_scaler(self) -> bool:
        return any(map(internals.loss_scaling_names, self._optimizers.values()))

    def save(self, path: str) -> None:
        self._file.save(path)

    def copy_state(self, buffers: HostBuffers) -> Staged:
        whole, trained = self._file.copy(buffers, self._trained_state())
        return Staged(partial(write_npz, arrays=whole), partial(non_finite_among, trained.items()))

    def expect_position(self, position: Position) -> None:
        self._is_in_later_stage = position.is_in_later_stage

    def branch(self, path: str) -> None:
        self._load_trained_weights(path, must_be_whole=True)
        self._file.branch(path)

    def load(self, path: str) -> None:
        self._load_trained_weights(path, must_be_whole=not self._is_in_later_stage)
        self._file.load(path)

    def _load_trained_weights(self, path: str, must_be_whole: bool) -> None:
        if self._why_foreign():
            raise ValueError(f"cannot load {path}: {self._why_foreign()}")
        # The weights must all be there. The trainer loads leniently, as its extensions may differ.
        self.load_weights(path)
        with np.load(path, allow_pickle=False) as saved:
            for name, optimizer in self._optimizers.items() if must_be_whole else ():
                extra = weights.left_out(saved, f"updater/model:{name}/", optimizer.target)
                if extra:
                    raise ValueError(f"{path} has {extra}, which the model {name!r} lacks")

    def load_weights(self, path: str) -> None:
        with np.load(path, allow_pickle=False) as saved:
            for name, optimizer in self._optimizers.items():
                weights.load_link(saved, f"updater/model:{name}/", optimizer.target)

    def rank_state(self) -> bytes:
        return self._file.rank_state()

    def load_rank_state(self, state: bytes) -> None:
        self._file.load_rank_state(state)

    def roll_back(self, path: str) -> None:
        self._file.roll_back(path)


def _key_among(keys: Any, setting: str) -> str:
    return "alpha" if setting == "lr" and setting not in keys else setting  # as Adam calls it
