"""True scores of chosen poses on the grid, by direct sums. They equal the `fft` engine's."""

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


def exact_scores(
    problem: Problem, rotations: np.ndarray, positions: np.ndarray, rotation_indices: np.ndarray
) -> np.ndarray:
    """The score of each (position, rotation) pair. Pairs that share a rotation share its turned template."""
    # One sort of packed pairs is several times as fast as a stable argsort.
    order = np.sort(rotation_indices.astype(np.int64) << 32 | np.arange(len(positions))) & 0xFFFFFFFF
    counts = np.bincount(rotation_indices, minlength=len(rotations))
    groups = -(-counts // GROUP)
    room = GROUP * groups - counts
    slots = np.repeat(np.cumsum(room) - room, counts) + np.arange(len(order))
    grouped = np.full(GROUP * groups.sum(), problem.flat_positions[0])
    grouped[slots] = problem.flat_positions[positions[order]]

    dtype = problem.filtered.density.values_zyx.dtype
    fused = dtype == np.float32 and can_fuse()
    offsets = exact_kernel.offsets_in_bricks(problem.radius) if fused else ball_offsets(problem.radius)
    size = devices.padded_size(offsets.shape[1], on_gpu_at_least=2**14, multiple=exact_kernel.WARP)
    # Padding points lie far outside the template, where it has no weight.
    points = np.full((3, size), 4 * problem.radius, dtype)
    points[:, : offsets.shape[1]] = offsets
    batch_size = (
        FUSED_BATCH if fused else devices.batch_size_for(size * dtype.itemsize * 8, 1024 * jax.device_count())
    )
    found = sharding.map_items(
        exact_kernel.score_groups if fused else _score_groups,
        (problem.cube_volumes, points, *problem.flat_maps(), pad_to(problem.flat_offsets(offsets), size)),
        (np.repeat(rotations, groups, axis=0).astype(dtype), grouped.reshape(-1, GROUP)),
        batch_size=batch_size,
        normalised=problem.template.normalised,
    )
    scores = np.empty(len(order), dtype)
    scores[order] = found.ravel()[slots]
    return scores


def _score_groups(
    shared: tuple[list[PackedVolume], jax.Array, jax.Array, jax.Array],
    groups: tuple[jax.Array, jax.Array],
    *,
    normalised: bool,
) -> jax.Array:
    cubes, points_zyx, flat_map, flat_offsets = shared
    rotations, flat_positions = groups
    filters = kernel_and_weights(*rotate_cubes(cubes, rotations, points_zyx), normalised=normalised)
    kernel, weights = (taps[:, None] for taps in jax.lax.optimization_barrier(filters))
    values = take(flat_map, flat_positions[..., None] + flat_offsets)
    if not normalised:
        return (kernel * values).sum(-1)
    # One reduction of three sums reads the map once.
    terms, zero = (kernel * values, weights * values, weights * values**2), np.zeros((), values.dtype)
    return ncc(*jax.lax.reduce(terms, (zero,) * 3, lambda a, b: tuple(map(jax.lax.add, a, b)), (2,)))
