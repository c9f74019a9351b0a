"""CC or NCC of a rigid pose together with its gradient, in one pass over the footprint.

`jax.grad` of `score_pose` gives the same, but must keep every point's intermediates until the score is
known. Here the derivatives are summed beside the values. With T the map at those points, w the mask's
weights and "kernel" the normalised template (see ops/scores.py), the score is a function f(s) of three sums,

    s = (Σ kernel·T, Σ wT, Σ wT²).

A small turn ω and shift t in the body's frame move its point p by ω × p + t. With g the map's gradient
in that frame, T changes by ω·(p × g) + t·g. So, with c = (kernel, w, 2wT),

    ∂s/∂ω = Σ c (p × g),    ∂s/∂t = Σ c g,

which is one product of a (3, points) matrix and a (points, 7) one, and ∂f/∂s finishes the chain rule.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.scores import kernel_and_weights, ncc
from jaxfit.ops.sizes import pad_to
from jaxfit.ops.turns import apply_matrix
from jaxfit.refine.footprint import FINE_POINTS, Footprint
from jaxfit.refine.packed_map import PackedMap

CHUNK = 2048  # points that are read at a time, so that the work stays in a CPU's cache

_SQUARE_RULE = np.array([[1] * 7, [1] * 7, [1] + [2] * 6], np.int8)  # d(T²) = 2T dT


class Taps(NamedTuple):
    """What multiplies the map at each point of a footprint, like the taps of a filter.

    They are padded to `FINE_POINTS`, so that rough and fine footprints share a program.
    """

    points_xyz: Any  # (3, points)
    kernel: Any  # (points,)
    weights: Any  # (points,)
    chunks: Any  # how many are not padding


def make_taps(footprint: Footprint, *, normalised: bool) -> Taps:
    kernel, weights = kernel_and_weights(footprint.template, footprint.mask, normalised=normalised)
    padded = (pad_to(x, FINE_POINTS, axis=x.ndim - 1) for x in (footprint.points_xyz, kernel, weights))
    return Taps._make((*padded, np.int32(len(kernel) // CHUNK)))


def scores_and_slopes(
    density: PackedMap, taps: Taps, rotations: jax.Array, centres_xyz: jax.Array, *, normalised: bool
) -> tuple[jax.Array, jax.Array]:
    """`score_pose` of each pose (poses,), and its derivatives by ω and t (poses, 6)."""

    def sums_of_chunk(rotation: jax.Array, centre_xyz: jax.Array, chunk: jax.Array) -> jax.Array:
        """Shape (3, 7): for each of the three sums its value, then its derivatives by ω and by t."""
        points_xyz, kernel, weights = (
            jax.lax.dynamic_slice_in_dim(array, chunk * CHUNK, CHUNK, axis=-1)
            for array in (taps.points_xyz, taps.kernel, taps.weights)
        )
        values, pull_back = jax.vjp(density.at, apply_matrix(rotation, points_xyz) + centre_xyz[:, None])
        (gradients,) = pull_back(jnp.ones_like(values))  # each value depends on its own point alone
        values, gradients = jax.lax.optimization_barrier((values, gradients))  # or each use gathers anew
        gradients = apply_matrix(rotation.T, gradients)
        changes = jnp.concatenate([values[None], jnp.cross(points_xyz, gradients, axis=0), gradients])
        factors = jnp.stack([kernel, weights, weights * values])
        return jnp.matmul(factors, changes.T, precision="highest") * _SQUARE_RULE

    def add_chunk(chunk: jax.Array, tables: jax.Array) -> jax.Array:
        return tables + jax.vmap(sums_of_chunk, (0, 0, None))(rotations, centres_xyz, chunk)

    def score_of(sums: jax.Array) -> jax.Array:
        return ncc(*sums) if normalised else sums[0]

    tables = jax.lax.fori_loop(0, taps.chunks, add_chunk, jnp.zeros((len(rotations), 3, 7), rotations.dtype))
    scores, by_sums = jax.vmap(jax.value_and_grad(score_of))(tables[..., 0])
    return scores, jnp.einsum("ps,psd->pd", by_sums, tables[..., 1:], precision="highest")
