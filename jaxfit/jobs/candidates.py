"""The two halves of a fit: the exhaustive search for candidate poses, and their refinement."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from jaxfit.jobs.plan import Plan
from jaxfit.maps.filters import regrid
from jaxfit.maps.target import Target
from jaxfit.maps.template import make_template
from jaxfit.models.body import Body, spread_by_weight
from jaxfit.models.poses import Poses, join_poses
from jaxfit.ops.rotation_sets import rotation_set
from jaxfit.ops.sizes import pad_to
from jaxfit.parallel import devices, sharding
from jaxfit.parallel.monitor import Monitor
from jaxfit.refine import rigid
from jaxfit.refine.powell import refine_by_powell
from jaxfit.search import engines, texture
from jaxfit.search.peaks import keep_apart, watershed_peaks
from jaxfit.search.problem import Problem, Winners
from jaxfit.settings import Settings

PEAK_SEPARATION = 0.4  # radii of gyration
SAME_POSE = 0.3  # RMSD, in resolution lengths, under which two refined poses are one
ROUGH_POINTS, FINE_POINTS = 2048, 16384
ROUGH_STEPS, FINE_STEPS = 16, 12
FINALISTS = 32
BACKGROUND_POSES = 32


@dataclass(frozen=True, eq=False)
class Search:
    """A finished exhaustive search."""

    body: Body
    problem: Problem
    rotations: np.ndarray
    engine: str
    winners: Winners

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
        runners_up = np.argsort(-self.winners.scores, kind="stable")[: 32 * count]
        poses = self.poses(np.concatenate([self.peaks(-(-count // 2)), runners_up]))
        reach = 0.75 * min(self.problem.filtered.resolution, self.body.gyration_radius)
        return poses.take(keep_apart(self.body.pose_coordinates(poses), reach, count))


def make_problem(target: Target, body: Body, resolution: float, voxel: float, settings: Settings) -> Problem:
    level = target.filtered(resolution, voxel, settings)
    reach = regrid(target.reach(body), level.density)
    return Problem(level, make_template(body, resolution, voxel, settings), reach >= min(1, reach.max()))


def run_search(target: Target, body: Body, plan: Plan, settings: Settings, monitor: Monitor) -> Search:
    if settings.rotation == "texture":
        texture.require_cupy()
    with monitor.stage("prepare"):
        problem = make_problem(target, body, plan.resolution, plan.voxel, settings)
        rotations = rotation_set(settings.rotation_set, plan.angle)
        engine = engines.choose_engine(problem, len(rotations), settings)
    with monitor.stage("search"):
        return Search(
            body, problem, rotations, engine, engines.search(engine, problem, rotations, settings, monitor)
        )


def refine_candidates(
    target: Target, search: Search, plan: Plan, settings: Settings, monitor: Monitor
) -> tuple[Poses, np.ndarray]:
    """The best poses, best first, and the scores that the search's background reaches in the same way.

    Candidates are carried from the search's resolution to the map's, and the worst drop out on the way.
    """
    body, finalists = search.body, max(FINALISTS, 2 * settings.solutions)
    if settings.refine == "none":
        return search.poses(search.peaks(finalists)), search.winners.scores
    count = finalists if settings.refine == "powell" else max(settings.candidates, finalists)
    poses = search.candidates(count)
    background = search.poses(spread_by_weight(np.ones(search.problem.position_count), BACKGROUND_POSES))

    largest = target.filtered(*plan.levels[-1], settings).density.values_zyx.shape
    size = int(np.clip(math.prod(n + 2 for n in largest), 2**21, 2**23 - 1))
    for number, level in enumerate(plan.levels, 1):
        # One size for all levels is one compiled program; only a very large level is worth its own.
        filtered = target.filtered(*level, settings)
        grid = devices.resident(filtered, size, partial(rigid.pack_map, filtered.density, at_least=size))
        template = make_template(body, *level, settings)
        footprint = rigid.make_footprint(template, ROUGH_POINTS)
        poses = refine_poses(grid, footprint, join_poses(background, poses), ROUGH_STEPS, settings)
        background, poses = poses.take(slice(BACKGROUND_POSES)), poses.take(slice(BACKGROUND_POSES, None))
        keep = finalists if number == len(plan.levels) else max(finalists, count // 2**number)
        poses = distinct(body, poses, SAME_POSE * min(level[0], body.gyration_radius), keep)
        monitor.advance("refining", number, len(plan.levels) + 1)

    footprint = rigid.make_footprint(template, FINE_POINTS)
    poses = refine_poses(grid, footprint, poses, FINE_STEPS, settings)
    background = refine_poses(grid, footprint, background, 0, settings)
    monitor.advance("refining", len(plan.levels) + 1, len(plan.levels) + 1)
    return distinct(
        body, poses, SAME_POSE * min(target.resolution, body.gyration_radius), finalists
    ), background.scores


def distinct(body: Body, poses: Poses, rmsd: float, count: int) -> Poses:
    """The best `count` poses that are at least `rmsd` Å from any better one."""
    poses = poses.best_first()
    return poses.take(keep_apart(body.pose_coordinates(poses), rmsd, count))


def refine_poses(
    grid: rigid.PackedMap, footprint: rigid.Footprint, poses: Poses, steps: int, settings: Settings
) -> Poses:
    if settings.refine == "powell" and steps:
        return refine_by_powell(grid, footprint, poses, normalised=settings.normalised)
    points, kernel, weights = (pad_to(x, FINE_POINTS, axis=x.ndim - 1) for x in footprint[:3])
    chunks = np.int32(len(footprint.weights) // rigid.CHUNK)
    found = sharding.map_items(
        rigid.refine_batch,
        (grid, rigid.Footprint(points, kernel, weights, footprint.whitening), chunks, np.int32(steps)),
        (poses.rotations.astype(settings.dtype), poses.centres_xyz.astype(settings.dtype)),
        batch_size=devices.share_of(320) if devices.on_gpu() else 8,
        normalised=settings.normalised,
    )
    rotations, centres_xyz, scores = jax.tree.map(lambda array: array.astype(float), found)
    # One Newton step towards the nearest rotation removes the rounding of single precision.
    return Poses(1.5 * rotations - 0.5 * rotations @ rotations.mT @ rotations, centres_xyz, scores)
