"""The part of a map that a validation reads, and the map that the model predicts there.

Only boxes round the molecule and the model are read, so that the cost does not follow the map's own box.
The model's map is its electrostatic potential, held as the Fourier terms of the box round it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import numpy as np
from scipy import fft, sparse

from jaxfit import cores
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.grids import cut_box
from jaxfit.maps.target import Target
from jaxfit.maps.validation.scatterers import Scatterers, known_element
from jaxfit.ops.arrays import fft_size
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.spectra import frequencies

SMALL_VOXELS = 128**3  # up to which cutting or coarsening a map saves no time worth having
VOXELS_PER_RESOLUTION = 4  # of a coarsened map; it still holds twice the frequency that is asked for
MASK_MARGIN = 4.5  # resolutions round the model, in which the soft mask of the FSC fades
ATOM_MARGIN = 3.0  # Å that an atom's own density reaches, on top of one resolution length
FINEST_SHELL = 1.6  # times the frequency of the stated resolution, so that the FSC is seen to fall
GAIN_STEPS = 2**14  # of a table, whose nearest entry is then as good as an interpolation, and far quicker

SAMPLES_PER_PERIOD = 2.5  # of the highest frequency; the splines' aliases are then 1 % at the resolution
CURVE_POINTS = 64  # frequencies at which an atom's scattering is tabulated; it is a sum of wide Gaussians
CURVE_ERROR = 1e-3  # of the atoms' scattering, as a root mean square, that the shared curves may miss


@dataclass(frozen=True, eq=False)
class Region:
    """Two boxes on one lattice: one round the whole molecule, and one round the model."""

    molecule: DensityMap  # as in the map, solvent and all
    local: DensityMap  # above the solvent; of a size that suits the FFT, and 0 beyond the map
    first_zyx: np.ndarray  # of `local` in `molecule`
    seen_zyx: np.ndarray  # on the local grid: the user's mask, or 1; 0 beyond the map
    resolution: float

    @property
    def highest_frequency(self) -> float:
        """In 1/Å."""
        return min(FINEST_SHELL / self.resolution, 1 / (2 * self.local.voxel_size))

    @property
    def sides_zyx(self) -> np.ndarray:
        """Of the local box, in Å."""
        return np.multiply(self.local.values_zyx.shape, self.local.voxel_size)

    @cached_property
    def frequencies(self) -> np.ndarray:
        """Of each term of the local box's `rfftn`, in 1/Å."""
        shape = self.local.values_zyx.shape

        def of_planes(planes: slice) -> np.ndarray:
            return (frequencies(np, shape, planes) / self.local.voxel_size).astype(np.float32)

        return np.concatenate(cores.for_slabs(of_planes, shape[0], shape[1] * shape[2]))

    def add_filtered(self, total: np.ndarray, terms: np.ndarray, at: np.ndarray, gains: np.ndarray) -> None:
        """Add the terms, up to the highest frequency, times gains that are interpolated between some."""
        tabulated = np.linspace(0, self.highest_frequency, GAIN_STEPS + 1)
        table = np.append(np.interp(tabulated, at, gains), 0).astype(np.float32)

        def add(planes: slice) -> None:
            steps = (self.frequencies[planes] / np.float32(tabulated[1]) + 0.5).astype(np.intp)
            total[planes] += table.take(steps, mode="clip") * terms[planes]

        cores.for_slabs(add, len(terms), terms[0].size)


def distances_outside(density: DensityMap, positions_xyz: np.ndarray) -> np.ndarray:
    """How far each point lies beyond the outermost voxels along any axis, in Å; negative inside."""
    index_zyx = density.to_index_zyx(positions_xyz)
    beyond = np.maximum(-index_zyx, index_zyx - np.subtract(density.values_zyx.shape, 1))
    return beyond.max(1) * density.voxel_size


def cut_region(target: Target, positions_xyz: np.ndarray) -> Region:
    """The boxes for atoms that lie in the map, or just outside it."""
    density, resolution = target.density, target.resolution
    corners_xyz = np.array([positions_xyz.min(0), positions_xyz.max(0)])

    def box_zyx(grid: DensityMap, margin: float) -> np.ndarray:
        return np.rint(grid.to_index_zyx(corners_xyz + np.array([[-margin], [margin]]))).astype(int)

    molecule, wide = density, ATOM_MARGIN + MASK_MARGIN * resolution
    if density.values_zyx.size > SMALL_VOXELS:
        both = np.concatenate([box_zyx(density, wide), target.box_zyx])
        both = np.clip([both.min(0), both.max(0)], 0, np.subtract(density.values_zyx.shape, 1))
        coarse = resolution / VOXELS_PER_RESOLUTION
        # Resampling has a cost of its own, which a slightly coarser grid would not repay.
        coarsens = np.prod(both[1] - both[0]) > SMALL_VOXELS and coarse > 1.25 * density.voxel_size
        molecule = resample(density, coarse if coarsens else density.voxel_size, box_zyx=both)

    shape = molecule.values_zyx.shape
    masked, atoms = box_zyx(molecule, wide), box_zyx(molecule, ATOM_MARGIN + resolution)
    first = np.minimum(np.maximum(masked[0], 0), atoms[0])
    last = np.maximum(np.minimum(masked[1], np.subtract(shape, 1)), atoms[1])
    local_shape = [fft_size(size) for size in last - first + 1]
    seen = cut_box(np.broadcast_to(np.float32(1), shape), first, local_shape)
    values = (cut_box(molecule.values_zyx, first, local_shape) - np.float32(target.solvent)) * seen
    local = DensityMap(values, molecule.voxel_size, tuple(molecule.to_xyz(first)))
    if target.mask is not None:
        seen *= regrid(target.mask, local)
    return Region(molecule, local, first, seen, resolution)


def model_spectrum(atoms: Scatterers, region: Region) -> np.ndarray:
    """The `rfftn` of the model's map on the local grid, out to the region's highest frequency.

        F(s) = Σ occupancy · f(|s|) · exp(−B |s|² / 4) · exp(−2πi s·x)

    with f the electron scattering factor of the element. The atoms' curves over |s| are all mixtures of a
    few shared ones. For each of those, the atoms are spread with their shares by cubic B-splines and
    transformed. The splines' own transform, sinc⁴ along each axis, is then divided out.
    """
    shape = region.local.values_zyx.shape
    total = np.zeros(region.frequencies.shape, np.complex64)
    if not atoms.occupancies.any():
        return total
    step = 1 / (SAMPLES_PER_PERIOD * region.highest_frequency)
    drawn_zyx = np.array([fft_size(int(np.ceil(side / step))) for side in region.sides_zyx])
    index_zyx = (region.local.to_index_zyx(atoms.positions_xyz) * drawn_zyx / shape).T
    at = np.linspace(0, region.highest_frequency, CURVE_POINTS)
    spreading = _cubic_splines(index_zyx, drawn_zyx)
    shares, curves = zip(*_shared_curves(atoms, at), strict=True)
    ahead = cores.begin(partial(spreading.dot, shares[0]))
    for following, curve in enumerate(curves, 1):
        drawn = ahead().reshape(drawn_zyx)
        if following < len(curves):  # the next is drawn while this one is transformed
            ahead = cores.begin(partial(spreading.dot, shares[following]))
        region.add_filtered(total, resized_spectrum(fft.rfftn(drawn), drawn_zyx.tolist(), shape), at, curve)
    z, y, x = (
        np.sinc(fft.fftfreq(new) * new / old).astype(np.float32) ** 4
        for new, old in zip(shape, drawn_zyx, strict=True)
    )
    voxel_volume = np.prod(region.sides_zyx / drawn_zyx, dtype=np.float32)

    def sharpen(planes: slice) -> None:
        blurs = np.maximum(z[planes, None, None] * y[:, None] * x[: shape[2] // 2 + 1], 1e-3)
        total[planes] *= 1 / (voxel_volume * blurs)

    cores.for_slabs(sharpen, len(total), total[0].size)
    return total


def _shared_curves(atoms: Scatterers, frequencies: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The principal components of the atoms' scattering: each one's share in every atom, and its curve."""
    symbols, elements = np.unique(atoms.elements, return_inverse=True)
    factors = [
        [known_element(symbol).c4322.calculate_sf(s**2 / 4) for s in frequencies] for symbol in symbols
    ]
    # Atoms of one element and one B factor, as files round it, are of one kind.
    keys = np.rint(100 * atoms.b_factors) * len(symbols) + elements
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    curves = np.array(factors)[elements[firsts]] * np.exp(
        np.outer(atoms.b_factors[firsts], -(frequencies**2) / 4)
    )
    counts = np.bincount(kinds, atoms.occupancies**2)
    # Every frequency counts alike, however weak it is, since the FSC compares shell by shell.
    scales = np.sqrt(counts @ curves**2 / len(kinds)) + np.finfo(np.float32).tiny
    curves /= scales
    powers, axes = np.linalg.eigh((curves.T * counts) @ curves)
    for axis in axes.T[np.cumsum(powers) > CURVE_ERROR**2 * powers.sum()]:
        yield ((curves @ axis)[kinds] * atoms.occupancies).astype(np.float32), axis * scales


def _cubic_splines(index_zyx: np.ndarray, shape_zyx: np.ndarray) -> sparse.csc_array:
    """The matrix (voxels, points) that shares each point (3, n) among 64 voxels of a periodic box."""
    count = index_zyx.shape[1]
    voxels, weights = np.empty((count, 64), np.int32), np.empty((count, 64), np.float32)

    def fill(points: slice) -> None:
        nodes_zyx = np.floor(index_zyx[:, None, points]).astype(int) + np.arange(-1, 3)[:, None]
        distances = abs(nodes_zyx - index_zyx[:, None, points]).astype(np.float32)
        z, y, x = ((2 - distances) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6
        k, j, i = nodes_zyx % shape_zyx[:, None, None]
        voxels[points] = ((k[:, None, None] * shape_zyx[1] + j[:, None]) * shape_zyx[2] + i).reshape(64, -1).T
        weights[points] = (z[:, None, None] * y[:, None] * x).reshape(64, -1).T

    cores.for_slabs(fill, count, 64)
    starts = np.arange(0, voxels.size + 1, 64, dtype=np.int32)
    return sparse.csc_array((weights.ravel(), voxels.ravel(), starts), (shape_zyx.prod(), count))


def b_factor_gains(b_factor: float, frequencies: np.ndarray) -> np.ndarray:
    return np.exp(np.float32(-b_factor / 4) * frequencies**2)


def resized_spectrum(terms: np.ndarray, shape_zyx: Sequence[int], new_zyx: Sequence[int]) -> np.ndarray:
    """The `rfftn` of the same box with another number of samples, but for the terms at Nyquist's limit."""
    half_z, half_y, half_x = np.minimum(shape_zyx, new_zyx) // 2
    resized = np.zeros((new_zyx[0], new_zyx[1], new_zyx[2] // 2 + 1), terms.dtype)
    scale = np.float32(np.prod(new_zyx) / np.prod(shape_zyx))
    # Along z and y, the positive frequencies come first and the negative ones last.
    z_parts, y_parts = ([slice(half), *[slice(1 - half, None)] * int(half > 1)] for half in (half_z, half_y))
    corners = [(z, y, slice(half_x)) for z, y in product(z_parts, y_parts)]
    cores.each(lambda corner: np.multiply(terms[corner], scale, out=resized[corner]), corners)
    return resized
