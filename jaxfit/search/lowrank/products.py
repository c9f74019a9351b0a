"""Rotations times positions as matrix products, and each position's best rotation among them.

A half turn only changes the sign of a basis volume, and its four patterns of signs sort the volumes into
four *families*. So the sum for an orbit's representative is taken over each family by itself, and the
Hadamard transform of those four parts gives the sums of all its images. Where each rotation is an orbit by
itself, all volumes are one family.

The map's variance under the mask changes little from one rotation to the next. So a fine search sorts the
representatives into *clusters* of neighbours. The members of a cluster share one estimate of the variance,
and only the kernel's product is taken for each of them.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.errors import InputError
from jaxfit.keeping import kept
from jaxfit.ops.arrays import EitherArray, with_places
from jaxfit.ops.scores import inverse_spread
from jaxfit.ops.so3 import quaternions_from_rotations
from jaxfit.runtime import devices
from jaxfit.search.half_turns import Orbits, find_orbits, hadamard, lone_orbits
from jaxfit.search.lowrank import hopper

# On a GPU, a search of up to this many rotations is over in milliseconds. All such searches are padded
# to the same number of rotations and to generous ranks, so that they share one compiled program.
FEW_ROTATIONS = 8192
MEMBERS = 8  # two each way, so a cluster reaches about one step from its middle
MANY_ROTATIONS = 2**16  # from here the step is under 5.6°, and neighbours are close enough to share
NOT_A_ROTATION = 1e-3  # an error in a matrix that no rounding explains
BLOCK = 128  # clusters; a place among them takes the lowest 7 of a float's 23 bits of fraction
CHUNK = 8 * BLOCK  # representatives that a CPU scores at a time; their number must be a multiple of this
IN_CHUNKS, AT_ONCE, BY_MOSAIC = "in chunks", "at once", "by Mosaic GPU"


class Coefficients(NamedTuple):
    """The rotations' side of the products. Both have the shape (families, clusters, members, rank)."""

    kernel: jax.Array
    weights: jax.Array | None  # CC has no use for the weights


class Features(NamedTuple):
    """The positions' side of Σ kernel·T, Σ wT and Σ wT². Each has the shape (families, rank, positions)."""

    product: jax.Array
    mean: jax.Array | None = None
    mean_square: jax.Array | None = None

    @property
    def of_weights(self) -> list[jax.Array]:
        """The last two, which CC lacks."""
        return [one for one in (self.mean, self.mean_square) if one is not None]


class Places(NamedTuple):
    """Where each position's best rotation is."""

    images: jax.Array
    clusters: jax.Array
    members: jax.Array


def way_for(coefficients: Coefficients) -> str:
    """A CPU takes the clusters in chunks, whose scores stay in its cache. A GPU takes them all at once."""
    if not devices.on_gpu():
        return IN_CHUNKS
    kernel, weights = coefficients
    is_fine = kernel.shape[2] > 1  # a coarse search is over before the kernel is compiled
    return BY_MOSAIC if is_fine and weights is not None and hopper.suits(kernel, weights) else AT_ONCE


def all_scores(coefficients: Coefficients, features: Features) -> jax.Array:
    """Every estimate, of shape (images, clusters, members, positions)."""
    return _scores("fcmk,fkp->fcmp", coefficients, features)


def best_rotations(
    coefficients: Coefficients, shared_weights: jax.Array | None, features: Features, *, way: str
) -> tuple[Places, jax.Array]:
    """For each position the rotation that has the best estimate, and that estimate.

    The best cluster is the one with the highest

        max over its images and members (Σ kernel·T) / sqrt(Σ w̄T² − (Σ w̄T)²),

    where w̄ is the mean of its members' weights. `shared_weights` (families, clusters, rank) are the
    coefficients of w̄. Only in that cluster does each member get a denominator of its own.

    The `way` is from `way_for`.
    """
    if way == BY_MOSAIC and shared_weights is not None:
        sides = features.product, *features.of_weights
        clusters, estimates = hopper.best_clusters(coefficients.kernel, shared_weights, sides)
    elif way == IN_CHUNKS:
        clusters, estimates = _best_clusters_in_chunks(coefficients.kernel, shared_weights, features)
    else:
        scores = _cluster_scores(coefficients.kernel, shared_weights, features)
        clusters, estimates = scores.argmax(0), scores.max(0)
    families, _, members, _ = coefficients.kernel.shape
    if families == members == 1:
        return Places(jnp.zeros_like(clusters), clusters, jnp.zeros_like(clusters)), estimates
    of_cluster = jax.tree.map(lambda leaf: leaf[:, clusters], coefficients)
    within = _scores("fpmk,fkp->fmp", of_cluster, features).reshape(families * members, -1)
    best_images, best_members = jnp.divmod(within.argmax(0), members)
    return Places(best_images, clusters, best_members), within.max(0)


def _scores(subscripts: str, coefficients: Coefficients, features: Features) -> jax.Array:
    product = _sums(subscripts, coefficients.kernel, features.product)
    if coefficients.weights is None:
        return jnp.stack(product)
    means, mean_squares = (_sums(subscripts, coefficients.weights, one) for one in features.of_weights)
    return jnp.stack(list(map(jnp.multiply, product, map(inverse_spread, means, mean_squares))))


def _sums(subscripts: str, coefficients: jax.Array, features: jax.Array) -> list[jax.Array]:
    """For each image. In single precision at least, since the variance is a small difference of two."""
    wide = jnp.promote_types(coefficients.dtype, jnp.float32)
    of_family = subscripts.replace("f", "")
    parts = zip(coefficients, features, strict=True)
    return hadamard([jnp.einsum(of_family, *part, preferred_element_type=wide) for part in parts])


def _cluster_scores(kernel: jax.Array, shared_weights: jax.Array | None, features: Features) -> jax.Array:
    """Of shape (clusters, positions). Writing and reading the products takes most of a GPU's time."""
    _, clusters, members, rank = kernel.shape
    parts = [one.reshape(-1, rank) @ other for one, other in zip(kernel, features.product, strict=True)]
    best = [image.reshape(clusters, members, -1).max(1) for image in hadamard(parts)]
    if shared_weights is not None:
        means, mean_squares = (_sums("fck,fkp->fcp", shared_weights, one) for one in features.of_weights)
        best = list(map(jnp.multiply, best, map(inverse_spread, means, mean_squares)))
    return reduce(jnp.maximum, best)


def _best_clusters_in_chunks(
    kernel: jax.Array, shared_weights: jax.Array | None, features: Features
) -> tuple[jax.Array, jax.Array]:
    """On a CPU an argmax is far slower than a maximum. So each score carries its place in its lowest bits."""
    chunk_clusters, position_count = CHUNK // kernel.shape[2], features.product.shape[2]

    def packed_maxima(first: jax.Array) -> jax.Array:
        own_kernel, own_weights = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, chunk_clusters, axis=1),
            (kernel, shared_weights),
        )
        scores = _cluster_scores(own_kernel, own_weights, features).reshape(-1, BLOCK, position_count)
        return with_places(scores, jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1), BLOCK).max(1)

    firsts = jnp.arange(0, kernel.shape[1], chunk_clusters)
    blocks = jax.lax.map(packed_maxima, firsts).reshape(-1, position_count)
    places = jax.lax.bitcast_convert_type(blocks.max(0), jnp.int32) & (BLOCK - 1)
    return blocks.argmax(0) * BLOCK + places, blocks.max(0)


# A search's rotations as the devices hold them.


class Clusters(NamedTuple):
    """In a coarse search, each cluster has one member."""

    rotations: EitherArray  # (clusters, members, 3, 3): the representatives of half_turns.py
    indices: EitherArray  # (images, clusters, members), among all rotations; a copy that pads has ~index


def members_for(rotation_count: int) -> int:
    return MEMBERS if rotation_count >= MANY_ROTATIONS else 1


def orbits_of(rotations: np.ndarray) -> Orbits:
    """Like all that follows, they are kept for as long as the rotations (n, 3, 3), which must not change."""

    def find() -> Orbits:
        return find_orbits(rotations) if len(rotations) > FEW_ROTATIONS else lone_orbits(len(rotations))

    return kept(rotations, "orbits", find)


def clusters_of(rotations: np.ndarray) -> Clusters:
    """On the devices."""

    def make() -> Clusters:
        indices = orbits_of(rotations).indices
        images, orbit_count = indices.shape
        count = len(rotations)
        if count < MANY_ROTATIONS:  # beyond that, padding costs more than compiling
            count = devices.padded_size(count, on_gpu_at_least=FEW_ROTATIONS)
        chunks = -(-count // (images * CHUNK))
        indices = indices.take(np.arange(chunks * CHUNK), axis=1, mode="clip")
        matrices = rotations[indices[0]].astype(np.float32)
        x, y, z = matrices.swapaxes(0, 1)
        if not max(abs(np.cross(x, y) - z).max(), abs((matrices**2).sum(2) - 1).max()) < NOT_A_ROTATION:
            raise InputError("some matrices stretch or mirror, which lowrank cannot do; give only rotations")
        indices[:, orbit_count:] = ~indices[:, orbit_count:]
        are_shared = members_for(len(rotations)) > 1
        order = neighbours(matrices) if are_shared else np.arange(len(matrices))[:, None]
        return Clusters(matrices[order], indices[:, order])

    return devices.resident(rotations, "clusters", make)


def neighbours(rotations: np.ndarray) -> np.ndarray:
    """The indices (clusters, MEMBERS) of rotations that are close together: the leaves of a k-d tree.

    The stereographic projection of their quaternions puts the rotations in a ball, and distorts no small
    shape. At each level, every set is sorted along the axis on which it is widest, and cut into equal parts.
    """
    wxyz = quaternions_from_rotations(rotations)
    points = (wxyz[:, 1:] / (1 + wxyz[:, :1])).T.copy()
    sets = np.arange(len(rotations))[None]
    for parts in _prime_factors(len(rotations) // MEMBERS):
        of_sets = points[:, sets]
        along = of_sets[np.ptp(of_sets, axis=2).argmax(0), np.arange(len(sets))]
        sets = np.take_along_axis(sets, along.argsort(1), axis=1).reshape(parts * len(sets), -1)
    return sets


def _prime_factors(number: int) -> list[int]:
    """The largest first, since the halvings that follow it restore the shape of the sets."""
    least = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [*_prime_factors(number // least), least] if least else []
