"""CC-mask (Afonine et al. 2018): the correlation of a map with its model's, inside the molecular mask."""

from typing import NamedTuple

import gemmi
import numpy as np
from scipy import fft, optimize

from jaxfit.maps.validation.model_map import b_factor_gains, model_spectrum, size_grid
from jaxfit.maps.validation.region import Region
from jaxfit.maps.validation.scatterers import Scatterers

PROBE_RADIUS, SHRINK_RADIUS = 1.1, 0.9  # Å; Phenix's values for the mask of Jiang and Brünger
WIDEST_B = 25.0  # B / resolution²; such a B factor leaves 0.2 % of the amplitude at the resolution


class ModelMap(NamedTuple):
    spectrum: np.ndarray  # out to the region's highest frequency
    values_zyx: np.ndarray  # cut off at the resolution
    cc_mask: float
    fitted_b_factor: float  # NaN if every atom has its own


def match_model_map(atoms: Scatterers, region: Region) -> ModelMap:
    """The model's map and its CC-mask. Atoms that lack a B factor share the one that maximises it."""
    inside = molecular_mask(atoms, region) & (region.seen_zyx > 0.5)
    observed = region.local.values_zyx[inside]
    resolved = region.frequencies < 1 / region.resolution

    def match(spectrum: np.ndarray, b_factor: float) -> ModelMap:
        values = fft.irfftn(spectrum * resolved, inside.shape)
        return ModelMap(spectrum, values, correlation(observed, values[inside]), b_factor)

    known = model_spectrum(atoms.take(~atoms.lacks_b), region)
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


def molecular_mask(atoms: Scatterers, region: Region) -> np.ndarray:
    """The voxels that solvent cannot reach: within a probe of the atoms' surface, less an outer layer."""
    inside = np.zeros(region.seen_zyx.shape, bool)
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
        size_grid(solvent, region, inside.shape)
        masker.put_mask_on_int8_grid(solvent, part.as_gemmi(region.local.origin_xyz))
        inside |= solvent.array.T == 0
    return inside


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Pearson's; 0 if either side is flat, and NaN for fewer than three samples."""
    if len(a) < 3:
        return np.nan
    a, b = a - a.mean(dtype=float), b - b.mean(dtype=float)
    return float(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1))
