"""Reading and writing MRC and CCP4 maps.

mrcfile reads the bytes. It believes a header's machine stamp, NSYMBT, space group and size, and real files
get each of them wrong, so the header is judged first and handed over corrected.

Programs differ in where they put a map. gemmi and cctbx read NSTART, and PowerFit reads ORIGIN from a .mrc
file. ChimeraX prefers ORIGIN in a .mrc file, and reads NSTART alone in a .map or .ccp4 file. So both fields
are written, and they agree.
"""

from __future__ import annotations

import dataclasses
import io
import math
import re
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import gemmi
import mrcfile
import numpy as np
from mrcfile.dtypes import HEADER_DTYPE
from mrcfile.mrcinterpreter import MrcInterpreter
from mrcfile.utils import dtype_from_mode, machine_stamp_from_byte_order

from jaxfit import cores
from jaxfit.errors import InputError
from jaxfit.io import streams
from jaxfit.io.grids import FileGrid, SparseMap, check_memory, check_shape
from jaxfit.io.streams import CHUNK_BYTES, read_into
from jaxfit.io.writing import write_atomically
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.so3 import rotations_about

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HEADER_BYTES = HEADER_DTYPE.itemsize
_REAL_MODES = (0, 1, 2, 6, 12)
_OTHER_MODES = {3: "complex numbers", 4: "complex numbers", 16: "colours", 101: "4-bit values"}
_IMOD_STAMP = 1146047817
_IMOD_STAMP_WORD = 39


def read_mrc(
    stream: io.BufferedIOBase, name: str, voxel_size: float | None, file_bytes: int, *, empty: bool = False
) -> FileGrid:
    """The grid of an unpacked MRC stream; `file_bytes` is the size on disk.

    With `empty`, the header and the file's length are checked, and zeros stand for the values.
    """
    header = parse_header(stream.read(_HEADER_BYTES))
    if header is None:
        raise InputError(f"{name} has no valid MRC header; copy or download it again.")
    if (mode := int(header.mode)) in _OTHER_MODES:
        raise InputError(f"{name} holds {_OTHER_MODES[mode]} (mode {mode}); save it as a real map in mode 2.")
    check_shape(_integers(header, "nx", "ny", "nz"), name)
    notes: list[str] = []
    if not header.map.startswith(b"MAP"):
        notes.append(f"{name} has no 'MAP ' tag; it was read as an MRC file all the same.")
    elif header.machst[0] not in (0x44, 0x11):
        notes.append(f"{name} has no valid machine stamp; the byte order was taken from the header's values.")

    axes_crs = _integers(header, "mapc", "mapr", "maps")
    if axes_crs == (0, 0, 0):
        notes.append(f"{name} states no axis order; x, y, z is assumed.")
        axes_crs = (1, 2, 3)
    if sorted(axes_crs) != [1, 2, 3]:
        raise InputError(f"{name} has the impossible axis order {axes_crs}; correct MAPC, MAPR and MAPS.")
    crs_of_xyz = np.argsort(axes_crs)
    position = _grid_position(header, crs_of_xyz, voxel_size, name, notes)

    values_src = _read_values(stream, header, name, file_bytes, notes, empty=empty)
    if mode == 0 and not empty and _is_unsigned(values_src, header):
        notes.append(f"{name} stores its bytes unsigned (0 to 255), against the standard; they were read so.")
        values_src = values_src.view(np.uint8)
    return FileGrid(values_src.transpose(2 - crs_of_xyz[::-1]), *position, tuple(notes))


# The header


def parse_header(head: bytes) -> np.record | None:
    """The header record in the byte order that makes sense of it. Machine stamps are too often wrong."""
    if len(head) < _HEADER_BYTES:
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


def _integers(header: np.record, *fields: str) -> tuple[int, ...]:
    return tuple(int(header[field]) for field in fields)


def _decimals(record: np.record) -> np.ndarray:
    """Three float32 fields as the decimals that were meant: 1.1, not 1.10000002."""
    return np.array([float(str(record[field])) for field in record.dtype.names or ()])


def _header_words(header: np.record, first: int, count: int, kind: str) -> np.ndarray:
    """Words that mrcfile has no name for, as "i4" or "f4". The format counts them from 1."""
    dtype = np.dtype(kind).newbyteorder(header.dtype["mode"].byteorder)
    return np.frombuffer(header.tobytes(), dtype, count, offset=4 * (first - 1))


def _imod_flags(header: np.record) -> int | None:
    """None unless the file has IMOD's stamp."""
    stamp, flags = _header_words(header, _IMOD_STAMP_WORD, 2, "i4").tolist()
    return flags if stamp == _IMOD_STAMP else None


# Where the grid lies


_FLATTEST_CELL = 0.01  # the height of a cell with edges of 1; a flatter one is a fault of the header
_AGREEMENT_VOXELS = 0.05  # ORIGIN is often typed with two decimals
_IMOD_STANDARD_ORIGIN = 4  # the flag for an ORIGIN whose sign is the opposite of IMOD's own
_FIRST_STANDARD_VERSION = 20140
_ROTATION_LABEL = b"Chimera rotation:"
_SKEW_FLAG_WORD = 25  # of CCP4; a matrix and a translation follow


class _GridPosition(NamedTuple):
    """The fields of a `FileGrid` that say where it lies."""

    steps_xyz: np.ndarray
    origin_xyz: np.ndarray
    placed_by: str


def _grid_position(
    header: np.record, crs_of_xyz: np.ndarray, voxel_size: float | None, name: str, notes: list[str]
) -> _GridPosition:
    """`crs_of_xyz` says which of columns, rows and sections each axis is. Guesses are added to `notes`."""
    shape_xyz = np.array(_integers(header, "nx", "ny", "nz"))[crs_of_xyz]
    start_xyz = np.array(_integers(header, "nxstart", "nystart", "nzstart"))[crs_of_xyz]
    steps_xyz = _steps_xyz(header, shape_xyz, voxel_size, name, notes)
    origin_xyz, placed_by = _origin_xyz(header, steps_xyz, start_xyz, voxel_size is not None, name, notes)
    turned = _GridPosition(_chimera_rotation(header, name, notes) @ steps_xyz, origin_xyz, placed_by)
    return _unskewed(header, turned, name, notes)


def _steps_xyz(
    header: np.record, shape_xyz: np.ndarray, voxel_size: float | None, name: str, notes: list[str]
) -> np.ndarray:
    """Columns: the displacement of one step along each axis of the cell, with a along x and b in xy."""
    if voxel_size is None:
        intervals = np.array(_integers(header, "mx", "my", "mz"))
        spacings = _decimals(header.cella) / np.where(intervals > 0, intervals, shape_xyz)
        if not ((spacings > streams.MIN_VOXEL_ANGSTROM) & (spacings < streams.MAX_VOXEL_ANGSTROM)).all():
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
        unit_steps_xyz = np.array(gemmi.UnitCell(1, 1, 1, *angles_deg).orth.mat.tolist())
        if (np.diag(unit_steps_xyz) > _FLATTEST_CELL).all():
            return unit_steps_xyz * spacings
    stated = ", ".join(f"{angle:.4g}" for angle in angles_deg)
    notes.append(f"{name} has impossible cell angles ({stated}); they were read as 90°.")
    return np.diag(spacings)


def _origin_xyz(
    header: np.record,
    steps_xyz: np.ndarray,
    start_xyz: np.ndarray,
    rescaled: bool,
    name: str,
    notes: list[str],
) -> tuple[np.ndarray, str]:
    by_start, by_origin = steps_xyz @ start_xyz, _decimals(header.origin)

    def contradicts_start(origin_xyz: np.ndarray) -> bool:
        return bool(np.abs(origin_xyz - by_start).max() > _AGREEMENT_VOXELS * steps_xyz[0, 0])

    if not (np.abs(by_origin) < streams.MAX_COORDINATE_ANGSTROM).all():
        notes.append(f"{name} has nonsense in its ORIGIN field, which was ignored.")
    elif np.abs(by_origin).max() > 1e-12:  # old files keep other things here, which read as tiny numbers
        if contradicts_start(by_origin):
            by_origin = by_origin * _origin_sign(header, name, notes)
        if start_xyz.any() and contradicts_start(by_origin):
            first, second = (", ".join(f"{x:.2f}" for x in point) for point in (by_origin, by_start))
            notes.append(f"{name}: ORIGIN ({first} Å) and NSTART ({second} Å) disagree; ORIGIN is used.")
        elif rescaled:
            notes.append(
                f"{name} is placed by ORIGIN, which is in Å and was not rescaled with the voxel size."
            )
        return by_origin, "ORIGIN"
    return by_start, "NSTART" if start_xyz.any() else "ORIGIN and NSTART (both zero)"


def _origin_sign(header: np.record, name: str, notes: list[str]) -> int:
    """IMOD's own origin is minus the first voxel's position. Its flag, or MRC2014, means the usual sign."""
    flags = _imod_flags(header)
    if flags is None or flags & _IMOD_STANDARD_ORIGIN:
        return 1
    if _FIRST_STANDARD_VERSION <= int(header.nversion) < 10 * _FIRST_STANDARD_VERSION:
        notes.append(
            f"{name} follows MRC2014, but IMOD's flags in it give ORIGIN the opposite sign; "
            "the standard's sign is used, as IMOD does."
        )
        return 1
    notes.append(
        f"{name} has IMOD's old sign of ORIGIN, which was reversed; "
        "ChimeraX does not reverse it, and shows this file elsewhere."
    )
    return -1


def _chimera_rotation(header: np.record, name: str, notes: list[str]) -> np.ndarray:
    """The label holds an axis and an angle in degrees, by which the grid turns about its first voxel."""
    labels = [label for label in header.label.tolist() if label.startswith(_ROTATION_LABEL)]
    if not labels:
        return np.eye(3)
    try:
        x, y, z, angle_deg = map(float, labels[-1].removeprefix(_ROTATION_LABEL).split(b"\0")[0].split())
    except ValueError:
        x = y = z = angle_deg = math.nan
    if angle_deg % 360 == 0:
        return np.eye(3)
    if not (0 < (length := math.hypot(x, y, z)) < math.inf and math.isfinite(angle_deg)):
        notes.append(f"{name} has a 'Chimera rotation' label that cannot be read; it was ignored.")
        return np.eye(3)
    notes.append(
        f"{name} was turned by {angle_deg:.4g}°, as its 'Chimera rotation' label asks; "
        "most programs other than ChimeraX show this file unturned."
    )
    return rotations_about(np.array([x, y, z]) / length, np.radians([angle_deg]))[0]


def _unskewed(header: np.record, position: _GridPosition, name: str, notes: list[str]) -> _GridPosition:
    """CCP4's skew transformation takes an atom at x to S (x - t) in the map."""
    if _header_words(header, _SKEW_FLAG_WORD, 1, "i4")[0] != 1:
        return position
    with np.errstate(all="ignore"):  # MRC files keep other things in these words
        numbers = _header_words(header, _SKEW_FLAG_WORD + 1, 12, "f4").astype(float)
        matrix, shift_xyz = numbers[:9].reshape(3, 3), numbers[9:]
        is_rigid = np.allclose(matrix @ matrix.T, np.eye(3), atol=1e-3) and np.linalg.det(matrix) > 0
    if not (is_rigid and (np.abs(shift_xyz) < streams.MAX_COORDINATE_ANGSTROM).all()):
        return position
    if np.allclose(matrix, np.eye(3)) and not shift_xyz.any():
        return position
    notes.append(f"{name} was moved by its CCP4 skew transformation, which most programs ignore.")
    steps_xyz, origin_xyz, placed_by = position
    return _GridPosition(matrix.T @ steps_xyz, matrix.T @ origin_xyz + shift_xyz, placed_by)


# The values


_IMOD_SIGNED_BYTES = 1
# Symmetry operators are lines of 80 characters such as "-X, Y+1/2, -Z". No space group has more than 192.
_SYMMETRY_RECORDS = re.compile(
    rb"(?:(?=[^,]{1,30},)(?=[^XYZ]{0,30}[XYZ])[-+*/,. XYZ\d\0]{80})*", re.IGNORECASE
)
_MOST_SYMMETRY_BYTES = 192 * 80


def _read_values(
    stream: io.BufferedIOBase, header: np.record, name: str, file_bytes: int, notes: list[str], *, empty: bool
) -> np.ndarray:
    dtype, count = dtype_from_mode(int(header.mode)), math.prod(_integers(header, "nx", "ny", "nz"))
    size = count * dtype.itemsize
    start = _HEADER_BYTES + _extended_header_bytes(stream, int(header.nsymbt), size, name, notes)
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
    if empty:
        return np.broadcast_to(np.zeros((), dtype), _integers(header, "nz", "ny", "nx"))
    stream.seek(start)
    with _CorrectedStream(header, stream) as corrected:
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
        stream.seek(_HEADER_BYTES + found + data_bytes - 1)
        if len(stream.read(2)) == 1:
            notes.append(
                f"{name} claims an extended header of {claimed:,} bytes (NSYMBT) but has {found:,}; "
                "the file's size was believed."
            )
            return found
    if not 0 <= claimed <= streams.MAX_EXTENDED_HEADER_BYTES:
        raise InputError(f"{name} claims an extended header of {claimed:,} bytes; the file is damaged.")
    return claimed


class _Interpreter(MrcInterpreter):
    def _read_bytearray_from_stream(self, number_of_bytes: int) -> tuple[np.ndarray, int]:
        """To fill a `bytearray` with zeros, page by small page, takes as long as to read the file."""
        buffer = np.empty(number_of_bytes, np.uint8)
        return buffer, self._iostream.readinto(buffer)


class _CorrectedStream(io.RawIOBase):
    """The header of one plain volume, followed by the rest of a stream."""

    def __init__(self, header: np.record, rest: io.BufferedIOBase) -> None:
        record = np.frombuffer(bytearray(header.tobytes()), header.dtype)
        record["map"], record["ispg"], record["nsymbt"] = b"MAP ", 1, 0
        record["machst"] = machine_stamp_from_byte_order(header.dtype["mode"].byteorder)
        self._parts = io.BytesIO(record.tobytes()), rest

    def readinto(self, buffer: WriteableBuffer) -> int:
        view, (header, rest) = memoryview(buffer), self._parts
        filled = header.readinto(view)
        return filled + read_into(rest, view[filled:])


def _is_unsigned(values_src: np.ndarray, header: np.record) -> bool:
    """Mode 0 is signed since MRC2014, but IMOD and older programs wrote unsigned bytes."""
    if values_src.min() >= 0:
        return False
    if (flags := _imod_flags(header)) is not None:
        return not flags & _IMOD_SIGNED_BYTES
    if header.dmin >= 0 and 127 < header.dmax <= 255:
        return True
    # Density is smooth: read with the wrong sign, it leaps across the whole range.
    sample = values_src[:: max(1, len(values_src) // 32)]
    signed, unsigned = (
        np.count_nonzero(np.abs(np.diff(sample.view(kind).astype(np.int16))) > 192) for kind in ("i1", "u1")
    )
    return bool(signed > 10 * unsigned + 10)


# Writing


_COMPRESSIONS = {".gz": "gzip", ".bz2": "bzip2"}
_LABEL = "Written by jaxfit"  # mrcfile's own holds the time
_CCP4_SUFFIXES = {".map", ".ccp4"}
_CHIMERAX_MOST_CELLS = 10  # it takes an NSTART that is more cells than this from zero for garbage

_TOLERANCE_VOXELS = 0.01  # origins are rounded by less, and no one can see so small a shift
_LAGRANGE_NODES = range(-3, 5)  # eight keep 98 % of a wave of four voxels; linear interpolation keeps 71 %


def write_mrc(density: DensityMap, path: str | PathLike[str]) -> None:
    """Write the map as `on_lattice` gives it, since NSTART counts whole voxels."""
    written, suffixes = on_lattice(density), [suffix.lower() for suffix in Path(path).suffixes]
    compression = _COMPRESSIONS.get(Path(path).suffix.lower())
    first_xyz, cell_voxels_xyz = _nstart_xyz(written), np.array(np.shape(written.values_zyx)[::-1])
    farthest = np.abs(first_xyz).max()
    # Only where it is needed, since PowerFit reads no file whose cell is larger than its box.
    if _CCP4_SUFFIXES.intersection(suffixes[-2:] if compression else suffixes[-1:]) and (
        farthest > _CHIMERAX_MOST_CELLS * cell_voxels_xyz.max()
    ):
        cell_voxels_xyz = np.full(3, farthest // _CHIMERAX_MOST_CELLS + 1)
    with (
        write_atomically(path) as partial,
        mrcfile.new(partial, compression=compression, overwrite=True) as mrc,
    ):
        mrc.set_data(np.asarray(written.values_zyx, dtype=np.float32))
        mrc.header.mx, mrc.header.my, mrc.header.mz = cell_voxels_xyz
        mrc.header.cella = tuple(cell_voxels_xyz * float(written.voxel_size))
        mrc.nstart = tuple(first_xyz)
        mrc.header.origin = tuple(written.origin_xyz)
        mrc.header.label[0] = _LABEL
        if written is not density:
            mrc.add_label("Interpolated at whole multiples of the voxel size")


def write_sparse_mrc(sparse: SparseMap, path: Path) -> None:
    """In half floats and plane by plane, so that it is never in memory. Its origin is in ORIGIN alone."""
    shape_zyx, voxel_size, origin_xyz, flat_voxels, values = sparse
    plane_voxels, halves = math.prod(shape_zyx[1:]), values.astype(np.float16)
    mean, mean_square = (np.sum(halves.astype(float) ** power) / math.prod(shape_zyx) for power in (1, 2))
    with mrcfile.new_mmap(path, shape_zyx, mrc_mode=12) as mrc:
        mrc.voxel_size, mrc.header.origin, mrc.header.label[0] = voxel_size, origin_xyz, _LABEL
        mrc.header.dmin, mrc.header.dmax = halves.min(initial=0), halves.max(initial=0)
        mrc.header.dmean, mrc.header.rms = mean, np.sqrt(mean_square - mean**2)
    starts = np.searchsorted(flat_voxels, plane_voxels * np.arange(shape_zyx[0] + 1))
    with path.open("r+b") as file:  # through the mapping, a full disk would kill the process
        file.seek(_HEADER_BYTES)
        for own in map(slice, starts, starts[1:]):
            plane = np.zeros(plane_voxels, np.float16)
            plane[flat_voxels[own] % plane_voxels] = halves[own]
            file.write(plane.data)


def on_lattice(density: DensityMap) -> DensityMap:
    """The map itself if it is on the lattice; else its density there, in a box of the same shape."""
    shift_zyx = _shift_voxels_xyz(density)[::-1]
    if not shift_zyx.any():
        return density
    values = np.asarray(density.values_zyx, np.float32)
    result = np.empty(values.shape, np.float32)
    # Interpolation overshoots at an edge, but a density must stay positive, and a mask at most 1.
    low, high = 0 if values.min() >= 0 else -np.inf, 1 if values.max() == 1 else np.inf

    def fill(planes: slice) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            slab = _interpolated(values, 0, planes.start + shift_zyx[0], planes.stop - planes.start)
            for axis in (1, 2):
                slab = _interpolated(slab, axis, shift_zyx[axis], slab.shape[axis])
            np.clip(slab, low, high, out=result[planes])

    cores.for_slabs(fill, len(values), values[0].size)
    return dataclasses.replace(density, values_zyx=result, origin_xyz=lattice_origin_xyz(density))


def lattice_origin_xyz(density: DensityMap) -> tuple[float, float, float]:
    """The origin that the map has once it is written."""
    x, y, z = np.where(
        _shift_voxels_xyz(density), _nstart_xyz(density) * float(density.voxel_size), density.origin_xyz
    ).tolist()
    return x, y, z


def _nstart_xyz(density: DensityMap) -> np.ndarray:
    """The lattice point nearest to the first voxel, in voxels."""
    return np.rint(_origin_voxels_xyz(density)).astype(int)


def _origin_voxels_xyz(density: DensityMap) -> np.ndarray:
    return np.asarray(density.origin_xyz, float) / float(density.voxel_size)


def _shift_voxels_xyz(density: DensityMap) -> np.ndarray:
    shift_xyz = _nstart_xyz(density) - _origin_voxels_xyz(density)
    return np.where(np.abs(shift_xyz) > _TOLERANCE_VOXELS, shift_xyz, 0.0)


def _interpolated(values: np.ndarray, axis: int, first: float, count: int) -> np.ndarray:
    """Lagrange interpolation at `count` indices from `first` on. Beyond the box its faces are repeated."""
    whole, fraction = math.floor(first), float(first % 1)
    padded = values.take(
        np.arange(whole + _LAGRANGE_NODES[0], whole + count + _LAGRANGE_NODES[-1]), axis, mode="clip"
    )
    at = {
        node: padded[(slice(None),) * axis + (slice(i, i + count),)] for i, node in enumerate(_LAGRANGE_NODES)
    }
    if not fraction:
        return at[0]
    result = np.zeros(at[0].shape, np.float32)
    for node in _LAGRANGE_NODES:
        result += at[node] * math.prod(
            (fraction - other) / (node - other) for other in _LAGRANGE_NODES if other != node
        )
    result[(at[0] == 0) & (at[1] == 0)] = 0  # what was masked out stays so
    return result
