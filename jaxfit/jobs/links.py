"""The lengths of cross-links in a result."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from itertools import product

import numpy as np

from jaxfit.io.crosslinks import Named
from jaxfit.jobs.results import LinkEnd, MeasuredLink, Solution
from jaxfit.models.links import Carrier, Link, Site, nearest_ends, residues_by_chain
from jaxfit.models.model import AtomicModel

MOSTLY_MET = 2 / 3  # of the links; published sets have up to a fifth violated in the true structure
FEWEST_TO_JUDGE = 3  # links; fewer may all be false by chance


def rigid_carrier(model: int, row: int, solution: Solution) -> Carrier:
    return Carrier(model, row, lambda site: solution.move(np.array(site.input_xyz)))


def carrier_in_place(model: int, row: int | None, placed: AtomicModel, but: Container[str] = ()) -> Carrier:
    """For a copy whose own atoms are in the map already, however it was bent or trimmed.

    The chains `but` have become other proteins than the links name.
    """
    chains = {name: own for name, own in residues_by_chain(placed).items() if (name or "_") not in but}

    def position_of(site: Site) -> np.ndarray | None:
        residue = chains.get(site.chain, {}).get(site.number)
        return None if residue is None else np.array(residue.anchor_xyz)

    return Carrier(model, row, position_of)


def measure_links(links: Sequence[Link], carriers: Sequence[Carrier]) -> tuple[MeasuredLink, ...]:
    """Each between the nearest two residues that it may join."""

    def ends(sites: Sequence[Site]) -> list[LinkEnd]:
        return [
            LinkEnd(carrier.row, site.chain, site.number, position_xyz)
            for site, carrier in product(sites, carriers)
            if carrier.model == site.model and (position_xyz := carrier.position_of(site)) is not None
        ]

    return tuple(_measured(link, ends(link.first), ends(link.second)) for link in links)


def _measured(link: Link, firsts: list[LinkEnd], seconds: list[LinkEnd]) -> MeasuredLink:
    limit = link.row.max_distance
    named = (*_as_text(link.row.first), *_as_text(link.row.second))
    a_xyz, b_xyz = (np.reshape([end.position_xyz for end in own], (-1, 3)) for own in (firsts, seconds))
    if not (nearest := nearest_ends(a_xyz, b_xyz)):
        return MeasuredLink(*named, limit, math.nan, "unplaced" if link.first and link.second else "missing")
    first, second = nearest
    length = math.dist(a_xyz[first], b_xyz[second])
    return MeasuredLink(
        *named, limit, length, "met" if length <= limit else "violated", (firsts[first], seconds[second])
    )


def _as_text(end: Sequence[Named]) -> tuple[str, str]:
    return ";".join(named.protein for named in end), ";".join(named.number for named in end)


def tally(links: Sequence[MeasuredLink]) -> dict[str, int]:
    """For run.json. Only a link between bodies says where those are, so such links are also counted apart."""
    statuses = Counter(link.status for link in links)
    between = Counter(link.status for link in links if link.ends and link.ends[0].row != link.ends[1].row)
    return {status: statuses[status] for status in ("met", "violated", "unplaced", "missing")} | {
        "met_between_bodies": between["met"],
        "violated_between_bodies": between["violated"],
    }


def disagreement(links: Sequence[MeasuredLink]) -> tuple[str, ...]:
    """A warning, if so many links are violated that either they or the result must be wrong."""
    counts = tally(links)
    for suffix, which in (("_between_bodies", "links between bodies"), ("", "links")):
        violated, measured = counts[f"violated{suffix}"], counts[f"violated{suffix}"] + counts[f"met{suffix}"]
        if measured >= FEWEST_TO_JUDGE and violated > (1 - MOSTLY_MET) * measured:
            return (
                f"{violated} of the {measured} {which} are violated; check that the table numbers the "
                "residues as the models do, and that no body or copy is missing",
            )
    return ()
