"""Output folders: one run at a time, whose result appears whole or not at all and costs the user no file.

A result is written into `new/` of a hidden work folder, and published by renames. The earlier result goes to
`old/`, its run.json first. The files of `new/` then take its place, their run.json last. No journal is kept:
where the files lie shows how far the exchange got.
"""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath

import filelock

from jaxfit import cores
from jaxfit.errors import InputError
from jaxfit.io.kinds import parse_accession
from jaxfit.io.streams import one_line
from jaxfit.io.writing import reporting_write_errors, require_space, sync

RECORD = "run.json"
_LOCK = ".jaxfit-lock"
_WORK_PREFIX = ".jaxfit-staging-"
_ELSEWHERE = "choose another output folder"
_reserved: ContextVar[Path | None] = ContextVar("reserved", default=None)


@contextmanager
def reserved_folder(
    path: str | os.PathLike[str], *, overwrite: bool, outputs: Sequence[str] = (), inputs: Sequence[Path] = ()
) -> Iterator[None]:
    """Keep other runs out of a folder, unless a result with these `outputs` would cost the user a file."""
    folder = Path(path)
    with ExitStack() as stack:
        with reporting_write_errors(folder, _nearest_writable(folder)):
            for missing in (*reversed(folder.parents), folder):
                if not os.path.lexists(missing):
                    stack.callback(_remove_if_empty, missing)
            folder.mkdir(parents=True, exist_ok=True)
            _lock(folder, stack)
            for work in folder.glob(_WORK_PREFIX + "*"):  # of runs that were killed
                if work.is_dir() and not work.is_symlink():
                    _clear_away(work, folder)
            replaced = [folder / name for name in ("", *files_to_replace(folder), *outputs)]
            refuse_to_lose_inputs(replaced, inputs, _ELSEWHERE)
            _refuse_blocked(folder, [RECORD, *outputs], overwrite=overwrite)
        stack.callback(_reserved.reset, _reserved.set(folder))
        yield


@contextmanager
def staged_output(
    path: str | os.PathLike[str], *, overwrite: bool, inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yield a folder to write a result into; publish it in `path` if the block succeeds."""
    folder = Path(path)
    # Errors are judged before the work folder goes, since removing it frees a full disk again.
    with (
        nullcontext() if _reserved.get() == folder else reserved_folder(folder, overwrite=overwrite),
        reporting_write_errors(folder, folder),
        ExitStack() as stack,
        reporting_write_errors(folder, folder),
    ):
        refuse_to_lose_inputs([folder / name for name in files_to_replace(folder)], inputs, _ELSEWHERE)
        stack.callback(_reserved.reset, _reserved.set(None))  # a reservation serves one result at a time
        folder.mkdir(parents=True, exist_ok=True)  # it may have been deleted during the run
        work = Path(tempfile.mkdtemp(prefix=_WORK_PREFIX, dir=folder))
        stack.callback(_clear_away, work, folder)
        (work / "new").mkdir()
        yield work / "new"
        names = _sealed(work / "new")
        _refuse_blocked(folder, [RECORD, *names], overwrite=overwrite)
        _swap_in(work, folder, names)


def files_to_replace(folder: Path) -> list[str]:
    """Those of an earlier result, with its run.json. No other file ever goes when another takes its place."""
    record = _read_json(folder / RECORD)
    if record.get("written_by") != "jaxfit":  # another program's run.json says nothing about what may go
        return []
    return [RECORD, *_listed_files(record, folder)]


def refuse_to_lose_inputs(replaced: Iterable[Path], inputs: Iterable[Path], remedy: str) -> None:
    """Files are compared as the system knows them, so no link or other spelling of a path hides one.

    Args:
        replaced: The files that the run would replace or delete, and its output folder.
        inputs: The run's `named_paths`. A folder stands for all that is in it.
        remedy: What the message advises.
    """
    if not (doomed := set(filter(None, map(_identity, replaced)))):
        return
    for given in inputs:
        for path in _files_of(given, set()):
            if _identity(path) in doomed:
                raise InputError(f"the result would overwrite the input {one_line(path)}; {remedy}")


def named_paths(*arguments: object) -> list[Path]:
    """The files and folders that exist and are named in some arguments, at any depth of lists and dicts."""
    paths = []
    for argument in arguments:
        if isinstance(argument, dict):
            paths += named_paths(*argument.values())
        elif isinstance(argument, list | tuple):
            paths += named_paths(*argument)
        elif isinstance(argument, str | os.PathLike) and (path := _named_path(os.fspath(argument))):
            paths.append(path)
    return paths


def _named_path(word: str) -> Path | None:
    """The file or folder in a word such as FILE, FILE:COPIES or MODEL=FILE."""
    starts = [word[:end] for end in range(len(word), 0, -1) if word[end : end + 1] in ("", ":")]
    ends = [word[start + 1 :] for start, letter in enumerate(word) if letter == "="]
    text = next((text for text in starts + ends if text and (parse_accession(text) or _identity(text))), None)
    return None if text is None or parse_accession(text) else Path(text)


def _files_of(path: Path, entered: set[tuple[int, int]]) -> Iterator[Path]:
    """The path, and what a library would take from below it: all but the folders of earlier results."""
    if (identity := _identity(path)) is None or identity in entered:
        return
    if not (entered and path.is_dir()):
        yield path
    if path.is_dir() and not (entered and (path.name.startswith(".") or files_to_replace(path))):
        entered.add(identity)
        for child in path.glob("*"):
            yield from _files_of(child, entered)


def _identity(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _nearest_writable(folder: Path) -> Path:
    """The folder, or the nearest one above it that exists."""
    existing = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    with reporting_write_errors(folder, existing):
        if not existing.is_dir():
            raise InputError(f"{one_line(existing)} is a file, not a folder; choose another output folder.")
        with suppress(FileNotFoundError):
            folder.stat()  # fails for a name that is too long
        require_space(existing)
    return existing


def _lock(folder: Path, stack: ExitStack) -> None:
    """The system drops the lock of a run that is killed."""
    try:
        stack.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
    except filelock.Timeout:
        raise InputError(
            f"Another jaxfit run is writing to {one_line(folder)}; wait or choose another folder."
        ) from None
    except (OSError, NotImplementedError):  # some cluster file systems have no locks: go on without
        pass
    stack.callback(_remove_lock, folder)


def _remove_lock(folder: Path) -> None:
    with suppress(OSError):
        (folder / _LOCK).unlink()


def _sealed(new: Path) -> list[str]:
    """List a result's files in its run.json, and force them all to disk."""
    names = [name for name in _files_under(new) if name != RECORD]
    record = json.loads((new / RECORD).read_bytes()) if (new / RECORD).exists() else {}
    record.update(written_by="jaxfit", files=names)
    (new / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    cores.each(sync, [new / name for name in (*names, RECORD)])
    require_space(new)
    return names


def _refuse_blocked(folder: Path, names: list[str], *, overwrite: bool) -> None:
    earlier = files_to_replace(folder)
    if earlier and not overwrite:
        raise InputError(
            f"{one_line(folder)} already holds an earlier result; choose another folder or add --overwrite."
        )
    for name in names:
        if not _is_safe(folder, name):
            raise InputError(
                f"{one_line(folder / name)} cannot be written: a folder, file or link is in its way; "
                "move that or choose another output folder."
            )
        if os.path.lexists(folder / name) and name not in earlier:
            raise InputError(
                f"{one_line(folder)} already holds {name}, which is no part of an earlier result; "
                "move that or choose another output folder."
            )


def _read_json(path: Path) -> dict[str, object]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _listed_files(record: dict[str, object], folder: Path) -> list[str]:
    names = record.get("files")
    return [n for n in names if isinstance(n, str) and _is_safe(folder, n)] if isinstance(names, list) else []


def _is_safe(folder: Path, name: str) -> bool:
    """Whether `name` is the place of a file inside `folder`, reached without passing a link."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or parts[0].startswith(".jaxfit-") or Path(name).parts != tuple(parts):
        return False
    try:
        parents = [folder / parent for parent in PurePosixPath(name).parents[:-1]]
        if any(p.is_symlink() or p.is_file() for p in parents):
            return False
        return (folder / name).is_symlink() or not (folder / name).is_dir()
    except OSError:
        return False


def _swap_in(work: Path, folder: Path, names: list[str]) -> None:
    """`names` are the files of `work/new` that its run.json lists."""
    outgoing = files_to_replace(folder)
    _move(outgoing, folder, work / "old")
    _move([*names, RECORD], work / "new", folder)
    _prune(folder, outgoing)


def _clear_away(work: Path, folder: Path) -> None:
    """Remove a work folder, after putting back the earlier result if the new one did not take its place."""
    if os.path.lexists(work / "new" / RECORD) and not os.path.lexists(folder / RECORD):
        names = _listed_files(_read_json(work / "new" / RECORD), folder)
        _move([name for name in names if not os.path.lexists(work / "new" / name)], folder, work / "new")
        _prune(folder, names)
        _move(sorted(_files_under(work / "old"), key=lambda name: name == RECORD), work / "old", folder)
    with suppress(OSError):  # first, or a half-removed `new/` would look like files that had been moved
        (work / "new" / RECORD).unlink(missing_ok=True)
        shutil.rmtree(work)


def _files_under(folder: Path) -> list[str]:
    files = (p for p in folder.rglob("*") if p.is_symlink() or not p.is_dir())
    return sorted(p.relative_to(folder).as_posix() for p in files)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if os.path.lexists(source / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(target / name)


def _prune(folder: Path, names: list[str]) -> None:
    for name in names:
        for parent in PurePosixPath(name).parents[:-1]:
            _remove_if_empty(folder / parent)
