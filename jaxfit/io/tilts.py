"""Tilt angles and doses, from IMOD's text files or from numbers."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxfit.errors import InputError
from jaxfit.io.streams import one_line, open_unpacked, plain_text

TiltSource = str | os.PathLike[str] | Sequence[float] | np.ndarray
DoseSource = TiltSource | float

NARROWEST_RANGE_DEG = 10.0  # less is no tilt series, and is what a range in radians looks like
RANGE_TILTS = 41  # that a range is taken to have, where a dose must be laid out over it: 3° steps over ±60°
MOST_DOSE = 1000.0  # e/Å² in all; nothing is left of a protein long before
_MOST_BYTES = 2**20


def read_tilts(source: TiltSource) -> np.ndarray:
    """In degrees and in the given order: from a file, from numbers, or from a range such as "-60,60"."""
    name, tilts_deg = _numbers(source, "the tilts", "tilt angle")
    if len(tilts_deg) < 2 or np.ptp(tilts_deg) < NARROWEST_RANGE_DEG:
        raise InputError(
            f"{name} must span {NARROWEST_RANGE_DEG:g}° or more; give all angles, or a range as -60 60"
        )
    if abs(tilts_deg).max() > 90:
        worst = tilts_deg[abs(tilts_deg).argmax()]
        raise InputError(f"{name} cannot hold a tilt of {worst:g}°; give angles from -90 to 90")
    return tilts_deg


def read_doses(source: DoseSource, tilts_deg: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tilts, and the total dose at each. One number is each tilt's own, in a dose-symmetric series."""
    name, doses = _numbers(source, "the dose", "dose")
    if len(doses) == 1:
        if len(tilts_deg) == 2:
            tilts_deg = np.linspace(tilts_deg[0], tilts_deg[1], RANGE_TILTS)
        from_middle = abs(tilts_deg - (tilts_deg.min() + tilts_deg.max()) / 2)
        doses = doses * (1 + from_middle.argsort(kind="stable").argsort())
    if len(doses) != len(tilts_deg):
        raise InputError(f"{name} has {len(doses)} values for {len(tilts_deg)} tilts; give one for each tilt")
    if doses.min() < 0 or doses.max() > MOST_DOSE:
        raise InputError(
            f"{name} comes to {doses[abs(doses).argmax()]:g} e/Å² in all; "
            "give that of one tilt, or a file with the total so far at each"
        )
    return tilts_deg, doses


def are_numbers(text: str) -> bool:
    """Whether a word is one number or several, rather than the name of a file."""
    return not os.path.isfile(text) and bool(re.fullmatch(r"[-+−\d.,: ]*\d[.,: ]*", text))  # noqa: PTH113


def _numbers(source: DoseSource, subject: str, noun: str) -> tuple[str, np.ndarray]:
    """What to call the source, and its numbers."""
    if isinstance(source, str) and are_numbers(source):
        values: object = re.findall(r"[^,: ]+", source.replace("−", "-"))
    elif isinstance(source, str | os.PathLike):
        subject = one_line(Path(source).name)
        values = _column(Path(source), subject, noun)
    else:
        values = source
    try:
        numbers = np.atleast_1d(np.array(values, float))
    except (TypeError, ValueError):
        numbers = np.array([np.nan])
    if numbers.ndim > 1 or not np.isfinite(numbers).all():
        raise InputError(
            f"{subject} must be finite numbers, or a file of them; correct {one_line(source, 60)}"
        )
    return subject, numbers


def _column(path: Path, name: str, noun: str) -> list[float]:
    """One number on each line. Blank lines and comments after # are passed over."""
    with open_unpacked(path, name) as stream:
        lines = plain_text(stream.read(_MOST_BYTES)).splitlines()
    values = []
    for number, line in enumerate(lines, 1):
        if text := line.partition("#")[0].strip():
            try:
                values.append(float(text.replace("−", "-")))
            except ValueError:
                raise InputError(
                    f"line {number} of {name} is not one number ({one_line(text, 30)}); "
                    f"give a text file with one {noun} on each line"
                ) from None
    if not values:
        raise InputError(f"{name} is empty; give a text file with one {noun} on each line")
    return values
