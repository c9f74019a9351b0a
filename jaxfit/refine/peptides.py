"""A stretch of protein as a row of rigid peptide planes with rotamers on it, and the density that it lies in.

A *peptide* is the five atoms Cα, C, O, N and the next Cα. A stretch of n residues has n + 1 of them: the
first leads in from the residue before, and the last leads out. Those two residues are its *anchors*. Vectors
have their components on the first axis.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxfit.chemistry.library import commonest_conformers, slot_masses
from jaxfit.chemistry.residues import (
    BACKBONE,
    PROLINE,
    in_backbone_frame,
)
from jaxfit.chemistry.torsions import rama_classes
from jaxfit.ops.arrays import pad_to
from jaxfit.ops.sampling import PackedVolume, sample_with_slopes, take
from jaxfit.ops.vectors import dihedrals, length, next_atom, square
from jaxfit.refine.moves import Table
from jaxfit.refine.optimise import with_slopes

Tables = TypeVar("Tables")

CA, C, O, N, NEXT_CA = range(5)  # noqa: E741 - the atoms of a peptide
TRANS, CIS, EITHER = range(3)
LONGEST = 36  # residues of a stretch
MAIN_CHAIN = 5  # the first slots of a residue: N, Cα, C, O and Cβ
TAU, TAU_SIGMA = np.radians([111.0, 3.5])  # the angle N–Cα–C, over all kinds and secondary structures
CIS_COST = 3.0  # nats, before a proline: one in twenty is cis
ANCHOR_SIGMA = 0.3  # Å by which an anchor may be off
HOME_REACH = 2.0  # Å at which a Cα has lost half of the trust in its old place
CONFORMERS = 16  # of each side chain

# A stretch meets itself as three beads for each residue: its side chain, its next plane and its next Cα.
PLANE_MASS, ALPHA_MASS = 42.0, 12.0  # Da
BEAD_DISTANCES = np.linspace(0, 12, 49)  # Å, at which their overlaps are tabulated
BEAD_DIAMETER, CLASH_COST = 4.0, 20.0  # Å, and nats for two beads at one place


class Field(NamedTuple):
    """The nats that a unit of mass gains at each place round a stretch, and that two lose by overlapping."""

    volume: PackedVolume
    origin_xyz: Table
    voxel_size: Table
    overlaps: Table  # at `BEAD_DISTANCES`

    def pair_costs(self, a_xyz: Array, b_xyz: Array, mass_products: Table, may_clash: Table) -> Array:
        """Of beads: the density that both would claim, and their clash."""
        distances = length(a_xyz - b_xyz)
        places = jnp.minimum(distances / BEAD_DISTANCES[1], len(BEAD_DISTANCES) - 1.001)
        below = places.astype(np.int32)
        low, high = take(self.overlaps, below), take(self.overlaps, below + 1)
        clashes = CLASH_COST * jnp.maximum(1 - distances / BEAD_DIAMETER, 0) ** 2
        return mass_products * (low + (places - below) * (high - low)) + may_clash * clashes

    def at(self, points_xyz: Array) -> Array:
        """Between the voxels."""
        flat_xyz = points_xyz.reshape(3, -1)
        values, slopes_zyx = sample_with_slopes(self.volume, self._index_zyx(jax.lax.stop_gradient(flat_xyz)))
        slopes_xyz = jnp.stack(slopes_zyx[::-1]) / self.voxel_size
        return with_slopes(values, flat_xyz, slopes_xyz, 0).reshape(points_xyz.shape[1:])

    def near(self, points_xyz: Array) -> Array:
        """At the nearest voxel, which takes one reading in place of eight."""
        place = jnp.zeros((), np.int32)
        for along, size in zip(self._index_zyx(points_xyz), self.volume.shape_zyx, strict=True):
            place = place * size + jnp.clip((along + 1.5).astype(np.int32), 0, size - 1)  # past the border
        return take(self.volume.flat, place)

    def _index_zyx(self, points_xyz: Array) -> list[Array]:
        return [(points_xyz[axis] - self.origin_xyz[axis]) / self.voxel_size for axis in (2, 1, 0)]


class SideChains(NamedTuple):
    """The conformers of some residues, from Cβ on."""

    offsets: Table  # (3, atoms, conformers, residues): for `in_backbone_frame`
    masses: Table  # (atoms, residues); 0 for an atom that the kind lacks
    costs: Table  # (conformers, residues): nats for being rare

    @property
    def bead_masses(self) -> Array:
        """(3, ...): of each residue's side chain, peptide and Cα."""
        return jnp.stack(jnp.broadcast_arrays(self.masses.sum(0), PLANE_MASS, ALPHA_MASS))

    def best(self, field: Field, backbone_xyz: Array) -> tuple[Array, Array, Array]:
        """Of the conformer that gains most on each backbone: its offsets (3, atoms, ...), gain and cost.

        The fields' last axes broadcast against those of the backbones (3, 3, ...).
        """
        heights = field.near(in_backbone_frame(backbone_xyz[:, :, None, None], self.offsets))
        gains = (self.masses[:, None] * heights).sum(0) - self.costs
        best = gains.argmax(0)[None]
        offsets = jnp.take_along_axis(self.offsets, best[None, None], 2)[:, :, 0]
        return offsets, gains.max(0), jnp.take_along_axis(self.costs, best, 0)[0]

    def beads(self, sides_xyz: Array, next_peptides_xyz: Array) -> list[Array]:
        """In the order of `bead_masses`. Glycine's first lies on its Cα, as atoms that a kind lacks do."""
        weights = self.masses + 1e-6
        centres_xyz = (sides_xyz * weights).sum(1) / weights.sum(0)
        return [centres_xyz, next_peptides_xyz[:, C:NEXT_CA].mean(1), next_peptides_xyz[:, NEXT_CA]]


class Homes(NamedTuple):
    """Where Cα atoms lay before, and how much that is believed. Residues are on the last axis."""

    alphas_xyz: Table
    trust: Table  # nats that each loses by going far away

    def costs(self, alphas_xyz: Array) -> Array:
        squares = square(alphas_xyz - self.alphas_xyz) / HOME_REACH**2
        return self.trust * squares / (1 + squares)


class Stretch(NamedTuple):
    """The residues to build, from the N- to the C-terminus."""

    kinds: np.ndarray  # (n,): places in `AMINO_ACIDS`
    omegas: np.ndarray  # (n + 1,): TRANS, CIS or EITHER for each peptide
    before_xyz: np.ndarray | None  # (3, 3): N, Cα and C of the anchor before it, if there is one
    after_xyz: np.ndarray | None
    homes: Homes
    present_xyz: np.ndarray | None = None  # (3, 5, n + 1): its peptides, if it is built already

    @property
    def classes(self) -> np.ndarray:
        following = np.append(self.kinds[1:], 0 if self.omegas[-1] == TRANS else PROLINE)
        return rama_classes(self.kinds, following, self.omegas[:-1] == CIS)

    @property
    def anchors_xyz(self) -> np.ndarray:
        """The Cα atoms (anchors, 3)."""
        return np.array([own[:, 1] for own in (self.before_xyz, self.after_xyz) if own is not None])

    @property
    def side_chains(self) -> SideChains:
        offsets, costs = (table[..., self.kinds] for table in commonest_conformers(CONFORMERS))
        return SideChains(offsets, slot_masses()[self.kinds, MAIN_CHAIN - 1 :].T, costs)


def padded(tables: Tables, size: int) -> Tables:
    """Along their last axes."""
    return jax.tree.map(lambda table: pad_to(table, size, axis=table.ndim - 1), tables)


def next_peptide(last_xyz: np.ndarray, angles: np.ndarray, *, backward: bool) -> np.ndarray:
    """The peptide (3, 5, ...) beyond a Cα, with its atoms in the order of growth.

    Args:
        last_xyz: (3, 3, ...): a far atom, a near one and the Cα. The first two are C and N, or else N and C.
        angles: (4, ...): the torsion about the bond into the Cα, τ, the torsion about the next bond, and ω.
        backward: Whether the chain grows towards its N-terminus.
    """
    (far_xyz, near_xyz, ca_xyz), order = last_xyz.swapaxes(0, 1), -1 if backward else 1
    first_bond, last_bond = [BACKBONE.ca_c, BACKBONE.n_ca][::order]
    first_angle, last_angle = [BACKBONE.ca_c_n, BACKBONE.c_n_ca][::order]
    first_xyz = next_atom(far_xyz, near_xyz, ca_xyz, first_bond, angles[1], angles[0])
    second_xyz = next_atom(near_xyz, ca_xyz, first_xyz, BACKBONE.c_n, first_angle, angles[2])
    next_xyz = next_atom(ca_xyz, first_xyz, second_xyz, last_bond, last_angle, angles[3])
    own_xyz, c_xyz, n_xyz, _ = [ca_xyz, first_xyz, second_xyz, next_xyz][::order]
    o_xyz = next_atom(n_xyz, own_xyz, c_xyz, BACKBONE.c_o, BACKBONE.ca_c_o, np.pi)
    return np.stack(np.broadcast_arrays(ca_xyz, first_xyz, o_xyz, second_xyz, next_xyz), axis=1)


def continued(residue_xyz: np.ndarray, *, backward: bool) -> np.ndarray:
    """N, Cα, C and O (3, 4) of a residue beyond the end of a chain. Only their peptide is right."""
    torsion = -np.pi / 2 if backward else dihedrals(residue_xyz) + np.pi  # a usual φ, or the ψ that O says
    # With the bond's own atom in the place of the far one, a torsion of zero leads back to that atom.
    last_xyz = residue_xyz[:, [0, 2, 1] if backward else [2, 0, 1]]
    peptide_xyz = next_peptide(last_xyz, np.array([0, TAU, torsion, np.pi]), backward=backward)
    return peptide_xyz[:, [4, 4, 3, 2] if backward else [3, 4, 4, 4]]
