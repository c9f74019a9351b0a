"""`ops.rotate` of a template and its mask together, arranged for thousands of rotations.

A cell is the space between eight voxels. All that is interpolated in it lies side by side in memory, so a
point takes one wide read instead of sixteen scattered ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sampling import PackedVolume, locate, take

CORNERS = 8


class Cells(NamedTuple):
    """Each cell has the index of its first corner in the packed cube."""

    cube: PackedVolume  # the mask; it gives the shape
    corners: jax.Array  # (cells, 16): those of the template, then those of the mask
    is_masked: jax.Array  # (cells,): whether the mask is above zero anywhere in it


def make_cells(template: PackedVolume, mask: PackedVolume) -> Cells:
    side, size = mask.shape_zyx[0], len(mask.flat)
    z, y, x = np.indices((2, 2, 2), np.int32).reshape(3, CORNERS)
    voxels = jnp.minimum(jnp.arange(size)[:, None] + (z * side + y) * side + x, size - 1)
    corners = jnp.concatenate([take(template.flat, voxels), take(mask.flat, voxels)], axis=1)
    return jax.lax.optimization_barrier(Cells(mask, corners, corners[:, CORNERS:].max(1) > 0))


def are_in_ball(cube: PackedVolume, offsets_zyx: Sequence[jax.Array]) -> jax.Array:
    return sum(along * along for along in offsets_zyx) <= _radius(cube) ** 2


def _radius(cube: PackedVolume) -> jax.Array:
    return (cube.shape_zyx[0] - 3) // 2  # the border is not counted


def turned(cells: Cells, rotations: jax.Array, offsets_zyx: Sequence[jax.Array]) -> list[jax.Array]:
    """The template and the mask under rotations (n, 3, 3), at offsets from the centre; each (n, offsets).

    Both are zero outside the ball, and wherever the mask is. All such points read the first cell, which is
    empty.
    """
    inverse_zyx = jax.lax.optimization_barrier(
        [[rotations[:, column, row, None] for column in (2, 1, 0)] for row in (2, 1, 0)]
    )
    index_zyx = [_radius(cells.cube) + sum(map(jnp.multiply, row, offsets_zyx)) for row in inverse_zyx]
    cell, fractions, _ = locate(cells.cube, index_zyx)
    cell = jnp.where(are_in_ball(cells.cube, offsets_zyx) & take(cells.is_masked, cell), cell, 0)
    corners = jnp.unstack(
        cells.corners.at[cell].get(mode="promise_in_bounds", wrap_negative_indices=False), axis=-1
    )

    def blend(values: Sequence[jax.Array]) -> jax.Array:
        for fraction in reversed(fractions):
            values = [
                low + fraction * (high - low) for low, high in zip(values[::2], values[1::2], strict=True)
            ]
        return values[0]

    return [blend(corners[:CORNERS]), blend(corners[CORNERS:])]
