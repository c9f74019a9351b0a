"""The atoms of several models as one table: what they scatter, and their residues' names."""

from collections.abc import Sequence
from typing import NamedTuple

import gemmi
import numpy as np
from scipy.spatial import KDTree

from jaxfit.io.elements import residue_kind
from jaxfit.io.records import merged_chain_ids
from jaxfit.maps.validation.results import ResidueLabels
from jaxfit.models.atoms import atom_table
from jaxfit.models.body import PROTEIN_DENSITY
from jaxfit.models.model import AtomicModel

DA_PER_CARBON = 14.0  # of protein, that scatters electrons forward as strongly as one carbon atom
BURIAL_RADIUS = 10.0  # Å; the residues within it tell the core from the surface
PLDDT_CORRELATION = 0.15  # with burial. That of B factors is negative, since they are lowest in the core
PLDDT_CONFIDENT = 70.0  # which some of any prediction that is worth fitting reaches


class Scatterers(NamedTuple):
    """One entry for each atom. A bead is a point that stands for more than an atom, such as a lone Cα."""

    positions_xyz: np.ndarray
    elements: np.ndarray  # bytes
    occupancies: np.ndarray  # for a bead, the number of carbon atoms that it is worth
    b_factors: np.ndarray  # Å²; for a bead, its size
    lacks_b: np.ndarray  # the file gives no B factor, so one is to be fitted and added
    bead_radii: np.ndarray  # Å; 0 for an atom
    masses: np.ndarray  # Da
    residues: np.ndarray  # indices into the `ResidueLabels`
    numbers: np.ndarray  # indices into the models' atoms, laid end to end

    def take(self, chosen: np.ndarray) -> "Scatterers":
        return Scatterers(*(column[chosen] for column in self))

    @property
    def is_hydrogen(self) -> np.ndarray:
        return (self.elements == b"H") | (self.elements == b"D")

    @property
    def is_heavy_atom(self) -> np.ndarray:
        return ~self.is_hydrogen & (self.bead_radii == 0)

    def as_gemmi(self, origin_xyz: Sequence[float]) -> gemmi.Model:
        """Nameless atoms, placed relative to an origin."""
        model, atom = gemmi.Model(1), gemmi.Atom()
        residue = model.add_chain(gemmi.Chain("A")).add_residue(gemmi.Residue())
        rows = self.positions_xyz - origin_xyz
        for symbol in np.unique(self.elements):
            atom.element = known_element(symbol)
            for x, y, z in rows[self.elements == symbol].tolist():
                atom.pos = gemmi.Position(x, y, z)
                residue.add_atom(atom)
        return model


def known_element(symbol: bytes) -> gemmi.Element:
    """Carbon stands in for an element whose scattering of electrons is not tabulated."""
    element = gemmi.Element(symbol.decode())
    return element if element.atomic_number and element.c4322 else gemmi.Element("C")


def gather_scatterers(
    models: Sequence[AtomicModel], labels: ResidueLabels, *, refined: int = 0
) -> tuple[Scatterers, list[str]]:
    """All atoms but those that were left out of the fit, and notes on what was replaced or left out."""
    ends = np.cumsum([len(model.masses) for model in models])
    residue_of_atom = labels.of_atoms(np.arange(ends[-1]))
    is_water = np.array([residue_kind(name) == "water" for name in labels.names])
    tables, notes = list[Scatterers](), []
    for model, end, residues in zip(models, ends, np.split(residue_of_atom, ends[:-1]), strict=True):
        may_hold_plddt = len(tables) < len(models) - refined
        table, own_notes = _of_model(model, end - len(residues), residues, is_water[residues], may_hold_plddt)
        tables.append(table)
        notes += own_notes
    return Scatterers(*map(np.concatenate, zip(*tables, strict=True))), list(dict.fromkeys(notes))


def _of_model(
    model: AtomicModel, first: int, residues: np.ndarray, is_water: np.ndarray, may_hold_plddt: bool
) -> tuple[Scatterers, list[str]]:
    atoms, notes = atom_table(model.structure), []
    weighed = model.masses > 0
    is_hydrogen = (atoms.elements == b"H") | (atoms.elements == b"D")
    residue_is_weighed = (np.bincount(residues, weighed) > 0)[residues]
    kept = weighed | is_water | (is_hydrogen & residue_is_weighed)
    if left_out := len(np.unique(residues[~residue_is_weighed & ~is_water])):
        notes.append(f"{model.name}: {left_out:,} residues that did not shape the fit are not measured.")

    is_marker = ((atoms.names == b"CA") & (atoms.elements == b"C")) | (atoms.names == b"P")
    is_bead = weighed & (np.bincount(residues, ~is_marker & ~is_hydrogen) == 0)[residues]
    radii = np.where(is_bead, np.cbrt(3 * model.masses / (4 * np.pi * PROTEIN_DENSITY)), 0)
    occupancies = atoms.occupancies
    if not (occupancies[weighed].any() and ((occupancies >= 0) & (occupancies <= 1.01)).all()):
        notes.append(f"{model.name} has no usable occupancies; they are taken as 1.")
        occupancies = np.ones(len(occupancies))

    if 2 * is_bead.sum() > weighed.sum():
        lack = "is mostly beads or a trace, which have no Q-score and no stereochemistry"
    elif not np.isfinite(column := atoms.b_factors[weighed]).all() or column.min() < 0 or column.max() <= 1:
        lack = "has no B factors"
    else:
        is_plddt = may_hold_plddt and _is_like_plddt(column, model.positions_xyz[weighed], residues[weighed])
        lack = "seems to have pLDDT in its B column" if is_plddt else ""
    if lack:
        notes.append(f"{model.name} {lack}; one B factor is fitted to the map.")
    # A ball of radius r has a variance of r²/5 along each axis, and B is 8π² times the variance.
    b_factors = (0 if lack else np.nan_to_num(atoms.b_factors)) + 8 * np.pi**2 * radii**2 / 5
    table = Scatterers(
        positions_xyz=model.positions_xyz,
        elements=np.where(is_bead, b"C", atoms.elements),
        occupancies=np.where(is_bead, model.masses / DA_PER_CARBON, occupancies),
        b_factors=b_factors,
        lacks_b=np.full(len(kept), bool(lack)),
        bead_radii=radii,
        masses=model.masses,
        residues=residues,
        numbers=first + np.arange(len(kept)),
    )
    return table.take(kept), notes


def _is_like_plddt(column: np.ndarray, positions_xyz: np.ndarray, residues: np.ndarray) -> bool:
    """Whether the B column rises towards the core, where B factors fall."""
    _, firsts = np.unique(residues, return_index=True)
    values, points_xyz = column[firsts], positions_xyz[firsts]
    if not PLDDT_CONFIDENT <= column.max() <= 100 or np.ptp(values) == 0:
        return False
    burial = KDTree(points_xyz).query_ball_point(points_xyz, BURIAL_RADIUS, return_length=True)
    return bool(np.ptp(burial) > 0 and np.corrcoef(values, burial)[0, 1] > PLDDT_CORRELATION)


def label_residues(models: Sequence[AtomicModel], *, merged: bool) -> ResidueLabels:
    """With the chain ids of `write_assembly` if `merged`, and otherwise with the models' own."""
    chain_ids = [[chain.name for chain in model.structure[0]] for model in models]
    if merged:
        chain_ids = merged_chain_ids([model.structure for model in models])
    rows = [
        (chain_id, str(residue.seqid), residue.name, len(residue))
        for model, ids in zip(models, chain_ids, strict=True)
        for chain, chain_id in zip(model.structure[0], ids, strict=True)
        for residue in chain
        if len(residue)
    ]
    chains, numbers, names, sizes = map(list, zip(*rows, strict=True))
    return ResidueLabels(chains, numbers, names, np.cumsum(sizes) - sizes)
