"""Where in its box the molecule is. `make_target` takes the steps in turn, and docs/maps.md describes them.

A survey of the binned map finds the background and what stands out of it. Otsu's rule then splits molecule
from solvent, and the outline is cleaned of noise and joined by weak parts.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxfit import cores, ops
from jaxfit.errors import InputError
from jaxfit.maps.artefacts import (
    FLAT_SHARE,
    BrightObject,
    Spot,
    find_bright_object,
    find_spots,
    without_hot_voxels,
    without_spots,
)
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.grids import binned, bounding_box, cropped, dilated, flooded
from jaxfit.maps.target import Target
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import sigma_between

# The survey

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
        heights = ops.blur(coarse.values_zyx - background, sigma_voxels, xp=np)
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


# Molecule and solvent

ENVELOPE_LEVEL = 0.35  # from solvent to molecule; low, so that weak domains stay inside
FALSE_SHARE = 0.1  # of the voxels above the level, that noise may account for
SPLITS_TRIED = 2**14  # evenly through the ordered values, so that even a small molecule has hundreds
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
    below = np.arange(ordered.size - 1, 0, -1 - ordered.size // SPLITS_TRIED)[::-1]
    above = ordered.size - below
    low, high = sums[below - 1] / below, (sums[-1] - sums[below - 1]) / above
    best = ((high - low) ** 2 * below * above).argmax()
    return Levels(float(low[best] + ordered[0]), float(high[best] + ordered[0]))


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
    solid = inside & (ops.blur(inside.astype(np.float32), 1.5, xp=np) > 0.2)
    return solid if solid.any() else inside


def _without_noise_islands(inside: np.ndarray, heights: np.ndarray, level: float) -> np.ndarray:
    """Coloured noise makes solid islands, and as many hollows. Keep the islands that outweigh any hollow."""
    if level <= 0 or heights.min() > -level or not inside.any():
        return inside
    islands, hollows = cores.each(
        lambda sign: ops.blur(np.maximum(sign * heights - level, 0), 1.5, xp=np), (1, -1)
    )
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


# The steps in turn

ENVELOPE_RESOLUTION = 10.0  # Å; coarse enough that a molecule is solid
SPARSE_SHARE = 0.1  # of the box; if less is occupied, the rest is not even read
EXTRA_BLURS_VOXELS = (0.0, 0.7, 1.0, 1.4, 2.0, 2.8)  # tried in turn, until the molecule is clear of the noise
SOLVENT_AT_MEDIAN = 0.15  # of the contrast; if its median is further from the box's, a mask lacks solvent
NAMED_PLACES = 8  # of hot voxels, in a warning


class _Mended(NamedTuple):
    density: DensityMap  # the very map that was given, if nothing was replaced
    levelled: DensityMap  # the same, with any padding at the solvent's level
    survey: Survey
    warnings: Callable[[], tuple[str, ...]]  # another core looks for the last of them meanwhile


class _Split(NamedTuple):
    smooth: DensityMap
    counted: np.ndarray  # the voxels of `smooth` that the levels come from, and that may be molecule
    levels: Levels
    is_clear: bool  # of the noise

    @property
    def solvent(self) -> float:
        values = self.smooth.values_zyx[self.counted]
        return _median(values[values <= max(self.levels.threshold, values.min())])

    def inside(self, solvent: float) -> np.ndarray:
        return outline(np.where(self.counted, self.smooth.values_zyx, solvent), self.levels, solvent)


def make_target(density: DensityMap, resolution: float, *, mask: DensityMap | None = None) -> Target:
    """Replace the map's spots, and find the molecule. docs/maps.md describes the steps."""
    whole = _mend(density, resolution)
    if mask is not None:
        return _masked_target(density, resolution, mask, whole)
    split = _split(whole, resolution)
    envelope = _as_envelope(split.inside(solvent := split.solvent), split.smooth)
    repaired = None if whole.density is density else whole.density
    return Target(density, resolution, envelope, solvent, None, repaired, whole.warnings())


def _masked_target(density: DensityMap, resolution: float, mask: DensityMap, whole: _Mended) -> Target:
    """The envelope comes from the voxels in the mask. The rest only lends its solvent, if they have none."""
    refusal = InputError(f"{mask.name} covers none of the density of {density.name}; check that they overlay")
    covered = regrid(mask, density) > 0.5
    if not covered.any():
        raise refusal

    def filled_with(level: float) -> DensityMap:
        return replace(density, values_zyx=np.where(covered, density.values_zyx, np.float32(level)))

    median, background = _median(density.values_zyx[covered]), whole.survey.background
    own = _mend(filled := filled_with(median), resolution)
    split = _split(own, resolution, mask)
    solvent = split.solvent
    if not (split.is_clear and abs(median - background) < SOLVENT_AT_MEDIAN * (split.levels.high - solvent)):
        own, solvent = _mend(filled := filled_with(background), resolution), background
        split = _split(
            own._replace(survey=own.survey._replace(background=solvent)), resolution, mask, solvent
        )
        if not split.is_clear:
            raise refusal
    is_faint = split.levels.high - solvent < FAINTEST * (whole.density.values_zyx.max() - background)
    if is_faint or not (regrid(whole.survey.occupied, split.smooth)[split.counted] > 0.5).any():
        raise refusal
    inside = split.inside(solvent) & (regrid(mask, split.smooth) > 0.5)
    if not inside.any():
        raise refusal
    repaired = None
    if own.density is not filled or whole.density is not density:
        # Spots outside go too, unannounced, or a score's blur would carry them in.
        mixed = np.where(covered, own.density.values_zyx, whole.density.values_zyx)
        repaired = replace(density, values_zyx=mixed)
    return Target(
        density, resolution, _as_envelope(inside, split.smooth), solvent, mask, repaired, own.warnings()
    )


def _median(values: np.ndarray) -> float:
    return float(np.median(values[:: 1 + values.size // 2**20]))  # a sample is enough


def _mend(density: DensityMap, resolution: float) -> _Mended:
    """Hot voxels go first, since they would pass for spots; and again after the spots, which hide them."""
    blurred_to = max(resolution, ENVELOPE_RESOLUTION)
    mended, hot_xyz = without_hot_voxels(density, resolution)
    levelled = with_level_padding(mended, blurred_to)
    seen = survey(levelled, blurred_to)
    spots = find_spots(cropped(levelled, seen.corners_xyz), seen.background, resolution, blurred_to)
    if spots:
        mended, more_xyz = without_hot_voxels(without_spots(mended, spots, seen.background), resolution)
        hot_xyz = np.concatenate([hot_xyz, more_xyz])
        levelled = with_level_padding(mended, blurred_to)
        seen = survey(levelled, blurred_to)
    warnings = [_spot_warning(density.name, spot) for spot in spots]
    warnings += [_hot_voxel_warning(density.name, hot_xyz)] if len(hot_xyz) else []
    occupied = cropped(levelled, seen.corners_xyz)
    bright = cores.begin(partial(find_bright_object, occupied, seen.background, blurred_to))
    return _Mended(mended, levelled, seen, lambda: (*warnings, *_bright_warning(density.name, bright())))


def _split(
    mended: _Mended, resolution: float, mask: DensityMap | None = None, solvent: float | None = None
) -> _Split:
    """The first split that is clear of the noise; failing all, that of the occupied part.

    Otsu's rule halves the noise of a box that is nearly empty. So after the whole box, only its occupied
    part is counted, and then that part is blurred more and more.
    """
    density, seen = mended.levelled, mended.survey
    is_sparse = seen.occupied.values_zyx.mean() < SPARSE_SHARE
    blurred_to = max(resolution, ENVELOPE_RESOLUTION)
    sigma = sigma_between(resolution, blurred_to)
    density = cropped(density, seen.corners_xyz) if is_sparse else density
    smooth = resample(density, max(blurred_to / 3, density.voxel_size), sigma=sigma)
    allowed = np.ones(smooth.values_zyx.shape, bool) if mask is None else regrid(mask, smooth) > 0.5
    allowed |= ~allowed.any()  # such a mask is refused later
    occupied = allowed & (regrid(seen.occupied, smooth) > 0.25)
    occupied = occupied if occupied.any() else allowed

    def attempt(counted: np.ndarray, sigma_voxels: float) -> _Split:
        values = smooth.values_zyx
        if sigma_voxels:
            values = ops.blur(values - seen.background, sigma_voxels, xp=np) + seen.background
        levels = two_levels(values[counted])
        levels = levels if solvent is None else levels._replace(low=solvent)
        is_clear = is_clear_of_noise(values, allowed, levels, seen.background)
        return _Split(replace(smooth, values_zyx=values), counted, levels, is_clear)

    first = attempt(allowed if solvent is not None or not is_sparse else occupied, 0.0)
    if first.is_clear:
        return first
    later = (attempt(occupied, sigma_voxels) for sigma_voxels in EXTRA_BLURS_VOXELS)
    return next((split for split in later if split.is_clear), None) or attempt(occupied, 0.0)


def _as_envelope(inside: np.ndarray, like: DensityMap) -> DensityMap:
    return DensityMap(inside.astype(np.float32), like.voxel_size, like.origin_xyz)


def _place(xyz: np.ndarray) -> str:
    return "(" + ", ".join(str(round(value)) for value in xyz) + ")"


def _spot_warning(name: str, spot: Spot) -> str:
    return (
        f"{name} has a {'bright' if spot.brightness > 0 else 'dark'} spot at {_place(spot.centre_xyz)} Å, "
        f"{2 * spot.radius:.0f} Å wide and {abs(spot.brightness):.1f} times as strong as the molecule; "
        "it was replaced by the density round it"
    )


def _bright_warning(name: str, bright: BrightObject | None) -> tuple[str, ...]:
    if bright is None:
        return ()
    return (
        f"{name} has an object at {_place(bright.bright_xyz)} Å that is "
        f"{bright.ratio:.0f} times as bright as the one at {_place(bright.faint_xyz)} Å; "
        "if it is no part of the molecule, leave it out with --mask",
    )


def _hot_voxel_warning(name: str, places_xyz: np.ndarray) -> str:
    count = len(places_xyz)
    places = ", ".join(map(_place, places_xyz[:NAMED_PLACES]))
    if count == 1:
        return f"{name} has a spot of one hot or dead voxel at {places} Å; it was filled from its neighbours"
    return (
        f"{name} has spots of {count:,} hot or dead voxels, at {places} Å"
        f"{' and elsewhere' if count > NAMED_PLACES else ''}; they were filled from their neighbours"
    )
