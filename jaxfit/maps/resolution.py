"""Maps compared shell by shell, and the resolution that follows from the map alone or from half maps."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxfit import cores, ops
from jaxfit.keeping import kept
from jaxfit.maps.envelope import make_target
from jaxfit.maps.filters import regrid, regridding_matrices, resample
from jaxfit.maps.grids import cropped, dilated
from jaxfit.maps.target import Target
from jaxfit.ops.arrays import fft_size
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION, blurring_matrix, transform_axes
from jaxfit.ops.spectra import ShellSums, shell_sums, spectrum

# Decades of power that the Gaussian of a simulated map takes away at the frequency 1/R: 1.43.
GAUSSIAN_DROP = float((2 * np.pi * SIGMA_PER_RESOLUTION) ** 2 / np.log(10))
CLIFF_WIDTH = 1.15  # the ratio of frequencies across the edge of a low-pass filter
CLIFF_DROP = 0.8  # decades lost across it, beyond what the slope before it explains

# log₁₀ of a protein's power per Da, |Σ m exp(2πi f·x)|² / Σ m, at these lengths 1/f in Å. It is the median
# of fifteen structures of 19 to 780 kDa, most of which lie within 0.2 of it: Porod's law of the surface down
# to 20 Å, the packing of helices at 10 Å, and of strands at 4.7 Å.
_LENGTHS = np.array([3.2, 3.9, 4.5, 5.0, 5.6, 6.5, 7.7, 9.3, 11.5, 15.0, 20.0, 27.0, 40.0, 60.0, 100.0])
_LOG_POWERS = np.array(
    [1.13, 1.25, 1.34, 1.32, 1.18, 1.14, 1.24, 1.47, 1.67, 1.76, 1.91, 2.36, 2.92, 3.42, 4.08]
)
LONGEST_LENGTH = float(_LENGTHS[-1])  # Å; beyond it the power depends on the molecule's size


def protein_power(frequencies: np.ndarray) -> np.ndarray:
    """The power per Da of a typical protein that is not blurred at all, at frequencies in 1/Å."""
    return 10 ** np.interp(-np.log(frequencies), np.log(_LENGTHS), _LOG_POWERS)


def smoothed(curve: np.ndarray) -> np.ndarray:
    """Each shell averaged with its two neighbours, at half their weight."""
    return np.convolve(np.pad(curve, 1, mode="edge"), [0.25, 0.5, 0.25], "valid")


def crossing(frequencies: np.ndarray, curve: np.ndarray, level: float) -> float:
    """The frequency at which the curve falls below the level for two shells running; or else the last."""
    below = curve < level
    lasting = np.flatnonzero(below & np.append(below[1:], True))
    if not len(lasting) or lasting[0] == 0:
        return float(frequencies[0 if len(lasting) else -1])
    pair = [lasting[0], lasting[0] - 1]
    return float(np.interp(level, curve[pair], frequencies[pair]))


def falloff_frequency(frequencies: np.ndarray, gains: np.ndarray) -> float:
    """Where a map's power, as a multiple `gains` of an unblurred molecule's, has fallen as at 1/R.

    That is `GAUSSIAN_DROP` below the highest gain at any lower frequency, which serves Gaussian blurs and
    sharpened maps alike. An unsharpened map falls that far too soon; if the edge of its low-pass filter
    follows within an octave, that edge is the answer.

    Args:
        frequencies: Ascending, in 1/Å, shape (shells,).
        gains: Of the same shape, on any scale.
    """
    logs = smoothed(np.log10(np.maximum(gains, 1e-12 * gains.max() + np.finfo(float).tiny)))
    fallen = crossing(frequencies, logs - np.maximum.accumulate(logs), -GAUSSIAN_DROP)
    before, here, after = (
        np.interp(frequencies * CLIFF_WIDTH**step, frequencies, logs) for step in (-1, 0, 1)
    )
    # A Gaussian loses CLIFF_WIDTH² times as much in each such step as in the last.
    excess = (here - after) - CLIFF_WIDTH**2 * np.maximum(before - here, 0)
    cliffs = np.flatnonzero((frequencies > fallen) & (frequencies < 2 * fallen) & (excess > CLIFF_DROP))
    return float(frequencies[cliffs[0]] * CLIFF_WIDTH**0.5) if len(cliffs) else fallen


class Shells(NamedTuple):
    """Means over shells of equal width, from the origin to Nyquist's limit, for two volumes A and B."""

    frequencies: np.ndarray  # 1/Å, at the middle of each shell
    counts: np.ndarray  # of Fourier terms
    power_a: np.ndarray  # |A|²
    power_b: np.ndarray  # |B|²
    cross: np.ndarray  # Re A B*

    @property
    def correlations(self) -> np.ndarray:
        """The Fourier shell correlation."""
        return self.cross / np.sqrt(self.power_a * self.power_b + np.finfo(float).tiny)


def compare_shells(a_zyx: np.ndarray, b_zyx: np.ndarray, voxel_size: float) -> Shells:
    """Shells are one Fourier pixel of the box's shortest side wide, so none is empty."""
    shape = [fft_size(size) for size in a_zyx.shape]
    a, b = cores.each(partial(spectrum, shape_zyx=shape), (a_zyx, b_zyx))

    def of_planes(planes: slice) -> ShellSums:
        return shell_sums(a[planes].astype(complex), b[planes].astype(complex), shape, planes)

    counts, *sums = np.sum(cores.for_slabs(of_planes, len(a), a[0].size), axis=0)
    middles = np.arange(len(counts)) / (min(shape) * voxel_size)
    return Shells(middles, counts, *(one * math.prod(shape) / counts for one in sums))


HALF_MAP_FSC = 0.143  # Rosenthal and Henderson's criterion
LEAST_SIGNAL = 1 / 3  # 0.143 again, as the signal's power over the noise's
SIDE_VOXELS = 80  # of the cube whose spectrum is taken, which bounds the time
ZOOM = 2.5  # by which that cube shrinks while the map has more detail than it holds
TAPER_VOXELS = 6  # at the faces of a box, which would otherwise leak power to every frequency
SOLVENT_GAPS_VOXELS = (4, 2, 1)  # of the envelope's grid, between it and what counts as solvent
LEAST_SOLVENT_SHARE = 0.02  # of the cube; from less, the noise is not measured
# Measured over stated. Unsharpened and heavily filtered maps look coarser than their FSC, and few look finer.
PLAUSIBLE_RATIOS = (1 / 1.45, 1.6)


def apparent_resolution(density: DensityMap, mask: DensityMap | None = None) -> float:
    """The resolution in Å, from the map alone."""
    return target_resolution(make_target(density, 2 * density.voxel_size, mask=mask))


def target_resolution(target: Target) -> float:
    """`apparent_resolution` for a map whose envelope is known. Its stated resolution hardly matters."""
    finest = target.density.voxel_size
    voxel_size = max(finest, finest * float(np.ptp(target.box_zyx, axis=0).max()) / SIDE_VOXELS)
    box_zyx = target.box_zyx
    while True:
        resolution = _from_spectrum(target, voxel_size, box_zyx)
        # A coarser grid filters out what is finer than 2.5 of its voxels, and that edge is not the map's.
        if voxel_size == finest or resolution > 4 * voxel_size:
            return max(resolution, 2 * finest)
        voxel_size = max(finest, voxel_size / ZOOM)
        middle_zyx = np.rint(target.density.to_index_zyx(_thickest_xyz(target))).astype(int)
        half = int(SIDE_VOXELS / 2 * voxel_size / finest)
        box_zyx = np.clip([middle_zyx - half, middle_zyx + half - 1], *target.box_zyx)


def _thickest_xyz(target: Target) -> np.ndarray:
    """Where the envelope is fullest. The centre would not do, since a capsid is empty there."""
    envelope = target.envelope
    fullness = ops.blur(envelope.values_zyx, 6.0, xp=np)
    return envelope.to_xyz(np.array(np.unravel_index(fullness.argmax(), fullness.shape)))


def _from_spectrum(target: Target, voxel_size: float, box_zyx: np.ndarray) -> float:
    """With the power P of the molecule, N of solvent and P₀ of any protein, the gain is (P − N) / P₀."""
    density = resample(target.repaired or target.density, voxel_size, box_zyx=box_zyx)
    values = density.values_zyx - np.float32(target.solvent)
    molecule, solvent = _soft_envelope(target, density) * _taper(density), _soft_solvent(target, density)
    shells = compare_shells(_in_cube(values * molecule), _in_cube(values * solvent), voxel_size)
    used = shells.frequencies >= min(max(1 / LONGEST_LENGTH, shells.frequencies[1]), shells.frequencies[-2])
    frequencies, power = shells.frequencies[used], shells.power_a[used] + np.finfo(float).tiny
    noise = smoothed(shells.power_b[used]) * np.sum(molecule**2) / max(np.sum(solvent**2), 1)
    # What falls as steeply as the molecule is its fringe, or was blurred with it. Only a floor hides it.
    noise = np.minimum(noise, np.interp(1.5 * frequencies, frequencies, noise))
    noise_shares = smoothed(noise / power)
    if noise_shares.min() > LEAST_SIGNAL:  # that is no solvent, but more of the molecule
        return 1 / falloff_frequency(frequencies, power / protein_power(frequencies))
    signal = np.maximum(power - noise, 0.1 * power)  # a smaller difference is within the error of either
    fallen = falloff_frequency(frequencies, signal / protein_power(frequencies))
    best = noise_shares.argmin()
    drowned = crossing(frequencies[best:], -noise_shares[best:], -1 / (1 + LEAST_SIGNAL))
    return 1 / min(fallen, drowned)


def half_map_resolution(half_a: DensityMap, half_b: DensityMap, target: Target) -> float:
    """Where the FSC of two half maps on the target's grid falls to 0.143, under its softened envelope."""
    halves = [resample(half, half.voxel_size, box_zyx=target.box_zyx) for half in (half_a, half_b)]
    weights = _soft_envelope(target, halves[0]) * _taper(halves[0])
    a, b = (_in_cube(_centred(half.values_zyx, weights)) for half in halves)
    shells = compare_shells(a, b, half_a.voxel_size)
    return 1 / crossing(shells.frequencies[1:], shells.correlations[1:], HALF_MAP_FSC)


def contradiction(stated: float, measured: float) -> bool:
    """Whether two resolutions differ by more than the measurement can explain."""
    return not PLAUSIBLE_RATIOS[0] <= measured / stated <= PLAUSIBLE_RATIOS[1]


def _soft_envelope(target: Target, like: DensityMap) -> np.ndarray:
    """1 on the molecule, falling to 0 over about 10 Å or one resolution length."""
    return _softened(_widened_envelope(target, 2), like)


def _soft_solvent(target: Target, like: DensityMap) -> np.ndarray:
    """Weights for the noise: as far from the molecule as the box allows, in the mask, and not in padding."""
    step = max(1, int(like.voxel_size / target.density.voxel_size)) * 2
    sample = target.density.values_zyx[::step, ::step, ::step]
    thin = DensityMap(sample, step * target.density.voxel_size, target.density.origin_xyz)
    thin = cropped(thin, like.to_xyz(np.array([(0, 0, 0), like.values_zyx.shape])))
    varies = dilated(thin.values_zyx, 1) > -dilated(-thin.values_zyx, 1)
    usable = _softened(_blurred(thin, ~dilated(~varies, 1)), like) * _taper(like)
    if target.mask is not None:
        usable *= ops.blur(regrid(target.mask, like), 1.5, xp=np) ** 2
    for steps in SOLVENT_GAPS_VOXELS:
        weights = usable * (1 - _softened(_widened_envelope(target, steps), like))
        if np.mean(weights**2) > LEAST_SOLVENT_SHARE:
            return weights
    return np.zeros_like(usable)


def _widened_envelope(target: Target, steps: int) -> DensityMap:
    envelope = target.envelope
    return kept(
        envelope, ("widened", steps), lambda: _blurred(envelope, dilated(envelope.values_zyx > 0, steps))
    )


def _blurred(grid: DensityMap, region_zyx: np.ndarray) -> DensityMap:
    return replace(grid, values_zyx=ops.blur(region_zyx.astype(np.float32), 1.0, xp=np))


def _softened(region: DensityMap, like: DensityMap) -> np.ndarray:
    """On the other grid, and blurred by one of its voxels."""
    matrices = regridding_matrices(region, like)
    return transform_axes(region.values_zyx, [blurring_matrix(np, len(one), 1.0) @ one for one in matrices])


def _taper(density: DensityMap) -> np.ndarray:
    def along(size: int) -> np.ndarray:
        depth = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5
        return np.sin(np.pi / 2 * np.minimum(depth / min(TAPER_VOXELS, size / 4), 1)).astype(np.float32) ** 2

    z, y, x = map(along, density.values_zyx.shape)
    return z[:, None, None] * y[:, None] * x


def _centred(values_zyx: np.ndarray, weights_zyx: np.ndarray) -> np.ndarray:
    """An offset would add the mask's own spectrum, which both halves share."""
    return (values_zyx - np.float32(np.average(values_zyx, weights=1.001 - weights_zyx))) * weights_zyx


def _in_cube(values_zyx: np.ndarray) -> np.ndarray:
    """Padded towards a cube, since the shortest side sets the width of the shells."""
    side = min(max(*values_zyx.shape, 32), SIDE_VOXELS)
    return np.pad(values_zyx, [(0, max(side - size, 0)) for size in values_zyx.shape])
