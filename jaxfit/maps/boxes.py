"""Boxes and neighbourhoods of voxels."""

from collections.abc import Sequence

import numpy as np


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


def bounding_box(inside_zyx: np.ndarray) -> np.ndarray:
    """The first and last index of true voxels on each axis, shape (2, 3)."""
    spans = [np.flatnonzero(inside_zyx.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    return np.array([(span[0], span[-1]) for span in spans]).T
