"""Rotations times positions as matrix products, with the normalisation and the argmax fused behind them.

There are two versions, in plain XLA and as a Pallas kernel. Both take a `Pair` of matrices for each sum of
the score, and return the best score of each block of rotations at each position. That score is packed:
the winner's place in the block is written into its lowest bits, so one maximum does an argmax's work too.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxfit.ops.scores import inverse_spread

BLOCK = 128  # rotations; a place among them takes the lowest 7 of a float's 23 bits of fraction
CHUNK = 8 * BLOCK  # rotations that XLA scores at a time; their number must be a multiple of this
# An instance of the Pallas kernel takes one block at TILE_POSITIONS positions, TILE_RANK volumes at a time.
TILE_POSITIONS, TILE_RANK = 128, 64
WARPS, STAGES = 8, 3  # Triton's warps for an instance, and the stages of its pipeline of loads


class Pair(NamedTuple):
    """Two matrices whose product is one sum of the score, for every rotation at every position."""

    coefficients: jax.Array  # (rotations, rank)
    features: jax.Array  # (rank, positions)


# The pairs for Σ kernel·T, Σ wT and Σ wT², in this order. CC has only the first.
Pairs = Sequence[Pair]
PRODUCT, MEAN, MEAN_SQUARE = range(3)


def best_of_blocks(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From the blocks' packed winners (blocks, positions), each position's best rotation and its score."""
    best = packed.max(0)
    return packed.argmax(0).astype(jnp.int32) * BLOCK + place_in_block(best), best


def place_in_block(packed: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(packed, jnp.int32) & (BLOCK - 1)


def _scores(multiply: Callable[[int], jax.Array], pairs: Pairs) -> jax.Array:
    """CC or NCC, given a function that multiplies out the pair at an index."""
    if len(pairs) == 1:
        return multiply(PRODUCT)
    # The denominator first, so that only two tiles are in registers at a time.
    return inverse_spread(multiply(MEAN), multiply(MEAN_SQUARE)) * multiply(PRODUCT)


def _packed_maxima(scores: jax.Array) -> jax.Array:
    """The best along axis 1, which is a block, with its place there in its lowest bits."""
    bits = jax.lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32) & -BLOCK
    places = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    return jax.lax.bitcast_convert_type(bits | places, jnp.float32).max(1)


def all_scores(pairs: Pairs) -> jax.Array:
    """Every estimate, of shape (rotations, positions). The sums are in single precision at least."""
    wide = jnp.promote_types(pairs[PRODUCT].features.dtype, jnp.float32)
    return _scores(lambda index: jnp.dot(*pairs[index], preferred_element_type=wide), pairs)


def block_winners_xla(pairs: Pairs) -> jax.Array:
    """The packed winners (blocks, positions). Only one chunk's scores are in memory at a time."""
    positions = pairs[PRODUCT].features.shape[1]

    def chunk_winners(parts: list[jax.Array]) -> jax.Array:
        scores = all_scores([Pair(part, pair.features) for part, pair in zip(parts, pairs, strict=True)])
        return _packed_maxima(scores.reshape(-1, BLOCK, positions))

    chunks = [coefficients.reshape(-1, CHUNK, coefficients.shape[1]) for coefficients, _ in pairs]
    return jax.lax.map(chunk_winners, chunks).reshape(-1, positions)


@cache
def can_fuse() -> bool:
    """Pallas's Triton backend needs an NVIDIA GPU that it knows, from Ampere on, and a JAX that ships it."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    if not capability.replace(".", "").isdigit() or float(capability) < 8:
        return False
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
    try:
        from jax.experimental.pallas import triton

        getattr(triton, "get_gpu_info", lambda: None)()
    except (ImportError, ValueError):
        return False
    return True


def block_winners_pallas(pairs: Pairs, *, interpret: bool = False) -> jax.Array:
    """The packed winners (blocks, positions). A tile's scores stay in registers and never reach memory."""
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    def kernel(*refs: Any) -> None:
        *matrices, winners = refs

        def multiply(index: int) -> jax.Array:
            coefficients, features = matrices[2 * index : 2 * index + 2]

            def add(step: jax.Array, total: jax.Array) -> jax.Array:
                part = pallas.ds(step * TILE_RANK, TILE_RANK)
                return total + _dot_rows(features[:, part], coefficients[:, part])

            zeros = jnp.zeros((TILE_POSITIONS, BLOCK), jnp.float32)
            return jax.lax.fori_loop(0, coefficients.shape[1] // TILE_RANK, add, zeros)

        winners[...] = _packed_maxima(_scores(multiply, pairs))

    blocks, positions = len(pairs[PRODUCT].coefficients) // BLOCK, pairs[PRODUCT].features.shape[1]
    operands, specs = [], []
    for coefficients, features in pairs:
        operands += [coefficients, features.T]
        specs.append(pallas.BlockSpec((BLOCK, len(features)), lambda tile, block: (block, 0)))
        specs.append(pallas.BlockSpec((TILE_POSITIONS, len(features)), lambda tile, block: (tile, 0)))
    return pallas.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((blocks, positions), jnp.float32),
        grid=(positions // TILE_POSITIONS, blocks),
        in_specs=specs,
        out_specs=pallas.BlockSpec((None, TILE_POSITIONS), lambda tile, block: (block, tile)),
        compiler_params=triton.CompilerParams(num_warps=WARPS, num_stages=STAGES),
        interpret=interpret,
    )(*operands)


_dot_rows = partial(
    jax.lax.dot_general, dimension_numbers=(((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
)
