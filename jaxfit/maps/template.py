"""A body as a score sees it: its density at one resolution, and a mask over its footprint."""

from dataclasses import dataclass

import numpy as np

from jaxfit.maps.boxes import cut_box
from jaxfit.maps.filters import apply_filter
from jaxfit.maps.of_body import density_of
from jaxfit.maps.simulation import typical_density
from jaxfit.maps.twins import blur
from jaxfit.models.body import Body
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION
from jaxfit.ops.scores import Score
from jaxfit.settings import Settings

# The mask is 1 where the body, blurred by at least MASK_SIGMA Å, has MASK_LEVEL of its typical density.
MASK_SIGMA = 2.5
MASK_LEVEL = 0.4
MASK_FOOT = 0.3  # ... and 0 below this share of that level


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


def make_template(body: Body, resolution: float, voxel_size: float, settings: Settings) -> Template:
    score, sigma = settings.scorer, resolution * SIGMA_PER_RESOLUTION
    mask_sigma = max(sigma, MASK_SIGMA)
    density = density_of(body, resolution, voxel_size, margin=2.5 * mask_sigma + voxel_size)
    values = density.values_zyx.astype(settings.dtype)
    smooth = blur(values, np.sqrt(mask_sigma**2 - sigma**2) / voxel_size)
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
