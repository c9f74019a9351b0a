"""The coefficients of a turned template, from those of the template itself.

A rotation R acts on the coefficients of each run of a basis by Wigner's matrix D(R) of the run's degree.
Those matrices are never formed. With R = Rz(α) Ry(β) Rz(γ), and J the matrix of the quarter turn that
takes z to y,

    D(R) = Z(α) J Z(β) Jᵀ Z(γ).

J is the same for all rotations, and Z, a turn about z, only mixes each order m with −m.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.search.lowrank import harmonics
from jaxfit.search.lowrank.basis import Basis
from jaxfit.search.lowrank.expansion import MAX_DEGREE


class Turning(NamedTuple):
    """What `turned_coefficients` needs of a basis, padded with zeros to a fixed rank."""

    coefficients: np.ndarray  # (rank,)
    orders: np.ndarray  # (rank,)
    partners: np.ndarray  # (rank,), the index of the volume that has the same profile and the opposite order
    runs: np.ndarray  # (rank,), the number of each volume's run
    quarter_turn: np.ndarray  # (rank, orders from −MAX_DEGREE up): each row of J, within its own run


def make_turning(basis: Basis, places: np.ndarray, padded_rank: int) -> Turning:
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
    return Turning(coefficients, orders, partners, runs, quarter_turn)


def turned_coefficients(turning: Turning, rotations: jax.Array, dtype: str) -> jax.Array:
    """D(R) c for rotations (parts, n, 3, 3), with the shape (parts, n, rank). One part is done at a time."""
    in_same_run = turning.runs[:, None] == turning.runs
    quarter_turn = jnp.where(in_same_run, turning.quarter_turn[:, turning.orders + MAX_DEGREE], 0)

    def of_part(part: jax.Array) -> jax.Array:
        alpha, beta, gamma = _euler_angles(part)
        # The coefficients are rows, so a product with J on the right applies Jᵀ.
        coefficients = _turn_about_z(turning, jnp.asarray(turning.coefficients), gamma)
        coefficients = _turn_about_z(turning, coefficients @ quarter_turn, beta)
        return _turn_about_z(turning, coefficients @ quarter_turn.T, alpha).astype(dtype)

    return jax.lax.map(of_part, rotations)


def _euler_angles(rotations: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The angles α, β and γ of R = Rz(α) Ry(β) Rz(γ), each of shape (n,).

    Near β = 0 only α + γ is well defined, and near β = π only α − γ. So γ is taken from whichever of the
    two is the safer, and then makes up for any error in α.
    """
    r = rotations
    alpha = jnp.arctan2(r[:, 1, 2], r[:, 0, 2])
    beta = jnp.arctan2(jnp.hypot(r[:, 0, 2], r[:, 1, 2]), r[:, 2, 2])
    total = jnp.arctan2(r[:, 1, 0] - r[:, 0, 1], r[:, 0, 0] + r[:, 1, 1])
    difference = jnp.arctan2(-r[:, 1, 0] - r[:, 0, 1], r[:, 1, 1] - r[:, 0, 0])
    return alpha, beta, jnp.where(r[:, 2, 2] > 0, total - alpha, alpha - difference)


def _turn_about_z(turning: Turning, coefficients: jax.Array, angles: jax.Array) -> jax.Array:
    """Z(θ) c for each angle: the new coefficient of order m is c[m] cos mθ − c[−m] sin mθ."""
    phases = angles[:, None] * turning.orders
    return coefficients * jnp.cos(phases) - coefficients[..., turning.partners] * jnp.sin(phases)
