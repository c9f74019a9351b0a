"""The low-rank engine: correlate a small basis with the map, then score all rotations by matrix products.

That only picks the winning rotations. Every score returned is then computed exactly.
"""

from collections.abc import Callable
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
RIVALS = 32  # rotations rescored at a position near a peak; the true best is seldom below the tenth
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
    dense = settings.angle is not None or settings.voxel is not None or settings.refine == "none"
    tolerance = DENSE_TOLERANCE if dense else COARSE_TOLERANCE
    fused = settings.precision == "single" and products.can_fuse()
    bases = make_bases(problem, tolerance)
    factors = devices.replicate(_factors(problem, bases, rotations, "float16" if fused else settings.dtype))
    key = cache(lambda: problem.fingerprint(f"lowrank {tolerance}", rotations, settings))
    batch_size = settings.batch_size or _batch_size(
        factors, max(problem.position_count, 4096 if fused else 256)
    )
    winners, estimates = _estimate_winners(problem, factors, batch_size, key, monitor, fused=fused)
    winners = np.minimum(winners, len(rotations) - 1)  # the padding repeats the last rotation
    scores = exact_scores(problem, rotations, np.arange(problem.position_count), winners)
    error = float(np.quantile(abs(scores - estimates)[:: 1 + len(scores) // 4096], 0.99))
    if dense:  # otherwise refinement follows, which makes up for a neighbouring rotation
        chosen = near_best_peaks(problem, scores)
        scores[chosen], winners[chosen] = _best_of_rivals(problem, factors, rotations, chosen)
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


def _batch_size(factors: Factors, count: int) -> int:
    scores_held = len(factors.coefficients[0]) / products.BLOCK + 4 * products.CHUNK
    return devices.batch_size_for(12 * factors.flat_offsets.size + 4 * scores_held, count)


def _estimate_winners(
    problem: Problem,
    factors: Factors,
    batch_size: int,
    key: Callable[[], str],
    monitor: Monitor,
    *,
    fused: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """For each position the rotation with the best estimated score, and that estimate."""
    count = problem.position_count
    state = monitor.restore(key) or {
        "winners": np.zeros(count, np.int32),
        "estimates": np.zeros(count, np.float32),
        "done": np.array(0),
    }
    rounds = devices.stream(
        _winners_at,
        factors,
        problem.flat_positions,
        batch_size=batch_size,
        start=int(state["done"]),
        fused=fused,
    )
    for done, (winners, estimates) in rounds:
        start = int(state["done"])
        state["winners"][start:done] = winners.ravel()[: done - start]
        state["estimates"][start:done] = estimates.ravel()[: done - start]
        state["done"] = np.array(done)
        monitor.offer(key, state)
        monitor.advance("searching", done, count)
    return state["winners"], state["estimates"]


def _best_of_rivals(
    problem: Problem, factors: Factors, rotations: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The best true score among the rotations with the best estimates, and its rotation."""
    rivals = devices.map_items(
        _rivals_at,
        (factors, np.int32(len(rotations))),
        problem.flat_positions[positions],
        batch_size=128 if devices.on_gpu() else 32,
    )[:, : len(rotations)]
    scores = exact_scores(problem, rotations, np.repeat(positions, rivals.shape[1]), rivals.ravel())
    scores = scores.reshape(rivals.shape)
    return scores.max(1), rivals[np.arange(len(rivals)), scores.argmax(1)]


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
        depth = max(usual, devices.padded_size(int(np.bincount(parities).max()), on_gpu_at_least=16))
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
    def of_part(part: jax.Array) -> list[jax.Array]:
        return [turned_coefficients(turning, part).astype(dtype) for turning in turnings]

    # In parts, to bound the memory that the intermediates take.
    return [
        found.reshape(len(rotations), -1) for found in jax.lax.map(of_part, rotations.reshape(8, -1, 3, 3))
    ]


def _pairs(factors: Factors, flat_positions: jax.Array) -> products.Pairs:
    """The coefficients of each sum, with its basis correlated with the map at the positions."""
    patches = [
        [take(flat, mirror[:, None] + flat_positions) for mirror in factors.flat_offsets]
        for flat in factors.flat_maps
    ]

    def pair(basis: int, folded: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = (factors.volumes[basis] @ folded).reshape(-1, len(flat_positions))[factors.rows[basis]]
        return factors.coefficients[basis], features.astype(factors.coefficients[basis].dtype)

    folded = _split_by_parity(patches[0])
    if len(factors.volumes) == 1:
        return [pair(0, folded)]
    squares = patches[1] if len(patches) > 1 else [patch**2 for patch in patches[0]]
    return [pair(0, folded), pair(1, folded), pair(1, _split_by_parity(squares))]


def _winners_at(factors: Factors, flat_positions: jax.Array, *, fused: bool) -> tuple[jax.Array, jax.Array]:
    count = len(flat_positions)
    if fused:
        padded = jnp.pad(flat_positions, (0, -count % products.TILE_POSITIONS), mode="edge")
        blocks = products.block_winners_pallas(_pairs(factors, padded))[:, :count]
    else:
        blocks = products.block_winners_xla(_pairs(factors, flat_positions))
    best = blocks.max(0)
    return blocks.argmax(0).astype(jnp.int32) * products.BLOCK + products.place_in_block(best), best


def _rivals_at(shared: tuple[Factors, jax.Array], flat_positions: jax.Array) -> jax.Array:
    factors, rotation_count = shared
    scores = products.all_scores(_pairs(factors, flat_positions)).T
    return jax.lax.top_k(jnp.where(jnp.arange(scores.shape[1]) < rotation_count, scores, -jnp.inf), RIVALS)[1]


def _split_by_parity(mirrored: list[jax.Array]) -> jax.Array:
    """Sums and differences of the mirror images. A basis volume meets only one: an eighth of the work."""
    for bit in (4, 2, 1):
        mirrored = [
            mirrored[i ^ bit] - mirrored[i] if i & bit else mirrored[i] + mirrored[i ^ bit] for i in range(8)
        ]
    return jnp.stack(mirrored)
