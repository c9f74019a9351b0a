"""A template to be matched in a map, as the built-in engines take it; and what every engine returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Real

from jaxfit import ops
from jaxfit.errors import InputError
from jaxfit.maps.filtering import FilteredMap, Source
from jaxfit.maps.filters import apply_filter
from jaxfit.maps.grids import bounding_box, cut_box
from jaxfit.maps.template import Template
from jaxfit.ops.arrays import fft_size, round_up, shareable_zeros
from jaxfit.ops.correlation import checked_operands, in_turn, map_spectra, score_everywhere, sums_by_fft
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.scores import Score
from jaxfit.runtime import devices
from jaxfit.runtime.monitor import Work
from jaxfit.settings import require_positive

Details: TypeAlias = Mapping[str, str | float]


class _ScoresAndIndices(NamedTuple):
    scores: Float[np.ndarray, "..."]
    rotation_indices: Int[np.ndarray, "..."]


class BestRotations(_ScoresAndIndices):
    """A pair: for each position the best score, and which of the rotations gave it."""

    details: Details = MappingProxyType({})  # what the engine chose and measured; not part of the pair

    def with_details(self, details: Details) -> "BestRotations":
        described = BestRotations(*self)
        described.details = {**self.details, **details}
        return described

    def reshaped(self, shape: tuple[int, ...]) -> "BestRotations":
        return BestRotations(*(array.reshape(shape) for array in self)).with_details(self.details)


def template_matching(
    map_zyx: Real[ArrayLike, "z y x"],
    template_zyx: Real[ArrayLike, "depth height width"],
    mask_zyx: Real[ArrayLike, "depth height width"],
    score: str | Score = "ncc",
    *,
    voxel_size: float = 1.0,
    resolution: float | None = None,
    where_zyx: Bool[ArrayLike, "z y x"] | None = None,
) -> "Problem":
    """The function from a rotation to `ops.correlate` of the map with the turned template and mask.

    Unlike a function of your own, it can be searched by every engine of `exhaustive_search`. The template is
    filtered before it is turned. It turns about its voxel `shape // 2`, and its box does not cut it off.

    Args:
        map_zyx: The map, with solvent at about zero, as it is outside the box.
        template_zyx: What to look for, on voxels of the same size.
        mask_zyx: The weight of each of the template's voxels, from 0 to 1.
        score: "ncc", "cc", "ncc-laplacian", "cc-laplacian" or a `jaxfit.Score`.
        voxel_size: In Å.
        resolution: Of the template, in Å; by default two voxels. "lowrank" saves time by leaving finer
            detail out of its estimates, and the filters of a `Score` of your own get it too.
        where_zyx: The voxels to search, if not all. The scores then are flat, as `map_zyx[where_zyx]` is.
    """
    *volumes, score = checked_operands(map_zyx, template_zyx, mask_zyx, score)
    values, template, mask = (np.array(volume, volumes[0].dtype) for volume in volumes)
    voxel_size = require_positive("voxel_size", voxel_size, "Å")
    resolution = require_positive("resolution", 2 * voxel_size if resolution is None else resolution, "Å")
    allowed_zyx = np.ones(values.shape, bool) if where_zyx is None else np.array(where_zyx, bool)
    if allowed_zyx.shape != values.shape or not allowed_zyx.any():
        raise InputError(f"where_zyx is all false or not of shape {values.shape}; mark voxels of the map")
    if not all(np.isfinite(volume).all() for volume in (values, template, mask)):
        raise InputError("the map, the template or its mask holds NaN or infinity; replace those values")
    if mask.min() < 0 or not mask.any():
        raise InputError("the mask is negative or all zero; give weights from 0 to 1")

    density, whole_box = (DensityMap(one, voxel_size) for one in (values, np.ones_like(values)))
    source = Source(density, 0.0, whole_box, None, voxel_size, values.dtype.name)
    template = apply_filter(score.template_filter, template, voxel_size, resolution)
    if score.compare == "cc":  # which has no mask but the template's own zeros
        template = template * (mask > 0)
    origin_xyz = tuple(-voxel_size * (np.array(mask.shape[::-1]) // 2))
    return Problem(
        FilteredMap(source, resolution, voxel_size, 0.0, score.map_filter),
        Template(DensityMap(np.asarray(template), voxel_size, origin_xyz), mask, score),
        allowed_zyx,
        shape=values.shape if where_zyx is None else (-1,),
        margin=1,  # interpolation spreads a mask with a sharp edge beyond its last voxel
    )


@dataclass(frozen=True, eq=False)
class Problem:
    """A template, the map it is tried in, and the voxels at which its centre is tried.

    The turned template is read inside a ball of `radius` voxels. Engines work in a box that holds
    that ball at every position, so no pose wraps round. The *span* is the box round the positions.
    """

    filtered: FilteredMap
    template: Template
    allowed_zyx: np.ndarray = field(repr=False)  # bool, on the filtered map's grid
    shape: tuple[int, ...] = (-1,)  # in which the positions' scores are returned
    margin: int = 0  # voxels added to the radius

    def __call__(self, rotation: Float[Array, "3 3"]) -> Array:
        """The score at each position, with the template in one rotation."""
        with jax.ensure_compile_time_eval():  # so that a search transforms the map only once
            spectra = self.spectra()
        score, sums = self.template.score, partial(sums_by_fft, spectra, shape_zyx=self.padded_span_shape)
        template_zyx, mask_zyx = (ops.rotate(cube, rotation) for cube in self.cubes)
        ordered = sums if callable(score.compare) else in_turn(sums, after=spectra.real)
        scores = scores_in_ball(score, template_zyx, mask_zyx, ordered)
        return scores[tuple(self.positions_zyx)].reshape(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.template.mask_zyx.dtype

    @cached_property
    def radius(self) -> int:
        return round_up(self.template.radius_voxels() + self.margin, per_octave=8)

    @cached_property
    def cubes(self) -> tuple[np.ndarray, np.ndarray]:
        """The template and its mask, in cubes that just hold the ball."""
        return self.template.cubes(self.radius)

    @cached_property
    def span_zyx(self) -> np.ndarray:
        """The first and last allowed voxel on each axis."""
        return bounding_box(self.allowed_zyx)

    @cached_property
    def span_allowed_zyx(self) -> np.ndarray:
        return self.allowed_zyx[tuple(map(slice, self.span_zyx[0], self.span_zyx[1] + 1))]

    @cached_property
    def positions_zyx(self) -> np.ndarray:
        """The allowed voxels, counted from the span's first, shape (3, positions)."""
        return np.array(np.nonzero(self.span_allowed_zyx))

    @property
    def position_count(self) -> int:
        return len(self.flat_positions)

    @property
    def padded_span_shape(self) -> tuple[int, ...]:
        return tuple(round_up(size, per_octave=8) for size in self.span_allowed_zyx.shape)

    @property
    def fft_shape(self) -> tuple[int, ...]:
        return tuple(fft_size(size + 2 * self.radius) for size in self.padded_span_shape)

    def spectra(self) -> jax.Array:
        """`map_spectra` of the box of `fft_shape` that starts one radius before the span."""
        box = cut_box(self.filtered.density.values_zyx, self.span_zyx[0] - self.radius, self.fft_shape)
        return devices.jitted(map_spectra, channels=self.template.score.channels)(box)

    @cached_property
    def _border(self) -> int:
        """Voxels of zeros round a flat map; of few sizes, so that many templates share one copy.

        It is no wider than the balls need, since XLA copies what it reads of a map beyond a GPU's cache. The
        bricks that cover a ball may stand one plane out of it.
        """
        margin = min(*self.span_zyx[0], *(self.allowed_zyx.shape - self.span_zyx[1] - 1))
        return round_up(max(self.radius + 2 - margin, 16), per_octave=4)

    @property
    def _flat_shape(self) -> tuple[int, ...]:
        return tuple(size + 2 * self._border for size in self.allowed_zyx.shape)

    def flat_maps(self, *, thinned: bool = False) -> list[jax.Array]:
        """The filtered map, or it and its square thinned, bordered and flat on the devices."""

        def flatten() -> list[np.ndarray]:
            maps = self.filtered.thinned if thinned else [self.filtered.density.values_zyx]
            used = math.prod(self._flat_shape)
            size = round_up(max(used, 2**21), per_octave=1 if used < 2**23 else 2)
            flats = [shareable_zeros(size, values.dtype) for values in maps]
            for flat, values in zip(flats, maps, strict=True):
                flat[:used].reshape(self._flat_shape)[(slice(self._border, -self._border),) * 3] = values
            return flats

        return devices.resident(self.filtered, ("flat", thinned, self._border), flatten)

    def flat_offsets(self, offsets_zyx: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
        """Offsets (3, ...) in voxels as offsets into `flat_maps`."""
        _, rows, columns = self._flat_shape
        return ((offsets_zyx[0] * rows + offsets_zyx[1]) * columns + offsets_zyx[2]).astype(
            np.int32, copy=False
        )

    @property
    def flat_strides_zyx(self) -> np.ndarray:
        """The offset into `flat_maps` of one voxel along each axis."""
        return self.flat_offsets(np.eye(3, dtype=np.int32))

    @cached_property
    def flat_positions(self) -> np.ndarray:
        """The allowed voxels as indices into `flat_maps`, in ascending order."""
        ranges = (
            np.arange(first, last + 1, dtype=np.int32) for first, last in self.span_zyx.T + self._border
        )
        return self.flat_offsets(np.ix_(*ranges))[self.span_allowed_zyx]

    def voxels_zyx(self, positions: np.ndarray) -> np.ndarray:
        """Where some of the positions lie on the filtered map's grid, shape (n, 3)."""
        return np.stack(np.unravel_index(self.flat_positions[positions], self._flat_shape), -1) - self._border

    def centres_xyz(self, positions: np.ndarray) -> np.ndarray:
        return self.filtered.grid.to_xyz(self.voxels_zyx(positions))

    def score_map(self, scores: np.ndarray) -> DensityMap:
        """Scores as a map that overlays the input; zero where the search did not go."""
        values = np.zeros(self.allowed_zyx.shape, np.float32)
        values[self.allowed_zyx] = scores
        return DensityMap(values, self.filtered.voxel_size, self.filtered.grid.origin_xyz, "score")

    def work(self, rotations: np.ndarray, *method: object) -> Work:
        """What saved state knows a search by. `method` is the engine, and any option that it has."""
        return lambda: (*method, self.allowed_zyx, self.filtered.density.values_zyx, *self.cubes, rotations)


def scores_in_ball(
    score: Score, template_zyx: Array, mask_zyx: Array, sums: Callable[[Array, int], Array]
) -> Array:
    """`score_everywhere` for turned cubes, of which only the ball counts."""
    radius = len(mask_zyx) // 2
    ball = ((np.indices(mask_zyx.shape) - radius) ** 2).sum(0) <= radius**2
    scores = score_everywhere(score, template_zyx * ball, mask_zyx * ball, sums)
    if np.ndim(scores) != 3:
        raise InputError(f"{score} gives no score for each position; build it from sum_with_map")
    return scores


@lru_cache(maxsize=16)
def ball_offsets(radius: int, *, step: int = 1, octant: bool = False) -> np.ndarray:
    """The offsets (3, n) within `radius` that are multiples of `step`; or only those with none negative."""
    along = step * np.arange(0 if octant else -(radius // step), radius // step + 1)
    inside = along[:, None, None] ** 2 + along[:, None] ** 2 + along**2 <= radius**2
    offsets_zyx = along.astype(np.int32)[np.array(np.nonzero(inside))]
    offsets_zyx.flags.writeable = False  # every caller shares it
    return offsets_zyx
