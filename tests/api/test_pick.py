"""`jaxfit.pick` and its command, on a tiny simulated tomogram with gold and a vesicle."""

import gzip
import json
import shutil
import weakref
from dataclasses import replace

import gemmi
import mrcfile
import numpy as np
import pytest
import tomograms
from scipy import ndimage
from scipy.spatial.transform import Rotation
from tomograms import (
    COPIES,
    SHAPE_ZYX,
    TILTS,
    VOXEL_SIZE,
    judged,
    model,
    pick,
    result,
    simulated,
    with_values,
)

import jaxfit
from experiments.picking import plain_scores
from jaxfit.api import pick as api
from jaxfit.cli import main
from jaxfit.cli.terminal import TerminalMonitor
from jaxfit.jobs.tile_search import Particle
from jaxfit.maps.tomogram import Imaging
from jaxfit.models.body import body_of_atoms
from jaxfit.search import tiles
from jaxfit.studies.tomograms import USUAL_IMAGING, simulate_tomogram

slow = pytest.mark.slow


def assert_all_found(picks, truth=None, angle_deg=4):
    figures = judged(picks, truth)
    assert figures["f1"] == 1
    assert figures["median_angle_deg"] < angle_deg


def test_every_particle_is_picked_off_the_grid_and_nothing_else():
    (picks,) = result().tomograms
    assert_all_found(picks)
    assert judged(picks)["median_shift_voxels"] < 0.2
    assert picks.details["angle_deg"] > 12  # far coarser than the error
    assert (picks.contrast, result().warnings) == ("dark", ())
    assert picks.false_share < 0.05
    assert np.corrcoef(result().average.values_zyx.ravel(), result().template.values_zyx.ravel())[0, 1] > 0.4


def test_the_folder_holds_what_relion_reads(tmp_path):
    jaxfit.write_result(replace(result(), relion5=True), tmp_path)
    (picks,), block = result().tomograms, gemmi.cif.read(str(tmp_path / "particles.star"))["particles"]

    def columns(*names):
        return np.array([list(block.find_values(f"_rln{name}")) for name in names], float).T

    positions_xyz = columns("CoordinateX", "CoordinateY", "CoordinateZ")
    np.testing.assert_allclose(positions_xyz, picks.positions_xyz, atol=1e-3)
    centred_xyz = columns(*(f"CenteredCoordinate{axis}Angst" for axis in "XYZ"))
    np.testing.assert_allclose(centred_xyz, (positions_xyz - [33, 33, 21]) * VOXEL_SIZE, atol=0.01)
    # RELION's angles turn the axes, so the reference's density turns by the inverse.
    turns = Rotation.from_euler("ZYZ", columns("AngleRot", "AngleTilt", "AnglePsi"), degrees=True).inv()
    np.testing.assert_allclose(turns.as_matrix(), picks.rotations, atol=1e-4)
    assert set(block.find_values("_rlnTomoName")) == {"tomogram"}

    stored = jaxfit.read_result(tmp_path)
    assert (stored.record["format_version"], stored.record["job"], len(stored.rows)) == (1, "pick", COPIES)
    assert stored.record["tomograms"][0]["cut_off"] == picks.cut_off
    assert mrcfile.validate(tmp_path / "tomogram_scores.mrc")
    scores = jaxfit.read_map(tmp_path / "tomogram_scores.mrc").values_zyx
    np.testing.assert_allclose(scores, picks.score_map().values_zyx, rtol=1e-3)
    template = jaxfit.read_map(tmp_path / "template.mrc").values_zyx
    np.testing.assert_allclose(ndimage.center_of_mass(template), len(template) // 2, atol=0.02)
    assert "<circle" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def words(tmp_path):
    return ["pick", *tomograms.write_inputs(tmp_path), "-d", str(tmp_path / "out")]


def changed_header(path, **fields):
    with mrcfile.open(path, "r+") as mrc:
        for name, value in fields.items():
            setattr(mrc, name, value)


REFUSALS = {
    "voxel size of 1 Å": lambda folder: changed_header(folder / "cell.rec", voxel_size=1),
    "if they are cubes": lambda folder: changed_header(folder / "cell.rec", voxel_size=(10, 10, 20)),
    "voxels across": lambda _: ["--voxel-size", "1"],
    "is truncated": lambda folder: (folder / "cell.rec").write_bytes(
        (folder / "cell.rec").read_bytes()[:9000]
    ),
    "line 2 of cell.rawtlt": lambda folder: (folder / "cell.rawtlt").write_text("-60\nsixty\n"),
    "2 sets of tilts for one tomogram": lambda folder: ["--tilts", str(folder / "cell.rawtlt")],
    "defocus is 30000": lambda _: ["--defocus", "30000"],
    "defocus is -3": lambda _: ["--defocus", "-3"],
    "voltage is 300000": lambda _: ["--voltage", "300000"],
    "e/Å² in all": lambda _: ["--dose", "120"],
    "no point group": lambda _: ["--symmetry", "helical"],
    "number of particles is 0": lambda _: ["-n", "0"],
    "the same box": lambda folder: (
        mrcfile.write(folder / "mask.mrc", np.ones((66, 42, 66), np.int8))
        or ["--mask", str(folder / "mask.mrc")]
    ),
    "nowhere above zero": lambda folder: (
        mrcfile.write(folder / "mask.mrc", np.zeros(SHAPE_ZYX, np.int8))
        or ["--mask", str(folder / "mask.mrc")]
    ),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_bad_input_gets_one_line_and_leaves_nothing(words, tmp_path, capsys, cause):
    more = REFUSALS[cause](tmp_path)
    assert main(words + (more if isinstance(more, list) else [])) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


def test_a_bad_second_tomogram_is_refused_before_the_first_is_searched(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "pick_tomogram", None)
    with pytest.raises(jaxfit.InputError, match=r"absent\.mrc does not exist"):
        pick([simulated().tomogram, tmp_path / "absent.mrc"])


def test_a_forgotten_model_is_noticed():
    wide = replace(simulated().tomogram, voxel_size=20.0)
    with pytest.raises(jaxfit.InputError, match="like a tomogram"):
        pick(wide, template=wide)


@slow
def test_the_scores_and_the_best_peaks_are_those_of_the_plain_fft_search():
    particle = Particle(body_of_atoms(model()), "lump", np.eye(3)[None])
    plain = np.asarray(plain_scores(simulated().tomogram, USUAL_IMAGING, particle, 25))
    scores = pick(angle=25).tomograms[0].score_map().values_zyx
    # They differ only since the reference whitens the tomogram as a whole.
    assert np.median(abs(scores - plain)[scores != 0]) < 0.03
    for centre_zyx in np.rint(simulated().positions_xyz[:, ::-1]).astype(int):
        near = tuple(map(slice, centre_zyx - 2, centre_zyx + 3))
        assert scores[near].argmax() == plain[near].argmax()
        assert scores[near].max() == pytest.approx(plain[near].max(), abs=0.15)


@slow
def test_either_contrast_gives_the_same_picks_even_if_the_first_guess_is_wrong(monkeypatch):
    from jaxfit.jobs import tile_search

    expected_xyz = result().tomograms[0].positions_xyz
    bright, measure = with_values(-simulated().tomogram.values_zyx), tile_search.measure_noise
    for skewness in (1, -1):
        monkeypatch.setattr(
            tile_search, "measure_noise", lambda *given, s=skewness: measure(*given)._replace(skewness=s)
        )
        (picks,) = pick(bright).tomograms
        assert picks.contrast == "bright"
        np.testing.assert_allclose(picks.positions_xyz, expected_xyz, atol=1e-3)


@slow
def test_a_tomogram_of_the_wrong_hand_gets_a_warning():
    with pytest.warns(jaxfit.InputWarning, match="mirror image of lump fits tomogram clearly better"):
        assert pick(with_values(simulated().tomogram.values_zyx[::-1])).tomograms[0].contrast == "dark"


@slow
@pytest.mark.parametrize("seed", range(3))
def test_gold_membranes_and_noise_are_no_particles(seed):
    assert len(pick(simulated(copies=0, seed=seed).tomogram).tomograms[0].scores) <= 1


@slow
def test_a_tomogram_without_noise_shows_its_wedge_and_its_particles():
    found = pick(simulated(noise=0).tomogram)
    assert found.warnings == ()
    assert_all_found(found.tomograms[0], angle_deg=1)


@slow
def test_white_noise_gives_no_picks_and_a_whole_folder(tmp_path):
    with pytest.warns(jaxfit.InputWarning, match="missing wedge"):
        found = pick(with_values(np.random.default_rng(0).normal(size=SHAPE_ZYX)))
    jaxfit.write_result(found, tmp_path)
    stored = jaxfit.read_result(tmp_path)
    assert (stored.rows, stored.record["tomograms"][0]["cut_off"]) == ([], None)


@slow
def test_another_molecule_of_the_same_size_is_not_picked():
    truth = simulate_tomogram([model(), model(1)], COPIES, SHAPE_ZYX, VOXEL_SIZE, 0.2)
    assert_all_found(pick(truth.tomogram).tomograms[0], truth)


@slow
@pytest.mark.parametrize(
    ("dtype", "offset"), [(np.int8, 0), (np.int16, 0), (np.uint16, 30000), (np.float16, 0)]
)
def test_small_number_types_give_the_same_picks(tmp_path, dtype, offset):
    values = simulated().tomogram.values_zyx
    scaled = np.clip(values / values.std() * 25, -127, 127) + offset
    mrcfile.write(tmp_path / "a.mrc", scaled.round().astype(dtype), voxel_size=VOXEL_SIZE)
    assert_all_found(pick(tmp_path / "a.mrc").tomograms[0])


@slow
def test_a_low_pass_a_gradient_and_an_empty_border_change_little():
    values = ndimage.gaussian_filter(simulated().tomogram.values_zyx, 1.0, mode="wrap")
    values += values.std() * np.linspace(0, 5, SHAPE_ZYX[2], dtype=np.float32)
    values[:, :2] = values.mean()
    assert_all_found(pick(with_values(values)).tomograms[0])


@slow
def test_a_tomogram_that_imod_has_not_turned_is_searched_as_it_lies():
    quarter = Rotation.from_euler("x", 90, degrees=True).as_matrix()  # takes y to z, and z to −y
    turned = with_values(np.swapaxes(simulated().tomogram.values_zyx, 0, 1)[:, ::-1])
    with pytest.warns(jaxfit.InputWarning, match="beam along y and the tilt axis along z"):
        (picks,) = pick(turned).tomograms
    positions_xyz = simulated().positions_xyz @ quarter.T + [0, SHAPE_ZYX[0] - 1, 0]
    assert_all_found(
        picks, simulated()._replace(positions_xyz=positions_xyz, rotations=quarter @ simulated().rotations)
    )


@slow
def test_a_range_of_either_sign_a_dose_and_no_defocus():
    tilts = tuple(np.arange(-51.0, 67, 3))
    truth = simulated(imaging=Imaging(tilts, 4.0, doses=tuple(2 * abs(np.array(tilts) - 7))))
    (picks,) = pick(truth.tomogram, tilts=(-66, 51), defocus=None, dose=3).tomograms
    assert picks.details["tilt_range_deg"] == [-51, 66]
    assert_all_found(picks, truth)


@slow
@pytest.mark.parametrize("sign", [1, -1])
def test_a_map_of_either_contrast_is_a_template(sign):
    density = jaxfit.simulate(model(), 12)
    assert_all_found(pick(template=replace(density, values_zyx=sign * density.values_zyx)).tomograms[0])


@slow
def test_a_mask_at_another_binning_limits_the_search_and_a_count_overrides_the_cut_off():
    mask_zyx = np.zeros(np.floor_divide(SHAPE_ZYX, 2))
    mask_zyx[..., :17] = 1
    (picks,) = pick(mask=jaxfit.DensityMap(mask_zyx, 1.0), particles=12).tomograms
    inside = np.count_nonzero(simulated().positions_xyz[:, 0] < 33.5)
    assert 0 < inside < COPIES
    assert (len(picks.scores), judged(picks)["recall"] * COPIES) == (12, inside)
    assert picks.positions_xyz[:, 0].max() < 35
    assert picks.false_share == pytest.approx(1 - inside / 12, abs=0.15)


@slow
def test_symmetry_about_any_axis_cuts_the_rotations():
    arm_xyz = 0.55 * model().positions_xyz[::3] + [27, 0, 0]
    ring_xyz = np.concatenate([turn.apply(arm_xyz) for turn in Rotation.create_group("C3")])
    ring = jaxfit.make_model(Rotation.from_rotvec([1, 0.3, 0]).apply(ring_xyz) + 50, model().masses)
    truth = simulate_tomogram([ring], COPIES, SHAPE_ZYX, VOXEL_SIZE, 0.15)
    (picks,) = pick(truth.tomogram, ring, symmetry="C3", angle=15).tomograms
    assert picks.details["rotations"] == pytest.approx(len(jaxfit.ops.rotations(15)) / 3, rel=0.03)
    assert judged(picks, truth)["f1"] == 1


@slow
def test_a_fine_tomogram_is_searched_on_a_coarser_grid_and_picked_in_its_own_voxels():
    voxel_size = 2.0  # binned by two, and then searched on three voxels for every four
    shape_zyx = [round(side / voxel_size) for side in (240, 400, 400)]
    truth = simulate_tomogram([model()], 4, shape_zyx, voxel_size, 0.3, seed=1)
    (picks,) = pick(truth.tomogram, angle=15).tomograms
    assert picks.score_map().voxel_size == pytest.approx(16 / 3)
    assert_all_found(picks, truth)
    assert judged(picks, truth)["median_shift_voxels"] * voxel_size < 1.5


@slow
def test_several_tomograms_are_read_one_at_a_time_into_one_table(words, tmp_path, monkeypatch, capsys):
    (tmp_path / "day 2").mkdir()
    with (
        gzip.open(tmp_path / "day 2/cell.rec.gz", "wb") as packed,
        (tmp_path / "cell.rec").open("rb") as plain,
    ):
        shutil.copyfileobj(plain, packed)
    search, earlier = api.pick_tomogram, []

    def watched(tomogram, *others):
        assert all(values() is None for values in earlier)
        earlier.append(weakref.ref(tomogram.values_zyx.base))
        return search(tomogram, *others)

    monkeypatch.setattr(api, "pick_tomogram", watched)
    assert main([words[0], str(tmp_path / "day 2/cell.rec.gz"), *words[1:], "--defocus", "3", "3"]) == 0
    names = [row["tomogram"] for row in jaxfit.read_result(tmp_path / "out").rows]
    assert names == ["day_2_cell"] * COPIES + [f"{tmp_path.name}_cell"] * COPIES
    assert capsys.readouterr().out.count(" dark ") == 2


@slow
def test_small_tiles_give_the_same_picks_and_an_interrupted_search_resumes(
    words, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tiles, "SIDES", (48,))
    steps, words = [], [*words, "--defocus", "3"]

    def advance(self, what, done, total):
        steps.append((done, total))
        if len(steps) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(TerminalMonitor, "advance", advance)
    assert main(words) == 130
    assert "work so far is saved" in capsys.readouterr().err
    assert main(words) == 0
    assert "Resuming" in capsys.readouterr().err
    assert steps == sorted(set(steps))
    assert steps[0][0] < steps[-1][0] == steps[-1][1]
    rows = jaxfit.read_result(tmp_path / "out").rows
    positions_xyz = sorted([float(row[axis]) for axis in "xyz"] for row in rows)
    np.testing.assert_allclose(positions_xyz, sorted(result().tomograms[0].positions_xyz.tolist()), atol=0.1)
    assert json.loads((tmp_path / "out/run.json").read_text())["tomograms"][0]["tilt_range_deg"] == [
        TILTS[0],
        TILTS[-1],
    ]


@slow
def test_a_particle_beside_something_loud_keeps_its_score():
    (alone,), values = result().tomograms, simulated().tomogram.values_zyx.copy()
    index = np.linalg.norm(alone.positions_xyz[:4] - [33, 33, 21], axis=1).argmin()
    z, y, x = np.rint(alone.positions_xyz[index, ::-1] + [0, 5, 5]).astype(int)
    values[z, y, x] -= 100 * values.std()
    (picks,) = pick(with_values(values)).tomograms
    same = np.linalg.norm(picks.positions_xyz - alone.positions_xyz[index], axis=1) < 1
    assert picks.scores[same] > 0.6 * alone.scores[index]
