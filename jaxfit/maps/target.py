"""The map as a score sees it: its envelope, and filtered copies at any resolution."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from jaxfit.maps.boxes import bounding_box
from jaxfit.maps.cut_edges import continue_past_cut
from jaxfit.maps.filters import apply_filter, low_passed, radial_power, regrid, resample
from jaxfit.maps.reach import reach_of, within_reach
from jaxfit.maps.signal import weigh_by_signal
from jaxfit.maps.simulation import typical_density
from jaxfit.models.body import Body
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION
from jaxfit.settings import Settings

TRIM_MARGIN = 10.0  # Å kept round the envelope, on top of one resolution length
OVERSIZE = 1.5  # a body's radius of gyration over that of the map's whole box


@dataclass(frozen=True, eq=False)
class FilteredMap:
    """The map at one resolution: trimmed, filtered, and scaled to variance 1 in its envelope."""

    density: DensityMap
    resolution: float
    envelope_voxels: int

    @property
    def oversampling(self) -> int:
        """Every how many voxels a template of this resolution needs to be sampled."""
        return max(1, int(self.resolution / (4 * self.density.voxel_size)))

    @cached_property
    def power(self) -> tuple[np.ndarray, np.ndarray]:
        """`radial_power` of the map and of its square, as mean squares over the envelope."""
        values = self.density.values_zyx
        return radial_power(values) / self.envelope_voxels, radial_power(values**2) / self.envelope_voxels

    @cached_property
    def thinned(self) -> tuple[np.ndarray, np.ndarray]:
        """The map and its square, low-passed so that they may be read every `oversampling` voxels."""
        values = self.density.values_zyx
        return low_passed(values, self.oversampling), low_passed(values**2, self.oversampling)


@dataclass(frozen=True, eq=False)
class Target:
    """A map prepared once for any number of bodies."""

    density: DensityMap
    resolution: float
    envelope: DensityMap  # 1 in the molecule, 0 in solvent, on a coarse grid
    solvent: float  # the density outside the envelope
    mask: DensityMap | None = None  # the user's; density outside it is ignored
    repaired: DensityMap | None = None  # `density` without its bright spots, if it had any
    warnings: tuple[str, ...] = ()  # about what was left out of the envelope
    half_maps: tuple[DensityMap, ...] | None = None  # both, on the grid of `density`
    _filtered: dict[tuple, FilteredMap] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def box_zyx(self) -> np.ndarray:
        """The first and last voxel of the part of the map worth keeping."""
        corners_xyz = self.envelope.to_xyz(bounding_box(self.envelope.values_zyx > 0))
        corners_xyz += np.array([[-1], [1]]) * (TRIM_MARGIN + self.resolution)
        last = np.subtract(self.density.values_zyx.shape, 1)
        return np.clip(np.rint(self.density.to_index_zyx(corners_xyz)), 0, last).astype(int)

    @cached_property
    def uncut(self) -> DensityMap:
        """What is filtered and scored."""
        return continue_past_cut(self.repaired or self.density, self.resolution)

    @cached_property
    def weighted(self) -> DensityMap:
        """The part in `box_zyx`, with each frequency weighed by its signal. Its solvent is 0."""
        voxel_size = max(self.density.voxel_size, self.resolution / 4)
        density, *halves = (
            resample(one, voxel_size, box_zyx=self.box_zyx) for one in (self.uncut, *(self.half_maps or ()))
        )
        above = replace(density, values_zyx=density.values_zyx - self.solvent)
        return weigh_by_signal(above, self.envelope, self.resolution, halves, self.mask)

    @cached_property
    def contour(self) -> float:
        """A level that outlines the molecule: halfway from solvent to its typical density."""
        density = self.repaired or self.density
        inside, _ = self._sample_inside(resample(density, density.voxel_size, box_zyx=self.box_zyx))
        above = inside[inside > self.solvent].astype(float) - self.solvent
        return self.solvent + (typical_density(above) / 2 if above.size else 0.0)

    def _sample_inside(self, density: DensityMap) -> tuple[np.ndarray, int]:
        """A map's values inside the envelope, from every `step`th voxel of each axis; and that step."""
        step = max(1, int(density.values_zyx.size ** (1 / 3) / 64))
        thin = DensityMap(
            density.values_zyx[::step, ::step, ::step], step * density.voxel_size, density.origin_xyz
        )
        inside = regrid(self.envelope, thin) > 0.25
        return thin.values_zyx[inside] if inside.sum() > 1 else thin.values_zyx.ravel(), step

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
        )

    def filtered(self, resolution: float, voxel_size: float, settings: Settings) -> FilteredMap:
        score = settings.scorer
        key = (resolution, voxel_size, score.map_filter, score.weigh_by_signal, settings.dtype)
        if key not in self._filtered:
            sigma = SIGMA_PER_RESOLUTION * np.sqrt(max(resolution**2 - self.resolution**2, 0))
            if score.weigh_by_signal:
                density, solvent = resample(self.weighted, voxel_size, sigma=sigma), 0.0
            else:
                density, solvent = (
                    resample(self.uncut, voxel_size, sigma=sigma, box_zyx=self.box_zyx),
                    self.solvent,
                )
            values = density.values_zyx.astype(settings.dtype, copy=False)
            values = apply_filter(score.map_filter, values, voxel_size, resolution, solvent)
            density = DensityMap(values, voxel_size, density.origin_xyz)
            inside, step = self._sample_inside(density)
            values /= float(inside.std(dtype=float)) or 1
            if self.mask is not None:
                values *= regrid(self.mask, density)
            self._filtered[key] = FilteredMap(density, resolution, inside.size * step**3)
        return self._filtered[key]

    def has_room_for(self, body: Body) -> bool:
        sides = np.multiply(self.density.values_zyx.shape, self.density.voxel_size)
        return bool(body.gyration_radius <= OVERSIZE * np.linalg.norm(sides) / np.sqrt(12))

    def reach(self, body: Body) -> DensityMap:
        """At least 1 wherever the body's centre could be."""
        return reach_of(body, self.envelope)

    def allowed_zyx(self, body: Body, like: DensityMap) -> np.ndarray:
        """The voxels of a grid at which the body's centre could be; failing any, the likeliest."""
        return within_reach(self.reach(body), like)
