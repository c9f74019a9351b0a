"""Mend placed chains whose shape in the map differs from the input's by more than bending can reach.

A domain that the map does not bear out is lifted from its chain, and searched for near the others. Symmetry
mates that the map wants in different shapes are untied.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree

from jaxfit.jobs.domain_search import WIDEST_GAP, DomainPose, search_domain
from jaxfit.jobs.job import Job
from jaxfit.jobs.judge import NEARBY_CHANCE
from jaxfit.maps.support import measure_support
from jaxfit.maps.target import Target
from jaxfit.models.body import Poses
from jaxfit.models.domains import Domain
from jaxfit.models.placement import Placement, untie
from jaxfit.runtime.threads import in_order, side_by_side, task_count

SOUND = 0.6  # the share of supported residues from which a domain is taken to be in place
MOST_SOUND = 0.35  # of a part's residues; with more of them in sound domains, it is not moved as one
ROUNDS = 4  # each goes one level down the tree, or one domain further along the chain
SAME_HINGE = 5  # residues; bending soon makes up for so few on the wrong side
SHARED_BY_HALVES = 0.25  # of the supported residues; both sides of a hinge are supported near it
SOME_DENSITY = 0.4  # of what the rest of a chain has

# Of symmetry mates.
EVEN = 0.03  # mates whose correlations differ by less, in every domain, need no trial
BROKEN_SHARE, BROKEN_RESOLUTIONS = 0.05, 0.5  # this share of a free copy must move this far from its mates
BROKEN_SUPPORT = 0.15  # or the supported shares of two mates must differ by this


@dataclass
class Hinges:
    job: Job
    tried: set[tuple[object, Domain]] = field(default_factory=set)  # by each placement's identity

    def mend(self, placements: Sequence[Placement]) -> list[Placement]:
        """The placements, with each domain where it fits best. One that the map lacks is no longer seen."""
        placements = list(placements)
        for _ in range(ROUNDS * self.job.bends):
            lifted, owners_of = self._lift(placements)
            if not owners_of:
                break
            residual, others, is_moved = self.job.residual(lifted), list(lifted), False
            waiting = deque(sorted(owners_of.items(), key=lambda item: -len(item[0].residues)))
            while found_poses := self._first_found(waiting, lifted, residual):
                for owner, found in found_poses.items():
                    lifted[owner] = found.apply(lifted[owner], found.by_support)
                    others[owner] = found.apply(others[owner], found.by_gap)
                residual, is_moved = self.job.residual(lifted), True
            placements = side_by_side(partial(self._showing_what_is_there, residual=residual), lifted)
            if is_moved:
                placements = self._settle_the_better(placements, others)
        return placements

    def _first_found(
        self, waiting: deque[tuple[Domain, list[int]]], lifted: list[Placement], residual: Target
    ) -> dict[int, DomainPose]:
        """Take domains from the queue until one has new poses. Those after it must see what it leaves."""

        def search(item: tuple[Domain, list[int]]) -> dict[int, DomainPose]:
            return search_domain(self.job, lifted, item[1], item[0], residual)

        with closing(in_order(search, list(waiting), task_count())) as searches:
            for found_poses in searches:
                waiting.popleft()
                if found_poses:
                    return found_poses
        return {}

    def _settle_the_better(self, placements: list[Placement], others: list[Placement]) -> list[Placement]:
        """Of two versions of each placement, which differ in their hinges, the one that then fits best."""
        pairs = list(zip(placements, others, strict=True))
        differing = [(a.anchors_xyz != b.anchors_xyz).any(1).sum() > SAME_HINGE for a, b in pairs]
        if not any(differing):
            return self.job.settle(placements)
        others = [replace(other, is_seen=placement.is_seen) for placement, other in pairs]
        settled, versions = side_by_side(self.job.settle, [placements, others])

        def fit(placement: Placement) -> float:
            seen = np.flatnonzero(placement.is_seen & placement.molecule.is_core)
            return float(self.job.support(placement, seen).correlations[0])

        options = zip(settled, versions, differing, strict=True)
        return [
            max(placement, version, key=fit) if differs else placement
            for placement, version, differs in options
        ]

    def join_halves(self, placements: Sequence[Placement]) -> list[Placement]:
        """A search may take each side of a hinge for a copy, and each then keeps the other from its density.

        So of two neighbours that are sound in different domains, the lesser gives way if the other can use
        its place.
        """
        placements = list(placements)
        # Only a molecule that was placed more than once can have halves.
        counts = Counter(placement.molecule for placement in placements)
        repeated = [placement for placement in placements if counts[placement.molecule] > 1]
        sound = dict(side_by_side(lambda one: (one.identity, self._sound_leaves(one)), repeated))
        for pair in combinations(repeated, 2):
            lesser, greater = sorted(pair, key=lambda s: sum(len(d.residues) for d in sound[s.identity]))
            are_both_left = {lesser.identity, greater.identity} <= {
                placement.identity for placement in placements
            }
            if not (are_both_left and _may_be_halves(lesser, greater, sound)):
                continue
            self.tried = {entry for entry in self.tried if entry[0] is not greater.identity}
            mended = self.mend(
                [placement for placement in placements if placement.identity is not lesser.identity]
            )
            whole = next(placement for placement in mended if placement.identity is greater.identity)
            if sound[lesser.identity] & self._sound_leaves(whole):
                placements, sound[whole.identity] = mended, self._sound_leaves(whole)
        return placements

    def hide_absent(self, placements: Sequence[Placement]) -> list[Placement]:
        """`mend` with no search: nothing moves."""
        lifted, owners_of = self._lift(placements)
        if not owners_of:
            return lifted
        residual = self.job.residual(lifted)
        return [self._showing_what_is_there(placement, residual) for placement in lifted]

    def _lift(self, placements: Sequence[Placement]) -> tuple[list[Placement], dict[Domain, list[int]]]:
        """The placements without their doubtful domains, and for each of those the ones that lack it."""
        lifted, owners_of = list(placements), defaultdict(list)
        doubted = side_by_side(lambda placement: list(self._doubted(placement)), placements)
        for owner, placement in enumerate(placements):
            for domain in doubted[owner]:
                self.tried.add((placement.identity, domain))
                owners_of[domain].append(owner)
                lifted[owner] = lifted[owner].hiding(placement.molecule.members(domain))
        return lifted, owners_of

    def _sound_leaves(self, placement: Placement) -> set[Domain]:
        supported = self.job.supported(placement) & placement.is_seen
        return {leaf for leaf in placement.molecule.tree.leaves if supported[leaf.residues].mean() >= SOUND}

    def _doubted(self, placement: Placement) -> Iterator[Domain]:
        """The largest parts that are mostly unsupported, and not yet tried. The best domain always stays."""
        if not (tree := placement.molecule.tree).children:
            return iter(())
        supported = self.job.supported(placement) & placement.is_seen
        best = max(tree.leaves, key=lambda leaf: (supported[leaf.residues].sum(), placement.sees(leaf)))

        def within(domain: Domain) -> Iterator[Domain]:
            leaves = domain.leaves
            sound = sum(len(leaf.residues) for leaf in leaves if supported[leaf.residues].mean() >= SOUND)
            is_doubtful = best not in leaves and sound < MOST_SOUND * len(domain.residues)
            if is_doubtful and (placement.identity, domain) not in self.tried:
                yield domain
            else:
                for child in domain.children:
                    yield from within(child)

        return within(tree)

    def _showing_what_is_there(self, placement: Placement, residual: Target) -> Placement:
        """A domain that was not found elsewhere may still be near its place, and bend into it."""
        if not (lifted := [leaf for leaf in placement.molecule.tree.leaves if not placement.sees(leaf)]):
            return placement
        shares, usual = self.job.in_density(placement, residual), self.job.usual_density(placement)
        for leaf in lifted:
            has_density = shares[leaf.residues].mean() > SOME_DENSITY * usual
            if has_density or self.job.significance(placement, leaf, residual) > NEARBY_CHANCE:
                placement = placement.showing(placement.molecule.members(leaf))
        return placement


def _may_be_halves(a: Placement, b: Placement, sound: dict[object, set[Domain]]) -> bool:
    """Whether they are sound in different domains of one molecule, and those lie near each other."""
    own, others = sound[a.identity], sound[b.identity]
    if a.molecule is not b.molecule or a.copies != b.copies or own & others or not (own and others):
        return False
    a_xyz, b_xyz = (np.concatenate([s.anchors_xyz[d.residues] for d in sound[s.identity]]) for s in (a, b))
    return bool(KDTree(a_xyz).query(b.mates.move(b_xyz))[0].min() < 2 * WIDEST_GAP)


def second_halves(job: Job, placements: Sequence[Placement]) -> list[Placement]:
    """Of rigid copies, which no hinge can join, the lesser of each two that are the sides of one.

    Those meet at the hinge, where they have the same residue, and the map bears out different parts of them.
    """
    halves = []
    for a, b in combinations(placements, 2):
        if a.molecule is not b.molecule or a in halves or b in halves:
            continue
        core = a.molecule.is_core
        if np.linalg.norm(a.anchors_xyz[core] - b.mates.move(b.anchors_xyz[core]), axis=2).min() < WIDEST_GAP:
            own, others = job.supported(a), job.supported(b)
            if (own & others).sum() < SHARED_BY_HALVES * min(own.sum(), others.sum()):
                halves.append(b if own.sum() >= others.sum() else a)
    return halves


def untied_where_broken(job: Job, placements: Sequence[Placement]) -> list[Placement] | None:
    """With those untied whose mates the map wants in different shapes; None if there are none."""
    if not job.bends or all(placement.copies == 1 or _fit_evenly(job, placement) for placement in placements):
        return None
    free, parted = iter(job.settle(untie(placements))), []
    for placement in placements:
        own = [next(free) for _ in range(placement.copies)]
        parted += own if placement.copies > 1 and _have_parted(job, placement, own) else [placement]
    return parted if len(parted) > len(placements) else None


def _fit_evenly(job: Job, placement: Placement) -> bool:
    def spread(leaf: Domain) -> float:
        body = placement.body(leaf.residues)
        centres_xyz = placement.mates.move(body.input_centre_xyz[None])[:, 0]
        poses = Poses(placement.mates.rotations @ body.input_axes, centres_xyz, np.zeros(placement.copies))
        return float(np.ptp(measure_support(job.target, body, poses).correlations))

    return max(side_by_side(spread, placement.molecule.tree.leaves)) <= EVEN


def _have_parted(job: Job, tied: Placement, free: Sequence[Placement]) -> bool:
    core = tied.molecule.is_core
    offsets_xyz = np.array([copy.anchors_xyz for copy in free]) - tied.mates.move(tied.anchors_xyz)
    moved = np.linalg.norm(offsets_xyz[:, core & tied.is_seen], axis=2)
    if (moved > BROKEN_RESOLUTIONS * job.target.resolution).mean(1).max() > BROKEN_SHARE:
        return True
    return bool(np.ptp(side_by_side(lambda copy: job.supported(copy)[core].mean(), free)) > BROKEN_SUPPORT)
