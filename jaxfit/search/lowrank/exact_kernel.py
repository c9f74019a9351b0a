"""The direct sums of `exact` as one Pallas kernel, for NVIDIA GPUs.

One warp takes one group. The turned template never reaches memory, and the parts of the ball that its
mask does not touch, which are most of it, are skipped.
"""

from functools import lru_cache
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sampling import PackedVolume
from jaxfit.ops.scores import ncc
from jaxfit.search.problem import ball_offsets

WARP = 32  # threads, each with one point


@lru_cache(maxsize=16)
def offsets_in_bricks(radius: int) -> np.ndarray:
    """The ball, ordered so that a warp's points form a brick of 2 × 2 × 8 and miss the mask together."""
    z, y, x = offsets = ball_offsets(radius)
    return offsets[:, np.lexsort((x, y // 2, z // 2))]


def score_groups(
    shared: tuple[list[PackedVolume], jax.Array, jax.Array, jax.Array],
    groups: tuple[jax.Array, jax.Array],
    *,
    normalised: bool,
    interpret: bool = False,
) -> jax.Array:
    """The scores (groups, members), from the same arguments as `exact._score_groups`.

    With template S, mask M and map T, each thread adds up its points' share of these sums:

        for the group:    Σ M,   Σ MS,   Σ MS²
        for each member:  Σ MST, Σ MT,   Σ MT²

    CC leaves M out of the terms that hold S. Divided by Σ M, the sums are the means that `_score` takes.
    """
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    (template, mask), points_zyx, flat_map, flat_offsets = shared
    rotations, flat_positions = groups
    count, members = flat_positions.shape

    def kernel(turn: Any, positions: Any, sides: Any, points: Any, offsets: Any, *refs: Any) -> None:
        touched, template, mask, values, scores = refs
        side, starts = sides[0], [positions[member] for member in range(members)]
        inverse_zyx = [[turn[2 - column, 2 - row] for column in range(3)] for row in range(3)]

        def visit(brick: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            part = pallas.ds(brick * WARP, WARP)
            corner, fractions = _locate(inverse_zyx, [points[axis, part] for axis in range(3)], side)

            def add() -> list[jax.Array]:
                density, weight = (_blend(cube, corner, fractions, side) for cube in (template, mask))
                shares, steps = weight * density if normalised else density, offsets[part]
                terms = [weight, shares, shares * density]
                for start in starts:
                    under = values[start + steps]
                    terms += [shares * under, weight * under, weight * under * under]
                return [total + term for total, term in zip(sums, terms, strict=True)]

            return jax.lax.cond(touched[corner].max() > 0, add, lambda: sums)

        zeros = [jnp.zeros(WARP, jnp.float32)] * (3 + 3 * members)
        sums = [lanes.sum() for lanes in jax.lax.fori_loop(0, offsets.shape[0] // WARP, visit, zeros)]
        means = [total / sums[0] for total in sums]
        for member in range(members):
            scores[member] = _score(means[1:3], means[3 + 3 * member : 6 + 3 * member], normalised)

    side = mask.shape_zyx[0]
    steps = [(z * side + y) * side + x for z, y, x in product((0, 1), repeat=3)]
    touched = sum(jnp.roll(mask.flat, -step) for step in steps)  # by the cell that starts at each voxel
    tables = mask.shape_zyx, points_zyx, flat_offsets, touched, template.flat, mask.flat, flat_map
    own_row = pallas.BlockSpec((None, members), lambda group: (group, 0))
    own_turn = pallas.BlockSpec((None, 3, 3), lambda group: (group, 0, 0))
    return pallas.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((count, members), jnp.float32),
        grid=(count,),
        in_specs=[own_turn, own_row, *(pallas.BlockSpec() for _ in tables)],
        out_specs=own_row,
        compiler_params=triton.CompilerParams(num_warps=1, num_stages=1),
        interpret=interpret,
    )(rotations, flat_positions, *tables)


def _locate(
    inverse_zyx: list[list[jax.Array]], offsets_zyx: list[jax.Array], side: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """The cell of a bordered cube in which each turned point lies, and where in it; as in `sample`."""
    corner, fractions, last = jnp.zeros(WARP, jnp.int32), [], (side - 1).astype(jnp.float32)
    for row in inverse_zyx:
        index = last / 2 + sum(entry * offset for entry, offset in zip(row, offsets_zyx, strict=True))
        index = jnp.minimum(jnp.maximum(index, 0), last)
        low = jnp.minimum(index.astype(jnp.int32), side - 2)
        corner = corner * side + low
        fractions.append(index - low)
    return corner, fractions


def _blend(cube: Any, corner: jax.Array, fractions: list[jax.Array], side: jax.Array) -> jax.Array:
    """Trilinear interpolation in the cell that starts at `corner`, one axis at a time."""
    if not fractions:
        return cube[corner]
    stride = side ** (len(fractions) - 1)
    below, above = (_blend(cube, start, fractions[1:], side) for start in (corner, corner + stride))
    return below + fractions[0] * (above - below)


def _score(template_means: list[jax.Array], map_means: list[jax.Array], normalised: bool) -> jax.Array:
    """What `kernel_and_weights` does before the sums, done after them, so that one pass is enough."""
    (mean, mean_square), (mean_product, map_mean, map_mean_square) = template_means, map_means
    if not normalised:
        return mean_product * jax.lax.rsqrt(mean_square)
    covariance = mean_product - mean * map_mean
    return ncc(
        covariance * jax.lax.rsqrt(jnp.maximum(mean_square - mean**2, 1e-30)), map_mean, map_mean_square
    )
