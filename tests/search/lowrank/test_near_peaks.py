from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from search_cases import OVERSAMPLED, dense_problem

from jaxfit.search.lowrank.near_peaks import DEPTH, PEAKS, POSITIONS, near_best_peaks, reach_voxels
from jaxfit.search.peaks import watershed_peaks


@pytest.mark.parametrize(("curvature", "count"), [(0.02, 7), (1e-4, POSITIONS)])
def test_a_peak_is_polished_down_to_a_depth_but_never_at_very_many_positions(curvature, count):
    problem = dense_problem(OVERSAMPLED)
    problem = replace(problem, allowed_zyx=np.ones_like(problem.allowed_zyx))
    scores = 1 - curvature * ((problem.positions_zyx.T - [20.011, 20.003, 20.0007]) ** 2).sum(1)
    expected = np.sort(np.argsort(-scores)[:count])
    np.testing.assert_array_equal(near_best_peaks(problem, scores.astype(np.float32)), expected)


def test_in_a_rough_map_they_surround_the_peaks_that_the_host_finds():
    problem = dense_problem(OVERSAMPLED)
    noise = np.random.default_rng(0).normal(size=problem.allowed_zyx.shape).astype(np.float32)
    scores, reach = 0.2 * gaussian_filter(noise, 0.8)[problem.allowed_zyx], reach_voxels(problem)
    peaks = watershed_peaks(problem, scores, separation_voxels=reach, count=PEAKS)
    distances = np.linalg.norm(problem.positions_zyx.T - problem.positions_zyx.T[peaks, None], axis=2)
    is_near = (distances <= reach) & (scores >= scores[peaks, None] - DEPTH)
    assert len(peaks) == PEAKS and 1 < is_near.sum(1).max() < POSITIONS
    np.testing.assert_array_equal(near_best_peaks(problem, scores), np.flatnonzero(is_near.any(0)))
