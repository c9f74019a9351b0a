"""The search for one domain of a placed chain, and where the chain then crosses to the domain's new pose.

The domain gets an exhaustive search in the unexplained density that its linkers can reach. In a new pose it
must still join the rest of its chain, but the hinge is seldom just where the tree of domains cut it. So each
residue takes the old or the new pose, by Viterbi's algorithm, to minimise

    Σ_hinges (gap + SLACK_COST · pull)  +  Σ_residues that change sides of the cut (crossing cost).

The pull is how much further apart two successive residues of the core are than in the input, and the gap is
how much further than the chain between them can stretch. All three are in Å. A covalent link that the
new pose tears, such as a disulfide, counts as a gap too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from jaxfit.jobs.fit import Fit, fit_body
from jaxfit.jobs.job import Job
from jaxfit.jobs.judge import NEARBY_CHANCE
from jaxfit.jobs.search import NO_BUDGET
from jaxfit.maps.grids import values_at
from jaxfit.maps.target import Target
from jaxfit.models.body import PROTEIN_DENSITY
from jaxfit.models.domains import Domain
from jaxfit.models.molecule import Molecule
from jaxfit.models.placement import BUMP, Placement, as_given

# The search.
LEAST_ROOM = 0.3  # of a domain's mass, that the density within its reach must hold
POSES_PER_COPY = 4
BACKGROUND_POSES = 24  # that it returns beyond those, to show what chance reaches in this density

# A new pose is accepted if it meets all of these.
MOST_BUMPS = 0.15  # the share of its anchors that may run into what is built
OVER_CHANCE = 1.35  # its significance over the background's; a helix or a hairpin fits many places nearly so
OVER_PRESENT = (
    0.15  # its significance less the present pose's, or a domain is straightened only to be put back
)
WIDEST_GAP = 20.0  # Å that it leaves in the chain or in a covalent link; the residues there can rearrange
COST_PER_A = 0.02  # of its gain, for each Å of gap; this decides among the sites of a domain's several copies

# The hinge. A residue changes sides if that saves its crossing cost in Å of gap.
CROSSING_COST = 0.45  # so a hinge may lie some twenty residues from the cut
CROSSING_COST_IF_SUPPORTED = 2.0  # only a few, where the map supports them as they are
CROSSING_COST_IF_FREE = 0.25  # about forty, in the second guess, which ignores support
DENSITY_COST = 0.5  # in that guess, for each contour level of unexplained density that a residue forgoes
SLACK_COST = 0.5  # of each Å that a linker could span; it is seldom drawn tight
STEP, NUCLEIC_STEP = 3.3, 6.0  # Å that a loose or missing residue can span


class DomainPose(NamedTuple):
    """A new pose for a domain, with two guesses at the residues that go with it. The map decides later."""

    domain: Domain
    rotation: np.ndarray
    translation_xyz: np.ndarray
    by_support: np.ndarray  # (residues,): the hinge is kept out of what the map supports
    by_gap: np.ndarray  # the hinge is where the chain parts least, since a coarse map supports much

    def apply(self, placement: Placement, moving: np.ndarray) -> Placement:
        moved = placement.straightened(moving).moved(self.rotation, self.translation_xyz, moving)
        return moved.showing(placement.molecule.members(self.domain))


def search_domain(
    job: Job, placements: Sequence[Placement], owners: Sequence[int], domain: Domain, residual: Target
) -> dict[int, DomainPose]:
    """For those `owners` among the placements whose domain has a better pose. No two get the same one."""
    own = [placements[owner] for owner in owners]
    molecule, near = own[0].molecule, _within_reach(residual, own, domain)
    if near is None:
        return {}
    settings = replace(job.settings, solutions=BACKGROUND_POSES + POSES_PER_COPY * sum(s.copies for s in own))
    body = as_given(molecule).body(domain.residues)
    found = fit_body(near, body, settings, job.monitor, budget=NO_BUDGET)
    rotations, translations_xyz = body.input_transforms(found.poses)
    new_xyz = molecule.anchors_xyz @ rotations.mT + translations_xyz[:, None]
    significances = _believable(found, new_xyz[:, domain.residues], job.occupied(placements))

    chosen, gains, movers = molecule.members(domain), [], []
    for placement in own:
        is_sure = np.tile(job.supported(placement), (len(new_xyz), 1))
        is_sure[:, domain.residues] = found.support.of_residues
        crossing_costs = np.where(is_sure, CROSSING_COST_IF_SUPPORTED, CROSSING_COST)
        is_new, widest_gaps, costs = best_crossings(
            molecule, placement.anchors_xyz, new_xyz, chosen, crossing_costs
        )
        tears = link_tears(molecule, placement.anchors_xyz, new_xyz, is_new)
        widest_gaps, costs = np.maximum(widest_gaps, tears), costs + tears
        is_joined = (widest_gaps < WIDEST_GAP) & (is_new[:, domain.residues].mean(1) > 0.5)
        margins = significances - job.significance(placement, domain, residual) - OVER_PRESENT
        gains.append(np.maximum(margins, 0) * is_joined / (1 + COST_PER_A * costs))
        movers.append(is_new)
    accepted = {}
    for row, pose in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
        if gains[row][pose] > 0:
            move = rotations[pose], translations_xyz[pose]
            by_density = _crossing_costs_by_density(job, own[row], move, chosen, residual)
            free = best_crossings(molecule, own[row].anchors_xyz, new_xyz[[pose]], chosen, by_density)
            accepted[owners[row]] = DomainPose(domain, *move, movers[row][pose], free.is_new[0])
    return accepted


def _crossing_costs_by_density(
    job: Job, placement: Placement, move: tuple[np.ndarray, np.ndarray], chosen: np.ndarray, residual: Target
) -> np.ndarray:
    """A residue gains by changing sides if more density is left unexplained there.

    Heights are in contour levels. One that is seen has been subtracted where it is, and about one level would
    return there if it left.
    """
    places_xyz = np.array([placement.anchors_xyz, as_given(placement.molecule).moved(*move).anchors_xyz])
    old, new = values_at(residual.density, places_xyz, outside=0) / (job.target.contour - job.target.solvent)
    return CROSSING_COST_IF_FREE + DENSITY_COST * np.where(chosen, 1, -1) * (new - old - placement.is_seen)


def _believable(found: Fit, anchors_xyz: np.ndarray, built: KDTree) -> np.ndarray:
    """The significance of each pose, or 0 if it runs into what is built or does not stand out."""
    bumps = (built.query(anchors_xyz)[0] < BUMP).mean(1)
    significances = found.evidence.significances
    chance = max(np.median(np.sort(significances)[:BACKGROUND_POSES]), NEARBY_CHANCE)
    return significances * (bumps < MOST_BUMPS) * (significances > OVER_CHANCE * chance)


def _within_reach(residual: Target, placements: Sequence[Placement], domain: Domain) -> Target | None:
    """The residual with its envelope cut to where a domain can lie; None if that is too little to hold it."""
    envelope, molecule = residual.envelope, placements[0].molecule
    voxels_zyx = np.argwhere(envelope.values_zyx > 0)
    voxels_xyz, reached = envelope.to_xyz(voxels_zyx), np.zeros(len(voxels_zyx), bool)
    outside, radii = _linkers(molecule, domain)
    for placement in placements:
        reached |= (np.linalg.norm(voxels_xyz[:, None] - placement.anchors_xyz[outside], axis=2) < radii).all(
            1
        )
    room = reached.sum() * envelope.voxel_size**3 * PROTEIN_DENSITY
    if room < LEAST_ROOM * molecule.masses[domain.residues].sum():
        return None
    values = np.zeros_like(envelope.values_zyx)
    values[tuple(voxels_zyx[reached].T)] = 1
    return replace(residual, envelope=replace(envelope, values_zyx=values))


def _linkers(molecule: Molecule, domain: Domain) -> tuple[np.ndarray, np.ndarray]:
    """The residues next to a domain along the chain, and how far from each its furthest residue can get."""
    core = np.flatnonzero(molecule.is_core)
    inside = np.isin(core, domain.residues)
    ends = np.flatnonzero(inside[:-1] != inside[1:])
    inner, outer = core[ends + inside[ends + 1]], core[ends + inside[ends]]
    offsets_xyz = molecule.anchors_xyz[domain.residues] - molecule.anchors_xyz[inner, None]
    return outer, np.linalg.norm(offsets_xyz, axis=2).max(1) + spans(molecule)[ends] + WIDEST_GAP


class Crossings(NamedTuple):
    is_new: np.ndarray  # (poses, residues)
    widest_gaps: np.ndarray  # (poses,)
    costs: np.ndarray  # (poses,)


def best_crossings(
    molecule: Molecule,
    old_xyz: np.ndarray,
    new_xyz: np.ndarray,
    chosen: np.ndarray,
    crossing_costs: np.ndarray | float,
) -> Crossings:
    """From the anchors (residues, 3) as they are, and (poses, residues, 3) under each pose of the chosen.

    The crossing costs are in Å, for all residues or of the shape (poses, residues).
    """
    core = np.flatnonzero(molecule.is_core)
    sides_xyz = np.stack(np.broadcast_arrays(old_xyz[core], new_xyz[:, core]))  # (side, poses, core, 3)
    lengths = np.linalg.norm(sides_xyz[:, None, :, :-1] - sides_xyz[None, :, :, 1:], axis=-1)
    reach, crosses = spans(molecule), (1 - np.eye(2))[..., None, None]  # (from, to, poses, steps)
    gaps = np.maximum(lengths - reach, 0) * crosses
    has_crossed = chosen[core] != np.array([[False], [True]])
    penalties = np.broadcast_to(crossing_costs, new_xyz.shape[:2])[:, core] * has_crossed[:, None]
    within = np.linalg.norm(np.diff(molecule.anchors_xyz[core], axis=0), axis=1)
    pulls = SLACK_COST * np.maximum(lengths - within, 0) * np.isfinite(reach) * crosses

    costs, came_from = penalties[..., 0], []
    for step in range(len(core) - 1):
        options = costs[:, None] + gaps[..., step] + pulls[..., step]
        came_from.append(options.argmin(0))
        costs = options.min(0) + penalties[..., step + 1]
    poses, backward = np.arange(len(new_xyz)), [costs.argmin(0)]
    for choices in reversed(came_from):
        backward.append(choices[backward[-1], poses])
    sides = np.array(backward[::-1]).T
    crossed = gaps[sides[:, :-1], sides[:, 1:], poses[:, None], np.arange(len(core) - 1)]
    return Crossings(
        sides[:, np.searchsorted(core, molecule.leaders)] == 1, crossed.max(1, initial=0), costs.min(0)
    )


def link_tears(
    molecule: Molecule, old_xyz: np.ndarray, new_xyz: np.ndarray, is_new: np.ndarray
) -> np.ndarray:
    """For each pose, by how many Å it parts the residues of a covalent link, at the most."""
    ends = molecule.atoms.residue_index[molecule.covalent.atoms.T]
    placed_xyz = np.where(is_new[:, ends, None], new_xyz[:, ends], old_xyz[ends])
    given = np.linalg.norm(np.subtract(*molecule.anchors_xyz[ends]), axis=1)
    tears = np.linalg.norm(placed_xyz[:, 0] - placed_xyz[:, 1], axis=2) - given
    return (tears * (is_new[:, ends[0]] != is_new[:, ends[1]])).max(1, initial=0)


def spans(molecule: Molecule) -> np.ndarray:
    """How far each residue of the core can be from the next, in Å; without limit at the end of a chain."""
    core = np.flatnonzero(molecule.is_core)
    numbers = molecule.atoms.residue_numbers[molecule.anchor_atoms[core]]
    given = np.linalg.norm(np.diff(molecule.anchors_xyz[core], axis=0), axis=1)
    is_linked = np.isin(core[:-1], molecule.atoms.residue_index[molecule.backbone_bonds[:, 0]]) & (
        np.diff(core) == 1
    )
    steps = np.where(molecule.is_nucleotide[core[1:]], NUCLEIC_STEP, STEP)
    stretched = np.where(is_linked, 0, steps * np.maximum(np.diff(numbers), np.diff(core)))
    return np.where(np.diff(molecule.chain_index[core]) == 0, np.maximum(given, stretched), np.inf)
