"""Rotations as 3×3 matrices that act on x, y, z column vectors, and sets of them that cover SO(3)."""

import itertools
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfit.errors import InputError
from jaxfit.ops.arrays import AnyArray, Triple, as_floats, namespace_of, require_shape


def rotation_from_vector(vector_xyz: Triple) -> Float[Array, "3 3"]:
    """A rotation matrix by Rodrigues's formula. It is differentiable at zero too.

    Args:
        vector_xyz: The axis, times the angle in radians.
    """
    vector = as_floats(vector_xyz)
    require_shape(vector, (3,), "the rotation vector")
    angle_sq = jnp.sum(vector**2)
    small = angle_sq < 1e-6
    angle = jnp.sqrt(jnp.where(small, 1.0, angle_sq))
    sine = jnp.where(small, 1 - angle_sq / 6, jnp.sin(angle) / angle)
    versine = jnp.where(small, 0.5 - angle_sq / 24, 2 * (jnp.sin(angle / 2) / angle) ** 2)
    identity = jnp.eye(3, dtype=vector.dtype)
    cross = jnp.cross(identity, vector)
    return identity + sine * cross + versine * (jnp.outer(vector, vector) - angle_sq * identity)


def apply_matrix(matrix: jax.Array, points: jax.Array) -> jax.Array:
    """`matrix @ points` for points (3, n). Written out, so that it fuses and a GPU cannot use TF32."""
    return matrix[:, :1] * points[0] + matrix[:, 1:2] * points[1] + matrix[:, 2:] * points[2]


def made_orthogonal(rotations: np.ndarray) -> np.ndarray:
    """One Newton step towards the nearest rotations, which removes the rounding of single precision."""
    return 1.5 * rotations - 0.5 * rotations @ rotations.mT @ rotations


def rotations_from_quaternions(wxyz: np.ndarray) -> np.ndarray:
    w, x, y, z = np.moveaxis(wxyz / np.linalg.norm(wxyz, axis=-1, keepdims=True), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return np.ascontiguousarray(np.moveaxis(np.array(rows), (0, 1), (-2, -1)))


def quaternions_from_rotations(rotations: np.ndarray) -> np.ndarray:
    """For rotations (n, 3, 3), unit quaternions w, x, y, z with w ≥ 0.

    The matrix 4 q qᵀ is linear in the rotation. Its rows are multiples of q, and the longest is taken.
    """
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotations.transpose(1, 2, 0)
    outer = np.array(
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    wxyz = outer[np.diagonal(outer).argmax(1), :, np.arange(len(rotations))]
    return wxyz / np.copysign(np.linalg.norm(wxyz, axis=1, keepdims=True), wxyz[:, :1])


def euler_angles(rotations: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The angles α, β and γ of R = Rz(α) Ry(β) Rz(γ), each of shape (n,).

    Near β = 0 only α + γ is well defined, and near β = π only α − γ. So γ is taken from whichever of the
    two is the safer, and then makes up for any error in α.
    """
    r, xp = rotations, namespace_of(rotations)
    alpha = xp.arctan2(r[:, 1, 2], r[:, 0, 2])
    beta = xp.arctan2(xp.hypot(r[:, 0, 2], r[:, 1, 2]), r[:, 2, 2])
    total = xp.arctan2(r[:, 1, 0] - r[:, 0, 1], r[:, 0, 0] + r[:, 1, 1])
    difference = xp.arctan2(-r[:, 1, 0] - r[:, 0, 1], r[:, 1, 1] - r[:, 0, 0])
    return alpha, beta, xp.where(r[:, 2, 2] > 0, total - alpha, alpha - difference)


def rotations_about(axis_xyz: np.ndarray, angles_rad: np.ndarray) -> np.ndarray:
    """Rotations about unit axes (..., 3) by angles (...), broadcast against each other."""
    half = np.asarray(angles_rad)[..., None] / 2
    xyz = np.sin(half) * axis_xyz
    return rotations_from_quaternions(
        np.concatenate([np.broadcast_to(np.cos(half), xyz.shape)[..., :1], xyz], -1)
    )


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
