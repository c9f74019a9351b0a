"""Trilinear sampling as NVIDIA's texture units do it, in pure JAX, so that it runs anywhere.

The rule was read off an H100, from textures with a single bright voxel. It is not enough to round
the three fractions: the weights of the eight corners are rounded too.
"""

import jax
import jax.numpy as jnp

from jaxfit.ops.sampling import PackedVolume, locate, take

STEPS = 256  # a weight has eight bits


def sample_like_texture(volume: PackedVolume, index_zyx: jax.Array) -> jax.Array:
    """`trilinear.sample` with corner weights that are whole 256ths, shared out along z, then x, then y."""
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
    return jnp.floor(value * STEPS + 0.5) / STEPS
