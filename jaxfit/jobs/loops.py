"""Rebuild the short loops and ends that are wrong or left out, where the map shows them.

A residue is *open* if it is missing, or if its main chain does not agree with the map. Each run of open
residues is taken out of the model and built anew from its neighbours, the *anchors*. If that fails and an
anchor may be to blame, it is tried again with the anchors cut back. Last, the chains are continued from
whatever ends they still have.

A search finds some path through any density. So what it finds is judged by a measure that it did not raise:
the correlation of each residue with the density in and round it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.spatial import KDTree

from jaxfit.jobs.job import Job
from jaxfit.jobs.open_chains import OpenChains, Run
from jaxfit.models.placement import Placement, seen_masses
from jaxfit.models.splicing import Spliced
from jaxfit.ops.vectors import length
from jaxfit.refine.difference import Agreement, Difference, difference_from
from jaxfit.refine.loops import Loop, LoopBuilder
from jaxfit.refine.parts import FINE
from jaxfit.refine.peptides import LONGEST, Stretch
from jaxfit.runtime import threads

# Å of resolution up to which present residues are doubted. Missing ones are built in any fine map, but at 5 Å
# most loops that the map would accept are wrong.
COARSEST_TO_DOUBT = 4.0
LONGEST_END = 12  # residues

# Which residues are open. The main chain of a right residue has a correlation of about 0.85.
SOUND_CORRELATION, DOUBTFUL_CORRELATION, DOUBTFUL_OCCUPANCY = 0.7, 0.5, 0.35
MARGIN, BRIDGED = 2, 2  # residues round a doubtful one, and between two runs, that are open too
CUT_BACKS = (0, 3, 6, 6)  # further residues on either side, for each try
RESIDUES_PER_SEARCH = 6  # a long run that is tried again is searched for several times over

# When the map shows a loop: by its mean correlation and occupancy, and by those of its weakest residues.
# The longer it is, the more paths it has to choose from, and the better it must fit.
SHORT, LONG, SHORT_CORRELATION, LONG_CORRELATION = 12, 28, 0.55, 0.75
REPLACING_CORRELATION, LEAST_OCCUPANCY = 0.68, 0.45
WEAK_RUN, WEAK_CORRELATION, WEAK_OCCUPANCY = 3, 0.45, 0.3
ONLY_PATH = 10.0  # nats over any other path, for which a weak correlation is forgiven, but not in a long run
HOPELESS_CORRELATION = 0.45  # below this, other anchors will not help
CLEAR_CORRELATION, CLEAR_OCCUPANCY = 0.65, 0.5  # all along a new end, which no second anchor checks
MOST_STRAIN, WIDEST_JOINT = 4.0, 0.7  # nats for each residue, and Å between an anchor's atom and the loop's

# When it replaces the present one.
LEAST_LEAD, LEAD_PER_RESIDUE = 5.0, 0.5  # nats; so much a right loop gains from mere freedom
PROMISING, DECISIVE = 0.8, 3.0  # times that: to be tried again; and to be taken even with a weak spot
SAME_PLACE = 1.5  # Å; so far the refinement of all atoms moves a Cα by itself
BUMP, MOST_BUMPS = 2.2, 4  # Å between atoms of main chains, and so many pairs that refinement can part


def rebuild_loops(
    job: Job, placements: Sequence[Placement], kept: Sequence[np.ndarray], *, may_drop: bool = True
) -> list[Spliced]:
    """The model of each placement, with the residues that are `kept` and those that are rebuilt.

    Symmetry mates share their loops, so the model is that of the first. With `may_drop`, residues that the
    map refutes give way to a loop that needs their density.
    """
    all_chains = [OpenChains(*pair, job.bridges) for pair in zip(placements, kept, strict=True)]
    resolution = job.target.resolution
    may_doubt = resolution <= COARSEST_TO_DOUBT
    if resolution <= FINE and any((one.is_free & (may_doubt | ~one.is_seen)).any() for one in all_chains):
        shown = [one.hiding(~own) for one, own in zip(placements, kept, strict=True)]
        rebuilder = _Rebuilder(
            all_chains, difference_from(job.band(placements), *seen_masses(shown)), job.fixed_xyz, may_drop
        )
        runs = {one: _open_runs(one, rebuilder.difference, may_doubt=may_doubt) for one in all_chains}
        for tries, count in enumerate(CUT_BACKS):
            runs = rebuilder.attempt(
                {one: _cut_back(one, own, count) for one, own in runs.items()}, tries=tries
            )
        rebuilder.attempt({one: list(_ends(one)) for one in all_chains}, tries=0)
    return [one.spliced() for one in all_chains]


# Which runs to try


def _open_runs(chains: OpenChains, difference: Difference, *, may_doubt: bool) -> list[Run]:
    """It also marks the residues that are sound."""
    is_doubtful, (atoms_xyz, rows) = chains.is_present & ~chains.is_seen, chains.main_chain(chains.is_free)
    if len(rows):
        seen, groups = np.unique(rows, return_inverse=True)
        occupancies, correlations, _ = difference.agreement(atoms_xyz[0], groups)
        is_doubtful[seen] = may_doubt & (
            (correlations < DOUBTFUL_CORRELATION) | (occupancies < DOUBTFUL_OCCUPANCY)
        )
        chains.is_sound[seen] = (correlations > SOUND_CORRELATION) & ~is_doubtful[seen]
    for _ in range(MARGIN):
        is_doubtful = chains.beside(is_doubtful & chains.is_free)
    is_open = (is_doubtful | ~chains.is_present) & chains.is_free
    touches = chains.beside(is_open)
    for run in chains.runs(~is_open):
        if (
            run.size <= BRIDGED
            and touches[run.rows].all()
            and chains.beside(chains.among([run]))[is_open].sum() == 2
        ):
            is_open[run.rows] = may_doubt
    return chains.runs(is_open)


def _cut_back(chains: OpenChains, runs: Sequence[Run], count: int) -> list[Run]:
    """By up to so many residues on either side. Of a run that cannot be built whole, the parts that can."""
    is_open = chains.among(runs)
    for _ in range(count):
        is_open |= chains.beside(chains.among(run for run in chains.runs(is_open) if run.size < LONGEST - 1))

    def is_loop(run: Run) -> bool:
        return run.size <= LONGEST and None not in chains.anchors(run)

    def parts(run: Run) -> list[Run]:
        """Its gaps, or else its present residues, which are then ends."""
        own = chains.among([run])
        gaps = list(filter(is_loop, chains.runs(own & ~chains.is_present)))
        return gaps or [end for end in chains.runs(own & chains.is_present) if end.size <= LONGEST_END]

    found = (part for run in chains.runs(is_open) for part in ([run] if is_loop(run) else parts(run)))
    return list(filter(chains.is_anchored, found))


def _ends(chains: OpenChains) -> Iterator[Run]:
    """The missing residues next to each end. Those of one gap stay apart, as they were not found to meet."""
    for run in chains.runs(~chains.is_present):
        if count := min(LONGEST_END, run.size if None in chains.anchors(run) else (run.size - 1) // 2):
            sides = {Run(run.first, run.first + count), Run(run.last - count, run.last)}
            yield from filter(chains.is_anchored, sorted(sides))


# Judging what is found


class Verdict(NamedTuple):
    """Residues of a stretch, counted from its first."""

    taken: Run = Run()
    again: Run = Run()  # that are worth another try


def verdict_on(stretch: Stretch, loop: Loop, found: Agreement, *, is_retry: bool) -> Verdict:
    whole, is_end = Run(0, len(stretch.kinds)), len(stretch.anchors_xyz) == 1
    is_possible = loop.strain < MOST_STRAIN * (whole.size + 1) and loop.widest_joint < WIDEST_JOINT
    if is_end and stretch.present_xyz is None:
        return Verdict(_clear_part(found, is_forward=stretch.after_xyz is None) if is_possible else Run())

    correlation, is_there = found.correlations.mean(), found.occupancies.mean() > LEAST_OCCUPANCY
    moves = length(loop.atoms_xyz[:, 1].T - stretch.homes.alphas_xyz)
    leads, needed = 1.0, float(np.interp(whole.size, [SHORT, LONG], [SHORT_CORRELATION, LONG_CORRELATION]))
    if stretch.present_xyz is not None:
        leads = loop.lead / _least_lead(whole.size)
        needed = max(needed, REPLACING_CORRELATION)
        if leads < PROMISING or moves.max() < SAME_PLACE:
            # If no shape fits between these anchors, they may be what is wrong.
            fits_ill = is_there and HOPELESS_CORRELATION < correlation < REPLACING_CORRELATION
            return Verdict(again=whole) if fits_ill and not (is_retry or is_end) else Verdict()
    is_weak = uniform_filter1d(found.occupancies, WEAK_RUN) < WEAK_OCCUPANCY
    is_weak |= (uniform_filter1d(found.correlations, WEAK_RUN) < WEAK_CORRELATION) & (
        loop.margin < ONLY_PATH or whole.size > 2 * SHORT
    )
    if is_possible and is_there and leads >= 1 and correlation > needed:
        if not is_weak.any():
            return Verdict(whole)
        if leads > DECISIVE and not is_end:
            return Verdict(whole, again=Run(is_weak.argmax(), whole.size - is_weak[::-1].argmax()))
    is_near_miss = leads > DECISIVE or (whole.size > SHORT and correlation > SHORT_CORRELATION)
    # Residues that were cut back in vain have come back to their places.
    may_succeed = not is_retry or (not is_end and (is_near_miss or moves[[0, -1]].max() > SAME_PLACE))
    return (
        Verdict(again=whole) if is_there and correlation > HOPELESS_CORRELATION and may_succeed else Verdict()
    )


def _least_lead(size: int) -> float:
    return LEAST_LEAD + LEAD_PER_RESIDUE * size


def _clear_part(found: Agreement, *, is_forward: bool) -> Run:
    """Of a new end. Where the density stops, the last residue in it may lie in a side chain, and is left."""
    is_clear = (found.correlations > DOUBTFUL_CORRELATION) & (found.occupancies > CLEAR_OCCUPANCY)
    is_clear &= uniform_filter1d(found.correlations, WEAK_RUN) > CLEAR_CORRELATION
    size, clear = len(is_clear), int(np.cumprod(is_clear if is_forward else is_clear[::-1]).sum())
    count = size if clear == size else max(clear - 1, 0)
    return Run(0, count) if is_forward else Run(size - count, size)


# Trying them


def _seeds(run: Run, tries: int) -> range:
    """Of the searches for a run that has had so many tries. Each try has seeds of its own."""
    first = tries * LONGEST
    return range(first, first + 1 + (tries > 0) * run.size // RESIDUES_PER_SEARCH)


@dataclass(frozen=True, eq=False)
class _Rebuilder:
    all_chains: Sequence[OpenChains]
    difference: Difference
    fixed_xyz: np.ndarray
    may_drop: bool

    def attempt(self, runs: dict[OpenChains, list[Run]], tries: int) -> dict[OpenChains, list[Run]]:
        """Build all runs in what the rest leaves, take what the map shows, and return those to try again."""
        again: dict[OpenChains, list[Run]] = {chains: [] for chains in runs}
        if not (tasks := [(chains, run) for chains, own in runs.items() for run in own]):
            return again
        are_open = {chains: chains.among(own) for chains, own in runs.items()}
        shared = None if tries else self._builder(are_open)

        def judged(task: tuple[OpenChains, Run]) -> tuple[Loop, Agreement, Verdict]:
            """A run that was cut back is long, and would wander through the density of the others."""
            own, run = task
            unsound = {chains: is_open & ~chains.is_sound for chains, is_open in are_open.items()}
            builder = shared or self._builder(unsound | {own: unsound[own] | own.among([run])})
            loop = builder.build(stretch := own.stretch(run), _seeds(run, tries))
            found = builder.agreement(stretch, loop)
            return loop, found, verdict_on(stretch, loop, found, is_retry=tries > 0)

        results = dict(zip(tasks, threads.side_by_side(judged, tasks), strict=True))
        is_refuted = {chains: chains.among([]) for chains in runs}
        for (chains, run), (loop, *_) in results.items():
            is_refuted[chains][run.rows] = self.may_drop and _least_lead(run.size) < loop.lead < np.inf
        # Where two claim the same density, the surer has it.
        for chains, run in sorted(tasks, key=lambda task: -results[task][1].correlations.mean()):
            loop, found, verdict = results[chains, run]
            taken, retried = (Run(run.first + part.first, run.first + part.last) for part in verdict)
            atoms_xyz = loop.atoms_xyz[verdict.taken.rows]
            if taken.size and self._make_room(chains, taken, atoms_xyz, is_refuted):
                chains.take(taken, atoms_xyz, loop.first_oxygen_xyz)
                chains.is_sound[taken.rows] = found.correlations[verdict.taken.rows] > SOUND_CORRELATION
                is_refuted[chains][run.rows] = False
            elif taken.size:
                retried = run
            again[chains].append(retried)
        return again

    def _builder(self, are_open: dict[OpenChains, np.ndarray]) -> LoopBuilder:
        points = [chains.seen_masses(is_open) for chains, is_open in are_open.items()]
        walls = [
            chains.main_chain(~chains.beside(is_open))[0].reshape(-1, 3)
            for chains, is_open in are_open.items()
        ]
        residual = self.difference.without(*map(np.concatenate, zip(*points, strict=True)))
        return LoopBuilder(self.difference, residual, np.concatenate([*walls, self.fixed_xyz]))

    def _make_room(
        self, own: OpenChains, run: Run, atoms_xyz: np.ndarray, is_refuted: dict[OpenChains, np.ndarray]
    ) -> bool:
        """Drop the refuted residues in a loop's way, unless others are too. Says whether there is room."""
        new_xyz = atoms_xyz[:, :4].reshape(-1, 3)
        tree, in_the_way = KDTree(new_xyz), {}

        def are_bumped(others_xyz: np.ndarray) -> np.ndarray:
            return tree.query(others_xyz, distance_upper_bound=BUMP)[0] < BUMP

        bumps = are_bumped(np.vstack([self.fixed_xyz, *own.placement.mates.move(new_xyz)[1:]])).sum()
        for chains in self.all_chains:
            others_xyz, rows = chains.main_chain(
                ~own.beside(own.among([run])) if chains is own else chains.is_seen
            )
            rows = rows[are_bumped(others_xyz).any(0)]
            in_the_way[chains] = rows[is_refuted[chains][rows]]
            bumps += len(rows) - len(in_the_way[chains])
        if bumps <= MOST_BUMPS:
            for chains, rows in in_the_way.items():
                for refuted in chains.runs(
                    is_refuted[chains]
                ):  # from the first to the last, to leave no crumbs
                    if len(inside := np.intersect1d(rows, refuted.rows)):
                        chains.drop(np.arange(inside[0], inside[-1] + 1))
        return bool(bumps <= MOST_BUMPS)
