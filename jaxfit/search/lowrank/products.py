"""Rotations times positions as matrix products, with the normalisation and the argmax fused behind them.

Both versions take one or three (coefficients (rotations, rank), features (rank, positions)) pairs, for
Σ kernel·T and then Σ wT and Σ wT². They return the best score of each block of rotations, with the
winner's place in the block written into its lowest bits: one maximum then does an argmax's work too.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxfit.ops.scores import inverse_spread

BLOCK = 128  # rotations
CHUNK = 8 * BLOCK  # the number of rotations must be a multiple of this
TILE_POSITIONS, TILE_RANK, WARPS, STAGES = 128, 64, 8, 3

Pairs = Sequence[tuple[jax.Array, jax.Array]]


def place_in_block(packed: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(packed, jnp.int32) & (BLOCK - 1)


def _scores(product: Callable[[int], jax.Array], normalised: bool) -> jax.Array:
    # The denominator first, so that only two tiles are in registers at a time.
    return inverse_spread(product(1), product(2)) * product(0) if normalised else product(0)


def _packed_maxima(scores: jax.Array) -> jax.Array:
    """The best along axis 1, which is a block."""
    bits = jax.lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32) & -BLOCK
    places = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    return jax.lax.bitcast_convert_type(bits | places, jnp.float32).max(1)


def all_scores(pairs: Pairs) -> jax.Array:
    """Shape (rotations, positions)."""
    wide = jnp.promote_types(pairs[0][1].dtype, jnp.float32)
    return _scores(lambda index: jnp.dot(*pairs[index], preferred_element_type=wide), len(pairs) == 3)


def block_winners_xla(pairs: Pairs) -> jax.Array:
    positions = pairs[0][1].shape[1]

    def chunk_winners(parts: list[jax.Array]) -> jax.Array:
        scores = all_scores([(part, features) for part, (_, features) in zip(parts, pairs, strict=True)])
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
    """The scores of a tile stay in registers; only its winners reach memory."""
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    def kernel(*refs: Any) -> None:
        def product(index: int) -> jax.Array:
            coefficients, features = refs[2 * index : 2 * index + 2]

            def add(step: jax.Array, total: jax.Array) -> jax.Array:
                part = pallas.ds(step * TILE_RANK, TILE_RANK)
                return total + _dot_rows(features[:, part], coefficients[:, part])

            zeros = jnp.zeros((TILE_POSITIONS, BLOCK), jnp.float32)
            return jax.lax.fori_loop(0, coefficients.shape[1] // TILE_RANK, add, zeros)

        refs[-1][...] = _packed_maxima(_scores(product, len(pairs) == 3))

    blocks, positions = len(pairs[0][0]) // BLOCK, pairs[0][1].shape[1]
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
