"""How a map correlates with its model: in the molecular mask, by residue, by frequency and by atom.

CC-mask is that of Afonine et al. (2018), and the Q-score that of Pintilie et al. (2020) as MapQ measures it.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import gemmi
import numpy as np
from scipy import fft, ndimage, optimize
from scipy.spatial import KDTree

from jaxfit import cores
from jaxfit.maps.filters import regrid
from jaxfit.maps.grids import corners_of, cropped
from jaxfit.maps.resolution import Shells, compare_shells
from jaxfit.maps.validation.model_map import Region, b_factor_gains, model_spectrum
from jaxfit.maps.validation.results import FscCurve
from jaxfit.maps.validation.scatterers import Scatterers
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.sampling import pack_volume, sample
from jaxfit.runtime import workers

# CC-mask.
PROBE_RADIUS, SHRINK_RADIUS = 1.1, 0.9  # Å; Phenix's values for the mask of Jiang and Brünger
WIDEST_B = 25.0  # B / resolution²; such a B factor leaves 0.2 % of the amplitude at the resolution

# The correlation of each residue.
LEAST_RADIUS = 2.0  # Å round each atom: its van der Waals radius and a little more
LEAST_VOXELS = 1.25  # in that radius, so that a lone atom has about eight samples

# The FSC has Phenix's mask: the molecular one, widened by two resolutions and blurred by as much.
FSC_MASK_WIDTH = 2.0
ATOM_RADIUS = 2.5  # Å from an atom's centre to the edge of the molecular mask
FEWEST_TERMS = 100  # in a shell whose correlation is more than chance

# The Q-score as in MapQ, down to the choice of points: others, as evenly spread, raise a score by 0.015.
Q_SIGMA = 0.6  # Å; the width of the reference Gaussian
Q_RADII = np.arange(1, 21) / 10  # Å; of the shells
POINTS_PER_SHELL = 8  # at least; the atom's centre counts as often
SPIRAL_SIZES = range(8, 108, 2)  # tried in turn; a shell that has no room on the last is left out
CLEARANCE = 0.9  # a point of the shell at r is dropped if another atom is within this share of r
NEIGHBOURS = 12  # the nearest atoms; further ones are hidden behind these
ATOMS_PER_BATCH, POINTS_AT_A_TIME = 2048, 2**14  # which keep the arrays in the processor's cache


class ModelMap(NamedTuple):
    spectrum: np.ndarray  # out to the region's highest frequency
    values_zyx: np.ndarray  # cut off at the resolution
    cc_mask: float
    fitted_b_factor: float  # NaN if every atom has its own


def match_model_map(atoms: Scatterers, region: Region) -> ModelMap:
    """The model's map and its CC-mask. Atoms that lack a B factor share the one that maximises it."""
    local = region.local
    box = local.values_zyx.shape, local.voxel_size, local.origin_xyz
    masked = cores.begin(partial(workers.call, molecular_mask, atoms, *box))
    known = model_spectrum(atoms.take(~atoms.lacks_b), region)
    inside = masked() & (region.seen_zyx > 0.5)
    observed, resolved = local.values_zyx[inside], region.frequencies < 1 / region.resolution

    def match(spectrum: np.ndarray, b_factor: float) -> ModelMap:
        values = fft.irfftn(spectrum * resolved, inside.shape)
        return ModelMap(spectrum, values, correlation(observed, values[inside]), b_factor)

    if not atoms.lacks_b.any():
        return match(known, np.nan)
    unblurred = model_spectrum(atoms.take(atoms.lacks_b), region)

    def blurred(relative_width: float) -> ModelMap:
        b_factor = (relative_width * region.resolution) ** 2
        return match(known + unblurred * b_factor_gains(b_factor, region.frequencies), b_factor)

    best = optimize.minimize_scalar(
        lambda width: -np.nan_to_num(blurred(width).cc_mask),
        bounds=(0, np.sqrt(WIDEST_B)),
        options={"xatol": 0.2},  # the maximum is flat
    )
    return blurred(best.x)


def molecular_mask(
    atoms: Scatterers, shape_zyx: Sequence[int], voxel_size: float, origin_xyz: Sequence[float]
) -> np.ndarray:
    """The voxels that solvent cannot reach: within a probe of the atoms' surface, less an outer layer."""
    inside = np.zeros(shape_zyx, bool)
    is_bead = atoms.bead_radii > 0
    for part in (atoms.take(~is_bead), atoms.take(is_bead)):
        if not len(part.masses):
            continue
        if radius := float(np.median(part.bead_radii)):
            masker = gemmi.SolventMasker(gemmi.AtomicRadiiSet.Constant, radius)
        else:
            masker = gemmi.SolventMasker(gemmi.AtomicRadiiSet.Cctbx)
        masker.rprobe, masker.rshrink, masker.island_min_volume = PROBE_RADIUS, SHRINK_RADIUS, 0
        masker.ignore_hydrogen = masker.ignore_zero_occupancy_atoms = False
        solvent = gemmi.Int8Grid()
        solvent.spacegroup = gemmi.SpaceGroup("P 1")
        solvent.set_size(*shape_zyx[::-1])
        side_z, side_y, side_x = np.multiply(shape_zyx, voxel_size)
        solvent.set_unit_cell(gemmi.UnitCell(side_x, side_y, side_z, 90, 90, 90))
        masker.put_mask_on_int8_grid(solvent, part.as_gemmi(origin_xyz))
        inside |= solvent.array.T == 0
    return inside


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Pearson's; 0 if either side is flat, and NaN for fewer than three samples."""
    if len(a) < 3:
        return np.nan
    a, b = a - a.mean(dtype=float), b - b.mean(dtype=float)
    return float(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1))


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
    radius_voxels = radius / (stride * local.voxel_size)
    residue, voxel = workers.call(_voxels_near, index_zyx, atoms.residues, radius_voxels, seen.shape)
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
    index_zyx: np.ndarray, groups: np.ndarray, radius_voxels: float, shape_zyx: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a group of points and a voxel within the radius of one, by the voxel's flat index."""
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
    size = math.prod(shape_zyx)
    pairs = np.sort(groups[np.concatenate(points)] * size + np.concatenate(voxels))
    return np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], size)


class Crossing(NamedTuple):
    resolution: float  # Å; NaN if the curve starts below the threshold
    is_limit: bool  # the curve ends above the threshold, and this is its last shell


def masked_shells(region: Region, spectrum: np.ndarray, mask: np.ndarray) -> Shells:
    """The map (A) and the model's map (B) under the `soft_mask`, as far as both are known."""
    local = region.local
    modelled = fft.irfftn(spectrum, mask.shape)
    shells = compare_shells(local.values_zyx * mask, modelled * mask, local.voxel_size)
    whole = shells.frequencies + shells.frequencies[1] / 2 <= region.highest_frequency
    return Shells(*(column[whole] for column in shells))


def fsc_curve(shells: Shells) -> FscCurve:
    enough = shells.counts >= FEWEST_TERMS
    return FscCurve(shells.frequencies[enough], shells.correlations[enough])


def first_crossing(curve: FscCurve, threshold: float) -> Crossing:
    """Where the curve first falls below the threshold, interpolated between two shells."""
    frequencies, correlations = curve
    below = np.flatnonzero(correlations < threshold)
    if not len(frequencies) or (len(below) and below[0] == 0):
        return Crossing(np.nan, False)
    if not len(below):
        return Crossing(1 / frequencies[-1], True)
    rising = [below[0], below[0] - 1]
    return Crossing(1 / np.interp(threshold, correlations[rising], frequencies[rising]), False)


def soft_mask(region: Region, positions_xyz: np.ndarray) -> np.ndarray:
    """Round the model. It is made on a coarse grid, since it has no detail."""
    width = FSC_MASK_WIDTH * region.resolution
    step = max(region.local.voxel_size, width / 3)
    grid = DensityMap(np.ones((region.sides_zyx / step).astype(int) + 2, bool), step, region.local.origin_xyz)
    grid.values_zyx[tuple(np.rint(grid.to_index_zyx(positions_xyz)).astype(int).T)] = False
    soft = workers.call(_widened, grid.values_zyx, (ATOM_RADIUS + width) / step, width / step)
    return regrid(DensityMap(soft, step, grid.origin_xyz), region.local) * region.seen_zyx


def _widened(is_empty_zyx: np.ndarray, by_voxels: float, sigma_voxels: float) -> np.ndarray:
    near = ndimage.distance_transform_edt(is_empty_zyx) <= by_voxels
    return ndimage.gaussian_filter(near.astype(np.float32), sigma_voxels, mode="nearest")


def q_scores(density: DensityMap, positions_xyz: np.ndarray) -> np.ndarray:
    """One for each heavy atom, from positions of shape (atoms, 3).

        Q = corr(u, v),  u = the map at points round the atom,  v = exp(−r² / 2σ²) at their radii r

    The reference's height and base cancel in a correlation. So u and v are measured from their values at
    the atom's centre, whose points then add to the count and to no other sum.
    """
    upwards, scores = np.argsort(positions_xyz[:, 2]), np.zeros(len(positions_xyz))
    rising_xyz = positions_xyz[upwards]

    def score_layer(start: int) -> None:
        own = slice(start, start + ATOMS_PER_BATCH)
        heights = corners_of(rising_xyz[own], 2 * Q_RADII[-1])[:, 2]
        near_xyz = rising_xyz[slice(*np.searchsorted(rising_xyz[:, 2], heights))]
        near = cropped(density, corners_of(rising_xyz[own], Q_RADII[-1] + density.voxel_size))
        scores[upwards[own]] = workers.call(_q_scores_among, near, rising_xyz[own], near_xyz)

    cores.each(score_layer, range(0, len(positions_xyz), ATOMS_PER_BATCH))
    return scores


def _q_scores_among(density: DensityMap, centres_xyz: np.ndarray, all_xyz: np.ndarray) -> np.ndarray:
    """Of some atoms among others. Beyond the map's box, the value at its face is read."""
    volume = pack_volume(density.values_zyx.astype(np.float32, copy=False), at_least=0)
    centres_zyx = np.array(density.to_index_zyx(centres_xyz).T, np.float32, order="C")
    last_zyx = np.array(density.values_zyx.shape, np.float32)[:, None] - 1
    shells, directions_xyz = map(
        np.concatenate, zip(*_free_points(KDTree(all_xyz), centres_xyz), strict=True)
    )
    radii = np.tile((Q_RADII / density.voxel_size).astype(np.float32), len(centres_xyz))
    at_centres = sample(volume, np.clip(centres_zyx, 0, last_zyx))

    def heights_of(start: int) -> np.ndarray:
        own = slice(start, start + POINTS_AT_A_TIME)
        atoms = shells[own] // len(Q_RADII)
        index_zyx = centres_zyx.take(atoms, 1)
        index_zyx += radii.take(shells[own]) * directions_xyz[own].T[::-1]
        return sample(volume, np.clip(index_zyx, 0, last_zyx)) - at_centres.take(atoms)

    heights = np.concatenate(list(map(heights_of, range(0, len(shells) or 1, POINTS_AT_A_TIME))), dtype=float)
    counts, sums, squares = (
        np.bincount(shells, term, len(radii)).reshape(-1, len(Q_RADII))
        for term in (None, heights, heights**2)
    )
    reference = np.exp(-(Q_RADII**2) / (2 * Q_SIGMA**2)) - 1
    totals = sums.sum(1), counts @ reference, squares.sum(1), counts @ reference**2, sums @ reference
    u, v, uu, vv, uv = np.array(totals) / (counts.sum(1) + POINTS_PER_SHELL)
    variances = (uu - u**2) * (vv - v**2)
    # A masked map is flat outside its mask, where nothing is resolved.
    return (uv - u * v) / np.sqrt(np.where(variances > 0, variances, np.inf))


def _free_points(tree: KDTree, centres_xyz: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The points to read, spiral by spiral: each one's shell, counted through all centres, and direction.

    A shell takes the free points of the first spiral that has enough. With c the clearance, a neighbour
    at d blocks the point r·e where |r·e − d| < c r, which begins at

        1 / r = p + √(p² − (1 − c²) / |d|²),  p = e·d / |d|².

    So each direction has one reach, which serves all shells.
    """
    distances, others = tree.query(centres_xyz, NEIGHBOURS + 1, distance_upper_bound=2 * Q_RADII[-1])
    offsets_xyz = tree.data[np.minimum(others, tree.n - 1)] - centres_xyz[:, None]
    # The atom itself, and a neighbour that is absent, come out as zero.
    inverse_squares = (np.where(distances > 0, distances, np.inf) ** -2).astype(np.float32).T[1:]
    scaled_xyz = offsets_xyz.T[:, 1:].astype(np.float32) * inverse_squares  # (3, neighbours, atoms)
    grazing = (1 - CLEARANCE**2) * inverse_squares
    waiting = np.ones((len(centres_xyz), len(Q_RADII)), bool)
    for directions_xyz in _SPIRALS:
        atoms = np.flatnonzero(waiting[:, -1])  # the outermost shell is the last to find room
        if not atoms.size:
            return
        inverse_reaches = _inverse_reaches(
            directions_xyz, *(x.take(atoms, -1) for x in (scaled_xyz, grazing))
        )
        enough = np.partition(inverse_reaches, POINTS_PER_SHELL - 1)[:, POINTS_PER_SHELL - 1]
        rows, shells = np.nonzero(waiting[atoms] & (enough[:, None] * Q_RADII < 1))
        waiting[atoms[rows], shells] = False
        served, directions = np.nonzero(inverse_reaches.take(rows, 0) * Q_RADII[shells, None] < 1)
        yield (atoms[rows] * len(Q_RADII) + shells)[served], directions_xyz.take(directions, 0)


def _inverse_reaches(directions_xyz: np.ndarray, scaled_xyz: np.ndarray, grazing: np.ndarray) -> np.ndarray:
    """(atoms, directions), from d / |d|² and (1 − c²) / |d|². In place, since memory is what limits it."""
    along = (directions_xyz @ scaled_xyz.reshape(3, -1)).reshape(-1, *grazing.shape)
    roots = np.square(along)
    roots -= grazing
    with np.errstate(invalid="ignore"):  # a ray that passes its neighbour has no root, and `fmax` skips that
        along += np.sqrt(roots, out=roots)
    return np.fmax.reduce(along, axis=1, initial=0).T.copy()


def _spiral(count: int) -> np.ndarray:
    """Unit vectors that wind evenly from pole to pole (Saff and Kuijlaars 1997), shape (count, 3)."""
    heights = np.linspace(-1, 1, count)
    widths = np.sqrt(1 - heights**2)
    angles = np.pad(np.cumsum(3.6 / np.sqrt(count) / widths[1:-1]), 1)
    return np.stack([widths * np.cos(angles), widths * np.sin(angles), heights], axis=1).astype(np.float32)


_SPIRALS = [_spiral(count) for count in SPIRAL_SIZES]
