"""From a tomogram's peaks to its picks, with what the report shows of them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxfit import cores, ops
from jaxfit.io.grids import SparseMap
from jaxfit.jobs.cut_off import choose_cut_off, noise_ceiling
from jaxfit.jobs.pick_results import Picks, Slice
from jaxfit.jobs.tile_search import Particle, Plan, find_peaks, make_plan
from jaxfit.maps.grids import values_at
from jaxfit.maps.simulation import point_density
from jaxfit.maps.tomogram import CLEARLY_EMPTIER, Imaging
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.so3 import made_orthogonal
from jaxfit.runtime.monitor import Monitor
from jaxfit.search.peaks import keep_many_apart
from jaxfit.search.tomogram import Peaks

# Picks are this many of the particle's least standard deviation apart. Hollow spheres touch at 3.5.
SEPARATION = 3.1
LEAST_SEPARATION_VOXELS = 3
CLEAR_RATIO, CLEAR_LEAD = 1.1, 1.0  # of one hand's score over the other's; together, noise seldom gives them
CLEAR_HEIGHT = 2.0  # above the noise's ceiling; other molecules, which have hands too, seldom score so high
MOST_AVERAGED = 256  # picks of one tomogram
SLICES, SLICE_PIXELS = 3, 640
_AXIS_NAMES = "zyx"


class Options(NamedTuple):
    """Each may be None, for the search to choose."""

    angle_deg: float | None
    contrast: str | None
    particles: int | None


class _Found(NamedTuple):
    """A search with one contrast."""

    plan: Plan
    peaks: Peaks
    apart: np.ndarray  # the peaks that no better one is too close to, best first
    voxel_count: int
    ceiling: float  # of the noise's scores
    hands: np.ndarray  # (2, places): the scores of the particle and of its mirror image, where both are known

    def wins(self) -> dict[str, int]:
        """For each hand, at how many places it is well above the noise, and clearly the better."""
        is_clear = self.hands > np.maximum(
            CLEAR_RATIO * self.hands[::-1] + CLEAR_LEAD, self.ceiling + CLEAR_HEIGHT
        )
        return dict(zip(("given", "mirrored"), is_clear.sum(1).tolist(), strict=True))

    def favours(self, hand: str, other: str) -> bool:
        return self.wins()[hand] >= 3 + 2 * self.wins()[other]  # three, so that no stray peak decides

    def evidence(self) -> float:
        """For particles of either hand. Under 1, the guess of the contrast is as good as any."""
        return max(float((np.maximum(self.hands.max(0) - self.ceiling, 0) ** 2).sum()), 1)


def pick_tomogram(
    tomogram: DensityMap,
    imaging: Imaging,
    mask_zyx: np.ndarray | None,
    particle: Particle,
    template: DensityMap,
    options: Options,
    monitor: Monitor,
) -> tuple[Picks, list[str]]:
    """The picks, and warnings about them. Nothing that is returned holds on to the tomogram."""
    with monitor.stage("noise"):
        plan = make_plan(tomogram, imaging, particle, options.angle_deg, options.contrast)
    found = _search(plan, particle, mask_zyx, monitor)
    # The plan's contrast is a guess. With the wrong one, the particle would fit no better than its mirror.
    if options.contrast is None and not found.favours("given", "mirrored"):
        other = plan._replace(contrast="bright" if plan.contrast == "dark" else "dark")
        found = max(found, _search(other, particle, mask_zyx, monitor), key=_Found.evidence)
    with monitor.stage("picks"):
        (plan, peaks, apart, voxel_count, ceiling, _), body = found, particle.body
        populations = choose_cut_off(peaks.scores[apart], ceiling)
        chosen = apart[: options.particles or np.count_nonzero(peaks.scores[apart] >= populations.score)]
        centres_xyz = plan.tomogram.to_xyz(peaks.positions_zyx[chosen])
        rotations = made_orthogonal(peaks.rotations[chosen].astype(float)) @ body.input_axes.T
        picks = Picks(
            name=tomogram.name,
            positions_xyz=tomogram.to_index_zyx(centres_xyz)[:, ::-1],
            rotations=rotations,
            scores=peaks.scores[chosen].astype(float),
            false_chances=populations.false_chances(peaks.scores[chosen]),
            cut_off=populations.score,
            contrast=plan.contrast,
            details=_details(plan)
            | {"searched_voxels": voxel_count, "noise_ceiling": ceiling, "clearly_better": found.wins()},
            shape_xyz=tomogram.values_zyx.shape[::-1],
            voxel_size=float(tomogram.voxel_size),
            exact_scores=_exact_scores(plan.grid, peaks),
            peak_scores=peaks.scores[apart],
            populations=populations,
            slices=_slices(plan, centres_xyz, particle.radius),
            average=_average(plan, rotations, centres_xyz, template),
        )
    return picks, _warnings(found, particle)


def _search(plan: Plan, particle: Particle, mask_zyx: np.ndarray | None, monitor: Monitor) -> _Found:
    peaks, voxel_count = find_peaks(plan, particle, mask_zyx, monitor)
    least = LEAST_SEPARATION_VOXELS * plan.grid.voxel_size
    separation = max(SEPARATION * np.sqrt(particle.body.moments.min()), least) / plan.tomogram.voxel_size
    # Whatever the step, refinement reaches all rotations. Those count that differ by a voxel at the rim.
    step_deg = math.degrees(plan.tomogram.voxel_size / particle.radius)
    ceiling = noise_ceiling(voxel_count * len(plan.rotations) * (plan.angle_deg / step_deg) ** 3)

    def apart(rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        return rows[keep_many_apart(peaks.positions_zyx[rows], separation)]

    hands = np.stack([peaks.scores, peaks.mirrored_scores])
    compared = apart(np.flatnonzero(np.isfinite(peaks.mirrored_scores)), hands.max(0))
    return _Found(
        plan,
        peaks,
        apart(np.arange(len(peaks.scores)), peaks.scores),
        voxel_count,
        ceiling,
        hands[:, compared],
    )


def _exact_scores(grid: DensityMap, peaks: Peaks) -> SparseMap:
    shape_zyx, is_scored = grid.values_zyx.shape, np.isfinite(peaks.grid_scores)
    flat_voxels = np.ravel_multi_index(tuple(peaks.grid_voxels_zyx[is_scored].T), shape_zyx)
    flat_voxels, firsts = np.unique(flat_voxels, return_index=True)  # two peaks may share a neighbour
    return SparseMap(
        shape_zyx, grid.voxel_size, grid.origin_xyz, flat_voxels, peaks.grid_scores[is_scored][firsts]
    )


def _warnings(found: _Found, particle: Particle) -> list[str]:
    plan, hands = found.plan, found.wins()
    name, (beam, tilt_axis, _) = plan.tomogram.name, plan.noise.imaging.axes
    warnings = []
    if found.favours("mirrored", "given"):
        warnings.append(
            f"the mirror image of {particle.name} fits {name} clearly better (at {hands['mirrored']} peaks, "
            f"against {hands['given']}); the tomogram probably has the wrong hand, so flip it along "
            f"{_AXIS_NAMES[beam]} and pick again."
        )
    if plan.noise.wedge_power > CLEARLY_EMPTIER:
        warnings.append(
            f"{name} has {plan.noise.wedge_power:.0%} as much power in the missing wedge as outside it; "
            "check the tilts, unless the wedge was filled in."
        )
    elif (beam, tilt_axis) != (0, 1):
        warnings.append(
            f"{name} has the beam along {_AXIS_NAMES[beam]} and the tilt axis along "
            f"{_AXIS_NAMES[tilt_axis]}, rather than z and y; it was searched as it lies."
        )
    return warnings


def _details(plan: Plan) -> dict[str, object]:
    imaging = plan.noise.imaging
    return {
        "tilt_range_deg": [imaging.tilts_deg[0], imaging.tilts_deg[-1]],
        "beam_axis": _AXIS_NAMES[imaging.axes[0]],
        "tilt_axis": _AXIS_NAMES[imaging.axes[1]],
        "defocus_um": imaging.defocus_um,
        "total_dose": imaging.doses and max(imaging.doses),
        "angle_deg": plan.angle_deg,
        "rotations": len(plan.rotations),
        "search_voxel_size": plan.grid.voxel_size,
        "refinement_voxel_size": plan.tomogram.voxel_size,
    }


# What the report shows.


def template_density(particle: Particle, voxel_size: float) -> DensityMap:
    """In the model's own orientation, in an even box with the centre of mass on the voxel `shape // 2`."""
    half_side, body = math.ceil(1.5 * particle.radius / voxel_size), particle.body
    empty = np.broadcast_to(np.float32(0), (2 * half_side,) * 3)
    corner = -half_side * voxel_size
    like = DensityMap(empty, voxel_size, (corner, corner, corner))
    density = point_density(body.points_xyz @ body.input_axes.T, body.masses, 2 * voxel_size, like=like)
    return replace(density, name="template")


def _average(plan: Plan, rotations: np.ndarray, centres_xyz: np.ndarray, like: DensityMap) -> DensityMap:
    """Of picks from all through the list, each scaled to variance 1."""
    offsets_xyz = like.to_xyz(np.indices(like.values_zyx.shape).reshape(3, -1).T).T.astype(np.float32)
    drawn = np.linspace(0, len(rotations) - 1, min(len(rotations), MOST_AVERAGED), dtype=int)

    def total_of(some: slice) -> np.ndarray:
        turns, shifts_xyz = (
            one[drawn[some]].astype(np.float32) for one in (rotations, centres_xyz[..., None])
        )
        values = values_at(plan.tomogram, (turns @ offsets_xyz + shifts_xyz).mT, outside=np.nan)
        values = np.nan_to_num(values - np.nanmean(values, axis=1, keepdims=True))
        return (values / np.maximum(values.std(1, keepdims=True), 1e-30)).sum(0)

    with cores.one_blas_thread():
        total = sum(
            cores.for_slabs(total_of, len(drawn), offsets_xyz.shape[1]), np.zeros(offsets_xyz.shape[1])
        )
    values_zyx = plan.sign * total.reshape(like.values_zyx.shape) / max(len(drawn), 1)
    return replace(like, values_zyx=values_zyx, name="average")


def _slices(plan: Plan, centres_xyz: np.ndarray, radius: float) -> list[Slice]:
    """At depths that are evenly spread among the picks."""
    tomogram, beam = plan.tomogram, plan.noise.imaging.axes[0]
    values, radius = np.moveaxis(tomogram.values_zyx, beam, 0), radius / tomogram.voxel_size
    centres = tomogram.to_index_zyx(centres_xyz)
    depths, in_plane = centres[:, beam], np.delete(centres, beam, axis=1)
    step = max(1.0, max(values.shape[1:]) / SLICE_PIXELS)
    shape = (1, *np.ceil(np.divide(values.shape[1:], step)).astype(int))
    shares = (np.arange(SLICES) + 0.5) / SLICES
    middles = np.quantile(depths, shares, method="nearest") if len(depths) else shares * len(values)

    def at_depth(middle: int) -> Slice:
        reach = math.ceil(radius / 2)
        slab = values[max(middle - reach, 0) : middle + reach + 1].mean(0, keepdims=True)
        (picture,) = ops.resample(slab, shape, step, (0, 0, 0), radius / 6, xp=np)
        low, high = np.quantile(picture, [0.002, 0.998])
        pixels = np.interp(picture, [low, high], [0, 255]).astype(np.uint8)
        marks = in_plane[abs(depths - middle) <= reach, ::-1] / step
        depth = tomogram.voxel_size * middle
        return Slice(f"{_AXIS_NAMES[beam]} = {depth:,.0f} Å", pixels, marks, radius / step)

    with cores.one_blas_thread():
        return cores.each(at_depth, np.unique(np.rint(middles).astype(int)).tolist())
