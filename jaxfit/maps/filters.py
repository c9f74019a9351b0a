"""Filters and resampling. Each runs once per map, so it is NumPy: a compilation would cost more."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.sizes import fft_size
from jaxfit.parallel import blas

SIGMA_PER_RESOLUTION = 1 / (2 * np.sqrt(3))  # per-axis Gaussian width, as in Situs and the paper
FACE, EDGE, CENTRE = 0.625, 0.1875, -6.0  # the paper's 19-point stencil
SHELL_CYCLES = np.arange(168) / 192  # cycles per voxel, out to the corner of the spectrum


def laplacian(values_zyx: np.ndarray) -> np.ndarray:
    """The paper's Laplacian. Edge voxels repeat outward, so a cut through density makes no false edge."""
    result = np.empty_like(values_zyx)
    depth = max(4, 2**18 // values_zyx[0].size)  # slabs that stay in the cache
    for start in range(0, len(result), depth):
        planes = np.arange(start - 1, min(start + depth, len(result)) + 1)
        slab = np.pad(values_zyx.take(planes, axis=0, mode="clip"), ((0, 0), (1, 1), (1, 1)), mode="edge")
        middle, along_x = slab[:, :, 1:-1], slab[:, :, :-2] + slab[:, :, 2:]
        rows = EDGE * along_x + FACE * middle
        own_plane = rows[:, :-2] + rows[:, 2:] + FACE * along_x[:, 1:-1] + CENTRE * middle[:, 1:-1]
        next_plane = rows[:, 1:-1] + EDGE * (middle[:, :-2] + middle[:, 2:])
        result[start : start + depth] = own_plane[1:-1] + next_plane[:-2] + next_plane[2:]
    return result


def over_neighbours(combine: np.ufunc, bordered_zyx: np.ndarray) -> np.ndarray:
    """Each voxel combined with its 26 neighbours, for all but the outermost layer."""
    for _ in range(3):
        bordered_zyx = np.moveaxis(
            combine(combine(bordered_zyx[:-2], bordered_zyx[2:]), bordered_zyx[1:-1]), 0, 2
        )
    return bordered_zyx


def transform_axes(values_zyx: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply the z, y and x axes each by its own (new, old) matrix."""
    along_z, along_y, along_x = (matrix.astype(values_zyx.dtype) for matrix in matrices)
    with blas.one_thread() if values_zyx.size < 2**23 else nullcontext():
        planes = (along_z @ values_zyx.reshape(len(values_zyx), -1)).reshape(-1, *values_zyx.shape[1:])
        rows = along_y @ planes
        return (rows.reshape(-1, rows.shape[2]) @ along_x.T).reshape(*rows.shape[:2], -1)


def blur(values_zyx: np.ndarray, sigma_voxels: float) -> np.ndarray:
    """A Gaussian blur with zeros outside the box."""
    if sigma_voxels < 0.05:
        return values_zyx
    lags = np.arange(-max(values_zyx.shape), max(values_zyx.shape) + 1)
    kernel = np.exp(-0.5 * (lags / sigma_voxels) ** 2)
    kernel[kernel < 1e-7] = 0  # subnormal numbers make matrix products crawl
    kernel /= kernel.sum()
    steps = [np.subtract.outer(np.arange(size), np.arange(size)) for size in values_zyx.shape]
    return transform_axes(values_zyx, [kernel[step + len(lags) // 2] for step in steps])


def resampling_matrix(size: int, indices: np.ndarray, step: float, sigma_voxels: float = 0.0) -> np.ndarray:
    """Band-limited interpolation of `size` samples at `indices`, fit to be sampled every `step`.

    A cosine series mirrors the data at its ends, where a Fourier series would wrap it round.
    """
    orders = np.arange(size)
    cycles = orders / (2 * size)
    gain = np.exp(-2 * (np.pi * sigma_voxels * cycles) ** 2) * np.where(orders, 2, 1) / size
    if step > 1.001:
        gain *= np.sin(np.pi / 2 * np.clip((0.5 - cycles * step) / 0.1, 0, 1)) ** 2
    cycles, gain = cycles[gain > 1e-12], gain[gain > 1e-12]
    analysis = np.cos(2 * np.pi * np.outer(cycles, orders + 0.5))
    return (np.cos(2 * np.pi * np.outer(indices + 0.5, cycles)) * gain) @ analysis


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
        matrices = [
            resampling_matrix(size, start + step * np.arange(count), step, sigma / density.voxel_size)
            for size, start, count in zip(shape, first, counts, strict=True)
        ]
        values = transform_axes(density.values_zyx, matrices)
    return DensityMap(values, voxel_size, tuple(density.to_xyz(first)))


def regrid(density: DensityMap, like: DensityMap) -> np.ndarray:
    """The map interpolated linearly on the grid of another; it fades to zero outside its own box."""
    first = density.to_index_zyx(np.array(like.origin_xyz))
    step = like.voxel_size / density.voxel_size
    matrices = [
        np.maximum(0, 1 - np.abs((start + step * np.arange(new))[:, None] - np.arange(old)))
        for start, new, old in zip(first, like.values_zyx.shape, density.values_zyx.shape, strict=True)
    ]
    return transform_axes(density.values_zyx, matrices)


def radial_power(values_zyx: np.ndarray) -> np.ndarray:
    """The sum of squares, split among the shells at `SHELL_CYCLES`."""
    shape = [fft_size(size) for size in values_zyx.shape]
    spectrum = np.fft.rfftn(values_zyx, shape, (0, 1, 2))
    power = (spectrum.real**2 + spectrum.imag**2) / np.prod(shape)
    power[..., 1:-1] *= 2  # for the half of the spectrum that is not stored
    z, y, x = np.fft.fftfreq(shape[0]), np.fft.fftfreq(shape[1]), np.fft.rfftfreq(shape[2])
    shells = np.rint(np.sqrt(z[:, None, None] ** 2 + y[:, None] ** 2 + x**2) / SHELL_CYCLES[1]).astype(
        np.intp
    )
    return np.bincount(shells.ravel(), power.ravel(), len(SHELL_CYCLES))


def cut_box(values_zyx: np.ndarray, first_zyx: np.ndarray, shape_zyx: Sequence[int]) -> np.ndarray:
    """A box of the array, which may reach outside it: there it holds zeros."""
    box = np.zeros(shape_zyx, values_zyx.dtype)
    low, high = np.maximum(first_zyx, 0), np.minimum(first_zyx + shape_zyx, values_zyx.shape)
    if (high > low).all():
        box[tuple(map(slice, low - first_zyx, high - first_zyx))] = values_zyx[tuple(map(slice, low, high))]
    return box


def bounding_box(inside_zyx: np.ndarray) -> np.ndarray:
    """The first and last index of true voxels on each axis, shape (2, 3)."""
    spans = [np.flatnonzero(inside_zyx.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    return np.array([(span[0], span[-1]) for span in spans]).T
