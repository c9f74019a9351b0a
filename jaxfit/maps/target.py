"""A prepared map: its envelope, its filtered copies at any resolution, and where a body's centre could be."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jaxfit import cores
from jaxfit.errors import InputError
from jaxfit.keeping import kept, kept_property, made_once
from jaxfit.maps.artefacts import continue_past_cut
from jaxfit.maps.filtering import FilteredMap, Source, sample_envelope
from jaxfit.maps.filters import regrid, regridding_matrices, resample
from jaxfit.maps.grids import bounding_box, cut_box
from jaxfit.maps.packing import PackedMap
from jaxfit.maps.signal import looks_like_noise, weigh_by_signal
from jaxfit.maps.simulation import point_density, share_within, solid_of, typical_density
from jaxfit.models.body import Body
from jaxfit.ops.arrays import fft_size
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import sigma_between, transform_axes
from jaxfit.ops.spectra import from_spectrum, spectrum
from jaxfit.runtime import workers
from jaxfit.settings import Settings

TRIM_MARGIN = 10.0  # Å kept round the envelope, on top of one resolution length
OVERSIZE = 1.5  # a body's radius of gyration over that of the map's whole box
VOXELS_PER_RESOLUTION = 4  # for refinement, at which linear interpolation loses little
LARGE_GRID = 2**25  # voxels, beyond which three for each resolution length must do
REACH_SHARE = 0.7  # of the overlap that a body has with its own envelope
SPINS = 16  # directions into which each of the body's landmarks is turned


class Room(NamedTuple):
    """A map's box, which a body may be far too large for."""

    map_name: str
    sides_xyz: np.ndarray  # Å

    def holds(self, body: Body) -> bool:
        return bool(body.gyration_radius <= OVERSIZE * np.linalg.norm(self.sides_xyz) / np.sqrt(12))

    def require(self, body: Body, name: str) -> None:
        if not self.holds(body):
            raise InputError(
                f"{name} ({np.ptp(body.points_xyz, axis=0).max():.0f} Å long) is far larger than "
                f"{self.map_name} ({' × '.join(f'{side:.0f}' for side in self.sides_xyz)} Å); "
                "select chains with --chain, or check the map's voxel size (--voxel-size)"
            )


@dataclass(frozen=True, eq=False)
class Target:
    """A map prepared once for any number of bodies. `envelope.make_target` makes one."""

    density: DensityMap
    resolution: float
    envelope: DensityMap  # 1 in the molecule, 0 in solvent, on a coarse grid
    solvent: float  # the density outside the envelope
    mask: DensityMap | None = None  # the user's; density outside it is ignored
    repaired: DensityMap | None = None  # `density` without its bright spots, if it had any
    warnings: tuple[str, ...] = ()  # about what was left out of the envelope
    half_maps: tuple[DensityMap, ...] | None = None  # both, on the grid of `density`
    left_of: DensityMap | None = None  # the user's map, if `density` is a resampled residual of it
    _sources: dict[tuple, Source] = field(default_factory=dict, init=False, repr=False)
    _filtered: dict[tuple, FilteredMap] = field(default_factory=dict, init=False, repr=False)

    @property
    def given(self) -> DensityMap:
        """The map whose name and voxel size the user knows."""
        return self.left_of or self.density

    @kept_property
    def box_zyx(self) -> np.ndarray:
        """The first and last voxel of the part of the map worth keeping."""
        corners_xyz = self.envelope.to_xyz(bounding_box(self.envelope.values_zyx > 0))
        corners_xyz += np.array([[-1], [1]]) * (TRIM_MARGIN + self.resolution)
        last = np.subtract(self.density.values_zyx.shape, 1)
        return np.clip(np.rint(self.density.to_index_zyx(corners_xyz)), 0, last).astype(int)

    @kept_property
    def uncut(self) -> DensityMap:
        """What is filtered and scored."""
        if self.left_of:  # a residual is made from a map that is uncut already
            return self.density
        return continue_past_cut(self.repaired or self.density, self.resolution)

    @kept_property
    def weighted(self) -> DensityMap:
        """The part in `box_zyx`, with each frequency weighed by its signal. Its solvent is 0."""
        voxel_size = max(self.density.voxel_size, self.resolution / 4)
        density, *halves = (
            resample(one, voxel_size, box_zyx=self.box_zyx) for one in (self.uncut, *(self.half_maps or ()))
        )
        above = replace(density, values_zyx=density.values_zyx - self.solvent)
        return weigh_by_signal(above, self.envelope, self.resolution, halves, self.mask)

    @kept_property
    def contour(self) -> float:
        """A level that outlines the molecule: halfway from solvent to its typical density."""
        trimmed = self._trimmed(self.repaired or self.density)
        inside = sample_envelope(self.envelope, trimmed).of(trimmed.values_zyx)
        above = inside[inside > self.solvent].astype(float) - self.solvent
        return self.solvent + (typical_density(above) / 2 if above.size else 0.0)

    @kept_property
    def looks_like_noise(self) -> bool:
        """A mask that covers only noise has been refused, so a masked map never does."""
        return self.mask is None and looks_like_noise(self.repaired or self.density, self.resolution)

    def mirrored(self) -> "Target":
        """The other hand: reflected in the plane through the middle of the box, normal to z."""
        twice_plane = (
            2 * self.density.origin_xyz[2] + (len(self.density.values_zyx) - 1) * self.density.voxel_size
        )

        def flip(density: DensityMap) -> DensityMap:
            x, y, z = density.origin_xyz
            top = z + (len(density.values_zyx) - 1) * density.voxel_size
            return replace(
                density, values_zyx=density.values_zyx[::-1].copy(), origin_xyz=(x, y, twice_plane - top)
            )

        return Target(
            flip(self.density),
            self.resolution,
            flip(self.envelope),
            self.solvent,
            self.mask and flip(self.mask),
            self.repaired and flip(self.repaired),
            half_maps=self.half_maps and tuple(map(flip, self.half_maps)),
            left_of=self.left_of,
        )

    def refinement_voxel(self, resolution: float) -> float:
        """The voxel size, in Å, on which the map is filtered for refinement at this resolution."""
        volume = np.prod((self.box_zyx[1] - self.box_zyx[0] + 1) * self.density.voxel_size)
        affordable = float(volume / LARGE_GRID) ** (1 / 3)
        coarsest = max(resolution / 3, self.density.voxel_size)
        return max(resolution / VOXELS_PER_RESOLUTION, min(affordable, coarsest))

    def filtered(self, resolution: float, voxel_size: float, settings: Settings) -> FilteredMap:
        """The map as the score sees it at a resolution. Each such copy is made once."""
        score, source = settings.scorer, self._source(settings)
        key = (source, resolution, voxel_size, score.map_filter)
        sigma = sigma_between(self.resolution, resolution)
        return self._filtered.setdefault(
            key, FilteredMap(source, resolution, voxel_size, sigma, score.map_filter)
        )

    def packed(self, resolution: float, settings: Settings) -> PackedMap:
        """The filtered map as refinement reads it, on the devices."""
        return self.filtered(resolution, self.refinement_voxel(resolution), settings).packed

    def _source(self, settings: Settings) -> Source:
        weighs, dtype = key = settings.scorer.weigh_by_signal, settings.dtype

        def make() -> Source:
            density = self.weighted if weighs else self._trimmed(self.uncut)
            solvent, finest_voxel = 0.0 if weighs else self.solvent, self.refinement_voxel(self.resolution)
            return Source(density, solvent, self.envelope, self.mask, finest_voxel, dtype)

        return made_once(self._sources, key, make)

    def _trimmed(self, density: DensityMap) -> DensityMap:
        return resample(density, density.voxel_size, box_zyx=self.box_zyx)

    @property
    def room(self) -> Room:
        sides_xyz = np.array(self.density.values_zyx.shape[::-1]) * self.density.voxel_size
        return Room(self.density.name, sides_xyz)

    def reach(self, body: Body) -> DensityMap:
        """At least 1 wherever the body's centre could be."""
        by_envelope: WeakKeyDictionary[DensityMap, DensityMap] = kept(body, "reach", WeakKeyDictionary)
        return made_once(by_envelope, self.envelope, partial(workers.call, reach_of, body, self.envelope))

    def allowed_zyx(self, body: Body, like: DensityMap) -> np.ndarray:
        """The voxels of a grid at which the body's centre could be; failing any, the likeliest."""
        return within_reach(self.reach(body), like)


def reach_of(body: Body, envelope: DensityMap) -> DensityMap:
    """At least 1 wherever the body's centre could be, over the envelope's box and one voxel beyond.

    That is not the envelope itself, since the centre of a ring lies in solvent. It is where the body,
    averaged over all rotations, overlaps the envelope nearly as well as it does itself.
    """
    cores.begin(partial(solid_of, body))
    voxel_size = max(envelope.voxel_size, body.gyration_radius / 4)
    coarse = resample(envelope, voxel_size)
    radii = np.linalg.norm(body.landmarks_xyz, axis=1)
    spun_xyz = (_directions(len(radii)) * radii[:, None]).reshape(-1, 3)

    half = int(radii.max() / voxel_size) + 2
    grid = DensityMap(np.empty((2 * half + 1,) * 3), voxel_size, (-half * voxel_size,) * 3)
    spun = point_density(spun_xyz, np.ones(len(spun_xyz)), 0.0, like=grid).values_zyx
    first, last = bounding_box(coarse.values_zyx != 0)
    overlap = _convolved(coarse.values_zyx[tuple(map(slice, first, last + 1))], spun / spun.sum())
    overlap = cut_box(overlap, half - 1 - first, tuple(np.add(coarse.values_zyx.shape, 2)))
    needed = REACH_SHARE * min(float(share_within(body, spun_xyz)), overlap.max())
    return DensityMap(overlap / needed, voxel_size, tuple(np.subtract(coarse.origin_xyz, voxel_size)))


def within_reach(reach: DensityMap, like: DensityMap) -> np.ndarray:
    """Where `regrid(reach, like)` is at least 1; or, if it is nowhere, where it is highest."""
    allowed = np.zeros(like.values_zyx.shape, bool)
    # Only a voxel beside a value of 1 or more can be interpolated to as much.
    matrices, (first, last) = regridding_matrices(reach, like), bounding_box(reach.values_zyx >= 1)
    near = [np.flatnonzero(one[:, a : b + 1].any(1)) for one, a, b in zip(matrices, first, last, strict=True)]
    if all(map(len, near)):
        box = tuple(slice(rows[0], rows[-1] + 1) for rows in near)
        read = tuple(map(slice, np.maximum(first - 1, 0), last + 2))
        along = [one[rows, columns] for one, rows, columns in zip(matrices, box, read, strict=True)]
        allowed[box] = transform_axes(reach.values_zyx[read], along) >= 1
    if allowed.any():
        return allowed
    values = regrid(reach, like)
    return values >= values.max()


@cache
def _directions(count: int) -> np.ndarray:
    directions = np.random.default_rng(0).normal(size=(SPINS, count, 3))
    return directions / np.linalg.norm(directions, axis=2, keepdims=True)


def _convolved(a_zyx: np.ndarray, b_zyx: np.ndarray) -> np.ndarray:
    """The whole convolution of two small arrays."""
    shape = np.add(a_zyx.shape, b_zyx.shape) - 1
    padded = [fft_size(size) for size in shape]
    product = np.multiply(*cores.each(partial(spectrum, shape_zyx=padded), (a_zyx, b_zyx)))
    return from_spectrum(product, padded)[tuple(map(slice, shape))] * math.sqrt(math.prod(padded))
