"""Density maps from and to files."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from jaxfit import cores
from jaxfit.errors import InputError
from jaxfit.io import streams
from jaxfit.io.archive import locate
from jaxfit.io.grids import FileGrid, check_shape, checked_values, cubic_voxel_size, resampled
from jaxfit.io.kinds import require_format
from jaxfit.io.mrc import read_mrc, write_mrc
from jaxfit.io.situs import read_situs
from jaxfit.io.streams import as_text, one_line, open_unpacked
from jaxfit.ops.density_map import DensityMap

UNEVEN_VOXELS = 0.01  # a tomogram's spacings may differ by this share, as binning an odd size makes them
# The maps that have been checked, each with the sum of its values, which shows a change made in place.
_checked: WeakKeyDictionary[DensityMap, float] = WeakKeyDictionary()


def read_map(
    source: str | PathLike[str], *, voxel_size: float | None = None, invert: bool = False
) -> DensityMap:
    """Read a map, on cubic voxels and indexed z, y, x whatever the file's order.

    Args:
        source: An MRC, CCP4 or Situs file, compressed or not, or an accession such as "EMD-1234".
        voxel_size: In Å; overrides the header.
        invert: Whether to negate the density, for a molecule that is darker than its solvent.
    """
    return _remembered(_read(source, voxel_size, partial(checked_values, invert=invert)))


def read_mask(source: str | PathLike[str] | DensityMap, *, voxel_size: float | None = None) -> DensityMap:
    """A map whose values are weights from 0 to 1. Unlike density, they may be constant or mostly high."""

    def weights(values: np.ndarray, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
        values = np.nan_to_num(np.asarray(values, np.float32), posinf=0, neginf=0)
        return np.clip(values / max(float(values.max()), 1e-30), 0, 1), ()

    if not isinstance(source, DensityMap):
        return _read(source, voxel_size, weights)
    check_shape(np.shape(source.values_zyx)[::-1], source.name)
    return dataclasses.replace(
        source,
        values_zyx=weights(source.values_zyx, source.name)[0],
        voxel_size=_checked_voxel_size(source.voxel_size, f"The voxel size of {source.name}"),
        origin_xyz=_checked_origin(source.origin_xyz, source.name),
    )


def read_tomogram(
    source: str | PathLike[str] | DensityMap, *, voxel_size: float | None = None, empty: bool = False
) -> DensityMap:
    """A map that may have either contrast. It is never resampled, since picks count the file's own voxels.

    With `empty`, only the header and the file's length are checked, and zeros stand for the values.
    """
    if voxel_size is not None:
        voxel_size = _checked_voxel_size(voxel_size, "--voxel-size")
    if isinstance(source, DensityMap):
        values = np.asarray(source.values_zyx)
        check_shape(values.shape[::-1], source.name)
        size = voxel_size or _checked_voxel_size(source.voxel_size, f"The voxel size of {source.name}")
        given = dataclasses.replace(source, values_zyx=values, voxel_size=size)
        return given if empty else without_contrast_warning(checked_map(given))
    path, name = locate(source, "map", lambda path, name: _read_grid(path, name, 1.0))
    grid = _read_grid(path, name, voxel_size, empty=empty)
    spacings = np.linalg.norm(grid.steps_xyz, axis=0)
    size = float(f"{np.median(spacings):.7g}")
    if np.ptp(spacings) > UNEVEN_VOXELS * size:
        stated = "×".join(f"{spacing:.4g}" for spacing in spacings)
        raise InputError(f"{name} states voxels of {stated} Å; if they are cubes, give --voxel-size.")
    if size == 1 and voxel_size is None:
        raise InputError(
            f"{name} states a voxel size of 1 Å, as programs do that do not know it; "
            "give the real one with --voxel-size, even if it is 1."
        )
    values, notes = (grid.values_zyx, ()) if empty else checked_values(grid.values_zyx, name, invert=False)
    origin_xyz = _checked_origin(grid.origin_xyz, name)
    return without_contrast_warning(
        DensityMap(values, size, origin_xyz, name, grid.placed_by, grid.warnings + notes)
    )


def without_contrast_warning(density: DensityMap) -> DensityMap:
    kept = tuple(note for note in density.warnings if "inverted contrast" not in note)
    return dataclasses.replace(density, warnings=kept)


def checked_map(density: DensityMap, *, invert: bool = False) -> DensityMap:
    """A map built in memory, with the checks, repairs and notices that `read_map` gives a file.

    A map is checked once. A second check could not know that the first had inverted it.
    """
    if not invert and density in _checked and _checked[density] == _total(density):
        return density
    name, values = one_line(density.name), np.asarray(density.values_zyx)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} holds values of type {values.dtype}; give an array of real numbers.")
    check_shape(values.shape[::-1], name)
    size = _checked_voxel_size(density.voxel_size, f"The voxel size of {name}")
    origin_xyz = _checked_origin(density.origin_xyz, name)
    values, notes = checked_values(values, name, invert=invert)
    earlier = without_contrast_warning(density).warnings  # judged anew above
    return _remembered(
        dataclasses.replace(
            density, values_zyx=values, voxel_size=size, origin_xyz=origin_xyz, warnings=(*earlier, *notes)
        )
    )


def write_map(density: DensityMap, path: str | PathLike[str]) -> None:
    """Write a float32 MRC file whose NSTART and ORIGIN agree, so that every program puts it in one place.

    NSTART counts whole voxels. If the origin is not a multiple of the voxel size, the density is
    interpolated at the nearest grid whose origin is, and it stays where it was in space.

    Args:
        density: The map.
        path: The file, which is compressed if its name ends in .gz or .bz2.
    """
    size = _checked_voxel_size(density.voxel_size, f"The voxel size of {density.name}")
    if np.abs(_checked_origin(density.origin_xyz, density.name)).max() / size >= 2**31:
        raise InputError(f"{density.name} lies too many voxels from zero for an MRC file; move its origin.")
    write_mrc(density, path)


def _read(
    source: str | PathLike[str],
    voxel_size: float | None,
    check: Callable[[np.ndarray, str], tuple[np.ndarray, tuple[str, ...]]],
) -> DensityMap:
    if voxel_size is not None:
        voxel_size = _checked_voxel_size(voxel_size, "--voxel-size")
    # Any voxel size will do for the check: a whole download is kept even if its header needs --voxel-size.
    path, name = locate(source, "map", lambda path, name: _read_grid(path, name, 1.0))
    grid = _read_grid(path, name, voxel_size)
    try:
        values, notes = check(grid.values_zyx, name)
        grid = dataclasses.replace(grid, values_zyx=values, warnings=grid.warnings + notes)
        if (size := cubic_voxel_size(grid)) is None:
            grid = resampled(grid, name)
            size = float(grid.steps_xyz[0, 0])
            if not np.isfinite(grid.values_zyx).all():
                raise InputError(f"{name} holds values too large to resample; scale the density down.")
    except MemoryError:
        raise InputError(f"{name} does not fit in memory; bin or crop the map.") from None
    origin_xyz = _checked_origin(grid.origin_xyz, name)
    return DensityMap(grid.values_zyx, size, origin_xyz, name, grid.placed_by, grid.warnings)


def _read_grid(path: Path, name: str, voxel_size: float | None, *, empty: bool = False) -> FileGrid:
    file_format = require_format(path, name, "map")
    with open_unpacked(path, name) as stream:
        if file_format == "situs":
            with as_text(stream) as text:
                return read_situs(text, name, voxel_size)
        return read_mrc(stream, name, voxel_size, path.stat().st_size, empty=empty)


def _remembered(density: DensityMap) -> DensityMap:
    _checked[density] = _total(density)
    return density


def _total(density: DensityMap) -> float:
    @np.errstate(over="ignore", invalid="ignore")
    def total(planes: np.ndarray) -> float:
        return float(planes.sum())

    return sum(cores.over_planes(total, density.values_zyx))


def _checked_voxel_size(voxel_size: float, subject: str) -> float:
    try:
        size = float(voxel_size)
    except (TypeError, ValueError):
        size = math.nan
    if not streams.MIN_VOXEL_ANGSTROM < size < streams.MAX_VOXEL_ANGSTROM:
        raise InputError(f"{subject} is {one_line(voxel_size)}; give one positive number, in Å.")
    return size


def _checked_origin(origin_xyz: tuple[float, ...] | np.ndarray, name: str) -> tuple[float, float, float]:
    origin = np.asarray(origin_xyz, dtype=np.float64)
    if origin.shape != (3,) or not (np.abs(origin) < streams.MAX_COORDINATE_ANGSTROM).all():
        raise InputError(f"{name} has the impossible origin {one_line(origin)}; set it to x, y, z in Å.")
    x, y, z = (origin + 0.0).tolist()  # adding zero turns -0.0 into 0.0
    return x, y, z
