"""Writing moved models as PDB or mmCIF."""

from __future__ import annotations

import gzip
import itertools
import re
import string
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import gemmi
import numpy as np

from jaxfit.containers import AtomicModel
from jaxfit.errors import InputError
from jaxfit.io.atomic import write_atomically
from jaxfit.io.atoms import AtomTable, atom_table
from jaxfit.io.records import keep_records_of, moved
from jaxfit.io.streams import one_line

_FORMATS = {".pdb": "pdb", ".ent": "pdb", ".cif": "cif", ".mmcif": "cif"}


def pdb_obstacle(structure: gemmi.Structure, atoms: AtomTable, max_chain_length: int = 1) -> str | None:
    """Why the standard PDB format cannot hold this structure, if it cannot."""
    if any(len(chain.name) > max_chain_length for chain in structure[0]):
        return "long chain ids"
    if len(atoms.names) > 99_999 and max_chain_length == 1:
        return "more than 99,999 atoms"
    if np.strings.str_len(atoms.names).max() > 4 or np.strings.str_len(atoms.residue_names).max() > 3:
        return "long atom or residue names"
    highest = 9_999 if max_chain_length == 1 else 1_223_055  # the latter in hybrid-36
    if atoms.residue_numbers.min() < -999 or atoms.residue_numbers.max() > highest:
        return "large residue numbers"
    if atoms.b_factors.max() > 999.994 and max_chain_length == 1:
        return "B factors of 1000 or more"
    return None if _fits_pdb_columns(atoms.positions_xyz) else "coordinates outside -999.999 to 9999.999 Å"


def output_suffix(
    model: AtomicModel, rotation: np.ndarray | None = None, translation_xyz: np.ndarray | None = None
) -> str:
    """The suffix, ".pdb" or ".cif", that the model is written with at this pose."""
    matrix, shift_xyz = _pose(rotation, translation_xyz)
    fits = model.file_format == "pdb" and _fits_pdb_columns(model.positions_xyz @ matrix.T + shift_xyz)
    return ".pdb" if fits else ".cif"


def write_model(
    model: AtomicModel,
    path: str | PathLike[str],
    rotation: np.ndarray | None = None,
    translation_xyz: np.ndarray | None = None,
) -> None:
    """Write the model at x' = rotation @ x + translation, in the format that the suffix of `path` names."""
    file_format = _FORMATS.get(Path(Path(path).name.lower().removesuffix(".gz")).suffix)
    if file_format is None:
        raise InputError(f"{one_line(path)} names no model format; end it in .pdb or .cif.")
    unmoved = rotation is None and translation_xyz is None
    structure = (
        model.structure.clone() if unmoved else moved(model.structure, *_pose(rotation, translation_xyz))
    )
    if file_format == "cif":
        _write_text(_cif_text(structure, unmoved=unmoved), path)
        return
    # Asked for by name, PDB is written with the common extensions: two-letter chains and hybrid-36.
    if obstacle := pdb_obstacle(structure, atom_table(structure), max_chain_length=2):
        raise InputError(f"{one_line(model.name)} has {obstacle}, which PDB cannot hold; write it as .cif.")
    options = gemmi.PdbWriteOptions(
        preserve_serial=bool(structure.conect_map), conect_records=True, cryst1_record=True
    )
    _write_text(structure.make_pdb_string(options), path)


def write_assembly(
    bodies: Sequence[tuple[AtomicModel, np.ndarray, np.ndarray]], path: str | PathLike[str]
) -> list[list[str]]:
    """Write (model, rotation, translation) bodies to one mmCIF file; return each body's chain ids in it."""
    if not bodies:
        raise InputError(f"There are no bodies to write to {one_line(path)}; place at least one.")
    assembly = gemmi.Structure()
    assembly.name, assembly.spacegroup_hm = "assembly", "P 1"
    assembly.add_model(gemmi.Model(1))
    spare = _spare_chain_ids({chain.name for model, _, _ in bodies for chain in model.structure[0]})
    taken = {""}
    result: list[list[str]] = []
    for number, (model, rotation, translation_xyz) in enumerate(bodies, start=1):
        body = moved(model.structure, *_pose(rotation, translation_xyz))
        _join_parts(body)
        renamed: dict[str, str] = {}
        result.append([])
        for chain in body[0]:
            new_id = next(spare) if chain.name in taken else chain.name
            taken.add(new_id)
            renamed.setdefault(chain.name, new_id)
            chain.name = new_id
            result[-1].append(new_id)
        keep_records_of(body, renamed)
        _append_body(assembly, body, number)
    assembly.deduplicate_entities()
    for number, entity in enumerate(assembly.entities, start=1):
        entity.name = str(number)
    assembly.add_entity_ids(overwrite=True)
    assembly.assign_serial_numbers()
    _write_text(_cif_text(assembly, unmoved=False), path)
    return result


def _join_parts(structure: gemmi.Structure) -> None:
    """Put ligands and waters with their chain, unless parts of one name repeat residue numbers."""
    model = structure[0]
    if len({chain.name for chain in model}) < len(model):
        places = [place for chain in model for place in {(chain.name, str(r.seqid)) for r in chain}]
        if len(set(places)) == len(places):
            structure.merge_chain_parts()


def _append_body(assembly: gemmi.Structure, body: gemmi.Structure, number: int) -> None:
    labels: dict[str, list[str]] = {}
    for chain in body[0]:
        for index, span in enumerate(chain.subchains()):
            label = f"{chain.name}x{index}" if index else chain.name
            labels.setdefault(span.subchain_id(), []).append(label)
            for residue in span:
                residue.subchain = label
        assembly[0].add_chain(chain)
    for entity in body.entities:
        entity.name = f"{number}.{entity.name}"
        entity.subchains = [label for old in entity.subchains for label in labels.get(old, [])]
        assembly.entities.append(entity)
    for sheet in body.sheets:
        sheet.name = f"{sheet.name}_{number}"
        assembly.sheets.append(sheet)
    for link in body.connections:
        link.name = f"{link.name}_{number}"
        assembly.connections.append(link)
    assembly.helices.extend(body.helices)
    assembly.cispeps = [*assembly.cispeps, *body.cispeps]
    assembly.mod_residues = [*assembly.mod_residues, *body.mod_residues]


def _spare_chain_ids(reserved: set[str]) -> Iterator[str]:
    singles = string.ascii_uppercase + string.ascii_lowercase + string.digits
    longer = ("".join(p) for n in itertools.count(2) for p in itertools.product(singles[:26], repeat=n))
    return (name for name in itertools.chain(singles, longer) if name not in reserved)


def _pose(rotation: np.ndarray | None, translation_xyz: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    matrix = np.eye(3) if rotation is None else np.asarray(rotation, dtype=np.float64)
    shift_xyz = np.zeros(3) if translation_xyz is None else np.asarray(translation_xyz, dtype=np.float64)
    if matrix.shape != (3, 3) or shift_xyz.shape != (3,) or not np.isfinite(matrix + shift_xyz).all():
        raise InputError("The pose is not usable; give a finite 3×3 rotation and a translation x, y, z in Å.")
    return matrix, shift_xyz


def _fits_pdb_columns(positions_xyz: np.ndarray) -> bool:
    return bool(positions_xyz.min() > -999.9994 and positions_xyz.max() < 9999.9994)


def _cif_text(structure: gemmi.Structure, *, unmoved: bool) -> str:
    structure.name = re.sub(r"[^\w.-]", "_", structure.name, flags=re.ASCII) or "model"
    if structure.input_format != gemmi.CoorFormat.Mmcif:
        structure.assign_label_seq_id(force=False)
    groups = gemmi.MmcifOutputGroups(True, auth_all=True, tls=unmoved, cell=unmoved, symmetry=unmoved)
    return structure.make_mmcif_document(groups).as_string()


def _write_text(text: str, path: str | PathLike[str]) -> None:
    # Through Python, since gemmi's own writers do not notice a full disk.
    data = text.encode()
    with write_atomically(path) as partial:
        partial.write_bytes(gzip.compress(data, 6, mtime=0) if Path(path).suffix.lower() == ".gz" else data)
