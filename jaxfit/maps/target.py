"""The map as a score sees it: its envelope, and filtered copies at any resolution."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from jaxfit.maps.boxes import bounding_box
from jaxfit.maps.cut_edges import continue_past_cut
from jaxfit.maps.filtering import FilteredMap, Filtering, sample_envelope
from jaxfit.maps.filters import resample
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
    _filterings: dict[tuple, Filtering] = field(default_factory=dict, init=False, repr=False)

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
        trimmed = resample(density, density.voxel_size, box_zyx=self.box_zyx)
        inside = sample_envelope(self.envelope, trimmed).of(trimmed.values_zyx)
        above = inside[inside > self.solvent].astype(float) - self.solvent
        return self.solvent + (typical_density(above) / 2 if above.size else 0.0)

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

    def filtering(self, resolution: float, voxel_size: float, settings: Settings) -> Filtering:
        score = settings.scorer
        key = (resolution, voxel_size, score.map_filter, score.weigh_by_signal, settings.dtype)
        if key not in self._filterings:
            sigma = SIGMA_PER_RESOLUTION * np.sqrt(max(resolution**2 - self.resolution**2, 0))
            weighs = score.weigh_by_signal
            self._filterings[key] = Filtering(
                source=self.weighted if weighs else self.uncut,
                box_zyx=None if weighs else self.box_zyx,
                solvent=0.0 if weighs else self.solvent,
                sigma=sigma,
                voxel_size=voxel_size,
                resolution=resolution,
                map_filter=score.map_filter,
                envelope=self.envelope,
                mask=self.mask,
                dtype=settings.dtype,
            )
        return self._filterings[key]

    def filtered(self, resolution: float, voxel_size: float, settings: Settings) -> FilteredMap:
        return self.filtering(resolution, voxel_size, settings).whole

    @property
    def largest_radius(self) -> float:
        """The radius of gyration, in Å, beyond which a body is far too large for the box."""
        sides = np.multiply(self.density.values_zyx.shape, self.density.voxel_size)
        return float(OVERSIZE * np.linalg.norm(sides) / np.sqrt(12))

    def has_room_for(self, body: Body) -> bool:
        return body.gyration_radius <= self.largest_radius

    def reach(self, body: Body) -> DensityMap:
        """At least 1 wherever the body's centre could be."""
        return reach_of(body, self.envelope)

    def allowed_zyx(self, body: Body, like: DensityMap) -> np.ndarray:
        """The voxels of a grid at which the body's centre could be; failing any, the likeliest."""
        return within_reach(self.reach(body), like)
