"""Result folders. docs/results.md describes the format."""

import csv
import json
import os
import platform
import re
import time
from collections.abc import Sequence
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxfit.errors import InputError
from jaxfit.io.maps import write_map
from jaxfit.io.tables import write_csv
from jaxfit.jobs.results import AssemblyResult, FitResult, ScreenResult, Solution
from jaxfit.maps.moving import moved_map
from jaxfit.models.model import AtomicModel
from jaxfit.models.writing import output_suffix, write_assembly, write_model
from jaxfit.ops.density_map import DensityMap
from jaxfit.output.folder import staged_output
from jaxfit.parallel import devices

FORMAT_VERSION = 1
TABLES = {"fit": "solutions.csv", "assemble": "bodies.csv", "screen": "ranking.csv"}
POSE_COLUMNS = ["x", "y", "z", *(f"r{row}{column}" for row in "123" for column in "123"), "tx", "ty", "tz"]
SOLUTION_COLUMNS = ["score", "z_score", "share_inside", "verdict", *POSE_COLUMNS]
_OUTPUT_NAME = re.compile(r"(fit_\d+|assembly|score|map_as_read|map_flipped|view_map)\.(pdb|cif|mrc)")

Result = FitResult | AssemblyResult | ScreenResult


class StoredResult(NamedTuple):
    record: dict[str, Any]  # run.json
    rows: list[dict[str, str]]  # the folder's table
    solutions: list[Solution | None]  # one for each row; None for a body that was not placed


def write_result(
    result: Result,
    directory: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    report: bool = True,
    _command: Sequence[str] | None = None,
    _map_path: Path | None = None,
) -> None:
    """Write the folder that the command of the same name would. It appears whole or not at all.

    Args:
        result: What `fit`, `assemble` or `screen` returned.
        directory: The folder, which is made if need be.
        overwrite: Whether to replace an earlier result in it.
        report: Whether to write report.html.
    """
    from jaxfit.output.report import write_views

    start = time.perf_counter()
    with staged_output(directory, overwrite=overwrite) as folder:
        if isinstance(result, FitResult):
            job, model_files = "fit", _write_fit(result, folder)
        elif isinstance(result, AssemblyResult):
            job, model_files = "assemble", _write_assembly(result, folder)
        else:
            job, model_files = "screen", _write_screen(result, folder)
        map_path = _map_path
        if isinstance(result, FitResult) and result.hand == "mirrored":
            map_path = Path("map_flipped.mrc")
        elif map_path is None:
            map_path = Path("map_as_read.mrc")
        if map_path is not _map_path:
            write_map(result.density, folder / map_path)
        write_views(result, folder, map_path=map_path, model_files=model_files, command=_command, html=report)
        record = _record(result, job, _command)
        record["timings"]["write"] = round(time.perf_counter() - start, 3)
        (folder / "run.json").write_text(
            json.dumps(record, indent=2, default=lambda x: x.item()), encoding="utf-8"
        )


def refuse_to_lose_inputs(directory: Path, inputs: Sequence[str | None]) -> None:
    """An input that has the name of an output would be replaced, or removed as stale, by --overwrite."""
    folder = Path(os.path.realpath(directory))
    for name in filter(None, inputs):
        for path in (
            Path(os.path.realpath(name)),
            Path(os.path.realpath(Path(name).parent), Path(name).name),
        ):
            if path == folder or (path.parent == folder and _OUTPUT_NAME.fullmatch(path.name)):
                raise InputError(f"the result would overwrite the input {name}; choose another output folder")


def read_result(directory: str | os.PathLike[str]) -> StoredResult:
    """Open a result that this or an earlier version of jaxfit wrote.

    Args:
        directory: The folder that holds its run.json.
    """
    folder = Path(directory)
    try:
        record = json.loads((folder / "run.json").read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} was written by a newer jaxfit (format {record['format_version']}); upgrade"
            )
        with (folder / TABLES[record["job"]]).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        return StoredResult(record, rows, [_parse_solution(row) if row["score"] else None for row in rows])
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder} is not a whole jaxfit result ({error}); give the folder of a finished run"
        ) from None


def _write_fit(result: FitResult, folder: Path) -> list[str]:
    rows = [{"rank": rank, **_cells(solution)} for rank, solution in enumerate(result.solutions, 1)]
    write_csv(folder / TABLES["fit"], rows)
    write_map(result.score_map, folder / "score.mrc")
    return [
        write_moved(result.model, s, folder / f"fit_{rank}") for rank, s in enumerate(result.solutions, 1)
    ]


def _write_assembly(result: AssemblyResult, folder: Path) -> list[str]:
    moved = [
        (body.model, body.solution.rotation, body.solution.translation_xyz)
        for body in result.bodies
        if body.solution
    ]
    # What was built already comes first, so that it keeps its chain ids.
    built = [(result.fixed, np.eye(3), np.zeros(3))] if result.fixed else []
    chains = iter(
        write_assembly(built + moved, folder / "assembly.cif")[len(built) :] if built + moved else []
    )
    rows = [
        {"model": body.model.name, "copy": body.copy}
        | (
            {"chains": " ".join(next(chains)), **_cells(body.solution)}
            if body.solution
            else {"verdict": "unplaced"}
        )
        for body in result.bodies
    ]
    write_csv(folder / TABLES["assemble"], rows, ["model", "copy", "chains", *SOLUTION_COLUMNS])
    return ["assembly.cif"] if built + moved else []


def _write_screen(result: ScreenResult, folder: Path) -> list[str]:
    names = [
        write_moved(entry.model, entry.solution, folder / f"fit_{rank}")
        for rank, entry in enumerate(result.best, 1)
        if entry.solution
    ]
    rows = [
        {
            "rank": rank,
            "model": entry.name,
            "merit": round(entry.merit, 4),
            "fit": "".join(names[rank - 1 : rank]),
        }
        | _cells(entry.solution)
        for rank, entry in enumerate(result.ranking, 1)
    ]
    write_csv(folder / TABLES["screen"], rows)
    if result.skipped:
        write_csv(
            folder / "skipped.csv", [{"model": name, "reason": reason} for name, reason in result.skipped]
        )
    return names


def write_moved(model: AtomicModel | DensityMap, solution: Solution, stem: Path) -> str:
    """Write the model under a solution's move, and return the file's name."""
    if isinstance(model, DensityMap):
        path = stem.with_suffix(".mrc")
        write_map(moved_map(model, solution.rotation, solution.translation_xyz), path)
    else:
        path = stem.with_suffix(output_suffix(model, solution.rotation, solution.translation_xyz))
        write_model(model, path, solution.rotation, solution.translation_xyz)
    return path.name


def _cells(solution: Solution) -> dict[str, object]:
    pose = [
        *solution.position_xyz.round(3),
        *solution.rotation.ravel().round(8),
        *solution.translation_xyz.round(4),
    ]
    measures = [
        round(solution.score, 5),
        round(solution.z_score, 2),
        round(solution.share_inside, 3),
        solution.verdict,
    ]
    return dict(zip(SOLUTION_COLUMNS, measures + pose, strict=True))


def _parse_solution(row: dict[str, str]) -> Solution:
    position, rotation, translation = np.split(np.array([float(row[name]) for name in POSE_COLUMNS]), [3, 12])
    score, z_score, share = (float(row[name]) for name in SOLUTION_COLUMNS[:3])
    return Solution(score, rotation.reshape(3, 3), translation, position, z_score, share, row["verdict"])


def _record(result: Result, job: str, command: Sequence[str] | None) -> dict[str, Any]:
    density = result.density
    packages = ("jaxfit", "jax", "jaxlib", "numpy", "optax", "gemmi", "mrcfile")
    return {
        "format_version": FORMAT_VERSION,
        "job": job,
        "command": command and list(command),
        "map": {
            "name": density.name,
            "shape_xyz": density.values_zyx.shape[::-1],
            "voxel_size": density.voxel_size,
            "origin_xyz": density.origin_xyz,
            "placed_by": density.placed_by,
            "contour": result.contour,
        },
        "resolution": result.resolution,
        "settings": {field.name: getattr(result.settings, field.name) for field in fields(result.settings)}
        | {"score": str(result.settings.score)},
        **result.details,
        "warnings": result.warnings,
        "versions": {"python": platform.python_version()}
        | {name: import_module(name).__version__ for name in packages},
        "devices": devices.describe(),
        "timings": {stage: round(seconds, 3) for stage, seconds in result.seconds.items()},
    }
