"""Where the background's scores end and the particles' begin.

The histogram of a tomogram's best peaks is fitted as two populations, by expectation maximisation.

- The *background* is noise, other molecules and membranes. It is a Gaussian, centred at or below the
  *ceiling*, which is the best score that noise alone would reach in this search.
- The *particles* are Student's t, centred above the ceiling. If they explain too little, there are none.
"""

from typing import NamedTuple

import numpy as np

from jaxfit.cores import one_blas_thread

DEPTH = 1.2  # below the ceiling, where the histogram starts: noise leaves some hundreds of peaks above that
LEAST_BACKGROUND = 64  # peaks; in a small tomogram the histogram starts low enough to hold them
CLEARANCE = 0.7  # above the ceiling, for the middle of the particles
BACKGROUND_SPREADS = (0.3, 1.3)  # the far tail of noise falls as that of a Gaussian of a little over 1
LEAST_SPREAD = 0.9  # of the particles' scores, since noise alone gives them about 1
FREEDOMS = (2, 30)  # of Student's t; long tails hold the particles that lie beside gold, or are damaged
LEAST_GAIN = 6.0  # in log-likelihood, for a population with three parameters
BINS, ROUNDS = 160, 60


class CutOff(NamedTuple):
    score: float  # infinite if no particles stand out
    edges: np.ndarray  # of the histogram's bins
    background: np.ndarray  # the peaks that each population is fitted to have in each bin
    particles: np.ndarray

    def false_chances(self, scores: np.ndarray) -> np.ndarray:
        """For peaks with these scores, the chance that each belongs to the background."""
        shares = np.minimum.accumulate(self.background / (self.background + self.particles))
        return np.interp(scores, (self.edges[1:] + self.edges[:-1]) / 2, shares, left=1)


def noise_ceiling(pose_count: float) -> float:
    """About the largest of so many independent scores of standard deviation 1."""
    return float(np.sqrt(2 * np.log(max(pose_count, 100))))


@one_blas_thread()
def choose_cut_off(scores: np.ndarray, ceiling: float) -> CutOff:
    """The score above which a peak is more likely a particle than not."""
    noise = np.sort(scores[(scores > 1) & (scores < ceiling)])[-LEAST_BACKGROUND:]
    edges = np.geomspace(noise.min(initial=ceiling - DEPTH), 1.1 * scores.max(initial=ceiling + 3), BINS + 1)
    counts, heights = np.histogram(scores, edges)[0], np.sqrt(edges[1:] * edges[:-1])
    # Each population is one of a table of shapes, so a maximisation is a product and an argmax.
    spreads = np.geomspace(*BACKGROUND_SPREADS, 20)[:, None]
    squares = _squared_distances(heights, np.linspace(0, ceiling, 48), spreads)
    backgrounds = _log_shares(-squares / 2, edges)
    middles = np.geomspace(ceiling + CLEARANCE, edges[-1], 80)
    spreads = np.maximum(np.geomspace(0.04, 0.5, 16)[:, None] * middles, LEAST_SPREAD)
    squares = _squared_distances(heights, middles, spreads)
    bumps = _log_shares(np.concatenate([-(one + 1) / 2 * np.log1p(squares / one) for one in FREEDOMS]), edges)

    def fitted(shapes: np.ndarray, own_counts: np.ndarray) -> np.ndarray:
        return own_counts.sum() * np.exp(shapes[np.argmax(shapes @ own_counts)]) + 1e-300

    def from_split(split: float) -> tuple[np.ndarray, np.ndarray]:
        shares = (edges[:-1] > split).astype(float)
        for _ in range(ROUNDS):
            background, particles = fitted(backgrounds, counts * (1 - shares)), fitted(bumps, counts * shares)
            shares = particles / (background + particles)
        return background, particles

    def log_likelihood(populations: tuple[np.ndarray, ...]) -> float:
        return float(counts @ np.log(sum(populations)))

    alone = fitted(backgrounds, counts)
    splits = np.geomspace(ceiling + CLEARANCE, edges[-1], 4)[:-1]
    background, particles = max(map(from_split, splits), key=log_likelihood)
    if log_likelihood((background, particles)) < log_likelihood((alone,)) + LEAST_GAIN:
        return CutOff(np.inf, edges, alone, np.zeros(BINS))
    # Below the ceiling, a wide tail of the particles may outnumber a background that has few peaks.
    are_particles = (particles > background) & (edges[:-1] > ceiling - DEPTH / 2)
    return CutOff(float(edges[:-1][are_particles].min(initial=np.inf)), edges, background, particles)


def _squared_distances(bins: np.ndarray, middles: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Of each bin from each middle, in each of the widths (n, middles); of shape (n × middles, bins)."""
    return (((bins - middles[:, None]) / widths[..., None]) ** 2).reshape(-1, len(bins))


def _log_shares(log_densities: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Of each bin, for each shape."""
    exponents = log_densities - log_densities.max(1, keepdims=True) + np.log(np.diff(edges))
    return exponents - np.log(np.exp(exponents).sum(1, keepdims=True))
