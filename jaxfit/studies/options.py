"""A resolved config, read through checks that give one-line errors."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from jaxfit.errors import InputError
from jaxfit.settings import Settings, require_positive

SIZES = ("default", "paper")
# These change no result.
RUN_KEYS = ("output", "overwrite", "redraw", "only", "coordinator", "processes", "process_id")


class Options(dict[str, Any]):
    """Wherever a list is read, one value serves as a list of one, so that `--multirun` can sweep it."""

    def settings(self, **changes: Any) -> Settings:
        return Settings(**{field.name: self[field.name] for field in fields(Settings)} | changes)

    def refuse(self, **remedies: str) -> None:
        """Refuse changes to settings that the study chooses itself, and so would ignore."""
        for key, remedy in remedies.items():
            if self[key] != getattr(Settings(), key):
                raise InputError(f"{self['name']} chooses {key} itself; {remedy}")

    def text(self, key: str) -> str | None:
        return None if self[key] is None else str(self[key])

    def number(self, key: str, unit: str = "Å") -> float:
        require_positive(key, self[key], unit)
        return self[key]

    def numbers(self, key: str, unit: str = "Å") -> list[float]:
        return [Options({key: value}).number(key, unit) for value in self.listed(key)]

    def count(self, key: str, *, least: int = 1) -> int:
        if type(self[key]) is not int or self[key] < least:
            raise InputError(f"{key} is {self[key]!r}; give a whole number of {least} or more")
        return self[key]

    def counts(self, key: str, *, least: int = 1) -> list[int]:
        return [Options({key: value}).count(key, least=least) for value in self.listed(key)]

    def choices(self, key: str, known: Sequence[str]) -> list[str]:
        if unknown := [value for value in self.listed(key) if value not in known]:
            raise InputError(f"{key} holds {unknown[0]!r}, which is unknown; use {', '.join(known)}")
        return self.listed(key)

    def scores(self, *, alone: bool = True) -> list[str]:
        """The list `scores`; `alone` if the study has no other use for the setting `score`."""
        if alone:
            self.refuse(score="use scores=")
        return [str(self.settings(score=score).score) for score in self.listed("scores")]

    def group(self, key: str) -> "Options":
        if not isinstance(self[key], dict):
            raise InputError(f"{key} is a group of keys; set one of them, as in {key}.KEY=VALUE")
        return Options(self[key])

    def listed(self, key: str) -> list[Any]:
        values = self[key] if isinstance(self[key], list) else [self[key]]
        if not values:
            raise InputError(f"{key} is empty; give at least one value")
        return [value for index, value in enumerate(values) if value not in values[:index]]
