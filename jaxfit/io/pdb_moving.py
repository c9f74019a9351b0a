"""The text of a PDB file with other coordinates. Putting them in is ten times as quick as writing it anew."""

import re
from functools import cache

import numpy as np

_ATOM_LINE = re.compile(rb"^(?:ATOM  |HETATM)", re.MULTILINE)
_TURNS_WITH_THE_ATOMS = (b"\nANISOU", b"\nMTRIX")
_FIRST_COLUMN, _WIDTH = 30, 24  # of x, y and z together
_NUDGE = 1e-10  # Å, which gemmi adds before it rounds


class PdbPattern:
    """A file that gemmi wrote, and where its coordinates stand."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._starts = np.array([line.start() for line in _ATOM_LINE.finditer(text)], int) + _FIRST_COLUMN

    def holds(self, positions_xyz: np.ndarray) -> bool:
        """Whether these are its atoms, in its order, and nothing else in it depends on their pose."""
        if len(positions_xyz) != len(self._starts) or any(tag in self._text for tag in _TURNS_WITH_THE_ATOMS):
            return False
        return self.with_positions(positions_xyz) == self._text

    def with_positions(self, positions_xyz: np.ndarray) -> bytes:
        """They must fit the format's columns."""
        text = np.frombuffer(self._text, np.uint8).copy()
        fields = np.lib.stride_tricks.sliding_window_view(text, _WIDTH, writeable=True)
        fields[self._starts] = _formatted(positions_xyz).view(np.uint8)
        return text.tobytes()


def _formatted(values: np.ndarray) -> np.ndarray:
    """As by "%8.3f", from a table of the digits before the point and one of those after it."""
    thousandths = np.rint((values + _NUDGE) * 1000).astype(int)
    wholes, fractions = np.divmod(abs(thousandths), 1000)
    signed = [f"{sign}{whole}".rjust(4) for whole in range(wholes.max() + 1) for sign in ("", "-")]
    before = np.array(signed, "S4")[2 * wholes + (thousandths < 0)]
    return np.ascontiguousarray(np.stack([before, _fractions()[fractions]], axis=-1)).reshape(len(values), -1)


@cache
def _fractions() -> np.ndarray:
    return np.array([f".{fraction:03}" for fraction in range(1000)], "S4")
