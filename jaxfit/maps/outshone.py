"""A bright object of any shape, such as a clump of beads or a carbon edge, beside a much fainter molecule.

Unlike a spot it is not replaced, since it could be the molecule, and the fainter thing its neighbour.
"""

from typing import NamedTuple

import numpy as np

from jaxfit.maps.regions import binned, dilated, flooded
from jaxfit.maps.twins import blur
from jaxfit.ops.density_map import DensityMap

BRIGHTER = 3.0  # no part of a blurred molecule outshines the rest by this much, not even RNA
CLEAR_OF_NOISE = 3.0  # times the deepest hollow, which is as deep as noise and ripples are high
LEAST_SIZE = 0.25  # of the bright object's volume; a smaller thing may be a scrap of a neighbouring particle


class Outshone(NamedTuple):
    bright_xyz: np.ndarray
    faint_xyz: np.ndarray
    ratio: float  # of their heights


def find_outshone(density: DensityMap, background: float, blurred_to: float) -> Outshone | None:
    """The highest object and a separate one, if that is far fainter and yet of a like size."""
    coarse = binned(density, blurred_to / 2.5)
    heights = blur(coarse.values_zyx - background, 1.0)
    top = heights.max()
    bright = heights > top / BRIGHTER
    rest = np.where(dilated(bright, 3), 0, heights)
    peak = rest.max()
    if peak <= max(0, -CLEAR_OF_NOISE * rest.min()):
        return None
    faint = flooded(rest > 0.75 * peak, heights > peak / 2)
    if (faint & bright).any() or faint.sum() < LEAST_SIZE * np.count_nonzero(heights > top / 2):
        return None
    bright_xyz, faint_xyz = (coarse.to_xyz(np.argwhere(part).mean(0)) for part in (bright, faint))
    return Outshone(bright_xyz, faint_xyz, float(top / peak))
