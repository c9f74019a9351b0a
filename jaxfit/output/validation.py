"""A validation as files, and in words for the terminal and the report. docs/validation.md describes it."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxfit import cores
from jaxfit.io.maps import write_map
from jaxfit.io.writing import csv_bytes, write_csv
from jaxfit.maps.validation.results import Blob, Place, ResidueLabels, Validation
from jaxfit.output.columns import number_cell
from jaxfit.output.sequences import chain_records, write_matches
from jaxfit.runtime import workers

FORMAT_VERSION = 1
DIFFERENCE_MAP = "difference.mrc"
VALIDATION_FILES = ("validation.json", "fsc.csv", "residues.csv", "blobs.csv", DIFFERENCE_MAP)
BLOB_COLUMNS = [
    *("blob", "mass_da", "x", "y", "z", "volume_a3", "peak_sigmas", "nearest_residue", "mask", "distance")
]
ABSENT = "–"
IMITATION = (
    "The figures of stereochemistry imitate MolProbity's. "
    "They flatter a model that was restrained by them, as a built one is."
)
BLOBS_NAMED = 3  # on the terminal; blobs.csv has them all
NEAR = 8.0  # Å; a contact between atoms, and the depth of a blob's smoothed surface


def blob_file(number: int) -> str:
    return f"blob_{number}.mrc"


@contextmanager
def validation_files(validation: Validation, resolution: float, folder: Path) -> Iterator[None]:
    """Write them into a staged folder. While the block runs, another core makes the table of residues."""
    per_residue = validation.residues, validation.residue_ccs, validation.residue_q_scores, validation.places
    table = cores.begin(partial(workers.call, _residue_table, *per_residue))
    record: dict[str, object] = {"format_version": FORMAT_VERSION, **validation.numbers()}
    record |= {
        "resolution": resolution,
        "notes": validation.notes,
        "chains": chain_records(validation.sequences),
    }
    text = json.dumps(record, indent=2)
    (folder / "validation.json").write_text(text + "\n", encoding="utf-8")
    shells = [
        {"frequency": round(frequency, 5), "resolution": round(1 / frequency, 3), "fsc": round(fsc, 4)}
        for frequency, fsc in zip(*validation.fsc, strict=True)
    ]
    write_csv(folder / "fsc.csv", shells, ["frequency", "resolution", "fsc"])
    write_matches(validation.sequences, folder)
    write_map(validation.difference, folder / DIFFERENCE_MAP)
    rows = []
    for number, blob in enumerate(validation.blobs, 1):
        write_map(blob.mask, folder / blob_file(number))
        cells = [number, round(blob.mass_da), *blob.position_xyz.round(1), round(blob.volume)]
        cells += [
            round(blob.peak_sigmas, 1),
            validation.residue_name(blob.nearest_residue),
            blob_file(number),
            round(blob.distance, 1),
        ]
        rows.append(dict(zip(BLOB_COLUMNS, cells, strict=True)))
    write_csv(folder / "blobs.csv", rows, BLOB_COLUMNS)
    yield
    (folder / "residues.csv").write_bytes(table())


def _residue_table(
    labels: ResidueLabels, ccs: np.ndarray, q_scores: np.ndarray, places: Sequence[Place]
) -> bytes:
    columns: dict[str, list] = {"chain": labels.chains, "number": labels.numbers, "name": labels.names}
    columns["cc"] = [number_cell(value, 3) for value in ccs.tolist()]
    columns["q_score"] = [number_cell(value, 3) for value in q_scores.tolist()]
    problems = {place.residue: "; ".join(place.problems) for place in places}
    columns["problems"] = [problems.get(residue, "") for residue in range(len(labels.names))]
    return csv_bytes(
        [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    )


class Measure(NamedTuple):
    name: str
    value: str
    meaning: str


def shown(value: float, layout: str) -> str:
    return layout.format(value) if math.isfinite(value) else ABSENT


def measures(validation: Validation) -> list[Measure]:
    fsc = "where the model-map FSC falls to 0.5"
    if validation.fsc_05_is_limit:
        fsc = "the last shell; the model-map FSC is still above 0.5 there"
    elif math.isnan(validation.fsc_05):
        fsc = "the model-map FSC is not above 0.5 in its first shell"
    clashes = Measure("Clashes", ABSENT, "beads have none")
    if found := validation.clashes:
        meaning = f"overlapping pairs of heavy atoms, {found.between_chains:,} of them between chains"
        clashes = Measure("Clashes", f"{found.pairs:,}", meaning)
    voxel = "as the map was read"
    if validation.voxel_size != validation.header_voxel_size:
        voxel = f"refined; the map was read, and is measured, at {validation.header_voxel_size:.4g} Å"
    return [
        Measure("CC-mask", shown(validation.cc_mask, "{:.3f}"), "correlation with the model's own map"),
        Measure("FSC 0.5", shown(validation.fsc_05, "{:.2f} Å"), fsc),
        Measure(
            "Q-score", shown(validation.q_score, "{:.3f}"), "how far atoms are resolved (MapQ, σ = 0.6 Å)"
        ),
        Measure("Explained", shown(validation.explained, "{:.0%}"), "of the molecule's density"),
        clashes,
        Measure("Voxel size", f"{validation.voxel_size:.4g} Å", voxel),
    ]


def stereochemistry_measures(validation: Validation) -> list[Measure]:
    """Those that the model has: a trace has none, and a nucleic acid no torsions."""
    rows = [
        ("Clashscore", validation.clashscore, "{:.1f}", "overlaps per 1,000 atoms, with riding hydrogens"),
        ("Rama outliers", validation.rama_outliers, "{:.2f}%", "of the residues, in the Ramachandran plot"),
        ("Rama favoured", validation.rama_favoured, "{:.1f}%", "of the residues; a good model has 98%"),
        ("Rotamer outliers", validation.rotamer_outliers, "{:.2f}%", "of the side chains"),
        ("Bond RMSZ", validation.bond_rmsz, "{:.2f}", "deviation from ideal lengths, in sigmas"),
        ("Angle RMSZ", validation.angle_rmsz, "{:.2f}", "deviation from ideal angles, in sigmas"),
    ]
    return [
        Measure(name, layout.format(value), text)
        for name, value, layout, text in rows
        if math.isfinite(value)
    ]


def mass_text(mass_da: float) -> str:
    return f"{mass_da / 1000:,.{1 if mass_da < 10_000 else 0}f} kDa"


def blob_place(validation: Validation, blob: Blob) -> str:
    """As "near A:HIS 87", or "at 21 Å from A:HIS 87" if the blob does not touch the model."""
    relation = "near" if blob.distance <= NEAR else f"at {blob.distance:.0f} Å from"
    return f"{relation} {validation.residue_name(blob.nearest_residue)}"


def describe_validation(validation: Validation, folder: Path) -> str:
    """Lines for the terminal."""
    chemical = stereochemistry_measures(validation)
    listed = [*measures(validation), *chemical]
    width = max(len(measure.name) for measure in listed)
    lines = [f"{name:<{width}} {value:>8}  {meaning}" for name, value, meaning in listed]
    lines += [IMITATION] * bool(chemical)
    for number, blob in enumerate(validation.blobs[:BLOBS_NAMED], 1):
        place, mask = blob_place(validation, blob), folder / blob_file(number)
        lines.append(f"Unexplained: about {mass_text(blob.mass_da)} {place}; to screen it, --mask {mask}")
    if len(validation.blobs) > BLOBS_NAMED:
        lines.append(f"blobs.csv lists {len(validation.blobs) - BLOBS_NAMED} more.")
    return "\n".join([*lines, *(f"note: {note}" for note in validation.notes)])
