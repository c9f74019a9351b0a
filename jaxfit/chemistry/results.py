"""What is found of a model's stereochemistry and sequences. A figure that cannot be measured is NaN."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FIGURES = ("clashscore", "rama_outliers", "rama_favoured", "rotamer_outliers", "bond_rmsz", "angle_rmsz")
AGREES, DISAGREES, UNTESTED = "agrees", "disagrees", "untested"
# Å of resolution up to which a sequence is tested. Beyond it, a backbone vouches for its own.
COARSEST_TESTED = 4.0
CHANCE_NATS = 30.0  # the best of 20,000 wrong sequences reaches about 20


class Fault(NamedTuple):
    atom: int
    gravity: float  # 1 for a rotamer outlier or the slightest clash, 2 for a Ramachandran outlier
    text: str  # goes on with the residue of the other atom, if there is one
    other_atom: int | None = None


class Ramachandran(NamedTuple):
    """An entry for each amino acid that has both φ and ψ."""

    atoms: np.ndarray  # its Cα
    classes: np.ndarray  # places in `RAMA_CLASSES`
    phi_deg: np.ndarray
    psi_deg: np.ndarray
    is_favoured: np.ndarray
    is_outlier: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Stereochemistry:
    clashscore: float
    rama_outliers: float  # per cent, as are the next two
    rama_favoured: float
    rotamer_outliers: float
    bond_rmsz: float
    angle_rmsz: float
    ramachandran: Ramachandran
    faults: tuple[Fault, ...]


class Shift(NamedTuple):
    """A stretch that is out of register."""

    residues: str  # as "A:40-71"
    shift: int  # the density at each is that of the residue so many further along the chain
    nats: float  # that the shift gains


class Match(NamedTuple):
    """One of the user's sequences, aligned to a chain."""

    name: str
    description: str
    nats: float
    first: int  # its letters that are aligned, from 1
    last: int
    aligned: int  # residues of the chain
    identity: float  # the share of those that have its letter already


class ChainSequence(NamedTuple):
    """What the side chains in the map say of one chain's sequence."""

    model: int  # its model's place among those that were measured together
    chain: str  # its id in the file that holds them all
    input_chain: str  # its id in its own model
    verdict: str  # AGREES, DISAGREES or UNTESTED
    nats: float  # for this sequence against a random one; by this, rival builds in one site are compared
    evidence: float  # nats for this sequence against a relative's, on which the verdict rests
    residues: int
    tested: int  # residues that have a name, and whose backbone is seen to lie in the density
    out_of_register: tuple[Shift, ...] = ()
    matches: tuple[Match, ...] = ()  # the best first, if sequences were given


def joint_verdict(chains: Iterable[ChainSequence]) -> str:
    """Of a model: it disagrees if one chain does, and otherwise agrees if one does."""
    verdicts = {chain.verdict for chain in chains}
    return next((verdict for verdict in (DISAGREES, AGREES) if verdict in verdicts), UNTESTED)
