"""The report of `pick`: for each tomogram its slices and its histogram, and the average of all picks."""

import base64
import io
import math
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image

from jaxfit.jobs.pick_results import PickResult, Picks, Slice
from jaxfit.ops.density_map import DensityMap
from jaxfit.output.report.page import fact_list, fill_page

MERGED_BINS = 2  # of the fitted histogram, for one bar


def write_pick_page(result: PickResult, path: Path, command: Sequence[str] | None) -> None:
    tomograms, model = result.tomograms, str(result.details["model"])
    count, false_count = (
        sum(len(one.scores) for one in tomograms),
        sum(one.false_chances.sum() for one in tomograms),
    )
    where = tomograms[0].name if len(tomograms) == 1 else f"{len(tomograms)} tomograms"
    facts = {
        "Model": f"{model}, with symmetry {result.details['symmetry']}",
        "Voltage": f"{result.details['voltage_kv']:g} kV",
        "CTF": "phase-flipped" if result.details["phase_flipped"] else "not corrected",
    }
    fill_page(
        path,
        "picks.html",
        ("charts.js", "picks.js"),
        list(map(_histogram, tomograms)),
        job="pick",
        title=f"{model} in {where}",
        summary=f"{count:,} picks, of which an estimated {false_count / count:.1%} are false."
        if count
        else "Nothing stands out from the background.",
        warnings=result.warnings,
        average=_sections(result.average) if count else "",
        template=_sections(result.template),
        tomograms="".join(_card(one, by_count=bool(result.details["particles"])) for one in tomograms),
        facts=fact_list(facts, command),
    )


def _card(picks: Picks, *, by_count: bool) -> str:
    details, box = picks.details, " × ".join(map(str, picks.shape_xyz))
    cut_off = f"the cut-off of {picks.cut_off:.1f}" if math.isfinite(picks.cut_off) else "no cut-off"
    chosen = f"as asked for, with {cut_off}" if by_count else f"with {cut_off}"
    defocus = f"defocus {details['defocus_um']:g} µm" if details["defocus_um"] else "defocus not given"
    note = (
        f"{len(picks.scores):,} picks {chosen}; an estimated {picks.false_share:.1%} are false. "
        f"Protein is {picks.contrast}. {box} voxels of {picks.voxel_size:.4g} Å, "
        f"{defocus}, {details['rotations']:,} rotations {details['angle_deg']:g}° apart."
    )
    return (
        f'<section class="card wide"><h2>{escape(picks.name)}</h2><p class="note">{note}</p>'
        f'<div class="pictures">{"".join(map(_marked, picks.slices))}</div>'
        '<div class="chart"></div></section>'
    )


def _marked(shown: Slice) -> str:
    """With the first row at the bottom, as IMOD shows it."""
    rows, columns = shown.pixels.shape
    circles = "".join(
        f'<circle cx="{column + 0.5:.1f}" cy="{rows - row - 0.5:.1f}" r="{1.2 * shown.mark_radius:.1f}"/>'
        for column, row in shown.marks
    )
    image = f'<image width="{columns}" height="{rows}" href="{_data_url(shown.pixels, "jpeg")}"/>'
    caption = f"<figcaption>{shown.label}: {len(shown.marks)} in this slab</figcaption>"
    return f'<figure><svg viewBox="0 0 {columns} {rows}">{image}{circles}</svg>{caption}</figure>'


def _sections(density: DensityMap) -> str:
    """The three planes through the middle, on one grey scale."""
    values = density.values_zyx
    pixels = np.interp(values, [values.min(), values.max()], [0, 255]).astype(np.uint8)
    return "".join(
        f'<figure><img alt="" src="{_data_url(pixels.take(len(pixels) // 2, axis), "png")}">'
        f"<figcaption>{plane}</figcaption></figure>"
        for axis, plane in enumerate(("xy", "xz", "yz"))
    )


def _data_url(pixels: np.ndarray, kind: str) -> str:
    Image.fromarray(pixels[::-1]).save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _histogram(picks: Picks) -> dict[str, object]:
    fitted, edges = picks.populations, picks.populations.edges[::MERGED_BINS]
    curves = {"background": fitted.background, "particles": fitted.particles}
    return {
        "middles": ((edges[1:] + edges[:-1]) / 2).round(3).tolist(),
        "widths": np.diff(edges).round(3).tolist(),
        "counts": np.histogram(picks.peak_scores, edges)[0].tolist(),
        "picked": np.histogram(picks.scores, edges)[0].tolist(),
        **{name: curve.reshape(-1, MERGED_BINS).sum(1).round(3).tolist() for name, curve in curves.items()},
        "cutOff": picks.cut_off if math.isfinite(picks.cut_off) else None,
    }
