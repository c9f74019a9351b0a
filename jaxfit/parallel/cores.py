"""Passes over large NumPy arrays, shared among the host's cores.

NumPy releases the interpreter's lock inside each operation, so threads will do. The work is cut by its size
alone, and so the number of cores changes no result.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

SLAB_VOXELS = 2**18  # what stays in a core's cache
FEWEST_SLABS = 4  # for fewer, waking the threads takes as long as they save
MOST_THREADS = 16  # more only wait for the memory, and for the interpreter's lock
_THREAD_NAME = "jaxfit-core"


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on all cores. Called from one of its own threads, it stays on that thread."""
    if len(items) < 2 or threading.current_thread().name.startswith(_THREAD_NAME):
        return list(map(function, items))
    results: dict[int, Result] = {}
    waiting = deque(enumerate(items))

    def work(_: int) -> None:
        """A future for each item would cost as much as some items do."""
        while waiting:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            results[index] = function(item)

    try:
        list(_pool(os.getpid()).map(work, range(min(len(items), _thread_count()))))
    finally:
        waiting.clear()  # after an error or an interruption, nothing more is begun
    return [results[index] for index in range(len(items))]


def for_slabs(function: Callable[[slice], Result], length: int, layer_voxels: int) -> list[Result]:
    """The function's results for consecutive slices of an axis whose every layer has `layer_voxels`."""
    depth = max(1, SLAB_VOXELS // max(layer_voxels, 1))
    slabs = [slice(start, min(start + depth, length)) for start in range(0, length, depth)]
    return each(function, slabs) if len(slabs) >= FEWEST_SLABS else list(map(function, slabs))


def over_planes(function: Callable[[np.ndarray], Result], values_zyx: np.ndarray) -> list[Result]:
    """The function's results for a volume's planes, a few at a time."""
    return for_slabs(lambda slab: function(values_zyx[slab]), len(values_zyx), values_zyx[:1].size)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(_thread_count(), _THREAD_NAME)


@cache
def _thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_THREADS)
