"""CSV files that are safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import numbers
import re
from collections.abc import Mapping, Sequence
from os import PathLike

from jaxfit.io.whole_files import write_atomically

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# Where the list separator is a semicolon or tab, a spreadsheet starts a new cell after one.
_FORMULA_START = re.compile(r'(^|[;\t\r\n])(?=[\s"]*[-=+@＝＋－＠])')


def write_csv(
    path: str | PathLike[str], rows: Sequence[Mapping[str, object]], columns: Sequence[str] | None = None
) -> None:
    """Write `columns` (default: every key, in order of appearance) as UTF-8. Missing cells stay empty."""
    if columns is None:
        columns = list(dict.fromkeys(key for row in rows for key in row))
    with (
        write_atomically(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: object) -> str:
    text = "" if value is None else str(value)
    if isinstance(value, numbers.Real) or _NUMBER.fullmatch(text):
        return text
    return _FORMULA_START.sub(r"\1'", text)
