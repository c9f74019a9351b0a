"""Many poses of rigid bodies, each refined by itself against the map: the candidates of a search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfit import cores
from jaxfit.keeping import kept
from jaxfit.maps.packing import PackedMap, stacked
from jaxfit.maps.target import Target
from jaxfit.maps.template import FINE_POINTS, Footprint, make_footprints, score_pose
from jaxfit.models.body import Body, Poses
from jaxfit.ops.arrays import pad_to
from jaxfit.ops.sampling import sample_with_slopes
from jaxfit.ops.scores import PAPER_SCORES, Score, kernel_and_weights, ncc
from jaxfit.ops.so3 import apply_matrix, made_orthogonal
from jaxfit.refine.moves import RigidPoses, Table, about_centres
from jaxfit.refine.optimise import Term, minimise, peak_ascent, with_slopes
from jaxfit.runtime import devices, sharding, workers
from jaxfit.settings import Settings, require_positive

RESOLUTION_RATIO = 2.0  # a pose refined at one resolution is within reach of the peak at half of it
CHUNK = 2048  # points that are read at a time, so that the work stays in a CPU's cache
GROUP = 8  # poses whose chunks stay there together
GPU_POSES = 320  # of one body, on all GPUs together: the default's candidates and background fit in one round
CPU_POSES = 32  # likewise in one round on few cores; the usual numbers of candidates are multiples of it
BODIES = 64  # of a library, likewise; so many poses make each kernel last longer than its launch
STACKED_POINTS = (CHUNK, FINE_POINTS // 2, FINE_POINTS)  # a domain's footprint seldom needs the last


class Stage(NamedTuple):
    """What is spent on each pose at each level of resolution."""

    points: int  # of the footprint; a multiple of `CHUNK`
    steps: int


SCORE_ONLY = Stage(FINE_POINTS, steps=0)
FINEST = slice(-1, None)  # of a ladder's levels


def ladder(coarsest: float, finest: float) -> list[float]:
    """Resolutions in equal ratios of at most 2. A blurred map draws a model in from further away.

    Args:
        coarsest: The first, in Å. If it is no coarser than `finest`, that is the only one.
        finest: The last, in Å: the map's own.
    """
    coarsest = require_positive("the coarsest resolution", coarsest, "Å")
    finest = require_positive("the finest resolution", finest, "Å")
    steps = max(0, int(np.ceil(np.log(coarsest / finest) / np.log(RESOLUTION_RATIO) - 1e-6)))
    return [*np.geomspace(coarsest, finest, steps + 1)[:-1].tolist(), float(finest)]


@dataclass(frozen=True, eq=False)
class Ladder:
    """One body in one map, made ready at each of several resolutions."""

    target: Target
    body: Body
    resolutions: Sequence[float]  # Å, the map's own last
    settings: Settings

    def descend(
        self,
        poses: Poses,
        stage: Stage,
        levels: slice = slice(None),
        *,
        carry: Callable[[int, Poses], Poses] = lambda _, poses: poses,
    ) -> Poses:
        """The poses, refined at each level in turn. `carry(level, poses)` chooses those that go on."""
        for level in range(len(self.resolutions))[levels]:
            resolution = self.resolutions[level]
            density = self.target.packed(resolution, self.settings)
            footprint, score = self.footprint(resolution, stage.points), self.settings.scorer
            if self.settings.refine == "powell" and stage.steps:
                poses = refine_by_powell(score, density, footprint, poses)
            else:
                poses = refine_poses(score, density, footprint, poses, stage.steps)
            poses = carry(level, poses)
        return poses

    def footprint(self, resolution: float, points: int) -> Footprint:
        """At the finest level, both usual sizes are made from one template."""
        is_finest = resolution == self.target.resolution and points in (CHUNK, FINE_POINTS)
        counts = (CHUNK, FINE_POINTS) if is_finest else (points,)
        key = resolution, self.target.refinement_voxel(resolution), counts, self.settings.of_templates
        return kept(self.keeper, key, lambda: self.footprints(resolution, counts))[counts.index(points)]

    def footprints(self, resolution: float, counts: Sequence[int]) -> list[Footprint]:
        arguments = self.body, resolution, self.target.refinement_voxel(resolution), self.settings, counts
        return workers.call(make_footprints, *arguments, here=not self.settings.is_plain)

    @property
    def keeper(self) -> object:
        """What the footprints live as long as. A body is refined in many maps, and theirs is the same."""
        return self.body

    def begin(self, stage: Stage) -> None:
        """Let other cores make the footprints of a stage, and what the map needs at each level."""
        for resolution in self.resolutions if self.settings.is_plain else ():
            level = self.target.filtered(resolution, self.target.refinement_voxel(resolution), self.settings)
            cores.begin(partial(self.footprint, resolution, stage.points))
            cores.begin(level.prepare)


def refine_poses(score: Score, density: PackedMap, footprint: Footprint, poses: Poses, steps: int) -> Poses:
    """Each pose of one body after so many steps up its score."""
    if not callable(score.compare):  # padding is never read, so one program serves all footprints
        footprint = resized(footprint, FINE_POINTS)
    count = len(poses.scores)
    size = _group_size()
    groups = poses.take(np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size))
    bodies = np.zeros(len(groups.scores), np.int32)
    found = _refine_groups(score, density, stacked([footprint]), bodies, groups, steps, GPU_POSES // GROUP)
    return Poses(*(np.concatenate(field)[:count] for field in found))


def _group_size() -> int:
    """A CPU device takes one group in a round. With few devices it is larger, so there are fewer rounds."""
    share = CPU_POSES // jax.device_count() // GROUP * GROUP
    return GROUP if devices.on_gpu() else max(GROUP, share)


def refine_library(density: PackedMap, footprints: Sequence[Footprint], poses: Poses, steps: int) -> Poses:
    """`refine_poses` by NCC for up to `BODIES` bodies at once. The poses have a leading axis over them."""
    points = next(size for size in STACKED_POINTS if size >= max(len(one.mask) for one in footprints))
    stack = Footprint(*(np.zeros((BODIES, *one.shape), one.dtype) for one in resized(footprints[0], points)))
    for body, footprint in enumerate(footprints):
        for of_all, own in zip(stack, footprint, strict=True):
            of_all[body, ..., : own.shape[-1]] = own
    bodies = np.arange(len(footprints), dtype=np.int32)
    return _refine_groups(PAPER_SCORES["ncc"], density, stack, bodies, poses, steps, BODIES)


def resized(footprint: Footprint, points: int) -> Footprint:
    """With more padding, or less."""
    points_xyz, template, mask = (pad_to(x[..., :points], points, axis=x.ndim - 1) for x in footprint[:3])
    return Footprint(points_xyz, template, mask, footprint.whitening)


def _refine_groups(
    score: Score,
    density: PackedMap,
    footprints: Footprint,
    bodies: np.ndarray,
    groups: Poses,
    steps: int,
    gpu_groups: int,
) -> Poses:
    """The poses of group i are of the body `bodies[i]`, which indexes the stack of footprints."""
    dtype = footprints.template.dtype
    found = sharding.map_items(
        _refine_batch,
        (density, footprints, np.int32(steps)),
        (bodies, groups.rotations.astype(dtype), groups.centres_xyz.astype(dtype)),
        batch_size=devices.share_of(gpu_groups) if devices.on_gpu() else 1,
        # The filters are applied by now, and need no program each.
        score=score if callable(score.compare) else PAPER_SCORES[score.compare],
        at_once=devices.on_gpu(),
    )
    rotations, centres_xyz, scores = (array.astype(float) for array in found)
    return Poses(made_orthogonal(rotations), centres_xyz, scores)


def _refine_batch(
    shared: tuple[PackedMap, Footprint, Array],
    batch: tuple[Array, ...],
    *,
    score: Score,
    at_once: bool,
) -> tuple[Array, ...]:
    """On one device: all poses at once, or else a `GROUP` at a time."""
    density, footprints, steps = shared
    # One count for all, which keeps the loop over the chunks simple.
    chunks = (jnp.count_nonzero(footprints.mask[batch[0]], axis=1).max() + CHUNK - 1) // CHUNK

    def of_body(body: Array, *poses: Array) -> tuple[Array, ...]:
        footprint = jax.tree.map(lambda field: field[body], footprints)
        misfits = misfit_term(score, density, footprint, chunks)

        def refine(poses: tuple[Array, ...]) -> tuple[Array, ...]:
            start = about_centres(poses[0], poses[1], footprint.whitening)
            best, losses = minimise([misfits], start, optimiser=peak_ascent(), steps=steps, independent=True)
            return best.rotations, best.centres_xyz, -losses

        count = len(poses[0])
        if at_once or count <= GROUP:
            return refine(poses)
        size = int(np.gcd(count, GROUP))
        found = jax.lax.map(refine, tuple(one.reshape(-1, size, *one.shape[1:]) for one in poses))
        return tuple(one.reshape(count, *one.shape[2:]) for one in found)

    if at_once:
        return jax.vmap(of_body)(*batch)
    return tuple(field[None] for field in of_body(*(field[0] for field in batch)))


def misfit_term(score: Score, density: PackedMap, footprint: Footprint, chunks: Array) -> Term[RigidPoses]:
    """Minus the score of each pose. The footprint's points fill so many chunks; the rest is padding."""
    if callable(score.compare):
        score_each = jax.vmap(partial(score_pose, score, density, footprint))
        return lambda poses: -score_each(poses.rotations, poses.centres_xyz)
    normalised = score.compare == "ncc"
    taps = (
        footprint.points_xyz,
        *kernel_and_weights(footprint.template, footprint.mask, normalised=normalised),
    )

    def misfits(poses: RigidPoses) -> Array:
        moves = jnp.concatenate([poses.rotations, poses.centres_xyz[:, :, None]], axis=2)
        scores, slopes = _scores_and_slopes(density, taps, chunks, jax.lax.stop_gradient(moves), normalised)
        return -with_slopes(scores, moves, slopes, axis=(1, 2))

    return misfits


def _scores_and_slopes(
    density: PackedMap,
    taps: tuple[Table, ...],
    chunks: Array,
    moves: Float[Array, "poses 3 4"],
    normalised: bool,
) -> tuple[Float[Array, " poses"], Float[Array, "poses 3 4"]]:
    """CC or NCC under each move (R | t), with its gradient by the move, in one pass over the footprint.

    `jax.grad` of `score_pose` gives the same, but must keep every point's intermediates until the score is
    known. Here the derivatives are summed beside the values. With T the map at the points R p + t, w the
    mask's weights and "kernel" the normalised template (see ops/scores.py), the score is a function f(s) of
    three sums,

        s = (Σ kernel·T, Σ wT, Σ wT²).

    With g the map's gradient at those points, and c = (kernel, w, 2wT),

        ∂s/∂(R | t) = Σ c g (p, 1)ᵀ.

    ∂f/∂s then finishes the chain rule. The moments are plain sums, since a GPU would give so thin a matrix
    product to only a few of its cores.
    """

    def moments_of_chunk(move: Array, chunk: Array) -> Array:
        """Shape (4, 3, 4): of T and its slopes by z, y and x; under kernel, w and wT; times x, y, z and 1."""
        points_xyz, kernel, weights = (
            jax.lax.dynamic_slice_in_dim(array, chunk * CHUNK, CHUNK, axis=-1) for array in taps
        )
        to_voxels = move[::-1, :3] / density.voxel_size
        centre_zyx = (move[:, 3] - density.origin_xyz)[::-1] / density.voxel_size
        index_zyx = [
            apply_matrix(row[None], points_xyz)[0] + at for row, at in zip(to_voxels, centre_zyx, strict=True)
        ]
        values, slopes_zyx = sample_with_slopes(density.volume, index_zyx)
        levers = jnp.concatenate([points_xyz, jnp.ones_like(kernel)[None]])
        fields, factors = (
            jnp.stack([values, *slopes_zyx]),
            jnp.concatenate([kernel * levers, weights * levers]),
        )
        moments = (fields[:, None] * factors).sum(2), ((fields * values)[:, None] * factors[4:]).sum(2)
        return jnp.concatenate(moments, axis=1).reshape(4, 3, 4)

    def add_chunk(chunk: Array, moments: Array) -> Array:
        return moments + jax.vmap(moments_of_chunk, (0, None))(moves, chunk)

    def score_of(sums: Array) -> Array:
        return ncc(*sums) if normalised else sums[0]

    moments = jax.lax.fori_loop(0, chunks, add_chunk, jnp.zeros((len(moves), 4, 3, 4), moves.dtype))
    scores, by_sums = jax.vmap(jax.value_and_grad(score_of))(moments[:, 0, :, 3])
    by_moments = by_sums * np.array([1, 1, 2], np.int8)  # d(T²) = 2T dT
    return scores, (moments[:, :0:-1] * by_moments[:, None, :, None]).sum(2) / density.voxel_size


def refine_by_powell(score: Score, density: PackedMap, footprint: Footprint, poses: Poses) -> Poses:
    """Without gradients and one pose at a time, as in the paper."""
    from scipy.optimize import minimize  # slow to import, and seldom needed

    dtype, moved = footprint.template.dtype, devices.jitted(_moved_and_scored, score=score)
    density, footprint = jax.device_put(jax.device_get((density, footprint)))

    def refine(rotation: np.ndarray, centre_xyz: np.ndarray) -> tuple[Array, ...]:
        def move(step: np.ndarray) -> tuple[Array, ...]:
            return moved(density, footprint, *(x.astype(dtype) for x in (rotation, centre_xyz, step)))

        # In whitened steps, where a peak is about 1 wide: begin with a tenth of that, end at a hundredth.
        options = {"direc": 0.1 * np.eye(6), "xtol": 1e-2, "ftol": 1e-4}
        best = minimize(lambda step: -float(move(step)[2]), np.zeros(6), method="Powell", options=options)
        return move(best.x)

    found = map(refine, poses.rotations, poses.centres_xyz)
    return Poses(*(np.array(field, float) for field in zip(*found, strict=True)))


def _moved_and_scored(
    density: PackedMap, footprint: Footprint, rotation: Array, centre_xyz: Array, step: Array, *, score: Score
) -> tuple[Array, Array, Array]:
    pose = about_centres(rotation[None], centre_xyz[None], footprint.whitening).moved(step[None])
    rotation, centre_xyz = pose.rotations[0], pose.centres_xyz[0]
    return rotation, centre_xyz, score_pose(score, density, footprint, rotation, centre_xyz)
