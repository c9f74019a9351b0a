"""Reading MRC and CCP4 maps.

mrcfile reads the bytes. It believes a header's machine stamp, NSYMBT, space group and size, and real files
get each of them wrong, so the header is judged first and handed over corrected.
"""

from __future__ import annotations

import io
import math
import re
from typing import Any

import numpy as np
from mrcfile.mrcinterpreter import MrcInterpreter
from mrcfile.utils import dtype_from_mode, machine_stamp_from_byte_order

from jaxfit.errors import InputError
from jaxfit.io import limits
from jaxfit.io.grids import FileGrid, check_memory, check_shape
from jaxfit.io.mrc_header import HEADER_BYTES, OTHER_MODES, imod_flags, integers, parse_header
from jaxfit.io.mrc_placement import read_placement
from jaxfit.io.streams import CHUNK_BYTES, read_into

_IMOD_SIGNED_BYTES = 1
# Symmetry operators are lines of 80 characters such as "-X, Y+1/2, -Z". No space group has more than 192.
_SYMMETRY_RECORDS = re.compile(
    rb"(?:(?=[^,]{1,30},)(?=[^XYZ]{0,30}[XYZ])[-+*/,. XYZ\d\0]{80})*", re.IGNORECASE
)
_MOST_SYMMETRY_BYTES = 192 * 80


def read_mrc(stream: io.BufferedIOBase, name: str, voxel_size: float | None, file_bytes: int) -> FileGrid:
    """The grid of an unpacked MRC stream; `file_bytes` is the size on disk."""
    header = parse_header(stream.read(HEADER_BYTES))
    if header is None:
        raise InputError(f"{name} has no valid MRC header; copy or download it again.")
    if (mode := int(header.mode)) in OTHER_MODES:
        raise InputError(f"{name} holds {OTHER_MODES[mode]} (mode {mode}); save it as a real map in mode 2.")
    check_shape(integers(header, "nx", "ny", "nz"), name)
    notes: list[str] = []
    if not header.map.startswith(b"MAP"):
        notes.append(f"{name} has no 'MAP ' tag; it was read as an MRC file all the same.")
    elif header.machst[0] not in (0x44, 0x11):
        notes.append(f"{name} has no valid machine stamp; the byte order was taken from the header's values.")

    axes_crs = integers(header, "mapc", "mapr", "maps")
    if axes_crs == (0, 0, 0):
        notes.append(f"{name} states no axis order; x, y, z is assumed.")
        axes_crs = (1, 2, 3)
    if sorted(axes_crs) != [1, 2, 3]:
        raise InputError(f"{name} has the impossible axis order {axes_crs}; correct MAPC, MAPR and MAPS.")
    crs_of_xyz = np.argsort(axes_crs)
    placement = read_placement(header, crs_of_xyz, voxel_size, name, notes)

    values_src = _read_values(stream, header, name, file_bytes, notes)
    if mode == 0 and _is_unsigned(values_src, header):
        notes.append(f"{name} stores its bytes unsigned (0 to 255), against the standard; they were read so.")
        values_src = values_src.view(np.uint8)
    return FileGrid(values_src.transpose(2 - crs_of_xyz[::-1]), *placement, tuple(notes))


def _read_values(
    stream: io.BufferedIOBase, header: Any, name: str, file_bytes: int, notes: list[str]
) -> np.ndarray:
    dtype, count = dtype_from_mode(int(header.mode)), math.prod(integers(header, "nx", "ny", "nz"))
    size = count * dtype.itemsize
    start = HEADER_BYTES + _extended_header_bytes(stream, int(header.nsymbt), size, name, notes)
    truncated = InputError(
        f"{name} is truncated: it holds less than the {start + size:,} bytes claimed; "
        "copy or download it again."
    )
    # mrcfile allocates what is claimed. A packed file is counted out first only if it is small for its claim.
    if isinstance(stream, io.BufferedReader) or size > max(2**26, 20 * file_bytes):
        stream.seek(start + size - 1)
        if not stream.read(1):
            raise truncated
    check_memory(size + (0 if dtype == np.float32 else 4 * count), name)
    stream.seek(start)
    with _Corrected(header, stream) as corrected:
        try:
            reader = _Interpreter(corrected)
        except ValueError:  # all else that it objects to has been corrected
            raise truncated from None
    if len(stream.read(CHUNK_BYTES)) >= 1024:  # reaching the end also verifies a compressed file's checksum
        notes.append(f"{name} holds more data than its header describes; the rest was ignored.")
    return reader.data


def _extended_header_bytes(
    stream: io.BufferedIOBase, claimed: int, data_bytes: int, name: str, notes: list[str]
) -> int:
    """NSYMBT, unless the file is exactly as long as its data and the symmetry operators that it has."""
    records = _SYMMETRY_RECORDS.match(stream.read(_MOST_SYMMETRY_BYTES))
    found = records.end() if records else 0
    if claimed >= 0 and claimed != found:
        stream.seek(HEADER_BYTES + found + data_bytes - 1)
        if len(stream.read(2)) == 1:
            notes.append(
                f"{name} claims an extended header of {claimed:,} bytes (NSYMBT) but has {found:,}; "
                "the file's size was believed."
            )
            return found
    if not 0 <= claimed <= limits.MAX_EXTENDED_HEADER_BYTES:
        raise InputError(f"{name} claims an extended header of {claimed:,} bytes; the file is damaged.")
    return claimed


class _Interpreter(MrcInterpreter):
    def _read_bytearray_from_stream(self, number_of_bytes: int) -> tuple[np.ndarray, int]:
        """To fill a `bytearray` with zeros, page by small page, takes as long as to read the file."""
        buffer = np.empty(number_of_bytes, np.uint8)
        return buffer, self._iostream.readinto(buffer)


class _Corrected(io.RawIOBase):
    """The header of one plain volume, followed by the rest of a stream."""

    def __init__(self, header: Any, rest: io.BufferedIOBase) -> None:
        record = np.frombuffer(bytearray(header.tobytes()), header.dtype)
        record["map"], record["ispg"], record["nsymbt"] = b"MAP ", 1, 0
        record["machst"] = machine_stamp_from_byte_order(header.dtype["mode"].byteorder)
        self._parts = io.BytesIO(record.tobytes()), rest

    def readinto(self, buffer: Any) -> int:
        view, (header, rest) = memoryview(buffer), self._parts
        filled = header.readinto(view)
        return filled + read_into(rest, view[filled:])


def _is_unsigned(values_src: np.ndarray, header: Any) -> bool:
    """Mode 0 is signed since MRC2014, but IMOD and older programs wrote unsigned bytes."""
    if values_src.min() >= 0:
        return False
    if (flags := imod_flags(header)) is not None:
        return not flags & _IMOD_SIGNED_BYTES
    if header.dmin >= 0 and 127 < header.dmax <= 255:
        return True
    # Density is smooth: read with the wrong sign, it leaps across the whole range.
    sample = values_src[:: max(1, len(values_src) // 32)]
    signed, unsigned = (
        np.count_nonzero(np.abs(np.diff(sample.view(kind).astype(np.int16))) > 192) for kind in ("i1", "u1")
    )
    return bool(signed > 10 * unsigned + 10)
