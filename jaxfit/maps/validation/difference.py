"""The map minus the model's map: how much of the molecule is explained, and the blobs that are not."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage
from scipy.spatial import KDTree

from jaxfit.cores import begin, each
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.grids import bounding_box, cut_box
from jaxfit.maps.resolution import Shells
from jaxfit.maps.simulation import point_density, typical_density
from jaxfit.maps.target import Target
from jaxfit.maps.validation.model_map import Region, resized_spectrum
from jaxfit.maps.validation.results import Blob
from jaxfit.maps.validation.scatterers import Scatterers
from jaxfit.models.body import PROTEIN_DENSITY
from jaxfit.ops.arrays import fft_size
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION

SOLID_RESOLUTION = 10.0  # Å; at which a domain is one solid, and a cofactor can still be seen
KNOTS = np.array([0, 0.25, 0.5, 0.8])  # over the solid resolution; below the last, gains are fitted in space
UNDER_MODEL = 0.3  # of the model's typical smoothed density
SMOOTHNESS = 0.01  # the cost of unequal gains at neighbouring knots, which a small model cannot tell apart
REWEIGHTINGS = 4  # the gains have settled by then

VOXELS_PER_RESOLUTION = 4  # of the smoothed maps
CORE_LEVEL = 0.4  # of the molecule's typical density; a little under half, where its surface lies
RIM_LEVEL = 0.15  # of the same; the flanks down to it count towards a blob's mass
CORE_SIGMAS, PEAK_SIGMAS = 2.5, 5.0  # noise passes the second in under one of a million independent samples
MISFIT_RANGE = np.array([0.01, 0.15])  # of the typical density; any more, and a poor model would hide chains
SMALLEST_SIDE = 0.7  # resolutions; a blob that weighs less than such a cube of protein is a ripple
SMOOTHED_DENSITY = 0.65  # Da/Å³; typical of smoothed protein, much of which lies near a surface
SCALE_DOUBT = 1.7  # the factor by which the model may correct the mass that the map alone suggests
MOST_BLOBS = 20  # more would only say that the model is far from complete
BLOB_MARGIN, BLOB_EDGE = 0.5, 0.5  # resolutions: side chains and weak loops lie outside a blob's core


def scaled_model_map(region: Region, spectrum: np.ndarray, shells: Shells) -> DensityMap:
    """What the model accounts for, in the map's units above the solvent, on the grid of `region.molecule`.

    Maps are sharpened and filtered in ways that no header tells, so each shell has a gain of its own:

        g(s) = ⟨Re F_map F_model*⟩ / ⟨|F_model|²⟩

    At low frequencies that would also take in the density beside the model, which is what is sought.
    There g is piecewise linear, and is fitted to the voxels under the model alone.
    """
    gains = np.maximum(shells.cross, 0) / (shells.power_b + np.finfo(float).tiny)
    knots = KNOTS / max(region.resolution, SOLID_RESOLUTION)
    high = shells.frequencies > knots[-1]
    at = np.concatenate([knots, shells.frequencies[high]])
    known = np.concatenate([0 * knots[1:], np.interp(knots[-1:], shells.frequencies, gains), gains[high]])
    known[: len(knots) - 1] = _low_gains(region, spectrum, at, known)
    region.add_filtered(scaled := np.zeros_like(spectrum), spectrum, at, known)
    values = fft.irfftn(scaled, region.seen_zyx.shape)
    molecule = region.molecule
    return replace(molecule, values_zyx=cut_box(values, -region.first_zyx, molecule.values_zyx.shape))


def _low_gains(region: Region, spectrum: np.ndarray, at: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The gains at all knots but the last, from smoothed maps on a coarse grid. `known` holds 0 for them."""
    solid, fine = max(region.resolution, SOLID_RESOLUTION), region.seen_zyx.shape
    shape = [fft_size(int(3 * side / solid)) for side in region.sides_zyx]
    z, y, x = np.meshgrid(*map(fft.fftfreq, shape, region.sides_zyx / shape), indexing="ij", sparse=True)
    radii = np.sqrt(z**2 + y**2 + x[..., : shape[2] // 2 + 1] ** 2)
    blur = np.exp(-2 * (np.pi * SIGMA_PER_RESOLUTION * solid * radii) ** 2)

    def smoothed(terms: np.ndarray) -> np.ndarray:
        return fft.irfftn(terms * blur, shape)

    model = resized_spectrum(spectrum, fine, shape)
    nearest = np.ix_(*(np.arange(new) * old // new for new, old in zip(shape, fine, strict=True)))
    outline = np.maximum(smoothed(model), 0)
    typical = np.vdot(outline, outline) / (outline.sum() or 1)
    under = (outline > UNDER_MODEL * typical) & (region.seen_zyx[nearest] > 0.5)
    count = len(KNOTS) - 1
    if not under.any():
        return np.zeros(count)
    observed = resized_spectrum(fft.rfftn(region.local.values_zyx), fine, shape)
    wanted = smoothed(observed - model * np.interp(radii, at, known))[under]
    hats = list(np.eye(count, len(at)))
    design = np.array(each(lambda hat: smoothed(model * np.interp(radii, at, hat))[under], hats))

    bends = np.diff(np.eye(count), axis=0)
    weights, gains = np.ones(len(wanted)), np.zeros(count)
    for _ in range(REWEIGHTINGS):
        gram = (design * weights) @ design.T
        gram += SMOOTHNESS * np.trace(gram) / count * bends.T @ bends
        gains = np.linalg.lstsq(gram, design @ (weights * wanted))[0]
        # Cauchy's weights: where a neighbour's density reaches under the model, the voxels count for little.
        errors = wanted - gains @ design
        weights = 1 / (1 + (errors / (2 * np.median(np.abs(errors)) or 1)) ** 2)
    return np.maximum(gains, 0)


class Unexplained(NamedTuple):
    explained: float
    blobs: tuple[Blob, ...]


def find_unexplained(
    target: Target, difference: DensityMap, modelled: DensityMap, atoms: Scatterers
) -> Unexplained:
    """From the difference map and the scaled model's map, both smoothed until protein is solid.

    With M the map and S the model, the share explained is Σ min(S, M) / Σ M over the molecule. A blob is
    a connected part where M − S is as dense as the molecule's surface, exceeds S, and stands out of noise.
    """
    solid = max(target.resolution, SOLID_RESOLUTION)
    sigma = SIGMA_PER_RESOLUTION * np.sqrt(solid**2 - target.resolution**2)
    step = max(solid / VOXELS_PER_RESOLUTION, difference.voxel_size)
    grid, smoothed = each(partial(resample, voxel_size=step, sigma=sigma), [difference, modelled])
    left, model = grid.values_zyx.astype(float), smoothed.values_zyx.astype(float)
    whole, model = left + model, np.maximum(model, 0)
    enveloped = regrid(target.envelope, grid) > 0.5
    if not (enveloped & (whole > 0)).any():
        return Unexplained(np.nan, ())
    typical = typical_density(whole[enveloped & (whole > 0)])
    scale = begin(partial(_da_per_unit, grid, model, typical, atoms, solid))
    tree = begin(partial(KDTree, atoms.positions_xyz, balanced_tree=False))
    molecule = enveloped & (whole > CORE_LEVEL * typical)
    explained = np.minimum(model, whole)[molecule].sum() / whole[molecule].sum()

    # The solvent of a masked map is flat, so the misfit under the model is the only sign of its noise.
    in_solvent = _noise(left[~enveloped & (model < RIM_LEVEL * typical)])
    under_model = _noise(left[model > CORE_LEVEL * typical])
    noise = max(in_solvent, np.clip(under_model, *(MISFIT_RANGE * typical)))
    cores, count = ndimage.label((left > max(CORE_LEVEL * typical, CORE_SIGMAS * noise)) & (left > model))
    if not count:
        return Unexplained(explained, ())
    owners = _widened(cores, solid / 2 / step) * (left > RIM_LEVEL * typical)
    masses = np.bincount(owners.ravel(), left.ravel()) * scale()
    peaks = np.zeros(count + 1)
    inside = enveloped & (cores > 0)
    np.maximum.at(peaks, cores[inside], left[inside] / noise)
    real = (peaks > PEAK_SIGMAS) & (masses > PROTEIN_DENSITY * (SMALLEST_SIDE * solid) ** 3)
    heaviest = [label for label in np.argsort(-masses) if label and real[label]][:MOST_BLOBS]

    atom_tree = tree()

    def blob(label: int) -> Blob:
        core = cores == label
        voxels_xyz = grid.to_xyz(np.argwhere(core))
        centre_xyz = np.average(voxels_xyz, axis=0, weights=left[core])
        gaps, closest = atom_tree.query(voxels_xyz)  # not the centre, which in a micelle is in the protein
        residue, gap = int(atoms.residues[closest[gaps.argmin()]]), float(gaps.min())
        mask = _mask_round(replace(grid, values_zyx=core), solid)
        volume = core.sum() * step**3
        return Blob(masses[label], volume, centre_xyz, peaks[label], residue, gap, mask)

    return Unexplained(explained, tuple(each(blob, heaviest)))


def _widened(labels_zyx: np.ndarray, reach_voxels: float) -> np.ndarray:
    """Each voxel with the nearest label within reach. A distance transform would visit all the solvent."""
    border = int(reach_voxels)
    padded = np.pad(labels_zyx, border)
    offsets_zyx = np.mgrid[(slice(-border, border + 1),) * 3].reshape(3, -1)
    lengths = np.linalg.norm(offsets_zyx, axis=0)
    steps = np.array(padded.strides) // padded.itemsize @ offsets_zyx
    labels = padded.take(labelled := np.flatnonzero(padded))
    for offset in np.argsort(-lengths, kind="stable"):  # the nearest is written last
        if lengths[offset] <= reach_voxels:
            padded.put(labelled + steps[offset], labels)
    return padded[tuple(slice(border, border + side) for side in labels_zyx.shape)]


def _noise(values: np.ndarray) -> float:
    """A standard deviation from the lower half alone, which weak density does not reach."""
    if not values.size:
        return 0.0
    low, middle = np.quantile(values, [0.159, 0.5])
    return float(middle - low)


def _da_per_unit(
    grid: DensityMap, model: np.ndarray, typical: float, atoms: Scatterers, solid: float
) -> float:
    """The mass of one voxel at a density of 1: the scale at which the model's own map weighs what it does.

    A misplaced model has hardly any scaled map, so the scale is held near that which makes the molecule's
    typical density that of protein.
    """
    from_map = SMOOTHED_DENSITY * grid.voxel_size**3 / typical
    weighed = model[model > RIM_LEVEL * typical].sum()
    mass = point_density(atoms.positions_xyz, atoms.masses, solid, like=grid).values_zyx.sum(dtype=float)
    from_model = mass * grid.voxel_size**3 / weighed if weighed else from_map
    return float(np.clip(from_model, from_map / SCALE_DOUBT, from_map * SCALE_DOUBT))


def _mask_round(core: DensityMap, solid: float) -> DensityMap:
    """1 in the core and a margin round it, and a cosine down to 0 beyond."""
    border = int((BLOB_MARGIN + BLOB_EDGE) * solid / core.voxel_size) + 2
    first, last = bounding_box(core.values_zyx) + np.array([[-border], [border]])
    outside = ~cut_box(core.values_zyx, first, last - first + 1)
    beyond = ndimage.distance_transform_edt(outside, core.voxel_size) / solid - BLOB_MARGIN
    values = (1 + np.cos(np.pi * np.clip(beyond / BLOB_EDGE, 0, 1))) / 2
    return DensityMap(values.astype(np.float32), core.voxel_size, tuple(core.to_xyz(first)), "blob mask")
