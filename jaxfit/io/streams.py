"""Input files as bytes and text: the one place where they are unpacked, and the largest that are read."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from jaxfit import cores
from jaxfit.errors import InputError
from jaxfit.runtime import threads

# The limits of what is read. Beyond them a file is more likely damaged than real.
MAX_VOXELS = 2048**3
MIN_VOXEL_ANGSTROM, MAX_VOXEL_ANGSTROM = 1e-4, 1e5
MAX_EXTENDED_HEADER_BYTES = 2**28
MAX_ATOMS = 10_000_000
MAX_PDB_RESIDUE_NUMBER = 9_999  # beyond it, a model is written as mmCIF
MAX_HYBRID_36_RESIDUE_NUMBER = 1_223_055  # ZZZZ
MAX_MODEL_BYTES = 2**31  # unpacked
MAX_PAE_BYTES = 2**31  # unpacked
MAX_COORDINATE_ANGSTROM = 1e6
MAX_DOWNLOAD_BYTES = 4 * MAX_VOXELS


CHUNK_BYTES = 2**22
DAMAGE = (OSError, EOFError, zlib.error)  # what reading an unpacked stream may raise

PACKINGS = (".gz", ".bz2", ".zst")
_MOST_LAYERS = 8  # browsers and servers sometimes compress a .gz file again; a file can also hold itself
_AS_WINDOWS = "jaxfit.cp1252"


# Unpacking


@contextmanager
def open_unpacked(path: Path, name: str) -> Iterator[io.BufferedIOBase]:
    """The file's bytes, unpacked, with every failure as an InputError. A plain file is a BufferedReader."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise InputError(f"{one_line(path)} does not exist; check the path.") from None
    except OSError as error:
        raise InputError(f"{one_line(path)} cannot be read ({error.strerror}); check the path.") from None
    if not stat.S_ISREG(mode):
        what = "a folder" if stat.S_ISDIR(mode) else "a pipe or device"
        raise InputError(f"{one_line(path)} is {what}; give the path of a file.")
    try:
        with path.open("rb") as file, unpacked(file) as stream:
            yield stream
    except PermissionError:
        raise InputError(f"{one_line(path)} cannot be read (permission denied); check its mode.") from None
    except EOFError:
        raise InputError(f"{name} is truncated; copy or download it again.") from None
    except DAMAGE as error:
        raise InputError(f"{name} is damaged ({one_line(error)}); copy or download it again.") from None
    except MemoryError:
        raise InputError(f"{name} does not fit in memory; use a smaller file or a larger machine.") from None


@contextmanager
def unpacked(stream: io.BufferedIOBase) -> Iterator[io.BufferedIOBase]:
    """What a stream holds within any layers of gzip, bzip2 and Zstandard."""
    with ExitStack() as stack:
        for _ in range(_MOST_LAYERS):
            if (unpack := _UNPACKERS.get(_first_bytes(stream, 3))) is None:
                break
            stream = stack.enter_context(unpack(stream))
        yield stream


@contextmanager
def _open_zstd(stream: BinaryIO) -> Iterator[io.BufferedIOBase]:
    with threads.importing:  # a library is read on threads
        from backports import zstd  # few runs need it

    try:
        with zstd.ZstdFile(stream) as file:
            yield file
    except zstd.ZstdError as error:
        raise OSError(error) from None  # as gzip and bz2 report damage


_UNPACKERS: dict[bytes, Callable[..., AbstractContextManager[io.BufferedIOBase]]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f": _open_zstd,
}


def bare_name(name: str) -> str:
    """A file's name without the suffix of its compression."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in PACKINGS else name


def read_up_to(stream: io.BufferedIOBase, size: int) -> bytearray:
    """At most `size` bytes. Memory grows with what the stream holds, not with what a header claims."""
    data = bytearray()
    while len(data) < size and (chunk := stream.read(min(CHUNK_BYTES, size - len(data)))):
        data += chunk
    return data


def read_into(stream: io.BufferedIOBase, view: memoryview) -> int:
    """`readinto` in chunks, since unpacking copies what is asked for. A plain file is read on all cores."""
    starts = range(0, len(view), CHUNK_BYTES)
    if len(starts) > 1 and type(stream) is io.BufferedReader and hasattr(os, "preadv"):
        file, first = stream.fileno(), stream.tell()
        counts = cores.each(lambda at: os.preadv(file, [view[at : at + CHUNK_BYTES]], first + at), starts)
        if sum(counts) == len(view):  # otherwise the file is short, or gives little at a time
            stream.seek(first + len(view))
            return len(view)
    filled = 0
    while filled < len(view) and (count := stream.readinto(view[filled : filled + CHUNK_BYTES])):
        filled += count
    return filled


def _first_bytes(stream: io.BufferedIOBase, count: int) -> bytes:
    head = stream.read(count)
    stream.seek(0)
    return head


# Text, from files and for messages


def as_text(stream: io.BufferedIOBase) -> io.TextIOWrapper:
    """Text in UTF-8, UTF-16, UTF-32 or cp1252, without its byte-order mark and with LF line ends."""
    encoding = json.detect_encoding(_first_bytes(stream, 4))
    return io.TextIOWrapper(cast(BinaryIO, stream), encoding, errors=_AS_WINDOWS)


def plain_text(data: bytes | bytearray) -> str:
    """`as_text` for bytes in memory."""
    return as_text(io.BytesIO(data)).read()


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS, _as_windows)


def one_line(text: object, limit: int = 200) -> str:
    """Foreign text (a file name, a library's error) made fit for a one-line message."""
    printable = "".join(c if c.isprintable() else " " for c in str(text)).strip()
    return printable if len(printable) <= limit else f"{printable[: limit // 2]}…{printable[-limit // 2 :]}"


def listed(things: Sequence[object], most: int = 8, joint: str = ", ") -> str:
    """The first few, as "a, b and 3 more"; or with another joint, as "a or b or 3 more"."""
    shown = joint.join(map(str, things[:most]))
    last_joint = " and " if joint == ", " else joint
    return f"{shown}{last_joint}{len(things) - most} more" if len(things) > most else shown
