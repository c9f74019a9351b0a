"""The low-rank engine: correlate a small basis with the map, then score all rotations by matrix products.

Those scores are estimates, and only pick the winning rotation at each position. Every score returned is then
computed exactly. The estimates may put a position's rotations in slightly the wrong order, so near the best
peaks a dense search scores the runners-up exactly too. docs/lowrank.md derives each step.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.cores import one_blas_thread
from jaxfit.runtime import devices, sharding
from jaxfit.runtime.monitor import Monitor, Work
from jaxfit.search.loop import MatchingEngine
from jaxfit.search.lowrank import products
from jaxfit.search.lowrank.basis import Bases, make_bases
from jaxfit.search.lowrank.exact import ExactScorer
from jaxfit.search.lowrank.factors import PARITIES, Factors, features_at, make_factors, winners_at
from jaxfit.search.peaks import watershed_peaks
from jaxfit.search.problem import BestRotations, Details, Problem, ball_offsets
from jaxfit.settings import Settings

DENSE_TOLERANCE, COARSE_TOLERANCE = 0.01, 0.05  # the share of power that the kernel may lose: see make_bases
# A search of fewer positions takes the batch size of one with this many, and so shares its program.
LEAST_CPU_POSITIONS, LEAST_GPU_POSITIONS = 256, 4096
ERROR_SAMPLES = 4096  # the most positions at which the estimates' error is measured

PEAKS, DEPTH = 64, 0.03  # the best peaks, and how far below one a position may score and still be near it
POSITIONS_PER_PEAK = 64  # the best; on a very fine grid, thousands lie within that depth
SHORTLIST = 32  # rotations scored exactly at a position near a peak; the true best is seldom below the tenth
STRIP = products.CHUNK // SHORTLIST  # rotations, so that even one chunk has a strip for each of a shortlist
GPU_SHORTLISTS, CPU_SHORTLISTS = 512, 32  # at a time; each takes every rotation's estimate

FLOAT_BYTES = 4
BALL_VOLUME = 4.2  # of a ball of radius 1: about 4π/3
RESCORING_COST = 300  # of one voxel of one pose, in operations of a matrix product
LARGEST_TABLES, DEVICE_SHARE = 8 << 30, 1 / 3  # bytes; or that share of a GPU's memory, if it is more


@dataclass(frozen=True)
class LowRank(MatchingEngine):
    name, operation_cost = "lowrank", 1.0

    dense: bool = True  # otherwise refinement follows, which makes up for a neighbouring rotation

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings.dense)

    @property
    def tolerance(self) -> float:
        return DENSE_TOLERANCE if self.dense else COARSE_TOLERANCE

    @one_blas_thread()
    def match(
        self, problem: Problem, rotations: np.ndarray, batch_size: int | None, monitor: Monitor
    ) -> BestRotations:
        """At each position, the best of the rotations (n, 3, 3) by the estimates, and its exact score."""
        dtype = "float16" if problem.dtype == np.float32 and devices.on_gpu() else problem.dtype.name
        bases = make_bases(problem, self.tolerance)
        factors = devices.replicate(make_factors(problem, bases, rotations, dtype))
        exact_scores = ExactScorer(problem, rotations)  # here, while the devices make the factors

        batch_size = batch_size or _batch_size(factors, problem.position_count)
        work = problem.work(rotations, self)
        winners, estimates = _estimate_winners(problem, factors, batch_size, work, monitor)
        scores = exact_scores(slice(None), winners)
        sample = slice(None, None, 1 + len(scores) // ERROR_SAMPLES)
        accuracy = _accuracy(bases, abs(scores[sample] - estimates[sample]))
        if self.dense:
            near = near_best_peaks(problem, scores)
            shortlists = _shortlists(factors, problem.flat_positions[near])[:, : len(rotations)]
            listed_scores = exact_scores(near.repeat(shortlists.shape[1]), shortlists.ravel())
            listed_scores = listed_scores.reshape(shortlists.shape)
            scores[near] = listed_scores.max(1)
            winners[near] = shortlists[np.arange(len(near)), listed_scores.argmax(1)]

        back_end = "mosaic" if products.way_for(factors.coefficients) == products.BY_MOSAIC else "xla"
        details: Details = {"kernel": f"{back_end}-{dtype}", "batch_size": batch_size, **accuracy}
        return BestRotations(scores, winners).with_details(details)

    @staticmethod
    def operations(problem: Problem, rotation_count: int, *, rank: float | None = None) -> float:
        """The cost of a search, in operations of a matrix product; infinite if its tables would be too large.

        `rank` is that of `measured_rank`. Without it, the rank is guessed from the template's size. With K
        that rank, N rotations, P positions, V voxels in the ball and Q points in its octant, the cost is

            P (2 K (N + Q) + RESCORING_COST · V) + 4 N K².
        """
        rank = rank or _guessed_rank(problem)
        ball_voxels = BALL_VOLUME * problem.radius**3
        octant_points = ball_voxels / PARITIES / problem.filtered.oversampling**3
        # The tables are the quarter turn, the volumes and the coefficients.
        if FLOAT_BYTES * rank * (rank + octant_points + rotation_count) > max(
            LARGEST_TABLES, DEVICE_SHARE * devices.memory_bytes()
        ):
            return np.inf
        products_and_features = 2 * rank * (rotation_count + octant_points)
        rescoring = RESCORING_COST * ball_voxels
        turning = 4 * rotation_count * rank**2  # two products with the quarter turn for each rotation
        return problem.position_count * (products_and_features + rescoring) + turning

    @one_blas_thread()
    def measured_rank(self, problem: Problem) -> int:
        """The ranks of all the products, added up. The weights' basis counts twice, since it serves two."""
        kernel, weights = make_bases(problem, self.tolerance)
        return kernel.rank + (2 * weights.rank if weights else 0)


def _guessed_rank(problem: Problem) -> float:
    """A rule that was fitted to protein templates under the Laplacian."""
    radius_in_waves = problem.radius * problem.filtered.voxel_size / problem.filtered.resolution
    return 100 + 15 * radius_in_waves**3


def _batch_size(factors: Factors, position_count: int) -> int:
    """How many positions a device takes at a time, from an estimate of the bytes that each one needs."""
    if devices.on_gpu():  # the folds of the map and its square; every product, and each cluster's two sums
        images, clusters, members = factors.rotation_indices.shape
        halves = 2 * factors.flat_offsets.size + images * clusters * (members + 4)
        return devices.batch_size_for(
            factors.coefficients.kernel.itemsize * halves, max(position_count, LEAST_GPU_POSITIONS)
        )
    patches = 3 * factors.flat_offsets.size  # the map in the ball, its fold, and the fold of its square
    block_winners = factors.rotation_indices.shape[1] / products.BLOCK
    chunk = 4 * len(factors.rotation_indices) * products.CHUNK  # three sums and the score, for one chunk
    position_bytes = FLOAT_BYTES * (patches + block_winners + chunk)
    return devices.batch_size_for(position_bytes, max(position_count, LEAST_CPU_POSITIONS))


def _estimate_winners(
    problem: Problem, factors: Factors, batch_size: int, work: Work, monitor: Monitor
) -> tuple[np.ndarray, np.ndarray]:
    """For each position the rotation with the best estimated score, and that estimate.

    The state is offered to the monitor after every round, so an interrupted search goes on from there.
    """
    count = problem.position_count
    state = monitor.restore(work) or {
        "rotation_indices": np.zeros(count, np.int32),
        "estimates": np.zeros(count, np.float32),
        "done": np.array(0),
    }
    rounds = sharding.stream(
        winners_at,
        factors,
        problem.flat_positions,
        batch_size=batch_size,
        start=int(state["done"]),
        way=products.way_for(factors.coefficients),
    )
    for finished in rounds:
        start, done = int(state["done"]), finished.done
        state["rotation_indices"][start:done], state["estimates"][start:done] = finished.rows()
        state["done"] = np.array(done)
        monitor.offer(work, state)
        monitor.advance("searching", done, count)
    return state["rotation_indices"].copy(), state["estimates"]


def _accuracy(bases: Bases, errors: np.ndarray) -> dict[str, float]:
    """The ranks, what they left out, and how far the estimates were from the exact scores."""
    ranks = {"kernel_rank": bases.kernel.rank}
    if bases.weights:
        ranks["weights_rank"] = bases.weights.rank
    error = float(np.quantile(errors, 0.99))
    return {**ranks, "dropped_power": bases.kernel.dropped, "error_99_percent": error}


# The runners-up near the best peaks.


def near_best_peaks(problem: Problem, scores: np.ndarray) -> np.ndarray:
    """The positions that a slightly better rotation could make one of the best peaks."""
    reach, flat = 1 + problem.filtered.oversampling, problem.flat_positions
    peaks = watershed_peaks(problem, scores, separation_voxels=reach, count=PEAKS)
    voxels = flat[peaks, None] + problem.flat_offsets(ball_offsets(reach))
    around = np.searchsorted(flat, voxels).clip(max=len(flat) - 1)
    depths = np.where(flat[around] == voxels, scores[peaks, None] - scores[around], np.inf)
    best = np.arange(len(peaks))[:, None], np.argsort(depths, axis=1)[:, :POSITIONS_PER_PEAK]
    return np.unique(around[best][depths[best] <= DEPTH])


def _shortlists(factors: Factors, flat_positions: np.ndarray) -> np.ndarray:
    """With fewer rotations than `SHORTLIST`, the last columns are padding."""
    batch_size = GPU_SHORTLISTS if devices.on_gpu() else CPU_SHORTLISTS
    return sharding.map_items(shortlists_at, factors, flat_positions, batch_size=batch_size)


def shortlists_at(factors: Factors, flat_positions: jax.Array) -> jax.Array:
    """The indices (positions, SHORTLIST) of the rotations with the best estimates, best first."""
    estimates = products.all_scores(factors.coefficients, features_at(factors, flat_positions))
    indices = jnp.ravel(factors.rotation_indices)  # the negative ones are padding
    estimates = jnp.where(indices[:, None] >= 0, estimates.reshape(len(indices), -1), -jnp.inf)
    return indices[indices_of_best(estimates)]


def indices_of_best(scores: jax.Array) -> jax.Array:
    """The rows of each column's best scores, as (columns, SHORTLIST). A column is a whole number of chunks.

    Two short sorts are much faster than one long one. So a column is cut into strips, and only the
    `SHORTLIST` strips with the highest maxima are sorted. That loses nothing, since a score in any other
    strip is beaten by each of those maxima.
    """
    # Without the barrier, XLA would transpose all the scores instead of their maxima.
    maxima = jax.lax.optimization_barrier(scores.reshape(-1, STRIP, scores.shape[1]).max(1))
    _, best_strips = jax.lax.top_k(maxima.T, SHORTLIST)
    shortlist = (best_strips[..., None] * STRIP + jnp.arange(STRIP)).reshape(len(best_strips), -1)
    _, places = jax.lax.top_k(jnp.take_along_axis(scores, shortlist.T, axis=0).T, SHORTLIST)
    return jnp.take_along_axis(shortlist, places, axis=1)
