"""Result folders: each job's table and models, and run.json. docs/results.md describes the format."""

import csv
import json
import math
import os
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from importlib import import_module, metadata
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxfit.errors import InputError
from jaxfit.io.maps import write_map
from jaxfit.io.models import write_text
from jaxfit.io.mrc import lattice_origin_xyz
from jaxfit.io.pdb_columns import PdbPattern
from jaxfit.io.writing import write_csv
from jaxfit.jobs.pick_results import PickResult
from jaxfit.jobs.results import (
    AssemblyResult,
    BuildResult,
    FitResult,
    Result,
    ScreenResult,
    Solution,
    ValidationResult,
    validation_of,
)
from jaxfit.maps.grids import moved_map
from jaxfit.models.model import AtomicModel, output_suffix, write_assembly, write_model
from jaxfit.ops.density_map import DensityMap
from jaxfit.output.build import COPIES, begin_model_texts, write_build_tables
from jaxfit.output.columns import SOLUTION_COLUMNS, parse_solution, sampling_cells, solution_cells
from jaxfit.output.folder import staged_output
from jaxfit.output.links import write_link_table
from jaxfit.output.picks import PICKS, write_pick_files
from jaxfit.output.report import write_views
from jaxfit.output.validation import validation_files
from jaxfit.runtime import devices
from jaxfit.summaries import Summary, summarised

FORMAT_VERSION = 1
SHOWN_COLUMNS = 8  # of a stored table, in a notebook; the rest is mostly a matrix
ASSEMBLY = "assembly.cif"
TABLES = {
    "fit": "solutions.csv",
    "assemble": "bodies.csv",
    "screen": "ranking.csv",
    "score": "pose.csv",
    "build": COPIES,
    "pick": PICKS,
}
REJECTED_COLUMNS = [f"rejected_{name}" for name in ("file", *SOLUTION_COLUMNS)]
BODY_COLUMNS = ["model", "copy", "chains", *SOLUTION_COLUMNS, "reason", *REJECTED_COLUMNS]


@summarised
class StoredResult(NamedTuple):
    record: dict[str, Any]  # run.json
    rows: list[dict[str, str]]  # the folder's table
    solutions: list[Solution | None]  # one for each row; None for an unplaced body, a build or a pick

    @property
    def validation(self) -> dict[str, Any] | None:
        """The numbers of validation.json, if the folder has one."""
        return self.record.get("validation")

    def _summary(self) -> Summary:
        facts = {
            "job": self.record["job"],
            "resolution": self.record.get("resolution"),
            "rows": len(self.rows),
        }
        rows = (dict(islice(row.items(), SHOWN_COLUMNS)) for row in self.rows)
        return Summary(facts, rows, self.record.get("warnings", ()))


def write_result(
    result: Result | PickResult,
    directory: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    report: bool = True,
    _command: Sequence[str] | None = None,
    _map_path: Path | None = None,
) -> None:
    """Write the folder that the matching command would. It appears whole or not at all.

    Args:
        result: What `fit`, `assemble`, `build`, `screen`, `validate` or `pick` returned.
        directory: The folder, which is made if need be.
        overwrite: Whether to replace an earlier result in it. An input of the run is never replaced.
        report: Whether to write report.html.
    """
    start = time.perf_counter()
    with staged_output(directory, overwrite=overwrite, inputs=result.input_paths) as folder:
        if isinstance(result, PickResult):
            job, facts = "pick", write_pick_files(result, folder, _command, report=report)
        else:
            job, facts = _write_map_files(result, folder, _command, _map_path, report=report), _facts(result)
        record = _record(result, job, _command, facts, time.perf_counter() - start)
        (folder / "run.json").write_text(
            json.dumps(record, indent=2, default=lambda x: x.item()), encoding="utf-8"
        )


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
        # No one rotation takes an input to a bent copy, and a pick has no verdict.
        is_rigid = record["job"] not in ("build", "pick")
        return StoredResult(record, rows, [parse_solution(row) if is_rigid else None for row in rows])
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder} is not a whole jaxfit result ({error}); give the folder of a finished run"
        ) from None


def _write_map_files(
    result: Result, folder: Path, command: Sequence[str] | None, map_path: Path | None, *, report: bool
) -> str:
    """All but run.json, for a job in one map. Returns the job's name."""
    texts: dict[str, Callable[[], str]] = {}
    if isinstance(result, FitResult):
        job, model_files = "fit", _write_fit_files(result, folder)
    elif isinstance(result, AssemblyResult):
        job, model_files = "assemble", _write_assembly_files(result, folder)
    elif isinstance(result, BuildResult):
        job, model_files = "build", list(texts := begin_model_texts(result))
        write_build_tables(result, folder)
    elif isinstance(result, ValidationResult):
        job, model_files = "score", _write_score_files(result, folder)
    else:
        job, model_files = "screen", _write_screen_files(result, folder)
    write_link_table(result, folder)
    validation = validation_of(result)
    with validation_files(validation, result.resolution, folder) if validation else nullcontext():
        map_path = _viewed_map(result, folder, map_path)
        write_views(result, folder, map_path=map_path, model_files=model_files, command=command, html=report)
    for name, text in texts.items():
        write_text(text(), folder / name)
    return job


def _viewed_map(result: Result, folder: Path, input_path: Path | None) -> Path:
    """The file that a viewer should open. Unless the input serves, it is a copy that is written here."""
    is_mirrored = isinstance(result, FitResult) and result.hand == "mirrored"
    if input_path and not is_mirrored:
        return input_path
    name = Path("map_flipped.mrc" if is_mirrored else "map_as_read.mrc")
    write_map(result.density, folder / name)
    return name


def _facts(result: Result) -> dict[str, object]:
    density, validation = result.density, validation_of(result)
    return {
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
        **({"validation": validation.numbers()} if validation else {}),
    }


def _record(
    result: Result | PickResult,
    job: str,
    command: Sequence[str] | None,
    facts: dict[str, object],
    seconds_writing: float,
) -> dict[str, object]:
    timings = result.seconds | {"write": seconds_writing}
    loaded = ("jaxfit", "jax", "jaxlib", "numpy", "gemmi", "mrcfile")  # quicker to ask than their metadata
    return {
        "format_version": FORMAT_VERSION,
        "job": job,
        "command": command and list(command),
        **facts,
        "warnings": result.warnings,
        "versions": {"python": platform.python_version(), "optax": metadata.version("optax")}
        | {name: import_module(name).__version__ for name in loaded},
        "devices": devices.describe(),
        "timings": {stage: round(seconds, 3) for stage, seconds in timings.items()},
    }


def _write_fit_files(result: FitResult, folder: Path) -> list[str]:
    rows = [
        {"rank": rank, **solution_cells(solution), **sampling_cells(solution)}
        for rank, solution in enumerate(result.solutions, 1)
    ]
    write_csv(folder / TABLES["fit"], rows)
    # Interpolation would lower every peak, so each voxel of the file takes the score that is nearest to it.
    write_map(
        replace(result.score_map, origin_xyz=lattice_origin_xyz(result.score_map)), folder / "score.mrc"
    )
    return _write_poses(result.model, result.solutions, folder)


def _write_poses(model: AtomicModel | DensityMap, solutions: Sequence[Solution], folder: Path) -> list[str]:
    """A PDB file is written in full only once. The others are that file with their own coordinates."""
    names: list[str] = []
    pattern = None
    for rank, solution in enumerate(solutions, 1):
        stem, move = folder / f"fit_{rank}", (solution.rotation, solution.translation_xyz)
        if len(solutions) == 1 or isinstance(model, DensityMap) or output_suffix(model, *move) != ".pdb":
            names.append(_write_moved(model, solution, stem))
        elif pattern:
            stem.with_suffix(".pdb").write_bytes(pattern.with_positions(solution.move(model.positions_xyz)))
            names.append(f"{stem.name}.pdb")
        else:
            names.append(_write_moved(model, solution, stem))
            written = PdbPattern((folder / names[-1]).read_bytes())
            pattern = written if written.holds(solution.move(model.positions_xyz)) else None
    return names


def _write_assembly_files(result: AssemblyResult, folder: Path) -> list[str]:
    placed = [
        (body.model, one.rotation, one.translation_xyz) for body in result.bodies if (one := body.solution)
    ]
    anything = bool(placed or result.fixed)
    chains = iter(_write_together(result.fixed, placed, folder / ASSEMBLY) if anything else [])
    rows = []
    for number, body in enumerate(result.bodies, 1):
        row: dict[str, object] = {"model": body.model.name, "copy": body.copy, "reason": body.reason}
        if body.solution:
            row |= {
                "chains": " ".join(next(chains)),
                **solution_cells(body.solution),
                **sampling_cells(body.solution),
                "sequence": body.solution.sequence,
            }
        else:
            row["verdict"] = "unplaced"
            if body.rejected:
                row["rejected_file"] = _write_moved(body.model, body.rejected, folder / f"rejected_{number}")
                row |= solution_cells(body.rejected, "rejected_")
        rows.append(row)
    sampled = dict.fromkeys(chain(*(sampling_cells(one) for body in result.bodies if (one := body.solution))))
    write_csv(folder / TABLES["assemble"], rows, [*BODY_COLUMNS, *sampled, "sequence"])
    return [ASSEMBLY, *_write_alternatives(result, folder)] if anything else []


def _write_alternatives(result: AssemblyResult, folder: Path) -> list[str]:
    """Each has the chain ids of assembly.cif."""
    names = [f"alternative_{number}.cif" for number in range(1, len(result.alternatives) + 1)]
    rows = []
    for name, other in zip(names, result.alternatives, strict=True):
        moved = [
            (body.model, *move) for body, move in zip(result.bodies, other.transforms, strict=True) if move
        ]
        _write_together(result.fixed, moved, folder / name)
        bodies = " ".join(str(index + 1) for index in other.moved)
        rows.append({"file": name, "excess": round(other.excess, 1), "moved_bodies": bodies})
    if rows:
        write_csv(folder / "alternatives.csv", rows)
    return names


def _write_screen_files(result: ScreenResult, folder: Path) -> list[str]:
    names = [
        _write_moved(entry.model, entry.solution, folder / f"fit_{rank}")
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
        | solution_cells(entry.solution)
        | {
            "q_value": float(f"{entry.q_value:.3g}"),
            "pass": "full" if entry.fully_fitted else "first",
            "sequence": entry.solution.sequence,
            "nats": None if math.isnan(entry.nats) else round(entry.nats, 1),
        }
        for rank, entry in enumerate(result.ranking, 1)
    ]
    write_csv(folder / TABLES["screen"], rows)
    if result.skipped:
        write_csv(
            folder / "skipped.csv", [{"model": name, "reason": reason} for name, reason in result.skipped]
        )
    return names


def _write_score_files(result: ValidationResult, folder: Path) -> list[str]:
    name = _write_moved(result.model, result.solution, folder / "scored")
    row = {
        "model": result.model.name,
        "file": name,
        "start_score": round(result.pose.start_score, 5),
        "rmsd_moved": round(result.pose.rmsd_moved, 3),
    }
    write_csv(folder / TABLES["score"], [row | solution_cells(result.solution)])
    if not result.fixed:
        return [name]
    _write_together(
        result.fixed, [(result.model, result.pose.rotation, result.pose.translation_xyz)], folder / ASSEMBLY
    )
    return [ASSEMBLY]


def _write_moved(model: AtomicModel | DensityMap, solution: Solution, stem: Path) -> str:
    """Write the model under a solution's move, and return the file's name."""
    if isinstance(model, DensityMap):
        path = stem.with_suffix(".mrc")
        write_map(moved_map(model, solution.rotation, solution.translation_xyz), path)
    else:
        path = stem.with_suffix(output_suffix(model, solution.rotation, solution.translation_xyz))
        write_model(model, path, solution.rotation, solution.translation_xyz)
    return path.name


def _write_together(
    fixed: AtomicModel | None, moved: list[tuple[AtomicModel, np.ndarray, np.ndarray]], path: Path
) -> list[list[str]]:
    """Write models, each under its rotation and translation, and return the chain ids that each has there."""
    # What was built already comes first, so that it keeps its chain ids.
    built = [(fixed, np.eye(3), np.zeros(3))] if fixed else []
    return write_assembly(built + moved, path)[len(built) :]
