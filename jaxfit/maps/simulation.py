"""The density of weighted points, as a map."""

from dataclasses import replace

import numpy as np

from jaxfit.errors import InputError
from jaxfit.maps import twins
from jaxfit.ops.density_map import DensityMap

LARGEST_GRID = 2**30  # voxels


def grid_around(positions_xyz: np.ndarray, voxel_size: float, margin: float) -> DensityMap:
    """A grid with a voxel at the coordinate origin, and no values yet."""
    by_axis = positions_xyz.T.copy()  # NumPy is slow along an axis of three
    first = np.floor((by_axis.min(1) - margin) / voxel_size).astype(int)
    shape = np.ceil((by_axis.max(1) + margin) / voxel_size).astype(int) - first + 1
    if np.prod(shape, dtype=float) > LARGEST_GRID:
        raise InputError(
            f"the model spans {np.ptp(positions_xyz, axis=0).max():.0f} Å, too much for voxels of "
            f"{voxel_size:.2g} Å; look for stray atoms, or use larger voxels"
        )
    return DensityMap(np.broadcast_to(np.float32(0), shape[::-1]), voxel_size, tuple(first * voxel_size))


def simulate_density(
    positions_xyz: np.ndarray, masses: np.ndarray, resolution: float, grid: DensityMap | float
) -> DensityMap:
    """A simulated map on the grid of another, or in a box round the atoms if `grid` is a voxel size."""
    like = grid if isinstance(grid, DensityMap) else grid_around(positions_xyz, grid, resolution + 2 * grid)
    return replace(point_density(positions_xyz, masses, resolution, like=like), name="simulated map")


def point_density(
    positions_xyz: np.ndarray, masses: np.ndarray, resolution: float, *, like: DensityMap
) -> DensityMap:
    """Masses spread trilinearly over the grid of `like`, then blurred to `resolution`; in Da/Å³."""
    grid = like.values_zyx.shape, like.voxel_size, like.origin_xyz
    return DensityMap(
        twins.density(positions_xyz, masses, resolution, *grid), like.voxel_size, like.origin_xyz
    )


def typical_density(values: np.ndarray) -> float:
    """The density that an average unit of mass sits in."""
    return float(np.vdot(values, values) / values.sum())
