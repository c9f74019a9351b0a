import jax
import numpy as np
from search_cases import OVERSAMPLED, dense_problem, direct_score

from jaxfit.ops.rotation_sets import uniform_rotations
from jaxfit.search.lowrank import products
from jaxfit.search.lowrank.basis import make_bases
from jaxfit.search.lowrank.factors import features_at, make_factors


def test_estimates_from_a_thinned_map_are_close_to_direct_sums():
    """A whole search hides poor estimates, since it rescores its winners and their rivals."""
    problem, rotations = dense_problem(OVERSAMPLED), uniform_rotations(3)
    assert problem.filtered.oversampling == 2
    positions = np.linspace(0, problem.position_count - 1, 6).astype(int)
    factors = make_factors(problem, make_bases(problem, 0.01), rotations, "float32")

    @jax.jit
    def estimate(factors, at):
        return products.all_scores(factors.coefficients, features_at(factors, at))[: len(rotations), 0]

    expected = np.array(
        [
            [direct_score(problem, rotation, at, OVERSAMPLED.score) for at in positions]
            for rotation in rotations
        ]
    )
    assert abs(expected).max() > 0.1
    np.testing.assert_allclose(estimate(factors, problem.flat_positions[positions]), expected, atol=0.02)
