"""Off-grid refinement without gradients, one pose at a time, as in the paper."""

from functools import partial

import jax
import numpy as np

from jaxfit.models.poses import Poses
from jaxfit.refine.rigid import Footprint, PackedMap, displace, score_pose


@partial(jax.jit, static_argnames="normalised")
def _moved(
    grid: PackedMap,
    footprint: Footprint,
    rotation: jax.Array,
    centre_xyz: jax.Array,
    step: jax.Array,
    normalised: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    pose = displace(footprint.whitening, rotation, centre_xyz, step)
    return *pose, score_pose(grid, footprint, *pose, normalised=normalised)


def refine_by_powell(grid: PackedMap, footprint: Footprint, poses: Poses, *, normalised: bool) -> Poses:
    from scipy.optimize import minimize  # slow to import, and seldom needed

    dtype = footprint.kernel.dtype
    grid, footprint = jax.device_put(jax.device_get((grid, footprint)))

    def refine(rotation: np.ndarray, centre_xyz: np.ndarray) -> tuple[jax.Array, ...]:
        def move(step: np.ndarray) -> tuple[jax.Array, ...]:
            return _moved(
                grid, footprint, *(x.astype(dtype) for x in (rotation, centre_xyz, step)), normalised
            )

        options = {"direc": 0.1 * np.eye(6), "xtol": 1e-2, "ftol": 1e-4}
        return move(
            minimize(lambda step: -float(move(step)[2]), np.zeros(6), method="Powell", options=options).x
        )

    found = map(refine, poses.rotations, poses.centres_xyz)
    return Poses(*(np.array(field, float) for field in zip(*found, strict=True)))
