"""Fit one body into one map: search, refine, rank."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxfit.jobs.candidates import Search, refine_candidates, run_search
from jaxfit.jobs.plan import Plan, make_plan
from jaxfit.jobs.results import Solution
from jaxfit.jobs.verdict import Evidence, rank_solutions, shares_in_density
from jaxfit.maps.target import Target
from jaxfit.models.body import Body
from jaxfit.models.poses import Poses
from jaxfit.parallel.monitor import Monitor
from jaxfit.refine.rungs import refinement_voxel
from jaxfit.search import engines
from jaxfit.settings import Settings

SHARPENINGS = (2**0.5, 2.0)  # of the searches that may follow the first
# The highest `engines.cost` of a search that a finer one may follow, which on two cores then takes about one
# minute or a few. The second holds once a confident fit has shown that there is something to find.
AFFORDABLE_WITHOUT_A_FIT, AFFORDABLE_WITH_A_FIT = 1e12, 4e12
LEADERS, FORESEEN = 64, 0.5  # how many of the search's best poses; within how many radii of gyration


@dataclass(frozen=True, eq=False)
class Fit:
    """Every separate solution that was found, best first."""

    target: Target
    plan: Plan
    search: Search
    poses: Poses
    evidence: Evidence
    background: np.ndarray

    def solutions(self, count: int, whole: Target) -> tuple[Solution, ...]:
        """`whole` is the map before anything was subtracted from it."""
        best = slice(count)
        return make_solutions(
            whole,
            self.search.body,
            self.poses.take(best),
            self.evidence.z_scores[best],
            self.evidence.verdicts()[best],
        )

    def was_foreseen(self) -> bool:
        """Whether the search itself rated the best fit well. If that was luck, copies may be missing."""
        body = self.search.body
        apart = body.pose_coordinates(self.search.candidates(LEADERS)) - body.pose_coordinates(self.poses)[0]
        return bool(np.linalg.norm(apart, axis=1).min() < FORESEEN * body.gyration_radius)

    def describe(self) -> dict[str, Any]:
        """What was chosen and measured on the way."""
        return {
            "engine": self.search.engine,
            "resolution": self.plan.resolution,
            "voxel": self.plan.voxel,
            "angle": self.plan.angle,
            "rotations": len(self.search.rotations),
            "positions": self.search.problem.position_count,
            "refinement_levels": [[rung, refinement_voxel(self.target, rung)] for rung in self.plan.rungs],
            **self.search.winners.details,
        }


def make_solutions(
    target: Target, body: Body, poses: Poses, z_scores: np.ndarray, verdicts: list[str]
) -> tuple[Solution, ...]:
    shares = shares_in_density(target, body, poses)
    columns = (
        poses.scores.tolist(),
        *body.input_transforms(poses),
        poses.centres_xyz,
        z_scores.tolist(),
        shares.tolist(),
        verdicts,
    )
    return tuple(Solution(*row) for row in zip(*columns, strict=True))


def fit_body(
    target: Target,
    body: Body,
    settings: Settings,
    monitor: Monitor | None = None,
    *,
    second_look: bool = True,
) -> Fit:
    """Where a search coarser than the map does not settle the matter, finer ones follow."""
    monitor = monitor or Monitor()
    found = last = _fit_with(target, body, make_plan(target, body, settings), settings, monitor)
    for sharpening in SHARPENINGS if second_look and not settings.dense else ():
        cost = engines.cost(last.search.engine, last.search.problem, len(last.search.rotations))
        confident = "confident" in last.evidence.verdicts()
        if confident and last.was_foreseen():
            break
        if cost > (AFFORDABLE_WITH_A_FIT if confident else AFFORDABLE_WITHOUT_A_FIT):
            break
        finer = make_plan(target, body, settings, sharpening=sharpening)
        if finer.resolution >= last.plan.resolution:
            break
        last = _fit_with(target, body, finer, settings, monitor)
        if best_score(last) > 0.99 * best_score(found):  # with the same best fit, it has more of the others
            found = last
    return found


def fit_each_hand(target: Target, body: Body, settings: Settings, monitor: Monitor) -> dict[str, Fit]:
    fits = {"given": fit_body(target, body, settings, monitor, second_look=settings.hand == "given")}
    if settings.hand == "both":
        fits["mirrored"] = fit_body(target.mirrored(), body, settings, monitor, second_look=False)
    return fits


def best_score(found: Fit) -> float:
    return float(found.poses.scores[0])


def _fit_with(target: Target, body: Body, plan: Plan, settings: Settings, monitor: Monitor) -> Fit:
    with jax.enable_x64(settings.precision == "double"):
        search = run_search(target, body, plan, settings, monitor)
        with monitor.stage("refine"):
            poses, background = refine_candidates(target, search, plan, settings, monitor)
    return Fit(
        target,
        plan,
        search,
        *rank_solutions(
            body, poses, background, normalised=settings.normalised, resolution=target.resolution
        ),
        background,
    )
