"""From a map of best scores to a list of positions worth a closer look."""

import numpy as np

from jaxfit.maps.grids import over_neighbours
from jaxfit.search.problem import Problem


def watershed_peaks(
    problem: Problem, scores: np.ndarray, *, separation_voxels: float, count: int
) -> np.ndarray:
    """The best positions, one from each catchment basin, no two closer than the separation.

    A basin's summit is a voxel that none of its 26 neighbours beats, so no flooding is needed.
    """
    bordered = np.full(np.add(problem.span_allowed_zyx.shape, 2), -np.inf, scores.dtype)
    bordered[1:-1, 1:-1, 1:-1][problem.span_allowed_zyx] = scores
    summits = np.flatnonzero(scores >= over_neighbours(np.maximum, bordered)[problem.span_allowed_zyx])
    summits = summits[np.argsort(-scores[summits], kind="stable")]
    return summits[keep_apart(problem.voxels_zyx(summits), separation_voxels, count)]


def best_positions(scores: np.ndarray, count: int) -> np.ndarray:
    """The first `count` in order of falling score, without sorting all the others."""
    last = min(count, len(scores)) - 1
    best = np.flatnonzero(~(-scores > np.partition(-scores, last)[last]))  # NaN too, which sorts last
    return best[np.argsort(-scores[best], kind="stable")[:count]]


def keep_many_apart(points: np.ndarray, distance: float) -> np.ndarray:
    """`keep_apart` without a count, for so many points that each must meet only its neighbours."""
    from scipy.spatial import KDTree  # slow to import, and a fit does without

    pairs = KDTree(points).query_pairs(distance, output_type="ndarray")
    is_kept = [True] * len(points)
    for earlier, later in pairs[np.argsort(pairs[:, 0])].tolist():
        is_kept[later] &= not is_kept[earlier]
    return np.flatnonzero(is_kept)


def keep_apart(points: np.ndarray, distance: float, count: int) -> list[int]:
    """Going down a list of points (n, dimensions), up to `count` that are not near one already kept."""
    kept: list[int] = []
    points = points - points[:1].astype(float)
    lengths_sq = (points**2).sum(1)

    def apart(rows: np.ndarray, columns: np.ndarray | list[int]) -> np.ndarray:
        return (
            lengths_sq[rows, None] + lengths_sq[columns] - 2 * points[rows] @ points[columns].T >= distance**2
        )

    # In blocks, since the count is often reached long before the end of the list.
    for block in np.array_split(np.arange(len(points)), 1 + len(points) // 256):
        block = block[apart(block, kept).all(1)]
        free, pairs = np.ones(len(block), bool), apart(block, block)
        for place, index in enumerate(block.tolist()):
            if len(kept) == count:
                return kept
            if free[place]:
                kept.append(index)
                free &= pairs[place]
    return kept
