"""Opening input files by content, compressed or not, with every failure as an InputError."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import stat
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxfit.errors import InputError

CHUNK_BYTES = 2**22


def one_line(text: object, limit: int = 200) -> str:
    """Foreign text (a file name, a library's error) made fit for a one-line message."""
    printable = "".join(c if c.isprintable() else " " for c in str(text)).strip()
    return printable if len(printable) <= limit else f"{printable[: limit // 2]}…{printable[-limit // 2 :]}"


@contextmanager
def open_unpacked(path: Path, name: str) -> Iterator[io.BufferedIOBase]:
    """The file's bytes, unpacked. A plain file comes as an `io.BufferedReader`."""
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
        with ExitStack() as stack:
            stream: io.BufferedIOBase = stack.enter_context(path.open("rb"))
            for _ in range(2):  # browsers and servers sometimes compress a .gz file again
                magic = stream.read(4)
                stream.seek(0)
                if magic[:3] == b"\x1f\x8b\x08":
                    stream = stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb"))
                elif magic[:3] == b"BZh":
                    stream = stack.enter_context(bz2.BZ2File(stream))
            yield stream
    except PermissionError:
        raise InputError(f"{one_line(path)} cannot be read (permission denied); check its mode.") from None
    except EOFError:
        raise InputError(f"{name} is truncated; copy or download it again.") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"{name} is damaged ({one_line(error)}); copy or download it again.") from None
    except MemoryError:
        raise InputError(f"{name} does not fit in memory; use a smaller file or a larger machine.") from None


def read_up_to(stream: io.BufferedIOBase, size: int) -> bytearray:
    """At most `size` bytes. Memory grows with what the stream holds, not with what a header claims."""
    data = bytearray()
    while len(data) < size and (chunk := stream.read(min(CHUNK_BYTES, size - len(data)))):
        data += chunk
    return data


def plain_text(data: bytes) -> bytes:
    """Text without a byte-order mark, with UTF-16 turned into UTF-8 and line ends into LF."""
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
