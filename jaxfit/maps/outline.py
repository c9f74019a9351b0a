"""A blurred map split into molecule and solvent."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from jaxfit.maps.regions import dilated, flooded
from jaxfit.maps.twins import blur
from jaxfit.parallel import cores

ENVELOPE_LEVEL = 0.35  # from solvent to molecule; low, so that weak domains stay inside
FALSE_SHARE = 0.1  # of the voxels above the level, that noise may account for
FRINGE_VOXELS = 6  # two resolution lengths
WEAKEST = 0.2  # of the molecule's contrast; the peak of the faintest part that gets a level of its own
PEAK_OVER_MEAN = 1.3  # in a blurred molecule
WEAK_SHARE = 0.05  # of the envelope; less is only the fringe that every molecule has


class Levels(NamedTuple):
    """The mean density of solvent and of molecule."""

    low: float
    high: float

    @property
    def threshold(self) -> float:
        return self.low + ENVELOPE_LEVEL * (self.high - self.low)


def two_levels(values: np.ndarray) -> Levels:
    """Split the values by Otsu's rule, which makes the variance between the two classes largest."""
    ordered = np.sort(values, axis=None).astype(float)
    if ordered.size < 2:
        return Levels(float(ordered[0]), float(ordered[0]))
    # A few very bright voxels must not pass for the molecule.
    ordered = np.minimum(ordered, ordered[-1 - min(ordered.size // 1000, 200)])
    sums = np.cumsum(ordered - ordered[0])

    def best_of(splits: slice) -> tuple[float, Levels]:
        below = np.arange(splits.start, splits.stop) + 1.0
        above = ordered.size - below
        low, high = sums[splits] / below, (sums[-1] - sums[splits]) / above
        variances = below * above * (high - low) ** 2
        best = variances.argmax()
        return variances[best], Levels(float(low[best] + ordered[0]), float(high[best] + ordered[0]))

    return max(cores.for_slabs(best_of, ordered.size - 1, 1), key=itemgetter(0))[1]


def is_clear_of_noise(values_zyx: np.ndarray, counted: np.ndarray, levels: Levels, background: float) -> bool:
    """Noise passes a level above the background as often as it passes that level's mirror image below.

    A molecule's own dark fringe is no noise, so the rate away from the molecule's core counts if it is lower.
    """
    heights, level, high = values_zyx - background, levels.threshold - background, levels.high - background
    inside = counted & (heights > level)
    if level <= 0 or not inside.any():
        return False
    false = heights < -level
    tolerated_rate = FALSE_SHARE * np.count_nonzero(inside) / np.count_nonzero(counted)
    if false[counted].mean() < tolerated_rate:
        return True
    core = counted & (heights > high)
    if np.count_nonzero(counted & (heights < -high)) >= FALSE_SHARE * np.count_nonzero(core):
        return False
    away = counted & ~dilated(core, FRINGE_VOXELS)
    return bool(away.any() and false[away].mean() < tolerated_rate)


def outline(values_zyx: np.ndarray, levels: Levels, solvent: float) -> np.ndarray:
    """The voxels of the molecule, in a map with about three voxels to its resolution."""
    heights = values_zyx - solvent
    inside = _solid(values_zyx > levels.threshold)
    inside = _without_noise_islands(inside, heights, levels.threshold - solvent)
    weak = _weak_parts(inside, heights, levels.high - solvent)
    if np.count_nonzero(weak) <= WEAK_SHARE * np.count_nonzero(inside):
        return inside
    # Next to the strong part, weak density cannot be told from that part's tail; it goes by the same level.
    return inside | weak | (dilated(weak, 3) & (heights > np.quantile(heights[weak], 0.1)))


def _solid(inside: np.ndarray) -> np.ndarray:
    """Specks of noise would otherwise stretch the search over the whole box."""
    solid = inside & (blur(inside.astype(np.float32), 1.5) > 0.2)
    return solid if solid.any() else inside


def _without_noise_islands(inside: np.ndarray, heights: np.ndarray, level: float) -> np.ndarray:
    """Coloured noise makes solid islands, and as many hollows. Keep the islands that outweigh any hollow."""
    if level <= 0 or heights.min() > -level or not inside.any():
        return inside
    islands, hollows = (blur(np.maximum(sign * heights - level, 0), 1.5) for sign in (1, -1))
    # The dark fringe of a sharpened molecule is no noise, so the bar is kept well below the molecule.
    bar = min(3 * hollows.max(), 0.25 * islands[inside].max())
    return flooded(islands >= bar, inside)


def _weak_parts(inside: np.ndarray, heights: np.ndarray, contrast: float) -> np.ndarray:
    """What a level set by the density nearby adds: a mobile domain, or a protein beside a strong micelle."""
    # As few voxels of noise lie above this as a hundredth of the envelope.
    rank = np.count_nonzero(inside) // 100
    noise = max(-float(np.partition(heights, rank, axis=None)[rank]), 0)
    peaks = dilated(heights, 3)  # within one resolution length
    level = np.maximum(ENVELOPE_LEVEL * peaks / PEAK_OVER_MEAN, noise)
    weak = (heights > level) & (peaks > max(WEAKEST * contrast, 1.5 * noise)) & (peaks < contrast)
    return _solid(weak | inside) & ~inside
