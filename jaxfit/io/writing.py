"""Writing a file whole or not at all, and CSV tables that are safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import errno
import io
import numbers
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from jaxfit.errors import InputError
from jaxfit.io.streams import one_line

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# Where the list separator is a semicolon or tab, a spreadsheet starts a new cell after one.
_FORMULA_START = re.compile(r'(^|[;\t\r\n])(?=[\s"]*[-=+@＝＋－＠])')


class WriteError(InputError):
    """The disk is full, or a place cannot be written to."""

    def __init__(self, path: str | os.PathLike[str], cause: BaseException) -> None:
        self.cause = cause
        reason = one_line(getattr(cause, "strerror", None) or cause)
        if _means_full(cause):
            advice = f"the disk is full ({reason}); free some space or write elsewhere"
        else:
            advice = f"{reason}; choose a place that you can write to"
        super().__init__(f"{one_line(path)} cannot be written: {advice}.")

    def __reduce__(self) -> tuple[type[InputError], tuple[object, ...]]:
        return InputError, self.args


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffixes; it replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # write through a link, as `open` would
    partial = target.with_name(f".partial-{os.urandom(4).hex()}-{target.name[-50:]}")
    if os.path.exists(target) and not os.path.isfile(target):  # noqa: PTH110, PTH113 - these never raise
        raise InputError(f"{one_line(path)} is a folder or device; give the name of a file to write.")
    try:
        with reporting_write_errors(path, target.parent):
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
            yield partial
            sync(partial)
            require_space(target.parent)
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def reporting_write_errors(path: str | os.PathLike[str], folder: Path) -> Iterator[None]:
    """Turn failures to write in `folder` into a WriteError about `path`; let other errors pass."""
    try:
        yield
    except WriteError as error:  # from a nested write, which knows only a temporary name
        raise WriteError(path, error.cause) from None
    except (OSError, RuntimeError) as error:
        named = getattr(error, "filename", None)
        if _means_full(error) or (isinstance(named, str) and _on_one_branch(Path(named), folder)):
            raise WriteError(path, error) from None
        try:  # NumPy and gemmi report a short write without its cause
            require_space(folder)
        except OSError as cause:
            if _means_full(cause):
                raise WriteError(path, cause) from None
        raise


def require_space(folder: Path) -> None:
    """Raise OSError if the disk takes no more. C++ streams cut a file short without a word; this shows it."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(os.urandom(8192))


def sync(path: Path) -> None:
    """Force a file to disk. Network file systems report a full disk or quota only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _means_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in _FULL or any(os.strerror(code) in str(error) for code in _FULL)


def _on_one_branch(a: Path, b: Path) -> bool:
    a, b = a.absolute(), b.absolute()
    return a.is_relative_to(b) or b.is_relative_to(a)


def write_csv(
    path: str | PathLike[str], rows: Sequence[Mapping[str, object]], columns: Sequence[str] | None = None
) -> None:
    with write_atomically(path) as partial:
        partial.write_bytes(csv_bytes(rows, columns))


def csv_bytes(rows: Sequence[Mapping[str, object]], columns: Sequence[str] | None = None) -> bytes:
    """`columns` (default: every key, in order of appearance) as UTF-8. Missing cells stay empty."""
    if columns is None:
        columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text := io.StringIO(newline=""))
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode("utf-8", "backslashreplace")


def _cell(value: object) -> str:
    text = "" if value is None else str(value)
    is_number = isinstance(value, float | numbers.Real)  # the first is far quicker to check
    if not text or is_number or text.isalnum() or _NUMBER.fullmatch(text):
        return text
    return _FORMULA_START.sub(r"\1'", text)
