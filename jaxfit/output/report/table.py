"""The table of solutions: a job's own columns, the chains, and the measures that every solution has."""

import math
from html import escape

from jaxfit.jobs.results import Solution
from jaxfit.output.chain_ids import listed_chains, renamed_ranges
from jaxfit.output.report.markup import badge, remark_row
from jaxfit.output.report.rows import Contents, Row

NAME_COLUMN = "Model"  # the one that is set to the left, and may wrap


def solutions_table(contents: Contents) -> str:
    rows, searched = contents.rows, bool(contents.verdicts)
    is_shown = {
        "Chains": any(row.chains for row in rows),
        "Score": True,
        "z-score": searched,
        "Inside": True,
        "Precision": any(row.solution and not math.isnan(row.solution.precision) for row in rows),
        "Verdict": searched,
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
        "Inside": f"{found.share_inside:.0%}",
        "Supported": "" if math.isnan(found.supported) else f"{found.supported:.0%}",
    }
