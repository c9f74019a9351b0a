"""The score of a pose off the grid, and its maximisation by gradient."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxfit.maps.template import Template
from jaxfit.models.body import spread_by_weight
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.sampling import PackedVolume, pack_volume, sample
from jaxfit.ops.scores import kernel_and_weights, ncc, score_values
from jaxfit.ops.turns import apply_matrix, rotation_from_vector

# In whitened coordinates, where the score falls to nothing over a distance of about 1.
LARGEST_SLOPE, STEP_SIZE, MOMENTUM = 0.4, 0.45, 0.65
CHUNK = 2048  # points

PoseArrays = tuple[jax.Array, jax.Array]  # rotations and centres
ScoreAndSlope = Callable[[PoseArrays], tuple[jax.Array, jax.Array]]


class PackedMap(NamedTuple):
    """A map, for sampling in Å."""

    volume: PackedVolume
    origin_xyz: np.ndarray
    voxel_size: np.ndarray


class Footprint(NamedTuple):
    """A template as points in the body's frame."""

    points_xyz: np.ndarray  # (3, points)
    kernel: np.ndarray
    weights: np.ndarray
    whitening: np.ndarray  # (6, 6): from coordinates in which the peak is round, to (rotation vector, shift)


def pack_map(density: DensityMap, *, at_least: int = 2**21) -> PackedMap:
    """`at_least` pads it, so that maps of different sizes can share a compiled program."""
    origin, voxel = (np.array(x, density.values_zyx.dtype) for x in (density.origin_xyz, density.voxel_size))
    return PackedMap(pack_volume(density.values_zyx, at_least=at_least), origin, voxel)


def make_footprint(template: Template, count: int) -> Footprint:
    """`count` points drawn by the mask's weight; a template with fewer voxels than that is used whole."""
    values, mask = template.density.values_zyx, template.mask_zyx
    inside = np.flatnonzero(mask)
    shares = mask.ravel()[inside]
    if len(inside) > count:
        chosen, shares = inside[spread_by_weight(shares, count)], np.ones(count, mask.dtype)
    else:
        chosen, shares = np.resize(inside, count), np.pad(shares, (0, count - len(inside)))
    samples = values.ravel()[chosen] * (shares > 0)
    kernel, weights = kernel_and_weights(samples, shares, normalised=template.normalised)
    points_xyz = template.density.to_xyz(np.stack(np.unravel_index(chosen, mask.shape), axis=1))

    # Near a perfect fit the score's curvature depends on the template alone (as in Lucas–Kanade).
    steps = np.array([1, mask.shape[2], mask.shape[1] * mask.shape[2]])
    ahead, behind = (values.take(chosen[:, None] + sign * steps, mode="clip") for sign in (1, -1))
    slopes = (ahead - behind) / (2 * template.density.voxel_size)
    jacobian = np.concatenate([np.cross(points_xyz, slopes), slopes], axis=1)
    curvature = (jacobian.T * weights) @ jacobian / max(weights @ (samples - weights @ samples) ** 2, 1e-12)
    # A ball or a rod has turns that change nothing: give those a curvature too.
    floor = 0.02 * np.trace(curvature[3:, 3:]) / 3 * np.repeat([weights @ (points_xyz**2).sum(1) / 3, 1], 3)
    whitening = np.linalg.inv(np.linalg.cholesky(curvature + np.diag(floor + 1e-9))).T
    return Footprint(
        *(np.ascontiguousarray(x, values.dtype) for x in (points_xyz.T, kernel, weights, whitening))
    )


def sample_map(grid: PackedMap, points_xyz: jax.Array) -> jax.Array:
    """The map at points (3, n)."""
    return sample(grid.volume, ((points_xyz - grid.origin_xyz[:, None]) / grid.voxel_size)[::-1])


def score_pose(
    grid: PackedMap, footprint: Footprint, rotation: jax.Array, centre_xyz: jax.Array, *, normalised: bool
) -> jax.Array:
    values = sample_map(grid, apply_matrix(rotation, jnp.asarray(footprint.points_xyz)) + centre_xyz[:, None])
    return score_values(
        jnp.asarray(footprint.kernel), jnp.asarray(footprint.weights), values, normalised=normalised
    )


def displace(
    whitening: jax.Array | np.ndarray, rotation: jax.Array, centre_xyz: jax.Array, step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A pose moved by six whitened coordinates, taken in the body's own frame."""
    tangent = (whitening * step).sum(1)
    turned = apply_matrix(rotation, rotation_from_vector(tangent[:3]))
    return turned, centre_xyz + (rotation * tangent[3:]).sum(1)


def climb(
    score_and_slope: ScoreAndSlope, whitening: jax.Array, poses: PoseArrays, steps: jax.Array
) -> tuple[jax.Array, ...]:
    """The best rotations, centres and scores on `steps` steps uphill; never worse than the start.

    Slopes are taken at the current poses, by the six whitened coordinates of `displace`.
    """
    optimiser = optax.sgd(STEP_SIZE, MOMENTUM, nesterov=True)
    count, dtype = len(poses[0]), poses[0].dtype

    def step(_: jax.Array, state: tuple) -> tuple:
        poses, memory, best = state
        scores, slopes = score_and_slope(poses)
        best = jax.tree.map(
            lambda new, old: jnp.where(scores > best[2], new.T, old.T).T, (*poses, scores), best
        )
        # A weak peak is as wide as a strong one, so its slope is scaled up to match.
        scale = jnp.maximum(jnp.maximum(scores, 0.1), jnp.linalg.norm(slopes, axis=1) / LARGEST_SLOPE)
        updates, memory = optimiser.update(-slopes / scale[:, None], memory)
        return (
            jax.vmap(displace)(jnp.broadcast_to(whitening, (count, 6, 6)), poses[0], poses[1], updates),
            memory,
            best,
        )

    state = poses, optimiser.init(jnp.zeros((count, 6), dtype)), (*poses, jnp.full(count, -jnp.inf, dtype))
    return jax.lax.fori_loop(0, steps + 1, step, state)[2]


def refine_batch(
    shared: tuple[PackedMap, Footprint, jax.Array, jax.Array], poses: PoseArrays, *, normalised: bool
) -> tuple[jax.Array, ...]:
    """A batch of poses after refinement, and their scores; zero steps only score them.

    The footprint is read `CHUNK` points at a time, as often as `shared` says. So one compiled program
    serves rough and fine refinement, and the work stays in a CPU's cache.
    """
    grid, footprint, chunks, steps = shared

    def chunk_sums(pose: PoseArrays, chunk: jax.Array) -> jax.Array:
        """The three sums of a score, and each one's derivatives by a turn and a shift: (3, 1 + 6)."""
        points_xyz, kernel, weights = (
            jax.lax.dynamic_slice_in_dim(x, chunk * CHUNK, CHUNK, -1) for x in footprint[:3]
        )
        values, pull_back = jax.vjp(
            partial(sample_map, grid), apply_matrix(pose[0], points_xyz) + pose[1][:, None]
        )
        values, gradients = jax.lax.optimization_barrier((values, *pull_back(jnp.ones_like(values))))
        gradients = apply_matrix(pose[0].T, gradients)
        changes = jnp.concatenate([values[None], jnp.cross(points_xyz, gradients, axis=0), gradients])
        sums = jnp.matmul(jnp.stack([kernel, weights, weights * values]), changes.T, precision="highest")
        return sums * np.array([[1] * 7, [1] * 7, [1] + [2] * 6], np.int8)  # d(T²) = 2T dT

    def score_and_slope(poses: PoseArrays) -> tuple[jax.Array, jax.Array]:
        zeros = jnp.zeros((len(poses[0]), 3, 7), poses[0].dtype)
        sums = jax.lax.fori_loop(
            0, chunks, lambda chunk, total: total + jax.vmap(chunk_sums, (0, None))(poses, chunk), zeros
        )
        scores, by_sums = jax.vmap(jax.value_and_grad(lambda three: ncc(*three) if normalised else three[0]))(
            sums[..., 0]
        )
        return scores, jnp.einsum(
            "ps,pst,tw->pw", by_sums, sums[..., 1:], footprint.whitening, precision="highest"
        )

    return climb(score_and_slope, jnp.asarray(footprint.whitening), poses, steps)
