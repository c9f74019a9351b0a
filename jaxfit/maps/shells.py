"""Maps compared shell by shell in Fourier space."""

import math
from typing import NamedTuple

import numpy as np

from jaxfit.maps.twins import spectrum
from jaxfit.ops.sizes import fft_size
from jaxfit.ops.spectra import frequencies


class Shells(NamedTuple):
    """Means over shells of equal width, from the origin to Nyquist's limit, for two volumes A and B."""

    frequencies: np.ndarray  # 1/Å, at the middle of each shell
    counts: np.ndarray  # of Fourier terms, in the half of the spectrum that is stored
    power_a: np.ndarray  # |A|²
    power_b: np.ndarray  # |B|²
    cross: np.ndarray  # Re A B*

    @property
    def correlations(self) -> np.ndarray:
        """The Fourier shell correlation."""
        return self.cross / np.sqrt(self.power_a * self.power_b + np.finfo(float).tiny)


def compare_shells(a_zyx: np.ndarray, b_zyx: np.ndarray, voxel_size: float) -> Shells:
    """Shells are one Fourier pixel of the box's shortest side wide, so none is empty."""
    shape = [fft_size(size) for size in a_zyx.shape]
    a, b = (spectrum(values, shape).ravel() for values in (a_zyx, b_zyx))
    shell_of_term = np.rint(frequencies(np, shape).ravel() * min(shape)).astype(np.intp)
    count = min(shape) // 2 + 1
    counts = np.bincount(shell_of_term)[:count]

    def mean_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        products = first.real.astype(float) * second.real + first.imag.astype(float) * second.imag
        return np.bincount(shell_of_term, products)[:count] * math.prod(shape) / counts

    middles = np.arange(count) / (min(shape) * voxel_size)
    return Shells(middles, counts, mean_product(a, a), mean_product(b, b), mean_product(a, b))
