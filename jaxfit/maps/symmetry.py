"""Where a map's point group lies, and the copies of a pose that it implies."""

import re
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

from jaxfit.errors import InputError
from jaxfit.maps.filters import regrid
from jaxfit.maps.target import Target
from jaxfit.maps.twins import interpolate
from jaxfit.models.body import spread_by_weight
from jaxfit.models.poses import Poses
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.rotation_sets import uniform_rotations
from jaxfit.settings import Settings

FRAMES, FRAMES_REFINED, OPERATORS_TESTED = 4096, 6, 8


@dataclass(frozen=True, eq=False)
class Symmetry:
    name: str
    rotations: np.ndarray  # about `centre_xyz`, the identity first
    centre_xyz: np.ndarray
    axis_xyz: np.ndarray  # the main one
    correlation: float  # of the map with its turned copies

    def orbit(self, pose: Poses) -> Poses:
        centres_xyz = self.rotations @ (pose.centres_xyz[0] - self.centre_xyz) + self.centre_xyz
        return Poses(
            self.rotations @ pose.rotations[0], centres_xyz, np.repeat(pose.scores, len(self.rotations))
        )


def point_group(name: str) -> np.ndarray:
    """The group's rotations, the identity first."""
    if not re.fullmatch(r"[CD][1-9]\d?|[TOI]", name.upper()):
        raise InputError(f"the symmetry {name!r} is unknown; use C2, C3, ..., D2, D3, ..., T, O or I")
    group = Rotation.create_group(name.upper())
    return group[np.argsort(group.magnitude() > 1e-6, kind="stable")].as_matrix()


def find_symmetry(target: Target, name: str) -> Symmetry:
    """Try every orientation of the group in a blurred map, and refine the best in a sharper one."""
    group = point_group(name)
    tested = group[np.unique(np.linspace(1, len(group) - 1, OPERATORS_TESTED).astype(int))]
    inside_xyz = target.envelope.to_xyz(np.argwhere(target.envelope.values_zyx > 0))
    centre_xyz, radius = inside_xyz.mean(0), float(np.linalg.norm(inside_xyz.std(0)))

    def correlations(
        level: DensityMap, points_xyz: np.ndarray, frames: np.ndarray, about_xyz: np.ndarray
    ) -> np.ndarray:
        def centred(xyz: np.ndarray) -> np.ndarray:
            values = interpolate(level.values_zyx, np.moveaxis(level.to_index_zyx(xyz), -1, 0))
            return (values - values.mean(-1, keepdims=True)) / (values.std(-1, keepdims=True) + 1e-9)

        operators = frames[:, None] @ tested @ frames[:, None].mT
        return (centred((points_xyz - about_xyz) @ operators.mT + about_xyz) * centred(points_xyz)).mean(
            (1, 2)
        )

    def prepared(resolution: float, count: int) -> tuple[DensityMap, np.ndarray]:
        level = target.filtered(resolution, resolution / 4, Settings()).density
        chosen = spread_by_weight(regrid(target.envelope, level).ravel(), count)
        return level, level.to_xyz(np.stack(np.unravel_index(chosen, level.values_zyx.shape), axis=1))

    def refine(
        inputs: tuple[DensityMap, np.ndarray], frame: np.ndarray, about_xyz: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        def moved(step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return Rotation.from_rotvec(step[:3] / radius).as_matrix() @ frame, about_xyz + step[3:]

        def loss(step: np.ndarray) -> float:
            turned, shifted = moved(step)
            return -float(correlations(*inputs, turned[None], shifted)[0])

        best = minimize(loss, np.zeros(6), method="BFGS", options={"eps": 0.02, "gtol": 1e-4, "maxiter": 30})
        return -best.fun, *moved(best.x)

    blurred, frames = prepared(max(target.resolution, radius / 3), 256), uniform_rotations(FRAMES)
    scores = np.concatenate([correlations(*blurred, part, centre_xyz) for part in np.split(frames, 16)])
    starts = [
        refine(blurred, frame, centre_xyz)[1:] for frame in frames[np.argsort(-scores)[:FRAMES_REFINED]]
    ]
    sharp = prepared(max(target.resolution, radius / 8), 2048)
    correlation, frame, centre_xyz = max(
        (refine(sharp, *start) for start in starts), key=lambda found: found[0]
    )
    return Symmetry(name.upper(), frame @ group @ frame.T, centre_xyz, frame[:, 2], correlation)
