"""Which residues the map shows, and which are left out of the written model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.spatial import KDTree

from jaxfit.jobs.hinges import SOME_DENSITY
from jaxfit.jobs.job import Job
from jaxfit.maps.target import Target
from jaxfit.models.molecule import Molecule
from jaxfit.models.placement import BUMP, Placement, seen_masses
from jaxfit.ops.density_map import DensityMap
from jaxfit.refine.atoms import scattering
from jaxfit.refine.difference import Difference, difference_from

SHORT_LOOP = 8  # residues; a loose run up to this long between two in the core cannot stray far from them
SMOOTHING = 5  # residues along the chain, since one alone may lie in noise or between two ridges
MOST_UNSEEN_BUMPS = 0.03  # of an unseen domain's residues; more than this cannot be pushed out of a neighbour
FEWEST_IN_A_ROW = 4  # loose residues; fewer make neither an island of their own nor a break in the chain

# Of a ligand, an ion or a water. Bending draws a ligand into any density, so it must also have its shape.
LEAST_OCCUPANCY, LEAST_CORRELATION = 0.4, 0.55
LEAST_GAIN = 1.0  # nats; a water gains that in a map of about 3 Å, and a free ion in one of about 6 Å
# A bond vouches for a ligand, so it goes only if the map could show it by so many nats, and has this little.
TELLING, BONDED_OCCUPANCY = 5.0, 0.25


def with_loose_residues(job: Job, placements: Sequence[Placement]) -> list[Placement]:
    """Loose residues are now seen too, where they lie in density that the rest does not explain.

    Those that were seen before are not subtracted, since they would take density from the next in the row.
    """
    residual = job.residual([one.hiding(one.molecule.loose) for one in placements])
    return [
        replace(placement, is_seen=placement.is_seen | _seem_present(job, residual, placement))
        for placement in placements
    ]


def _seem_present(job: Job, residual: Target, placement: Placement) -> np.ndarray:
    molecule, loose = placement.molecule, placement.molecule.loose
    usual = job.usual_density(placement)
    shares = job.in_density(placement, residual)
    shares[molecule.is_polymer] = uniform_filter1d(shares[molecule.is_polymer], SMOOTHING)
    present = shares > SOME_DENSITY * usual
    for run in molecule.labels.runs(loose & molecule.is_polymer):
        if len(run) <= SHORT_LOOP and _held_ends(molecule, run, placement.is_seen) == 2:
            present[run] = True
    return loose & present & placement.is_seen[molecule.leaders]


def kept_residues(job: Job, placements: Sequence[Placement]) -> list[np.ndarray]:
    """Of each, all but unseen chains, unseen domains that clash, and what else the map does not show.

    That may be loose residues, ligands, ions and waters.
    """
    occupied = job.occupied(placements)
    shown = _shown_ligands(job, placements)
    return [_kept(job, one, occupied, own) for one, own in zip(placements, shown, strict=True)]


def _shown_ligands(job: Job, placements: Sequence[Placement]) -> list[np.ndarray]:
    """Whether each residue is a ligand, an ion or a water that has the shape of the density where it lies."""
    if not any(one.molecule.is_passenger.any() for one in placements):
        return [one.molecule.is_passenger for one in placements]
    carriers = seen_masses([one.hiding(one.molecule.is_passenger) for one in placements])
    difference = difference_from(job.band(placements), *carriers)
    residual = difference.without(*carriers)
    return [_shown_in(difference, residual, one) for one in placements]


def _shown_in(difference: Difference, residual: DensityMap, placement: Placement) -> np.ndarray:
    molecule, atoms = placement.molecule, placement.molecule.atoms
    shown = molecule.is_passenger.copy()
    counted = shown[atoms.residue_index] & ~atoms.is_hydrogen & ~atoms.is_dummy
    if not counted.any():
        return shown
    residues, groups = np.unique(atoms.residue_index[counted], return_inverse=True)
    masses = np.where(atoms.is_water, atoms.weights, molecule.model.masses)[counted]
    masses = masses * scattering(atoms.elements[counted], difference.resolution)
    found = difference.agreement_of_new(
        residual, placement.place(molecule.all_atoms)[counted], masses, groups
    )
    is_there = (found.occupancies > LEAST_OCCUPANCY) & (found.correlations > LEAST_CORRELATION)
    is_not_refuted = (found.occupancies > BONDED_OCCUPANCY) | (found.expected < TELLING)
    shown[residues] = np.where(
        np.isin(residues, molecule.bonds), is_not_refuted, is_there & (found.gains > LEAST_GAIN)
    )
    return shown


def _kept(job: Job, placement: Placement, occupied: KDTree, shown_ligands: np.ndarray) -> np.ndarray:
    molecule, loose = placement.molecule, placement.molecule.loose & placement.molecule.is_polymer
    led = np.isin(molecule.chain_index, molecule.chain_index[placement.is_seen & molecule.is_core])
    for leaf in molecule.tree.leaves:
        unseen = leaf.residues[~placement.is_seen[leaf.residues]]
        if (occupied.query(placement.anchors_xyz[unseen])[0] < BUMP).sum() > MOST_UNSEEN_BUMPS * len(
            leaf.residues
        ):
            led[unseen] = False
    led = led[molecule.leaders]
    kept = led & ~loose & ~molecule.is_passenger
    if (loose & placement.is_seen).any():
        for run in molecule.labels.runs(loose & job.supported(placement, placement.is_seen) & led):
            kept[run] = len(run) >= FEWEST_IN_A_ROW or _held_ends(molecule, run, kept) > 0
    for run in molecule.labels.runs(loose & ~kept):
        kept[run] = len(run) < FEWEST_IN_A_ROW and _held_ends(molecule, run, kept) == 2
    return _with_ligands(molecule, kept, led & shown_ligands)


def _with_ligands(molecule: Molecule, kept: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """A ligand goes with the last of its carriers. A sugar stays if it holds a branch that is shown."""
    kept = kept | shown
    for ligand in molecule.ligands:
        if len(carriers := molecule.partners(ligand)) and not kept[carriers].any():
            kept[ligand] &= ~molecule.is_passenger[ligand]
        elif kept[ligand].any():
            tree = {*ligand, *carriers}
            while bare := [
                one
                for one in ligand[~kept[ligand]]
                if one in tree and len(tree & {*molecule.partners(one)}) < 2
            ]:
                tree -= {*bare}
            kept[ligand] = np.isin(ligand, list(tree))
    return kept


def _held_ends(molecule: Molecule, run: np.ndarray, holders: np.ndarray) -> int:
    """How many of a run's two ends are bonded to one of the holders."""
    before, after = molecule.atoms.residue_index[molecule.backbone_bonds].T
    return int(holders[before[after == run[0]]].sum() + holders[after[before == run[-1]]].sum())
