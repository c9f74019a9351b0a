from dataclasses import replace

import numpy as np
import pytest
from search_cases import COARSE, dense_problem

from jaxfit.search.peaks import keep_apart, watershed_peaks


@pytest.mark.parametrize("count", [0, 5, 300, 1000])
def test_points_kept_apart_are_those_that_a_plain_loop_keeps(count):
    points, expected = np.random.default_rng(0).random((900, 3)), []
    for index, point in enumerate(points):
        if (np.linalg.norm(points[expected] - point, axis=1) >= 0.1).all():
            expected.append(index)
    assert keep_apart(points, 0.1, count) == expected[:count]


def test_watershed_peaks_are_one_to_a_basin_and_keep_their_distance():
    problem = dense_problem(COARSE)
    problem = replace(problem, allowed_zyx=np.ones_like(problem.allowed_zyx))
    summits = np.array([[5, 5, 5], [5, 5, 9], [12, 14, 20]])
    hills = [
        height - np.linalg.norm(problem.positions_zyx.T - at, axis=1)
        for height, at in zip((3, 2, 1), summits, strict=True)
    ]
    for separation, expected in ((2, summits), (5, summits[[0, 2]])):
        found = watershed_peaks(problem, np.max(hills, 0), separation_voxels=separation, count=10)
        np.testing.assert_array_equal(problem.positions_zyx[:, found].T, expected)
