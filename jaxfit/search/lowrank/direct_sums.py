"""What a device does for exact.py: it turns the template, and sums it with the map for groups of poses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sampling import PackedVolume, take
from jaxfit.ops.scores import ncc
from jaxfit.search.half_turns import SIGNS_XYZ
from jaxfit.search.lowrank import bricks, cells
from jaxfit.search.lowrank.groups import Groups

STEPS_PER_TURNING = 4  # the groups are summed in steps this much smaller, so that few of them are padding
TINY_MASK = 1e-20  # keeps 0 / 0 from a point outside the mask
STRETCH = 4096  # the most points that are summed at a time; a GPU sums longer stretches no faster


class Task(NamedTuple):
    cubes: list[PackedVolume]  # the template and its mask
    template_mean: Any  # under the mask. It is subtracted before the sums, which keeps their rounding small.
    offsets_zyx: Any  # three arrays: the ball's points, or its bricks' corners; padded with some far outside
    strides_zyx: Any  # of the map
    flat_map: Any


def most_bricks(
    cubes: list[PackedVolume], corners_zyx: Any, rotations: jax.Array, *, at_once: int
) -> jax.Array:
    near_mask, side = bricks.cells_near_mask(cells.make_cells(*cubes)), cubes[0].shape_zyx[0]

    def count(rotation: jax.Array) -> jax.Array:
        return bricks.are_touched(near_mask, side, rotation[None], corners_zyx).sum(dtype=jnp.int32)

    return jax.lax.map(count, rotations.reshape(-1, 3, 3), batch_size=at_once).max()


def score_groups(
    task: Task, groups: Groups, *, turned_at_once: int, brick_count: int | None, normalised: bool
) -> jax.Array:
    """On one device, the scores (groups, GROUP).

    The outer loop turns the template for the next `turned_at_once` leaders. The inner one sums the groups
    that have those leaders, however many they are.
    """
    capacity, ranks = len(groups.ranks), groups.ranks - groups.ranks[0]
    turned_at_once = min(turned_at_once, capacity)
    step = max(1, turned_at_once // STEPS_PER_TURNING)
    # For each rank, its first group; after the last rank, the end of the groups that are no padding.
    count = groups.numbers[-1] - groups.numbers[0] + 1
    firsts = jnp.where(jnp.diff(ranks, prepend=-1) > 0, ranks, 2 * capacity)
    starts = (
        jnp.full(2 * capacity, count).at[firsts].set(jnp.arange(capacity, dtype=count.dtype), mode="drop")
    )

    template_cells, side = cells.make_cells(*task.cubes), task.cubes[0].shape_zyx[0]
    near_mask = bricks.cells_near_mask(template_cells)

    def score_leaders(turning: jax.Array, scores: jax.Array) -> jax.Array:
        first_rank = turning * turned_at_once
        bounds = jax.lax.dynamic_slice_in_dim(starts, first_rank, turned_at_once + 1)
        rotations = groups.rotations.take(bounds[:-1], axis=0, mode="clip")
        offsets_zyx = corners_zyx = [along[None] for along in task.offsets_zyx]
        if brick_count:
            touched = bricks.are_touched(near_mask, side, rotations, task.offsets_zyx)
            lists = jax.lax.optimization_barrier(bricks.listed(touched, task.offsets_zyx, brick_count))
            offsets_zyx, corners_zyx = bricks.voxels_of(lists), bricks.corners_of(lists)
        templates, masks = cells.turned(template_cells, rotations, offsets_zyx)
        kernels = masks * (templates - task.template_mean) if normalised else templates
        flat_offsets = jnp.stack(_flat_offsets(task, corners_zyx, 1 if groups.images is None else 4))
        # Without this, XLA would make them anew for each use.
        kernels, masks, flat_offsets = jax.lax.optimization_barrier((kernels, masks, flat_offsets))

        def score_step(number: jax.Array, scores: jax.Array) -> jax.Array:
            # Those past the end get a wrong template, and are scored again with the next leaders.
            own = bounds[0] + number * step + jnp.arange(step)
            members = jax.tree.map(lambda leaf: leaf.take(own, axis=0, mode="clip"), groups)
            rows = jnp.minimum(members.ranks - groups.ranks[0] - first_rank, turned_at_once - 1)
            under = _map_under(task, members, flat_offsets, rows, in_bricks=bool(brick_count))
            found = _scores_of(_rows(kernels, rows), _rows(masks, rows), under, normalised=normalised)
            return scores.at[own].set(found, mode="drop", unique_indices=True)

        return jax.lax.fori_loop(0, (bounds[-1] - bounds[0] + step - 1) // step, score_step, scores)

    empty = jnp.zeros(groups.flat_positions.shape, task.flat_map.dtype)
    return jax.lax.fori_loop(0, ranks[-1] // turned_at_once + 1, score_leaders, empty)


def _flat_offsets(task: Task, offsets_zyx: list[jax.Array], image_count: int) -> list[jax.Array]:
    """For each half turn h, where h·u lies in the flat map. Padding has no weight, and reads the centre."""
    is_real = abs(offsets_zyx[0]) < task.cubes[0].shape_zyx[0] // 2
    return [
        jnp.where(is_real, sum(map(jnp.multiply, offsets_zyx, signs_xyz[::-1] * task.strides_zyx)), 0)
        for signs_xyz in SIGNS_XYZ[:image_count].astype(np.int32)
    ]


def _map_under(
    task: Task, groups: Groups, flat_offsets: jax.Array, rows: jax.Array, *, in_bricks: bool
) -> list[jax.Array]:
    """For each member of the groups, T(p + h·u) at its position p and half turn h.

    `flat_offsets` has the shape (images, 1, points), and each result (groups, 1, points). In bricks it holds
    only their corners, as (images, leaders, bricks), and each result is (groups, rows of a brick, points).
    """
    _, leader_count, point_count = flat_offsets.shape
    table, rows = flat_offsets.reshape(-1, point_count), jnp.minimum(rows, leader_count - 1)
    if groups.images is None:
        of_members = [table if leader_count == 1 else _rows(table, rows)] * groups.flat_positions.shape[1]
    else:
        of_members = [
            _rows(table, image.astype(rows.dtype) * leader_count + rows) for image in groups.images.T
        ]
    starts = groups.flat_positions.T[..., None, None]
    if not in_bricks:
        return [take(task.flat_map, a + b[:, None]) for a, b in zip(starts, of_members, strict=True)]
    images = jnp.zeros_like(groups.flat_positions) if groups.images is None else groups.images
    steps_zyx = (SIGNS_XYZ[:, ::-1].astype(np.int32) * task.strides_zyx)[images.T]
    row_starts = starts + (steps_zyx[..., None] * bricks.ROWS_ZYX).sum(2, dtype=np.int32)[..., None]
    row_starts, x_steps = jax.lax.optimization_barrier((row_starts, steps_zyx[..., 2, None, None]))
    along_x = jnp.arange(point_count * bricks.RUN, dtype=np.int32) % bricks.RUN
    return [
        take(task.flat_map, start + jnp.repeat(corners, bricks.RUN, axis=1)[:, None] + x_step * along_x)
        for start, x_step, corners in zip(row_starts, x_steps, of_members, strict=True)
    ]


def _rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`table[rows]`, so plainly that XLA reads it within the sums and makes no copy."""
    return table.at[jax.lax.optimization_barrier(rows)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _scores_of(
    kernels: jax.Array, masks: jax.Array, under: list[jax.Array], *, normalised: bool
) -> jax.Array:
    """The scores (groups, GROUP), from each group's turned mask M and kernel K, both (groups, points).

    With S the template, K is MS for NCC and S for CC. What `kernel_and_weights` does before the sums is
    done after them, so that one pass takes them all:

        for the group:    Σ M,  Σ K,  Σ KS
        for each member:  Σ KT, Σ MT, Σ MT²
    """
    stretch = under[0].shape[2]
    while stretch > STRETCH and stretch % 2 == 0:
        stretch //= 2
    shape = len(masks), -1, stretch
    kernels, masks, *under = (values.reshape(shape) for values in (kernels, masks, *under))
    templates = kernels / jnp.maximum(masks, TINY_MASK) if normalised else kernels
    terms = [masks, kernels, kernels * templates, *(kernels * values for values in under)]
    if normalised:
        terms += [masks * values for values in under] + [masks * values * values for values in under]
    zeros = [np.zeros((), masks.dtype)] * len(terms)
    stretches = jax.lax.reduce(terms, zeros, lambda a, b: list(map(jax.lax.add, a, b)), (2,))
    sums = jnp.stack(jax.lax.optimization_barrier(stretches), axis=1).sum(2)
    mean, mean_square, of_members = jnp.split(sums[:, 1:] / sums[:, :1], [1, 2], axis=1)
    if not normalised:
        return of_members * jax.lax.rsqrt(mean_square)
    product, map_mean, map_mean_square = jnp.split(of_members, 3, axis=1)
    spread = jnp.sqrt(jnp.maximum(mean_square - mean**2, 1e-30))
    return ncc((product - mean * map_mean) / spread, map_mean, map_mean_square)
