"""The E-value of an alignment: how many alignments as good random sequences would hold.

Each column's log likelihood ratio has a p-value (Hertz and Stormo 1999). The p-value of their product
(Bailey and Gribskov 1998) is multiplied by the number of possible alignments. All is in natural logarithms.
"""

import numpy as np
from scipy.special import erfcx, gammaln, xlogy

EXACT_SITES = 64  # the table's cost grows with the square of this
BINS = 2**14


def column_ratios(counts: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """The log likelihood ratio of columns of letter counts, [..., size]."""
    return xlogy(counts, counts / (counts.sum(-1, keepdims=True) * frequencies)).sum(-1)


class ColumnPValues:
    """The chance that letters drawn from the background give a column with at least a given ratio.

    The ratio is a sum of one term for each letter, plus a constant for each number of sites. So one pass
    of dynamic programming over the letters gives its distribution for all numbers of sites.
    """

    def __init__(self, frequencies: np.ndarray, most_sites: int) -> None:
        self.frequencies, self.most = frequencies, min(most_sites, EXACT_SITES)
        counts, means = np.arange(self.most + 1), self.most * frequencies[:, None]
        self.step = self.most * max(1, -np.log(frequencies.min())) / BINS
        # Poisson deviances: never negative, so that sums only grow.
        self.terms = np.rint((xlogy(counts, counts / means) - counts + means) / self.step).astype(int)
        weights = np.exp(xlogy(counts, means) - gammaln(counts + 1))
        bins = BINS + len(frequencies) + 1
        table = np.zeros((self.most + 1, bins))
        table[0, 0] = 1
        for terms, letter_weights in zip(self.terms, weights, strict=True):
            table, before = np.zeros_like(table), table
            for count, (term, weight) in enumerate(zip(terms, letter_weights, strict=True)):
                table[count:, term:] += weight * before[: self.most + 1 - count, : bins - term]
        tails = np.cumsum(table[:, ::-1], axis=1)[:, ::-1]
        self.log_tails = np.log(np.maximum(tails / tails[:, :1], 1e-300))
        reached = np.flatnonzero(table[-1])
        self._ratios = reached * self.step
        self._excess = self.log_tails[-1, reached] - _log_gamma_tail(len(frequencies) - 1, self._ratios)

    def log_p(self, counts: np.ndarray) -> np.ndarray:
        """For columns of letter counts, [..., size]."""
        sites = counts.sum(-1)
        exact, log_p = sites <= self.most, np.empty(sites.shape)
        keys = self.terms[np.arange(counts.shape[-1]), counts[exact]].sum(-1)
        log_p[exact] = self.log_tails[sites[exact], keys]
        if not exact.all():
            # The chi-square limit, corrected by its error for the table's last column of equal information.
            ratios = column_ratios(counts[~exact], self.frequencies)
            excess = np.interp(ratios * self.most / sites[~exact], self._ratios, self._excess)
            log_p[~exact] = np.minimum(0, _log_gamma_tail(counts.shape[-1] - 1, ratios) + excess)
        return log_p


def log_p_of_product(log_product: np.ndarray, count: int) -> np.ndarray:
    """The chance that `count` independent uniform numbers have a product as small."""
    return _log_gamma_tail(2 * count, -log_product)


def log_alignments(places: np.ndarray) -> np.ndarray:
    """In how many ways 0, 1, 2, ... sites fit into sequences with `places[sequence, width]` windows each."""
    # Kept as ratios of successive numbers, which cannot overflow.
    ratios = np.zeros(places.shape)
    for index, own in enumerate(np.maximum(places, 1e-30)):
        divisors = 1 + own / ratios[:index]
        ratios[: index + 1] += own
        ratios[1 : index + 1] /= divisors
    return np.cumsum(np.log(np.concatenate([np.ones_like(ratios[:1]), ratios])), axis=0)


def _log_gamma_tail(degrees: int, x: np.ndarray) -> np.ndarray:
    """log P(χ² ≥ 2x), by the finite series, which holds where the probability itself underflows."""
    x = np.maximum(x, 1e-12)
    powers = np.arange(degrees // 2) + degrees % 2 / 2
    terms = np.log(x)[..., None] * powers - gammaln(powers + 1)
    if degrees % 2:
        terms = np.concatenate([terms, np.log(erfcx(np.sqrt(x)))[..., None]], -1)
    top = terms.max(-1)
    return top + np.log(np.exp(terms - top[..., None]).sum(-1)) - x
