"""How far a placement can be believed. Every command's verdicts begin and end here.

A pose is first judged by how it was found: `Evidence.verdicts` for a search, by how far it stands out from
the other poses, and `sampled_verdict` for sampling, by how widely it ranges. It is `doubted` if
it may be another protein, as contest.py and the side chains find out. If it is then refined or bent,
`final_verdict` lowers that verdict to what the map shows where it ended. docs/verdicts.md has the reasons.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxfit.chemistry.results import DISAGREES
from jaxfit.jobs.results import Solution
from jaxfit.maps.grids import values_at
from jaxfit.maps.simulation import share_within
from jaxfit.maps.support import Support
from jaxfit.maps.target import Target
from jaxfit.maps.template import FINE_POINTS
from jaxfit.models.body import PROTEIN_DENSITY, Body, Poses

VERDICTS = ("confident", "ambiguous", "unreliable")
SAME_SITE, SAME_SHAPE = 0.5, 0.95  # overlaps; above the second, poses differ by the body's own symmetry
SAME_BASIN = 0.25  # RMSD, in radii of gyration
CLOSE_SECOND = 1.0  # in z
PAIRS_AT_A_TIME, POSES_AT_A_TIME = 128, 8  # their landmarks, or their samples of mass, then stay in the cache

Measure = TypeVar("Measure", bound=np.ndarray | float)  # of each pose; or a limit for all


class Ranking(NamedTuple):
    poses: Poses
    z_scores: np.ndarray
    leads: np.ndarray
    relative_leads: np.ndarray


class Evidence(NamedTuple, Generic[Measure]):
    """The measures of each pose; docs/verdicts.md explains them."""

    z_scores: Measure
    leads: Measure
    relative_leads: Measure  # over the z-score, so the background's uncertain spread cancels
    significances: Measure  # over what a wrong model reaches
    shares_of_best: Measure  # how well its best part fits, over how well that of the first pose does
    supported: Measure  # the share of residues

    def reaches(self, ways: Sequence["Evidence[float]"]) -> np.ndarray:
        """Whether each pose meets all the limits of at least one of the ways."""
        measures = np.array(self)
        return np.any([(measures >= np.array(least)[:, None]).all(0) for least in ways], axis=0)

    def verdicts(self) -> list[str]:
        return np.select(
            [self.reaches(CONFIDENT), self.reaches(AMBIGUOUS)], VERDICTS[:2], VERDICTS[2]
        ).tolist()


# docs/verdicts.md says how the limits were chosen. Each verdict can be reached in several ways.
ABOVE_CHANCE, MOSTLY, LEAST_Z, ANY = 1.05, 0.5, 4.0, -np.inf
AS_THE_BEST = 0.88  # a bent copy still has a part that fits this well, and the site of a look-alike has not
_CLEAR: Evidence[float] = Evidence(
    z_scores=5,
    leads=1.5,
    relative_leads=0.2,
    significances=ABOVE_CHANCE,
    shares_of_best=AS_THE_BEST,
    supported=MOSTLY,
)
CONFIDENT = (_CLEAR, _CLEAR._replace(z_scores=6, significances=0.6))
# All that a hinged model can reach in its true place.
STANDS_OUT = (*CONFIDENT, _CLEAR._replace(leads=2, supported=0.3))
# Any bundle of helices matches part of another, so without a lead or support a pose must be far above chance.
AMBIGUOUS = (
    *(least._replace(shares_of_best=ANY) for least in CONFIDENT),
    Evidence(
        LEAST_Z, leads=1, relative_leads=ANY, significances=ABOVE_CHANCE, shares_of_best=ANY, supported=0.3
    ),
    Evidence(LEAST_Z, leads=ANY, relative_leads=ANY, significances=1.75, shares_of_best=ANY, supported=ANY),
)
# The best wrong pose of a search reaches a Fisher's z of about this + that × ln(samples), on the same set.
CHANCE_OFFSET, CHANCE_SLOPE = 1.8, 0.72
FEWEST_SAMPLES = 8  # a pose has six parameters and a correlation two, so a smaller body fits anywhere

# Of a sampled pose. docs/crosslinks.md says how these were chosen.
PRECISE, DETERMINED = 5.0, 10.0  # Å; the widest precisions of a confident and of an ambiguous body
CLEAR_MARGIN = 15.0  # nats, or about three links

CLEAR_NATS = 10.0  # by which the map must favour a model over a rival; noise does not give as many

# Of a domain that was bent, which raises any correlation.
CLEAR_SUPPORT = 0.7  # a domain that is in its place seldom has more than its loops unsupported
NEARBY_CHANCE = 0.8  # the significance that chance reaches near a given place, and not in a whole map


def sampled_verdict(precision: float, margin: float) -> str:
    if precision > DETERMINED:
        return "undetermined"
    return "confident" if precision <= PRECISE and margin >= CLEAR_MARGIN else "ambiguous"


def doubted(verdict: str) -> str:
    """Of a body that was found in its place, when something else speaks against it."""
    return "ambiguous" if verdict == "confident" else verdict


def with_sequence(solution: Solution, sequence: str) -> Solution:
    """With what the side chains say of it."""
    verdict = doubted(solution.verdict) if sequence == DISAGREES else solution.verdict
    return replace(solution, verdict=verdict, sequence=sequence)


def final_verdict(found_as: str, supported: float, unbent_significance: float | None = None) -> str:
    """Of a body or a domain where it ended, with this share of its residues supported.

    A domain that was bent has had every chance to fit, so more is asked of it: it must also reach a
    significance when it is laid there in the input's shape.
    """
    if unbent_significance is None:
        return doubted(found_as) if supported < MOSTLY else found_as
    if supported < MOSTLY:
        return "unreliable"
    is_clear = supported >= CLEAR_SUPPORT and unbent_significance >= NEARBY_CHANCE
    return "confident" if is_clear and found_as == "confident" else "ambiguous"


def z_scores(scores: np.ndarray, background: np.ndarray, *, normalised: bool) -> np.ndarray:
    """Robust z-scores; correlations go through Fisher's transformation first."""
    if normalised:
        scores, background = (np.arctanh(np.clip(x, -0.999, 0.999)) for x in (scores, background))
    # The lower half alone gives the spread, since in a small map many background poses find the true site.
    low, middle = np.quantile(background, [0.159, 0.5])
    return (scores - middle) / max(middle - low, 0.15 * abs(middle), 1e-6)


def fisher_z(correlations: np.ndarray, mass: float, resolution: float) -> np.ndarray:
    """Correlations in standard deviations of chance, given the samples that `mass` Da holds.

    Unlike the score, this can be compared between sizes: a small model correlates well by chance.
    """
    return np.arctanh(np.clip(correlations, -0.999, 0.999)) * np.sqrt(_samples(mass, resolution))


def _samples(mass: float, resolution: float) -> float:
    return min(mass / PROTEIN_DENSITY / (resolution / 2) ** 3, FINE_POINTS)


def significances(support: Support, mass: float, resolution: float) -> np.ndarray:
    """For poses of a body of `mass` Da: Fisher's z, over what the best pose of a wrong model reaches."""
    chance = CHANCE_OFFSET + CHANCE_SLOPE * np.log(max(_samples(mass, resolution), 1))
    return fisher_z(support.correlations, mass, resolution) / chance


def weigh_evidence(ranking: Ranking, support: Support, mass: float, resolution: float) -> Evidence:
    shares_of_best = support.well_fitting / max(support.well_fitting[0], 1e-6)
    over_chance = significances(support, mass, resolution) * (_samples(mass, resolution) >= FEWEST_SAMPLES)
    return Evidence(
        ranking.z_scores, ranking.leads, ranking.relative_leads, over_chance, shares_of_best, support.shares
    )


def rank_solutions(
    body: Body, poses: Poses, background: np.ndarray, count: int, *, normalised: bool
) -> Ranking:
    """From poses (best first), up to `count` separate solutions.

    A pose's lead is the largest drop in z anywhere below it, so copies that tie share the drop after
    the last of them; but it is no more than its margin over another pose in the same density. Relative to z,
    a shared drop is measured against the best pose that shares it, or the worse would seem the surer.
    """
    overlap = overlaps(body, poses)
    same = _distances(body.pose_coordinates(poses)) < SAME_BASIN * body.gyration_radius
    kept = np.flatnonzero(unsuppressed(same | (overlap > SAME_SHAPE)))
    poses, same_site = poses.take(kept), overlap[np.ix_(kept, kept)] > SAME_SITE
    np.fill_diagonal(same_site, False)

    z = z_scores(poses.scores, background, normalised=normalised)
    drops = z - np.append(z[1:], min(z[-1], LEAST_Z))
    margins = z - np.where(same_site, z, -np.inf).max(1)
    shared, units = np.maximum.accumulate(drops[::-1])[::-1], np.maximum(z, 1)
    leads = np.minimum(shared, margins)
    relative_leads = np.minimum(shared / units[np.searchsorted(-shared, -shared)], margins / units)

    # A clear loser at one site must not push the winner of another down the list.
    last_site = np.flatnonzero(unsuppressed(same_site) & (z >= LEAST_Z)).max(initial=0)
    shown = np.flatnonzero((margins > -CLOSE_SECOND) | (np.arange(len(z)) > last_site))[:count]
    return Ranking(poses.take(shown), z[shown], leads[shown], relative_leads[shown])


def overlaps(body: Body, poses: Poses) -> np.ndarray:
    """The share of the body under one pose that lies inside it under another, for all pairs."""
    pairs = np.argwhere(np.triu(_distances(poses.centres_xyz) < 1.5 * body.gyration_radius, 1))
    landmarks_xyz = body.landmarks_xyz.T.astype(np.float32)
    within_itself = share_within(body, body.landmarks_xyz)
    shares = np.eye(len(poses.scores))
    for start in range(0, len(pairs), PAIRS_AT_A_TIME):
        first, second = pairs[start : start + PAIRS_AT_A_TIME].T
        turns = poses.rotations[first].mT @ poses.rotations[second]
        shifts_xyz = (
            poses.rotations[first].mT @ (poses.centres_xyz[second] - poses.centres_xyz[first])[..., None]
        )
        relative_xyz = turns.astype(np.float32) @ landmarks_xyz + shifts_xyz.astype(np.float32)
        shares[first, second] = shares[second, first] = share_within(body, relative_xyz.mT) / within_itself
    return shares


def _distances(points: np.ndarray) -> np.ndarray:
    """Between all pairs of rows."""
    centred = points - points.mean(0)
    squares = (centred**2).sum(1)
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * centred @ centred.T, 0))


def shares_in_density(target: Target, body: Body, poses: Poses) -> np.ndarray:
    """The share of the body's atoms, by mass, at which the map is above its contour level."""
    points_xyz, shares = body.mass_sample
    batches = np.split(
        np.arange(len(poses.scores)), range(POSES_AT_A_TIME, len(poses.scores), POSES_AT_A_TIME)
    )
    return np.concatenate(
        [in_density(target, poses.take(batch).place(points_xyz)) @ shares for batch in batches]
    )


def in_density(target: Target, points_xyz: np.ndarray) -> np.ndarray:
    """For points (..., 3), whether the map is above its contour level there."""
    return values_at(target.density, points_xyz, outside=-np.inf) > target.contour


def unsuppressed(conflicts: np.ndarray) -> np.ndarray:
    """In lists that are best first, whether each item conflicts with no earlier one that is kept.

    The conflicts have the shape (..., items, items). The rule is applied to all items at once until nothing
    changes. Each round settles at least one more, and a few rounds settle all.
    """
    with_earlier, kept = np.tril(conflicts, -1), np.ones(conflicts.shape[:-1], bool)
    while not np.array_equal(kept, after := ~(with_earlier & kept[..., None, :]).any(-1)):
        kept = after
    return kept


def make_solutions(
    target: Target, body: Body, poses: Poses, z_scores: np.ndarray, verdicts: list[str], support: Support
) -> tuple[Solution, ...]:
    shares = shares_in_density(target, body, poses)
    columns = (
        poses.scores.tolist(),
        *body.input_transforms(poses),
        poses.centres_xyz,
        z_scores.tolist(),
        shares.tolist(),
        verdicts,
        support.shares.tolist(),
        support.unsupported_ranges(body),
    )
    return tuple(Solution(*row) for row in zip(*columns, strict=True))
