"""Results that are made once and then kept. A thread that asks for one that is being made waits for it."""

import threading
from collections.abc import Callable, Hashable, MutableMapping
from functools import cached_property, wraps
from typing import Any, ParamSpec, TypeVar
from weakref import finalize

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_by_owner: dict[int, dict[Hashable, Any]] = {}  # by the id of each owner, since an array has no hash
_being_made: dict[tuple[int, Hashable], threading.Lock] = {}


def made_once(made: MutableMapping[Any, Result], key: Hashable, make: Callable[[], Result]) -> Result:
    """`made[key]`, which is set to `make()` if it is missing."""
    if key not in made:
        with _being_made.setdefault((id(made), key), threading.Lock()):
            try:
                if key not in made:
                    made[key] = make()
            finally:
                _being_made.pop((id(made), key), None)
    return made[key]


def kept(owner: object, key: Hashable, make: Callable[[], Result]) -> Result:
    """`make()`, done once for each key and kept for as long as `owner` lives. Neither may hold `owner`."""
    if id(owner) not in _by_owner:
        finalize(owner, _by_owner.pop, id(owner), None).atexit = False
    return made_once(_by_owner.setdefault(id(owner), {}), key, make)


def kept_table(make: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`functools.cache` for what many tasks first ask for at once. With that, each would make it."""
    made: dict[Hashable, Result] = {}

    @wraps(make)
    def table(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return made_once(made, (arguments, *keywords.items()), lambda: make(*arguments, **keywords))

    return table


class kept_property(cached_property[Result]):
    """`cached_property` for objects that threads share. Python's has one lock for all objects, or none."""

    def __get__(self, instance: object, owner: type | None = None) -> Result:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        return made_once(vars(instance), self.attrname, lambda: self.func(instance))
