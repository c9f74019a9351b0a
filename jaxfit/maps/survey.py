"""A first, cheap look at a box: the level of its solvent, and the part that holds more than noise."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxfit.maps.boxes import bounding_box
from jaxfit.maps.cut_edges import FLAT_SHARE
from jaxfit.maps.regions import binned, dilated
from jaxfit.maps.twins import blur
from jaxfit.ops.density_map import DensityMap

SIGNIFICANT_SIGMAS = 5.5  # Gaussian noise passes this in one of 50 million voxels
SURVEY_BLURS_VOXELS = (0.8, 1.6, 0.0)  # usual; for strong noise; for noise as smooth as the molecule
FAINTEST = 1e-3  # of the highest density; it stands in for the noise of a map that has none
BALL_FILL = 0.48  # of its bounding box; a ball fills 0.52, a cylinder and a box more, a molecule less
PADDING_STEP = 0.05  # of the molecule's contrast; a smaller step down to the padding does not mislead


class Survey(NamedTuple):
    background: float  # the median density
    occupied: DensityMap  # 1 in and round whatever stands out of the noise; everywhere, if nothing does

    @property
    def corners_xyz(self) -> np.ndarray:
        """The low and high corner of what is occupied, shape (2, 3)."""
        return self.occupied.to_xyz(bounding_box(self.occupied.values_zyx > 0) + np.array([[-1], [1]]))


def survey(density: DensityMap, bin_size: float) -> Survey:
    """Bin the map to `bin_size` Å, and mark what lies further from the median than noise does.

    The molecule adds only to the upper tail of the values, so the lower tail measures the noise,
    whatever its colour.
    """
    coarse = binned(density, bin_size)
    background = float(np.median(coarse.values_zyx))
    varying = coarse.values_zyx != background  # padding has no noise
    best, significant = 0.0, np.zeros_like(varying)
    for sigma_voxels in SURVEY_BLURS_VOXELS if varying.any() else ():
        heights = blur(coarse.values_zyx - background, sigma_voxels)
        noise = -np.quantile(heights[varying], 0.023) / 2  # so much of Gaussian noise lies below -2σ
        noise = min(noise, 5 * np.median(abs(heights[varying])))  # a dark bead is not noise
        level = max(SIGNIFICANT_SIGMAS * noise, FAINTEST * abs(heights).max())
        if (clearance := heights.max() / level) > best:
            best, significant = clearance, abs(heights) > level
        if best > 2:
            break
    occupied = dilated(significant, 1) | ~significant.any()
    return Survey(background, replace(coarse, values_zyx=occupied.astype(np.float32)))


def with_level_padding(density: DensityMap, bin_size: float) -> DensityMap:
    """The map with the flat padding round a ball or box of solvent set to that solvent's level.

    A map with no padding, or with padding at about that level, or cut out along the molecule, is returned
    as it is.
    """
    step = 1 + len(density.values_zyx) // 48
    sample = density.values_zyx[::step, ::step, ::step]
    levels, counts = np.unique(sample, return_counts=True)
    flat = levels[counts.argmax()]
    kept = sample != flat
    if counts.max() < FLAT_SHARE * sample.size or not kept.any():
        return density
    if kept.sum() < BALL_FILL * np.prod(np.ptp(bounding_box(kept), axis=0) + 1):
        return density
    coarse = binned(density, bin_size).values_zyx
    interior = coarse[~dilated(np.isclose(coarse, flat, atol=0), 1)]
    if not interior.size:
        return density
    lower, middle, upper, top = np.quantile(interior, [0.25, 0.5, 0.75, 1])
    # Solvent is a narrow peak of values, which both the molecule and the padding stand clear of.
    spread = upper - lower
    if top - middle < 4 * spread or abs(middle - flat) < max(spread, PADDING_STEP * (top - middle)):
        return density
    padding = density.values_zyx == flat
    return replace(density, values_zyx=np.where(padding, np.float32(middle), density.values_zyx))
