"""The two sides of the low-rank engine's products: coefficients by rotation, and features by position.

With a filter turned by R written as Σ_j c_j(R) b_j, its sum over the map T at the position p is

    Σ_j c_j(R) F_j(p),   where F_j(p) = Σ_u b_j(u) T(p + u) is called a feature.

The coefficients are computed once, by `make_factors`. The features are computed for one batch of
positions at a time, by `pairs_at`. Every axis is padded to one of a few sizes, so that other templates
can use the same compiled programs.

Each basis volume is even or odd along each axis, which makes eight *parities*. So it is stored for one
*octant* of the ball only, and meets the sum or difference of the map's eight *mirrors* of that octant.
octant.py does this, and step 7 of docs/lowrank.md derives it.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxfit.ops.sampling import take
from jaxfit.ops.sizes import pad_to
from jaxfit.parallel import devices
from jaxfit.search.lowrank import octant, products
from jaxfit.search.lowrank.basis import Bases, Basis
from jaxfit.search.lowrank.products import Pair
from jaxfit.search.lowrank.wigner import Turning, make_turning, turned_coefficients
from jaxfit.search.problem import Problem

# On a GPU, a search of up to this many rotations is over in milliseconds. All such searches are padded
# to the same number of rotations and to generous ranks, so that they share one compiled program.
FEW_ROTATIONS = 8192
SHARED_KERNEL_RANK, SHARED_WEIGHTS_RANK = 768, 128
# The least sizes to which the other axes, and the ranks of a longer search, are padded on a GPU.
LEAST_GPU_RANK, LEAST_GPU_POINTS, LEAST_GPU_DEPTH = 64, 2048, 16
CPU_RANK_MULTIPLE, POINTS_MULTIPLE = 32, 8  # few sizes, yet little padding: a CPU pays for every operation
SPARE_GPU_ROWS, SPARE_CPU_ROWS = 96, 8  # for a parity that holds more than its eighth; fewer for that reason
COEFFICIENT_PARTS = 8  # the rotations are turned in this many parts, to bound the intermediates' memory


class BasisTables(NamedTuple):
    """One basis, as the devices use it. The rank is padded, and the padding's coefficients are zero."""

    volumes: np.ndarray  # (parities, depth, points of the octant)
    rows: np.ndarray  # (rank,), where each volume of the basis lies among those parities × depth
    coefficients: jax.Array  # (rotations, rank)


class Factors(NamedTuple):
    """All that a device needs to estimate the score of every rotation at any position."""

    flat_map: jax.Array
    flat_square: jax.Array | None  # None unless NCC needs it and it is not simply `flat_map` squared
    flat_offsets: np.ndarray  # (mirrors, points of the octant)
    kernel: BasisTables
    weights: BasisTables | None  # CC has no use for the weights


def make_factors(problem: Problem, bases: Bases, rotations: np.ndarray, dtype: str) -> Factors:
    """Tabulate the bases, with coefficients of type `dtype` for each of the rotations (n, 3, 3)."""
    offsets = octant.mirrored_offsets(problem)
    point_count = devices.padded_size(
        offsets.shape[1], on_gpu_at_least=LEAST_GPU_POINTS, multiple=POINTS_MULTIPLE
    )
    kernel_rank, weights_rank = _padded_ranks(bases, len(rotations))

    # One compiled program turns both bases.
    kernel_turning = make_turning(bases.kernel, kernel_rank)
    weights_turning = make_turning(bases.weights, weights_rank) if bases.weights else None
    kernel_coefficients, weights_coefficients = devices.jitted(_coefficients, dtype=dtype)(
        (kernel_turning, weights_turning), _padded_rotations(rotations)
    )
    kernel = _tabulate(problem, bases.kernel, kernel_coefficients, point_count)
    weights = _tabulate(problem, bases.weights, weights_coefficients, point_count) if bases.weights else None

    # An oversampled map is low-passed and read every few voxels. Squaring does not commute with that
    # filter, so the square then comes as a map of its own.
    thinned = problem.filtered.oversampling > 1
    flat_map, *squares = problem.flat_maps(thinned=thinned)
    flat_square = squares[0] if thinned and weights else None
    return Factors(flat_map, flat_square, pad_to(offsets, point_count, axis=1), kernel, weights)


def _padded_ranks(bases: Bases, rotation_count: int) -> tuple[int, int]:
    """The padded rank of the kernel's basis, and that of the weights' basis or 0 if there is none."""

    def padded(basis: Basis, shared_rank: int) -> int:
        return devices.padded_size(
            basis.rank,
            on_gpu_at_least=shared_rank if rotation_count <= FEW_ROTATIONS else LEAST_GPU_RANK,
            multiple=products.TILE_RANK if devices.on_gpu() else CPU_RANK_MULTIPLE,
        )

    weights_rank = padded(bases.weights, SHARED_WEIGHTS_RANK) if bases.weights else 0
    return padded(bases.kernel, SHARED_KERNEL_RANK), weights_rank


def _padded_rotations(rotations: np.ndarray) -> np.ndarray:
    """The rotations, with the last one repeated to fill a whole number of chunks."""
    count = devices.padded_size(len(rotations), on_gpu_at_least=FEW_ROTATIONS, multiple=products.CHUNK)
    padded = np.empty((count, 3, 3), np.float32)
    padded[: len(rotations)], padded[len(rotations) :] = rotations, rotations[-1]
    return padded


def _coefficients(
    turnings: tuple[Turning, Turning | None], rotations: jax.Array, *, dtype: str
) -> list[jax.Array | None]:
    """For each basis that is there, its coefficients (rotations, rank)."""

    def of_part(part: jax.Array) -> list[jax.Array | None]:
        return [turned_coefficients(turning, part).astype(dtype) if turning else None for turning in turnings]

    in_parts = jax.lax.map(of_part, rotations.reshape(COEFFICIENT_PARTS, -1, 3, 3))
    return jax.tree.map(lambda parts: parts.reshape(len(rotations), -1), in_parts)


def _tabulate(problem: Problem, basis: Basis, coefficients: jax.Array, point_count: int) -> BasisTables:
    padded_rank, parities = coefficients.shape[1], octant.parities_of(basis)
    depth = _depth(parities, padded_rank)
    volumes, rows = octant.volumes_by_parity(problem, basis, parities, depth=depth, point_count=point_count)
    return BasisTables(volumes, pad_to(rows, padded_rank), coefficients)


def _depth(parities: np.ndarray, padded_rank: int) -> int:
    """The number of rows that each parity gets in the table of volumes.

    A parity holds about an eighth of the volumes. An eighth of the padded rank with some rows to spare is
    usually enough, and then the table's shape depends on that rank alone.
    """
    even_share = padded_rank // octant.PARITIES
    usual = even_share + (min(even_share, SPARE_GPU_ROWS) if devices.on_gpu() else SPARE_CPU_ROWS)
    fullest = int(np.bincount(parities).max())
    return max(usual, devices.padded_size(fullest, on_gpu_at_least=LEAST_GPU_DEPTH))


def pairs_at(factors: Factors, flat_positions: jax.Array) -> products.Pairs:
    """The two matrices of each sum of the score, at these positions: one pair for CC, and three for NCC."""
    values = _read_mirrored(factors.flat_map, factors.flat_offsets, flat_positions)
    folded = octant.fold(values)
    product = _pair(factors.kernel, folded)
    if factors.weights is None:
        return [product]

    if factors.flat_square is None:
        squares = [image**2 for image in values]
    else:
        squares = _read_mirrored(factors.flat_square, factors.flat_offsets, flat_positions)
    mean, mean_square = _pair(factors.weights, folded), _pair(factors.weights, octant.fold(squares))
    return [product, mean, mean_square]


def _read_mirrored(flat: jax.Array, flat_offsets: np.ndarray, flat_positions: jax.Array) -> list[jax.Array]:
    """For each mirror, the map in that octant of the ball round each position, as (points, positions)."""
    return [take(flat, offsets[:, None] + flat_positions) for offsets in flat_offsets]


def _pair(tables: BasisTables, folded: jax.Array) -> Pair:
    """Correlate each volume with its own parity of the folded map (parities, points, positions)."""
    by_row = (tables.volumes @ folded).reshape(-1, folded.shape[-1])
    return Pair(tables.coefficients, by_row[tables.rows].astype(tables.coefficients.dtype))
