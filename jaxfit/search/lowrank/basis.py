"""A few hundred volumes that nearly span all the rotations of a template.

A rotation mixes only harmonics of the same degree. So the principal components of all the turned
templates are, exactly, radial profiles times harmonics, and the profiles come from one small
eigenproblem for each degree. No template is ever turned.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxfit.search.lowrank import harmonics
from jaxfit.search.lowrank.expansion import expand, filters_on_shells, map_response
from jaxfit.search.problem import Problem

# The highest degrees are dropped whole, which saves their eigenproblems, for up to this share of the loss.
TAIL_SHARE = 0.05
TABLE_DEGREE_MULTIPLE = 8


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
    kernel, weights = filters_on_shells(problem)
    map_spectrum, square_spectrum = problem.filtered.power
    kernel_basis = _principal_components(
        expand(problem, kernel), map_response(problem, map_spectrum), tolerance, relative=True
    )
    if not problem.template.normalised:
        return Bases(kernel_basis, None)
    weights_basis = _principal_components(
        expand(problem, weights), map_response(problem, square_spectrum), tolerance**2, relative=False
    )
    return Bases(kernel_basis, weights_basis)


def _principal_components(
    expansion: np.ndarray, response: np.ndarray, tolerance: float, *, relative: bool
) -> Basis:
    """The leading principal components of all the rotations of a filter.

    Let A_l, of shape (2l + 1, shells), be the rows of the expansion that have degree l, and H_l the
    map's response to that degree. With B_l = A_l H_lᵀ, the eigenproblem of the degree is

        B_l B_lᵀ v = λ v.

    The eigenvectors are orthonormal, so A_l = Σ_v v (vᵀ A_l). Each term is a run of volumes with the
    profile vᵀ A_l and the coefficients v. Leaving the term out loses the power λ.

    Args:
        expansion: The filter, of shape (harmonics, shells).
        response: From `map_response`, of shape (degrees, frequencies, shells).
        tolerance: The power that may be lost.
        relative: Whether the tolerance is a share of the filter's power. Degree 0 does not count
            towards that power, because it cannot tell one rotation from another.
    """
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
