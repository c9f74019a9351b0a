import jax
import numpy as np

from jaxfit.search.lowrank import products
from jaxfit.search.lowrank.rivals import RIVALS, indices_of_best


def test_two_short_sorts_find_what_one_long_sort_does():
    ascending = np.arange(3 * products.CHUNK, dtype=np.float32)  # the best all lie in one strip
    scores = np.stack([ascending, np.random.default_rng(0).permutation(ascending)])
    np.testing.assert_array_equal(jax.jit(indices_of_best)(scores.T), np.argsort(-scores)[:, :RIVALS])
