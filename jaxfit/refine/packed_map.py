"""Maps in a form whose shape is data, so that one compiled program reads them all."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.sampling import PackedVolume, sample
from jaxfit.ops.sizes import pad_to, round_up
from jaxfit.parallel import cores

USUAL_VOXELS = 2**21  # most maps are padded to this, and so share their programs
SHARED_ALIGNMENT = 64  # bytes; CPU devices share an array that starts at a multiple, and copy any other


class PackedMap(NamedTuple):
    volume: PackedVolume
    origin_xyz: Any
    voxel_size: Any

    def at(self, points_xyz: jax.Array) -> jax.Array:
        """The map at points (3, n), in Å."""
        return sample(self.volume, ((points_xyz - self.origin_xyz[:, None]) / self.voxel_size)[::-1])

    def member(self, index: jax.Array) -> "PackedMap":
        """One map of those that `pack_maps` stacked. It is read where it lies, and not copied."""
        flat, shapes_zyx, _ = self.volume
        volume = PackedVolume(flat.ravel(), shapes_zyx[index], (index * flat.shape[1]).astype(np.int32))
        return PackedMap(volume, self.origin_xyz[index], self.voxel_size[index])


def pack_map(density: DensityMap, *, at_least: int = USUAL_VOXELS) -> PackedMap:
    """As `pack_volume` lays a volume out, but on all cores, and in memory that CPU devices need not copy."""
    values = density.values_zyx
    shape = np.array(values.shape, np.int32) + 2
    used = math.prod(shape.tolist())
    flat = _aligned_zeros(round_up(max(used, at_least), per_octave=1 if used < 2**23 else 4), values.dtype)
    inner = flat[:used].reshape(shape)[1:-1, 1:-1, 1:-1]
    cores.for_slabs(lambda slab: np.copyto(inner[slab], values[slab]), len(values), values[0].size)
    origin, voxel = (np.array(x, values.dtype) for x in (density.origin_xyz, density.voxel_size))
    return PackedMap(PackedVolume(flat, shape), origin, voxel)


def _aligned_zeros(size: int, dtype: np.dtype) -> np.ndarray:
    spare = np.zeros(size * dtype.itemsize + SHARED_ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % SHARED_ALIGNMENT :][: size * dtype.itemsize].view(dtype)


def pack_maps(densities: Sequence[DensityMap]) -> PackedMap:
    """Several maps, with a leading axis on every field."""
    maps = [pack_map(density, at_least=0) for density in densities]
    size = max(len(one.volume.flat) for one in maps)
    padded = [one.volume._replace(flat=pad_to(np.asarray(one.volume.flat), size)) for one in maps]
    return stacked([one._replace(volume=volume) for one, volume in zip(maps, padded, strict=True)])


def stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
