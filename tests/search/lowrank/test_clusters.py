from dataclasses import replace

import numpy as np
import pytest
from search_cases import COARSE, dense_problem

from jaxfit import ops
from jaxfit.search import engines
from jaxfit.search.lowrank import clusters


@pytest.mark.parametrize("kind", ["uniform", "icosahedral"])
def test_each_rotation_is_in_one_cluster_and_near_its_fellows(kind):
    rotations = ops.rotations(5, kind)
    indices = clusters.neighbours(rotations)
    np.testing.assert_array_equal(np.sort(indices, axis=None), np.arange(len(rotations)))
    offsets = rotations[indices] - rotations[indices].mean(1, keepdims=True)
    angles_deg = np.degrees(np.linalg.norm(offsets, axis=(2, 3)) / np.sqrt(2))
    assert angles_deg.mean() < 6
    assert angles_deg.max() < 20


@pytest.mark.slow
def test_sharing_the_variance_loses_little_anywhere_and_nothing_at_the_peak(monkeypatch):
    problem, rotations = (
        dense_problem(COARSE),
        ops.rotation_sets.uniform_rotations(clusters.MANY_ROTATIONS + 1),
    )
    scores = engines.search("lowrank", problem, rotations[::64], COARSE).scores
    chosen = np.zeros_like(problem.allowed_zyx)
    chosen[problem.allowed_zyx] = (np.arange(len(scores)) % 16 == 0) | (scores == scores.max())
    problem = replace(problem, allowed_zyx=chosen)
    shared = engines.search("lowrank", problem, rotations, COARSE)
    monkeypatch.setattr(clusters, "MANY_ROTATIONS", np.inf)
    alone = engines.search("lowrank", problem, rotations.copy(), COARSE)
    assert (shared.rotation_indices != alone.rotation_indices).any()
    assert shared.rotation_indices[shared.scores.argmax()] == alone.rotation_indices[alone.scores.argmax()]
    assert (alone.scores - shared.scores).mean() < 0.003
