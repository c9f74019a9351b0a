"""The folder of `pick`. docs/tomograms.md describes the format."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxfit.io.maps import write_map
from jaxfit.io.mrc import write_sparse_mrc
from jaxfit.io.writing import write_csv
from jaxfit.jobs.pick_results import PickResult, Picks
from jaxfit.ops.so3 import euler_angles

STAR, PICKS = "particles.star", "particles.csv"
PICK_FILES = (STAR, PICKS, "template.mrc", "average.mrc")
# For each column of the CSV, RELION's label.
_LABELS = {
    "tomogram": "TomoName",
    **{axis: f"Coordinate{axis.upper()}" for axis in "xyz"},
    **{angle: f"Angle{angle.title()}" for angle in ("rot", "tilt", "psi")},
    "score": "AutopickFigureOfMerit",
}
_CENTRED_LABELS = {f"centred_{axis}": f"CenteredCoordinate{axis.upper()}Angst" for axis in "xyz"}
_COLUMNS = [*_LABELS, "false_chance", *_CENTRED_LABELS]


def write_pick_files(
    result: PickResult, folder: Path, command: Sequence[str] | None, *, report: bool
) -> dict[str, object]:
    """All but run.json. Returns this job's part of that."""
    rows = [row for one in result.tomograms for row in _rows(one)]
    write_csv(folder / PICKS, rows, _COLUMNS)
    labels = _LABELS | (_CENTRED_LABELS if result.relion5 else {})
    header = [f"_rln{label} #{number}" for number, label in enumerate(labels.values(), 1)]
    lines = [" ".join(str(row[column]) for column in labels) for row in rows]
    (folder / STAR).write_text(
        "\n".join(["data_particles", "", "loop_", *header, *lines, "", ""]), encoding="utf-8"
    )
    write_map(result.template, folder / "template.mrc")
    write_map(result.average, folder / "average.mrc")
    for one in result.tomograms:
        write_sparse_mrc(one.exact_scores, folder / score_file(one.name))
    if report:
        from jaxfit.output.report.picks import write_pick_page

        write_pick_page(result, folder / "report.html", command)
    return {**result.details, "tomograms": list(map(_record, result.tomograms))}


def relion_angles_deg(rotations: np.ndarray) -> np.ndarray:
    """Rot, tilt and psi (n, 3).

    RELION turns the axes rather than the object: about z, the new y and the new z. So the matrix that takes
    the reference to the particle is the transpose of Rz(rot) Ry(tilt) Rz(psi).
    """
    return 180 - (180 - np.degrees(np.stack(euler_angles(rotations.mT), axis=1))) % 360


def _rows(picks: Picks) -> list[dict[str, object]]:
    centred_xyz = (picks.positions_xyz - np.divide(picks.shape_xyz, 2)) * picks.voxel_size
    columns = (
        picks.positions_xyz,
        relion_angles_deg(picks.rotations),
        picks.scores,
        picks.false_chances,
        centred_xyz,
    )
    return [
        dict(zip(_COLUMNS, (picks.name, *row), strict=True))
        for row in np.column_stack(columns).round(3).tolist()
    ]


def score_file(name: str) -> str:
    return f"{name}_scores.mrc"


def _record(picks: Picks) -> dict[str, object]:
    return {
        "name": picks.name,
        "shape_xyz": picks.shape_xyz,
        "voxel_size": picks.voxel_size,
        "contrast": picks.contrast,
        "cut_off": picks.cut_off if math.isfinite(picks.cut_off) else None,
        "picks": len(picks.scores),
        "false_share": picks.false_share,
        "score_map": score_file(picks.name),
        **picks.details,
    }
