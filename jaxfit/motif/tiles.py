"""What both device stages do with tiles of windows."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def one_hot_windows(text: Array, starts: Array, columns: int, size: int, dtype: DTypeLike) -> Array:
    """[*starts.shape, columns * size]. Unknown letters are all zeros."""
    letters = text.at[starts[..., None] + jnp.arange(columns)].get(mode="clip")
    hot = letters[..., None] == jnp.arange(size, dtype=text.dtype)
    return hot.astype(dtype).reshape(*starts.shape, columns * size)


def best_by_sequence(scores: Array, starts: Array, owners: Array, count: int) -> tuple[Array, Array]:
    """From the best window of each tile, [tiles, models], to that of each sequence. Ties go to the first."""
    best = jax.ops.segment_max(scores, owners, count)
    winners = jnp.where(scores == best[owners], starts, jnp.iinfo(jnp.int32).max)
    return best, jax.ops.segment_min(winners, owners, count)
