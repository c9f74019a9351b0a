from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from search_cases import dense_problem
from shapes import checked

import jaxfit
from jaxfit import ops
from jaxfit.search import engines
from jaxfit.settings import Settings


def test_each_position_gets_its_best_rotation_the_earliest_of_equals_and_never_nan():
    rotations = np.concatenate([ops.rotations(60)] * 2)
    directions = np.random.default_rng(0).normal(size=(4, 5, 3, 3)).astype(np.float32)
    directions[0, 0] = np.nan

    def score_volume(rotation):
        return jnp.where(rotation[0, 0] > 0.8, jnp.nan, (directions * rotation).sum((2, 3)))

    every = np.nan_to_num(jax.jit(jax.vmap(score_volume))(rotations), nan=-np.inf)
    scores, indices = checked(jaxfit.exhaustive_search)(score_volume, rotations, batch_size=3)
    np.testing.assert_allclose(scores, every.max(0), atol=1e-6)
    np.testing.assert_array_equal(indices, every.argmax(0))
    assert scores[0, 0] == -np.inf


def test_the_public_operations_give_the_fft_engines_scores():
    settings, rotations = Settings(voxel=3.3), ops.rotations(90)
    problem = dense_problem(settings)
    # With a variance of 1 in the whole box, the two have the same variance floor.
    density = problem.filtered.density
    density = replace(density, values_zyx=density.values_zyx / density.values_zyx.std())
    problem = replace(problem, filtered=replace(problem.filtered, density=density))

    def score_volume(rotation):
        return ops.correlate(density.values_zyx, *(ops.rotate(cube, rotation) for cube in problem.cubes))

    ours, theirs = (
        jaxfit.exhaustive_search(score_volume, rotations),
        engines.search("fft", problem, rotations, settings),
    )
    np.testing.assert_allclose(ours.scores[problem.allowed_zyx], theirs.scores, atol=1e-3)
    assert (ours.rotation_indices[problem.allowed_zyx] == theirs.rotation_indices).mean() > 0.99


@pytest.mark.parametrize(
    ("function", "rotations"), [(jnp.trace, np.eye(3)), (lambda rotation: (rotation, 1.0), np.eye(3)[None])]
)
def test_wrong_arguments_get_one_line(function, rotations):
    with pytest.raises(jaxfit.InputError, match=r"^[^\n]+; [^\n]+$"):
        jaxfit.exhaustive_search(function, rotations)
