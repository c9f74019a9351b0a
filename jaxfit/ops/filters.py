"""Blur, Laplacian and resampling.

Blurring and resampling act on each axis alone, so each is three matrix products. That needs no
padding to a size that suits an FFT, and nothing wraps round.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from jaxfit.ops.arrays import AnyArray, Number, Triple, as_shape, as_volume, require_shape

SIGMA_PER_RESOLUTION = 1 / (2 * np.sqrt(3))  # per-axis Gaussian width, as in Situs and the paper
FACE, EDGE, CENTRE = 0.625, 0.1875, -6.0  # the paper's 19-point stencil
NO_BLUR_VOXELS = 0.05  # a Gaussian this narrow gives its neighbours exactly nothing
ROLL_OFF = 0.1  # cycles per new voxel over which the low-pass of a coarser grid falls to zero


def blur(volume_zyx: Real[ArrayLike, "z y x"], sigma_voxels: Number) -> Float[Array, "z y x"]:
    """A Gaussian blur, with zeros outside the box.

    Args:
        volume_zyx: What to blur.
        sigma_voxels: The standard deviation along each axis. A resolution R is a σ of R / (2√3).
            Zero or less leaves the volume as it is.
    """
    volume = as_volume(volume_zyx, "the volume")
    require_shape(sigma_voxels, (), "sigma")
    sigma = jnp.maximum(sigma_voxels, NO_BLUR_VOXELS).astype(volume.dtype)
    with jax.default_matmul_precision("highest"):
        return transform_axes(volume, gaussian_matrices(jnp, volume.shape, sigma))


def laplacian(volume_zyx: Real[ArrayLike, "z y x"]) -> Float[Array, "z y x"]:
    """The paper's 19-point Laplacian, which is 1.375 times ∇² in voxel units.

    Edge voxels repeat outward, so a box that cuts through density makes no false edge.

    Args:
        volume_zyx: What to filter.
    """
    return laplacian_stencil(jnp.pad(as_volume(volume_zyx, "the volume"), 1, mode="edge"))


def resample(
    volume_zyx: Real[ArrayLike, "z y x"],
    shape_zyx: Sequence[int],
    step_voxels: Number | None = None,
    first_zyx: Triple | None = None,
    sigma_voxels: Number = 0.0,
) -> Float[Array, "new_z new_y new_x"]:
    """Band-limited interpolation on a new grid. What a coarser grid cannot hold is filtered out first.

    Args:
        volume_zyx: What to resample. Beyond its faces it counts as mirrored.
        shape_zyx: The shape of the new grid.
        step_voxels: The new grid's spacing, in old voxels. By default it fills the old box on each axis.
        first_zyx: The old, fractional index of the new grid's first voxel. By default the two grids
            share their centre.
        sigma_voxels: A Gaussian blur to apply on the way, in old voxels.
    """
    volume, matrices = as_volume(volume_zyx, "the volume"), []
    require_shape(0 if step_voxels is None else step_voxels, (), "the step")
    require_shape(sigma_voxels, (), "sigma")
    for axis, (size, count) in enumerate(zip(volume.shape, as_shape(shape_zyx), strict=True)):
        step = size / count if step_voxels is None else step_voxels
        first = (size - 1 - (count - 1) * step) / 2 if first_zyx is None else jnp.asarray(first_zyx)[axis]
        series = cosine_series(jnp, size, step, sigma_voxels)
        matrices.append(interpolation_matrix(jnp, series, size, first + step * jnp.arange(count)))
    with jax.default_matmul_precision("highest"):
        return transform_axes(volume, matrices)


def transform_axes(values_zyx: AnyArray, matrices: Sequence[Any]) -> AnyArray:
    """Multiply the z, y and x axes each by its own (new, old) matrix."""
    along_z, along_y, along_x = (matrix.astype(values_zyx.dtype) for matrix in matrices)
    planes = (along_z @ values_zyx.reshape(len(values_zyx), -1)).reshape(-1, *values_zyx.shape[1:])
    rows = along_y @ planes
    return (rows.reshape(-1, rows.shape[2]) @ along_x.T).reshape(*rows.shape[:2], -1)


def gaussian_matrices(xp: ModuleType, shape: Sequence[int], sigma_voxels: Any) -> list[Any]:
    """For each axis, the matrix that blurs along it."""
    reach = max(shape)
    kernel = xp.exp(-0.5 * (xp.arange(-reach, reach + 1) / sigma_voxels) ** 2)
    kernel = xp.where(kernel < 1e-7, 0, kernel)  # subnormal numbers make matrix products crawl
    kernel = kernel / kernel.sum()
    return [kernel[xp.arange(size)[:, None] - xp.arange(size) + reach] for size in shape]


def laplacian_stencil(bordered_zyx: AnyArray) -> AnyArray:
    """The Laplacian of all but the outermost layer, from sums along x and y that three planes share."""
    middle, along_x = bordered_zyx[:, :, 1:-1], bordered_zyx[:, :, :-2] + bordered_zyx[:, :, 2:]
    rows = EDGE * along_x + FACE * middle
    own_plane = rows[:, :-2] + rows[:, 2:] + FACE * along_x[:, 1:-1] + CENTRE * middle[:, 1:-1]
    next_plane = rows[:, 1:-1] + EDGE * (middle[:, :-2] + middle[:, 2:])
    return own_plane[1:-1] + next_plane[:-2] + next_plane[2:]


class CosineSeries(NamedTuple):
    """The terms cos(2π f (i + ½)) in which samples i are expanded, and the weight of each on the way back."""

    cycles: Any  # f, per voxel
    gains: Any


def cosine_series(xp: ModuleType, size: int, step_voxels: Any, sigma_voxels: Any) -> CosineSeries:
    """The series of `size` samples, blurred, and low-passed so that it may be read every `step_voxels`.

    A cosine series mirrors the data at its ends, where a Fourier series would wrap it round.
    """
    orders = xp.arange(size)
    cycles = orders / (2 * size)
    gains = xp.exp(-2 * (np.pi * sigma_voxels * cycles) ** 2) * xp.where(orders, 2, 1) / size
    low_pass = xp.sin(np.pi / 2 * xp.clip((0.5 - cycles * step_voxels) / ROLL_OFF, 0, 1)) ** 2
    return CosineSeries(cycles, xp.where(step_voxels > 1.001, gains * low_pass, gains))


def interpolation_matrix(xp: ModuleType, series: CosineSeries, size: int, indices: Any) -> Any:
    """The matrix (indices, size) that expands samples in the series, and sums it at fractional indices."""
    analysis = xp.cos(2 * np.pi * xp.outer(series.cycles, xp.arange(size) + 0.5))
    synthesis = xp.cos(2 * np.pi * xp.outer(indices + 0.5, series.cycles)) * series.gains
    with jax.default_matmul_precision("highest"):
        return synthesis @ analysis
