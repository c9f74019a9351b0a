"""The Q-score (Pintilie et al. 2020): how far each atom is resolved in the map."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from jaxfit.ops.density_map import DensityMap

SIGMA, EMDB_SIGMA = 0.6, 0.4  # Å; the widths of the reference Gaussian in the paper, and at EMDB
POINTS_PER_SHELL = 8
# The published shells lie every 0.1 Å out to 2 Å. Every second one is read here, and stands for half
# of each neighbour too: a map has no detail that fine.
RADII = np.linspace(0, 2, 11, dtype=np.float32)
SHELL_WEIGHTS = np.array([1.5, *[2.0] * 9, 1.5])
CCTBX_SHELL_WEIGHTS = np.array([0.5, *SHELL_WEIGHTS[1:]])  # its first shell is at 0.1 Å, not at the atom
DIRECTIONS = 48  # from which a shell's points are chosen; a buried atom has room in a sixth of them
NEIGHBOURS = 12  # the nearest atoms; further ones are hidden behind these
ATOMS_PER_BATCH = 4096  # keeps the arrays in the processor's cache


class QScores(NamedTuple):
    """One value for each atom, by each of three recipes."""

    published: np.ndarray
    sigma_04: np.ndarray  # against EMDB's narrower reference
    as_cctbx: np.ndarray  # which drops blocked points without replacing them, so outer shells weigh less


def q_scores(density: DensityMap, positions_xyz: np.ndarray) -> QScores:
    """For heavy atoms, shape (atoms, 3).

        Q = corr(u, v),  u = the map at points round the atom,  v = exp(−r² / 2σ²) at their radii r

    Every shell weighs the same, and holds only points that are nearer to the atom than to any other.
    A point r·e, with e a unit vector, is nearer than a neighbour at d while r < |d|² / (2 e·d), so each
    direction has one reach that serves all shells. The reference's height and base cancel in a correlation.
    """
    tree, directions_xyz = KDTree(positions_xyz), _directions(DIRECTIONS)
    scores = np.empty((len(QScores._fields), len(positions_xyz)))
    for start in range(0, len(positions_xyz), ATOMS_PER_BATCH):
        batch_xyz = positions_xyz[start : start + ATOMS_PER_BATCH]
        distances, others = tree.query(batch_xyz, NEIGHBOURS + 1, distance_upper_bound=2 * RADII[-1])
        offsets_xyz = positions_xyz[np.minimum(others, len(positions_xyz) - 1)] - batch_xyz[:, None]
        # The atom itself, and a neighbour that is absent, come out as zero.
        scaled_xyz = 2 * offsets_xyz / np.where(distances > 0, distances, np.inf)[..., None] ** 2
        inverse_reaches = (scaled_xyz.astype(np.float32) @ directions_xyz.T).max(1)
        free, means, squares = _shell_moments(density, batch_xyz, directions_xyz, inverse_reaches)
        scores[:, start : start + ATOMS_PER_BATCH] = [
            _correlations(SHELL_WEIGHTS * (free > 0), means, squares, SIGMA),
            _correlations(SHELL_WEIGHTS * (free > 0), means, squares, EMDB_SIGMA),
            _correlations(CCTBX_SHELL_WEIGHTS * free, means, squares, SIGMA),
        ]
    return QScores(*scores)


def _shell_moments(
    density: DensityMap, positions_xyz: np.ndarray, directions_xyz: np.ndarray, inverse_reaches: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each shell's count of free directions, and the map's mean and mean square in it; all (atoms, shells).

    The map is measured from its value at the atom, so the first shell holds zeros.
    """

    def read(index_zyx: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(density.values_zyx, index_zyx, float, order=1, mode="nearest")

    centres_zyx = np.ascontiguousarray(density.to_index_zyx(positions_xyz).T)
    steps_zyx = np.ascontiguousarray(directions_xyz.T[::-1]) / density.voxel_size
    at_atoms, count = read(centres_zyx), len(positions_xyz)
    room, sums, squares = np.zeros((3, count, len(RADII)))
    room[:, 0] = DIRECTIONS
    for shell, radius in enumerate(RADII[1:], 1):
        free = inverse_reaches * radius < 1
        ranks = free.cumsum(1, dtype=np.uint8)
        atom, direction = np.divmod(np.flatnonzero(free & (ranks <= POINTS_PER_SHELL)), DIRECTIONS)
        values = read(centres_zyx.take(atom, 1) + (radius * steps_zyx).take(direction, 1)) - at_atoms[atom]
        room[:, shell] = ranks[:, -1]
        sums[:, shell], squares[:, shell] = (np.bincount(atom, part, count) for part in (values, values**2))
    points = np.clip(room, 1, POINTS_PER_SHELL)
    return room, sums / points, squares / points


def _correlations(weights: np.ndarray, means: np.ndarray, squares: np.ndarray, sigma: float) -> np.ndarray:
    weights, v = weights / weights.sum(1, keepdims=True), np.exp(-(RADII**2) / (2 * sigma**2))
    mean_u, mean_v = (weights * means).sum(1), weights @ v
    covariance = (weights * means) @ v - mean_u * mean_v
    variances = ((weights * squares).sum(1) - mean_u**2) * (weights @ v**2 - mean_v**2)
    # A masked map is flat outside its mask, where nothing is resolved.
    return covariance / np.sqrt(np.where(variances > 0, variances, np.inf))


def _directions(count: int) -> np.ndarray:
    """Unit vectors in opposite pairs, each as far as can be from those before it.

    The first few that are free are then evenly spread, whichever are blocked.
    """
    many = np.random.default_rng(0).normal(size=(2000, 3))
    many /= np.linalg.norm(many, axis=1, keepdims=True)
    chosen = list(np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / np.sqrt(3))
    while len(chosen) < count // 2:
        chosen.append(many[np.abs(many @ np.transpose(chosen)).max(1).argmin()])
    return np.stack([chosen, np.negative(chosen)], axis=1).reshape(-1, 3).astype(np.float32)
