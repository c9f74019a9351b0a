"""The cut-off between a tomogram's background and its particles."""

import numpy as np
import pytest

from jaxfit.jobs.cut_off import choose_cut_off
from jaxfit.search.peaks import keep_apart, keep_many_apart

CEILING = 7.5


def background(rng):
    """The peaks of noise, and those of other molecules."""
    return np.concatenate([rng.normal(5.2, 0.55, 15000), rng.normal(6.6, 0.6, 600)])


@pytest.mark.parametrize(("count", "middle"), [(400, 12), (400, 60), (3, 16), (5000, 12)])
def test_particles_are_told_from_the_background(count, middle):
    rng = np.random.default_rng(0)
    others, particles = background(rng), middle * rng.normal(1, 0.08, count)
    cut_off = choose_cut_off(np.concatenate([others, particles]), CEILING).score
    assert np.mean(particles >= cut_off) > 0.99
    assert np.sum(others >= cut_off) <= 0.01 * count


@pytest.mark.parametrize("seed", range(4))
def test_the_background_alone_gives_at_most_three_picks(seed):
    scores = background(np.random.default_rng(seed))
    assert np.sum(scores >= choose_cut_off(scores, CEILING).score) <= 3


def test_the_estimated_share_of_false_picks_is_about_right_where_the_two_overlap():
    rng = np.random.default_rng(1)
    others = background(rng)
    scores = np.concatenate([others, rng.normal(9, 1, 500)])
    fitted = choose_cut_off(scores, CEILING)
    false_share = np.sum(others >= fitted.score) / np.sum(scores >= fitted.score)
    assert false_share > 0.01
    assert false_share / 1.5 < fitted.false_chances(scores[scores >= fitted.score]).mean() < 3 * false_share


def test_no_peaks_give_no_cut_off():
    assert choose_cut_off(np.empty(0), CEILING).score == np.inf


def test_many_peaks_are_kept_apart_as_few_are():
    points = np.random.default_rng(0).uniform(0, 30, (600, 3))
    assert keep_many_apart(points, 4).tolist() == keep_apart(points, 4, len(points))
