"""The residues of a body, and ranges of them as text."""

import re
from typing import NamedTuple

import numpy as np


class Residues(NamedTuple):
    """One entry for each residue that has mass, in the model's order."""

    centres_xyz: np.ndarray  # of mass, in the body's frame
    chains: np.ndarray  # their names
    numbers: np.ndarray  # as text, with any insertion code

    def runs(self, chosen: np.ndarray) -> list[np.ndarray]:
        """The indices of the chosen residues, split wherever another residue or a new chain comes between."""
        indices = np.flatnonzero(chosen)
        breaks = (np.diff(indices) > 1) | (self.chains[indices[1:]] != self.chains[indices[:-1]])
        return np.split(indices, np.flatnonzero(breaks) + 1) if len(indices) else []

    def ranges(self, chosen: np.ndarray) -> str:
        """The chosen residues, as "A:191-376 B:5". A blank chain id is written `_`, as `--chain` takes it."""
        return " ".join(
            f"{self.chains[run[0]] or '_'}:{self.numbers[run[0]]}"
            + f"-{self.numbers[run[-1]]}" * (len(run) > 1)
            for run in self.runs(chosen)
        )


def range_lengths(text: str) -> list[int]:
    """How many residues each of `Residues.ranges` holds, were they numbered without gaps or insertions."""
    ends = re.findall(r":(-?\d+)[A-Za-z]?(?:-(-?\d+)[A-Za-z]?)?(?: |$)", text)
    return [abs(int(last or first) - int(first)) + 1 for first, last in ends]
