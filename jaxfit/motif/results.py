"""What a search returns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Site(NamedTuple):
    sequence: str
    strand: str  # "+" or "-"
    start: int  # of the leftmost letter on the given strand, from 1
    letters: str  # as the motif reads


@dataclass(frozen=True, eq=False)
class Motif:
    consensus: str  # the commonest letter of each column
    probabilities: np.ndarray  # [width, letters of the alphabet], as seen in the sites
    sites: tuple[Site, ...]  # best first
    llr: float  # log likelihood ratio, in nats
    log10_evalue: float  # the E-value itself can be too small for a float

    @property
    def width(self) -> int:
        return len(self.consensus)


@dataclass(frozen=True, eq=False)
class MotifResult:
    motifs: tuple[Motif, ...]  # in the order found
    alphabet: str
    background: np.ndarray
    revcomp: bool
    seconds: dict[str, float]  # by stage, compilation included
