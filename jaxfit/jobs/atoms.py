"""The last stage of `build`: from bent chains to a refined all-atom model with B factors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from jaxfit.chemistry.monomers import Dictionary
from jaxfit.jobs.cross_validation import Trials, cross_validate
from jaxfit.jobs.job import Job
from jaxfit.maps.target import Target
from jaxfit.models.atoms import atom_table
from jaxfit.models.confidence import read_confidence
from jaxfit.models.model import AtomicModel
from jaxfit.models.placement import Placement
from jaxfit.models.splicing import Spliced
from jaxfit.ops.density_map import DensityMap
from jaxfit.refine.all_atom import Firmness, refine, strain
from jaxfit.refine.atoms import b_factors
from jaxfit.refine.drafts import Draft, draft_as_given, once_at_each_site, only, spans_between
from jaxfit.refine.jumps import with_best_peptides, with_best_rotamers
from jaxfit.refine.likelihood import Band, Comparison, make_band
from jaxfit.refine.parts import FINE, Part, Parts, State
from jaxfit.runtime.threads import side_by_side

NEAR_FIXED = 6.0  # Å, beyond one resolution length, within which the fixed model takes part

NOT_SHOWN = 0.01  # of the mean FSC, which side chains lower only if most of them are not there

WEIGHTS = (1.5, 3.0, 6.0)  # of the map. More would strain the geometry, and a coarse map never gets the last.
# Of the free FSC. It stays level while a higher weight fits signal, and then falls as the weight fits noise.
OVERFITTED = 0.003

# A side chain gets B factors of its own only after its last search, since a wrong one would fade away.
LOOSENING = (
    Firmness(0.05, 0.05, 20, blurs_side_chains=False),
    Firmness(0.1, 0.2, 20, blurs_side_chains=False),
)
TRIAL = Firmness(0.2, 0.5, 15, blurs_side_chains=False)
TIGHTENING, FINAL = (Firmness(0.2, 0.5, 20), Firmness(0.5, 1, 20)), Firmness(1.5, 1, 20)
MOST_FINAL_CYCLES = 3
SOUND = 0.8, 1.0  # the RMSZ of the angles, and the clashscore


class RefinedCopy(NamedTuple):
    model: AtomicModel
    start: AtomicModel  # the same atoms in the input's shape and frame
    rebuilt: str  # the ranges of the loops that were built anew
    is_rebuilt: np.ndarray  # whether each of the molecule's residues is in one of those
    is_written: np.ndarray  # likewise; also if another copy has it on their axis


class Refined(NamedTuple):
    copies: list[RefinedCopy]  # of all placements' mates in turn
    details: dict[str, object]  # for run.json


def refine_atoms(
    job: Job, placements: Sequence[Placement], models: Sequence[Spliced], dictionary: Dictionary
) -> Refined:
    """The models are those of the placements as they are to be written. Symmetry mates stay alike."""
    drafts = [Draft.of(*pair, dictionary, job.bridges) for pair in zip(placements, models, strict=True)]
    parts = _parts(job, drafts)
    band = parts.band(job.whole)
    state, comparison = parts.start, parts.compare(parts.start, band)
    if band.resolution <= FINE:
        drafts, parts, state = _with_side_chains(job, drafts, parts, comparison)
    state, weight, trials = _weigh_map(job, parts, state, comparison)
    state, comparison = _finish(job, parts, state, parts.compare(state, band, comparison.mask_zyx), weight)
    factors, copies = b_factors(parts.blurs(state), parts.masses > 0, comparison), list[RefinedCopy]()
    for draft, part, first in zip(drafts, parts.parts, parts.firsts, strict=False):
        own = slice(first, first + len(part.masses))
        copies += _copies(draft, part, draft.refined(state.positions_xyz.T[own], factors[own], part.sharers))
    details: dict[str, object] = {
        "map_weight": weight,
        "weight_trials": trials.records("weight"),
        "without_restraints": sorted({name for draft in drafts for name in draft.topology.unknown}),
    }
    return Refined(copies, details)


def _copies(draft: Draft, part: Part, model: AtomicModel) -> Iterator[RefinedCopy]:
    is_rebuilt = draft.residues_with(draft.rebuilt[draft.atoms.residue_index])
    residues = draft.rebuilt_ranges(), is_rebuilt, draft.residues_with()
    unbent = replace(draft.model, positions_xyz=draft.input_xyz)
    for mate_xyz, is_present in zip(part.mates.move(model.positions_xyz), part.is_present, strict=True):
        start = only(unbent, draft.input_xyz, is_present)
        yield RefinedCopy(only(model, mate_xyz, is_present), start, *residues)


def without_plddt(fixed: AtomicModel, refined: Sequence[AtomicModel]) -> AtomicModel:
    """A fixed prediction gets the median B factor of the refined models, since they share one file."""
    if not read_confidence(fixed.structure, atom_table(fixed.structure), fixed.masses > 0).is_prediction:
        return fixed
    usual = np.median(np.concatenate([atom_table(model.structure).b_factors for model in refined]))
    structure = fixed.structure.clone()
    for site in structure[0].all():
        site.atom.b_iso = round(usual, 2)
    return replace(fixed, structure=structure)


def _parts(job: Job, drafts: Sequence[Draft]) -> Parts:
    resolution = job.whole.resolution
    built = once_at_each_site(drafts, side_by_side(lambda draft: draft.part(resolution), drafts))
    fixed = _fixed_draft(job, built, drafts[0].dictionary)
    still = [
        draft.part(resolution)._replace(is_movable=np.zeros(len(draft.sources), bool)) for draft in fixed
    ]
    return Parts([*built, *still], resolution, spans_between([*drafts, *fixed], job.bridges))


def _with_side_chains(
    job: Job, drafts: list[Draft], parts: Parts, comparison: Comparison
) -> tuple[list[Draft], Parts, State]:
    """Complete those that the models lack, each in its best rotamer, unless the map fits worse with them."""
    whole = side_by_side(Draft.completed, drafts)
    if whole != drafts:
        more, (band, mask_zyx, *_) = _parts(job, whole), comparison
        state = with_best_rotamers(more, more.start, comparison, only_new=True)
        if more.compare(state, band, mask_zyx).correlation > comparison.correlation - NOT_SHOWN:
            return whole, more, state
    return drafts, parts, parts.start


def _fixed_draft(job: Job, built: Sequence[Part], dictionary: Dictionary) -> list[Draft]:
    """The residues of the fixed model that are near enough to be touched, or to share density."""
    if (molecule := job.fixed_molecule) is None:
        return []
    fixed, reach = molecule.model, NEAR_FIXED + job.whole.resolution
    tree = KDTree(np.concatenate([part.mates.move(part.positions_xyz).reshape(-1, 3) for part in built]))
    is_near = tree.query(fixed.positions_xyz, distance_upper_bound=reach)[0] < np.inf
    near = np.bincount(molecule.atoms.residue_index, is_near & (fixed.masses > 0)) > 0
    return [draft_as_given(molecule, dictionary, near)] if near.any() else []


def _weigh_map(job: Job, parts: Parts, state: State, whole: Comparison) -> tuple[State, float, Trials]:
    """Refine against part of the data, and give the map ever more weight until the rest is predicted worse.

    That part is one half map if there are two, and otherwise all but the held-out shells.
    """
    halves = [_band_of(job.whole, half, whole.band.corners_xyz) for half in job.whole.half_maps or ()]
    (work, free), mask_zyx = halves or (whole.band, None), whole.mask_zyx
    comparison = parts.compare(state, work, mask_zyx, hold_out=free is None)
    state = refine(parts, state, comparison, WEIGHTS[0], LOOSENING[0])
    comparison = parts.compare(state, work, mask_zyx, hold_out=free is None)
    state = refine(parts, _searched(parts, state, comparison), comparison, WEIGHTS[0], LOOSENING[1])
    states = {}

    def attempt(weight: float) -> tuple[float, float]:
        """Each from the same state, so that all forget equally much of the bending."""
        states[weight] = tried = refine(parts, state, comparison, weight, TRIAL)
        after = parts.compare(tried, work, mask_zyx)
        if free:
            return after.correlation, parts.compare(tried, free, mask_zyx).correlation
        return after.work_correlation, after.free_correlation

    weights = WEIGHTS if work.resolution <= FINE else WEIGHTS[:-1]
    trials = cross_validate(job.monitor, "weighing the map", weights, attempt, OVERFITTED)
    return states[trials.good[-1]], trials.good[-1], trials


def _band_of(target: Target, half: DensityMap, corners_xyz: np.ndarray) -> Band:
    """Under the map's mask. The level of its solvent does not matter, since the first shell never counts."""
    return make_band(replace(target, density=half, left_of=target.given, solvent=0.0), corners_xyz)


def _finish(
    job: Job, parts: Parts, state: State, comparison: Comparison, weight: float
) -> tuple[State, Comparison]:
    """Against all data. While the model is strained, the last cycle is repeated with half the weight."""
    state = refine(parts, _searched(parts, state, comparison), comparison, weight, TIGHTENING[0])
    comparison = parts.compare(state, comparison.band, comparison.mask_zyx)
    state = refine(
        parts, with_best_peptides(parts, state, _if_fine(comparison)), comparison, weight, TIGHTENING[1]
    )
    for done in range(MOST_FINAL_CYCLES):
        job.monitor.advance("refining atoms", done, MOST_FINAL_CYCLES)
        if done:  # the last cycle may have pressed a residue into a forbidden place
            state = with_best_peptides(parts, state, _if_fine(comparison))
        state = refine(parts, state, comparison, weight / 2**done, FINAL)
        if np.less(strain(parts, state), SOUND).all():
            break
    return state, parts.compare(state, comparison.band, comparison.mask_zyx)


def _searched(parts: Parts, state: State, comparison: Comparison) -> State:
    return with_best_peptides(
        parts, with_best_rotamers(parts, state, _if_fine(comparison)), _if_fine(comparison)
    )


def _if_fine(comparison: Comparison) -> Comparison | None:
    """A coarser map has no say in rotamers and flips, which then only mend outliers and clashes."""
    return comparison if comparison.band.resolution <= FINE else None
