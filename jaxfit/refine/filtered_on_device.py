"""A large map, uploaded once and filtered where the refinement reads it: on the GPU."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.maps.filtering import Filtering
from jaxfit.maps.filters import regridding_matrices
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import transform_axes
from jaxfit.ops.sampling import PackedVolume, take
from jaxfit.ops.sizes import pad_to, round_up
from jaxfit.parallel import devices
from jaxfit.refine.packed_map import PackedMap

USUAL_SAMPLES = 2**20  # few envelopes give more, so nearly all share their program
ROOM_VOLUMES = 24  # a ladder's rungs, the map and the sums in progress then fill half of the memory at most


class _Separable(NamedTuple):
    """A volume, and for each of its axes the matrices (terms, new, old) that `Filtering.terms` describes."""

    values_zyx: jax.Array
    matrices: list[np.ndarray]


def has_room(filtering: Filtering) -> bool:
    """Only in a job of one process, since all processes must make the same choice."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    voxels = max(filtering.grid.values_zyx.size, filtering.source.values_zyx.size)
    return jax.process_count() == 1 and ROOM_VOLUMES * voxels * np.dtype(filtering.dtype).itemsize < limit


def pack_on_device(filtering: Filtering, largest_zyx: Sequence[int], owner: object) -> PackedMap:
    """`pack_map(filtering.whole.density)`, followed by zeros up to a shape that holds `largest_zyx`.

    With one such shape for all rungs, one program filters them all and one program refines in them all.
    The map and the mask stay on the devices for as long as `owner` lives.
    """
    grid, mask, dtype = filtering.grid, filtering.mask, filtering.dtype
    shape = [round_up(size + 2, per_octave=8) for size in np.maximum(largest_zyx, grid.values_zyx.shape)]

    def separable(density: DensityMap, terms: Sequence[Sequence[np.ndarray]]) -> _Separable:
        """Rows of zeros make the border that packing asks for."""
        matrices = [
            np.pad(np.array(axis, dtype), ((0, 0), (1, size - 1 - len(axis[0])), (0, 0)))
            for axis, size in zip(zip(*terms, strict=True), shape, strict=True)
        ]
        return _Separable(devices.resident(owner, density, lambda: density.values_zyx), matrices)

    step, inside_zyx = filtering.sample
    samples = np.ravel_multi_index(tuple(step * index + 1 for index in np.nonzero(inside_zyx)), shape)
    flat = devices.jitted(_filtered)(
        separable(filtering.source, filtering.terms),
        mask and separable(mask, [regridding_matrices(mask, grid)]),
        np.array(filtering.solvent, dtype),
        pad_to(samples.astype(np.int32), round_up(max(len(samples), USUAL_SAMPLES), per_octave=1)),
    )
    origin_xyz, voxel_size = (np.array(x, dtype) for x in (grid.origin_xyz, grid.voxel_size))
    return PackedMap(PackedVolume(flat, np.array(shape, np.int32)), origin_xyz, voxel_size)


def _filtered(
    source: _Separable, mask: _Separable | None, solvent: jax.Array, samples: jax.Array
) -> jax.Array:
    """Flat, and with variance 1 at the samples. Their list is padded with 0, which is in the border."""
    flat = _sum_of_terms(source.values_zyx - solvent, source.matrices)
    values, real = take(flat, samples), samples > 0
    spread = jnp.std(values, where=real)
    flat /= jnp.where(spread > 0, spread, 1)
    if mask is not None:
        flat *= _sum_of_terms(mask.values_zyx.astype(flat.dtype), mask.matrices)
    return jnp.pad(flat, (0, round_up(flat.size, per_octave=4) - flat.size))


def _sum_of_terms(values_zyx: jax.Array, matrices: list[Any]) -> jax.Array:
    def add_term(total: jax.Array, term: list[jax.Array]) -> tuple[jax.Array, None]:
        with jax.default_matmul_precision("highest"):
            return total + transform_axes(values_zyx, term).ravel(), None

    zeros = jnp.zeros(math.prod(axis.shape[1] for axis in matrices), values_zyx.dtype)
    return jax.lax.scan(add_term, zeros, matrices)[0]
