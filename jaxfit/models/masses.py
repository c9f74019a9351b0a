"""How much each atom weighs in the template."""

from __future__ import annotations

import gemmi
import numpy as np

from jaxfit.errors import InputError
from jaxfit.io.elements import residue_kind
from jaxfit.models.atoms import AtomTable

_WATER_DA = 18.015
_MEAN_RESIDUE_DA = {b"CA": 110.0, b"P": 325.0}
_LOOSE_PLDDT = 50.0  # below it AlphaFold's coordinates mean nothing
_LOOSE_RESIDUES = 20


def template_masses(atoms: AtomTable, name: str, min_plddt: float | None) -> tuple[np.ndarray, list[str]]:
    """Masses in Da, 0 for atoms that do not shape the template, and the notices about them."""
    notes = []
    waters = [n for n in _distinct(atoms.residue_names) if residue_kind(n.decode()) == "water"]
    counted = ~np.isin(atoms.residue_names, waters) & (atoms.elements != b"H") & (atoms.elements != b"D")
    masses = np.where(counted, atoms.weights, 0.0)
    masses[counted & (atoms.elements == b"X")] = gemmi.Element("C").weight

    traced = _weigh_traces(masses, atoms, counted)
    if 2 * traced > np.count_nonzero(counted):
        notes.append(f"{name} is mostly a Cα or P trace; each such atom weighs as much as its whole residue.")
    masses *= _conformer_shares(atoms)
    if not masses.any():
        raise InputError(f"{name} has only waters and hydrogens selected; choose a chain of the molecule.")

    plddt = _residue_plddt(atoms, counted)
    if min_plddt is not None:
        masses[_doubtful(atoms, plddt, counted, min_plddt, name, notes)] = 0.0
    elif plddt is not None and (loose := _loose_residues(atoms, plddt, counted)):
        notes.append(
            f"{name} looks like a predicted model with {loose:,} loose residues (pLDDT below "
            f"{_LOOSE_PLDDT:g}); --min-plddt 70 leaves them out of the template."
        )
    return masses, notes


def _distinct(values: np.ndarray) -> list[bytes]:
    return sorted(set(values[np.concatenate([[True], values[1:] != values[:-1]])].tolist()))


def _residues(atoms: AtomTable, chosen: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(atoms.residue_index[chosen])))


def _weigh_traces(masses: np.ndarray, atoms: AtomTable, counted: np.ndarray) -> int:
    """Give a residue's mass to a Cα or P atom that stands for it alone; return the number of those."""
    total = 0
    for atom_name, element in ((b"CA", b"C"), (b"P", b"P")):
        marker = counted & (atoms.names == atom_name) & (atoms.elements == element)
        others = np.bincount(atoms.residue_index, weights=counted & ~marker)
        alone = marker & (others[atoms.residue_index] == 0)
        for residue_name in set(atoms.residue_names[alone].tolist()):
            info = gemmi.find_tabulated_residue(residue_name.decode())
            known = info and info.weight > 50 and residue_name not in (b"UNK", b"N", b"DN")
            mass = info.weight - _WATER_DA if known else _MEAN_RESIDUE_DA[atom_name]
            masses[alone & (atoms.residue_names == residue_name)] = mass
        total += int(np.count_nonzero(alone))
    return total


def _conformer_shares(atoms: AtomTable) -> np.ndarray:
    """Occupancy, for alternative conformations only: elsewhere that column may hold zeros or scores."""
    shares = np.ones(len(atoms.names))
    rows = atoms.has_altloc
    if rows.any():
        names, name_index = np.unique(atoms.names[rows], return_inverse=True)
        site = np.unique(atoms.residue_index[rows] * len(names) + name_index, return_inverse=True)[1]
        occupancies = np.clip(np.nan_to_num(atoms.occupancies[rows]), 0.0, 1.0)
        total, count = np.bincount(site, occupancies)[site], np.bincount(site)[site]
        shares[rows] = np.where(total > 0, occupancies / np.maximum(total, 1.0), 1.0 / count)
    return shares


def _residue_plddt(atoms: AtomTable, counted: np.ndarray) -> np.ndarray | None:
    """For each atom its residue's mean pLDDT, from 0 to 100; None if the B column cannot be that."""
    values = atoms.b_factors[counted]
    if not (values.min() >= 0 and 0 < values.max() <= 100):
        return None
    index, size = atoms.residue_index[counted], int(atoms.residue_index[-1]) + 1
    means = np.bincount(index, values, size) / np.maximum(np.bincount(index, minlength=size), 1)
    return (means * (100.0 if values.max() <= 1 else 1.0)).round(3)[atoms.residue_index]


def _doubtful(
    atoms: AtomTable,
    plddt: np.ndarray | None,
    counted: np.ndarray,
    min_plddt: float,
    name: str,
    notes: list[str],
) -> np.ndarray:
    if not 0 <= min_plddt <= 100:
        raise InputError(f"--min-plddt is {min_plddt:g}; give a number from 0 to 100, such as 70.")
    if min_plddt == 0:
        return np.zeros_like(counted)
    if plddt is None:
        raise InputError(f"{name} has no pLDDT (0 to 100) in its B-factor column; leave out --min-plddt.")
    threshold = round(min_plddt * 100, 3) if min_plddt <= 1 else min_plddt
    doubtful = counted & (plddt < threshold)
    if doubtful.sum() == counted.sum():
        raise InputError(
            f"{name} has no residue with a pLDDT of {threshold:g} or more (the best is "
            f"{plddt[counted].max():.1f}); lower --min-plddt."
        )
    if doubtful.any():
        notes.append(
            f"{name}: {_residues(atoms, doubtful):,} of {_residues(atoms, counted):,} residues have a pLDDT "
            f"below {threshold:g}; they are moved and written, but do not shape the template."
        )
    return doubtful


def _loose_residues(atoms: AtomTable, plddt: np.ndarray, counted: np.ndarray) -> int:
    """Low values far from a confident core are pLDDT: B factors are lowest in the core instead."""
    loose, core = counted & (plddt < _LOOSE_PLDDT), counted & (plddt >= 70)
    count = _residues(atoms, loose)
    if count < _LOOSE_RESIDUES or _residues(atoms, core) < _LOOSE_RESIDUES or plddt[loose].min() < 10:
        return 0
    distances = np.linalg.norm(atoms.positions_xyz - atoms.positions_xyz[counted].mean(axis=0), axis=1)
    return count if distances[loose].mean() > 1.2 * distances[core].mean() else 0
