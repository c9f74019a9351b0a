"""True scores of chosen poses on the grid, by direct sums. They equal the `fft` engine's.

Turning the template costs far more than summing it with the map. So the template is turned once for each
leader among the rotations, and groups of poses share each reading of what was turned.
"""

from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxfit.errors import is_out_of_memory
from jaxfit.ops.sampling import pack_volume
from jaxfit.ops.sizes import pad_to, round_down_to_power_of_two, round_up
from jaxfit.parallel import devices, sharding
from jaxfit.search.lowrank import bricks
from jaxfit.search.lowrank.clusters import MANY_ROTATIONS, clusters_of, leaders_of, orbits_of
from jaxfit.search.lowrank.direct_sums import Task, most_bricks, score_groups
from jaxfit.search.lowrank.groups import group_on_device, group_poses
from jaxfit.search.problem import Problem, ball_offsets

GPU_ROUND, CPU_ROUND = 16384, 2048  # groups that a device takes at a time
# Points of all the templates that are turned at a time: enough to fill a GPU, or what stays in a CPU's cache.
GPU_TURNED_POINTS, CPU_TURNED_POINTS = 2**27, 2**17
MOST_TURNED = 4096  # templates, so that a small job stays small
LEAST_GPU_POINTS = 2**13  # smaller balls are padded to this on a GPU, and share one compiled program
LEAST_GPU_POSES = 2**16  # likewise for the poses that it sorts
POINTS_MULTIPLE = 32
BRICKS_FROM_RADIUS = 18  # voxels; in a smaller ball, the mask touches most of the bricks
GPU_PROBED_BRICKS, CPU_PROBED_BRICKS = 2**27, 2**22  # at a time, over all rotations; each takes a few bytes
FAR_OUTSIDE = 4  # radii from the centre along each axis: there the template has no weight in any rotation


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
    return sharding.map_items(score_groups, task, groups, batch_size=batch_size, **options).ravel()[slots]


def _scores_on_one_gpu(
    task: Task,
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
    score = devices.jitted(score_groups, **options)
    scores = [score(task, groups) for groups in rounds[: -(-int(group_count) // GPU_ROUND)]]
    return np.concatenate(jax.device_get(scores)).take(np.asarray(slots)[:count])


def _uses_bricks(problem: Problem) -> bool:
    return BRICKS_FROM_RADIUS <= problem.radius <= bricks.LARGEST_RADIUS


def _make_task(problem: Problem) -> Task:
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

    return Task(
        cubes=devices.replicate(
            [pack_volume(cube, at_least=cube_voxels) for cube in problem.cubes],
            from_bytes=sharding.SMALL_BYTES,
        ),
        template_mean=np.vdot(template, mask) / mask.sum(),
        offsets_zyx=devices.resident(offsets_zyx, size, padded_offsets),
        strides_zyx=problem.flat_offsets(np.eye(3, dtype=np.int32)),
        flat_map=flat_map,
    )


def _brick_count(problem: Problem, task: Task, rotations: np.ndarray) -> int:
    """Room for the bricks that the mask touches in any of the rotations. They are counted once."""
    counts = devices.kept(rotations, "bricks", WeakKeyDictionary)
    if problem not in counts:
        leaders = clusters_of(rotations).rotations
        probed = GPU_PROBED_BRICKS if devices.on_gpu() else CPU_PROBED_BRICKS
        at_once = round_down_to_power_of_two(probed / len(task.offsets_zyx[0]))
        counts[problem] = int(
            devices.jitted(most_bricks, at_once=at_once)(task.cubes, task.offsets_zyx, leaders)
        )
    return round_up(counts[problem], per_octave=8)
