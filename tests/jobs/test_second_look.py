from dataclasses import replace

import numpy as np
import planted
import pytest
from search_cases import body

import jaxfit
from jaxfit.jobs import fit
from jaxfit.jobs.search import NO_BUDGET, PATIENT, Budget, make_plan, make_problem
from jaxfit.maps.envelope import make_target
from jaxfit.runtime.monitor import Monitor
from jaxfit.search import engines
from jaxfit.settings import Settings


def test_a_search_is_budgeted_at_the_cost_of_its_engine():
    target, settings = make_target(planted.density(), planted.RESOLUTION / 2), Settings()
    usual = make_plan(target, body(), settings)
    problem = make_problem(target, body(), usual.resolution, usual.voxel, settings)
    budget = Budget(engines.cost("lowrank", problem, len(jaxfit.ops.rotations(usual.angle))))
    assert budget.plan(target, body(), settings, engine="lowrank") == usual
    assert budget.plan(target, body(), settings, engine="fft") != usual


def test_a_search_keeps_its_resolution_and_takes_longer_steps_to_meet_a_budget():
    target, settings = make_target(planted.density(), planted.RESOLUTION / 2), Settings()
    usual = make_plan(target, body(), settings, sharpening=2.0)
    problem = make_problem(target, body(), usual.resolution, usual.voxel, settings)
    cost = engines.cost("lowrank", problem, len(jaxfit.ops.rotations(usual.angle)))
    enough, less, far_less, too_little = (
        Budget(share * cost).plan(target, body(), settings, sharpening=2.0) for share in (1, 0.9, 0.25, 0.02)
    )
    assert enough == usual and too_little is None
    assert less.resolution == far_less.resolution == usual.resolution
    assert usual.voxel < less.voxel < far_less.voxel and usual.angle == less.angle < far_less.angle


@pytest.mark.slow
def test_a_copy_that_the_searches_missed_is_found_by_the_density_of_another(monkeypatch):
    refine_candidates = fit.refine_candidates

    def without_the_second_site(*arguments):
        poses, background = refine_candidates(*arguments)
        elsewhere = np.linalg.norm(poses.centres_xyz - planted.CENTRES_XYZ[1], axis=1) > 10
        return poses.take(np.flatnonzero(elsewhere)), background

    def errors_of_confident_fits():
        solutions = jaxfit.fit(
            planted.density(), planted.model(), planted.RESOLUTION, candidates=32
        ).solutions
        return planted.errors(
            [s.move(planted.model().positions_xyz) for s in solutions if s.verdict == "confident"]
        )

    monkeypatch.setattr(fit, "refine_candidates", without_the_second_site)
    assert errors_of_confident_fits()[1] > 10
    monkeypatch.setattr(fit.Fit, "was_foreseen", False)
    assert max(errors_of_confident_fits()) < 1


@pytest.mark.parametrize(
    ("z_score", "shift", "searches"), [(20, 0, 1), (20, 30, 2), (3, 0, 2)], ids=["same", "other", "chance"]
)
@pytest.mark.slow
def test_no_finer_search_follows_one_that_found_the_same_ambiguous_fit(z_score, shift, searches, monkeypatch):
    target, settings = make_target(planted.density(), planted.RESOLUTION / 2), Settings(candidates=32)
    first = fit.fit_body(target, body(), settings, budget=NO_BUDGET)
    ones, plans = np.ones(len(first.poses.scores)), []
    first = replace(first, evidence=first.evidence._replace(z_scores=z_score * ones, leads=0.3 * ones))

    def find_it_again(target, body, plan, *_):
        plans.append(plan)
        poses = first.poses._replace(centres_xyz=first.poses.centres_xyz + shift * len(plans))
        return replace(first, plan=plan, poses=poses)

    monkeypatch.setattr(fit, "_fit_with", find_it_again)
    fit.look_closer(first, settings, Monitor(), PATIENT)
    assert len(plans) == searches
