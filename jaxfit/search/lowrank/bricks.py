"""The parts of the template's ball that its turned mask touches.

A mask fills about a fifth of its ball. So a large ball is cut into bricks, and for each rotation only the
bricks near the mask are turned and summed. A brick is made of cubes of 2³ voxels in a row along x. The
middle of each cube, its *probe*, is turned back into the template's frame, and there a table says whether
the mask could be above zero in any of the cube's voxels.
"""

from functools import lru_cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sampling import take
from jaxfit.search.lowrank.cells import Cells

RUN = 4  # voxels along x; longer bricks fit the mask less closely, and shorter ones make longer lists
ROWS_ZYX = np.indices((2, 2, 1), np.int32).reshape(3, -1)  # where each of a brick's rows begins
VOXELS = 2 * 2 * RUN
AXIS_BITS = 10  # an offset's three axes share one integer
_MIDDLE = 1 << AXIS_BITS - 1
LARGEST_RADIUS = _MIDDLE - 2 * RUN
FRACTION_BITS = 16  # probes are turned in whole numbers, so that all programs agree on every brick


@lru_cache(maxsize=16)
def corners_in_ball(radius: int) -> np.ndarray:
    """The first voxel (3, bricks) of each brick that holds part of the ball, as an offset from its centre."""
    shape = np.array([2, 2, RUN])[:, None]
    corners_zyx = np.indices(2 * radius // shape[:, 0] + 1).reshape(3, -1) * shape - radius
    nearest_zyx = np.clip(0, corners_zyx, corners_zyx + shape - 1)
    return corners_zyx[:, (nearest_zyx**2).sum(0) <= radius**2].astype(np.int32)


def cells_near_mask(cells: Cells) -> jax.Array:
    """Whether a cell or any of its 26 neighbours is masked. A voxel is less than one cell from its probe."""
    side, near = cells.cube.shape_zyx[0], cells.is_masked
    for stride in (1, side, side * side):
        below, above = (near.take(jnp.arange(len(near)) + step, mode="clip") for step in (-stride, stride))
        near = jax.lax.optimization_barrier(below | near | above)
    return near


def are_touched(near_mask: jax.Array, side: Any, rotations: jax.Array, corners_zyx: Any) -> jax.Array:
    """Of shape (rotations, bricks). `side` is that of the packed cube, with its border."""
    whole = jnp.rint(rotations.astype(jnp.float32) * 2**FRACTION_BITS).astype(jnp.int32)
    z, y, x = (2 * along + 1 for along in corners_zyx)  # in half voxels

    def probe(x: jax.Array) -> jax.Array:
        cell = jnp.int32(0)
        for column in (2, 1, 0):
            by_x, by_y, by_z = jnp.unstack(whole[:, :, column, None], axis=1)
            index = (by_x * x + by_y * y + by_z * z >> FRACTION_BITS + 1) + side // 2
            cell = cell * side + jnp.clip(index, 0, side - 2)
        return take(near_mask, cell)

    is_real = corners_zyx[0] < side // 2
    return is_real & reduce(jnp.logical_or, (probe(x + 2 * start) for start in range(0, RUN, 2)))


def listed(touched: jax.Array, corners_zyx: Any, capacity: int) -> jax.Array:
    """For each rotation the corners of its bricks, in order, each as one number.

    The list (rotations, capacity) is filled up with a corner that lies outside every ball.
    """
    corners = jnp.broadcast_to(_packed([along + _MIDDLE for along in corners_zyx]), touched.shape)
    places = jnp.where(touched, jnp.cumsum(touched, axis=1, dtype=jnp.int32) - 1, capacity)
    lists = jnp.zeros((len(touched), capacity), jnp.int32)
    return lists.at[jnp.arange(len(touched))[:, None], places].set(corners, mode="drop", unique_indices=True)


def corners_of(lists: jax.Array) -> list[jax.Array]:
    """The offsets z, y and x of the listed bricks' corners, each (rotations, bricks)."""
    return [(lists >> shift * AXIS_BITS & 2 * _MIDDLE - 1) - _MIDDLE for shift in (2, 1, 0)]


def voxels_of(lists: jax.Array) -> list[jax.Array]:
    """The offsets z, y and x of all the voxels of the listed bricks, each (rotations, voxels).

    The first row of every brick comes before any second one, so that bricks in line make long runs.
    """
    within = _packed(np.indices((2, 2, RUN), np.int32)).reshape(4, 1, RUN)
    voxels = (lists[:, None, :, None] + within).reshape(len(lists), -1)
    return corners_of(jax.lax.optimization_barrier(voxels))


def _packed(offsets_zyx: Any) -> Any:
    z, y, x = offsets_zyx
    return (z << AXIS_BITS | y) << AXIS_BITS | x
