"""Rotations as 3×3 matrices that act on x, y, z column vectors."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfit.ops.arrays import Triple, as_floats, require_shape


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


def rotations_about(axis_xyz: np.ndarray, angles_rad: np.ndarray) -> np.ndarray:
    """Rotations about unit axes (..., 3) by angles (...), broadcast against each other."""
    half = np.asarray(angles_rad)[..., None] / 2
    xyz = np.sin(half) * axis_xyz
    return rotations_from_quaternions(
        np.concatenate([np.broadcast_to(np.cos(half), xyz.shape)[..., :1], xyz], -1)
    )
