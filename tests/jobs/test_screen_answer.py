"""The statistics of a screen and the choice of its survivors, on made-up results."""

from types import SimpleNamespace

import numpy as np
import planted
import pytest

from jaxfit.jobs.answer import Contender, Site, final_ranking, find_sites
from jaxfit.jobs.ranking import Screened, decoy_of, fit_background, is_match
from jaxfit.jobs.results import Ranked, Solution
from jaxfit.jobs.screen import PATIENCE, TOPPED_UP, Funnel, batches
from jaxfit.models.body import Poses, body_of_atoms
from jaxfit.refine.poses import BODIES
from jaxfit.runtime.monitor import Monitor


def wrong_library(count, seed):
    rng = np.random.default_rng(seed)
    masses = np.exp(rng.uniform(np.log(6e3), np.log(6e4), count))
    return rng.gumbel(np.log(masses) - 6, 0.3), masses


def row(merit, sites=((0, 0.5),), mass=15e3, verdict="confident", full=True):
    """Each site is a place along x, and the score there."""
    solution = Solution(0.5, np.eye(3), np.zeros(3), np.zeros(3), 9.0, 1.0, verdict)
    along, scores = np.reshape(sites, (-1, 2)).T
    poses = Poses(np.tile(np.eye(3), (len(along), 1, 1)), np.outer(along, [1.0, 0, 0]), scores)
    return Screened(merit, 1.0, mass, solution, poses, full)


@pytest.mark.parametrize("count", [TOPPED_UP, 300, 2000])
def test_a_library_of_wrong_models_seldom_gives_a_discovery(count):
    libraries = [wrong_library(count, seed) for seed in range(200)]
    least = np.array([fit_background(*one).q_values(*one).min() for one in libraries])
    assert 0 < (least < 0.05).mean() < 0.12


def test_a_model_has_the_same_q_value_in_a_library_of_two_as_in_one_of_a_thousand():
    merits, masses = wrong_library(1000, 0)
    background = fit_background(merits, masses)
    merits[0] = np.log(masses[0]) - 6 + 3
    few, many = (background.q_values(merits[:count], masses[:count])[0] for count in (2, 1000))
    assert 0.001 < few == pytest.approx(many) and many < 0.5


def test_a_decoy_has_its_models_mass_and_size_and_another_shape():
    body = body_of_atoms(planted.model())
    first, again, other = (decoy_of(body, seed) for seed in (0, 0, 1))
    assert np.array_equal(first.masses, body.masses) and np.array_equal(first.points_xyz, again.points_xyz)
    assert first.gyration_radius == pytest.approx(body.gyration_radius, rel=0.1)
    assert min(planted.rmsd(first.points_xyz, one.points_xyz) for one in (body, other)) > 8


def test_small_right_models_are_found_below_large_wrong_ones():
    merits, masses = wrong_library(300, 0)
    right = np.argsort(masses)[:20]
    merits[right] = np.log(masses[right]) - 6 + 2.4
    assert merits[right].max() < merits.max()
    accepted = set(np.flatnonzero(fit_background(merits, masses).q_values(merits, masses) < 0.05))
    assert set(right) <= accepted and len(accepted) <= len(right) + 3


def test_copies_of_one_model_do_not_stand_out():
    merits, masses = 4 + 1e-6 * np.arange(50), np.full(50, 1e4)
    assert fit_background(merits, masses).q_values(merits, masses).min() > 0.3


@pytest.mark.parametrize(
    ("verdict", "q_value", "expected"),
    [
        ("ambiguous", 0.01, True),
        ("confident", 0.3, False),
        ("unreliable", 0.001, False),
    ],
)
def test_a_match_needs_both_its_verdict_and_its_q_value(verdict, q_value, expected):
    assert is_match(row(9, verdict=verdict), q_value) is expected


@pytest.mark.parametrize(
    ("matches", "names"),
    [
        ({}, []),
        ({"b": row(7), "a": row(12)}, [("a",)]),
        ({"b": row(11), "a": row(12)}, [("a", "b")]),
        ({"a": row(12), "b": row(11, [(60, 0.5)])}, [("a",), ("b",)]),
        (
            {"a": row(12, [(0, 0.5), (60, 0.5)]), "b": row(11, [(60, 0.5), (0, 0.5)])},
            [("a", "b")],
        ),  # symmetric
        ({"a": row(12, [(0, 0.5), (60, 0.3)]), "b": row(11, [(60, 0.5), (0, 0.3)])}, [("a",), ("b",)]),
        ({"a whole": row(12), "a part": row(11, [(3, 0.5)])}, [("a whole",)]),
        ({"a": row(12, [(0, 0.5), (60, 0.5)]), "b": row(6, [(60, 0.5)])}, [("a",)]),
    ],
)
def test_the_sites(matches, names):
    body = body_of_atoms(planted.model())
    sites = find_sites(matches, lambda name: body, {name: name.split()[0] for name in matches})
    assert [site.names for site in sites] == names


@pytest.mark.parametrize(
    ("asked", "words", "names", "verdicts"),
    [
        ([("b", "agrees", 90), ("a", "disagrees", 30)], "identified", "b", "confident ambiguous"),
        ([("b", "untested", 35), ("a", "untested", 30)], "one of these", "ba", "ambiguous ambiguous"),
        ([("a", "untested", np.nan), ("b", "untested", np.nan)], "one of these", "ab", "ambiguous ambiguous"),
        ([("a", "disagrees", 30)], "a relative of", "a", "ambiguous ambiguous"),
    ],
)
def test_the_side_chains_settle_a_site(asked, words, names, verdicts):
    site = Site(tuple(Contender(name, 10, None, sequence, nats) for name, sequence, nats in asked))
    assert (site.words, site.names) == (words, tuple(names))
    ranking = final_ranking(
        [Ranked(name, 10, row(10).solution) for name in "ab"], [site], {"a": "a", "b": "b"}
    )
    assert (ranking[0].name, ranking[0].solution.sequence) == asked[0][:2]
    assert [entry.solution.verdict for entry in ranking] == verdicts.split()


class MadeUpScreener:
    """Its bodies are (merit, mass, whether the model is right)."""

    def first_pass(self, named):
        for name, (merit, mass, _) in named:
            yield {name: row(merit, [], mass, "unreliable", full=False)}

    def full_fits(self, entrants):
        for (merit, mass, right), *_ in entrants:
            yield row(merit, [(0, 0.5)], mass, "confident" if right else "unreliable")

    def of_decoys(self, bodies, first_seed):
        rng = np.random.default_rng(first_seed)
        return [row(rng.gumbel(np.log(mass) - 6, 0.3), [], mass) for _, mass, _ in bodies]

    def offer_state(self):
        pass


@pytest.mark.parametrize("right_count", [0, 3, 60, 300])
def test_every_right_model_survives_and_few_others(right_count):
    merits, masses = wrong_library(300, 1)
    bodies = {str(n): (merits[n] + 5 * (n < right_count), masses[n], n < right_count) for n in range(300)}
    funnel = Funnel(MadeUpScreener(), bodies.get, pytest.fail, Monitor())
    funnel.pass_first(iter(bodies.items()))
    funnel.fit_survivors(shown=5)
    survivors = {int(name) for name, found in funnel.found.items() if found.fully_fitted}
    assert set(range(right_count)) | set(map(int, funnel.ranked()[:5])) <= survivors
    assert len(survivors) <= right_count + PATIENCE + 5


def test_batches_are_of_one_resolution_and_hold_few_bodies_back():
    sketches = [SimpleNamespace(resolution=[10, 10, 12, 10, 14][n % 5]) for n in range(10 * BODIES + 7)]
    unread, given = iter(enumerate(sketches)), []
    for batch in batches(unread):
        assert len({one.resolution for one in batch.values()}) == 1 and len(batch) <= BODIES
        if not given:
            assert max(batch) < 2 * BODIES and next(unread)[0] == (left_out := max(batch) + 1)
        given += batch
    assert sorted([*given, left_out]) == list(range(len(sketches)))
