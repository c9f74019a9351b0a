"""True scores of chosen poses on the grid, by direct sums. They equal the `fft` engine's.

Turning the template costs far more than summing it with the map. So the poses are sorted by rotation, the
template is turned once for each rotation, and groups of poses share each reading of what was turned.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sampling import PackedVolume, pack_volume, take
from jaxfit.ops.scores import ncc
from jaxfit.ops.sizes import pad_to, round_down_to_power_of_two
from jaxfit.parallel import devices, sharding
from jaxfit.search.lowrank import cells
from jaxfit.search.problem import Problem, ball_offsets

GROUP = 8  # poses; for more, XLA would not keep all their sums in registers
GPU_ROUND, CPU_ROUND = 16384, 2048  # groups that a device takes at a time
# Points of all the templates that are turned at a time: enough to fill a GPU, or what stays in a CPU's cache.
GPU_TURNED_POINTS, CPU_TURNED_POINTS = 2**27, 2**17
MOST_TURNED = 4096  # templates, so that a small job stays small
STEPS_PER_TURNING = 4  # the groups are summed in steps this much smaller, so that few of them are padding
LEAST_GPU_POINTS = 2**13  # smaller balls are padded to this on a GPU, and share one compiled program
POINTS_MULTIPLE = 32
TINY_MASK = 1e-20  # keeps 0 / 0 from a point outside the mask
FAR_OUTSIDE = 4  # radii from the centre along each axis: there the template has no weight in any rotation


class _Task(NamedTuple):
    cubes: list[PackedVolume]  # the template and its mask
    template_mean: Any  # under the mask. It is subtracted before the sums, which keeps their rounding small.
    points_zyx: Any  # of the ball: three arrays (points,)
    flat_offsets: Any  # (points,): the same points in the map
    flat_map: Any


class _Groups(NamedTuple):
    """Poses, sorted by rotation into groups of `GROUP` that have the same one."""

    numbers: Any  # (groups,): 0, 1, 2, ..., by which a device tells its groups from the copies that pad them
    ranks: Any  # (groups,): how many different rotations come before its own
    rotations: Any  # (groups, 3, 3)
    flat_positions: Any  # (groups, GROUP)


def exact_scores(
    problem: Problem, rotations: np.ndarray, positions: np.ndarray, rotation_indices: np.ndarray
) -> np.ndarray:
    """The score of each pose, by sums over the whole ball of the turned template and the map.

    Args:
        problem: The template and the map.
        rotations: All the search's rotations, of shape (n, 3, 3).
        positions: For each pose, an index into the problem's positions.
        rotation_indices: For each pose, an index into `rotations`.
    """
    task = devices.resident(problem, "exact", lambda: _make_task(problem))
    dtype, on_gpu = task.flat_map.dtype, devices.on_gpu()
    groups, slots = _group_by_rotation(problem.flat_positions[positions], rotations, rotation_indices, dtype)
    turned_points = GPU_TURNED_POINTS if on_gpu else CPU_TURNED_POINTS
    scores = sharding.map_items(
        _score_groups,
        task,
        groups,
        batch_size=GPU_ROUND if on_gpu else CPU_ROUND,
        turned_at_once=min(round_down_to_power_of_two(turned_points / len(task.flat_offsets)), MOST_TURNED),
        normalised=problem.template.normalised,
    )
    return scores.ravel()[slots]


def _make_task(problem: Problem) -> _Task:
    (flat_map,), (template, mask) = problem.flat_maps(), problem.cubes
    offsets_zyx = ball_offsets(problem.radius)
    count = offsets_zyx.shape[1]
    size = devices.padded_size(count, on_gpu_at_least=LEAST_GPU_POINTS, multiple=POINTS_MULTIPLE)

    def padded_points() -> list[np.ndarray]:
        padded = np.pad(
            offsets_zyx, ((0, 0), (0, size - count)), constant_values=FAR_OUTSIDE * problem.radius
        )
        return list(padded.astype(flat_map.dtype))

    return _Task(
        # A cube has about twice the voxels of its ball. So padded, it seldom adds a shape to compile.
        cubes=[pack_volume(cube, at_least=2 * size) for cube in problem.cubes],
        template_mean=np.vdot(template, mask) / mask.sum(),
        points_zyx=devices.resident(offsets_zyx, (size, flat_map.dtype), padded_points),
        flat_offsets=pad_to(problem.flat_offsets(offsets_zyx), size),
        flat_map=flat_map,
    )


def _group_by_rotation(
    flat_positions: np.ndarray, rotations: np.ndarray, rotation_indices: np.ndarray, dtype: np.dtype
) -> tuple[_Groups, np.ndarray]:
    """The groups, and the slot that each pose has among them.

    For example, with groups of 2, poses a to e with the rotations 1, 0, 1, 1, 0 become (b, e), (a, c) and
    (d, spare). A spare slot holds the first position, and its score is never read.
    """
    pose_counts = np.bincount(rotation_indices)
    used = np.flatnonzero(pose_counts)
    pose_counts = pose_counts[used]
    group_counts = -(-pose_counts // GROUP)
    spare_counts = GROUP * group_counts - pose_counts
    spares_before = np.cumsum(spare_counts) - spare_counts

    # A pose's slot is its place in the sorted list, plus the spare slots of all earlier rotations.
    slots = np.empty(len(flat_positions), np.intp)
    slots[_stable_order(rotation_indices)] = np.arange(len(slots)) + np.repeat(spares_before, pose_counts)
    in_slots = np.full(GROUP * group_counts.sum(), flat_positions[0])
    in_slots[slots] = flat_positions
    ranks = np.repeat(np.arange(len(used), dtype=np.int32), group_counts)
    turns = rotations.take(used[ranks], axis=0).astype(dtype)
    return _Groups(np.arange(len(ranks), dtype=np.int32), ranks, turns, in_slots.reshape(-1, GROUP)), slots


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """`np.argsort(keys, kind="stable")` for keys of 32 bits, but several times as fast.

    Each key goes into the high half of a 64-bit integer and its index into the low half. A plain sort
    then orders both.
    """
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF


def _score_groups(task: _Task, groups: _Groups, *, turned_at_once: int, normalised: bool) -> jax.Array:
    """On one device, the scores (groups, GROUP).

    The outer loop turns the template for the next `turned_at_once` rotations. The inner one sums the groups
    that have those rotations, however many they are.
    """
    capacity, ranks = len(groups.ranks), groups.ranks - groups.ranks[0]
    turned_at_once = min(turned_at_once, capacity)
    step = max(1, turned_at_once // STEPS_PER_TURNING)
    # For each rank, its first group; after the last rank, the end of the groups that are no padding.
    count = groups.numbers[-1] - groups.numbers[0] + 1
    starts = jnp.full(2 * capacity, count).at[ranks].min(jnp.arange(capacity, dtype=count.dtype))

    template_cells = cells.make_cells(*task.cubes)

    def score_rotations(turning: jax.Array, scores: jax.Array) -> jax.Array:
        first_rank = turning * turned_at_once
        bounds = jax.lax.dynamic_slice_in_dim(starts, first_rank, turned_at_once + 1)
        rotations = groups.rotations.take(bounds[:-1], axis=0, mode="clip")
        templates, masks = cells.turned(template_cells, rotations, task.points_zyx)
        kernels = masks * (templates - task.template_mean) if normalised else templates
        kernels, masks = jax.lax.optimization_barrier((kernels, masks))  # or XLA interpolates for each use

        def score_step(number: jax.Array, scores: jax.Array) -> jax.Array:
            # Those past the end get a wrong template, and are scored again with the next rotations.
            own = bounds[0] + number * step + jnp.arange(step)
            rows = jnp.minimum(ranks.take(own, mode="clip") - first_rank, turned_at_once - 1)
            positions = groups.flat_positions.take(own, axis=0, mode="clip")
            found = _scores_of(task, kernels[rows], masks[rows], positions, normalised=normalised)
            return scores.at[own].set(found, mode="drop", unique_indices=True)

        return jax.lax.fori_loop(0, (bounds[-1] - bounds[0] + step - 1) // step, score_step, scores)

    empty = jnp.zeros(groups.flat_positions.shape, task.flat_map.dtype)
    return jax.lax.fori_loop(0, ranks[-1] // turned_at_once + 1, score_rotations, empty)


def _scores_of(
    task: _Task, kernels: jax.Array, masks: jax.Array, flat_positions: jax.Array, *, normalised: bool
) -> jax.Array:
    """The scores (groups, GROUP), from each group's turned mask M and kernel K, both (groups, points).

    With S the template, K is MS for NCC and S for CC. What `kernel_and_weights` does before the sums is
    done after them, so that one pass takes them all:

        for the group:    Σ M,  Σ K,  Σ KS
        for each member:  Σ KT, Σ MT, Σ MT²
    """
    templates = kernels / jnp.maximum(masks, TINY_MASK) if normalised else kernels
    under = [take(task.flat_map, starts[:, None] + task.flat_offsets) for starts in flat_positions.T]
    terms = [masks, kernels, kernels * templates, *(kernels * values for values in under)]
    if normalised:
        terms += [masks * values for values in under] + [masks * values * values for values in under]
    zeros = [np.zeros((), masks.dtype)] * len(terms)
    total, *sums = jax.lax.reduce(terms, zeros, lambda a, b: list(map(jax.lax.add, a, b)), (1,))
    mean, mean_square, of_members = jnp.split(jnp.stack(sums, axis=1) / total[:, None], [1, 2], axis=1)
    if not normalised:
        return of_members * jax.lax.rsqrt(mean_square)
    product, map_mean, map_mean_square = jnp.split(of_members, 3, axis=1)
    spread = jnp.sqrt(jnp.maximum(mean_square - mean**2, 1e-30))
    return ncc((product - mean * map_mean) / spread, map_mean, map_mean_square)
