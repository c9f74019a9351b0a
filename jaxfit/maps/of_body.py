"""A body as a map in its own frame: its density, and the solid that its surface encloses."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from jaxfit.maps.simulation import grid_around, point_density, typical_density
from jaxfit.maps.twins import blur, interpolate
from jaxfit.models.body import Body
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION

_solids: WeakKeyDictionary[Body, DensityMap] = WeakKeyDictionary()


def density_of(body: Body, resolution: float, voxel_size: float, *, margin: float) -> DensityMap:
    """The body's density in its own frame, on a grid with a voxel at the centre of mass."""
    grid = grid_around(body.points_xyz, voxel_size, margin)
    added = np.sqrt(max(resolution**2 - body.own_resolution**2, 0))
    if body.own_density is None or voxel_size > 3 * body.own_density.voxel_size:
        return point_density(body.points_xyz, body.masses, added, like=grid)
    # Voxels spread on a grid of about their own spacing would make a moiré, so they are interpolated.
    input_xyz = grid.to_xyz(np.moveaxis(np.indices(grid.values_zyx.shape), 0, -1)) @ body.input_axes.T
    index_zyx = np.moveaxis(body.own_density.to_index_zyx(input_xyz + body.input_centre_xyz), -1, 0)
    values = interpolate(body.own_density.values_zyx, index_zyx)
    return replace(grid, values_zyx=blur(values, added * SIGMA_PER_RESOLUTION / voxel_size))


def solid_of(body: Body) -> DensityMap:
    """1 inside the body's surface and 0 outside, with a soft edge."""
    if body not in _solids:
        sigma = max(2.0, body.gyration_radius / 25, body.own_resolution * SIGMA_PER_RESOLUTION)
        density = density_of(body, sigma / SIGMA_PER_RESOLUTION, sigma, margin=3 * sigma)
        share = density.values_zyx / typical_density(density.values_zyx)
        _solids[body] = DensityMap(np.clip(2 * share - 0.5, 0, 1), sigma, density.origin_xyz)
    return _solids[body]


def share_within(body: Body, points_xyz: np.ndarray) -> np.ndarray:
    """For sets of points (..., m, 3) in the body's frame, the share that lies inside it."""
    solid = solid_of(body)
    return interpolate(solid.values_zyx, np.moveaxis(solid.to_index_zyx(points_xyz), -1, 0)).mean(-1)
