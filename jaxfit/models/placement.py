"""A molecule in one shape and place: what every move changes, and what `assemble` and `build` collect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxfit.keeping import kept_property
from jaxfit.models.body import NO_MATES, Body, Operators, Poses, body_with_residues
from jaxfit.models.domains import Domain
from jaxfit.models.links import Site
from jaxfit.models.model import AtomicModel, nearest_rotation
from jaxfit.models.molecule import Molecule, Points

BUMP = 3.0  # Å; anchors that are closer have run into each other


class Finding(NamedTuple):
    """What the search or the sampling that found a placement said of it. The default is the user's word."""

    verdict: str = "confident"
    score: float = math.nan
    z_score: float = math.nan
    resolution: float | None = None  # Å, at which it was judged; by default the map's
    precision: float = math.nan  # Å, of a sampled pose
    margin: float = math.nan  # nats, likewise
    rival: str = ""  # the name of a model that explains the site about as well
    fits_worse: bool = False  # than the best copy of its molecule does, as a relative would


@dataclass(frozen=True, eq=False)
class Placement:
    """An atom of residue r lies at `rotations[r] @ offset + anchors_xyz[r]`, and at each mate of that.

    The offset is from the residue's anchor in the input. In a rigid placement all residues share one move.
    """

    molecule: Molecule
    rotations: np.ndarray  # (residues, 3, 3), from the input's orientation
    anchors_xyz: np.ndarray  # (residues, 3)
    is_seen: np.ndarray  # (residues,): whether the map is taken to show each; the others only ride along
    mates: Operators = NO_MATES  # the identity first
    finding: Finding = field(default_factory=Finding)
    identity: object = field(default_factory=object)  # the same through all changes of shape

    @property
    def copies(self) -> int:
        return len(self.mates.rotations)

    @property
    def rigid_move(self) -> tuple[np.ndarray, np.ndarray]:
        """The rotation and the translation from the input, if the placement is rigid."""
        return self.rotations[0], self.anchors_xyz[0] - self.rotations[0] @ self.molecule.anchors_xyz[0]

    def place(self, points: Points) -> np.ndarray:
        turned_xyz = np.einsum("pij,pj->pi", self.rotations.take(points.residues, 0), points.offsets_xyz)
        return turned_xyz + self.anchors_xyz.take(points.residues, 0)

    def model(self) -> AtomicModel:
        """All its atoms where they now lie, without the mates."""
        return replace(self.molecule.model, positions_xyz=self.place(self.molecule.all_atoms))

    def position_of(self, site: Site) -> np.ndarray | None:
        """Where an end of a cross-link lies; None if its residue is not seen."""
        residue = self.molecule.residue_at(site.input_xyz)
        return self.anchors_xyz[residue] if self.is_seen[residue] else None

    def moved(
        self, rotation: np.ndarray, translation_xyz: np.ndarray, chosen: np.ndarray | slice = slice(None)
    ) -> "Placement":
        """With the chosen residues taken from x to `rotation @ x + translation_xyz`."""
        rotations, anchors_xyz = self.rotations.copy(), self.anchors_xyz.copy()
        rotations[chosen] = rotation @ rotations[chosen]
        anchors_xyz[chosen] = anchors_xyz[chosen] @ rotation.T + translation_xyz
        return replace(self, rotations=rotations, anchors_xyz=anchors_xyz)

    def straightened(self, chosen: np.ndarray | slice = slice(None)) -> "Placement":
        """With the chosen residues where the input has them."""
        rotations, anchors_xyz = self.rotations.copy(), self.anchors_xyz.copy()
        rotations[chosen], anchors_xyz[chosen] = np.eye(3), self.molecule.anchors_xyz[chosen]
        return replace(self, rotations=rotations, anchors_xyz=anchors_xyz)

    def unbent(self, domain: Domain) -> "Placement":
        """The input as one rigid body, superposed on this placement by one domain."""
        old_xyz, new_xyz = self.molecule.anchors_xyz[domain.residues], self.anchors_xyz[domain.residues]
        rotation = nearest_rotation(old_xyz, new_xyz)
        return self.straightened().moved(rotation, new_xyz.mean(0) - rotation @ old_xyz.mean(0))

    def sees(self, domain: Domain) -> bool:
        return bool(self.is_seen[domain.residues].any())

    def hiding(self, chosen: np.ndarray) -> "Placement":
        return replace(self, is_seen=self.is_seen & ~chosen)

    def showing(self, chosen: np.ndarray) -> "Placement":
        """Loose residues stay as they are."""
        return replace(self, is_seen=self.is_seen | (chosen & ~self.molecule.loose))

    def body(self, residues: np.ndarray) -> Body:
        """Some residues, by their indices, as one rigid body, whose input pose is where they are now."""
        atoms = self.molecule.heavy_atoms
        atoms = atoms.take(np.isin(atoms.residues, residues))
        return body_with_residues(self.place(atoms), atoms.masses, atoms.residues, self.molecule.labels)

    def untied(self) -> list["Placement"]:
        """Each mate as a placement of its own."""
        return [self] if self.copies == 1 else list(self._mates_apart)

    @kept_property
    def _mates_apart(self) -> list["Placement"]:
        return [
            replace(self, mates=NO_MATES, identity=object()).moved(*operator)
            for operator in zip(*self.mates, strict=True)
        ]


def as_given(molecule: Molecule) -> Placement:
    rotations = np.tile(np.eye(3), (len(molecule.masses), 1, 1))
    return Placement(molecule, rotations, molecule.anchors_xyz, ~molecule.loose)


def placed_at(molecule: Molecule, part: Body, poses: Poses, finding: Finding) -> Placement:
    """The whole molecule, with a part of it at the first of the poses. The other poses are its mates."""
    rotations, translations_xyz = part.input_transforms(poses)
    turns = rotations @ rotations[0].T
    mates = Operators(turns, translations_xyz - turns @ translations_xyz[0])
    return replace(as_given(molecule).moved(rotations[0], translations_xyz[0]), mates=mates, finding=finding)


def untie(placements: Sequence[Placement]) -> list[Placement]:
    return [copy for placement in placements for copy in placement.untied()]


def seen_masses(placements: Sequence[Placement], *, fine: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The positions and masses of the atoms or beads that the map should show, mates included."""
    positions_xyz, masses = [np.zeros((0, 3))], [np.zeros(0)]
    for placement in placements:
        points = placement.molecule.points(fine=fine)
        seen = placement.is_seen[points.residues]
        positions_xyz += list(placement.mates.move(placement.place(points)[seen]))
        masses += [points.masses[seen]] * placement.copies
    return np.concatenate(positions_xyz), np.concatenate(masses)
