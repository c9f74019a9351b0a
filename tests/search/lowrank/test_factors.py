import jax
import numpy as np
from search_cases import OVERSAMPLED, dense_problem, direct_score

from jaxfit.ops.rotation_sets import uniform_rotations
from jaxfit.search.lowrank import products
from jaxfit.search.lowrank.basis import make_bases
from jaxfit.search.lowrank.factors import make_factors, pairs_at


def test_estimates_from_a_thinned_map_are_close_to_direct_sums():
    """A whole search hides poor estimates, since it rescores its winners and their rivals."""
    problem, rotations = dense_problem(OVERSAMPLED), uniform_rotations(3)
    assert problem.filtered.oversampling == 2
    positions = np.linspace(0, problem.position_count - 1, 6).astype(int)
    factors = make_factors(problem, make_bases(problem, 0.01), rotations, "float32")
    estimate = jax.jit(lambda factors, at: products.all_scores(pairs_at(factors, at))[: len(rotations)])
    expected = np.array(
        [
            [direct_score(problem, rotation, at, OVERSAMPLED.score) for at in positions]
            for rotation in rotations
        ]
    )
    assert abs(expected).max() > 0.1
    np.testing.assert_allclose(estimate(factors, problem.flat_positions[positions]), expected, atol=0.02)
