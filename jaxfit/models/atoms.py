"""The atoms of a structure as arrays."""

from __future__ import annotations

from dataclasses import dataclass

import gemmi
import numpy as np


@dataclass(frozen=True, eq=False)
class AtomTable:
    """One entry per atom of a structure's only model, in the order of `structure[0].all()`."""

    positions_xyz: np.ndarray
    names: np.ndarray  # bytes
    residue_names: np.ndarray  # bytes
    residue_numbers: np.ndarray
    residue_index: np.ndarray  # counts through all chains; alternative residues at one place share theirs
    elements: np.ndarray  # bytes, such as b"Ca"
    weights: np.ndarray  # Da
    occupancies: np.ndarray
    b_factors: np.ndarray
    has_altloc: np.ndarray
    serials: np.ndarray


def atom_table(structure: gemmi.Structure) -> AtomTable:
    """The table of a structure that has one model and at least one atom."""
    try:
        flat = gemmi.FlatStructure(structure)
    except RuntimeError:  # it holds no name of eight characters or more
        flat = gemmi.FlatStructure(_with_short_names(structure))
    flat.strings_as_numbers = False
    numbers, codes = np.array(flat.resnums), np.array(flat.icodes)
    starts = np.concatenate([[False], (numbers[1:] != numbers[:-1]) | (codes[1:] != codes[:-1])])
    chain_ends = np.cumsum([chain.count_atom_sites() for chain in structure[0]])
    starts[chain_ends[(chain_ends > 0) & (chain_ends < len(starts))]] = True
    return AtomTable(
        positions_xyz=np.array(flat.pos, dtype=np.float64, order="C"),
        names=np.array(flat.atom_names),
        residue_names=np.array(flat.residue_names),
        residue_numbers=numbers,
        residue_index=np.cumsum(starts),
        elements=np.array(flat.element_names),
        weights=np.array(flat.element_weights),
        occupancies=np.array(flat.occ, dtype=np.float64),
        b_factors=np.array(flat.b_iso, dtype=np.float64),
        has_altloc=np.array(flat.altlocs) != 0,
        serials=np.array(flat.serials),
    )


def _with_short_names(structure: gemmi.Structure) -> gemmi.Structure:
    structure = structure.clone()
    for chain in structure[0]:
        chain.name = ""
        for residue in chain:
            residue.name, residue.subchain, residue.entity_id = residue.name[:7], "", ""
            for atom in residue:
                atom.name = atom.name[:7]
    return structure
