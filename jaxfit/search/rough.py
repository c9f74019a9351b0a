"""A rough search of many templates at once, which only chooses the poses that are worth refining.

Bodies of similar size are seen at one resolution and through one ball, so the map's side of the search is
the same for all of them. With T the map and K_R the kernel of ops/scores.py turned by R,

    Σ kernel·T = Σ_u K_R(u) T(p + u)

is a matrix product, of positions p by points u and of points by rotations. Three things make it small.

- Both p and u lie on a body-centred cubic lattice, which samples a blurred map with a quarter of the voxels.
  In a small region, p takes every voxel: a slender body may not be recognised from the nearest lattice point.
- The four turns g of half_turns.py map that lattice onto itself. Write each u as g·v, with v in one quarter
  of the ball. Then the sum for h·R is

      Σ_v Σ_g K_R(h·g·v) T(p + g·v),

  a convolution over g. The Hadamard transform makes it four products of a quarter the length. So four
  rotations cost as much as one.
- The two sums under the mask, which give the map's local variance, use only a few smooth volumes.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import cores
from jaxfit.keeping import kept, kept_table
from jaxfit.maps.filtering import FilteredMap
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.packing import USUAL_VOXELS
from jaxfit.maps.target import Target
from jaxfit.maps.template import Template
from jaxfit.models.body import Body, Poses
from jaxfit.ops.arrays import EitherArray, pad_to, round_up, with_places
from jaxfit.ops.sampling import PackedVolume, rotate_cubes, take
from jaxfit.ops.scores import kernel_and_weights
from jaxfit.ops.so3 import uniform_rotations
from jaxfit.runtime import devices, sharding
from jaxfit.search.half_turns import SIGNS_XYZ, hadamard
from jaxfit.search.problem import BestRotations, ball_offsets
from jaxfit.settings import Settings

RESOLUTION_PER_RADIUS = 0.55  # of gyration; the ball then reaches the surface of a globule
FINEST_RESOLUTION = 8.0  # Å; it shows helices, and a finer lattice over a large map would cost too much
VOXELS_PER_RESOLUTION, BALL_VOXELS = 3, 7  # the ball then holds 339 points of the lattice
TEMPLATE_VOXELS_PER_RESOLUTION = 4  # a template is interpolated, so it needs a finer grid than the map
TEMPLATE_VOXELS_PER_VOXEL = TEMPLATE_VOXELS_PER_RESOLUTION / VOXELS_PER_RESOLUTION
OCTAVES = 10  # of resolutions above the map's; no map is wide enough for more
ROTATIONS = 2048  # about 18° apart, which moves a point at the radius of gyration by half a resolution
# The smooth volumes are the leading modes of a blur this wide. The modes come in sets of equal strength,
# and the rank ends a set: otherwise rounding would choose among them.
MASK_RANK, MASK_SIGMA = 20, BALL_VOXELS / 4
LEAST_VARIANCE = 0.1  # above the score's own floor, since an estimate of it can fall short
INSIDE, ENCLOSED = 0.3, 0.4  # levels of the envelope, and of it blurred: the centre of a ring is in solvent
FEW_POSITIONS = 8192  # so few cost little beside the refinement that follows, and none is left out
CPU_CHUNK, GPU_CHUNK = 64, 2048  # positions at a time; on a CPU, their scores stay in the cache
GPU_BATCH = 16  # templates
USUAL_POSITIONS = 16384  # smaller lattices are padded to this, and so share their program

_PRODUCTS = np.arange(4)[:, None] ^ np.arange(4)


class _Ball(NamedTuple):
    """Its points g·v, first by g. A point on an axis is listed more than once, and shares its volume."""

    offsets_zyx: EitherArray  # (3, points), in voxels
    volumes: EitherArray  # (points,)
    smooth: EitherArray  # (points, MASK_RANK), orthonormal under those volumes


class _MapSide(NamedTuple):
    flat_map: EitherArray
    flat_offsets: EitherArray  # (points,)
    flat_positions: EitherArray  # (chunks, positions), padded with repeats
    position_count: np.int32
    ball: _Ball
    rotations: EitherArray  # (n, 3, 3): the R, each of which stands for four


class Lattice(NamedTuple):
    """One map, made ready for all the bodies to which `resolution_for` gives one resolution."""

    filtered: FilteredMap
    positions_zyx: np.ndarray  # (3, positions), in the order of the grid
    on_devices: _MapSide


def resolutions(map_resolution: float) -> np.ndarray:
    """All that a search can have, in Å: whole quarter octaves above the map's, so that bodies share them."""
    return map_resolution * 2 ** (np.arange(4 * OCTAVES + 1) / 4)


def resolution_for(map_resolution: float, body: Body) -> float:
    wanted = max(RESOLUTION_PER_RADIUS * body.gyration_radius, FINEST_RESOLUTION)
    choices = resolutions(map_resolution)
    return float(choices[abs(np.log(choices / wanted)).argmin()])


def lattice_of(target: Target, resolution: float, settings: Settings) -> Lattice:
    """It is kept for as long as the map."""
    return kept(target, (resolution, settings.scorer), partial(_lattice, target, resolution, settings))


def _lattice(target: Target, resolution: float, settings: Settings) -> Lattice:
    cores.begin(_ball)
    filtered = target.filtered(resolution, resolution / VOXELS_PER_RESOLUTION, settings)
    positions_zyx = _positions(target, filtered)
    bordered = np.pad(filtered.density.values_zyx, BALL_VOXELS)
    strides = np.array(bordered.strides) // bordered.itemsize
    chunk = GPU_CHUNK if devices.on_gpu() else CPU_CHUNK
    count = positions_zyx.shape[1]
    shape = round_up(max(count, USUAL_POSITIONS), per_octave=1) // chunk, chunk
    voxels = round_up(max(bordered.size, USUAL_VOXELS), per_octave=1)
    side = _MapSide(
        flat_map=pad_to(bordered.astype(np.float32).ravel(), voxels),
        flat_offsets=(strides @ _ball().offsets_zyx).astype(np.int32),
        flat_positions=np.resize(strides @ (positions_zyx + BALL_VOXELS), shape).astype(np.int32),
        position_count=np.int32(count),
        ball=_ball(),
        rotations=_rotations()[0].astype(np.float32),
    )
    return Lattice(filtered, positions_zyx, devices.replicate(side))


def template_voxel(resolution: float) -> float:
    """The voxel size, in Å, of the templates that `template_cubes` takes."""
    return resolution / TEMPLATE_VOXELS_PER_RESOLUTION


def template_cubes(template: Template) -> np.ndarray:
    """The body's side, (2, z, y, x): its density and its mask, as far as the ball reaches."""
    return np.array(template.cubes(int(np.ceil(BALL_VOXELS * TEMPLATE_VOXELS_PER_VOXEL))), np.float32)


def best_poses(lattice: Lattice, cubes: np.ndarray, count: int) -> Poses:
    """For a stack of `template_cubes`, the best positions with their best rotations: (templates, count)."""
    packed, places = _search(lattice, cubes, min(count, lattice.positions_zyx.shape[1]))
    scores, turns = _unpacked(packed)
    return Poses(rotations()[turns], lattice.filtered.grid.to_xyz(lattice.positions_zyx.T[places]), scores)


def best_rotations(lattice: Lattice, cubes: np.ndarray) -> list[BestRotations]:
    """For each of a stack of `template_cubes`, the best of the `rotations` at every position."""
    parts = -(-jax.device_count() // len(cubes))  # of the positions, so that no device is idle
    (packed,) = _search(lattice, cubes, None, parts)
    whole = packed.reshape(len(cubes), parts, -1).max(1)
    return [_unpacked(own[: lattice.positions_zyx.shape[1]]) for own in whole]


def rotations() -> np.ndarray:
    return _rotations().reshape(-1, 3, 3)


def _search(lattice: Lattice, cubes: np.ndarray, count: int | None, parts: int = 1) -> list[np.ndarray]:
    chunks = -(-lattice.positions_zyx.shape[1] // lattice.on_devices.flat_positions.shape[1])
    edges = np.arange(parts + 1, dtype=np.int32) * chunks // parts
    items = cubes.repeat(parts, axis=0), np.tile(edges[:-1], len(cubes)), np.tile(edges[1:], len(cubes))
    batch_size = GPU_BATCH if devices.on_gpu() else 1
    return sharding.map_items(_search_batch, lattice.on_devices, items, batch_size=batch_size, count=count)


def _unpacked(packed: np.ndarray) -> BestRotations:
    return BestRotations(packed, packed.view(np.int32) % ROTATIONS)


def _on_lattice(index_zyx: np.ndarray) -> np.ndarray:
    """Of indices (3, n), those that are all even or all odd."""
    return index_zyx[:, (index_zyx % 2).sum(0) % 3 == 0]


def _positions(target: Target, filtered: FilteredMap) -> np.ndarray:
    blurred = resample(target.envelope, target.envelope.voxel_size, sigma=filtered.resolution)
    inside, enclosed = (regrid(one, filtered.density) for one in (target.envelope, blurred))
    index_zyx = np.array(np.nonzero((inside >= INSIDE) | (enclosed >= ENCLOSED * enclosed.max())))
    if index_zyx.shape[1] <= FEW_POSITIONS:
        return index_zyx
    return _on_lattice(index_zyx - index_zyx[:, :1]) + index_zyx[:, :1]  # so that there is at least one


@kept_table
def _ball() -> _Ball:
    images_zyx = SIGNS_XYZ[:, ::-1, None] * _on_lattice(ball_offsets(BALL_VOXELS))
    names = (2 * BALL_VOXELS + 1) ** np.arange(3) @ images_zyx  # (4, points): one number for each image
    quarter = names[0] == names.max(0)
    offsets_zyx = np.concatenate(images_zyx[..., quarter], axis=1)
    volumes = np.tile(1 / (names == names[0]).sum(0)[quarter], 4)
    blur = np.exp(-((offsets_zyx[:, :, None] - offsets_zyx[:, None]) ** 2).sum(0) / (2 * MASK_SIGMA**2))
    roots = np.sqrt(volumes)[:, None]
    smooth = np.linalg.eigh(roots * blur * roots.T).eigenvectors[:, -MASK_RANK:] / roots
    return _Ball(offsets_zyx.astype(np.int32), volumes.astype(np.float32), smooth.astype(np.float32))


@kept_table
def _rotations() -> np.ndarray:
    """The h·R, of shape (4, n, 3, 3). Of each such four, R is the one that turns by the least angle."""
    everywhere = uniform_rotations(ROTATIONS)
    traces = np.diagonal(everywhere, axis1=1, axis2=2) @ SIGNS_XYZ.T
    least = np.argsort(traces[:, 1:].max(1) - traces[:, 0])[: ROTATIONS // 4]
    return SIGNS_XYZ[:, None, :, None] * everywhere[least]


def _search_batch(side: _MapSide, items: tuple[jax.Array, ...], *, count: int | None) -> list[jax.Array]:
    """On one device: each template's scores at all positions; or its best `count`, and their positions."""
    cubes, firsts, ends = items
    packed = jax.vmap(partial(_search_one, side, firsts.min(), ends.max()))(cubes)
    return list(jax.lax.top_k(packed, count)) if count else [packed]


def _search_one(side: _MapSide, first: jax.Array, end: jax.Array, cubes: jax.Array) -> jax.Array:
    """In the chunks from `first` to before `end`; the other positions score −inf.

    An argmax is far slower than a maximum, so each score carries its rotation in its lowest bits.
    """
    offsets_zyx, volumes, smooth = map(jnp.asarray, side.ball)
    packed = [PackedVolume(jnp.pad(cube, 1).ravel(), np.array(cube.shape, np.int32) + 2) for cube in cubes]
    template, mask = rotate_cubes(packed, side.rotations, offsets_zyx * np.float32(TEMPLATE_VOXELS_PER_VOXEL))
    # The lattice may miss a thin mask altogether.
    kernel, weights = kernel_and_weights(template, mask + 1e-9, normalised=True, volumes=volumes)
    kernels = hadamard(jnp.split(kernel * volumes / 4, 4, axis=1))
    by_turn = weights.reshape(len(weights), 4, -1)[:, _PRODUCTS].swapaxes(0, 1).reshape(-1, len(volumes))
    smooth = smooth * volumes[:, None]
    weights = by_turn @ smooth  # (4 n, MASK_RANK)

    def scores_at(flat_positions: jax.Array) -> list[jax.Array]:
        """For each h, the scores (positions, n)."""
        patches = take(side.flat_map, flat_positions[:, None] + side.flat_offsets)
        folds = hadamard(jnp.split(patches, 4, axis=1))
        products = hadamard([fold @ part.T for fold, part in zip(folds, kernels, strict=True)])
        variances = (patches**2 @ smooth) @ weights.T - ((patches @ smooth) @ weights.T) ** 2
        spreads = jnp.split(jax.lax.rsqrt(jnp.maximum(variances, LEAST_VARIANCE)), 4, axis=1)
        return [product * spread for product, spread in zip(products, spreads, strict=True)]

    def add_chunk(chunk: jax.Array, best: jax.Array) -> jax.Array:
        turns = np.arange(ROTATIONS, dtype=np.int32).reshape(4, -1)
        images = map(with_places, scores_at(side.flat_positions[chunk]), turns, [ROTATIONS] * 4)
        return best.at[chunk].set(reduce(jnp.maximum, images).max(1))

    best = jax.lax.fori_loop(first, end, add_chunk, jnp.full(side.flat_positions.shape, -np.inf, np.float32))
    searched = jnp.arange(best.size) < side.position_count
    return jnp.where(searched, best.ravel(), -jnp.inf)
