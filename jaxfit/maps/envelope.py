"""Where in its box the molecule is."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxfit.errors import InputError
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.hot_voxels import without_hot_voxels
from jaxfit.maps.outline import Levels, is_clear_of_noise, outline, two_levels
from jaxfit.maps.outshone import find_outshone
from jaxfit.maps.regions import cropped
from jaxfit.maps.spots import Spot, find_spots, without_spots
from jaxfit.maps.survey import FAINTEST, Survey, survey, with_level_padding
from jaxfit.maps.target import Target
from jaxfit.maps.twins import blur
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION

ENVELOPE_RESOLUTION = 10.0  # Å; coarse enough that a molecule is solid
SPARSE_SHARE = 0.1  # of the box; if less is occupied, the rest is not even read
EXTRA_BLURS_VOXELS = (0.0, 0.7, 1.0, 1.4, 2.0, 2.8)  # tried in turn, until the molecule is clear of the noise
SOLVENT_AT_MEDIAN = 0.15  # of the contrast; if its median is further from the box's, a mask lacks solvent
NAMED_PLACES = 8  # of hot voxels, in a warning


class _Mended(NamedTuple):
    density: DensityMap  # the very map that was given, if nothing was replaced
    levelled: DensityMap  # the same, with any padding at the solvent's level
    survey: Survey
    warnings: tuple[str, ...]


class _Split(NamedTuple):
    smooth: DensityMap
    counted: np.ndarray  # the voxels of `smooth` that the levels come from, and that may be molecule
    levels: Levels
    is_clear: bool  # of the noise

    @property
    def solvent(self) -> float:
        values = self.smooth.values_zyx[self.counted]
        return float(np.median(values[values <= max(self.levels.threshold, values.min())]))

    def inside(self, solvent: float) -> np.ndarray:
        return outline(np.where(self.counted, self.smooth.values_zyx, solvent), self.levels, solvent)


def make_target(density: DensityMap, resolution: float, *, mask: DensityMap | None = None) -> Target:
    """Replace the map's spots, and find the molecule. docs/maps.md describes the steps."""
    whole = _mend(density, resolution)
    if mask is not None:
        return _masked_target(density, resolution, mask, whole)
    split = _split(whole, resolution)
    envelope = _as_envelope(split.inside(split.solvent), split.smooth)
    repaired = None if whole.density is density else whole.density
    return Target(density, resolution, envelope, split.solvent, None, repaired, whole.warnings)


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
        density, resolution, _as_envelope(inside, split.smooth), solvent, mask, repaired, own.warnings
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
    if outshone := find_outshone(cropped(levelled, seen.corners_xyz), seen.background, blurred_to):
        warnings.append(
            f"{density.name} has an object at {_place(outshone.bright_xyz)} Å that is "
            f"{outshone.ratio:.0f} times as bright as the one at {_place(outshone.faint_xyz)} Å; "
            "if it is no part of the molecule, leave it out with --mask"
        )
    return _Mended(mended, levelled, seen, tuple(warnings))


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
    sigma = SIGMA_PER_RESOLUTION * np.sqrt(blurred_to**2 - resolution**2)
    density = cropped(density, seen.corners_xyz) if is_sparse else density
    smooth = resample(density, max(blurred_to / 3, density.voxel_size), sigma=sigma)
    allowed = np.ones(smooth.values_zyx.shape, bool) if mask is None else regrid(mask, smooth) > 0.5
    allowed |= ~allowed.any()  # such a mask is refused later
    occupied = allowed & (regrid(seen.occupied, smooth) > 0.25)
    occupied = occupied if occupied.any() else allowed

    def attempt(counted: np.ndarray, sigma_voxels: float) -> _Split:
        values = smooth.values_zyx
        if sigma_voxels:
            values = blur(values - seen.background, sigma_voxels) + seen.background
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


def _hot_voxel_warning(name: str, places_xyz: np.ndarray) -> str:
    count = len(places_xyz)
    places = ", ".join(map(_place, places_xyz[:NAMED_PLACES]))
    if count == 1:
        return f"{name} has a spot of one hot or dead voxel at {places} Å; it was filled from its neighbours"
    return (
        f"{name} has spots of {count:,} hot or dead voxels, at {places} Å"
        f"{' and elsewhere' if count > NAMED_PLACES else ''}; they were filled from their neighbours"
    )
