"""What a tomogram does to a particle, and the noise that it adds.

A tomogram holds H(k) ρ̂(k) + noise, where ρ̂ is the transform of the specimen and H is that of `Imaging`: the
missing wedge, the CTF and the damage done by the dose. `measure_noise` finds the noise's power P(k).
Frequencies are arrays (3, ...) of k_z, k_y and k_x.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import cores, ops
from jaxfit.errors import InputError
from jaxfit.ops.arrays import XpArray
from jaxfit.ops.density_map import DensityMap

SPHERICAL_ABERRATION, AMPLITUDE_CONTRAST = 2.7e7, 0.08  # Å, and a share; alike in all cryo-microscopes
USUAL_DEFOCUS_UM = 3.0  # if none is given, the CTF rises as it would at this one, and then stays level
MOST_BLOCKS = 256  # they give the power at each frequency to a few per cent
QUIET_SHARE = 0.8  # of the blocks; the others may hold gold, carbon or ice
WEAKEST_POWER = 1e-6  # of the strongest; below it there is only rounding, which must not be amplified
LOW_PASS_FROM = 0.15  # cycles per voxel; beyond it only a filter makes the power fall, and not the specimen
FILTERED_AWAY = 1e-3  # a share of the power; what a low-pass leaves below it is lost in the window's leakage
CLEARLY_EMPTIER = 0.5  # the ratio of powers at which another wedge is believed rather than the stated one


@dataclass(frozen=True)
class Imaging:
    """How a tilt series was taken, and how its tomogram lies.

    Attributes:
        tilts_deg: In rising order. Two are the ends of a range.
        defocus_um: Positive for underfocus, or None if unknown.
        voltage_kv: Of the microscope.
        doses: For each tilt, the electrons per Å² that the specimen had taken by then; or None.
        phase_flipped: Whether the reconstruction corrected the signs of the CTF.
        axes: Which of the array's axes z, y and x is along the beam, is the tilt axis, and is across both.
    """

    tilts_deg: tuple[float, ...]
    defocus_um: float | None = None
    voltage_kv: float = 300.0
    doses: tuple[float, ...] | None = None
    phase_flipped: bool = True
    axes: tuple[int, ...] = (0, 1, 2)

    def tilt_of(self, frequencies_zyx: np.ndarray) -> np.ndarray:
        """In degrees, the tilt whose image holds each frequency."""
        beam, _, across = frequencies_zyx[list(self.axes)]
        return np.degrees(np.arctan2(np.where(across < 0, -beam, beam), abs(across)))

    def is_sampled(self, frequencies_zyx: np.ndarray) -> np.ndarray:
        """False in the missing wedge. Each image stands for half a step to either side."""
        tilts, first, last = self.tilt_of(frequencies_zyx), self.tilts_deg[0], self.tilts_deg[-1]
        half_step = (last - first) / (len(self.tilts_deg) - 1) / 2 if len(self.tilts_deg) > 2 else 0
        return (first - half_step <= tilts) & (tilts <= last + half_step)

    def transfer(self, frequencies_zyx: np.ndarray) -> np.ndarray:
        """H, at frequencies in 1/Å."""
        squared, volts = (frequencies_zyx**2).sum(0), 1e3 * self.voltage_kv
        wavelength = 12.2643 / np.sqrt(volts * (1 + 0.97848e-6 * volts))  # Å, of relativistic electrons
        defocus = 1e4 * (USUAL_DEFOCUS_UM if self.defocus_um is None else self.defocus_um)
        phase = np.pi * wavelength * squared * (defocus - SPHERICAL_ABERRATION * wavelength**2 * squared / 2)
        phase += np.arcsin(AMPLITUDE_CONTRAST)
        ctf = np.sin(np.minimum(phase, np.pi / 2) if self.defocus_um is None else phase)
        transfer = self.is_sampled(frequencies_zyx) * (abs(ctf) if self.phase_flipped else ctf)
        if self.doses is None:
            return transfer
        # The critical exposure of Grant and Grigorieff (eLife, 2015).
        critical = 0.245 * np.maximum(squared, 1e-12) ** (-1.665 / 2) + 2.81
        doses = np.interp(self.tilt_of(frequencies_zyx), self.tilts_deg, self.doses)
        return transfer * np.exp(-doses / (2 * critical))

    def reversed(self) -> "Imaging":
        """With the other sign of the tilts. Programs differ in it."""
        tilts_deg = tuple(-tilt for tilt in self.tilts_deg[::-1])
        return replace(self, tilts_deg=tilts_deg, doses=self.doses and self.doses[::-1])


class Noise(NamedTuple):
    """What sample blocks of a tomogram show."""

    imaging: Imaging  # with the axes and the sign of the tilts that fit the tomogram
    power: np.ndarray  # P, by steps of 1 / block along the tilt axis and away from it
    low_pass: np.ndarray  # the gain of any filter in the reconstruction, by the same steps from the origin
    shell_variances: np.ndarray  # what each of those shells adds to the variance of the whitened tomogram
    wedge_power: float  # in the missing wedge, as a share of that outside it
    skewness: float  # of blobs of the particle's size; negative if they are dark

    def variance(self, shrinking: float) -> float:
        """In a typical place, once the whitened tomogram's `rfftn` is cropped to that share of its shape."""
        outer_edges = (np.arange(len(self.shell_variances)) + 0.5) / (len(self.shell_variances) - 1)
        return float(np.interp(shrinking, outer_edges, self.shell_variances.cumsum()) / shrinking**3)

    def gains(self, cycles_zyx: np.ndarray, voxel_size: float) -> np.ndarray:
        """What imaging and whitening multiply the specimen's transform by: H / √P, in cycles per voxel."""
        shells = np.linspace(0, 0.5, len(self.low_pass))
        passed = np.interp(np.linalg.norm(cycles_zyx, axis=0), shells, self.low_pass)
        power = power_at(self.power, cycles_zyx, self.imaging.axes)
        return self.imaging.transfer(cycles_zyx / voxel_size) * passed / np.sqrt(power)


def frequency_grid(xp: ModuleType, shape_zyx: Sequence[int]) -> XpArray:
    """Of each term of a volume's `rfftn`, in cycles per voxel."""
    along = xp.fft.fftfreq(shape_zyx[0]), xp.fft.fftfreq(shape_zyx[1]), xp.fft.rfftfreq(shape_zyx[2])
    return xp.stack(xp.meshgrid(*along, indexing="ij"))


def power_at(power: XpArray, frequencies_zyx: XpArray, axes: Sequence[int], xp: ModuleType = np) -> XpArray:
    """`Noise.power` at frequencies in cycles per voxel."""
    steps = xp.minimum(_about_tilt_axis(xp, frequencies_zyx, axes) * 2 * (len(power) - 1), len(power) - 1)
    return ops.interpolate(power[None], xp.stack([0 * steps[0], *steps], axis=-1), xp=xp)


def whitening(power: jax.Array, sign: int, *, shape_zyx: tuple[int, ...], axes: tuple[int, ...]) -> jax.Array:
    """± 1 / √P for the `rfftn` of a tile, and 0 for its mean and beyond Nyquist's sphere."""
    frequencies_zyx = frequency_grid(jnp, shape_zyx).astype(power.dtype)
    squared = (frequencies_zyx**2).sum(0)
    return (
        sign * ((squared > 0) & (squared < 0.25)) * jax.lax.rsqrt(power_at(power, frequencies_zyx, axes, jnp))
    )


def _about_tilt_axis(xp: ModuleType, frequencies_zyx: XpArray, axes: Sequence[int]) -> XpArray:
    beam, along, across = (frequencies_zyx[axis] for axis in axes)
    return xp.stack([abs(along), xp.hypot(beam, across)])


def measure_noise(tomogram: DensityMap, imaging: Imaging, side: int, blob_voxels: float) -> Noise:
    """By Welch's method: the mean power of windowed blocks, whose `side` is even.

    A reconstruction treats all directions about the tilt axis alike, so the power is averaged over those
    that were sampled. Whatever fills the specimen counts as noise too, but for the few loudest blocks.
    """
    frequencies_zyx = frequency_grid(np, (side,) * 3)
    powers, squares, cubes = _block_powers(tomogram, side, blob_voxels)
    totals = powers.sum((1, 2, 3))
    # A mask or a fill leaves blocks with nothing in them.
    if not (is_filled := totals > WEAKEST_POWER * np.quantile(totals, 0.9)).any():
        raise InputError(f"{tomogram.name} is flat almost everywhere; give a tomogram that holds density")
    is_quiet = is_filled & (totals <= np.quantile(totals[is_filled], QUIET_SHARE))
    by_term = powers.mean(0, where=is_quiet[:, None, None, None], dtype=float)

    imaging, wedge_power = _fitted_wedge(imaging, by_term, frequencies_zyx)
    steps = np.rint(_about_tilt_axis(np, frequencies_zyx, imaging.axes) * side).astype(int)
    rings = np.ravel_multi_index(tuple(steps), (side, side))
    # A ring of a few terms may have none that was sampled. The others then stand in.
    weights = (imaging.is_sampled(frequencies_zyx) + 1e-6).ravel()
    sums, counts = (np.bincount(rings.ravel(), one, side**2) for one in (weights * by_term.ravel(), weights))
    power = (sums / np.maximum(counts, 1e-9)).reshape(side, side)[: side // 2 + 1, : side // 2 + 1]
    power = np.maximum(power, WEAKEST_POWER * power.max())

    whitened = by_term / power_at(power, frequencies_zyx, imaging.axes)
    whitened[..., 1:-1] *= 2  # x holds half the spectrum
    shells = np.rint(np.linalg.norm(frequencies_zyx, axis=0) * side).astype(int).ravel()
    variances = np.bincount(shells, whitened.ravel())[: side // 2 + 1] / side**3
    skewness = np.mean(cubes[is_filled] / squares[is_filled] ** 1.5)
    low_pass = _low_pass(by_term.ravel(), weights, shells, side)
    return Noise(imaging, power.astype(np.float32), low_pass, variances, wedge_power, float(skewness))


def _low_pass(powers: np.ndarray, weights: np.ndarray, shells: np.ndarray, side: int) -> np.ndarray:
    """Whitening only undoes such a filter, so it must not amplify the template."""
    profile = (np.bincount(shells, weights * powers) / np.bincount(shells, weights))[: side // 2 + 1]
    first = round(LOW_PASS_FROM * side)
    shares = np.concatenate([np.ones(first), profile[first:] / np.maximum.accumulate(profile[first:])])
    return np.sqrt(shares) * (shares > FILTERED_AWAY)


def _block_powers(tomogram: DensityMap, side: int, blob_voxels: float) -> list[np.ndarray]:
    """For each block its power spectrum; and the mean square and mean cube of its blobs."""
    values, room = tomogram.values_zyx, np.subtract(tomogram.values_zyx.shape, side)
    spacing = max(side / 2, (np.prod(room + side) / MOST_BLOCKS) ** (1 / 3))
    firsts = [np.linspace(0, last, int(last / spacing + 1.5), dtype=int) for last in room]
    hann = np.sin(np.pi * (np.arange(side) + 0.5) / side) ** 2 * np.sqrt(8 / 3)  # its mean square is 1
    window = (hann[:, None, None] * hann[:, None] * hann).astype(np.float32)
    exponent = 2 * (np.pi * blob_voxels) ** 2 * (frequency_grid(np, window.shape) ** 2).sum(0)
    blob = np.exp(-exponent).astype(np.float32)

    def of_row(first_zy: np.ndarray) -> tuple[np.ndarray, ...]:
        z, y = first_zy
        blocks = np.stack([values[z : z + side, y : y + side, x : x + side] for x in firsts[2]])
        blocks -= blocks.mean((1, 2, 3), keepdims=True)
        terms = np.fft.rfftn(blocks * window, axes=(1, 2, 3), norm="ortho")
        blobs = np.fft.irfftn(terms * blob, axes=(1, 2, 3), norm="ortho")[:, ::2, ::2, ::2].astype(float)
        return abs(terms) ** 2, (blobs * blobs).mean((1, 2, 3)), (blobs * blobs * blobs).mean((1, 2, 3))

    rows = cores.each(of_row, list(np.stack(np.meshgrid(*firsts[:2]), axis=-1).reshape(-1, 2)))
    return list(map(np.concatenate, zip(*rows, strict=True)))


def _fitted_wedge(stated: Imaging, by_term: np.ndarray, frequencies_zyx: np.ndarray) -> tuple[Imaging, float]:
    """The way to lay the wedge in which it holds the least power, and that power's share."""
    lengths = np.linalg.norm(frequencies_zyx, axis=0)
    is_middle = (lengths > 0.1) & (lengths < 0.3)  # above the window's blur, and below any low-pass
    # Geometric means, since a membrane puts great power into a few terms.
    frequencies_zyx, logs = frequencies_zyx[:, is_middle], np.log(by_term[is_middle] + 1e-300)

    def share(imaging: Imaging) -> float:
        sampled = imaging.is_sampled(frequencies_zyx)
        return 0.0 if sampled.all() else float(np.exp(logs[~sampled].mean() - logs[sampled].mean()))

    ways = [min(laid, laid.reversed(), key=share) for laid in _each_way(stated)]
    emptiest = min(ways, key=share)
    chosen = emptiest if share(emptiest) < CLEARLY_EMPTIER * share(ways[0]) else ways[0]
    return chosen, share(chosen)


def _each_way(imaging: Imaging) -> list[Imaging]:
    return [replace(imaging, axes=axes) for axes in permutations(range(3))]
