"""Trilinear sampling and rotation of volumes.

The samplers read a `PackedVolume`: a flat array with a border of zeros, whose shape is data. So one compiled
program serves volumes of many shapes, and no index has to be tested against the box.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Real

from jaxfit.errors import InputError
from jaxfit.ops.arrays import (
    EitherArray,
    XpArray,
    as_floats,
    as_volume,
    namespace_of,
    require_shape,
    round_up,
    shareable_zeros,
)
from jaxfit.ops.so3 import apply_matrix

LARGE_VOXELS = 2**23  # from which padding to a power of two would waste much memory
TEXTURE_STEPS = 256  # the weight of a corner has eight bits in a texture unit
_CORNERS_ZYX = np.indices((2, 2, 2), np.int32).reshape(3, 8).T


class PackedVolume(NamedTuple):
    """A volume whose shape is data, so that one compiled program serves many shapes."""

    flat: EitherArray
    shape_zyx: EitherArray
    start: jax.Array | None = None  # where it begins, if `flat` holds several


Indices = jax.Array | Sequence[jax.Array]  # fractional: along z, along y and along x
Sampler = Callable[[PackedVolume, jax.Array], jax.Array]


def interpolate(
    volume_zyx: Real[ArrayLike, "z y x"], index_zyx: Real[ArrayLike, "*points 3"], *, xp: ModuleType = jnp
) -> Float[XpArray, "*points"]:
    """A volume between its voxels, by trilinear interpolation.

    Args:
        volume_zyx: What to read. It fades to zero within one voxel outside its box.
        index_zyx: Fractional voxel indices, as `DensityMap.to_index_zyx` gives them.
        xp: `jax.numpy`, or `numpy` to compute with that.
    """
    indices = as_floats(index_zyx, xp)
    if indices.shape[-1:] != (3,):
        raise InputError(f"the indices have shape {indices.shape}; give (..., 3)")
    return sample(_bordered(as_volume(volume_zyx, "the volume", xp)), xp.moveaxis(indices, -1, 0))


def rotate(volume_zyx: Real[ArrayLike, "z y x"], rotation: Real[ArrayLike, "3 3"]) -> Float[Array, "z y x"]:
    """A volume turned about the middle of its box, (shape − 1) / 2, by trilinear interpolation.

    Args:
        volume_zyx: What to turn. Whatever leaves the box is lost.
        rotation: Density at the offset x, y, z from the middle goes to `rotation @ (x, y, z)`.
    """
    volume, matrix = as_volume(volume_zyx, "the volume"), as_floats(rotation)
    require_shape(matrix, (3, 3), "the rotation")
    offsets_zyx = box_offsets(volume.shape, jnp).astype(matrix.dtype)
    return rotate_packed(_bordered(volume), matrix, offsets_zyx).reshape(volume.shape)


def _bordered(volume_zyx: Array) -> PackedVolume:
    """`pack_volume` for an array that may be traced."""
    bordered = namespace_of(volume_zyx).pad(volume_zyx, 1)
    return PackedVolume(bordered.ravel(), np.array(bordered.shape, np.int32))


def pack_volume(values_zyx: np.ndarray, *, at_least: int = 2**18) -> PackedVolume:
    """Pack an array for `sample`, inside a border of zeros that stands for all the space outside."""
    shape = np.array(values_zyx.shape, np.int32) + 2
    used = math.prod(shape.tolist())
    flat = shareable_zeros(packed_size(max(used, at_least)), values_zyx.dtype)
    flat[:used].reshape(shape)[1:-1, 1:-1, 1:-1] = values_zyx
    return PackedVolume(flat, shape)


def packed_size(voxels: int) -> int:
    """The length of the flat array that holds so many. A large volume is worth a program of its own."""
    return round_up(voxels, per_octave=1 if voxels < LARGE_VOXELS else 4)


def locate(volume: PackedVolume, index_zyx: Indices) -> tuple[jax.Array, list[jax.Array], tuple]:
    """For each point its cell's first corner in `flat` and its fractions along z, y, x; and the strides."""
    xp = namespace_of(volume, index_zyx)
    depth, rows, columns = volume.shape_zyx
    corner, fractions = xp.zeros((), np.int32), []
    for along, size in zip(index_zyx, (depth, rows, columns), strict=True):
        size = int(size) if xp is np else size  # or NumPy would go over to double precision
        index = xp.clip(along + 1, 0, size - 1)
        low = xp.minimum(index.astype(np.int32), size - 2)
        corner = corner * size + low
        fractions.append(index - low.astype(index.dtype))
    strides = rows * columns, columns, np.int32(1)
    return corner if volume.start is None else corner + volume.start, fractions, strides


def sample(volume: PackedVolume, index_zyx: XpArray) -> XpArray:
    """Values at fractional indices (3, ...) of the array that `pack_volume` packed; zero outside it."""
    corner, fractions, strides = locate(volume, index_zyx)
    fractions = [fraction.astype(np.finfo(volume.flat.dtype).dtype, copy=False) for fraction in fractions]
    return _blend(volume.flat, corner, fractions, strides)


def _blend(flat: EitherArray, start: XpArray, fractions: Sequence[XpArray], strides: tuple) -> XpArray:
    """Along the axes that are left. As a closure it would refer to itself, and so keep the volume alive."""
    if not fractions:
        return take(flat, start)
    below, above = (_blend(flat, at, fractions[1:], strides[1:]) for at in (start, start + strides[0]))
    return below + fractions[0] * (above - below)


def sample_with_slopes(volume: PackedVolume, index_zyx: Indices) -> tuple[jax.Array, list[jax.Array]]:
    """`sample` at indices (3, n), and its derivatives by z, y and x, from one reading of the corners.

    The barriers keep XLA from locating and reading the corners anew for each of the four results, which
    makes `jax.vjp` of `sample` four times as slow on a CPU.
    """
    corner, fractions, strides = locate(volume, index_zyx)
    corner, fractions = lax.optimization_barrier((corner, fractions))
    steps = _CORNERS_ZYX @ jnp.stack(strides)
    corners = list(lax.optimization_barrier(take(volume.flat, corner + steps[:, None])))

    def halve(values: list[jax.Array], fraction: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        """Along the last axis that is left: the values between each pair, and their differences."""
        rises = list(map(lax.sub, values[1::2], values[::2]))
        return [
            lax.add(low, lax.mul(fraction, rise)) for low, rise in zip(values[::2], rises, strict=True)
        ], rises

    slopes: list[list[jax.Array]] = []
    for fraction in reversed(fractions):
        corners, rises = halve(corners, fraction.astype(corners[0].dtype))
        slopes = [rises, *(halve(slope, fraction.astype(rises[0].dtype))[0] for slope in slopes)]
    return lax.optimization_barrier((corners[0], [slope for (slope,) in slopes]))


def take(flat: EitherArray, index: EitherArray) -> XpArray:
    """`flat[index]` for indices known to be in range, without the cost of checking."""
    if isinstance(index, np.ndarray | np.generic) and isinstance(flat, np.ndarray):
        return flat.take(index, mode="clip")
    one_element = lax.GatherDimensionNumbers((), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(
        flat, lax.expand_dims(index, (index.ndim,)), one_element, (1,), mode="promise_in_bounds"
    )


def rotate_packed(
    volume: PackedVolume, rotation: jax.Array, offsets_zyx: jax.Array, *, sampler: Sampler = sample
) -> jax.Array:
    """A volume turned by `rotation` about its centre, read at offsets (3, n) from that centre."""
    inverse_zyx = rotation.T[::-1, ::-1]
    centre = (volume.shape_zyx[:, None] - 3).astype(rotation.dtype) / 2  # the border is not counted
    return sampler(volume, apply_matrix(inverse_zyx, offsets_zyx) + centre)


@partial(jax.jit, static_argnames="sampler")
def rotate_cubes(
    cubes: Sequence[PackedVolume], rotations: jax.Array, offsets_zyx: jax.Array, *, sampler: Sampler = sample
) -> list[jax.Array]:
    """Each cube under each of a batch of rotations: one (rotations, offsets) array a cube."""
    turned = [
        jax.vmap(partial(rotate_packed, cube, offsets_zyx=offsets_zyx, sampler=sampler))(rotations)
        for cube in cubes
    ]
    return lax.optimization_barrier(turned)  # or XLA interpolates anew for each use of the result


def box_offsets(shape_zyx: Sequence[int], xp: ModuleType = np) -> XpArray:
    """Every voxel's offset from the centre of a box, shape (3, voxels)."""
    return xp.indices(shape_zyx).reshape(3, -1) - (np.array(shape_zyx)[:, None] - 1) / 2


def sample_like_texture(volume: PackedVolume, index_zyx: jax.Array) -> jax.Array:
    """`sample` as NVIDIA's texture units do it, in pure JAX, so that it runs anywhere.

    The rule was read off an H100, from textures with a single bright voxel. It is not enough to round the
    three fractions: the weights of the corners are whole 256ths too, shared out along z, then x, then y.
    """
    corner, (z, y, x), (plane, row, column) = locate(volume, _rounded(index_zyx))
    total = jnp.zeros_like(z)
    for start, weight in ((corner, 1 - z), (corner + plane, z)):
        right = _rounded(weight * x)
        left = weight - right
        # In each pair one weight is rounded and the other takes the rest, so that all add up to 1.
        first, last = _rounded(left * (1 - y)), _rounded(right * y)
        for step, share in ((0, first), (row, left - first), (column, right - last), (row + column, last)):
            total += share * take(volume.flat, start + step)
    return total


def _rounded(value: jax.Array) -> jax.Array:
    return jnp.floor(value * TEXTURE_STEPS + 0.5) / TEXTURE_STEPS
