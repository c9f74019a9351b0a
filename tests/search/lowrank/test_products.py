from functools import partial

import jax
import numpy as np
import pytest
from search_cases import assert_packed_winners_are_true, random_pairs

from jaxfit.search.lowrank import products


@pytest.mark.parametrize("score", ["ncc", "cc", "negative cc"])
@pytest.mark.parametrize("version", ["xla", "pallas"])
def test_each_block_names_its_best_rotation(version, score):
    block_winners = products.block_winners_xla
    if version == "pallas":
        pytest.importorskip(
            "jax.experimental.pallas.triton", reason="this JAX has no Triton backend; XLA is used"
        )
        block_winners = partial(products.block_winners_pallas, interpret=True)
    pairs = random_pairs(128, products.TILE_POSITIONS)
    coefficients, features = pairs[products.PRODUCT]
    if score != "ncc":
        pairs = [products.Pair(coefficients, features if score == "cc" else -features)]
    assert_packed_winners_are_true(jax.jit(block_winners)(pairs), pairs)


def test_the_best_block_gives_the_rotation_among_all():
    rng = np.random.default_rng(0)
    scores = rng.permuted(np.tile(np.linspace(-1, 1, products.CHUNK, dtype=np.float32), (16, 1)), axis=1).T
    pairs = [products.Pair(scores, np.eye(16, dtype=np.float32))]
    winners, best = jax.jit(lambda pairs: products.best_of_blocks(products.block_winners_xla(pairs)))(pairs)
    np.testing.assert_array_equal(winners, scores.argmax(0))
    np.testing.assert_allclose(best, 1, rtol=2**-16)
