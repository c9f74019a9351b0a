"""The density of weighted points, as a map."""

from dataclasses import replace

import numpy as np

from jaxfit.errors import InputError
from jaxfit.maps.filters import SIGMA_PER_RESOLUTION, blur
from jaxfit.ops.density_map import DensityMap

LARGEST_GRID = 2**30  # voxels


def grid_around(positions_xyz: np.ndarray, voxel_size: float, margin: float) -> DensityMap:
    """A grid with a voxel at the coordinate origin, and no values yet."""
    first = np.floor((positions_xyz.min(0) - margin) / voxel_size).astype(int)
    shape = np.ceil((positions_xyz.max(0) + margin) / voxel_size).astype(int) - first + 1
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
    shape = np.add(like.values_zyx.shape, 2)
    index_zyx = like.to_index_zyx(positions_xyz) + 1
    inside = ((index_zyx >= 0) & (index_zyx < shape - 1)).all(1)
    corner = index_zyx[inside].astype(np.intp)
    above = (index_zyx[inside] - corner).T
    z, y, x = np.stack([1 - above, above], axis=1)
    shares = z[:, None, None] * y[:, None] * (x * masses[inside] / like.voxel_size**3)
    steps = np.ravel_multi_index(tuple(np.indices((2, 2, 2))), shape)
    values = np.zeros(shape, np.float32)
    targets = np.add.outer(steps, np.ravel_multi_index(tuple(corner.T), shape))
    np.add.at(values.ravel(), targets.ravel(), shares.astype(np.float32).ravel())
    # The trilinear spread has itself a variance of 1/6 voxel².
    variance = (resolution * SIGMA_PER_RESOLUTION / like.voxel_size) ** 2 - 1 / 6
    return DensityMap(
        blur(values, np.sqrt(max(variance, 0)))[1:-1, 1:-1, 1:-1], like.voxel_size, like.origin_xyz
    )


def typical_density(values: np.ndarray) -> float:
    """The density that an average unit of mass sits in."""
    return float(np.vdot(values, values) / values.sum())
