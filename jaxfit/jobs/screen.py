"""`screen`: a first pass over all of a library's bodies, and full fits of the best.

After the first pass they are taken in the order of how far they stand above the background, until many in a
row have come to nothing. So a library of wrong models costs few full fits, and no right model goes without.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, tee
from typing import NamedTuple

import numpy as np

from jaxfit.errors import InputError
from jaxfit.jobs.first_pass import FirstPass, Sketch
from jaxfit.jobs.fit import Fit, fit_body, quick_fit
from jaxfit.jobs.ranking import (
    MOST_SITES,
    Background,
    SavedRows,
    Screened,
    body_digest,
    decoy_of,
    fit_background,
    is_match,
    merit_of,
)
from jaxfit.jobs.results import Solution
from jaxfit.jobs.search import QUICK, USUAL
from jaxfit.maps.target import Target
from jaxfit.models.body import Body, Poses
from jaxfit.refine.poses import BODIES
from jaxfit.runtime import workers
from jaxfit.runtime.monitor import Monitor
from jaxfit.runtime.threads import in_order, side_by_side, task_count
from jaxfit.settings import Settings

Batch = dict[str, Sketch]
NO_POSES = Poses(np.zeros((0, 3, 3)), np.zeros((0, 3)), np.zeros(0))


class Entrant(NamedTuple):
    """A body that is to get a full fit."""

    body: Body
    first: Screened | None  # what the first pass found, if there was one
    is_favourite: bool  # of that pass; it gets all the searches of `fit`, whatever a quick fit would say


class Screener:
    """One map, with what all bodies share. A body that cannot be measured gives the reason, as text."""

    def __init__(self, target: Target, whole: Target, settings: Settings, monitor: Monitor) -> None:
        self.target, self.whole = target, whole
        self.settings = replace(settings, solutions=MOST_SITES)
        self._saved = SavedRows(target, self.settings, monitor)
        self._first = FirstPass(target, whole, settings)
        self.sketcher = self._first.sketcher

    def first_pass(self, named: Iterable[tuple[str, Sketch]]) -> Iterator[dict[str, Screened]]:
        """Batch by batch, the best pose that a rough search leads to, with its exact score."""
        yield from in_order(self._passed, batches(named), task_count())

    def full_fits(self, entrants: Iterable[Entrant]) -> Iterator[Screened | str]:
        """In order, each body's full fit. The pose of its first pass is one more candidate."""
        for found in in_order(self._fitted, entrants, task_count()):
            self.offer_state()
            yield found

    def of_decoys(self, bodies: Sequence[Body], first_seed: int) -> list[Screened]:
        """The first pass of one decoy for each body."""
        decoys = list(map(decoy_of, bodies, count(first_seed)))
        named = zip(map(str, count()), self.sketches(decoys), strict=False)
        found = [row for batch in self.first_pass(named) for row in batch.values()]
        self.offer_state()
        return found

    def sketches(self, bodies: Sequence[Body]) -> list[Sketch]:
        sketch = partial(workers.call, self.sketcher, here=not self.settings.is_plain)
        return side_by_side(sketch, bodies)

    def offer_state(self) -> None:
        self._saved.offer()

    def _passed(self, batch: Batch) -> dict[str, Screened]:
        saved = partial(self._saved.get, fully_fitted=False)
        found = {name: row for name, one in batch.items() if (row := saved(one.digest, one.body))}
        if new := {name: one for name, one in batch.items() if name not in found}:
            fits = self._first.best_fits(list(new.values()))
            for (name, sketch), best in zip(new.items(), fits, strict=True):
                found[name] = self._screened(sketch.body, best, 0.0, NO_POSES, fully_fitted=False)
                self._saved.put(sketch.digest, found[name])
        return {name: found[name] for name in batch}

    def _fitted(self, entrant: Entrant) -> Screened | str:
        body = entrant.body
        digest = body_digest(body, fully_fitted=True)
        if saved := self._saved.get(digest, body, fully_fitted=True):
            return saved
        try:
            fit = self._fit(*entrant)
        except (InputError, MemoryError) as error:
            return str(error) or "out of memory"
        (best,), significance = fit.solutions(self.whole, [0]), float(fit.evidence.significances[0])
        sites = fit.poses.take(np.array(fit.evidence.verdicts()) != "unreliable")
        found = self._screened(body, best, significance, sites, fully_fitted=True)
        self._saved.put(digest, found)
        return found

    def _fit(self, body: Body, first: Screened | None, is_favourite: bool) -> Fit:
        """Most survivors of the first pass are wrong, and a quick fit shows that.

        That misses some rival poses, so a fit that is believable but not clear is made again in earnest.
        """
        if first is None:
            return fit_body(self.target, body, self.settings)
        seed = body.pose_of(first.solution.rotation, first.solution.translation_xyz)
        if is_favourite:
            return fit_body(self.target, body, self.settings, budget=USUAL, seeds=seed)
        fit = quick_fit(self.target, body, self.settings, Monitor(), seed)
        if fit.is_clear or not fit.is_believable:
            return fit
        return fit_body(self.target, body, self.settings, budget=QUICK, seeds=seed)

    def _screened(
        self, body: Body, best: Solution, significance: float, sites: Poses, *, fully_fitted: bool
    ) -> Screened:
        merit = merit_of(best, body, self.target.resolution)
        return Screened(merit, significance, float(body.masses.sum()), best, sites, fully_fitted)


def batches(named: Iterable[tuple[str, Sketch]]) -> Iterator[Batch]:
    """Bodies of one resolution each. Only one unfinished batch is held for each resolution."""
    waiting: defaultdict[float, Batch] = defaultdict(dict)
    for name, sketch in named:
        waiting[sketch.resolution][name] = sketch
        if len(waiting[sketch.resolution]) == BODIES:
            yield waiting.pop(sketch.resolution)
    yield from waiting.values()


PATIENCE = 12  # full fits in a row that find nothing
FEWEST_WRONG, TOPPED_UP = 48, 64  # bodies in the background; with fewer, its spread is off by a fifth
OFFER_GROWTH = 1.02  # of the rows from one offer of state to the next, since each offer copies them all


class Funnel:
    """The results so far, by the name of each body."""

    def __init__(
        self,
        screener: Screener,
        body_of: Callable[[str], Body],
        skip: Callable[[str, str], None],
        monitor: Monitor,
    ) -> None:
        """`skip(name, reason)` is called for each body that cannot be measured."""
        self._screener, self._body_of, self._skip, self._monitor = screener, body_of, skip, monitor
        self._decoys: list[Screened] = []
        self.found: dict[str, Screened] = {}
        self._favourite: str | None = None  # the most promising after the first pass

    def pass_first(self, named: Iterable[tuple[str, Sketch]]) -> None:
        offered = 0
        try:
            for batch in self._screener.first_pass(named):
                self.found |= batch
                if len(self.found) > OFFER_GROWTH * offered:
                    offered = len(self.found)
                    self._screener.offer_state()
        finally:
            self._screener.offer_state()

    def fit_fully(self, named: Iterable[tuple[str, Body]]) -> None:
        for_names, for_bodies = tee(named)
        entrants = (Entrant(body, self.found.get(name), name == self._favourite) for name, body in for_bodies)
        fits = self._screener.full_fits(entrants)
        self._keep((name for name, _ in for_names), fits)

    def fit_survivors(self, shown: int) -> None:
        """The first `shown` of the ranking are fitted as well, since their poses will be written."""
        promising = self._most_promising_first()
        self._favourite = next(iter(promising), None)
        while self.found and (batch := self._due(promising, shown)):
            self._fit_with_progress(batch)

    def _due(self, promising: Sequence[str], shown: int) -> list[str]:
        """All that are known to need a full fit, so that they run side by side. Each hit asks for more."""
        q_values, end = self.q_values(), PATIENCE
        for place, name in enumerate(promising):
            if place < end and name in self.found and _is_hit(self.found[name], q_values[name]):
                end = place + 1 + PATIENCE
        names = dict.fromkeys([*promising[:end], *self.ranked()[:shown]])
        return [name for name in names if name in self.found and not self.found[name].fully_fitted]

    def leaders(self, count: int) -> list[str]:
        """So many of the most promising, and so many of the best: those that `fit_survivors` begins with."""
        return self._most_promising_first()[:count] + self.ranked()[:count]

    def ranked(self) -> list[str]:
        return sorted(self.found, key=lambda name: -self.found[name].merit)

    def q_values(self) -> dict[str, float]:
        q_values = self._background().q_values(*_merits_and_masses(self.found.values()))
        return dict(zip(self.found, q_values.tolist(), strict=True))

    def _most_promising_first(self) -> list[str]:
        if not (names := list(self.found)):
            return []
        promise = self._background().excesses(*_merits_and_masses(self.found.values()))
        return [names[index] for index in np.argsort(-promise, kind="stable")]

    def _background(self) -> Background:
        """Of the bodies that are not confident, and of as many decoys as those leave to be wanted."""
        unsure = [found for found in self.found.values() if found.solution.verdict != "confident"]
        if (wrong := len(unsure) + len(self._decoys)) < FEWEST_WRONG:
            names = np.resize(sorted(self.found), TOPPED_UP - wrong).tolist()
            bodies = {name: self._body_of(name) for name in set(names)}
            self._decoys += self._screener.of_decoys([bodies[name] for name in names], len(self._decoys))
        return fit_background(*_merits_and_masses(unsure + self._decoys))

    def _fit_with_progress(self, names: Sequence[str]) -> None:
        def named() -> Iterator[tuple[str, Body]]:
            for done, name in enumerate(names):
                self._monitor.advance("fitting the best", done, len(names))
                yield name, self._body_of(name)

        self.fit_fully(named())

    def _keep(self, names: Iterable[str], results: Iterable[Screened | str]) -> None:
        for name, result in zip(names, results, strict=True):
            if isinstance(result, str):
                self.found.pop(name, None)
                self._skip(name, result)
            else:
                self.found[name] = result


def _is_hit(found: Screened, q_value: float) -> bool:
    return found.solution.verdict == "confident" or is_match(found, q_value)


def _merits_and_masses(rows: Iterable[Screened]) -> np.ndarray:
    return np.transpose([(found.merit, found.mass) for found in rows])
