"""Which refined poses are separate solutions, and how far each can be believed."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.maps.boxes import cut_box
from jaxfit.maps.of_body import share_within
from jaxfit.maps.target import Target
from jaxfit.maps.twins import interpolate
from jaxfit.models.body import PROTEIN_DENSITY, Body, spread_by_weight
from jaxfit.models.poses import Poses
from jaxfit.refine.footprint import FINE_POINTS

VERDICTS = ("confident", "ambiguous", "unreliable")
SAME_SITE, SAME_SHAPE = 0.5, 0.95  # overlaps; above the second, poses differ by the body's own symmetry
SAME_BASIN = 0.25  # RMSD, in radii of gyration
CLOSE_RIVAL = 1.0  # in z


class Evidence(NamedTuple):
    """Four measures of each pose; docs/verdicts.md explains them."""

    z_scores: Any
    leads: Any
    significances: Any
    shares_of_best: Any  # of the best solution's z-score

    def reaches(self, least: "Evidence") -> np.ndarray:
        return np.all([measure >= bar for measure, bar in zip(self, least, strict=True)], axis=0)

    def verdicts(self) -> list[str]:
        return np.select(
            [self.reaches(CONFIDENT), self.reaches(AMBIGUOUS)], VERDICTS[:2], VERDICTS[2]
        ).tolist()


# Chosen on the two calibration sets of experiments/verdict_calibration.py.
CONFIDENT = Evidence(z_scores=5.0, leads=3.0, significances=6.0, shares_of_best=0.55)
AMBIGUOUS = Evidence(z_scores=4.0, leads=-np.inf, significances=5.0, shares_of_best=0.25)


def z_scores(scores: np.ndarray, background: np.ndarray, *, normalised: bool) -> np.ndarray:
    """Robust z-scores; correlations go through Fisher's transformation first."""
    if normalised:
        scores, background = (np.arctanh(np.clip(x, -0.999, 0.999)) for x in (scores, background))
    # The lower half alone gives the spread, since in a small map many background poses find the true site.
    low, middle = np.quantile(background, [0.159, 0.5])
    return (scores - middle) / max(middle - low, 0.15 * abs(middle), 1e-6)


def significance(scores: np.ndarray, mass: np.ndarray | float, resolution: float) -> np.ndarray:
    """Fisher's z of correlations, over as many independent samples as `mass` Da holds at this resolution.

    Unlike the score, it can be compared between sizes: a small model correlates well by chance.
    """
    samples = np.minimum(mass / PROTEIN_DENSITY / (resolution / 2) ** 3, FINE_POINTS)
    return np.arctanh(np.clip(scores, -0.999, 0.999)) * np.sqrt(samples)


def rank_solutions(
    body: Body, poses: Poses, background: np.ndarray, *, normalised: bool, resolution: float
) -> tuple[Poses, Evidence]:
    """From poses (best first), the separate solutions and their evidence.

    A pose's lead is the largest drop in z anywhere below it, so copies that tie share the drop after
    the last of them; but it is no more than its margin over another pose in the same density.
    """
    overlap = overlaps(body, poses)
    coordinates = body.pose_coordinates(poses)
    same = np.linalg.norm(coordinates[:, None] - coordinates, axis=2) < SAME_BASIN * body.gyration_radius
    kept = _unsuppressed(same | (overlap > SAME_SHAPE))
    poses, same_site = poses.take(kept), overlap[np.ix_(kept, kept)] > SAME_SITE
    np.fill_diagonal(same_site, False)

    z = z_scores(poses.scores, background, normalised=normalised)
    drops = z - np.append(z[1:], min(z[-1], AMBIGUOUS.z_scores))
    margins = z - np.where(same_site, z, -np.inf).max(1)
    leads = np.minimum(np.maximum.accumulate(drops[::-1])[::-1], margins)

    # A clear loser at one site must not push the winner of another down the list.
    last_site = max(
        [index for index in _unsuppressed(same_site) if z[index] >= AMBIGUOUS.z_scores], default=0
    )
    shown = np.flatnonzero((margins > -CLOSE_RIVAL) | (np.arange(len(z)) > last_site))
    strengths = (
        significance(poses.scores, body.masses.sum(), resolution) if normalised else np.full(len(z), np.inf)
    )
    evidence = z, leads, strengths, z / max(z[0], 1)
    return poses.take(shown), Evidence(*(measure[shown] for measure in evidence))


def overlaps(body: Body, poses: Poses) -> np.ndarray:
    """The share of the body under one pose that lies inside it under another, for all pairs."""
    distances = np.linalg.norm(poses.centres_xyz[:, None] - poses.centres_xyz, axis=2)
    first, second = np.nonzero(np.triu(distances < 1.5 * body.gyration_radius, 1))
    relative_xyz = (
        poses.place(body.landmarks_xyz)[second] - poses.centres_xyz[first, None]
    ) @ poses.rotations[first]
    shares = np.eye(len(distances))
    shares[first, second] = shares[second, first] = share_within(body, relative_xyz) / share_within(
        body, body.landmarks_xyz
    )
    return shares


def shares_in_density(target: Target, body: Body, poses: Poses) -> np.ndarray:
    """The share of the body's atoms, by mass, at which the map is above its contour level."""
    points_xyz = poses.place(body.points_xyz[spread_by_weight(body.masses, 4096)])
    density, shares = target.density, []
    for index_zyx in density.to_index_zyx(points_xyz):
        # From a box round the pose, since sampling copies what it is given.
        first = np.floor(index_zyx.min(0)).astype(int)
        box = cut_box(density.values_zyx, first, tuple(index_zyx.max(0).astype(int) + 2 - first))
        in_map = ((index_zyx >= 0) & (index_zyx <= np.subtract(density.values_zyx.shape, 1))).all(1)
        shares.append(np.mean(in_map & (interpolate(box, (index_zyx - first).T) > target.contour)))
    return np.array(shares)


def _unsuppressed(conflicts: np.ndarray) -> list[int]:
    kept: list[int] = []
    for index, row in enumerate(conflicts):
        if not row[kept].any():
            kept.append(index)
    return kept
