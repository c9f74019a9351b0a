"""A body as a score sees it: its density at one resolution and a mask; on a grid, or as a cloud of points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import ops
from jaxfit.maps.filters import apply_filter
from jaxfit.maps.grids import cut_box
from jaxfit.maps.packing import PackedMap
from jaxfit.maps.simulation import density_of, typical_density
from jaxfit.models.body import Body, spread_by_weight
from jaxfit.ops import vectors
from jaxfit.ops.arrays import pad_to
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION
from jaxfit.ops.scores import Score
from jaxfit.ops.so3 import apply_matrix
from jaxfit.settings import Settings

# The mask is 1 where the body, blurred by at least MASK_SIGMA Å, has MASK_LEVEL of its typical density.
MASK_SIGMA = 2.5
MASK_LEVEL = 0.4
MASK_FOOT = 0.3  # ... and 0 below this share of that level
FINE_POINTS = 16384  # of the footprint whose score is reported
LEAST_CURVATURE = 0.02  # of the mean for shifts; a ball or a rod has turns that change nothing


@dataclass(frozen=True, eq=False)
class Template:
    """Filtered density (from Da/Å³) and mask on one grid, in the body's frame."""

    density: DensityMap
    mask_zyx: np.ndarray
    score: Score

    @property
    def normalised(self) -> bool:
        return self.score.compare == "ncc"

    @property
    def centre_zyx(self) -> np.ndarray:
        return np.rint(self.density.to_index_zyx(np.zeros(3))).astype(int)

    def radius_voxels(self) -> int:
        """A radius that holds the template in any rotation."""
        z, y, x = (np.arange(n) - c for n, c in zip(self.mask_zyx.shape, self.centre_zyx, strict=True))
        distance_sq = z[:, None, None] ** 2 + y[:, None] ** 2 + x**2
        return int(np.sqrt(distance_sq[self.mask_zyx > 0].max())) + 1

    def cubes(self, radius: int) -> tuple[np.ndarray, np.ndarray]:
        """Density and mask in cubes about the centre of mass."""
        first, shape = self.centre_zyx - radius, (2 * radius + 1,) * 3
        return cut_box(self.density.values_zyx, first, shape), cut_box(self.mask_zyx, first, shape)

    def points_and_slopes(self, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For flat indices of voxels, where they lie and the density's gradient there. Both are (3, n)."""
        values, voxel_size = self.density.values_zyx, self.density.voxel_size
        index_xyz = np.array(np.unravel_index(voxels, values.shape)[::-1])
        strides_xyz = np.array([[1], [values.shape[2]], [values.shape[1] * values.shape[2]]])
        ahead, behind = (values.take(voxels + sign * strides_xyz, mode="clip") for sign in (1, -1))
        points_xyz = np.reshape(self.density.origin_xyz, (3, 1)) + voxel_size * index_xyz
        return points_xyz, (ahead - behind) / (2 * voxel_size)


def make_template(body: Body, resolution: float, voxel_size: float, settings: Settings) -> Template:
    score, sigma = settings.scorer, resolution * SIGMA_PER_RESOLUTION
    mask_sigma = max(sigma, MASK_SIGMA)
    density = density_of(body, resolution, voxel_size, margin=2.5 * mask_sigma + voxel_size)
    values = density.values_zyx.astype(settings.dtype)
    smooth = ops.blur(values, np.sqrt(mask_sigma**2 - sigma**2) / voxel_size, xp=np)
    smooth = smooth / typical_density(smooth)
    if score.compare != "cc":
        mask = np.clip((smooth / MASK_LEVEL - MASK_FOOT) / (1 - MASK_FOOT), 0, 1)
    else:  # CC has no mask to speak of: this one only bounds the density
        mask = (smooth > 0.01).astype(values.dtype)
    if settings.core_weighted:
        mask *= _depth_voxels(mask > 0) ** 2
        mask /= mask.max()
    values = apply_filter(score.template_filter, values, voxel_size, resolution)
    if score.compare == "cc":
        values *= mask
    return Template(DensityMap(values, voxel_size, density.origin_xyz), mask, score)


def _depth_voxels(inside_zyx: np.ndarray) -> np.ndarray:
    from scipy.ndimage import distance_transform_edt  # slow to import, and seldom needed

    return distance_transform_edt(inside_zyx)


class Footprint(NamedTuple):
    """Points of a template, in the body's frame. Those that only pad it come last, with a mask of zero."""

    points_xyz: np.ndarray  # (3, points)
    template: np.ndarray  # (points,)
    mask: np.ndarray  # (points,)
    whitening: np.ndarray  # (6, 6): the `RigidPoses.step_bases` in which the score's peak is round


def make_footprint(template: Template, count: int) -> Footprint:
    """`count` points drawn by the mask's weight; a template with fewer voxels than that is used whole."""
    values, voxels = template.density.values_zyx, np.flatnonzero(template.mask_zyx > 0)
    mask = template.mask_zyx.ravel()[voxels]
    if len(voxels) > count:
        voxels, mask = voxels[spread_by_weight(mask, count)], np.ones(count, mask.dtype)
    samples = values.ravel()[voxels]
    points_xyz, slopes_xyz = template.points_and_slopes(voxels)
    whitening = _whitening(points_xyz, samples, slopes_xyz, mask / mask.sum())
    padded = (pad_to(x.astype(values.dtype), count, axis=x.ndim - 1) for x in (points_xyz, samples, mask))
    return Footprint._make((*padded, np.ascontiguousarray(whitening, values.dtype)))


def make_footprints(
    body: Body, resolution: float, voxel_size: float, settings: Settings, counts: Sequence[int]
) -> list[Footprint]:
    """Of several sizes, from one template."""
    template = make_template(body, resolution, voxel_size, settings)
    return [make_footprint(template, count) for count in counts]


def _whitening(
    points_xyz: np.ndarray, samples: np.ndarray, slopes_xyz: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """W with Wᵀ H W = 1, where H is the curvature of the NCC by a turn and a shift.

    Near a perfect fit H depends on the template S alone, as in Lucas–Kanade. A small motion changes S at
    the point p by J = (p × ∇S, ∇S), and H = Σ w J Jᵀ / var(S).
    """
    jacobian = np.concatenate([vectors.cross(points_xyz, slopes_xyz), slopes_xyz])
    curvature = (jacobian * weights) @ jacobian.T / max(weights @ (samples - weights @ samples) ** 2, 1e-12)
    lever_sq = weights @ (points_xyz**2).sum(0) / 3  # converts a shift's curvature to a turn's
    floor = LEAST_CURVATURE * np.trace(curvature[3:, 3:]) / 3 * np.repeat([lever_sq, 1], 3)
    return np.linalg.inv(np.linalg.cholesky(curvature + np.diag(floor + 1e-9))).T


def score_pose(
    score: Score, density: PackedMap, footprint: Footprint, rotation: jax.Array, centre_xyz: jax.Array
) -> jax.Array:
    values = density.at(apply_matrix(rotation, jnp.asarray(footprint.points_xyz)) + centre_xyz[:, None])
    return score.of_values(jnp.asarray(footprint.template), jnp.asarray(footprint.mask), values)
