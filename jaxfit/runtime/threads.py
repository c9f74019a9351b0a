"""Whole tasks that use the devices, side by side, so that the host's share of one hides behind the others.

Passes over arrays go to `jaxfit.cores`, and work that holds the interpreter's lock to `workers`.

A thread that meets a module which another is half-way through importing can fail. So jaxfit's own imports
are over before any task starts. Unpickling and JAX's tracing import unseen, and hold the lock `importing`.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import TypeVar

import jax

from jaxfit import cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# What is imported only where it is needed, because a plain `fit` does without it.
LATE_IMPORTS = (
    *("psutil", "scipy.ndimage", "scipy.optimize", "tqdm", *cores.LAZY_IN_NUMPY),
    *("encodings.idna", "urllib.request"),  # for downloads
    "jax.experimental.multihost_utils",  # by JAX, in the first `device_put` to several devices
)
GPU_TASKS = 8  # more only wait for the interpreter's lock

importing = threading.RLock()
_task = threading.local()


def task_count() -> int:
    """How many tasks to run at a time. Those of a task that is itself one of several take turns."""
    return GPU_TASKS if has_tasks() and not getattr(_task, "is_one_of_several", False) else 1


def has_tasks() -> bool:
    """On a CPU, one task keeps all cores busy. And processes must all make their calls in the same order."""
    return jax.default_backend() == "gpu" and jax.process_count() == 1


def is_task() -> bool:
    """Whether the caller is a task, and not the job's own thread."""
    return hasattr(_task, "abandoned")


def stop_if_abandoned() -> None:
    """End a task whose result is no longer waited for, as after Ctrl-C."""
    if is_task() and any(event.is_set() for event in _task.abandoned):
        raise CancelledError


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, with `task_count` items at a time."""
    count = max(1, min(task_count(), len(items)))
    return list(in_order(function, items, count, ahead=len(items)))


@contextmanager
def beside(work: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Do the work while the block runs, if tasks run side by side; or else when its result is asked for."""
    if task_count() == 1:
        yield cache(work)
        return
    with _pool(1) as pool:
        yield pool.submit(work).result


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], count: int, *, ahead: int = 1
) -> Generator[Result, None, None]:
    """`map` on `count` threads, `ahead` items a thread in advance."""
    if count == 1:
        yield from map(function, items)
        return
    with _pool(count) as pool:
        running = deque[Future[Result]]()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > ahead * count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def _pool(count: int) -> Iterator[ThreadPoolExecutor]:
    for name in LATE_IMPORTS:
        import_module(name)
    abandoned = threading.Event()
    of_each = {"abandoned": [abandoned, *getattr(_task, "abandoned", ())], "is_one_of_several": count > 1}
    pool = ThreadPoolExecutor(count, __name__, lambda: vars(_task).update(of_each))
    try:
        yield pool
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
