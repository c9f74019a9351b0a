"""Arrays of JAX or NumPy: what the operations accept, where the two differ, and sizes for reusing programs.

A formula that serves both takes `xp`, which is `jax.numpy` or `numpy`, or finds it with `namespace_of`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Real
from numpy.typing import DTypeLike

from jaxfit.cores import for_slabs, one_blas_thread
from jaxfit.errors import InputError

EitherArray: TypeAlias = jax.Array | np.ndarray
AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray)  # the same kind throughout a signature
XpArray: TypeAlias = Any  # of whichever library `xp` stands for, which a type checker cannot follow
Number: TypeAlias = Real[ArrayLike, ""]
Triple: TypeAlias = Real[ArrayLike, "3"] | Sequence[Number]

_ON_HOST = np.ndarray | np.generic | float | int  # far quicker to test for than `jax.Array` is
SHARED_ALIGNMENT = 64  # bytes; a CPU device shares an array that starts at a multiple, and copies any other


def as_floats(values: ArrayLike | Triple, xp: ModuleType = jnp) -> jax.Array:
    """An array of single or double precision."""
    if hasattr(values, "values_zyx"):
        raise InputError("a map was given in place of an array; give its values_zyx")
    array = xp.asarray(values)
    if array.dtype in (np.float32, np.float64):
        return array
    return array.astype(jnp.promote_types(array.dtype, jnp.float32), copy=False)


def as_volume(values_zyx: ArrayLike, name: str, xp: ModuleType = jnp) -> jax.Array:
    volume = as_floats(values_zyx, xp)
    if volume.ndim != 3:
        raise InputError(f"{name} has shape {volume.shape}; give a 3-D array, or use jax.vmap for several")
    return volume


def require_shape(values: ArrayLike | Triple, shape: tuple[int, ...], name: str) -> None:
    """For a number or a few. One of another shape would be broadcast into nonsense, or fail far away."""
    if (found := namespace_of(values).asarray(values).shape) != shape:
        wanted = f"the shape {shape}" if shape else "one number"
        raise InputError(f"{name} has shape {found}; give {wanted}, or use jax.vmap for several")


def as_shape(shape_zyx: Sequence[int]) -> tuple[int, ...]:
    sides = np.asarray(shape_zyx)
    if sides.shape != (3,) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise InputError(f"the shape is {sides.tolist()}; give three whole numbers of 1 or more")
    return tuple(sides.tolist())


def namespace_of(*values: object) -> ModuleType:
    """`jax.numpy` if any of the values holds a JAX array or is being traced, and otherwise `numpy`."""
    leaves = [leaf for leaf in jax.tree.leaves(values) if not isinstance(leaf, _ON_HOST)]
    return jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np


def sum_by_index(terms: AnyArray, index: EitherArray, count: int) -> AnyArray:
    """For each index below `count`, the sum of the terms that have it. Both arrays are flat."""
    if isinstance(terms, np.ndarray):
        sums = np.zeros(count, terms.dtype)
        np.add.at(sums, index, terms)
        return sums
    return jnp.zeros(count, terms.dtype).at[index].add(terms)


def matrix_products(operand: EitherArray) -> AbstractContextManager[object]:
    """The setting in which to multiply an array: full precision on a GPU, and one thread on the host."""
    return one_blas_thread() if isinstance(operand, np.ndarray) else jax.default_matmul_precision("highest")


def by_slabs(
    layers: Callable[[slice], XpArray], source: XpArray, shape: Sequence[int], *, axis: int = 0
) -> XpArray:
    """The array of this shape whose slices along an axis are `layers(slice)`, which reads `source`.

    A device shares out its work by itself, and so gets one slice. NumPy's go to the host's cores.
    """
    if not isinstance(source, np.ndarray):
        return layers(slice(0, shape[axis]))
    result = np.empty(shape, source.dtype)

    def fill(slab: slice) -> None:
        result.swapaxes(0, axis)[slab] = layers(slab).swapaxes(0, axis)

    for_slabs(fill, shape[axis], max(result.size, source.size) // shape[axis])
    return result


def computed_once(values: AnyArray) -> AnyArray:
    """Keeps XLA from computing the values anew for each of their uses."""
    return values if isinstance(values, np.ndarray) else jax.lax.optimization_barrier(values)


def round_up(size: float, *, per_octave: int = 2) -> int:
    """The next size among 2ᵏ × (1, 1 + 1/per_octave, ...): with two per octave, 64, 96, 128, 192, ..."""
    step = max(1, 2 ** int(np.log2(max(size, 1))) // per_octave)
    return max(1, int(np.ceil(size / step))) * step


def round_down_to_power_of_two(size: float) -> int:
    return 2 ** int(np.log2(max(size, 1)))


def pad_to(array: np.ndarray, size: int, *, axis: int = 0) -> np.ndarray:
    """Append zeros along one axis."""
    padded = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def with_places(scores: jax.Array, places: EitherArray, count: int) -> jax.Array:
    """Single-precision scores whose lowest bits are their places among `count`, a power of two."""
    bits = jax.lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32) & -count
    return jax.lax.bitcast_convert_type(bits | places, jnp.float32)


def shareable_zeros(size: int, dtype: DTypeLike) -> np.ndarray:
    """A flat array that a CPU device can use where it lies, without a copy."""
    length = size * np.dtype(dtype).itemsize
    spare = np.zeros(length + SHARED_ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % SHARED_ALIGNMENT :][:length].view(dtype)


@cache
def fft_size(size: int) -> int:
    """The next even size with no prime factor above 5."""
    return min(n for odd in (1, 3, 5, 9, 15, 25, 27, 45) for k in range(1, 14) if (n := odd << k) >= size)
