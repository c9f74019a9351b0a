"""What every map goes through as it is read: checks of size and values, and resampling to cubic voxels."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfit import cores
from jaxfit.errors import InputError
from jaxfit.io import streams

_MAX_DRIFT_VOXELS = 0.02  # rounding in a header moves the far corner by less
_INSET = 1e-7  # relative; above rounding, and far below a voxel in the largest box
_MAX_GROWTH = 200  # of the number of voxels in resampling; real cells stay far below

# A molecule is a minority of high voxels, so real maps are skewed upwards: 0.9 for a crystal, 3 and more
# for a particle in solvent.
_INVERTED_SKEWNESS = -0.5
_SAMPLE_VOXELS = 2**18  # even a molecule that fills a thousandth of its box has hundreds of them


@dataclass(frozen=True, eq=False)
class FileGrid:
    """`values_zyx[k, j, i]` lies at `origin_xyz + steps_xyz @ (i, j, k)`, in Å."""

    values_zyx: np.ndarray
    steps_xyz: np.ndarray
    origin_xyz: np.ndarray
    placed_by: str
    warnings: tuple[str, ...] = ()


class SparseMap(NamedTuple):
    """A map that is zero but at some voxels. Its first three fields are as in `DensityMap`."""

    shape_zyx: tuple[int, ...]
    voxel_size: float
    origin_xyz: tuple[float, float, float]
    flat_voxels: np.ndarray  # in rising order
    values: np.ndarray


def check_shape(shape_xyz: tuple[int, ...], name: str) -> None:
    """Refuse what is no volume, or too large, from its dimensions alone."""
    box = "×".join(map(str, shape_xyz))
    if len(shape_xyz) != 3 or min(shape_xyz) < 2:
        what = "a 2-D image" if sum(n > 1 for n in shape_xyz) == 2 else "an array"
        raise InputError(f"{name} is {what} ({box}), not a volume; give a 3-D map.")
    if math.prod(shape_xyz) > streams.MAX_VOXELS:
        raise InputError(
            f"{name} claims {box} voxels, over the limit of {streams.MAX_VOXELS:,}; "
            "bin or crop the map, or check that the file is not damaged."
        )


def check_memory(size_bytes: int, name: str) -> None:
    """Refuse what would end in the kernel killing the process."""
    if size_bytes > 2**30:
        import psutil

        if size_bytes > psutil.virtual_memory().available:
            raise InputError(
                f"{name} does not fit in memory (it needs {size_bytes / 2**30:.1f} GiB); bin or crop the map."
            )


# Values


def checked_values(values_zyx: np.ndarray, name: str, *, invert: bool) -> tuple[np.ndarray, tuple[str, ...]]:
    """Finite, contiguous float32 values and the warnings about them. The argument is left as it is."""
    notes = []
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(values_zyx, dtype=np.float32)
    low, high = _extremes(values)
    if not (np.isfinite(low) and np.isfinite(high)):
        values, count = _filled(values, name)
        notes.append(f"{name} has {count:,} NaN or infinite voxels; they were filled from their neighbours.")
        low, high = _extremes(values)
    if low == high:
        raise InputError(f"{name} is constant (every voxel is {low:g}); give a map that holds density.")
    if invert:
        values = -values
    if _skewness(values) < _INVERTED_SKEWNESS:
        remedy = "leave out --invert" if invert else "add --invert"
        notes.append(
            f"{name} seems to have inverted contrast (a molecule below the solvent); if so, {remedy}."
        )
    return values, tuple(notes)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value; NaN, if there is one."""
    ends = np.array(cores.over_planes(lambda planes: (planes.min(), planes.max()), values))
    return float(ends.min()), float(ends.max())


def _filled(values: np.ndarray, name: str) -> tuple[np.ndarray, int]:
    bad = ~np.isfinite(values)
    count = int(np.count_nonzero(bad))
    if 2 * count > values.size:
        raise InputError(
            f"{name} is mostly NaN or infinite ({count:,} of {values.size:,} voxels); "
            "set those voxels to the solvent's level, or write the map again."
        )
    where = np.nonzero(bad)
    total, seen = np.zeros(count), np.zeros(count, np.int8)
    for axis in range(3):
        for step in (-1, 1):
            beside = (*where[:axis], np.clip(where[axis] + step, 0, bad.shape[axis] - 1), *where[axis + 1 :])
            good = ~bad[beside]
            total[good] += values[beside][good]
            seen += good
    fill = total / np.maximum(seen, 1)
    fill[seen == 0] = np.median(fill[seen > 0])  # deep inside a hole: the level at its rim
    values = values.copy()
    values[where] = fill
    return values, count


def _skewness(values: np.ndarray) -> float:
    stride = max(1, round((values.size / _SAMPLE_VOXELS) ** (1 / 3)))
    rows = values[::stride, ::stride]
    if rows.shape[2] < 3:
        return 0.0
    # The median of three neighbours, since dead voxels must not decide; nor must a few clumps of them.
    left, middle, right = (rows[..., first : rows.shape[2] - 2 + first : stride] for first in range(3))
    sample = np.clip(middle, np.minimum(left, right), np.maximum(left, right)).ravel()
    if sample.size > 10_000:
        sample = np.clip(sample, np.partition(sample, 10)[10], np.partition(sample, -11)[-11])
    sample = sample - sample.mean(dtype=np.float64)
    variance = float(sample @ sample) / sample.size
    return float((sample * sample) @ sample) / sample.size / variance**1.5 if variance > 0 else 0.0


# Resampling


def cubic_voxel_size(grid: FileGrid) -> float | None:
    """The voxel size, if the grid can be used as it is."""
    size = float(f"{np.median(np.diag(grid.steps_xyz)):.7g}")  # the digits that float32 holds
    drift = np.abs(grid.steps_xyz - size * np.eye(3)) @ grid.values_zyx.shape[::-1]
    return size if drift.max() <= _MAX_DRIFT_VOXELS * size else None


def resampled(grid: FileGrid, name: str) -> FileGrid:
    """The same density on cubic voxels of the finest spacing, over the grid's bounding box."""
    from scipy import ndimage

    spacings = np.linalg.norm(grid.steps_xyz, axis=0)
    size = float(spacings.min())
    last_xyz = np.array(grid.values_zyx.shape[::-1]) - 1
    corners_xyz = np.array(list(itertools.product((0, 1), repeat=3))) * last_xyz @ grid.steps_xyz.T
    low_xyz = np.ceil(corners_xyz.min(axis=0) / size - 1e-3) * size
    shape_xyz = np.floor((corners_xyz.max(axis=0) - low_xyz) / size + 1e-3) + 1
    spacing_text = "×".join(f"{s:.4g}" for s in spacings)
    if shape_xyz.min() < 2 or shape_xyz.prod() > min(streams.MAX_VOXELS, _MAX_GROWTH * grid.values_zyx.size):
        raise InputError(
            f"{name} has a cell too uneven to resample (voxels of {spacing_text} Å); "
            "correct the header or give --voxel-size."
        )
    check_memory(4 * int(shape_xyz.prod()) + 8 * grid.values_zyx.size, name)
    to_index = np.linalg.inv(grid.steps_xyz)
    matrix_zyx, offset_zyx = (to_index * size)[::-1, ::-1], (to_index @ low_xyz)[::-1]
    shape_zyx = tuple(int(n) for n in shape_xyz[::-1])
    tilted = np.abs(grid.steps_xyz - np.diag(spacings)).max() > 1e-6 * size
    if tilted:
        # Rounding must not push a face of the cell, which a right angle leaves on the grid, outside it.
        matrix_zyx, offset_zyx = (
            (1 - _INSET) * matrix_zyx,
            offset_zyx + _INSET * (last_xyz[::-1] / 2 - offset_zyx),
        )
        # The box has corners that the cell lacks: they get the solvent's level, not a step to zero.
        level = float(np.median(grid.values_zyx))
        values = ndimage.affine_transform(
            grid.values_zyx, matrix_zyx, offset_zyx, shape_zyx, order=3, mode="constant", cval=level
        )
    else:
        values = grid.values_zyx
        for axis, count in enumerate(shape_zyx):  # one axis at a time is many times faster
            values = _stretched(values, axis, np.arange(count) * matrix_zyx[axis, axis])
    skewed = not np.allclose(grid.steps_xyz.T @ grid.steps_xyz, np.diag(spacings**2), atol=1e-5 * size**2)
    cell = "a skewed cell with " if skewed else "a turned grid with " if tilted else ""
    cause = f"{cell}voxels of {spacing_text} Å"
    note = f"{name} has {cause}; it was resampled to cubic voxels of {size:.4g} Å."
    return FileGrid(
        values, size * np.eye(3), grid.origin_xyz + low_xyz, grid.placed_by, (*grid.warnings, note)
    )


def _stretched(values: np.ndarray, axis: int, indices: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    count = values.shape[axis]
    if len(indices) == count and abs(indices[-1] - (count - 1)) < 1e-4:
        return values
    spline = ndimage.spline_filter1d(values, 3, axis, output=np.float32, mode="mirror")
    result = np.zeros((*values.shape[:axis], len(indices), *values.shape[axis + 1 :]), np.float32)
    for shift in (-1, 0, 1, 2):
        knots = np.floor(indices).astype(int) + shift
        gap = np.abs(indices - knots)
        weights = (np.maximum(2 - gap, 0) ** 3 - 4 * np.maximum(1 - gap, 0) ** 3) / 6  # the cubic B-spline
        mirrored = count - 1 - np.abs(knots % (2 * count - 2) - (count - 1))
        result += spline.take(mirrored, axis) * weights.astype(np.float32).reshape(-1, *(1,) * (2 - axis))
    return result
