"""Which protein a site holds. A search judges one model by itself, and a look-alike passes that test too.

Three rules follow the searches. docs/verdicts.md has the reasons.

1. `contest`: every model that looks like the holder of a site is put there and bent. The sites go to the
   models that make the map likeliest, and a body whose site another explains about as well is in doubt.
2. `lesser_copies`: of a model whose copies the map is to count, one that fits clearly worse than the best,
   even once it is bent, lies in a relative's site.
3. `doubtful_copies`: so may one that one good domain or its faintness has saved, and it is not confident.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from jaxfit.chemistry.results import AGREES, COARSEST_TESTED, joint_verdict
from jaxfit.jobs.hinges import Hinges
from jaxfit.jobs.job import Job
from jaxfit.jobs.judge import CLEAR_NATS, doubted, fisher_z
from jaxfit.jobs.selection import Candidate
from jaxfit.maps.support import noise_variance
from jaxfit.models.molecule import MOST_COPIES, Molecule, per_molecule
from jaxfit.models.placement import Placement
from jaxfit.models.relatives import SAME_PROTEIN, Alignment, align, laid_over, share_a_fold
from jaxfit.refine.bending import compare_placements, misfit_of
from jaxfit.runtime import threads
from jaxfit.sequences.checks import check_sequences

SIMILAR_MASS = 2.0  # a ratio; a model that differs by more cannot explain a site about as well
SAME_CENTRE = 0.5  # radii of gyration between two bodies in one site
LIKE_SCORE = 0.8  # of the holder's, which a search must have given to a model of another fold
CLEAR_SHARE = (
    0.05  # of what the holder explains; in a sharp map, the models' errors weigh more than the noise
)
HOPELESS = 0.5  # of what the holder explains; bending has never brought back a rival that lacked as much

# Once it is bent, a copy in another conformation has a domain with at least 0.94 of the best copy's
# correlation. At 4 to 8 Å, a paralogue's site gives 0.87 to 0.92. Below the second limit, nothing excuses it.
LIKE_THE_BEST, UNLIKE_THE_BEST = 0.92, 0.75
# By this many standard errors two correlations must differ. Few are enough, since they include the model's
# errors, which all copies share. Three would let a small chain pass in its paralogue's site at 6 to 8 Å.
STANDARD_ERRORS = 2.0


class Outcome(NamedTuple):
    placements: list[Placement]  # site by site; one that has kept its site is the same object
    rivals: dict[Placement, Molecule]  # of those that are in doubt, the closest


class Likenesses(NamedTuple):
    """Between different proteins of similar mass, of which at least one holds a site."""

    relatives: dict[tuple[Molecule, Molecule], Alignment]  # in both orders
    strangers: set[tuple[Molecule, Molecule]]  # likewise; they may still look alike in a coarse map


def find_likenesses(molecules: Sequence[Molecule], holders: Set[Molecule]) -> Likenesses:
    """Two models of one protein are no rivals: whichever holds a site, the answer is the same."""
    found, masses = Likenesses({}, set()), {one: one.masses[one.is_core].sum() for one in molecules}
    pairs = [
        (a, b)
        for a, b in combinations(molecules, 2)
        if {a, b} & holders and max(masses[a], masses[b]) <= SIMILAR_MASS * min(masses[a], masses[b])
    ]
    for (a, b), alignment in zip(pairs, threads.side_by_side(lambda pair: align(*pair), pairs), strict=True):
        if not share_a_fold(a, b, alignment):
            found.strangers.update([(a, b), (b, a)])
        elif alignment.identity < SAME_PROTEIN:
            found.relatives.update({(a, b): alignment, (b, a): alignment.reversed()})
    return found


def contest(job: Job, placements: Sequence[Placement], fits: Sequence[Candidate]) -> Outcome:
    """`fits` are the believable ones of all searches, which show where a model of another fold fits too."""
    likenesses = find_likenesses(job.molecules, {one.molecule for one in placements})
    of_each = threads.side_by_side(lambda holder: list(_rivals(job, holder, likenesses, fits)), placements)
    rivals = {(site, rival): laid for site, own in enumerate(of_each) for rival, laid in own}
    if not rivals:
        return Outcome(list(placements), {})
    loose_job, holders = _bendable_job(job), list(map(_bendable, placements))
    leads, explained = _leads(loose_job, holders, rivals)
    if close := {key: laid for key, laid in rivals.items() if leads[key] < HOPELESS * explained[key[0]]}:
        holders = holders if job.bends else loose_job.settle(holders)
        rivals |= (close := _bent_in_turn(loose_job, holders, close))
        bent_leads, bent_explained = _leads(loose_job, holders, close)
        leads, explained = leads | bent_leads, explained | bent_explained

    options = {(site, holder.molecule): 0.0 for site, holder in enumerate(placements)} | leads
    winners, least = _assignment(placements, options)
    outcome = Outcome([], {})
    for site, winner in enumerate(winners):
        holder = placements[site]
        placed = holder if winner is holder.molecule else _as_model(rivals[site, winner], winner)
        outcome.placements.append(placed)
        if others := {
            rival: lead for (at, rival), lead in options.items() if at == site and rival is not winner
        }:
            closest = min(others, key=others.__getitem__)
            without = {key: lead for key, lead in options.items() if key != (site, winner)}
            clear = max(CLEAR_NATS * holder.copies, CLEAR_SHARE * explained[site])
            if others[closest] - options[site, winner] < clear or _has_less(
                placements, without, least + clear
            ):
                outcome.rivals[placed] = closest
    return outcome


def in_doubt(placement: Placement, rival: str = "", *, fits_worse: bool = False) -> Placement:
    """No longer confident, since it may be another protein: the rival, if one was given."""
    finding = placement.finding
    finding = finding._replace(rival=rival or finding.rival, fits_worse=fits_worse or finding.fits_worse)
    return replace(placement, finding=finding._replace(verdict=doubted(finding.verdict)))


def _rivals(
    job: Job, holder: Placement, likenesses: Likenesses, fits: Sequence[Candidate]
) -> Iterator[tuple[Molecule, Placement]]:
    """Each is laid into the holder's site: a relative by its sequence, and any other by its own fit."""
    for rival in job.molecules:
        if alignment := likenesses.relatives.get((rival, holder.molecule)):
            yield rival, laid_over(_bendable_molecule(rival), holder, alignment)
    site_xyz = holder.anchors_xyz[holder.is_seen & holder.molecule.is_core]
    centre_xyz, reach = site_xyz.mean(0), SAME_CENTRE * np.sqrt(site_xyz.var(0).sum())
    as_good = [fit for fit in fits if fit.finding.score > LIKE_SCORE * holder.finding.score]
    for fit in sorted(as_good, key=lambda fit: fit.finding.score):  # the best of each model comes last
        if (fit.molecule, holder.molecule) in likenesses.strangers:
            for mate in np.flatnonzero(np.linalg.norm(fit.poses.centres_xyz - centre_xyz, axis=1) < reach):
                laid = replace(fit, poses=fit.poses.take([int(mate)])).placement()
                yield fit.molecule, _bendable(replace(laid, mates=holder.mates))


Entries = dict[tuple[int, Molecule], Placement]  # by the site's index and the model


def _leads(
    job: Job, holders: list[Placement], rivals: Entries
) -> tuple[dict[tuple[int, Molecule], float], dict[int, float]]:
    """The nats by which the misfit rises with each rival in its site, and with each of those sites empty."""
    with job.monitor.stage("judge"):
        comparison = compare_placements(job.band(holders), holders)

        def misfit_with(site: int, *instead: Placement) -> float:
            return misfit_of(comparison, [*holders[:site], *instead, *holders[site + 1 :]])

        misfit = misfit_of(comparison, holders)
        leads = threads.side_by_side(lambda key: misfit_with(key[0], rivals[key]) - misfit, list(rivals))
        sites = sorted({site for site, _ in rivals})
        explained = threads.side_by_side(lambda site: misfit_with(site) - misfit, sites)
    return dict(zip(rivals, leads, strict=True)), dict(zip(sites, explained, strict=True))


def _bent_in_turn(job: Job, holders: list[Placement], rivals: Entries) -> Entries:
    """In each turn, every site takes one of its rivals, and all bend together."""
    bent: Entries = {}
    while turn := {key[0]: key for key in rivals if key not in bent}:
        settled = job.settle(
            [rivals[turn[site]] if site in turn else one for site, one in enumerate(holders)]
        )
        bent |= {key: settled[site] for site, key in turn.items()}
    return bent


def _assignment(
    sites: Sequence[Placement], options: dict[tuple[int, Molecule], float]
) -> tuple[list[Molecule], float]:
    """One model for each site, within the numbers of copies, and the least sum of nats, which may be ∞."""
    keys = sorted(options, key=lambda key: key[0])
    indices, molecules = np.array([site for site, _ in keys]), [molecule for _, molecule in keys]
    copies, counted = np.array([sites[site].copies for site in indices]), list(dict.fromkeys(molecules))
    uses = [copies * [one is molecule for one in molecules] for molecule in counted]
    found = milp(
        [options[key] for key in keys],
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(indices == np.arange(len(sites))[:, None], 1, 1),
            LinearConstraint(uses, ub=[molecule.copies or MOST_COPIES for molecule in counted]),
        ],
    )
    if not found.success:
        return [], np.inf
    return [molecule for molecule, share in zip(molecules, found.x, strict=True) if share > 0.5], found.fun


def _has_less(sites: Sequence[Placement], options: dict[tuple[int, Molecule], float], nats: float) -> bool:
    """Whether some assignment has. Mostly none would even with any number of copies, which is soon seen."""
    best_of_each = {site: lead for (site, _), lead in sorted(options.items(), key=lambda item: -item[1])}
    return sum(best_of_each.values()) < nats and _assignment(sites, options)[1] < nats


def lesser_copies(job: Job, placements: Sequence[Placement]) -> list[Placement]:
    """Those that fit clearly worse than the best copy in every domain, and not only for being faint."""

    def are_lesser(job: Job, copies: Sequence[Placement]) -> np.ndarray:
        lesser, molecule = np.ones(len(copies), bool), copies[0].molecule
        mass = molecule.masses[molecule.is_core].sum()
        for leaf in molecule.tree.leaves:
            if lesser.any():
                lesser &= _fit_worse(job, copies, leaf.residues, mass, allows_for_noise=True)
        return lesser

    return _unlike_the_best(job, placements, are_lesser)


def doubtful_copies(job: Job, placements: Sequence[Placement]) -> list[Placement]:
    """Those that fit clearly worse than the best copy as a whole, in the residues that both show."""

    def are_doubtful(job: Job, copies: Sequence[Placement]) -> np.ndarray:
        masses = copies[0].molecule.masses
        shown = {copy: np.flatnonzero(copy.is_seen & copy.molecule.is_core) for copy in copies}

        def explained(copy: Placement) -> float:
            own = shown[copy]
            return masses[own].sum() * job.support(copy, own).correlations[0] if len(own) else 0.0

        def is_doubtful(copy: Placement) -> bool:
            shared = np.intersect1d(shown[copy], shown[best])
            return len(shared) > 0 and _fit_worse(job, [copy, best], shared, masses[shared].sum())[0]

        best = copies[int(np.argmax(threads.side_by_side(explained, copies)))]
        return np.array(list(map(is_doubtful, copies)))

    return _unlike_the_best(job, placements, are_doubtful)


def _unlike_the_best(
    job: Job, placements: Sequence[Placement], test: Callable[[Job, Sequence[Placement]], np.ndarray]
) -> list[Placement]:
    """Those that fail a test of an open molecule's copies, unless their side chains agree.

    Rigid ones are bent to be sure.
    """

    def failures(job: Job, placements: Sequence[Placement]) -> np.ndarray:
        fails = np.zeros(len(placements), bool)
        for molecule in (one for one in job.molecules if one.copies is None):
            if len(own := [index for index, one in enumerate(placements) if one.molecule is molecule]) > 1:
                fails[own] = test(job, [placements[index] for index in own])
        return fails

    fails, bent = failures(job, placements), placements
    if fails.any() and not job.bends:
        loose_job = _bendable_job(job)
        bent = Hinges(loose_job).mend(loose_job.settle(list(map(_bendable, placements))))
        fails = failures(loose_job, bent)
    if job.target.resolution <= COARSEST_TESTED:
        for index in np.flatnonzero(fails).tolist():
            fails[index] = joint_verdict(check_sequences(job.target, [bent[index].model()])) != AGREES
    return list(compress(placements, fails))


def _fit_worse(
    job: Job,
    copies: Sequence[Placement],
    residues: np.ndarray,
    mass: float,
    *,
    allows_for_noise: bool = False,
) -> np.ndarray:
    """For each copy, whether these residues of it fit clearly worse than those of the best do.

    The mass, in Da, sets the standard error. Noise alone takes the correlation of a faint copy down to
    √(1 − noise / variance).
    """
    supports = threads.side_by_side(lambda copy: job.support(copy, residues), copies)
    correlations, variances = np.array([(one.correlations[0], one.variances[0]) for one in supports]).T
    best, z = correlations.argmax(), fisher_z(correlations, mass, job.target.resolution)
    is_worse = (correlations < LIKE_THE_BEST * correlations[best]) & (z[best] - z > STANDARD_ERRORS)
    if is_worse.any() and allows_for_noise:
        noiseless = correlations / np.sqrt(
            np.maximum(1 - noise_variance(job.target) / variances, correlations**2)
        )
        is_worse &= noiseless < LIKE_THE_BEST * noiseless[best]
    return is_worse | (correlations < UNLIKE_THE_BEST * correlations[best])


# Rigid models are compared as `build` would bend them, or the one in the right conformation would always win.


def _bendable_molecule(molecule: Molecule) -> Molecule:
    return _loosened(molecule) if molecule.is_rigid else molecule


@per_molecule
def _loosened(molecule: Molecule) -> Molecule:
    return replace(molecule, is_rigid=False)


def _bendable(placement: Placement) -> Placement:
    return replace(placement, molecule=_bendable_molecule(placement.molecule))


def _bendable_job(job: Job) -> Job:
    """Without the links, which would pull a rival out of the site."""
    if job.bends and not job.links:
        return job
    return replace(job, molecules=list(map(_bendable_molecule, job.molecules)), links=())


def _as_model(bent: Placement, molecule: Molecule) -> Placement:
    """Rigid again, if the molecule is."""
    if not molecule.is_rigid:
        return bent
    return replace(bent.unbent(bent.molecule.tree), molecule=molecule, is_seen=~molecule.loose)
