from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage, signal
from search_cases import COARSE, dense_problem

from jaxfit.ops.scores import kernel_and_weights
from jaxfit.ops.so3 import uniform_rotations
from jaxfit.search import engines
from jaxfit.search.lowrank import harmonics
from jaxfit.search.lowrank.basis import expanded_filters, make_bases, map_response, shells_of
from jaxfit.settings import Settings


@pytest.mark.slow
def test_ranks_follow_the_tolerance_and_the_error_follows_the_ranks():
    problem = dense_problem(COARSE)
    loose, tight = make_bases(problem, 0.1), make_bases(problem, 0.01)
    assert all(a.rank < b.rank for a, b in zip(loose, tight, strict=True))
    assert tight.kernel.dropped <= 0.01 < loose.kernel.dropped <= 0.1
    errors = [
        engines.search("lowrank", problem, uniform_rotations(64), s).details["error_99_percent"]
        for s in (COARSE, Settings())
    ]
    assert errors[0] < errors[1]


def power_by_degree(expansion, response):
    """Σ_m |H_l f_lm|² for each degree l."""
    blocks = [expansion[harmonics.of_degree(degree)] @ matrix.T for degree, matrix in enumerate(response)]
    return np.array([(block.astype(float) ** 2).sum() for block in blocks])


@pytest.mark.parametrize("score", ["cc", "ncc-laplacian"])
def test_power_is_the_mean_square_of_the_correlation_over_rotations_and_positions(score):
    problem = dense_problem(replace(COARSE, score=score))
    offsets_zyx = np.indices(problem.cubes[0].shape).reshape(3, -1) - problem.radius
    sums_of_squares = []
    for rotation in uniform_rotations(24):
        source_zyx = (rotation.T @ offsets_zyx[::-1])[::-1] + problem.radius
        template, mask = (ndimage.map_coordinates(cube, source_zyx, order=1) for cube in problem.cubes)
        kernel, _ = kernel_and_weights(template, mask, normalised=problem.template.normalised)
        correlation = signal.correlate(
            problem.filtered.density.values_zyx, kernel.reshape(problem.cubes[0].shape), method="fft"
        )
        sums_of_squares.append((correlation**2).sum())

    kernel, *_ = expanded_filters(shells := shells_of(problem), problem.cubes, problem.template.normalised)
    power = power_by_degree(kernel, map_response(shells, problem.filtered.power[0])).sum()
    assert power == pytest.approx(
        np.mean(sums_of_squares) / problem.filtered._sample.envelope_voxels, rel=0.05
    )


def test_a_basis_reports_the_power_of_what_it_leaves_out():
    problem = dense_problem(COARSE)
    bases, filters = make_bases(problem, 0.05), expanded_filters(shells_of(problem), problem.cubes, True)
    for basis, expansion, spectrum in zip(bases, filters, problem.filtered.power, strict=True):
        response = map_response(shells_of(problem), spectrum)
        kept = np.zeros_like(expansion)
        harmonic_indices = basis.degrees * (basis.degrees + 1) + basis.orders
        np.add.at(kept, harmonic_indices, basis.coefficients[:, None] * basis.profiles)
        lost = power_by_degree(expansion - kept, response).sum()
        if basis is bases.kernel:
            lost /= power_by_degree(expansion, response)[1:].sum()
        assert basis.dropped == pytest.approx(lost, rel=1e-3)
        assert lost <= (0.05 if basis is bases.kernel else 0.05**2)
