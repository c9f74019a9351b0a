"""One search of one body: how fine it is, what it may cost, and the refinement of the poses that it finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from jaxfit import cores, ops
from jaxfit.errors import InputError
from jaxfit.maps.simulation import LARGEST_GRID
from jaxfit.maps.support import probe_of
from jaxfit.maps.target import Target
from jaxfit.maps.template import FINE_POINTS, Template, make_template
from jaxfit.models.body import Body, Poses, join_poses, spread_by_weight
from jaxfit.ops.arrays import round_up
from jaxfit.ops.so3 import angle_for_count
from jaxfit.refine.poses import CHUNK, FINEST, SCORE_ONLY, Ladder, Stage, ladder
from jaxfit.runtime import threads, workers
from jaxfit.runtime.monitor import Monitor
from jaxfit.search import engines, rough, texture
from jaxfit.search.peaks import best_positions, keep_apart, watershed_peaks
from jaxfit.search.problem import BestRotations, Problem
from jaxfit.settings import Settings

Result = TypeVar("Result")

SEARCH_RESOLUTION_PER_RADIUS = 0.55  # finer detail than this is not needed to tell poses apart
SEARCH_VOXELS_PER_RESOLUTION = 3
STEP_PER_RESOLUTION = 0.5  # how far one rotation step moves a point at the radius of gyration
FEWEST_ROTATIONS = 2048

PEAK_SEPARATION = 0.4  # radii of gyration
SAME_POSE = 0.3  # RMSD, in resolution lengths, under which two refined poses are one
# A few steps already show which poses are on a true peak, so only those are taken to its top.
GLIMPSE, ROUGH, FINE = Stage(CHUNK, steps=4), Stage(CHUNK, steps=12), Stage(FINE_POINTS, steps=6)
FINALISTS = 32
BACKGROUND_POSES = 32


class Steps(NamedTuple):
    """How closely a search samples its resolution, where the settings leave that open."""

    voxels_per_resolution: float = SEARCH_VOXELS_PER_RESOLUTION
    turn_per_resolution: float = STEP_PER_RESOLUTION


USUAL_STEPS = Steps()
# Each costs about half as much as the last. With longer steps still, true peaks fall between the samples.
LONGER_STEPS = (Steps(2.5, 0.5), Steps(2.25, 0.6), Steps(2.25, 0.7))


@dataclass(frozen=True)
class Plan:
    resolution: float  # Å, of the search
    voxel: float  # Å
    angle: float  # degrees
    levels: tuple[float, ...]  # the resolution of each refinement, ending at the map's own


def make_plan(
    target: Target, body: Body, settings: Settings, *, sharpening: float = 1.0, steps: Steps = USUAL_STEPS
) -> Plan:
    radius = max(body.gyration_radius, 1.0)
    if settings.voxel is not None:
        voxel = settings.voxel
        resolution = max(target.resolution, SEARCH_VOXELS_PER_RESOLUTION * voxel)
        if resolution < 1.5 * target.resolution:  # a voxel within Nyquist's limit asks for the map as it is
            resolution = target.resolution
    else:
        wanted = SEARCH_RESOLUTION_PER_RADIUS * radius / sharpening
        if settings.angle is not None:
            wanted = min(wanted, np.radians(settings.angle) * radius / STEP_PER_RESOLUTION)
        # Quarter octaves let bodies of similar size share one prepared map.
        resolution = target.resolution * 2 ** (max(0, round(4 * np.log2(wanted / target.resolution))) / 4)
        voxel = resolution / steps.voxels_per_resolution
        if resolution > radius:  # a body hardly larger than the blur needs more voxels to have a shape
            voxel *= 0.75

    reach = np.linalg.norm(body.points_xyz, axis=1).max() + resolution
    widths = (target.box_zyx[1] - target.box_zyx[0]) * target.density.voxel_size + 2 * reach
    if np.prod(widths / voxel) > LARGEST_GRID:
        raise InputError(
            f"a search every {voxel:.2g} Å needs a grid of over 1024³ voxels; give a larger --voxel"
        )

    angle = settings.angle
    if angle is None:
        count = (angle_for_count(1) / np.degrees(steps.turn_per_resolution * resolution / radius)) ** 3
        angle = angle_for_count(round_up(np.clip(count, FEWEST_ROTATIONS, 2**17)))

    levels = tuple(ladder(resolution, target.resolution))
    return Plan(float(resolution), float(voxel), float(angle), levels)


def cost_of(plan: Plan, target: Target, body: Body, settings: Settings, engine: str = "lowrank") -> float:
    problem = make_problem(target, body, plan.resolution, plan.voxel, settings)
    return engines.cost(engine, problem, len(ops.rotations(plan.angle, settings.rotation_set)))


@dataclass(frozen=True)
class Budget:
    """What the searches of one body may still cost, as `engines.cost` counts.

    A search that is finer by √2 costs about 16 times as much. What the coarse one missed has no signal at its
    resolution, so where the finer one is too dear its steps give way, and not its resolution.
    """

    operations: float

    def plan(
        self,
        target: Target,
        body: Body,
        settings: Settings,
        *,
        sharpening: float = 1.0,
        engine: str = "lowrank",
    ) -> Plan | None:
        """With the shortest steps that the budget pays for; None if even the longest cost more."""
        for steps in (USUAL_STEPS, *LONGER_STEPS):
            plan = make_plan(target, body, settings, sharpening=sharpening, steps=steps)
            if cost_of(plan, target, body, settings, engine) <= self.operations:
                return plan
        return None

    def less(self, cost: float) -> "Budget":
        return Budget(self.operations - cost)


NO_BUDGET = Budget(0.0)
QUICK = Budget(3e11)  # for a body that is probably wrong: in the other hand, or among a library's survivors
USUAL = Budget(1.5e12)  # for a single fit, and for a body that may or may not be in the map
PATIENT = Budget(4e12)  # for a body that the user has counted, and so knows to be there


@dataclass(frozen=True, eq=False)
class Search:
    """A finished exhaustive search."""

    body: Body
    problem: Problem
    rotations: np.ndarray
    engine: str
    winners: BestRotations

    def poses(self, positions: np.ndarray) -> Poses:
        rotations = self.rotations[self.winners.rotation_indices[positions]]
        return Poses(
            rotations, self.problem.centres_xyz(positions), self.winners.scores[positions].astype(float)
        )

    def peaks(self, count: int) -> np.ndarray:
        separation = PEAK_SEPARATION * self.body.gyration_radius / self.problem.filtered.density.voxel_size
        return watershed_peaks(self.problem, self.winners.scores, separation_voxels=separation, count=count)

    def candidates(self, count: int) -> Poses:
        """The peaks, then other good positions with another rotation: off the grid, those may win."""
        runners_up = best_positions(self.winners.scores, 32 * count)
        poses = self.poses(np.concatenate([self.peaks(-(-count // 2)), runners_up]))
        reach = 0.75 * min(self.problem.filtered.resolution, self.body.gyration_radius)
        return poses.take(keep_apart(self.body.pose_coordinates(poses), reach, count))


def make_problem(target: Target, body: Body, resolution: float, voxel: float, settings: Settings) -> Problem:
    cores.begin(partial(target.reach, body))
    level = target.filtered(resolution, voxel, settings)
    template = workers.call(make_template, body, resolution, voxel, settings, here=not settings.is_plain)
    return Problem(level, template, target.allowed_zyx(body, level.grid))


def run_search(target: Target, body: Body, plan: Plan, settings: Settings, monitor: Monitor) -> Search:
    if settings.rotation == "texture":
        texture.require_cupy()
    with monitor.stage("prepare"):
        made = _begun(partial(make_problem, target, body, plan.resolution, plan.voxel, settings), settings)
        _ = target.filtered(plan.resolution, plan.voxel, settings).density  # meanwhile; every engine reads it
        problem = made()
    return search_problem(body, problem, plan.angle, settings, monitor)


def search_problem(
    body: Body, problem: Problem, angle: float, settings: Settings, monitor: Monitor
) -> Search:
    with monitor.stage("prepare"):
        rotations = ops.rotations(angle, settings.rotation_set)
        engine = engines.choose_engine(problem, len(rotations), settings)
    with monitor.stage("search"):
        return Search(
            body, problem, rotations, engine, engines.search(engine, problem, rotations, settings, monitor)
        )


def rough_searches(target: Target, bodies: Sequence[Body], settings: Settings) -> list[Search]:
    """By the search of a screen's first pass, which takes all bodies of about one size together."""
    resolutions = {body: rough.resolution_for(target.resolution, body) for body in bodies}

    def template_of(body: Body) -> Template:
        arguments = body, resolutions[body], rough.template_voxel(resolutions[body]), settings
        return workers.call(make_template, *arguments, here=not settings.is_plain)

    def search_at(resolution: float) -> list[Search]:
        own = [body for body in resolutions if resolutions[body] == resolution]
        lattice = rough.lattice_of(target, resolution, settings)
        templates = [begun[body]() for body in own]
        allowed_zyx = np.zeros(lattice.filtered.grid.values_zyx.shape, bool)
        allowed_zyx[tuple(lattice.positions_zyx)] = True
        winners = rough.best_rotations(lattice, np.stack(list(map(rough.template_cubes, templates))))
        return [
            Search(body, Problem(lattice.filtered, template, allowed_zyx), rough.rotations(), "rough", best)
            for body, template, best in zip(own, templates, winners, strict=True)
        ]

    begun = {body: _begun(partial(template_of, body), settings) for body in bodies}
    for body, resolution in resolutions.items():
        begin_preparing(target, body, ladder(resolution, target.resolution), settings)
    groups = threads.side_by_side(search_at, list(dict.fromkeys(resolutions.values())))
    found = {search.body: search for group in groups for search in group}
    return [found[body] for body in bodies]


def begin_preparing(target: Target, body: Body, levels: Sequence[float], settings: Settings) -> None:
    """Let other cores make what refining and judging will need of the body."""
    if settings.refine != "none":
        Ladder(target, body, levels, settings).begin(ROUGH)
        cores.begin(partial(probe_of, body, target.resolution))


def _begun(work: Callable[[], Result], settings: Settings) -> Callable[[], Result]:
    """On another core, unless the settings make templates by more than NumPy."""
    return cores.begin(work) if settings.is_plain else work


def refine_candidates(
    target: Target,
    search: Search,
    plan: Plan,
    settings: Settings,
    monitor: Monitor,
    seeds: Poses | None = None,
) -> tuple[Poses, np.ndarray]:
    """The best poses, best first, and the scores that the search's background reaches in the same way.

    Candidates are carried from the search's resolution to the map's, and the worst drop out on the way.
    """
    body, finalists = search.body, max(FINALISTS, 2 * settings.solutions)
    if settings.refine == "none":
        return search.poses(search.peaks(finalists)), search.winners.scores
    count = finalists if settings.refine == "powell" else max(settings.candidates, finalists)
    poses = join_poses(*filter(None, [seeds, search.candidates(count)]))
    background = search.poses(spread_by_weight(np.ones(search.problem.position_count), BACKGROUND_POSES))

    ladder, last = Ladder(target, body, plan.levels, settings), len(plan.levels) - 1
    own = slice(BACKGROUND_POSES, None)  # the background rides in front, and none of it drops out
    is_brisk = count <= Settings.candidates  # more are asked for where a true pose may not show so soon

    def survivors(level: int, refined: Poses, keep: int | None = None) -> Poses:
        monitor.advance("refining", level + 1, last + 2)
        keep = keep or (finalists if level == last else max(finalists, count // 2 ** (level + 1 + is_brisk)))
        rmsd = SAME_POSE * min(plan.levels[level], body.gyration_radius)
        return join_poses(
            refined.take(slice(BACKGROUND_POSES)), distinct(body, refined.take(own), rmsd, keep)
        )

    poses = join_poses(background, poses)
    if settings.refine != "powell":
        climbers = max(2 * finalists, count // 4) if is_brisk else count
        poses = survivors(0, ladder.descend(poses, GLIMPSE, slice(1)), climbers)
    roughly = ladder.descend(poses, ROUGH, carry=survivors)
    poses = ladder.descend(roughly.take(own), FINE, FINEST)
    background = ladder.descend(roughly.take(slice(BACKGROUND_POSES)), SCORE_ONLY, FINEST)
    monitor.advance("refining", last + 2, last + 2)
    rmsd = SAME_POSE * min(target.resolution, body.gyration_radius)
    return distinct(body, poses, rmsd, finalists), background.scores


def distinct(body: Body, poses: Poses, rmsd: float, count: int) -> Poses:
    """The best `count` poses that are at least `rmsd` Å from any better one."""
    poses = poses.best_first()
    return poses.take(keep_apart(body.pose_coordinates(poses), rmsd, count))
