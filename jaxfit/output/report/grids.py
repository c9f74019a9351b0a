"""Maps cut and thinned to what a page can draw."""

import base64
import zlib
from typing import Any

import numpy as np

from jaxfit.ops.density_map import DensityMap

_SAMPLES_PER_AXIS, _CELL = 96, 4
_CONTOUR_BYTE, _SOLVENT_BYTE = 96, 32


def solvent_level(density: DensityMap, contour: float) -> float:
    """The median of the map below the contour."""
    values = _sparse(density, 48)[0]
    below = values[values < contour]
    return float(np.median(below)) if below.size else contour - (float(values.std()) or 1.0)


def outline_level(density: DensityMap) -> float:
    """A contour for a map that comes with none: halfway from solvent to its typical density."""
    values = _sparse(density, 64)[0].astype(float)
    solvent = float(np.median(values[values <= values.mean()]))
    above = values[values > solvent] - solvent
    return solvent + (float(above @ above / above.sum()) / 2 if above.size else 1.0)


def molecule_corners_xyz(density: DensityMap, contour: float) -> np.ndarray:
    """Two corners of a box round the density above the contour, specks of noise left out."""
    values, step = _sparse(density, _SAMPLES_PER_AXIS)
    filled = _block_means((values > contour).astype(np.float32), _CELL)
    noise = np.quantile(filled, 0.25)
    cells_zyx = np.argwhere(filled >= noise + 0.3 * (filled.max() - noise))
    low, high = np.maximum(cells_zyx.min(0) - 1, 0) * _CELL, (cells_zyx.max(0) + 2) * _CELL
    above_zyx = low + np.argwhere(values[tuple(map(slice, low, high))] > contour)
    corners_zyx = [above_zyx.min(0) - 1, above_zyx.max(0) + 1] if len(above_zyx) else [low, high]
    return density.to_xyz(np.array(corners_zyx) * step)


def crop(density: DensityMap, points_xyz: np.ndarray, margin: float) -> DensityMap:
    """The part of the map within `margin` Å of the points' box; never empty, and not copied."""
    index_zyx = density.to_index_zyx(np.array([points_xyz.min(0) - margin, points_xyz.max(0) + margin]))
    last = np.subtract(density.values_zyx.shape, 1)
    low, high = np.clip([np.floor(index_zyx[0]), np.ceil(index_zyx[1])], 0, last).astype(int)
    values = density.values_zyx[tuple(map(slice, low, high + 1))]
    return DensityMap(values, density.voxel_size, tuple(density.to_xyz(low)))


def thinning_step(density: DensityMap, resolution: float, max_voxels: int) -> int:
    """Above 1 where the map is large, or finer than its resolution needs."""
    for_size = np.ceil(np.cbrt(density.values_zyx.size / max_voxels))
    return int(max(for_size, resolution / 3 / density.voxel_size))


def packed_grid(density: DensityMap, contour: float, solvent: float, step: int) -> dict[str, Any]:
    """One compressed byte for each cube of `step` voxels."""
    values = density.values_zyx
    if step > 1:
        # Averaging flattens thin density, so the level falls to enclose the same volume as before;
        # but not far, since in a noisy map some of that volume was noise.
        share_below = np.mean(_sparse(density, 64)[0] <= contour)
        values = _block_means(values, step)
        level = np.quantile(values[::2, ::2, ::2], share_below)
        contour = float(np.clip(level, solvent + 0.7 * (contour - solvent), contour))
    scaled = _SOLVENT_BYTE + (values - solvent) * ((_CONTOUR_BYTE - _SOLVENT_BYTE) / (contour - solvent))
    # Flat solvent compresses well, and the border closes surfaces that the box cuts.
    levels = np.pad(np.rint(np.clip(scaled, _SOLVENT_BYTE, 255)).astype(np.uint8), 1, constant_values=0)
    return {
        "bytes": base64.b64encode(zlib.compress(levels.tobytes(), 1)).decode(),
        "shape_xyz": levels.shape[::-1],
        "voxel_size": density.voxel_size * step,
        "origin_xyz": density.to_xyz(np.full(3, (step - 1) / 2 - step)).tolist(),
        "solvent": _SOLVENT_BYTE,
        "contour": _CONTOUR_BYTE,
    }


def _sparse(density: DensityMap, per_axis: int) -> tuple[np.ndarray, int]:
    step = int(np.ceil(np.cbrt(density.values_zyx.size) / per_axis))
    return density.values_zyx[::step, ::step, ::step], step


def _block_means(values_zyx: np.ndarray, step: int) -> np.ndarray:
    """Means of cubes of `step` voxels; the last along an axis may be smaller."""
    for _ in range(3):
        sums = values_zyx[::step].astype(np.float32)
        for offset in range(1, step):
            layers = values_zyx[offset::step]
            sums[: len(layers)] += layers
        counts = np.bincount(np.arange(len(values_zyx)) // step).astype(np.float32)
        values_zyx = (sums / counts[:, None, None]).transpose(1, 2, 0)
    return values_zyx
