"""The two sides of the low-rank engine's products: coefficients by rotation, and features by position.

With a filter turned by R written as Σ_j c_j(R) b_j, its sum over the map T at the position p is

    Σ_j c_j(R) F_j(p),   where F_j(p) = Σ_u b_j(u) T(p + u) is called a feature.

Every axis is padded to one of a few sizes, so that other templates can use the same compiled programs.

**Coefficients** are computed once, by `make_factors`. R acts on those of each run of a basis by Wigner's
matrix D(R) of the run's degree. With R = Rz(α) Ry(β) Rz(γ), and J the matrix of the quarter turn that takes
z to y,

    D(R) = Z(α) J Z(β) Jᵀ Z(γ).

J is the same for all rotations, and Z, a turn about z, only mixes each order m with −m.

**Features** are computed for one batch of positions at a time, by `features_at`. Every volume b is even or
odd in each of z, y and x. That is its *parity*. So

    Σ_ball b(u) T(p + u) = Σ_octant b(u) Σ_mirrors ± T(p + mirror(u)),

where the signs depend only on the parity. The map is folded once for each of the eight parities, and each
volume then meets only its own fold, which is an eighth of the work. Parities and mirrors are both numbered by
three bits: 4 for z, 2 for y and 1 for x. A set bit means that the volume is odd along that axis, or that the
mirror reverses it.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import cores
from jaxfit.ops.arrays import EitherArray, pad_to, round_up
from jaxfit.ops.sampling import take
from jaxfit.ops.so3 import euler_angles
from jaxfit.runtime import devices, workers
from jaxfit.search.lowrank import harmonics, products
from jaxfit.search.lowrank.basis import MAX_DEGREE, Bases, Basis, shell_radii
from jaxfit.search.lowrank.products import FEW_ROTATIONS, Coefficients, Features, clusters_of
from jaxfit.search.problem import Problem, ball_offsets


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

Z_BIT, Y_BIT, X_BIT = 4, 2, 1
PARITIES = 8
_MIRRORS_ZYX = 1 - 2 * np.indices((2, 2, 2)).reshape(3, PARITIES)


class Volumes(NamedTuple):
    """One basis, as the devices use it. The rank is padded, and the padding's coefficients are zero."""

    table: EitherArray  # (parities, depth, points of the octant)
    rows: EitherArray  # (families, rank), where each volume of the basis lies among those parities × depth


class _Placed(NamedTuple):
    """A basis whose volumes are sorted by family, each family with the same padded rank."""

    basis: Basis
    places: np.ndarray  # of each volume, counted through all the families
    families: int
    padded_rank: int  # of all the families together


class Factors(NamedTuple):
    """All that a device needs to estimate the score of every rotation at any position."""

    flat_map: jax.Array
    flat_square: jax.Array | None  # None unless NCC needs it and it is not simply `flat_map` squared
    flat_offsets: np.ndarray  # (mirrors, points of the octant)
    kernel: Volumes
    weights: Volumes | None  # CC has no use for the weights
    coefficients: Coefficients
    shared_weights: jax.Array | None  # (families, clusters, rank): the mean of each cluster's coefficients
    rotation_indices: EitherArray  # (images, clusters, members)


def make_factors(problem: Problem, bases: Bases, rotations: np.ndarray, dtype: str) -> Factors:
    """Tabulate the bases, with coefficients of type `dtype` for each of the rotations (n, 3, 3)."""
    offsets, clusters = mirrored_offsets(problem), clusters_of(rotations)
    least = SHARED_SIZES if len(rotations) <= FEW_ROTATIONS else LEAST_SIZES
    point_count = devices.padded_size(
        offsets.shape[1], on_gpu_at_least=least.points, multiple=POINTS_MULTIPLE
    )
    families = len(clusters.indices)
    placed = [
        _place(basis, families, rank)
        for basis, rank in zip(bases, (least.kernel_rank, least.weights_rank), strict=True)
        if basis
    ]
    wigners = [wigner_tables(one.basis, one.places, one.padded_rank) for one in placed]
    turn = devices.jitted(_coefficients, families=families, dtype=dtype)
    coefficients, shared_weights = turn(wigners, clusters.rotations)
    volumes = _tabulate(problem, placed, point_count, dtype)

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


def _place(basis: Basis, families: int, least_gpu_rank: int) -> _Placed:
    of_volumes = families_of(basis) % families
    padded_rank = devices.padded_size(
        families * int(np.bincount(of_volumes).max()), on_gpu_at_least=least_gpu_rank, multiple=RANK_MULTIPLE
    )
    return _Placed(basis, rows_by_kind(of_volumes, padded_rank // families), families, padded_rank)


def _coefficients(
    wigners: list["WignerTables"], rotations: jax.Array, *, families: int, dtype: str
) -> tuple[Coefficients, jax.Array | None]:
    """For rotations (clusters, members, 3, 3); and those of the weights averaged over each cluster."""
    in_parts = [
        turned_coefficients(wigner, rotations.reshape(COEFFICIENT_PARTS, -1, 3, 3), dtype)
        for wigner in wigners
    ]
    shape = *rotations.shape[:2], families, -1
    kernel, *weights = (jnp.moveaxis(parts.reshape(shape), 2, 0) for parts in in_parts)
    if not weights:
        return Coefficients(kernel, None), None
    return Coefficients(kernel, weights[0]), weights[0].mean(2)


def _tabulate(problem: Problem, placed: list[_Placed], point_count: int, dtype: str) -> list[Volumes]:
    """A GPU makes the volumes sooner than it could be sent them."""
    on_gpu, degree = devices.on_gpu(), max(one.basis.table_degree for one in placed)
    shell_count = round_up(max(placed[0].basis.profiles.shape[1], SHARED_SHELLS), per_octave=1)
    depths = [_depth(one.basis, one.padded_rank) for one in placed]
    layouts = [
        sort_by_parity(one.basis, depth, shell_count) for one, depth in zip(placed, depths, strict=True)
    ]
    degree = max(degree, SHARED_DEGREE) if on_gpu else degree
    tables = octant_tables(problem.radius, problem.filtered.oversampling, degree, shell_count, point_count)
    if on_gpu:
        # The square of a bright map could overflow float16. The rounding of bfloat16 averages out.
        make = devices.jitted(octant_volumes, dtype="bfloat16" if dtype == "float16" else dtype)
        volumes = make(layouts, devices.resident(tables.angular, "octant", lambda: tables))
    else:
        volumes = octant_volumes(layouts, tables, dtype=dtype)
    return list(map(Volumes, volumes, map(_rows_by_family, placed, depths)))


def _rows_by_family(placed: _Placed, depth: int) -> np.ndarray:
    rows = np.zeros(placed.padded_rank, np.int32)
    rows[placed.places] = rows_by_kind(parities_of(placed.basis), depth)
    return rows.reshape(placed.families, -1)


def _depth(basis: Basis, padded_rank: int) -> int:
    """The number of rows that each parity gets in the table of volumes.

    A parity holds about an eighth of the volumes. An eighth of the padded rank with some rows to spare is
    usually enough, and then the table's shape depends on that rank alone.
    """
    even_share = padded_rank // PARITIES
    usual = even_share + (min(even_share, SPARE_GPU_ROWS) if devices.on_gpu() else SPARE_CPU_ROWS)
    fullest = int(np.bincount(parities_of(basis)).max())
    return max(usual, devices.padded_size(fullest, on_gpu_at_least=LEAST_GPU_DEPTH))


def winners_at(factors: Factors, flat_positions: jax.Array, *, way: str) -> tuple[jax.Array, jax.Array]:
    """For each position the index of the rotation with the best estimate, and that estimate."""
    apart = way != products.IN_CHUNKS and factors.rotation_indices.size > FEW_ROTATIONS
    features = features_at(factors, flat_positions, apart=apart)
    places, estimates = products.best_rotations(
        factors.coefficients, factors.shared_weights, features, way=way
    )
    indices = jnp.asarray(factors.rotation_indices)[places]
    return jnp.maximum(indices, ~indices), estimates


def features_at(factors: Factors, flat_positions: jax.Array, *, apart: bool = False) -> Features:
    """`apart` takes the parities one by one. That is quicker on a GPU, but takes longer to compile."""

    def folded(mirrored: list[jax.Array]) -> list[jax.Array] | jax.Array:
        folds = [fold.astype(factors.kernel.table.dtype) for fold in fold_octants(mirrored)]
        # To stack them, a GPU would read all eight mirrors for each fold.
        return folds if apart else jnp.stack(folds)

    def correlate(volumes: Volumes, folds: list[jax.Array] | jax.Array) -> jax.Array:
        """Each volume with its own parity of the folded map (parities, points, positions)."""
        multiply = partial(jnp.matmul, preferred_element_type=factors.flat_map.dtype)
        if isinstance(folds, list):
            by_parity: list[jax.Array] | jax.Array = list(map(multiply, volumes.table, folds))
        else:
            by_parity = multiply(volumes.table, folds)
        return jnp.concatenate(by_parity)[volumes.rows].astype(factors.coefficients.kernel.dtype)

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


# The coefficients of a turned template.


class WignerTables(NamedTuple):
    """What `turned_coefficients` needs of a basis, padded with zeros to a fixed rank."""

    coefficients: np.ndarray  # (rank,)
    orders: np.ndarray  # (rank,)
    partners: np.ndarray  # (rank,), the index of the volume that has the same profile and the opposite order
    runs: np.ndarray  # (rank,), the number of each volume's run
    quarter_turn: np.ndarray  # (rank, orders from −MAX_DEGREE up): each row of J, within its own run


def wigner_tables(basis: Basis, places: np.ndarray, padded_rank: int) -> WignerTables:
    """`places` (rank,) says where each of the volumes goes."""
    matrices = harmonics.quarter_turns(basis.table_degree)
    quarter_turn = np.zeros((padded_rank, 2 * MAX_DEGREE + 1), np.float32)
    coefficients = np.zeros(padded_rank, np.float32)
    orders, partners, runs = np.zeros((3, padded_rank), np.int32)
    for run, degree in basis.runs():
        quarter_turn[places[run], MAX_DEGREE - degree : MAX_DEGREE + degree + 1] = matrices[degree]
    runs[places] = np.cumsum(basis.orders == -basis.degrees)
    coefficients[places], orders[places] = basis.coefficients, basis.orders
    partners[places] = places[np.arange(basis.rank) - 2 * basis.orders]
    return WignerTables(coefficients, orders, partners, runs, quarter_turn)


def turned_coefficients(wigner: WignerTables, rotations: jax.Array, dtype: str) -> jax.Array:
    """D(R) c for rotations (parts, n, 3, 3), with the shape (parts, n, rank). One part is done at a time."""
    in_same_run = wigner.runs[:, None] == wigner.runs
    quarter_turn = jnp.where(in_same_run, wigner.quarter_turn[:, wigner.orders + MAX_DEGREE], 0)

    def of_part(part: jax.Array) -> jax.Array:
        alpha, beta, gamma = euler_angles(part)
        # The coefficients are rows, so a product with J on the right applies Jᵀ.
        coefficients = _turn_about_z(wigner, jnp.asarray(wigner.coefficients), gamma)
        coefficients = _turn_about_z(wigner, coefficients @ quarter_turn, beta)
        return _turn_about_z(wigner, coefficients @ quarter_turn.T, alpha).astype(dtype)

    return jax.lax.map(of_part, rotations)


def _turn_about_z(wigner: WignerTables, coefficients: jax.Array, angles: jax.Array) -> jax.Array:
    """Z(θ) c for each angle: the new coefficient of order m is c[m] cos mθ − c[−m] sin mθ."""
    phases = angles[:, None] * wigner.orders
    return coefficients * jnp.cos(phases) - coefficients[..., wigner.partners] * jnp.sin(phases)


# The basis over one octant of the ball.


def parities_of(basis: Basis) -> np.ndarray:
    """The parity of each volume, of shape (rank,). It is that of the volume's harmonic."""
    is_sine, order = basis.orders < 0, abs(basis.orders)
    return Z_BIT * ((basis.degrees + order) % 2) + Y_BIT * is_sine + X_BIT * ((order + is_sine) % 2)


def families_of(basis: Basis) -> np.ndarray:
    """Of each volume. The bits 1 and 2 say whether the half turns about x and about y change its sign."""
    z, y, x = (parities_of(basis) & bit > 0 for bit in (Z_BIT, Y_BIT, X_BIT))
    return (y ^ z) + 2 * (x ^ z)


def mirrored_offsets(problem: Problem) -> np.ndarray:
    """The octant's points under each mirror, as offsets into the flat maps, of shape (mirrors, points)."""
    offsets_zyx = ball_offsets(problem.radius, step=problem.filtered.oversampling, octant=True)
    return problem.flat_offsets(_MIRRORS_ZYX[:, :, None] * offsets_zyx[:, None])


class Layout(NamedTuple):
    """A basis's volumes sorted by parity, into a table of the shape (parities, depth) with empty rows."""

    profiles: np.ndarray  # (parities, depth, shells)
    harmonics: np.ndarray  # (parities, depth), the index of each


def rows_by_kind(kinds: np.ndarray, depth: int) -> np.ndarray:
    """Where each volume goes in a table that has `depth` rows for each kind, such as a parity or a family."""
    rows = np.empty(len(kinds), np.int32)
    for kind in range(kinds.max() + 1):
        members = kinds == kind
        rows[members] = kind * depth + np.arange(members.sum())
    return rows


def sort_by_parity(basis: Basis, depth: int, shell_count: int) -> Layout:
    rows = rows_by_kind(parities_of(basis), depth)
    profiles = np.zeros((PARITIES * depth, shell_count), np.float32)
    indices = np.zeros(PARITIES * depth, np.int32)
    profiles[rows, : basis.profiles.shape[1]] = basis.profiles
    indices[rows] = basis.degrees * (basis.degrees + 1) + basis.orders
    return Layout(profiles.reshape(PARITIES, depth, -1), indices.reshape(PARITIES, depth))


class OctantTables(NamedTuple):
    """What the volumes of any basis are made of, at the octant's points. Beyond those, it holds zeros."""

    radial: EitherArray  # (shells, points): interpolates a profile, and weighs each point by its volume
    angular: EitherArray  # (harmonics, points)


@lru_cache(maxsize=16)
def octant_tables(
    radius: int, step: int, max_degree: int, shell_count: int, point_count: int
) -> OctantTables:
    offsets_zyx, radii = ball_offsets(radius, step=step, octant=True), shell_radii(radius, step)
    radial = np.maximum(0, 1 - abs(np.linalg.norm(offsets_zyx, axis=0) - radii[:, None]) / radii[1])
    radial *= step**3 / 2.0 ** (offsets_zyx == 0).sum(0)  # a point on a mirror plane is read twice
    points_xyz = offsets_zyx[::-1].T
    angular = np.zeros(((max_degree + 1) ** 2, point_count), np.float32)

    def fill(part: slice) -> None:
        angular[:, part] = workers.call(harmonics.harmonics, points_xyz[part], max_degree)

    cores.for_slabs(fill, len(points_xyz), len(angular))
    angular[1:, 0] = 0  # the first point is the centre, which has no direction
    return OctantTables(pad_to(pad_to(radial.astype(np.float32), shell_count), point_count, axis=1), angular)


def octant_volumes(layouts: list[Layout], tables: OctantTables, *, dtype: str) -> list[EitherArray]:
    """Each of shape (parities, depth, points), by NumPy or by JAX."""
    return [((one.profiles @ tables.radial) * tables.angular[one.harmonics]).astype(dtype) for one in layouts]


def fold_octants(mirrored: list[jax.Array]) -> list[jax.Array]:
    """From the map under each of the eight mirrors to its fold for each parity.

    Along one axis after another, each pair of mirror images gives way to its sum, which the even volumes
    meet, and its difference, which the odd ones meet.
    """
    for bit in (Z_BIT, Y_BIT, X_BIT):
        mirrored = [
            mirrored[i ^ bit] - mirrored[i] if i & bit else mirrored[i] + mirrored[i ^ bit]
            for i in range(PARITIES)
        ]
    return mirrored
