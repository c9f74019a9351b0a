"""How unlikely the map is, given a model.

In each shell s of Fourier space, the map is taken to be the model times a gain, plus Gaussian noise:

    misfit = ½ Σ_k |F_map(k) − gain_s F_model(k)|² / noise_s.

Gain and noise are measured round the model before each refinement, as crystallographers do. So no B factor
is needed, sharpening changes nothing, and a shell counts for as much as the model explains of it. The misfit
is in nats, which gives the restraints one scale for all maps. Some shells can be held out, to test the fit.

Points that differ in their B factors have two masses each, which are their weights at the two `TONES`.
F_model is then interpolated by frequency between the spectra of the two sets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfit import ops
from jaxfit.keeping import kept
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.grids import corners_of, cut_box, values_at
from jaxfit.maps.simulation import grid_around, point_density, typical_density
from jaxfit.maps.target import Target
from jaxfit.ops import spreading
from jaxfit.ops.arrays import AnyArray, fft_size, pad_to, round_up
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.spectra import frequencies
from jaxfit.refine.moves import HasFrames, Table
from jaxfit.runtime import devices
from jaxfit.runtime.devices import in_single_precision, same_on_all_hosts

VOXELS_PER_RESOLUTION = 2.4  # the splines' aliases are then a few per cent at the last shell
SHELLS = 16
# Whole shells are held out, since in a symmetric map any other term has mates that would give it away. Only
# the middle one is free: a molecule is so small in its box that the terms of neighbouring shells correlate.
HELD_OUT, FREE_SHELL = slice(9, 12), 10
TONES = (0.2, 0.8)  # of the frequency of the resolution
SPLINE_VARIANCE = 0.255  # voxels², of the Gaussian that is most like the spline of `spreading`
MODEL_ERROR = 0.1  # of the model's power: added to the noise, as no model is as good as a clean map
MASK_RESOLUTION = 12.0  # Å, of the blurred model whose outline is the mask
MASK_LEVEL = 1 / 3  # of its typical density; the mask fades out below that
LOCAL_SIGMA = 4.0  # Å, over which the contrast of the map is measured
FADING, LEAST_STRENGTH = 0.8, 0.2  # of the model's usual contrast, and of a point's mass

# The box.
MARGIN = 12.0  # Å round a model, beyond one resolution length, so that it has room to move
MARGIN_STEP = 16.0  # Å to which a model's own box is rounded, so that it serves several refinements
SMALL_PART = 1 / 3  # of the box that holds the map's density; a model that fills less gets its own
MOST_OUTSIDE = 0.1  # of a model may lie beyond that box, as a loose end does


class WeightedMap(NamedTuple):
    """Both spectra are divided by the root of the noise, and are 0 in the shells that do not count."""

    observed: Table
    gains: Table
    origin_xyz: Table
    voxel_size: Table

    def misfit(self, points_xyz: Array, masses: Table) -> Array:
        """Of points (3, n), with masses (n,) or (tones, n)."""
        masses = jnp.atleast_2d(masses)
        misfit, slopes_zyx = self.misfit_and_slopes(*jax.lax.stop_gradient((points_xyz, masses)))
        pull = jnp.vdot(masses, self.read(slopes_zyx, points_xyz))
        return misfit + (pull - jax.lax.stop_gradient(pull))

    def misfit_and_slopes(self, points_xyz: Table, masses: Table) -> tuple[Array, list[Array]]:
        """The slope by a mass that is added at each voxel, for each tone: a filtered difference map."""
        shape = (*self.gains.shape[:2], 2 * (self.gains.shape[2] - 1))
        difference = self.gains * _model_spectrum(self._index_zyx(points_xyz), masses, shape) - self.observed
        squares = difference.real**2 + difference.imag**2
        misfit = squares.sum() - squares[..., 0].sum() / 2  # the other terms stand for two each
        shares = tone_shares(frequencies(jnp, shape), len(masses))
        return misfit, [jnp.fft.irfftn(share * self.gains * difference, norm="ortho") for share in shares]

    def read(self, volumes_zyx: Sequence[Array], points_xyz: Table) -> Float[Array, "volumes points"]:
        return jnp.stack([spreading.gather(volume, self._index_zyx(points_xyz)) for volume in volumes_zyx])

    def _index_zyx(self, points_xyz: Table) -> Array:
        return jnp.asarray((points_xyz - self.origin_xyz[:, None]) / self.voxel_size)[::-1]


class Likelihood(NamedTuple):
    """The misfit as a term: of weighted points that ride on a move's frames."""

    map: WeightedMap
    frames: Table  # (points,)
    offsets_xyz: Table  # (3, points)
    masses: Table  # (points,)

    def __call__(self, move: HasFrames) -> Array:
        return self.map.misfit(move.at(self.frames, self.offsets_xyz), self.masses)


@dataclass(frozen=True, eq=False)
class Band:
    """The map up to its resolution, on a grid that suits the FFT."""

    density: DensityMap
    resolution: float
    corners_xyz: np.ndarray  # that it was made to hold

    @cached_property
    def on_device(self) -> Array:
        return jax.device_put(self.density.values_zyx)

    @cached_property
    def _contrast(self) -> DensityMap:
        """The local RMS of the map's peaks."""
        density = self.density
        smooth_zyx = ops.blur(density.values_zyx, LOCAL_SIGMA / density.voxel_size, xp=np)
        peaks = replace(density, values_zyx=np.maximum(density.values_zyx - smooth_zyx, 0) ** 2)
        local = resample(peaks, LOCAL_SIGMA, sigma=LOCAL_SIGMA)
        return replace(local, values_zyx=np.sqrt(np.maximum(local.values_zyx, 0)))

    def strengths(self, parts_xyz: Sequence[np.ndarray], masses: np.ndarray) -> np.ndarray:
        """The share of its mass with which each of a model's points is compared with the map.

        It is less than 1 where the map fades. A part that weighed more than the map shows of it would leave
        its own density for any that is stronger, such as that of something which has no model. The
        points come in parts, since most of those stay the same from one model to the next.
        """
        read = partial(values_at, self._contrast)
        contrasts = np.concatenate([kept(one, self._contrast, partial(read, one)) for one in parts_xyz])
        usual = np.median(contrasts[masses > 0]) + 1e-9
        return np.clip(contrasts / (FADING * usual), LEAST_STRENGTH, 1)

    def mask_round(self, positions_xyz: np.ndarray, masses: np.ndarray) -> np.ndarray:
        resolution = max(MASK_RESOLUTION, self.resolution)
        grid = grid_around(positions_xyz, resolution / 3, resolution)
        smooth = point_density(positions_xyz, masses, resolution, like=grid)
        outline = np.clip(smooth.values_zyx / (MASK_LEVEL * typical_density(smooth.values_zyx)), 0, 1)
        return regrid(replace(smooth, values_zyx=outline), self.density).astype(np.float32, copy=False)


def band_round(target: Target, points_xyz: np.ndarray) -> Band:
    """In the box that holds the map's density, or in a box round points (n, 3) that fill little of that.

    The box hardly depends on the points, so all stages of a build share one band and its compiled programs.
    """
    own_xyz = corners_of(points_xyz, MARGIN + target.resolution)
    low_xyz, high_xyz = corners_xyz = target.density.to_xyz(target.box_zyx)
    is_small = np.ptp(own_xyz, axis=0).prod() < SMALL_PART * (high_xyz - low_xyz).prod()
    if is_small or ((points_xyz < low_xyz) | (points_xyz > high_xyz)).any(1).mean() > MOST_OUTSIDE:
        corners_xyz = MARGIN_STEP * (own_xyz // MARGIN_STEP + [[0], [1]])
    last: dict[bytes, Band] = kept(target, "band", dict)
    band = last.get(corners_xyz.tobytes()) or make_band(target, corners_xyz)
    last.clear()
    return last.setdefault(corners_xyz.tobytes(), band)


def make_band(target: Target, corners_xyz: np.ndarray) -> Band:
    """In a box that holds two corners. Beyond the map's own box there is solvent."""
    resolution = target.resolution
    voxel_size = resolution / VOXELS_PER_RESOLUTION
    source = target.uncut
    last = np.subtract(source.values_zyx.shape, 1)
    box_zyx = np.clip(np.rint(source.to_index_zyx(corners_xyz)), 0, last).astype(int)
    inner = resample(source, voxel_size, box_zyx=box_zyx)
    values = inner.values_zyx - target.solvent
    if target.mask is not None:
        values = values * regrid(target.mask, inner)
    low, high = inner.to_index_zyx(corners_xyz)
    shape = [fft_size(round_up(side, per_octave=8)) for side in high - low]
    first = np.rint((low + high - shape) / 2).astype(int)
    boxed = cut_box(values.astype(np.float32), first, shape)
    density = DensityMap(boxed / (boxed.std() or 1), voxel_size, tuple(inner.to_xyz(first)))
    return Band(density, resolution, corners_xyz)


class Comparison(NamedTuple):
    """A model against a band of the map."""

    band: Band
    mask_zyx: Table  # round the model
    weighted: WeightedMap
    curvature: float  # of the misfit by a shift of the whole model, in nats per Å² and Da
    correlations: np.ndarray  # (SHELLS,): the FSC under the mask
    counts: np.ndarray  # (SHELLS,): the terms in each
    gains: np.ndarray  # (SHELLS,)
    weights: np.ndarray  # (SHELLS,): 1 / √noise, or 0 for a shell that does not count
    powers: np.ndarray  # (SHELLS,): of the model

    @property
    def correlation(self) -> float:
        """The mean over all terms."""
        return float(np.average(self.correlations, weights=self.counts))

    @property
    def free_correlation(self) -> float:
        return float(self.correlations[FREE_SHELL])

    @property
    def work_correlation(self) -> float:
        """The mean over the terms that are not held out."""
        return float(
            np.average(np.delete(self.correlations, HELD_OUT), weights=np.delete(self.counts, HELD_OUT))
        )

    def misfit(self, positions_xyz: np.ndarray, masses: np.ndarray) -> float:
        """Of other points (n, 3), in nats, under the gain and the noise that were measured."""
        size = round_up(len(masses), per_octave=1)
        points = in_single_precision((pad_to(positions_xyz, size).T, pad_to(masses, size)[None]))
        with jax.enable_x64(False):
            return float(same_on_all_hosts(devices.jitted(_misfit)(self.weighted, *points)))

    def overlaps(self, distances: np.ndarray, filters: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The product of the weighted densities of two unit masses, at distances in Å:

            K(r) = ∫ filter(f) gain(f)² / noise(f) sinc(2 f r) 4π f² df,

        with f in cycles and r in voxels. `filters` gives one or more further factors for each f.
        """
        gains = np.repeat(self.gains * self.weights, 8)
        step = 1 / (len(gains) * VOXELS_PER_RESOLUTION)
        cycles = (np.arange(len(gains)) + 0.5) * step
        waves = np.sinc(2 * np.outer(cycles, distances / self.band.density.voxel_size))
        return filters(cycles) * gains**2 * 4 * np.pi * cycles**2 * step @ waves


def _misfit(weighted: WeightedMap, points_xyz: Array, masses: Array) -> Array:
    return weighted.misfit_and_slopes(points_xyz, masses)[0]


def compare(
    band: Band,
    positions_xyz: np.ndarray,
    masses: np.ndarray,
    mask_zyx: Table | None = None,
    *,
    hold_out: bool = False,
    blurred_to: float = 0.0,
) -> Comparison:
    """Measure gain and noise under a mask, by default round the model. Shells beyond `blurred_to` Å go."""
    density, size = band.density, round_up(len(positions_xyz), per_octave=1)
    masses = np.atleast_2d(masses).astype(np.float32)
    mask_zyx = jax.device_put(band.mask_round(positions_xyz, masses[0])) if mask_zyx is None else mask_zyx
    counted = (np.arange(SHELLS) + 0.5) * blurred_to <= SHELLS * band.resolution
    counted[0] = False  # the level of the solvent, and the outline of whatever is not modelled
    counted[HELD_OUT] &= not hold_out
    index_zyx = pad_to(density.to_index_zyx(positions_xyz).astype(np.float32), size).T
    with jax.enable_x64(False):
        (observed, gains), measures = devices.jitted(_compare)(
            band.on_device, mask_zyx, index_zyx, pad_to(masses, size, axis=1), counted
        )
    curvature, *by_shell = same_on_all_hosts(measures)
    weighted = WeightedMap(
        observed, gains, np.array(density.origin_xyz, np.float32), np.array(density.voxel_size, np.float32)
    )
    return Comparison(
        band, mask_zyx, weighted, curvature / density.voxel_size**2 / masses[0].sum(), *by_shell
    )


def _compare(
    values_zyx: Array,
    mask_zyx: Array,
    index_zyx: Float[Array, "3 points"],
    masses: Float[Array, "tones points"],
    counted: Bool[Array, " shells"],
) -> tuple[tuple[Array, Array], Sequence[Array]]:
    """The two spectra of a `WeightedMap`; the curvature per voxel², and what a `Comparison` has by shell.

    With M the mask, and sums over a shell,

        gain = Σ F(M map) · F_model / Σ |F_model|²,
        noise = (Σ |F(M (map − gain model))|² + MODEL_ERROR gain² Σ |F_model|²) / (count × mean(M²)),

    which is the noise of one term, were the whole box as noisy as the mask is.
    """
    cycles = frequencies(jnp, values_zyx.shape)  # per voxel
    shells = jnp.minimum((cycles * VOXELS_PER_RESOLUTION * SHELLS).astype(jnp.int32), SHELLS)

    def sums(terms: Array) -> Array:
        """Plane by plane, since one long sum would lose digits."""
        of_planes = jax.vmap(lambda plane, own: jnp.bincount(own.ravel(), plane.ravel(), length=SHELLS + 1))
        return of_planes(terms, shells).sum(0)[:SHELLS] + 1e-15

    def products(a: Array, b: Array) -> Array:
        return sums(a.real * b.real + a.imag * b.imag)

    def by_term(by_shell: Array) -> Array:
        return jnp.append(by_shell, 0)[shells]

    model = _model_spectrum(index_zyx, masses, values_zyx.shape)
    observed, masked = _spectrum(values_zyx), _spectrum(values_zyx * mask_zyx)
    shared, power, counts = products(masked, model), products(model, model), sums(jnp.ones_like(cycles))
    gains = jnp.maximum(shared, 0) / power
    left = _spectrum(jnp.fft.irfftn(observed - by_term(gains) * model, norm="ortho") * mask_zyx)
    noise = (products(left, left) + MODEL_ERROR * gains**2 * power) / jnp.maximum(counts, 1)
    weights = counted * (gains > 0) * jnp.sqrt(jnp.maximum(jnp.mean(mask_zyx**2), 1e-9) / noise)
    weighted_gains = by_term(weights * gains)
    curvature = 2 / 3 * jnp.sum((weighted_gains * 2 * np.pi * cycles * abs(model)) ** 2)
    correlations = shared / jnp.sqrt(products(masked, masked)) / jnp.sqrt(power)
    measures = curvature, correlations, counts, gains, weights, power
    return (by_term(weights) * observed, weighted_gains), measures


def tone_shares(cycles: AnyArray, count: int) -> list:
    """The share that each of one or two sets of masses has in the terms at these cycles per voxel."""
    high = ((cycles * VOXELS_PER_RESOLUTION - TONES[0]) / (TONES[1] - TONES[0])).clip(0, 1)
    return [1] if count == 1 else [1 - high, high]


def spline_gains(cycles: np.ndarray) -> np.ndarray:
    """What spreading a point onto the grid leaves of the terms at these cycles per voxel."""
    return np.exp(-2 * np.pi**2 * SPLINE_VARIANCE * cycles**2)


def _model_spectrum(index_zyx: Array, masses: Table, shape_zyx: Sequence[int]) -> Array:
    shares = tone_shares(frequencies(jnp, shape_zyx), len(masses))
    spectra = (_spectrum(spreading.spread(index_zyx, jnp.asarray(own), shape_zyx)) for own in masses)
    return jnp.asarray(sum(share * spectrum for share, spectrum in zip(shares, spectra, strict=True)))


def _spectrum(values_zyx: Array) -> Array:
    return jnp.fft.rfftn(values_zyx, norm="ortho")
