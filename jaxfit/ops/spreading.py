"""From atoms to density."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from jaxfit.errors import InputError
from jaxfit.ops.arrays import Number, Triple, as_floats, as_shape, require_shape
from jaxfit.ops.filters import NO_BLUR_VOXELS, SIGMA_PER_RESOLUTION, blur

SPREAD_VARIANCE = 1 / 6  # voxels², on average, of sharing a point among the corners of its cell


def density(
    positions_xyz: Real[ArrayLike, "atoms 3"],
    masses: Real[ArrayLike, " atoms"],
    resolution: Number,
    shape_zyx: Sequence[int],
    voxel_size: Number,
    origin_xyz: Triple = (0.0, 0.0, 0.0),
) -> Float[Array, "z y x"]:
    """The density of atoms in mass per Å³, as `jaxfit.simulate` makes it. All but the shape has a gradient.

    Each mass is shared trilinearly among eight voxels, and the volume is then blurred until each atom
    is a Gaussian of σ = resolution / (2√3). So the density is continuous in a position, and its slope
    changes by a step where the atom passes from one cell of the grid to the next.

    Args:
        positions_xyz: The atoms, in Å. Those more than a voxel outside the box, or at NaN, are left out.
        masses: Their weights, usually in Da.
        resolution: In Å. Below about two voxels the sharing is all the blur, and the slope by this vanishes.
        shape_zyx: The shape of the volume.
        voxel_size: The edge of a voxel, in Å.
        origin_xyz: The centre of the first voxel, in Å.
    """
    positions, masses = as_floats(positions_xyz), as_floats(masses)
    if positions.ndim != 2 or positions.shape != (*masses.shape, 3):
        raise InputError(
            f"the positions have shape {positions.shape} and the masses {masses.shape}; "
            "give (atoms, 3) and (atoms,)"
        )
    require_shape(resolution, (), "the resolution")
    require_shape(voxel_size, (), "the voxel size")
    require_shape(origin_xyz, (3,), "the origin")
    bordered_shape = tuple(size + 2 for size in as_shape(shape_zyx))
    index_zyx = ((positions - jnp.asarray(origin_xyz)) / voxel_size)[:, ::-1] + 1
    corners = cell_corners(jnp, index_zyx, masses, voxel_size, bordered_shape)
    spread = jnp.zeros(np.prod(bordered_shape), corners.shares.dtype).at[corners.voxels].add(corners.shares)
    sigma_voxels = remaining_sigma_voxels(jnp, resolution, voxel_size)
    return blur(spread.reshape(bordered_shape), sigma_voxels)[1:-1, 1:-1, 1:-1]


class Corners(NamedTuple):
    """The eight voxels round each atom. Both arrays have the shape (8 × atoms,)."""

    voxels: Any  # indices into the flattened volume
    shares: Any  # of the atom's mass, per Å³


def cell_corners(
    xp: ModuleType, index_zyx: Any, masses: Any, voxel_size: Any, shape_zyx: Sequence[int]
) -> Corners:
    """For atoms at fractional indices (atoms, 3). An atom outside the volume gets no share anywhere."""
    by_axis = index_zyx.T.copy()  # NumPy is slow along an axis of three
    inside = ((by_axis >= 0) & (by_axis < np.subtract(shape_zyx, 1)[:, None])).all(0)
    by_axis = xp.where(inside, by_axis, 0)
    first = by_axis.astype(int)
    above = by_axis - first
    z, y, x = xp.stack([1 - above, above], axis=1)
    shares = z[:, None, None] * y[:, None] * (x * (masses * inside) / voxel_size**3)
    steps = np.ravel_multi_index(tuple(np.indices((2, 2, 2))), shape_zyx).reshape(8, 1)
    start = (first[0] * shape_zyx[1] + first[1]) * shape_zyx[2] + first[2]
    return Corners((start + steps).ravel(), shares.ravel())


def remaining_sigma_voxels(xp: ModuleType, resolution: Any, voxel_size: Any) -> Any:
    """The blur that takes spread masses to the resolution."""
    variance = (resolution * SIGMA_PER_RESOLUTION / voxel_size) ** 2 - SPREAD_VARIANCE
    return xp.sqrt(xp.maximum(variance, NO_BLUR_VOXELS**2))
