"""Alignment against a plain dynamic programme, the ranking of many sequences, and their files."""

import gzip

import numpy as np
import pytest

from jaxfit.chemistry.residues import LETTERS
from jaxfit.errors import InputError
from jaxfit.sequences import alignment
from jaxfit.sequences.alignment import GAP, GAP_AT_BREAK, align, best_sequences, read_proteins
from jaxfit.sequences.profiles import Profile


def profile_of(letters, clarity, rng, breaks=()):
    odds = np.exp(clarity * np.eye(20)[letters] + rng.normal(size=(len(letters), 20)))
    is_joined = ~np.isin(np.arange(len(letters)), [*breaks, len(letters) - 1])
    return Profile(0, 0, None, letters, is_joined, odds / odds.mean(1)[:, None], np.ones(len(letters), bool))


def plain_score(profile, letters):
    table = np.zeros((len(profile.odds) + 1, len(letters) + 1))
    for i, scores in enumerate(profile.scores, 1):
        opening, each = GAP if profile.is_joined[i - 1] else GAP_AT_BREAK
        for j, letter in enumerate(letters, 1):
            skips = (table[i, j - k] - opening - each * (k - 1) for k in range(1, j + 1))
            drops = (table[i - k, j] - GAP[0] - GAP[1] * (k - 1) for k in range(1, i + 1))
            table[i, j] = max(0, table[i - 1, j - 1] + scores[letter], *skips, *drops)
    return table.max()


@pytest.mark.parametrize("seed", range(3))
def test_an_alignment_crosses_an_insertion_a_deletion_and_a_missing_loop(seed):
    rng = np.random.default_rng(seed)
    letters = rng.integers(20, size=100)
    places = np.r_[5:17, 20:32, [-1, -1], 32:44, 84:96]
    profile = profile_of(np.where(places < 0, rng.integers(20, size=50), letters[places]), 6, rng, [37])
    found = align(profile, letters)
    assert found.nats == pytest.approx(plain_score(profile, letters))
    assert (places[found.rows] == found.places).sum() >= 45


def test_the_true_sequence_leads_wherever_it_lies_among_thousands():
    rng = np.random.default_rng(0)
    letters = rng.integers(20, size=60).astype(np.int8)
    profile, others = profile_of(letters, 3, rng), list(rng.integers(20, size=(1500, 99)).astype(np.int8))
    across_chunks = (alignment.CHUNK - alignment.OVERLAP) // 100
    for place in (0, across_chunks, len(others)):
        assert best_sequences(profile, [*others[:place], letters, *others[place:]], 3)[0] == place


def test_no_alignment_runs_from_one_sequence_into_the_next():
    rng = np.random.default_rng(0)
    letters = rng.integers(20, size=60).astype(np.int8)
    assert best_sequences(profile_of(letters, 6, rng), [letters[:30], letters[30:], letters[10:50]], 1) == [2]


PLAIN = ">sp|P1|ONE_HUMAN First protein OS=Homo sapiens\nMKVLEEQWIPF\n>two\nMXKLHW\n"
FORMS = {
    "gzip": gzip.compress(PLAIN.encode()),
    "from Windows": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "with stop signs": PLAIN.replace("PF", "PF*").replace("HW", "HW*").encode(),
    "with selenocysteine": PLAIN.replace("MX", "MU").encode(),
    "aligned": PLAIN.replace("LEEQ", "l--e.\nEQ").encode(),
    "with RNA and an empty record": f">rna\nACGGUUACG\n>none\n{PLAIN}".encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_proteome_read_alike(form, tmp_path):
    (tmp_path / "in").write_bytes(FORMS[form])
    records, letters = read_proteins(tmp_path / "in")
    assert [one[:2] for one in records] == [("sp|P1|ONE_HUMAN", "First protein OS=Homo sapiens"), ("two", "")]
    assert ["".join(f"{LETTERS}X"[kind] for kind in one) for one in letters] == ["MKVLEEQWIPF", "MXKLHW"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"gene": "ATGGCGTTAA"}, "DNA or RNA"),
        ({"a": "MKV?L"}, "position 4"),
        ({}, "no sequence"),
        (["MKV"], "list"),
    ],
)
def test_what_is_no_proteome_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        read_proteins(source)
