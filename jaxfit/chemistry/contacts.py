"""Which atoms may clash, and from what distance. The clashscore and the repulsion both go by this."""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from jaxfit import cores
from jaxfit.chemistry.hydrogens import AtomFacts, Hydrogens
from jaxfit.chemistry.restraints import bond_graph, coexist
from jaxfit.models.atoms import AtomTable
from jaxfit.ops.vectors import square
from jaxfit.runtime import workers

# Å, as in MolProbity's Probe
RADII = {
    b"N": 1.55,
    b"O": 1.4,
    b"F": 1.3,
    b"P": 1.8,
    b"S": 1.8,
    b"Cl": 1.77,
    b"Se": 1.9,
    b"Br": 1.95,
    b"I": 2.1,
}
CARBON, CARBONYL, HYDROGEN, THIN_HYDROGEN = 1.7, 1.65, 1.22, 1.05  # polar and aromatic hydrogens are thin
METAL = 0.7  # an ion's, so that the atoms that it binds do not clash with it
TRACE = 2.0  # of an atom that stands for its residue
CLASH, HYDROGEN_BOND_CLASH = 0.4, 0.8  # Å of overlap
FAR = 4  # bonds; heavy atoms this far apart may clash, and a hydrogen must be one bond further
# With more slabs, or thinner ones, most of the search would be in the layer that each shares with the next.
SLAB_ATOMS, MOST_SLABS = 3000, 14


class Spheres(NamedTuple):
    """An entry for each atom, and then for each riding hydrogen."""

    radii: np.ndarray  # Å; 0 for an atom that takes no part, such as a hydrogen of the input
    donates: np.ndarray
    accepts: np.ndarray
    parents: np.ndarray  # a heavy atom is its own
    altlocs: np.ndarray
    rides: np.ndarray
    nearness: sparse.csr_array  # (atoms, atoms): FAR less the bonds between two heavy atoms, or 0

    def among(self, chosen: np.ndarray) -> "Spheres":
        """Some of them. Their parents then count only each other, as the rows of `nearness`."""
        heavy, parents = np.unique(self.parents[chosen], return_inverse=True)
        some = Spheres._make([*(field[chosen] for field in self[:-1]), self.nearness[heavy][:, heavy]])
        return some._replace(parents=parents)


class Contacts(NamedTuple):
    atoms: np.ndarray  # (2, pairs)
    touching: np.ndarray  # Å: the sum of the radii
    is_hydrogen_bond: np.ndarray  # whether it is a donor with an acceptor, which may come closer

    def are_clashes(self, lengths: np.ndarray) -> np.ndarray:
        """At these distances, as the clashscore counts them."""
        return self.touching - lengths >= np.where(self.is_hydrogen_bond, HYDROGEN_BOND_CLASH, CLASH)


def spheres_of(
    atoms: AtomTable,
    facts: AtomFacts,
    hydrogens: Hydrogens,
    graph: sparse.csr_array,
    steps: np.ndarray,
    is_metal: np.ndarray,
) -> Spheres:
    count, elements, parents = len(atoms.names), atoms.elements, hydrogens.atoms[0]
    radii = np.select([elements == symbol for symbol in RADII], list(RADII.values()), CARBON)
    radii[atoms.names == b"C"] = CARBONYL
    degrees = np.diff(graph.indptr)
    radii[steps[degrees[steps] == 0]] = TRACE
    radii[is_metal] = METAL
    radii[atoms.is_hydrogen | atoms.is_dummy | atoms.is_bead] = 0
    is_polar = (elements == b"N") | (elements == b"O") | (elements == b"S")
    may_do_either = is_polar & (facts.partners == 0)  # a water, or an atom that no table knows
    links = (degrees - facts.partners).clip(min=0)  # each takes a hydrogen's place, as in a disulfide
    donates = may_do_either | (is_polar & (facts.hydrogens > links))
    of_hydrogens = np.where(is_polar[parents] | facts.is_flat[parents], THIN_HYDROGEN, HYDROGEN)

    reach = sparse.eye_array(count, dtype=bool, format="csr")
    step, nearness = graph + reach, (reach + bond_graph(steps, count)).astype(np.int8)
    for _ in range(FAR - 1):
        reach = reach @ step
        nearness += reach.astype(np.int8)
    nearness.sort_indices()
    all_parents = np.concatenate([np.arange(count), parents])
    accepts = np.concatenate([facts.accepts | may_do_either, np.zeros(len(parents), bool)])
    return Spheres(
        np.concatenate([radii, of_hydrogens]),
        donates[all_parents],
        accepts,
        all_parents,
        atoms.altlocs[all_parents],
        np.arange(len(all_parents)) >= count,
        nearness,
    )


def close_contacts(spheres: Spheres, all_xyz: np.ndarray, margin: float) -> Contacts:
    """The pairs that may clash, and are nearer than touching plus a margin in Å, which may be negative.

    `all_xyz` has the shape (3, atoms + hydrogens). The cores share out slabs across the model's longest side.
    """
    heights, solid = all_xyz[np.ptp(all_xyz, axis=1).argmax()], np.flatnonzero(spheres.radii)
    upwards, reach = solid[np.argsort(heights[solid])], max(2 * spheres.radii.max() + margin, 0)
    edges = np.linspace(0, len(solid), 1 + np.clip(len(solid) // SLAB_ATOMS, 1, MOST_SLABS), dtype=int)
    rising = heights[upwards]

    def in_slab(slab: slice) -> Contacts:
        """The pairs whose lower atom is in the slab."""
        end = np.searchsorted(rising, rising[slab].max(initial=-np.inf) + reach, "right")
        ranks = slab.start + np.argsort(upwards[slab.start : end])  # in the model's order, as the tables are
        near, is_own = upwards[ranks], ranks < slab.stop
        found = workers.call(_contacts_of_some, spheres.among(near), all_xyz.take(near, 1), is_own, margin)
        return found._replace(atoms=near[found.atoms])

    found = cores.each(in_slab, list(map(slice, edges, edges[1:])))
    return Contacts(*map(np.hstack, zip(*found, strict=True)))


def _contacts_of_some(spheres: Spheres, all_xyz: np.ndarray, is_own: np.ndarray, margin: float) -> Contacts:
    pairs = _close_pairs(all_xyz, spheres.radii, margin)
    return contacts_among(spheres, pairs.compress(is_own[pairs[0]] | is_own[pairs[1]], 1))


def _close_pairs(centres_xyz: np.ndarray, radii: np.ndarray, margin: float) -> np.ndarray:
    """By classes of size, since one search with the largest radius would list several times as many pairs."""
    sizes = np.digitize(radii, [HYDROGEN, CARBON], right=True)
    groups = [group for size in range(3) if len(group := np.flatnonzero(sizes == size))]
    trees = [KDTree(centres_xyz.T[group], balanced_tree=False, compact_nodes=False) for group in groups]
    found = [np.zeros((2, 0), int)]
    for j, i in combinations_with_replacement(range(len(groups)), 2):
        reach = radii[groups[i]].max() + radii[groups[j]].max() + margin
        if i == j:
            found.append(groups[i][trees[i].query_pairs(reach, output_type="ndarray").T])
        else:
            near = trees[i].sparse_distance_matrix(trees[j], reach, output_type="ndarray")
            found.append(np.stack([groups[i][near["i"]], groups[j][near["j"]]]))
    first, second = pairs = np.hstack(found)
    squares = square(centres_xyz.take(first, 1) - centres_xyz.take(second, 1))
    return pairs.compress(squares < (radii[first] + radii[second] + margin) ** 2, 1)


def contacts_among(spheres: Spheres, pairs: np.ndarray) -> Contacts:
    """Those of the (2, pairs) that are neither a few bonds apart nor in different conformers."""
    if pairs.size:
        of_hydrogens = np.logical_and(*spheres.rides[pairs])
        # Each hydrogen adds a bond, and any asks for one more.
        pairs = pairs.compress(spheres.nearness[tuple(spheres.parents[pairs])] <= of_hydrogens, 1)
        pairs = pairs.compress(coexist(spheres.altlocs[pairs]) & spheres.radii[pairs].all(0), 1)
    is_hydrogen_bond = (spheres.donates[pairs] & spheres.accepts[pairs[::-1]]).any(0)
    return Contacts(pairs, spheres.radii[pairs].sum(0), is_hydrogen_bond)
