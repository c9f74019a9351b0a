"""Sequences in FASTA files: compressed or not, wrapped, numbered, aligned, and in either case."""

import io
import os
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxfit.errors import InputError
from jaxfit.io.streams import DAMAGE, as_text, unpacked

FilePath = str | os.PathLike[str]
SequenceSource = FilePath | Mapping[str, str]  # a file, or the letters by name

UNKNOWN_BASES, UNKNOWN_AMINO_ACIDS = "RYKMSWBDHVNX", "BJOUXZ*"
NUCLEOTIDE_SHARE = 0.9  # of A, C, G, T, U and N, from which on a file is taken for DNA
_NOT_SEQUENCE = re.compile(r"[\s\d.\-\u200b\ufeff]+")  # spacing, numbering and alignment gaps
_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)


class Record(NamedTuple):
    name: str  # the first word of its header
    description: str  # the others
    text: str  # its letters, in capitals

    def encoded(self, alphabet: str, unknown: str, refusal: str) -> np.ndarray:
        """Places in the alphabet. The number after the last stands for any of the unknown letters."""
        if wrong := re.search(f"[^{alphabet}{unknown}]", self.text):
            raise InputError(
                f"sequence {self.name!r} has {wrong[0]!r} at position {wrong.start() + 1}, which is {refusal}"
            )
        numbers = np.full(128, len(alphabet), np.int8)
        numbers[list(alphabet.encode())] = range(len(alphabet))
        return numbers[np.frombuffer(self.text.encode(), np.uint8)]


def file_of(source: SequenceSource | None) -> FilePath | None:
    return None if isinstance(source, Mapping) else source


def read_fasta(source: SequenceSource) -> list[Record]:
    if isinstance(source, Mapping):
        given = [([str(name)], str(text)) for name, text in source.items()]
    elif isinstance(source, str | os.PathLike):
        given = read_records(source)
    else:
        raise InputError(
            f"the sequences are of type {type(source).__name__}; give a FASTA file, or a dict of strings"
        )
    records = [
        Record((words or ["unnamed"])[0], " ".join(words[1:]), _NOT_SEQUENCE.sub("", text).translate(_UPPER))
        for words, text in given
    ]
    if not any(record.text for record in records):
        raise InputError("the input holds no sequence letters; give sequences in FASTA format")
    return records


def looks_like_dna(text: str) -> bool:
    """Or like RNA. Ambiguity codes are amino acids too, but a protein nearly always has one that is none."""
    share = sum(map(text.count, "ACGTUN")) / max(1, len(text) - text.count("X"))
    return share >= NUCLEOTIDE_SHARE or (share > 0.5 and set(text) <= set("ACGTU" + UNKNOWN_BASES))


def read_lines(path: FilePath) -> list[str]:
    try:
        data = Path(path).read_bytes()  # at once, since it may be a pipe
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    try:
        with unpacked(io.BytesIO(data)) as stream, as_text(stream) as text:
            return [line.lstrip("\ufeff").strip() for line in text]  # joined files keep their marks
    except DAMAGE:
        raise InputError(f"{path} is damaged or truncated; copy or download it again") from None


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
