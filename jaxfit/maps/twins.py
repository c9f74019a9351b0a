"""Operations of `jaxfit.ops` for NumPy arrays that are used once, as in preparing a map.

A fit meets dozens of shapes, each once or twice. For most, tracing the JAX function takes longer than
NumPy takes to finish, so the twin runs the same formula in NumPy. An array goes to the JAX function from
the size at which that is quicker. experiments/twins.py measures this, and tests/maps/test_twins.py holds
the two together.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxfit import ops
from jaxfit.ops import filters, spreading
from jaxfit.parallel import blas, devices, internals

# For each operation and platform, the voxels or points from which JAX is quicker; otherwise it never is.
JAX_FROM = {
    ("blur", "gpu"): 400**3,
    ("resample", "gpu"): 400**3,
    ("laplacian", "gpu"): 256**3,
    ("interpolate", "gpu"): 128**3,
    ("interpolate", "cpu"): 128**3,
}
THREADED_VOXELS = 2**23  # from which several BLAS threads repay their start
SLAB_VOXELS = 2**18  # what stays in a CPU's cache


def blur(values_zyx: np.ndarray, sigma_voxels: float) -> np.ndarray:
    """`ops.blur`."""
    if sigma_voxels <= filters.NO_BLUR_VOXELS:
        return values_zyx
    if _jax_is_quicker("blur", values_zyx.size):
        return _by_jax(ops.blur, values_zyx, sigma_voxels=sigma_voxels)
    return transform_axes(values_zyx, filters.gaussian_matrices(np, values_zyx.shape, sigma_voxels))


def laplacian(values_zyx: np.ndarray) -> np.ndarray:
    """`ops.laplacian`."""
    if _jax_is_quicker("laplacian", values_zyx.size):
        return _by_jax(ops.laplacian, values_zyx)
    result, depth = np.empty_like(values_zyx), max(4, SLAB_VOXELS // values_zyx[0].size)
    for start in range(0, len(result), depth):
        planes = np.arange(start - 1, min(start + depth, len(result)) + 1)
        slab = np.pad(values_zyx.take(planes, axis=0, mode="clip"), ((0, 0), (1, 1), (1, 1)), mode="edge")
        result[start : start + depth] = filters.laplacian_stencil(slab)
    return result


def resample(
    values_zyx: np.ndarray,
    shape_zyx: Sequence[int],
    step_voxels: float,
    first_zyx: np.ndarray,
    sigma_voxels: float = 0.0,
) -> np.ndarray:
    """`ops.resample`."""
    if _jax_is_quicker("resample", max(values_zyx.size, math.prod(shape_zyx))):
        grid = {"step_voxels": step_voxels, "first_zyx": first_zyx, "sigma_voxels": sigma_voxels}
        return _by_jax(ops.resample, values_zyx, shape_zyx=shape_zyx, **grid)
    matrices = [
        resampling_matrix(size, first + step_voxels * np.arange(count), step_voxels, sigma_voxels)
        for size, first, count in zip(values_zyx.shape, first_zyx, shape_zyx, strict=True)
    ]
    return transform_axes(values_zyx, matrices)


def resampling_matrix(
    size: int, indices: np.ndarray, step_voxels: float, sigma_voxels: float = 0.0
) -> np.ndarray:
    """Band-limited interpolation of `size` samples at `indices`, fit to be sampled every `step_voxels`."""
    cycles, gains = filters.cosine_series(np, size, step_voxels, sigma_voxels)
    series = filters.CosineSeries(cycles[gains > 1e-12], gains[gains > 1e-12])  # the rest adds nothing
    return filters.interpolation_matrix(np, series, size, indices)


def density(
    positions_xyz: np.ndarray,
    masses: np.ndarray,
    resolution: float,
    shape_zyx: Sequence[int],
    voxel_size: float,
    origin_xyz: Sequence[float],
) -> np.ndarray:
    """`ops.density`, in single precision.

    The masses are always spread here, and only the blur may go to JAX. A GPU would add them in a
    different order each time, and saved state is found by a digest of the result.
    """
    bordered_shape = tuple(size + 2 for size in shape_zyx)
    index_zyx = ((positions_xyz - np.asarray(origin_xyz)) / voxel_size)[:, ::-1] + 1
    corners = spreading.cell_corners(np, index_zyx, masses, voxel_size, bordered_shape)
    spread = np.zeros(bordered_shape, np.float32)
    np.add.at(spread.ravel(), corners.voxels, corners.shares.astype(np.float32))
    return blur(spread, spreading.remaining_sigma_voxels(np, resolution, voxel_size))[1:-1, 1:-1, 1:-1]


def interpolate(values_zyx: np.ndarray, index_zyx: np.ndarray) -> np.ndarray:
    """`ops.interpolate`, but with the indices along the first axis: (3, ...)."""
    if _jax_is_quicker("interpolate", index_zyx[0].size):
        return _by_jax(ops.interpolate, values_zyx, index_zyx=np.moveaxis(index_zyx, 0, -1))
    bordered = np.pad(values_zyx, 1)
    corner, fractions = 0, []
    for index, size in zip(index_zyx, bordered.shape, strict=True):
        inside = np.clip(index + 1, 0, size - 1)
        low = np.minimum(inside.astype(np.intp), size - 2)
        corner = corner * size + low
        fractions.append((inside - low).astype(values_zyx.dtype))
    steps = np.ravel_multi_index(tuple(np.indices((2, 2, 2))), bordered.shape)
    values = bordered.ravel()[np.add.outer(steps, corner)]
    for fraction in fractions:
        values = values[0] + fraction * (values[1] - values[0])
    return values


def transform_axes(values_zyx: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    if values_zyx.size >= THREADED_VOXELS:
        return filters.transform_axes(values_zyx, matrices)
    with blas.one_thread():
        return filters.transform_axes(values_zyx, matrices)


def _jax_is_quicker(operation: str, size: int) -> bool:
    """Never if its devices have yet to start, which takes longer than any of these operations."""
    started = internals.backends_have_started()
    return started and size >= JAX_FROM.get((operation, jax.default_backend()), math.inf)


def _by_jax(
    operation: Callable[..., jax.Array],
    values_zyx: np.ndarray,
    *,
    shape_zyx: Sequence[int] | None = None,
    **arguments: Any,
) -> np.ndarray:
    static = {} if shape_zyx is None else {"shape_zyx": tuple(map(int, shape_zyx))}
    with jax.enable_x64(values_zyx.dtype == np.float64):
        return np.array(devices.jitted(operation, **static)(values_zyx, **arguments))
