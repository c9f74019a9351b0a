"""report.html: the template filled in, with styles, scripts and data inside it."""

import json
import shlex
from collections.abc import Sequence
from html import escape
from importlib import metadata, resources
from pathlib import Path
from string import Template

import jaxfit
from jaxfit.jobs.results import AssemblyResult, FitResult, Run, ScreenResult
from jaxfit.output.report.contents import VERDICTS, Contents, Row, contents_of
from jaxfit.output.report.scene import scene_data

_SCRIPTS = ("meshes.js", "viewer.js", "charts.js", "page.js")
_MEASURES = ("Score", "z-score", "Inside", "Verdict")


def write_page(
    result: FitResult | AssemblyResult | ScreenResult, path: Path, command: Sequence[str] | None
) -> None:
    contents = contents_of(result)
    data = json.dumps(scene_data(result, contents), separators=(",", ":"), default=lambda x: x.item())
    # Found through its metadata, since importing plotly would take longer than the whole report.
    plotly = metadata.distribution("plotly")
    licence = plotly.read_text("licenses/LICENSE.txt") or plotly.read_text("LICENSE.txt") or "MIT licence"
    verdicts = [name for name in VERDICTS if name != "unplaced" or contents.job == "assemble"]
    page = Template(_asset("page.html")).substitute(
        job=contents.job,
        title=escape(contents.title),
        summary=escape(contents.summary),
        warnings=_section("warnings", "Warnings", [escape(text) for text in result.warnings]),
        table_title=contents.table_title,
        table=_table(contents),
        verdicts="".join(f"<dt>{_badge(name)}</dt><dd>{VERDICTS[name]}</dd>" for name in verdicts),
        chart_title=contents.chart_title,
        skipped=_section(
            "skipped", "Skipped files", [f"<b>{escape(n)}</b>: {escape(why)}" for n, why in contents.skipped]
        ),
        facts=_facts(result, contents, command),
        version=jaxfit.__version__,
        licence=escape(licence),
        style=_asset("page.css"),
        data=data.replace("<", "\\u003c"),  # so that no name can end the script element
        scripts="\n".join(map(_asset, _SCRIPTS)),
    )
    # Names that are not valid Unicode get a question mark.
    before, after = page.encode("utf-8", "replace").split(b"<script data-plotly></script>")
    library = Path(str(plotly.locate_file("plotly/package_data/plotly.min.js"))).read_bytes()
    path.write_bytes(b"".join([before, b"<script data-plotly>", library, b"</script>", after]))


def _asset(name: str) -> str:
    return (resources.files("jaxfit.output.report") / "assets" / name).read_text(encoding="utf-8")


def _section(kind: str, title: str, items: list[str]) -> str:
    listed = "".join(f"<li>{item}</li>" for item in items)
    return listed and f'<section class="card {kind}"><h2>{title}</h2><ul>{listed}</ul></section>'


def _badge(verdict: str) -> str:
    return f'<span class="badge {escape(verdict)}">{escape(verdict)}</span>'


def _table(contents: Contents) -> str:
    head = "".join(
        f'<th class="name">{name}</th>' if name == "Model" else f"<th>{name}</th>"
        for name in (*contents.columns, *_MEASURES)
    )
    body = "\n".join(_row(index, row) for index, row in enumerate(contents.rows))
    return f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"


def _row(index: int, row: Row) -> str:
    cells = [
        f'<td class="name">{escape(cell)}</td>'
        if isinstance(cell, str)
        else f"<td>{cell:.3f}</td>"
        if isinstance(cell, float)
        else f"<td>{cell}</td>"
        for cell in row.cells
    ]
    measures = ["–"] * 3
    if found := row.solution:
        score = f"{found.score:.3f}" if 0.01 <= abs(found.score) < 1000 else f"{found.score:.3g}"
        measures = [score, f"{found.z_score:.1f}", f"{found.share_inside:.0%}"]
    cells += [f"<td>{text}</td>" for text in (*measures, _badge(row.verdict))]
    selectable = f' data-row="{index}" tabindex="0"' if row.model and row.solution else ""
    return f"<tr{selectable}>{''.join(cells)}</tr>"


def _facts(result: Run, contents: Contents, command: Sequence[str] | None) -> str:
    density = result.density
    box = " × ".join(map(str, density.values_zyx.shape[::-1]))
    origin = ", ".join(f"{value:.2f}" for value in density.origin_xyz)
    facts = {
        "Map": f"{density.name}: box {box}, voxel size {density.voxel_size:.4g} Å, origin {origin} Å",
        "Resolution": f"{result.resolution:g} Å",
        "Contour": f"{result.contour:.4g}",
        "Score": str(result.settings.score) + (", core-weighted" if result.settings.core_weighted else ""),
        **contents.facts,
    }
    listed = "".join(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in facts.items())
    if command:
        listed += f"<dt>Command</dt><dd><code>{escape(shlex.join(command))}</code></dd>"
    return listed
