"""Maps in a form whose shape is data, so that one compiled program reads them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxfit.ops.arrays import EitherArray, pad_to
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.sampling import PackedVolume, pack_volume, sample
from jaxfit.runtime import devices

USUAL_VOXELS = 2**21  # most maps are padded to this, and so share their programs
READ_VOXELS = 2**22  # which holds nearly all that the search for symmetry reads, so one program serves it
CPU_POINTS, GPU_POINTS = 2**14, 2**16  # in one call of a device, which then takes about as long as the call

Tree = TypeVar("Tree")


class PackedMap(NamedTuple):
    volume: PackedVolume
    origin_xyz: EitherArray
    voxel_size: EitherArray

    def at(self, points_xyz: jax.Array) -> jax.Array:
        """The map at points (3, n), in Å."""
        return sample(self.volume, ((points_xyz - self.origin_xyz[:, None]) / self.voxel_size)[::-1])

    def read(self, points_xyz: np.ndarray) -> np.ndarray:
        """`at` for a caller on the host, and for points (..., 3). One program serves any number of them."""
        count, size = points_xyz.size // 3, GPU_POINTS if devices.on_gpu() else CPU_POINTS
        batches = np.zeros((max(1, -(-count // size)), size, 3), self.origin_xyz.dtype)
        batches.reshape(-1, 3)[:count] = points_xyz.reshape(-1, 3)
        values = [devices.jitted(_read)(self, batch) for batch in batches]
        return np.concatenate(values)[:count].reshape(points_xyz.shape[:-1])

    def member(self, index: jax.Array) -> "PackedMap":
        """One map of those that `pack_maps` stacked. It is read where it lies, and not copied."""
        flat, shapes_zyx, _ = self.volume
        volume = PackedVolume(flat.ravel(), shapes_zyx[index], (index * flat.shape[1]).astype(np.int32))
        return PackedMap(volume, self.origin_xyz[index], self.voxel_size[index])


def _read(density: PackedMap, points_xyz: jax.Array) -> jax.Array:
    return density.at(points_xyz.T)


def pack_map(density: DensityMap, *, at_least: int = USUAL_VOXELS) -> PackedMap:
    """A map of the host's, in a flat array of at least that many voxels."""
    values = density.values_zyx
    origin_xyz, voxel_size = (np.array(x, values.dtype) for x in (density.origin_xyz, density.voxel_size))
    return PackedMap(pack_volume(values, at_least=at_least), origin_xyz, voxel_size)


def upload(density: DensityMap) -> PackedMap:
    """In single precision on this process's first device, for `PackedMap.read`."""
    single = replace(density, values_zyx=density.values_zyx.astype(np.float32, copy=False))
    return jax.device_put(pack_map(single, at_least=READ_VOXELS))


def pack_maps(densities: Sequence[DensityMap]) -> PackedMap:
    """Several maps, with a leading axis on every field."""
    maps = [pack_map(density, at_least=0) for density in densities]
    size = max(len(one.volume.flat) for one in maps)
    padded = [one.volume._replace(flat=pad_to(np.asarray(one.volume.flat), size)) for one in maps]
    return stacked([one._replace(volume=volume) for one, volume in zip(maps, padded, strict=True)])


def stacked(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
