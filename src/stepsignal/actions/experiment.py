"""Tells whether a script is still the experiment that its folder holds.

An experiment is the script's config, and the settings that the script gives its optimizers and
schedulers before training changes any. A run has several if its script trains in stages, or if
changes were accepted. Every snapshot lists them, and the last is the one that saved it.
"""

from __future__ import annotations

import json
import math
import re
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from stepsignal.controls import Controls, named_rates
from stepsignal.core.progress import Progress
from stepsignal.layers.config import Config
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.stages import Stages
from stepsignal.support.config import as_config, flat_config, without_addresses
from stepsignal.support.masking import masked_fields
from stepsignal.tracker import Tracker

# Text such as <Pool state=RUN id=7> may differ between two starts. That of a function or a class
# does not, once its address is gone.
_OBJECT = re.compile(r"<(?!function |ufunc |class |built-in )[A-Za-z_][\w.]*[ (][^<>]*>")
# A set of strings inside an object's text. Each process may list its items in another order.
_SET = re.compile(r"(?<=[( =])\{('[^{}:]*')\}")
_LONGEST_VALUE = 80


class Experiment(NamedTuple):
    config: dict[str, Any]
    settings: dict[str, Any]
    #: A later stage may compute a setting from one that training has decayed, or only happen to
    #: equal that one. So it has a second reading of each, and either may match after a restart.
    second_readings: dict[str, Any] = {}

    def readings(self, name: str) -> list[Any]:
        return [one[name] for one in (self.settings, self.second_readings) if name in one]


class Change(NamedTuple):
    name: str
    before: str
    now: str
    is_setting: bool

    def __str__(self) -> str:
        kind = "the setting" if self.is_setting else "the config's"
        return f"{kind} {self.name!r} was {self.before}, and is now {self.now}"

    @property
    def pattern(self) -> str:
        """What to put into ``accept_changes`` for it."""
        owner, _, last = self.name.rpartition(".")
        return (owner if last == "class" else last) if self.is_setting else self.name

    def is_among(self, patterns: Iterable[str]) -> bool:
        """A pattern may match the whole name, its last part, or any of its leading parts."""
        parts = self.name.split(".")
        names = {parts[-1], *(".".join(parts[:end]) for end in range(1, len(parts) + 1))}
        return any(one == name or fnmatchcase(name, one) for one in patterns for name in names)


class Saved:
    """What a snapshot says of its run's experiments."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        #: Release 0.2 saved only the rates, and did not say whether a trainer gave the config.
        self.has_only_rates = "experiments" not in manifest
        rates = named_rates(manifest.get("first_rates") or ())
        oldest = {"config": manifest["tracker"].get("config", {}), "settings": rates}
        self.experiments = [
            Experiment(**{**one, "config": as_config(one["config"])})  # release 0.2 masked less
            for one in manifest.get("experiments") or [oldest]
        ]
        #: The settings as they were at the save, after any `Decay`.
        self.settings: dict[str, Any] = manifest.get("settings", {})

    def changes(self, script: Experiment, before: Experiment) -> list[Change]:
        old, new = flat_config(before.config), flat_config(script.config)
        names = [name for name in {**old, **new} if old and new]
        if self.has_only_rates:
            names = [name for name in names if name in old and name in new]
        found = [
            Change(name, _shown(old, name), _shown(new, name), is_setting=False)
            for name in names
            if (name in old) != (name in new) or not self._is_same_value(old[name], new[name])
        ]
        settings = [*self._come_or_gone(script, before), *self._set_otherwise(script, before)]
        return found + [
            Change(name, _shown(before.settings, name), _shown(script.settings, name), True)
            for name in settings
        ]

    def _is_same_value(self, old: Any, new: Any) -> bool:
        """Release 0.2 knew fewer secrets, and so cut an object's text off at a later field."""
        old, new = _plain(old), _plain(new)
        if self.has_only_rates and isinstance(old, str) and isinstance(new, str):
            return masked_fields(old) == masked_fields(new)
        return bool(old == new)

    def _come_or_gone(self, script: Experiment, before: Experiment) -> Iterator[str]:
        """Yield the ``.class`` setting of each optimizer or scheduler that is new or missing."""
        if not (before.settings and script.settings):
            return
        for name in {**before.settings, **script.settings}:
            is_there = name in script.settings
            differs_from_start = is_there != (name in before.settings)
            differs_from_save = is_there != (name in self.settings)
            if name.endswith(".class") and differs_from_start and differs_from_save:
                yield name

    def _set_otherwise(self, script: Experiment, before: Experiment) -> Iterator[str]:
        """Yield the settings to which the script gives another value than the run began with."""
        for name, value in script.settings.items():
            pairs = product(script.readings(name), before.readings(name))
            if name not in before.settings or any(is_same(*pair) for pair in pairs):
                continue
            # It may have the saved value because this process has trained or loaded it already.
            if name not in self.settings or not is_same(value, self.settings[name]):
                yield name

    def is_of_earlier_stage(self, script: Experiment) -> bool:
        return any(not self.changes(script, one) for one in self.experiments[:-1])


class Experiments:
    """Those of one tracker's run, oldest first."""

    def __init__(self) -> None:
        self.all: list[Experiment] = []
        self._script = Experiment({}, {})
        self._read_for: tuple[int, int] | None = None
        #: The settings with which the last training ended, until the next one begins.
        self._left: dict[str, Any] | None = None

    def of_script(self, tracker: Tracker, controls: Controls) -> Experiment:
        """Return the experiment that begins with these controls. Call it before anything loads."""
        if Progress.of(tracker).is_training and self._read_for != (
            Stages.of(tracker).number,
            id(controls),
        ):
            config = Config.of(tracker).of_script()
            if self._left is not None:
                self._script = self._later_stage(config, read_settings(controls), self._left)
            elif self._read_for is not None:  # the last training failed, and this one tries again
                self._script = self._script._replace(config=config)
            elif (
                tracker.step != Resumes.of(tracker).start_step
            ):  # a trainer has loaded its own checkpoint
                self._script = Experiment(config, {})
            else:
                self._script = Experiment(config, read_settings(controls))
            self._read_for, self._left = (Stages.of(tracker).number, id(controls)), None
            self._append(self._script)
        return self._script

    def _later_stage(
        self, config: dict[str, Any], now: dict[str, Any], left: dict[str, Any]
    ) -> Experiment:
        """A setting that the script has left alone since the last stage counts as that stage's."""
        settings, second, earlier = {}, {}, self._script.settings
        for name, value in now.items():
            if name not in left or not is_same(value, left[name]):
                settings[name] = value
                undecayed = self._script.readings(name) or [None]
                second[name] = rescaled(value, left.get(name), undecayed[-1])
            elif name in earlier:
                settings[name], second[name] = earlier[name], value
        return Experiment(
            config, settings, {n: one for n, one in second.items() if one != settings[n]}
        )

    def note_end_of_training(self, controls: Controls) -> None:
        if self._left is None and controls.why_unable("load") is None:
            self._left = read_settings(controls)

    def note_change(self, controls: Controls) -> None:
        """An action has changed a setting, perhaps between two trainings."""
        if self._left is not None:
            self._left = read_settings(controls)

    def go_on_from(self, saved: Saved, script: Experiment, changes: list[Change]) -> None:
        """Take over a snapshot's experiments, and add the script's with its accepted changes."""
        last, changed = saved.experiments[-1], {one.name for one in changes if one.is_setting}
        kept = {name: value for name, value in last.settings.items() if name not in changed}
        self.all = [] if saved.has_only_rates else list(saved.experiments)
        settings = {**script.settings, **({} if saved.has_only_rates else kept)}
        if not (changes or saved.has_only_rates):
            script = script._replace(second_readings=self.all.pop().second_readings)
        own_config = {} if saved.has_only_rates else last.config
        self._append(script._replace(config=script.config or own_config, settings=settings))

    def fields(self, controls: Controls) -> dict[str, Any]:
        """Return the entries for a snapshot's manifest."""
        listed = [one._asdict() for one in self.all]
        return {"experiments": listed, "settings": read_settings(controls)}

    def _append(self, experiment: Experiment) -> None:
        self.all = [*(one for one in self.all if one != experiment), experiment]


def read_settings(controls: Controls) -> dict[str, Any]:
    return as_config(controls.optimizer_settings())


def is_same(first: Any, second: Any) -> bool:
    """Numbers count as the same if a round trip through float32 explains their difference."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, float) or isinstance(second, float):
        are_numbers = isinstance(first, (int, float)) and isinstance(second, (int, float))
        return are_numbers and math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)


def rescaled(value: Any, before: Any, after: Any) -> Any:
    """Return a value times the factor that takes ``before`` to ``after``, if there is one."""
    are_numbers = all(type(one) in (int, float) for one in (value, before, after))
    return (
        value * after / before if are_numbers and before and not is_same(before, after) else value
    )


def checked_patterns(accept_changes: Any) -> list[str]:
    if isinstance(accept_changes, bool):
        return ["*"] * accept_changes
    is_list = isinstance(accept_changes, (list, tuple, set, frozenset))
    if not (is_list and all(isinstance(one, str) for one in accept_changes)):
        raise TypeError(
            'accept_changes must be True or a list of names, such as ["epochs", "lr"], '
            f"got {accept_changes!r}"
        )
    return list(accept_changes)


def refusal(path: str, refused: list[Change], patterns: list[str]) -> str:
    needed = dict.fromkeys([*patterns, *(change.pattern for change in refused)])
    return "\n".join(
        [
            f"{path} is of another experiment, so it is not resumed:",
            *(f"  {change}" for change in refused),
            "A folder holds one experiment. Do one of these:",
            "  to start afresh, use another folder;",
            f"  to go on with the changes, pass accept_changes={json.dumps(list(needed))} "
            "to defaults or Resume;",
            f"  to branch off, use another folder and pass start_from={json.dumps(path)}.",
        ]
    )


def _plain(value: Any) -> Any:
    """Blank out the text that only stands for an object."""
    if isinstance(value, str):
        text = _OBJECT.sub("<>", without_addresses(value))
        return _SET.sub(lambda found: str(sorted(found[1].split(", "))), text)
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _shown(values: Mapping[str, Any], name: str) -> str:
    value = values.get(name)
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    text = text if name in values else "not given"
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
