from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from search_cases import COARSE, dense_problem, direct_score

from jaxfit.ops.rotation_sets import uniform_rotations
from jaxfit.search.lowrank import exact, exact_kernel


@pytest.mark.parametrize("score", ["cc", "ncc", pytest.param("ncc-laplacian", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_rescoring_kernel_equals_a_direct_sum_when_interpreted(score, monkeypatch):
    pytest.importorskip(
        "jax.experimental.pallas.triton", reason="this JAX has no Triton backend; XLA is used"
    )
    monkeypatch.setattr(exact, "can_fuse", lambda: True)
    monkeypatch.setattr(exact, "FUSED_BATCH", 2)
    monkeypatch.setattr(exact_kernel, "score_groups", partial(exact_kernel.score_groups, interpret=True))
    problem, rotations = dense_problem(replace(COARSE, score=score)), uniform_rotations(3)
    positions, indices = np.linspace(0, problem.position_count - 1, 12).astype(int), np.arange(12) // 10 * 2
    expected = [
        direct_score(problem, rotations[i], p, score) for i, p in zip(indices, positions, strict=True)
    ]
    np.testing.assert_allclose(
        exact.exact_scores(problem, rotations, positions, indices), expected, atol=1e-4
    )
