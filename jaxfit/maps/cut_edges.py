"""Maps that were cut out with a hard mask.

The step at the cut is not structure, yet under the Laplacian it is the strongest feature of the map.
"""

from dataclasses import replace

import numpy as np

from jaxfit.maps.boxes import over_neighbours
from jaxfit.maps.twins import blur
from jaxfit.ops.density_map import DensityMap

FLAT_SHARE = 0.05  # of all voxels, at exactly one value
HARD_STEP = 0.25  # at the cut, relative to the RMS of the density that is left
THRESHOLDED = 0.4  # the lowest density that is left, relative to the step
REACH = 0.25  # resolution lengths over which the density at the cut is carried outward


def continue_past_cut(density: DensityMap, resolution: float) -> DensityMap:
    """The map with the density at any hard cut faded out smoothly; if it has none, the map itself."""
    step = 1 + len(density.values_zyx) // 48
    rows = density.values_zyx[::step, ::step]
    levels, counts = np.unique(rows, return_counts=True)
    flat = levels[counts.argmax()]
    kept = rows != flat
    at_cut = (rows[..., 1:] + rows[..., :-1] - 2 * flat)[kept[..., 1:] != kept[..., :-1]]
    if counts.max() < FLAT_SHARE * rows.size or not at_cut.size:
        return density
    if np.mean(abs(at_cut), dtype=float) < HARD_STEP * np.sqrt(
        np.mean((rows[kept].astype(float) - flat) ** 2)
    ):
        return density
    if (rows[kept] - flat).min() > THRESHOLDED * np.median(at_cut) > 0:
        return density  # zeroed below a contour: that edge is the molecule's own outline

    kept = density.values_zyx != flat
    interior = over_neighbours(np.logical_and, np.pad(kept, 1, mode="edge"))
    rim = (kept & ~interior).astype(np.float32)
    sigma = REACH * resolution / density.voxel_size
    nearness = blur(rim, sigma)
    # A weighted mean of the rim where that is near, and a fade to the flat level beyond.
    carried = blur(rim * (density.values_zyx - flat), sigma) / np.maximum(
        nearness, 0.3 * nearness[rim > 0].mean()
    )
    return replace(density, values_zyx=np.where(kept, density.values_zyx, flat + carried))
