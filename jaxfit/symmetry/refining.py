"""Move a symmetry's operators until the map agrees best with its copies. All of it runs on the device.

With u the map at some points x and v that at g x, each centred and of length 1, |u − v|² = 2 − 2 u·v. So the
correlation under the operators g is a problem of least squares, which damped Gauss–Newton steps solve.

An operator is a rotation O about the frame's centre, followed by m steps of a screw along its axis. Eight
numbers change all of them: a turn and a shift of the frame along its own axes, the twist and the rise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfit.maps.packing import PackedMap
from jaxfit.ops.arrays import EitherArray, pad_to
from jaxfit.ops.so3 import apply_matrix, rotation_from_vector
from jaxfit.refine.optimise import minimise, with_slopes
from jaxfit.runtime import devices
from jaxfit.symmetry.operators import Frame, Screw
from jaxfit.symmetry.particle import CHUNK, MOST_POINTS, QUIET, Detail, unit

TURN, SHIFT, TWIST, RISE = slice(3), slice(3, 6), 6, 7  # of the eight numbers
FREEDOMS, MOST_OPERATORS = 6, 6  # fewer are padded, so that one program serves all symmetries
STEPS = 6  # a true symmetry converges in about four, and a false one need not
SLOPE_STEP = 0.05  # resolution lengths, for finite differences: wide enough to smooth over the voxels
LEAST_SIGNAL = 0.01  # of a detail's variance, so that pure noise still has a weight to divide by
# A peak of the correlation ρ curves ρ times as much as Gauss and Newton assume. A low one is not trusted.
LEAST_PEAK = 0.5


class Placed(NamedTuple):
    frame: Frame
    correlation: float


class PlacedScrew(NamedTuple):
    frame: Frame
    screw: Screw
    correlation: float


def refine_rotations(detail: Detail, points_xyz: np.ndarray, frame: Frame, own: np.ndarray) -> Placed:
    """The best frame near this one for the rotations `own` (n, 3, 3)."""
    # Rotations about z alone are the same wherever along it, and however turned about it, the frame is.
    free = [0, 1, 3, 4] if np.allclose(own[:, 2, 2], 1) else list(range(6))
    found = _refine([detail], points_xyz, frame, Screw(0.0, 0.0), own, np.zeros(len(own)), free)
    return Placed(found.frame, found.correlation)


def refine_screw(
    details: Sequence[Detail],
    points_xyz: np.ndarray,
    frame: Frame,
    screw: Screw,
    multiples: np.ndarray,
    own: np.ndarray,
) -> PlacedScrew:
    """The best axis, twist and rise near these, for points that stay in the filament under the multiples.

    The details, finest first, are fitted together. Each multiple goes with one of the turns `own` (n, 3, 3).
    """
    return _refine(details, points_xyz, frame, screw, own, multiples, [0, 1, 3, 4, TWIST, RISE])


class _Problem(NamedTuple):
    densities: list[PackedMap]
    weights: EitherArray  # (densities,)
    points_xyz: EitherArray  # (chunks, 3, CHUNK), in the frame; each chunk is a sample of its own
    chunk_count: EitherArray
    frame: Frame
    own: EitherArray  # (operators, 3, 3): the O
    multiples: EitherArray  # (operators,): the m
    operator_count: EitherArray
    start: EitherArray  # (8,)
    basis: EitherArray  # (FREEDOMS, 8): each row moves a typical point by 1 Å, or is zero
    resolution: EitherArray


def _refine(
    details: Sequence[Detail],
    points_xyz: np.ndarray,
    frame: Frame,
    screw: Screw,
    own: np.ndarray,
    multiples: np.ndarray,
    free: list[int],
) -> PlacedScrew:
    own_xyz, resolution, largest = frame.to_own(points_xyz), details[0].resolution, max(multiples.max(), 1)
    lever = max(float(np.linalg.norm(own_xyz, axis=1).mean()), resolution)
    basis = np.diag(1 / np.array([*[lever] * 3, *[1] * 3, lever * largest, largest]))[free]
    problem = _Problem(
        densities=[],
        weights=_weights(details, points_xyz),
        points_xyz=np.resize(own_xyz, (MOST_POINTS // CHUNK, CHUNK, 3)).mT,
        chunk_count=np.array(-(-len(own_xyz) // CHUNK)),
        frame=frame,
        own=pad_to(own, MOST_OPERATORS),
        multiples=pad_to(multiples.astype(float), MOST_OPERATORS),
        operator_count=np.array(len(own)),
        start=np.array([*np.zeros(6), *screw]),
        basis=pad_to(basis, FREEDOMS),
        resolution=np.array(resolution),
    )
    single = devices.in_single_precision(problem)._replace(densities=[one.on_device for one in details])
    with jax.enable_x64(False):
        *step, correlation = np.asarray(devices.jitted(_best_step)(single), float)
    best = problem.start + np.array(step) @ problem.basis
    screw = Screw(float(best[TWIST]), float(best[RISE]))
    return PlacedScrew(frame.moved(best[TURN], best[SHIFT]), screw, float(correlation))


def _weights(details: Sequence[Detail], points_xyz: np.ndarray) -> np.ndarray:
    """The share of each detail in a fit to all of them.

    If signal is a share s of the variance, the likelihood of two readings weighs their product by
    s / (1 - s²). Quiet details count alike, since it is not noise that limits them.
    """
    if len(details) == 1:
        return np.ones(1)
    signals = np.clip([1 - detail.noise_share(points_xyz) for detail in details], LEAST_SIGNAL, 1 - QUIET)
    weights = signals / (1 - signals**2)
    return np.asarray(weights / weights.sum())


def _best_step(problem: _Problem) -> Array:
    """The best step along the basis, and after it the mean correlation there."""
    import optax  # slow to import, and needed only for tracing

    problem = jax.tree.map(jnp.asarray, problem)

    def misfit(step: Array) -> Array:
        """One less the correlation. Its slope is taken to be minus the next step."""
        products = _products(problem, jax.lax.stop_gradient(step))
        loss, slope, curvature = products[0, 0] / 2, products[1:, 0], products[1:, 1:]
        # With this damping no step is longer than the resolution, and the last ones are Newton's own.
        damping = jnp.linalg.norm(slope) / problem.resolution + 1e-12
        curvature = jnp.maximum(1 - loss, LEAST_PEAK) * curvature + damping * jnp.eye(FREEDOMS)
        return with_slopes(loss, step, _solved(curvature, slope), axis=None)

    with jax.default_matmul_precision("highest"):
        step, loss = minimise([misfit], jnp.zeros(FREEDOMS), optimiser=optax.sgd(1.0), steps=STEPS)
    return jnp.append(step, 1 - loss)


def _products(problem: _Problem, step: Array) -> Float[Array, "7 7"]:
    """Of the misfit v − u and its slopes by the step, each with each; the mean over operators and chunks."""
    width = SLOPE_STEP * problem.resolution
    nearby = step + width * np.vstack([np.zeros(FREEDOMS), np.eye(FREEDOMS), -np.eye(FREEDOMS)], dtype="f")
    moves = jax.vmap(lambda one: _moves(problem, problem.start + one @ problem.basis))(nearby)
    unmoved = jnp.column_stack(problem.frame)

    def add(row: Array, total: Array) -> Array:
        chunk, operator = jnp.divmod(row, problem.operator_count)
        points_xyz = problem.points_xyz[chunk]
        moved_xyz = jax.vmap(lambda move: apply_matrix(move[:, :3], points_xyz) + move[:, 3:])(
            jnp.concatenate([unmoved[None], moves[:, operator]])
        )
        for weight, density in zip(problem.weights, problem.densities, strict=True):
            values = jax.lax.optimization_barrier(jax.vmap(density.at)(moved_xyz))  # or XLA reads them anew
            here, there, ahead, behind = jnp.split(unit(values), [1, 2, 2 + FREEDOMS])
            terms = jnp.concatenate([there - here, (ahead - behind) / (2 * width)])
            # Where the map is flat both are zero, and that is no agreement.
            products = (terms[:, None] * terms).sum(2).at[0, 0].set(2 - 2 * jnp.sum(here * there))
            total += weight * products
        return total

    count = problem.chunk_count * problem.operator_count
    return jax.lax.fori_loop(0, count, add, jnp.zeros((1 + FREEDOMS, 1 + FREEDOMS))) / count


def _moves(problem: _Problem, numbers: Float[Array, " 8"]) -> Float[Array, "operators 3 4"]:
    """(R | t) of each operator, from the coordinates of the first frame to the map's."""
    turn, shift_xyz, up = rotation_from_vector(numbers[TURN]), numbers[SHIFT], jnp.array([0.0, 0.0, 1.0])

    def move(own: Array, multiple: Array) -> Array:
        rotation = turn @ rotation_from_vector(multiple * numbers[TWIST] * up) @ own @ turn.T
        translation_xyz = shift_xyz - rotation @ shift_xyz + multiple * numbers[RISE] * turn[:, 2]
        in_map = problem.frame.rotation @ jnp.column_stack([rotation, translation_xyz])
        return jnp.asarray(in_map).at[:, 3].add(problem.frame.centre_xyz)

    return jax.vmap(move)(jnp.asarray(problem.own), jnp.asarray(problem.multiples))


def _solved(matrix: Array, vector: Array) -> Array:
    """By Gauss and Jordan, for a positive definite matrix. A program that calls LAPACK cannot be kept."""
    rows = jnp.column_stack([matrix, vector])
    for index, is_own in enumerate(np.eye(len(vector), dtype=bool)):
        pivot = rows[index] / rows[index, index]
        rows = jnp.where(is_own[:, None], pivot, rows - rows[:, index, None] * pivot)
    return rows[:, -1]
