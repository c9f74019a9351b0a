"""Reading MRC and CCP4 maps.

The header layout and the modes are mrcfile's. Its reader is not used: it allocates whatever a header claims,
and takes a map with space group 0 or 401 for a stack.
"""

from __future__ import annotations

import io
import math
import os
from typing import Any

import numpy as np
from mrcfile.dtypes import HEADER_DTYPE
from mrcfile.utils import dtype_from_mode

from jaxfit.errors import InputError
from jaxfit.io import limits
from jaxfit.io.grids import FileGrid, check_memory, check_shape
from jaxfit.io.streams import CHUNK_BYTES, read_up_to

_REAL_MODES = (0, 1, 2, 6, 12)
_OTHER_MODES = {3: "complex numbers", 4: "complex numbers", 16: "colours", 101: "4-bit values"}
_IMOD_STAMP = 1146047817


def parse_header(head: bytes) -> Any | None:
    """The header record in the byte order that makes sense of it. Machine stamps are too often wrong."""
    if len(head) < HEADER_DTYPE.itemsize:
        return None
    candidates = []
    for order in ("<", ">"):
        header = np.frombuffer(head, HEADER_DTYPE.newbyteorder(order), count=1).view(np.recarray)[0]
        shape = _integers(header, "nx", "ny", "nz")
        axes_valid = sorted(_integers(header, "mapc", "mapr", "maps")) == [1, 2, 3]
        recognised = axes_valid or head[208:211] == b"MAP" or max(shape) < 2**14
        if recognised and min(shape) > 0 and int(header.mode) in (*_REAL_MODES, *_OTHER_MODES):
            candidates.append((not axes_valid, math.prod(shape), order, header))
    return min(candidates)[-1] if candidates else None


def read_mrc(stream: io.BufferedIOBase, name: str, voxel_size: float | None, file_bytes: int) -> FileGrid:
    """The grid of an unpacked MRC stream; `file_bytes` is the size on disk."""
    head = stream.read(HEADER_DTYPE.itemsize)
    header = parse_header(head)
    if header is None:
        raise InputError(f"{name} has no valid MRC header; copy or download it again.")
    if (mode := int(header.mode)) in _OTHER_MODES:
        raise InputError(f"{name} holds {_OTHER_MODES[mode]} (mode {mode}); save it as a real map in mode 2.")
    shape_crs = _integers(header, "nx", "ny", "nz")
    check_shape(shape_crs, name)
    notes: list[str] = []
    if head[208:211] != b"MAP":
        notes.append(f"{name} has no 'MAP ' tag; it was read as an MRC file all the same.")
    elif head[212] not in (0x44, 0x11):
        notes.append(f"{name} has no valid machine stamp; the byte order was taken from the header's values.")

    axes_crs = _integers(header, "mapc", "mapr", "maps")
    if axes_crs == (0, 0, 0):
        notes.append(f"{name} states no axis order; x, y, z is assumed.")
        axes_crs = (1, 2, 3)
    if sorted(axes_crs) != [1, 2, 3]:
        raise InputError(f"{name} has the impossible axis order {axes_crs}; correct MAPC, MAPR and MAPS.")
    crs_of_xyz = np.argsort(axes_crs)
    steps_xyz = _steps_xyz(header, np.array(shape_crs)[crs_of_xyz], voxel_size, name, notes)
    start_xyz = np.array(_integers(header, "nxstart", "nystart", "nzstart"))[crs_of_xyz]
    origin_xyz, placed_by = _origin_xyz(header, steps_xyz, start_xyz, voxel_size is not None, name, notes)

    values_src = _read_values(stream, header, name, file_bytes, notes).reshape(shape_crs[::-1])
    if mode == 0 and _is_unsigned(values_src, header, head):
        notes.append(f"{name} stores its bytes unsigned (0 to 255), against the standard; they were read so.")
        values_src = values_src.view(np.uint8)
    return FileGrid(
        values_src.transpose(2 - crs_of_xyz[::-1]), steps_xyz, origin_xyz, placed_by, tuple(notes)
    )


def _integers(header: Any, *fields: str) -> tuple[int, ...]:
    return tuple(int(header[field]) for field in fields)


def _decimals(record: Any) -> np.ndarray:
    """Three float32 fields as the decimals that were meant: 1.1, not 1.10000002."""
    return np.array([float(str(record[field])) for field in record.dtype.names])


def _steps_xyz(
    header: Any, shape_xyz: np.ndarray, voxel_size: float | None, name: str, notes: list[str]
) -> np.ndarray:
    """Columns: the displacement of one step along each axis of the cell, with a along x and b in xy."""
    if voxel_size is None:
        intervals = np.array(_integers(header, "mx", "my", "mz"))
        spacings = _decimals(header.cella) / np.where(intervals > 0, intervals, shape_xyz)
        if not ((spacings > 1e-4) & (spacings < 1e5)).all():
            stated = "×".join(dict.fromkeys(f"{s:.4g}" for s in spacings))
            raise InputError(
                f"{name} states a voxel size of {stated} Å; give the real one with --voxel-size."
            )
        if intervals.min() <= 0:
            notes.append(f"{name} states no sampling (MX, MY, MZ); the cell is taken to span the box.")
    else:
        spacings = np.full(3, voxel_size)
    angles_deg = _decimals(header.cellb)
    angles_deg[angles_deg == 0] = 90.0
    if ((angles_deg > 0) & (angles_deg < 180)).all():
        cos_a, cos_b, cos_c = np.cos(np.radians(angles_deg)).round(12)
        sin_c = math.sqrt(max(1 - cos_c**2, 1e-12))
        lean = (cos_a - cos_b * cos_c) / sin_c
        if (height_squared := 1 - cos_b**2 - lean**2) > 1e-4 and sin_c > 0.01:
            return (
                np.array([[1, cos_c, cos_b], [0, sin_c, lean], [0, 0, math.sqrt(height_squared)]]) * spacings
            )
    stated = ", ".join(f"{angle:.4g}" for angle in angles_deg)
    notes.append(f"{name} has impossible cell angles ({stated}); they were read as 90°.")
    return np.diag(spacings)


def _origin_xyz(
    header: Any, steps_xyz: np.ndarray, start_xyz: np.ndarray, rescaled: bool, name: str, notes: list[str]
) -> tuple[np.ndarray, str]:
    by_start, by_origin = steps_xyz @ start_xyz, _decimals(header.origin)
    if not (np.abs(by_origin) < limits.MAX_COORDINATE_ANGSTROM).all():
        notes.append(f"{name} has nonsense in its ORIGIN field, which was ignored.")
    elif np.abs(by_origin).max() > 1e-12:  # old files keep other things here, which read as tiny numbers
        if start_xyz.any() and np.abs(by_origin - by_start).max() > 0.05 * steps_xyz[0, 0]:
            first, second = (", ".join(f"{x:.2f}" for x in point) for point in (by_origin, by_start))
            notes.append(f"{name}: ORIGIN ({first} Å) and NSTART ({second} Å) disagree; ORIGIN is used.")
        elif rescaled:
            notes.append(
                f"{name} is placed by ORIGIN, which is in Å and was not rescaled with the voxel size."
            )
        return by_origin, "ORIGIN"
    return by_start, "NSTART" if start_xyz.any() else "ORIGIN and NSTART (both zero)"


def _read_values(
    stream: io.BufferedIOBase, header: Any, name: str, file_bytes: int, notes: list[str]
) -> np.ndarray:
    dtype = dtype_from_mode(int(header.mode)).newbyteorder(header.dtype["mode"].byteorder)
    count = math.prod(_integers(header, "nx", "ny", "nz"))
    size, skipped = count * dtype.itemsize, int(header.nsymbt)
    if not 0 <= skipped <= limits.MAX_EXTENDED_HEADER_BYTES:
        raise InputError(f"{name} claims an extended header of {skipped:,} bytes; the file is damaged.")
    end = HEADER_DTYPE.itemsize + skipped + size
    truncated = InputError(
        f"{name} is truncated: it holds less than the {end:,} bytes claimed; copy or download it again."
    )
    plain = isinstance(stream, io.BufferedReader)
    if plain and end > file_bytes:
        raise truncated
    if not plain and size > max(2**28, 20 * file_bytes) and stream.seek(end) < end:
        raise truncated  # a large claim for so small a file is first counted out, in constant memory
    check_memory(size + (0 if dtype == np.float32 else 4 * count), name)
    stream.seek(end - size, os.SEEK_SET)
    if plain:
        values = np.empty(count, dtype)
        received = stream.readinto(values.view(np.uint8).data)
    else:
        data = read_up_to(stream, size)
        received = len(data)
        values = np.frombuffer(data, dtype, count=received // dtype.itemsize)
    if received < size:
        raise truncated
    if len(stream.read(CHUNK_BYTES)) >= 1024:  # reaching the end also verifies a compressed file's checksum
        notes.append(f"{name} holds more data than its header describes; the rest was ignored.")
    return values


def _is_unsigned(values_src: np.ndarray, header: Any, head: bytes) -> bool:
    """Mode 0 is signed since MRC2014, but IMOD and older programs wrote unsigned bytes."""
    if values_src.min() >= 0:
        return False
    stamp, flags = np.frombuffer(head, header.dtype["mode"], count=2, offset=152)
    if stamp == _IMOD_STAMP:
        return not flags & 1
    if header.dmin >= 0 and 127 < header.dmax <= 255:
        return True
    # Density is smooth: read with the wrong sign, it leaps across the whole range.
    sample = values_src[:: max(1, len(values_src) // 32)]
    signed, unsigned = (
        np.count_nonzero(np.abs(np.diff(sample.view(kind).astype(np.int16))) > 192) for kind in ("i1", "u1")
    )
    return bool(signed > 10 * unsigned + 10)
