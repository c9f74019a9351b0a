"""The paper's engine, and the reference for the others: two forward and three inverse FFTs a rotation."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sizes import fft_size
from jaxfit.parallel.monitor import Monitor
from jaxfit.search.problem import Problem, Winners
from jaxfit.search.scan import output_shape, scan
from jaxfit.settings import Settings


def correlate(spectra: jax.Array, cube: jax.Array, power: int, shape: tuple[int, ...]) -> jax.Array:
    """Σ cube[u] · map[p + u] for each p in `shape`; `spectra` holds the map's and its square's."""
    _, depth, height, half_width = spectra.shape
    box_shape = (depth, height, 2 * (half_width - 1))
    sums = jnp.fft.irfftn(spectra[power] * jnp.fft.rfftn(cube, box_shape).conj(), box_shape)
    return sums[: shape[0], : shape[1], : shape[2]]


def box_shape(problem: Problem) -> tuple[int, ...]:
    return tuple(fft_size(size + 2 * problem.radius) for size in output_shape(problem))


def map_spectra(problem: Problem) -> np.ndarray:
    box = problem.box(problem.filtered.density.values_zyx, box_shape(problem))
    return np.fft.rfftn(np.stack([box, box**2]), axes=(1, 2, 3))


def search(problem: Problem, rotations: np.ndarray, settings: Settings, monitor: Monitor) -> Winners:
    spectra = map_spectra(problem)
    return scan(
        correlate, spectra, problem, rotations, settings, monitor, bytes_per_rotation=4 * spectra.nbytes
    )


def operations(problem: Problem, rotation_count: int) -> float:
    voxels = float(np.prod(box_shape(problem)))
    return rotation_count * 5 * 2.5 * voxels * np.log2(voxels)
