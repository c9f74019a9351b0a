"""What a screen keeps of each body, and how far that stands out from chance.

Nearly all of a library's models are wrong. A wrong model's merit is the greatest of many chance
correlations, so it follows Gumbel's law,

    P(merit > x) = 1 − exp(−exp(−(x − μ) / β)),

whose centre μ depends on the model's mass. The fit of μ and β is robust against a few right models.
A small library has too few wrong models for that, and gets decoys, which are its own models in pieces.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit.jobs.judge import VERDICTS, fisher_z
from jaxfit.jobs.results import Solution
from jaxfit.maps.target import Target
from jaxfit.models.body import Body, Poses, centres_of, make_body
from jaxfit.runtime.monitor import Monitor, Work, digest
from jaxfit.settings import Settings

MOST_SITES = 16  # of one body; enough to see that two look-alikes fit the same places of a symmetric map


class Screened(NamedTuple):
    """A body's best fit, in terms that can be compared between bodies."""

    merit: float
    significance: float
    mass: float  # Da
    solution: Solution
    sites: Poses  # its believable fits, best first
    fully_fitted: bool  # otherwise it is from the first pass


def merit_of(solution: Solution, body: Body, resolution: float) -> float:
    """Only what lies in density counts, or a large model would gain from its size alone."""
    return float(fisher_z(np.array(solution.score), body.masses.sum() * solution.share_inside, resolution))


class SavedRows:
    """The results so far, each under its `body_digest`, so that only a changed file is fitted again."""

    def __init__(self, target: Target, settings: Settings, monitor: Monitor) -> None:
        self._work: Work = lambda: ("ranking", target.resolution, settings.solutions)
        self._monitor = monitor
        self._rows: dict[str, tuple[np.ndarray, str]] = {}
        if saved := monitor.restore(self._work):
            rows = zip(saved["rows"], saved["unsupported"].tolist(), strict=True)
            self._rows = dict(zip(saved["bodies"].tolist(), rows, strict=True))

    def get(self, name: str, body: Body, *, fully_fitted: bool) -> Screened | None:
        row = self._rows.get(name)
        return row and _from_numbers(*row, body, fully_fitted)

    def put(self, name: str, found: Screened) -> None:
        self._rows[name] = _as_numbers(found), found.solution.unsupported

    def offer(self) -> None:
        if rows := dict(self._rows):  # a copy, since other threads may be adding to it
            numbers, unsupported = zip(*rows.values(), strict=True)
            state = {"bodies": list(rows), "rows": numbers, "unsupported": unsupported, "done": len(rows)}
            self._monitor.offer(self._work, {field: np.array(value) for field, value in state.items()})


def body_digest(body: Body, *, fully_fitted: bool) -> str:
    """Of its atoms where their file has them. That is to 0.001 Å, so no rounding of ours shows."""
    input_xyz = body.points_xyz @ body.input_axes.T + body.input_centre_xyz
    thousandths = np.rint(1000 * input_xyz).astype(np.int64)
    return digest(thousandths, body.masses, *(body.residues or ()), fully_fitted)


def _as_numbers(found: Screened) -> np.ndarray:
    best = found.solution
    measures = [found.merit, best.score, best.z_score, best.share_inside, VERDICTS.index(best.verdict)]
    measures += [best.supported, found.significance]
    sites, count = np.full((MOST_SITES, 13), np.nan), len(found.sites.scores)
    sites[:count] = np.column_stack([found.sites.rotations.reshape(count, 9), *found.sites[1:]])
    pose = best.rotation.ravel(), best.translation_xyz, best.position_xyz
    return np.concatenate([measures, *pose, sites.ravel()])


def _from_numbers(numbers: np.ndarray, unsupported: str, body: Body, fully_fitted: bool) -> Screened:
    measures, rotation, translation_xyz, position_xyz, sites = np.split(numbers, [7, 16, 19, 22])
    merit, score, z_score, share, verdict, supported, significance = measures.tolist()
    pose = rotation.reshape(3, 3), translation_xyz, position_xyz
    solution = Solution(score, *pose, z_score, share, VERDICTS[int(verdict)], supported, unsupported)
    sites = sites[~np.isnan(sites)].reshape(-1, 13)
    poses = Poses(sites[:, :9].reshape(-1, 3, 3), sites[:, 9:12], sites[:, 12])
    return Screened(merit, significance, float(body.masses.sum()), solution, poses, fully_fitted)


PIECE_MASS, FEWEST_PIECES = 2500.0, 4  # Da, which is a helix or a hairpin


def decoy_of(body: Body, seed: int) -> Body:
    """The body in pieces, which have changed places and are turned at random.

    It has a protein's size, packing and secondary structure, and so reaches the merit of a wrong model.
    """
    rng, count = np.random.default_rng(seed), max(FEWEST_PIECES, round(body.masses.sum() / PIECE_MASS))
    count = min(count, len(body.masses))
    pieces = np.arange(len(body.masses)) * count // len(body.masses)
    centres_xyz = centres_of(pieces, body.points_xyz, body.masses)
    turned_xyz = Rotation.random(count, rng=rng)[pieces].apply(body.points_xyz - centres_xyz[pieces])
    return make_body(turned_xyz + rng.permutation(centres_xyz)[pieces], body.masses)


CURVED_FROM = 100  # models; a smaller library can only show a straight trend with mass
ROUNDS = 20  # of reweighting, which makes the least squares a fit of the median
SPREAD_BETWEEN = (0.5, 0.85)  # quantiles; the lower half only shows how many models do not fit into the map
LEAST_SPREAD = 0.1  # in merit; copies of one model have no spread, but chance has
FEWEST_TRIED = 1000  # models that a library counts for, so that no model gains from the company it keeps
FALSE_DISCOVERY_RATE = 0.05


def _gumbel_quantile(share: float) -> float:
    return float(-np.log(-np.log(share)))


class Background(NamedTuple):
    trend: np.ndarray  # the median merit, as a polynomial in the logarithm of the mass
    spread: float  # β

    def excesses(self, merits: np.ndarray, masses: np.ndarray) -> np.ndarray:
        """(x − μ) / β."""
        return (merits - np.polyval(self.trend, np.log(masses))) / self.spread + _gumbel_quantile(0.5)

    def q_values(self, merits: np.ndarray, masses: np.ndarray) -> np.ndarray:
        """For each model, the least false-discovery rate at which it is accepted (Benjamini and Hochberg)."""
        p_values = -np.expm1(-np.exp(-np.maximum(self.excesses(merits, masses), -30)))
        worst_first = np.argsort(-p_values, kind="stable")
        rates = p_values[worst_first] * max(len(merits), FEWEST_TRIED) / np.arange(len(merits), 0, -1)
        return np.minimum.accumulate(rates.clip(max=1))[np.argsort(worst_first)]


def fit_background(merits: np.ndarray, masses: np.ndarray) -> Background:
    """Of bodies that are nearly all wrong."""
    straight = _fit(merits, masses, np.ones(len(merits), bool), terms=2)
    if len(merits) < CURVED_FROM:
        return straight
    # A curve would bend to a family of right models that are all among the lightest or the heaviest.
    return _fit(merits, masses, straight.excesses(merits, masses) < _gumbel_quantile(0.99), terms=3)


def _fit(merits: np.ndarray, masses: np.ndarray, shape_the_trend: np.ndarray, *, terms: int) -> Background:
    design, roots = np.vander(np.log(masses), terms), shape_the_trend.astype(float)
    for _ in range(ROUNDS):
        trend = np.linalg.lstsq(design * roots[:, None], merits * roots)[0]
        residuals = merits - design @ trend
        roots = shape_the_trend * np.maximum(abs(residuals), LEAST_SPREAD) ** -0.5
    spread = np.ptp(np.quantile(residuals, SPREAD_BETWEEN)) / np.ptp(
        list(map(_gumbel_quantile, SPREAD_BETWEEN))
    )
    return Background(trend, max(float(spread), LEAST_SPREAD))


def is_match(found: Screened, q_value: float) -> bool:
    return q_value <= FALSE_DISCOVERY_RATE and found.solution.verdict != "unreliable"
