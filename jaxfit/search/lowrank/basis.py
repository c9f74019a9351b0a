"""A few hundred volumes that nearly span all the rotations of a template.

A filter is the kernel or the weights of `ops.scores`. On spheres about the template's centre,

    f(r, direction) = Σ_lm f_lm(r) Y_lm(direction),

and the array of the f_lm(r), of shape (harmonics, shells), is called its expansion. Lengths are in voxels.

A rotation mixes only harmonics of the same degree. So the principal components of all the turned
templates are, exactly, radial profiles times harmonics, and the profiles come from one small
eigenproblem for each degree. No template is ever turned.

A tomogram's missing wedge does not turn with the template, and so mixes the degrees. There the components
come from a sample of turned templates, by `leading_components`.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from jaxfit import cores, ops
from jaxfit.maps.filters import SHELL_CYCLES
from jaxfit.ops.scores import kernel_and_weights
from jaxfit.runtime import workers
from jaxfit.search.lowrank import harmonics
from jaxfit.search.problem import Problem

# A step is the spacing at which the template needs to be sampled: `FilteredMap.oversampling` voxels.
SHELLS_PER_STEP = 1.5
HIGHEST_CYCLES_PER_STEP = 0.55  # the map's spectrum counts up to here, a little past Nyquist's 0.5
MAX_DEGREE = 96
DEGREE_MULTIPLE = 4  # the highest degree takes few values, so that templates share the cached tables
# The highest degrees are dropped whole, which saves their eigenproblems, for up to this share of the loss.
TAIL_SHARE = 0.05
TABLE_DEGREE_MULTIPLE = 8  # see `Basis.table_degree`
SPARE_COMPONENTS, SUBSPACE_ROUNDS = 16, 2  # the components then hold all but a per cent of what they could


class Basis(NamedTuple):
    """Volumes that are each a radial profile times a harmonic.

    They come in runs of 2l + 1 that share a profile and a degree l, and have the orders −l to l. A
    rotation mixes the volumes of a run with each other, and with no others.
    """

    profiles: np.ndarray  # (rank, shells)
    degrees: np.ndarray  # (rank,)
    orders: np.ndarray  # (rank,)
    coefficients: np.ndarray  # (rank,), of the template before it is turned
    dropped: float  # the power left out, in the units of the tolerance

    @property
    def rank(self) -> int:
        return len(self.degrees)

    @property
    def table_degree(self) -> int:
        """A degree above all of this basis's. It takes few values, so that bases share cached tables."""
        return TABLE_DEGREE_MULTIPLE * (int(self.degrees.max()) // TABLE_DEGREE_MULTIPLE + 1)

    def runs(self) -> Iterator[tuple[slice, int]]:
        """Where each run lies, and its degree."""
        for start in np.flatnonzero(self.orders == -self.degrees):
            yield slice(start, start + 2 * self.degrees[start] + 1), self.degrees[start]


class Bases(NamedTuple):
    """A basis for each filter of the score."""

    kernel: Basis
    weights: Basis | None  # CC has no use for the weights


class Shells(NamedTuple):
    """The spheres on which a filter is expanded."""

    radius: int  # of the outermost
    step: int
    degree: int  # the highest


class _Component(NamedTuple):
    """An eigenvector of one degree's eigenproblem. It becomes one run of a basis."""

    degree: int
    vector: np.ndarray  # (2l + 1,)


def make_bases(problem: Problem, tolerance: float) -> Bases:
    """Bases for the kernel and, under NCC, for the weights.

    The kernel may lose the share `tolerance` of the power of its correlation with this map.

    The weights give the map's local variance, which is about 1, and may get it wrong by `tolerance`,
    as a root mean square. So their loss of power is absolute, is at most `tolerance` squared, and is
    measured against the square of the map.
    """
    _ = problem.filtered.density  # here, since it may need a device
    spectra = cores.begin(lambda: problem.filtered.power)
    shells = shells_of(problem)
    expansions = workers.call(expanded_filters, shells, problem.cubes, problem.template.normalised)
    map_spectrum, square_spectrum = spectra()

    def basis(expansion: np.ndarray, spectrum: np.ndarray, loss: float, *, relative: bool) -> Basis:
        return workers.call(
            partial(_principal_components, relative=relative), shells, expansion, spectrum, loss
        )

    if not problem.template.normalised:
        return Bases(basis(expansions[0], map_spectrum, tolerance, relative=True), None)
    of_weights = cores.begin(lambda: basis(expansions[1], square_spectrum, tolerance**2, relative=False))
    return Bases(basis(expansions[0], map_spectrum, tolerance, relative=True), of_weights())


def _principal_components(
    shells: Shells, expansion: np.ndarray, spectrum: np.ndarray, tolerance: float, *, relative: bool
) -> Basis:
    """The leading principal components of all the rotations of a filter.

    Let A_l, of shape (2l + 1, shells), be the rows of the expansion that have degree l, and H_l the
    map's response to that degree. With B_l = A_l H_lᵀ, the eigenproblem of the degree is

        B_l B_lᵀ v = λ v.

    The eigenvectors are orthonormal, so A_l = Σ_v v (vᵀ A_l). Each term is a run of volumes with the
    profile vᵀ A_l and the coefficients v. Leaving the term out loses the power λ.

    Args:
        shells: On which the filter was expanded.
        expansion: The filter, of shape (harmonics, shells).
        spectrum: The map's, as `map_response` takes it.
        tolerance: The power that may be lost.
        relative: Whether the tolerance is a share of the filter's power. Degree 0 does not count
            towards that power, because it cannot tell one rotation from another.
    """
    response = map_response(shells, spectrum)
    blocks = [expansion[harmonics.of_degree(degree)] for degree in range(len(response))]
    weighted = [block @ matrix.T for block, matrix in zip(blocks, response, strict=True)]
    degree_powers = np.array([np.vdot(block, block) for block in weighted], float)
    unit_power = degree_powers[1:].sum() if relative else 1
    allowed_loss = tolerance * unit_power

    degree_count = _degrees_needed(degree_powers, TAIL_SHARE * allowed_loss)
    components, loss = _strongest_components(
        weighted[:degree_count], allowed_loss, lost_already=degree_powers[degree_count:].sum()
    )
    dropped = float(loss / max(unit_power, 1e-30))  # a sphere has no power above degree 0
    return _basis_of(components, blocks, dropped)


def _degrees_needed(degree_powers: np.ndarray, allowed_loss: float) -> int:
    """How many degrees to keep, from 0 up, so that all the higher ones hold `allowed_loss` at most."""
    power_above = degree_powers.sum() - np.cumsum(degree_powers)
    return int(np.argmax(power_above <= allowed_loss)) + 1


def _strongest_components(
    weighted: list[np.ndarray], allowed_loss: float, *, lost_already: float
) -> tuple[list[_Component], float]:
    """Solve the eigenproblem of each B_l in `weighted`, and drop components while the loss allows it.

    A component of degree l adds 2l + 1 to the rank, so those with the least λ / (2l + 1) go first.
    Returns the others in order of degree, and all the power that is then lost.
    """
    solutions = [np.linalg.eigh(block @ block.T) for block in weighted]
    # A degree has as many eigenvalues as harmonics, so one list of them all is indexed as harmonics are.
    degrees, _ = harmonics.degrees_and_orders(len(weighted) - 1)
    powers = np.concatenate([solution.eigenvalues for solution in solutions]).astype(float)
    powers[0] = np.inf  # degree 0 is never dropped

    weakest_first = np.argsort(powers / (2 * degrees + 1))
    loss_by_count = lost_already + np.concatenate([[0], np.cumsum(powers[weakest_first])])
    dropped_count = max(int(np.searchsorted(loss_by_count, allowed_loss, side="right")) - 1, 0)

    kept = np.sort(weakest_first[dropped_count:])
    components = [
        _Component(degree, solutions[degree].eigenvectors[:, index - degree**2])
        for index, degree in zip(kept.tolist(), degrees[kept].tolist(), strict=True)
    ]
    return components, loss_by_count[dropped_count]


def _basis_of(components: list[_Component], blocks: list[np.ndarray], dropped: float) -> Basis:
    """Write each component out as its run of 2l + 1 volumes. `blocks` holds A_l for each degree."""
    degrees = np.array([component.degree for component in components])
    run_lengths = 2 * degrees + 1
    return Basis(
        profiles=np.repeat([vector @ blocks[degree] for degree, vector in components], run_lengths, axis=0),
        degrees=np.repeat(degrees, run_lengths),
        orders=np.concatenate([np.arange(-degree, degree + 1) for degree, _ in components]),
        coefficients=np.concatenate([component.vector for component in components]),
        dropped=dropped,
    )


def leading_components(overlaps: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The principal components of n templates S, from their overlaps S Sᵀ, by subspace iteration.

    Returns M and C, both of shape (n, rank). The rows of Mᵀ S are orthonormal, and S ≈ C Mᵀ S. A whole `eigh`
    would take longer than the search.
    """
    applied = overlaps[:, np.linspace(0, len(overlaps) - 1, rank + SPARE_COMPONENTS, dtype=int)]
    for _ in range(SUBSPACE_ROUNDS):
        subspace = np.linalg.qr(applied).Q
        applied = overlaps @ subspace
    powers, vectors = np.linalg.eigh(subspace.T @ applied)
    # A round particle has fewer components than the rank. The floor keeps the others' rounding small.
    scaled = vectors[:, -rank:] / np.sqrt(np.maximum(powers[-rank:], 1e-3 * powers[-1] / rank))
    return subspace @ scaled, applied @ scaled


# The expansion of a filter, and what a profile is worth in a given map.


def shell_radii(radius: int, step: int) -> np.ndarray:
    """The radii at which profiles are stored: evenly spaced, from the centre to the rim of the ball."""
    return np.linspace(0, radius, int(SHELLS_PER_STEP * radius / step) + 1, dtype=np.float32)


def shells_of(problem: Problem) -> Shells:
    return Shells(problem.radius, problem.filtered.oversampling, highest_degree(problem))


def highest_degree(problem: Problem) -> int:
    """The degree at which the expansion stops.

    A harmonic of degree l goes through l cycles round a great circle. So the degree that is needed is
    the length of the ball's rim in resolution lengths. That is rounded to the nearest `DEGREE_MULTIPLE`,
    and one more multiple is added.
    """
    cycles_round_the_rim = (
        2 * np.pi * problem.radius * problem.filtered.voxel_size / problem.filtered.resolution
    )
    return min(MAX_DEGREE, DEGREE_MULTIPLE * int(cycles_round_the_rim / DEGREE_MULTIPLE + 1.5))


def filters_on_shells(
    shells: Shells, cubes: Sequence[np.ndarray], normalised: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and the weights at the quadrature's points on each shell, as (azimuths, rings, shells).

    The points are not evenly spread, so the sums that normalise the filters weigh each point by the
    volume that it stands for: its solid angle times r² Δr.
    """
    radii = shell_radii(shells.radius, shells.step)
    sphere, spacing = harmonics.quadrature(shells.degree), radii[1]
    points_zyx = sphere.directions_zyx[..., None] * radii + shells.radius
    volumes = np.broadcast_to(sphere.ring_areas[:, None] * radii**2 * spacing, points_zyx.shape[1:])
    # As one complex volume, both are read at the cost of one.
    both = ops.interpolate(cubes[0] + 1j * cubes[1], np.moveaxis(points_zyx, 0, -1), xp=np).ravel()
    template, mask = both.real, both.imag
    kernel, weights = kernel_and_weights(template, mask, normalised=normalised, volumes=volumes.ravel())
    return kernel.reshape(volumes.shape), weights.reshape(volumes.shape)


def expanded_filters(shells: Shells, cubes: Sequence[np.ndarray], normalised: bool) -> list[np.ndarray]:
    """The expansion (harmonics, shells) of the kernel, and under NCC that of the weights."""
    filters = filters_on_shells(shells, cubes, normalised)[: 1 + normalised]
    return cores.each(harmonics.quadrature(shells.degree).expand, filters)


def map_response(shells: Shells, spectrum: np.ndarray) -> np.ndarray:
    """For each degree l, the matrix H_l that takes a profile to what the map makes of it.

    `spectrum` is the map's power P(k) at the frequencies `SHELL_CYCLES`, and the result has the shape
    (degrees, frequencies, shells):

        H_l[k, r] = sqrt(P(k)) · sqrt(4π) j_l(2πkr) r² Δr.

    Correlate a filter with the map. The mean square of the result, over all the filter's rotations and
    all positions, is then Σ_lm |H_l f_lm|². This is the "power" by which a basis is chosen.
    """
    hankel = _hankel_transforms(*shells)
    frequency_count = hankel.shape[1]
    return hankel * np.sqrt(spectrum[:frequency_count, None]).astype(np.float32)


@lru_cache(maxsize=32)
def _hankel_transforms(radius: int, step: int, max_degree: int) -> np.ndarray:
    """For each degree, the matrix from a profile to its root-mean-square amplitude at each frequency."""
    radii = shell_radii(radius, step)
    frequencies, spacing = SHELL_CYCLES[HIGHEST_CYCLES_PER_STEP / step > SHELL_CYCLES], radii[1]
    bessel = harmonics.spherical_bessel(2 * np.pi * np.outer(frequencies, radii), max_degree)
    return (bessel * np.sqrt(4 * np.pi) * radii**2 * spacing).astype(np.float32)
