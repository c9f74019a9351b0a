"""The map as the search for symmetry reads it, and whether it really has a symmetry."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy import ndimage

from jaxfit import cores, ops
from jaxfit.keeping import made_once
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.grids import bounding_box
from jaxfit.maps.packing import PackedMap, upload
from jaxfit.maps.target import Target
from jaxfit.models.body import Operators
from jaxfit.ops.arrays import AnyArray, namespace_of, pad_to
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION
from jaxfit.ops.so3 import apply_matrix
from jaxfit.runtime import devices, threads, workers
from jaxfit.symmetry.operators import Frame, turns_about_z

POINTS = 2**14  # in the molecule, and round it
MOST_POINTS = 4096  # that a device moves at a time; as in the last refinement, whose error the user gets
CHUNK, BLOCK = 512, 128  # of those points, which a refinement and a reading take together
CPU_BLOCKS, GPU_BLOCKS = 128, 1024  # in one call of the device, which then takes about as long as the call
SOLVENT_POINTS = (256, 4096)  # the fewest from which noise is measured, and the most
VOXELS_PER_RESOLUTION = 4  # at which linear interpolation loses little
SEARCH_VOXELS = 128**3  # of the finest level for axes, with some 30 resolution lengths across the molecule
LEVEL_RATIO = math.sqrt(2)  # between the resolutions of neighbouring levels
LEAST_BLUR = 0.7  # resolution lengths; without any, the Laplacian would show mostly the noise beyond them
SOLVENT_MARGIN = 20.0  # Å kept round the envelope, on top of two resolution lengths, to measure noise in
QUIET = 0.25  # noise's share of the variance, up to which the correction for it is small and safe
QUIET_LEVELS = 4  # tried in search of that; each cuts white noise's variance about tenfold
CLEAR = 0.6  # resolution lengths from the envelope, within which the molecule itself still shows
MEDIAN_SQUARE = 0.455  # of a normal variable of variance 1
# The least correlation under every operator: about 0.9 or more if real, and 0.3 to 0.75 for unlike subunits.
REAL = 0.8
TOO_NOISY = 0.7  # noise's share of the variance from which nothing can be told
NOISE_LEFT = 0.125  # the most of a misfit that two levels of blur leave, if it was noise
LEAST_RELIEF = 0.01  # of the detail's variance; a smooth solid gets less than this from its voxels
LEAST_POINTS = 100  # below which a correlation may be chance
COMPARED_POINTS = 2048  # a correlation over them is good to about 0.02
# Turns over which a point's ring is averaged. They are uneven, so that no order looks like a smooth ring.
RING_TURNS = turns_about_z(2 * np.pi * (np.arange(9) + np.arange(9) * 0.618 % 1 * 0.8) / 9)


class Readings(NamedTuple):
    values: np.ndarray
    covered: np.ndarray  # as `Detail.covers` says


def unit(values: AnyArray) -> AnyArray:
    """Of mean 0 and length 1 along the last axis, so that a dot product is a correlation."""
    xp, centred = namespace_of(values), values - values.mean(-1, keepdims=True)
    return centred / xp.maximum(xp.linalg.norm(centred, axis=-1, keepdims=True), 1e-15)


class Detail(NamedTuple):
    """The Laplacian of the map at one resolution."""

    density: DensityMap
    resolution: float
    noise_variance: float  # in the solvent next to the molecule
    on_device: PackedMap  # `density` again

    def read(self, points_xyz: np.ndarray) -> np.ndarray:
        """The values at points (..., 3); zero outside the box."""
        return self.on_device.read(points_xyz).astype(float)

    def read_moved(self, operators: Operators, points_xyz: np.ndarray) -> Readings:
        """At points (n, 3) under each operator, shape (operators, n). The device moves the points itself."""
        if len(points_xyz) > MOST_POINTS:
            parts = [self.read_moved(operators, part) for part in np.split(points_xyz, [MOST_POINTS])]
            return Readings(*map(np.hstack, zip(*parts, strict=True)))
        moves = np.concatenate(
            [operators.rotations, operators.translations_xyz[..., None]], axis=2, dtype="f"
        )
        blocks_xyz = pad_to(points_xyz.astype(np.float32), MOST_POINTS).reshape(-1, BLOCK, 3).mT.copy()
        read = partial(
            devices.jitted(_read_blocks), self.on_device, self._covered_xyz.astype("f"), blocks_xyz
        )
        # One row for each operator and block of points; the last row fills the last batch.
        block_count = max(1, -(-len(points_xyz) // BLOCK))
        count, size = len(moves) * block_count, GPU_BLOCKS if devices.on_gpu() else CPU_BLOCKS
        batches = np.minimum(np.arange(count + -count % size, dtype=np.int32), count - 1).reshape(-1, size)
        found = jax.device_get([read(moves[rows // block_count], rows % block_count) for rows in batches])
        joined = (np.concatenate(parts)[:count].reshape(len(moves), -1) for parts in zip(*found, strict=True))
        return Readings(*(one[:, : len(points_xyz)] for one in joined))

    def read_rings(self, frame: Frame, radii: np.ndarray, heights: np.ndarray, count: int) -> Readings:
        """At `count` points round each ring about the axis; radii and heights (...) give (..., count)."""
        firsts_xyz = radii[..., None] * frame.rotation[:, 0] + heights[..., None] * frame.axis_xyz
        turns = frame.place(turns_about_z(np.arange(count) * 2 * np.pi / count))
        found = self.read_moved(turns, firsts_xyz.reshape(-1, 3) + frame.centre_xyz)
        return Readings(*(one.T.reshape(*firsts_xyz.shape[:-1], count) for one in found))

    def noise_share(self, points_xyz: np.ndarray) -> float:
        """Of the variance over these points."""
        return self.noise_variance / max(float(self.read(points_xyz).var()), 1e-30)

    def covers(self, points_xyz: np.ndarray) -> np.ndarray:
        """Whether points (..., 3) are so far inside the box that the filter did not feel its faces."""
        return _is_between(np.moveaxis(points_xyz, -1, 0), self._covered_xyz)

    @property
    def _covered_xyz(self) -> np.ndarray:
        ends_zyx = np.array([(0, 0, 0), np.subtract(self.density.values_zyx.shape, 1)])
        return self.density.to_xyz(ends_zyx) + np.array([[1], [-1]]) * self.resolution / 2


def _is_between(points_xyz: AnyArray, corners_xyz: AnyArray) -> AnyArray:
    """For points (3, ...), and a low and a high corner."""
    x, y, z = (
        (low <= along) & (along <= high) for along, low, high in zip(points_xyz, *corners_xyz, strict=True)
    )
    return x & y & z


def _read_blocks(
    density: PackedMap, covered_xyz: jax.Array, blocks_xyz: jax.Array, moves: jax.Array, blocks: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each move (R | t), the readings of the block of points (3, BLOCK) that goes with it."""

    def read(move: jax.Array, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        points_xyz = apply_matrix(move[:, :3], blocks_xyz[block]) + move[:, 3:]
        return density.at(points_xyz), _is_between(points_xyz, covered_xyz)

    return jax.vmap(read)(moves, blocks)


class Particle:
    """A target's molecule.

    Attributes:
        inside_xyz: Every voxel of the envelope.
        cut_xyz: Those of them on a face of the box.
        points_xyz: Random points in the envelope, so that the first few are a fair sample too.
        centre_xyz: The envelope's centroid.
        radius: Its radius of gyration, in Å.
        box_xyz: The map's lowest and highest corner.
    """

    def __init__(self, target: Target) -> None:
        self.target, envelope, rng = target, target.envelope, np.random.default_rng(0)
        inside = envelope.values_zyx > 0
        inside = inside if inside.any() else ~inside
        index_zyx = np.argwhere(inside)
        self.inside_xyz = envelope.to_xyz(index_zyx)
        self.centre_xyz = self.inside_xyz.mean(0)
        self.radius = max(float(np.linalg.norm(self.inside_xyz.std(0))), target.resolution)
        jitter_xyz = rng.uniform(-0.5, 0.5, (POINTS, 3)) * envelope.voxel_size
        self.points_xyz = rng.choice(self.inside_xyz, POINTS) + jitter_xyz

        last_zyx = np.subtract(target.density.values_zyx.shape, 1)
        self.box_xyz = target.density.to_xyz(np.stack([0 * last_zyx, last_zyx]))
        to_face = abs(self.inside_xyz.T.copy() - self.box_xyz[..., None]).min((0, 1))
        self.cut_xyz = self.inside_xyz[to_face < envelope.voxel_size]

        margin = SOLVENT_MARGIN + 2 * target.resolution
        corners_xyz = envelope.to_xyz(bounding_box(inside)) + np.array([[-margin], [margin]])
        self._crop_zyx = np.clip(np.rint(target.density.to_index_zyx(corners_xyz)), 0, last_zyx).astype(int)
        low_xyz, high_xyz = target.density.to_xyz(self._crop_zyx)
        self._around_xyz = rng.uniform(low_xyz, high_xyz, (POINTS, 3))
        around_zyx = envelope.to_index_zyx(self._around_xyz)
        self._to_molecule = cores.begin(
            partial(workers.call, _distances_to, inside, envelope.voxel_size, around_zyx)
        )
        self._blurred: dict[int, DensityMap] = {}
        self._details: dict[int, Detail] = {}

    def level_near(self, resolution: float) -> int:
        """Level 0 is the map's own resolution, and each further one is `LEVEL_RATIO` times as coarse."""
        return max(0, round(math.log(resolution / self.target.resolution, LEVEL_RATIO)))

    def finest_level(self, most_voxels: int) -> int:
        """The finest level of about that size or less that the map's own voxels can show."""
        extents = (self._crop_zyx[1] - self._crop_zyx[0] + 1) * self.target.density.voxel_size
        voxel_size = (float(extents.prod()) / most_voxels) ** (1 / 3)
        return self.level_near(max(VOXELS_PER_RESOLUTION * voxel_size, 2 * self.target.density.voxel_size))

    def quiet_level(self, finest: int) -> int:
        """The first level from `finest` on that is quiet, or else the least noisy of the first few."""
        shares = []
        for level in range(finest, finest + QUIET_LEVELS):
            shares.append(self.detail(level).noise_share(self.points_xyz))
            if shares[-1] <= QUIET:
                break
        return finest + int(np.argmin(shares))

    def detail(self, level: int) -> Detail:
        return made_once(self._details, level, partial(self._make_detail, level))

    def _make_detail(self, level: int) -> Detail:
        blurred = self._blurred_at(level)
        values_zyx = ops.laplacian(blurred.values_zyx, xp=np)
        # The device squares them in single precision, which the map's own scale may not allow.
        density = replace(blurred, values_zyx=values_zyx / (abs(values_zyx).max() or 1))
        detail = Detail(density, self.resolution(level), 0.0, upload(density))
        detail = detail._replace(noise_variance=self._noise_variance(detail))
        if self.target.mask is None:
            return detail
        masked = replace(density, values_zyx=density.values_zyx * regrid(self.target.mask, density))
        return detail._replace(density=masked, on_device=upload(masked))

    def resolution(self, level: int) -> float:
        return self.target.resolution * LEVEL_RATIO**level

    def _blur_variance(self, level: int) -> float:
        lengths_squared = LEVEL_RATIO ** (2 * level) - 1 + LEAST_BLUR**2
        return lengths_squared * (SIGMA_PER_RESOLUTION * self.target.resolution) ** 2

    def _blurred_at(self, level: int) -> DensityMap:
        """A coarse level is made from the next finer one, which is far smaller than the map."""

        def make() -> DensityMap:
            voxel_size, variance = self.resolution(level) / VOXELS_PER_RESOLUTION, self._blur_variance(level)
            if level <= self.finest_level(SEARCH_VOXELS):
                return resample(self.target.uncut, voxel_size, sigma=variance**0.5, box_zyx=self._crop_zyx)
            sigma = (variance - self._blur_variance(level - 1)) ** 0.5
            return resample(self._blurred_at(level - 1), voxel_size, sigma=sigma)

        return made_once(self._blurred, level, make)

    def _noise_variance(self, detail: Detail) -> float:
        """From just beyond the blurred molecule, since a map is often masked further out.

        The median keeps weak density outside the envelope from passing for noise. A box that is too
        tight to show solvent counts as free of noise, which can hide a symmetry but cannot invent one.
        """
        clear = detail.covers(self._around_xyz) & (self._to_molecule() > CLEAR * detail.resolution)
        if clear.sum() < SOLVENT_POINTS[0]:
            return 0.0
        distances, points_xyz = self._to_molecule()[clear], self._around_xyz[clear]
        beyond = np.flatnonzero(distances >= min(detail.resolution, np.median(distances)))
        shell = beyond[np.argsort(distances[beyond])[: SOLVENT_POINTS[1]]]
        return float(np.median(detail.read(points_xyz[shell]) ** 2)) / MEDIAN_SQUARE


def _distances_to(inside_zyx: np.ndarray, voxel_size: float, index_zyx: np.ndarray) -> np.ndarray:
    """In Å, from fractional indices (n, 3) to the nearest voxel that is inside."""
    distances = ndimage.distance_transform_edt(~inside_zyx, voxel_size)
    return ndimage.map_coordinates(distances, index_zyx.T, order=1, mode="nearest")


def descent(coarsest: int, finest: int) -> list[int]:
    """Levels from coarse to fine in steps of two, which is as far as one refinement can reach."""
    return [*range(coarsest, finest, -2), finest]


class Trial(NamedTuple):
    """One operator, and an axis about which the map's average counts for nothing."""

    operator: Operators
    about: Frame
    points_xyz: np.ndarray  # which the operator should keep in the molecule


class Agreement(NamedTuple):
    """For each trial, shape (n,)."""

    correlations: np.ndarray  # with the noise taken out
    noise_shares: np.ndarray  # of the variance that the average about the axis leaves
    reliefs: np.ndarray  # that variance without its noise, as a share of the whole

    @property
    def real(self) -> bool:
        return bool(self.correlations.min() >= REAL and self.reliefs.min() >= LEAST_RELIEF)

    @property
    def correlation(self) -> float:
        """The mean of the weaker half, since up to half of the operators may be a true subgroup's."""
        return float(np.sort(self.correlations)[: (len(self.correlations) + 1) // 2].mean())


def judge(particle: Particle, trials: Sequence[Trial], finest: int, coarsest: int) -> Agreement:
    """The agreement at the finest level that is quiet, or else at the least noisy.

    A masked map shows no noise in its solvent. There noise is told by how much two more levels of blur
    take from the misfit: nearly all of it, where a real difference between subunits keeps half or so.
    """

    def at(level: int) -> Agreement:
        return Agreement(
            *np.transpose(threads.side_by_side(partial(_compare, particle.detail(level)), trials))
        )

    noisy = []
    for level in range(finest, max(finest, coarsest) + 1):
        found = at(level)
        if found.noise_shares.max() > QUIET:
            noisy.append(found)
            continue
        if not found.real and level + 2 <= coarsest:
            blurred = at(level + 2)
            if 1 - blurred.correlations.min() < NOISE_LEFT * (1 - found.correlations.min()):
                return blurred
        return found
    return min(noisy, key=lambda found: found.noise_shares.max())


def _compare(detail: Detail, trial: Trial) -> tuple[float, float, float]:
    """One row of an `Agreement`.

    A micelle or a tube is kept by any turn about its axis, so only the relief on it is compared:
    u(x) = f(x) - mean f(S x) over turns S about the axis, and v(x) = f(g x) - mean f(g S x). If noise of
    variance N is independent at the two places, the correlation of the signal is

        <u v> / (V - N),  V = (<u²> + <v²>) / 2.

    N is that of the solvent, but at most V - <u v>: noise that was symmetrised with the map is signal.
    """
    turns, ((rotation,), (translation_xyz,)) = trial.about.place(RING_TURNS), trial.operator
    both = Operators(
        np.concatenate([turns.rotations, rotation @ turns.rotations]),
        np.concatenate([turns.translations_xyz, turns.translations_xyz @ rotation.T + translation_xyz]),
    )
    readings = detail.read_moved(both, trial.points_xyz[:COMPARED_POINTS])
    values, covered = (one.reshape(2, len(RING_TURNS), -1) for one in readings)
    seen = covered[0] & covered[1]
    usable = seen[0] & (seen.sum(0) > 1)
    if usable.sum() < max(LEAST_POINTS, len(usable) / 3):
        return 0.0, 1.0, 0.0
    values, seen = values.compress(usable, 2).astype(float), seen.compress(usable, 1)
    here, there = values[:, 0] - (values * seen).sum(1) / seen.sum(0)
    variance = float(here @ here + there @ there) / (2 * len(here))
    if variance == 0:
        return 0.0, 1.0, 0.0
    raw = float(np.mean(here * there)) / variance
    noise_share = min(1.0, 1 - raw, detail.noise_variance * float(np.mean(1 - 1 / seen.sum(0))) / variance)
    correlation = raw / (1 - min(noise_share, TOO_NOISY))
    relief = variance * (1 - noise_share) / float(np.mean(values[:, 0] ** 2) + variance * 1e-6)
    return float(np.clip(correlation, -1, 1)), noise_share, relief if noise_share < TOO_NOISY else 0.0
