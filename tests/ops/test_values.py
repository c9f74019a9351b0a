"""The operations against SciPy, NumPy and closed forms."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import planted
import pytest
from scipy import ndimage

import jaxfit
from jaxfit import ops, refine
from jaxfit.ops.spectra import spectrum

rng = np.random.default_rng(0)


def test_a_quarter_turn_about_z_takes_x_to_y():
    volume = np.zeros((3, 6, 6))
    volume[0, 3, 5] = 1  # at x = 2.5, y = 0.5 from the middle
    turned = jax.jit(ops.rotate)(volume, np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]]))
    assert np.argwhere(np.asarray(turned) > 1e-6).tolist() == [[0, 5, 2]]


@pytest.mark.parametrize("score", ["ncc", "cc"])
def test_correlation_equals_scipys_up_to_the_faces_and_ignores_the_maps_scale(score):
    values, template, mask = rng.normal(size=(7, 8, 9)), rng.normal(size=(3, 4, 5)), rng.random((3, 4, 5))
    values /= values.std()

    def sums(taps, power=1):
        return ndimage.correlate(values**power, taps, mode="constant")

    weights = mask / mask.sum()
    centred = template - (weights * template).sum()
    expected = {
        "cc": sums(template) / np.sqrt(mask.sum() * (template**2).sum()),
        "ncc": sums(weights * centred)
        / np.sqrt((weights * centred**2).sum() * (sums(weights, 2) - sums(weights) ** 2)),
    }
    found = jax.jit(ops.correlate, static_argnums=3)(1e-4 * values, template, mask, score)
    np.testing.assert_allclose(found, expected[score], atol=1e-5)


def test_blur_equals_scipys_and_none_changes_nothing():
    values, blur = rng.random((9, 10, 11), np.float32), jax.jit(ops.blur)
    expected = ndimage.gaussian_filter(values, 1.3, mode="constant", truncate=6)
    np.testing.assert_allclose(blur(values, 1.3), expected, atol=1e-6)
    np.testing.assert_array_equal(blur(values, 0.0), values)


def test_resampling_by_default_fills_the_same_box():
    def wave(shape):
        z, _, x = ((np.arange(size) + 0.5) / size for size in shape)
        return np.cos(2 * np.pi * z)[:, None, None] * np.ones((shape[1], 1)) * np.cos(3 * np.pi * x)

    found = jax.jit(ops.resample, static_argnums=1)(wave((12, 4, 10)), (6, 5, 20))
    np.testing.assert_allclose(found, wave((6, 5, 20)), atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 8, 8), (8, 11, 9)])
def test_fsc_equals_sums_over_the_whole_spectrum(shape):
    a = rng.normal(size=shape)
    b = a + rng.normal(size=shape)
    first, second = np.fft.fftn(a), np.fft.fftn(b)
    shells = np.rint(8 * np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"), axis=0))
    expected = [
        np.vdot(first[ring], second[ring]).real / np.linalg.norm(first[ring]) / np.linalg.norm(second[ring])
        for ring in (shells == shell for shell in range(5))
    ]
    fsc = jax.jit(ops.fsc)
    np.testing.assert_allclose(fsc(a, b), expected, atol=1e-5)
    assert not fsc(a, 0 * b).any()


def correlation_with(density, positions_xyz):
    grid = density.values_zyx.shape, density.voxel_size, density.origin_xyz
    simulated = ops.density(positions_xyz, planted.model().masses, planted.RESOLUTION, *grid)
    return jnp.corrcoef(simulated.ravel(), density.values_zyx.ravel())[0, 1]


def test_the_gradient_of_a_correlation_by_atoms_agrees_with_finite_differences():
    xyz, atoms = planted.placed(planted.model(), 0) + 1.1, np.arange(0, 700, 100)
    with jax.enable_x64():
        correlation = jax.jit(jax.value_and_grad(lambda xyz: correlation_with(planted.density(), xyz)))
        differences = np.zeros((len(atoms), 3))
        for row, axis in np.ndindex(differences.shape):
            step = np.zeros_like(xyz)
            step[atoms[row], axis] = 1e-4
            differences[row, axis] = (
                float(correlation(xyz + step)[0]) - float(correlation(xyz - step)[0])
            ) / 2e-4
        assert abs(differences).min() > 1e-8
        np.testing.assert_allclose(np.asarray(correlation(xyz)[1])[atoms], differences, rtol=1e-4)


@pytest.mark.parametrize("error", [-0.02, 0.02])
def test_gradient_descent_finds_the_voxel_size_from_two_percent_off(error):
    """The map was made by SciPy, with noise."""
    xyz = np.concatenate([planted.placed(planted.model(), copy) for copy in range(2)])
    density, masses = planted.density(), np.tile(planted.model().masses, 2)

    def misfit(voxel_size):
        simulated = ops.density(
            xyz, masses, planted.RESOLUTION, planted.SHAPE_ZYX, voxel_size, density.origin_xyz
        )
        return -jnp.corrcoef(simulated.ravel(), density.values_zyx.ravel())[0, 1]

    found, _ = refine.minimise([misfit], planted.VOXEL * (1 + error), optimiser=optax.sgd(0.02), steps=40)
    assert found == pytest.approx(planted.VOXEL, rel=0.002)


def test_a_map_is_a_pytree_with_a_gradient_by_its_voxel_size_and_origin():
    density = jaxfit.DensityMap(
        np.indices((4, 5, 6))[2].astype(np.float32), 2.0, (1.0, 0.0, 0.0), name="ramp"
    )

    def value_at_a_point(density):  # (6 − origin x) / voxel size
        return ops.interpolate(density.values_zyx, density.to_index_zyx(np.array([6.0, 3, 3])))

    value, slope = jax.jit(jax.value_and_grad(value_at_a_point))(density)
    assert (value, slope.voxel_size, slope.origin_xyz, slope.name) == (2.5, -1.25, (-0.5, 0, 0), "ramp")
    both = jax.tree.map(lambda *leaves: np.stack(leaves), density, replace(density, voxel_size=2.5))
    assert jax.jit(jax.vmap(value_at_a_point))(both).tolist() == [2.5, 2]


@pytest.mark.parametrize("transform", [lambda function: function, jax.grad], ids=["value", "gradient"])
def test_no_two_ffts_of_a_correlation_can_run_at_once(transform):
    """On two cores, XLA would deadlock."""
    arrays = [rng.random(shape, np.float32) for shape in ((6, 6, 6), (3, 3, 3), (3, 3, 3))]
    lowered = jax.jit(transform(lambda arrays: ops.correlate(*arrays).sum())).lower(arrays)
    ffts, ffts_before = [], {}
    for line in lowered.compile().as_text().split("ENTRY")[1].splitlines():
        if found := re.match(r"\s+(?:ROOT )?(%\S+) = (.*)", line):
            name, rest = found.groups()
            ffts_before[name] = set().union(
                *(ffts_before.get(used, ()) for used in re.findall(r"%[\w.-]+", rest))
            )
            if " fft(" in rest:
                assert ffts_before[name] == set(ffts)
                ffts.append(name)
                ffts_before[name].add(name)
    assert len(ffts) >= 6


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("blur", (1.4,)),
        ("laplacian", ()),
        ("resample", ((4, 5, 6), 1.7, np.array([0.3, -0.2, 1.0]), 0.8)),
        ("interpolate", (np.random.default_rng(1).uniform(-2, 12, (7, 8, 3)),)),
    ],
)
def test_numpy_gives_what_jax_gives(name, arguments):
    operation, volume = getattr(ops, name), rng.normal(size=(9, 10, 11)).astype(np.float32)
    by_numpy, by_jax = (
        operation(volume, *arguments, xp=np),
        jax.jit(lambda x: operation(x, *arguments))(volume),
    )
    assert type(by_numpy) is np.ndarray
    assert by_jax.dtype == by_numpy.dtype == np.float32
    np.testing.assert_allclose(by_jax, by_numpy, atol=1e-5)


def test_simulate_gives_ops_density_also_where_atoms_leave_the_box():
    model = planted.model()
    like = jaxfit.DensityMap(np.ones((8, 9, 10)), 2.0, (-7.0, -5.0, -9.0))
    with pytest.warns(jaxfit.InputWarning, match="outside the box"):
        simulated = jaxfit.simulate(model, 7, like=like).values_zyx
    traced = jax.jit(ops.density, static_argnums=3)(
        model.positions_xyz, model.masses, 7, (8, 9, 10), 2, like.origin_xyz
    )
    assert simulated.max() > 0.5
    np.testing.assert_allclose(traced, simulated, atol=1e-5)


@pytest.mark.parametrize("shape", [(130, 100, 97), (5, 200, 3)])
def test_numpy_gives_the_same_in_slabs_and_bands(shape):
    volume = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    calls = [
        (ops.blur, 1.3),
        (ops.laplacian,),
        (ops.resample, (40, 110, 30)),
        (ops.resample, (140, 120, 100)),
    ]
    for function, *words in calls:
        np.testing.assert_allclose(function(volume, *words, xp=np), function(volume, *words), atol=2e-4)
    padded = np.add(shape, 2).tolist()
    np.testing.assert_allclose(
        spectrum(volume, padded), np.fft.rfftn(volume, padded, (0, 1, 2), "ortho"), atol=1e-5
    )
