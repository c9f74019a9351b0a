"""Single voxels, and clumps of a few, that are far too high or too low to be density."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION
from jaxfit.parallel import cores

CANDIDATE_ROWS = 2048  # of either sign; the extreme voxel of each is examined
SHARP = 0.4  # of a voxel's height; three of its six neighbours must be lower
LARGEST_CLUMP = 8  # voxels; more make a spot, which is replaced as a whole
OUTSTANDING = 1.5  # times the molecule's peaks
CLUSTER_VOLUME = 450.0  # Å³ of protein that weigh as much as a cluster of four irons and four sulphurs
HEAVY_ATOM = 20.0  # times a protein's peaks; what mercury reaches where single atoms are resolved
PASSES = 8  # each finds one voxel of either sign in a row
_FACES_ZYX = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
_CUBE_ZYX = np.argwhere(np.ones((3, 3, 3))) - 1


def without_hot_voxels(density: DensityMap, resolution: float) -> tuple[DensityMap, np.ndarray]:
    """The map with each such voxel set to the median of its neighbours, and their places, shape (n, 3)."""
    values, found = density.values_zyx, [np.empty((0, 3), int)]
    for _ in range(PASSES):
        hot_zyx = _find(values, density.voxel_size, resolution)
        if not len(hot_zyx):
            break
        values = values.copy() if values is density.values_zyx else values
        values[tuple(hot_zyx.T)] = np.median(_neighbours(values, hot_zyx, _CUBE_ZYX), axis=1)
        found.append(hot_zyx)
    mended = density if values is density.values_zyx else replace(density, values_zyx=values)
    return mended, density.to_xyz(np.unique(np.concatenate(found), axis=0))


def _find(values: np.ndarray, voxel_size: float, resolution: float) -> np.ndarray:
    """Voxels that stand out of the molecule and the noise, and are sharper or higher than a metal site."""
    step = 1 + len(values) // 48
    rows = values[::step, ::step].astype(float)
    background = np.median(rows[..., ::step])
    index_zyx = np.concatenate([_row_maxima(values, sign) for sign in (1, -1)])
    signed = values[tuple(index_zyx.T)] - background
    heights = abs(signed)
    beside = np.sort(np.sign(signed)[:, None] * (_neighbours(values, index_zyx, _FACES_ZYX) - background))
    around = np.sign(signed)[:, None] * (_neighbours(values, index_zyx, _CUBE_ZYX) - background)
    sharp = (beside[:, 2] < SHARP * heights) & ((around > heights[:, None] / 2).sum(1) <= LARGEST_CLUMP)
    if not heights[~sharp].any():
        return index_zyx[:0]  # the map is nothing but points
    # Where single atoms are resolved, the highest peaks are sharp too; but there are many of them.
    peak = max(np.sort(heights[~sharp])[-10:].min(), np.sort(heights)[-CANDIDATE_ROWS // 4 :].min())
    # Twice the step between neighbours that one pair in a hundred exceeds is 7σ of white noise.
    steps = abs(np.diff(rows))
    noise_limit = 2 * np.quantile(steps[steps > 0], 0.99) if steps.any() else 0.0

    sigma = SIGMA_PER_RESOLUTION * resolution
    metal = min(OUTSTANDING + CLUSTER_VOLUME / (2 * np.pi * sigma**2) ** 1.5, HEAVY_ATOM)
    # What a point's neighbours keep of its height, if it lies on a voxel; the grid is part of the blur.
    point_share = np.exp(-0.5 / max((sigma / voxel_size) ** 2 - 1 / 6, 1e-3))
    sharper_than_point = (beside[:, 2] < point_share / 2 * heights) & (point_share > SHARP)
    limit = peak * np.where(sharper_than_point | (signed < 0), OUTSTANDING, metal)
    return index_zyx[sharp & (heights > np.maximum(limit, noise_limit))]


def _row_maxima(values: np.ndarray, sign: int) -> np.ndarray:
    """The indices, shape (n, 3), of the highest voxel of the rows that reach highest; or of the lowest."""
    tops = sign * np.concatenate(cores.over_planes(partial(np.max if sign > 0 else np.min, axis=2), values))
    z, y = np.unravel_index(np.argsort(tops, axis=None)[-CANDIDATE_ROWS:], tops.shape)
    return np.stack([z, y, (sign * values[z, y]).argmax(1)], axis=1)


def _neighbours(values: np.ndarray, index_zyx: np.ndarray, offsets_zyx: np.ndarray) -> np.ndarray:
    """Shape (voxels, offsets). The box is mirrored at its faces, so no voxel is its own neighbour."""
    last = np.subtract(values.shape, 1)
    around = np.maximum(last - abs(last - abs(index_zyx[:, None] + offsets_zyx)), 0)
    return values[around[..., 0], around[..., 1], around[..., 2]]
