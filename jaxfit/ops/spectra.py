"""Sums over shells of Fourier space."""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from jaxfit import cores
from jaxfit.errors import InputError
from jaxfit.ops.arrays import AnyArray, XpArray, as_volume, namespace_of, sum_by_index


def fsc(a_zyx: Real[ArrayLike, "z y x"], b_zyx: Real[ArrayLike, "z y x"]) -> Float[Array, " shells"]:
    """The Fourier shell correlation, Σ Re(A B*) / sqrt(Σ |A|² Σ |B|²) in each shell.

    With n the shortest side of the box, shell k holds the frequencies nearest to k / n cycles per voxel,
    which is a resolution of n × voxel size / k. There are n // 2 + 1 shells, out to Nyquist's limit.
    A shell in which either volume has no power gets 0.

    Args:
        a_zyx: One volume.
        b_zyx: Another of the same shape.
    """
    a, b = as_volume(a_zyx, "the first volume"), as_volume(b_zyx, "the second volume")
    if a.shape != b.shape:
        raise InputError(f"the volumes have shapes {a.shape} and {b.shape}; resample them to one grid")
    spectrum_a, spectrum_b = jnp.fft.rfftn(jnp.stack([a, b]), axes=(1, 2, 3), norm="ortho")
    sums = shell_sums(spectrum_a, spectrum_b, a.shape)
    powers = jnp.stack([sums.power_a, sums.power_b])
    # Where a power is zero the product is too, and the root would have an infinite slope.
    return sums.cross / jnp.sqrt(jnp.where(powers > 0, powers, 1)).prod(0)


class ShellSums(NamedTuple):
    """Over all the terms of each of the shells of `fsc`, for two spectra A and B."""

    counts: XpArray
    power_a: XpArray  # |A|²
    power_b: XpArray  # |B|²
    cross: XpArray  # Re A B*


def shell_sums(a: AnyArray, b: AnyArray, shape_zyx: Sequence[int], planes: slice = slice(None)) -> ShellSums:
    """From the `rfftn` of two volumes of that shape, or from those planes of it."""
    xp, side = namespace_of(a, b), min(shape_zyx)
    shells = xp.rint(frequencies(xp, shape_zyx, planes) * side).astype(int).ravel()
    # A real transform stores one of each pair of opposite frequencies, except where x is 0 or Nyquist's.
    copies = xp.where(2 * xp.arange(a.shape[2]) % shape_zyx[2] == 0, 1, 2)

    def summed(terms: AnyArray) -> AnyArray:
        return sum_by_index((terms * copies).ravel(), shells, side + 1)[: side // 2 + 1]

    products = ((first * second.conj()).real for first, second in ((a, a), (b, b), (a, b)))
    return ShellSums(summed(xp.ones(a.shape, a.real.dtype)), *map(summed, products))


def spectrum(values_zyx: np.ndarray, shape_zyx: Sequence[int]) -> np.ndarray:
    """`rfftn` of the values, padded with zeros to a shape, with the norm "ortho".

    NumPy is up to ten times as slow with its default norm, and twice as slow if it pads for itself.
    """
    (depth, rows, columns), dtype = shape_zyx, np.result_type(values_zyx, np.complex64)
    terms = np.zeros((depth, rows, columns // 2 + 1), dtype)

    def within_planes(slab: slice) -> None:
        planes = np.zeros((slab.stop - slab.start, rows, columns), values_zyx.dtype)
        planes[:, : values_zyx.shape[1], : values_zyx.shape[2]] = values_zyx[slab]
        terms[slab] = np.fft.rfft2(planes, norm="ortho")

    def across_planes(slab: slice) -> None:
        terms[:, slab] = np.fft.fft(terms[:, slab], axis=0, norm="ortho")

    cores.for_slabs(within_planes, len(values_zyx), rows * columns)
    cores.for_slabs(across_planes, rows, depth * columns)
    return terms


def from_spectrum(terms: np.ndarray, shape_zyx: Sequence[int]) -> np.ndarray:
    """The volume of that shape whose `spectrum` the terms are."""
    (depth, rows, columns), dtype = shape_zyx, np.result_type(terms, np.complex64)
    planes, values_zyx = np.empty(terms.shape, dtype), np.empty(shape_zyx, terms.real.dtype)

    def across_planes(slab: slice) -> None:
        planes[:, slab] = np.fft.ifft(terms[:, slab], axis=0, norm="ortho")

    def within_planes(slab: slice) -> None:
        values_zyx[slab] = np.fft.irfft2(planes[slab], (rows, columns), norm="ortho")

    cores.for_slabs(across_planes, rows, depth * columns)
    cores.for_slabs(within_planes, depth, rows * columns)
    return values_zyx


def frequencies(xp: ModuleType, shape_zyx: Sequence[int], planes: slice = slice(None)) -> XpArray:
    """The frequency of each term of a volume's `rfftn`, in cycles per voxel."""
    z, y, x = xp.fft.fftfreq(shape_zyx[0]), xp.fft.fftfreq(shape_zyx[1]), xp.fft.rfftfreq(shape_zyx[2])
    return xp.sqrt(z[planes, None, None] ** 2 + y[:, None] ** 2 + x**2)
