"""A placement's model on its way through the refinement of atoms: what goes in, and what is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import gemmi
import numpy as np
from scipy.spatial import KDTree

from jaxfit.chemistry.completion import with_side_chains
from jaxfit.chemistry.monomers import Dictionary
from jaxfit.chemistry.residues import BACKBONE
from jaxfit.chemistry.restraints import bond_graph
from jaxfit.chemistry.topology import Backbones, Topology, topology_of
from jaxfit.chemistry.torsions import RAMA_CLASSES
from jaxfit.io.records import keep_residues
from jaxfit.keeping import kept_property
from jaxfit.models.atoms import AtomTable, atom_table
from jaxfit.models.body import residue_labels
from jaxfit.models.bridges import Bridge, Span, linked_atoms, spans_of
from jaxfit.models.covalent import CovalentLinks
from jaxfit.models.model import AtomicModel
from jaxfit.models.molecule import MAIN_CHAIN, Molecule, make_molecule
from jaxfit.models.placement import Placement, as_given
from jaxfit.models.shared_sites import shared_sites
from jaxfit.models.splicing import ABSENT, Spliced, spliced
from jaxfit.ops import vectors
from jaxfit.refine.atoms import scattering
from jaxfit.refine.parts import Part
from jaxfit.runtime import workers


@dataclass(frozen=True, eq=False)
class Draft:
    """The atoms that will be written of a placement, as bent. Arrays run over them."""

    placement: Placement
    model: AtomicModel
    sources: np.ndarray  # in the molecule, or ABSENT
    rebuilt: np.ndarray  # (residues,): whether each belongs to a loop that was built anew
    dictionary: Dictionary
    bridges: Sequence[Bridge]

    @staticmethod
    def of(
        placement: Placement, spliced: Spliced, dictionary: Dictionary, bridges: Sequence[Bridge] = ()
    ) -> "Draft":
        return Draft(placement, spliced.model, spliced.sources, spliced.rebuilt, dictionary, bridges)

    def completed(self) -> "Draft":
        """With whole side chains wherever the map shows the residue.

        One with a link stays as it is, since what it lacks may have left when the link formed.
        """
        is_tied = self.is_linked & ~np.isin(self.atoms.names, MAIN_CHAIN)
        chosen = self.is_seen[self.atoms.first_atoms] & (np.bincount(self.atoms.residue_index, is_tied) == 0)
        model, old = workers.call(with_side_chains, self.model, chosen)
        sources = np.append(self.sources, ABSENT)[old]
        return self if len(old) == len(self.sources) else replace(self, model=model, sources=sources)

    @kept_property
    def atoms(self) -> AtomTable:
        return atom_table(self.model.structure)

    @kept_property
    def carriers(self) -> np.ndarray:
        """Each atom's residue in the molecule. A new atom has that of the last old one before it.

        At the start of a chain, it has that of the first after it.
        """
        known, chains = np.flatnonzero(self.sources != ABSENT), self.atoms.chains
        after = np.searchsorted(known, np.arange(len(self.sources)), "right")
        before, after = known.take([after - 1, after], mode="clip")
        nearest = np.where(chains[before] == chains, before, after)
        return self.placement.molecule.atoms.residue_index[self.sources[nearest]]

    @kept_property
    def is_seen(self) -> np.ndarray:
        return self.placement.is_seen[self.carriers] | self.rebuilt[self.atoms.residue_index]

    @kept_property
    def is_linked(self) -> np.ndarray:
        return np.isin(self.sources, linked_atoms(self.placement.molecule, self.bridges))

    @kept_property
    def numbers(self) -> np.ndarray:
        """Those that the molecule's atoms have here, or ABSENT."""
        numbers = np.full(len(self.placement.molecule.atoms.names) + 1, ABSENT)
        numbers[self.sources] = np.arange(len(self.sources))
        return numbers[:-1]

    @kept_property
    def input_xyz(self) -> np.ndarray:
        """In the input's shape and frame. New atoms go back there with their carriers."""
        placement, is_new = self.placement, self.sources == ABSENT
        input_xyz, carriers = placement.molecule.atoms.positions_xyz[self.sources], self.carriers[is_new]
        offsets_xyz = self.model.positions_xyz[is_new] - placement.anchors_xyz[carriers]
        input_xyz[is_new] = np.einsum("pji,pj->pi", placement.rotations[carriers], offsets_xyz)
        input_xyz[is_new] += placement.molecule.anchors_xyz[carriers]
        return input_xyz

    @kept_property
    def topology(self) -> Topology:
        """With the input's links and cis peptides, and the bonds along the loops that were built."""
        joints = self.placement.molecule.joints
        pairs, lengths = self.numbers[joints.atoms], joints.lengths
        if self.rebuilt.any():
            bonds = make_molecule(self.model).backbone_bonds
            bonds = bonds[self.rebuilt[self.atoms.residue_index[bonds]].any(1)]
            pairs, lengths = np.vstack([pairs, bonds]), np.append(lengths, np.full(len(bonds), BACKBONE.c_n))
        rows = np.unique(pairs, axis=0, return_index=True)[1]
        rows = rows[(pairs[rows] != ABSENT).all(1)]
        unbent = replace(self.atoms, positions_xyz=self.input_xyz)
        return self._with_built_peptides(
            workers.call(topology_of, unbent, CovalentLinks(pairs[rows], lengths[rows]), self.dictionary)
        )

    def _with_built_peptides(self, topology: Topology) -> Topology:
        """Those of a rebuilt residue are cis or trans as they were built."""
        omegas, (atoms, classes) = topology.omegas, topology.backbones
        is_built = self.rebuilt[self.atoms.residue_index[omegas.atoms]].any(0)
        is_cis = np.cos(vectors.dihedrals(self.model.positions_xyz.T[:, omegas.atoms])) > 0
        ideals = np.where(is_built, np.pi * ~is_cis, omegas.ideals)
        trans, cis = map(RAMA_CLASSES.index, ("trans proline", "cis proline"))
        of_prolines = np.where(np.isin(atoms[2], omegas.atoms[3, ideals == 0]), cis, trans)
        backbones = Backbones(atoms, np.where(np.isin(classes, (trans, cis)), of_prolines, classes))
        return topology._replace(omegas=omegas._replace(ideals=ideals), backbones=backbones)

    def part(self, resolution: float) -> Part:
        atoms, mates = self.atoms, self.placement.mates
        masses = np.where(atoms.is_water & ~atoms.is_hydrogen, atoms.weights, self.model.masses)
        is_new = (self.sources == ABSENT) | self.rebuilt[atoms.residue_index]
        return Part(
            self.topology,
            self.model.positions_xyz,
            np.where(is_new[:, None], np.nan, self.input_xyz),
            masses * self.is_seen * scattering(atoms.elements, resolution),
            np.isin(atoms.elements, (b"N", b"O")),
            self.is_linked,
            ~atoms.is_bead,  # no table knows its bonds
            mates,
            np.ones((len(mates.rotations), len(masses)), bool),
        )

    def residues_with(self, chosen: np.ndarray | bool = True) -> np.ndarray:
        """Whether each of the molecule's residues has one of the chosen atoms, by default any."""
        return np.isin(
            np.arange(len(self.placement.is_seen)), self.carriers[chosen & (self.sources != ABSENT)]
        )

    def rebuilt_ranges(self) -> str:
        return residue_labels(self.model, self.atoms).ranges(self.rebuilt) if self.rebuilt.any() else ""

    def refined(
        self, positions_xyz: np.ndarray, b_factors: np.ndarray, sharers: np.ndarray | int
    ) -> AtomicModel:
        """The model with its heavy atoms so. Hydrogens that the input has follow those.

        An atom that is written once for several `sharers` gets the occupancy of all.
        """
        if self.atoms.is_hydrogen.any():
            hydrogens, frames = self._frames_of_hydrogens()
            positions_xyz, b_factors = positions_xyz.copy(), b_factors.copy()
            positions_xyz[hydrogens] = _carried(
                self.input_xyz[hydrogens], self.input_xyz[frames], positions_xyz[frames]
            )
            b_factors[hydrogens] = b_factors[frames[0]]
        structure, isotropic = self.model.structure.clone(), gemmi.SMat33f(0, 0, 0, 0, 0, 0)
        given = self.atoms.occupancies
        columns = b_factors.round(2).tolist(), np.maximum(given, np.minimum(given * sharers, 1)).tolist()
        for site, b_factor, occupancy in zip(structure[0].all(), *columns, strict=True):
            atom = site.atom
            atom.b_iso, atom.occ, atom.aniso = b_factor, occupancy, isotropic
        return replace(self.model, structure=structure, positions_xyz=positions_xyz)

    def _frames_of_hydrogens(self) -> tuple[np.ndarray, np.ndarray]:
        """The hydrogens; and (3, hydrogens): the parent, an atom bonded to it, and one bonded to either."""
        hydrogens, heavy = np.flatnonzero(self.atoms.is_hydrogen), np.flatnonzero(self.topology.is_heavy)
        apart_xyz = np.column_stack([self.input_xyz, 10.0 * self.atoms.residue_index])
        parents = heavy[KDTree(apart_xyz[heavy]).query(apart_xyz[hydrogens])[1]]
        graph = bond_graph(self.topology.bonds.atoms, len(apart_xyz))

        def partner(atoms: np.ndarray, but: np.ndarray) -> np.ndarray:
            """−1 if there is no other."""
            starts, partners = graph.indptr[atoms], np.append(graph.indices, [-1, -1])
            places = starts + (partners[starts] == but)
            return np.where((atoms >= 0) & (places < graph.indptr[atoms + 1]), partners[places], -1)

        seconds = partner(parents, parents)
        thirds = np.where((own := partner(parents, seconds)) >= 0, own, partner(seconds, parents))
        return hydrogens, np.where(thirds >= 0, [parents, seconds, thirds], parents)


def draft_as_given(molecule: Molecule, dictionary: Dictionary, kept: np.ndarray | None = None) -> Draft:
    """Of some of a molecule's residues, by default all, where the input has them."""
    kept = np.ones(len(molecule.masses), bool) if kept is None else kept
    return Draft.of(as_given(molecule), spliced(molecule, molecule.atoms.positions_xyz, kept, {}), dictionary)


def _carried(points_xyz: np.ndarray, old_xyz: np.ndarray, new_xyz: np.ndarray) -> np.ndarray:
    """Each point goes along with three others (3, points, 3). If those coincide, it is only shifted."""
    old_xyz, new_xyz = old_xyz.mT, new_xyz.mT
    (a_xyz, b_xyz), (new_a_xyz, new_b_xyz) = old_xyz[1:] - old_xyz[0], new_xyz[1:] - new_xyz[0]
    offsets_xyz = points_xyz.T - old_xyz[0]
    offsets = [vectors.dot(offsets_xyz, vectors.in_frame(0, a_xyz, b_xyz, axis)) for axis in np.eye(3)]
    turned_xyz = np.where(a_xyz.any(0), vectors.in_frame(0, new_a_xyz, new_b_xyz, offsets), offsets_xyz)
    return (new_xyz[0] + turned_xyz).T


def once_at_each_site(drafts: Sequence[Draft], parts: Sequence[Part]) -> list[Part]:
    """Ligands, ions and waters that several copies bring to one site, as on a symmetry axis, are there once.

    The first copy keeps such a residue. It does not move, and so stays on the axis.
    """
    copies, counted = [], []
    for draft in drafts:
        copies += draft.placement.untied()
        counted += [draft.residues_with()] * draft.placement.copies
    found, changed = iter(shared_sites(copies, counted)), []
    for draft, part in zip(drafts, parts, strict=True):
        mates = list(islice(found, draft.placement.copies))
        changed.append(
            part._replace(
                is_movable=part.is_movable & (mates[0].counts[draft.carriers] == 1),
                sharers=mates[0].counts[draft.carriers],
                is_present=np.array([mate.is_first[draft.carriers] for mate in mates]),
            )
        )
    return changed


def spans_between(drafts: Sequence[Draft], bridges: Sequence[Bridge]) -> list[Span]:
    """Those whose atoms are both there, with the numbers that they have in the drafts."""
    found = []
    for span in spans_of(bridges, [draft.placement for draft in drafts]):
        a, b = (drafts[own].numbers[atom] for own, atom in zip(span.placements, span.atoms, strict=True))
        if ABSENT not in (a, b):
            found.append(span._replace(atoms=(a, b)))
    return found


def only(model: AtomicModel, positions_xyz: np.ndarray, is_present: np.ndarray) -> AtomicModel:
    """The model at other positions, without the residues whose atoms are not present."""
    structure = model.structure
    if not is_present.all():
        keep_residues(structure := structure.clone(), is_present)
    return replace(
        model, structure=structure, positions_xyz=positions_xyz[is_present], masses=model.masses[is_present]
    )
