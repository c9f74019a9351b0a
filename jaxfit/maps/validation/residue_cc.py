"""The correlation of a map with its model's, residue by residue."""

import numpy as np

from jaxfit.maps.validation.region import Region
from jaxfit.maps.validation.scatterers import Scatterers

LEAST_RADIUS = 2.0  # Å round each atom: its van der Waals radius and a little more
LEAST_VOXELS = 1.25  # in that radius, so that a lone atom has about eight samples


def residue_ccs(atoms: Scatterers, region: Region, model_zyx: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` residues, over the voxels near its atoms; NaN if it has under three."""
    local = region.local
    radius = max(
        LEAST_RADIUS, region.resolution / 2, LEAST_VOXELS * local.voxel_size, np.median(atoms.bead_radii)
    )
    stride = max(1, int(radius / (2 * local.voxel_size)))  # finer samples would say nothing new
    observed, modelled, seen = (
        values[::stride, ::stride, ::stride] for values in (local.values_zyx, model_zyx, region.seen_zyx)
    )
    index_zyx = local.to_index_zyx(atoms.positions_xyz) / stride
    atom, voxel = _voxels_near(index_zyx, radius / (stride * local.voxel_size), seen.shape)
    pairs = np.sort(atoms.residues[atom] * seen.size + voxel)
    residue, voxel = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], seen.size)
    counted = seen.ravel()[voxel] > 0.5
    residue, voxel = residue[counted], voxel[counted]
    samples = np.bincount(residue, minlength=count)

    def centred(values_zyx: np.ndarray) -> np.ndarray:
        values = values_zyx.ravel()[voxel]
        return values - (np.bincount(residue, values, count) / np.maximum(samples, 1))[residue]

    a, b = centred(observed), centred(modelled)
    ab, aa, bb = (np.bincount(residue, product, count) for product in (a * b, a * a, b * b))
    return np.where(samples >= 3, ab / np.sqrt(np.where(aa * bb > 0, aa * bb, np.inf)), np.nan)


def _voxels_near(
    index_zyx: np.ndarray, radius_voxels: float, shape_zyx: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a point and a voxel within the radius, as the point's index and the voxel's flat one."""
    nearest = np.rint(index_zyx).astype(int)
    fractions = (index_zyx - nearest).astype(np.float32)
    slack = radius_voxels**2 - (fractions**2).sum(1)
    reach = int(radius_voxels + 0.5)
    points, voxels = [], []
    for offset in np.argwhere(np.ones((2 * reach + 1,) * 3)) - reach:
        if np.linalg.norm(np.maximum(np.abs(offset) - 0.5, 0)) <= radius_voxels:
            near = np.flatnonzero(offset @ offset - 2 * (fractions @ offset.astype(np.float32)) <= slack)
            points.append(near)
            voxels.append(np.ravel_multi_index(tuple((nearest[near] + offset).T), shape_zyx, mode="clip"))
    return np.concatenate(points), np.concatenate(voxels)
