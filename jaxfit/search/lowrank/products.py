"""Rotations times positions as matrix products, and each position's best rotation among them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfit.ops.scores import inverse_spread

BLOCK = 128  # clusters; a place among them takes the lowest 7 of a float's 23 bits of fraction
CHUNK = 8 * BLOCK  # rotations that a CPU scores at a time; their number must be a multiple of this


class Coefficients(NamedTuple):
    """The rotations' side of the products. Both have the shape (clusters, members, rank)."""

    kernel: jax.Array
    weights: jax.Array | None  # CC has no use for the weights


class Features(NamedTuple):
    """The positions' side of Σ kernel·T, Σ wT and Σ wT². Each has the shape (rank, positions)."""

    product: jax.Array
    mean: jax.Array | None = None
    mean_square: jax.Array | None = None


def all_scores(coefficients: Coefficients, features: Features) -> jax.Array:
    """Every estimate, of shape (clusters, members, positions)."""
    return _scores("cmk,kp->cmp", coefficients, features)


def best_rotations(
    coefficients: Coefficients, shared_weights: jax.Array | None, features: Features, *, in_chunks: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each position the cluster and the member that have the best estimate, and that estimate.

    The best cluster is the one with the highest

        max over its members (Σ kernel·T) / sqrt(Σ w̄T² − (Σ w̄T)²),

    where w̄ is the mean of its members' weights. `shared_weights` (clusters, rank) are the coefficients of
    w̄. Only in that cluster does each member get a denominator of its own.

    A GPU scores all clusters at once. A CPU does it `in_chunks`, whose scores stay in its cache.
    """
    if in_chunks:
        clusters, estimates = _best_clusters_in_chunks(coefficients.kernel, shared_weights, features)
    else:
        scores = _cluster_scores(coefficients.kernel, shared_weights, features)
        clusters, estimates = scores.argmax(0), scores.max(0)
    if coefficients.kernel.shape[1] == 1:
        return clusters, jnp.zeros_like(clusters), estimates
    of_members = _scores("pmk,kp->pm", jax.tree.map(lambda leaf: leaf[clusters], coefficients), features)
    return clusters, of_members.argmax(1), of_members.max(1)


def _scores(subscripts: str, coefficients: Coefficients, features: Features) -> jax.Array:
    product = _sums(subscripts, coefficients.kernel, features.product)
    if coefficients.weights is None:
        return product
    return product * inverse_spread(*(_sums(subscripts, coefficients.weights, one) for one in features[1:]))


def _sums(subscripts: str, coefficients: jax.Array, features: jax.Array | None) -> jax.Array:
    """In single precision at least, since the variance is a small difference of two of them."""
    wide = jnp.promote_types(coefficients.dtype, jnp.float32)
    return jnp.einsum(subscripts, coefficients, features, preferred_element_type=wide)


def _cluster_scores(kernel: jax.Array, shared_weights: jax.Array | None, features: Features) -> jax.Array:
    """Of shape (clusters, positions). Writing and reading the products takes most of a GPU's time."""
    clusters, members, rank = kernel.shape
    best = (kernel.reshape(-1, rank) @ features.product).reshape(clusters, members, -1).max(1)
    if shared_weights is None:
        return best
    return best * inverse_spread(*(_sums("ck,kp->cp", shared_weights, one) for one in features[1:]))


def _best_clusters_in_chunks(
    kernel: jax.Array, shared_weights: jax.Array | None, features: Features
) -> tuple[jax.Array, jax.Array]:
    """On a CPU an argmax is far slower than a maximum. So each score carries its place in its lowest bits."""
    chunk_clusters, position_count = CHUNK // kernel.shape[1], features.product.shape[1]

    def packed_maxima(chunk: tuple[jax.Array, jax.Array | None]) -> jax.Array:
        scores = _cluster_scores(*chunk, features).astype(jnp.float32).reshape(-1, BLOCK, position_count)
        bits = jax.lax.bitcast_convert_type(scores, jnp.int32) & -BLOCK
        places = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        return jax.lax.bitcast_convert_type(bits | places, jnp.float32).max(1)

    chunks = jax.tree.map(
        lambda leaf: leaf.reshape(-1, chunk_clusters, *leaf.shape[1:]), (kernel, shared_weights)
    )
    blocks = jax.lax.map(packed_maxima, chunks).reshape(-1, position_count)
    places = jax.lax.bitcast_convert_type(blocks.max(0), jnp.int32) & (BLOCK - 1)
    return blocks.argmax(0) * BLOCK + places, blocks.max(0)
