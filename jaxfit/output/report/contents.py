"""What the report says about each kind of result."""

import math
from html import escape

import numpy as np

from jaxfit.jobs.results import (
    AssemblyResult,
    BuildResult,
    BuiltCopy,
    FitResult,
    PlacedModel,
    Result,
    ScreenResult,
    Solution,
    ValidationResult,
)
from jaxfit.output import build
from jaxfit.output.build import copy_verdict
from jaxfit.output.columns import listed_chains, merged_chains, own_chains, renamed_ranges
from jaxfit.output.report.table import PageContents, Row, badge, remark_row, section

VERDICTS = {
    "confident": "far above the background, with no close rival, and most residues are supported by the map",
    "ambiguous": "above the background, but not by enough, or with a close rival, or too little supported",
    "unreliable": "not clearly better than a pose at an arbitrary place",
}
SAMPLED_VERDICTS = {
    "confident": "the search is sure of it; or its precision is narrow, and no other pose comes close",
    "ambiguous": "the ensemble mostly agrees on it, but another pose is not ruled out",
    "undetermined": "the data do not say where it is or how it is turned; the pose is one of several",
}
DOMAIN_VERDICTS = {
    "confident": "the map shows clearly that the domain lies here",
    "ambiguous": "the domain may lie here, but the map does not settle it",
    "unreliable": "the map does not bear the domain out where it is written",
    "unbuilt": "the copy is not in model.cif",
}
_DOMAIN_COLUMNS = ("Residues", "Count", "Verdict", "Supported", "Turned", "Moved")
_STIFFNESS_CARD = """
<section class="card wide">
  <h2>Choice of stiffness</h2>
  <p class="note">{} Blue: the fitted shells. Orange: those held out, which fall when noise is fitted.</p>
  <div class="chart" id="stiffness"></div>
</section>"""


def contents_of(result: Result) -> PageContents:
    if isinstance(result, ValidationResult):
        return _score(result)
    if isinstance(result, BuildResult):
        return _build(result)
    if isinstance(result, FitResult):
        return _fit(result)
    return _assembly(result) if isinstance(result, AssemblyResult) else _screen(result)


def _fit(result: FitResult) -> PageContents:
    chains = own_chains(result.model)
    rows = [
        Row(f"Fit {rank}", (rank,), s, result.model, chains) for rank, s in enumerate(result.solutions, 1)
    ]
    scores = [solution.score for solution in result.solutions]
    every = np.concatenate([result.background_scores, scores])
    counts, edges = np.histogram(
        result.background_scores, np.histogram_bin_edges(every[np.isfinite(every)], 48)
    )
    mirrored = " They lie in the mirror image of the map." if result.hand == "mirrored" else ""
    return PageContents(
        job="fit",
        title=f"{result.model.name} in {result.density.name}",
        summary=f"{_counted(len(rows), 'solution', 'solutions')}{_tally(rows)}.{mirrored}",
        table_title="Solutions",
        columns=("Rank",),
        rows=rows,
        verdicts=_verdicts(result),
        chart_title="Scores against the background",
        chart={
            "values": scores,
            "background": {"counts": counts.tolist(), "edges": edges.tolist()},
        },
        facts={"Hand": _hand(result)},
        fixed_chains=own_chains(result.fixed),
    )


def _hand(result: FitResult) -> str:
    scores = result.details.get("best_score_by_hand", {})
    both = ", ".join(f"{hand} {score:.3f}" for hand, score in scores.items())
    measured = f" (best scores: {both})" if len(scores) > 1 else ""
    if result.hand == "mirrored":
        return f"The mirrored map wins{measured}. The fits lie in map_flipped.mrc, which is shown here."
    if tried := result.details.get("other_hand"):
        return (
            f"As given; the mirror image fits {'far' if tried[0]['far_better'] else 'little or no'} better."
        )
    return f"The map as given wins{measured}." if measured else "As given; the mirror image was not searched."


def _assembly(result: AssemblyResult) -> PageContents:
    fixed_chains, *chains = merged_chains(
        [result.fixed, *(body.model if body.solution else None for body in result.bodies)]
    )
    rows = [
        Row(
            f"{body.model.name}, copy {body.copy}",
            (body.model.name, body.copy),
            body.solution,
            body.model,
            chains[number - 1],
            _refusal(body, number),
        )
        for number, body in enumerate(result.bodies, 1)
    ]
    placed = [row for row in rows if row.solution]
    others = " The data allow other assemblies too; see alternatives.csv." * bool(result.alternatives)
    return PageContents(
        job="assemble",
        title=f"Assembly in {result.density.name}",
        summary=f"{len(placed)} of {_counted(len(rows), 'body', 'bodies')} placed{_tally(placed)}.{others}",
        table_title="Bodies",
        columns=("Model", "Copy"),
        rows=rows,
        verdicts=SAMPLED_VERDICTS
        if len(placed) == len(rows) and result.details.get("sampling")
        else _verdicts(result) | {"unplaced": "no pose was good enough, so the body is left out"},
        fixed_chains=fixed_chains,
    )


def _refusal(body: PlacedModel, number: int) -> str:
    parts = [body.reason.rstrip(".")] if body.reason else []
    if best := body.rejected:
        parts.append(f"its best pose is in rejected_{number} (score {best.score:.3f}, z {best.z_score:.1f})")
    return "; ".join(parts)


def _score(result: ValidationResult) -> PageContents:
    name, pose = result.model.name, result.pose
    fixed_chains, chains = (
        merged_chains([result.fixed, result.model]) if result.fixed else ((), own_chains(result.model))
    )
    summary = "Measured where it lies."
    if result.settings.refine != "none":
        summary = (
            f"Moved by {pose.rmsd_moved:.2f} Å RMSD from a score of {pose.start_score:.3f}, and measured."
        )
    return PageContents(
        job="score",
        title=f"{name} in {result.density.name}",
        summary=summary,
        table_title="Model",
        columns=("Model",),
        rows=[Row(name, (name,), result.solution, result.model, chains)],
        verdicts={},
        fixed_chains=fixed_chains,
    )


def _screen(result: ScreenResult) -> PageContents:
    models = {rank: entry.model for rank, entry in enumerate(result.best, 1)}
    rows = [
        Row(
            entry.name,
            (rank, entry.name, float(entry.merit), f"{entry.q_value:.1g}", entry.solution.sequence),
            entry.solution,
            models.get(rank),
            own_chains(models.get(rank)),
        )
        for rank, entry in enumerate(result.ranking, 1)
    ]
    skipped = f", {len(result.skipped):,} skipped" if result.skipped else ""
    named = f": {' or '.join(result.sites[0])}" if result.sites else ""
    first = f" The answer is “{result.answer}”{named}. {result.explanation}" if result.answer else ""
    return PageContents(
        job="screen",
        title=f"Library against {result.density.name}",
        summary=f"{_counted(len(rows), 'model', 'models')} ranked{skipped}.{first}",
        table_title="Ranking",
        columns=("Rank", "Model", "Merit", "q-value", "Sequence"),
        rows=rows,
        verdicts=VERDICTS,
        chart_title="Merit across the library",
        chart={"values": [entry.merit for entry in result.ranking]},
        fixed_chains=own_chains(result.fixed),
        skipped=result.skipped,
    )


def _build(result: BuildResult) -> PageContents:
    fixed_chains, *copy_chains = merged_chains([result.fixed, *(copy.model for copy in result.copies)])
    rows = [
        Row(_copy_label(copy, chains), (), _where_it_lies(copy), copy.model, chains, start=copy.start)
        for copy, chains in zip(result.copies, copy_chains, strict=True)
    ]
    head = "".join(f"<th>{name}</th>" for name in _DOMAIN_COLUMNS)
    body = "\n".join(_copy_rows(n, copy, rows[n]) for n, copy in enumerate(result.copies))
    trials = result.details.get("cross_validation") or []
    return PageContents(
        job="build",
        title=f"Model built in {result.density.name}",
        summary=" ".join([build.describe_outcome(result), *build.describe_renamings(result)]),
        table_title="Domains",
        columns=(),
        rows=rows,
        table=f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>",
        verdicts=DOMAIN_VERDICTS,
        chart_title="How far each residue moved",
        chart={"trials": trials, "stiffness": result.details.get("stiffness")},
        cards=(_STIFFNESS_CARD.format(build.describe_stiffness(result)) if trials else "")
        + "".join(_ranges_card(result, field) for field in build.RANGE_TITLES),
        facts=_build_facts(result),
        fixed_chains=fixed_chains,
    )


def _ranges_card(result: BuildResult, field: str) -> str:
    items = [
        f"<b>{escape(name)}</b>, {build.listed_copies(copies)}: {escape(ranges)}"
        for name, by_ranges in build.ranges_by_model(result, field).items()
        for ranges, copies in by_ranges.items()
    ]
    return section("wide", build.RANGE_TITLES[field], items)


def _copy_label(copy: BuiltCopy, chains: tuple[str, ...]) -> str:
    where = f" ({'chain' if len(set(chains)) == 1 else 'chains'} {listed_chains(chains)})" if chains else ""
    return f"{copy.name}, copy {copy.copy}{where}"


def _where_it_lies(copy: BuiltCopy) -> Solution | None:
    """A built copy is drawn unmoved, and has no score of its own."""
    if not copy.model:
        return None
    centre_xyz = copy.model.positions_xyz.mean(0)
    return Solution(math.nan, np.eye(3), np.zeros(3), centre_xyz, math.nan, math.nan, copy_verdict(copy))


def _copy_rows(index: int, copy: BuiltCopy, row: Row) -> str:
    """A row that selects the copy, and under it one for each domain."""
    width, label = len(_DOMAIN_COLUMNS), row.label
    if not copy.model:
        heading = f'<tr><td class="copy" colspan="{width}">{escape(label)} {badge("unbuilt")}</td></tr>'
        return heading + remark_row(copy.reason, width)
    lines = [
        f'<tr data-row="{index}" tabindex="0"><td class="copy" colspan="{width}">{escape(label)}</td></tr>'
    ]
    for domain in copy.domains:
        cells = [domain.residue_count, badge(domain.verdict), *build.domain_measures([domain]).values()]
        numbers = "".join(f"<td>{cell}</td>" for cell in cells)
        parts = renamed_ranges(domain.residues, copy.model, row.chains).split()
        ranges = " ".join(f"<span>{escape(part)}</span>" for part in parts)
        lines.append(f'<tr class="domain"><td class="name">{ranges}</td>{numbers}</tr>')
    unsupported = renamed_ranges(copy.unsupported, copy.model, row.chains)
    return "".join(lines) + remark_row(unsupported and f"Unsupported: {unsupported}", width)


def _build_facts(result: BuildResult) -> dict[str, str]:
    details = result.details
    facts = {
        "Start": "As given; nothing was searched." if details.get("in_place") else "",
        "Symmetry": details.get("symmetry")
        and f"{details['symmetry']['name']}. {build.describe_likeness(result)}",
        "Bending": build.describe_stiffness(result),
        "Refinement": build.describe_refinement(result),
        **{f"Input {n}": _preparation(entry) for n, entry in enumerate(details.get("inputs") or (), 1)},
    }
    return {name: text for name, text in facts.items() if text}


def _preparation(entry: dict[str, str]) -> str:
    known = [f"{key.replace('_', ' ')}: {value}" for key, value in entry.items() if value and key != "name"]
    return "; ".join([entry["name"], *known])


def _verdicts(result: Result) -> dict[str, str]:
    return VERDICTS | SAMPLED_VERDICTS if result.details.get("sampling") else VERDICTS


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _tally(rows: list[Row]) -> str:
    verdicts = [row.verdict for row in rows]
    counts = ", ".join(
        f"{verdicts.count(name)} {name}" for name in VERDICTS | SAMPLED_VERDICTS if name in verdicts
    )
    return counts and f": {counts}"
