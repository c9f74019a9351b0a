"""Sums over the template's ball, done over an eighth of it.

Every volume b of a basis is even or odd in each of z, y and x. That is its parity. So

    Σ_ball b(u) T(p + u) = Σ_octant b(u) Σ_mirrors ± T(p + mirror(u)),

where the signs depend only on the parity. The map is folded once for each of the eight parities, and
each volume then meets only its own fold, which is an eighth of the work.

Parities and mirrors are both numbered by three bits: 4 for z, 2 for y and 1 for x. A set bit means that
the volume is odd along that axis, or that the mirror reverses it.
"""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.search.lowrank import harmonics
from jaxfit.search.lowrank.basis import Basis
from jaxfit.search.lowrank.expansion import shell_radii
from jaxfit.search.problem import Problem, ball_offsets

Z_BIT, Y_BIT, X_BIT = 4, 2, 1
PARITIES = 8
_MIRRORS_ZYX = 1 - 2 * np.indices((2, 2, 2)).reshape(3, PARITIES)


def parities_of(basis: Basis) -> np.ndarray:
    """The parity of each volume, of shape (rank,). It is that of the volume's harmonic."""
    is_sine, order = basis.orders < 0, abs(basis.orders)
    return Z_BIT * ((basis.degrees + order) % 2) + Y_BIT * is_sine + X_BIT * ((order + is_sine) % 2)


def mirrored_offsets(problem: Problem) -> np.ndarray:
    """The octant's points under each mirror, as offsets into the flat maps, of shape (mirrors, points)."""
    offsets_zyx = ball_offsets(problem.radius, step=problem.filtered.oversampling, octant=True)
    return problem.flat_offsets(_MIRRORS_ZYX[:, :, None] * offsets_zyx[:, None])


def volumes_by_parity(
    problem: Problem, basis: Basis, parities: np.ndarray, *, depth: int, point_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The volumes at the octant's points, sorted by their `parities`; and the row that each went to.

    The table is padded with zeros to the shape (parities, depth, point_count). Rows are counted through
    its first two axes together.
    """
    rows = np.empty(basis.rank, np.int32)
    for parity in range(PARITIES):
        members = parities == parity
        rows[members] = parity * depth + np.arange(members.sum())

    radial, angular = _octant_tables(problem.radius, problem.filtered.oversampling, basis.table_degree)
    table = np.zeros((PARITIES * depth, point_count), problem.filtered.density.values_zyx.dtype)
    for run, degree in basis.runs():  # one run at a time, since all at once would not fit in the cache
        profile = basis.profiles[run.start] @ radial
        table[rows[run], : len(profile)] = profile * angular[harmonics.of_degree(degree)]
    return table.reshape(PARITIES, depth, point_count), rows


@lru_cache(maxsize=16)
def _octant_tables(radius: int, step: int, max_degree: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrix (shells, points) that reads a profile at the octant's points, and the harmonics there.

    The matrix interpolates linearly between shells, and includes the volume that each point stands for.
    """
    offsets_zyx, radii = ball_offsets(radius, step=step, octant=True), shell_radii(radius, step)
    radial = np.maximum(0, 1 - abs(np.linalg.norm(offsets_zyx, axis=0) - radii[:, None]) / radii[1])
    radial *= step**3 / 2.0 ** (offsets_zyx == 0).sum(0)  # a point on a mirror plane is read twice
    angular = harmonics.harmonics(offsets_zyx[::-1].T, max_degree)
    angular[1:, 0] = 0  # the first point is the centre, which has no direction
    return radial.astype(np.float32), angular.astype(np.float32)


def fold(mirrored: list[jax.Array]) -> jax.Array:
    """From the map under each of the eight mirrors to its fold for each parity, stacked on a first axis.

    Along one axis after another, each pair of mirror images gives way to its sum, which the even volumes
    meet, and its difference, which the odd ones meet.
    """
    for bit in (Z_BIT, Y_BIT, X_BIT):
        mirrored = [
            mirrored[i ^ bit] - mirrored[i] if i & bit else mirrored[i] + mirrored[i ^ bit]
            for i in range(PARITIES)
        ]
    return jnp.stack(mirrored)
