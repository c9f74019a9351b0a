"""Maps in a form whose shape is data, so that one compiled program reads them all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.sampling import PackedVolume, pack_volume, sample
from jaxfit.ops.sizes import pad_to

USUAL_VOXELS = 2**21  # most maps are padded to this, and so share their programs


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
    origin, voxel = (np.array(x, density.values_zyx.dtype) for x in (density.origin_xyz, density.voxel_size))
    return PackedMap(pack_volume(density.values_zyx, at_least=at_least), origin, voxel)


def pack_maps(densities: Sequence[DensityMap]) -> PackedMap:
    """Several maps, with a leading axis on every field."""
    maps = [pack_map(density, at_least=0) for density in densities]
    size = max(len(one.volume.flat) for one in maps)
    padded = [one.volume._replace(flat=pad_to(np.asarray(one.volume.flat), size)) for one in maps]
    return stacked([one._replace(volume=volume) for one, volume in zip(maps, padded, strict=True)])


def stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
