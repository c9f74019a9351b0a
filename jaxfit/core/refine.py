"""The score of a pose off the grid, and its maximisation by gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxfit.containers import DensityMap
from jaxfit.core.body import spread_by_weight
from jaxfit.core.rotations import apply_matrix, rotation_from_vector
from jaxfit.core.scores import kernel_and_weights, score_values
from jaxfit.core.template import Template
from jaxfit.core.trilinear import Volume, as_volume, sample

# In whitened coordinates, where the score falls to nothing over a distance of about 1.
LARGEST_GRADIENT, STEP_SIZE, MOMENTUM = 0.3, 0.9, 0.6


class Grid(NamedTuple):
    """A map, for sampling in Å."""

    volume: Volume
    origin_xyz: np.ndarray
    voxel_size: np.ndarray


class Footprint(NamedTuple):
    """A template as points in the body's frame."""

    points_xyz: np.ndarray  # (3, points)
    kernel: np.ndarray
    weights: np.ndarray
    whitening: np.ndarray  # (6, 6): from coordinates in which the peak is round, to (rotation vector, shift)


def make_grid(density: DensityMap, *, at_least: int = 2**21) -> Grid:
    """`at_least` pads it, so that maps of different sizes can share a compiled program."""
    origin, voxel = (np.array(x, density.values_zyx.dtype) for x in (density.origin_xyz, density.voxel_size))
    return Grid(as_volume(density.values_zyx, at_least=at_least), origin, voxel)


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


def sample_grid(grid: Grid, points_xyz: jax.Array) -> jax.Array:
    """The map at points (3, n)."""
    return sample(grid.volume, ((points_xyz - grid.origin_xyz[:, None]) / grid.voxel_size)[::-1])


def score_pose(
    grid: Grid, footprint: Footprint, rotation: jax.Array, centre_xyz: jax.Array, *, normalised: bool
) -> jax.Array:
    values = sample_grid(
        grid, apply_matrix(rotation, jnp.asarray(footprint.points_xyz)) + centre_xyz[:, None]
    )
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
    score: Callable[[jax.Array], jax.Array], start: jax.Array, steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The best point, and its score, on `steps` steps uphill from `start`; never worse than the start.

    `start` has six whitened coordinates for each body, and `score` is a mean over the bodies.
    """
    bodies = start.size // 6
    optimiser = optax.chain(
        optax.clip_by_global_norm(LARGEST_GRADIENT * bodies**0.5),
        optax.sgd(STEP_SIZE, MOMENTUM, nesterov=True),
    )

    def step(_: jax.Array, state: tuple) -> tuple:
        point, memory, best_point, best = state
        value, gradient = jax.value_and_grad(score)(point)
        # A weak peak is as wide as a strong one, so its slope is scaled up to match.
        update, memory = optimiser.update(-bodies * gradient / jnp.maximum(value, 0.1), memory)
        best_point = jnp.where(value > best, point, best_point)
        return optax.apply_updates(point, update), memory, best_point, jnp.maximum(value, best)

    state = start, optimiser.init(start), start, jnp.array(-jnp.inf, start.dtype)
    return jax.lax.fori_loop(0, steps + 1, step, state)[2:]


def refine_batch(
    shared: tuple[Grid, Footprint, jax.Array], poses: tuple[jax.Array, jax.Array], *, normalised: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Rotations, centres and scores of a batch of poses after refinement; zero steps only score them."""
    grid, footprint, steps = shared

    def refine(rotation: jax.Array, centre_xyz: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        def score(step: jax.Array) -> jax.Array:
            pose = displace(footprint.whitening, rotation, centre_xyz, step)
            return score_pose(grid, footprint, *pose, normalised=normalised)

        step, best = climb(score, jnp.zeros(6, rotation.dtype), steps)
        return *displace(footprint.whitening, rotation, centre_xyz, step), best

    return jax.vmap(refine)(*poses)
