"""The low-rank engine: correlate a small basis with the map, then score all rotations by matrix products.

That only picks the winning rotations. Every score returned is then computed exactly.
"""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.parallel import blas, devices, sharding
from jaxfit.parallel.monitor import Monitor
from jaxfit.search.lowrank import products
from jaxfit.search.lowrank.basis import make_bases
from jaxfit.search.lowrank.exact import exact_scores
from jaxfit.search.lowrank.factors import Factors, make_factors, pairs_at
from jaxfit.search.peaks import near_best_peaks
from jaxfit.search.problem import Problem, Winners
from jaxfit.settings import Settings

DENSE_TOLERANCE, COARSE_TOLERANCE = 0.01, 0.05  # see make_bases
RIVALS = 32  # rotations rescored at a position near a peak; the true best is seldom below the tenth
RESCORING_COST = 300  # of one voxel of one pose, in operations of a matrix product
LARGEST_TABLES = 8 << 30  # bytes


@blas.one_thread()
def search(problem: Problem, rotations: np.ndarray, settings: Settings, monitor: Monitor) -> Winners:
    tolerance = _tolerance(settings)
    fused = settings.precision == "single" and products.can_fuse()
    bases = make_bases(problem, tolerance)
    factors = devices.replicate(
        make_factors(problem, bases, rotations, "float16" if fused else settings.dtype)
    )
    key = cache(lambda: problem.fingerprint(f"lowrank {tolerance}", rotations, settings))
    batch_size = settings.batch_size or _batch_size(
        factors, max(problem.position_count, 4096 if fused else 256)
    )
    winners, estimates = _estimate_winners(problem, factors, batch_size, key, monitor, fused=fused)
    winners = np.minimum(winners, len(rotations) - 1)  # the padding repeats the last rotation
    scores = exact_scores(problem, rotations, np.arange(problem.position_count), winners)
    error = float(np.quantile(abs(scores - estimates)[:: 1 + len(scores) // 4096], 0.99))
    if settings.dense:  # otherwise refinement follows, which makes up for a neighbouring rotation
        chosen = near_best_peaks(problem, scores)
        scores[chosen], winners[chosen] = _best_of_rivals(problem, factors, rotations, chosen)
    ranks = dict(zip(("kernel_rank", "weights_rank"), (basis.rank for basis in bases), strict=False))
    return Winners(
        scores,
        winners,
        {"batch_size": batch_size, **ranks, "dropped_power": bases[0].dropped, "error_99_percent": error},
    )


def operations(problem: Problem, rotation_count: int, *, rank: float | None = None) -> float:
    """Without `rank`, from the template's size alone; infinite if the tables would not fit in memory."""
    radius_in_waves = problem.radius * problem.filtered.density.voxel_size / problem.filtered.resolution
    rank = rank or 100 + 15 * radius_in_waves**3  # fitted to protein templates under the Laplacian
    ball = 4.2 * problem.radius**3
    octant = ball / 8 / problem.filtered.oversampling**3
    if 4 * rank * (rank + octant + rotation_count) > LARGEST_TABLES:
        return np.inf
    per_position = 2 * rank * (rotation_count + octant) + RESCORING_COST * ball
    return problem.position_count * per_position + 4 * rotation_count * rank**2


@blas.one_thread()
def measured_rank(problem: Problem, settings: Settings) -> int:
    """Over all products: the weights' basis is in two."""
    kernel, *weights = (basis.rank for basis in make_bases(problem, _tolerance(settings)))
    return kernel + 2 * sum(weights)


def _tolerance(settings: Settings) -> float:
    return DENSE_TOLERANCE if settings.dense else COARSE_TOLERANCE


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
    rounds = sharding.stream(
        _winners_at,
        factors,
        problem.flat_positions,
        batch_size=batch_size,
        start=int(state["done"]),
        fused=fused,
    )
    for finished in rounds:
        start, done = int(state["done"]), finished.done
        state["winners"][start:done], state["estimates"][start:done] = finished.rows()
        state["done"] = np.array(done)
        monitor.offer(key, state)
        monitor.advance("searching", done, count)
    return state["winners"], state["estimates"]


def _best_of_rivals(
    problem: Problem, factors: Factors, rotations: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The best true score among the rotations with the best estimates, and its rotation."""
    rivals = sharding.map_items(
        _rivals_at,
        (factors, np.int32(len(rotations))),
        problem.flat_positions[positions],
        batch_size=128 if devices.on_gpu() else 32,
    )[:, : len(rotations)]
    scores = exact_scores(problem, rotations, np.repeat(positions, rivals.shape[1]), rivals.ravel())
    scores = scores.reshape(rivals.shape)
    return scores.max(1), rivals[np.arange(len(rivals)), scores.argmax(1)]


def _winners_at(factors: Factors, flat_positions: jax.Array, *, fused: bool) -> tuple[jax.Array, jax.Array]:
    count = len(flat_positions)
    if fused:
        padded = jnp.pad(flat_positions, (0, -count % products.TILE_POSITIONS), mode="edge")
        blocks = products.block_winners_pallas(pairs_at(factors, padded))[:, :count]
    else:
        blocks = products.block_winners_xla(pairs_at(factors, flat_positions))
    best = blocks.max(0)
    return blocks.argmax(0).astype(jnp.int32) * products.BLOCK + products.place_in_block(best), best


def _rivals_at(shared: tuple[Factors, jax.Array], flat_positions: jax.Array) -> jax.Array:
    factors, rotation_count = shared
    scores = products.all_scores(pairs_at(factors, flat_positions)).T
    scores = jnp.where(jnp.arange(scores.shape[1]) < rotation_count, scores, -jnp.inf)
    # The best scores lie in the best runs, and two short sorts are much faster than one long one.
    _, runs = jax.lax.top_k(scores.reshape(len(scores), -1, RIVALS).max(2), RIVALS)
    members = (runs[..., None] * RIVALS + jnp.arange(RIVALS)).reshape(len(scores), -1)
    _, places = jax.lax.top_k(jnp.take_along_axis(scores, members, axis=1), RIVALS)
    return jnp.take_along_axis(members, places, axis=1)
