"""True scores of chosen poses on the grid, by direct sums. They equal the `fft` engine's."""

import jax
import numpy as np

from jaxfit import devices
from jaxfit.core.scores import kernel_and_weights, ncc
from jaxfit.core.sizes import pad_to
from jaxfit.core.trilinear import Volume, rotate_cubes, take
from jaxfit.search.problem import Problem, ball_offsets

GROUP = 8  # positions that share one turned template


def exact_scores(
    problem: Problem, rotations: np.ndarray, positions: np.ndarray, rotation_indices: np.ndarray
) -> np.ndarray:
    """The score of each (position, rotation) pair. Pairs that share a rotation share its turned template."""
    order = np.argsort(rotation_indices, kind="stable")
    distinct, starts, counts = np.unique(rotation_indices[order], return_index=True, return_counts=True)
    groups = -(-counts // GROUP)
    slots = np.repeat(GROUP * (np.cumsum(groups) - groups) - starts, counts) + np.arange(len(order))
    grouped = np.full(GROUP * groups.sum(), problem.flat_positions[0])
    grouped[slots] = problem.flat_positions[positions[order]]

    values = problem.level.density.values_zyx
    offsets = ball_offsets(problem.radius)
    size = devices.padded_size(offsets.shape[1], on_gpu_at_least=2**14)
    # Padding points lie far outside the template, where it has no weight.
    points = np.full((3, size), 4 * problem.radius, values.dtype)
    points[:, : offsets.shape[1]] = offsets
    found = devices.map_items(
        _score_groups,
        (problem.cube_volumes, points, problem.flat_box(values), pad_to(problem.flat_offsets(offsets), size)),
        (rotations[np.repeat(distinct, groups)].astype(values.dtype), grouped.reshape(-1, GROUP)),
        batch_size=devices.batch_size_for(size * values.itemsize * 8, 1024 * jax.device_count()),
        normalised=problem.template.normalised,
    )
    scores = np.empty(len(order), values.dtype)
    scores[order] = found.ravel()[slots]
    return scores


def _score_groups(
    shared: tuple[list[Volume], jax.Array, jax.Array, jax.Array],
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
