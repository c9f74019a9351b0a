"""Sets of rotations that cover SO(3). They are constants, made once by NumPy in double precision."""

import itertools
from functools import lru_cache

import numpy as np
from jaxtyping import Float

from jaxfit.errors import InputError
from jaxfit.ops.turns import rotations_about, rotations_from_quaternions

PAPER_COUNT, PAPER_ANGLE_DEG = 92_160, 5.0


def rotations(angle_deg: int | float, kind: str = "uniform") -> Float[np.ndarray, "rotations 3 3"]:
    """Rotations that cover all orientations, as a NumPy array. Both kinds have 92,160 at 5°, as the paper.

    The set is a constant: under `jit` it is built while tracing, and it has no gradient.

    Args:
        angle_deg: The step between neighbouring rotations, from 1 to 180.
        kind: "uniform", a super-Fibonacci spiral, or "icosahedral", the paper's set.
    """
    if not 1 <= angle_deg <= 180:
        raise InputError(f"the angle is {angle_deg!r}; give a step between 1 and 180 degrees")
    if kind not in ("uniform", "icosahedral"):
        raise InputError(f"the rotation set {kind!r} is unknown; use uniform or icosahedral")
    if kind == "icosahedral":
        found = icosahedral_rotations(angle_deg)
    else:
        found = uniform_rotations(round(PAPER_COUNT * (PAPER_ANGLE_DEG / angle_deg) ** 3))
    found.flags.writeable = False  # every search shares it
    return found


@lru_cache(maxsize=8)
def uniform_rotations(count: int) -> np.ndarray:
    """Any number of near-uniform rotations: a super-Fibonacci spiral (Alexa, CVPR 2022)."""
    step = np.arange(count) + 0.5
    inner, outer = np.sqrt(step / count), np.sqrt(1 - step / count)
    first, second = 2 * np.pi * step / np.sqrt(2), 2 * np.pi * step / 1.533751168755204
    spiral = [inner * np.sin(first), inner * np.cos(first), outer * np.sin(second), outer * np.cos(second)]
    return rotations_from_quaternions(np.stack(spiral, -1))


@lru_cache(maxsize=8)
def icosahedral_rotations(angle_deg: float) -> np.ndarray:
    """The paper's set: the face centres of a subdivided icosahedron, times twists about each."""
    directions = _face_centres(frequency=max(1, round(40 / angle_deg)))
    twists = np.linspace(0, 2 * np.pi, max(1, round(360 / angle_deg)), endpoint=False)
    _, y_axis, z_axis = np.eye(3)
    azimuth = rotations_about(z_axis, np.arctan2(directions[:, 1], directions[:, 0]))
    tilt = rotations_about(y_axis, np.arccos(directions[:, 2]))
    return ((azimuth @ tilt)[:, None] @ rotations_about(z_axis, twists)).reshape(-1, 3, 3)


def _face_centres(frequency: int) -> np.ndarray:
    golden = (1 + np.sqrt(5)) / 2
    corners = [np.roll([0, a, b * golden], shift) for a in (-1, 1) for b in (-1, 1) for shift in range(3)]
    faces = [
        triple
        for triple in itertools.combinations(corners, 3)
        if all(np.isclose(np.linalg.norm(a - b), 2) for a, b in itertools.combinations(triple, 2))
    ]
    barycentric = [
        (i + third, j + third, frequency - i - j - 2 * third)
        for third, rows in ((1 / 3, frequency), (2 / 3, frequency - 1))
        for i in range(rows)
        for j in range(rows - i)
    ]
    centres = (np.array(barycentric) @ np.array(faces)).reshape(-1, 3)
    return centres / np.linalg.norm(centres, axis=1, keepdims=True)


def angle_for_count(count: int) -> float:
    """The step in degrees at which `rotations` gives `count` uniform rotations."""
    return PAPER_ANGLE_DEG * (PAPER_COUNT / count) ** (1 / 3)
