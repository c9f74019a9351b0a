"""How usual a residue's torsions are: smooth priors to refine with, and percentiles to judge by.

A percentile is the share of the Top8000 reference residues that lie where such residues are rarer.
"""

import numpy as np
from scipy import ndimage

from jaxfit.chemistry.residues import (
    AMINO_ACIDS,
    GLYCINE,
    MOST_CHIS,
    PROLINE,
    rotamers,
    torsion_tables,
)
from jaxfit.keeping import kept_table
from jaxfit.ops.arrays import XpArray, namespace_of
from jaxfit.ops.spreading import spline_weights

RAMA_CLASSES = (
    "general",
    "glycine",
    "isoleucine or valine",
    "before proline",
    "trans proline",
    "cis proline",
)
# MolProbity's limits, as percentiles
RAMA_OUTLIER = np.array([0.0005, 0.001, 0.001, 0.001, 0.001, 0.002])
RAMA_FAVOURED, ROTAMER_OUTLIER = 0.02, 0.003
LEVELS_PER_NAT = 20  # the tables hold −log(percentile) in whole steps

# Blurs in degrees, and their weights. The wide ones give an outlier a slope to come down by.
RAMA_BLURS = ((3.0, 1.0), (15.0, 3e-3), (40.0, 3e-4))
RAMA_KNOTS = 60  # of the prior's spline, along each axis
LEAST_SIGMA = np.radians(6.0)  # a rare rotamer's spread is measured on a handful of residues
TWOFOLD = {"ASP": 1, "GLU": 2, "PHE": 1, "TYR": 1}  # the χ, from 0, for which half a turn changes nothing
# Arginine and lysine have no grid here. Their limit is the prior's at the outliers' percentile, if the spread
# of each rotamer is 1.4 times its central value's. That rule finds about as many outliers of Met, Gln and Glu
# as their grids do.
LEAST_LOG_PRIOR = {"ARG": -15.7, "LYS": -17.3}


def rama_classes(kinds: XpArray, next_kinds: XpArray, is_cis: XpArray) -> XpArray:
    """Places in `RAMA_CLASSES`. `is_cis` is of the peptide before the residue."""
    is_branched = (kinds == AMINO_ACIDS.index("ILE")) | (kinds == AMINO_ACIDS.index("VAL"))
    cases = [
        kinds == GLYCINE,
        (kinds == PROLINE) & is_cis,
        kinds == PROLINE,
        next_kinds == PROLINE,
        is_branched,
    ]
    return namespace_of(kinds, next_kinds, is_cis).select(cases, [1, 5, 4, 3, 2], 0)


def percentile_grid(name: str) -> np.ndarray:
    """For "rama" (classes, φ, ψ) from −180°, and for an amino acid (χ₁, ...) from 0°; at bins' centres."""
    return np.exp(torsion_tables()[name] / -LEVELS_PER_NAT)


def _looked_up(grid: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """`turns` has the shape (axes, ...), and is 1 at the end of a periodic axis."""
    return ndimage.map_coordinates(grid, (turns.T * grid.shape - 0.5).T, order=1, mode="grid-wrap")


def rama_percentiles(classes: np.ndarray, phi: np.ndarray, psi: np.ndarray) -> np.ndarray:
    found, turns = np.zeros(len(classes)), np.stack([phi, psi]) / (2 * np.pi) + 0.5
    for index, grid in enumerate(percentile_grid("rama")):
        found[classes == index] = _looked_up(grid, turns[:, classes == index])
    return found


@kept_table
def _rama_knots() -> np.ndarray:
    grids = percentile_grid("rama")
    bins = grids.shape[-1]
    spectra = np.fft.rfft2(grids - grids.min())
    blurred = sum(
        weight * ndimage.fourier_gaussian(spectra, (0, *[sigma_deg * bins / 360] * 2), bins)
        for sigma_deg, weight in RAMA_BLURS
    )
    step = bins // RAMA_KNOTS
    logs = np.log(np.maximum(np.fft.irfft2(blurred), 1e-10))[:, step // 2 :: step, step // 2 :: step]
    return (logs - logs.max((1, 2), keepdims=True)).astype(np.float32)


def rama_log_prior(classes: XpArray, phi: XpArray, psi: XpArray) -> XpArray:
    """The logarithm of the blurred percentile, as a quadratic B-spline; in JAX or NumPy, and broadcast."""
    xp = namespace_of(classes, phi, psi)

    def taps(angle: XpArray) -> list[tuple[XpArray, XpArray]]:
        place = (angle / (2 * np.pi) + 0.5) * RAMA_KNOTS - 0.5
        nearest = xp.round(place)
        weights = spline_weights(place - nearest)
        return [((nearest.astype(np.int32) + n - 1) % RAMA_KNOTS, weights[n]) for n in range(3)]

    knots, columns = xp.asarray(_rama_knots().ravel()), taps(psi)
    return sum(
        u * v * knots[(classes * RAMA_KNOTS + i) * RAMA_KNOTS + j] for i, u in taps(phi) for j, v in columns
    )


@kept_table
def chi_folds() -> np.ndarray:
    """(kinds, 4): how often each χ repeats in a turn."""
    return np.array(
        [[1 + (TWOFOLD.get(name) == chi) for chi in range(MOST_CHIS)] for name in AMINO_ACIDS], np.float32
    )


@kept_table
def _mixtures() -> np.ndarray:
    """(9, kinds, rotamers): each rotamer's log density is linear in 1 and the cosines and sines of the χ."""
    means, sigmas, shares = rotamers()
    folds, has_chi = chi_folds()[:, None], sigmas > 0
    sigmas = np.maximum(sigmas, LEAST_SIGMA)
    kappas = has_chi / (folds * sigmas) ** 2
    heights = np.log(np.maximum(shares, 1e-30)) - (has_chi * np.log(sigmas)).sum(-1)
    heights[shares == 0] = -1e4
    constants = heights - heights.max(1, keepdims=True) - kappas.sum(-1)
    factors = [constants[..., None], kappas * np.cos(folds * means), kappas * np.sin(folds * means)]
    return np.moveaxis(np.concatenate(factors, axis=-1), -1, 0).astype(np.float32)


def rotamer_log_prior(kinds: XpArray, chis: XpArray) -> XpArray:
    """log Σᵣ hᵣ exp Σₙ κᵣₙ (cos(χₙ − μᵣₙ) − 1): a von Mises mixture whose highest rotamer has h = 1.

    In JAX or NumPy. `chis` has the shape (4, ...), and `kinds` broadcasts against (...).
    """
    xp = namespace_of(kinds, chis)
    angles = [chi * xp.asarray(folds)[kinds] for chi, folds in zip(chis, chi_folds().T, strict=True)]
    constants, *factors = (xp.asarray(table)[kinds] for table in _mixtures())
    waves = [*map(xp.cos, angles), *map(xp.sin, angles)]
    logs = constants + sum(factor * wave[..., None] for factor, wave in zip(factors, waves, strict=True))
    highest = logs.max(-1)
    return highest + xp.log(xp.exp(logs - highest[..., None]).sum(-1))


def is_rotamer_outlier(kinds: np.ndarray, chis: np.ndarray) -> np.ndarray:
    """`chis` has the shape (4, residues). Glycine and alanine are never outliers."""
    found = np.zeros(len(kinds), bool)
    for kind in np.unique(kinds):
        name, own = AMINO_ACIDS[kind], kinds == kind
        if name in LEAST_LOG_PRIOR:
            found[own] = rotamer_log_prior(kind, chis[:, own]) < LEAST_LOG_PRIOR[name]
        elif name in torsion_tables():
            grid = percentile_grid(name)
            turns = (chis[:, own] * chi_folds()[kind, :, None] / (2 * np.pi))[: grid.ndim]
            found[own] = _looked_up(grid, turns) < ROTAMER_OUTLIER
    return found
