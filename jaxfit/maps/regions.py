"""Sets of voxels, widened and flooded; and maps binned or cropped.

`scipy.ndimage` has the first two, but importing it takes longer than finding a whole envelope.
"""

from functools import reduce

import numpy as np

from jaxfit.ops.density_map import DensityMap
from jaxfit.parallel import cores


def dilated(values_zyx: np.ndarray, steps: int) -> np.ndarray:
    """The highest value within `steps` voxels along each axis. For booleans, the region widened."""
    result = np.empty(values_zyx.shape, values_zyx.dtype)

    def widen_planes(slab: slice) -> None:
        result[slab] = _widened(_widened(values_zyx[slab], steps, axis=2), steps, axis=1)

    def widen_columns(rows: slice) -> None:
        result[:, rows] = _widened(result[:, rows], steps, axis=0)

    cores.for_slabs(widen_planes, len(result), result[0].size)
    cores.for_slabs(widen_columns, result.shape[1], result[:, 0].size)
    return result


def _widened(values: np.ndarray, steps: int, *, axis: int) -> np.ndarray:
    widened, before = values.copy(), (slice(None),) * axis
    for shift in range(1, steps + 1):
        ahead, behind = (*before, slice(shift, None)), (*before, slice(-shift))
        np.maximum(widened[ahead], values[behind], out=widened[ahead])
        np.maximum(widened[behind], values[ahead], out=widened[behind])
    return widened


def flooded(seeds_zyx: np.ndarray, region_zyx: np.ndarray) -> np.ndarray:
    """The connected parts of the region that hold a seed. Voxels that share a corner are connected."""
    reached, count = seeds_zyx & region_zyx, 0
    while count < (count := int(np.count_nonzero(reached))):
        reached = dilated(reached, 1) & region_zyx
    return reached


def binned(density: DensityMap, voxel_size: float) -> DensityMap:
    """Means over cubes of whole voxels, about `voxel_size` Å wide. Unlike resampling, this never rings."""
    values = density.values_zyx
    factor = max(1, min(round(voxel_size / density.voxel_size), min(values.shape) // 4))
    if factor == 1:
        return density
    means = np.empty(np.floor_divide(values.shape, factor), np.result_type(values, 1.0))

    def bin_slab(slab: slice) -> None:
        part = values[slab.start * factor : slab.stop * factor]
        for axis in range(3):  # layer by layer, since `mean` is slow along a short axis
            end = part.shape[axis] // factor * factor
            layers = [part[(slice(None),) * axis + (slice(first, end, factor),)] for first in range(factor)]
            part = reduce(np.add, layers) / factor
        means[slab] = part

    cores.for_slabs(bin_slab, len(means), values[0].size)
    origin_xyz = density.to_xyz(np.full(3, (factor - 1) / 2))
    return DensityMap(means, factor * density.voxel_size, tuple(origin_xyz))


def window(density: DensityMap, corners_xyz: np.ndarray) -> tuple[slice, ...]:
    """The map's voxels between a low and a high corner, shape (2, 3), as far as it has them."""
    last = np.subtract(density.values_zyx.shape, 1)
    low, high = np.clip(np.rint(density.to_index_zyx(corners_xyz)), 0, last).astype(int)
    return tuple(map(slice, low, high + 1))


def cropped(density: DensityMap, corners_xyz: np.ndarray) -> DensityMap:
    """`window` as a map, which shares its values with the whole."""
    box = window(density, corners_xyz)
    origin_xyz = density.to_xyz(np.array([side.start for side in box]))
    return DensityMap(density.values_zyx[box], density.voxel_size, tuple(origin_xyz), density.name)
