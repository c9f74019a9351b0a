"""How a job tells the outside what it is doing, without doing any input or output itself."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from jaxfit.runtime import threads

State = dict[str, np.ndarray]  # its entry "done" counts how far the work is
# Gives all that tells a piece of work from the others of its command: plain values and arrays. Arrays of
# floats may round otherwise when the command is resumed. It is called only if state is saved or looked for.
Work = Callable[[], Iterable[object]]


def digest(*parts: object) -> str:
    """A name for arrays and plain values, which changes with any bit of them."""
    total = hashlib.sha256()
    for part in parts:
        total.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else repr(part).encode())
    return total.hexdigest()[:32]


class Monitor:
    """Keeps timings and nothing else. Front ends subclass it to show progress and to save state."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        elapsed = time.perf_counter() - start
        self.seconds[name] += elapsed

    def warn(self, message: str) -> bool:
        """Show a warning about the input, and say whether it was shown."""
        return False

    def advance(self, what: str, done: int, total: int) -> None:
        """Called as work proceeds."""
        threads.stop_if_abandoned()

    def add_inputs(self, *inputs: object) -> None:
        """Before any work: maps, models and options as they were read. Saved state applies to these alone."""

    def restore(self, work: Work) -> State | None:
        """The state that an earlier run saved of this work, if there is one."""
        return None

    def offer(self, work: Work, state: State) -> None:
        """Called whenever the state of some work is fit to be saved, each time with the same `work`."""
