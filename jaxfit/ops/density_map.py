"""A map in memory. Arrays are indexed z, y, x; coordinates are x, y, z in Å."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class DensityMap:
    """Density on cubic voxels: `values_zyx[k, j, i]` lies at `origin_xyz + voxel_size * (i, j, k)`."""

    values_zyx: np.ndarray
    voxel_size: float
    origin_xyz: tuple[float, float, float] = (0.0, 0.0, 0.0)
    name: str = "map"
    placed_by: str = "the caller"  # the header field that gave the origin
    warnings: tuple[str, ...] = ()

    def to_xyz(self, index_zyx: np.ndarray) -> np.ndarray:
        """Coordinates of (fractional) voxel indices, shape (..., 3)."""
        return np.asarray(index_zyx)[..., ::-1] * self.voxel_size + np.asarray(self.origin_xyz)

    def to_index_zyx(self, xyz: np.ndarray) -> np.ndarray:
        """Fractional voxel indices of coordinates, shape (..., 3)."""
        return ((np.asarray(xyz) - np.asarray(self.origin_xyz)) / self.voxel_size)[..., ::-1]
