"""Solutions and chain ids as the cells of a result's tables, and back."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxfit.io.records import merged_chain_ids
from jaxfit.jobs.results import Solution
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap

POSE_COLUMNS = ["x", "y", "z", *(f"r{row}{column}" for row in "123" for column in "123"), "tx", "ty", "tz"]
# Programs may count columns, so new ones go last.
SOLUTION_COLUMNS = ["score", "z_score", "share_inside", "verdict", *POSE_COLUMNS, "supported", "unsupported"]
_BLANK = "_"
_MOST_LISTED = 6  # more would squeeze the table's other columns


def number_cell(value: float, digits: int) -> float | None:
    """An empty cell stands for NaN."""
    return None if math.isnan(value) else round(float(value), digits)


def solution_cells(solution: Solution, prefix: str = "") -> dict[str, object]:
    cells = [
        round(solution.score, 5),
        number_cell(solution.z_score, 2),
        round(solution.share_inside, 3),
        solution.verdict,
        *solution.position_xyz.round(3),
        *solution.rotation.ravel().round(8),
        *solution.translation_xyz.round(4),
        number_cell(solution.supported, 3),
        solution.unsupported,
    ]
    return {prefix + name: cell for name, cell in zip(SOLUTION_COLUMNS, cells, strict=True)}


def sampling_cells(solution: Solution) -> dict[str, object]:
    """Empty unless the pose was sampled, so that other tables have no such columns."""
    if math.isnan(solution.margin):
        return {}
    return {"precision": number_cell(solution.precision, 1), "margin": number_cell(solution.margin, 1)}


def parse_solution(row: Mapping[str, str]) -> Solution | None:
    """None for the row of an unplaced body. Tables of the first release end after the pose."""
    if not row["score"]:
        return None
    position, rotation, translation = np.split(np.array([float(row[name]) for name in POSE_COLUMNS]), [3, 12])
    return Solution(
        score=float(row["score"]),
        rotation=rotation.reshape(3, 3),
        translation_xyz=translation,
        position_xyz=position,
        z_score=float(row["z_score"] or math.nan),
        share_inside=float(row["share_inside"]),
        verdict=row["verdict"],
        supported=float(row.get("supported") or math.nan),
        unsupported=row.get("unsupported") or "",
        precision=float(row.get("precision") or math.nan),
        margin=float(row.get("margin") or math.nan),
        sequence=row.get("sequence") or "",
    )


def own_chains(model: AtomicModel | DensityMap | None) -> tuple[str, ...]:
    """One id for each chain of a model that has a file to itself."""
    return (
        tuple(chain.name or _BLANK for chain in model.structure[0]) if isinstance(model, AtomicModel) else ()
    )


def merged_chains(models: Sequence[AtomicModel | None]) -> list[tuple[str, ...]]:
    """The same for models that share a file in this order. None stands for one that is not in it."""
    merged = iter(merged_chain_ids([model.structure for model in models if model]))
    return [tuple(next(merged)) if model else () for model in models]


def listed_chains(chains: Sequence[str]) -> str:
    ids = list(dict.fromkeys(chains))
    return " ".join(ids) if len(ids) <= _MOST_LISTED else f"{ids[0]} {ids[1]} … {ids[-1]} ({len(ids)})"


def renamed_ranges(ranges: str, model: AtomicModel | DensityMap | None, chains: Sequence[str]) -> str:
    """Ranges such as "A:1-9 B:5", from the model's own chain ids to `chains`."""
    new_ids: dict[str, list[str]] = {}
    for old, new in zip(own_chains(model), chains, strict=True):
        new_ids.setdefault(old, []).append(new)

    def renamed(part: str) -> str:
        old, colon, numbers = part.rpartition(":")
        # Chains that shared an id in the input cannot be told apart by a range.
        candidates = dict.fromkeys(new_ids.get(old or _BLANK, ()))
        return f"{'/'.join(candidates)}:{numbers}" if colon and candidates else part

    return " ".join(map(renamed, ranges.split()))
