"""The one loop of refinement."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxfit.errors import InputError
from jaxfit.refine import moves

if TYPE_CHECKING:  # it is slow to import, and a command whose programs are kept has no use for it
    import optax

Term = Callable[[Any], Float[Array, ""]]  # from the parameters to a loss

# Steps without a gain after which L-BFGS stops. At a minimum, each would be a long, vain line search.
PATIENCE = 5


class Minimum(NamedTuple):
    parameters: Any
    loss: Float[Array, ""]


def minimise(
    terms: Sequence[Term],
    start: Any,
    *,
    optimiser: "optax.GradientTransformation | None" = None,
    steps: Int[ArrayLike, ""] = 50,
) -> Minimum:
    """The parameters with the least sum of terms that an optimiser meets; never worse than the start.

    It is pure, so `jit` and `vmap` apply. Each slope is taken by a step from the present parameters, so
    a rotation never leaves the rotations and has no pole.

    Args:
        terms: JAX functions from the parameters to a scalar loss. Anything that they close over is fixed.
        start: Any pytree of numbers, arrays and `RigidPoses`. All of it is refined, in the
            precision of its most precise part. If the slope is NaN there, the start is returned.
        optimiser: Any of optax's, also one with a line search. The default, L-BFGS, needs no step size,
            and stops early once it gains nothing more.
        steps: How many steps to take. With 0, the loss is only measured.
    """
    import optax

    if not isinstance(terms, Sequence) or not terms:
        raise InputError("there is no list of terms; give one or more functions of the parameters, in a list")
    if optimiser is not None and not isinstance(optimiser, optax.GradientTransformation):
        raise InputError("the optimiser is not one of optax's; give one such as optax.adam(0.1)")
    dtype = jnp.result_type(np.float32, *(jnp.result_type(leaf, float) for leaf in jax.tree.leaves(start)))
    start = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), start)

    def loss_of(parameters: Any) -> Array:
        total = jnp.asarray(sum(term(parameters) for term in terms))
        if total.shape:
            raise InputError(
                f"the terms add up to an array of shape {total.shape}; make each return a scalar"
            )
        return total.astype(dtype)

    patience = PATIENCE if optimiser is None else None
    measure = partial(loss_and_slope, loss_of)
    return run_optimiser(
        measure, start, optimiser or optax.lbfgs(), steps, loss_of=loss_of, patience=patience
    )


def loss_and_slope(loss_of: Callable[[Any], Array], parameters: Any) -> tuple[Array, Any]:
    """The loss, and its derivative by a step from the parameters."""
    loss, pull_back = jax.vjp(
        lambda step: loss_of(moves.moved(parameters, step, for_slope=True)), moves.no_step(parameters)
    )
    return loss, pull_back(jnp.ones_like(loss))[0]


class _State(NamedTuple):
    parameters: Any
    # optax expects a point in a vector space, and a rotation is none. So it is shown the sum of all steps,
    # counted from the start's value for an array and from zero for anything else.
    coordinates: Any
    memory: "optax.OptState"
    best: Minimum


def run_optimiser(
    measure: Callable[[Any], tuple[Array, Any]],
    start: Any,
    optimiser: "optax.GradientTransformation",
    steps: Any,
    *,
    loss_of: Any = None,
    loss_shape: tuple[int, ...] = (),
    patience: int | None = None,
) -> Minimum:
    """The loop of `minimise`. `measure` gives what `loss_and_slope` does; a line search needs `loss_of` too.

    With `loss_shape=(n,)` it solves n independent problems, which lie along the first axis of the loss and of
    every parameter. A vmap of the whole loop would do the same, but takes twice as long to trace.
    """
    import optax

    stepper, dtype = optax.with_extra_args_support(optimiser), jnp.result_type(*jax.tree.leaves(start))

    def advance(state: _State) -> _State:
        parameters, coordinates, memory, best = state
        loss, slope = measure(parameters)
        best = _where(loss < best.loss, Minimum(parameters, loss), best)
        step, memory = stepper.update(
            slope,
            memory,
            coordinates,
            # For optimisers with a line search.
            value=loss,
            grad=slope,
            value_fn=lambda tried: loss_of(moves.moved(parameters, optax.tree.sub(tried, coordinates))),
        )
        return _State(moves.moved(parameters, step), optax.tree.add(coordinates, step), memory, best)

    origin = moves.coordinates(start)
    state = _State(start, origin, stepper.init(origin), Minimum(start, jnp.full(loss_shape, jnp.inf, dtype)))
    rounds = steps + 1  # one more, to measure the last step
    if patience is None:
        return jax.lax.fori_loop(0, rounds, lambda _, state: advance(state), state).best

    def advance_and_count(counted: tuple[_State, Any, Any]) -> tuple[_State, Any, Any]:
        before, done, vain = counted
        after = advance(before)
        return after, done + 1, jnp.where(after.best.loss < before.best.loss, 0, vain + 1)

    def goes_on(counted: tuple[_State, Any, Any]) -> Array:
        _, done, vain = counted
        return (done < rounds) & (vain < patience)

    return jax.lax.while_loop(goes_on, advance_and_count, (state, 0, 0))[0].best


def _where(chosen: Array, new: Minimum, old: Minimum) -> Minimum:
    """`jnp.where` for every leaf, with the condition along the leading axes."""

    def of_leaf(new: Array, old: Array) -> Array:
        return jax.lax.select(jax.lax.broadcast_in_dim(chosen, new.shape, range(chosen.ndim)), new, old)

    return jax.tree.map(of_leaf, new, old)
