"""Two half maps, checked against the map that they are the halves of."""

import os
from collections.abc import Sequence

import numpy as np

from jaxfit.api.inputs import MapSource, load_map
from jaxfit.errors import InputError
from jaxfit.maps.filters import resample
from jaxfit.maps.target import Target
from jaxfit.ops.density_map import DensityMap

GRID_TOLERANCE_VOXELS = 0.1  # at either end of the box; headers round the cell and the origin
SAME_MAP_CORRELATION = 1 - 1e-6  # what rounding leaves of a copy, even a rescaled one
SAME_MOLECULE_CORRELATION = 0.5  # low, since the map may have been masked and its halves not


def load_half_maps(sources: Sequence[MapSource], density: DensityMap) -> tuple[DensityMap, DensityMap]:
    """Read two independent reconstructions that lie on the grid of `density`."""
    if isinstance(sources, str | os.PathLike) or not isinstance(sources, Sequence) or len(sources) != 2:
        raise InputError("half maps come as a pair; give exactly two")
    first, second = (load_map(source) for source in sources)
    for half in (first, second):
        if not _same_grid(half, density):
            raise InputError(
                f"the half map {half.name} ({_grid(half)}) is not on the grid of {density.name} "
                f"({_grid(density)}); give the half maps of this reconstruction"
            )
        if _are_copies(half.values_zyx, density.values_zyx):
            raise InputError(
                f"the half map {half.name} is {density.name} itself; give the two independent halves"
            )
    if _are_copies(first.values_zyx, second.values_zyx):
        raise InputError(
            f"the half maps {first.name} and {second.name} hold the same density; "
            "give the two independent halves"
        )
    return first, second


def require_same_molecule(halves: Sequence[DensityMap], target: Target) -> None:
    """Compared blurred, and round the molecule, so that neither noise nor sharpening nor a mask matters."""
    voxel_size = target.envelope.voxel_size
    whole, first, second = (
        resample(one, voxel_size, sigma=voxel_size, box_zyx=target.box_zyx).values_zyx.ravel()
        for one in (target.density, *halves)
    )
    with np.errstate(invalid="ignore", divide="ignore"):  # a part of a map may be flat
        correlation = np.corrcoef(whole, first + second)[0, 1]
    if not correlation > SAME_MOLECULE_CORRELATION:
        raise InputError(
            f"the half maps {halves[0].name} and {halves[1].name} do not show the molecule of "
            f"{target.density.name} ({correlation:.0%} correlation); give the halves of this reconstruction"
        )


def _same_grid(half: DensityMap, density: DensityMap) -> bool:
    shape = density.values_zyx.shape
    ends_zyx = np.array([(0, 0, 0), shape])
    offsets_voxels = density.to_index_zyx(half.to_xyz(ends_zyx)) - ends_zyx
    return half.values_zyx.shape == shape and bool(abs(offsets_voxels).max() < GRID_TOLERANCE_VOXELS)


def _grid(density: DensityMap) -> str:
    box = " × ".join(map(str, density.values_zyx.shape[::-1]))
    origin = ", ".join(f"{value:.2f}" for value in density.origin_xyz)
    return f"{box} voxels of {density.voxel_size:.4g} Å from {origin} Å"


def _are_copies(first_zyx: np.ndarray, second_zyx: np.ndarray) -> bool:
    step = 1 + min(first_zyx.shape) // 128  # a sample is enough
    a, b = (values[::step, ::step, ::step].astype(float).ravel() for values in (first_zyx, second_zyx))
    a, b = a - a.mean(), b - b.mean()
    return bool(abs(a @ b) >= SAME_MAP_CORRELATION * np.sqrt((a @ a) * (b @ b)))
