"""Run a study: measure the points that are not yet done, then draw and summarise the CSV."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
from filelock import FileLock, Timeout

from jaxfit import devices
from jaxfit.errors import InputError
from jaxfit.io.atomic import reporting_write_errors, write_atomically
from jaxfit.io.tables import write_csv
from jaxfit.studies.options import Options
from jaxfit.studies.record import Record
from jaxfit.studies.study import Row, Study, digest, levels, say


def run_study(options: Options, folder: Path) -> None:
    module, record = _find(str(options["study"])), Record(folder, options["name"])
    options.settings()  # a bad setting is refused before any work
    if not options["redraw"]:
        _measure(module.plan(options), options, record)
    _on_first_process(lambda: _report(module, record))


def _find(name: str) -> ModuleType:
    path = f"jaxfit.studies.{name.lower()}"
    if name.isidentifier() and find_spec(path) and hasattr(module := import_module(path), "plan"):
        return module
    raise InputError(f"there is no study {path}; set study= to a module that has plan() and report()")


def _measure(study: Study, options: Options, record: Record) -> None:
    inputs = {"label": study.label, **study.inputs}
    work = np.frombuffer(repr((study.label, study.points)).encode(), np.uint8)
    if len(np.unique(devices.gather(np.array(int(digest(work), 16), np.uint64)))) > 1:
        raise InputError("the processes have different inputs; give all the same command and files")
    rows: list[Row] = []
    with ExitStack() as stack:
        _on_first_process(lambda: stack.enter_context(_lock(record.folder)))
        _on_first_process(lambda: rows.extend(record.resume(options, inputs)))
        # Only the first process has read the folder: the others may not even see it.
        finished = devices.gather(np.isin(np.arange(len(study.points)), levels(rows, "point")))[0]
        say(f"{record.name} on {study.label}: {finished.sum()} of {len(finished)} points are already done")
        for index in np.flatnonzero(~finished).tolist():
            point, start = study.points[index], time.perf_counter()
            rows.extend({"point": index, "input": study.label, **point, **r} for r in study.measure(**point))
            _on_first_process(lambda: write_csv(record.path(".csv"), rows))
            words = " ".join(f"{key}={value}" for key, value in point.items())
            say(f"[{index + 1}/{len(finished)}] {words} ({time.perf_counter() - start:.1f} s)")


def _lock(folder: Path) -> ExitStack:
    stack = ExitStack()
    with reporting_write_errors(folder, folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise InputError(f"another run is writing to {folder}; wait, or give another output=") from None
    return stack


def _on_first_process(action: Callable[[], object]) -> None:
    """If the action is refused, every process stops, and none waits for the first."""
    refusal = None
    if devices.is_first_process():
        try:
            action()
        except InputError as error:
            refusal = error
    if devices.gather(np.array(refusal is not None)).any():
        raise refusal or SystemExit(2)


def _report(module: ModuleType, record: Record) -> None:
    from matplotlib.figure import Figure

    rows, figure = record.rows(), Figure(figsize=(10, 4.5), layout="constrained")
    summary, label = module.report(rows, figure), rows[0]["input"]
    figure.suptitle(f"{record.name}: {label}", wrap=True, parse_math=False)
    with write_atomically(record.path(".png")) as partial:
        figure.savefig(partial, dpi=130)
    write_csv(record.path("_summary.csv"), [{"input": label, **row} for row in summary])
    say(f"\n{record.name}: {label}\n{_table(summary)}")
    say(f"Wrote {record.path('.csv')}, with its figure, summary and config beside it")


def _table(rows: list[Row]) -> str:
    header = list(dict.fromkeys(key for row in rows for key in row))
    lines = [header, *([_shown(row.get(key)) for key in header] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "-" if value is None else str(value)
