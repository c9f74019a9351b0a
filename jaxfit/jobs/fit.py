"""Fit one body into one map: search, refine, rank."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxfit.core.body import Body, Poses
from jaxfit.core.target import Target
from jaxfit.jobs.candidates import Search, refine_candidates, run_search
from jaxfit.jobs.plan import Plan, make_plan
from jaxfit.jobs.verdict import Evidence, rank_solutions, shares_in_density
from jaxfit.monitor import Monitor
from jaxfit.results import Solution
from jaxfit.search import lowrank
from jaxfit.settings import Settings

SHARPENING = 2**0.5
SECOND_LOOK_OPERATIONS = 1e12  # of the first search; the second then takes about a minute on two cores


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

    def describe(self) -> dict[str, Any]:
        """What was chosen and measured on the way."""
        return {
            "engine": self.search.engine,
            "resolution": self.plan.resolution,
            "voxel": self.plan.voxel,
            "angle": self.plan.angle,
            "rotations": len(self.search.rotations),
            "positions": self.search.problem.position_count,
            "refinement_levels": [list(level) for level in self.plan.levels],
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
    """Where a search coarser than the map finds nothing to be confident of, a finer one follows."""
    monitor = monitor or Monitor()
    found = _fit_with(target, body, make_plan(target, body, settings), settings, monitor)
    automatic = settings.angle is None and settings.voxel is None and settings.refine != "none"
    if second_look and automatic and "confident" not in found.evidence.verdicts():
        finer = make_plan(target, body, settings, sharpening=SHARPENING)
        cost = lowrank.operations(found.search.problem, len(found.search.rotations))
        if finer.resolution < found.plan.resolution and cost < SECOND_LOOK_OPERATIONS:
            return max(_fit_with(target, body, finer, settings, monitor), found, key=best_score)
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
