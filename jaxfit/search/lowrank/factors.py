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
from jaxfit.ops.sizes import pad_to, round_up
from jaxfit.parallel import devices
from jaxfit.search.lowrank import octant
from jaxfit.search.lowrank.basis import Bases, Basis
from jaxfit.search.lowrank.clusters import FEW_ROTATIONS, clusters_of
from jaxfit.search.lowrank.products import Coefficients, Features
from jaxfit.search.lowrank.wigner import Turning, make_turning, turned_coefficients
from jaxfit.search.problem import Problem


class _Sizes(NamedTuple):
    kernel_rank: int
    weights_rank: int
    points: int  # of the octant


# The least that a GPU pads to: in searches of few rotations, which all share their programs, and in others.
SHARED_SIZES, LEAST_SIZES = _Sizes(768, 128, 2048), _Sizes(64, 64, 256)
SHARED_SHELLS, SHARED_DEGREE, LEAST_GPU_DEPTH = 32, 24, 16
RANK_MULTIPLE, POINTS_MULTIPLE = 32, 8  # few sizes, yet little padding
SPARE_GPU_ROWS, SPARE_CPU_ROWS = 96, 8  # for a parity that holds more than its eighth; fewer for that reason
COEFFICIENT_PARTS = 8  # the rotations are turned in this many parts, to bound the intermediates' memory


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
    least = SHARED_SIZES if len(rotations) <= FEW_ROTATIONS else LEAST_SIZES
    point_count = devices.padded_size(
        offsets.shape[1], on_gpu_at_least=least.points, multiple=POINTS_MULTIPLE
    )
    ranked = [
        (basis, devices.padded_size(basis.rank, on_gpu_at_least=rank, multiple=RANK_MULTIPLE))
        for basis, rank in zip(bases, (least.kernel_rank, least.weights_rank), strict=True)
        if basis
    ]
    turnings = [make_turning(basis, rank) for basis, rank in ranked]
    coefficients, shared_weights = devices.jitted(_coefficients, dtype=dtype)(turnings, clusters.rotations)
    volumes = _tabulate(problem, ranked, point_count, dtype)

    # An oversampled map is low-passed and read every few voxels. Squaring does not commute with that
    # filter, so the square then comes as a map of its own.
    thinned = problem.filtered.oversampling > 1
    flat_map, *squares = problem.flat_maps(thinned=thinned)
    return Factors(
        flat_map=flat_map,
        flat_square=squares[0] if thinned and bases.weights else None,
        flat_offsets=pad_to(offsets, point_count, axis=1),
        kernel=volumes[0],
        weights=volumes[1] if bases.weights else None,
        coefficients=coefficients,
        shared_weights=shared_weights,
        rotation_indices=clusters.indices,
    )


def _coefficients(
    turnings: list[Turning], rotations: jax.Array, *, dtype: str
) -> tuple[Coefficients, jax.Array | None]:
    """For rotations (clusters, members, 3, 3); and those of the weights averaged over each cluster."""

    def of_part(part: jax.Array) -> list[jax.Array]:
        return [turned_coefficients(turning, part).astype(dtype) for turning in turnings]

    in_parts = jax.lax.map(of_part, rotations.reshape(COEFFICIENT_PARTS, -1, 3, 3))
    kernel, *weights = (parts.reshape(*rotations.shape[:2], -1) for parts in in_parts)
    if not weights:
        return Coefficients(kernel, None), None
    return Coefficients(kernel, weights[0]), weights[0].mean(1)


def _tabulate(
    problem: Problem, ranked: list[tuple[Basis, int]], point_count: int, dtype: str
) -> list[Volumes]:
    """For bases with their padded ranks. A GPU makes their volumes sooner than it could be sent them."""
    on_gpu, degree = devices.on_gpu(), max(basis.table_degree for basis, _ in ranked)
    shell_count = round_up(max(ranked[0][0].profiles.shape[1], SHARED_SHELLS), per_octave=1)
    layouts = [octant.sort_by_parity(basis, rank, _depth(basis, rank), shell_count) for basis, rank in ranked]
    degree = max(degree, SHARED_DEGREE) if on_gpu else degree
    tables = octant.tables(problem.radius, problem.filtered.oversampling, degree, shell_count, point_count)
    if on_gpu:
        # The square of a bright map could overflow float16. The rounding of bfloat16 averages out.
        make = devices.jitted(octant.volumes, dtype="bfloat16" if dtype == "float16" else dtype)
        volumes = make(layouts, devices.resident(tables.angular, "octant", lambda: tables))
    else:
        volumes = octant.volumes(layouts, tables, dtype=dtype)
    return [Volumes(table, layout.rows) for table, layout in zip(volumes, layouts, strict=True)]


def _depth(basis: Basis, padded_rank: int) -> int:
    """The number of rows that each parity gets in the table of volumes.

    A parity holds about an eighth of the volumes. An eighth of the padded rank with some rows to spare is
    usually enough, and then the table's shape depends on that rank alone.
    """
    even_share = padded_rank // octant.PARITIES
    usual = even_share + (min(even_share, SPARE_GPU_ROWS) if devices.on_gpu() else SPARE_CPU_ROWS)
    fullest = int(np.bincount(octant.parities_of(basis)).max())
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
