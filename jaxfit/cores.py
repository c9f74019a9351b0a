"""NumPy's work, spread over the host's cores.

NumPy releases the interpreter's lock, so threads will do. `each` and `for_slabs` share out one piece of
work, and `begin` lets one run beside the caller's. Work is cut by its size alone, so the number of cores
changes no result. Whoever waits for work that no thread has begun does it itself, so the three may be nested.

A thread that meets a module which another is half-way through importing can fail. So work that is
begun must not import, and that rules out JAX's tracing. `runtime.threads` runs whole tasks that use JAX.
"""

import io
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # a command counts its cores before NumPy may be imported
    import numpy as np
    from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

SLAB_VOXELS = 2**18  # what stays in a core's cache
FEWEST_SLABS = 4  # for fewer, waking the threads takes as long as they save
MOST_THREADS = 16  # more only wait for the memory, and for the interpreter's lock
# NumPy imports these on their first use; the last for the names in an .npz file.
LAZY_IN_NUMPY = ("numpy.fft", "numpy.ma", "numpy.random", "encodings.cp437")


def core_count() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def begin(work: Callable[[], Result]) -> Callable[[], Result]:
    """Start the work on another core. What is returned waits for its result, or raises its error.

    Work that only makes something that is kept needs no waiting for. If it fails, so does whoever needs that.
    """
    future = _pool(os.getpid()).submit(work)
    return cache(lambda: work() if future.cancel() else future.result())


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on all cores."""
    results: dict[int, Result] = {}
    waiting = deque(enumerate(items))

    def work() -> None:
        """A future for each item would cost as much as some items do."""
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            waiting.clear()  # after an error or an interruption, nothing more is begun

    helpers = [_pool(os.getpid()).submit(work) for _ in range(min(len(items), _thread_count()) - 1)]
    try:
        work()
    finally:
        wait(helpers := [helper for helper in helpers if not helper.cancel()])
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(items))]


def for_slabs(function: Callable[[slice], Result], length: int, layer_voxels: int) -> list[Result]:
    """The function's results for consecutive slices of an axis whose every layer has `layer_voxels`."""
    depth = max(1, SLAB_VOXELS // max(layer_voxels, 1))
    slabs = [slice(start, min(start + depth, length)) for start in range(0, length, depth)]
    return each(function, slabs) if len(slabs) >= FEWEST_SLABS else list(map(function, slabs))


def over_planes(function: Callable[["np.ndarray"], Result], values_zyx: "np.ndarray") -> list[Result]:
    """The function's results for a volume's planes, a few at a time."""
    return for_slabs(lambda slab: function(values_zyx[slab]), len(values_zyx), values_zyx[:1].size)


def unpickled(data: bytes) -> Any:
    """`pickle.loads` that never imports. It raises KeyError for a module that is not there yet."""
    return _Reader(io.BytesIO(data)).load()


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return attrgetter(name)(sys.modules[module])


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process, since a fork has none of its parent's threads."""
    for name in LAZY_IN_NUMPY:
        import_module(name)
    _blas()
    return ThreadPoolExecutor(_thread_count(), __name__)


@cache
def _thread_count() -> int:
    return min(core_count(), MOST_THREADS)


_limited = threading.local()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For NumPy's BLAS, whose own threads spin while they wait for each other.

    That costs more than a small product does, and makes a large one many times slower as soon as any core
    is busy. The limit is the whole process's, and only the thread that set it can lift it. So jaxfit's own
    threads leave it alone: they work within a block of whoever gave them the work.
    """
    if getattr(_limited, "now", False) or threading.current_thread().name.startswith("jaxfit."):
        yield
        return
    with _blas().limit(limits=1, user_api="blas"):
        try:
            _limited.now = True
            yield
        finally:
            _limited.now = False


@cache
def _blas() -> "ThreadpoolController":
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()  # looking for the libraries takes milliseconds
