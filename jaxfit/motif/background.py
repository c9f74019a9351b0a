"""The model of sequence without motifs: letter frequencies, or a Markov chain from a file."""

import itertools
from dataclasses import dataclass

import numpy as np

from jaxfit.errors import InputError
from jaxfit.motif.sequences import DNA, Sequences
from jaxfit.motif.text import FilePath, read_lines

LEAST_FREQUENCY = 1e-4  # keeps the p-value of a column of the rarest letter within double precision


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
