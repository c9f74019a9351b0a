"""Position-specific priors: for each position, the probability that a site starts there."""

from dataclasses import dataclass

import numpy as np

from jaxfit.errors import InputError
from jaxfit.motif.sequences import Sequences
from jaxfit.motif.text import FilePath, read_records

ROUNDING = 0.01  # by how much printed probabilities may sum to more than 1
LEAST_PRIOR = 1e-200  # stands for 0, so that a sequence with nothing better can still have a site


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
