"""What a search for motifs reads: sequences, their background model and position-specific priors.

Sequences are arrays of letter numbers, in which the number after the alphabet's last means "unknown".
"""

import itertools
import warnings
from dataclasses import dataclass

import numpy as np

from jaxfit.errors import InputError, InputWarning
from jaxfit.io.fasta import (
    UNKNOWN_AMINO_ACIDS,
    UNKNOWN_BASES,
    FilePath,
    Record,
    SequenceSource,
    looks_like_dna,
    read_fasta,
    read_lines,
    read_records,
)

DNA = "ACGT"  # the complement of letter i is letter 3 - i
PROTEIN = "ACDEFGHIKLMNPQRSTVWY"
LEAST_FREQUENCY = 1e-4  # keeps the p-value of a column of the rarest letter within double precision
ROUNDING = 0.01  # by how much printed probabilities may sum to more than 1
LEAST_PRIOR = 1e-200  # stands for 0, so that a sequence with nothing better can still have a site


@dataclass(frozen=True)
class Sequences:
    alphabet: str
    names: list[str]  # unique
    given_names: list[str]
    letters: list[np.ndarray]


def load_sequences(source: SequenceSource, alphabet: str | None) -> Sequences:
    """`alphabet` is "dna", "protein" or None to tell from the letters."""
    records = read_fasta(source)
    names, letters = (
        [one.name for one in records],
        _choose_alphabet("".join(one.text for one in records), alphabet),
    )
    return Sequences(letters, _made_unique(names), names, [_encode(one, letters) for one in records])


def _choose_alphabet(text: str, asked: str | None) -> str:
    if asked == "protein" and set(text) <= set("ACGTUN"):
        raise InputError("the sequences hold only A, C, G, T, U and N, so are not protein; use --dna")
    return DNA if asked == "dna" or (asked is None and looks_like_dna(text)) else PROTEIN


def _encode(record: Record, alphabet: str) -> np.ndarray:
    if alphabet == PROTEIN:
        return record.encoded(PROTEIN, UNKNOWN_AMINO_ACIDS, "not a protein letter; correct it")
    record = record._replace(text=record.text.replace("U", "T"))
    return record.encoded(DNA, UNKNOWN_BASES, "not a DNA letter; correct it, or use --protein")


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


@dataclass(frozen=True)
class Background:
    frequencies: np.ndarray
    chains: tuple[np.ndarray, ...] = ()  # chains[k - 1][context of k letters, next letter]

    def log_gain(self, letters: np.ndarray) -> np.ndarray:
        """For each letter, the log of how much likelier its context makes it."""
        size = len(self.frequencies)
        gain, known = np.zeros(len(letters)), letters < size
        codes = np.where(known, letters, 0).astype(np.int64)
        context, usable = np.zeros_like(codes), known.copy()
        for order, chain in enumerate(self.chains, 1):
            usable[:order] = False
            usable[order:] &= known[:-order]
            context[order:] += codes[:-order] * size ** (order - 1)
            gain[usable] = np.log(chain / self.frequencies)[context[usable], codes[usable]]
        return gain


def count_background(sequences: Sequences, *, revcomp: bool) -> Background:
    size = len(sequences.alphabet)
    counts = np.bincount(np.concatenate(sequences.letters), minlength=size)[:size] + 1.0
    return Background(_normalised(counts + counts[::-1] if revcomp else counts))


def read_background(path: FilePath, alphabet: str, *, revcomp: bool) -> Background:
    """Lines of a word and its frequency, for all words of length 1, 2, ... up to the longest."""
    given: dict[str, float] = {}
    for number, line in enumerate(read_lines(path), 1):
        if not (words := line.split("#")[0].upper().split()):
            continue
        word = words[0].replace("U", "T") if alphabet == DNA else words[0]
        try:
            (frequency,) = map(float, words[1:])
        except ValueError:
            frequency = np.nan
        if not 0 < frequency <= 1 or not set(word) <= set(alphabet) or word in given:
            raise InputError(
                f"{path}: line {number} is not a new word of {alphabet} and a frequency above 0 and "
                "at most 1; write lines like 'A 0.25'"
            )
        given[word] = frequency
    tables = []
    for length in range(1, max(map(len, given), default=1) + 1):
        words = ["".join(word) for word in itertools.product(alphabet, repeat=length)]
        if missing := [word for word in words if word not in given]:
            raise InputError(f"{path} has no frequency for {missing[0]}; list every word of length {length}")
        table = np.array([given[word] for word in words]).reshape((len(alphabet),) * length)
        table = table + np.flip(table).T if revcomp else table
        tables.append(_normalised(table.reshape(-1, len(alphabet))))
    return Background(tables[0][0], tuple(tables[1:]))


def _normalised(counts: np.ndarray) -> np.ndarray:
    shares = np.maximum(counts / counts.sum(-1, keepdims=True), LEAST_FREQUENCY)
    return shares / shares.sum(-1, keepdims=True)


@dataclass(frozen=True)
class Priors:
    width: int
    values: list[np.ndarray]  # one array for each sequence


def read_priors(path: FilePath, sequences: Sequences) -> Priors:
    """Sequences that the file does not name get a flat prior. Repeated names pair up in order."""
    values = [np.ones(len(letters)) for letters in sequences.letters]
    waiting: dict[str, list[int]] = {}
    for index, name in enumerate(sequences.given_names):
        waiting.setdefault(name, []).append(index)
    widths = set()
    for words, body in read_records(path):
        if len(words) < 2 or not words[1].isdecimal() or int(words[1]) < 1:
            raise InputError(f"{path}: {' '.join(words)[:60]!r} gives no width; write '>NAME WIDTH'")
        entry = f"{path}: entry {words[0]!r}"
        widths.add(int(words[1]))
        if len(widths) > 1:
            raise InputError(f"{entry} has another width than those before it; use one width throughout")
        if not waiting.get(words[0]):
            fault = "is repeated" if words[0] in waiting else "names no sequence"
            raise InputError(f"{entry} {fault}; give the priors that were made for these sequences")
        index = waiting[words[0]].pop(0)
        values[index] = _probabilities(entry, body, len(values[index]))
    return Priors(widths.pop(), values)


def _probabilities(entry: str, body: str, length: int) -> np.ndarray:
    try:
        numbers = np.array(body.split(), float)
    except ValueError:
        raise InputError(f"{entry} holds text that is not a number; write numbers like 0.001") from None
    if len(numbers) != length:
        raise InputError(f"{entry} has {len(numbers)} numbers for {length} letters; give one for each letter")
    if not ((numbers >= 0).all() and numbers.sum() <= 1 + ROUNDING):
        raise InputError(f"{entry} is not a distribution; give numbers from 0 that sum to at most 1")
    return np.maximum(numbers, LEAST_PRIOR)
