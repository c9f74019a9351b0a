"""Find every copy of every molecule. `assemble` and `build` both place in this way.

The work goes in *passes*. In each, every molecule that still lacks copies is searched for in the density
that is left, and its confident fits are placed. The passes go from cheap to dear, and each kind is repeated
for as long as it places anything:

1. coarse searches for whole molecules, and then for their chains and domains; a glance comes first, and
   suffices for a part that stands out clearly;
2. the same without the map's symmetry;
3. finer searches;
4. the best of the fits that are still in doubt.

A part that is found takes the rest of its molecule along. If molecules may bend, they are bent and their
hinges are mended after each pass, so that the next search is made in what density is really left. Last, the
models that look alike contest each other's sites, and one that loses a site is searched for again.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxfit.jobs.contest import contest, doubtful_copies, in_doubt, lesser_copies
from jaxfit.jobs.diagnosis import Diagnosis, explain_failure
from jaxfit.jobs.fit import Fit, quick_fit
from jaxfit.jobs.hinges import Hinges, second_halves, untied_where_broken
from jaxfit.jobs.job import Job
from jaxfit.jobs.judge import SAME_SHAPE, STANDS_OUT, shares_in_density
from jaxfit.jobs.refusals import (
    LEAST_SUPPORTED,
    NO_ROOM,
    ONLY_NOISE,
    OUTDONE,
    SECOND_HALF,
    UNLIKE_ITS_COPIES,
    UNSUPPORTED,
    Refusal,
    doubt,
    lacks_a_chain,
    unlike_a_copy,
)
from jaxfit.jobs.remainder import Remainder
from jaxfit.jobs.selection import CLASH, Candidate, Part, best_set, overlap_shares, parts_of
from jaxfit.maps.simulation import share_within
from jaxfit.maps.support import Support, measure_support
from jaxfit.models.body import make_body
from jaxfit.models.molecule import MOST_COPIES, Molecule
from jaxfit.models.placement import Placement, seen_masses, untie
from jaxfit.refine.bending import begin_preparing
from jaxfit.runtime import threads

# A molecule is *counted* if the user gave its number of copies, and *open* if the map is to decide.
# The density that is left must hold this share of a part's mass. A faint chain weighs less there than it is.
LEAST_ROOM_IF_OPEN, LEAST_ROOM_IF_COUNTED = 0.35, 0.1
LIKE_MASS = 0.5  # of the heaviest part of a wave; a lighter one waits until those are out of its way
LARGEST_WAVE = 16  # parts; each searches all the density that is left, so later ones should find less of it
IN_DENSITY = 0.5  # of the share inside density that the bodies placed so far have
LIKE_ITS_MATES = 0.6  # of the best mate's correlation; a site with less is empty, or holds something else
CONTESTS = 3  # at most; each judges a site among the neighbours that the last one left


class Placing(NamedTuple):
    placements: list[Placement]
    refusals: dict[Molecule, list[Refusal]]  # best first
    best_significance: float = 0.0  # of any search
    confident_fits: Sequence[Candidate] = ()  # of all searches, placed or not
    lesser_sites: Sequence[Candidate] = ()  # that fit a model clearly worse than its others

    def refusal(self, molecule: Molecule, missing: int = 0) -> Refusal:
        """For each of a molecule's missing copies, counted from 0."""
        own = self.refusals.get(molecule) or [Refusal(OUTDONE)]
        return own[min(missing, len(own) - 1)]

    def warnings(self) -> Iterator[str]:
        """About the sites that may hold another protein."""
        contested = Counter((one.molecule.name, one.finding.rival) for one in untie(self.placements))
        for (name, rival), count in contested.items():
            if rival:
                yield f"{rival} explains {count} of the sites of {name} about as well, and may belong there"
        worse = Counter(one.molecule.name for one in untie(self.placements) if one.finding.fits_worse)
        for name, count in worse.items():
            yield f"{name} fits {count} of its sites clearly worse than its best; they may hold a relative"
        for molecule in dict.fromkeys(one.molecule for one in self.lesser_sites):
            empty = [one for one in self.lesser_sites if one.molecule is molecule and self._is_empty(one)]
            if count := sum(one.copies for one in empty):
                yield (
                    f"{molecule.name} fits {count} more site{'s' * (count > 1)} clearly worse, as it would a "
                    "relative's; to place it there all the same, give its number of copies"
                )

    def _is_empty(self, site: Candidate) -> bool:
        body = make_body(*seen_masses(self.placements, fine=False))
        return not site.overlaps(body, body.input_pose()).any()

    def explain_failure(self, job: Job) -> Diagnosis:
        """What may be wrong with the map, if nothing was placed with confidence."""
        bodies = {molecule.name: parts_of(molecule)[0].body for molecule in job.heaviest}
        return explain_failure(
            job.whole, bodies, self.best_significance, job.monitor, hand_is_open=not job.fixed
        )


def place_molecules(job: Job, *, fills_relatives: bool = False) -> Placing:
    """With `fills_relatives`, an open molecule also takes the sites that fit it worse than its others."""
    if _is_hopeless(job):
        return Placing([], {molecule: [Refusal(ONLY_NOISE)] for molecule in job.molecules})
    placer = _Placer(job, Hinges(job), Remainder(job, []), fills_relatives)
    with threads.beside(lambda: job.symmetry):  # which the first searches do not need
        placer.place_all()
    placements, hinges = placer.placements, placer.hinges
    if placer.fruitful_passes > 1:  # a domain that was lost among unbuilt chains may stand out now
        hinges.tried.clear()
        placements = hinges.mend(placements)
    if untied := untied_where_broken(job, placements):
        placements = hinges.mend(untied)
    placements = placer.settle_contests(placements)
    doubtful = [] if fills_relatives else doubtful_copies(job, placements)
    placements = [in_doubt(one, fits_worse=True) if one in doubtful else one for one in placements]
    confident_fits = [one for one in placer.fits if one.finding.verdict == "confident"]
    significance = max([0.0, *placer.significances])
    return Placing(placements, placer.refusals, significance, confident_fits, placer.lesser_sites)


def _is_hopeless(job: Job) -> bool:
    """The envelope of noise is half its box, and every pass would search all of that in vain.

    But a search can find a molecule that is too faint to show by itself, so the heaviest get a quick one.
    """
    if not job.whole.looks_like_noise:
        return False
    bodies = filter(job.target.room.holds, (parts_of(molecule)[0].body for molecule in job.heaviest))
    return not any(quick_fit(job.target, body, job.settings, job.monitor).is_believable for body in bodies)


@dataclass
class _Placer:
    job: Job
    hinges: Hinges
    remainder: Remainder
    fills_relatives: bool
    refusals: dict[Molecule, list[Refusal]] = field(default_factory=dict)
    fits: list[Candidate] = field(default_factory=list)  # the believable ones of all searches
    lesser_sites: list[Candidate] = field(default_factory=list)
    significances: list[float] = field(default_factory=list)  # the best of each search
    fruitful_passes: int = 0
    _finished: set[Molecule] = field(default_factory=set)  # those that are searched for no more
    _is_finer: dict[Molecule, bool] = field(default_factory=dict)  # finer searches go on while they find any
    _doubtful: list[Candidate] = field(default_factory=list)  # of the last pass
    _unbent: dict[object, Candidate] = field(default_factory=dict)  # placed in this pass, by their identities
    _dismissed: list[tuple[Candidate, str]] = field(default_factory=list)  # once they were bent, and why
    _first_supports: dict[Molecule, Support] = field(default_factory=dict)
    _shares_inside: list[float] = field(default_factory=list)  # of what has been placed

    @property
    def placements(self) -> list[Placement]:
        return self.remainder.placements

    def built(self, molecule: Molecule) -> int:
        return sum(one.copies for one in self.placements if one.molecule is molecule)

    def left(self, molecule: Molecule) -> int | None:
        """How many copies are still wanted; None if the map decides."""
        return molecule.copies and molecule.copies - self.built(molecule)

    def place_all(self) -> None:
        molecules = self.job.molecules
        for rank in range(max(len(parts_of(molecule)) for molecule in molecules)):
            # The user knows a counted molecule to be there, so its first searches are made in any case.
            while self._place_confident(self._wanted(rank, needs_room=rank > 0)):
                pass
        # A chain may lie across an axis, or where the map breaks the symmetry.
        while self.job.symmetry and self._place_confident(self._wanted(), symmetric=False):
            pass
        if self.job.bends:  # a further copy in another shape would have shown by its domains
            self._finished |= {
                molecule for molecule in molecules if self.built(molecule) and not molecule.copies
            }
        while self._place_confident(self._wanted()) or self._allow_finer_searches() or self._place_doubtful():
            pass

    def settle_contests(self, placements: list[Placement]) -> list[Placement]:
        """The placements once no site changes hands. One whose site is still contested is not confident."""
        for contests_left in reversed(range(CONTESTS)):
            outcome = contest(self.job, placements, self.fits)
            losers = {one.molecule for one in placements if one not in outcome.placements}
            if not (losers and contests_left):
                break
            self.remainder = Remainder(self.job, self.hinges.mend(outcome.placements))
            while self._place_confident([part for part in self._wanted() if part.molecule in losers]):
                pass
            placements = self.placements
        rivals = outcome.rivals
        return [in_doubt(one, rivals[one].name) if one in rivals else one for one in outcome.placements]

    def _wanted(self, rank: int = 0, *, needs_room: bool = True) -> list[Part]:
        """Of each molecule that may have more copies, the part of this rank if it is worth a search."""
        parts = [
            parts_of(molecule)[rank]
            for molecule in self.job.molecules
            if self.left(molecule) != 0 and rank < len(parts_of(molecule)) and molecule not in self._finished
        ]
        wanted = [part for part in parts if self._is_worth_a_search(part, needs_room=needs_room)]
        for part in (part for part in parts if part not in wanted):
            self.refusals.setdefault(part.molecule, [Refusal(NO_ROOM)])
        return wanted

    def _is_worth_a_search(self, part: Part, *, needs_room: bool) -> bool:
        if not self.job.target.room.holds(part.body):
            return False
        if part.molecule.copies:
            return not needs_room or self.remainder.mass > LEAST_ROOM_IF_COUNTED * part.mass
        # If a placed copy has lost this domain, then any density for it is that copy's, and not a new one's.
        is_lost = any(one.molecule is part.molecule and not one.sees(part.domain) for one in self.placements)
        return not is_lost and self.remainder.mass > LEAST_ROOM_IF_OPEN * part.mass

    def _at_once(self, part: Part) -> int | None:
        """How many copies one search may place.

        The chains of a complex may be alike, and each site of one chain would then bring the whole complex
        along. So the first copy must have its chance to claim its other sites.
        """
        is_piece_of_complex = part.domain is not part.molecule.tree and len(part.molecule.chains) > 1
        return 1 if is_piece_of_complex else self.left(part.molecule)

    def _place_confident(self, parts: Sequence[Part], *, symmetric: bool = True) -> bool:
        """One pass. Says whether it placed any."""
        before, self._doubtful = len(self.placements), []
        for wave in self._waves(parts):
            self.remainder.search_roughly([part for part in wave if not self._is_finer.get(part.molecule)])
            for part in wave if self.job.bends else ():
                begin_preparing(part.molecule)
            found = threads.side_by_side(partial(self._search, symmetric=symmetric), wave)
            candidates = [one for own in found for one in own]
            confident = [one for one in candidates if one.finding.verdict == "confident"]
            self._doubtful += [one for one in candidates if one not in confident]
            self.fits += candidates
            at_once = {part.molecule: copies for part in wave if (copies := self._at_once(part))}
            self._add(best_set(confident, self._limits() | at_once))
        return self._end_pass(before)

    def _waves(self, parts: Sequence[Part]) -> list[list[Part]]:
        """The parts of a wave are searched for in the same density, and compete for its sites.

        Large parts come first, and so leave less for the small ones to be lost in. Open molecules all come in
        the last wave, or the first would take the sites of its look-alikes.
        """
        waves, open_ended = list[list[Part]](), []
        for part in sorted(parts, key=lambda part: -part.mass):
            if self._at_once(part) is None:
                open_ended.append(part)
            elif waves and len(waves[-1]) < LARGEST_WAVE and part.mass > LIKE_MASS * waves[-1][0].mass:
                waves[-1].append(part)
            else:
                waves.append([part])
        return [*waves, open_ended]

    def _allow_finer_searches(self) -> bool:
        """They are dear, so they wait until the coarse ones have stalled. Says whether any is new."""
        untried = [part.molecule for part in self._wanted() if part.molecule not in self._is_finer]
        self._is_finer |= dict.fromkeys(untried, True)
        return bool(untried)

    def _place_doubtful(self) -> bool:
        """Nothing is certain: commit to the best-supported molecule only. Says whether there was any."""
        if not (chosen := best_set(self._doubtful, self._limits())):
            return False
        before, best = len(self.placements), max(chosen, key=lambda one: one.explained / one.copies).molecule
        self._add([one for one in chosen if one.molecule is best])
        if not self._end_pass(before):
            self._finished.add(best)
        return True

    def _limits(self) -> dict[Molecule, int]:
        return {
            molecule: (molecule.copies or MOST_COPIES) - self.built(molecule)
            for molecule in self.job.molecules
        }

    def _search(self, part: Part, *, symmetric: bool) -> list[Candidate]:
        """Most parts stand out at a glance, which costs far less than the coarse search."""
        molecule, copies, remainder = part.molecule, self._at_once(part), self.remainder
        if self._is_finer.get(molecule):
            candidates = self._candidates(part, remainder.fit(part, copies, "finer"), symmetric=symmetric)
            self._is_finer[molecule] = bool(candidates)
            return candidates
        if part.domain in remainder.rough:
            found = remainder.fit(part, copies, "glance")
            candidates = self._candidates(part, found, symmetric=symmetric) if found.is_clear else []
            if any(one.finding.verdict == "confident" for one in candidates):
                return candidates
        return self._candidates(part, remainder.fit(part, copies, "coarse"), symmetric=symmetric)

    def _candidates(self, part: Part, found: Fit, *, symmetric: bool) -> list[Candidate]:
        """The believable poses of one part that clash with nothing in place."""
        molecule, copies, job = part.molecule, self._at_once(part), self.job
        self.significances.append(found.evidence.significances[0])
        if job.bends or not self.built(molecule):  # a later search may find a copy that is bent otherwise
            self._first_supports[molecule] = found.support.take([0])

        least_inside = IN_DENSITY * np.median(self._shares_inside or [0])
        is_hinged = job.bends & found.evidence.reaches(STANDS_OUT)  # bending will mend what is unsupported
        candidates, refused = [], list[Refusal]()
        for index, verdict in enumerate(np.where(is_hinged, "confident", found.evidence.verdicts()).tolist()):
            candidate = Candidate.of(part, found, index, verdict)
            reason = doubt(job, found, index, verdict, least_inside)
            reason = reason or ("" if copies else unlike_a_copy(found, index, self._first_supports[molecule]))
            if not reason and (with_mates := self._with_mates(candidate) if symmetric else candidate):
                candidate = replace(with_mates, poses=with_mates.poses.take(slice(copies or MOST_COPIES)))
                reason = self._obstacle(candidate)
            elif not reason:
                reason = "its symmetry mates run into each other"
            if not reason:
                candidates.append(candidate)
            elif len(refused) < (copies or 1):
                refused.append(Refusal(reason, found.solutions(job.whole, [index])[0]))
        if refused:
            self.refusals[molecule] = refused
        return candidates

    def _with_mates(self, candidate: Candidate) -> Candidate | None:
        """With those of its symmetry mates that are not yet built; None if they run into each other."""
        if self.job.symmetry is None:
            return candidate
        body, orbit = candidate.part.body, self.job.symmetry.orbit(candidate.poses)
        shares = np.tril(overlap_shares(body, orbit, body, orbit), -1)
        # A symmetric body on the axis is its own mate.
        separate = np.flatnonzero(shares.max(1) < SAME_SHAPE**2 * share_within(body, body.landmarks_xyz))
        if (shares[np.ix_(separate, separate)] > CLASH).any():
            return None
        candidate, is_free = replace(candidate, poses=orbit.take(separate)), np.ones(len(separate), bool)
        for obstacle in self.remainder.obstacles:
            is_free &= ~obstacle.blocks(candidate)
        return replace(candidate, poses=candidate.poses.take(is_free)) if is_free.any() else candidate

    def _obstacle(self, candidate: Candidate) -> str:
        for obstacle in self.remainder.obstacles:
            if obstacle.blocks(candidate).any():
                return f"it clashes with {obstacle.name}"
        for dismissed, reason in self._dismissed:
            # Another part may still find a copy there, unless the site is a relative's.
            is_same = dismissed.part.domain is candidate.part.domain
            is_same |= reason == UNLIKE_ITS_COPIES and dismissed.molecule is candidate.molecule
            if is_same and dismissed.clashes_with(candidate):
                return reason
        return ""

    def _add(self, candidates: Sequence[Candidate]) -> None:
        """Until the pass ends, only the part that was found counts as seen."""
        new = []
        for candidate in map(self._without_absent_mates, candidates):
            placement, part = candidate.placement(), candidate.part
            new.append(placement.hiding(~np.isin(np.arange(len(placement.is_seen)), part.domain.residues)))
            self._unbent[placement.identity] = candidate
            self._shares_inside.append(shares_in_density(self.job.target, part.body, candidate.poses).mean())
        if new:
            self.remainder = Remainder(self.job, self.placements + new)
        done, expected = (
            sum(map(self.built, self.job.molecules)),
            sum(m.copies or 1 for m in self.job.molecules),
        )
        self.job.monitor.advance("placing", done, max(done, expected))

    def _without_absent_mates(self, candidate: Candidate) -> Candidate:
        if candidate.copies == 1:
            return candidate
        correlations = measure_support(self.job.target, candidate.part.body, candidate.poses).correlations
        is_there = correlations >= min(LIKE_ITS_MATES * correlations.max(), correlations.max())
        return replace(candidate, poses=candidate.poses.take(is_there))

    def _end_pass(self, before: int) -> bool:
        """Bend what is new, and dismiss what then proves wrong. Says whether there is more than before."""
        if self._unbent and self.job.bends:
            new = [replace(one, is_seen=~one.molecule.loose) for one in self.placements[before:]]
            firsts = {one.molecule: one for one in reversed(new)}
            new = [one for one in new if one is firsts[one.molecule] or not lacks_a_chain(self.job, one)]
            bent = self.hinges.join_halves(self.hinges.mend(self.job.settle(self.placements[:before] + new)))
            self.remainder = Remainder(self.job, self._without_wrong(bent))
        elif self._unbent and len(kept := self._without_wrong(self.placements)) < len(self.placements):
            self.remainder = Remainder(self.job, kept)
        self._unbent = {}
        self.fruitful_passes += len(self.placements) > before
        return len(self.placements) > before

    def _without_wrong(self, placements: list[Placement]) -> list[Placement]:
        """A new placement that draws an objection is dismissed, and its site is not tried again."""
        job = self.job
        new = {one: self._unbent[one.identity] for one in placements if one.identity in self._unbent}
        if job.bends:
            found_by = {one: candidate.part.domain.residues for one, candidate in new.items()}
            shares = threads.side_by_side(lambda one: job.support(one, found_by[one]).shares[0], list(new))
            wrong = {
                one: UNSUPPORTED for one, share in zip(new, shares, strict=True) if share < LEAST_SUPPORTED
            }
        else:
            wrong = {one: SECOND_HALF for one in second_halves(job, placements) if one in new}
        sound = [] if self.fills_relatives else [one for one in placements if one not in wrong]
        lesser = [one for one in lesser_copies(job, sound) if one in new]
        self.lesser_sites += [new[one] for one in lesser]
        wrong |= dict.fromkeys(lesser, UNLIKE_ITS_COPIES)
        for placement, objection in wrong.items():
            self._dismissed.append((new[placement], objection))
            self.refusals[placement.molecule] = [Refusal(objection)]
        return [one for one in placements if one not in wrong]
