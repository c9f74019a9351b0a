from dataclasses import replace
from functools import partial

import jax
import numpy as np
import planted
import pytest
from scipy import ndimage
from search_cases import body, dense_problem

from jaxfit.jobs.candidates import Search
from jaxfit.ops.rotation_sets import icosahedral_rotations, uniform_rotations
from jaxfit.ops.scores import VARIANCE_FLOOR
from jaxfit.parallel import sharding
from jaxfit.search import engines
from jaxfit.search.lowrank import engine as lowrank
from jaxfit.search.lowrank import exact, exact_kernel, products
from jaxfit.search.lowrank.basis import make_bases
from jaxfit.search.peaks import keep_apart, watershed_peaks
from jaxfit.settings import CHOICES, Settings

COARSE = Settings(voxel=3.3)


def direct_score(problem, rotation, position, score):
    """The paper's formulas as one float64 sum, with SciPy's interpolation and no padding tricks."""
    offsets = np.indices(problem.cubes[0].shape).reshape(3, -1) - problem.radius
    offsets = offsets[:, (offsets**2).sum(0) <= problem.radius**2]
    source = (rotation.T @ offsets[::-1])[::-1] + problem.radius
    template, mask = (
        ndimage.map_coordinates(c.astype(float), source, order=1, mode="grid-constant") for c in problem.cubes
    )
    level = problem.filtered.density
    centre = np.rint(level.to_index_zyx(problem.centres_xyz(np.array([position]))[0]))
    values = ndimage.map_coordinates(
        level.values_zyx.astype(float), offsets + centre[:, None], order=0, mode="grid-constant"
    )
    if score.startswith("cc"):
        return template @ values / np.sqrt(mask.sum() * (template @ template))
    (template_variance, covariance), (_, variance) = np.cov(template, values, aweights=mask, ddof=0)
    return covariance / np.sqrt(template_variance * max(variance, VARIANCE_FLOOR))


def assert_scores_are_true(engine, settings, tolerance):
    problem, rotations = dense_problem(settings), uniform_rotations(5)
    with jax.enable_x64(settings.precision == "double"):
        found = engines.search(engine, problem, rotations, settings)
    # The first and last positions lie at the box's faces, where a wrap-around would show.
    for position in [found.scores.argmax(), *np.linspace(0, problem.position_count - 1, 12).astype(int)]:
        scores = [direct_score(problem, rotation, position, settings.score) for rotation in rotations]
        assert found.scores[position] == pytest.approx(
            scores[found.rotation_indices[position]], abs=tolerance
        )
        assert found.scores[position] > max(scores) - (0.05 if engine == "lowrank" else tolerance)


@pytest.mark.parametrize("engine", ["fft", "lowrank"])
@pytest.mark.parametrize(
    "changes", [*({"score": score} for score in CHOICES["score"]), {"core_weighted": True}], ids=str
)
def test_each_score_equals_a_direct_sum(engine, changes):
    assert_scores_are_true(engine, replace(COARSE, **changes), 1e-4)


@pytest.mark.parametrize(("engine", "tolerance"), [("fft", 1e-10), ("lowrank", 1e-10), ("pruned", 2e-3)])
def test_double_precision(engine, tolerance):
    assert_scores_are_true(engine, replace(COARSE, precision="double"), tolerance)


@pytest.mark.parametrize("score", ["ncc", "ncc-laplacian"])
def test_ncc_stays_bounded_where_the_map_is_flat(score):
    values = planted.density().values_zyx
    plateau = replace(planted.density(), values_zyx=np.where(values > 0.15, np.minimum(values, 0.3), 0))
    settings = replace(COARSE, score=score)
    problem = dense_problem(settings, plateau)
    everywhere = replace(problem, allowed_zyx=np.ones_like(problem.allowed_zyx))
    scores = engines.search("fft", everywhere, uniform_rotations(4), settings).scores
    assert np.abs(scores).max() <= 1
    assert abs(scores[0]) < 0.2 < scores.max()  # a corner, in solvent


@pytest.mark.parametrize(("voxel", "step"), [(2.5, 3), (1.25, 101)])
def test_the_fast_engines_find_the_peaks_of_the_reference(voxel, step):
    """At 1.25 Å the map is oversampled, and both fast engines drop most of its frequencies."""
    settings, rotations = Settings(voxel=voxel), icosahedral_rotations(20.0)[::step]
    problem = dense_problem(settings)
    if voxel < 2:  # half of the map is enough, and twice as fast
        problem = replace(
            problem, allowed_zyx=problem.allowed_zyx & (np.arange(problem.allowed_zyx.shape[2]) < 30)
        )
    peaks = {}
    for engine in engines.ENGINES:
        search = Search(
            body(), problem, rotations, engine, engines.search(engine, problem, rotations, settings)
        )
        peaks[engine] = search.poses(search.peaks(8))
    for engine in ("lowrank", "pruned"):
        np.testing.assert_allclose(peaks[engine].scores, peaks["fft"].scores, atol=0.005)
        apart = abs(peaks[engine].centres_xyz[:, None] - peaks["fft"].centres_xyz).max(2)
        assert apart.min(0).max() <= 1.001 * voxel


def test_ranks_follow_the_tolerance_and_the_error_follows_the_ranks():
    problem = dense_problem(COARSE)
    loose, tight = make_bases(problem, 0.1), make_bases(problem, 0.01)
    assert all(a.rank < b.rank for a, b in zip(loose, tight, strict=True))
    assert tight[0].dropped <= 0.01 < loose[0].dropped <= 0.1
    errors = [
        engines.search("lowrank", problem, uniform_rotations(64), s).details["error_99_percent"]
        for s in (COARSE, Settings())
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize(("engine", "sizes"), [("fft", (1, 3)), ("lowrank", (64, 200))])
def test_the_batch_size_changes_nothing(engine, sizes):
    problem, rotations = dense_problem(COARSE), uniform_rotations(37)
    a, b = (engines.search(engine, problem, rotations, replace(COARSE, batch_size=size)) for size in sizes)
    np.testing.assert_allclose(a.scores, b.scores, atol=1e-5)
    np.testing.assert_array_equal(a.rotation_indices, b.rotation_indices)


def test_running_out_of_memory_halves_the_batch_and_loses_nothing():
    sizes = []

    def doubled(_, batch):
        sizes.append(len(batch))
        if len(batch) > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return 2 * batch

    np.testing.assert_array_equal(
        sharding.map_items(doubled, (), np.arange(21), batch_size=16), 2 * np.arange(21)
    )
    assert sizes == [16, 8, 4]


def test_the_pallas_kernel_agrees_with_plain_xla_when_interpreted():
    pytest.importorskip(
        "jax.experimental.pallas.triton", reason="this JAX has no Triton backend; XLA is used"
    )
    rng = np.random.default_rng(0)
    shapes = [((1024, rank), (rank, 128), scale) for rank, scale in ((128, 0.1), (64, 0.1), (64, 0.3))]
    pairs = [[rng.uniform(0, scale, shape).astype(np.float16) for shape in both] for *both, scale in shapes]
    fused = jax.jit(partial(products.block_winners_pallas, interpret=True))(pairs)
    np.testing.assert_allclose(fused, products.block_winners_xla(pairs), atol=1e-4)


@pytest.mark.parametrize("score", ["cc", "ncc", "ncc-laplacian"])
def test_the_rescoring_kernel_equals_a_direct_sum_when_interpreted(score, monkeypatch):
    pytest.importorskip(
        "jax.experimental.pallas.triton", reason="this JAX has no Triton backend; XLA is used"
    )
    monkeypatch.setattr(exact, "can_fuse", lambda: True)
    monkeypatch.setattr(exact, "FUSED_BATCH", 2)
    monkeypatch.setattr(exact_kernel, "score_groups", partial(exact_kernel.score_groups, interpret=True))
    problem, rotations = dense_problem(replace(COARSE, score=score)), uniform_rotations(3)
    positions, indices = np.linspace(0, problem.position_count - 1, 12).astype(int), np.arange(12) // 10 * 2
    expected = [
        direct_score(problem, rotations[i], p, score) for i, p in zip(indices, positions, strict=True)
    ]
    np.testing.assert_allclose(
        exact.exact_scores(problem, rotations, positions, indices), expected, atol=1e-4
    )


@pytest.mark.parametrize("count", [0, 5, 300, 1000])
def test_points_kept_apart_are_those_that_a_plain_loop_keeps(count):
    points, expected = np.random.default_rng(0).random((900, 3)), []
    for index, point in enumerate(points):
        if (np.linalg.norm(points[expected] - point, axis=1) >= 0.1).all():
            expected.append(index)
    assert keep_apart(points, 0.1, count) == expected[:count]


def test_watershed_peaks_are_one_to_a_basin_and_keep_their_distance():
    problem = dense_problem(COARSE)
    problem = replace(problem, allowed_zyx=np.ones_like(problem.allowed_zyx))
    summits = np.array([[5, 5, 5], [5, 5, 9], [12, 14, 20]])
    hills = [
        height - np.linalg.norm(problem.positions_zyx.T - at, axis=1)
        for height, at in zip((3, 2, 1), summits, strict=True)
    ]
    for separation, expected in ((2, summits), (5, summits[[0, 2]])):
        found = watershed_peaks(problem, np.max(hills, 0), separation_voxels=separation, count=10)
        np.testing.assert_array_equal(problem.positions_zyx[:, found].T, expected)


def test_auto_takes_lowrank_for_many_rotations_and_a_transform_for_few():
    problem = dense_problem(Settings(voxel=1.25))
    assert engines.choose_engine(problem, 92_160, Settings()) == "lowrank"
    assert engines.choose_engine(problem, 4, Settings()) != "lowrank"
    assert engines.choose_engine(problem, 92_160, Settings(rotation="texture-model")) != "lowrank"


@pytest.mark.parametrize(("score", "fits"), [("cc", True), ("cc-laplacian", False)])
def test_auto_goes_by_the_measured_rank_where_the_guess_rules_lowrank_out(monkeypatch, score, fits):
    monkeypatch.setattr(lowrank, "LARGEST_TABLES", 4 * 92_160 * 80)  # room for a rank of about 80
    settings = Settings(voxel=planted.VOXEL, score=score)
    problem = dense_problem(settings)
    assert lowrank.operations(problem, 92_160) == np.inf
    assert (engines.choose_engine(problem, 92_160, settings) == "lowrank") == fits
