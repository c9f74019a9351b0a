"""Named sequences as arrays of letter numbers. The number after the alphabet's last means "unknown"."""

import re
import string
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxfit.errors import InputError, InputWarning
from jaxfit.motif.text import FilePath, read_records

DNA = "ACGT"  # the complement of letter i is letter 3 - i
PROTEIN = "ACDEFGHIKLMNPQRSTVWY"
NUCLEOTIDE_SHARE = 0.9  # of A, C, G, T, U and N, from which on a file is taken for DNA
_UNKNOWN = {DNA: "RYKMSWBDHVNX", PROTEIN: "BJOUXZ*"}
_NOT_SEQUENCE = re.compile(r"[\s\d.\-\u200b\ufeff]+")  # spacing, numbering and alignment gaps
_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)


@dataclass(frozen=True)
class Sequences:
    alphabet: str
    names: list[str]  # unique
    given_names: list[str]
    letters: list[np.ndarray]


def load_sequences(source: FilePath | Mapping[str, str], alphabet: str | None) -> Sequences:
    """`alphabet` is "dna", "protein" or None to tell from the letters."""
    if isinstance(source, Mapping):
        records = [(str(name), str(text)) for name, text in source.items()]
    else:
        records = [(words[0] if words else "unnamed", text) for words, text in read_records(source)]
    names = [name for name, _ in records]
    texts = [_NOT_SEQUENCE.sub("", text).translate(_UPPER) for _, text in records]
    letters = _choose_alphabet("".join(texts), alphabet)
    encoded = [_encode(name, text, letters) for name, text in zip(names, texts, strict=True)]
    return Sequences(letters, _made_unique(names), names, encoded)


def _choose_alphabet(text: str, asked: str | None) -> str:
    if not text:
        raise InputError("the input holds no sequence letters; give sequences in FASTA format")
    share = sum(map(text.count, "ACGTUN")) / max(1, len(text) - text.count("X"))
    if asked == "protein" and set(text) <= set("ACGTUN"):
        raise InputError("the sequences hold only A, C, G, T, U and N, so are not protein; use --dna")
    # Ambiguity codes are amino acids too, but a protein nearly always has one that is no such code.
    like_dna = share >= NUCLEOTIDE_SHARE or (share > 0.5 and set(text) <= set(DNA + "U" + _UNKNOWN[DNA]))
    return DNA if asked == "dna" or (asked is None and like_dna) else PROTEIN


def _encode(name: str, text: str, alphabet: str) -> np.ndarray:
    text = text.replace("U", "T") if alphabet == DNA else text
    if wrong := re.search(f"[^{alphabet}{_UNKNOWN[alphabet]}]", text):
        kind, remedy = ("DNA", ", or use --protein") if alphabet == DNA else ("protein", "")
        raise InputError(
            f"sequence {name!r} has {wrong[0]!r} at position {wrong.start() + 1}, "
            f"which is not a {kind} letter; correct it{remedy}"
        )
    numbers = np.full(128, len(alphabet), np.int8)
    numbers[list(alphabet.encode())] = range(len(alphabet))
    return numbers[np.frombuffer(text.encode(), np.uint8)]


def _made_unique(names: list[str]) -> list[str]:
    taken, unique = set(names), []
    copies: dict[str, int] = {}
    for name in names:
        copies[name] = copies.get(name, 0) + 1
        while copies[name] > 1 and f"{name}_{copies[name]}" in taken:
            copies[name] += 1
        unique.append(name if copies[name] == 1 else f"{name}_{copies[name]}")
        taken.add(unique[-1])
    if changed := [(old, new) for old, new in zip(names, unique, strict=True) if old != new]:
        old, new = changed[0]
        message = f"{len(changed)} repeated sequence name(s) got a number: the second {old!r} is {new!r}"
        warnings.warn(message, InputWarning, stacklevel=2)
    return unique
