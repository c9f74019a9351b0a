"""All that refinement and validation need to know of a model's chemistry, as tables of atom numbers.

Atoms are numbered as in `structure[0].all()`, and riding hydrogens follow them. Hydrogens that the model has
itself are in no table.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxfit.chemistry.conformers import Conformers, conformers_of
from jaxfit.chemistry.contacts import Spheres, spheres_of
from jaxfit.chemistry.hydrogens import AtomFacts, Hydrogens, hydrogens_of
from jaxfit.chemistry.monomers import Dictionary, read_dictionary
from jaxfit.chemistry.residues import ATOM_COUNTS, CHI_CORNERS, CHI_COUNTS, MOST_CHIS, PROLINE
from jaxfit.chemistry.restraints import (
    Links,
    Matched,
    Measurer,
    Restraints,
    bond_graph,
    coexist,
    concatenated,
    match_links,
    match_residues,
    sort_links,
    tabulated,
)
from jaxfit.chemistry.torsions import rama_classes
from jaxfit.models.atoms import AtomTable
from jaxfit.models.covalent import CovalentLinks
from jaxfit.models.molecule import LONGEST_BOND
from jaxfit.ops.vectors import dihedrals, distances

OMEGA_SIGMA = np.radians(5.0)
# A peptide is cis within these of 0°. One in twenty before proline is, but only one in 3,000 of the others.
CIS, CIS_PROLINE = np.radians([45.0, 90.0])
CIS_SPAN = 3.35  # Å between its Cα atoms at most. A prediction's false ones have a wide angle at N, and 3.7 Å


class Backbones(NamedTuple):
    """The amino acids that have both φ and ψ."""

    atoms: np.ndarray  # (5, rows): the previous C, then N, Cα and C, and the next N
    classes: np.ndarray  # places in `RAMA_CLASSES`


class SideChains(NamedTuple):
    """The conformers of standard amino acids that have N, Cα and C."""

    kinds: np.ndarray
    atoms: np.ndarray  # (14, rows): by slot; −1 where there is none
    chi_atoms: np.ndarray  # (corners, χ, rows); 0 for a χ that the kind lacks, and in rows without `has_chis`
    has_chis: np.ndarray  # whether the kind has any χ, and all their atoms are there
    is_free: np.ndarray  # whether it could take another rotamer: it is whole, and has no altloc


class Topology(NamedTuple):
    residues: np.ndarray  # (atoms,)
    is_heavy: np.ndarray  # (atoms,)
    hydrogen_counts: np.ndarray  # (atoms,): also of those that do not ride
    bonds: Restraints  # with all links, and the steps of a trace
    angles: Restraints
    volumes: Restraints  # of chiral centres and planes
    omegas: Restraints  # Cα, C, N, Cα: 0 where the model has a cis peptide, and otherwise π
    peptides: np.ndarray  # (6, omegas): Cα, C, O, N, Cα and a proline's Cδ; −1 where there is none
    backbones: Backbones
    side_chains: SideChains
    hydrogens: Hydrogens
    spheres: Spheres
    unknown: tuple[str, ...]  # the names of residues that no dictionary describes, and so keep their geometry

    @property
    def atom_count(self) -> int:
        return len(self.residues)


def topology_of(atoms: AtomTable, joints: CovalentLinks, dictionary: Dictionary | None = None) -> Topology:
    """The topology of a model that is not yet bent: cis peptides and unknown ligands are taken as they are.

    Args:
        atoms: Of any residues, whole or not.
        joints: All bonds between residues, those along the chain too, as `Molecule.joints` has them.
        dictionary: By default the package's table, and the library that CLIBD_MON names.
    """
    conformers, count = conformers_of(atoms), len(atoms.names)
    residues = match_residues(conformers, atoms, dictionary or read_dictionary())
    joins = sort_links(conformers, atoms, joints)
    bonds, angles, volumes = tabulated(conformers, [*residues, *match_links(conformers, joins)])
    facts, is_heavy = _atom_facts(conformers, residues, count), conformers.atom_codes >= 0

    measurer = Measurer(atoms, joins)
    own_bonds = measurer.bonds(is_heavy, facts.partners > 0)
    covalent = own_bonds.atoms[:, : len(own_bonds.ideals) - joins.steps.shape[1]]
    graph = bond_graph(np.hstack([bonds.atoms, covalent]), count)
    own_angles = measurer.angles(graph, angles.atoms, facts.is_flat)
    own_volumes = measurer.volumes(graph, covalent, np.unique(own_angles.atoms[1]), atoms.names == b"CA")
    is_unknown = (facts.partners == 0) & (np.bincount(atoms.residue_index, is_heavy) > 1)[atoms.residue_index]

    hydrogens = hydrogens_of(facts, atoms.elements, graph)
    omegas, peptides, backbones = _main_chain(conformers, atoms, joins)
    return Topology(
        residues=atoms.residue_index,
        is_heavy=is_heavy,
        hydrogen_counts=facts.hydrogens,
        bonds=concatenated([bonds, own_bonds]),
        angles=concatenated([angles, own_angles]),
        volumes=concatenated([volumes, own_volumes]),
        omegas=omegas,
        peptides=peptides,
        backbones=backbones,
        side_chains=_side_chains(conformers),
        hydrogens=hydrogens,
        spheres=spheres_of(atoms, facts, hydrogens, graph, joins.steps, measurer.is_metal),
        unknown=tuple(
            name.decode() for name in np.unique(atoms.residue_names[is_unknown & is_heavy & ~atoms.is_bead])
        ),
    )


def _atom_facts(conformers: Conformers, residues: Sequence[Matched], count: int) -> AtomFacts:
    facts = AtomFacts(*(np.zeros(count + 1, kind) for kind in (int, int, float, bool, bool)))
    for monomer, own in residues:
        found = conformers.named(own[0], list(monomer.atoms))  # a missing atom writes to the spare last place
        for field, values in zip(facts, list(zip(*monomer.atoms.values(), strict=True))[1:], strict=False):
            field[found] = np.array(values)[:, None]
    return AtomFacts(*(field[:-1] for field in facts))


def _main_chain(
    conformers: Conformers, atoms: AtomTable, links: Links
) -> tuple[Restraints, np.ndarray, Backbones]:
    before, after = links.tabulated["peptide"]
    peptides = np.vstack(
        [conformers.named(before, ["CA", "C", "O"]), conformers.named(after, ["N", "CA", "CD"])]
    )
    is_whole = (peptides[[0, 1, 3, 4]] >= 0).all(0)
    before, after, peptides = before[is_whole], after[is_whole], peptides[:, is_whole]
    to_proline = conformers.kinds[after] == PROLINE
    peptides[5, ~to_proline] = -1
    corners = peptides[[0, 1, 3, 4]]
    corners_xyz = atoms.positions_xyz.T[:, corners]
    is_cis = abs(dihedrals(corners_xyz)) < np.where(to_proline, CIS_PROLINE, CIS)
    is_cis &= distances(corners_xyz[:, ::3]) < CIS_SPAN
    is_cis &= distances(corners_xyz[:, 1:3]) < LONGEST_BOND  # the torsion of a torn joint says nothing
    omegas = Restraints(
        corners, np.pi * ~is_cis, np.full(len(before), OMEGA_SIGMA), np.ones(len(before), bool)
    )

    leading = np.full(len(conformers.residues), -1)  # the peptide that leads to each conformer
    leading[after] = np.arange(len(after))
    second = np.flatnonzero((leading[before] >= 0) & (conformers.kinds[before] >= 0))
    first = leading[before[second]]
    five = np.vstack([corners[1:, first], corners[1:3, second]])
    classes = rama_classes(conformers.kinds[before[second]], conformers.kinds[after[second]], is_cis[first])
    rows = _distinct(five)
    rows = rows[coexist(atoms.altlocs[five[:, rows]])]
    distinct = _distinct(corners)
    return omegas.take(distinct), peptides[:, distinct], Backbones(five[:, rows], classes[rows])


def _distinct(corners: np.ndarray) -> np.ndarray:
    """The first of each set of equal columns, which conformers that share their main chain give."""
    order = np.lexsort(corners)
    return order[np.diff(corners[:, order], axis=1, prepend=-1).any(0)]


def _side_chains(conformers: Conformers) -> SideChains:
    chosen, atoms = conformers.amino_acids()
    kinds = conformers.kinds[chosen]
    is_chi = np.arange(MOST_CHIS)[:, None] < CHI_COUNTS[kinds]
    chi_atoms = np.where(is_chi, atoms[CHI_CORNERS], 0)
    has_chis = is_chi[0] & (chi_atoms >= 0).all((0, 1))
    is_whole = (atoms[4:] >= 0).sum(0) == ATOM_COUNTS[kinds] - 4
    is_free = has_chis & is_whole & (conformers.altlocs[chosen] == 0)
    return SideChains(kinds, atoms, chi_atoms * has_chis, has_chis, is_free)


def join_topologies(parts: Sequence[Topology]) -> Topology:
    """Of several models, whose atoms follow one another. The hydrogens of all come after the last atom."""
    firsts = np.cumsum([0, *(part.atom_count for part in parts)])
    first_residues = np.cumsum([0, *(part.residues[-1] + 1 for part in parts)])

    def renumbered(part: Topology, first: int, first_residue: int) -> Topology:
        def shifted(atoms: np.ndarray) -> np.ndarray:
            return np.where(atoms >= 0, atoms + first, -1)

        tables = {
            name: table._replace(atoms=shifted(table.atoms))
            for name, table in part._asdict().items()
            if hasattr(table, "atoms")
        }
        chis = part.side_chains.chi_atoms
        tables["side_chains"] = tables["side_chains"]._replace(chi_atoms=chis + first * chis.any(0))
        spheres = part.spheres._replace(parents=part.spheres.parents + first)
        return part._replace(
            residues=part.residues + first_residue, peptides=shifted(part.peptides), spheres=spheres, **tables
        )

    def joined(fields: Sequence[Any]) -> Any:
        if isinstance(fields[0], np.ndarray):
            return np.concatenate(fields, axis=-1)
        if sparse.issparse(fields[0]):
            return sparse.block_diag(fields, format="csr")
        if type(fields[0]) is tuple:
            return tuple(sorted({name for names in fields for name in names}))
        return type(fields[0])(*map(joined, zip(*fields, strict=True)))

    whole = joined(list(map(renumbered, parts, firsts, first_residues)))
    spheres, order = whole.spheres, np.argsort(whole.spheres.rides, kind="stable")
    return whole._replace(
        spheres=Spheres._make([*(field[order] for field in spheres[:-1]), spheres.nearness])
    )
