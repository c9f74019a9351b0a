"""Molecules that share a fold: which of their residues correspond, and how one is laid over the other."""

from dataclasses import replace
from typing import NamedTuple

import gemmi
import numpy as np

from jaxfit.models.model import nearest_rotation
from jaxfit.models.molecule import Molecule, per_molecule
from jaxfit.models.placement import Placement, as_given
from jaxfit.ops.vectors import square
from jaxfit.runtime import workers

SAME_PROTEIN = 0.95  # the identity of two constructs or isoforms, which no map tells apart
SPANS = (12, 20, 32, 50)  # residues along the chain: more than one helix spans, and less than a domain
SAME_DISTANCE = 1.5  # Å
SAME_FOLD = 1 / 3  # of the distances over those spans; paralogues keep 0.4 to 0.9, and strangers under 0.25
OUTLYING = 3.0  # Å; a residue that lies further from its partner hardly counts in a superposition
ROUNDS = 6  # of weighing the residues anew
FEWEST_PAIRS = 20  # that superpose a domain by itself


class Alignment(NamedTuple):
    pairs: np.ndarray  # (2, n): the residues of two molecules that correspond
    identity: float  # the share of those that are of one kind

    def reversed(self) -> "Alignment":
        return self._replace(pairs=self.pairs[::-1])


@per_molecule
def _sequence(molecule: Molecule) -> tuple[np.ndarray, np.ndarray]:
    """The residues of the core's polymers, and their names."""
    residues = np.flatnonzero(molecule.is_core & molecule.is_polymer)
    return residues, molecule.atoms.residue_names[molecule.anchor_atoms[residues]].astype(str)


def align(a: Molecule, b: Molecule) -> Alignment:
    """By sequence, with BLOSUM62."""
    (residues_a, names_a), (residues_b, names_b) = _sequence(a), _sequence(b)
    in_a, in_b = workers.call(_aligned_places, names_a, names_b)
    identity = np.count_nonzero(names_a[in_a] == names_b[in_b]) / max(len(in_a), 1)
    return Alignment(np.array([residues_a[in_a], residues_b[in_b]]), identity)


def _aligned_places(names_a: np.ndarray, names_b: np.ndarray) -> np.ndarray:
    found = gemmi.align_string_sequences(names_a.tolist(), names_b.tolist(), [], gemmi.AlignmentScoring("b"))
    rows = found.add_gaps("x" * len(names_a), 1), found.add_gaps("x" * len(names_b), 2)
    is_filled = np.array([np.frombuffer(row.encode(), "S1") == b"x" for row in rows])
    return (is_filled.cumsum(1) - 1)[:, is_filled.all(0)]


def share_a_fold(a: Molecule, b: Molecule, alignment: Alignment) -> bool:
    """Any two sequences can be aligned, but only relatives keep the aligned residues' distances."""
    points_xyz = np.array([a.anchors_xyz[alignment.pairs[0]], b.anchors_xyz[alignment.pairs[1]]])
    distances = np.hstack([np.linalg.norm(points_xyz[:, n:] - points_xyz[:, :-n], axis=2) for n in SPANS])
    return np.count_nonzero(abs(distances[0] - distances[1]) < SAME_DISTANCE) > SAME_FOLD * distances.shape[1]


def laid_over(molecule: Molecule, placement: Placement, alignment: Alignment) -> Placement:
    """The molecule in a relative's place, domain by domain. The alignment is from it to that relative.

    What corresponds to residues that the map does not show is hidden too.
    """
    own, theirs = alignment.pairs
    old_xyz, new_xyz = molecule.anchors_xyz[own], placement.anchors_xyz[theirs]
    is_seen = placement.is_seen[theirs]
    laid = as_given(molecule)
    for leaf in molecule.tree.leaves:
        members = molecule.members(leaf)
        used = members[own] & is_seen
        if used.sum() < FEWEST_PAIRS:  # it goes with the rest
            used = is_seen if is_seen.any() else ~is_seen
        laid = laid.moved(*workers.call(_superposition, old_xyz[used], new_xyz[used]), members)
        if is_seen[members[own]].sum() < members[own].sum() / 2:
            laid = laid.hiding(members)
    return replace(laid, mates=placement.mates, finding=placement.finding)


def _superposition(old_xyz: np.ndarray, new_xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rotation and translation that fit the points that agree, whatever is misaligned."""
    weights = np.ones(len(old_xyz))
    for _ in range(ROUNDS):
        old_centre_xyz, new_centre_xyz = (weights @ xyz / weights.sum() for xyz in (old_xyz, new_xyz))
        rotation = nearest_rotation(old_xyz, weights[:, None] * (new_xyz - new_centre_xyz))
        translation_xyz = new_centre_xyz - rotation @ old_centre_xyz
        misses_sq = square((old_xyz @ rotation.T + translation_xyz - new_xyz).T)
        weights = 1 / (1 + misses_sq / OUTLYING**2) ** 2
    return rotation, translation_xyz
