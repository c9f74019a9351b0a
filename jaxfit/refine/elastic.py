"""The elastic move: every residue is a rigid frame, and *handles* turn and shift sets of them.

One handle for each residue would allow every shape, but a domain would then take hundreds of steps to turn.
So there are handles at every scale, and their moves add up: the whole molecule, each level of its tree of
domains, overlapping patches, and single residues. Each is scaled so that all have about the same curvature.

Vectors have their three components on the first axis, and rotations are quaternions (w, x, y, z) likewise.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from jaxfit.models.domains import Domain
from jaxfit.models.molecule import Molecule
from jaxfit.ops.so3 import quaternions_from_rotations
from jaxfit.ops.vectors import cross, square
from jaxfit.refine.moves import Table
from jaxfit.refine.restraints import columns

TREE_LEVELS = 2  # between the whole and the leaves, which always have handles
PATCH_RESIDUES = 12  # about a neighbourhood of the elastic network
PATCHES_BLENDED = 3  # in each residue, so that a patch has no sharp edge


class Frames(NamedTuple):
    """Rigid moves: an offset x goes to `quaternion · x + origin_xyz`."""

    quaternions: Table  # (4, ...)
    origins_xyz: Table  # (3, ...)

    @staticmethod
    def of(rotations: np.ndarray, origins_xyz: np.ndarray) -> "Frames":
        """From the host's matrices (n, 3, 3) and points (n, 3)."""
        return Frames(quaternions_from_rotations(rotations).T, origins_xyz.T)

    def matrices(self, chosen: slice) -> np.ndarray:
        return Rotation.from_quat(self.quaternions.T[chosen], scalar_first=True).as_matrix()

    def take(self, index: Table) -> "Frames":
        return Frames(*jnp.split(columns(jnp.concatenate(self), index), [4]))

    def place(self, offsets_xyz: Table) -> Array:
        return _turn(self.quaternions, offsets_xyz) + self.origins_xyz


class Handles(NamedTuple):
    holding: Table  # (slots, residues): the handles that move each residue
    shares: Table  # (slots, residues): by how much
    pivots_xyz: Table  # (3, handles)
    scales: Table  # (6, handles): from a step to a turn and a shift


class Mates(NamedTuple):
    """Every residue of every symmetry mate."""

    residues: Table  # the residue that each is a copy of
    operators: Frames


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ElasticFrames:
    """The residues of some models, each a rigid frame whose origin is its Cα, C4' or first atom.

    Residues are numbered through all the models in turn, ligands and waters included. The arrays are padded.

    Attributes:
        own: The frames as they are now.
        placed: The same, with those of any symmetry mates after each model's own.
        start: The frames before any step.
        steps: The sum of all steps: six numbers for each handle.
        handles: Which residues each handle moves, and how far.
        mates: How `placed` follows from `own`.
    """

    own: Frames
    placed: Frames
    start: Frames
    steps: Table
    handles: Handles
    mates: Mates

    def at(self, residues: Table, offsets_xyz: Table | None = None) -> Array:
        """Where points that ride on residues lie, in the shape (3, ...).

        Args:
            residues: The residue that each point belongs to, in any shape.
            offsets_xyz: The points (3, ...), measured from their residues' origins as the input has them.
                By default the origins.
        """
        if offsets_xyz is None:
            return columns(self.placed.origins_xyz, residues)
        return self.placed.take(residues).place(offsets_xyz)

    def no_step(self) -> Float[Array, "6 handles"]:
        """The step that moves nothing."""
        return jnp.zeros_like(self.steps)

    def moved(self, step: Float[Array, "6 handles"]) -> "ElasticFrames":
        """The frames after a step.

        Args:
            step: Six numbers for each handle. A step of 1 costs about half a nat.
        """
        steps = step + self.steps
        own = _after_steps(self.start, self.handles, steps)
        each, operators = own.take(self.mates.residues), self.mates.operators
        placed = Frames(_compose(operators.quaternions, each.quaternions), operators.place(each.origins_xyz))
        return replace(self, own=own, placed=placed, steps=steps)


def _after_steps(frames: Frames, handles: Handles, steps: Array) -> Frames:
    """Each residue takes its share of the turn and the shift that each of its handles would give it."""
    turns_xyz, shifts_xyz = jnp.split(steps * handles.scales, 2)
    quaternions = _quaternions(turns_xyz)
    moves = Frames(quaternions, handles.pivots_xyz + shifts_xyz - _turn(quaternions, handles.pivots_xyz))
    held = moves.take(handles.holding)
    shifts_xyz = held.place(frames.origins_xyz[:, None]) - frames.origins_xyz[:, None]
    turns_xyz = 2 * (handles.shares * held.quaternions[1:] / held.quaternions[0]).sum(1)
    return Frames(
        _compose(_quaternions(turns_xyz), frames.quaternions),
        frames.origins_xyz + (handles.shares * shifts_xyz).sum(1),
    )


def _quaternions(turns_xyz: Array) -> Array:
    """Cayley's map: a turn of about |turn| radians, with no special case at zero."""
    length = jnp.sqrt(1 + square(turns_xyz) / 4)
    return jnp.concatenate([jnp.ones_like(turns_xyz[:1]), turns_xyz / 2]) / length


def _compose(second: Table, first: Table) -> Array:
    second, first = jnp.asarray(second), jnp.asarray(first)
    w = second[0] * first[0] - sum(second[axis] * first[axis] for axis in (1, 2, 3))
    xyz = second[0] * first[1:] + first[0] * second[1:] + cross(second[1:], first[1:])
    return jnp.concatenate([w[None], xyz])


def _turn(quaternions: Table, vectors_xyz: Table) -> Array:
    quaternions, vectors_xyz = jnp.asarray(quaternions), jnp.asarray(vectors_xyz)
    twice_xyz = 2 * cross(quaternions[1:], vectors_xyz)
    return vectors_xyz + quaternions[0] * twice_xyz + cross(quaternions[1:], twice_xyz)


class Hierarchy(NamedTuple):
    """The handles of one molecule, wherever it lies."""

    holding: np.ndarray  # (residues, slots): the handles that move each residue
    shares: np.ndarray  # (residues, slots): by how much
    members: sparse.csr_array  # (handles, residues): the same
    is_rigid: np.ndarray  # (handles,): whether it moves whole domains

    def stretching(self, first: np.ndarray, second: Table, stiffnesses: Table) -> np.ndarray:
        """The curvature, by a shift of each handle, of springs between pairs of residues."""
        return (self.members[:, first] - self.members[:, second]) ** 2 @ stiffnesses


def hierarchy_of(molecule: Molecule) -> Hierarchy:
    count = len(molecule.masses)
    levels = [_at_depth(molecule.tree, depth) for depth in (*range(TREE_LEVELS + 1), math.inf)]
    domains = list(dict.fromkeys(domain for level in levels for domain in level))
    holding = np.zeros((count, len(levels)), int)
    for slot, level in enumerate(levels):
        for domain in level:
            holding[molecule.members(domain), slot] = domains.index(domain)
    # A branch that ends early has the same handle in its next slots, where it must not count again.
    shares = (np.diff(holding, prepend=-1) != 0).astype(float)

    patches, patch_shares = _patches(molecule)
    first_single = len(domains) + patches.max() + 1
    holding = np.column_stack([holding, len(domains) + patches, first_single + np.arange(count)])
    shares = np.column_stack([shares, patch_shares, np.ones(count)])
    members = sparse.csr_array((shares.ravel(), (holding.ravel(), np.indices(holding.shape)[0].ravel())))
    return Hierarchy(holding, shares, members, np.arange(first_single + count) < len(domains))


def _at_depth(domain: Domain, depth: float) -> list[Domain]:
    if not (depth and domain.children):
        return [domain]
    return [part for child in domain.children for part in _at_depth(child, depth - 1)]


def _patches(molecule: Molecule) -> tuple[np.ndarray, np.ndarray]:
    """For each residue, the nearest few of some evenly spread ones, and shares that fade with distance."""
    anchors_xyz = molecule.anchors_xyz
    distances, seeds = np.full(len(anchors_xyz), np.inf), []
    for _ in range(len(anchors_xyz) // PATCH_RESIDUES + PATCHES_BLENDED + 1):
        seeds.append(distances.argmax())
        distances = np.minimum(distances, np.linalg.norm(anchors_xyz - anchors_xyz[seeds[-1]], axis=1))
    distances, nearest = KDTree(anchors_xyz[seeds]).query(anchors_xyz, PATCHES_BLENDED + 1)
    shares = (1 - distances[:, :-1] / (distances[:, -1:] + 1e-3)) ** 2
    return nearest[:, :-1], shares / shares.sum(1, keepdims=True)
