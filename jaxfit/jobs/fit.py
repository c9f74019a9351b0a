"""Fit one body into one map: search, refine and judge, and search more finely if that settles nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from jaxfit.jobs.judge import (
    SAME_BASIN,
    STANDS_OUT,
    Evidence,
    make_solutions,
    rank_solutions,
    shares_in_density,
    significances,
    weigh_evidence,
)
from jaxfit.jobs.results import PoseScore, Solution
from jaxfit.jobs.search import (
    FINALISTS,
    FINE,
    LONGER_STEPS,
    NO_BUDGET,
    PATIENT,
    QUICK,
    ROUGH,
    SAME_POSE,
    USUAL,
    Budget,
    Plan,
    Search,
    begin_preparing,
    distinct,
    make_plan,
    make_problem,
    refine_candidates,
    run_search,
    search_problem,
)
from jaxfit.keeping import kept_property
from jaxfit.maps.grids import values_at
from jaxfit.maps.support import Support, measure_support
from jaxfit.maps.target import Target
from jaxfit.maps.template import FINE_POINTS, Footprint, Template, make_footprint, make_template
from jaxfit.models.body import Body, Poses, join_poses
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.so3 import angle_for_count
from jaxfit.refine.poses import FINEST, SCORE_ONLY, Ladder, Stage, ladder
from jaxfit.runtime import workers
from jaxfit.runtime.monitor import Monitor
from jaxfit.search import engines
from jaxfit.settings import Settings

SHARPENINGS = (2**0.5, 2.0)  # of the searches that may follow the first
MORE_CANDIDATES = 4  # times as many in those: between long steps, a true pose ranks in the hundreds
# A search has foreseen its best fit if one of so many of its best poses was within so many radii of gyration.
FORESEEING_POSES, FORESEEN = 64, 0.5
CLEAR_Z = 10.0  # twice what a confident pose needs
UNLIKE = 0.3  # the share of a site's own score that a copy of it may lack; other density lacks about half
LOCAL = Stage(FINE_POINTS, steps=40)  # for one pose that the user gave


@dataclass(frozen=True, eq=False)
class Fit:
    """The separate solutions that were asked for, best first."""

    target: Target
    plan: Plan
    search: Search
    poses: Poses
    evidence: Evidence[np.ndarray]
    support: Support
    resolution: float  # Å, at which the poses were judged: the map's, or the search's if none was refined
    background: np.ndarray
    finalists: Poses  # all that were ranked, best first

    @property
    def best_score(self) -> float:
        return float(self.poses.scores[0])

    @property
    def has_confident(self) -> bool:
        return "confident" in self.evidence.verdicts()

    @property
    def is_believable(self) -> bool:
        return self.evidence.verdicts()[0] != "unreliable"

    @property
    def stands_out(self) -> bool:
        """Whether a pose is confident but perhaps for its support, as a hinged model is in its true place."""
        return bool(self.evidence.reaches(STANDS_OUT).any())

    @property
    def is_settled(self) -> bool:
        return self.stands_out and self.was_foreseen

    @property
    def is_clear(self) -> bool:
        """Whether it stands so far out that the rival poses which a cheap search misses could not matter."""
        return self.is_settled and bool(self.evidence.z_scores[0] > CLEAR_Z)

    @property
    def cost(self) -> float:
        return engines.cost(self.search.engine, self.search.problem, len(self.search.rotations))

    def solutions(self, whole: Target, index: slice | list[int] = slice(None)) -> tuple[Solution, ...]:
        """`whole` is the map before anything was subtracted from it."""
        verdicts = np.array(self.evidence.verdicts())[index].tolist()
        poses, z_scores = self.poses.take(index), self.evidence.z_scores[index]
        return make_solutions(whole, self.search.body, poses, z_scores, verdicts, self.support.take(index))

    @kept_property
    def was_foreseen(self) -> bool:
        """Whether the search itself rated the best fit well. If that was luck, copies may be missing."""
        body = self.search.body
        apart = (
            body.pose_coordinates(self.search.candidates(FORESEEING_POSES))
            - body.pose_coordinates(self.poses)[0]
        )
        return bool(np.linalg.norm(apart, axis=1).min() < FORESEEN * body.gyration_radius)

    def confirms(self, coarser: "Fit") -> bool:
        """Whether both have the same best fit, and it is above chance."""
        body = self.search.body
        apart = body.pose_coordinates(self.poses)[0] - body.pose_coordinates(coarser.poses)[0]
        is_same = np.linalg.norm(apart) < SAME_BASIN * body.gyration_radius
        return bool(is_same) and self.is_believable

    def describe(self) -> dict[str, object]:
        """What was chosen and measured on the way."""
        return {
            "engine": self.search.engine,
            "resolution": self.plan.resolution,
            "voxel": self.plan.voxel,
            "angle": self.plan.angle,
            "rotations": len(self.search.rotations),
            "positions": self.search.problem.position_count,
            "refinement_levels": [[level, self.target.refinement_voxel(level)] for level in self.plan.levels],
            **self.search.winners.details,
        }


def fit_body(
    target: Target,
    body: Body,
    settings: Settings,
    monitor: Monitor | None = None,
    *,
    budget: Budget = PATIENT,
    seeds: Poses | None = None,
) -> Fit:
    """The budget is for the finer searches that may follow the first. `seeds` join the first's candidates."""
    monitor = monitor or Monitor()
    first = _fit_with(target, body, make_plan(target, body, settings), settings, monitor, seeds)
    return look_closer(first, settings, monitor, budget)


def fit_each_hand(target: Target, body: Body, settings: Settings, monitor: Monitor) -> dict[str, Fit]:
    """All that `jaxfit.fit` does to find a body, in the hands that the settings ask for."""
    hands = {"given": target} | ({} if settings.hand == "given" else {"mirrored": target.mirrored()})
    fits = {name: fit_body(hand, body, settings, monitor, budget=NO_BUDGET) for name, hand in hands.items()}
    if settings.dense or (len(fits) > 1 and any(found.stands_out for found in fits.values())):
        return fits
    # Both hands get the finer searches, or the scores could not be compared.
    return {
        name: first if first.is_settled else _settle(first, settings, monitor) for name, first in fits.items()
    }


def fit_other_hand(mirrored: Target, body: Body, settings: Settings, monitor: Monitor) -> Fit:
    """A quick look, since a right model stands out even at the longest steps."""
    plan = QUICK.plan(mirrored, body, settings) or make_plan(mirrored, body, settings, steps=LONGER_STEPS[-1])
    first = _fit_with(mirrored, body, plan, settings, monitor)
    return look_closer(first, settings, monitor, QUICK.less(first.cost))


def quick_fit(
    target: Target, body: Body, settings: Settings, monitor: Monitor, seeds: Poses | None = None
) -> Fit:
    """A fit by the longest steps, at an eighth of the usual cost. It says whether a body deserves more."""
    plan = make_plan(target, body, settings, steps=LONGER_STEPS[-1])
    return _fit_with(target, body, plan, replace(settings, candidates=2 * FINALISTS), monitor, seeds)


def glance(target: Target, search: Search, settings: Settings, monitor: Monitor) -> Fit:
    """The fit that one of the `rough_searches` leads to. It misses some poses, but none that stand out."""
    filtered = search.problem.filtered
    levels = tuple(ladder(filtered.resolution, target.resolution))
    plan = Plan(filtered.resolution, filtered.voxel_size, angle_for_count(len(search.rotations)), levels)
    return _refined(target, plan, search, replace(settings, candidates=2 * FINALISTS), monitor)


def look_closer(first: Fit, settings: Settings, monitor: Monitor, budget: Budget) -> Fit:
    """The best of a fit and of those from finer searches, which go on until one settles the matter."""
    target, body, found, last = first.target, first.search.body, first, first
    for sharpening in () if settings.dense else SHARPENINGS:
        if last.cost > budget.operations or last.is_settled:
            break
        if make_plan(target, body, settings, sharpening=sharpening).resolution >= last.plan.resolution:
            break
        if not (
            finer := budget.plan(target, body, settings, sharpening=sharpening, engine=last.search.engine)
        ):
            break
        coarser, last = last, _fit_with(target, body, finer, _with_more_candidates(settings), monitor)
        budget = budget.less(last.cost)
        if last.best_score > 0.99 * found.best_score:  # with the same best fit, it has more of the others
            found = last
        if last.confirms(coarser) and not last.stands_out:  # other poses fit as well, and always will
            break
    return found


def _with_more_candidates(settings: Settings) -> Settings:
    return replace(settings, candidates=MORE_CANDIDATES * settings.candidates)


def _settle(first: Fit, settings: Settings, monitor: Monitor) -> Fit:
    """Finer searches as far as the budget goes, and then the copies that those may have missed."""
    target, found = first.target, look_closer(first, settings, monitor, USUAL)
    if found is first and not first.stands_out and first.plan.resolution > target.resolution:
        found = _refined(target, first.plan, first.search, _with_more_candidates(settings), monitor)
    if not found.stands_out or settings.solutions == 1:
        return found
    with jax.enable_x64(settings.precision == "double"):
        finalists = _with_copies(target, first.search.body, found.finalists, settings, monitor)
    return _judged(target, found.plan, found.search, finalists, found.background, settings, monitor)


def _fit_with(
    target: Target, body: Body, plan: Plan, settings: Settings, monitor: Monitor, seeds: Poses | None = None
) -> Fit:
    begin_preparing(target, body, plan.levels, settings)
    with jax.enable_x64(settings.precision == "double"):
        search = run_search(target, body, plan, settings, monitor)
    return _refined(target, plan, search, settings, monitor, seeds)


def _refined(
    target: Target,
    plan: Plan,
    search: Search,
    settings: Settings,
    monitor: Monitor,
    seeds: Poses | None = None,
) -> Fit:
    with jax.enable_x64(settings.precision == "double"), monitor.stage("refine"):
        poses, background = refine_candidates(target, search, plan, settings, monitor, seeds)
    return _judged(target, plan, search, poses, background, settings, monitor)


def _judged(
    target: Target,
    plan: Plan,
    search: Search,
    poses: Poses,
    background: np.ndarray,
    settings: Settings,
    monitor: Monitor,
) -> Fit:
    body = search.body
    with monitor.stage("judge"):
        rank = partial(rank_solutions, normalised=settings.normalised)
        ranking = workers.call(rank, body, poses, background, settings.solutions)
        resolution = plan.resolution if settings.refine == "none" else target.resolution
        support = measure_support(target, body, ranking.poses, resolution)
        evidence = weigh_evidence(ranking, support, body.masses.sum(), resolution)
    return Fit(target, plan, search, ranking.poses, evidence, support, resolution, background, poses)


def _with_copies(target: Target, body: Body, poses: Poses, settings: Settings, monitor: Monitor) -> Poses:
    """Refined poses, best first, joined by those copies of the first that were not among them.

    A model that is partly wrong may show no peak in a blurred map, so that a search finds some of its copies
    by luck and misses the rest. But the copies look like each other at any resolution. The map round one of
    them, under the model's mask, is therefore a template that the coarsest of searches finds at the others.
    """
    plan, site = make_plan(target, body, settings, steps=LONGER_STEPS[-1]), poses.take([0])
    problem = make_problem(target, body, plan.resolution, plan.voxel, settings)
    problem = replace(problem, template=_as_at_site(problem.template, problem.filtered.density, site))
    search = search_problem(body, problem, plan.angle, settings, monitor)
    with monitor.stage("refine"):
        candidates = search.candidates(2 * max(FINALISTS, settings.solutions))
        alike = _SiteLadder(target, body, plan.levels[:1], settings, site).descend(candidates, ROUGH)
        best = alike.scores.max()
        alike = alike.take(np.flatnonzero(best - alike.scores <= UNLIKE * abs(best)))
        descend = Ladder(target, body, plan.levels, settings).descend
        both = join_poses(poses, descend(descend(alike, ROUGH, FINEST), FINE, FINEST))
    return distinct(body, both, SAME_POSE * min(target.resolution, body.gyration_radius), len(both.scores))


@dataclass(frozen=True, eq=False)
class _SiteLadder(Ladder):
    site: Poses

    @property
    def keeper(self) -> object:
        return self

    def footprints(self, resolution: float, counts: Sequence[int]) -> list[Footprint]:
        where = resolution, self.target.refinement_voxel(resolution), self.settings
        seen = _as_at_site(make_template(self.body, *where), self.target.filtered(*where).density, self.site)
        return [make_footprint(seen, count) for count in counts]


def _as_at_site(template: Template, filtered: DensityMap, site: Poses) -> Template:
    grid = template.density
    points_xyz = grid.to_xyz(np.indices(grid.values_zyx.shape).reshape(3, -1).T)
    values_zyx = values_at(filtered, site.place(points_xyz)[0]).reshape(grid.values_zyx.shape)
    if template.score.compare == "cc":  # which has no mask but the template's own zeros
        values_zyx *= template.mask_zyx
    return replace(template, density=replace(grid, values_zyx=values_zyx))


def score_in_place(target: Target, whole: Target, body: Body, settings: Settings) -> PoseScore:
    """Score a body where it lies. It moves to the nearest maximum unless `settings.refine` is "none"."""
    moves = settings.refine != "none"
    levels = make_plan(target, body, settings).levels if moves else [target.resolution]
    descend = Ladder(target, body, levels, settings).descend
    with jax.enable_x64(settings.precision == "double"):
        start = end = descend(body.input_pose(), SCORE_ONLY, FINEST)
        if moves:
            # Through blurred maps a pose is drawn in from afar; but a good start should not be given up.
            drawn_in = descend(start, LOCAL, slice(-1))
            end = descend(join_poses(start, drawn_in), LOCAL, FINEST).best_first().take([0])
    (rotation,), (translation_xyz,) = body.input_transforms(end)
    moved = np.linalg.norm(body.pose_coordinates(end) - body.pose_coordinates(start))
    share = shares_in_density(whole, body, end)[0]
    support = measure_support(target, body, end)
    scores = float(end.scores[0]), float(start.scores[0])
    return PoseScore(
        *scores,
        rotation,
        translation_xyz,
        rmsd_moved=float(moved),
        share_inside=float(share),
        supported=float(support.shares[0]),
        unsupported=support.unsupported_ranges(body)[0],
        significance=float(significances(support, body.masses.sum(), target.resolution)[0]),
        resolution=target.resolution,
    )
