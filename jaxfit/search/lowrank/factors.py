"""The two sides of the low-rank engine's products: coefficients by rotation, and features by position.

With a filter turned by R written as Σ_j c_j(R) b_j, its sum over the map T at the position p is

    Σ_j c_j(R) F_j(p),   where F_j(p) = Σ_u b_j(u) T(p + u) is called a feature.

The coefficients are computed once, by `make_factors`. The features are computed for one batch of
positions at a time, by `features_at`. Every axis is padded to one of a few sizes, so that other templates
can use the same compiled programs.

Each basis volume is even or odd along each axis, which makes eight *parities*. So it is stored for one
*octant* of the ball only, and meets the sum or difference of the map's eight *mirrors* of that octant.
octant.py does this, and step 7 of docs/lowrank.md derives it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sampling import take
from jaxfit.ops.sizes import pad_to
from jaxfit.parallel import devices
from jaxfit.search.lowrank import octant
from jaxfit.search.lowrank.basis import Bases, Basis
from jaxfit.search.lowrank.clusters import FEW_ROTATIONS, clusters_of
from jaxfit.search.lowrank.products import Coefficients, Features
from jaxfit.search.lowrank.wigner import Turning, make_turning, turned_coefficients
from jaxfit.search.problem import Problem

# What the ranks and the octant's points are padded to on a GPU, in a search of few rotations or of many.
SHARED_KERNEL_RANK, SHARED_WEIGHTS_RANK, SHARED_POINTS = 768, 128, 2048
LEAST_GPU_RANK, LEAST_GPU_POINTS, LEAST_GPU_DEPTH = 64, 256, 16
RANK_MULTIPLE, POINTS_MULTIPLE = 32, 8  # few sizes, yet little padding
SPARE_GPU_ROWS, SPARE_CPU_ROWS = 96, 8  # for a parity that holds more than its eighth; fewer for that reason
COEFFICIENT_PARTS = 8  # the rotations are turned in this many parts, to bound the intermediates' memory
DEVICE_VOLUMES = 2**22  # values, from which a GPU makes a table of volumes sooner than it could be sent one


class Volumes(NamedTuple):
    """One basis, as the devices use it. The rank is padded, and the padding's coefficients are zero."""

    table: Any  # (parities, depth, points of the octant)
    rows: Any  # (rank,), where each volume of the basis lies among those parities × depth


class Factors(NamedTuple):
    """All that a device needs to estimate the score of every rotation at any position."""

    flat_map: jax.Array
    flat_square: jax.Array | None  # None unless NCC needs it and it is not simply `flat_map` squared
    flat_offsets: np.ndarray  # (mirrors, points of the octant)
    kernel: Volumes
    weights: Volumes | None  # CC has no use for the weights
    coefficients: Coefficients
    shared_weights: jax.Array | None  # (clusters, rank): the mean of each cluster's coefficients
    rotation_indices: jax.Array  # (clusters, members)


def make_factors(problem: Problem, bases: Bases, rotations: np.ndarray, dtype: str) -> Factors:
    """Tabulate the bases, with coefficients of type `dtype` for each of the rotations (n, 3, 3)."""
    offsets, clusters = octant.mirrored_offsets(problem), clusters_of(rotations)
    is_brief = len(rotations) <= FEW_ROTATIONS
    point_count = devices.padded_size(
        offsets.shape[1],
        on_gpu_at_least=SHARED_POINTS if is_brief else LEAST_GPU_POINTS,
        multiple=POINTS_MULTIPLE,
    )

    def turning(basis: Basis, shared_rank: int) -> Turning:
        least = shared_rank if is_brief else LEAST_GPU_RANK
        return make_turning(
            basis, devices.padded_size(basis.rank, on_gpu_at_least=least, multiple=RANK_MULTIPLE)
        )

    coefficients, shared_weights = devices.jitted(_coefficients, dtype=dtype)(
        turning(bases.kernel, SHARED_KERNEL_RANK),
        bases.weights and turning(bases.weights, SHARED_WEIGHTS_RANK),
        clusters.rotations,
    )
    # The square of a bright map could overflow float16. The rounding of bfloat16 averages out over the ball.
    table_dtype = "bfloat16" if dtype == "float16" else dtype
    kernel = _tabulate(problem, bases.kernel, coefficients.kernel.shape[2], point_count, table_dtype)
    weights = bases.weights and _tabulate(
        problem, bases.weights, shared_weights.shape[1], point_count, table_dtype
    )

    # An oversampled map is low-passed and read every few voxels. Squaring does not commute with that
    # filter, so the square then comes as a map of its own.
    thinned = problem.filtered.oversampling > 1
    flat_map, *squares = problem.flat_maps(thinned=thinned)
    flat_square = squares[0] if thinned and weights else None
    offsets = pad_to(offsets, point_count, axis=1)
    return Factors(
        flat_map, flat_square, offsets, kernel, weights, coefficients, shared_weights, clusters.indices
    )


def _coefficients(
    kernel: Turning, weights: Turning | None, rotations: jax.Array, *, dtype: str
) -> tuple[Coefficients, jax.Array | None]:
    """For rotations (clusters, members, 3, 3); and those of the weights averaged over each cluster."""

    def of_basis(turning: Turning) -> jax.Array:
        parts = rotations.reshape(COEFFICIENT_PARTS, -1, 3, 3)
        in_parts = jax.lax.map(lambda part: turned_coefficients(turning, part).astype(dtype), parts)
        return in_parts.reshape(*rotations.shape[:2], -1)

    if weights is None:
        return Coefficients(of_basis(kernel), None), None
    of_weights = of_basis(weights)
    return Coefficients(of_basis(kernel), of_weights), of_weights.mean(1)


def _tabulate(problem: Problem, basis: Basis, padded_rank: int, point_count: int, dtype: str) -> Volumes:
    parities = octant.parities_of(basis)
    layout = octant.sort_by_parity(basis, parities, _depth(parities, padded_rank))
    layout = layout._replace(rows=pad_to(layout.rows, padded_rank))
    tables = octant.tables(problem.radius, problem.filtered.oversampling, basis.table_degree, point_count)
    if devices.on_gpu() and layout.harmonics.size * point_count >= DEVICE_VOLUMES:
        on_devices = devices.resident(tables.angular, "octant", lambda: tables)
        return Volumes(devices.jitted(octant.volumes, dtype=dtype)(layout, on_devices), layout.rows)
    return Volumes(octant.volumes(layout, tables, dtype=dtype), layout.rows)


def _depth(parities: np.ndarray, padded_rank: int) -> int:
    """The number of rows that each parity gets in the table of volumes.

    A parity holds about an eighth of the volumes. An eighth of the padded rank with some rows to spare is
    usually enough, and then the table's shape depends on that rank alone.
    """
    even_share = padded_rank // octant.PARITIES
    usual = even_share + (min(even_share, SPARE_GPU_ROWS) if devices.on_gpu() else SPARE_CPU_ROWS)
    fullest = int(np.bincount(parities).max())
    return max(usual, devices.padded_size(fullest, on_gpu_at_least=LEAST_GPU_DEPTH))


def features_at(factors: Factors, flat_positions: jax.Array) -> Features:
    def folded(mirrored: list[jax.Array]) -> jax.Array:
        return octant.fold(mirrored).astype(factors.kernel.table.dtype)

    def correlate(volumes: Volumes, folds: jax.Array) -> jax.Array:
        """Each volume with its own parity of the folded map (parities, points, positions)."""
        by_row = jnp.matmul(volumes.table, folds, preferred_element_type=factors.flat_map.dtype)
        return by_row.reshape(-1, folds.shape[-1])[volumes.rows].astype(factors.coefficients.kernel.dtype)

    values = _read_mirrored(factors.flat_map, factors.flat_offsets, flat_positions)
    folds = folded(values)
    product = correlate(factors.kernel, folds)
    if factors.weights is None:
        return Features(product)

    if factors.flat_square is None:
        squares = [image**2 for image in values]
    else:
        squares = _read_mirrored(factors.flat_square, factors.flat_offsets, flat_positions)
    return Features(product, correlate(factors.weights, folds), correlate(factors.weights, folded(squares)))


def _read_mirrored(flat: jax.Array, flat_offsets: np.ndarray, flat_positions: jax.Array) -> list[jax.Array]:
    """For each mirror, the map in that octant of the ball round each position, as (points, positions)."""
    return [take(flat, offsets[:, None] + flat_positions) for offsets in flat_offsets]
