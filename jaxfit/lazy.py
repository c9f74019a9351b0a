"""Names that a module offers without importing them until they are used."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def lazy_attributes(owner: str, homes: Mapping[str, Sequence[str]] | None = None) -> Callable[[str], Any]:
    """A `__getattr__` for the module `owner`: its submodules, and the names that `homes` lists by module."""

    def find(name: str) -> Any:
        for home, names in (homes or {}).items():
            if name in names:
                return getattr(import_module(f"jaxfit.{home}"), name)
        try:
            if not name.startswith("_"):
                return import_module(f"{owner}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{owner}.{name}":
                raise
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")

    return find
