"""Where in its box the molecule is."""

import numpy as np

from jaxfit.errors import InputError
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.target import Target
from jaxfit.maps.twins import blur
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION

ENVELOPE_RESOLUTION = 10.0  # Å; coarse enough that a molecule is solid
ENVELOPE_LEVEL = 0.35  # from solvent to molecule; low, so that weak domains stay inside


def make_target(density: DensityMap, resolution: float, *, mask: DensityMap | None = None) -> Target:
    blurred_to = max(resolution, ENVELOPE_RESOLUTION)
    sigma = SIGMA_PER_RESOLUTION * np.sqrt(blurred_to**2 - resolution**2)
    smooth = resample(density, max(blurred_to / 3, density.voxel_size), sigma=sigma)
    values = smooth.values_zyx
    low, high = _two_levels(values)
    inside = values > low + ENVELOPE_LEVEL * (high - low)
    solvent = float(np.median(values[~inside]))
    # Specks of noise would otherwise stretch the search over the whole box.
    solid = inside & (blur(inside.astype(np.float32), 1.5) > 0.2)
    inside = solid if solid.any() else inside
    if mask is not None:
        inside &= regrid(mask, smooth) > 0.5
        if not inside.any():
            raise InputError(
                f"{mask.name} covers none of the density of {density.name}; check that they overlay"
            )
    envelope = DensityMap(inside.astype(np.float32), smooth.voxel_size, smooth.origin_xyz)
    return Target(density, resolution, envelope, solvent, mask)


def _two_levels(values: np.ndarray) -> tuple[float, float]:
    """The mean of solvent and of molecule, split by Otsu's rule."""
    ordered = np.sort(values, axis=None).astype(float)
    # A few very bright voxels, such as a gold bead, must not pass for the molecule.
    ordered = np.minimum(ordered, ordered[-1 - min(ordered.size // 1000, 200)])
    below = np.arange(1, ordered.size)
    sums = np.cumsum(ordered - ordered[0])
    low, high = sums[:-1] / below, (sums[-1] - sums[:-1]) / below[::-1]
    split = np.argmax(below * below[::-1] * (high - low) ** 2)
    return float(low[split] + ordered[0]), float(high[split] + ordered[0])
