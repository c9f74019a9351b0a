"""The devices at hand: what they are, what they hold, and how much work to give them at a time."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, TypeVar

import jax
import numpy as np

from jaxfit.keeping import kept
from jaxfit.ops.arrays import round_down_to_power_of_two, round_up
from jaxfit.runtime.exchange import gather
from jaxfit.runtime.process import is_command
from jaxfit.runtime.programs import jit_and_keep

MEMORY_SHARE = 0.25  # of what is free; XLA needs room of its own
GPU_BATCH_BYTES = 4 << 30  # larger batches are no faster, and a small job should stay small
CPU_BATCH_BYTES = 24 << 20  # a CPU is fastest while a batch stays in its cache

Tree = TypeVar("Tree")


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
        budget = CPU_BATCH_BYTES
    share = -(-count // jax.device_count())
    return int(gather(np.array(round_down_to_power_of_two(min(budget / item_bytes, 2 * share - 1)))).min())


def memory_bytes() -> int:
    """What one device may hold; 0 for a CPU."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(gather(np.array(stats.get("bytes_limit", 0) >> 20)).min()) << 20


def share_of(count: int) -> int:
    """One device's batch, if all devices together are to take `count` items in a round."""
    return round_up(count / jax.device_count(), per_octave=4)


def padded_size(size: float, *, on_gpu_at_least: int, multiple: int = 1) -> int:
    """What to pad an axis to. Padding is dear on a CPU; on a GPU, until work is large, compiling is."""
    if on_gpu():
        size = round_up(max(size, on_gpu_at_least), per_octave=8 if size > 4 * on_gpu_at_least else 2)
    else:
        size = round_up(size)
    return -(-size // multiple) * multiple


def replicate(tree: Any, *, from_bytes: int = 0) -> Any:
    """Put arrays on every local device, once, for use as `shared` in many calls.

    NumPy arrays of less than `from_bytes` are left as they are.
    """
    everywhere = _on_each(tuple(jax.local_devices()))
    leaves, structure = jax.tree.flatten(tree)

    def stays(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.nbytes < from_bytes
        return getattr(leaf, "sharding", None) == everywhere

    missing = [at for at, leaf in enumerate(leaves) if not stays(leaf)]
    for at, leaf in zip(missing, jax.device_put([leaves[at] for at in missing], everywhere), strict=True):
        leaves[at] = leaf
    return jax.tree.unflatten(structure, leaves)


@lru_cache(maxsize=1)
def _on_each(devices: tuple[Any, ...]) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("devices",)), jax.P())


def resident(owner: object, key: Hashable, make: Callable[[], Any]) -> Any:
    """`replicate(make())`, done once for each key and kept for as long as `owner` lives."""
    return kept(owner, key, lambda: replicate(make()))


@lru_cache(maxsize=64)
def jitted(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """For work that is not worth spreading: compiled like a kernel, and run on one device."""
    return jit_and_keep(partial(function, **options), function, options, compiler_options())


def compiler_options(*, keeps_barriers: bool = True, large_products: bool = False) -> dict[str, Any]:
    if on_gpu():
        # cuBLAS takes longer to start than a command's small products do. Triton is slow with large ones.
        by_cublas = large_products or not is_command()
        return {
            # Trying out kernels for each matrix product takes seconds, and saves milliseconds.
            "xla_gpu_autotune_level": 0,
            "xla_gpu_enable_triton_gemm": not by_cublas,
            "xla_gpu_cublas_fallback": by_cublas,
            # To merge two products that share a factor, XLA would copy their other factors side by side.
            "xla_gpu_dot_merger_threshold_mb": 0,
        }
    # Threaded FFTs deadlock once as many run as the pool has threads, which one device on two cores reaches.
    options: dict[str, Any] = {"xla_cpu_multi_thread_eigen": False}
    if keeps_barriers and jax.__version_info__ < (0, 12):
        # The first pass drops every `optimization_barrier` before it has any effect. The second makes one
        # kernel of a small loop, which fails if a barrier is left in it.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    return options


def in_single_precision(tree: Tree) -> Tree:
    """As NumPy arrays of 32 bits, whatever precision the caller has turned on."""

    def single(leaf: jax.typing.ArrayLike) -> np.ndarray:
        return np.array(leaf, single_type(np.asarray(leaf).dtype), order="C")

    return jax.tree.map(single, tree)


def single_type(dtype: np.dtype) -> type[np.number]:
    return np.float32 if dtype.kind == "f" else np.int32


def on_first_device(tree: Tree) -> Tree:
    """The first device's copy of arrays that all devices hold."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf, tree)


def same_on_all_hosts(tree: Tree) -> Tree:
    """The first process's arrays in all, since a GPU adds in no fixed order and the hosts must not differ."""
    return jax.tree.map(lambda of_each: of_each[0], gather(jax.device_get(tree)))
