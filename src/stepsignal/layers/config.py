"""Holds the run's config."""

from __future__ import annotations

from typing import Any, Mapping

from stepsignal.support.config import as_config, differences, short_settings
from stepsignal.support.errors import logger
from stepsignal.support.part import Part


class Config(Part):
    """It logs how a resumed run's config differs, once both its own and the saved one are known."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        #: The config of a loaded state, until it has been compared.
        self._loaded: dict[str, Any] = {}
        self._is_users = False

    def set(self, given: Any) -> None:
        self.values, self._is_users = as_config(given), given is not None
        self._compare()

    def of_script(self) -> dict[str, Any]:
        """Return the config that the script has given. What a trainer has offered is left out."""
        return as_config(self.values) if self._is_users else {}

    def offer(self, settings: Mapping[str, Any], may_have_drifted: bool) -> None:
        """Take a trainer's arguments as the config, unless the user has given one.

        Settings that training may have changed, such as a rate, give way to any earlier config.
        """
        if self._is_users:
            return
        if may_have_drifted and (self.values or self._loaded):
            self.values = self.values or self._loaded
            return
        self.values = short_settings(settings)
        self._compare()

    def save(self) -> dict[str, Any]:
        return as_config(self.values or self._loaded)

    def load(self, saved: dict[str, Any]) -> None:
        self._loaded = as_config(saved)  # release 0.2 masked fewer secrets
        self._compare()

    def _compare(self) -> None:
        if self.values and self._loaded:
            changes, self._loaded = differences(self._loaded, self.save()), {}
            if changes:
                logger.warning("the run resumes with another config: %s", "; ".join(changes))
