import itertools
import math

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

from jaxfit.motif.output import format_evalue
from jaxfit.motif.significance import ColumnPValues, column_ratios, log_alignments, log_p_of_product

SKEWED = np.array([0.31, 0.17, 0.23, 0.29])


def every_column(sites, frequencies):
    """All columns of so many sites, by falling ratio, and their p-values by direct summation."""
    counts = np.indices((sites + 1,) * (len(frequencies) - 1)).reshape(len(frequencies) - 1, -1).T
    counts = np.column_stack([counts, sites - counts.sum(1)])
    counts = counts[counts[:, -1] >= 0]
    ratios = column_ratios(counts, frequencies).round(9)
    order = np.argsort(-ratios)
    counts, ratios = counts[order], ratios[order]
    log_p = gammaln(sites + 1) + (counts * np.log(frequencies) - gammaln(counts + 1)).sum(1)
    return counts, np.logaddexp.accumulate(log_p)[np.searchsorted(-ratios, -ratios, side="right") - 1]


@pytest.mark.parametrize(
    ("frequencies", "sites"),
    [(SKEWED, 2), (SKEWED, 7), (np.array([0.3, 0.2, 0.2, 0.3]), 6), (np.arange(1, 7) / 21, 3)],
)
def test_small_columns_have_the_p_values_of_enumeration(frequencies, sites):
    counts, expected = every_column(sites, frequencies)
    table, ratios = ColumnPValues(frequencies, sites), column_ratios(counts, frequencies)
    found = table.log_p(counts)
    assert np.median(np.abs(found - expected)) < 1e-9
    # Each letter's term is rounded to a bin, so only columns that close in ratio may swap places.
    slack = len(frequencies) * table.step
    for ratio, log_p in zip(ratios, found, strict=True):
        assert log_p >= expected[ratios > ratio + slack].max(initial=-np.inf)
        assert log_p <= expected[ratios >= ratio - slack].max() + 1e-9


@pytest.mark.parametrize("sites", [18, 64, 65, 120])
def test_large_columns_are_close_on_both_sides_of_the_table(sites):
    counts, expected = every_column(sites, SKEWED)
    errors = np.abs(ColumnPValues(SKEWED, 200).log_p(counts) - expected)
    assert np.median(errors) < 0.1
    assert errors.max() < np.log(5)


def test_the_rarest_column_does_not_underflow():
    frequencies = np.array([1e-4, 0.3, 0.3, 0.3999])
    assert ColumnPValues(frequencies, 64).log_p(np.array([[64, 0, 0, 0]])) == pytest.approx(64 * np.log(1e-4))


def test_product_of_p_values():
    logs = np.log(np.random.default_rng(0).random((100_000, 5))).sum(1)
    assert np.exp(log_p_of_product(np.array(-8.0), 5)) == pytest.approx((logs <= -8).mean(), rel=0.03)
    assert log_p_of_product(np.array(-300.0), 12) == pytest.approx(stats.gamma.logsf(300, 12))
    series = logsumexp([k * math.log(5000) - math.lgamma(k + 1) for k in range(3)])
    assert log_p_of_product(np.array(-5000.0), 3) == pytest.approx(series - 5000)


def test_alignments_are_counted_as_by_enumeration():
    places = [3, 0, 50, 7, 1]
    expected = [sum(map(math.prod, itertools.combinations(places, n))) for n in range(6)]
    assert np.exp(log_alignments(np.array(places, float)[:, None]))[:, 0] == pytest.approx(expected, abs=1e-9)


def test_evalues_print_beyond_the_range_of_floats():
    values = [math.log10(4.3e-9), math.log10(9.99), -1234.5, 0]
    assert list(map(format_evalue, values)) == ["4.3e-09", "1.0e+01", "3.2e-1235", "1.0e+00"]
