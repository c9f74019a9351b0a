import jax
import numpy as np
from scipy.spatial.transform import Rotation
from search_cases import COARSE, dense_problem

from jaxfit.search.lowrank import harmonics
from jaxfit.search.lowrank.basis import make_bases
from jaxfit.search.lowrank.wigner import make_turning, turned_coefficients


def test_turned_coefficients_are_those_of_the_turned_template():
    """Also at the poles, where the Euler angles are not all defined, and next to them."""
    tilts = [0, 1e-6, 1e-3, 0.8, np.pi / 2, 2.5, np.pi - 1e-3, np.pi - 1e-6, np.pi]
    rotations = Rotation.from_euler("ZYZ", [[0.7, tilt, -2.1] for tilt in tilts]).as_matrix()
    basis = make_bases(dense_problem(COARSE), 0.01).kernel
    points_xyz = np.random.default_rng(0).normal(size=(50, 3))

    def on_shells(coefficients, directions_xyz):
        angular = harmonics.harmonics(directions_xyz, basis.degrees.max())
        return (coefficients * basis.profiles.T) @ angular[basis.degrees * (basis.degrees + 1) + basis.orders]

    turning = make_turning(basis, np.arange(basis.rank), basis.rank + 5)
    in_parts = jax.jit(turned_coefficients, static_argnums=2)(
        turning, rotations.reshape(3, 3, 3, 3), "float32"
    )
    turned = np.concatenate(in_parts)
    assert not turned[:, basis.rank :].any()
    for rotation, coefficients in zip(rotations, turned[:, : basis.rank], strict=True):
        expected = on_shells(basis.coefficients, points_xyz @ rotation)  # f(Rᵀu)
        np.testing.assert_allclose(
            on_shells(coefficients, points_xyz), expected, atol=1e-4 * abs(expected).max()
        )
