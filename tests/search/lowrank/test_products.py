from functools import partial

import jax
import numpy as np
import pytest

from jaxfit.search.lowrank import products

RANK, POSITIONS = 16, 64


def random_factors(members, *, normalised):
    """For two chunks of rotations. A cluster's weights are alike, and no variance is near the floor."""
    rng, clusters = np.random.default_rng(0), 2 * products.CHUNK // members
    kernel = rng.uniform(0, 1, (clusters, members, RANK))
    weights = rng.uniform(0, 0.1, (clusters, 1, RANK)) * rng.uniform(0.9, 1.1, kernel.shape)
    features = [rng.uniform(0, scale, (RANK, POSITIONS)) for scale in (1, 0.2, 4)]
    if normalised:
        return products.Coefficients(kernel, weights), weights.mean(1), products.Features(*features)
    return products.Coefficients(kernel, None), None, products.Features(-features[0])  # all scores negative


def scores_with(kernel, weights, features):
    if weights is None:
        return kernel @ features.product
    return (
        kernel @ features.product / np.sqrt(weights @ features.mean_square - (weights @ features.mean) ** 2)
    )


@pytest.mark.parametrize("normalised", [True, False])
@pytest.mark.parametrize("members", [1, 8])
@pytest.mark.parametrize("in_chunks", [True, False])
def test_the_winner_is_the_best_member_of_the_best_cluster(in_chunks, members, normalised):
    coefficients, shared_weights, features = factors = random_factors(members, normalised=normalised)
    clusters, places, estimates = jax.jit(partial(products.best_rotations, in_chunks=in_chunks))(*factors)

    shared = scores_with(coefficients.kernel, shared_weights[:, None] if normalised else None, features)
    np.testing.assert_array_equal(clusters, shared.max(1).argmax(0))
    of_members = scores_with(*coefficients, features)[clusters, :, np.arange(POSITIONS)]
    np.testing.assert_array_equal(places, of_members.argmax(1))
    np.testing.assert_allclose(estimates, of_members.max(1), rtol=1e-4)
