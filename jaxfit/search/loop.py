"""`Engine`, and the plain loop of a search: score every rotation, and keep the best at each position."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxfit.errors import InputError
from jaxfit.runtime import devices, sharding
from jaxfit.runtime.monitor import Monitor
from jaxfit.search.problem import BestRotations, Problem
from jaxfit.settings import Settings

if TYPE_CHECKING:  # slow to import
    from jax.extend.core import Jaxpr

BATCHES_PER_ROUND = 16  # between visits to the host, for progress and saving
WORKING_VOLUMES = 16  # that scoring one rotation is taken to need, as the FFTs of an NCC do

# (arrays, rotation) -> scores. It is hashable and holds no arrays, so one compiled program serves many.
ScoreRotation = Callable[[PyTree, jax.Array], jax.Array]
Pair = tuple[jax.Array, jax.Array]


class Engine:
    """A way to do an `exhaustive_search`. This one is the plain loop; override `search` to make your own."""

    def search(
        self,
        score_volume: Callable[[Array], Array],
        rotations: Float[np.ndarray, "rotations 3 3"],
        *,
        batch_size: int | None,
        monitor: Monitor,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best score at each position, and the index of the rotation that gave it.

        The arguments are those of `exhaustive_search`, checked. `monitor.advance(what, done, total)`
        reports progress.
        """
        turns = rotations.astype(jax.dtypes.canonicalize_dtype(float))
        traced, volume = jax.make_jaxpr(score_volume, return_shape=True)(turns[0])
        if not isinstance(volume, jax.ShapeDtypeStruct) or not jnp.issubdtype(volume.dtype, jnp.floating):
            raise InputError(
                "the function does not return one array of real scores; make it return just those"
            )
        best = BestRotations(np.full(volume.size, -np.inf, volume.dtype), np.zeros(volume.size, np.int32))
        batch_size = batch_size or batch_size_for(WORKING_VOLUMES * best.scores.nbytes, len(turns))
        for done in improve(best, _Traced(traced.jaxpr), list(traced.consts), turns, batch_size=batch_size):
            monitor.advance("searching", done, len(turns))
        return best.reshaped(volume.shape)


class MatchingEngine(Engine, ABC):
    """One of the built-in engines. They read the map and the template of a `Problem`, and never call it."""

    name: ClassVar[str]
    # The time of one of its operations, relative to one in a large matrix product. Alike on CPU and GPU.
    operation_cost: ClassVar[float]
    takes_any_comparison: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def from_settings(cls, settings: Settings) -> Self: ...

    @staticmethod
    @abstractmethod
    def operations(problem: Problem, rotation_count: int) -> float:
        """An estimate of the floating-point operations that a search takes."""

    @abstractmethod
    def match(
        self, problem: Problem, rotations: np.ndarray, batch_size: int | None, monitor: Monitor
    ) -> BestRotations:
        """`search`, with one score for each of the problem's positions."""

    def search(
        self,
        score_volume: Callable[[Array], Array],
        rotations: Float[np.ndarray, "rotations 3 3"],
        *,
        batch_size: int | None,
        monitor: Monitor,
    ) -> BestRotations:
        if not isinstance(score_volume, Problem):
            raise InputError(f"{self.name} cannot look into a function; make it with template_matching")
        score = score_volume.template.score
        if callable(score.compare) and not self.takes_any_comparison:
            raise InputError(f"{self.name} cannot search with the comparison of {score}; use fft")
        return self.match(score_volume, rotations, batch_size, monitor).reshaped(score_volume.shape)


def batch_size_for(bytes_per_rotation: float, rotation_count: int) -> int:
    return devices.batch_size_for(bytes_per_rotation, -(-rotation_count // BATCHES_PER_ROUND))


def improve(
    best: BestRotations,
    score_rotation: ScoreRotation,
    arrays: PyTree,
    rotations: np.ndarray,
    *,
    batch_size: int,
    start: int = 0,
    kept: np.ndarray | slice = slice(None),
) -> Iterator[int]:
    """Bring `best` up to date, in place, with `rotations[start:]`; yield how many are done after each round.

    `kept` says which of the flattened scores `best` holds.
    """
    items = rotations, np.arange(len(rotations), dtype=np.int32)
    for done, (scores, indices), _ in sharding.stream(
        _best_of_round,
        arrays,
        items,
        batch_size=batch_size * BATCHES_PER_ROUND,
        start=start,
        score_rotation=score_rotation,
    ):
        # Devices come in rotation order and a tie keeps the earlier, so their number does not matter.
        for device_scores, device_indices in zip(scores[:, kept], indices[:, kept], strict=True):
            better = device_scores > best.scores
            # In this order an interrupt between the two leaves a state that the repeated round mends.
            np.copyto(best.rotation_indices, device_indices, where=better)
            np.copyto(best.scores, device_scores, where=better)
        yield done


def _best_of_round(arrays: PyTree, items: Pair, *, score_rotation: ScoreRotation) -> Pair:
    """On one device, where each batch is one vmap."""
    rotations, indices = items
    score_batch = jax.vmap(lambda rotation: score_rotation(arrays, rotation).ravel())
    steps = math.gcd(BATCHES_PER_ROUND, len(indices))  # fewer, once a lack of memory has halved the round
    return best_over_batches(score_batch, rotations.reshape(steps, -1, 3, 3), indices.reshape(steps, -1))


def best_over_batches(
    score_batch: Callable[[jax.Array], jax.Array], rotations: jax.Array, indices: jax.Array
) -> Pair:
    """A running maximum: for each position the best score, and the index of its rotation.

    `rotations` has the shape (batches, n, 3, 3), and `score_batch` gives the scores (n, positions) of one.
    """
    score_batch = jax.jit(score_batch)  # so that it is traced once

    def step(best: Pair, batch: Pair) -> tuple[Pair, None]:
        (best_scores, best_indices), (batch_rotations, batch_indices) = best, batch
        scores = score_batch(batch_rotations)
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
        top, index = scores.max(0), batch_indices[scores.argmax(0)]
        return (jnp.maximum(top, best_scores), jnp.where(top > best_scores, index, best_indices)), None

    scores = jax.eval_shape(score_batch, rotations[0])
    start = jnp.full(scores.shape[1], -jnp.inf, scores.dtype), jnp.zeros(scores.shape[1], jnp.int32)
    return jax.lax.scan(step, start, (rotations, indices))[0]


@dataclass(frozen=True)
class _Traced:
    """A function with its constants as arguments. Left inside, a map's FFT would be done by the compiler."""

    jaxpr: "Jaxpr"

    def __call__(self, constants: list[jax.Array], rotation: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, constants, rotation)[0]
