"""A few hundred volumes that span all rotations of a template, and each rotation's coefficients.

Rotations mix harmonics of one degree only. So the principal components of all the turned templates
are, exactly, radial profiles times harmonics, and the profiles come from one small eigenproblem for
each degree. A rotation's coefficients then follow from Wigner's matrices: no template is ever turned.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.maps.filters import SHELL_CYCLES
from jaxfit.maps.twins import interpolate
from jaxfit.ops.scores import kernel_and_weights
from jaxfit.ops.sizes import pad_to
from jaxfit.search.lowrank import harmonics
from jaxfit.search.problem import Problem, ball_offsets

SHELLS_PER_STEP = 1.5
MAX_DEGREE = 96
MIRRORS_ZYX = 1 - 2 * np.indices((2, 2, 2)).reshape(3, 8)


class Basis(NamedTuple):
    """Volumes in runs of 2l + 1: one profile times each harmonic of degree l."""

    profiles: np.ndarray  # (rank, shells)
    degrees: np.ndarray  # (rank,)
    orders: np.ndarray  # (rank,)
    coefficients: np.ndarray  # (rank,), of the template as it lies
    dropped: float  # the power left out, in the units of the tolerance

    @property
    def rank(self) -> int:
        return len(self.degrees)

    def runs(self) -> Iterator[tuple[slice, int]]:
        """Where each run lies, and its degree."""
        for start in np.flatnonzero(self.orders == -self.degrees):
            yield slice(start, start + 2 * self.degrees[start] + 1), self.degrees[start]

    @property
    def parities(self) -> np.ndarray:
        """Each volume is even or odd in z, in y and in x: which, as three bits."""
        sine, order = self.orders < 0, abs(self.orders)
        return 4 * ((self.degrees + order) % 2) + 2 * sine + (order + sine) % 2


class Turning(NamedTuple):
    """What `turned_coefficients` needs, padded to a fixed rank."""

    coefficients: np.ndarray
    orders: np.ndarray
    partners: np.ndarray  # where the same profile has the opposite order
    quarter_turn: np.ndarray


def make_bases(problem: Problem, tolerance: float) -> list[Basis]:
    """Bases for the kernel and, under NCC, the weights.

    Components are ranked by how much of their correlation with this map they carry. The kernel may
    lose `tolerance` of its power; the local variance, which is about 1, may be off by `tolerance` RMS.
    """
    step, max_degree = problem.filtered.oversampling, _max_degree(problem)
    radii, sphere = _shell_radii(problem.radius, step), harmonics.quadrature(max_degree)
    points_zyx = sphere.directions_zyx[..., None] * radii + problem.radius
    volumes = np.broadcast_to(sphere.ring_areas[:, None] * radii**2 * radii[1], points_zyx.shape[1:])
    template, mask = (interpolate(cube, points_zyx).ravel() for cube in problem.cubes)
    filters = kernel_and_weights(
        template, mask, normalised=problem.template.normalised, volumes=volumes.ravel()
    )

    bases = []
    for index in range(1 + problem.template.normalised):
        expansion = sphere.expand(filters[index].reshape(volumes.shape))
        hankel = _hankel_transforms(problem.radius, step, max_degree)
        response = hankel * np.sqrt(problem.filtered.power[index][: hankel.shape[1], None]).astype(np.float32)
        bases.append(
            _principal_components(expansion, response, tolerance ** (1 + index), relative=index == 0)
        )
    return bases


def _max_degree(problem: Problem) -> int:
    cycles_round_the_rim = (
        2 * np.pi * problem.radius * problem.filtered.density.voxel_size / problem.filtered.resolution
    )
    return min(MAX_DEGREE, 4 * int(cycles_round_the_rim / 4 + 1.5))


def _shell_radii(radius: int, step: int) -> np.ndarray:
    return np.linspace(0, radius, int(SHELLS_PER_STEP * radius / step) + 1, dtype=np.float32)


@lru_cache(maxsize=32)
def _hankel_transforms(radius: int, step: int, max_degree: int) -> np.ndarray:
    """For each degree, the matrix from a profile to its root-mean-square amplitude in each shell."""
    radii = _shell_radii(radius, step)
    phases = 2 * np.pi * np.outer(SHELL_CYCLES[0.55 / step > SHELL_CYCLES], radii)
    return (harmonics.spherical_bessel(phases, max_degree) * np.sqrt(4 * np.pi) * radii**2 * radii[1]).astype(
        np.float32
    )


def _principal_components(
    expansion: np.ndarray, response: np.ndarray, tolerance: float, *, relative: bool
) -> Basis:
    blocks = [expansion[degree**2 : (degree + 1) ** 2] for degree in range(len(response))]
    felt = [block @ matrix.T for block, matrix in zip(blocks, response, strict=True)]
    totals = np.array([np.vdot(part, part) for part in felt], float)
    allowed = tolerance * (totals[1:].sum() if relative else 1)  # degree 0 cannot tell rotations apart
    top = int(np.argmax(totals.sum() - np.cumsum(totals) <= 0.05 * allowed))

    spectra = [np.linalg.eigh(part @ part.T) for part in felt[: top + 1]]
    degrees = np.repeat(np.arange(top + 1), 2 * np.arange(top + 1) + 1)
    powers = np.concatenate([spectrum.eigenvalues for spectrum in spectra]).astype(float)
    powers[0] = np.inf
    by_worth = np.argsort(powers / (2 * degrees + 1))
    lost = totals[top + 1 :].sum() + np.concatenate([[0], np.cumsum(powers[by_worth])])
    cut = max(int(np.searchsorted(lost, allowed, side="right")) - 1, 0)

    kept = np.sort(by_worth[cut:])
    vectors = [
        spectra[degree].eigenvectors[:, k - degree**2] for k, degree in zip(kept, degrees[kept], strict=True)
    ]
    sizes = 2 * degrees[kept] + 1
    return Basis(
        profiles=np.repeat(
            [v @ blocks[degree] for v, degree in zip(vectors, degrees[kept], strict=True)], sizes, axis=0
        ),
        degrees=np.repeat(degrees[kept], sizes),
        orders=np.concatenate([np.arange(-degree, degree + 1) for degree in degrees[kept]]),
        coefficients=np.concatenate(vectors),
        dropped=float(lost[cut] / max(allowed / tolerance, 1e-30)),
    )


@lru_cache(maxsize=16)
def _octant(radius: int, step: int, max_degree: int) -> tuple[np.ndarray, np.ndarray]:
    """In an eighth of the ball: the matrix that interpolates profiles, and the harmonics."""
    offsets_zyx, radii = ball_offsets(radius, step=step, octant=True), _shell_radii(radius, step)
    tents = np.maximum(0, 1 - abs(np.linalg.norm(offsets_zyx, axis=0) - radii[:, None]) / radii[1])
    tents *= step**3 / 2.0 ** (offsets_zyx == 0).sum(0)  # a point on a mirror plane is read twice
    angular = harmonics.harmonics(offsets_zyx[::-1].T, max_degree)
    angular[1:, 0] = 0  # the centre has no direction
    return tents.astype(np.float32), angular.astype(np.float32)


def octant_volumes(basis: Basis, problem: Problem) -> Iterator[tuple[slice, np.ndarray]]:
    """Each run's volumes in an eighth of the ball, (2l + 1, points). All at once would leave the cache."""
    tents, angular = _octant(problem.radius, problem.filtered.oversampling, _table_degree(basis))
    for run, degree in basis.runs():
        yield run, (basis.profiles[run.start] @ tents) * angular[degree**2 : (degree + 1) ** 2]


def make_turning(basis: Basis, padded_rank: int) -> Turning:
    matrices = harmonics.quarter_turns(_table_degree(basis))
    quarter_turn = np.zeros((padded_rank, padded_rank), np.float32)
    for run, degree in basis.runs():
        quarter_turn[run, run] = matrices[degree]
    orders = pad_to(basis.orders, padded_rank).astype(np.int32)
    partners = np.arange(padded_rank, dtype=np.int32) - 2 * orders
    return Turning(pad_to(basis.coefficients.astype(np.float32), padded_rank), orders, partners, quarter_turn)


def _table_degree(basis: Basis) -> int:
    return 8 * (int(basis.degrees.max()) // 8 + 1)


def turned_coefficients(turning: Turning, rotations: jax.Array) -> jax.Array:
    """Coefficients (rotations, rank) of the turned template, by Euler angles about z, y and z."""
    r = rotations
    first = jnp.arctan2(r[:, 1, 2], r[:, 0, 2])
    tilt = jnp.arctan2(jnp.hypot(r[:, 0, 2], r[:, 1, 2]), r[:, 2, 2])
    # Near a pole only the sum or the difference of the two z angles is well defined.
    total = jnp.arctan2(r[:, 1, 0] - r[:, 0, 1], r[:, 0, 0] + r[:, 1, 1])
    difference = jnp.arctan2(-r[:, 1, 0] - r[:, 0, 1], r[:, 1, 1] - r[:, 0, 0])
    last = jnp.where(r[:, 2, 2] > 0, total - first, first - difference)

    def about_z(coefficients: jax.Array, angles: jax.Array) -> jax.Array:
        phases = angles[:, None] * turning.orders
        return coefficients * jnp.cos(phases) - coefficients[..., turning.partners] * jnp.sin(phases)

    coefficients = about_z(jnp.asarray(turning.coefficients), last) @ turning.quarter_turn
    return about_z(about_z(coefficients, tilt) @ turning.quarter_turn.T, first)
