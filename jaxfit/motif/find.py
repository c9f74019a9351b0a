"""`find_motifs`: check the request, read the inputs, search and describe what was found."""

import warnings
from collections.abc import Mapping
from numbers import Integral

import numpy as np

from jaxfit.errors import InputError, InputWarning
from jaxfit.io.fasta import FilePath
from jaxfit.motif.results import Motif, MotifResult, Site
from jaxfit.motif.search import Search
from jaxfit.motif.sequences import (
    DNA,
    Sequences,
    count_background,
    load_sequences,
    read_background,
    read_priors,
)
from jaxfit.motif.significance import Alignment, column_ratios
from jaxfit.motif.windows import lay_out, room
from jaxfit.runtime import process

MIN_WIDTH, MAX_WIDTH = 8, 50
WIDEST = 300  # beyond this, half precision leaves too few steps for the score of one match


def find_motifs(
    sequences: FilePath | Mapping[str, str],
    *,
    mod: str = "zoops",
    revcomp: bool = False,
    nmotifs: int = 1,
    w: int | None = None,
    minw: int | None = None,
    maxw: int | None = None,
    minsites: int | None = None,
    psp: FilePath | None = None,
    bfile: FilePath | None = None,
    alphabet: str | None = None,
) -> MotifResult:
    """Find ungapped motifs in DNA, RNA or protein sequences.

    Args:
        sequences: A FASTA file, or a mapping of names to sequences.
        mod: "oops" for one site in each sequence, or "zoops" for at most one.
        revcomp: Whether to search both strands of DNA.
        nmotifs: How many motifs to find.
        w: The exact width, if it is known.
        minw: Otherwise the least width, by default 8.
        maxw: And the greatest, by default 50.
        minsites: The fewest sites of a motif under "zoops", by default 2.
        psp: A file of position-specific priors, in MEME's format.
        bfile: A file of background frequencies, in MEME's format.
        alphabet: "dna", "protein", or None to tell from the letters.
    """
    _check_options(mod, alphabet, nmotifs, w=w, minw=minw, maxw=maxw, minsites=minsites)
    minw, maxw = _width_limits(w, minw, maxw)
    data = load_sequences(sequences, alphabet)
    if revcomp and data.alphabet != DNA:
        raise InputError("protein sequences have no reverse complement; leave out --revcomp")
    priors = None if psp is None else read_priors(psp, data)
    if bfile is None:
        background = count_background(data, revcomp=revcomp)
    else:
        background = read_background(bfile, data.alphabet, revcomp=revcomp)

    longest = np.array([room(letters == len(data.alphabet)).max(initial=0) for letters in data.letters])
    least = minsites or 2
    if (usable := (longest >= minw).sum()) < least:
        remedy = "lower --minsites" if usable >= 2 else "give more sequences"
        raise InputError(
            f"a motif needs {least} sequences with {minw} unambiguous letters in a row, "
            f"and there are {usable}; {remedy} or lower the width"
        )
    _warn_of_short(data, longest < minw, minw)
    widths = range(minw, min(maxw, np.sort(longest)[-least]) + 1)

    process.configure()
    windows = lay_out(data, min_width=minw, revcomp=revcomp)
    search = Search(windows, background, priors, widths, least if mod == "zoops" else None)
    motifs: list[Motif] = []
    while len(motifs) < nmotifs and (alignment := search.next_motif()):
        motifs.append(_describe(alignment, search, data))
        _warn_of_short(data, (longest >= minw) & (longest < alignment.width), alignment.width)
    if len(motifs) < nmotifs:
        warnings.warn(f"the sequences have room for only {len(motifs)} motif(s)", InputWarning, stacklevel=2)
    seconds = dict(search.monitor.seconds)
    return MotifResult(tuple(motifs), data.alphabet, background.frequencies, revcomp, seconds)


def _check_options(mod: str, alphabet: str | None, nmotifs: int, **from_two: int | None) -> None:
    if mod not in ("oops", "zoops"):
        raise InputError(f"there is no model {mod!r}; use 'oops' or 'zoops'")
    if alphabet not in (None, "dna", "protein"):
        raise InputError(f"there is no alphabet {alphabet!r}; use 'dna' or 'protein'")
    limits = [(name, value, 2) for name, value in from_two.items() if value is not None]
    for name, value, least in [("nmotifs", nmotifs, 1), *limits]:
        if not isinstance(value, Integral) or value < least:
            raise InputError(f"--{name} is {value!r}; give a whole number of at least {least}")


def _width_limits(w: int | None, minw: int | None, maxw: int | None) -> tuple[int, int]:
    if w is not None and (minw or maxw):
        raise InputError("--w fixes the width; give either it, or --minw and --maxw")
    minw = w or minw or min(MIN_WIDTH, maxw or MIN_WIDTH)
    maxw = w or maxw or max(MAX_WIDTH, minw)
    if minw > maxw:
        raise InputError(f"--minw {minw} is above --maxw {maxw}; swap them")
    if maxw > WIDEST:
        raise InputError(f"a width of {maxw} is too large; give at most {WIDEST}")
    return minw, maxw


def _warn_of_short(data: Sequences, short: np.ndarray, width: int) -> None:
    if short.any():
        message = (
            f"skipped {short.sum()} sequence(s) without {width} unambiguous letters in a row, "
            f"first {data.names[short.argmax()]!r}"
        )
        warnings.warn(message, InputWarning, stacklevel=3)


def _describe(alignment: Alignment, search: Search, data: Sequences) -> Motif:
    windows, width, symbols = search.windows, alignment.width, np.array(list(data.alphabet))
    positions, reverse = windows.locate(alignment.starts, width)
    owners = windows.sequence_at(positions)
    sites = tuple(
        Site(
            data.names[owner],
            "-" if other_strand else "+",
            int(position - windows.offsets[owner] + 1),
            "".join(symbols[windows.text[start : start + width]]),
        )
        for owner, other_strand, position, start in zip(
            owners, reverse, positions, alignment.starts, strict=True
        )
    )
    counts = search.selector.letter_counts(alignment.starts, width)[-1]
    return Motif(
        "".join(symbols[counts.argmax(1)]),
        counts / len(sites),
        sites,
        float(column_ratios(counts, search.background.frequencies).sum()),
        float(alignment.log_evalue / np.log(10)),
    )
