"""The search of one tile of a tomogram, as one compiled program. docs/tomograms.md explains it.

1. Whiten the tile, and measure its variance in a ball round each voxel.
2. Estimate each voxel's best score as the low-rank engine does: correlate a few volumes with the tile, and
   multiply those features by the coefficients of each of a coarse set of rotations.
3. At the best peaks of the estimates, score every rotation exactly, for the particle and its mirror image.
4. Refine each peak's best pose off the grid, at the tomogram's own voxels.

Scores are those of maps/band.py. On the grid they are divided by the local standard deviation, where that is
above the usual, which makes them an NCC but for a constant. For the refined ones, see `_judged`.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.maps.band import Band, as_kernel, ball, leftover, patch_terms, score_of, shifted, template_terms
from jaxfit.ops.arrays import EitherArray, XpArray, computed_once, round_down_to_power_of_two
from jaxfit.ops.filters import blur, transform_axes
from jaxfit.ops.sampling import box_offsets
from jaxfit.ops.so3 import uniform_rotations
from jaxfit.ops.spectra import frequencies
from jaxfit.refine.moves import RigidPoses, about_centres
from jaxfit.refine.optimise import minimise, peak_ascent
from jaxfit.runtime import devices
from jaxfit.search.loop import best_over_batches
from jaxfit.search.lowrank import products
from jaxfit.search.lowrank.basis import leading_components
from jaxfit.search.tiles import Tiling

RANK = 96  # of the estimates; with 64, a few faint particles in a hundred make no peak
NEIGHBOURS = 3  # of the 27 voxels about a peak, those with the best estimates are scored exactly
REFINEMENT_STEPS = 10
REFINED_SHARE = 2  # one peak in so many, by their exact scores
MIRRORED_SHARE = 4  # and one in so many of those
AVERAGED_ROTATIONS = 64  # for the shape of the score's peak, and of the template's spectrum
SMALL_STEP = 0.005  # in radians or voxels; even the rim then moves by under a tenth of a voxel
LEAST_CURVATURE = 0.02  # of the greatest, so that a round particle is not spun
MOST_PENALTY = 2.0  # see `_judged`
LOUD, LOUDNESS_SIGMA = 2.5, 2.0  # a ratio of powers that noise never reaches over so many voxels
_AROUND_ZYX = box_offsets((3, 3, 3)).T.astype(np.int32)


class AtOnce(NamedTuple):
    """How many of each a device takes at a time: enough to fill a GPU, or what stays in a CPU's cache."""

    volumes: int
    voxels: int
    patches: int
    rotations: int
    poses: int


GPU_AT_ONCE, CPU_AT_ONCE = AtOnce(8, 2**17, 4096, 8192, 2048), AtOnce(1, 256, 16, 256, 4)


class Matching(NamedTuple):
    """All that a device needs to search any tile of one tomogram."""

    whitening: EitherArray  # for the `rfftn` of a tile. Its sign makes the particles bright.
    usual_variance: XpArray  # of a whitened tile
    band: Band  # on the search grid
    fine_band: Band  # on the tomogram's
    volumes: EitherArray  # (rank, box, box, box)
    coefficients: products.Coefficients
    rotations: EitherArray  # (batches, rotations, 3, 3)
    step_basis: EitherArray  # (6, 6), as in `RigidPoses`
    shares: XpArray  # (terms of the fine band,), as `leftover` takes them


class Peaks(NamedTuple):
    """A row for each peak. A tile gives a fixed number; those that it lacks have the score −inf."""

    scores: XpArray  # after refinement
    rotations: XpArray  # (peaks, 3, 3), of the body's frame
    positions_zyx: XpArray  # (peaks, 3), in the tomogram's voxels
    mirrored_scores: XpArray  # likewise for the mirror image, or −inf where that was not refined
    # For the score map: each peak's own voxels on the search grid, and a further one of a strong peak's.
    grid_voxels_zyx: XpArray  # (peaks, NEIGHBOURS + 1, 3)
    grid_scores: XpArray  # (peaks, NEIGHBOURS + 1): the best of all rotations there


def at_once() -> AtOnce:
    return GPU_AT_ONCE if devices.on_gpu() else CPU_AT_ONCE


def in_batches(rotations: np.ndarray) -> np.ndarray:
    """`Matching.rotations`. The last batch is filled up with the first rotations."""
    batches = math.ceil(len(rotations) / at_once().rotations)
    size = 8 * math.ceil(len(rotations) / batches / 8)  # a GPU's products need multiples of 8
    return np.resize(rotations, (batches, size, 3, 3)).astype(np.float32)


def low_rank_factors(band: Band, rotations: np.ndarray, box: int) -> tuple[jax.Array, products.Coefficients]:
    """Volumes that nearly span the templates in a coarse set of rotations, and each one's coefficients."""
    templates, overlaps = devices.jitted(_templates_and_overlaps)(band, rotations.astype(np.float32))
    mixtures, coefficients = leading_components(np.asarray(overlaps), RANK)
    # What is left of each template is scaled to length 1 again, so that noise scores alike in all.
    coefficients /= np.linalg.norm(coefficients, axis=1, keepdims=True)
    kernel = coefficients.astype(np.float16 if devices.on_gpu() else np.float32)[None, :, None]
    volumes = devices.jitted(_volumes, box=box)(band, mixtures, templates)
    return volumes, products.Coefficients(jax.device_put(kernel), None)


def _templates_and_overlaps(band: Band, rotations: jax.Array) -> tuple[jax.Array, jax.Array]:
    templates = jax.vmap(partial(template_terms, band))(rotations)
    return templates, templates.real @ templates.real.T + templates.imag @ templates.imag.T


def _volumes(band: Band, mixtures: jax.Array, templates: jax.Array, *, box: int) -> jax.Array:
    mixed = jax.lax.complex(mixtures.T @ templates.real, mixtures.T @ templates.imag)
    return jax.vmap(partial(as_kernel, band, box=box))(mixed)


def step_basis_and_shares(band: Band, box: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of `Matching`, as means over rotations. In that basis the score's peak is round."""
    drawn = uniform_rotations(AVERAGED_ROTATIONS).astype(np.float32)
    curvature, shares = jax.device_get(devices.jitted(_curvature_and_shares, box=box)(band, drawn))
    of_shifts = np.trace(curvature[3:, 3:]) / 3
    floor = LEAST_CURVATURE * of_shifts * np.repeat([(box / 4) ** 2, 1], 3)  # box / 4 is a typical lever
    return np.linalg.inv(np.linalg.cholesky(curvature + np.diag(floor))).T.astype(np.float32), shares


def _curvature_and_shares(band: Band, rotations: jax.Array, *, box: int) -> tuple[jax.Array, jax.Array]:
    """The former is JᵀJ, where J is the template's derivative by a turn and a shift."""
    poses = about_centres(rotations, jnp.zeros_like(rotations[:, 0]), jnp.eye(6, dtype=rotations.dtype))

    def templates(step: jax.Array) -> jax.Array:
        return _posed(band, poses.moved(poses.no_step() + step), box).ravel()

    steps = SMALL_STEP * jnp.eye(6, dtype=rotations.dtype)
    slopes = (jax.vmap(templates)(steps) - jax.vmap(templates)(-steps)) / (2 * SMALL_STEP)
    shares = (abs(_posed(band, poses, box)) ** 2).mean(0)
    return score_of(slopes[:, None], slopes) / len(rotations), shares


def _posed(band: Band, poses: RigidPoses, box: int) -> jax.Array:
    def of_pose(rotation: jax.Array, shift_xyz: jax.Array) -> jax.Array:
        return shifted(band, template_terms(band, rotation), shift_xyz, box)

    return jax.vmap(of_pose)(poses.rotations, poses.centres_xyz)


# The rest is the program of a tile.


def search_tile(matching: Matching, batch: tuple[jax.Array, ...], *, tiling: tuple, count: int) -> Peaks:
    """For a batch of one: the tile, which voxels of its core may hold a particle, and the core's corner."""
    (tile_zyx,), (allowed_zyx,), (corner_zyx,), tiling = *batch, Tiling(*tiling)
    fine_zyx, whitened_zyx, variances_zyx = whiten(matching, tile_zyx, tiling)
    scales_zyx = jax.lax.rsqrt(jnp.maximum(variances_zyx, 1))
    estimates_zyx = jnp.where(allowed_zyx, _estimates(matching, whitened_zyx, tiling) * scales_zyx, -jnp.inf)
    around_zyx, heights = _around_peaks(estimates_zyx, count)
    voxels_zyx, are_real = around_zyx[:, :NEIGHBOURS], jnp.isfinite(heights[:, :NEIGHBOURS])

    # The score map also gets the best of the other voxels, so that it shows the very top of each strong peak.
    heights, others = jax.lax.top_k(heights[:, NEIGHBOURS:].ravel(), count // REFINED_SHARE)
    top_zyx = around_zyx[:, NEIGHBOURS:].reshape(-1, 3)[others]
    scored_zyx = jnp.concatenate([top_zyx, voxels_zyx.reshape(-1, 3)])
    scores, rotations = _exact(
        matching, _patches(matching.band, whitened_zyx, scored_zyx + tiling.halo, tiling.box)
    )
    scores *= scales_zyx[tuple(scored_zyx.T)]
    top_scores = jnp.where(jnp.isfinite(heights), scores[0, : len(top_zyx)], -jnp.inf)
    scores = jnp.where(are_real, scores[:, len(top_zyx) :].reshape(2, count, NEIGHBOURS), -jnp.inf)
    rotations = rotations[:, len(top_zyx) :].reshape(2, count, NEIGHBOURS, 3, 3)

    # The best by either hand are refined, and the very best of those as mirror images too.
    kept = jax.lax.top_k(scores.max((0, 2)), count // REFINED_SHARE)[1]
    rows = jnp.concatenate([kept, kept[: len(kept) // MIRRORED_SHARE]])
    hands = (np.arange(len(rows)) >= len(kept)).astype(np.int32)
    neighbours = scores[hands, rows].argmax(1)
    starts_zyx = (voxels_zyx[rows, neighbours] + tiling.halo).astype(tile_zyx.dtype) / tiling.shrinking
    refined, rotations, positions_zyx = _refined(
        matching, fine_zyx, rotations[hands, rows, neighbours], starts_zyx, hands, tiling
    )
    given, mirrored = jnp.split(jnp.where(are_real[rows, neighbours], refined, -jnp.inf), [len(kept)])
    return Peaks(
        scores=given,
        rotations=rotations[: len(kept)],
        positions_zyx=positions_zyx[: len(kept)] + (corner_zyx - tiling.halo) / tiling.shrinking,
        mirrored_scores=jnp.pad(mirrored, (0, len(kept) - len(mirrored)), constant_values=-jnp.inf),
        grid_voxels_zyx=jnp.concatenate([voxels_zyx[kept], top_zyx[:, None]], axis=1) + corner_zyx,
        grid_scores=jnp.concatenate([scores[0, kept], top_scores[:, None]], axis=1),
    )


def whiten(matching: Matching, tile_zyx: jax.Array, tiling: Tiling) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The whitened tile on the tomogram's grid and on the search grid; and its core's relative variance."""
    terms = jnp.fft.rfftn(tile_zyx - tile_zyx.mean(), norm="ortho") * matching.whitening
    fine_zyx = jnp.fft.irfftn(terms, tile_zyx.shape, norm="ortho")
    kept_z, kept_y = (np.fft.fftfreq(side, 1 / side).round().astype(int) for side in tiling.shape_zyx[:2])
    in_sphere = frequencies(jnp, tiling.shape_zyx) < 0.5
    cropped = terms[kept_z][:, kept_y, : tiling.shape_zyx[2] // 2 + 1] * in_sphere
    whitened_zyx = jnp.fft.irfftn(cropped, tiling.shape_zyx, norm="ortho")

    weights = ball(tiling.box) ** 2
    ball_zyx = computed_once(jnp.asarray(weights / weights.sum()))  # or the compiler itself transforms it
    squares = _correlated(jnp.fft.rfftn(whitened_zyx**2), ball_zyx, tiling)
    return fine_zyx, whitened_zyx, squares / matching.usual_variance


def _correlated(terms: jax.Array, kernel_zyx: jax.Array, tiling: Tiling) -> jax.Array:
    """With the kernel's middle on each voxel of the core. `terms` are the tile's `rfftn`.

    The kernel is transformed by matrix products, which unlike an FFT need not read its padding.
    """
    offsets = np.arange(tiling.box) - tiling.box // 2
    waves = [
        jnp.asarray(np.exp(2j * np.pi * np.outer(np.arange(count), offsets) / side), terms.dtype)
        for count, side in zip(terms.shape, tiling.shape_zyx, strict=True)
    ]
    sums = jnp.fft.irfftn(terms * transform_axes(kernel_zyx.astype(terms.dtype), waves), tiling.shape_zyx)
    return sums[(slice(tiling.halo, -tiling.halo),) * 3]


def _estimates(matching: Matching, whitened_zyx: jax.Array, tiling: Tiling) -> jax.Array:
    terms, coefficients = jnp.fft.rfftn(whitened_zyx), matching.coefficients
    voxel_count = math.prod(tiling.core_zyx)
    size = min(at_once().voxels, round_down_to_power_of_two(voxel_count))

    def features_of(volume_zyx: jax.Array) -> jax.Array:
        sums = _correlated(terms, volume_zyx, tiling).astype(coefficients.kernel.dtype)
        return jnp.pad(sums.ravel(), (0, -voxel_count % size))

    features = jax.lax.map(features_of, matching.volumes, batch_size=at_once().volumes)

    def best_of_batch(first: jax.Array) -> jax.Array:
        own = products.Features(jax.lax.dynamic_slice_in_dim(features, first, size, axis=1)[None])
        return products.best_rotations(coefficients, None, own, way=products.way_for(coefficients))[1]

    estimates = jax.lax.map(best_of_batch, jnp.arange(0, voxel_count, size))
    return estimates.ravel()[:voxel_count].reshape(tiling.core_zyx).astype(whitened_zyx.dtype)


def _around_peaks(estimates_zyx: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The voxels (peaks, 27, 3) about the best peaks, best first; and their estimates, −inf for padding."""
    bordered = jnp.pad(estimates_zyx, 1, constant_values=-jnp.inf)
    highest_zyx = jax.lax.reduce_window(bordered, -np.inf, jax.lax.max, (3, 3, 3), (1, 1, 1), "VALID")
    heights, peaks = jax.lax.top_k(
        jnp.where(estimates_zyx < highest_zyx, -jnp.inf, estimates_zyx).ravel(), count
    )
    around_zyx = jnp.stack(jnp.unravel_index(peaks, estimates_zyx.shape), axis=1)[:, None] + _AROUND_ZYX
    estimates = jnp.where(
        jnp.isfinite(heights[:, None]), bordered[tuple(jnp.moveaxis(around_zyx + 1, -1, 0))], -jnp.inf
    )
    estimates, order = jax.lax.top_k(estimates, len(_AROUND_ZYX))
    return jnp.take_along_axis(around_zyx, order[..., None], axis=1), estimates


def _patches(band: Band, values_zyx: jax.Array, centres_zyx: jax.Array, box: int) -> jax.Array:
    """`patch_terms` (centres, terms) round some voxels of a tile."""

    def of_centre(centre_zyx: jax.Array) -> jax.Array:
        return patch_terms(band, _box_at(values_zyx, centre_zyx, box))

    return jax.lax.map(of_centre, centres_zyx, batch_size=_even_batch(len(centres_zyx), at_once().patches))


def _exact(matching: Matching, patches: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The best scores (2, patches) of the particle and of its mirror image, and the rotations that give them.

    Inversion through the centre is a mirror, and only negates the imaginary part. So one pair of products
    serves both hands. A GPU takes them in half precision, so the winners are then scored again.
    """
    band, rotations = matching.band, matching.rotations
    templates, dtype = jax.vmap(partial(template_terms, band)), matching.coefficients.kernel.dtype

    def parts(terms: jax.Array) -> list[jax.Array]:
        return [terms.real.astype(dtype), terms.imag.astype(dtype)]

    of_patches = parts(patches.T)

    def score_batch(batch: jax.Array) -> jax.Array:
        even, odd = map(jnp.matmul, parts(templates(batch)), of_patches)
        return jnp.concatenate([even + odd, even - odd], axis=1)

    indices = jnp.arange(math.prod(rotations.shape[:2]), dtype=np.int32).reshape(rotations.shape[:2])
    winners = best_over_batches(score_batch, jnp.asarray(rotations), indices)[1].reshape(2, -1)
    given, mirrored = best = rotations.reshape(-1, 3, 3)[winners]
    return jnp.stack(
        [score_of(templates(given), patches), score_of(templates(mirrored), patches.conj())]
    ), best


def _refined(
    matching: Matching,
    fine_zyx: jax.Array,
    rotations: jax.Array,
    starts_zyx: jax.Array,
    hands: np.ndarray,
    tiling: Tiling,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The scores, rotations and positions in the tile, after `minimise`. A hand of 1 is the mirror image."""
    band, box, centres_zyx = matching.fine_band, tiling.fine_box, jnp.rint(starts_zyx)

    def refine(batch: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        centres_zyx, signs, rotations, shifts_xyz = batch
        boxes = jax.vmap(partial(_box_at, fine_zyx, box=box))(centres_zyx)
        patches = jax.vmap(partial(patch_terms, band))(boxes)

        def templates(poses: RigidPoses) -> jax.Array:
            terms = _posed(band, poses, box)
            return jax.lax.complex(terms.real, signs * terms.imag)  # a mirror image, with its shift

        start = about_centres(rotations, signs * shifts_xyz, matching.step_basis)
        misfits = [lambda poses: -score_of(templates(poses), patches)]
        best, _ = minimise(misfits, start, optimiser=peak_ascent(), steps=REFINEMENT_STEPS, independent=True)
        scores = jax.vmap(partial(_judged, matching))(templates(best), patches, boxes)
        return scores, best.rotations, signs * best.centres_xyz

    size, signs = _even_batch(len(hands), at_once().poses), (1 - 2 * hands[:, None]).astype(starts_zyx.dtype)
    starts = centres_zyx.astype(np.int32), signs, rotations, (starts_zyx - centres_zyx)[:, ::-1]
    found = jax.lax.map(refine, tuple(one.reshape(-1, size, *one.shape[1:]) for one in starts))
    scores, rotations, shifts_xyz = (one.reshape(-1, *one.shape[2:]) for one in found)
    return scores, rotations, centres_zyx + shifts_xyz[:, ::-1]


def _judged(matching: Matching, template: jax.Array, patch: jax.Array, box_zyx: jax.Array) -> jax.Array:
    """The score, divided twice by the root of its `leftover`, if that is above 1.

    The first time puts it in units of the local noise. That still leaves a gold bead level with a faint
    particle. The second is a penalty for what the template does not explain. It has a limit, so that a
    clearer tomogram never gives an imperfect template a lower score.

    A particle should not pay for a bead beside it. So it is also judged without the voxels that are far
    louder than both the noise and itself, and gets the better of the two scores.
    """
    band, box = matching.fine_band, len(box_zyx)
    fitted_zyx = score_of(template, patch) * as_kernel(band, template, box)
    own_power, other_power = (blur(one**2, LOUDNESS_SIGMA) for one in (fitted_zyx, box_zyx - fitted_zyx))
    is_quiet = other_power < LOUD * jnp.maximum(matching.usual_variance, own_power.max())
    patches = jnp.stack([patch, patch_terms(band, box_zyx * is_quiet)])
    spreads = jnp.sqrt(jnp.maximum(leftover(patches, template, matching.shares, box), 1))
    return (score_of(template, patches) / (spreads * jnp.minimum(spreads, MOST_PENALTY))).max()


def _box_at(values_zyx: jax.Array, centre_zyx: jax.Array, box: int) -> jax.Array:
    return jax.lax.dynamic_slice(values_zyx, centre_zyx - box // 2, (box,) * 3)


def _even_batch(count: int, most: int) -> int:
    """The largest that leaves no remainder, for which the loop's body would be compiled again."""
    return next(size for size in range(min(count, most), 0, -1) if count % size == 0)
