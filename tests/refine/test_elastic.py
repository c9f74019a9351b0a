"""The parts of the elastic refinement, each by itself."""

import bendable
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import jaxfit
from jaxfit import refine
from jaxfit.ops import spreading
from jaxfit.refine.elastic import Frames
from jaxfit.refine.likelihood import WeightedMap

SHAPE_ZYX = (8, 10, 12)
spread, gather = jax.jit(spreading.spread, static_argnums=2), jax.jit(spreading.gather)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def points(rng):
    """Indices (3, n) whose 27 voxels all lie in the box, and masses."""
    index_zyx = rng.uniform(0.6, np.subtract(SHAPE_ZYX, 1.6), (20, 3)).T
    return index_zyx.astype(np.float32), rng.uniform(1, 2, 20).astype(np.float32)


def test_spreading_keeps_the_mass_and_its_centre(points):
    index_zyx, masses = points
    values = np.asarray(spread(index_zyx, masses, SHAPE_ZYX))
    assert values.sum() == pytest.approx(masses.sum(), rel=1e-5)
    np.testing.assert_allclose((np.indices(SHAPE_ZYX) * values).sum((1, 2, 3)), index_zyx @ masses, rtol=1e-5)


def test_points_outside_the_box_are_left_out(points):
    index_zyx, masses = points
    index_zyx[0, 0], index_zyx[1, 1], index_zyx[2, 2] = -3, 8.6, 400
    assert spread(index_zyx, masses, SHAPE_ZYX).sum() == pytest.approx(masses[3:].sum(), rel=1e-5)
    found = gather(np.ones(SHAPE_ZYX, np.float32), index_zyx)
    np.testing.assert_allclose(found, np.arange(20) >= 3, atol=1e-6)


def test_gathering_is_the_transpose_of_spreading(points, rng):
    (index_zyx, masses), values = points, rng.normal(size=SHAPE_ZYX).astype(np.float32)
    one_way = np.vdot(spread(index_zyx, masses, SHAPE_ZYX), values)
    assert one_way == pytest.approx(np.vdot(masses, gather(values, index_zyx)), abs=1e-5)


def test_the_slope_of_gathering_equals_finite_differences(points, rng):
    index_zyx, values = points[0], rng.normal(size=SHAPE_ZYX).astype(np.float32)
    slopes = jax.jit(jax.grad(lambda index: spreading.gather(values, index).sum()))(index_zyx)
    steps = 2e-3 * np.eye(3, dtype=np.float32)[..., None]
    differences = [(gather(values, index_zyx + s) - gather(values, index_zyx - s)) / 4e-3 for s in steps]
    np.testing.assert_allclose(slopes, differences, atol=3e-3)


def test_the_gradient_of_the_misfit_equals_finite_differences(points, rng):
    (index_zyx, masses), origin_xyz, voxel_size = points, np.float32([5, -7, 11]), np.float32(2.5)
    cycles = np.meshgrid(*map(np.fft.fftfreq, SHAPE_ZYX[:2]), np.fft.rfftfreq(SHAPE_ZYX[2]), indexing="ij")
    radii = np.linalg.norm(cycles, axis=0)
    weights = ((1 + 4 * radii) * (radii < 0.42)).astype(np.float32)  # a band ends short of Nyquist
    observed = np.fft.rfftn(0.2 * rng.normal(size=SHAPE_ZYX), norm="ortho") * weights
    term = WeightedMap(observed.astype(np.complex64), 2 * weights, origin_xyz, voxel_size)
    measure = jax.jit(jax.value_and_grad(term.misfit))
    points_xyz = index_zyx[::-1] * voxel_size + origin_xyz[:, None]
    steps = 0.02 * np.eye(60, dtype=np.float32).reshape(60, 3, 20)
    differences = [(measure(points_xyz + s, masses)[0] - measure(points_xyz - s, masses)[0]) for s in steps]
    slopes = np.ravel(measure(points_xyz, masses)[1])
    assert abs(slopes).max() > 0.3
    np.testing.assert_allclose(slopes, np.divide(differences, 0.04), atol=0.01)


def test_descent_solves_an_ill_conditioned_quadratic(rng):
    axes = np.linalg.qr(rng.normal(size=(20, 20)))[0]
    hessian = (axes * np.geomspace(0.01, 100, 20) @ axes.T).astype(np.float32)
    best = rng.normal(size=20).astype(np.float32)
    terms = [lambda x: jnp.vdot(x - best, hessian @ (x - best)) / 2]
    found, _ = refine.minimise(
        terms, np.zeros(20, np.float32), optimiser=refine.lbfgs(), steps=1000, tolerance=1e-10
    )
    np.testing.assert_allclose(found, best, atol=0.01)  # steepest descent would need 50,000 rounds


@pytest.mark.slow
def test_a_researcher_bends_a_model_into_its_map_and_a_term_of_their_own_acts():
    straight = bendable.centred(bendable.chain(100, 4, 70, seed=1))
    truth, model = bendable.swung(straight, 102, 12), bendable.model(straight)
    bending = refine.prepare_bending(bendable.density(truth), [model], bendable.RESOLUTION, stiffness=0.5)
    np.testing.assert_allclose(bending.place(bending.start, 0), model.positions_xyz, atol=1e-4)

    def last_atom_stays(frames):
        return 50 * jnp.sum((bending.place(frames, 0)[-1] - model.positions_xyz[-1]) ** 2)

    free_xyz, held_xyz = (
        bending.place(
            refine.minimise(terms, bending.start, optimiser=refine.lbfgs(), steps=100).parameters, 0
        )
        for terms in (bending.terms, [*bending.terms, last_atom_stays])
    )
    assert bendable.error(straight, truth) > 2.5
    assert bendable.error(bendable.changed(straight, xyz=free_xyz), truth) < 1
    free_shift, held_shift = (
        np.linalg.norm(xyz[-1] - model.positions_xyz[-1]) for xyz in (free_xyz, held_xyz)
    )
    assert held_shift < 0.3 < 2 < free_shift


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("map.mrc", [], 8), "the map is of type str"), ((bendable.density, "a.pdb", 8), "no list of models")],
)
def test_what_cannot_be_bent_gets_one_line(arguments, cause):
    density, models, resolution = arguments
    with pytest.raises(jaxfit.InputError, match=cause):
        refine.prepare_bending(
            density(bendable.chain(20)) if callable(density) else density, models, resolution
        )


def test_frames_hold_any_rotation_and_half_turns_too():
    rotations = np.concatenate(
        [Rotation.random(200, rng=0).as_matrix(), Rotation.create_group("O").as_matrix()]
    )
    frames = Frames.of(rotations, np.zeros((len(rotations), 3)))
    np.testing.assert_allclose(np.linalg.norm(frames.quaternions, axis=0), 1)
    np.testing.assert_allclose(frames.matrices(slice(None)), rotations, atol=1e-12)
