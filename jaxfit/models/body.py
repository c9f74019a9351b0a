"""A rigid body, which is weighted points from atoms or from a second map, and its poses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from jaxfit.models.atoms import AtomTable, atom_table
from jaxfit.models.model import AtomicModel
from jaxfit.models.selection import Residues
from jaxfit.ops.density_map import DensityMap

PROTEIN_DENSITY = 0.8  # Da/Å³
MASS_DRAWS = 4096  # they give a share of the mass to within a per cent


# Poses


class Poses(NamedTuple):
    """Placements of a body: a point p of its own frame goes to `rotations @ p + centres_xyz`."""

    rotations: np.ndarray  # (n, 3, 3)
    centres_xyz: np.ndarray  # (n, 3)
    scores: np.ndarray  # (n,)

    def take(self, index: np.ndarray | slice | list[int]) -> "Poses":
        return Poses(*(field[index] for field in self))

    def best_first(self) -> "Poses":
        return self.take(np.argsort(-self.scores, kind="stable"))

    def place(self, points_xyz: np.ndarray) -> np.ndarray:
        """Points (m, 3) of the body's frame under each pose, shape (n, m, 3)."""
        return points_xyz @ self.rotations.mT + self.centres_xyz[:, None]

    def place_each(self, points_xyz: np.ndarray) -> Iterator[np.ndarray]:
        """`place` for one pose after another, so that many poses take no more memory than one."""
        for rotation, centre_xyz in zip(self.rotations, self.centres_xyz, strict=True):
            yield points_xyz @ rotation.T + centre_xyz


def join_poses(*parts: Poses) -> Poses:
    return Poses(*map(np.concatenate, zip(*parts, strict=True)))


class Operators(NamedTuple):
    """Rigid moves x -> R x + t, such as those that make a model's symmetry mates."""

    rotations: np.ndarray  # (n, 3, 3)
    translations_xyz: np.ndarray  # (n, 3)

    @property
    def matrices(self) -> np.ndarray:
        """(n, 3, 4), with the translation as the last column."""
        return np.dstack(self)

    def move(self, points_xyz: np.ndarray) -> np.ndarray:
        """Points (m, 3) under each operator, shape (n, m, 3)."""
        # By axis, since NumPy is slow along an axis of three.
        return (self.rotations @ points_xyz.T + self.translations_xyz[..., None]).mT


NO_MATES = Operators(np.eye(3)[None], np.zeros((1, 3)))


# Bodies


class MassSample(NamedTuple):
    """At most `MASS_DRAWS` of a body's points, and the share of its mass that each stands for."""

    points_xyz: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True, eq=False)
class Body:
    """Points centred on their centre of mass and turned to their principal axes.

    The search never sees the input's own pose, so the fit cannot depend on it.
    """

    points_xyz: np.ndarray
    masses: np.ndarray
    input_axes: np.ndarray  # input coordinates = input_axes @ point + input_centre_xyz
    input_centre_xyz: np.ndarray
    own_density: DensityMap | None = None  # of a body made from a map, in the input's frame
    own_resolution: float = 0.0  # Å; such a body is blurred already
    residues: Residues | None = None  # of a body made from a model

    @cached_property
    def moments(self) -> np.ndarray:
        """The mean square of each coordinate, in Å²."""
        return self.masses @ self.points_xyz**2 / self.masses.sum()

    @property
    def gyration_radius(self) -> float:
        return float(np.sqrt(self.moments.sum()))

    @cached_property
    def landmarks_xyz(self) -> np.ndarray:
        """A few hundred points spread by mass, which stand for the whole in overlap tests."""
        return self.points_xyz[spread_by_weight(self.masses, 256)]

    @cached_property
    def mass_sample(self) -> MassSample:
        drawn, counts = np.unique(spread_by_weight(self.masses, MASS_DRAWS), return_counts=True)
        return MassSample(self.points_xyz[drawn], counts / MASS_DRAWS)

    def input_pose(self) -> Poses:
        return Poses(self.input_axes[None], self.input_centre_xyz[None], np.zeros(1))

    def input_transforms(self, poses: Poses) -> tuple[np.ndarray, np.ndarray]:
        """The rotations and translations that take the input coordinates to each pose."""
        rotations = poses.rotations @ self.input_axes.T
        return rotations, poses.centres_xyz - rotations @ self.input_centre_xyz

    def pose_of(self, rotation: np.ndarray, translation_xyz: np.ndarray) -> Poses:
        """The inverse of `input_transforms`, for one pose."""
        centre_xyz = rotation @ self.input_centre_xyz + translation_xyz
        return Poses((rotation @ self.input_axes)[None], centre_xyz[None], np.zeros(1))

    def pose_coordinates(self, poses: Poses) -> np.ndarray:
        """Twelve numbers a pose, between which Euclidean distance is the mass-weighted RMSD."""
        return pose_coordinates(self.moments, poses)


def pose_coordinates(moments: np.ndarray, poses: Poses) -> np.ndarray:
    """`Body.pose_coordinates` for any leading axes, with which the moments (..., 3) broadcast."""
    spread = (poses.rotations * np.sqrt(moments)[..., None, :]).reshape(*poses.rotations.shape[:-2], 9)
    return np.concatenate([spread, poses.centres_xyz], axis=-1)


def make_body(positions_xyz: np.ndarray, masses: np.ndarray) -> Body:
    positions_xyz, masses = positions_xyz[masses > 0].astype(float), masses[masses > 0].astype(float)
    centre = masses @ positions_xyz / masses.sum()
    centred = positions_xyz - centre
    axes = np.linalg.eigh((centred.T * masses) @ centred).eigenvectors
    along = centred @ axes
    axes *= np.where(masses @ (along * along * along) < 0, -1, 1)  # NumPy's power is slow
    axes[:, 0] = np.cross(axes[:, 1], axes[:, 2])
    return Body(centred @ axes, masses, axes, centre)


def body_of_atoms(model: AtomicModel) -> Body:
    table = atom_table(model.structure)
    return body_with_residues(
        model.positions_xyz, model.masses, table.residue_index, residue_labels(model, table)
    )


def body_with_residues(
    positions_xyz: np.ndarray, masses: np.ndarray, residue_index: np.ndarray, labels: Residues
) -> Body:
    present, residue = np.unique(residue_index[masses > 0], return_inverse=True)
    body = make_body(positions_xyz, masses)
    centres_xyz = centres_of(residue, body.points_xyz, body.masses)
    return replace(body, residues=Residues(centres_xyz, labels.chains[present], labels.numbers[present]))


def residue_labels(model: AtomicModel, table: AtomTable) -> Residues:
    """One for each of the table's residues, with or without mass. Its first atom stands for its centre."""
    listed = [
        (chain.name, str(residue.seqid), len(residue)) for chain in model.structure[0] for residue in chain
    ]
    chains, numbers, sizes = map(np.array, zip(*listed, strict=True))
    firsts = table.first_atoms
    return Residues(table.positions_xyz[firsts], *(np.repeat(x, sizes)[firsts] for x in (chains, numbers)))


def centres_of(groups: np.ndarray, points_xyz: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean of the points in each group. The groups are numbered from 0, with none empty."""
    moments_xyz = np.stack([np.bincount(groups, weights * along) for along in points_xyz.T], axis=1)
    return moments_xyz / np.bincount(groups, weights)[:, None]


def spread_by_weight(weights: np.ndarray, count: int) -> np.ndarray:
    """`count` indices, each drawn in proportion to its weight, one from each equal share of the total."""
    total = np.cumsum(weights, dtype=float)
    return np.searchsorted(total, _jittered_steps(count) * total[-1] / count)


@lru_cache(maxsize=8)
def _jittered_steps(count: int) -> np.ndarray:
    """By the golden ratio, which keeps the draws from falling into step with the rows of a grid."""
    return np.arange(count) + (0.5 + 0.618033988749895 * np.arange(count)) % 1
