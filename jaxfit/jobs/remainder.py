"""The density that placed bodies leave, in which the placer searches for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from jaxfit.jobs.fit import Fit, fit_body, glance, look_closer
from jaxfit.jobs.job import Job
from jaxfit.jobs.search import NO_BUDGET, PATIENT, USUAL, Search, rough_searches
from jaxfit.jobs.selection import (
    Obstacle,
    Part,
    obstacles,
)
from jaxfit.keeping import kept_property
from jaxfit.maps.residual import mass_left, molecule_mass
from jaxfit.maps.target import Target
from jaxfit.models.domains import Domain
from jaxfit.models.placement import Placement

MOST_AT_ONCE = 64  # copies of an open molecule that one search looks for; further passes add more

Effort = Literal["glance", "coarse", "finer"]


@dataclass(frozen=True, eq=False)
class Remainder:
    """What some placements leave of the map, and the fits that have been made in it."""

    job: Job
    placements: list[Placement]
    fits: dict[tuple[Domain, Effort], Fit] = field(default_factory=dict)
    rough: dict[Domain, Search] = field(default_factory=dict)

    @kept_property
    def target(self) -> Target:
        return self.job.residual(self.placements)

    @kept_property
    def mass(self) -> float:
        return mass_left(self.job.target, self.target)

    @kept_property
    def obstacles(self) -> list[Obstacle]:
        return obstacles(self.job, self.placements)

    def search_roughly(self, parts: Sequence[Part]) -> None:
        """All at once, for the glances. The user's own choice of a search stands."""
        settings, new = self.job.settings, [part for part in parts if part.domain not in self.rough]
        if new and settings.allows_glances:
            target = self.target
            with self.job.monitor.stage("search"):
                searches = rough_searches(target, [part.body for part in new], settings)
            self.rough.update(zip((part.domain for part in new), searches, strict=True))

    def fit(self, part: Part, copies: int | None, effort: Effort) -> Fit:
        if (part.domain, effort) not in self.fits:
            expected = copies or min(int(molecule_mass(self.target) / part.mass), MOST_AT_ONCE)
            settings, monitor = replace(self.job.settings, solutions=max(10, expected + 4)), self.job.monitor
            if effort == "glance":
                found = glance(self.target, self.rough[part.domain], settings, monitor)
            elif effort == "coarse":
                found = fit_body(self.target, part.body, settings, monitor, budget=NO_BUDGET)
            else:
                found = look_closer(
                    self.fit(part, copies, "coarse"), settings, monitor, PATIENT if copies else USUAL
                )
            self.fits[part.domain, effort] = found
        return self.fits[part.domain, effort]
