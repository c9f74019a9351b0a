"""True scores of chosen poses on the grid, by direct sums. They equal the `fft` engine's."""

from typing import NamedTuple

import jax
import numpy as np

from jaxfit.ops.sampling import PackedVolume, rotate_cubes, take
from jaxfit.ops.scores import kernel_and_weights, ncc
from jaxfit.ops.sizes import pad_to
from jaxfit.parallel import devices, sharding
from jaxfit.search.lowrank import exact_kernel
from jaxfit.search.lowrank.products import can_fuse
from jaxfit.search.problem import Problem, ball_offsets

GROUP = 8  # positions that share one turned template
FUSED_BATCH = 4096  # groups; about as many warps as a large GPU runs at once
LARGEST_BATCH = 1024  # groups that a device takes at a time without the fused kernel, if memory allows
LEAST_GPU_POINTS = 2**14  # smaller balls are padded to this on a GPU, and share one compiled program
FAR_OUTSIDE = 4  # radii from the centre along each axis: there the template has no weight in any rotation


class Groups(NamedTuple):
    """Poses, sorted into groups of `GROUP` that have the same rotation."""

    rotations: np.ndarray  # (groups, 3, 3)
    flat_positions: np.ndarray  # (groups, GROUP)
    slots: np.ndarray  # (poses,), where each pose lies in `flat_positions.ravel()`


def exact_scores(
    problem: Problem, rotations: np.ndarray, positions: np.ndarray, rotation_indices: np.ndarray
) -> np.ndarray:
    """The score of each pose, by sums over the whole ball of the turned template and the map.

    Poses that have the same rotation are scored in groups, so that the template is turned once a group.

    Args:
        problem: The template and the map.
        rotations: All the search's rotations, of shape (n, 3, 3).
        positions: For each pose, an index into the problem's positions.
        rotation_indices: For each pose, an index into `rotations`.
    """
    dtype = problem.filtered.density.values_zyx.dtype
    fused = dtype == np.float32 and can_fuse()
    groups = _group_by_rotation(problem, rotations, positions, rotation_indices)
    points_zyx, flat_offsets = _padded_ball(problem, dtype, fused=fused)
    (flat_map,) = problem.flat_maps()
    scores = sharding.map_items(
        exact_kernel.score_groups if fused else _score_groups,
        (problem.cube_volumes, points_zyx, flat_map, flat_offsets),
        (groups.rotations.astype(dtype), groups.flat_positions),
        batch_size=FUSED_BATCH if fused else _batch_size(len(flat_offsets), dtype),
        normalised=problem.template.normalised,
    )
    return scores.ravel()[groups.slots].astype(dtype, copy=False)


def _group_by_rotation(
    problem: Problem, rotations: np.ndarray, positions: np.ndarray, rotation_indices: np.ndarray
) -> Groups:
    """Sort the poses by rotation, and fill up each rotation's last group.

    For example, with groups of 2, poses a to e with the rotations 1, 0, 1, 1, 0 become (b, e), (a, c) and
    (d, spare). A spare slot holds the problem's first position, and its score is never read.
    """
    pose_counts = np.bincount(rotation_indices, minlength=len(rotations))
    group_counts = -(-pose_counts // GROUP)
    spare_counts = GROUP * group_counts - pose_counts
    spares_before = np.cumsum(spare_counts) - spare_counts

    # A pose's slot is its place in the sorted list, plus the spare slots of all earlier rotations.
    slots = np.empty(len(positions), np.intp)
    slots[_stable_order(rotation_indices)] = np.arange(len(positions)) + np.repeat(spares_before, pose_counts)
    flat_positions = np.full(GROUP * group_counts.sum(), problem.flat_positions[0])
    flat_positions[slots] = problem.flat_positions[positions]
    return Groups(np.repeat(rotations, group_counts, axis=0), flat_positions.reshape(-1, GROUP), slots)


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """`np.argsort(keys, kind="stable")` for keys of 32 bits, but several times as fast.

    Each key goes into the high half of a 64-bit integer and its index into the low half. A plain sort
    then orders both.
    """
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF


def _padded_ball(problem: Problem, dtype: np.dtype, *, fused: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ball's voxels as points (3, n) of the template, and as offsets (n,) into the flat map."""
    offsets_zyx = exact_kernel.offsets_in_bricks(problem.radius) if fused else ball_offsets(problem.radius)
    count = offsets_zyx.shape[1]
    size = devices.padded_size(count, on_gpu_at_least=LEAST_GPU_POINTS, multiple=exact_kernel.WARP)
    points_zyx = np.full((3, size), FAR_OUTSIDE * problem.radius, dtype)
    points_zyx[:, :count] = offsets_zyx
    return points_zyx, pad_to(problem.flat_offsets(offsets_zyx), size)


def _batch_size(point_count: int, dtype: np.dtype) -> int:
    """How many groups a device takes at a time. Each is allowed the map's values under all its members."""
    return devices.batch_size_for(GROUP * point_count * dtype.itemsize, LARGEST_BATCH * jax.device_count())


def _score_groups(
    shared: tuple[list[PackedVolume], jax.Array, jax.Array, jax.Array],
    groups: tuple[jax.Array, jax.Array],
    *,
    normalised: bool,
) -> jax.Array:
    """The scores (groups, GROUP) in plain XLA. `exact_kernel.score_groups` takes the same arguments."""
    cubes, points_zyx, flat_map, flat_offsets = shared
    rotations, flat_positions = groups
    filters = kernel_and_weights(*rotate_cubes(cubes, rotations, points_zyx), normalised=normalised)
    # The barrier keeps XLA from fusing the filters, which a group shares, into each member's sums.
    kernel, weights = (taps[:, None] for taps in jax.lax.optimization_barrier(filters))
    values = take(flat_map, flat_positions[..., None] + flat_offsets)  # (groups, GROUP, points)
    if not normalised:
        return (kernel * values).sum(-1)
    # One reduction of three sums reads the map once.
    terms, zero = (kernel * values, weights * values, weights * values**2), np.zeros((), values.dtype)
    return ncc(*jax.lax.reduce(terms, (zero,) * 3, lambda a, b: tuple(map(jax.lax.add, a, b)), (2,)))
