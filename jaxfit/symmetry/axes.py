"""Where the axes of a map's symmetry may lie, and what order each has."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from scipy import fft
from scipy.spatial.transform import Rotation

from jaxfit.ops.arrays import round_up
from jaxfit.runtime import threads
from jaxfit.symmetry.operators import (
    GOLDEN_ANGLE_RAD,
    HIGHEST_ORDER,
    Frame,
    frame_along,
    turns_about_z,
)
from jaxfit.symmetry.particle import Detail, Particle, descent, unit
from jaxfit.symmetry.refining import refine_rotations

COARSE_RADII = 1 / 3  # the resolution at which a search starts, in radii of gyration
MIDDLE_RADII = 1 / 8  # and that at which even a capsid's surface has features
SCAN_STEP = 0.2  # resolution lengths between neighbouring axes, at the radius of gyration
SCAN_POINTS, RESCORED_AXES = 128, 100  # a few points find the axes that are worth reading all of them for
REFINED_POINTS = 512
RINGS = 128  # whose spectra give an axis its order
DISTINCT = np.cos(np.radians(8))  # axes nearer than this refine to the same one


def inertia_axes(particle: Particle) -> list[Frame]:
    """The envelope's principal axes, among which is the main axis of any Cn, Dn or long helix."""
    inside_xyz, centre_xyz = particle.inside_xyz, particle.centre_xyz
    sets_xyz = [inside_xyz]
    if len(particle.cut_xyz):
        # The box cuts a tilted filament aslant, which tilts its axes. A ball does not.
        reach = np.linalg.norm(particle.cut_xyz - centre_xyz, axis=1).min()
        sets_xyz.append(inside_xyz[np.linalg.norm(inside_xyz - centre_xyz, axis=1) <= reach])
    frames: list[Frame] = []
    for points_xyz in sets_xyz:
        if len(points_xyz):
            offsets_xyz = points_xyz - points_xyz.mean(0)
            directions_xyz = np.linalg.eigh(offsets_xyz.T @ offsets_xyz).eigenvectors.T
            frames += [frame_along(direction_xyz, points_xyz.mean(0)) for direction_xyz in directions_xyz]
    return frames


def roundest_axis(particle: Particle, coarsest: int, finest: int) -> Frame:
    """The axis about which the map is most nearly a solid of revolution."""
    turns = turns_about_z(GOLDEN_ANGLE_RAD * np.arange(1, 4))
    points_xyz, coarse = particle.points_xyz[:REFINED_POINTS], particle.detail(coarsest)
    starts = inertia_axes(particle) + scan_axes(particle, coarse, GOLDEN_ANGLE_RAD, 1)
    refined = threads.side_by_side(lambda frame: refine_rotations(coarse, points_xyz, frame, turns), starts)
    best = max(refined, key=lambda placed: placed.correlation)
    for level in descent(coarsest, finest)[1:]:
        best = refine_rotations(particle.detail(level), points_xyz, best.frame, turns)
    return best.frame


def scan_axes(particle: Particle, detail: Detail, turn_rad: float, count: int) -> list[Frame]:
    """The best few of all axes through the centroid, by the correlation under a turn about them."""
    step_rad = SCAN_STEP * min(detail.resolution / particle.radius, COARSE_RADII)
    index = np.arange(int(2 * np.pi / step_rad**2))
    heights, angles_rad = (index + 0.5) / len(index), index * GOLDEN_ANGLE_RAD  # a spiral on a hemisphere
    widths = np.sqrt(1 - heights**2)
    directions_xyz = np.stack([widths * np.cos(angles_rad), widths * np.sin(angles_rad), heights], axis=1)

    # The spherical average agrees under every turn, and would drown the relief on a shell.
    offsets_xyz, values = particle.points_xyz - particle.centre_xyz, detail.read(particle.points_xyz)
    shells = (np.linalg.norm(offsets_xyz, axis=1) / (detail.density.voxel_size / 2)).astype(int)
    average = np.bincount(shells, values)[shells] / np.bincount(shells)[shells]

    for points in (SCAN_POINTS, 8 * SCAN_POINTS):
        turns = Rotation.from_rotvec(directions_xyz * turn_rad).as_matrix()
        about_centre = Frame(np.eye(3), particle.centre_xyz).place(turns)
        turned = detail.read_moved(about_centre, particle.points_xyz[:points]).values
        correlations = unit(turned - average[:points].astype(np.float32)) @ unit((values - average)[:points])
        directions_xyz = directions_xyz[np.argsort(-correlations)[:RESCORED_AXES]]
    return distinct((frame_along(xyz, particle.centre_xyz) for xyz in directions_xyz), count)


def distinct(frames: Iterable[Frame], count: int) -> list[Frame]:
    """The first `count` frames whose axes differ from those before."""
    kept: list[Frame] = []
    for frame in frames:
        if len(kept) == count:
            break
        if all(abs(frame.axis_xyz @ other.axis_xyz) < DISTINCT for other in kept):
            kept.append(frame)
    return kept


def order_scores(detail: Detail, points_xyz: np.ndarray, frame: Frame) -> dict[int, float]:
    """For each order n, the least correlation under the turns of Cn about the frame's axis.

    With P(m) the power of m waves round a ring, summed over rings through the points, the correlation
    of the map's relief under a turn by a is  Σ P(m) cos(m a) / Σ P(m),  over m > 0.
    """
    radii, heights = frame.radii(points_xyz[:RINGS]), frame.heights(points_xyz[:RINGS])
    count = fft.next_fast_len(8 + int(2 * np.pi * radii.max() / detail.density.voxel_size))
    power = (abs(fft.rfft(detail.read_rings(frame, radii, heights, count).values)[:, 1:]) ** 2).sum(0)
    power /= max(power.sum(), 1e-30)
    orders = np.arange(2, min(HIGHEST_ORDER, len(power)) + 1)
    cosines = _cosines(round_up(len(power), per_octave=1))[: len(orders), : orders[-1] // 2, : len(power)]
    return dict(zip(orders.tolist(), (cosines @ power).min(1).tolist(), strict=True))


@lru_cache(maxsize=16)
def _cosines(wave_count: int) -> np.ndarray:
    """cos(m a) of the shape (orders from 2, turns, waves). Each order's last turn fills its row."""
    orders = np.arange(2, min(HIGHEST_ORDER, wave_count) + 1)[:, None]
    turns = np.minimum(np.arange(1, orders.max() // 2 + 1), orders // 2) / orders
    return np.cos((2 * np.pi * (turns[..., None] * np.arange(1, wave_count + 1))).astype(np.float32))


def likely_orders(scores: dict[int, float]) -> list[int]:
    """Highest first. A true order scores as its divisors do, so all those near the best are listed."""
    best = max(scores.values())
    return sorted((order for order, score in scores.items() if score >= best - abs(best) / 4), reverse=True)
