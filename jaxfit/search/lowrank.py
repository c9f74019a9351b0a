"""The low-rank engine: correlate a small basis with the map, then score all rotations by matrix products.

That only picks the winning rotations. Every score returned is then computed exactly.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import blas, devices
from jaxfit.core.sizes import pad_to
from jaxfit.core.trilinear import take
from jaxfit.monitor import Monitor
from jaxfit.search import products
from jaxfit.search.basis import (
    MIRRORS_ZYX,
    Basis,
    Turning,
    make_bases,
    make_turning,
    octant_volumes,
    turned_coefficients,
)
from jaxfit.search.exact import exact_scores
from jaxfit.search.peaks import near_best_peaks
from jaxfit.search.problem import Problem, Winners, ball_offsets
from jaxfit.settings import Settings

DENSE_TOLERANCE, COARSE_TOLERANCE = 0.01, 0.05  # see make_bases
LANES = 8  # interleaved subsets of the rotations; each names its own winner, a runner-up for rescoring
RESCORING_COST = 300  # of one voxel of one pose, in operations of a matrix product
LARGEST_TABLES = 8 << 30  # bytes


class Factors(NamedTuple):
    """Lists have one entry for the kernel's basis and, under NCC, one for the weights'."""

    flat_maps: list[jax.Array]  # the map, and its square unless that can be had by squaring
    flat_offsets: np.ndarray  # (8 mirror images, points of an octant)
    volumes: list[np.ndarray]  # (8 parities, volumes, points of an octant)
    rows: list[np.ndarray]  # where each of the basis's volumes is among those
    coefficients: list[jax.Array]  # (rotations, rank)


@blas.one_thread()
def search(problem: Problem, rotations: np.ndarray, settings: Settings, monitor: Monitor) -> Winners:
    bases = make_bases(problem, _tolerance(settings))
    lanes, estimates, batch_size = _lane_winners(problem, bases, rotations, settings, monitor)
    everywhere = np.arange(problem.position_count)
    winners = lanes[:, 0].copy()
    scores = exact_scores(problem, rotations, everywhere, winners)
    error = float(np.quantile(abs(scores - estimates)[:: 1 + len(scores) // 4096], 0.99))

    # Where it matters most, let the runners-up challenge the winner.
    chosen = near_best_peaks(problem, scores)
    rivals = exact_scores(problem, rotations, np.repeat(chosen, LANES), lanes[chosen, 1:].ravel()).reshape(
        -1, LANES
    )
    scores[chosen], winners[chosen] = rivals.max(1), lanes[chosen, 1 + rivals.argmax(1)]
    ranks = dict(zip(("kernel_rank", "weights_rank"), (basis.rank for basis in bases), strict=False))
    return Winners(
        scores,
        winners,
        {"batch_size": batch_size, **ranks, "dropped_power": bases[0].dropped, "error_99_percent": error},
    )


def operations(problem: Problem, rotation_count: int) -> float:
    """An estimate from the template's size alone; infinite if the tables would not fit in memory."""
    radius_in_waves = problem.radius * problem.level.density.voxel_size / problem.level.resolution
    rank = 100 + 15 * radius_in_waves**3  # fitted to the ranks of protein templates
    ball = 4.2 * problem.radius**3
    octant = ball / 8 / problem.level.oversampling**3
    if 4 * rank * (rank + octant + rotation_count) > LARGEST_TABLES:
        return np.inf
    per_position = 2 * rank * (rotation_count + octant) + RESCORING_COST * ball
    return problem.position_count * per_position + 4 * rotation_count * rank**2


def _tolerance(settings: Settings) -> float:
    dense = settings.angle is not None or settings.voxel is not None or settings.refine == "none"
    return DENSE_TOLERANCE if dense else COARSE_TOLERANCE


def _lane_winners(
    problem: Problem, bases: list[Basis], rotations: np.ndarray, settings: Settings, monitor: Monitor
) -> tuple[np.ndarray, np.ndarray, int]:
    """For each position the best rotation and then each lane's; and the estimate of the best score."""
    key = cache(lambda: problem.fingerprint(f"lowrank {_tolerance(settings)}", rotations, settings))
    count = problem.position_count
    state = monitor.restore(key) or {
        "lanes": np.zeros((count, 1 + LANES), np.int32),
        "estimates": np.zeros(count, np.float32),
        "done": np.array(0),
    }
    fused = settings.precision == "single" and products.can_fuse()
    factors = _factors(problem, bases, rotations, "float16" if fused else settings.dtype)
    position_bytes = 12 * factors.flat_offsets.size + 4 * (
        len(factors.coefficients[0]) / products.BLOCK + 4 * products.CHUNK
    )
    batch_size = settings.batch_size or devices.batch_size_for(
        position_bytes, max(count, 4096 if fused else 256)
    )
    rounds = devices.stream(
        _winners_at,
        factors,
        problem.flat_positions,
        batch_size=batch_size,
        start=int(state["done"]),
        fused=fused,
    )
    for done, (lanes, estimates) in rounds:
        start = int(state["done"])
        state["lanes"][start:done] = np.minimum(
            lanes.reshape(-1, 1 + LANES)[: done - start], len(rotations) - 1
        )
        state["estimates"][start:done] = estimates.ravel()[: done - start]
        state["done"] = np.array(done)
        monitor.offer(key, state)
        monitor.advance("searching", done, count)
    return state["lanes"], state["estimates"], batch_size


def _factors(problem: Problem, bases: list[Basis], rotations: np.ndarray, dtype: str) -> Factors:
    level = problem.level
    offsets_zyx = ball_offsets(problem.radius, step=level.oversampling, octant=True)
    points = devices.padded_size(offsets_zyx.shape[1], on_gpu_at_least=2048, multiple=8)
    volumes, rows, turnings = [], [], []
    # On a GPU a search of few rotations is over in milliseconds: all such share one program.
    floors = (768, 128) if len(rotations) <= 8192 else (64, 64)
    for basis, smallest in zip(bases, floors, strict=False):
        rank = devices.padded_size(
            basis.rank, on_gpu_at_least=smallest, multiple=products.TILE_RANK if devices.on_gpu() else 32
        )
        parities = basis.parities
        usual = min(rank // 4, rank // 8 + 96) if devices.on_gpu() else rank // 8 + 8
        depth = max(usual, devices.padded_size(np.bincount(parities).max(), on_gpu_at_least=16))
        row = np.empty(basis.rank, np.int32)
        for parity in range(8):
            row[parities == parity] = parity * depth + np.arange((parities == parity).sum())
        table = np.zeros((8 * depth, points), level.density.values_zyx.dtype)
        for run, values in octant_volumes(basis, problem):
            table[row[run], : offsets_zyx.shape[1]] = values
        volumes.append(table.reshape(8, depth, points))
        rows.append(pad_to(row, rank))
        turnings.append(make_turning(basis, rank))

    padded = np.empty(
        (devices.padded_size(len(rotations), on_gpu_at_least=8192, multiple=products.CHUNK), 3, 3), np.float32
    )
    padded[: len(rotations)], padded[len(rotations) :] = rotations, rotations[-1]
    return Factors(
        problem.flat_maps(thinned=level.oversampling > 1)[: len(bases)],
        pad_to(problem.flat_offsets(MIRRORS_ZYX[:, :, None] * offsets_zyx[:, None]), points, axis=1),
        volumes,
        rows,
        devices.jitted(_coefficients, dtype=dtype)(turnings, padded),
    )


def _coefficients(turnings: list[Turning], rotations: jax.Array, *, dtype: str) -> list[jax.Array]:
    by_lane = rotations.reshape(-1, LANES, 3, 3).swapaxes(0, 1)

    def of_lane(lane: jax.Array) -> list[jax.Array]:
        return [turned_coefficients(turning, lane).astype(dtype) for turning in turnings]

    return [part.reshape(len(rotations), -1) for part in jax.lax.map(of_lane, by_lane)]


def _winners_at(factors: Factors, flat_positions: jax.Array, *, fused: bool) -> tuple[jax.Array, jax.Array]:
    count = len(flat_positions)
    if fused:
        flat_positions = jnp.pad(flat_positions, (0, -count % products.TILE_POSITIONS), mode="edge")
    patches = [
        [take(flat, mirror[:, None] + flat_positions) for mirror in factors.flat_offsets]
        for flat in factors.flat_maps
    ]

    def pair(basis: int, folded: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = (factors.volumes[basis] @ folded).reshape(-1, len(flat_positions))[factors.rows[basis]]
        return factors.coefficients[basis], features.astype(factors.coefficients[basis].dtype)

    folded = _split_by_parity(patches[0])
    pairs = [pair(0, folded)]
    if len(factors.volumes) > 1:
        squares = patches[1] if len(patches) > 1 else [patch**2 for patch in patches[0]]
        pairs += [pair(1, folded), pair(1, _split_by_parity(squares))]
    blocks = products.block_winners_pallas(pairs) if fused else products.block_winners_xla(pairs)

    blocks = blocks[:, :count].reshape(LANES, -1, count)
    best = blocks.max(1)
    lanes = (blocks.argmax(1) * products.BLOCK + products.place_in_block(best)) * LANES + jnp.arange(LANES)[
        :, None
    ]
    overall = jnp.take_along_axis(lanes, best.argmax(0)[None], axis=0)
    return jnp.concatenate([overall, lanes]).T.astype(jnp.int32), best.max(0)


def _split_by_parity(mirrored: list[jax.Array]) -> jax.Array:
    """Sums and differences of the mirror images. A basis volume meets only one: an eighth of the work."""
    for bit in (4, 2, 1):
        mirrored = [
            mirrored[i ^ bit] - mirrored[i] if i & bit else mirrored[i] + mirrored[i ^ bit] for i in range(8)
        ]
    return jnp.stack(mirrored)
