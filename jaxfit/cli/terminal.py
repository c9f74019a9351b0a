"""What a command shows while it works and when it is done, and how it saves its state."""

from __future__ import annotations

import math
import os
import sys
import textwrap
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxfit.chemistry.results import ChainSequence
from jaxfit.errors import InputError
from jaxfit.io.predictors import Origin, describe_origin
from jaxfit.jobs.results import Result, Solution, validation_of
from jaxfit.models.selection import range_lengths
from jaxfit.output.links import LINKS, describe_links
from jaxfit.output.saved_state import SavedState
from jaxfit.output.sequences import describe_sequences
from jaxfit.output.validation import describe_validation
from jaxfit.runtime import exchange, threads
from jaxfit.runtime.monitor import Monitor, State, Work

if TYPE_CHECKING:  # it is slow to import, and only a terminal needs it
    from tqdm import tqdm

SAVE_SECONDS = 20.0  # JAXFIT_SAVE_SECONDS overrides it
MOST_ORIGINS = 12  # lines; a library may have thousands of jobs
SMALLEST_DOMAIN = 40  # residues
MERE_LOOPS = 0.8  # with this much supported, scattered ranges do not add up to a domain


class TerminalMonitor(Monitor):
    """Progress bars and warnings on standard error; state saved in the output folder, if there is one."""

    def __init__(self, output: Path | None = None, *, speaks: bool = True, saves: bool = False) -> None:
        """The one that speaks always saves. `saves` is for another process that has work of its own."""
        super().__init__()
        self.speaks, self._saves = speaks, speaks or saves
        self._bar: tqdm | None = None
        self._saved = None if output is None else SavedState(output)
        self._has_resumed = False
        self._said: set[str] = set()
        self._saving = threading.RLock()
        self._unsaved: dict[Work, State] = {}
        self._has_saved, self._saved_at = False, time.monotonic()
        try:
            self._interval = float(os.environ.get("JAXFIT_SAVE_SECONDS", SAVE_SECONDS))
        except ValueError:
            raise InputError("JAXFIT_SAVE_SECONDS is not a number; correct it or unset it") from None

    def say(self, message: str) -> None:
        if self.speaks and message not in self._said:
            self._said.add(message)
            self.close_bar()
            print(message, file=sys.stderr)

    def warn(self, message: str) -> bool:
        self.say(f"warning: {message}")
        return True

    def advance(self, what: str, done: int, total: int) -> None:
        super().advance(what, done, total)
        if not (self.speaks and sys.stderr and sys.stderr.isatty()) or threads.is_task():
            return
        if self._bar is None or (self._bar.desc, self._bar.total) != (what, total) or done < self._bar.n:
            from tqdm import tqdm

            self.close_bar()
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            self._bar = tqdm(desc=what, total=total, initial=done, leave=False, bar_format=layout)
        self._bar.update(done - self._bar.n)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def add_inputs(self, *inputs: object) -> None:
        if self._saved:
            self._saved.inputs += inputs

    def restore(self, work: Work) -> State | None:
        state = self._saved.load(work) if self._saved else None
        # Processes that see different files must not take different paths.
        if len(set(exchange.gather(np.array(state["done"] if state else 0, np.int64)))) > 1:
            state = None
        if state:
            self._has_resumed = True
            self.say("Resuming from the state that an earlier run saved.")
        elif self._saved and self._saved.earlier and not self._has_resumed:
            self.say("The saved state is from other inputs or settings, or another version: starting afresh.")
        elif self._saved and self._saved.earlier and self._saved.has_unused:
            self.say("This run takes another path than the last one: state that does not fit is set aside.")
        return state

    def offer(self, work: Work, state: State) -> None:
        with self._saving:
            # Another task may save it while this one goes on.
            self._unsaved[work] = deepcopy(state) if threads.is_task() else state
            if time.monotonic() - self._saved_at >= self._interval:
                self.save()

    def save(self) -> bool:
        """Write what was offered since the last time, and say whether anything is saved."""
        with self._saving:
            return self._save()

    def _save(self) -> bool:
        anything = bool(self._unsaved) or self._has_saved
        if self._saved and self._saves:
            try:
                for work, state in self._unsaved.items():
                    self._saved.save(work, state)
            except InputError as error:  # there may be room again by the time the result is ready
                self.warn(f"the state of the search is not being saved: {error}")
                anything = self._has_saved
        # Cleared last: an interrupt in the middle of a save is followed by another save.
        self._unsaved, self._has_saved, self._saved_at = {}, anything, time.monotonic()
        return anything


def solution_cells(solution: Solution) -> dict[str, str]:
    return {
        "score": f"{solution.score:.3f}",
        "z-score": "" if math.isnan(solution.z_score) else f"{solution.z_score:.1f}",
        "inside": f"{solution.share_inside:.0%}",
        "verdict": solution.verdict,
        **{axis: f"{value:.1f}" for axis, value in zip("xyz", solution.position_xyz, strict=True)},
        "supported": f"{solution.supported:.0%}",
        **({} if math.isnan(solution.precision) else {"precision": f"{solution.precision:.1f} Å"}),
    }


def print_measures(result: Result, folder: Path) -> None:
    """The cross-links and the validation, if the result has them."""
    if result.links:
        print(f"{describe_links(result)} See {LINKS}.")
    if validation := validation_of(result):
        print(describe_validation(validation, folder))
        print_sequences(validation.sequences, result.resolution)


def print_sequences(chains: Sequence[ChainSequence], resolution: float) -> None:
    for line in describe_sequences(chains, resolution):
        print(line)


def print_origins(origins: Sequence[Origin]) -> None:
    """Which sample of each predictor's job was used, and which fragments were joined."""
    for origin in origins[:MOST_ORIGINS]:
        print(describe_origin(origin))
    if len(origins) > MOST_ORIGINS:
        print(f"run.json says what was used of {len(origins) - MOST_ORIGINS:,} more predictions.")


def print_unsupported(named: Iterable[tuple[str, Solution | None]]) -> None:
    """For each model, `print_ranges` of its best believable fit."""
    believed: dict[str, Solution] = {}
    for name, solution in named:
        if solution and solution.verdict in ("confident", "ambiguous"):
            believed.setdefault(name, solution)
    for name, solution in believed.items():
        print_ranges(name, solution.supported, solution.unsupported)


def print_ranges(name: str, supported: float, unsupported: str) -> None:
    """Say what is unsupported, if that is as much as a domain."""
    if unsupported and (supported < MERE_LOOPS or max(range_lengths(unsupported)) >= SMALLEST_DOMAIN):
        print(f"Unsupported by the map, {1 - supported:.0%} of {name}: {shortened(unsupported, 120)}")
        print("If a domain has moved, assemble the domains as separate bodies, or see jaxfit build.")


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    columns = max((list(row) for row in rows), key=len)
    lines = [columns, *([str(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def shortened(ranges: str, width: int) -> str:
    return textwrap.shorten(ranges, width, placeholder=" ...", break_on_hyphens=False)
