import jax
import numpy as np
from search_cases import COARSE, dense_problem

from jaxfit.search.lowrank import harmonics, octant
from jaxfit.search.lowrank.basis import make_bases
from jaxfit.search.lowrank.expansion import shell_radii
from jaxfit.search.problem import ball_offsets


def test_sums_over_the_folded_octant_equal_sums_over_the_ball():
    problem = dense_problem(COARSE)
    basis = make_bases(problem, 0.01).kernel
    flat_map, position = np.asarray(problem.flat_maps()[0]), problem.flat_positions[100]

    ball_zyx = ball_offsets(problem.radius)
    distances, radii = np.linalg.norm(ball_zyx, axis=0), shell_radii(problem.radius, 1)
    angular = harmonics.harmonics(ball_zyx[::-1].T, basis.degrees.max())
    angular[1:, distances == 0] = 0
    volumes = angular[basis.degrees * (basis.degrees + 1) + basis.orders]
    volumes *= [np.interp(distances, radii, profile) for profile in basis.profiles]
    expected = volumes @ flat_map[position + problem.flat_offsets(ball_zyx)]

    offsets, parities = octant.mirrored_offsets(problem), octant.parities_of(basis)
    assert set(parities) == set(range(8))
    layout = octant.sort_by_parity(basis, basis.rank, len(radii) + 3)
    tables = octant.tables(problem.radius, 1, basis.table_degree, len(radii) + 3, offsets.shape[1])
    (table,) = octant.volumes([layout], tables, dtype="float32")
    folded = np.asarray(jax.jit(octant.fold)(list(flat_map[position + offsets])))
    features = (table @ folded[..., None]).ravel()[layout.rows]
    np.testing.assert_allclose(features, expected, atol=1e-5 * abs(expected).max())
