"""report.html: the template filled in, with styles, scripts and data inside it."""

import json
import shlex
from collections.abc import Sequence
from html import escape
from importlib import metadata, resources
from pathlib import Path
from string import Template

import jaxfit
from jaxfit.jobs.results import Result, validation_of
from jaxfit.maps.grids import describe_grid
from jaxfit.output.columns import listed_chains
from jaxfit.output.report.cards import detail_cards, link_rods, links_card, measures_card, validation_data
from jaxfit.output.report.contents import contents_of
from jaxfit.output.report.scene import scene_data
from jaxfit.output.report.table import PageContents, badge, section, solutions_table

_ASSETS = resources.files("jaxfit.output.report") / "assets"
_SCRIPTS = (
    "vectors.js",
    "surfaces.js",
    "folds.js",
    "cartoons.js",
    "painter.js",
    "camera.js",
    "viewer.js",
    "charts.js",
    "page.js",
)


def write_page(result: Result, path: Path, command: Sequence[str] | None) -> None:
    contents, validation = contents_of(result), validation_of(result)
    drawn = scene_data(result, contents)
    drawn["validation"] = validation and validation_data(validation, result.resolution)
    drawn["links"] = link_rods(result.links)
    fill_page(
        path,
        "fits.html",
        _SCRIPTS,
        drawn,
        job=contents.job,
        title=contents.title,
        summary=contents.summary,
        warnings=result.warnings,
        measures=measures_card(validation) if validation else "",
        validation=detail_cards(validation) if validation else "",
        table_title=contents.table_title,
        table=contents.table or solutions_table(contents),
        cards=contents.cards + links_card(result),
        verdicts="".join(
            f"<dt>{badge(name)}</dt><dd>{text}</dd>" for name, text in contents.verdicts.items()
        ),
        chart_title=contents.chart_title,
        skipped=section(
            "skipped", "Skipped files", [f"<b>{escape(n)}</b>: {escape(why)}" for n, why in contents.skipped]
        ),
        facts=_facts(result, contents, command),
    )


def fill_page(
    path: Path,
    main: str,
    scripts: Sequence[str],
    drawn: object,
    *,
    job: str,
    title: str,
    summary: str,
    warnings: Sequence[str],
    facts: str,
    **parts: str,
) -> None:
    """In the frame that all reports share. `main` and `scripts` name assets; `parts` fill in `main`."""
    data = json.dumps(drawn, separators=(",", ":"), default=lambda x: x.item())
    # Found through its metadata, since importing plotly would take longer than the whole report.
    plotly = metadata.distribution("plotly")
    licence = plotly.read_text("licenses/LICENSE.txt") or plotly.read_text("LICENSE.txt") or "MIT licence"
    page = Template(_asset("page.html")).substitute(
        job=job,
        title=escape(title),
        summary=escape(summary),
        warnings=section("warnings", "Warnings", [escape(text) for text in warnings]),
        main=Template(_asset(main)).substitute(parts),
        facts=facts,
        version=jaxfit.__version__,
        licence=escape(licence),
        style=_asset("page.css"),
        data=data.replace("<", "\\u003c"),  # so that no name can end the script element
        scripts="\n".join(map(_asset, scripts)),
    )
    # Names that are not valid Unicode get a question mark.
    before, after = page.encode("utf-8", "replace").split(b"<script data-plotly></script>")
    library = Path(str(plotly.locate_file("plotly/package_data/plotly.min.js"))).read_bytes()
    with path.open("wb") as file:
        file.writelines([before, b"<script data-plotly>", library, b"</script>", after])


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _facts(result: Result, contents: PageContents, command: Sequence[str] | None) -> str:
    density = result.density
    facts = {
        "Map": f"{density.name}: {describe_grid(density)}",
        "Resolution": f"{result.resolution:g} Å",
        "Contour": f"{result.contour:.4g}",
        "Score": str(result.settings.score) + (", core-weighted" if result.settings.core_weighted else ""),
        **contents.facts,
    }
    if result.fixed:
        facts["Fixed"] = (
            f"{result.fixed.name} (chains: {listed_chains(contents.fixed_chains)}), drawn in dark grey"
        )
    return fact_list(facts, command)


def fact_list(facts: dict[str, str], command: Sequence[str] | None) -> str:
    listed = "".join(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in facts.items())
    if command:
        listed += f"<dt>Command</dt><dd><code>{escape(shlex.join(command))}</code></dd>"
    return listed
