"""The form in which every kind of result is handed to the page, and its table of solutions."""

import math
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

import numpy as np

from jaxfit.chemistry.results import UNTESTED
from jaxfit.jobs.results import Solution
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap
from jaxfit.output.columns import listed_chains, renamed_ranges

NAME_COLUMN = "Model"  # the one that is set to the left, and may wrap


class Row(NamedTuple):
    label: str
    cells: tuple[str | int | float, ...]  # before the columns that every solution has
    solution: Solution | None
    model: AtomicModel | DensityMap | None  # None if the result does not hold its atoms
    chains: tuple[str, ...]  # the id that each of the model's chains has in the result's files
    refusal: str = ""  # why a body has no solution
    start: AtomicModel | None = None  # the same atoms before they were bent

    @property
    def verdict(self) -> str:
        return self.solution.verdict if self.solution else "unplaced"


@dataclass(frozen=True, kw_only=True)
class PageContents:
    job: str
    title: str
    summary: str
    table_title: str
    columns: tuple[str, ...]
    rows: list[Row]
    verdicts: dict[str, str]  # what each means; empty if nothing was searched
    chart_title: str = ""  # empty if there is no chart
    chart: dict[str, Any] = field(default_factory=dict)  # `values`, if there, has one entry for each row
    table: str = ""  # HTML, in place of the table of `rows`
    cards: str = ""  # HTML, after the charts
    facts: dict[str, str] = field(default_factory=dict)
    fixed_chains: tuple[str, ...] = ()
    skipped: tuple[tuple[str, str], ...] = ()


def solutions_table(contents: PageContents) -> str:
    rows, searched = contents.rows, bool(contents.verdicts)
    is_shown = {
        "Chains": any(row.chains for row in rows),
        "Score": True,
        "z-score": searched,
        "Inside": True,
        "Precision": any(row.solution and not math.isnan(row.solution.precision) for row in rows),
        "Verdict": searched,
        "Sequence": any(row.solution and row.solution.sequence not in ("", UNTESTED) for row in rows),
        "Supported": any(row.solution and not math.isnan(row.solution.supported) for row in rows),
    }
    shared = [name for name, shown in is_shown.items() if shown]
    head = "".join(
        f'<th class="name">{name}</th>' if name == NAME_COLUMN else f"<th>{name}</th>"
        for name in (*contents.columns, *shared)
    )
    body = "\n".join(_row(index, row, contents.columns, shared) for index, row in enumerate(rows))
    return f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"


def _row(index: int, row: Row, own: tuple[str, ...], shared: list[str]) -> str:
    """A row of the table, and under it any remark that is too long for a cell."""
    texts = {"Chains": escape(listed_chains(row.chains)), "Verdict": badge(row.verdict)}
    remark = row.refusal
    if row.solution:
        texts |= _measures(row.solution)
        unsupported = renamed_ranges(row.solution.unsupported, row.model, row.chains)
        remark = unsupported and f"Unsupported: {unsupported}"
    cells = [*map(_own_cell, own, row.cells), *(f"<td>{texts.get(name) or '–'}</td>" for name in shared)]
    selectable = f' data-row="{index}" tabindex="0"' if row.model and row.solution else ""
    return f"<tr{selectable}>{''.join(cells)}</tr>{remark_row(remark, len(cells))}"


def _own_cell(column: str, cell: str | int | float) -> str:
    text = f"{cell:.3f}" if isinstance(cell, float) else escape(str(cell))
    return f'<td class="name">{text}</td>' if column == NAME_COLUMN else f"<td>{text}</td>"


def _measures(found: Solution) -> dict[str, str]:
    return {
        "Score": f"{found.score:.3f}" if 0.01 <= abs(found.score) < 1000 else f"{found.score:.3g}",
        "z-score": "" if math.isnan(found.z_score) else f"{found.z_score:.1f}",
        "Precision": "" if math.isnan(found.precision) else f"{found.precision:.1f} Å",
        "Sequence": found.sequence and badge(found.sequence),
        "Inside": f"{found.share_inside:.0%}",
        "Supported": "" if math.isnan(found.supported) else f"{found.supported:.0%}",
    }


def section(kind: str, title: str, items: list[str]) -> str:
    """A card that lists `items`, which are HTML; nothing if there are none."""
    listed = "".join(f"<li>{item}</li>" for item in items)
    return listed and f'<section class="card {kind}"><h2>{title}</h2><ul>{listed}</ul></section>'


def badge(verdict: str) -> str:
    return f'<span class="badge {escape(verdict)}">{escape(verdict)}</span>'


def remark_row(remark: str, columns: int) -> str:
    """A table's row for text that is too long for a cell; nothing if there is none."""
    return remark and f'<tr class="remark"><td colspan="{columns}">{escape(remark)}</td></tr>'


def chart_values(values: np.ndarray) -> list[float | None]:
    """Rounded to keep the file small. JSON has no NaN, and a chart leaves a gap for None."""
    return np.where(np.isfinite(values), values.astype(float).round(2), np.array(None)).tolist()
