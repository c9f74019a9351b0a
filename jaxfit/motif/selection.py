"""The choice of width and number of sites: the part of a ranked alignment with the least E-value.

The E-value knows neither priors nor a Markov background. With those, the choice goes by the E-value divided
by how much they favour the sites, as in a weighted Bonferroni correction.
"""

from typing import NamedTuple

import numpy as np

from jaxfit.motif.background import Background
from jaxfit.motif.priors import Priors
from jaxfit.motif.significance import EXACT_SITES, ColumnPValues, log_alignments, log_p_of_product
from jaxfit.motif.windows import Windows, rate_places, room

SITE_STEP = 1.02  # between the numbers of sites tried, beyond the exact table


class Alignment(NamedTuple):
    cost: float  # what is minimised
    log_evalue: float
    width: int
    starts: np.ndarray  # in the text, best site first


class Selector:
    def __init__(
        self,
        windows: Windows,
        background: Background,
        priors: Priors | None,
        widths: range,
        min_sites: int | None,
    ) -> None:
        """`min_sites` is None if every sequence with room for a site must have one."""
        self.windows, self.widths, self.min_sites = windows, widths, min_sites
        self.columns = ColumnPValues(background.frequencies, windows.count)
        space = room(windows.forward == windows.size)
        places = np.stack([windows.count_by_sequence(space >= width) for width in widths], -1)
        self.log_alignments = log_alignments(windows.strands * places)
        weighted = widths if priors or background.chains else ()
        self._biases = {w: rate_places(windows, w, space >= w, background, priors).bias for w in weighted}
        steps = np.rint(EXACT_SITES * SITE_STEP ** np.arange(np.log(windows.count) / np.log(SITE_STEP)))
        self._site_counts = np.concatenate([np.arange(EXACT_SITES), steps]).astype(int)

    def letter_counts(self, starts: np.ndarray, width: int) -> np.ndarray:
        """[n - 1, width, size]: the counts of the first n sites."""
        letters = self.windows.text[starts[:, None] + np.arange(width)]
        return np.cumsum(letters[..., None] == np.arange(self.windows.size), axis=0, dtype=np.int32)

    def log_evalue(self, log_product: np.ndarray, width: int, sites: np.ndarray | int) -> np.ndarray:
        return log_p_of_product(log_product, width) + self.log_alignments[sites, self.widths.index(width)]

    def best_part(
        self, scores: np.ndarray, starts: np.ndarray, width: int, longest: np.ndarray
    ) -> Alignment | None:
        """From each sequence's best site. `longest` is the widest site that each still has room for."""
        starts = starts[np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]]
        least = self.min_sites or max(2, len(starts))
        if len(starts) < least:
            return None
        sites = np.unique(np.clip(np.append(self._site_counts, len(starts)), least, len(starts)))
        log_p = self.columns.log_p(self.letter_counts(starts, width)[sites - 1])
        sums = np.pad(np.cumsum(log_p, axis=1), ((0, 0), (1, 0)))
        parts = []
        for kept in range(self.widths[0], width + 1):
            if self.min_sites is None and (longest >= kept).sum() > len(starts):
                continue  # a sequence that was too short would now need a site
            products = sums[:, kept:] - sums[:, :-kept]
            if not self._biases:  # then only the least product can win
                shifts = products.argmin(1, keepdims=True)
                costs = values = self.log_evalue(products.min(1, keepdims=True), kept, sites[:, None])
            else:
                shifts = np.indices(products.shape)[1]
                values = self.log_evalue(products, kept, sites[:, None])
                bias = self._biases[kept][starts[:, None] + shifts[0]]
                costs = values - np.cumsum(bias, axis=0)[sites - 1]
            best = np.unravel_index(costs.argmin(), costs.shape)
            parts.append(Alignment(costs[best], values[best], kept, starts[: sites[best[0]]] + shifts[best]))
        return min(parts, key=lambda part: part.cost)
