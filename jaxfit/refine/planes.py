"""Refine many shapes of one stretch side by side, each as a row of rigid peptide planes.

The move is the Cα atoms, and for each plane the side on which its O lies. Unlike torsions it has no levers,
so a long stretch converges like a short one, and a chain that is not quite closed can be its start.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxfit.chemistry.residues import in_backbone_frame
from jaxfit.chemistry.topology import CIS_SPAN
from jaxfit.chemistry.torsions import rama_log_prior
from jaxfit.ops.vectors import in_frame, length, square, unit
from jaxfit.refine import peptides
from jaxfit.refine.moves import Table
from jaxfit.refine.optimise import minimise
from jaxfit.refine.peptides import (
    CA,
    NEXT_CA,
    C,
    Field,
    Homes,
    N,
    O,
    SideChains,
    Stretch,
    padded,
)
from jaxfit.refine.stereochemistry import sloped_angles, sloped_dihedrals
from jaxfit.runtime import devices
from jaxfit.runtime.devices import in_single_precision, same_on_all_hosts

SIZES = (12, peptides.LONGEST)  # residues, to which a stretch is padded
ROUNDS, STEPS = 2, 30  # rotamers are chosen anew for each round
STEP_SIZE, LAST_STEP, MOMENTUM = 0.15, 0.1, 0.7  # Å at first, and the share of that in the end
SPAN_SIGMA = 0.08  # Å, of the distance from one Cα to the next


class Refined(NamedTuple):
    """The first axis runs over the shapes."""

    atoms_xyz: np.ndarray  # (shapes, residues, slots, 3)
    first_oxygens_xyz: np.ndarray  # (shapes, 3): of the anchor before
    losses: np.ndarray  # nats
    strains: np.ndarray  # what the geometry and the anchors cost of that
    widest_joints: np.ndarray  # Å between an atom of an anchor and the place that the shape has for it


class Planes(NamedTuple):
    alphas_xyz: Table  # (shapes, 3, residues + 2)
    sides_xyz: Table  # (shapes, 3, residues + 1)


class Objective(NamedTuple):
    """The terms. The last axis of each table runs over the residues or their peptides, and is padded."""

    offsets: Table  # (3, 5, shapes, peptides): of the atoms from the middle of each plane, in its frame
    cis_costs: Table  # (shapes,)
    classes: Table
    side_chains: SideChains  # with an axis for the shapes, as the next
    homes: Homes
    is_residue: Table
    is_peptide: Table
    masses: Table  # (5, 1, peptides)
    anchors_xyz: Table  # (3, 5, 1, peptides): where the anchors have those atoms
    is_tied: Table  # (5, 1, peptides): whether they do

    def atoms(self, planes: Planes) -> tuple[Array, Array]:
        """The peptides (3, 5, shapes, peptides); and each residue's C before, N, Cα, C and N after."""
        alphas_xyz, sides_xyz = (jnp.moveaxis(table, 1, 0)[:, None] for table in planes)
        first_xyz, last_xyz = alphas_xyz[..., :-1], alphas_xyz[..., 1:]
        offsets = self.offsets[:, C:NEXT_CA]
        inner_xyz = in_frame((first_xyz + last_xyz) / 2, last_xyz - first_xyz, sides_xyz, offsets)
        peptides_xyz = jnp.hstack([first_xyz, inner_xyz, last_xyz])
        into_xyz, out_xyz = peptides_xyz[..., :-1], peptides_xyz[..., 1:]
        path = into_xyz[:, C], into_xyz[:, N], out_xyz[:, CA], out_xyz[:, C], out_xyz[:, N]
        # Or XLA builds the atoms anew for each use, and takes many times as long to compile.
        return jax.lax.optimization_barrier((peptides_xyz, jnp.stack(path, axis=1)))

    def joints_sq(self, peptides_xyz: Array) -> Array:
        return self.is_tied * square(peptides_xyz - self.anchors_xyz)

    def strain(self, peptides_xyz: Array, path_xyz: Array) -> Array:
        spans = length(peptides_xyz[:, NEXT_CA] - peptides_xyz[:, CA]) - 2 * self.offsets[0, NEXT_CA]
        squares = self.is_peptide * (spans / SPAN_SIGMA) ** 2
        squares += self.joints_sq(peptides_xyz).sum(0) / peptides.ANCHOR_SIGMA**2
        bends = (sloped_angles(path_xyz[:, 1:4]) - peptides.TAU) / peptides.TAU_SIGMA
        log_priors = rama_log_prior(
            self.classes, *sloped_dihedrals(jnp.stack([path_xyz[:, :4], path_xyz[:, 1:]], axis=2))
        )
        return squares.sum(1) / 2 + (self.is_residue * (bends**2 / 2 - log_priors)).sum(1) + self.cis_costs

    def misfit(self, field: Field, peptides_xyz: Array, path_xyz: Array, side_offsets: Array) -> Array:
        """With the side chains so. It includes their overlaps with each other, and what straying costs."""
        sides, alphas_xyz = self.side_chains, path_xyz[:, 2]
        sides_xyz = jax.lax.optimization_barrier(in_backbone_frame(path_xyz[:, 1:4, None], side_offsets))
        gains = (self.masses * field.at(peptides_xyz)).sum((0, 2)) + (sides.masses * field.at(sides_xyz)).sum(
            (0, 2)
        )

        beads_xyz = jnp.concatenate(sides.beads(sides_xyz, peptides_xyz[..., 1:]), axis=-1)
        beads_xyz = jax.lax.optimization_barrier(beads_xyz)
        places, is_bead = np.tile(np.arange(len(self.is_residue)), 3), jnp.tile(self.is_residue, 3)
        masses, apart = is_bead * sides.bead_masses.ravel(), abs(places[:, None] - places)
        products, may_clash = (
            jnp.outer(masses, masses) * (apart > 0),
            jnp.outer(is_bead, is_bead) * (apart > 1),
        )
        overlaps = field.pair_costs(
            beads_xyz[:, :, None], jax.lax.stop_gradient(beads_xyz)[..., None], products, may_clash
        ).sum((1, 2))
        # Each pair is there twice, and each time moves one of its beads.
        overlaps -= jax.lax.stop_gradient(overlaps) / 2
        return overlaps + self.homes.costs(alphas_xyz).sum(1) - gains


def refine_shapes(field: Field, stretch: Stretch, starts_xyz: np.ndarray) -> Refined:
    """From peptides (3, 5, shapes, residues + 1)."""
    count = len(stretch.kinds)
    size = next(size for size in SIZES if size >= count)
    alphas_xyz = np.concatenate([starts_xyz[:, CA], starts_xyz[:, NEXT_CA, :, -1:]], axis=-1)
    sides_xyz = starts_xyz[:, O] - starts_xyz[:, [CA, NEXT_CA]].mean(1)
    planes = Planes(padded(alphas_xyz.swapaxes(0, 1), size + 2), padded(sides_xyz.swapaxes(0, 1), size + 1))
    arguments = in_single_precision((planes, _objective(stretch, starts_xyz, size)))
    with jax.enable_x64(False):
        atoms_xyz, *others = same_on_all_hosts(devices.jitted(_refine)(field, *arguments))
    return Refined(atoms_xyz[:, :count].astype(float), *others)


def _objective(stretch: Stretch, starts_xyz: np.ndarray, size: int) -> Objective:
    count, is_open = len(stretch.kinds), stretch.omegas == peptides.EITHER
    looks_cis = length(starts_xyz[:, NEXT_CA] - starts_xyz[:, CA]) < CIS_SPAN
    is_cis = np.where(is_open, looks_cis, stretch.omegas == peptides.CIS)

    masses = np.tile([[0.0], [12], [16], [14], [12]], count + 1)  # each Cα counts in the peptide before it
    masses[C, 0] = masses[N, -1] = masses[NEXT_CA, -1] = 0  # those of the anchors
    masses[O, 0] *= stretch.before_xyz is not None
    anchors_xyz, is_tied = np.zeros((3, 5, count + 1)), np.zeros((5, count + 1))
    if stretch.before_xyz is not None:
        anchors_xyz[:, [CA, C], 0], is_tied[[CA, C], 0] = stretch.before_xyz[:, 1:], 1
    if stretch.after_xyz is not None:
        anchors_xyz[:, [N, NEXT_CA], -1], is_tied[[N, NEXT_CA], -1] = stretch.after_xyz[:, :2], 1

    def per_shape(tables: peptides.Tables, size: int) -> peptides.Tables:
        return padded(jax.tree.map(lambda table: table[..., None, :], tables), size)

    return Objective(
        padded(_plane_offsets()[..., is_cis.astype(int)], size + 1),
        peptides.CIS_COST * (is_cis & is_open).sum(1),
        padded(stretch.classes, size),
        *per_shape((stretch.side_chains, stretch.homes), size),
        np.arange(size) < count,
        np.arange(size + 1) <= count,
        *per_shape((masses, anchors_xyz, is_tied), size + 1),
    )


@cache
def _plane_offsets() -> np.ndarray:
    """(3, 5, 2): the atoms of a trans and of a cis peptide, along Cα–Cα and across it towards O."""
    angles = np.array([[0, 0], [peptides.TAU] * 2, [0, 0], [np.pi, 0]])
    atoms_xyz = peptides.next_peptide(np.eye(3)[..., None], angles, backward=False)
    atoms_xyz -= atoms_xyz[:, [CA, NEXT_CA]].mean(1, keepdims=True)
    along = (atoms_xyz * unit(atoms_xyz[:, [NEXT_CA]])).sum(0)
    across_xyz = atoms_xyz - along * unit(atoms_xyz[:, [NEXT_CA]])
    return np.stack([along, (across_xyz * unit(across_xyz[:, [O]])).sum(0), 0 * along])


def _refine(field: Field, start: Planes, objective: Objective) -> tuple[Array, ...]:
    """The fields of `Refined`."""
    import optax

    adam = optax.adam(optax.cosine_decay_schedule(STEP_SIZE, STEPS, LAST_STEP), MOMENTUM)

    def one_round(planes: Planes, _: None) -> tuple[Planes, tuple[Array, Array]]:
        offsets, _gains, rarities = objective.side_chains.best(field, objective.atoms(planes)[1][:, 1:4])

        def loss(planes: Planes) -> Array:
            atoms = objective.atoms(planes)
            return objective.misfit(field, *atoms, offsets) + objective.strain(*atoms)

        planes, losses = minimise([loss], planes, optimiser=adam, steps=STEPS, independent=True)
        return planes, (losses + rarities.sum(1), offsets)

    planes, (losses, offsets) = jax.lax.scan(one_round, start, length=ROUNDS)
    peptides_xyz, path_xyz = objective.atoms(planes)
    sides_xyz = in_backbone_frame(path_xyz[:, 1:4, None], offsets[-1])
    atoms_xyz = jnp.hstack([path_xyz[:, 1:4], peptides_xyz[:, O, None, :, 1:], sides_xyz]).transpose(
        2, 3, 1, 0
    )
    widest_joints = jnp.sqrt(objective.joints_sq(peptides_xyz).max((0, 2)))
    return (
        atoms_xyz,
        peptides_xyz[:, O, :, 0].T,
        losses[-1],
        objective.strain(peptides_xyz, path_xyz),
        widest_joints,
    )
