"""Move a symmetry until the map agrees best with its copies."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from jaxfit.maps.symmetry.geometry import Frame, Operators, Screw, turns_about_z
from jaxfit.maps.symmetry.specimen import QUIET, Detail

POLISHED_POINTS = 4096  # for the last refinement, whose error is what the user gets
MOST_STEPS = 12  # a true symmetry converges in about five, and a false one need not
SLOPE_STEP = 0.05  # resolution lengths, for finite differences: wide enough to smooth over the voxels
TOLERANCE = 2e-3  # of the misfit; a step that gains less ends the refinement
LEAST_SIGNAL = 0.01  # of a detail's variance, so that pure noise still has a weight to divide by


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

    step, correlation = _climb([detail], points_xyz, lambda step: moved(step).place(own), len(free))
    return Placed(moved(step), correlation)


def refine_screw(
    details: Sequence[Detail],
    points_xyz: np.ndarray,
    frame: Frame,
    screw: Screw,
    multiples: np.ndarray,
    cyclic_order: int,
) -> PlacedScrew:
    """The best axis, twist and rise near these, for points that stay in the filament under the multiples.

    The details, finest first, are fitted together. Each multiple is followed by another turn of the cyclic
    group, which holds the axis of a slow twist.
    """
    turns_rad = (1 + np.arange(len(multiples))) * 2 * np.pi / cyclic_order
    largest = multiples.max()
    lever = _lever(details[0], points_xyz, frame)

    def moved(step: np.ndarray) -> tuple[Frame, Screw]:
        return (
            frame.moved(np.append(step[:2], 0) / lever, np.append(step[2:4], 0)),
            Screw(screw.twist_rad + step[4] / lever / largest, screw.rise + step[5] / largest),
        )

    def operators(step: np.ndarray) -> Operators:
        there, (twist_rad, rise) = moved(step)
        return there.place(turns_about_z(multiples * twist_rad + turns_rad), multiples * rise)

    step, correlation = _climb(details, points_xyz, operators, 6)
    return PlacedScrew(*moved(step), correlation)


def _lever(detail: Detail, points_xyz: np.ndarray, frame: Frame) -> float:
    """The Å by which a turn of one radian moves a typical point."""
    return max(float(np.linalg.norm(points_xyz - frame.centre_xyz, axis=1).mean()), detail.resolution)


def _weights(details: Sequence[Detail], points_xyz: np.ndarray) -> np.ndarray:
    """The share of each detail in a fit to all of them.

    If signal is a share s of the variance, the likelihood of two readings weighs their product by
    s / (1 - s²). Quiet details count alike, since it is not noise that limits them.
    """
    signals = np.clip([1 - detail.noise_share(points_xyz) for detail in details], LEAST_SIGNAL, 1 - QUIET)
    weights = signals / (1 - signals**2)
    return np.asarray(weights / weights.sum())


def _climb(
    details: Sequence[Detail],
    points_xyz: np.ndarray,
    operators: Callable[[np.ndarray], Operators],
    count: int,
) -> tuple[np.ndarray, float]:
    """The step, of `count` parameters in Å, that maximises the mean correlation over n operators g.

    With u the values at the points x and v those at g x, both through `unit`, |u - v|² = 2 - 2 u·v.
    So this is a problem of least squares, whose cost ½ Σ |u - v|² is n (1 - mean correlation).
    """
    resolution, scales = details[0].resolution, np.sqrt(_weights(details, points_xyz))

    def read(at_xyz: np.ndarray) -> np.ndarray:
        """The details end to end, of length 1 together."""
        return np.concatenate([s * unit(d.read(at_xyz)) for s, d in zip(scales, details, strict=True)], -1)

    here = read(points_xyz)

    def misfits(step: np.ndarray) -> np.ndarray:
        return (read(operators(step).move(points_xyz)) - here).ravel()

    def slopes(step: np.ndarray) -> np.ndarray:
        width = SLOPE_STEP * resolution
        return np.transpose([misfits(step + h) - misfits(step - h) for h in width * np.eye(count)]) / (
            2 * width
        )

    best = least_squares(
        misfits,
        np.zeros(count),
        slopes,
        x_scale=resolution / 2,  # the first trust region
        ftol=TOLERANCE,
        xtol=TOLERANCE,
        max_nfev=MOST_STEPS,
    )
    return best.x, float((read(operators(best.x).move(points_xyz)) @ here).mean())
