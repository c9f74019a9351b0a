"""Blur, Laplacian and resampling.

Blurring and resampling act on each axis alone, so each is three matrix products. That needs no
padding to a size that suits an FFT, and nothing wraps round.
"""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Real

from jaxfit import cores
from jaxfit.ops.arrays import (
    AnyArray,
    Number,
    Triple,
    XpArray,
    as_shape,
    as_volume,
    matrix_products,
    namespace_of,
    require_shape,
)

SIGMA_PER_RESOLUTION = 1 / (2 * np.sqrt(3))  # per-axis Gaussian width, as in Situs and the paper
FACE, EDGE, CENTRE = 0.625, 0.1875, -6.0  # the paper's 19-point stencil
NO_BLUR_VOXELS = 0.05  # a Gaussian this narrow gives its neighbours exactly nothing
BAND_ROWS = 32  # of a matrix that NumPy multiplies at a time; fewer would slow its products
ROLL_OFF = 0.1  # cycles per new voxel over which the low-pass of a coarser grid falls to zero


def sigma_between(fine: float, coarse: float) -> float:
    """The width in Å of the Gaussian that takes a map from one resolution to another. None sharpens."""
    return SIGMA_PER_RESOLUTION * np.sqrt(max(coarse**2 - fine**2, 0))


def blur(
    volume_zyx: Real[ArrayLike, "z y x"], sigma_voxels: Number, *, xp: ModuleType = jnp
) -> Float[XpArray, "z y x"]:
    """A Gaussian blur, with zeros outside the box.

    Args:
        volume_zyx: What to blur.
        sigma_voxels: The standard deviation along each axis. A resolution R is a σ of R / (2√3).
            Zero or less leaves the volume as it is.
        xp: `jax.numpy`, or `numpy` to compute with that.
    """
    volume = as_volume(volume_zyx, "the volume", xp)
    require_shape(sigma_voxels, (), "sigma")
    if xp is np and np.less_equal(sigma_voxels, NO_BLUR_VOXELS):
        return volume
    sigma = xp.maximum(sigma_voxels, NO_BLUR_VOXELS).astype(volume.dtype)
    # The matrix of a shorter axis is a corner of that of the longest.
    matrix = blurring_matrix(xp, max(volume.shape), sigma)
    return transform_axes(volume, [matrix[:size, :size] for size in volume.shape])


def blurring_matrix(xp: ModuleType, size: int, sigma_voxels: Number) -> XpArray:
    """What `blur` multiplies an axis by."""
    kernel = xp.exp(-0.5 * (xp.arange(-size, size + 1) / sigma_voxels) ** 2)
    kernel = xp.where(kernel < 1e-7, 0, kernel)  # subnormal numbers make matrix products crawl
    return (kernel / kernel.sum())[np.arange(size)[:, None] - np.arange(size) + size]


def laplacian(volume_zyx: Real[ArrayLike, "z y x"], *, xp: ModuleType = jnp) -> Float[XpArray, "z y x"]:
    """The paper's 19-point Laplacian, which is 1.375 times ∇² in voxel units.

    Edge voxels repeat outward, so a box that cuts through density makes no false edge.

    Args:
        volume_zyx: What to filter.
        xp: `jax.numpy`, or `numpy` to compute with that.
    """
    volume = as_volume(volume_zyx, "the volume", xp)
    if xp is not np:
        # Without the barrier, XLA pads a copy for each slice.
        return _stencil(jax.lax.optimization_barrier(jnp.pad(volume, 1, mode="edge")))
    result = np.empty(volume.shape, volume.dtype)

    def fill(slab: slice) -> None:
        bordered = np.empty((slab.stop - slab.start + 2, *np.add(volume.shape[1:], 2)), volume.dtype)
        bordered[:, 1:-1, 1:-1] = volume[np.arange(slab.start - 1, slab.stop + 1).clip(0, len(volume) - 1)]
        bordered[:, 0], bordered[:, -1] = bordered[:, 1], bordered[:, -2]
        bordered[:, :, 0], bordered[:, :, -1] = bordered[:, :, 1], bordered[:, :, -2]
        result[slab] = _stencil(bordered)

    cores.for_slabs(fill, len(volume), volume[0].size)
    return result


def _stencil(bordered: XpArray) -> XpArray:
    # Three planes share the sums along x and y.
    middle, along_x = bordered[:, :, 1:-1], bordered[:, :, :-2] + bordered[:, :, 2:]
    rows = EDGE * along_x + FACE * middle
    own_plane = rows[:, :-2] + rows[:, 2:] + FACE * along_x[:, 1:-1] + CENTRE * middle[:, 1:-1]
    next_plane = rows[:, 1:-1] + EDGE * (middle[:, :-2] + middle[:, 2:])
    return own_plane[1:-1] + next_plane[:-2] + next_plane[2:]


def resample(
    volume_zyx: Real[ArrayLike, "z y x"],
    shape_zyx: Sequence[int],
    step_voxels: Number | None = None,
    first_zyx: Triple | None = None,
    sigma_voxels: Number = 0.0,
    *,
    xp: ModuleType = jnp,
) -> Float[XpArray, "new_z new_y new_x"]:
    """Band-limited interpolation on a new grid. What a coarser grid cannot hold is filtered out first.

    Args:
        volume_zyx: What to resample. Beyond its faces it counts as mirrored.
        shape_zyx: The shape of the new grid.
        step_voxels: The new grid's spacing, in old voxels. By default it fills the old box on each axis.
        first_zyx: The old, fractional index of the new grid's first voxel. By default the two grids
            share their centre.
        sigma_voxels: A Gaussian blur to apply on the way, in old voxels.
        xp: `jax.numpy`, or `numpy` to compute with that.
    """
    volume, matrices = as_volume(volume_zyx, "the volume", xp), []
    require_shape(0 if step_voxels is None else step_voxels, (), "the step")
    require_shape(sigma_voxels, (), "sigma")
    for axis, (size, count) in enumerate(zip(volume.shape, as_shape(shape_zyx), strict=True)):
        step = size / count if step_voxels is None else step_voxels
        first = (size - 1 - (count - 1) * step) / 2 if first_zyx is None else xp.asarray(first_zyx)[axis]
        matrices.append(resampling_matrix(size, first + step * xp.arange(count), step, sigma_voxels))
    return transform_axes(volume, matrices)


def transform_axes(values_zyx: AnyArray, matrices: Sequence[XpArray]) -> AnyArray:
    """Multiply the z, y and x axes each by its own (new, old) matrix."""
    along_z, along_y, along_x = (matrix.astype(values_zyx.dtype) for matrix in matrices)
    with matrix_products(values_zyx):
        if not isinstance(values_zyx, np.ndarray):
            planes = (along_z @ values_zyx.reshape(len(values_zyx), -1)).reshape(-1, *values_zyx.shape[1:])
            rows = along_y @ planes
            return (rows.reshape(-1, rows.shape[2]) @ along_x.T).reshape(*rows.shape[:2], -1)
        if len(along_y) * len(along_x) > values_zyx[0].size:  # the planes are crossed while they are small
            return _within_planes(_across_planes(values_zyx, along_z), along_y, along_x)
        return _across_planes(_within_planes(values_zyx, along_y, along_x), along_z)


class _Band(NamedTuple):
    """Some rows of a matrix, and the columns beyond which they hold only zeros."""

    rows: slice
    columns: slice


def _bands(matrix: np.ndarray) -> list[_Band]:
    """The matrix of a narrow blur is mostly zeros, which a long axis cannot afford to multiply by."""
    if len(matrix) < 3 * BAND_ROWS or matrix.all():
        return [_Band(slice(None), slice(None))]
    starts = range(0, len(matrix), BAND_ROWS)
    used = [np.flatnonzero(matrix[start : start + BAND_ROWS].any(0)) for start in starts]
    return [
        _Band(slice(start, start + BAND_ROWS), slice(own[0], own[-1] + 1) if len(own) else slice(1))
        for start, own in zip(starts, used, strict=True)
    ]


def _multiply(matrix: np.ndarray, bands: list[_Band], factor: np.ndarray, out: np.ndarray) -> None:
    for rows, columns in bands:
        np.matmul(matrix[rows, columns], factor[..., columns, :], out=out[..., rows, :])


def _within_planes(values_zyx: np.ndarray, along_y: np.ndarray, along_x: np.ndarray) -> np.ndarray:
    result = np.empty((len(values_zyx), len(along_y), len(along_x)), values_zyx.dtype)
    y_bands, x_bands = _bands(along_y), _bands(along_x)

    def fill(slab: slice) -> None:
        rows = np.empty((slab.stop - slab.start, len(along_y), values_zyx.shape[2]), result.dtype)
        _multiply(along_y, y_bands, np.ascontiguousarray(values_zyx[slab]), rows)
        _multiply(
            along_x, x_bands, rows.reshape(-1, rows.shape[2]).T, result[slab].reshape(-1, len(along_x)).T
        )

    cores.for_slabs(fill, len(result), max(result[0].size, values_zyx[0].size))
    return result


def _across_planes(values_zyx: np.ndarray, along_z: np.ndarray) -> np.ndarray:
    planes, bands = values_zyx.reshape(len(values_zyx), -1), _bands(along_z)
    result = np.empty((len(along_z), planes.shape[1]), planes.dtype)
    cores.for_slabs(
        lambda part: _multiply(along_z, bands, planes[:, part], result[:, part]),
        planes.shape[1],
        max(along_z.shape),
    )
    return result.reshape(-1, *values_zyx.shape[1:])


def resampling_matrix(size: int, indices: AnyArray, step_voxels: Number, sigma_voxels: Number) -> AnyArray:
    """What `resample` multiplies an axis of `size` samples by, to read it at `indices`; (indices, size)."""
    analysis, synthesis = cosine_series(size, indices, step_voxels, sigma_voxels)
    with matrix_products(analysis):
        return synthesis @ analysis


def cosine_series(
    size: int, indices: AnyArray, step_voxels: Number, sigma_voxels: Number
) -> tuple[AnyArray, AnyArray]:
    """The matrices that expand samples i in the terms cos(2π f (i + ½)), and that sum those at `indices`.

    Their shapes are (terms, size) and (indices, terms). The second also blurs, and low-passes so that the
    result may be read every `step_voxels`. A cosine series mirrors the data at its ends, where a Fourier
    series would wrap it round.
    """
    xp = namespace_of(indices)
    orders = xp.arange(size)
    cycles = orders / (2 * size)  # f, per voxel
    gains = xp.exp(-2 * (np.pi * sigma_voxels * cycles) ** 2) * xp.where(orders, 2, 1) / size
    low_pass = xp.sin(np.pi / 2 * xp.clip((0.5 - cycles * step_voxels) / ROLL_OFF, 0, 1)) ** 2
    gains = xp.where(xp.greater(step_voxels, 1.001), gains * low_pass, gains)
    gains = xp.where(gains < 1e-12, 0, gains)  # subnormal numbers make matrix products crawl
    return xp.asarray(_cosines(size)), xp.cos(2 * np.pi * xp.outer(indices + 0.5, cycles)) * gains


@lru_cache(maxsize=64)
def _cosines(size: int) -> np.ndarray:
    return np.cos(np.pi / size * np.outer(np.arange(size), np.arange(size) + 0.5))
