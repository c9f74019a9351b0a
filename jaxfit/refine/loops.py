"""Build a stretch of protein into the density that a model leaves, between two anchors or from one.

Chains are grown from each anchor and joined where they meet (growth.py). The best are refined side by side
(planes.py), together with the shape that the stretch has now. Whether the map shows the winner is for the
caller to judge.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxfit import ops
from jaxfit.chemistry.library import slot_masses
from jaxfit.maps.grids import cut_box
from jaxfit.maps.simulation import point_density
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.sampling import pack_volume
from jaxfit.ops.spreading import SPREAD_VARIANCE
from jaxfit.ops.vectors import length
from jaxfit.refine import peptides
from jaxfit.refine.difference import Agreement, Difference
from jaxfit.refine.growth import STEP_REACH, grown_chains
from jaxfit.refine.peptides import NEXT_CA, C, Field, N, O, Stretch
from jaxfit.refine.planes import refine_shapes
from jaxfit.runtime.devices import in_single_precision

SHAPES = 12  # that are refined
ALIKE, OTHER_PATH = 1.5, 3.0  # Å between the same atom of two shapes, at the most and at the least
LIKENESS_COST = 10.0  # nats that a chain loses for each chosen one that it is like

# The field.
FIELD_SIDE, VOXELS_PER_RESOLUTION = 78, 5  # voxels at the most; and so fine that the nearest will do
USUAL_REACH, MARGIN, FURTHEST = 0.8, 5.0, 28.0  # its radius: a share of a straight chain's, and Å
SURROUND = 0.3  # resolution lengths: the blur that is taken off, so that a ridge counts and not mere bulk
CEILING = 1.6  # times a main chain's density; more is no better, and is likelier another's
WALL_RESOLUTION, WALL_HEIGHT = 4.0, 6.0  # of the model's main chain, as a wall: in Å, and in such densities
WALL_DENSITY = 0.2  # atoms per Å³ on the axis of a main chain, at that resolution
BEAD_VARIANCE = 0.7  # Å², along one axis, of the atoms of two beads together
STRAND = (-2.0, peptides.TAU, 2.3, np.pi)  # φ, τ, ψ and ω


class Loop(NamedTuple):
    atoms_xyz: np.ndarray  # (residues, slots, 3)
    first_oxygen_xyz: np.ndarray  # of the anchor before it
    strain: float  # nats that its geometry and its anchors cost
    widest_joint: float  # Å between an atom of an anchor and the place that the loop has for it
    lead: float  # nats over the present shape; infinite if there is none
    margin: float  # nats over the best shape that takes another path; likewise


@dataclass(frozen=True, eq=False)
class LoopBuilder:
    """For any number of stretches in what one model leaves of a map."""

    difference: Difference
    residual: DensityMap
    walls_xyz: np.ndarray  # (atoms, 3) that no stretch may run into, without those of the anchors

    def build(self, stretch: Stretch, seeds: range = range(1)) -> Loop:
        """The best shape of as many searches as there are seeds."""
        field = self._field(stretch)
        starts_xyz = _distinct(*grown_chains(field, stretch, seeds))
        if stretch.present_xyz is not None:
            starts_xyz[:, :, -1] = stretch.present_xyz
        atoms_xyz, oxygens_xyz, losses, strains, joints = refine_shapes(field, stretch, starts_xyz)
        best, alphas_xyz = losses.argmin(), np.moveaxis(atoms_xyz[:, :, 1], -1, 0)
        lead = np.inf if stretch.present_xyz is None else losses[-1] - losses[best]
        margin = losses[_apart(alphas_xyz, best) > OTHER_PATH].min(initial=np.inf) - losses[best]
        return Loop(atoms_xyz[best], oxygens_xyz[best], strains[best], joints[best], lead, margin)

    def agreement(self, stretch: Stretch, loop: Loop) -> Agreement:
        """Of each residue's main chain."""
        masses = slot_masses()[stretch.kinds]
        rows, slots = np.nonzero(masses)
        groups = np.where(slots < peptides.MAIN_CHAIN, rows, len(masses))
        atoms = loop.atoms_xyz[rows, slots], masses[rows, slots]
        found = self.difference.agreement_of_new(self.residual, *atoms, groups, wholes=np.zeros_like(rows))
        return Agreement(*(of_groups[: len(masses)] for of_groups in found))

    def _field(self, stretch: Stretch) -> Field:
        """The residual's ridges on a fine grid, less the walls, and cut off at a ceiling."""
        anchors_xyz, resolution = stretch.anchors_xyz, self.difference.resolution
        reach = STEP_REACH * (len(stretch.kinds) + 1) / len(anchors_xyz)
        middle_xyz, radius = anchors_xyz.mean(0), min(USUAL_REACH * reach + MARGIN, FURTHEST)
        scale = float(self.difference.scales_at(anchors_xyz).mean())
        usual = scale * self._main_chain_density

        box = _box_round(self.residual, middle_xyz, radius)
        ridges = box.values_zyx - ops.blur(box.values_zyx, SURROUND * resolution / box.voxel_size, xp=np)
        near_xyz = self.walls_xyz[abs(self.walls_xyz - middle_xyz).max(1) < radius + WALL_RESOLUTION]
        walls = point_density(near_xyz, np.full(len(near_xyz), 1 / WALL_DENSITY), WALL_RESOLUTION, like=box)
        coarse = ridges - WALL_HEIGHT * usual * walls.values_zyx**2

        voxel_size = max(resolution / VOXELS_PER_RESOLUTION, 2 * radius / FIELD_SIDE)
        step, side = voxel_size / box.voxel_size, int(2 * radius / voxel_size)
        # The kernel has the blur of reading between voxels, which resampling alone would lack.
        fine = ops.resample(coarse, (side,) * 3, step, sigma_voxels=SPREAD_VARIANCE**0.5, xp=np)
        origin_xyz = box.to_xyz(np.full(3, (len(coarse) - 1 - step * (side - 1)) / 2))
        volume = pack_volume(scale * np.minimum(fine, CEILING * usual), at_least=(FIELD_SIDE + 2) ** 3)
        overlaps = scale**2 * self._overlaps(peptides.BEAD_DISTANCES, BEAD_VARIANCE)
        return jax.device_put(in_single_precision(Field(volume, origin_xyz, np.array(voxel_size), overlaps)))

    def _overlaps(self, distances: np.ndarray, variance: float = 0.0) -> np.ndarray:
        """The kernel that goes with the ridges."""
        wider = variance + (SURROUND * self.difference.resolution) ** 2
        return self.difference.overlaps(distances, variance) - self.difference.overlaps(distances, wider)

    @cached_property
    def _main_chain_density(self) -> float:
        """The ridge at the atoms in the middle of a strand, at a scale of 1."""
        last_xyz, strand = np.eye(3), []
        for _ in range(5):
            strand.append(peptides.next_peptide(last_xyz, np.array(STRAND), backward=False))
            last_xyz = strand[-1][:, [C, N, NEXT_CA]]
        atoms_xyz = np.stack(strand, axis=-1)[:, :NEXT_CA]
        distances = length(atoms_xyz[:, :, 2, None] - atoms_xyz.reshape(3, 1, -1))
        return float(self._overlaps(distances).sum(1).mean() * slot_masses()[0, :4].mean())


def _box_round(density: DensityMap, middle_xyz: np.ndarray, radius: float) -> DensityMap:
    half = int(radius / density.voxel_size) + 2
    first_zyx = np.rint(density.to_index_zyx(middle_xyz)).astype(int) - half
    values_zyx = cut_box(density.values_zyx, first_zyx, (2 * half + 1,) * 3)
    return replace(density, values_zyx=values_zyx, origin_xyz=tuple(density.to_xyz(first_zyx)))


def _distinct(scores: np.ndarray, chains_xyz: np.ndarray) -> np.ndarray:
    """The best chains that differ, and failing those the next best."""
    chosen = []
    for _ in range(SHAPES):
        chosen.append(best := scores.argmax())
        scores = scores - LIKENESS_COST * (_apart(chains_xyz[:, O], best) < ALIKE)
        scores[best] = -np.inf
    return chains_xyz[:, :, chosen]


def _apart(atoms_xyz: np.ndarray, shape: np.intp) -> np.ndarray:
    """For each shape's atoms (3, shapes, atoms), the furthest that one lies from its like in one shape."""
    return length(atoms_xyz - atoms_xyz[:, shape, None]).max(-1)
