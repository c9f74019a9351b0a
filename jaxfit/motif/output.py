"""The files of a result: motifs.meme, sites.tsv and a logo for each motif."""

import csv
import math
import re
from pathlib import Path

from jaxfit.motif.logo import draw_logo
from jaxfit.motif.results import MotifResult
from jaxfit.motif.sequences import DNA

# Where the list separator is a comma or semicolon, a spreadsheet starts a new cell after one.
_FORMULA_START = re.compile(r'(^|[,;])(?=[\s"]*[-=+@＝＋－＠])')


def write_files(result: MotifResult, folder: Path) -> None:
    (folder / "motifs.meme").write_text(meme_text(result), encoding="ascii")
    with (folder / "sites.tsv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(["motif", "sequence", "strand", "start", "site"])
        for number, motif in enumerate(result.motifs, 1):
            for name, *rest in motif.sites:
                writer.writerow([number, _FORMULA_START.sub(r"\1'", str(name)), *rest])
    for number, motif in enumerate(result.motifs, 1):
        title = f"Motif {number}: {len(motif.sites)} sites, E = {format_evalue(motif.log10_evalue)}"
        draw_logo(motif.probabilities, result.alphabet, title, folder / f"logo_{number}.png")


def meme_text(result: MotifResult) -> str:
    """MEME's minimal motif format."""
    lines = ["MEME version 4", "", f"ALPHABET= {result.alphabet}", ""]
    if result.alphabet == DNA:
        lines += ["strands: + -" if result.revcomp else "strands: +", ""]
    shares = zip(result.alphabet, result.background, strict=True)
    lines += ["Background letter frequencies", " ".join(f"{a} {share:.6f}" for a, share in shares), ""]
    for number, motif in enumerate(result.motifs, 1):
        lines += [
            f"MOTIF {number} {motif.consensus}",
            f"letter-probability matrix: alength= {len(result.alphabet)} w= {motif.width} "
            f"nsites= {len(motif.sites)} E= {format_evalue(motif.log10_evalue)}",
            *(" ".join(f"{share:.6f}" for share in column) for column in motif.probabilities),
            "",
        ]
    return "\n".join(lines) + "\n"


def format_evalue(log10: float) -> str:
    """Like "4.3e-09", also beyond the range of floats."""
    digits, carry = f"{10 ** (log10 % 1):.1e}".split("e")
    return f"{digits}e{math.floor(log10) + int(carry):+03d}"
