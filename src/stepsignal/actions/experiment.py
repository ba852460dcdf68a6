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
from stepsignal.layers.epochs import EpochPlan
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
    """A script's config, and its optimizer settings as one training begins."""

    config: dict[str, Any]
    settings: dict[str, Any]
    #: A later stage may compute a setting from one that training has decayed, or only happen to
    #: equal that one. So it has a second reading of each, and either may match after a restart.
    second_readings: dict[str, Any] = {}

    def readings(self, name: str) -> list[Any]:
        """Return the setting's value and its second reading, as far as it has them."""
        return [values[name] for values in (self.settings, self.second_readings) if name in values]


class Change(NamedTuple):
    """A config key or a setting that differs from the snapshot's, with both values as text."""

    name: str
    before: str
    now: str
    is_setting: bool

    def __str__(self) -> str:
        kind = "the setting" if self.is_setting else "the config's"
        return f"{kind} {self.name!r} was {self.before}, and is now {self.now}"

    @property
    def pattern(self) -> str:
        """The entry of ``accept_changes`` that would allow this change."""
        if not self.is_setting:
            return self.name
        owner, _, last = self.name.rpartition(".")
        return owner if last == "class" else last

    def matches_any(self, patterns: Iterable[str]) -> bool:
        """Return whether a pattern matches the whole name, its last part, or its leading parts."""
        parts = self.name.split(".")
        names = {parts[-1], *(".".join(parts[:end]) for end in range(1, len(parts) + 1))}
        return any(
            pattern == name or fnmatchcase(name, pattern) for pattern in patterns for name in names
        )


class SavedExperiments:
    """The experiments that a snapshot's manifest lists, oldest first."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        #: Release 0.2 saved only the rates, and did not say whether a trainer gave the config.
        self.has_only_rates = "experiments" not in manifest
        rates = named_rates(manifest.get("first_rates") or ())
        oldest = {"config": manifest["tracker"].get("config", {}), "settings": rates}
        self.experiments = [
            Experiment(**{**entry, "config": as_config(entry["config"])})  # release 0.2 masked less
            for entry in manifest.get("experiments") or [oldest]
        ]
        #: The settings as they were at the save, after any `Decay`.
        self.settings: dict[str, Any] = manifest.get("settings", {})

    def changes(self, script: Experiment, before: Experiment) -> list[Change]:
        """Return how the script differs from ``before``. An empty config is not compared."""
        old, new = flat_config(before.config), flat_config(script.config)
        names = list({**old, **new}) if old and new else []
        if self.has_only_rates:
            names = [name for name in names if name in old and name in new]
        config_changes = [
            Change(name, _shown(old, name), _shown(new, name), is_setting=False)
            for name in names
            if (name in old) != (name in new) or not self._is_same_value(old[name], new[name])
        ]
        settings = [
            *self._added_or_removed(script, before),
            *self._changed_settings(script, before),
        ]
        return config_changes + [
            Change(name, _shown(before.settings, name), _shown(script.settings, name), True)
            for name in settings
        ]

    def _is_same_value(self, old: Any, new: Any) -> bool:
        """Return whether two config values are equal, apart from what differs at every start."""
        old, new = _without_object_details(old), _without_object_details(new)
        if self.has_only_rates and isinstance(old, str) and isinstance(new, str):
            # Release 0.2 knew fewer secrets, and so cut an object's text off at a later field.
            return masked_fields(old) == masked_fields(new)
        return bool(old == new)

    def _added_or_removed(self, script: Experiment, before: Experiment) -> Iterator[str]:
        """Yield the ``.class`` setting of each optimizer or scheduler that is new or missing."""
        if not (before.settings and script.settings):
            return
        for name in {**before.settings, **script.settings}:
            is_there = name in script.settings
            differs_from_start = is_there != (name in before.settings)
            differs_from_save = is_there != (name in self.settings)
            if name.endswith(".class") and differs_from_start and differs_from_save:
                yield name

    def _changed_settings(self, script: Experiment, before: Experiment) -> Iterator[str]:
        """Yield the settings to which the script gives another value than the run began with."""
        for name, value in script.settings.items():
            pairs = product(script.readings(name), before.readings(name))
            if name not in before.settings or any(is_same(*pair) for pair in pairs):
                continue
            # It may have the saved value because this process has trained or loaded it already.
            if name not in self.settings or not is_same(value, self.settings[name]):
                yield name

    def is_of_earlier_stage(self, script: Experiment) -> bool:
        """Return whether the script matches one of the experiments before the last."""
        return any(not self.changes(script, earlier) for earlier in self.experiments[:-1])


class Experiments:
    """The experiments of one tracker's run, oldest first."""

    def __init__(self) -> None:
        self.all: list[Experiment] = []
        self._script = Experiment({}, {})
        #: How many trainings came before this one. Those within one ``with tracker:`` count too,
        #: unless they are the epochs of `Tracker.epochs`, which a restart leaves out.
        self.earlier_trainings = 0
        #: The stage, and the id of the controls, for which the script was last read.
        self._read_for: tuple[int, int] | None = None
        #: The settings with which the last training ended, until the next one begins.
        self._settings_at_end: dict[str, Any] | None = None

    def read_script(self, tracker: Tracker, controls: Controls) -> Experiment:
        """Return the experiment that begins with these controls. Call it before anything loads."""
        stage_and_controls = Stages.of(tracker).number, id(controls)
        if Progress.of(tracker).is_training and self._read_for != stage_and_controls:
            config = Config.of(tracker).of_script()
            if self._settings_at_end is not None:
                if EpochPlan.of(tracker).planned is None:
                    self.earlier_trainings += 1
                settings = read_settings(controls)
                self._script = self._later_stage(config, settings, self._settings_at_end)
            elif self._read_for is not None:  # the last training failed, and this one tries again
                self._script = self._script._replace(config=config)
            elif tracker.step != Resumes.of(tracker).start_step:
                # A trainer has loaded its own checkpoint over the script's settings.
                self._script = Experiment(config, {})
            else:
                self._script = Experiment(config, read_settings(controls))
            self._read_for = stage_and_controls
            self._settings_at_end = None
            self._append(self._script)
        return self._script

    def _later_stage(
        self, config: dict[str, Any], current: dict[str, Any], at_end: dict[str, Any]
    ) -> Experiment:
        """Return the experiment of a stage that follows one whose settings ended as ``at_end``.

        A setting that the script has not touched since then counts with that stage's first value.
        """
        earlier = self._script.settings
        settings, second = {}, {}
        for name, value in current.items():
            if name not in at_end or not is_same(value, at_end[name]):
                settings[name] = value
                undecayed = self._script.readings(name) or [None]
                second[name] = rescaled(value, at_end.get(name), undecayed[-1])
            elif name in earlier:
                settings[name], second[name] = earlier[name], value
        differing = {name: value for name, value in second.items() if value != settings[name]}
        return Experiment(config, settings, differing)

    def note_end_of_training(self, controls: Controls) -> None:
        if self._settings_at_end is None and controls.why_unable("load") is None:
            self._settings_at_end = read_settings(controls)

    def note_change(self, controls: Controls) -> None:
        """Note that an action has changed a setting, so that it is not taken for the script's."""
        if self._settings_at_end is not None:
            self._settings_at_end = read_settings(controls)

    def continue_from(
        self, saved: SavedExperiments, script: Experiment, changes: list[Change]
    ) -> None:
        """Take over a snapshot's experiments, and add the script's with its accepted changes."""
        if saved.has_only_rates:  # the snapshot says too little, so the script's experiment stands
            self.all = []
            self._append(script)
            return
        last = saved.experiments[-1]
        self.all = list(saved.experiments)
        if not changes:  # the script's experiment takes the place of the last
            script = script._replace(second_readings=self.all.pop().second_readings)
        changed = {change.name for change in changes if change.is_setting}
        kept = {name: value for name, value in last.settings.items() if name not in changed}
        settings = {**script.settings, **kept}
        self._append(script._replace(config=script.config or last.config, settings=settings))

    def manifest_fields(self, controls: Controls) -> dict[str, Any]:
        """Return the entries for a snapshot's manifest."""
        listed = [experiment._asdict() for experiment in self.all]
        fields = {"experiments": listed, "settings": read_settings(controls)}
        return {**fields, "earlier_trainings": self.earlier_trainings}

    def _append(self, experiment: Experiment) -> None:
        self.all = [*(other for other in self.all if other != experiment), experiment]


def read_settings(controls: Controls) -> dict[str, Any]:
    return as_config(controls.optimizer_settings())


def is_same(first: Any, second: Any) -> bool:
    """Return whether two settings are equal, allowing for a round trip through float32."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, float) or isinstance(second, float):
        are_numbers = isinstance(first, (int, float)) and isinstance(second, (int, float))
        return are_numbers and math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)


def rescaled(value: Any, before: Any, after: Any) -> Any:
    """Return a value times the factor that takes ``before`` to ``after``, if there is one."""
    are_numbers = all(type(number) in (int, float) for number in (value, before, after))
    if are_numbers and before and not is_same(before, after):
        return value * after / before
    return value


def checked_patterns(accept_changes: Any) -> list[str]:
    """Return the argument ``accept_changes`` as a list of patterns, or raise a ``TypeError``."""
    if isinstance(accept_changes, bool):
        return ["*"] if accept_changes else []
    is_list = isinstance(accept_changes, (list, tuple, set, frozenset))
    if not (is_list and all(isinstance(pattern, str) for pattern in accept_changes)):
        raise TypeError(
            'accept_changes must be True or a list of names, such as ["epochs", "lr"], '
            f"got {accept_changes!r}"
        )
    return list(accept_changes)


def refusal_message(path: str, refused: list[Change], patterns: list[str]) -> str:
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


def _without_object_details(value: Any) -> Any:
    """Blank out the parts of objects' texts that may differ between two starts."""
    if isinstance(value, str):
        text = _OBJECT.sub("<>", without_addresses(value))
        return _SET.sub(lambda found: str(sorted(found[1].split(", "))), text)
    if isinstance(value, dict):
        return {key: _without_object_details(item) for key, item in value.items()}
    return list(map(_without_object_details, value)) if isinstance(value, list) else value


def _shown(values: Mapping[str, Any], name: str) -> str:
    """Return a config value or a setting as short text for the error message."""
    if name not in values:
        return "not given"
    value = values[name]
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
