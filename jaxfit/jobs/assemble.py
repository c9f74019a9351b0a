"""`assemble`: place rigid molecules, refine them together, and sample those that are left in doubt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np

from jaxfit.jobs.diagnosis import Diagnosis, Placed, check_voxel_size
from jaxfit.jobs.job import TELLING_MODELS, Job
from jaxfit.jobs.judge import AS_THE_BEST, final_verdict, make_solutions
from jaxfit.jobs.place import Placing, place_molecules
from jaxfit.jobs.results import Alternative, PlacedModel, Solution
from jaxfit.jobs.sampling import Rearrangement, Sampling, sample_missing
from jaxfit.jobs.selection import Candidate, parts_of
from jaxfit.maps.grids import moved_map
from jaxfit.maps.simulation import solid_of
from jaxfit.maps.support import measure_support
from jaxfit.models.body import Body, Poses, join_poses, make_body
from jaxfit.models.molecule import Molecule
from jaxfit.models.placement import Placement, untie
from jaxfit.refine.bodies import STEPS, refine_together


class Assembly(NamedTuple):
    bodies: dict[Molecule, list[PlacedModel]]  # of each, the placed copies first
    alternatives: tuple[Alternative, ...]
    sampling: Sampling | None
    diagnosis: Diagnosis


def assemble_molecules(job: Job, *, sample: bool) -> Assembly:
    """An open molecule has one entry even if no copy fits. With links, the sampling needs no asking."""
    placing = place_molecules(job)
    placed = untie(placing.placements)
    if job.settings.refine != "none":
        placed = _refined_together(job, placed, STEPS)
    solutions = _judged(job, sorted(placed, key=lambda one: -one.finding.score))

    sampled = None
    is_contested = {one: _is_contested(one, placed, placing.confident_fits) for one in placed}
    is_missing = any(sum(one.molecule is m for one in placed) < (m.copies or 1) for m in job.molecules)
    if sample or (job.links and (is_missing or any(is_contested.values()))):
        sure = [  # of their places; no sampling could tell a relative from the model
            one
            for one, found in solutions.items()
            if (found.verdict == "confident" or one.finding.fits_worse) and not is_contested[one]
        ]
        sampled = sample_missing(job, sure, placed)
    sampling, alternatives = None, []
    if sampled:
        sampling, new = sampled
        # Only a map that is finer than the beads has anything to add to the sampling.
        is_finer = job.target.resolution < sampling.resolution and job.settings.refine != "none"
        placed = _refined_together(job, sure + new, STEPS * is_finer)
        solutions = _judged(job, placed)

    bodies = {molecule: _entries(molecule, solutions, placing) for molecule in job.molecules}
    if sampling:
        rows = [entry.solution for own in bodies.values() for entry in own]
        sampled_rows = [rows.index(solutions[one]) for one in placed[len(sure) :]]
        alternatives = [_alternative(rows, sampled_rows, sampling, other) for other in sampling.alternatives]
    diagnosis = _diagnose(job, bodies, placing)
    warnings = (*diagnosis.warnings, *placing._replace(placements=placed).warnings())
    return Assembly(bodies, tuple(alternatives), sampling, diagnosis._replace(warnings=warnings))


def _body(molecule: Molecule) -> Body:
    return parts_of(molecule)[0].body


def _poses(placements: Sequence[Placement]) -> Poses:
    poses = join_poses(*(_body(one.molecule).pose_of(*one.rigid_move) for one in placements))
    return poses._replace(scores=np.array([one.finding.score for one in placements]))


def _refined_together(job: Job, placements: Sequence[Placement], steps: int) -> list[Placement]:
    """Each with the score that it has beside its neighbours."""
    if not placements:
        return []
    bodies, obstacle = list(map(_body, job.molecules)), None
    if job.fixed:
        fixed = make_body(job.fixed.positions_xyz, job.fixed.masses)
        obstacle = moved_map(solid_of(fixed), fixed.input_axes, fixed.input_centre_xyz)
    owners = np.array([job.molecules.index(one.molecule) for one in placements])
    with job.monitor.stage("joint refinement"), jax.enable_x64(job.settings.precision == "double"):
        poses = refine_together(
            job.target, obstacle, bodies, owners, _poses(placements), job.settings, steps=steps
        )
    refined = []
    for index, one in enumerate(placements):
        (rotation,), (translation_xyz,) = bodies[owners[index]].input_transforms(poses.take([index]))
        finding = one.finding._replace(score=float(poses.scores[index]))
        refined.append(replace(one.straightened().moved(rotation, translation_xyz), finding=finding))
    return refined


def _judged(job: Job, placements: Sequence[Placement]) -> dict[Placement, Solution]:
    """Their support is measured anew, since they have moved."""
    solutions = {}
    for molecule in job.molecules:
        if not (own := [one for one in placements if one.molecule is molecule]):
            continue
        body, poses, findings = _body(molecule), _poses(own), [one.finding for one in own]
        support = measure_support(job.target, body, poses, findings[0].resolution)
        verdicts = list(map(final_verdict, [one.verdict for one in findings], support.shares))
        found = make_solutions(
            job.whole, body, poses, np.array([one.z_score for one in findings]), verdicts, support
        )
        for one, solution in zip(own, found, strict=True):
            solutions[one] = replace(solution, precision=one.finding.precision, margin=one.finding.margin)
    return solutions


def _is_contested(placement: Placement, everything: Sequence[Placement], fits: Sequence[Candidate]) -> bool:
    """Whether another molecule explains its site about as well, or its own fitted a free site as well."""
    molecule = placement.molecule
    copies = _poses([one for one in everything if one.molecule is molecule])
    as_good = [fit for fit in fits if fit.finding.score > AS_THE_BEST * placement.finding.score]
    elsewhere = (
        not fit.overlaps(_body(molecule), copies).any() for fit in as_good if fit.molecule is molecule
    )
    return bool(placement.finding.rival) or any(elsewhere)


def _entries(molecule: Molecule, solutions: dict[Placement, Solution], placing: Placing) -> list[PlacedModel]:
    own = [solution for one, solution in solutions.items() if one.molecule is molecule]
    entries = [PlacedModel(molecule.model, copy, solution) for copy, solution in enumerate(own, 1)]
    for missing in range((molecule.copies or 1) - len(own)):
        entries.append(
            PlacedModel(molecule.model, len(entries) + 1, None, *placing.refusal(molecule, missing))
        )
    return entries


def _alternative(
    rows: Sequence[Solution | None], sampled_rows: Sequence[int], sampling: Sampling, other: Rearrangement
) -> Alternative:
    transforms = [(one.rotation, one.translation_xyz) if one else None for one in rows]
    for row, copy, pose in zip(sampled_rows, sampling.copies, other.poses, strict=True):
        (rotation,), (translation_xyz,) = copy.member.body.input_transforms(pose)
        transforms[row] = rotation, translation_xyz
    return Alternative(tuple(transforms), tuple(sorted(compress(sampled_rows, other.is_moved))), other.excess)


def _diagnose(job: Job, bodies: dict[Molecule, list[PlacedModel]], placing: Placing) -> Diagnosis:
    """The best confident copies of the heaviest molecules check the voxel size. With none, say why."""
    by_mass = sorted(job.molecules, key=lambda molecule: -molecule.masses.sum())
    surest = []
    for molecule in by_mass:
        confident = [
            one.solution for one in bodies[molecule] if one.solution and one.solution.verdict == "confident"
        ]
        surest += [Placed(molecule.name, _body(molecule), solution) for solution in confident[:1]]
    if not surest:
        return placing.explain_failure(job)
    return (
        Diagnosis({})
        if job.settings.refine == "none"
        else check_voxel_size(job.target, surest[:TELLING_MODELS])
    )
