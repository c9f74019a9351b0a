"""A tomogram cut into tiles of one shape, so that a device's memory and program do not depend on its size.

A tile is a *core*, whose voxels are searched, inside a *halo* that the particles at its faces reach into. The
cores cover the *search grid*. That is the tomogram's own, or a coarser one if the particle spans many voxels.
The two grids share their first voxel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfit import cores
from jaxfit.maps.band import TAIL_VOXELS
from jaxfit.ops.arrays import fft_size

MOST_SEARCH_RADIUS = 12  # voxels; finer detail is left to the refinement
SHRINKINGS = (1.0, 0.75, 0.5)  # of the search grid's shape against the tomogram's
MOST_RADIUS = MOST_SEARCH_RADIUS / SHRINKINGS[-1]  # voxels; a finer tomogram is binned first
WHOLE = 3  # a multiple of this many search voxels is a whole number of the tomogram's, at every shrinking
MARGIN_RADII = 0.6  # nearer to a face, so much of a particle is cut off that its mirror image would count
SIDES = (48, 60, 72, 96, 108, 120, 144)  # of a tile. They suit an FFT, and are few, since each is compiled.


class Tiling(NamedTuple):
    """The shapes, in search voxels, that a compiled program depends on."""

    shrinking: float
    box: int  # round a particle
    halo: int
    margin: int  # at the faces of the tomogram, where no particle is centred
    shape_zyx: tuple[int, ...]  # of a tile

    @property
    def core_zyx(self) -> tuple[int, ...]:
        return tuple(side - 2 * self.halo for side in self.shape_zyx)

    @property
    def fine_shape_zyx(self) -> tuple[int, ...]:
        """Of a tile, in the tomogram's voxels."""
        return tuple(round(side / self.shrinking) for side in self.shape_zyx)

    @property
    def fine_box(self) -> int:
        return fft_size(math.ceil(self.box / self.shrinking))

    def grid_shape_zyx(self, tomogram_shape_zyx: tuple[int, ...]) -> np.ndarray:
        return np.ceil(np.multiply(tomogram_shape_zyx, self.shrinking)).astype(int)

    def corners_zyx(self, tomogram_shape_zyx: tuple[int, ...]) -> np.ndarray:
        """The first voxel (tiles, 3) of each core."""
        counts = -(-(self.grid_shape_zyx(tomogram_shape_zyx) - 2 * self.margin) // self.core_zyx)
        return self.margin + np.indices(counts).reshape(3, -1).T * self.core_zyx

    def cut(self, values_zyx: np.ndarray, corner_zyx: np.ndarray, tile_zyx: np.ndarray) -> None:
        """Fill a tile, at the tomogram's own voxels. Beyond its faces the tomogram counts as mirrored."""
        first_zyx = np.rint((corner_zyx - self.halo) / self.shrinking).astype(int)
        z, y, x = (
            np.pad(np.arange(size), side, "symmetric")[first + side : first + 2 * side]
            for size, first, side in zip(values_zyx.shape, first_zyx, tile_zyx.shape, strict=True)
        )
        rows = values_zyx[:, :, x.min() : x.max() + 1]

        def fill(slab: slice) -> None:
            rows[z[slab, None], y].take(x - x.min(), axis=2, out=tile_zyx[slab], mode="clip")

        cores.for_slabs(fill, len(z), tile_zyx[0].size)


def make_tiling(tomogram_shape_zyx: tuple[int, ...], radius_voxels: float) -> Tiling:
    """The tiles with the fewest voxels in all, for a particle of that radius in the tomogram's voxels."""
    shrinking = next((one for one in SHRINKINGS if one * radius_voxels <= MOST_SEARCH_RADIUS), SHRINKINGS[-1])
    box = fft_size(math.ceil(2 * (shrinking * radius_voxels + TAIL_VOXELS)))
    halo, margin = (
        WHOLE * math.ceil(box / 2 / WHOLE),
        WHOLE * round(MARGIN_RADII * shrinking * radius_voxels / WHOLE),
    )
    margin = min(margin, int(shrinking * min(tomogram_shape_zyx) - 1) // (2 * WHOLE) * WHOLE)

    def best_side(size: int) -> int:
        searched = math.ceil(size * shrinking) - 2 * margin
        return min(
            (side for side in SIDES if side > 2 * halo),
            key=lambda side: side * math.ceil(searched / (side - 2 * halo)),
        )

    return Tiling(shrinking, box, halo, margin, tuple(map(best_side, tomogram_shape_zyx)))


@dataclass(frozen=True)
class OnDemand:
    """Items for `sharding.stream` that are made only when a device of this process is to get them."""

    corners_zyx: np.ndarray
    shape: tuple[int, ...]
    dtype: type
    fill: Callable[[np.ndarray, np.ndarray], None]  # given a corner, and the item's array

    def __len__(self) -> int:
        return len(self.corners_zyx)

    def take(self, indices: np.ndarray, axis: int) -> np.ndarray:
        items: np.ndarray = np.empty((*indices.shape, *self.shape), self.dtype)
        for place, index in np.ndenumerate(indices):
            self.fill(self.corners_zyx[index], items[place])
        return items
