"""The search for each position's best cluster as one Mosaic GPU kernel, for NVIDIA's Hopper cards.

In plain XLA, the products of all rotations go out to memory and are read back, which takes most of the time.
Here a block keeps the features of 64 positions in shared memory and streams the coefficients past them, for
one tile of 32 clusters after another. The products never leave its registers.

A block has two warpgroups of 128 threads, and each takes half of the tiles. One multiplies while the other
adds up its products or waits for coefficients.
"""

from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxfit.ops.scores import inverse_spread
from jaxfit.runtime import threads
from jaxfit.search.half_turns import hadamard

POSITIONS = 64  # of a block: the rows of one matrix instruction
TILE = 32  # clusters; with more, the sums of four families and their maxima would not fit the registers
RANK_MULTIPLE = 32  # the kernel lays rows out in pieces of 64 bytes
SHARED_BYTES = 224 << 10  # of a multiprocessor's 227 KB; the barriers need a little
LEAST_STAGES, MOST_STAGES = 2, 4  # tiles of coefficients that are on their way while one is multiplied
WARPGROUPS = 2  # a third would leave shared memory too few stages
HALF_BYTES = 2

Ref: TypeAlias = Any  # to memory or to a barrier; Mosaic GPU's own types for these are private


def suits(kernel: jax.Array, weights: jax.Array) -> bool:
    """Whether the kernel can run here, and a block's shared memory holds these coefficients' ranks."""
    has_room = kernel.dtype == jnp.float16 and _stages(kernel, weights, 1) >= LEAST_STAGES
    return has_room and on_hopper() and lowers()


def on_hopper() -> bool:
    return all(getattr(device, "compute_capability", None) == "9.0" for device in jax.local_devices())


@cache
def lowers() -> bool:
    """Whether this release of JAX lowers the kernel. Mosaic GPU is experimental, and may change with any."""
    half = partial(jax.ShapeDtypeStruct, dtype=jnp.float16)
    kernel, weights, features = half((4, 128, 8, 64)), half((4, 128, 64)), [half((4, 64, POSITIONS))] * 3
    try:
        with threads.importing:
            jax.jit(best_clusters).trace(kernel, weights, features).lower(lowering_platforms=("cuda",))
    except Exception:  # a changed interface may raise anything, and plain XLA gives the same result
        return False
    return True


def best_clusters(
    kernel: jax.Array, shared_weights: jax.Array, features: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Each position's best cluster and its score, as `products.best_rotations` defines them."""
    from jax.experimental.pallas import mosaic_gpu as gpu  # slow to import

    families, clusters, members, _ = kernel.shape
    position_count, warpgroups = features[0].shape[2], _warpgroups(kernel, shared_weights)
    stages = _stages(kernel, shared_weights, warpgroups)
    by_tile = families, clusters // TILE, TILE
    # Each is a list of matrices (rows, rank), in the order in which the blocks read them.
    kernels = _padded(kernel).reshape(*by_tile, members, -1).transpose(1, 3, 0, 2, 4)
    kernels = kernels.reshape(-1, families * TILE, kernels.shape[-1])
    weights = (
        _padded(shared_weights).reshape(*by_tile, -1).swapaxes(0, 1).reshape(by_tile[1], families * TILE, -1)
    )
    features = [
        jnp.pad(_padded(one.mT), ((0, 0), (0, -position_count % POSITIONS), (0, 0))) for one in features
    ]
    layout = gpu.TilingTransform((8, RANK_MULTIPLE)), gpu.SwizzleTransform(RANK_MULTIPLE * HALF_BYTES)
    shared = partial(gpu.SMEM, dtype=jnp.float16, transforms=layout)
    rows = features[0].shape[1]
    scores, tiles = gpu.kernel(
        partial(_block, members=members),
        out_type=[
            jax.ShapeDtypeStruct((warpgroups, rows, TILE), dtype) for dtype in (jnp.float32, jnp.int32)
        ],
        scratch_types=[
            shared((warpgroups * stages, *kernels.shape[1:])),
            shared((warpgroups, *weights.shape[1:])),
            [shared((families, POSITIONS, one.shape[2])) for one in features],
            gpu.Barrier(num_barriers=warpgroups * stages),
            gpu.Barrier(num_barriers=warpgroups),
            gpu.Barrier(num_arrivals=len(features)),
        ],
        grid=(rows // POSITIONS,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=gpu.CompilerParams(approx_math=True),
    )(kernels, weights, *features)
    scores, tiles = (jnp.concatenate(list(one[:, :position_count]), axis=1) for one in (scores, tiles))
    columns = scores.argmax(1)
    return tiles[jnp.arange(position_count), columns] * TILE + columns % TILE, scores.max(1)


def _padded(array: jax.Array) -> jax.Array:
    """With zeros at the end of its last axis, which is a rank."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % RANK_MULTIPLE)])


def _warpgroups(kernel: jax.Array, shared_weights: jax.Array) -> int:
    """Two, if shared memory has a stage for each."""
    return WARPGROUPS if _stages(kernel, shared_weights, WARPGROUPS) >= 1 else 1


def _stages(kernel: jax.Array, shared_weights: jax.Array, warpgroups: int) -> int:
    """Of each warpgroup."""
    kernel_row, weights_row = (
        HALF_BYTES * len(one) * RANK_MULTIPLE * -(-one.shape[-1] // RANK_MULTIPLE)
        for one in (kernel, shared_weights)
    )
    free = SHARED_BYTES - POSITIONS * (kernel_row + 2 * weights_row) - warpgroups * TILE * weights_row
    return min(free // (warpgroups * TILE * kernel_row), MOST_STAGES)


def _block(*references: Ref, members: int) -> None:
    """For its positions and each column of a tile, the best score in any tile, and that tile's number."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu as gpu

    all_kernels, all_weights, *all_features, best_scores, best_tiles = references[:-6]
    kernels, weights, features, kernels_came, weights_came, features_came = references[-6:]
    warpgroups, warpgroup, families = weights.shape[0], jax.lax.axis_index("warpgroup"), features[0].shape[0]
    stages, tile_count = kernels.shape[0] // warpgroups, all_weights.shape[0] // warpgroups
    first_step, steps = warpgroup * tile_count * members, tile_count * members
    own = pallas.ds(jax.lax.axis_index("block") * POSITIONS, POSITIONS)

    def fetch(step: int | jax.Array, stage: jax.Array) -> None:
        gpu.copy_gmem_to_smem(all_kernels.at[first_step + step], kernels.at[stage], kernels_came.at[stage])

    def sums(feature: Ref, coefficients: Ref) -> list[jax.Array]:
        """For each image, (positions, clusters)."""

        def multiply(*parts: Ref) -> list[jax.Array]:
            for family, part in enumerate(parts):
                of_family = coefficients.at[pallas.ds(family * TILE, TILE)]
                gpu.wgmma(part, feature.at[family], of_family.transpose((1, 0)))
            return [part[...] for part in parts]

        return hadamard(pallas.run_scoped(multiply, *[gpu.ACC((POSITIONS, TILE), jnp.float32)] * families))

    def filled(value: float | jax.Array, dtype: type) -> jax.Array:
        return gpu.layout_cast(jnp.full((POSITIONS, TILE), value, dtype), gpu.Layout.WGMMA)

    def add_member(step: jax.Array, maxima: list[jax.Array]) -> list[jax.Array]:
        stage = warpgroup * stages + jax.lax.rem(step, jnp.int32(stages))
        gpu.barrier_wait(kernels_came.at[stage])
        products = sums(features[0], kernels.at[stage])
        pallas.when(step + stages < steps)(lambda: fetch(step + stages, stage))
        return list(map(jnp.maximum, maxima, products))

    def add_tile(tile: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        number, own_weights = warpgroup * tile_count + tile, weights.at[warpgroup]
        gpu.copy_gmem_to_smem(all_weights.at[number], own_weights, weights_came.at[warpgroup])
        lowest = [filled(-jnp.inf, jnp.float32)] * families
        maxima = jax.lax.fori_loop(tile * members, (tile + 1) * members, add_member, lowest)
        gpu.barrier_wait(weights_came.at[warpgroup])
        spreads = map(inverse_spread, sums(features[1], own_weights), sums(features[2], own_weights))
        scores = reduce(jnp.maximum, map(jnp.multiply, maxima, spreads))
        return jnp.maximum(scores, best[0]), jnp.where(scores > best[0], filled(number, jnp.int32), best[1])

    @pallas.when(warpgroup == 0)
    def fetch_features() -> None:
        for everywhere, feature in zip(all_features, features, strict=True):
            gpu.copy_gmem_to_smem(everywhere.at[:, own], feature, features_came)

    for stage in range(stages):
        fetch(stage, warpgroup * stages + stage)
    gpu.barrier_wait(features_came)
    nothing = filled(-jnp.inf, jnp.float32), filled(0, jnp.int32)
    best_scores[warpgroup, own], best_tiles[warpgroup, own] = jax.lax.fori_loop(
        0, tile_count, add_tile, nothing
    )
