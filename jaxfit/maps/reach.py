"""Where a body's centre could be.

That is not the envelope itself, since the centre of a ring lies in solvent. It is where the body, averaged
over all rotations, overlaps the envelope nearly as well as it does itself.
"""

import math
from functools import cache

import numpy as np

from jaxfit.maps import twins
from jaxfit.maps.boxes import bounding_box, cut_box
from jaxfit.maps.filters import regrid, regridding_matrices, resample
from jaxfit.maps.of_body import share_within
from jaxfit.maps.simulation import point_density
from jaxfit.models.body import Body
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import transform_axes
from jaxfit.ops.sizes import fft_size
from jaxfit.parallel import blas, cores

REACH_SHARE = 0.7  # of the overlap that a body has with its own envelope
SPINS = 16  # directions into which each of the body's landmarks is turned


def reach_of(body: Body, envelope: DensityMap) -> DensityMap:
    """At least 1 wherever the body's centre could be, over the envelope's box and one voxel beyond."""
    voxel_size = max(envelope.voxel_size, body.gyration_radius / 4)
    coarse = resample(envelope, voxel_size)
    radii = np.linalg.norm(body.landmarks_xyz, axis=1)
    spun_xyz = (_directions(len(radii)) * radii[:, None]).reshape(-1, 3)

    half = int(radii.max() / voxel_size) + 2
    grid = DensityMap(np.empty((2 * half + 1,) * 3), voxel_size, (-half * voxel_size,) * 3)
    spun = point_density(spun_xyz, np.ones(len(spun_xyz)), 0.0, like=grid).values_zyx
    first, last = bounding_box(coarse.values_zyx != 0)
    overlap = _convolved(coarse.values_zyx[tuple(map(slice, first, last + 1))], spun / spun.sum())
    overlap = cut_box(overlap, half - 1 - first, tuple(np.add(coarse.values_zyx.shape, 2)))
    needed = REACH_SHARE * min(float(share_within(body, spun_xyz)), overlap.max())
    return DensityMap(overlap / needed, voxel_size, tuple(np.subtract(coarse.origin_xyz, voxel_size)))


def within_reach(reach: DensityMap, like: DensityMap) -> np.ndarray:
    """Where `regrid(reach, like)` is at least 1; or, if it is nowhere, where it is highest."""
    allowed = np.zeros(like.values_zyx.shape, bool)
    # Only a voxel beside a value of 1 or more can be interpolated to as much.
    matrices, (first, last) = regridding_matrices(reach, like), bounding_box(reach.values_zyx >= 1)
    near = [np.flatnonzero(one[:, a : b + 1].any(1)) for one, a, b in zip(matrices, first, last, strict=True)]
    if all(map(len, near)):
        box = tuple(slice(rows[0], rows[-1] + 1) for rows in near)
        read = tuple(map(slice, np.maximum(first - 1, 0), last + 2))
        along_z, *others = (
            one[a, b].astype(np.float32) for one, a, b in zip(matrices, box, read, strict=True)
        )
        values, part = np.ascontiguousarray(reach.values_zyx[read]), allowed[box]

        def mark(slab: slice) -> None:
            np.greater_equal(transform_axes(values, [along_z[slab], *others]), 1, out=part[slab])

        with blas.one_thread():
            cores.for_slabs(mark, len(part), part[0].size)
    if allowed.any():
        return allowed
    values = regrid(reach, like)
    return values >= values.max()


@cache
def _directions(count: int) -> np.ndarray:
    directions = np.random.default_rng(0).normal(size=(SPINS, count, 3))
    return directions / np.linalg.norm(directions, axis=2, keepdims=True)


def _convolved(a_zyx: np.ndarray, b_zyx: np.ndarray) -> np.ndarray:
    """The whole convolution of two small arrays."""
    shape = np.add(a_zyx.shape, b_zyx.shape) - 1
    padded = [fft_size(size) for size in shape]
    product = twins.spectrum(a_zyx, padded) * twins.spectrum(b_zyx, padded)
    whole = np.fft.irfftn(product, padded, (0, 1, 2), norm="ortho")
    return whole[tuple(map(slice, shape))] * math.sqrt(math.prod(padded))
