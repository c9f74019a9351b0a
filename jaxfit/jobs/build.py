"""`build`: place molecules that may bend, bend them into the map, refine their atoms, and judge them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit import cores
from jaxfit.chemistry.library import library
from jaxfit.chemistry.monomers import Dictionary
from jaxfit.jobs.atoms import Refined, RefinedCopy, refine_atoms
from jaxfit.jobs.cross_validation import Trials, cross_validate
from jaxfit.jobs.diagnosis import Diagnosis, check_domains, check_starts
from jaxfit.jobs.hinges import Hinges
from jaxfit.jobs.job import BLURRED, DOMAINS_ONLY, STIFFLY, Job
from jaxfit.jobs.judge import ABOVE_CHANCE, final_verdict
from jaxfit.jobs.loops import rebuild_loops
from jaxfit.jobs.place import Placing, place_molecules
from jaxfit.jobs.refusals import Refusal
from jaxfit.jobs.results import BuiltCopy, BuiltDomain
from jaxfit.jobs.sampling import Sampling, sample_missing
from jaxfit.jobs.sequences import Renamed, place_for_renaming, with_better_sequences
from jaxfit.jobs.trimming import kept_residues, with_loose_residues
from jaxfit.models.body import Body
from jaxfit.models.domains import Domain
from jaxfit.models.model import nearest_rotation
from jaxfit.models.molecule import Molecule
from jaxfit.models.placement import Placement, as_given, untie
from jaxfit.models.shared_sites import on_shared_sites
from jaxfit.refine.bending import Softness, compare_placements
from jaxfit.runtime import threads
from jaxfit.sequences.alignment import Proteins

NOT_THERE = "the map does not show it where it lies; leave out --in-place to search for it"
TELLING_DOMAINS = 4  # that check the voxel size; their errors average out

STIFFNESSES = (4.0, 1.4, 0.5, 0.16)  # nats per Å²: a contact gives by about 0.5, 0.8, 1.4 and 2.5 Å
WORTH_SOFTENING = 0.002  # of the free FSC; for less, the stiffer model stands
TRIAL_STEPS, FINAL_STEPS = 40, 80
# A brief, softer refinement lets a loop cross to its place; the chosen stiffness then takes the noise out.
ANNEALING = (0.3, 1.0)


class Built(NamedTuple):
    copies: dict[Molecule, list[BuiltCopy]]  # of each, those that were built first
    sampling: Sampling | None
    site_warnings: tuple[str, ...]
    details: dict[str, object]  # for run.json


def build_molecules(
    job: Job, dictionary: Dictionary, proteins: Proteins | None, *, in_place: bool, keep_all: bool
) -> tuple[Built, Callable[[], Diagnosis]]:
    """Every copy that was asked for has an entry, and an open molecule has one even if no copy fits.

    The function finishes the diagnosis of the map, which a caller may do beside other work.
    """
    search = place_for_renaming if proteins else place_molecules
    placing = _take_as_given(job) if in_place else search(job)
    telling = _telling_domains(placing.placements)

    def diagnose() -> Diagnosis:
        if not telling:
            return Diagnosis({}) if in_place else placing.explain_failure(job)
        with job.monitor.stage("diagnose"):
            return check_domains(job.target, telling)

    with threads.beside(diagnose) as diagnosed:
        built = _built(job, placing, dictionary, proteins, in_place=in_place, keep_all=keep_all)
        first = diagnosed()

    def finish_diagnosis() -> Diagnosis:
        copies = [copy for own in built.copies.values() for copy in own if copy.model]
        with job.monitor.stage("diagnose"):
            found = check_starts(job.target, copies, first) if telling and not first.warnings else first
        return found._replace(warnings=found.warnings + built.site_warnings)

    return built, finish_diagnosis


def _built(
    job: Job,
    placing: Placing,
    dictionary: Dictionary,
    proteins: Proteins | None,
    *,
    in_place: bool,
    keep_all: bool,
) -> Built:
    sampling = None
    if job.links and not in_place:
        placing, sampling = _place_by_links(job, placing)

    placements, stiffness, trials = placing.placements, None, Trials()
    built, of_atoms = dict[Molecule, list[BuiltCopy]](), dict[str, object]()
    if placements:
        cores.begin(library)  # of rotamers, for the loops and the atoms
        if any(one.molecule.loose.any() for one in placements):
            # Twice, since those that settle into density bring their neighbours nearer to it.
            placements = with_loose_residues(
                job, job.settle(with_loose_residues(job, placements), [(STIFFLY, 0)])
            )
        with job.monitor.stage("bend"):
            trials = _try_stiffnesses(job, placements)
            stiffness = trials.good[0]
            placements = on_shared_sites(_bend_finally(job, placements, stiffness))
        finish = partial(_built_copies, job, dictionary=dictionary, keep_all=keep_all, in_place=in_place)
        finished, of_atoms = finish(placements)
        if proteins and (renamed := with_better_sequences(job, placements, finished, proteins, dictionary)):
            again, of_atoms = finish([one.placement for one in renamed])
            finished = list(map(Renamed.completed, renamed, finished, again))
        for placement, mates in zip(placements, finished, strict=True):
            own = built.setdefault(placement.molecule, [])
            own += [replace(copy, copy=number) for number, copy in enumerate(mates, len(own) + 1)]

    copies = {molecule: built.get(molecule, []) for molecule in job.molecules}
    for molecule, own in copies.items():
        missing = range(len(own) + 1, (molecule.copies or 1) + 1)
        own += [
            BuiltCopy(molecule.name, copy, reason=placing.refusal(molecule, n).reason)
            for n, copy in enumerate(missing)
        ]
    details: dict[str, object] = {
        "in_place": in_place,
        "stiffness": stiffness,
        "cross_validation": trials.records("stiffness"),
        "symmetry_kept": any(one.copies > 1 for one in placements),
        **of_atoms,
    }
    return Built(copies, sampling, tuple(placing.warnings()), details)


def _take_as_given(job: Job) -> Placing:
    """Each molecule once, if the map shows it or one of its domains there. Only domains move before that."""

    def is_shown(placement: Placement) -> bool:
        return any(
            job.significance(placement, part) > ABOVE_CHANCE for part in placement.molecule.tree.walk()
        )

    nudged = job.settle(list(map(as_given, job.molecules)), [(DOMAINS_ONLY, BLURRED), (DOMAINS_ONLY, 0)])
    if shown := list(filter(is_shown, nudged)):
        shown = Hinges(job).hide_absent(job.settle(shown))
    return Placing(shown, {molecule: [Refusal(NOT_THERE)] for molecule in job.molecules})


def _place_by_links(job: Job, placing: Placing) -> tuple[Placing, Sampling | None]:
    """Copies that no search found are sampled as rigid bodies. One that is undetermined stays unbuilt."""
    found = untie(placing.placements)
    if not (sampled := sample_missing(job, found, found)):
        return placing, None
    sampling, new = sampled
    refusals = placing.refusals | {
        one.molecule: [
            Refusal(f"the map and the links leave it undetermined, to {one.finding.precision:.0f} Å")
        ]
        for one in new
        if one.finding.verdict == "undetermined"
    }
    determined = [one for one in new if one.finding.verdict != "undetermined"]
    return placing._replace(placements=placing.placements + determined, refusals=refusals), sampling


def _telling_domains(placements: Sequence[Placement]) -> list[tuple[str, Body]]:
    """The largest that the map shows, in the input's shape. They can check its voxel size."""
    owners = {leaf: one for one in placements[::-1] for leaf in one.molecule.tree.leaves if one.sees(leaf)}
    leaves = sorted(
        owners, key=lambda leaf: (owners[leaf].finding.verdict != "confident", -len(leaf.residues))
    )
    return [
        (owners[leaf].molecule.name, owners[leaf].unbent(leaf).body(leaf.residues))
        for leaf in leaves[:TELLING_DOMAINS]
    ]


def _try_stiffnesses(job: Job, placements: Sequence[Placement]) -> Trials:
    """Bend ever more softly without the held-out shells."""
    band = job.band(placements)
    comparison = compare_placements(band, placements, hold_out=True)

    def attempt(stiffness: float) -> tuple[float, float]:
        nonlocal placements
        placements = job.bend(placements, comparison, Softness(stiffness, TRIAL_STEPS))
        after = compare_placements(band, placements, comparison.mask_zyx)
        return after.work_correlation, after.free_correlation

    return cross_validate(job.monitor, "bending", STIFFNESSES, attempt, WORTH_SOFTENING)


def _bend_finally(job: Job, placements: list[Placement], stiffness: float) -> list[Placement]:
    """Against all shells. Noise is measured once, since a soft model would take some of it for signal."""
    comparison = compare_placements(job.band(placements), placements)
    for factor in ANNEALING:
        placements = job.bend(placements, comparison, Softness(factor * stiffness, FINAL_STEPS))
    return placements


class _Shown(NamedTuple):
    """What the map shows of one placement, and so of all its mates."""

    kept: np.ndarray  # (residues,)
    supported: np.ndarray  # (residues,)
    verdicts: dict[Domain, str]


def _built_copies(
    job: Job, placements: Sequence[Placement], dictionary: Dictionary, *, keep_all: bool, in_place: bool
) -> tuple[list[list[BuiltCopy]], dict[str, object]]:
    """Each placement's mates as they are written, but for their numbers; and what refining atoms chose."""
    everything = [np.ones_like(placement.is_seen) for placement in placements]
    masks = everything if keep_all else kept_residues(job, placements)

    def finish() -> Refined:
        with job.monitor.stage("loops"):
            models = rebuild_loops(job, placements, masks, may_drop=not keep_all)
        with job.monitor.stage("atoms"):
            return refine_atoms(job, placements, models, dictionary)

    with threads.beside(finish) as finished:
        shown = threads.side_by_side(
            lambda pair: _shown(job, *pair), list(zip(placements, masks, strict=True))
        )
        refined = finished()

    atoms = iter(refined.copies)
    return [
        [_built_copy(copy, seen, next(atoms), in_place=in_place) for copy in placement.untied()]
        for placement, seen in zip(placements, shown, strict=True)
    ], refined.details


def _built_copy(copy: Placement, seen: _Shown, atoms: RefinedCopy, *, in_place: bool) -> BuiltCopy:
    molecule = copy.molecule
    start = as_given(molecule) if in_place else copy.unbent(_steadiest(seen.verdicts))
    rotation, translation_xyz = start.rigid_move
    is_doubtful = atoms.is_written & ~seen.supported & ~atoms.is_rebuilt
    return BuiltCopy(
        molecule.name,
        0,
        atoms.model,
        replace(atoms.start, positions_xyz=atoms.start.positions_xyz @ rotation.T + translation_xyz),
        tuple(_domains(start, copy, seen)),
        molecule.labels.ranges(~atoms.is_written),
        molecule.labels.ranges(is_doubtful & (molecule.is_polymer | (molecule.masses > 0))),
        rebuilt=atoms.rebuilt,
    )


def _shown(job: Job, placement: Placement, kept: np.ndarray) -> _Shown:
    supported = job.supported(placement, kept) & placement.is_seen
    leaves = [leaf for leaf in placement.molecule.tree.leaves if kept[leaf.residues].any()]
    verdicts = {leaf: _verdict(job, placement, leaf, supported[leaf.residues].mean()) for leaf in leaves}
    return _Shown(kept, supported, verdicts)


def _verdict(job: Job, placement: Placement, leaf: Domain, supported: float) -> str:
    return final_verdict(placement.finding.verdict, supported, job.significance(placement.unbent(leaf), leaf))


def _steadiest(verdicts: dict[Domain, str]) -> Domain:
    return max(verdicts, key=lambda leaf: (verdicts[leaf] == "confident", len(leaf.residues)))


def _domains(start: Placement, copy: Placement, shown: _Shown) -> Iterator[BuiltDomain]:
    molecule = copy.molecule
    for leaf, verdict in shown.verdicts.items():
        members = molecule.members(leaf) & shown.kept & (molecule.is_polymer | molecule.is_core)
        old_xyz, new_xyz = start.anchors_xyz[members], copy.anchors_xyz[members]
        yield BuiltDomain(
            residues=molecule.labels.ranges(members),
            residue_count=int(members.sum()),
            verdict=verdict,
            supported=float(shown.supported[members].mean()),
            turned_deg=float(
                np.degrees(Rotation.from_matrix(nearest_rotation(old_xyz, new_xyz)).magnitude())
            ),
            rmsd_moved=float(np.sqrt(((new_xyz - old_xyz) ** 2).sum(1).mean())),
            position_xyz=new_xyz.mean(0),
        )
