"""Maps on other grids, through a score's filters, and by frequency."""

import jax.numpy as jnp
import numpy as np

from jaxfit.errors import InputError
from jaxfit.maps import twins
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.scores import HIGH_PASS_SIGMA, Filter, high_pass_filter, laplacian_filter
from jaxfit.ops.sizes import fft_size
from jaxfit.ops.spectra import frequencies

SHELL_CYCLES = np.arange(168) / 192  # cycles per voxel, out to the corner of the spectrum


def apply_filter(
    chosen: Filter | None, values_zyx: np.ndarray, voxel_size: float, resolution: float, solvent: float = 0.0
) -> np.ndarray:
    """A new array: the values above the solvent's, through one of a score's filters."""
    if chosen is laplacian_filter:  # which is blind to the solvent's level
        return twins.laplacian(values_zyx)
    values_zyx = values_zyx - solvent
    if chosen is high_pass_filter:
        sigma_voxels = HIGH_PASS_SIGMA / voxel_size
        return values_zyx - twins.resample(values_zyx, values_zyx.shape, 1.0, np.zeros(3), sigma_voxels)
    if chosen is None:
        return values_zyx
    filtered = np.array(chosen(jnp.asarray(values_zyx), voxel_size, resolution), values_zyx.dtype)
    if filtered.shape != values_zyx.shape or not np.isfinite(filtered).all():
        raise InputError("the score's filter must return finite values in the shape it is given; correct it")
    return filtered


def resample(
    density: DensityMap, voxel_size: float, *, sigma: float = 0.0, box_zyx: np.ndarray | None = None
) -> DensityMap:
    """The map on a new grid, blurred by `sigma` Å and cut to a box of first and last voxel indices."""
    shape = density.values_zyx.shape
    first, last = (np.zeros(3, int), np.subtract(shape, 1)) if box_zyx is None else box_zyx
    step = voxel_size / density.voxel_size
    if abs(step - 1) < 1e-5 and sigma == 0:
        values = density.values_zyx[tuple(map(slice, first, last + 1))]
    else:
        counts = ((last - first) / step + 1.001).astype(int)
        first = (first + last - (counts - 1) * step) / 2
        values = twins.resample(density.values_zyx, counts, step, first, sigma / density.voxel_size)
    return DensityMap(values, voxel_size, tuple(density.to_xyz(first)))


def regrid(density: DensityMap, like: DensityMap) -> np.ndarray:
    """The map interpolated linearly on the grid of another; it fades to zero outside its own box."""
    first = density.to_index_zyx(np.array(like.origin_xyz))
    step = like.voxel_size / density.voxel_size
    matrices = [
        np.maximum(0, 1 - np.abs((start + step * np.arange(new))[:, None] - np.arange(old)))
        for start, new, old in zip(first, like.values_zyx.shape, density.values_zyx.shape, strict=True)
    ]
    return twins.transform_axes(density.values_zyx, matrices)


def radial_power(values_zyx: np.ndarray) -> np.ndarray:
    """The sum of squares, split among the shells at `SHELL_CYCLES`."""
    shape = [fft_size(size) for size in values_zyx.shape]
    spectrum = np.fft.rfftn(values_zyx, shape, (0, 1, 2))
    power = (spectrum.real**2 + spectrum.imag**2) / np.prod(shape)
    power[..., 1:-1] *= 2  # for the half of the spectrum that is not stored
    shells = np.rint(frequencies(np, shape) / SHELL_CYCLES[1]).astype(np.intp)
    return np.bincount(shells.ravel(), power.ravel(), len(SHELL_CYCLES))
