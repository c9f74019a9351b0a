"""Passes over large NumPy arrays, shared among the host's cores.

NumPy releases the interpreter's lock inside each operation, so threads will do. The work is cut by its size
alone, and so the number of cores changes no result.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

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
    return list(_pool(os.getpid()).map(function, items))


def for_slabs(function: Callable[[slice], Result], length: int, layer_voxels: int) -> list[Result]:
    """The function's results for consecutive slices of an axis whose every layer has `layer_voxels`."""
    depth = max(1, SLAB_VOXELS // max(layer_voxels, 1))
    slabs = [slice(start, min(start + depth, length)) for start in range(0, length, depth)]
    return each(function, slabs) if len(slabs) >= FEWEST_SLABS else list(map(function, slabs))


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process, since a fork has none of its parent's threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return ThreadPoolExecutor(min(cores, MOST_THREADS), _THREAD_NAME)
