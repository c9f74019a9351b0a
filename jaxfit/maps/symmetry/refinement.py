"""Move a symmetry until the map agrees best with its copies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from jaxfit.maps.symmetry.geometry import Frame, Operators, Screw, turns_about_z
from jaxfit.maps.symmetry.specimen import Detail

POLISHED_POINTS = 4096  # for the last refinement, whose error is what the user gets
MOST_STEPS = 12  # a true symmetry converges in about five, and a false one need not
SLOPE_STEP = 0.05  # resolution lengths, for finite differences: wide enough to smooth over the voxels
TOLERANCE = 2e-3  # of the misfit; a step that gains less ends the refinement


class Placed(NamedTuple):
    frame: Frame
    correlation: float


class PlacedScrew(NamedTuple):
    frame: Frame
    screw: Screw
    correlation: float


def unit(values: np.ndarray) -> np.ndarray:
    """Of mean 0 and length 1 along the last axis, so that a dot product is a correlation."""
    centred = values - values.mean(-1, keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), 1e-30)


def refine_rotations(detail: Detail, points_xyz: np.ndarray, frame: Frame, own: np.ndarray) -> Placed:
    """The best frame near this one for the rotations `own` (n, 3, 3)."""
    # Rotations about z alone are the same wherever along it, and however turned about it, the frame is.
    free = [0, 1, 3, 4] if np.allclose(own[:, 2, 2], 1) else list(range(6))
    lever = _lever(detail, points_xyz, frame)

    def moved(step: np.ndarray) -> Frame:
        whole = np.zeros(6)
        whole[free] = step
        return frame.moved(whole[:3] / lever, whole[3:])

    step, correlation = _climb(detail, points_xyz, lambda step: moved(step).place(own), len(free))
    return Placed(moved(step), correlation)


def refine_screw(
    detail: Detail,
    points_xyz: np.ndarray,
    frame: Frame,
    screw: Screw,
    multiples: np.ndarray,
    cyclic_order: int,
) -> PlacedScrew:
    """The best axis, twist and rise near these, for points that stay in the filament under the multiples.

    Each multiple is followed by another turn of the cyclic group, which holds the axis of a slow twist.
    """
    turns_rad = (1 + np.arange(len(multiples))) * 2 * np.pi / cyclic_order
    largest = multiples.max()
    lever = _lever(detail, points_xyz, frame)

    def moved(step: np.ndarray) -> tuple[Frame, Screw]:
        return (
            frame.moved(np.append(step[:2], 0) / lever, np.append(step[2:4], 0)),
            Screw(screw.twist_rad + step[4] / lever / largest, screw.rise + step[5] / largest),
        )

    def operators(step: np.ndarray) -> Operators:
        there, (twist_rad, rise) = moved(step)
        return there.place(turns_about_z(multiples * twist_rad + turns_rad), multiples * rise)

    step, correlation = _climb(detail, points_xyz, operators, 6)
    return PlacedScrew(*moved(step), correlation)


def _lever(detail: Detail, points_xyz: np.ndarray, frame: Frame) -> float:
    """The Å by which a turn of one radian moves a typical point."""
    return max(float(np.linalg.norm(points_xyz - frame.centre_xyz, axis=1).mean()), detail.resolution)


def _climb(
    detail: Detail, points_xyz: np.ndarray, operators: Callable[[np.ndarray], Operators], count: int
) -> tuple[np.ndarray, float]:
    """The step, of `count` parameters in Å, that maximises the mean correlation over n operators g.

    With u the values at the points x and v those at g x, both through `unit`, |u - v|² = 2 - 2 u·v.
    So this is a problem of least squares, whose cost ½ Σ |u - v|² is n (1 - mean correlation).
    """
    here = unit(detail.read(points_xyz))

    def misfits(step: np.ndarray) -> np.ndarray:
        there = unit(detail.read(operators(step).move(points_xyz)))
        return (there - here).ravel()

    def slopes(step: np.ndarray) -> np.ndarray:
        width = SLOPE_STEP * detail.resolution
        return np.transpose([misfits(step + h) - misfits(step - h) for h in width * np.eye(count)]) / (
            2 * width
        )

    best = least_squares(
        misfits,
        np.zeros(count),
        slopes,
        x_scale=detail.resolution / 2,  # the first trust region
        ftol=TOLERANCE,
        xtol=TOLERANCE,
        max_nfev=MOST_STEPS,
    )
    return best.x, float((unit(detail.read(operators(best.x).move(points_xyz))) @ here).mean())
