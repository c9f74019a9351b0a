"""What a screen says in the end: the sites that its matches explain, and which model each of them holds.

Merit sets a fold apart from chance, but hardly one paralogue from another. So the models that explain a site
about equally well are bent into it, and the side chains in the map are asked which sequence they are.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxfit.chemistry.results import COARSEST_TESTED, DISAGREES, UNTESTED, joint_verdict
from jaxfit.jobs.job import STIFFLY, Job
from jaxfit.jobs.judge import CLEAR_NATS, SAME_SITE, doubted, with_sequence
from jaxfit.jobs.ranking import Screened
from jaxfit.jobs.results import Ranked
from jaxfit.jobs.selection import overlap_shares
from jaxfit.maps.target import Target
from jaxfit.models.body import Body, Poses
from jaxfit.models.molecule import Molecule
from jaxfit.models.placement import as_given
from jaxfit.refine.bending import Softness
from jaxfit.runtime import threads
from jaxfit.runtime.monitor import Monitor
from jaxfit.sequences.checks import check_sequences
from jaxfit.sequences.profiles import blank_profiles
from jaxfit.settings import Settings

IDENTIFIED, ONE_OF_THESE, RELATIVE, NONE_OF_THESE = (
    "identified",
    "one of these",
    "a relative of",
    "none of these",
)
AS_GOOD = 0.85  # of the best merit at a site; copies of one protein in other states differ by less
MOST_BUILT = 8  # models, from the best site down
COARSEST_COMPARED = 10.0  # Å; there the side chains of two paralogues differ by no more than noise
BENDING = ((STIFFLY, 0.0), (Softness(0.4, steps=40), 0.0))  # softly, lest a misplaced backbone be accused


class Contender(NamedTuple):
    """A model in one site."""

    name: str
    merit: float  # there
    move: tuple[np.ndarray, np.ndarray]  # the rotation and the translation from its input
    sequence: str = UNTESTED
    nats: float = math.nan  # for its sequence against a random one, if it was built


class Site(NamedTuple):
    contenders: tuple[Contender, ...]  # best first

    @property
    def names(self) -> tuple[str, ...]:
        """Of those that the side chains have not ruled out."""
        least = self.contenders[0].nats - CLEAR_NATS
        return tuple(one.name for one in self.contenders if not one.nats <= least)

    @property
    def margin(self) -> float:
        """The leader's nats over the second's; NaN unless both were built."""
        return self.contenders[0].nats - self.contenders[1].nats if self.contenders[1:] else math.nan

    @property
    def words(self) -> str:
        if self.contenders[0].sequence == DISAGREES:
            return RELATIVE
        return IDENTIFIED if len(self.names) == 1 else ONE_OF_THESE


def find_sites(
    matches: Mapping[str, Screened], body_of: Callable[[str], Body], source_of: Mapping[str, str]
) -> list[Site]:
    """Each match's best fit is a site, unless a model that is named already explains that density better.

    Domains of one source are no rivals of each other, so the best stands for those that it overlaps.
    """
    bodies, sites = {name: body_of(name) for name in matches}, list[Site]()
    taken: list[tuple[Body, Poses]] = []
    for name in sorted(matches, key=lambda name: -matches[name].merit):
        place = bodies[name], matches[name].sites.take([0])
        if any(overlap_shares(*place, *other).max() > SAME_SITE for other in taken):
            continue
        taken.append(place)
        there = (_in_place(other, matches[other], bodies[other], place) for other in matches)
        best, *others = sorted(filter(None, there), key=lambda one: -one.merit)
        if all(best.name != one.name for site in sites for one in site.contenders):
            by_source = {source_of[one.name]: one for one in reversed([best, *others])}
            as_good = (one for one in by_source.values() if one.merit >= AS_GOOD * best.merit)
            sites.append(Site(tuple(sorted(as_good, key=lambda one: -one.merit))))
    return sites


def _in_place(name: str, found: Screened, body: Body, place: tuple[Body, Poses]) -> Contender | None:
    """With its best fit that overlaps the place, if it has one."""
    if not (there := np.flatnonzero(overlap_shares(body, found.sites, *place)[:, 0] > SAME_SITE)).size:
        return None
    own, best = np.arctanh(np.clip(found.sites.scores[[there[0], 0]], 1e-6, 0.999))
    (rotation,), (translation_xyz,) = body.input_transforms(found.sites.take(there[:1]))
    return Contender(name, found.merit * own / best, (rotation, translation_xyz))


def ask_side_chains(
    sites: Sequence[Site], molecule_of: Callable[[str], Molecule], target: Target, monitor: Monitor
) -> list[Site]:
    """A model with no rival is built only where the map is fine enough to test a sequence by itself."""
    wanted = [
        one
        for site in sites
        if target.resolution <= (COARSEST_TESTED if len(site.contenders) == 1 else COARSEST_COMPARED)
        for one in site.contenders
    ][:MOST_BUILT]
    molecules = {one.name: molecule_of(one.name) for one in wanted}
    found = threads.side_by_side(lambda one: _built(one, molecules[one.name], target, monitor), wanted)
    built = {id(one): new for one, new in zip(wanted, found, strict=True)}
    asked = ([built.get(id(one), one) for one in site.contenders] for site in sites)
    return [Site(tuple(sorted(own, key=lambda one: np.nan_to_num(-one.nats, nan=np.inf)))) for own in asked]


def _built(contender: Contender, molecule: Molecule, target: Target, monitor: Monitor) -> Contender:
    if not blank_profiles([molecule.model]):  # it has no side chains to ask about
        return contender
    job = Job([molecule], target, target, None, lambda: None, (), Settings(), 0, monitor)
    (bent,) = job.settle([as_given(molecule).moved(*contender.move)], BENDING)
    with monitor.stage("sequence"):
        chains = check_sequences(target, [bent.model()])
    return contender._replace(sequence=joint_verdict(chains), nats=sum(chain.nats for chain in chains))


def final_ranking(
    ranking: Sequence[Ranked], sites: Sequence[Site], source_of: Mapping[str, str]
) -> list[Ranked]:
    """Only a model with a site to itself stays confident. The first site's rivals are put in its order."""
    asked = {one.name: one for site in reversed(sites) for one in site.contenders}
    unrivalled, entries = {source_of[site.names[0]] for site in sites if site.words == IDENTIFIED}, {}
    for entry in ranking:
        solution = entry.solution
        if source_of[entry.name] not in unrivalled:
            solution = replace(solution, verdict=doubted(solution.verdict))
        if found := asked.get(entry.name):
            entry, solution = replace(entry, nats=found.nats), with_sequence(solution, found.sequence)
        entries[entry.name] = replace(entry, solution=solution)
    rivals = [one.name for site in sites[:1] for one in site.contenders]
    in_order = iter(rivals)
    return [entries[next(in_order) if name in rivals else name] for name in entries]
