"""Real spherical harmonics: their values, the expansion of a volume in them, and how they rotate.

They are orthonormal. Order m > 0 goes with cos mφ, m < 0 with sin |m|φ; (l, m) has index l² + l + m.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np


def of_degree(degree: int) -> slice:
    """Where the 2l + 1 harmonics of one degree lie among all of them."""
    return slice(degree**2, (degree + 1) ** 2)


def degrees_and_orders(max_degree: int) -> tuple[np.ndarray, np.ndarray]:
    """The l and the m of each harmonic."""
    index = np.arange((max_degree + 1) ** 2)
    degrees = np.sqrt(index).astype(int)
    return degrees, index - degrees * (degrees + 1)


def _legendre(cosines: np.ndarray, max_degree: int) -> np.ndarray:
    """The polar part of each harmonic, shape (degree, |order|, points).

    These are the normalised associated Legendre functions, without the sign (−1)^m. Each degree comes
    from the two below it by the usual recurrence.
    """
    table = np.zeros((max_degree + 1, max_degree + 1, len(cosines)))
    sines = np.sqrt(np.maximum(1 - cosines**2, 0))
    table[0, 0] = np.sqrt(1 / (4 * np.pi))
    for degree in range(1, max_degree + 1):
        orders_sq = np.arange(degree)[:, None] ** 2
        rise = np.sqrt((4 * degree**2 - 1) / (degree**2 - orders_sq))
        fall = np.sqrt(((degree - 1) ** 2 - orders_sq) / abs(4 * (degree - 1) ** 2 - 1))
        table[degree, :degree] = rise * (
            cosines * table[degree - 1, :degree] - fall * table[degree - 2, :degree]
        )
        table[degree, degree] = np.sqrt(1 + 0.5 / degree) * sines * table[degree - 1, degree - 1]
    table[:, 1:] *= np.sqrt(2)
    return table


def _azimuthal(azimuths: np.ndarray, max_degree: int) -> np.ndarray:
    """The azimuthal part, shape (order + max_degree, points)."""
    phases = np.outer(np.arange(max_degree + 1), azimuths)
    return np.concatenate([np.sin(phases[:0:-1]), np.cos(phases)])


def harmonics(points_xyz: np.ndarray, max_degree: int) -> np.ndarray:
    """Every harmonic in the direction of each point (n, 3), shape (harmonics, n)."""
    x, y, z = points_xyz.T
    polar = _legendre(z / np.maximum(np.linalg.norm(points_xyz, axis=1), 1e-12), max_degree)
    degrees, orders = degrees_and_orders(max_degree)
    return polar[degrees, abs(orders)] * _azimuthal(np.arctan2(y, x), max_degree)[orders + max_degree]


class Quadrature(NamedTuple):
    """Points on the unit sphere, in (azimuths, rings), that integrate products of harmonics exactly."""

    directions_zyx: np.ndarray
    ring_areas: np.ndarray  # of one point of each ring
    around: np.ndarray  # (orders, azimuths)
    polar: np.ndarray  # (orders, degrees, rings)

    def expand(self, shells: np.ndarray) -> np.ndarray:
        """Coefficients (harmonics, shells) of values sampled as (azimuths, rings, shells)."""
        max_degree = len(self.ring_areas) - 1
        by_order = (self.around @ shells.reshape(len(shells), -1)).reshape(-1, *shells.shape[1:])
        degrees, orders = degrees_and_orders(max_degree)
        return (self.polar @ by_order)[orders + max_degree, degrees]


@lru_cache(maxsize=16)
def quadrature(max_degree: int) -> Quadrature:
    """Rings at the Gauss–Legendre nodes of the polar angle's cosine, each with evenly spaced points."""
    cosines, ring_weights = np.polynomial.legendre.leggauss(max_degree + 1)
    azimuths = np.linspace(0, 2 * np.pi, 2 * max_degree + 2, endpoint=False)[:, None]
    sines = np.sqrt(1 - cosines**2)
    directions_zyx = np.stack(
        np.broadcast_arrays(cosines, sines * np.sin(azimuths), sines * np.cos(azimuths))
    )
    areas = ring_weights * 2 * np.pi / len(azimuths)
    polar = _legendre(cosines, max_degree)[:, abs(np.arange(-max_degree, max_degree + 1))] * areas
    parts = directions_zyx, areas, _azimuthal(azimuths[:, 0], max_degree), polar.transpose(1, 0, 2)
    return Quadrature(*(np.ascontiguousarray(part, np.float32) for part in parts))


@lru_cache(maxsize=16)
def quarter_turns(max_degree: int) -> list[np.ndarray]:
    """For each degree, the matrix by which the rotation that takes z to y acts on coefficients.

    Turns about z act by sines and cosines alone; with this matrix they compose any rotation.

    A turned harmonic is exactly a combination of the plain ones of its degree. So a least-squares fit
    at random points, here about three for each unknown of the highest degree, finds that combination.
    """
    points_xyz = np.random.default_rng(0).normal(size=(6 * max_degree + 8, 3))
    z_to_y = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
    plain, turned = harmonics(points_xyz, max_degree), harmonics(points_xyz @ z_to_y, max_degree)
    blocks = [of_degree(degree) for degree in range(max_degree + 1)]
    return [np.linalg.solve(plain[rows] @ plain[rows].T, plain[rows] @ turned[rows].T) for rows in blocks]


def spherical_bessel(arguments: np.ndarray, max_degree: int) -> np.ndarray:
    """j_l up to a sign for each degree, shape (degree, *arguments.shape), by Gauss–Legendre quadrature.

    The integral of P_l(t) exp(ixt) / 2 from −1 to 1 is i^l j_l(x). Either its real or its imaginary part
    is zero, so their sum is ±j_l(x).
    """
    nodes, weights = np.polynomial.legendre.leggauss(int(arguments.max() + max_degree) // 2 + 8)
    phases = np.multiply.outer(nodes, arguments)
    legendre = np.polynomial.legendre.legvander(nodes, max_degree).T * weights / 2
    return np.tensordot(legendre, np.cos(phases) + np.sin(phases), 1)
