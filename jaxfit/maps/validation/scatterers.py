"""The atoms of several models as one table: what they scatter, their residues' names, and their clashes."""

from collections.abc import Sequence
from typing import NamedTuple

import gemmi
import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from jaxfit.io.elements import residue_kind
from jaxfit.io.records import merged_chain_ids
from jaxfit.maps.validation.results import Clashes, ResidueLabels
from jaxfit.models.atoms import atom_table
from jaxfit.models.body import PROTEIN_DENSITY
from jaxfit.models.model import AtomicModel

DA_PER_CARBON = 14.0  # of protein, that scatters electrons forward as strongly as one carbon atom
BURIAL_RADIUS = 10.0  # Å; the residues within it tell the core from the surface
PLDDT_CORRELATION = 0.15  # with burial. That of B factors is negative, since they are lowest in the core
PLDDT_CONFIDENT = 70.0  # which some of any prediction that is worth fitting reaches

OVERLAP = 0.4  # Å of the van der Waals radii, from which MolProbity too speaks of a clash
HYDROGEN_BOND = 0.5  # Å of further overlap allowed among N and O: the shortest such bonds are about 2.3 Å
BOND_SLACK = 0.4  # Å beyond the covalent radii, for models whose geometry is poor
BACKBONE_BONDS = ((b"C", b"N"), (b"O3'", b"P"), (b"O3*", b"P"))


class Scatterers(NamedTuple):
    """One entry for each atom. A bead is a point that stands for more than an atom, such as a lone Cα."""

    positions_xyz: np.ndarray
    elements: np.ndarray  # bytes
    names: np.ndarray  # bytes
    occupancies: np.ndarray  # for a bead, the number of carbon atoms that it is worth
    b_factors: np.ndarray  # Å²; for a bead, its size
    lacks_b: np.ndarray  # the file gives no B factor, so one is to be fitted and added
    bead_radii: np.ndarray  # Å; 0 for an atom
    masses: np.ndarray  # Da
    has_altloc: np.ndarray
    residues: np.ndarray  # indices into the `ResidueLabels`
    models: np.ndarray  # indices into the models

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


def gather_scatterers(models: Sequence[AtomicModel], labels: ResidueLabels) -> tuple[Scatterers, list[str]]:
    """All atoms but those that were left out of the fit, and notes on what was replaced or left out."""
    ends = np.cumsum([len(model.masses) for model in models])
    residue_of_atom = np.searchsorted(labels.first_atoms, np.arange(ends[-1]), side="right") - 1
    is_water = np.array([residue_kind(name) == "water" for name in labels.names])
    tables, notes = [], []
    for index, (model, residues) in enumerate(zip(models, np.split(residue_of_atom, ends[:-1]), strict=True)):
        table, own_notes = _of_model(model, index, residues, is_water[residues])
        tables.append(table)
        notes += own_notes
    return Scatterers(*map(np.concatenate, zip(*tables, strict=True))), list(dict.fromkeys(notes))


def _of_model(
    model: AtomicModel, index: int, residues: np.ndarray, is_water: np.ndarray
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
        lack = "is mostly beads or a trace, which have no Q-score and no clashes"
    else:
        lack = _lack_of_b_factors(atoms.b_factors[weighed], model.positions_xyz[weighed], residues[weighed])
    if lack:
        notes.append(f"{model.name} {lack}; one B factor is fitted to the map.")
    # A ball of radius r has a variance of r²/5 along each axis, and B is 8π² times the variance.
    b_factors = (0 if lack else np.nan_to_num(atoms.b_factors)) + 8 * np.pi**2 * radii**2 / 5
    table = Scatterers(
        positions_xyz=model.positions_xyz,
        elements=np.where(is_bead, b"C", atoms.elements),
        names=atoms.names,
        occupancies=np.where(is_bead, model.masses / DA_PER_CARBON, occupancies),
        b_factors=b_factors,
        lacks_b=np.full(len(kept), bool(lack)),
        bead_radii=radii,
        masses=model.masses,
        has_altloc=atoms.has_altloc,
        residues=residues,
        models=np.full(len(kept), index),
    )
    return table.take(kept), notes


def _lack_of_b_factors(column: np.ndarray, positions_xyz: np.ndarray, residues: np.ndarray) -> str:
    """Why the B column does not hold B factors; empty if it does."""
    if not np.isfinite(column).all() or column.min() < 0 or column.max() <= 1:
        return "has no B factors"
    _, firsts = np.unique(residues, return_index=True)
    values, points_xyz = column[firsts], positions_xyz[firsts]
    if not PLDDT_CONFIDENT <= column.max() <= 100 or np.ptp(values) == 0:
        return ""
    burial = KDTree(points_xyz).query_ball_point(points_xyz, BURIAL_RADIUS, return_length=True)
    is_plddt = np.ptp(burial) > 0 and np.corrcoef(values, burial)[0, 1] > PLDDT_CORRELATION
    return "seems to have pLDDT in its B column" if is_plddt else ""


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


def count_clashes(atoms: Scatterers, labels: ResidueLabels) -> Clashes | None:
    """Overlaps of atoms that are more than three bonds apart; None if there is no atom to test.

    Metals are left out, since their bonds have no one length. So are atoms with no occupancy.
    """
    metals = [symbol for symbol in np.unique(atoms.elements) if gemmi.Element(symbol.decode()).is_metal]
    atoms = atoms.take(atoms.is_heavy_atom & ~np.isin(atoms.elements, metals) & (atoms.occupancies > 0))
    if not (count := len(atoms.masses)):
        return None
    symbols, kinds = np.unique(atoms.elements, return_inverse=True)
    elements = [gemmi.Element(symbol.decode()) for symbol in symbols]
    van_der_waals, covalent = np.array([(e.vdw_r, e.covalent_r) for e in elements])[kinds].T
    pairs = KDTree(atoms.positions_xyz).query_pairs(2 * van_der_waals.max() - OVERLAP, output_type="ndarray")
    alternatives = atoms.has_altloc[pairs].all(1) & (atoms.occupancies[pairs].sum(1) <= 1.01)
    distances = np.linalg.norm(atoms.positions_xyz[pairs[:, 0]] - atoms.positions_xyz[pairs[:, 1]], axis=1)
    chains = np.unique(labels.chains, return_inverse=True)[1][atoms.residues]

    close = pairs[distances < covalent[pairs].sum(1) + BOND_SLACK]
    bonds = close[_may_bond(atoms, labels, chains, close)]
    steps = sparse.coo_array((np.ones(len(bonds), bool), tuple(bonds.T)), (count, count)).tocsr()
    steps = steps + steps.T + sparse.eye_array(count, dtype=bool)
    within_three = steps @ steps @ steps

    polar = np.isin(atoms.elements, [b"N", b"O"])[pairs].all(1)
    overlaps = van_der_waals[pairs].sum(1) - distances - HYDROGEN_BOND * polar
    pairs = pairs[(overlaps >= OVERLAP) & ~alternatives]
    if len(pairs):
        pairs = pairs[~within_three[pairs[:, 0], pairs[:, 1]]]
    between_chains = np.count_nonzero(chains[pairs[:, 0]] != chains[pairs[:, 1]])
    return Clashes(len(pairs), int(between_chains), 1000 * len(pairs) / count)


def _may_bond(atoms: Scatterers, labels: ResidueLabels, chains: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Atoms at a bond's distance are bonded only where chemistry has bonds; elsewhere they clash badly."""

    def same(column: np.ndarray) -> np.ndarray:
        return column[pairs[:, 0]] == column[pairs[:, 1]]

    names, residues = atoms.names[pairs], atoms.residues[pairs]
    backbone = np.any([(names == bond).all(1) for bond in BACKBONE_BONDS], axis=0)
    backbone &= same(chains) & (residues[:, 1] == residues[:, 0] + 1)
    disulphide = (atoms.elements[pairs] == b"S").all(1)
    ligand = np.array([residue_kind(name) == "other" for name in labels.names])[residues].any(1)
    return same(atoms.residues) | disulphide | (same(atoms.models) & (backbone | ligand))
