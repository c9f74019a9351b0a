"""What a model leaves unexplained, and how well further atoms would explain it.

In the terms of likelihood.py, let R be the map less the model, filtered once more by the gains, and K(r) a
unit mass under the same filter. Further atoms of masses m at x, whose density is scaled by c, then gain

    c Σ_a m_a R(x_a) − ½ c² Σ_ab m_a m_b K(|x_a − x_b|)    nats.

So a loop or a ligand is judged by reading one map at its atoms, and needs no FFT of its own. The scale c
stands for B factors. It is measured in the model round each place, since a map fades towards its surface.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.spatial import KDTree

from jaxfit.maps.grids import values_at
from jaxfit.maps.simulation import grid_around, point_density
from jaxfit.ops.arrays import pad_to, round_up
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.spectra import frequencies
from jaxfit.refine.likelihood import VOXELS_PER_RESOLUTION, Band, Comparison, WeightedMap, compare
from jaxfit.refine.moves import Table
from jaxfit.runtime import devices
from jaxfit.runtime.devices import same_on_all_hosts

SOFTENING = 0.8  # the finest terms count e to this power less, since loops and ligands are more blurred
KERNEL_REACH, KERNEL_STEPS = 2.5, 128  # resolution lengths, beyond which K is taken to be 0
SCALE_RESOLUTION = 20.0  # Å, of the local scale: an average over some thirty residues
MOST_OCCUPANCY = 3.0  # more only means that next to nothing was expected
SCALE_LIMITS = (0.4, 2.0)
# Round each atom, in resolution lengths: where its density is compared with the map's.
PROBES_XYZ = 0.4 / np.sqrt(3) * np.array([[0, 0, 0], [1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])


class Agreement(NamedTuple):
    """Of groups of atoms with the density where they lie."""

    occupancies: np.ndarray  # the density that is there, over what the model round them leads one to expect
    correlations: np.ndarray  # in and round the atoms
    expected: np.ndarray  # the nats that each would gain at an occupancy of 1; few if the map cannot tell

    @property
    def gains(self) -> np.ndarray:
        """In nats, at the occupancy that suits each."""
        return self.expected * np.maximum(self.occupancies, 0) ** 2


@dataclass(frozen=True, eq=False)
class Difference:
    """A map, and the points of a model that it was compared with."""

    comparison: Comparison
    points_xyz: np.ndarray
    masses: np.ndarray
    coarsest: float = np.inf  # Å; longer waves are left out of R

    @property
    def resolution(self) -> float:
        return self.comparison.band.resolution

    @cached_property
    def observed(self) -> DensityMap:
        """R with no model at all."""
        return self._residual(self.points_xyz[:0], self.masses[:0])

    @cached_property
    def modelled(self) -> DensityMap:
        """The model under the same filter, at a scale of 1."""
        left = self._residual(self.points_xyz, self.masses)
        return replace(left, values_zyx=self.observed.values_zyx - left.values_zyx)

    def without(self, points_xyz: np.ndarray, masses: np.ndarray) -> DensityMap:
        """R for a model of these points, each at its local scale."""
        return self._residual(points_xyz, masses * self.scales_at(points_xyz))

    def scales_at(self, points_xyz: np.ndarray) -> np.ndarray:
        return np.clip(1 + values_at(self._excess_scales, points_xyz), *SCALE_LIMITS)

    def overlaps(self, distances: np.ndarray, variance: float = 0.0) -> np.ndarray:
        """K at distances in Å, for masses that are together spread out by a variance in Å²."""

        def filters(cycles: np.ndarray) -> np.ndarray:
            """Spreading a mass onto the grid blurs it by sinc³, and reading between the voxels by sinc²."""
            blur = np.exp(-2 * variance * (np.pi * cycles / self.comparison.band.density.voxel_size) ** 2)
            return blur * np.sinc(cycles) ** 5 * np.square(_softening(cycles))

        tabulated = np.linspace(0, KERNEL_REACH * self.resolution, KERNEL_STEPS)
        kernel = self.comparison.overlaps(tabulated, filters)
        return np.interp(distances, tabulated, kernel - kernel[-1])

    def agreement(self, points_xyz: np.ndarray, groups: np.ndarray, *, is_scaled: bool = True) -> Agreement:
        """Of points of the model itself, in groups that are numbered from 0.

        The correlations of small groups do not need the local scale, which takes long to measure.
        """
        probes_xyz = self._probes(points_xyz)
        observed, modelled = (_values(density, probes_xyz) for density in (self.observed, self.modelled))
        scales = self.scales_at(points_xyz) if is_scaled else 1
        return _agreement(observed, modelled * scales, np.ones(len(groups)), groups)

    def agreement_of_new(
        self,
        residual: DensityMap,
        points_xyz: np.ndarray,
        masses: np.ndarray,
        groups: np.ndarray,
        wholes: np.ndarray | None = None,
    ) -> Agreement:
        """Of points that the residual still holds. Each of the `wholes`, by default each group, is alone."""
        wholes, masses = groups if wholes is None else wholes, masses * self.scales_at(points_xyz)
        apart_xyz = np.column_stack([points_xyz, 1e3 * wholes])  # so that no pair is of two wholes
        pairs = KDTree(apart_xyz).query_pairs(KERNEL_REACH * self.resolution, output_type="ndarray").T
        own, other = np.hstack([pairs, pairs[::-1], np.tile(np.arange(len(masses)), (2, 1))])
        probes_xyz = self._probes(points_xyz)
        overlaps = self.overlaps(np.linalg.norm(probes_xyz[:, own] - points_xyz[other], axis=2))
        modelled = np.array([np.bincount(own, masses[other] * row) for row in overlaps])
        return _agreement(_values(residual, probes_xyz), modelled, masses, groups)

    def _probes(self, points_xyz: np.ndarray) -> np.ndarray:
        return points_xyz + self.resolution * PROBES_XYZ[:, None]

    def _residual(self, points_xyz: np.ndarray, masses: np.ndarray) -> DensityMap:
        size = round_up(max(len(self.masses), len(masses)), per_octave=1)
        padded = (pad_to(array.astype(np.float32), size) for array in (points_xyz, masses))
        least_cycles = self.comparison.band.density.voxel_size / self.coarsest
        with jax.enable_x64(False):
            values_zyx = devices.jitted(_residual)(
                self.comparison.weighted, *padded, np.float32(least_cycles)
            )
        return replace(self.comparison.band.density, values_zyx=same_on_all_hosts(values_zyx))

    @cached_property
    def _excess_scales(self) -> DensityMap:
        """Σ m (observed − modelled) / Σ m modelled over the points near each place; 0 far from all."""
        observed, modelled = (values_at(one, self.points_xyz) for one in (self.observed, self.modelled))
        grid = grid_around(self.points_xyz, SCALE_RESOLUTION / 4, SCALE_RESOLUTION)
        excess, expected = (
            point_density(self.points_xyz, self.masses * values, SCALE_RESOLUTION, like=grid).values_zyx
            for values in (observed - modelled, np.maximum(modelled, 0))
        )
        return replace(grid, values_zyx=excess / (expected + 1e-3 * expected.max() + 1e-20))


def difference_from(band: Band, points_xyz: np.ndarray, masses: np.ndarray) -> Difference:
    return Difference(compare(band, points_xyz, masses), points_xyz, masses)


def _softening(cycles: Table) -> Table:
    return np.e ** (-SOFTENING / 2 * (VOXELS_PER_RESOLUTION * cycles) ** 2)


def _residual(weighted: WeightedMap, points_xyz: Array, masses: Array, least_cycles: Array) -> Array:
    planes, rows, half = weighted.gains.shape
    cycles = frequencies(jnp, (planes, rows, 2 * (half - 1)))
    factors = _softening(cycles) * (cycles >= least_cycles)
    softened = weighted._replace(observed=factors * weighted.observed, gains=factors * weighted.gains)
    return -softened.misfit_and_slopes(points_xyz.T, masses[None])[1][0]


def _values(density: DensityMap, probes_xyz: np.ndarray) -> np.ndarray:
    return values_at(density, probes_xyz.reshape(-1, 3)).reshape(probes_xyz.shape[:2])


def _agreement(
    observed: np.ndarray, modelled: np.ndarray, masses: np.ndarray, groups: np.ndarray
) -> Agreement:
    """From the two densities at the probes (probes, points), of which the first are the points themselves."""
    counts = np.maximum(np.bincount(groups), 1)

    def centred(values: np.ndarray) -> np.ndarray:
        return values - (np.bincount(groups, values.mean(0)) / counts)[groups]

    a, b = centred(observed), centred(modelled)
    shared, own_a, own_b = (np.bincount(groups, product.sum(0)) for product in (a * b, a * a, b * b))
    there, expected = (np.bincount(groups, masses * values[0]) for values in (observed, modelled))
    expected = np.maximum(expected, 1e-12)
    return Agreement(
        np.clip(there / expected, -MOST_OCCUPANCY, MOST_OCCUPANCY),
        shared / np.sqrt(own_a * own_b + 1e-30),
        expected / 2,
    )
