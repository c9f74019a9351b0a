"""Work spread over devices and hosts. The package's only pmap is here.

A kernel is a pure function `kernel(shared, batch, **options)`. Every device gets all of `shared` and
its own batch of items, and the results meet in item order, so the number of devices changes none.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.errors import InputError, is_out_of_memory
from jaxfit.runtime.devices import compiler_options, replicate
from jaxfit.runtime.exchange import gather_if_all_have, working_devices
from jaxfit.runtime.programs import jit_and_keep

_AXIS = "devices"
SMALL_BYTES = 4096  # a smaller array goes with each call, which is many times quicker than placing it


class Deal(NamedTuple):
    """Which items each device gets. Both arrays have the shape (devices, batch size)."""

    indices: np.ndarray
    real: np.ndarray  # False in the slots that only repeat an item, to fill the batch


class Round(NamedTuple):
    """One batch on every device of every process."""

    done: int  # how many items are finished with this round
    outputs: Any  # the kernel's, with a leading axis over the devices
    deal: Deal

    def rows(self) -> Any:
        """For a kernel that returns one row for each item: the rows of this round's items, in order."""
        return jax.tree.map(lambda leaf: leaf[self.deal.real], self.outputs)


def deal(start: int, stop: int, device_count: int, batch_size: int) -> Deal:
    """The items from `start` to `stop` in consecutive shares that differ by one at most."""
    edges = start + (np.arange(device_count + 1) * (stop - start) + device_count - 1) // device_count
    slots, ends = edges[:-1, None] + np.arange(batch_size), edges[1:, None]
    return Deal(np.minimum(slots, ends - 1), slots < ends)


def stream(
    kernel: Callable[..., Any],
    shared: Any,
    items: Any,
    *,
    batch_size: int,
    start: int = 0,
    large_products: bool = False,
    **options: Any,
) -> Iterator[Round]:
    """Run `kernel` over `items[start:]`, round by round.

    If a device runs out of memory, the batch is halved and the round is run again. `large_products` says
    that the kernel's matrix products take seconds in all, even on a GPU.
    """
    count = len(jax.tree.leaves(items)[0])
    run = _pmapped(kernel, tuple(sorted(options.items())), large_products)
    shared = replicate(shared, from_bytes=SMALL_BYTES)
    owners = np.sort([device.process_index for device in working_devices()])
    if (own := owners == jax.process_index()).sum() * len(set(owners)) != len(own):
        raise InputError("the processes have different numbers of devices; give each the same number")

    def launch(first: int) -> Round:
        stop = min(first + len(own) * batch_size, count)
        dealt = deal(first, stop, len(own), batch_size)
        indices = dealt.indices[own]
        return Round(stop, run(shared, jax.tree.map(lambda leaf: leaf.take(indices, axis=0), items)), dealt)

    # Shapes only: on hosts of different kinds, the same inputs can give floats that differ.
    work = count, [leaf.shape for leaf in jax.tree.leaves(shared)]
    running = None
    while start < count:
        try:
            current = running or launch(start)
            # The next round starts before this one is fetched, so that the devices never wait for the host.
            running = launch(current.done) if current.done < count else None
            outputs = jax.device_get(current.outputs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not is_out_of_memory(error):
                raise
            outputs = None
        gathered = gather_if_all_have(outputs, work=repr((work, start, batch_size)))
        if gathered is None:
            if batch_size == 1:
                raise MemoryError(
                    "the device cannot hold even one item of work; make the job coarser or smaller"
                )
            batch_size, running = batch_size // 2, None
            continue
        by_device = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), gathered)
        try:
            yield current._replace(outputs=by_device)
        except GeneratorExit:  # the caller has left, and may free what the next round reads, or exit
            with suppress(jax.errors.JaxRuntimeError, ValueError):
                jax.block_until_ready(running)
            raise
        start = current.done


def map_items(kernel: Callable[..., Any], shared: Any, items: Any, *, batch_size: int, **options: Any) -> Any:
    """`stream` for a kernel that returns one row for each item: all the rows, in order."""
    rounds = stream(kernel, shared, items, batch_size=batch_size, **options)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *(finished.rows() for finished in rounds))


@lru_cache(maxsize=64)
def _pmapped(kernel: Callable[..., Any], options: tuple, large_products: bool) -> Callable[..., Any]:
    bound = partial(kernel, **dict(options))

    def spread(shared: Any, items: Any) -> Any:
        return jax.pmap(bound, _AXIS, in_axes=(None, 0), devices=jax.local_devices())(shared, items)

    return jit_and_keep(spread, kernel, dict(options), compiler_options(large_products=large_products))
