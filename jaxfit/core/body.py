"""The rigid thing to be placed: weighted points, whether they came from atoms or from a second map."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxfit.containers import DensityMap
from jaxfit.core.filters import SIGMA_PER_RESOLUTION, blur
from jaxfit.core.trilinear import sample_on_host
from jaxfit.errors import InputError

LARGEST_GRID = 2**30  # voxels
PROTEIN_DENSITY = 0.8  # Da/Å³


class Poses(NamedTuple):
    """Placements of a body: a point p of its own frame goes to `rotations @ p + centres_xyz`."""

    rotations: np.ndarray  # (n, 3, 3)
    centres_xyz: np.ndarray  # (n, 3)
    scores: np.ndarray  # (n,)

    def take(self, index: np.ndarray | slice | list[int]) -> "Poses":
        return Poses(*(field[index] for field in self))

    def best_first(self) -> "Poses":
        return self.take(np.argsort(-self.scores, kind="stable"))

    def place(self, points_xyz: np.ndarray) -> np.ndarray:
        """Points (m, 3) of the body's frame under each pose, shape (n, m, 3)."""
        return points_xyz @ self.rotations.mT + self.centres_xyz[:, None]


def join_poses(*parts: Poses) -> Poses:
    return Poses(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class Body:
    """Points centred on their centre of mass and turned to their principal axes.

    The search never sees the input's own pose, so the fit cannot depend on it.
    """

    points_xyz: np.ndarray
    masses: np.ndarray
    input_axes: np.ndarray  # input coordinates = input_axes @ point + input_centre_xyz
    input_centre_xyz: np.ndarray
    own_density: DensityMap | None = None  # of a body made from a map, in the input's frame
    own_resolution: float = 0.0  # Å; such a body is blurred already

    @cached_property
    def moments(self) -> np.ndarray:
        """The mean square of each coordinate, in Å²."""
        return self.masses @ self.points_xyz**2 / self.masses.sum()

    @property
    def gyration_radius(self) -> float:
        return float(np.sqrt(self.moments.sum()))

    @cached_property
    def landmarks_xyz(self) -> np.ndarray:
        """A few hundred points spread by mass, which stand for the whole in overlap tests."""
        return self.points_xyz[spread_by_weight(self.masses, 256)]

    @cached_property
    def solid(self) -> DensityMap:
        """1 inside the body's surface and 0 outside, with a soft edge."""
        sigma = max(2.0, self.gyration_radius / 25, self.own_resolution * SIGMA_PER_RESOLUTION)
        density = self.density(sigma / SIGMA_PER_RESOLUTION, sigma, margin=3 * sigma)
        share = density.values_zyx / typical_density(density.values_zyx)
        return DensityMap(np.clip(2 * share - 0.5, 0, 1), sigma, density.origin_xyz)

    def share_inside(self, points_xyz: np.ndarray) -> np.ndarray:
        """For sets of points (..., m, 3) in the body's frame, the share that lies inside it."""
        index_zyx = np.moveaxis(self.solid.to_index_zyx(points_xyz), -1, 0)
        return sample_on_host(self.solid.values_zyx, index_zyx).mean(-1)

    def density(self, resolution: float, voxel_size: float, *, margin: float) -> DensityMap:
        """The body's density in its own frame, on a grid with a voxel at the centre of mass."""
        grid = grid_around(self.points_xyz, voxel_size, margin)
        added = np.sqrt(max(resolution**2 - self.own_resolution**2, 0))
        if self.own_density is None or voxel_size > 3 * self.own_density.voxel_size:
            return point_density(self.points_xyz, self.masses, added, like=grid)
        # Voxels spread on a grid of about their own spacing would make a moiré, so they are interpolated.
        input_xyz = grid.to_xyz(np.moveaxis(np.indices(grid.values_zyx.shape), 0, -1)) @ self.input_axes.T
        index_zyx = np.moveaxis(self.own_density.to_index_zyx(input_xyz + self.input_centre_xyz), -1, 0)
        values = sample_on_host(self.own_density.values_zyx, index_zyx)
        return replace(grid, values_zyx=blur(values, added * SIGMA_PER_RESOLUTION / voxel_size))

    def input_pose(self) -> Poses:
        return Poses(self.input_axes[None], self.input_centre_xyz[None], np.zeros(1))

    def input_transforms(self, poses: Poses) -> tuple[np.ndarray, np.ndarray]:
        """The rotations and translations that take the input coordinates to each pose."""
        rotations = poses.rotations @ self.input_axes.T
        return rotations, poses.centres_xyz - rotations @ self.input_centre_xyz

    def pose_coordinates(self, poses: Poses) -> np.ndarray:
        """Twelve numbers a pose, between which Euclidean distance is the mass-weighted RMSD."""
        spread = (poses.rotations * np.sqrt(self.moments)).reshape(-1, 9)
        return np.concatenate([spread, poses.centres_xyz], axis=1)


def make_body(positions_xyz: np.ndarray, masses: np.ndarray) -> Body:
    positions_xyz, masses = positions_xyz[masses > 0].astype(float), masses[masses > 0].astype(float)
    centre = masses @ positions_xyz / masses.sum()
    centred = positions_xyz - centre
    axes = np.linalg.eigh((centred.T * masses) @ centred).eigenvectors
    axes *= np.where(masses @ (centred @ axes) ** 3 < 0, -1, 1)
    axes[:, 0] = np.cross(axes[:, 1], axes[:, 2])
    return Body(centred @ axes, masses, axes, centre)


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


def spread_by_weight(weights: np.ndarray, count: int) -> np.ndarray:
    """`count` indices, each drawn in proportion to its weight, one from each equal share of the total."""
    total = np.cumsum(weights, dtype=float)
    # The golden-ratio jitter keeps the draws from falling into step with the rows of a grid.
    draws = (np.arange(count) + (0.5 + 0.618033988749895 * np.arange(count)) % 1) * total[-1] / count
    return np.searchsorted(total, draws)
