"""CC or NCC of a rigid pose together with its gradient, in one pass over the footprint.

`jax.grad` of `score_pose` gives the same, but must keep every point's intermediates until the score is
known. Here the derivatives are summed beside the values. The score is a function f(s) of three sums,

    s = (Σ kernel·T, Σ wT, Σ wT²).

A small turn ω and shift t in the body's frame move its point p by ω × p + t. With g the map's gradient
in that frame, T changes by ω·(p × g) + t·g. So, with c = (kernel, w, 2wT),

    ∂s/∂ω = Σ c (p × g),    ∂s/∂t = Σ c g,

which is one product of a (3, points) matrix and a (points, 7) one, and ∂f/∂s finishes the chain rule.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.scores import kernel_and_weights, ncc
from jaxfit.ops.turns import apply_matrix
from jaxfit.refine.footprint import Footprint
from jaxfit.refine.packed_map import PackedMap

CHUNK = 2048  # points that are read at a time, so that the work stays in a CPU's cache

Pose = tuple[jax.Array, jax.Array]  # a rotation and a centre
_SQUARE_RULE = np.array([[1] * 7, [1] * 7, [1] + [2] * 6], np.int8)  # d(T²) = 2T dT


def fused_score(
    density: PackedMap, footprint: Footprint, chunks: jax.Array, *, normalised: bool
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """`score_pose` as a function of the rotation and the centre. It has a gradient along rigid motions only.

    Just the first `chunks` × `CHUNK` points are read. That count is data, so one compiled program serves
    both rough and fine footprints.
    """
    kernel, weights = kernel_and_weights(footprint.template, footprint.mask, normalised=normalised)

    def sums_of_chunk(rotation: jax.Array, centre_xyz: jax.Array, chunk: jax.Array) -> jax.Array:
        """Shape (3, 7): for each of the three sums its value, then its derivatives by ω and by t."""
        points_xyz, own_kernel, own_weights = (
            jax.lax.dynamic_slice_in_dim(array, chunk * CHUNK, CHUNK, axis=-1)
            for array in (footprint.points_xyz, kernel, weights)
        )
        values, pull_back = jax.vjp(density.at, apply_matrix(rotation, points_xyz) + centre_xyz[:, None])
        (gradients,) = pull_back(jnp.ones_like(values))  # each value depends on its own point alone
        values, gradients = jax.lax.optimization_barrier((values, gradients))  # or each use gathers anew
        gradients = apply_matrix(rotation.T, gradients)
        changes = jnp.concatenate([values[None], jnp.cross(points_xyz, gradients, axis=0), gradients])
        factors = jnp.stack([own_kernel, own_weights, own_weights * values])
        return jnp.matmul(factors, changes.T, precision="highest") * _SQUARE_RULE

    def score_and_slope(rotation: jax.Array, centre_xyz: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The score, and its six derivatives by ω and t."""
        table = jax.lax.fori_loop(
            0,
            chunks,
            lambda chunk, total: total + sums_of_chunk(rotation, centre_xyz, chunk),
            jnp.zeros((3, 7), rotation.dtype),
        )
        value, by_sums = jax.value_and_grad(lambda sums: ncc(*sums) if normalised else sums[0])(table[:, 0])
        return value, (by_sums[:, None] * table[:, 1:]).sum(0)

    @jax.custom_vjp
    def score(rotation: jax.Array, centre_xyz: jax.Array) -> jax.Array:
        return score_and_slope(rotation, centre_xyz)[0]

    def forward(rotation: jax.Array, centre_xyz: jax.Array) -> tuple[jax.Array, Pose]:
        value, slope = score_and_slope(rotation, centre_xyz)
        # A turn changes R by R [ω]×, and the sum of R [a]× * R [ω]× over its nine entries is 2 a·ω.
        by_rotation = jnp.cross(rotation, slope[:3]) / 2
        return value, (by_rotation, (rotation * slope[3:]).sum(1))

    score.defvjp(forward, lambda gradients, weight: (weight * gradients[0], weight * gradients[1]))
    return score
