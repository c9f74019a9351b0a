"""How much a map's molecule weighs, and what is left of it once built atoms are taken out."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxfit import cores, ops
from jaxfit.keeping import kept
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.grids import corners_of, cropped, dilated, window
from jaxfit.maps.simulation import point_density, typical_density
from jaxfit.maps.target import Target
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION, sigma_between

WEIGHING_RESOLUTION = 15.0  # Å; coarse enough to undo most of a map's sharpening
# A blurred protein fills its own clefts and channels, so it weighs less than the 0.8 Da/Å³ of its interior.
# These two follow simulated maps of complexes of 19 to 780 kDa, from 10 to 40 Å.
BLURRED_DENSITY = 0.55  # Da/Å³ at the weighing resolution
DENSITY_EXPONENT = -0.4  # of the resolution
POINT_VOLUME = 0.3  # cubes of the resolution; what a single point fills
WIDTHS = (0.7, 1.0, 1.5, 2.5)  # resolutions; a real map's blur is not one Gaussian, but a mixture comes close
REACH = 3.0  # resolutions; there the widest of those has fallen to a five-thousandth
BUILT_LEVEL = 0.6  # of the built model's typical density


def molecule_mass(target: Target) -> float:
    """In Da, from the volume in which the blurred map is above half of its mean there.

    A map's scale is arbitrary, so only a volume can be weighed. A micelle as dense as the protein counts,
    and a domain of less than half its density does not.
    """
    return mass_left(target, target)


def mass_left(whole: Target, residual: Target) -> float:
    """`molecule_mass` of what is left of a map, at the level of the whole."""
    heights, voxel_size = _heights(whole)
    if not heights.size:
        return 0.0
    mean = typical_density(heights)
    for _ in range(10):  # it settles in a few rounds
        mean = float(heights[heights > mean / 2].mean())
    left = _heights(residual)[0]
    resolution = max(whole.resolution, WEIGHING_RESOLUTION)
    volume = np.count_nonzero(left > mean / 2) * voxel_size**3
    volume = max(volume - POINT_VOLUME * resolution**3, volume / 2)
    return float(volume * BLURRED_DENSITY * (resolution / WEIGHING_RESOLUTION) ** DENSITY_EXPONENT)


def _heights(target: Target) -> tuple[np.ndarray, float]:
    """Of the blurred map over the solvent, at the voxels of the molecule; and the size of those."""
    return kept(target, "heights", lambda: _measure_heights(target))


def _measure_heights(target: Target) -> tuple[np.ndarray, float]:
    resolution = max(target.resolution, WEIGHING_RESOLUTION)
    sigma = sigma_between(target.resolution, resolution)
    density = target.repaired or target.density
    smooth = resample(density, resolution / 4, sigma=sigma, box_zyx=target.box_zyx)
    near = regrid(replace(target.envelope, values_zyx=dilated(target.envelope.values_zyx, 2)), smooth) > 0.5
    if target.mask is not None:
        near &= regrid(target.mask, smooth) > 0.5
    heights = smooth.values_zyx[near].astype(float) - target.solvent
    return heights[heights > 0], smooth.voxel_size


def without(target: Target, positions_xyz: np.ndarray, masses: np.ndarray) -> Target:
    """Subtract the atoms' density, scaled to the map by least squares, and shrink the envelope to match."""
    voxel_size = max(target.density.voxel_size, target.resolution / 4)
    density = kept(target, "resampled", lambda: resample(target.uncut, voxel_size, box_zyx=target.box_zyx))
    corners_xyz = corners_of(positions_xyz, REACH * target.resolution)
    near = cropped(density, corners_xyz)
    sharpest = point_density(positions_xyz, masses, WIDTHS[0] * target.resolution, like=near).values_zyx
    if not sharpest.any():
        return target
    envelope = cores.begin(partial(_envelope_without, target.envelope, positions_xyz, masses))
    sigma = SIGMA_PER_RESOLUTION * target.resolution / voxel_size
    blurred = cores.each(
        lambda width: ops.blur(sharpest, sigma * np.sqrt(width**2 - WIDTHS[0] ** 2), xp=np), WIDTHS
    )
    values = density.values_zyx - target.solvent
    near_values = values[window(density, corners_xyz)]
    shares = _mixture(blurred, near_values)

    def subtract(slab: slice) -> None:
        near_values[slab] -= sum(share * one[slab] for share, one in zip(shares, blurred, strict=True))

    cores.for_slabs(subtract, len(sharpest), sharpest[0].size)

    halves = target.half_maps and tuple(
        resample(half, voxel_size, box_zyx=target.box_zyx) for half in target.half_maps
    )
    left_over = replace(density, values_zyx=values)
    return Target(
        left_over, target.resolution, envelope(), 0.0, target.mask, half_maps=halves, left_of=target.given
    )


def _envelope_without(envelope: DensityMap, positions_xyz: np.ndarray, masses: np.ndarray) -> DensityMap:
    built = point_density(positions_xyz, masses, 2.5 * envelope.voxel_size, like=envelope).values_zyx
    left = envelope.values_zyx * (built < BUILT_LEVEL * typical_density(built))
    return replace(envelope, values_zyx=left) if left.any() else envelope


def _mixture(blurred: list[np.ndarray], values: np.ndarray) -> np.ndarray:
    """Fitted where the atoms are, with a slight ridge: a free mixture would eat into the neighbours."""
    under = blurred[1] > 0.3 * typical_density(blurred[1])
    *design, wanted = cores.each(lambda one: one[under].astype(float), [*blurred, values])
    gram = np.inner(design, design)
    ridge = np.diag(np.diag(gram) * np.array([1e-3, 0, 1e-2, 1e-1]))
    return np.linalg.lstsq(gram + ridge, np.inner(design, wanted))[0].astype(values.dtype)
