"""A model in memory, and moved copies of it written as PDB or mmCIF."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

import gemmi
import numpy as np
from jaxtyping import ArrayLike, Float, Real

from jaxfit.errors import InputError
from jaxfit.io import streams
from jaxfit.io.cif_text import cif_text
from jaxfit.io.models import write_text
from jaxfit.io.pdb_text import pdb_text
from jaxfit.io.records import merge_structures, moved
from jaxfit.io.sites import flat_structure
from jaxfit.io.streams import one_line
from jaxfit.models.atoms import AtomTable, atom_table
from jaxfit.summaries import Summary, summarised

ROUNDING = 1e-9  # Å; what a rigid move leaves of it in double precision is far less


@summarised
@dataclass(frozen=True, eq=False)
class AtomicModel:
    """The selected atoms of one model, in the order of `structure[0].all()`.

    The model is fitted and written where `positions_xyz` says. The structure gives the atoms their names,
    and follows: `dataclasses.replace(model, positions_xyz=...)` makes a model that is moved in every respect.
    """

    structure: gemmi.Structure
    positions_xyz: Float[np.ndarray, "atoms 3"]  # Å
    masses: Float[np.ndarray, " atoms"]  # Da; 0 for atoms that are moved but do not shape the template
    name: str = "model"
    file_format: Literal["pdb", "cif"] = "pdb"  # what a fit of this model is written as
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        positions_xyz, masses = _checked_arrays(self.positions_xyz, self.masses, self.name)
        vars(self).update(positions_xyz=positions_xyz, masses=masses)  # past the freezing, once
        if (named := self.structure[0].count_atom_sites()) != len(masses):
            note = (
                f"{self.name} has {len(masses):,} positions for {named:,} named atoms; the names are dropped."
            )
            vars(self).update(
                vars(make_model(positions_xyz, masses, name=self.name)), warnings=(*self.warnings, note)
            )
        vars(self).update(structure=self.located_structure())

    def located_structure(self) -> gemmi.Structure:
        """The structure with its atoms at `positions_xyz`, even if that array was changed in place."""
        named_xyz = np.array(flat_structure(self.structure).pos)
        if abs(named_xyz - self.positions_xyz).max() < ROUNDING:
            return self.structure
        # The nearest rigid move turns the anisotropic B factors, and drops the records of the old frame.
        rotation = nearest_rotation(named_xyz, self.positions_xyz)
        shifts_xyz = self.positions_xyz - named_xyz @ rotation.T
        structure = moved(self.structure, rotation, shifts_xyz[0])
        structure.ncs.clear()
        if abs(shifts_xyz - shifts_xyz[0]).max() >= ROUNDING / 2:  # atom by atom, which is slow
            for site, xyz in zip(structure[0].all(), self.positions_xyz.tolist(), strict=True):
                site.atom.pos = gemmi.Position(*xyz)
        return structure

    def _summary(self) -> Summary:
        facts = {"name": self.name, "atoms": len(self.masses), "mass_da": self.masses.sum()}
        rows = ({"chain": chain.name, "residues": len(chain)} for chain in self.structure[0])
        return Summary(facts, rows, self.warnings)


def make_model(
    positions_xyz: Real[ArrayLike, "atoms 3"], masses: Real[ArrayLike, " atoms"], *, name: str = "model"
) -> AtomicModel:
    """A model from arrays, for any function that takes one. Each point is written as the Cα of an UNK.

    Args:
        positions_xyz: Atoms or larger beads, in Å.
        masses: In Da, as the verdicts assume. A point of mass 0 is moved but does not shape the template.
        name: What messages and tables call the model.
    """
    positions_xyz, masses = (array.copy() for array in _checked_arrays(positions_xyz, masses, name))
    structure, chain, residue, atom = gemmi.Structure(), gemmi.Chain("A"), gemmi.Residue(), gemmi.Atom()
    residue.name, residue.het_flag, atom.name, atom.element = "UNK", "A", "CA", gemmi.Element("C")
    for number, xyz in enumerate(positions_xyz.tolist(), 1):
        residue.seqid, atom.serial, atom.pos = gemmi.SeqId(number, " "), number, gemmi.Position(*xyz)
        chain.add_residue(residue).add_atom(atom)
    structure.add_model(gemmi.Model(1)).add_chain(chain)
    structure.setup_entities()
    file_format: Literal["pdb", "cif"] = "pdb" if len(masses) <= streams.MAX_PDB_RESIDUE_NUMBER else "cif"
    return AtomicModel(structure, positions_xyz, masses, name, file_format)


def require_possible_coordinates(positions_xyz: np.ndarray, name: str) -> None:
    if not (np.abs(positions_xyz) < streams.MAX_COORDINATE_ANGSTROM).all():
        raise InputError(f"{name} has atoms with missing or impossible coordinates; mend or remove them.")


def _checked_arrays(positions_xyz: ArrayLike, masses: ArrayLike, name: str) -> tuple[np.ndarray, np.ndarray]:
    positions_xyz, masses = np.asarray(positions_xyz, float), np.asarray(masses, float)
    if masses.ndim != 1 or positions_xyz.shape != (len(masses), 3):
        raise InputError(
            f"{name} has positions of shape {positions_xyz.shape} and masses of shape {masses.shape}; "
            "give (atoms, 3) and (atoms,)."
        )
    require_possible_coordinates(positions_xyz, name)
    if not (((masses >= 0) & (masses < np.inf)).all() and masses.any()):
        raise InputError(f"{name} has masses that are negative, not finite or all zero; give positive ones.")
    return positions_xyz, masses


def nearest_rotation(old_xyz: np.ndarray, new_xyz: np.ndarray) -> np.ndarray:
    """Not `ops.kabsch`: making a model must not start JAX's devices, which `join_hosts` has yet to join."""
    left, _, right = np.linalg.svd((new_xyz - new_xyz.mean(0)).T @ (old_xyz - old_xyz.mean(0)))
    return left * [1, 1, np.linalg.det(left @ right)] @ right


# Writing


_FORMATS = {".pdb": "pdb", ".ent": "pdb", ".cif": "cif", ".mmcif": "cif"}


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
    structure = model.located_structure()
    structure = structure.clone() if unmoved else moved(structure, *_pose(rotation, translation_xyz))
    if file_format == "cif":
        write_text(cif_text(structure, unmoved=unmoved), path)
        return
    # Asked for by name, PDB is written with the common extensions: longer names and hybrid-36.
    if obstacle := pdb_obstacle(structure, atom_table(structure), max_chain_length=2):
        raise InputError(f"{one_line(model.name)} has {obstacle}, which PDB cannot hold; write it as .cif.")
    write_text(pdb_text(structure), path)


def write_assembly(
    bodies: Sequence[tuple[AtomicModel, np.ndarray, np.ndarray]], path: str | PathLike[str]
) -> list[list[str]]:
    """Write (model, rotation, translation) bodies to one mmCIF file; return each body's chain ids in it."""
    if not bodies:
        raise InputError(f"There are no bodies to write to {one_line(path)}; place at least one.")
    text, chain_ids = assembly_text(bodies)
    write_text(text, path)
    return chain_ids


def assembly_text(
    bodies: Sequence[tuple[AtomicModel, np.ndarray, np.ndarray]],
) -> tuple[str, list[list[str]]]:
    """What `write_assembly` writes, and what it returns."""
    assembly, chain_ids = merge_structures(
        [moved(model.located_structure(), *_pose(*pose)) for model, *pose in bodies]
    )
    return cif_text(assembly, unmoved=False), chain_ids


def output_suffix(
    model: AtomicModel, rotation: np.ndarray | None = None, translation_xyz: np.ndarray | None = None
) -> str:
    """The suffix, ".pdb" or ".cif", that the model is written with at this pose."""
    matrix, shift_xyz = _pose(rotation, translation_xyz)
    fits = model.file_format == "pdb" and _fits_pdb_columns(model.positions_xyz @ matrix.T + shift_xyz)
    return ".pdb" if fits else ".cif"


def pdb_obstacle(structure: gemmi.Structure, atoms: AtomTable, max_chain_length: int = 1) -> str | None:
    """Why the standard PDB format cannot hold this structure, if it cannot."""
    if any(len(chain.name) > max_chain_length for chain in structure[0]):
        return "long chain ids"
    if len(atoms.names) > 99_999 and max_chain_length == 1:
        return "more than 99,999 atoms"
    # Column 21 is free for a residue name's fourth letter, unless a chain id needs it.
    has_room = max_chain_length == 2 and all(len(chain.name) < 2 for chain in structure[0])
    if (
        np.strings.str_len(atoms.names).max() > 4
        or np.strings.str_len(atoms.residue_names).max() > 3 + has_room
    ):
        return "long atom or residue names"
    highest = (
        streams.MAX_PDB_RESIDUE_NUMBER if max_chain_length == 1 else streams.MAX_HYBRID_36_RESIDUE_NUMBER
    )
    if atoms.residue_numbers.min() < -999 or atoms.residue_numbers.max() > highest:
        return "large residue numbers"
    if atoms.b_factors.max() > 999.994 and max_chain_length == 1:
        return "B factors of 1000 or more"
    return None if _fits_pdb_columns(atoms.positions_xyz) else "coordinates outside -999.999 to 9999.999 Å"


def _pose(rotation: np.ndarray | None, translation_xyz: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    matrix = np.eye(3) if rotation is None else np.asarray(rotation, dtype=np.float64)
    shift_xyz = np.zeros(3) if translation_xyz is None else np.asarray(translation_xyz, dtype=np.float64)
    if matrix.shape != (3, 3) or shift_xyz.shape != (3,) or not np.isfinite(matrix + shift_xyz).all():
        raise InputError("The pose is not usable; give a finite 3×3 rotation and a translation x, y, z in Å.")
    return matrix, shift_xyz


def _fits_pdb_columns(positions_xyz: np.ndarray) -> bool:
    return bool(positions_xyz.min() > -999.9994 and positions_xyz.max() < 9999.9994)
