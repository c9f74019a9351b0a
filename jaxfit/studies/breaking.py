"""Where a score breaks down as the resolution worsens: the rule, the table and the curves."""

from matplotlib.axes import Axes

from jaxfit.studies.placement import Placement
from jaxfit.studies.study import Row, column, levels, select
from jaxfit.studies.style import SCORE_NAMES, log_axis, score_style


def judged_rows(placement: Placement, broken_rmsd: float) -> list[Row]:
    """A fit is broken if its RMSD is above the limit, or the score has fewer peaks than there are copies."""
    return [
        row | {"broken": int(row["rmsd_A"] > broken_rmsd or row["placed"] < row["copies"])}
        for row in placement.rows()
    ]


def breaking_table(rows: list[Row]) -> list[Row]:
    return [
        {"stage": stage, "score": score, **_limits(curve)}
        for stage in levels(rows, "stage")
        for score in levels(rows, "score")
        if (curve := select(rows, stage=stage, score=score))
    ]


def _limits(curve: list[Row]) -> Row:
    """The breaking resolution is the finest tested one with a broken fit; None if there is none.

    The true one lies between it and `holds_to_A`. `coarsest_good_A` differs where a score recovers later.
    """
    good, broken = (column(select(curve, broken=flag), "resolution_A") for flag in (0, 1))
    limit = min(broken, default=None)
    return {
        "breaking_resolution_A": limit,
        "holds_to_A": max((value for value in good if limit is None or value < limit), default=None),
        "coarsest_good_A": max(good, default=None),
    }


def draw_curves(axes: Axes, rows: list[Row], title: str) -> None:
    """RMSD against resolution for the rows of one stage."""
    for line in breaking_table(rows):
        score, limit = line["score"], line["breaking_resolution_A"]
        curve = sorted(select(rows, score=score), key=lambda row: row["resolution_A"])
        style = score_style(score, levels(rows, "score"))
        verb = "breaks at" if line["holds_to_A"] else "already broken at"
        label = f"{SCORE_NAMES.get(score, score)}: " + ("holds" if limit is None else f"{verb} {limit:g} Å")
        axes.plot(*_points(curve), label=label, markerfacecolor="white", markersize=4.5, **style)
        axes.plot(*_points(select(curve, broken=1)), linestyle="", markersize=4.5, **style)
    axes.set(title=title, xlabel="resolution (Å)", ylabel="Cα RMSD (Å); filled = broken")
    log_axis(axes)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, fontsize="small", frameon=False)


def _points(rows: list[Row]) -> tuple[list[float], list[float]]:
    return column(rows, "resolution_A"), column(rows, "rmsd_A")
