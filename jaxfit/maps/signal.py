"""Weigh each frequency of a map by the signal that it holds; and tell a map that seems to hold none.

With S the power of the signal and N that of the noise at a frequency, the map's normalised term is
E = F / sqrt(S + N), and D = sqrt(S / (S + N)) of it is signal. The likelihood of a model weighs the product
of E and the model's own term by D, to first order (em_placement's 2a / (1 − a²), with a = D σ_A). The fall of
σ_A with frequency is the blur of the template. So the map is filtered by

    gain = D · sqrt(P / (S + N)),

where P is the power of a typical protein at the map's resolution. The root undoes whatever sharpening or
blur the map was given, and D takes out what is noise. From the map alone, N is the solvent's power and all
of these are averages over shells. From half maps A and B, N / (S + N) is |A − B|² / |A + B|², and all are
averaged locally in Fourier space, so the gain depends on direction too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from jaxfit import cores, ops
from jaxfit.maps.filters import regrid, resample
from jaxfit.ops.arrays import by_slabs, fft_size
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION, sigma_between
from jaxfit.ops.spectra import frequencies, from_spectrum, spectrum

# Frequencies are counted in cycles per resolution length, unless their names say otherwise.
SHELL_WIDTH = 0.1
FIRST_SHELL = 3  # nearer the origin, the outline of the envelope leaks into every estimate
LAST_EQUALISED_SHELL = 8  # further out a map is cut off on purpose, which must not be undone
SHAPE_CYCLES_PER_A = 0.08  # below this the spectrum is that of the molecule's shape, and no shape is typical
WILSON_CYCLES_PER_A = 0.11  # above this a protein's spectrum is flat; below, it rises about as the cube
LEAST_SIGNAL = 1e-3  # of the power; so that a map of pure noise is still a map
LEAST_SOLVENT = 0.05  # of the molecule's volume; in less, the noise is not measured
DIRECTION_SIGMA = 0.1  # of the local average; a cone of missing views is several times as wide
LEAST_TERMS = 500  # independent ones in that average, which a small molecule has only in a wider one


def weigh_by_signal(
    density: DensityMap,
    envelope: DensityMap,
    resolution: float,
    half_maps: Sequence[DensityMap] = (),
    mask: DensityMap | None = None,
) -> DensityMap:
    """The map, whose solvent must be 0, through the gain. Its half maps are on the same grid.

    The grid must have at most four voxels to the resolution, or P is too small for single precision.
    """
    border = int(2 * resolution / density.voxel_size)  # so that the filter does not wrap round
    shape = [fft_size(size + 2 * border) for size in density.values_zyx.shape]
    space = _FourierSpace(shape, resolution, density.voxel_size)
    near = regrid(replace(envelope, values_zyx=ops.blur(envelope.values_zyx, 1.5, xp=np)), density)
    allowed = 1 if mask is None else regrid(mask, density)
    molecule = allowed * np.clip(3 * near, 0, 1)

    total = space.power(density.values_zyx, molecule)
    total_by_shell = space.shell_means(total)
    if half_maps:
        # They give only the share of noise, since the map itself may have been sharpened or filtered since.
        a, b = (half.values_zyx - np.average(half.values_zyx, weights=molecule) for half in half_maps)
        both, noise = cores.each(partial(space.power, window_zyx=molecule), (a + b, a - b))
        level, volume = space.shell_means(both), molecule.sum() * density.voxel_size**3
        pairs = (noise, level), (both, level), (total, total_by_shell)
        noise, both, total = cores.each(lambda pair: space.local_means(*pair, volume), pairs)
        gain = np.sqrt(np.clip(1 - noise / both, LEAST_SIGNAL, 1) / total)
    elif (solvent := allowed * np.clip(1 - 10 * near, 0, 1)).sum() > LEAST_SOLVENT * molecule.sum():
        noise_shares = space.shell_means(space.power(density.values_zyx, solvent)) / total_by_shell
        noise_shares[:FIRST_SHELL] = np.minimum(noise_shares[:FIRST_SHELL], noise_shares[FIRST_SHELL])
        gain = space.spread(np.sqrt(np.clip(1 - noise_shares, LEAST_SIGNAL, 1)))
    else:
        gain = 1

    widths = [(border, full - size - border) for full, size in zip(shape, molecule.shape, strict=True)]
    terms = spectrum(np.pad(density.values_zyx, widths, mode="symmetric"), shape)
    terms *= gain * space.spread(_equaliser(total_by_shell, resolution))
    inner = tuple(slice(border, border + size) for size in molecule.shape)
    return replace(density, values_zyx=from_spectrum(terms, shape)[inner].astype(np.float32))


def _equaliser(total_by_shell: np.ndarray, resolution: float) -> np.ndarray:
    """sqrt(P / (S + N)) in the shells where it can be trusted, and constant on either side of them."""
    first = min(max(FIRST_SHELL, round(SHAPE_CYCLES_PER_A * resolution / SHELL_WIDTH)), LAST_EQUALISED_SHELL)
    shells = np.clip(np.arange(len(total_by_shell)), first, LAST_EQUALISED_SHELL)
    return np.sqrt(total_by_shell[first] / total_by_shell[shells])


class _FourierSpace:
    """The terms of a real transform of one shape. All cores work on them, a few planes each."""

    def __init__(self, shape_zyx: Sequence[int], resolution: float, voxel_size: float) -> None:
        self.shape_zyx, self.resolution, self.voxel_size = shape_zyx, resolution, voxel_size
        self.cycles = np.empty((*shape_zyx[:2], shape_zyx[2] // 2 + 1), np.float32)
        self.cycles = self._of_planes(lambda own: frequencies(np, shape_zyx, own) * (resolution / voxel_size))
        self.protein_power = self._of_planes(self._protein_power)

    def _of_planes(self, terms: Callable[[slice], np.ndarray]) -> np.ndarray:
        return by_slabs(terms, self.cycles, self.cycles.shape)

    def _protein_power(self, planes: slice) -> np.ndarray:
        """P, but for a constant factor."""
        cycles = self.cycles[planes]
        ratios = np.float32(WILSON_CYCLES_PER_A * self.resolution) / np.maximum(cycles, SHELL_WIDTH / 2)
        return np.exp(np.float32(-4 * (np.pi * SIGMA_PER_RESOLUTION) ** 2) * cycles**2) * (1 + ratios**3)

    def power(self, values_zyx: np.ndarray, window_zyx: np.ndarray) -> np.ndarray:
        """The power for each voxel of the window, over P. It is double, since a map may have any scale."""
        terms, power = spectrum(values_zyx * window_zyx, self.shape_zyx), np.empty(self.cycles.shape)
        voxels = max(float(np.vdot(window_zyx, window_zyx)), 1)

        def fill(planes: slice) -> None:
            power[planes] = abs(terms[planes]).astype(float) ** 2 / (voxels * self.protein_power[planes])

        cores.for_slabs(fill, len(terms), terms[0].size)
        return power

    def shell_means(self, terms: np.ndarray) -> np.ndarray:
        count = max(round(float(self.cycles.max()) / SHELL_WIDTH), LAST_EQUALISED_SHELL) + 1

        def of_planes(planes: slice) -> list[np.ndarray]:
            shells = np.rint(self.cycles[planes].ravel() / SHELL_WIDTH).astype(np.intp)
            return [np.bincount(shells, x, count + 1)[:count] for x in (terms[planes].ravel(), None)]

        sums, counts = np.sum(cores.for_slabs(of_planes, len(terms), terms[0].size), axis=0)
        filled = np.flatnonzero(counts)  # in a small box some shells hold no term
        return np.interp(np.arange(count), filled, sums[filled] / counts[filled]) + np.finfo(float).tiny

    def spread(self, by_shell: np.ndarray) -> np.ndarray:
        return self._of_planes(partial(self._between_shells, by_shell))

    def _between_shells(self, by_shell: np.ndarray, planes: slice) -> np.ndarray:
        return np.interp(self.cycles[planes], SHELL_WIDTH * np.arange(len(by_shell)), by_shell)

    def local_means(self, terms: np.ndarray, by_shell: np.ndarray, volume: float) -> np.ndarray:
        """A Gaussian blur of the terms, which is a Gaussian window on their transform.

        They are taken relative to a level by shell, since an average over a steep fall would be all of its
        upper end. The terms of a molecule of `volume` Å³ are independent only 1 / ∛volume apart.
        """
        sigma = max(DIRECTION_SIGMA, self.resolution * np.cbrt(LEAST_TERMS / volume) / np.sqrt(4 * np.pi))
        relative = self._of_planes(lambda planes: terms[planes] / self._between_shells(by_shell, planes))
        lags = from_spectrum(relative, self.shape_zyx)
        lengths = (np.fft.fftfreq(size, self.resolution / self.voxel_size / size) for size in self.shape_zyx)
        windows = (np.exp(-2 * (np.pi * sigma * along) ** 2) for along in lengths)
        # Subnormal numbers make the arithmetic crawl.
        z, y, x = (np.where(window < 1e-7, 0, window).astype(np.float32) for window in windows)
        lags *= z[:, None, None]
        lags *= y[:, None] * x
        return np.maximum(spectrum(lags, self.shape_zyx).real, 1e-6)


FEWEST_LENGTHS = 3  # of a resolution along the box's side, for the skewness there to be measured
OCTAVE_SIGMA = 2.0  # voxels; less its blur by this, a map with three voxels to its resolution keeps an octave
SKEWED_SIGMAS = 4.5  # noise in a round mask varies by a third more than the formula has it
SURE_SKEWNESS = 0.05  # a standard error; a map that is too small to reach it is too small to be called noise


def looks_like_noise(density: DensityMap, resolution: float) -> bool:
    """Whether the values are as symmetric about their mean as those of noise, in every octave of detail.

    A molecule skews them towards high density, even where it fills the box. For N voxels of Gaussian noise
    with the autocorrelation ρ, the skewness has the variance 6 Σ ρ³ / N (Lomnicki 1961).
    """
    lengths, error = min(density.values_zyx.shape) * density.voxel_size / resolution, np.inf
    for blurred_to in resolution * 2.0 ** np.arange(np.log2(lengths / FEWEST_LENGTHS))[::-1]:
        voxel_size, sigma = max(density.voxel_size, blurred_to / 3), sigma_between(resolution, blurred_to)
        band = resample(density, voxel_size, sigma=sigma).values_zyx
        band = band - band.mean()
        band -= ops.blur(band, OCTAVE_SIGMA, xp=np)
        band = (band - band.mean()) / (band.std() or 1)
        autocorrelation = from_spectrum(abs(spectrum(band, band.shape)) ** 2, band.shape) / band.size**0.5
        error = np.sqrt(6 * np.mean(autocorrelation**2 * autocorrelation))
        if not abs(np.mean(band**2 * band)) < SKEWED_SIGMAS * error:
            return False
    return bool(error < SURE_SKEWNESS)
