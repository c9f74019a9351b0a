"""A model as a tree of domains.

The residues are the nodes of a graph whose edges say how firmly two residues hold together. A part is split
where the normalised cut (Shi and Malik, 2000) is least,

    ncut(A, B) = cut(A, B) / edges(A) + cut(A, B) / edges(B),

among the cuts along the graph's slowest mode. No one split suits every map, so the whole tree is kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, ndimage, spatial

CONTACT = 9.0  # Å between Cα atoms
NUCLEIC_CONTACT = 17.0  # Å between C4' atoms, which reaches across a base pair
LINK_EDGES = 4.0  # what a bond along the chain counts for, so that a cut seldom crosses the chain
FEWEST_RESIDUES = 40  # a smaller part has too little shape to be placed
SHORTEST_RUN = 4  # residues; fewer in a row go with those round them
LOOSEST_CUT = 0.12  # a compact fold cannot be cut more cheaply than about this
SURE_PAE = 5.0  # Å; as in Phenix, residues hold together if their relative place is known this well


@dataclass(frozen=True, eq=False)
class Domain:
    residues: np.ndarray  # indices, ascending
    children: tuple["Domain", ...] = ()

    def walk(self) -> Iterator["Domain"]:
        """The domain and all below it, each before its children."""
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def leaves(self) -> list["Domain"]:
        return [domain for domain in self.walk() if not domain.children]


def parent_of(parts: Sequence[Domain]) -> Domain:
    if len(parts) == 1:
        return parts[0]
    return Domain(np.sort(np.concatenate([part.residues for part in parts])), tuple(parts))


def split_chain(
    residues: np.ndarray, anchors_xyz: np.ndarray, pae: np.ndarray | None, contact: float = CONTACT
) -> Domain:
    """The tree of some residues of one chain. `anchors_xyz` and `pae` are of the whole model."""
    distances = spatial.distance.cdist(anchors_xyz[residues], anchors_xyz[residues])
    edges = (distances < contact).astype(float)
    if pae is not None:
        errors = pae[np.ix_(residues, residues)]
        errors = np.nan_to_num((errors + errors.T) / 2, nan=SURE_PAE)
        # A predictor packs domains against each other even where it has no idea how they lie.
        edges *= np.minimum(SURE_PAE / np.maximum(errors, 1e-3), 1) ** 2
    along = np.arange(len(residues) - 1)
    edges[along, along + 1] = edges[along + 1, along] = np.where(np.diff(residues) == 1, LINK_EDGES, 1)
    np.fill_diagonal(edges, 0)
    return _split(residues, edges)


def _split(residues: np.ndarray, edges: np.ndarray) -> Domain:
    if len(residues) < 2 * FEWEST_RESIDUES:
        return Domain(residues)
    degrees = edges.sum(1) + 1e-6
    normalised = edges / np.sqrt(degrees * degrees[:, None])
    mode = linalg.eigh(normalised, subset_by_index=[len(edges) - 2] * 2)[1][:, 0] / np.sqrt(degrees)
    order = np.argsort(mode * np.sign(mode[0] or 1), kind="stable")
    ends = np.cumsum(degrees[order])  # of the edges of the first k residues
    cuts = ends - 2 * np.cumsum(np.tril(edges[np.ix_(order, order)]).sum(1))
    allowed = slice(FEWEST_RESIDUES - 1, -FEWEST_RESIDUES)
    ncuts = cuts[allowed] * (1 / ends[allowed] + 1 / (ends[-1] - ends[allowed]))
    if ncuts.min() > LOOSEST_CUT:
        return Domain(residues)
    is_first = np.argsort(order) < FEWEST_RESIDUES + ncuts.argmin()
    is_first = ndimage.median_filter(is_first.astype(int), 2 * SHORTEST_RUN - 1, mode="nearest") > 0
    if is_first.all() or not is_first.any():
        return Domain(residues)
    sides = np.flatnonzero(is_first == is_first[0]), np.flatnonzero(is_first != is_first[0])
    return Domain(residues, tuple(_split(residues[side], edges[np.ix_(side, side)]) for side in sides))
