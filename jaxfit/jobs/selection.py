"""Of many candidate placements, the set without clashes that explains most of the map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from jaxfit.jobs.fit import Fit
from jaxfit.jobs.job import Job
from jaxfit.maps.simulation import share_within
from jaxfit.models.body import Body, Poses, make_body
from jaxfit.models.domains import Domain
from jaxfit.models.molecule import Molecule, per_molecule
from jaxfit.models.placement import Finding, Placement, as_given, placed_at, seen_masses

CLASH = 0.25  # of the smaller body inside the larger; rigid models of true neighbours overlap a little
DOMAINS_TRIED = 4  # beyond the whole molecule and its chains, from the largest down
SMALLEST_SEARCHED = 55  # residues; a smaller domain is slow to search for, and seldom stands out


@dataclass(frozen=True, eq=False)
class Part:
    """What is searched for: a molecule, or one of its chains or domains."""

    molecule: Molecule
    domain: Domain
    body: Body

    @property
    def mass(self) -> float:
        return float(self.body.masses.sum())


def parts_of(molecule: Molecule) -> list[Part]:
    """The whole, each chain of a complex, and the largest domains."""
    return [Part(molecule, *pair) for pair in _searchable(molecule)]


@per_molecule
def _searchable(molecule: Molecule) -> list[tuple[Domain, Body]]:
    whole, *others = sorted(molecule.tree.walk(), key=lambda domain: -len(domain.residues))
    chains = [part for part in others if any(np.array_equal(part.residues, own) for own in molecule.chains)]
    domains = [part for part in others if part not in chains and len(part.residues) >= SMALLEST_SEARCHED]
    return [
        (part, as_given(molecule).body(part.residues)) for part in (whole, *chains, *domains[:DOMAINS_TRIED])
    ]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One pose of a part, or under symmetry all the copies that the pose implies."""

    part: Part
    poses: Poses
    finding: Finding

    @staticmethod
    def of(part: Part, found: Fit, index: int, verdict: str) -> "Candidate":
        measures = float(found.poses.scores[index]), float(found.evidence.z_scores[index])
        return Candidate(part, found.poses.take([index]), Finding(verdict, *measures, found.resolution))

    @property
    def molecule(self) -> Molecule:
        return self.part.molecule

    @property
    def copies(self) -> int:
        return len(self.poses.scores)

    @property
    def explained(self) -> float:
        """In proportion to the map's variance that these copies account for."""
        return float(self.part.mass * (np.maximum(self.poses.scores, 0) ** 2).sum())

    def placement(self) -> Placement:
        return placed_at(self.molecule, self.part.body, self.poses, self.finding)

    def overlaps(self, body: Body, poses: Poses) -> np.ndarray:
        """For each of its copies, whether it clashes with a body in any of these poses."""
        return overlap_shares(self.part.body, self.poses, body, poses).max(1) > CLASH

    def clashes_with(self, other: "Candidate") -> bool:
        return bool(self.overlaps(other.part.body, other.poses).any())


class Obstacle(NamedTuple):
    """What a search must keep clear of."""

    name: str
    body: Body  # where its input has it

    def blocks(self, candidate: Candidate) -> np.ndarray:
        """For each of the candidate's copies."""
        return candidate.overlaps(self.body, self.body.input_pose())


def obstacles(job: Job, placements: Sequence[Placement]) -> list[Obstacle]:
    atoms = {"the fixed model": (job.fixed.positions_xyz, job.fixed.masses)} if job.fixed else {}
    atoms |= {"a placed body": seen_masses(placements)} if placements else {}
    return [Obstacle(name, make_body(*points)) for name, points in atoms.items()]


def overlap_shares(a: Body, a_poses: Poses, b: Body, b_poses: Poses) -> np.ndarray:
    """For each pair of poses, the share of the smaller body that lies inside the larger."""
    if a.masses.sum() > b.masses.sum():
        return overlap_shares(b, b_poses, a, a_poses).T
    distances = np.linalg.norm(a_poses.centres_xyz[:, None] - b_poses.centres_xyz, axis=2)
    first, second = np.nonzero(distances < a.gyration_radius + np.linalg.norm(b.landmarks_xyz, axis=1).max())
    shares = np.zeros(distances.shape)
    if len(first):
        offsets_xyz = a_poses.take(first).place(a.landmarks_xyz) - b_poses.centres_xyz[second, None]
        shares[first, second] = share_within(b, offsets_xyz @ b_poses.rotations[second])
    return shares


def best_set(candidates: Sequence[Candidate], copies: Mapping[Molecule, int]) -> list[Candidate]:
    """Solved exactly, as an integer program: at most so many copies of each molecule, and no clash."""
    if not candidates:
        return []
    rows = [[one.copies * (one.molecule is molecule) for one in candidates] for molecule in copies]
    limits = list(copies.values())
    for i, j in combinations(range(len(candidates)), 2):
        if candidates[i].clashes_with(candidates[j]):
            rows.append([int(k in (i, j)) for k in range(len(candidates))])
            limits.append(1)
    # A score of one's own may be negative at every pose; each then counts the same.
    gains = np.maximum([candidate.explained for candidate in candidates], 1e-30)
    found = milp(
        -gains / gains.max(),
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(rows, ub=limits),
    )
    return [candidate for candidate, chosen in zip(candidates, found.x, strict=True) if chosen > 0.5]
