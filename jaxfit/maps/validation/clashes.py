"""Pairs of heavy atoms that overlap."""

import gemmi
import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from jaxfit.io.elements import residue_kind
from jaxfit.maps.validation.results import Clashes, ResidueLabels
from jaxfit.maps.validation.scatterers import Scatterers

OVERLAP = 0.4  # Å of the van der Waals radii, from which MolProbity too speaks of a clash
HYDROGEN_BOND = 0.5  # Å of further overlap allowed among N and O: the shortest such bonds are about 2.3 Å
BOND_SLACK = 0.4  # Å beyond the covalent radii, for models whose geometry is poor
BACKBONE_BONDS = ((b"C", b"N"), (b"O3'", b"P"), (b"O3*", b"P"))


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
