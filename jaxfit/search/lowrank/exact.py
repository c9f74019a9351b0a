"""True scores of chosen poses on the grid, by direct sums. They equal the `fft` engine's.

Turning the template costs far more than summing it with the map. So the template is turned once for each
leader among the rotations, and groups of poses share each reading of what was turned.
"""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.errors import is_out_of_memory
from jaxfit.ops.sampling import PackedVolume, pack_volume, take
from jaxfit.ops.scores import ncc
from jaxfit.ops.sizes import pad_to, round_down_to_power_of_two, round_up
from jaxfit.parallel import devices, sharding
from jaxfit.search.half_turns import SIGNS_XYZ
from jaxfit.search.lowrank import bricks, cells
from jaxfit.search.lowrank.clusters import MANY_ROTATIONS, clusters_of, leaders_of, orbits_of
from jaxfit.search.lowrank.groups import Groups, group_on_device, group_poses
from jaxfit.search.problem import Problem, ball_offsets

GPU_ROUND, CPU_ROUND = 16384, 2048  # groups that a device takes at a time
# Points of all the templates that are turned at a time: enough to fill a GPU, or what stays in a CPU's cache.
GPU_TURNED_POINTS, CPU_TURNED_POINTS = 2**27, 2**17
MOST_TURNED = 4096  # templates, so that a small job stays small
STEPS_PER_TURNING = 4  # the groups are summed in steps this much smaller, so that few of them are padding
LEAST_GPU_POINTS = 2**13  # smaller balls are padded to this on a GPU, and share one compiled program
LEAST_GPU_POSES = 2**16  # likewise for the poses that it sorts
POINTS_MULTIPLE = 32
BRICKS_FROM_RADIUS = 18  # voxels; in a smaller ball, the mask touches most of the bricks
GPU_PROBED_BRICKS, CPU_PROBED_BRICKS = 2**27, 2**22  # at a time, over all rotations; each takes a few bytes
TINY_MASK = 1e-20  # keeps 0 / 0 from a point outside the mask
FAR_OUTSIDE = 4  # radii from the centre along each axis: there the template has no weight in any rotation
STRETCH = 4096  # points that are summed at a time; a GPU sums longer stretches no faster


class _Task(NamedTuple):
    cubes: list[PackedVolume]  # the template and its mask
    template_mean: Any  # under the mask. It is subtracted before the sums, which keeps their rounding small.
    offsets_zyx: Any  # three arrays: the ball's points, or its bricks' corners; padded with some far outside
    strides_zyx: Any  # of the map
    flat_map: Any


def exact_scores(
    problem: Problem, rotations: np.ndarray, positions: np.ndarray, rotation_indices: np.ndarray
) -> np.ndarray:
    """The score of each pose, by sums over the turned template and the map.

    Args:
        problem: The template and the map.
        rotations: All the search's rotations, of shape (n, 3, 3).
        positions: For each pose, an index into the problem's positions.
        rotation_indices: For each pose, an index into `rotations`.
    """
    task, on_gpu = devices.kept(problem, "exact", lambda: _make_task(problem)), devices.on_gpu()
    leaders, flat_positions = leaders_of(rotations, task.flat_map.dtype), problem.flat_positions[positions]
    brick_count = _brick_count(problem, task, rotations) if _uses_bricks(problem) else None
    point_count = brick_count * bricks.VOXELS if brick_count else len(task.offsets_zyx[0])
    turned_points = GPU_TURNED_POINTS if on_gpu else CPU_TURNED_POINTS
    options: dict[str, Any] = {
        "turned_at_once": min(round_down_to_power_of_two(turned_points / point_count), MOST_TURNED),
        "brick_count": brick_count,
        "normalised": problem.template.normalised,
    }
    if on_gpu and jax.device_count() == 1 and len(rotations) >= MANY_ROTATIONS:
        try:
            return _scores_on_one_gpu(task, rotations, flat_positions, rotation_indices, options)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):  # otherwise the way below takes smaller batches
                raise
    groups, slots = group_poses(flat_positions, rotation_indices, orbits_of(rotations), leaders)
    batch_size = GPU_ROUND if on_gpu else CPU_ROUND
    return sharding.map_items(_score_groups, task, groups, batch_size=batch_size, **options).ravel()[slots]


def _scores_on_one_gpu(
    task: _Task,
    rotations: np.ndarray,
    flat_positions: np.ndarray,
    rotation_indices: np.ndarray,
    options: dict[str, Any],
) -> np.ndarray:
    """The groups never leave the device, since none has to be dealt out."""
    leaders, count = leaders_of(rotations, task.flat_map.dtype), len(flat_positions)
    tables = devices.resident(leaders, "grouping", lambda: (orbits_of(rotations), leaders.copy()))
    size = round_up(max(count, LEAST_GPU_POSES))
    poses = [pad_to(one.astype(np.int32, copy=False), size) for one in (flat_positions, rotation_indices)]
    group = devices.jitted(group_on_device, round_size=GPU_ROUND)
    rounds, slots, group_count = group(*poses, np.int32(count), *tables)
    slots.copy_to_host_async()
    score = devices.jitted(_score_groups, **options)
    scores = [score(task, groups) for groups in rounds[: -(-int(group_count) // GPU_ROUND)]]
    return np.concatenate(jax.device_get(scores)).take(np.asarray(slots)[:count])


def _uses_bricks(problem: Problem) -> bool:
    return BRICKS_FROM_RADIUS <= problem.radius <= bricks.LARGEST_RADIUS


def _make_task(problem: Problem) -> _Task:
    (flat_map,), (template, mask) = problem.flat_maps(), problem.cubes
    if _uses_bricks(problem):
        offsets_zyx = bricks.corners_in_ball(problem.radius)
        size, cube_voxels = round_up(offsets_zyx.shape[1], per_octave=4), 0
    else:
        offsets_zyx = ball_offsets(problem.radius)
        size = devices.padded_size(
            offsets_zyx.shape[1], on_gpu_at_least=LEAST_GPU_POINTS, multiple=POINTS_MULTIPLE
        )
        cube_voxels = 2 * size  # a cube has about twice the voxels of its ball, and so seldom adds a shape

    def padded_offsets() -> list[np.ndarray]:
        padding = (0, 0), (0, size - offsets_zyx.shape[1])
        return list(np.pad(offsets_zyx, padding, constant_values=FAR_OUTSIDE * problem.radius))

    return _Task(
        cubes=devices.replicate(
            [pack_volume(cube, at_least=cube_voxels) for cube in problem.cubes],
            from_bytes=sharding.SMALL_BYTES,
        ),
        template_mean=np.vdot(template, mask) / mask.sum(),
        offsets_zyx=devices.resident(offsets_zyx, size, padded_offsets),
        strides_zyx=problem.flat_offsets(np.eye(3, dtype=np.int32)),
        flat_map=flat_map,
    )


def _brick_count(problem: Problem, task: _Task, rotations: np.ndarray) -> int:
    """Room for the bricks that the mask touches in any of the rotations. They are counted once."""
    counts = devices.kept(rotations, "bricks", WeakKeyDictionary)
    if problem not in counts:
        leaders = clusters_of(rotations).rotations
        probed = GPU_PROBED_BRICKS if devices.on_gpu() else CPU_PROBED_BRICKS
        at_once = round_down_to_power_of_two(probed / len(task.offsets_zyx[0]))
        counts[problem] = int(
            devices.jitted(_most_bricks, at_once=at_once)(task.cubes, task.offsets_zyx, leaders)
        )
    return round_up(counts[problem], per_octave=8)


def _most_bricks(
    cubes: list[PackedVolume], corners_zyx: Any, rotations: jax.Array, *, at_once: int
) -> jax.Array:
    near_mask, side = bricks.cells_near_mask(cells.make_cells(*cubes)), cubes[0].shape_zyx[0]

    def count(rotation: jax.Array) -> jax.Array:
        return bricks.are_touched(near_mask, side, rotation[None], corners_zyx).sum(dtype=jnp.int32)

    return jax.lax.map(count, rotations.reshape(-1, 3, 3), batch_size=at_once).max()


def _score_groups(
    task: _Task, groups: Groups, *, turned_at_once: int, brick_count: int | None, normalised: bool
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
    starts = jnp.full(2 * capacity, count).at[ranks].min(jnp.arange(capacity, dtype=count.dtype))

    template_cells, side = cells.make_cells(*task.cubes), task.cubes[0].shape_zyx[0]
    near_mask = bricks.cells_near_mask(template_cells)

    def score_leaders(turning: jax.Array, scores: jax.Array) -> jax.Array:
        first_rank = turning * turned_at_once
        bounds = jax.lax.dynamic_slice_in_dim(starts, first_rank, turned_at_once + 1)
        rotations = groups.rotations.take(bounds[:-1], axis=0, mode="clip")
        offsets_zyx = [along[None] for along in task.offsets_zyx]
        if brick_count:
            touched = bricks.are_touched(near_mask, side, rotations, task.offsets_zyx)
            offsets_zyx = bricks.voxels_of(bricks.listed(touched, task.offsets_zyx, brick_count))
        templates, masks = cells.turned(template_cells, rotations, offsets_zyx)
        kernels = masks * (templates - task.template_mean) if normalised else templates
        flat_offsets = jnp.stack(_flat_offsets(task, offsets_zyx, 1 if groups.images is None else 4))
        # Without this, XLA would make them anew for each use.
        kernels, masks, flat_offsets = jax.lax.optimization_barrier((kernels, masks, flat_offsets))

        def score_step(number: jax.Array, scores: jax.Array) -> jax.Array:
            # Those past the end get a wrong template, and are scored again with the next leaders.
            own = bounds[0] + number * step + jnp.arange(step)
            members = jax.tree.map(lambda leaf: leaf.take(own, axis=0, mode="clip"), groups)
            rows = jnp.minimum(members.ranks - groups.ranks[0] - first_rank, turned_at_once - 1)
            under = _map_under(task.flat_map, members, flat_offsets, rows)
            found = _scores_of(_rows(kernels, rows), _rows(masks, rows), under, normalised=normalised)
            return scores.at[own].set(found, mode="drop", unique_indices=True)

        return jax.lax.fori_loop(0, (bounds[-1] - bounds[0] + step - 1) // step, score_step, scores)

    empty = jnp.zeros(groups.flat_positions.shape, task.flat_map.dtype)
    return jax.lax.fori_loop(0, ranks[-1] // turned_at_once + 1, score_leaders, empty)


def _flat_offsets(task: _Task, offsets_zyx: list[jax.Array], image_count: int) -> list[jax.Array]:
    """For each half turn h, where h·u lies in the flat map. Padding has no weight, and reads the centre."""
    is_in_ball = cells.are_in_ball(task.cubes[0], offsets_zyx)
    return [
        jnp.where(is_in_ball, sum(map(jnp.multiply, offsets_zyx, signs_xyz[::-1] * task.strides_zyx)), 0)
        for signs_xyz in SIGNS_XYZ[:image_count].astype(np.int32)
    ]


def _map_under(
    flat_map: jax.Array, groups: Groups, flat_offsets: jax.Array, rows: jax.Array
) -> list[jax.Array]:
    """For each member of the groups, T(p + h·u) at its position p and half turn h, as (groups, points).

    `flat_offsets` has the shape (images, leaders, points), or one row for all leaders.
    """
    _, leader_count, point_count = flat_offsets.shape
    table, rows = flat_offsets.reshape(-1, point_count), jnp.minimum(rows, leader_count - 1)
    if groups.images is None:
        of_members = [table if leader_count == 1 else _rows(table, rows)] * groups.flat_positions.shape[1]
    else:
        of_members = [
            _rows(table, image.astype(rows.dtype) * leader_count + rows) for image in groups.images.T
        ]
    return [
        take(flat_map, starts[:, None] + offsets)
        for starts, offsets in zip(groups.flat_positions.T, of_members, strict=True)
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
    group_count, point_count = masks.shape
    shape = group_count, -1, math.gcd(point_count, STRETCH) if point_count > STRETCH else point_count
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
