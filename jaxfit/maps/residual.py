"""A map with the density of what is already built taken out."""

from dataclasses import replace

import numpy as np

from jaxfit.maps.filters import resample
from jaxfit.maps.simulation import point_density, typical_density
from jaxfit.maps.target import Target
from jaxfit.maps.twins import blur
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION

WIDTHS = (0.7, 1.0, 1.5, 2.5)  # resolutions; a real map's blur is not one Gaussian, but a mixture comes close
BUILT_LEVEL = 0.6  # of the built model's typical density


def without(target: Target, positions_xyz: np.ndarray, masses: np.ndarray) -> Target:
    """Subtract the atoms' density, scaled to the map by least squares, and shrink the envelope to match."""
    voxel_size = max(target.density.voxel_size, target.resolution / 4)
    density = resample(target.uncut, voxel_size, box_zyx=target.box_zyx)
    values = density.values_zyx - target.solvent
    sharpest = point_density(positions_xyz, masses, WIDTHS[0] * target.resolution, like=density).values_zyx
    if not sharpest.any():
        return target
    sigma = SIGMA_PER_RESOLUTION * target.resolution / voxel_size
    blurred = np.stack([blur(sharpest, sigma * np.sqrt(width**2 - WIDTHS[0] ** 2)) for width in WIDTHS])
    values = values - np.tensordot(_mixture(blurred, values), blurred, 1)

    built = point_density(
        positions_xyz, masses, 2.5 * target.envelope.voxel_size, like=target.envelope
    ).values_zyx
    left = target.envelope.values_zyx * (built < BUILT_LEVEL * typical_density(built))
    envelope = replace(target.envelope, values_zyx=left) if left.any() else target.envelope
    halves = target.half_maps and tuple(
        resample(half, voxel_size, box_zyx=target.box_zyx) for half in target.half_maps
    )
    left_over = replace(density, values_zyx=values)
    return Target(left_over, target.resolution, envelope, 0.0, target.mask, half_maps=halves)


def _mixture(blurred: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Fitted where the atoms are, with a slight ridge: a free mixture would eat into the neighbours."""
    under = blurred[1] > 0.3 * typical_density(blurred[1])
    design = blurred[:, under].astype(float)
    gram = design @ design.T
    ridge = np.diag(np.diag(gram) * np.array([1e-3, 0, 1e-2, 1e-1]))
    return np.linalg.lstsq(gram + ridge, design @ values[under])[0].astype(values.dtype)
