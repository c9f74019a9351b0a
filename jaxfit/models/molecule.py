"""A model as a set of rigid residues, with what is known of how they may move against each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from jaxfit.errors import InputError
from jaxfit.io.elements import is_monomer
from jaxfit.io.predictors import Origin
from jaxfit.keeping import kept, kept_property
from jaxfit.models.atoms import AtomTable, atom_table
from jaxfit.models.body import centres_of, residue_labels
from jaxfit.models.covalent import CovalentLinks, covalent_links
from jaxfit.models.domains import CONTACT, NUCLEIC_CONTACT, Domain, parent_of, split_chain
from jaxfit.models.model import AtomicModel
from jaxfit.models.selection import Residues
from jaxfit.runtime import workers

ANCHOR_NAMES = (b"CA", b"C4'", b"C4*", b"P")  # the first that a residue of a polymer has stands for it
BOND_ENDS = ((b"C", b"N"), (b"O3'", b"P"), (b"O3*", b"P"))  # from one residue to the next
LONGEST_BOND = 2.1  # Å; a disulphide is just shorter, and the atoms of a bond angle are further apart
LONGEST_STEP = {b"CA": 4.3, b"P": 8.0}  # Å between the neighbours of a trace
MAIN_CHAIN = (b"N", b"CA", b"C", b"O", b"OXT")
PHOSPHATE = (b"P", b"OP1", b"OP2", b"O1P", b"O2P")
MOST_COPIES = 1000

_Table = TypeVar("_Table")


class Points(NamedTuple):
    """Points that ride on residues."""

    residues: np.ndarray
    offsets_xyz: np.ndarray  # from the residue's anchor, in the input's orientation
    masses: np.ndarray

    def take(self, chosen: np.ndarray) -> "Points":
        return Points(*(field[chosen] for field in self))


@dataclass(frozen=True, eq=False)
class Molecule:
    """Arrays have one entry for each residue, ligand and water, unless they say otherwise."""

    model: AtomicModel  # loose residues have their masses too
    atoms: AtomTable
    labels: Residues  # whose centres are the anchors, in the input's frame
    chain_index: np.ndarray
    is_polymer: np.ndarray
    anchor_atoms: np.ndarray
    backbone_bonds: np.ndarray  # (bonds, 2): the atoms that join each residue of a polymer to the next
    loose: np.ndarray  # whether a prediction is too unsure of each to search with it
    copies: int | None = None  # None for as many as the map shows
    is_rigid: bool = False  # whether it is one body, with its ligands
    pae: np.ndarray | None = None  # (residues, residues): in Å, and NaN for a residue that the file lacks
    domains: tuple[np.ndarray, ...] | None = None  # the residues of each, if the user chose them
    confidence: str = ""  # what the B column was found to hold: one of `confidence.Scale`
    origin: Origin | None = None  # if it is one sample of several, or is joined from fragments
    cut_chains: frozenset[str] = frozenset()  # of which the user chose only a part, so that no end is added

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def anchors_xyz(self) -> np.ndarray:
        return self.labels.centres_xyz

    @cached_property
    def masses(self) -> np.ndarray:
        return np.bincount(self.atoms.residue_index, self.model.masses)

    @cached_property
    def is_core(self) -> np.ndarray:
        """Whether a residue is one of those that are split into domains, and searched with."""
        shaping = (self.masses > 0) & ~self.loose
        return (
            shaping if self.is_rigid or not (shaping & self.is_polymer).any() else shaping & self.is_polymer
        )

    @cached_property
    def is_passenger(self) -> np.ndarray:
        """Whether a residue is a ligand, an ion or a water that rides on the core."""
        return ~self.is_polymer & ~self.is_core

    @cached_property
    def is_main_chain(self) -> np.ndarray:
        """For each atom."""
        return np.isin(self.atoms.names, MAIN_CHAIN + PHOSPHATE + ANCHOR_NAMES)

    @cached_property
    def is_sugar(self) -> np.ndarray:
        """For each atom, whether it is named as those of a nucleotide's sugar are."""
        return np.strings.endswith(self.atoms.names, b"'") | np.strings.endswith(self.atoms.names, b"*")

    @cached_property
    def all_atoms(self) -> Points:
        residues = self.atoms.residue_index
        offsets_xyz = self.atoms.positions_xyz - self.anchors_xyz[residues]
        return Points(residues, offsets_xyz, self.model.masses)

    @cached_property
    def heavy_atoms(self) -> Points:
        return self.all_atoms.take(self.all_atoms.masses > 0)

    @cached_property
    def beads(self) -> Points:
        """Main chain and side chain, or phosphate, sugar and base; the atoms of a ligand one by one."""
        names, (residues, offsets_xyz, masses) = self.atoms.names, self.all_atoms
        part = np.select([np.isin(names, MAIN_CHAIN + PHOSPHATE), self.is_sugar], [0, 1], 2)
        part = np.where(self.is_polymer[residues], part, np.arange(len(names)))
        names_of_beads = (residues * len(names) + part)[masses > 0]
        _, first, bead = np.unique(names_of_beads, return_index=True, return_inverse=True)
        residues, offsets_xyz, masses = self.heavy_atoms
        return Points(residues[first], centres_of(bead, offsets_xyz, masses), np.bincount(bead, masses))

    def points(self, *, fine: bool) -> Points:
        return self.heavy_atoms if fine else self.beads

    @cached_property
    def is_nucleotide(self) -> np.ndarray:
        return self.is_polymer & (self.atoms.names[self.anchor_atoms] != b"CA")

    @cached_property
    def covalent(self) -> CovalentLinks:
        """The bonds between residues that are not along a chain, such as disulfides and metal sites."""
        return covalent_links(self.model.structure, self.atoms, self.is_polymer, self.backbone_bonds)

    @cached_property
    def joints(self) -> CovalentLinks:
        """All bonds between residues, along a chain or otherwise."""
        lengths = np.linalg.norm(np.subtract(*self.atoms.positions_xyz[self.backbone_bonds.T]), axis=1)
        return CovalentLinks(
            *map(np.concatenate, zip((self.backbone_bonds, lengths), self.covalent, strict=True))
        )

    @cached_property
    def bonds(self) -> np.ndarray:
        """(bonds, 2): the residues that are bonded. Waters hold nothing."""
        atoms = self.joints.atoms[~self.atoms.is_water[self.joints.atoms].any(1)]
        return np.unique(self.atoms.residue_index[atoms], axis=0)

    @cached_property
    def ligands(self) -> list[np.ndarray]:
        """The residues of each thing with mass that is no polymer, such as an ion or a tree of sugars."""
        is_ligand = ~self.is_polymer & (self.masses > 0)
        within = self.bonds[is_ligand[self.bonds].all(1)]
        graph = coo_array((np.ones(len(within)), tuple(within.T)), (len(is_ligand),) * 2)
        groups = connected_components(graph, directed=False)[1]
        return [np.flatnonzero(groups == group) for group in np.unique(groups[is_ligand])]

    def partners(self, residues: np.ndarray | int) -> np.ndarray:
        """For each bond that leaves some residues, the residue that it leads to."""
        is_own = np.isin(self.bonds, residues)
        return self.bonds[~is_own & is_own[:, ::-1]]

    @cached_property
    def chains(self) -> list[np.ndarray]:
        """The core of each chain that has one."""
        core = np.flatnonzero(self.is_core)
        return np.split(core, np.flatnonzero(np.diff(self.chain_index[core])) + 1)

    @kept_property
    def tree(self) -> Domain:
        """All of the core: first by chain and then by domain, or else by the user's domains."""
        if self.is_rigid:
            return Domain(np.flatnonzero(self.is_core))
        if self.domains is None:
            return parent_of([self._split(chain) for chain in self.chains])
        core = np.flatnonzero(self.is_core)
        named = [np.intersect1d(domain, core) for domain in self.domains]
        if not all(map(len, named)):
            raise InputError(f"a domain of {self.name} has only loose residues; leave it out of --domains")
        leaders = self._nearest_of(np.sort(np.concatenate(named)))[core]
        return parent_of([Domain(core[np.isin(leaders, residues)]) for residues in named])

    def _split(self, chain: np.ndarray) -> Domain:
        contact = NUCLEIC_CONTACT if self.is_nucleotide[chain].mean() > 0.5 else CONTACT
        return workers.call(split_chain, chain, self.anchors_xyz, self.pae, contact)

    @cached_property
    def leaders(self) -> np.ndarray:
        """The residue of the core that each goes with."""
        return self._nearest_of(np.flatnonzero(self.is_core))

    def _nearest_of(self, chosen: np.ndarray) -> np.ndarray:
        """The nearest along the chain; for a free ligand, or for the whole of a chain with none, in space.

        A ligand that is bonded to a polymer goes with the residue that carries it.
        """
        distances, nearest = KDTree(self.anchors_xyz[chosen]).query(self.anchors_xyz)
        place = (np.arange(len(self.masses)) + 2 * len(self.masses) * self.chain_index)[:, None]
        leaders = np.where(self.is_polymer, chosen[KDTree(place[chosen]).query(place)[1]], chosen[nearest])
        for chain in np.setdiff1d(self.chain_index[self.is_polymer], self.chain_index[chosen]):
            own = np.flatnonzero(self.is_polymer & (self.chain_index == chain))
            leaders[own] = chosen[nearest[own[distances[own].argmin()]]]
        for ligand in self.ligands:
            if len(carriers := self.partners(ligand)) and not np.isin(ligand, chosen).any():
                leaders[ligand] = leaders[carriers[0]]
        return leaders

    def atoms_named(self, name: bytes) -> np.ndarray:
        """In each residue the first atom of that name, or −1."""
        return _atoms_named(self.atoms, name)

    def residue_at(self, input_xyz: Sequence[float]) -> int:
        """The residue whose anchor lies nearest to a point of the input."""
        return int(((self.anchors_xyz - input_xyz) ** 2).sum(1).argmin())

    def members(self, domain: Domain) -> np.ndarray:
        """Whether each residue moves with a domain."""
        return np.isin(self.leaders, domain.residues)


def per_molecule(make: Callable[[Molecule], _Table]) -> Callable[[Molecule], _Table]:
    """Keep a function's result for as long as the molecule lives."""
    return wraps(make)(lambda molecule: kept(molecule, make, lambda: make(molecule)))


def make_molecule(model: AtomicModel) -> Molecule:
    """With no loose residues, and nothing said of its copies or domains: `replace` adds those."""
    structure = model.structure
    atoms = atom_table(structure)
    firsts = atoms.first_atoms
    chain_sizes = [chain.count_atom_sites() for chain in structure[0]]
    chain_index = np.repeat(np.arange(len(chain_sizes)), chain_sizes)[firsts]

    anchor_atoms, has_anchor = firsts, np.zeros(len(firsts), bool)
    for name in reversed(ANCHOR_NAMES):
        found = _atoms_named(atoms, name)
        found[atoms.elements[found] == b"Ca"] = -1  # calcium
        anchor_atoms, has_anchor = np.where(found >= 0, found, anchor_atoms), has_anchor | (found >= 0)
    polymers = [n for n in set(atoms.residue_names) if is_monomer(n.decode())]
    is_polymer = np.isin(atoms.residue_names[firsts], polymers)
    bonds = _backbone_bonds(atoms, chain_index, is_polymer | (np.bincount(atoms.residue_index) == 1))
    is_polymer[atoms.residue_index[bonds]] = True  # such as a modified residue that no table knows
    labels = residue_labels(model, atoms)._replace(centres_xyz=atoms.positions_xyz[anchor_atoms])
    loose = np.zeros(len(firsts), bool)
    return Molecule(model, atoms, labels, chain_index, is_polymer & has_anchor, anchor_atoms, bonds, loose)


def _atoms_named(atoms: AtomTable, name: bytes) -> np.ndarray:
    """In each residue the first atom of that name, or −1."""
    found, named = np.full(atoms.residue_index[-1] + 1, -1), np.flatnonzero(atoms.names == name)[::-1]
    found[atoms.residue_index[named]] = named
    return found


def _backbone_bonds(atoms: AtomTable, chain_index: np.ndarray, may_be_traced: np.ndarray) -> np.ndarray:
    """The bond from each residue to the next, or in a trace the step, wherever the input has one."""
    kinds = [(*ends, LONGEST_BOND) for ends in BOND_ENDS]
    kinds += [(name, name, longest) for name, longest in LONGEST_STEP.items()]
    bonds = np.full((len(chain_index) - 1, 2), -1)
    for first, second, longest in reversed(kinds):
        ends = np.column_stack([_atoms_named(atoms, first)[:-1], _atoms_named(atoms, second)[1:]])
        lengths = np.linalg.norm(np.subtract(*atoms.positions_xyz[ends.T]), axis=1)
        bonded = (ends >= 0).all(1) & (lengths < longest) & (np.diff(chain_index) == 0)
        bonded &= (first != second) | (may_be_traced[:-1] & may_be_traced[1:])  # two lipids are no trace
        bonds[bonded] = ends[bonded]
    return bonds[bonds[:, 0] >= 0]
