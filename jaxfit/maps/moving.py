"""A map after a rigid move."""

import numpy as np

from jaxfit.maps.twins import interpolate
from jaxfit.ops.density_map import DensityMap


def moved_map(density: DensityMap, rotation: np.ndarray, translation_xyz: np.ndarray) -> DensityMap:
    """The map after a rigid move, on an upright grid that holds all of it."""
    corners_zyx = np.indices((2, 2, 2)).reshape(3, -1).T * np.subtract(density.values_zyx.shape, 1)
    corners_xyz = density.to_xyz(corners_zyx) @ rotation.T + translation_xyz
    shape = np.ceil(np.ptp(corners_xyz, axis=0)[::-1] / density.voxel_size).astype(int) + 1
    moved = DensityMap(
        np.empty(shape, np.float32), density.voxel_size, tuple(corners_xyz.min(0)), density.name
    )
    for start in range(0, shape[0], 16):  # in slabs, to bound the memory
        slab = moved.values_zyx[start : start + 16]
        target_xyz = moved.to_xyz(np.indices(slab.shape).reshape(3, -1).T + np.array([start, 0, 0]))
        index_zyx = density.to_index_zyx((target_xyz - translation_xyz) @ rotation).T
        slab[...] = interpolate(density.values_zyx, index_zyx).reshape(slab.shape)
    return moved
