"""A particle as a whitened tomogram shows it, and its score against a patch of that tomogram.

The wedge and the CTF do not turn with the particle. In Fourier space they are mere factors, and a shift is a
phase. So both sides are held as their terms at the *band*: those frequencies k of a small box that the tilts
sampled, one of each opposite pair. For the rotation R and the shift t,

    template(k) = F(k) ρ̂(Rᵀk) exp(−2πi k·t), scaled to length 1,
    score = Re Σ conj(template(k)) patch(k).

ρ̂ is the particle's transform, and F = H / √P is what imaging and whitening make of it. In noise alone, the
score of one pose has the standard deviation 1. Lengths are in the box's voxels.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import ops
from jaxfit.cores import one_blas_thread
from jaxfit.keeping import kept
from jaxfit.maps.tomogram import Noise, frequency_grid
from jaxfit.models.body import Body
from jaxfit.ops.arrays import EitherArray, computed_once, pad_to, round_up
from jaxfit.ops.sampling import PackedVolume, pack_volume, rotate_packed, sample

TAIL_VOXELS = 2  # round the particle, for the fringes of the CTF and of whitening
OVERSAMPLING = 3  # of ρ̂, so that trilinear interpolation errs by under a per cent


class Band(NamedTuple):
    """The terms are padded to one of a few counts, with gains of zero."""

    transform: PackedVolume  # ρ̂, with its origin in the middle
    steps_zyx: EitherArray  # (3, terms): each k, in cycles per box
    places: EitherArray  # (terms,): where it lies in the box's flat `rfftn`
    gains: EitherArray  # (terms,): F


def make_band(body: Body, noise: Noise, box: int, voxel_size: float, coarseness: float = 1.0) -> Band:
    """For a box of so many voxels of `voxel_size` Å, each `coarseness` times as wide as the tomogram's."""
    cycles_zyx = frequency_grid(np, (box,) * 3).reshape(3, -1)
    is_upper = np.array([1, box, box**2]) @ cycles_zyx > 0
    places = np.flatnonzero(is_upper & ((cycles_zyx**2).sum(0) < 0.25) & noise.imaging.is_sampled(cycles_zyx))
    cycles_zyx = cycles_zyx[:, places]
    gains = noise.gains(cycles_zyx / coarseness, voxel_size / coarseness)
    count = round_up(len(places), per_octave=8)
    return Band(
        kept(body, ("transform", box, voxel_size), lambda: _transform(body, box, voxel_size)),
        pad_to(np.rint(cycles_zyx * box).astype(np.float32), count, axis=1),
        pad_to(places.astype(np.int32), count),
        pad_to((gains / abs(gains).max()).astype(np.float32), count),
    )


@one_blas_thread()
def _transform(body: Body, box: int, voxel_size: float) -> PackedVolume:
    """ρ̂ out to Nyquist's limit, from the body's density on half voxels, as a product along each axis."""
    positions = np.arange(-box, box + 1) / 2
    shares = body.masses / body.masses.sum()
    corner_xyz = (positions[0],) * 3
    density = ops.density(
        body.points_xyz / voxel_size, shares, 0, (len(positions),) * 3, 0.5, corner_xyz, xp=np
    )
    reach = OVERSAMPLING * box // 2
    cycles = np.arange(-reach, reach + 1) / (OVERSAMPLING * box)
    # Interpolation between the terms will dim the rim of the box by this much.
    dimming = np.sinc(positions / (OVERSAMPLING * box)) ** 2
    waves = (np.exp(-2j * np.pi * np.outer(positions, cycles)) / dimming[:, None]).astype(np.complex64)
    terms = density.astype(np.complex64)
    for _ in range(3):
        terms = np.tensordot(terms, waves, (0, 0))
    return pack_volume(terms, at_least=0)


def template_terms(band: Band, rotation: jax.Array) -> jax.Array:
    """The turned template. The real parts of its terms are even in space, and the imaginary parts odd."""

    def read(transform: PackedVolume, index_zyx: jax.Array) -> jax.Array:
        return computed_once(sample(transform, computed_once(index_zyx)))  # three times as fast on a CPU

    terms = jnp.asarray(band.gains) * rotate_packed(
        band.transform, rotation, OVERSAMPLING * jnp.asarray(band.steps_zyx), sampler=read
    )
    return terms * jax.lax.rsqrt(score_of(terms, terms))


def patch_terms(band: Band, patch_zyx: jax.Array) -> jax.Array:
    """The terms of a box of the whitened tomogram, within the `ball` about its voxel `shape // 2`."""
    signs = 1 - 2 * (band.steps_zyx.sum(0) % 2)  # they move the origin from the corner to that voxel
    terms = jnp.fft.rfftn(patch_zyx * ball(len(patch_zyx))).ravel()[band.places]
    return terms * (signs * (band.gains != 0) * (2 / patch_zyx.size) ** 0.5)


def ball(box: int) -> np.ndarray:
    """1 wherever the particle may reach, and fading to 0 at the box's faces."""
    distances = np.linalg.norm(np.indices((box,) * 3) - box // 2, axis=0)
    return np.clip((box / 2 + 0.5 - distances) / (TAIL_VOXELS + 1), 0, 1).astype(np.float32)


def score_of(templates: jax.Array, patches: jax.Array) -> jax.Array:
    """Over the last axis."""
    return (templates.conj() * patches).real.sum(-1)


def leftover(patches: jax.Array, templates: jax.Array, shares: jax.Array, box: int) -> jax.Array:
    """The power that each patch has without its particle, as a multiple of that of noise.

    Each term counts by its share of an average template's power. So this is the mean square score of a wrong
    pose there. Gold and membranes have their power in just those terms, and show far more in this than in the
    plain variance.
    """
    residues = patches - score_of(templates, patches)[..., None] * templates
    return score_of(residues, shares * residues) / (2 * (ball(box) ** 2).mean())


def shifted(band: Band, terms: jax.Array, shift_xyz: jax.Array, box: int) -> jax.Array:
    """The terms of the same volume, moved by so many voxels."""
    phases = (2 * np.pi / box) * (band.steps_zyx * shift_xyz[::-1, None]).sum(0)
    return terms * computed_once(jax.lax.complex(jnp.cos(phases), -jnp.sin(phases)))


def as_kernel(band: Band, terms: jax.Array, box: int) -> jax.Array:
    """The box whose sum of products with any patch is the score of these terms with the patch's."""
    empty = jnp.zeros((box,) * 3, terms.real.dtype)
    transposed = jax.linear_transpose(lambda patch: score_of(terms, patch_terms(band, patch)), empty)
    return transposed(jnp.ones((), empty.dtype))[0]
