import numpy as np
from scipy.special import spherical_jn

from jaxfit.search.lowrank import harmonics


def test_harmonics_are_orthonormal_under_the_quadrature():
    sphere = harmonics.quadrature(6)
    values = harmonics.harmonics(sphere.directions_zyx.reshape(3, -1)[::-1].T.astype(float), 6)
    np.testing.assert_allclose(sphere.expand(values.T.reshape(14, 7, -1)), np.eye(49), atol=1e-5)


def test_spherical_bessel_functions_are_scipys_up_to_a_sign_for_each_degree():
    arguments, degrees = np.linspace(0, 60, 50), np.arange(25)[:, None]
    expected = (-1) ** (degrees // 2) * spherical_jn(degrees, arguments)
    np.testing.assert_allclose(harmonics.spherical_bessel(arguments, 24), expected, atol=1e-5)
