"""Score a body where it lies, or refine it from there."""

import jax
import numpy as np

from jaxfit.jobs.candidates import FINE_POINTS, refine_poses
from jaxfit.jobs.plan import make_plan, refinement_voxel
from jaxfit.jobs.results import PoseScore
from jaxfit.jobs.verdict import shares_in_density
from jaxfit.maps.target import Target
from jaxfit.maps.template import make_template
from jaxfit.models.body import Body
from jaxfit.models.poses import join_poses
from jaxfit.refine import rigid
from jaxfit.settings import Settings

LOCAL_STEPS = 40


def score_inputs(
    target: Target, body: Body, resolution: float, settings: Settings
) -> tuple[rigid.PackedMap, rigid.Footprint]:
    level = resolution, refinement_voxel(target, resolution)
    footprint = rigid.make_footprint(make_template(body, *level, settings), FINE_POINTS)
    return rigid.pack_map(target.filtered(*level, settings).density), footprint


def score_in_place(target: Target, whole: Target, body: Body, settings: Settings, *, move: bool) -> PoseScore:
    with jax.enable_x64(settings.precision == "double"):
        finest = score_inputs(target, body, target.resolution, settings)
        start = end = refine_poses(*finest, body.input_pose(), 0, settings)
        if move:
            # Through blurred maps a pose is drawn in from afar; but a good start should not be given up.
            for resolution, _ in make_plan(target, body, settings).levels[:-1]:
                end = refine_poses(
                    *score_inputs(target, body, resolution, settings), end, LOCAL_STEPS, settings
                )
            end = refine_poses(*finest, join_poses(start, end), LOCAL_STEPS, settings).best_first().take([0])
    (rotation,), (translation_xyz,) = body.input_transforms(end)
    moved = np.linalg.norm(body.pose_coordinates(end) - body.pose_coordinates(start))
    share = shares_in_density(whole, body, end)[0]
    return PoseScore(
        float(end.scores[0]), float(start.scores[0]), rotation, translation_xyz, float(moved), float(share)
    )
