"""The loop of the paper: turn the template, correlate it with the map, keep the best at each position.

The `fft` and `pruned` engines differ only in the function that correlates.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sampling import box_offsets, rotate_cubes, sample
from jaxfit.ops.scores import kernel_and_weights, ncc
from jaxfit.ops.sizes import round_up
from jaxfit.ops.texture_model import sample_like_texture
from jaxfit.parallel import devices, sharding
from jaxfit.parallel.monitor import Monitor
from jaxfit.search import texture
from jaxfit.search.problem import Problem, Winners
from jaxfit.settings import Settings

# (the engine's arrays, a cube, 0 or 1 for the map or its square, output shape) -> sums at each position
Correlate = Callable[[Any, jax.Array, int, tuple[int, ...]], jax.Array]
BATCHES_PER_ROUND = 16  # between visits to the host, for progress and saving


def output_shape(problem: Problem) -> tuple[int, ...]:
    return tuple(round_up(size, per_octave=8) for size in problem.span_allowed_zyx.shape)


def scan(
    correlate: Correlate,
    arrays: Any,
    problem: Problem,
    rotations: np.ndarray,
    settings: Settings,
    monitor: Monitor,
    *,
    bytes_per_rotation: float,
) -> Winners:
    key = cache(lambda: problem.fingerprint(correlate.__module__, rotations, settings))
    state = monitor.restore(key) or {
        "scores": np.full(problem.position_count, -np.inf, settings.dtype),
        "rotation_indices": np.zeros(problem.position_count, np.int32),
        "done": np.array(0),
    }
    batch_size = settings.batch_size or devices.batch_size_for(
        bytes_per_rotation, -(-len(rotations) // BATCHES_PER_ROUND)
    )
    textures = texture.Textures(problem.cubes) if settings.rotation == "texture" else None
    rounds = sharding.stream(
        _best_of_round,
        (arrays, textures.handles if textures else problem.cube_volumes),
        (rotations.astype(settings.dtype), np.arange(len(rotations), dtype=np.int32)),
        batch_size=batch_size * BATCHES_PER_ROUND,
        start=int(state["done"]),
        correlate=correlate,
        radius=problem.radius,
        shape=output_shape(problem),
        normalised=settings.normalised,
        method=settings.rotation,
    )
    flat = np.ravel_multi_index(tuple(problem.positions_zyx), output_shape(problem))
    for done, (scores, indices), _ in rounds:
        # Devices come in rotation order and a tie keeps the earlier, so their number does not matter.
        for device_scores, device_indices in zip(scores[:, flat], indices[:, flat], strict=True):
            better = device_scores > state["scores"]
            # In this order an interrupt between the two leaves a state that the repeated round mends.
            np.copyto(state["rotation_indices"], device_indices, where=better)
            np.copyto(state["scores"], device_scores, where=better)
        state["done"] = np.array(done)
        monitor.offer(key, state)
        monitor.advance("searching", done, len(rotations))
    return Winners(state["scores"], state["rotation_indices"], {"batch_size": batch_size})


def _best_of_round(
    shared: tuple[Any, Any],
    items: tuple[jax.Array, jax.Array],
    *,
    correlate: Correlate,
    radius: int,
    shape: tuple[int, ...],
    normalised: bool,
    method: str,
) -> tuple[jax.Array, jax.Array]:
    arrays, cubes = shared
    rotations, indices = items
    cube_shape = (2 * radius + 1,) * 3
    offsets = box_offsets(cube_shape).astype(rotations.dtype)
    ball = (offsets**2).sum(0) <= radius**2

    def turn(batch: jax.Array) -> Sequence[jax.Array]:
        if method == "texture":
            return texture.rotate_cubes(cubes, batch, cube_shape[0])
        sampler = sample_like_texture if method == "texture-model" else sample
        return rotate_cubes(cubes, batch, jnp.asarray(offsets), sampler=sampler)

    def score(template: jax.Array, mask: jax.Array) -> jax.Array:
        kernel, weights = kernel_and_weights(template * ball, mask * ball, normalised=normalised)
        product = correlate(arrays, kernel.reshape(cube_shape), 0, shape)
        if not normalised:
            return product.ravel()
        mean, mean_square = (correlate(arrays, weights.reshape(cube_shape), power, shape) for power in (0, 1))
        return ncc(product, mean, mean_square).ravel()

    def step(best: tuple[jax.Array, jax.Array], batch: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        scores = jax.vmap(score)(*turn(batch[0]))
        top, index = scores.max(0), batch[1][scores.argmax(0)]
        return (jnp.maximum(top, best[0]), jnp.where(top > best[0], index, best[1])), None

    steps = min(BATCHES_PER_ROUND, len(indices) & -len(indices))
    batches = rotations.reshape(steps, -1, 3, 3), indices.reshape(steps, -1)
    size = int(np.prod(shape))
    start = jnp.full(size, -jnp.inf, rotations.dtype), jnp.zeros(size, jnp.int32)
    return jax.lax.scan(step, start, batches)[0]
