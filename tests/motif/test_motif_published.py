"""Against the first motifs that MEME 4.12 reports for its own test inputs."""

import csv

import numpy as np
import pytest
from Bio.Data.IUPACData import ambiguous_dna_values
from Bio.Seq import reverse_complement

from jaxfit.io.fasta import read_records
from jaxfit.motif import find_motifs
from jaxfit.motif.sequences import count_background, load_sequences
from jaxfit.motif.significance import Selector, column_ratios
from jaxfit.motif.windows import lay_out

pytestmark = pytest.mark.data


@pytest.fixture(scope="module")
def folder(data_dir):
    return data_dir / "sequences"


@pytest.fixture(scope="module")
def crp_sites(folder):
    with (folder / "crp0_zoops_sites.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def agreement(ours, theirs):
    """The share of their DNA consensus that ours has too, at the best shift and strand."""
    margin = " " * len(theirs)
    return max(
        np.mean([a in ambiguous_dna_values[b] for a, b in zip(text[shift:], theirs, strict=False)])
        for text in (margin + ours + margin, margin + reverse_complement(ours) + margin)
        for shift in range(len(ours) + len(theirs))
    )


def assert_statistics(llr, log10_evalue, their_llr, their_evalue):
    assert llr == pytest.approx(their_llr, rel=0.01)
    assert log10_evalue == pytest.approx(np.log10(their_evalue), abs=1)


@pytest.mark.parametrize(
    ("mod", "consensus"), [("oops", "GTGAYSYNKTTCACA"), ("zoops", "TKTGANCNABNTCACAHWT")]
)
def test_crp(folder, crp_sites, mod, consensus):
    (motif,) = find_motifs(folder / "crp0.s.gz", mod=mod, revcomp=True).motifs
    assert agreement(motif.consensus, consensus) >= 0.8
    assert abs(motif.width - len(consensus)) <= 4
    # The site is nearly a palindrome, so compare middles, whatever the strand.
    middles = {site.sequence: site.start + motif.width / 2 for site in motif.sites}
    shifts = [middles.get(row["sequence"], np.inf) - int(row["start"]) - 19 / 2 for row in crp_sites]
    assert (np.abs(shifts) <= 4).sum() >= 15


def test_statistics_of_memes_own_crp_sites(folder, crp_sites):
    data = load_sequences(folder / "crp0.s.gz", None)
    background, windows = count_background(data, revcomp=True), lay_out(data, min_width=19, revcomp=True)
    counts = np.zeros((19, 4), int)
    for row in crp_sites:
        letters = data.letters[data.names.index(row["sequence"])][int(row["start"]) - 1 :][:19]
        counts[np.arange(19), letters if row["strand"] == "+" else 3 - letters[::-1]] += 1
    selector = Selector(windows, background, None, range(19, 20), 2)
    log_evalue = selector.log_evalue(selector.columns.log_p(counts).sum(), 19, 18)
    llr = column_ratios(counts, background.frequencies).sum()
    assert_statistics(llr, log_evalue / np.log(10), 191, 4.3e-9)


def test_ino(folder):
    (motif,) = find_motifs(folder / "INO_up800.s.gz", revcomp=True).motifs
    assert agreement(motif.consensus, "KGSKGCATGTGAAAABT") >= 0.9
    assert (motif.width, len(motif.sites)) == (17, 7)


def test_ino_statistics_under_the_letter_frequencies_of_yeast(folder, tmp_path):
    (tmp_path / "yeast").write_text("A 0.324\nC 0.176\nG 0.176\nT 0.324\n")  # of non-coding DNA
    (motif,) = find_motifs(folder / "INO_up800.s.gz", revcomp=True, w=17, bfile=tmp_path / "yeast").motifs
    assert_statistics(motif.llr, motif.log10_evalue, 117, 2.6e-2)


def test_lipocalin(folder):
    (motif,) = find_motifs(folder / "lipocalin.s.gz", mod="oops").motifs
    theirs = [list("ACDEFGHIKLMNPQRSTVWY").index(letter) for letter in "GACPEVKPVENFDISKFAGTWYEIAK"]
    # With five sites there are ties, so each of their letters need only be among the commonest.
    assert (motif.probabilities[np.arange(26), theirs] == motif.probabilities.max(1)).all()
    assert_statistics(motif.llr, motif.log10_evalue, 244, 5.0e-6)


def test_the_prior_brings_out_a_motif_that_runs_of_a_hide(folder):
    options = {"revcomp": True, "minw": 7, "maxw": 12, "minsites": 5}
    (plain,) = find_motifs(folder / "psp_test.s.gz", **options).motifs
    (guided,) = find_motifs(folder / "psp_test.s.gz", psp=folder / "psp_test.psp.gz", **options).motifs
    assert agreement(plain.consensus, "AAAAAAA") == 1
    assert guided.consensus in ("GCTTATGTAA", "TTACATAAGC")


def test_klf1_in_the_middles_of_its_peaks(folder):
    peaks = {words[0]: text[200:300] for words, text in read_records(folder / "Klf1.s.gz")[:150]}
    with pytest.warns(UserWarning, match="skipped"):
        found = find_motifs(peaks, revcomp=True, minw=8, maxw=20)
    assert agreement(found.motifs[0].consensus, "CCACACCC") == 1
