"""The atoms of several models as one set of tables, with the images that symmetry makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from jaxfit.chemistry.contacts import FAR, Contacts, close_contacts, contacts_among
from jaxfit.chemistry.hydrogens import with_hydrogens
from jaxfit.chemistry.topology import Topology, join_topologies
from jaxfit.keeping import kept_property
from jaxfit.maps.target import Target
from jaxfit.models.body import Operators
from jaxfit.models.bridges import Span
from jaxfit.refine.atoms import BlurHandles, Images, blur_handles, toned
from jaxfit.refine.likelihood import Band, Comparison, band_round, compare
from jaxfit.refine.moves import Table
from jaxfit.refine.restraints import starts_of

FINE = 4.5  # Å; a map of this resolution or finer shows side chains and peptides
NEAR_MATE = 9.0  # Å; an image that starts further from all atoms never touches one
DEPTHS = np.minimum(np.arange(1, 11) / 4, 1)  # of a side chain's atoms, from Cβ on


class Part(NamedTuple):
    """One of the models that are refined together. Only its first mate has atoms of its own."""

    topology: Topology
    positions_xyz: np.ndarray  # (atoms, 3)
    input_xyz: np.ndarray  # in the input's shape; NaN for an atom that was built since
    masses: np.ndarray  # Da of carbon that scatter as much; 0 for an atom that the map is not to show
    is_polar: np.ndarray
    is_linked: np.ndarray  # whether it has a covalent link, other than along its chain
    is_movable: np.ndarray
    mates: Operators
    is_present: np.ndarray  # (mates, atoms); what lies on a symmetry axis is in one mate only
    sharers: np.ndarray | int = 1  # for each atom, the copies that bring one to its site


class Bridged(NamedTuple):
    """The pairs of atoms of two parts that a covalent link brings within three bonds of each other."""

    atoms: np.ndarray  # (2, pairs)
    operators: np.ndarray  # (3, 4, 2, pairs): those of their mates
    bonds: np.ndarray  # between the two


class State(NamedTuple):
    """What refinement changes."""

    positions_xyz: np.ndarray  # (3, atoms)
    blurs: np.ndarray  # of the handles


@dataclass(frozen=True, eq=False)
class Parts:
    """Atoms are numbered through all the parts in turn."""

    parts: Sequence[Part]
    resolution: float
    spans: Sequence[Span] = ()  # which count the parts, and the atoms in each

    def column(self, field: str) -> np.ndarray:
        """One field of all parts."""
        return np.concatenate([getattr(part, field) for part in self.parts])

    @kept_property
    def firsts(self) -> np.ndarray:
        return starts_of(part.masses for part in self.parts)

    @kept_property
    def start(self) -> State:
        return State(self.column("positions_xyz").T.copy(), np.zeros(self.handles[0].holding.max() + 1))

    @kept_property
    def topology(self) -> Topology:
        return join_topologies([part.topology for part in self.parts])

    @kept_property
    def is_present(self) -> np.ndarray:
        return np.concatenate([part.is_present[0] for part in self.parts]) & self.topology.is_heavy

    @kept_property
    def is_movable(self) -> np.ndarray:
        return self.column("is_movable") & self.topology.is_heavy

    @kept_property
    def masses(self) -> np.ndarray:
        return self.column("masses") * self.is_present

    @kept_property
    def copies(self) -> np.ndarray:
        """For how many atoms each stands."""
        return np.concatenate([np.maximum(part.is_present.sum(0), 1) for part in self.parts])

    @kept_property
    def images(self) -> Images:
        tables = []
        for part, first in zip(self.parts, self.firsts, strict=False):
            mates, atoms = np.nonzero(part.is_present[1:] & part.topology.is_heavy)
            operators = part.mates.matrices.transpose(1, 2, 0).astype(np.float32)
            tables.append(Images(first + atoms, operators[..., 1 + mates]))
        return Images(*(np.concatenate(field, axis=-1) for field in zip(*tables, strict=True)))

    def with_images(self, values: np.ndarray) -> np.ndarray:
        """Values of the atoms, and then the same for their images."""
        return np.concatenate([values, values[..., self.images.sources]], axis=-1)

    @kept_property
    def bridged(self) -> Bridged:
        nearness, rows = self.topology.spheres.nearness, []
        for parts, mates, atoms, _ in self.spans:
            operators = [self.parts[own].mates.matrices[mate] for own, mate in zip(parts, mates, strict=True)]
            around = (nearness[[end]] for end in self.firsts[list(parts)] + atoms)
            sides = (zip(near.indices, FAR - near.data, strict=True) for near in around)
            rows += [
                ((a, b), np.dstack(operators), i + 1 + j) for (a, i), (b, j) in product(*sides) if i + j < 3
            ]
        return Bridged(*(np.stack(field, axis=-1) for field in zip(*rows, strict=True)))

    # The map

    @kept_property
    def handles(self) -> tuple[BlurHandles, int]:
        depths = np.zeros(len(self.masses) + 1)  # an atom that is lacking writes to the last
        depths[self.topology.side_chains.atoms[4:]] = DEPTHS[:, None] * (self.resolution <= FINE)
        return blur_handles(
            self.column("positions_xyz"), self.topology.residues, depths[:-1], self.resolution
        )

    def blurs(self, state: State) -> np.ndarray:
        return self.handles[0].of_atoms(state.blurs)

    def points(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """The positions (3, points) and masses (tones, points) of all atoms and their images."""
        return self.images.after(state.positions_xyz), self.with_images(toned(self.masses, self.blurs(state)))

    def band(self, target: Target) -> Band:
        points_xyz, masses = self.points(self.start)
        return band_round(target, points_xyz.T[masses[0] > 0])

    def compare(
        self, state: State, band: Band, mask_zyx: Table | None = None, *, hold_out: bool = False
    ) -> Comparison:
        points_xyz, masses = self.points(state)
        return compare(band, points_xyz.T, masses, mask_zyx, hold_out=hold_out)

    # Contacts

    @kept_property
    def near_images(self) -> Images:
        """Of atoms and of riding hydrogens, the images that may touch the atoms themselves."""
        spheres, (sources, operators) = self.topology.spheres, self.images
        if not len(sources):
            return self.images
        images_xyz = self.images.after(self.start.positions_xyz)[:, len(self.masses) :]
        tree = KDTree(self.start.positions_xyz.T, balanced_tree=False)
        is_near = tree.query(images_xyz.T, distance_upper_bound=NEAR_MATE)[0] < np.inf
        solid = np.flatnonzero(spheres.radii)
        riders = sparse.csr_array(
            (np.ones(len(solid), bool), (spheres.parents[solid], solid)),
            (len(self.masses), len(spheres.radii)),
        )
        rows, points = riders[sources[is_near]].nonzero()
        return Images(points, operators[..., is_near][..., rows])

    def contacts(self, state: State, margin: float) -> tuple[Contacts, np.ndarray, np.ndarray]:
        """The pairs that come within a margin of touching, their distances, and for how many each stands.

        They are numbered through the atoms, the riding hydrogens, and the `near_images` of both.
        """
        spheres = self.topology.spheres
        spheres = spheres._replace(radii=spheres.radii * self.is_present[spheres.parents])
        own_xyz = with_hydrogens(self.topology.hydrogens, state.positions_xyz)
        all_xyz, count = self.near_images.after(own_xyz), own_xyz.shape[1]
        sources, found = (
            np.append(np.arange(count), self.near_images.sources),
            close_contacts(spheres, own_xyz, margin),
        )
        if len(sources) > count:
            solid, others = (np.flatnonzero(spheres.radii[own]) for own in np.split(sources, [count]))
            own, other = (
                KDTree(all_xyz.T[chosen], balanced_tree=False) for chosen in (solid, count + others)
            )
            near = own.sparse_distance_matrix(other, 2 * spheres.radii.max() + margin, output_type="ndarray")
            pairs = np.stack([solid[near["i"]], count + others[near["j"]]])
            pairs = pairs[:, near["v"] < spheres.radii[sources[pairs]].sum(0) + margin]
            unbonded = spheres._replace(
                nearness=sparse.csr_array(spheres.nearness.shape, dtype=np.int8), altlocs=0 * spheres.altlocs
            )
            across = contacts_among(unbonded, sources[pairs])._replace(atoms=pairs)
            found = Contacts(*map(np.hstack, zip(found, across, strict=True)))
        if self.spans:
            owners, size = np.sort(spheres.parents[sources[found.atoms]], axis=0), (len(self.masses), 1)
            is_bonded = np.isin(size @ owners, size @ np.sort(self.bridged.atoms, axis=0))
            found = Contacts(*(field[..., ~is_bonded] for field in found))
        copies = np.minimum(*self.copies[spheres.parents[sources]][found.atoms])
        is_listed_twice = (found.atoms[1] >= count) & (copies > 1)  # from each of two mates
        lengths = np.linalg.norm(all_xyz.take(found.atoms[0], 1) - all_xyz.take(found.atoms[1], 1), axis=0)
        return found, lengths, copies / (1 + is_listed_twice)
