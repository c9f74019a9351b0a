"""What a map holds besides its molecule and noise, and how each is found or mended.

Hot voxels and spots (beads and ice) are replaced. Any other bright object, such as a clump of beads or a
carbon edge, is only reported, since it could be the molecule. The step at a hard cut is faded out.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxfit import cores, ops
from jaxfit.maps.grids import binned, cropped, dilated, flooded, window
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION

# Hot voxels

CANDIDATE_ROWS = 2048  # of either sign; the extreme voxel of each is examined
SHARP = 0.4  # of a voxel's height; three of its six neighbours must be lower
LARGEST_CLUMP = 8  # voxels; more make a spot, which is replaced as a whole
OUTSTANDING = 1.5  # times the molecule's peaks
CLUSTER_VOLUME = 450.0  # Å³ of protein that weigh as much as a cluster of four irons and four sulphurs
HEAVY_ATOM = 20.0  # times a protein's peaks; what mercury reaches where single atoms are resolved
PASSES = 8  # each finds one voxel of either sign in a row
_IS_FACE = abs(np.indices((3, 3, 3)) - 1).sum(0).ravel() == 1  # of a voxel's cube of neighbours


def without_hot_voxels(density: DensityMap, resolution: float) -> tuple[DensityMap, np.ndarray]:
    """The map with each such voxel set to the median of its neighbours, and their places, shape (n, 3)."""
    values, found = density.values_zyx, [np.empty((0, 3), int)]
    for _ in range(PASSES):
        hot_zyx = _hot_voxels(values, density.voxel_size, resolution)
        if not len(hot_zyx):
            break
        values = values.copy() if values is density.values_zyx else values
        values[tuple(hot_zyx.T)] = np.median(_neighbours(values, hot_zyx), axis=1)
        found.append(hot_zyx)
    mended = density if values is density.values_zyx else replace(density, values_zyx=values)
    return mended, density.to_xyz(np.unique(np.concatenate(found), axis=0))


def _hot_voxels(values: np.ndarray, voxel_size: float, resolution: float) -> np.ndarray:
    """Voxels that stand out of the molecule and the noise, and are sharper or higher than a metal site."""
    step = 1 + len(values) // 48
    rows = values[::step, ::step]
    background = np.median(rows[..., ::step].astype(float))
    index_zyx = np.concatenate(cores.each(partial(_row_maxima, values), (1, -1)))
    signed = values[tuple(index_zyx.T)] - background
    heights = abs(signed)
    around = np.sign(signed).astype(values.dtype)[:, None] * (
        _neighbours(values, index_zyx) - values.dtype.type(background)
    )
    beside = np.sort(around[:, _IS_FACE])
    sharp = (beside[:, 2] < SHARP * heights) & ((around > heights[:, None] / 2).sum(1) <= LARGEST_CLUMP)
    if not heights[~sharp].any():
        return index_zyx[:0]  # the map is nothing but points
    # Where single atoms are resolved, the highest peaks are sharp too; but there are many of them.
    peak = max(np.sort(heights[~sharp])[-10:].min(), np.sort(heights)[-CANDIDATE_ROWS // 4 :].min())

    sigma = SIGMA_PER_RESOLUTION * resolution
    metal = min(OUTSTANDING + CLUSTER_VOLUME / (2 * np.pi * sigma**2) ** 1.5, HEAVY_ATOM)
    # What a point's neighbours keep of its height, if it lies on a voxel; the grid is part of the blur.
    point_share = np.exp(-0.5 / max((sigma / voxel_size) ** 2 - 1 / 6, 1e-3))
    sharper_than_point = (beside[:, 2] < point_share / 2 * heights) & (point_share > SHARP)
    limit = peak * np.where(sharper_than_point | (signed < 0), OUTSTANDING, metal)
    if not (is_hot := sharp & (heights > limit)).any():
        return index_zyx[:0]
    # Twice the step between neighbours that one pair in a hundred exceeds is 7σ of white noise.
    steps = abs(np.diff(rows.astype(float)))
    noise_limit = 2 * np.quantile(steps[steps > 0], 0.99) if steps.any() else 0.0
    return index_zyx[is_hot & (heights > noise_limit)]


def _row_maxima(values: np.ndarray, sign: int) -> np.ndarray:
    """The indices, shape (n, 3), of the highest voxel of the rows that reach highest; or of the lowest."""
    tops = np.concatenate(cores.over_planes(lambda part: part.max(2) if sign > 0 else -part.min(2), values))
    count = min(CANDIDATE_ROWS, tops.size)
    z, y = np.unravel_index(np.argpartition(tops, -count, axis=None)[-count:], tops.shape)
    return np.stack([z, y, (sign * values[z, y]).argmax(1)], axis=1)


def _neighbours(values: np.ndarray, index_zyx: np.ndarray) -> np.ndarray:
    """The cube round each voxel, shape (voxels, 27). The box is mirrored at its faces."""
    last = np.subtract(values.shape, 1)[:, None, None]
    z, y, x = np.maximum(last - abs(last - abs(index_zyx.T[:, None] + np.arange(-1, 2)[:, None])), 0)
    flat = (z[:, None, None] * values.shape[1] + y[:, None]) * values.shape[2] + x
    return values.take(flat.reshape(27, -1)).T


# Spots

# Times the molecule's peak. Blurred to 10 Å, RNA stays under 2.5, and the largest metal clusters under 4.
BRIGHTNESS_BY_SIGNS = {3: 2.5, 2: 4.0, 1: 8.0}
LARGEST = 10  # times the molecule's volume; a speck cannot make a spot of something far larger
SMALL = 0.25  # of the molecule's volume
ROUND = 1.25  # the farthest voxel's distance over the radius of a ball of the same volume
LUMP_RADIUS = 30.0  # Å; what is larger and not round is taken for the molecule
FREE = 0.25  # of the molecule's peak; three quarters of the surface of a spot in solvent are below it
TAIL = 0.005  # of the molecule's peak; a spot ends where it falls by less from one voxel to the next
LEAST_MOLECULE = 2.0  # cubes of the resolution, above half its peak
SHELL_VOXELS = 48  # enough for a median, in a shell that is thinner than a voxel
MOST_SPOTS = 64


class Spot(NamedTuple):
    centre_xyz: np.ndarray
    radius: float  # Å, out to half its height
    brightness: float  # its height over the molecule's; negative for a dark one


class _Lump(NamedTuple):
    """The connected voxels above half the height of a peak."""

    centre_xyz: np.ndarray
    radius: float  # Å, to the farthest
    voxels: int
    height: float  # above the solvent
    surroundings: float  # the upper quartile of the density just outside its tail
    is_round: bool


def find_spots(density: DensityMap, background: float, resolution: float, blurred_to: float) -> list[Spot]:
    """Take lumps out of the blurred map, highest first, and see whether a much fainter molecule is left.

    The molecule may itself be a lump, so each number of lumps is tried, and the largest that leaves a
    credible molecule wins.
    """
    coarse = binned(density, blurred_to / 2.5)
    sigma_voxels = SIGMA_PER_RESOLUTION * np.sqrt(blurred_to**2 - resolution**2) / coarse.voxel_size
    # Some blur is needed at any resolution, against white noise.
    rest = replace(coarse, values_zyx=ops.blur(coarse.values_zyx - background, max(sigma_voxels, 0.7), xp=np))
    lumps: list[_Lump] = []
    spots: list[Spot] = []
    while len(lumps) < MOST_SPOTS and (lump := _take_lump(rest)):
        lumps.append(lump)
        peak, depth = float(rest.values_zyx.max()), -float(rest.values_zyx.min())
        if peak < 1.5 * depth:  # noise and ripples reach as far down as up; a molecule does not
            if depth < 10 * np.median(abs(rest.values_zyx)):  # nor is any dark spot left
                break
            continue
        voxels = _solid_voxels(rest.values_zyx, peak)
        is_molecule = voxels * rest.voxel_size**3 > LEAST_MOLECULE * blurred_to**3
        if is_molecule and all(_is_spot(lump, peak, voxels) for lump in lumps):
            spots = [Spot(lump.centre_xyz, lump.radius, lump.height / peak) for lump in lumps]
    return spots


def _solid_voxels(values_zyx: np.ndarray, peak: float) -> int:
    """The size of what hangs together with the peak. Ripples and scraps are thin, and noise is in pieces."""
    joined = flooded(values_zyx == peak, values_zyx > peak / 3) & (values_zyx > peak / 2)
    return int((ops.blur(joined.astype(np.float32), 1.0, xp=np) > 0.5).sum())


def _is_spot(lump: _Lump, peak: float, molecule_voxels: int) -> bool:
    """A spot is round, small and free in the solvent. The brighter it is, the fewer of these it needs."""
    is_small = lump.voxels < SMALL * molecule_voxels
    if not (lump.is_round or is_small) or lump.voxels > LARGEST * molecule_voxels:
        return False
    signs = sum([lump.is_round, is_small, lump.surroundings < FREE * peak])
    return abs(lump.height) > BRIGHTNESS_BY_SIGNS[signs] * peak


def _take_lump(rest: DensityMap) -> _Lump | None:
    """Describe the highest or deepest peak and set it to zero in place, unless it is a sprawling thing."""
    values = rest.values_zyx
    top_zyx = np.array(np.unravel_index(abs(values).argmax(), values.shape))
    height = float(values[tuple(top_zyx)])
    if height == 0:
        return None
    reach = 2 * LUMP_RADIUS
    while True:
        box = window(rest, rest.to_xyz(top_zyx) + np.array([[-reach], [reach]]))
        first_zyx = np.array([side.start for side in box])
        part = values[box] / height
        index_zyx = np.argwhere(flooded(part == 1, part > 0.5)) + first_zyx
        centre_zyx = index_zyx.mean(0)
        radius_voxels = float(np.linalg.norm(index_zyx - centre_zyx, axis=1).max())
        is_round = radius_voxels < ROUND * (len(index_zyx) * 3 / (4 * np.pi)) ** (1 / 3) + 0.5
        radius = (radius_voxels + 0.5) * rest.voxel_size
        if not is_round and radius > LUMP_RADIUS:
            return None
        if 2 * radius < reach:
            break
        reach *= 2  # the window may have cut it
    centre_xyz = rest.to_xyz(centre_zyx)
    ball = _ball(rest, centre_xyz, radius, np.sign(height), TAIL * abs(height) / 100)
    values[ball.box][ball.inside] = 0
    surroundings = float(np.quantile(ball.rim, 0.75))
    return _Lump(centre_xyz, radius, len(index_zyx), height, surroundings, bool(is_round))


def without_spots(density: DensityMap, spots: list[Spot], background: float) -> DensityMap:
    """A copy in which each spot has the median density of its surroundings.

    Its tail, which may reach into the molecule, is subtracted instead, shell by shell.
    """
    mended = replace(density, values_zyx=density.values_zyx.copy())
    for spot in spots:
        sign = np.sign(spot.brightness)
        near = cropped(mended, spot.centre_xyz + np.array([[-1], [1]]) * spot.radius)
        heights = sign * (near.values_zyx - background)
        weights = np.maximum(heights - heights.max() / 2, 0)
        if not weights.any():  # it went with a neighbour
            continue
        centre_xyz = near.to_xyz(np.average(np.argwhere(weights), 0, weights[weights > 0]))
        peak = float(heights.max()) / abs(spot.brightness)
        ball = _ball(mended, centre_xyz, spot.radius, sign, TAIL * peak)
        values, level = mended.values_zyx[ball.box], np.median(ball.rim)
        old, distances = values[ball.inside], ball.distances[ball.inside]
        excess = _radial_median(old, distances) - level
        is_tail = (distances > spot.radius) & (abs(excess) < peak / 2)
        values[ball.inside] = np.where(is_tail, old - excess, level)
    return mended


def _radial_median(values: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """For each voxel, the median of those at about its distance."""
    shells = np.array_split(np.argsort(distances), 1 + len(values) // SHELL_VOXELS)
    medians = [(distances[shell].mean(), np.median(values[shell])) for shell in shells]
    return np.interp(distances, *np.transpose(medians))


class _Ball(NamedTuple):
    box: tuple[slice, ...]
    distances: np.ndarray  # Å from the centre, over the box
    inside: np.ndarray  # boolean, over the box
    rim: np.ndarray  # the values just outside


def _ball(
    density: DensityMap, centre_xyz: np.ndarray, radius: float, sign: float, least_fall: float
) -> _Ball:
    """The ball at whose surface the median of a shell of voxels stops falling, from `radius` Å outward."""
    farthest = 3 * radius + 2 * density.voxel_size  # there a Gaussian is down to a five-hundredth
    box = window(density, centre_xyz + np.array([[-1], [1]]) * (farthest + density.voxel_size))
    values = density.values_zyx[box]
    z, y, x = (axis - at for axis, at in zip(np.ogrid[box], density.to_index_zyx(centre_xyz), strict=True))
    distances = np.sqrt(z**2 + y**2 + x**2) * density.voxel_size
    level, end, rim = np.inf, radius, values.ravel()
    for start in np.arange(radius, farthest, density.voxel_size):
        shell = values[(distances > start) & (distances <= start + density.voxel_size)]
        if not shell.size or level - (level := sign * np.median(shell)) < least_fall:
            break
        end, rim = start, shell
    return _Ball(box, distances, distances <= end, rim)


# Other bright objects

BRIGHTER = 3.0  # no part of a blurred molecule outshines the rest by this much, not even RNA
CLEAR_OF_NOISE = 3.0  # times the deepest hollow, which is as deep as noise and ripples are high
LEAST_SIZE = 0.25  # of the bright object's volume; a smaller thing may be a scrap of a neighbouring particle


class BrightObject(NamedTuple):
    bright_xyz: np.ndarray
    faint_xyz: np.ndarray
    ratio: float  # of their heights


def find_bright_object(density: DensityMap, background: float, blurred_to: float) -> BrightObject | None:
    """The highest object and a separate one, if that is far fainter and yet of a like size."""
    coarse = binned(density, blurred_to / 2.5)
    heights = ops.blur(coarse.values_zyx - background, 1.0, xp=np)
    top = heights.max()
    bright = heights > top / BRIGHTER
    rest = np.where(dilated(bright, 3), 0, heights)
    peak = rest.max()
    if peak <= max(0, -CLEAR_OF_NOISE * rest.min()):
        return None
    faint = flooded(rest > 0.75 * peak, heights > peak / 2)
    if (faint & bright).any() or faint.sum() < LEAST_SIZE * np.count_nonzero(heights > top / 2):
        return None
    bright_xyz, faint_xyz = (coarse.to_xyz(np.argwhere(part).mean(0)) for part in (bright, faint))
    return BrightObject(bright_xyz, faint_xyz, float(top / peak))


# Hard cuts

FLAT_SHARE = 0.05  # of all voxels, at exactly one value
HARD_STEP = 0.25  # at the cut, relative to the RMS of the density that is left
THRESHOLDED = 0.4  # the lowest density that is left, relative to the step
CARRY = 0.25  # resolution lengths over which the density at the cut is carried outward


def continue_past_cut(density: DensityMap, resolution: float) -> DensityMap:
    """The map with the density at any hard cut faded out smoothly; if it has none, the map itself.

    The step at a hard mask is not structure, yet under the Laplacian it is the strongest feature of the map.
    """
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

    values = density.values_zyx
    cut = values == flat
    rim = dilated(cut, 1) & ~cut
    sigma = CARRY * resolution / density.voxel_size
    nearness = ops.blur(rim.astype(np.float32), sigma, xp=np)
    least_nearness = 0.3 * nearness[rim].mean()
    carried = ops.blur(np.subtract(values, flat, out=np.zeros_like(values), where=rim), sigma, xp=np)
    # A weighted mean of the rim where that is near, and a fade to the flat level beyond.
    carried /= np.maximum(nearness, least_nearness, out=nearness)
    carried += flat
    np.copyto(carried, values, where=~cut)
    return replace(density, values_zyx=carried)
