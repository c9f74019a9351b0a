"""True scores of chosen poses on the grid, by direct sums. They equal the `fft` engine's.

Turning the template costs far more than summing it with the map. So it is turned once for each orbit of
half_turns.py that has poses, and *groups* of those poses share each reading of what was turned.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.errors import is_out_of_memory
from jaxfit.keeping import kept
from jaxfit.ops.arrays import EitherArray, namespace_of, pad_to, round_down_to_power_of_two, round_up
from jaxfit.ops.sampling import PackedVolume, pack_volume, take
from jaxfit.ops.scores import ncc
from jaxfit.runtime import devices, sharding
from jaxfit.search.half_turns import SIGNS_XYZ
from jaxfit.search.lowrank import turning
from jaxfit.search.lowrank.products import FEW_ROTATIONS, clusters_of, orbits_of
from jaxfit.search.problem import Problem, ball_offsets

GROUP = 8  # poses; for more, XLA would not keep all their sums in registers
LEAST_GPU_POSES = 2**17  # fewer are padded to this, and so share their programs
GPU_ROUND, CPU_ROUND = 16384, 2048  # groups that a device takes at a time
# Points of all the templates that are turned at a time: enough to fill a GPU, or what stays in a CPU's cache.
GPU_TURNED_POINTS, CPU_TURNED_POINTS = 2**27, 2**17
MOST_TURNED = 4096  # templates, so that a small job stays small
LEAST_GPU_POINTS = 2**13  # smaller balls are padded to this on a GPU, and share one compiled program
POINTS_MULTIPLE = 32
BRICKS_FROM_RADIUS = 18  # voxels; in a smaller ball, the mask touches most of the bricks
GPU_PROBED_BRICKS, CPU_PROBED_BRICKS = 2**27, 2**22  # at a time, over all rotations; each takes a few bytes
FAR_OUTSIDE = 4  # radii from the centre along each axis: there the template has no weight in any rotation
STEPS_PER_TURNING = 4  # the groups are summed in steps this much smaller, so that few of them are padding
TINY_MASK = 1e-20  # keeps 0 / 0 from a point outside the mask
STRETCH = 4096  # the most points that are summed at a time; a GPU sums longer stretches no faster


class Operands(NamedTuple):
    """The template and the map, as the direct sums read them."""

    cubes: list[PackedVolume]  # the template and its mask
    template_mean: float  # under the mask; subtracted before the sums, which keeps their rounding small
    offsets_zyx: list[jax.Array]  # of the ball's points or its bricks' corners; padded with some far outside
    strides_zyx: np.ndarray  # of the map
    flat_map: jax.Array


class GridPoses(NamedTuple):
    flat_positions: EitherArray
    rotation_indices: EitherArray
    real_count: int  # any further poses are padding


class OrbitTables(NamedTuple):
    """What grouping needs of `Orbits`."""

    orbit_of: EitherArray  # (rotations,)
    image_of: EitherArray | None  # (rotations,); None if each rotation is an orbit by itself
    representatives: EitherArray  # (orbits, 3, 3)


class Groups(NamedTuple):
    """The rotations of a group's poses all lie in one orbit."""

    numbers: jax.Array  # (groups,): 0, 1, 2, ..., by which a device tells its groups from their padding
    turns: jax.Array  # (groups,): how many different orbits come before its own
    rotations: jax.Array  # (groups, 3, 3): the orbit's representative
    flat_positions: jax.Array  # (groups, GROUP)
    images: jax.Array | None  # (groups, GROUP): each pose's half turn, if the orbits have any


class ExactScorer:
    """Scores poses of a problem, whose rotations are among `rotations` (n, 3, 3)."""

    def __init__(self, problem: Problem, rotations: np.ndarray) -> None:
        self.problem, self.operands = problem, _operands(problem)
        self.orbits = orbit_tables(rotations, problem.dtype)
        brick_count = _brick_count(self.operands, rotations) if uses_bricks(problem) else None
        points = brick_count * turning.BRICK_VOXELS if brick_count else len(self.operands.offsets_zyx[0])
        turned_points = GPU_TURNED_POINTS if devices.on_gpu() else CPU_TURNED_POINTS
        self.options = {
            "turned_at_once": min(round_down_to_power_of_two(turned_points / points), MOST_TURNED),
            "brick_count": brick_count,
            "normalised": problem.template.normalised,
        }

    def __call__(self, positions: np.ndarray | slice, rotation_indices: np.ndarray) -> np.ndarray:
        """The score of each pose: one of the problem's positions, with one of the rotations."""
        poses = GridPoses(self.problem.flat_positions[positions], rotation_indices, len(rotation_indices))
        if devices.on_gpu() and jax.device_count() == 1:
            try:
                return self._all_at_once(poses)
            except jax.errors.JaxRuntimeError as error:
                if not is_out_of_memory(error):  # otherwise the rounds are halved until they fit
                    raise
        return self._in_rounds(poses)

    def _in_rounds(self, poses: GridPoses) -> np.ndarray:
        """NumPy groups the poses, sooner than a CPU would compile that, and all devices share the groups."""
        groups, slots = group_poses(poses, self.orbits)
        real = jax.tree.map(lambda leaf: leaf[: groups.numbers[-1] + 1], groups)
        batch_size = GPU_ROUND if devices.on_gpu() else CPU_ROUND
        scores = sharding.map_items(score_groups, self.operands, real, batch_size=batch_size, **self.options)
        return scores.ravel()[slots]

    def _all_at_once(self, poses: GridPoses) -> np.ndarray:
        """A GPU sorts far sooner than its host. All calls are padded alike, and so share one program."""

        def padded(table: np.ndarray) -> np.ndarray:
            return pad_to(table, round_up(max(len(table), FEW_ROTATIONS)))

        orbits = devices.resident(
            self.orbits.representatives, "padded", lambda: jax.tree.map(padded, self.orbits)
        )
        size = round_up(max(poses.real_count, self.problem.position_count, LEAST_GPU_POSES), per_octave=1)
        flat_positions, indices = (pad_to(np.asarray(array, np.int32), size) for array in poses[:2])
        score = devices.jitted(_group_and_score, **self.options)
        scores = score(self.operands, GridPoses(flat_positions, indices, poses.real_count), orbits)
        return np.array(scores)[: poses.real_count]


def uses_bricks(problem: Problem) -> bool:
    return BRICKS_FROM_RADIUS <= problem.radius <= turning.LARGEST_RADIUS


def _operands(problem: Problem) -> Operands:
    (flat_map,), (template, mask) = problem.flat_maps(), problem.cubes
    if uses_bricks(problem):
        offsets_zyx = turning.bricks_in_ball(problem.radius)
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

    return Operands(
        cubes=devices.replicate(
            [pack_volume(cube, at_least=cube_voxels) for cube in problem.cubes],
            from_bytes=sharding.SMALL_BYTES,
        ),
        template_mean=np.vdot(template, mask) / mask.sum(),
        offsets_zyx=devices.resident(offsets_zyx, size, padded_offsets),
        strides_zyx=problem.flat_strides_zyx,
        flat_map=flat_map,
    )


def _brick_count(operands: Operands, rotations: np.ndarray) -> int:
    """Room for the bricks that the mask touches in any of the rotations."""
    probed = GPU_PROBED_BRICKS if devices.on_gpu() else CPU_PROBED_BRICKS
    at_once = round_down_to_power_of_two(probed / len(operands.offsets_zyx[0]))
    count = devices.jitted(most_bricks, at_once=at_once)
    most = count(operands.cubes, operands.offsets_zyx, clusters_of(rotations).rotations)
    return round_up(int(most), per_octave=8)


def orbit_tables(rotations: np.ndarray, dtype: np.dtype) -> OrbitTables:
    """They are kept for as long as the rotations."""

    def make() -> OrbitTables:
        indices, orbit_of, image_of = orbits_of(rotations)
        representatives = rotations[indices[0]].astype(dtype)
        return OrbitTables(orbit_of, image_of if len(indices) > 1 else None, representatives)

    return kept(rotations, ("orbit tables", dtype), make)


def group_poses(poses: GridPoses, orbits: OrbitTables) -> tuple[Groups, EitherArray]:
    """The groups, and the slot that each pose has among them; by NumPy or by JAX.

    For example, with groups of 2, poses a to e in the orbits 1, 0, 1, 1, 0 become (b, e), (a, c) and
    (d, spare). A spare slot holds some other pose, and its score is never read. There is room for the groups
    of any poses, and copies of the last group fill it up.
    """
    xp, size, beyond = namespace_of(poses, orbits), len(poses.flat_positions), len(orbits.representatives)
    capacity = size // GROUP + min(size, beyond)
    places = xp.arange(size, dtype=np.int32)
    keys = xp.where(places < poses.real_count, orbits.orbit_of[poses.rotation_indices], beyond)
    order = xp.argsort(keys.astype(np.min_scalar_type(beyond)), stable=True)  # short keys get a radix sort
    keys = keys[order]

    # Going down the sorted poses, a group begins with each new orbit, and after every GROUP of its poses.
    running_maximum = np.maximum.accumulate if xp is np else jax.lax.cummax
    is_new = xp.diff(keys, prepend=-1) > 0
    members = (places - running_maximum(xp.where(is_new, places, 0))) % GROUP
    numbers, turns = (xp.cumsum(flags, dtype=np.int32) - 1 for flags in (members == 0, is_new))
    sorted_slots = xp.where(keys < beyond, numbers * GROUP + members, capacity * GROUP)
    kept = xp.minimum(xp.arange(capacity, dtype=np.int32), numbers[poses.real_count - 1])

    # For each slot its place among the sorted poses; and the pose that is there.
    sorted_places = _scattered(places, sorted_slots, capacity * GROUP).reshape(capacity, GROUP)[kept]
    firsts, held = sorted_places[:, 0], order[sorted_places]
    groups = Groups(
        numbers=kept,
        turns=turns[firsts],
        rotations=orbits.representatives[keys[firsts]],
        flat_positions=poses.flat_positions[held],
        images=None if orbits.image_of is None else orbits.image_of[poses.rotation_indices[held]],
    )
    return groups, _scattered(sorted_slots, order, size)


def _scattered(values: EitherArray, places: EitherArray, size: int) -> EitherArray:
    """Zeros, with the values put in their places. Only padding, which JAX drops, may lie beyond the end."""
    if isinstance(values, np.ndarray):
        filled = np.zeros(size, values.dtype)
        filled[places] = values
        return filled
    return jnp.zeros(size, values.dtype).at[places].set(values, mode="drop")


# The rest is traced.


def _group_and_score(
    operands: Operands,
    poses: GridPoses,
    orbits: OrbitTables,
    *,
    turned_at_once: int,
    brick_count: int | None,
    normalised: bool,
) -> jax.Array:
    groups, slots = jax.lax.optimization_barrier(group_poses(poses, orbits))
    scores = score_groups(
        operands, groups, turned_at_once=turned_at_once, brick_count=brick_count, normalised=normalised
    )
    return scores.take(slots, mode="clip")


def most_bricks(
    cubes: list[PackedVolume], corners_zyx: list[jax.Array], rotations: jax.Array, *, at_once: int
) -> jax.Array:
    near_mask, side = turning.cells_near_mask(turning.make_cells(*cubes)), cubes[0].shape_zyx[0]

    def count(rotation: jax.Array) -> jax.Array:
        return turning.are_touched(near_mask, side, rotation[None], corners_zyx).sum(dtype=jnp.int32)

    return jax.lax.map(count, rotations.reshape(-1, 3, 3), batch_size=at_once).max()


def score_groups(
    operands: Operands, groups: Groups, *, turned_at_once: int, brick_count: int | None, normalised: bool
) -> jax.Array:
    """On one device, the scores (groups, GROUP).

    The outer loop turns the template for the next `turned_at_once` orbits. The inner one sums the groups
    of those orbits, however many they are.
    """
    capacity, turns = len(groups.turns), groups.turns - groups.turns[0]
    turned_at_once = min(turned_at_once, capacity)
    step = max(1, turned_at_once // STEPS_PER_TURNING)
    # For each turn, its first group; after the last turn, the end of the groups that are no padding.
    count = groups.numbers[-1] - groups.numbers[0] + 1
    firsts = jnp.where(jnp.diff(turns, prepend=-1) > 0, turns, 2 * capacity)
    starts = (
        jnp.full(2 * capacity, count).at[firsts].set(jnp.arange(capacity, dtype=count.dtype), mode="drop")
    )

    template_cells, side = turning.make_cells(*operands.cubes), operands.cubes[0].shape_zyx[0]
    near_mask = turning.cells_near_mask(template_cells)

    def score_orbits(batch: jax.Array, scores: jax.Array) -> jax.Array:
        first_turn = batch * turned_at_once
        bounds = jax.lax.dynamic_slice_in_dim(starts, first_turn, turned_at_once + 1)
        rotations = groups.rotations.take(bounds[:-1], axis=0, mode="clip")
        offsets_zyx = corners_zyx = [along[None] for along in operands.offsets_zyx]
        if brick_count:
            touched = turning.are_touched(near_mask, side, rotations, operands.offsets_zyx)
            lists = jax.lax.optimization_barrier(
                turning.listed_bricks(touched, operands.offsets_zyx, brick_count)
            )
            offsets_zyx, corners_zyx = turning.voxels_of(lists), turning.corners_of(lists)
        templates, masks = turning.turned(template_cells, rotations, offsets_zyx)
        kernels = masks * (templates - operands.template_mean) if normalised else templates
        flat_offsets = jnp.stack(_flat_offsets(operands, corners_zyx, 1 if groups.images is None else 4))
        # Without this, XLA would make them anew for each use.
        kernels, masks, flat_offsets = jax.lax.optimization_barrier((kernels, masks, flat_offsets))

        def score_step(number: jax.Array, scores: jax.Array) -> jax.Array:
            # Those past the end get a wrong template, and are scored again with the next orbits.
            own = bounds[0] + number * step + jnp.arange(step)
            members = jax.tree.map(lambda leaf: leaf.take(own, axis=0, mode="clip"), groups)
            rows = jnp.minimum(members.turns - groups.turns[0] - first_turn, turned_at_once - 1)
            under = _map_under(operands, members, flat_offsets, rows, in_bricks=bool(brick_count))
            found = _scores_of(_rows(kernels, rows), _rows(masks, rows), under, normalised=normalised)
            return scores.at[own].set(found, mode="drop", unique_indices=True)

        return jax.lax.fori_loop(0, (bounds[-1] - bounds[0] + step - 1) // step, score_step, scores)

    empty = jnp.zeros(groups.flat_positions.shape, operands.flat_map.dtype)
    return jax.lax.fori_loop(0, turns[-1] // turned_at_once + 1, score_orbits, empty)


def _flat_offsets(operands: Operands, offsets_zyx: list[jax.Array], image_count: int) -> list[jax.Array]:
    """For each half turn h, where h·u lies in the flat map. Padding has no weight, and reads the centre."""
    is_real = abs(offsets_zyx[0]) < operands.cubes[0].shape_zyx[0] // 2
    return [
        jnp.where(is_real, sum(map(jnp.multiply, offsets_zyx, signs_xyz[::-1] * operands.strides_zyx)), 0)
        for signs_xyz in SIGNS_XYZ[:image_count].astype(np.int32)
    ]


def _map_under(
    operands: Operands, groups: Groups, flat_offsets: jax.Array, rows: jax.Array, *, in_bricks: bool
) -> list[jax.Array]:
    """For each member of the groups, T(p + h·u) at its position p and half turn h.

    `flat_offsets` has the shape (images, 1, points), and each result (groups, 1, points). In bricks it holds
    only their corners, as (images, orbits, bricks), and each result is (groups, rows of a brick, points).
    """
    _, orbit_count, point_count = flat_offsets.shape
    table, rows = flat_offsets.reshape(-1, point_count), jnp.minimum(rows, orbit_count - 1)
    if groups.images is None:
        of_members = [table if orbit_count == 1 else _rows(table, rows)] * groups.flat_positions.shape[1]
    else:
        of_members = [
            _rows(table, image.astype(rows.dtype) * orbit_count + rows) for image in groups.images.T
        ]
    starts = groups.flat_positions.T[..., None, None]
    if not in_bricks:
        return [take(operands.flat_map, a + b[:, None]) for a, b in zip(starts, of_members, strict=True)]
    images = jnp.zeros_like(groups.flat_positions) if groups.images is None else groups.images
    steps_zyx = (SIGNS_XYZ[:, ::-1].astype(np.int32) * operands.strides_zyx)[images.T]
    row_starts = starts + (steps_zyx[..., None] * turning.ROWS_ZYX).sum(2, dtype=np.int32)[..., None]
    row_starts, x_steps = jax.lax.optimization_barrier((row_starts, steps_zyx[..., 2, None, None]))
    along_x = jnp.arange(point_count * turning.RUN, dtype=np.int32) % turning.RUN
    return [
        take(operands.flat_map, start + jnp.repeat(corners, turning.RUN, axis=1)[:, None] + x_step * along_x)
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
