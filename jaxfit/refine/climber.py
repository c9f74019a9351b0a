"""The optimiser with which jaxfit's own jobs refine rigid poses.

It takes steps in whitened coordinates (see `footprint.py`), where every peak of the score is round and
falls to nothing over a distance of about 1. So one step size serves all bodies and resolutions, and no
line search is needed, which would make a batch of poses wait for its slowest.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    import optax

STEP_SIZE = 0.45  # 1 would be Newton's step on a round peak; less leaves room for the momentum
MOMENTUM = 0.65  # carries a pose along a ridge, yet dies away within a dozen steps
LARGEST_SLOPE = 0.4  # so that no step jumps over a peak
LOWEST_PEAK = 0.1  # a score below this says nothing about the height of the peak nearby


def climber() -> "optax.GradientTransformation":
    """For `RigidPoses` whose loss is minus each body's score, or minus the sum of them all."""
    import optax  # only a command that has to trace pays for it

    by_height = optax.GradientTransformationExtraArgs(optax.init_empty_state, _scale_by_height)
    return optax.chain(by_height, optax.sgd(STEP_SIZE, MOMENTUM, nesterov=True))


def _scale_by_height(slopes: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
    """A weak peak is as wide as a strong one, so its slope is scaled up to match."""

    def scaled(of_bodies: jax.Array) -> jax.Array:
        loss = extra_args["value"]
        height = jnp.maximum(-loss[:, None] if loss.ndim else -loss / len(of_bodies), LOWEST_PEAK)
        steepness = jnp.linalg.norm(of_bodies, axis=1, keepdims=True)
        return of_bodies / jnp.maximum(height, steepness / LARGEST_SLOPE)

    return jax.tree.map(scaled, slopes), state
