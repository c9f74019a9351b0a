"""Boxes and neighbourhoods of voxels."""

from collections.abc import Sequence

import numpy as np

from jaxfit.maps.twins import interpolate
from jaxfit.ops.density_map import DensityMap


def over_neighbours(combine: np.ufunc, bordered_zyx: np.ndarray) -> np.ndarray:
    """Each voxel combined with its 26 neighbours, for all but the outermost layer."""
    for _ in range(3):
        bordered_zyx = np.moveaxis(
            combine(combine(bordered_zyx[:-2], bordered_zyx[2:]), bordered_zyx[1:-1]), 0, 2
        )
    return bordered_zyx


def cut_box(values_zyx: np.ndarray, first_zyx: np.ndarray, shape_zyx: Sequence[int]) -> np.ndarray:
    """A box of the array, which may reach outside it: there it holds zeros."""
    box = np.zeros(shape_zyx, values_zyx.dtype)
    low, high = np.maximum(first_zyx, 0), np.minimum(first_zyx + shape_zyx, values_zyx.shape)
    if (high > low).all():
        box[tuple(map(slice, low - first_zyx, high - first_zyx))] = values_zyx[tuple(map(slice, low, high))]
    return box


def values_at(density: DensityMap, points_xyz: np.ndarray) -> np.ndarray:
    """The map at points (n, 3). It is read from a box round them, since sampling copies what it is given."""
    index_zyx = density.to_index_zyx(points_xyz)
    first, last = np.floor(corners_of(index_zyx)).astype(int)
    box = cut_box(density.values_zyx, first, tuple(last + 2 - first))
    return interpolate(box, (index_zyx - first).T)


def corners_of(points_xyz: np.ndarray, margin: float = 0.0) -> np.ndarray:
    """The low and high corner of a box round points (n, 3), shape (2, 3)."""
    along_xyz = np.ascontiguousarray(points_xyz.T)  # NumPy is slow to reduce across short rows
    return np.stack([along_xyz.min(1) - margin, along_xyz.max(1) + margin])


def bounding_box(inside_zyx: np.ndarray) -> np.ndarray:
    """The first and last index of true voxels on each axis, shape (2, 3)."""
    spans = [np.flatnonzero(inside_zyx.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    return np.array([(span[0], span[-1]) for span in spans]).T
