"""The one loop of refinement."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxfit.errors import InputError
from jaxfit.refine import moves

Term = Callable[[Any], Float[Array, ""]]  # from the parameters to a loss

# Steps without a gain after which L-BFGS stops. At a minimum, each would be a long, vain line search.
PATIENCE = 5


class Minimum(NamedTuple):
    parameters: Any
    loss: Float[Array, ""]


class _State(NamedTuple):
    parameters: Any
    coordinates: Any  # the sum of all steps, from the arrays' values at the start
    optimiser: optax.OptState
    best: Minimum
    round: Array  # how many losses have been measured
    round_of_best: Array


def minimise(
    terms: Sequence[Term],
    start: Any,
    *,
    optimiser: optax.GradientTransformation | None = None,
    steps: Int[ArrayLike, ""] = 50,
) -> Minimum:
    """The parameters with the least sum of terms that an optimiser meets; never worse than the start.

    It is pure, so `jit` and `vmap` apply. Each slope is taken by a step from the present parameters, so
    a rotation never leaves the rotations and has no pole.

    Args:
        terms: JAX functions from the parameters to a scalar loss. Anything that they close over is fixed.
        start: Any pytree of numbers, arrays and `RigidPoses`. All of it is refined.
        optimiser: Any of optax's, also one with a line search. The default, L-BFGS, needs no step size,
            and stops early once it gains nothing more.
        steps: How many steps to take. With 0, the loss is only measured.
    """
    if not isinstance(terms, Sequence) or not terms:
        raise InputError("there is no list of terms; give one or more functions of the parameters, in a list")
    stepper = optax.with_extra_args_support(optax.lbfgs() if optimiser is None else optimiser)
    start = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, float)), start)
    dtype = jnp.result_type(*jax.tree.leaves(start))

    def loss_after(parameters: Any, step: Any) -> Array:
        trial = moves.moved(parameters, step)
        return jnp.asarray(sum(term(trial) for term in terms), dtype)

    def advance(state: _State) -> _State:
        loss_of_step = partial(loss_after, state.parameters)
        loss, slope = jax.value_and_grad(loss_of_step)(moves.no_step(state.parameters))
        best, round_of_best = jax.tree.map(
            partial(jnp.where, loss < state.best.loss),
            (Minimum(state.parameters, loss), state.round),
            (state.best, state.round_of_best),
        )
        step, memory = stepper.update(
            slope,
            state.optimiser,
            state.coordinates,
            value=loss,
            grad=slope,
            value_fn=lambda tried: loss_of_step(optax.tree.sub(tried, state.coordinates)),
        )
        parameters, coordinates = moves.moved(state.parameters, step), optax.tree.add(state.coordinates, step)
        return _State(parameters, coordinates, memory, best, state.round + 1, round_of_best)

    origin, zero = moves.coordinates(start), jnp.zeros((), jnp.int32)
    state = _State(
        start, origin, stepper.init(origin), Minimum(start, jnp.asarray(jnp.inf, dtype)), zero, zero
    )
    rounds = steps + 1  # one more, to measure the last step
    if optimiser is not None:
        return jax.lax.fori_loop(0, rounds, lambda _, state: advance(state), state).best
    return jax.lax.while_loop(
        lambda state: (state.round < rounds) & (state.round - state.round_of_best <= PATIENCE), advance, state
    ).best
