"""The scores, as sums over a footprint. Every engine and the refinement share these two functions.

With template S, map T and weights w that sum to 1, the score is Σ kernel·T for CC and
Σ kernel·T / sqrt(Σ wT² − (Σ wT)²) for NCC. The map is scaled to variance 1 inside its envelope.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = TypeVar("Array", jax.Array, np.ndarray)

# Local variance counts as at least this share of the envelope's, so that flat solvent cannot score.
VARIANCE_FLOOR = 0.02


def kernel_and_weights(
    template: Array, mask: Array, *, normalised: bool, volumes: Array | float = 1.0
) -> tuple[Array, Array]:
    """Normalise a template and its mask, sampled at points (the last axis) that stand for `volumes`."""
    total = (volumes * mask).sum(-1, keepdims=True)
    weights = mask / total
    if not normalised:
        # A constant that changes no ranking, and brings CC to about the range of NCC.
        return template / (total * (volumes * template**2).sum(-1, keepdims=True)) ** 0.5, weights
    centred = template - (volumes * weights * template).sum(-1, keepdims=True)
    variance = (volumes * weights * centred**2).sum(-1, keepdims=True)
    return weights * centred / (variance + 1e-30) ** 0.5, weights


def inverse_spread(mean: jax.Array, mean_square: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(jnp.maximum(mean_square - mean**2, VARIANCE_FLOOR))


def ncc(product: jax.Array, mean: jax.Array, mean_square: jax.Array) -> jax.Array:
    """NCC from Σ kernel·T, Σ wT and Σ wT². Cauchy–Schwarz bounds it; the clip only absorbs rounding."""
    return jnp.clip(product * inverse_spread(mean, mean_square), -1, 1)


def score_values(kernel: jax.Array, weights: jax.Array, values: jax.Array, *, normalised: bool) -> jax.Array:
    """The score of the map's `values` under a footprint (the last axis)."""
    product = (kernel * values).sum(-1)
    if not normalised:
        return product
    weighted = weights * values
    return ncc(product, weighted.sum(-1), (weighted * values).sum(-1))
