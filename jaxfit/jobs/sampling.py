"""Whole assemblies sampled against the map and cross-links, for bodies that no search could place."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxfit.jobs.annealing import (
    ELSEWHERE,
    MEMBERS,
    POPULATIONS,
    Assemblies,
    anneal,
    distances,
    evaluated,
    make_ensemble,
    settled,
)
from jaxfit.jobs.fit import Fit
from jaxfit.jobs.job import Job
from jaxfit.jobs.judge import final_verdict, make_solutions, sampled_verdict
from jaxfit.jobs.links import disagreement, measure_links, rigid_carrier, tally
from jaxfit.jobs.results import Solution
from jaxfit.maps.residual import molecule_mass
from jaxfit.maps.support import measure_support
from jaxfit.maps.target import Target
from jaxfit.models.body import NO_MATES, Body, Operators, Poses, body_of_atoms, join_poses
from jaxfit.models.links import Carrier, Link, linked_models
from jaxfit.models.placement import Finding, Placement, as_given, placed_at
from jaxfit.refine.poses import FINEST, SCORE_ONLY, Ladder
from jaxfit.refine.rearrange import FINE, BeadProblem, Member, make_bead_problem
from jaxfit.runtime.monitor import Monitor
from jaxfit.settings import Settings
from jaxfit.symmetry import Symmetry

MOST_OF_THE_MAP = 0.7  # of its mass; with less, a body may take the density of one that was not given
MODEL, FIXED = 0, 1  # in a `fit`, as the links' sites count them


class SampledCopy(NamedTuple):
    member: Member  # with its pose in the best assembly
    precision: float
    margin: float
    verdict: str


class Rearrangement(NamedTuple):
    """An assembly that the data allow too."""

    poses: list[Poses]  # one for each sampled copy
    is_moved: list[bool]  # likewise
    excess: float  # nats above the best


class Sampling(NamedTuple):
    copies: list[SampledCopy]
    alternatives: list[Rearrangement]
    resolution: float  # Å, at which the map was compared
    details: dict[str, object]  # for run.json
    warnings: tuple[str, ...]


def sample_missing(
    job: Job, staying: Sequence[Placement], found: Sequence[Placement]
) -> tuple[Sampling, list[Placement]] | None:
    """Of each molecule, the copies beyond those that stay, as rigid bodies. None if there are none.

    An open molecule has as many copies as the searches `found`. If they found none but a link leads to it,
    it has one in each asymmetric unit. Neither list may have placements with mates.
    """

    def member(placement: Placement, *, stays: bool) -> Member:
        body = placement.body(np.flatnonzero(placement.is_seen))
        pose = body.input_pose() if stays else None
        return Member(job.molecules.index(placement.molecule), body, pose, placement.position_of)

    order = len(job.symmetry.rotations) if job.symmetry and not job.symmetry.filament else 1
    free, linked = [], linked_models(job.links)
    for index, molecule in enumerate(job.molecules):
        stayed, were_found = (sum(one.molecule is molecule for one in each) for each in (staying, found))
        missing = (molecule.copies or were_found or order * (index in linked)) - stayed
        free += [member(as_given(molecule), stays=False)] * missing
    if not free:
        return None
    members = [member(placement, stays=True) for placement in staying]
    if job.fixed:
        fixed = body_of_atoms(job.fixed)
        members.insert(0, Member(len(job.molecules), fixed, fixed.input_pose()))
    sampling = sample_members(job.whole, members + free, job.links, job.symmetry, job.seed, job.monitor)
    return sampling, [
        placed_at(job.molecules[model], body, pose, Finding(verdict, precision=precision, margin=margin))
        for (model, body, pose, _), precision, margin, verdict in sampling.copies
        if pose
    ]


def sample_members(
    whole: Target,
    members: Sequence[Member],
    links: Sequence[Link],
    symmetry: Symmetry | None,
    seed: int,
    monitor: Monitor,
) -> Sampling:
    """Every copy is a member. Those without a pose, of which there must be one, are sampled."""
    fixed = [member for member in members if member.pose is not None]
    units, mates, warnings = _units([member for member in members if member.pose is None], symmetry)
    with monitor.stage("sample"):
        problem = make_bead_problem(whole, fixed + units, links, mates)
        ensemble = make_ensemble(problem, anneal(problem, seed, monitor), seed, monitor)
        fine = make_bead_problem(whole, fixed + units, links, mates, FINE)
        polished = settled(fine, evaluated(fine, ensemble.best.take(None))).take(0)
    order, placed = len(mates.rotations), _with_mates(problem, polished)
    share_of_map = sum(member.body.masses.sum() for member in members) / max(molecule_mass(whole), 1)
    carriers = [member.carrier(row) for row, member in enumerate(fixed + placed)]
    links_disagree = bool(disagreement(measure_links(links, carriers)))
    if share_of_map < MOST_OF_THE_MAP:
        warnings += (
            f"the models weigh only {share_of_map:.0%} of what the map shows, so a sampled body may lie in "
            "another's density, and none is confident; give the other models too",
        )
    can_be_sure = share_of_map >= MOST_OF_THE_MAP and not links_disagree
    measures = zip(
        ensemble.precisions.repeat(order).tolist(), ensemble.margins.repeat(order).tolist(), strict=True
    )
    copies = [
        SampledCopy(member, precision, margin, sampled_verdict(precision, margin if can_be_sure else 0.0))
        for member, (precision, margin) in zip(placed, measures, strict=True)
    ]
    least = ensemble.best.energies(problem)
    alternatives = [
        Rearrangement(
            [member.pose for member in _with_mates(problem, other) if member.pose],
            (distances(problem, other, polished.take(None))[0] > ELSEWHERE).repeat(order).tolist(),
            float(other.energies(problem) - least),
        )
        for other in map(ensemble.alternatives.take, range(len(ensemble.alternatives.match)))
    ]
    details = {
        "seed": seed,
        "populations": POPULATIONS,
        "members": MEMBERS,
        "bodies": len(copies),
        "symmetry_mates": order,
        "links_used": len(problem.links),
        "resolution": round(problem.resolution, 2),
        "correlation": round(float(polished.sums.correlations), 4),
        "population_excesses": np.sort(ensemble.population_excesses).round(1).tolist(),
    }
    return Sampling(copies, alternatives, problem.resolution, details, warnings)


def _units(free: list[Member], symmetry: Symmetry | None) -> tuple[list[Member], Operators, tuple[str, ...]]:
    """One member for each ring, if all the copies make whole rings; and else a warning."""
    if symmetry is None:
        return free, NO_MATES, ()
    order, counts = len(symmetry.rotations), Counter(member.model for member in free)
    if symmetry.filament or any(count % order for count in counts.values()):
        why = "it is helical" if symmetry.filament else f"their copies are not multiples of {order}"
        return free, NO_MATES, (f"the bodies that are left are sampled without the symmetry, since {why}",)
    units = sorted(free, key=lambda member: member.model)[::order]
    return units, Operators(symmetry.rotations, symmetry.translations_xyz), ()


def _with_mates(problem: BeadProblem, one: Assemblies) -> list[Member]:
    """Each unit, followed by its mates."""
    return [
        unit._replace(pose=Poses((turn @ rotation)[None], (turn @ centre_xyz + shift_xyz)[None], np.zeros(1)))
        for unit, rotation, centre_xyz in zip(problem.units, one.rotations, one.centres_xyz, strict=True)
        for turn, shift_xyz in zip(*problem.mates, strict=True)
    ]


def ordered_by_links(
    solutions: Sequence[Solution], links: Sequence[Link], fixed: Carrier
) -> tuple[Solution, ...]:
    """The confident fits change places, so that those that meet more links to the fixed model come first."""

    def met(solution: Solution) -> int:
        return tally(measure_links(links, [fixed, rigid_carrier(MODEL, 0, solution)]))["met_between_bodies"]

    ordered = iter(
        sorted((one for one in solutions if one.verdict == "confident"), key=lambda one: -met(one))
    )
    return tuple(next(ordered) if one.verdict == "confident" else one for one in solutions)


def sample_poses(
    found: Fit,
    whole: Target,
    fixed: Body,
    links: Sequence[Link],
    settings: Settings,
    seed: int,
    monitor: Monitor,
) -> tuple[tuple[Solution, ...], Sampling]:
    """For a model that the map alone does not place: its best pose beside the fixed model, and others."""
    body = found.search.body
    members = [Member(FIXED, fixed, fixed.input_pose()), Member(MODEL, body)]
    sampling = sample_members(whole, members, links, None, seed, monitor)
    (best,) = sampling.copies
    poses = join_poses(
        *filter(None, [best.member.pose, *(other.poses[0] for other in sampling.alternatives)])
    )
    poses = Ladder(found.target, body, found.plan.levels, settings).descend(poses, SCORE_ONLY, FINEST)
    support, others = measure_support(found.target, body, poses), sampling.alternatives
    verdicts = [final_verdict(best.verdict, support.shares[0]), *["undetermined"] * len(others)]
    first, *rest = make_solutions(whole, body, poses, np.full(len(verdicts), np.nan), verdicts, support)
    rest = [replace(solution, margin=-other.excess) for solution, other in zip(rest, others, strict=True)]
    return (replace(first, precision=best.precision, margin=best.margin), *rest), sampling
