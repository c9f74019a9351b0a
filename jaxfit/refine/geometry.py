"""Give a bent model the bonds, angles, planes and hands of its input again, and part atoms that clash.

Bending moves residues as rigid pieces, so the joints between them end a little strained. Here the move frees
every atom, and a term ties it to where the bending left it. The map plays no part.

All restraints are measured in the input, so no dictionary is needed, and ligands, nucleic acids and Cα traces
are served alike. Stiffnesses are per Å², or per Å⁶ for volumes, and relative to the tie of a main-chain atom.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import sparse
from scipy.spatial import KDTree

from jaxfit.models.molecule import LONGEST_BOND, Molecule, per_molecule
from jaxfit.models.placement import Placement
from jaxfit.ops.arrays import AnyArray
from jaxfit.refine.moves import Table
from jaxfit.refine.optimise import Term, lbfgs, minimise
from jaxfit.refine.restraints import LEAST_ROWS, Distances, columns, cross, joined, square, starts_of
from jaxfit.runtime import devices
from jaxfit.runtime.devices import same_on_all_hosts

BOND, ANGLE, VOLUME = 200.0, 120.0, 10.0  # so an atom 1 Å from its place stretches a bond by 0.005 Å
TORN = 6.0  # Å between the atoms of one restraint
FLAT_VOLUME = 0.8  # Å³: that of a torsion about 20° from planar, which a peptide's ω is within
SIDE_CHAIN_TIE = 0.1  # of the main chain's, since the map did not choose the rotamer
HYDROGEN_TIE = 0.001  # it only rides
CLASH, ANCHOR_CLASH, HYDROGEN_BOND = 10.0, 40.0, 1.0
CLOSEST_ATOMS, CLOSEST_POLAR, CLOSEST_ANCHORS = 3.2, 2.6, 3.9  # Å; a little above where a clash is counted
LONGEST_HYDROGEN_BOND = 3.5  # Å
LONGEST_ANGLE = 2.65  # Å; atoms that are closer may be within two bonds of each other
SKIN = 0.6  # Å by which atoms may approach each other in one pass, and still be watched
PASSES, STEPS = 3, 50  # the pairs that may clash are listed anew for each pass
TOLERANCE = 1e-3  # for each atom
NEAR_FIXED = 8.0  # Å; no atom moves so far

OfAtoms = TypeVar("OfAtoms", Distances, "Volumes")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FreeAtoms:
    """The move in which every atom is a frame of its own."""

    positions_xyz: Table  # (3, atoms)
    scales: Table  # (atoms,): Å for a step of 1; 0 for an atom that does not move

    def at(self, atoms: Table, offsets_xyz: Table | None = None) -> Array:
        """An atom has no orientation, and so carries no other points."""
        return columns(self.positions_xyz, atoms)

    def no_step(self) -> Array:
        return jnp.zeros_like(self.positions_xyz)

    def moved(self, step: Array) -> "FreeAtoms":
        return replace(self, positions_xyz=self.positions_xyz + self.scales * step)


class Ties(NamedTuple):
    homes_xyz: Table  # (3, atoms)
    stiffnesses: Table

    def __call__(self, atoms: FreeAtoms) -> Array:
        return jnp.vdot(self.stiffnesses, square(jnp.subtract(atoms.positions_xyz, self.homes_xyz))) / 2


class Volumes(NamedTuple):
    """They have a sign, so they keep both a centre's hand and a plane's flatness."""

    frames: Table  # (4, sets): the atoms
    volumes: Table
    stiffnesses: Table

    def __call__(self, atoms: FreeAtoms) -> Array:
        return jnp.vdot(self.stiffnesses, (signed_volumes(atoms.at(self.frames)) - self.volumes) ** 2) / 2


class Restraints(NamedTuple):
    distances: Distances  # bonds, and the ends of bond angles
    volumes: Volumes


class _Atoms(NamedTuple):
    """Of all copies, and then of the fixed model."""

    homes_xyz: np.ndarray  # (3, atoms)
    ties: np.ndarray  # 0 for an atom that does not move
    is_solid: np.ndarray
    is_anchor: np.ndarray
    is_polar: np.ndarray
    is_attached: np.ndarray  # whether it may be bonded across the chain, as a ligand or a sulphur may
    input_xyz: np.ndarray  # (3, atoms)
    residues: np.ndarray
    owners: np.ndarray


def regularise(
    copies: Sequence[Placement], kept: Sequence[np.ndarray], fixed_xyz: np.ndarray
) -> list[np.ndarray]:
    """The positions of each copy's atoms. Residues that are not `kept` play no part."""
    counted = [chosen[copy.molecule.atoms.residue_index] for copy, chosen in zip(copies, kept, strict=True)]
    firsts = starts_of(counted)
    tables = [_atoms_of(copy, counted[owner], owner) for owner, copy in enumerate(copies)]
    if len(fixed_xyz):
        built = KDTree(np.concatenate([table.homes_xyz.T for table in tables]))
        fixed_xyz = fixed_xyz[built.query(fixed_xyz)[0] < NEAR_FIXED]
    tables.append(_fixed_atoms(fixed_xyz))
    atoms = _Atoms(*(np.concatenate(column, axis=-1) for column in zip(*tables, strict=True)))
    restraints = joined(
        [
            _restraints_among(copy.molecule, counted[n], tables[n].homes_xyz.T, firsts[n])
            for n, copy in enumerate(copies)
        ]
    )

    positions_xyz, count = atoms.homes_xyz, len(atoms.ties)
    ties = joined([Ties(atoms.homes_xyz, atoms.ties)])
    for _ in range(PASSES):
        start = joined([FreeAtoms(positions_xyz, (atoms.ties > 0) / BOND**0.5)])
        terms = ties, *restraints, joined([_contacts(atoms, positions_xyz)], at_least=max(count, LEAST_ROWS))
        with jax.enable_x64(False):
            found_xyz = devices.jitted(_minimise)(terms, start, np.float32(TOLERANCE * count))
        positions_xyz = same_on_all_hosts(found_xyz)[:, :count]
    return np.split(positions_xyz.T.astype(float), firsts[1:])[:-1]


def _atoms_of(copy: Placement, counted: np.ndarray, owner: int) -> _Atoms:
    molecule, atoms = copy.molecule, copy.molecule.atoms
    return _Atoms(
        homes_xyz=copy.place(molecule.all_atoms).T,
        ties=np.select([molecule.is_main_chain, atoms.is_hydrogen], [1.0, HYDROGEN_TIE], SIDE_CHAIN_TIE),
        is_solid=counted & (molecule.all_atoms.masses > 0),
        is_anchor=np.isin(np.arange(len(counted)), molecule.anchor_atoms[molecule.is_polymer]),
        is_polar=atoms.elements != b"C",
        is_attached=~molecule.is_polymer[atoms.residue_index] | (atoms.elements == b"S"),
        input_xyz=atoms.positions_xyz.T,
        residues=atoms.residue_index,
        owners=np.full(len(counted), owner),
    )


def _fixed_atoms(positions_xyz: np.ndarray) -> _Atoms:
    """As one residue, within which nothing clashes."""
    zeros, no = np.zeros(len(positions_xyz), int), np.zeros(len(positions_xyz), bool)
    return _Atoms(positions_xyz.T, zeros, ~no, no, no, no, positions_xyz.T, zeros, zeros - 1)


def _contacts(atoms: _Atoms, positions_xyz: np.ndarray) -> Distances:
    """The pairs that are about to clash, and the input's hydrogen bonds that still hold."""
    solid = np.flatnonzero(atoms.is_solid)
    anchors = solid[atoms.is_anchor[solid]]

    def within(chosen: np.ndarray, length: float) -> np.ndarray:
        tree = KDTree(positions_xyz.T[chosen], balanced_tree=False)
        return chosen[tree.query_pairs(length + SKIN, output_type="ndarray").T]

    pairs, of_anchors = within(solid, LONGEST_HYDROGEN_BOND), within(anchors, CLOSEST_ANCHORS)
    is_apart = np.not_equal(*atoms.residues[pairs]) | np.not_equal(*atoms.owners[pairs])
    pairs = np.hstack([pairs.compress(is_apart & ~np.logical_and(*atoms.is_anchor[pairs]), 1), of_anchors])
    apart = np.where(np.equal(*atoms.owners[pairs]), abs(np.subtract(*atoms.residues[pairs])), np.inf)
    before, now = (
        np.sqrt(square(x.take(pairs[0], 1) - x.take(pairs[1], 1))) for x in (atoms.input_xyz, positions_xyz)
    )
    before = np.where(apart < np.inf, before, np.inf)

    are_anchors, are_polar = atoms.is_anchor[pairs].all(0), atoms.is_polar[pairs].all(0)
    lengths = np.select([are_anchors, are_polar], [CLOSEST_ANCHORS, CLOSEST_POLAR], CLOSEST_ATOMS)
    is_held = are_polar & (before < LONGEST_HYDROGEN_BOND) & (apart > 1)
    is_joined = (apart == 1) | atoms.is_attached[pairs].any(0)  # these may stay as close as they were
    lengths = np.select([is_held, is_joined], [before, np.minimum(before, lengths)], lengths)
    watched = (now < lengths + SKIN) & ~(is_joined & (before < LONGEST_ANGLE) & ~is_held)
    table = Distances(pairs, lengths, np.where(are_anchors, ANCHOR_CLASH, CLASH), HYDROGEN_BOND * is_held)
    return jax.tree.map(lambda field: field[..., watched], table)


def _minimise(terms: Sequence[Term[FreeAtoms]], start: FreeAtoms, tolerance: Array) -> Table:
    return minimise(
        terms, start, optimiser=lbfgs(), steps=STEPS, tolerance=tolerance
    ).parameters.positions_xyz


def _restraints_among(
    molecule: Molecule, counted: np.ndarray, positions_xyz: np.ndarray, first: int
) -> Restraints:
    """Those whose atoms all count and are not torn apart, with the atoms numbered from `first`.

    A bond along the chain always holds. A disulphide or a ligand's bond across a hinge may not.
    """

    def holding(table: OfAtoms) -> OfAtoms:
        residues, corners_xyz = molecule.atoms.residue_index[table.frames], positions_xyz[table.frames]
        is_along_chain = (np.ptp(residues, axis=0) <= 1) & molecule.is_polymer[residues].all(0)
        is_torn = ~is_along_chain & (np.linalg.norm(corners_xyz - corners_xyz[0], axis=2).max(0) > TORN)
        holds = counted[table.frames].all(0) & ~is_torn
        return jax.tree.map(lambda field: field[..., holds], table._replace(frames=first + table.frames))

    distances, volumes = restraints_of(molecule)
    return Restraints(holding(distances), holding(volumes))


def signed_volumes(corners_xyz: AnyArray) -> AnyArray:
    """Of the boxes that the edges from each first corner span. The corners have the shape (3, 4, sets)."""
    a, b, c = (corners_xyz[:, corner] - corners_xyz[:, 0] for corner in (1, 2, 3))
    x, y, z = a * cross(b, c)
    return x + y + z


@per_molecule
def restraints_of(molecule: Molecule) -> Restraints:
    positions_xyz, bonded = molecule.atoms.positions_xyz.T, _bond_graph(molecule)
    bonds = np.array(sparse.triu(bonded, 1).nonzero())
    angles = np.array(sparse.triu((bonded @ bonded) > bonded, 1).nonzero())
    angles = angles[:, ~np.isin(angles, molecule.anchor_atoms).all(0)]  # a trace bends at its atoms
    pairs = np.concatenate([bonds, angles], axis=1)
    lengths = np.linalg.norm(positions_xyz[:, pairs[0]] - positions_xyz[:, pairs[1]], axis=0)
    weights = np.repeat([BOND, ANGLE], [bonds.shape[1], angles.shape[1]])

    # The partners of atom a are partners[starts[a] : starts[a] + degrees[a]].
    degrees, starts, partners = np.diff(bonded.indptr), bonded.indptr[:-1], bonded.indices
    centres = np.flatnonzero(degrees >= 3)
    stars = np.stack([centres, *(partners[starts[centres] + n] for n in range(3))])
    middles = bonds[:, (degrees[bonds] >= 2).all(0)]
    # A torsion ends at the first partner of each middle atom, or at the second if that is the other middle.
    ends = partners[starts[middles] + (partners[starts[middles]] == middles[::-1])]
    torsions = np.stack([ends[0], *middles, ends[1]])
    is_flat = abs(signed_volumes(positions_xyz[:, torsions])) < FLAT_VOLUME
    is_free = np.isin(middles, molecule.anchor_atoms).any(0)  # φ and ψ, which may be flat by chance
    sets = np.concatenate([stars, torsions[:, is_flat & ~is_free]], axis=1)
    return Restraints(
        Distances(pairs, lengths, weights, weights),
        Volumes(sets, signed_volumes(positions_xyz[:, sets]), np.full(sets.shape[1], VOLUME)),
    )


def _bond_graph(molecule: Molecule) -> sparse.csr_array:
    """Two residues of a polymer are bonded only by their link or a disulphide; all else there is a clash."""
    atoms = molecule.atoms
    close = KDTree(atoms.positions_xyz).query_pairs(LONGEST_BOND, output_type="ndarray").T
    residues = atoms.residue_index[close]
    is_bond = (residues[0] == residues[1]) | (atoms.elements[close] == b"S").all(0)
    is_bond |= ~molecule.is_polymer[residues].all(0) & ~atoms.is_hydrogen[close].any(0)
    pairs = np.concatenate([close[:, is_bond], molecule.backbone_bonds.T], axis=1)
    graph = sparse.csr_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (len(atoms.names),) * 2)
    return graph + graph.T
