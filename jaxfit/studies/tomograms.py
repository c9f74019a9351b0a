"""Simulated tomograms with known particles, and how well a list of picks agrees with those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from jaxfit import ops
from jaxfit.errors import InputError
from jaxfit.maps.tomogram import Imaging, frequency_grid
from jaxfit.models.body import PROTEIN_DENSITY, make_body
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap

USUAL_IMAGING = Imaging(tuple(np.arange(-60.0, 61, 3).tolist()), defocus_um=3.0)
GOLD_RADIUS, GOLD_DENSITY = 50.0, 12.0  # Å, and in units of protein's
MEMBRANE_THICKNESS, MEMBRANE_DENSITY = 40.0, 0.8
BEAD_VOLUME, VESICLE_VOLUME = 5e9, 1e10  # Å³ of the specimen for each; there is at least one of both
SPACING = 2.5  # radii of gyration between centres, at which round particles touch
TRIES = 200  # for each place
NOISE_VOXEL = 10.0  # Å, of the tomogram in which `noise` is the standard deviation before the wedge


class Simulated(NamedTuple):
    """A tomogram, and the copies of its first model."""

    tomogram: DensityMap
    positions_xyz: np.ndarray  # of the centres of mass, in voxels
    rotations: np.ndarray


def simulate_tomogram(
    models: Sequence[AtomicModel],
    copies: int,
    shape_zyx: Sequence[int],
    voxel_size: float,
    noise: float,
    *,
    imaging: Imaging = USUAL_IMAGING,
    seed: int = 0,
) -> Simulated:
    """So many copies of each model among gold beads and vesicles. Protein is dark.

    The noise is that of weighted back-projection, whose power rises with the distance from the tilt axis.
    It is in units of protein's density, and the same `noise` is as hard at any voxel size.
    """
    rng, size_xyz = np.random.default_rng(seed), np.multiply(shape_zyx[::-1], voxel_size)
    bodies = [make_body(model.positions_xyz, model.masses) for model in models]
    spacing = SPACING * max(body.gyration_radius for body in bodies)
    volume, free = _clutter(rng, shape_zyx, voxel_size)

    sites_xyz = np.empty((0, 3))
    for site_xyz in rng.uniform(spacing / 2, size_xyz - spacing / 2, (TRIES * copies * len(bodies), 3)):
        is_clear = free[tuple((site_xyz[::-1] // voxel_size).astype(int))] > spacing / 2
        if is_clear and np.linalg.norm(sites_xyz - site_xyz, axis=1).min(initial=np.inf) > spacing:
            sites_xyz = np.vstack([sites_xyz, site_xyz])
        if len(sites_xyz) == copies * len(bodies):
            break
    if len(sites_xyz) < copies * len(bodies):
        raise InputError(f"the tomogram has no room for {copies} copies of each model; make it larger")
    turns = Rotation.random(len(sites_xyz), rng=rng).as_matrix()
    for kind, body in enumerate(bodies if copies else ()):
        own, (points_xyz, shares) = slice(kind * copies, (kind + 1) * copies), body.mass_sample
        placed_xyz = points_xyz @ body.input_axes.T @ turns[own].mT + sites_xyz[own, None]
        masses = np.tile(shares * body.masses.sum() / PROTEIN_DENSITY, copies)
        volume += ops.density(placed_xyz.reshape(-1, 3), masses, 0, shape_zyx, voxel_size, xp=np)

    frequencies_zyx = (frequency_grid(np, shape_zyx) / voxel_size).astype(np.float32)
    ramp = np.sqrt(2 * NOISE_VOXEL * np.hypot(frequencies_zyx[0], frequencies_zyx[2]))
    static = noise * (NOISE_VOXEL / voxel_size) ** 1.5 * rng.standard_normal(shape_zyx, np.float32)
    terms = imaging.transfer(frequencies_zyx) * fft.rfftn(volume)
    terms += imaging.is_sampled(frequencies_zyx) * ramp * fft.rfftn(static)
    tomogram = DensityMap(-fft.irfftn(terms, shape_zyx).astype(np.float32), voxel_size, name="tomogram")
    return Simulated(tomogram, sites_xyz[:copies] / voxel_size, turns[:copies])


def _clutter(
    rng: np.random.Generator, shape_zyx: Sequence[int], voxel_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """The density of the beads and vesicles, and each voxel's distance from the nearest, in Å."""
    size_zyx = np.multiply(shape_zyx, voxel_size)
    beads, vesicles = (max(1, round(size_zyx.prod() / each)) for each in (BEAD_VOLUME, VESICLE_VOLUME))
    shells = [(0.0, GOLD_RADIUS, GOLD_DENSITY)] * beads
    shells += [
        (radius, MEMBRANE_THICKNESS / 2, MEMBRANE_DENSITY) for radius in rng.uniform(250, 600, vesicles)
    ]
    volume, free = np.zeros(shape_zyx, np.float32), np.full(shape_zyx, np.inf, np.float32)
    for radius, reach, density in shells:
        centre_zyx = rng.uniform(0, size_zyx)
        z, y, x = np.ix_(
            *(
                (voxel_size * np.arange(side) - at).astype(np.float32)
                for side, at in zip(shape_zyx, centre_zyx, strict=True)
            )
        )
        outside = abs(np.sqrt(z**2 + y**2 + x**2) - radius) - reach
        volume += density * np.clip(0.5 - outside / voxel_size, 0, 1)
        np.minimum(free, outside, out=free)
    return volume, free


def agreement(
    truth: Simulated, positions_xyz: np.ndarray, rotations: np.ndarray, tolerance_voxels: float
) -> dict[str, float | None]:
    """Of picks, best first. One is right if it is the first within the tolerance of a particle.

    `best_f1` is the highest F1 of any length of the list. The errors are those of the right picks.
    """
    distances, nearest = KDTree(truth.positions_xyz).query(positions_xyz)
    close = np.flatnonzero(distances < tolerance_voxels)
    right = close[np.unique(nearest[close], return_index=True)[1]]
    count, total = len(positions_xyz), len(truth.positions_xyz)
    running_f1 = 2 * np.isin(np.arange(count), right).cumsum() / (np.arange(1, count + 1) + total)
    cosines = ((rotations[right] * truth.rotations[nearest[right]]).sum((1, 2)) - 1) / 2
    return {
        "f1": 2 * len(right) / (count + total),
        "best_f1": float(running_f1.max(initial=0)),
        "precision": len(right) / count if count else None,
        "recall": len(right) / total,
        "median_angle_deg": float(np.degrees(np.median(np.arccos(cosines.clip(-1, 1)))))
        if len(right)
        else None,
        "median_shift_voxels": float(np.median(distances[right])) if len(right) else None,
    }
