"""What the side chains say of each chain: as tables, and in words for the terminal and the report."""

from collections.abc import Sequence
from pathlib import Path

from jaxfit.chemistry.results import (
    AGREES,
    CHANCE_NATS,
    COARSEST_TESTED,
    DISAGREES,
    UNTESTED,
    ChainSequence,
    Shift,
)
from jaxfit.io.streams import listed, one_line
from jaxfit.io.writing import write_csv

SEQUENCES = "sequences.csv"
COLUMNS = ["chain", "rank", "name", "nats", "first", "last", "aligned", "identity", "description"]
MEANINGS = {
    AGREES: "the map's side chains are those of this sequence",
    DISAGREES: "the site holds a relative",
    UNTESTED: "too little of the backbone is seen in the density, or the side chains do not decide",
}
TOO_COARSE = f"the map is coarser than {COARSEST_TESTED:g} Å"
MOST_NAMED = 26  # chains in a line


def chain_records(chains: Sequence[ChainSequence]) -> list[dict[str, object]]:
    """For validation.json."""
    return [
        {
            "chain": chain.chain,
            "sequence": chain.verdict,
            "nats": round(chain.nats, 1),
            "evidence": round(chain.evidence, 1),
            "residues": chain.residues,
            "tested": chain.tested,
            "out_of_register": [
                one._asdict() | {"nats": round(one.nats, 1)} for one in chain.out_of_register
            ],
        }
        for chain in chains
    ]


def write_matches(chains: Sequence[ChainSequence], folder: Path) -> None:
    rows = [
        {"chain": chain.chain, "rank": rank, **match._asdict()}
        | {"nats": round(match.nats, 1), "identity": round(match.identity, 3)}
        for chain in chains
        for rank, match in enumerate(chain.matches, 1)
    ]
    if rows:
        write_csv(folder / SEQUENCES, rows, COLUMNS)


def describe_shift(shift: Shift) -> str:
    count = abs(shift.shift)
    which = f"{count} residue{'s' * (count > 1)} {'later' if shift.shift > 0 else 'earlier'}"
    return (
        f"{shift.residues} lies in the density of what comes {which} in the sequence ({shift.nats:.0f} nats)"
    )


def describe_best(chain: ChainSequence) -> str:
    if not chain.matches or chain.matches[0].nats < CHANCE_NATS:
        return "none stands out"
    best, *others = chain.matches
    following = f"; then {one_line(others[0].name)}, {others[0].nats:.0f}" if others else ""
    return (
        f"{one_line(best.name)}, {best.nats:.0f} nats, {best.identity:.0%} identical to the chain{following}"
    )


def describe_sequences(chains: Sequence[ChainSequence], resolution: float) -> list[str]:
    """Lines for the terminal."""
    meanings = MEANINGS | ({UNTESTED: TOO_COARSE} if resolution > COARSEST_TESTED else {})
    lines = [
        f"Sequence {verdict}: {listed(ids, MOST_NAMED)} ({meaning})."
        for verdict, meaning in meanings.items()
        if (ids := [chain.chain or "_" for chain in chains if chain.verdict == verdict])
    ]
    lines += [f"Out of register: {describe_shift(one)}." for chain in chains for one in chain.out_of_register]
    if any(chain.matches for chain in chains):
        lines += [f"Best sequence for {chain.chain or '_'}: {describe_best(chain)}." for chain in chains]
        if resolution > COARSEST_TESTED:
            lines.append("At this resolution a backbone favours the sequence that it came with.")
    return lines
