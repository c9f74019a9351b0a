"""A template as a cloud of points, and the score of a pose off the grid."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.maps.template import Template
from jaxfit.models.body import spread_by_weight
from jaxfit.ops.scores import Score
from jaxfit.ops.sizes import pad_to
from jaxfit.ops.turns import apply_matrix
from jaxfit.refine.packed_map import PackedMap

FINE_POINTS = 16384  # of the footprint whose score is reported
LEAST_CURVATURE = 0.02  # of the mean for shifts; a ball or a rod has turns that change nothing


class Footprint(NamedTuple):
    """Points of a template, in the body's frame. Those that only pad it come last, with a mask of zero."""

    points_xyz: Any  # (3, points)
    template: Any  # (points,)
    mask: Any  # (points,)
    whitening: Any  # (6, 6): the `RigidPoses.step_bases` in which the score's peak is round


def make_footprint(template: Template, count: int) -> Footprint:
    """`count` points drawn by the mask's weight; a template with fewer voxels than that is used whole."""
    values, voxels = template.density.values_zyx, np.flatnonzero(template.mask_zyx)
    mask = template.mask_zyx.ravel()[voxels]
    if len(voxels) > count:
        voxels, mask = voxels[spread_by_weight(mask, count)], np.ones(count, mask.dtype)
    samples = values.ravel()[voxels]
    index_xyz = np.array(np.unravel_index(voxels, values.shape)[::-1])
    points_xyz = np.reshape(template.density.origin_xyz, (3, 1)) + template.density.voxel_size * index_xyz

    strides_xyz = np.array([[1], [values.shape[2]], [values.shape[1] * values.shape[2]]])
    ahead, behind = (values.take(voxels + sign * strides_xyz, mode="clip") for sign in (1, -1))
    slopes_xyz = (ahead - behind) / (2 * template.density.voxel_size)
    whitening = _whitening(points_xyz, samples, slopes_xyz, mask / mask.sum())
    padded = (pad_to(x.astype(values.dtype), count, axis=x.ndim - 1) for x in (points_xyz, samples, mask))
    return Footprint._make((*padded, np.ascontiguousarray(whitening, values.dtype)))


def _whitening(
    points_xyz: np.ndarray, samples: np.ndarray, slopes_xyz: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """W with Wᵀ H W = 1, where H is the curvature of the NCC by a turn and a shift.

    Near a perfect fit H depends on the template S alone, as in Lucas–Kanade. A small motion changes S at
    the point p by J = (p × ∇S, ∇S), and H = Σ w J Jᵀ / var(S).
    """
    jacobian = np.concatenate([np.cross(points_xyz, slopes_xyz, axis=0), slopes_xyz])
    curvature = (jacobian * weights) @ jacobian.T / max(weights @ (samples - weights @ samples) ** 2, 1e-12)
    lever_sq = weights @ (points_xyz**2).sum(0) / 3  # converts a shift's curvature to a turn's
    floor = LEAST_CURVATURE * np.trace(curvature[3:, 3:]) / 3 * np.repeat([lever_sq, 1], 3)
    return np.linalg.inv(np.linalg.cholesky(curvature + np.diag(floor + 1e-9))).T


def score_pose(
    score: Score, density: PackedMap, footprint: Footprint, rotation: jax.Array, centre_xyz: jax.Array
) -> jax.Array:
    values = density.at(apply_matrix(rotation, jnp.asarray(footprint.points_xyz)) + centre_xyz[:, None])
    return score.of_values(jnp.asarray(footprint.template), jnp.asarray(footprint.mask), values)
