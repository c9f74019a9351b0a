"""Which residues of a placed body the map bears out.

Map and template are both limited to the band from about 10 Å to the resolution, where a map is neither
mere outline nor mere noise. Each point p of the footprint then counts towards a residue r with the weight

    w(r, p) = mask(p) · exp(−|r − anchor(p)|² / 2σ²),

where anchor(p) is the residue nearest to p, and the residue's local correlation is the NCC under those
weights. None of this depends on the score that found the pose, so one set of limits serves all scores.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import cores
from jaxfit.keeping import kept
from jaxfit.maps.filtering import FilteredMap
from jaxfit.maps.filters import regrid
from jaxfit.maps.grids import corners_of, cropped
from jaxfit.maps.packing import PackedMap
from jaxfit.maps.target import Target
from jaxfit.maps.template import FINE_POINTS, Footprint, make_footprint, make_template
from jaxfit.models.body import Body, Poses
from jaxfit.ops.arrays import pad_to
from jaxfit.ops.sampling import LARGE_VOXELS
from jaxfit.ops.scores import HIGH_PASS_NCC, VARIANCE_FLOOR, WEIGHTED_NCC
from jaxfit.ops.so3 import apply_matrix
from jaxfit.runtime import devices, workers
from jaxfit.settings import Settings

VOXELS_PER_RESOLUTION = 2.5  # a grid this coarse holds nothing beyond the resolution
MOST_ANCHORS = 512  # of a longer chain, every second or third residue stands for its neighbours
PART_MARGIN = 1.5  # resolution lengths round a pose, beyond which the band's filter barely reaches
PART_OVERHEAD = 3  # a voxel of a small part takes about this many times as long as one of the whole
CPU_POSES, GPU_POSES = 4, 16  # in one call of the device; most calls have only one pose
LEAST_SIGMA, REACH_PER_RESOLUTION = 5.0, 0.6  # Å; in a smaller neighbourhood, chance correlates too well
# A residue is supported if it correlates better than a wrong one does by chance, and has a fair share of
# what the well-fitting part of the same pose reaches. That part stands for what this map allows.
LEAST_CORRELATION, FAIR_SHARE, WELL_FITTING_QUANTILE = 0.2, 0.4, 0.85
LEAST_EXPONENT = -30.0  # of a weight; subnormal numbers make the arithmetic crawl
MEDIAN_SQUARE = 0.455  # of a normal variable of variance 1
VOTERS = 7  # residues along the chain, two turns of a helix, whose majority decides for the middle one


class Support(NamedTuple):
    correlations: np.ndarray  # (poses,): of the whole body, in the band
    well_fitting: np.ndarray  # (poses,): the local correlation that its best part reaches
    of_residues: np.ndarray  # (poses, residues): whether each is supported
    variances: np.ndarray  # (poses,): of the map under the body, in the band

    @property
    def shares(self) -> np.ndarray:
        return self.of_residues.mean(1)

    def unsupported_ranges(self, body: Body) -> list[str]:
        """For each pose, as text."""
        return [body.residues.ranges(~supported) if body.residues else "" for supported in self.of_residues]

    def take(self, index: np.ndarray | slice | list[int]) -> "Support":
        return Support(*(field[index] for field in self))


class Probe(NamedTuple):
    """The body's side of the measure, in its own frame."""

    footprint: Footprint
    nearest: np.ndarray  # (points,): the index of each one's anchor
    pooling: np.ndarray  # (anchors, 1 + residues): what each counts towards the whole body, and each residue
    own_sums: np.ndarray  # (3, 1 + residues): Σ w, Σ w·template and Σ w·template²


def probe_of(body: Body, resolution: float) -> Probe:
    """It is kept for as long as the body."""
    return kept(body, ("probe", resolution), partial(workers.call, _make_probe, body, resolution))


def _make_probe(body: Body, resolution: float) -> Probe:
    voxel_size, band = resolution / VOXELS_PER_RESOLUTION, Settings(score=HIGH_PASS_NCC)
    footprint = make_footprint(make_template(body, resolution, voxel_size, band), FINE_POINTS)
    points_xyz, template, mask, _ = footprint
    centres_xyz = (body.residues.centres_xyz if body.residues else body.landmarks_xyz).astype(np.float32)
    anchors_xyz = centres_xyz[:: -(-len(centres_xyz) // MOST_ANCHORS)]
    nearest = pad_to(_nearest(points_xyz.T[: np.count_nonzero(mask)], anchors_xyz), FINE_POINTS)
    sigma = max(LEAST_SIGMA, REACH_PER_RESOLUTION * resolution)
    pooling = np.ones((len(anchors_xyz), 1 + len(centres_xyz)), np.float32)
    pooling[:, 1:] = _gaussians(anchors_xyz / sigma, centres_xyz / sigma)
    own_sums = [np.bincount(nearest, mask * template**power, len(pooling)) for power in range(3)]
    return Probe(footprint, nearest, pooling, np.array(own_sums, np.float32) @ pooling)


def measure_support(target: Target, body: Body, poses: Poses, resolution: float | None = None) -> Support:
    """At the map's resolution, or at a coarser one. A body without residues is judged at its landmarks."""
    resolution = resolution or target.resolution
    probe, whole = probe_of(body, resolution), _in_band(target, resolution)
    parts = _parts(whole, poses, probe.footprint.points_xyz.T)
    map_sums = np.concatenate([_sums_by_anchor(part.packed, probe, own) for part, own in parts], axis=1)
    total, *sums = chain(probe.own_sums, map_sums[..., : len(probe.pooling)] @ probe.pooling)
    template_mean, template_square, mean, square, product = (
        x / (total + np.finfo(np.float32).tiny) for x in sums
    )
    template_variance = np.maximum(template_square - template_mean**2, 1e-20)
    variance = np.maximum(square - mean**2, VARIANCE_FLOOR)
    correlations = (product - mean * template_mean) / np.sqrt(variance * template_variance)

    local = correlations[:, 1:]
    well_fitting = np.quantile(local, WELL_FITTING_QUANTILE, axis=1)
    supported = local > np.maximum(FAIR_SHARE * well_fitting[:, None], LEAST_CORRELATION)
    if body.residues:
        supported = _by_majority(supported, body.residues.chains)
    return Support(correlations[:, 0], well_fitting, supported, variance[:, 0])


def _in_band(target: Target, resolution: float) -> FilteredMap:
    band = Settings(score=WEIGHTED_NCC if target.half_maps else HIGH_PASS_NCC)
    return target.filtered(resolution, resolution / VOXELS_PER_RESOLUTION, band)


def noise_variance(target: Target) -> float:
    """In the units of `Support.variances`, from the solvent round the molecule. A masked map shows none."""
    band = _in_band(target, target.resolution).density
    solvent = band.values_zyx[regrid(target.envelope, band) == 0]
    return float(np.median(solvent**2) / MEDIAN_SQUARE) if solvent.size else 0.0


def _parts(whole: FilteredMap, poses: Poses, points_xyz: np.ndarray) -> Iterator[tuple[FilteredMap, Poses]]:
    """The map with all the poses; or on a CPU, for a few in a large map, the box round each."""
    if (voxels := whole.grid.values_zyx.size) >= LARGE_VOXELS and not devices.on_gpu():
        margin = PART_MARGIN * whole.resolution
        boxes_xyz = [corners_of(placed_xyz, margin) for placed_xyz in poses.place_each(points_xyz)]
        if PART_OVERHEAD * sum(cropped(whole.grid, box).values_zyx.size for box in boxes_xyz) < voxels:
            return ((whole.between(box), poses.take([index])) for index, box in enumerate(boxes_xyz))
    return iter([(whole, poses)])


def _sums_by_anchor(density: PackedMap, probe: Probe, poses: Poses) -> np.ndarray:
    """Σ mask·T, Σ mask·T² and Σ mask·T·template over each anchor's points, shape (3, poses, anchors)."""
    count = len(poses.scores)
    size = GPU_POSES if devices.on_gpu() else CPU_POSES
    batches = np.resize(np.arange(count), (-(-count // size), size))
    rotations, centres_xyz = (x.astype(np.float32) for x in (poses.rotations, poses.centres_xyz))
    run = partial(devices.jitted(_sums_of_batch), density, probe.footprint, probe.nearest)
    sums = [run(rotations[batch], centres_xyz[batch]) for batch in batches]
    return np.moveaxis(np.concatenate(sums)[:count], 2, 0)


def _sums_of_batch(
    density: PackedMap, footprint: Footprint, nearest: jax.Array, rotations: jax.Array, centres_xyz: jax.Array
) -> jax.Array:
    def of_pose(rotation: jax.Array, centre_xyz: jax.Array) -> jax.Array:
        values = density.at(apply_matrix(rotation, jnp.asarray(footprint.points_xyz)) + centre_xyz[:, None])
        terms = jnp.stack([values, values**2, values * footprint.template], 1) * footprint.mask[:, None]
        return jax.ops.segment_sum(terms, nearest, MOST_ANCHORS)

    return jax.vmap(of_pose)(rotations, centres_xyz)


def _nearest(points_xyz: np.ndarray, anchors_xyz: np.ndarray) -> np.ndarray:
    """The index of each point's anchor. The table of all distances would not stay in the cache."""
    half_squares = (anchors_xyz**2).sum(1) / 2
    parts = np.array_split(points_xyz, 1 + len(points_xyz) * len(anchors_xyz) // cores.SLAB_VOXELS)
    with cores.one_blas_thread():
        nearest = [(half_squares - part @ anchors_xyz.T).argmin(1) for part in parts]
    return np.concatenate(nearest, dtype=np.int32)


def _gaussians(a_xyz: np.ndarray, b_xyz: np.ndarray) -> np.ndarray:
    """exp(−|a − b|² / 2) for all pairs."""
    exponents = a_xyz @ b_xyz.T
    exponents -= (a_xyz**2).sum(1)[:, None] / 2
    exponents -= (b_xyz**2).sum(1) / 2
    return np.exp(np.maximum(exponents, LEAST_EXPONENT, out=exponents), out=exponents)


def _by_majority(supported: np.ndarray, chains: np.ndarray) -> np.ndarray:
    """Without the single residues that would chop every range into pieces."""
    own = np.arange(len(chains))[:, None]
    voters = np.clip(own + np.arange(VOTERS) - VOTERS // 2, 0, len(chains) - 1)
    return supported[:, np.where(chains[voters] == chains[own], voters, own)].mean(2) > 0.5
