"""Work spread over devices and hosts. The package's only pmap is here.

A kernel is a pure function `kernel(shared, batch, **options)`. Every device gets all of `shared` and
its own batch of items. Kernels never talk to each other: results meet on the hosts, in item order.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxfit.errors import InputError, PeerError, is_out_of_memory
from jaxfit.ops.sizes import round_down_to_power_of_two, round_up
from jaxfit.parallel import cluster

MEMORY_SHARE = 0.25  # of what is free; XLA needs room of its own
GPU_BATCH_BYTES = 2 << 30  # larger batches are no faster, and a small job should stay small
CPU_BATCH_BYTES = 24 << 20  # a CPU is fastest while a batch stays in its cache

_resident: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def is_first_process() -> bool:
    """Whether this is the process that prints and writes."""
    return jax.process_index() == 0


def describe() -> dict[str, Any]:
    return {
        "platform": jax.default_backend(),
        "kind": jax.local_devices()[0].device_kind,
        "count": jax.device_count(),
        "processes": jax.process_count(),
    }


def batch_size_for(item_bytes: float, count: int) -> int:
    """The power of two of items that free memory allows, but no more than a device's share of `count`."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        budget = min(GPU_BATCH_BYTES, MEMORY_SHARE * (stats["bytes_limit"] - stats["bytes_in_use"]))
    else:
        import psutil

        budget = min(
            CPU_BATCH_BYTES, MEMORY_SHARE * psutil.virtual_memory().available / jax.local_device_count()
        )
    share = -(-count // jax.device_count())
    return int(gather(np.array(round_down_to_power_of_two(min(budget / item_bytes, 2 * share - 1)))).min())


def padded_size(size: float, *, on_gpu_at_least: int, multiple: int = 1) -> int:
    """What to pad an axis to. Padding is dear on a CPU; on a GPU, until work is large, compiling is."""
    if on_gpu():
        size = round_up(max(size, on_gpu_at_least), per_octave=16 if size > 4 * on_gpu_at_least else 2)
    else:
        size = round_up(size)
    return -(-size // multiple) * multiple


def replicate(tree: Any) -> Any:
    """Put arrays on every local device, once, for use as `shared` in many calls."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("devices",))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))


def resident(owner: object, key: Hashable, make: Callable[[], Any]) -> Any:
    """`replicate(make())`, done once for each key and kept for as long as `owner` lives."""
    kept = _resident.setdefault(owner, {})
    if key not in kept:
        kept[key] = replicate(make())
    return kept[key]


def gather(tree: Any) -> Any:
    """Host arrays from all processes, stacked along a new first axis."""
    if jax.process_count() == 1:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)
    leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, tree))
    parts = cluster.joined_peers().exchange(b"".join(leaf.tobytes() for leaf in leaves))
    if len(set(map(len, parts))) > 1:
        raise PeerError("the processes are doing different work; give all the same inputs and options")
    stacked, offset = [], 0
    for leaf in leaves:
        rows = [np.frombuffer(part, leaf.dtype, leaf.size, offset).reshape(leaf.shape) for part in parts]
        stacked.append(np.stack(rows))
        offset += leaf.nbytes
    return jax.tree.unflatten(structure, stacked)


@lru_cache(maxsize=64)
def jitted(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """For work that is not worth spreading: compiled like a kernel, and run on one device."""
    return jax.jit(partial(function, **options), compiler_options=compiler_options())


@lru_cache(maxsize=64)
def _pmapped(kernel: Callable[..., Any], options: tuple) -> Callable[..., Any]:
    spread = jax.pmap(partial(kernel, **dict(options)), in_axes=(None, 0), devices=jax.local_devices())
    return jax.jit(spread, compiler_options=compiler_options())


def compiler_options() -> dict[str, Any]:
    if on_gpu():
        # Trying out kernels for each matrix product takes seconds, and saves milliseconds.
        return {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    # Threaded FFTs deadlock once as many run as the pool has threads, which one device on two cores reaches.
    return {"xla_cpu_multi_thread_eigen": False}


def stream(
    kernel: Callable[..., Any], shared: Any, items: Any, *, batch_size: int, start: int = 0, **options: Any
) -> Iterator[tuple[int, Any]]:
    """Run `kernel` over `items[start:]`, yielding (items done, outputs with a leading device axis).

    The last round is filled up by repeating the last item. If a device runs out of memory, the batch
    is halved and the round is run again.
    """
    count = len(jax.tree.leaves(items)[0])
    run = _pmapped(kernel, tuple(sorted(options.items())))
    shared = replicate(shared)
    own = np.array([device.process_index for device in _devices_by_process()]) == jax.process_index()
    if own.sum() * jax.process_count() != len(own):
        raise InputError("the processes have different numbers of devices; give each the same number")

    def launch(first: int) -> Any:
        index = np.minimum(first + np.arange(len(own) * batch_size), count - 1).reshape(len(own), -1)[own]
        return run(shared, jax.tree.map(lambda leaf: leaf[index], items))

    running = None
    while start < count:
        stop = min(start + len(own) * batch_size, count)
        try:
            current = launch(start) if running is None else running
            # The next round starts before this one is fetched, so that the devices never wait for the host.
            running = launch(stop) if stop < count else None
            outputs = jax.device_get(current)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not is_out_of_memory(error):
                raise
            outputs = None
        if not gather(np.array(outputs is not None)).all():
            if batch_size == 1:
                raise MemoryError(
                    "the device cannot hold even one item of work; make the job coarser or smaller"
                )
            batch_size, running, current = batch_size // 2, None, None
            continue
        yield stop, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), gather(outputs))
        start = stop


def map_items(kernel: Callable[..., Any], shared: Any, items: Any, *, batch_size: int, **options: Any) -> Any:
    """`stream` for a kernel that returns one row for each item: all the rows, in order."""
    count = len(jax.tree.leaves(items)[0])
    rounds = [outputs for _, outputs in stream(kernel, shared, items, batch_size=batch_size, **options)]
    return jax.tree.map(
        lambda *parts: np.concatenate([p.reshape(-1, *p.shape[2:]) for p in parts])[:count], *rounds
    )


def _devices_by_process() -> list[Any]:
    return sorted(jax.devices(), key=lambda device: device.process_index)
