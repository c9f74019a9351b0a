"""Text files, compressed or not, and the records that FASTA-like files hold."""

import bz2
import codecs
import gzip
import os
import zlib
from pathlib import Path

from jaxfit.errors import InputError

FilePath = str | os.PathLike[str]


def read_lines(path: FilePath) -> list[str]:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    try:
        while data.startswith((b"\x1f\x8b", b"BZh")):
            data = bz2.decompress(data) if data.startswith(b"BZh") else gzip.decompress(data)
    except (OSError, EOFError, ValueError, zlib.error):
        raise InputError(f"{path} is damaged or truncated; copy or download it again") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return [line.strip() for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def read_records(path: FilePath) -> list[tuple[list[str], str]]:
    """For each '>' line its words, and the text below it."""
    records: list[tuple[list[str], list[str]]] = []
    for number, line in enumerate(read_lines(path), 1):
        if line.startswith(">"):
            records.append((line[1:].split(), []))
        elif line and not line.startswith((";", "#")):
            if not records:
                raise InputError(f"{path}: line {number} comes before any '>name' line; use the FASTA layout")
            records[-1][1].append(line)
    if not records:
        raise InputError(f"{path} is empty; give a file with at least one '>name' record")
    return [(words, " ".join(body)) for words, body in records]
