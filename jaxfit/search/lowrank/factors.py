"""The two sides of the low-rank engine's products: coefficients by rotation, and features by position."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.ops.sampling import take
from jaxfit.ops.sizes import pad_to
from jaxfit.parallel import devices
from jaxfit.search.lowrank import products
from jaxfit.search.lowrank.basis import (
    MIRRORS_ZYX,
    Basis,
    Turning,
    make_turning,
    octant_volumes,
    turned_coefficients,
)
from jaxfit.search.problem import Problem, ball_offsets


class Factors(NamedTuple):
    """Lists have one entry for the kernel's basis and, under NCC, one for the weights'."""

    flat_maps: list[jax.Array]  # the map, and its square unless that can be had by squaring
    flat_offsets: np.ndarray  # (8 mirror images, points of an octant)
    volumes: list[np.ndarray]  # (8 parities, volumes, points of an octant)
    rows: list[np.ndarray]  # where each of the basis's volumes is among those
    coefficients: list[jax.Array]  # (rotations, rank)


def make_factors(problem: Problem, bases: list[Basis], rotations: np.ndarray, dtype: str) -> Factors:
    filtered = problem.filtered
    offsets_zyx = ball_offsets(problem.radius, step=filtered.oversampling, octant=True)
    points = devices.padded_size(offsets_zyx.shape[1], on_gpu_at_least=2048, multiple=8)
    volumes, rows, turnings = [], [], []
    # On a GPU a search of few rotations is over in milliseconds: all such share one program.
    floors = (768, 128) if len(rotations) <= 8192 else (64, 64)
    for basis, smallest in zip(bases, floors, strict=False):
        rank = devices.padded_size(
            basis.rank, on_gpu_at_least=smallest, multiple=products.TILE_RANK if devices.on_gpu() else 32
        )
        parities = basis.parities
        usual = min(rank // 4, rank // 8 + 96) if devices.on_gpu() else rank // 8 + 8
        depth = max(usual, devices.padded_size(int(np.bincount(parities).max()), on_gpu_at_least=16))
        row = np.empty(basis.rank, np.int32)
        for parity in range(8):
            row[parities == parity] = parity * depth + np.arange((parities == parity).sum())
        table = np.zeros((8 * depth, points), filtered.density.values_zyx.dtype)
        for run, values in octant_volumes(basis, problem):
            table[row[run], : offsets_zyx.shape[1]] = values
        volumes.append(table.reshape(8, depth, points))
        rows.append(pad_to(row, rank))
        turnings.append(make_turning(basis, rank))

    padded = np.empty(
        (devices.padded_size(len(rotations), on_gpu_at_least=8192, multiple=products.CHUNK), 3, 3), np.float32
    )
    padded[: len(rotations)], padded[len(rotations) :] = rotations, rotations[-1]
    return Factors(
        problem.flat_maps(thinned=filtered.oversampling > 1)[: len(bases)],
        pad_to(problem.flat_offsets(MIRRORS_ZYX[:, :, None] * offsets_zyx[:, None]), points, axis=1),
        volumes,
        rows,
        devices.jitted(_coefficients, dtype=dtype)(turnings, padded),
    )


def _coefficients(turnings: list[Turning], rotations: jax.Array, *, dtype: str) -> list[jax.Array]:
    def of_part(part: jax.Array) -> list[jax.Array]:
        return [turned_coefficients(turning, part).astype(dtype) for turning in turnings]

    # In parts, to bound the memory that the intermediates take.
    return [
        found.reshape(len(rotations), -1) for found in jax.lax.map(of_part, rotations.reshape(8, -1, 3, 3))
    ]


def pairs_at(factors: Factors, flat_positions: jax.Array) -> products.Pairs:
    """The coefficients of each sum, with its basis correlated with the map at the positions."""
    patches = [
        [take(flat, mirror[:, None] + flat_positions) for mirror in factors.flat_offsets]
        for flat in factors.flat_maps
    ]

    def pair(basis: int, folded: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = (factors.volumes[basis] @ folded).reshape(-1, len(flat_positions))[factors.rows[basis]]
        return factors.coefficients[basis], features.astype(factors.coefficients[basis].dtype)

    folded = _split_by_parity(patches[0])
    if len(factors.volumes) == 1:
        return [pair(0, folded)]
    squares = patches[1] if len(patches) > 1 else [patch**2 for patch in patches[0]]
    return [pair(0, folded), pair(1, folded), pair(1, _split_by_parity(squares))]


def _split_by_parity(mirrored: list[jax.Array]) -> jax.Array:
    """Sums and differences of the mirror images. A basis volume meets only one: an eighth of the work."""
    for bit in (4, 2, 1):
        mirrored = [
            mirrored[i ^ bit] - mirrored[i] if i & bit else mirrored[i] + mirrored[i ^ bit] for i in range(8)
        ]
    return jnp.stack(mirrored)
