"""A screen's first pass over a batch of bodies: a rough search, whose best poses get exact scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxfit.jobs.judge import in_density, unsuppressed
from jaxfit.jobs.ranking import body_digest
from jaxfit.jobs.results import Solution
from jaxfit.jobs.search import SAME_POSE
from jaxfit.maps.target import Target
from jaxfit.maps.template import FINE_POINTS, Footprint, Template, make_footprint, make_template
from jaxfit.models.body import Body, MassSample, Poses, pose_coordinates
from jaxfit.refine.poses import CHUNK, ladder, refine_library, resized
from jaxfit.runtime import workers
from jaxfit.search import rough
from jaxfit.settings import Settings

ROUGH_POINTS = 2048  # of the footprints that lead a pose to its peak


class Sketch(NamedTuple):
    body: Body
    digest: str  # under which its row is saved
    resolution: float  # Å, of its search
    cubes: np.ndarray  # as `rough.template_cubes` gives them
    rough_footprints: list[Footprint]  # one for each level from that resolution to the map's
    fine_footprint: Footprint  # at the map's resolution
    mass_sample: MassSample


@dataclass(frozen=True)
class Sketcher:
    """A function from a body to its sketch, with the little that it must know of the map."""

    map_resolution: float
    voxel_sizes: dict[float, float]  # Å, for refinement at each resolution that can be a level
    settings: Settings

    def __call__(self, body: Body) -> Sketch:
        @cache
        def template_at(resolution: float, voxel_size: float) -> Template:
            return make_template(body, resolution, voxel_size, self.settings)

        def footprint_at(level: float, points: int) -> Footprint:
            footprint = make_footprint(template_at(level, self.voxel_sizes[level]), points)
            return resized(
                footprint, -(-int(np.count_nonzero(footprint.mask)) // CHUNK) * CHUNK
            )  # to send less

        resolution = rough.resolution_for(self.map_resolution, body)
        return Sketch(
            body,
            body_digest(body, fully_fitted=False),
            resolution,
            rough.template_cubes(template_at(resolution, rough.template_voxel(resolution))),
            [footprint_at(level, ROUGH_POINTS) for level in ladder(resolution, self.map_resolution)],
            footprint_at(self.map_resolution, FINE_POINTS),
            body.mass_sample,
        )


def make_sketcher(target: Target, settings: Settings) -> Sketcher:
    searched = rough.resolutions(target.resolution).tolist()
    levels = {level for resolution in searched for level in ladder(resolution, target.resolution)}
    return Sketcher(target.resolution, {level: target.refinement_voxel(level) for level in levels}, settings)


# A few steps already show which poses are on a true peak, so only those few are taken to its top.
FOUND, CANDIDATES, CONTENDERS, FINALISTS = 256, 128, 16, 4
GLIMPSE_STEPS, CLIMB_STEPS, POLISH_STEPS = 3, 10, 2
CANDIDATES_APART = 0.75  # RMSD, in resolution lengths


class FirstPass:
    """One map, with what all bodies share. `whole` is the map before anything was subtracted from it."""

    def __init__(self, target: Target, whole: Target, settings: Settings) -> None:
        self._target, self._whole = target, whole
        self._settings = replace(settings, refine="gradient", precision="single")
        self.sketcher = make_sketcher(target, self._settings)

    def best_fits(self, sketches: Sequence[Sketch]) -> list[Solution]:
        """For sketches of one resolution, the best pose of each. No pose is judged."""
        best = self._best_poses(sketches)
        own = [Poses(*fields) for fields in zip(*best, strict=True)]
        samples = [one.mass_sample for one in sketches]
        placed_xyz = [pose.place(sample.points_xyz)[0] for sample, pose in zip(samples, own, strict=True)]
        inside = in_density(self._whole, np.concatenate(placed_xyz))
        inside_each = np.split(inside, np.cumsum([len(one) for one in placed_xyz])[:-1])

        def solution(sketch: Sketch, pose: Poses, inside: np.ndarray) -> Solution:
            (rotation,), (translation_xyz,) = sketch.body.input_transforms(pose)
            move = rotation, translation_xyz, pose.centres_xyz[0].copy()
            share_inside = float(inside @ sketch.mass_sample.shares)
            return Solution(float(pose.scores[0]), *move, math.nan, share_inside, "unreliable")

        return list(map(solution, sketches, own, inside_each))

    def _best_poses(self, sketches: Sequence[Sketch]) -> Poses:
        resolution, bodies = sketches[0].resolution, [one.body for one in sketches]
        levels = ladder(resolution, self._target.resolution)
        reaches = np.minimum(resolution, [body.gyration_radius for body in bodies]).clip(min=1e-3)
        footprints = list(zip(*(one.rough_footprints for one in sketches), strict=True))

        cubes = np.stack([one.cubes for one in sketches])
        poses = rough.best_poses(rough.lattice_of(self._target, resolution, self._settings), cubes, FOUND)
        poses = distinct_of_each(bodies, poses, CANDIDATES_APART * reaches, CANDIDATES)
        poses = self._refined(poses, levels[0], footprints[0], GLIMPSE_STEPS)
        poses = distinct_of_each(bodies, poses, SAME_POSE * reaches, CONTENDERS)
        for level, at_level in zip(levels, footprints, strict=True):
            poses = self._refined(poses, level, at_level, CLIMB_STEPS)
        finalists, fine = _best(poses, FINALISTS), [one.fine_footprint for one in sketches]
        return _best(self._refined(finalists, levels[-1], fine, POLISH_STEPS), 1)

    def _refined(self, poses: Poses, resolution: float, footprints: Sequence[Footprint], steps: int) -> Poses:
        density = self._target.packed(resolution, self._settings)
        return refine_library(density, footprints, poses, steps)


def _best(poses: Poses, count: int) -> Poses:
    """Of each body. Here and below, the poses have a leading axis over the bodies."""
    return _take(poses, np.argsort(-poses.scores, kind="stable")[:, :count])


def distinct_of_each(bodies: Sequence[Body], poses: Poses, rmsds: np.ndarray, count: int) -> Poses:
    """Each body's best `count` poses that are at least its RMSD, in Å, from any better one that is kept.

    If there are too few, the best of the others fill the places that are left.
    """
    poses = _best(poses, poses.scores.shape[1])
    points = pose_coordinates(np.array([body.moments for body in bodies])[:, None], poses)
    points = ((points - points.mean(1, keepdims=True)) / rmsds[:, None, None]).astype(np.float32)
    return _take(poses, workers.call(_distinct_first, points)[:, :count])


def _distinct_first(points: np.ndarray) -> np.ndarray:
    """For each list of points (lists, points, 12), an order in which the first are a unit apart."""
    half_squares = (points**2).sum(2, keepdims=True) / 2
    is_near = points @ points.mT - half_squares > half_squares.mT - 0.5  # |a − b|² < 1
    return np.argsort(~unsuppressed(is_near), kind="stable")


def _take(poses: Poses, indices: np.ndarray) -> Poses:
    return Poses(*(field[np.arange(len(indices))[:, None], indices] for field in poses))
