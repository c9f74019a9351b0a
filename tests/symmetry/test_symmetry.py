"""Symmetries that were planted in maps are found where they were planted, and no others."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from experiments import symmetry_detection as maps
from experiments.symmetry_detection import Helix
from jaxfit import DensityMap, InputError, read_map, read_model
from jaxfit.maps.envelope import make_target
from jaxfit.maps.simulation import point_density
from jaxfit.models.body import Poses
from jaxfit.symmetry import check_symmetry_name, find_symmetry, point_group

RESOLUTION = 10.0
ACTIN, ACTIN_RADIUS = Helix(-166.6, 27.5), 16


def planted(atoms_xyz, resolution=RESOLUTION, **options):
    """The target, and the atoms where they lie in it."""
    density, rotation, centre_xyz = maps.simulate(atoms_xyz, resolution, **options)
    return make_target(density, resolution), atoms_xyz @ rotation.T + centre_xyz


@cache
def oligomer(name):
    return planted(maps.oligomer_xyz(name))


@cache
def short_actin():
    return planted(maps.filament_xyz(ACTIN, ACTIN_RADIUS, 8 * ACTIN.rise))


def subunit_centres(atoms_xyz):
    return atoms_xyz.reshape(-1, len(maps.subunit_xyz()), 3).mean(1)


def pose_at(centre_xyz):
    return Poses(Rotation.random(1, rng=0).as_matrix(), centre_xyz[None], np.array([0.7]))


def worst_miss(symmetry, atoms_xyz):
    """How far any operator puts a subunit from the nearest one."""
    centres_xyz = subunit_centres(atoms_xyz)
    moved_xyz = centres_xyz @ symmetry.rotations.mT + symmetry.translations_xyz[:, None]
    return KDTree(centres_xyz).query(moved_xyz)[0].max()


@pytest.mark.parametrize(
    "name", ["auto", "AUTO", "c1", "C13", "d7", "t", "O", "I", "Helical", "helical:-1.2,4.8"]
)
def test_known_names_pass(name):
    assert check_symmetry_name(name) is None


@pytest.mark.parametrize(
    "name",
    [
        *("", "C0", "C100", "S4", "C3\n", "helix", None, "C3:1,2"),
        *("helical:", "helical:22", "helical:a,b", "helical:1,2,3", "helical:nan,4", "helical:22,0"),
        *("helical:22,-1.4", "helical:22,inf"),
    ],
)
def test_other_names_are_refused_in_one_line(name):
    with pytest.raises(InputError, match="symmetry") as error:
        check_symmetry_name(name)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("name", "size"), [("C1", 1), ("c5", 5), ("D3", 6), ("T", 12), ("O", 24), ("I", 60)])
def test_a_point_group_starts_with_the_identity(name, size):
    assert len(point_group(name)) == size
    np.testing.assert_allclose(point_group(name)[0], np.eye(3), atol=1e-12)


def test_a_dihedral_group_is_found_described_and_applied():
    target, atoms_xyz = oligomer("D3")
    found = find_symmetry(target, "auto")
    described = json.loads(json.dumps(found.describe()))
    assert (described["name"], described["twist_deg"], described["rise"]) == ("D3", None, None)
    assert described["correlation"] > 0.9
    assert [axis["order"] for axis in described["axes"]] == [3, 2, 2, 2]
    np.testing.assert_allclose(described["axes"][0]["direction_xyz"], described["axis_xyz"])
    np.testing.assert_allclose(described["centre_xyz"], atoms_xyz.mean(0), atol=0.3)
    np.testing.assert_allclose(described["operators"][0]["rotation"], np.eye(3), atol=1e-12)
    assert worst_miss(found, atoms_xyz) < 0.7

    pose = pose_at(subunit_centres(atoms_xyz)[0])
    own_xyz = (atoms_xyz[: len(maps.subunit_xyz())] - pose.centres_xyz) @ pose.rotations[0]
    copies_xyz = found.orbit(pose).place(own_xyz)
    np.testing.assert_allclose(copies_xyz[0], atoms_xyz[: len(own_xyz)], atol=1e-9)
    assert KDTree(copies_xyz.reshape(-1, 3)).query(atoms_xyz)[0].max() < 1


def test_a_filament_that_ends_in_the_box_has_as_many_copies_as_subunits():
    target, atoms_xyz = short_actin()
    found, centres_xyz = find_symmetry(target, "auto"), subunit_centres(atoms_xyz)
    assert maps.is_right(found, ACTIN)
    assert json.loads(json.dumps(found.describe()))["cyclic_order"] == 1
    np.testing.assert_allclose(found.rotations[0], np.eye(3), atol=1e-12)
    for start_xyz in centres_xyz[[0, 3, -1]]:
        copies_xyz = found.orbit(pose_at(start_xyz)).centres_xyz
        assert KDTree(copies_xyz).query(start_xyz)[0] < 1e-9
        assert len(copies_xyz) == len(centres_xyz)
        assert KDTree(copies_xyz).query(centres_xyz)[0].max() < 1.5
        steps = KDTree(centres_xyz).query(copies_xyz)[1]
        assert [np.ptp(steps[: last + 1]) for last in range(len(steps))] == list(range(len(steps)))


def test_a_lone_subunit_has_no_symmetry():
    found = find_symmetry(planted(maps.subunit_xyz(), 6.0)[0], "auto")
    assert (found.name, found.describe()["axes"]) == ("C1", [])
    np.testing.assert_allclose(found.orbit(pose_at(np.ones(3))).centres_xyz, np.ones((1, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["C2", "C13", "D2", "T", "O", "I"])
def test_point_groups_are_found_tilted_and_off_centre(name):
    target, atoms_xyz = oligomer(name)
    found = find_symmetry(target, "auto")
    assert found.name == name
    assert worst_miss(found, atoms_xyz) < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("true", "named"), [("D3", "c3"), ("D3", "C2"), ("O", "T"), ("I", "i"), ("C2", "D1")]
)
def test_a_named_group_or_subgroup_is_placed(true, named):
    target, atoms_xyz = oligomer(true)
    found = find_symmetry(target, named)
    assert found.name == named.upper()
    assert found.correlation > 0.9
    assert worst_miss(found, atoms_xyz) < 1


@pytest.mark.slow
@pytest.mark.parametrize("named", ["C6", "D13", "C26", "helical", "helical:30,5", "helical:30,500"])
def test_a_named_symmetry_that_the_map_lacks_correlates_poorly(named):
    assert find_symmetry(oligomer("C13")[0], named).correlation < 0.5


@pytest.mark.slow
def test_a_stated_screw_is_refined_and_its_hand_matters():
    target = short_actin()[0]
    assert maps.is_right(find_symmetry(target, "helical:194.5,28.3"), ACTIN)
    assert find_symmetry(target, "helical:166.6,27.5").correlation < 0.5


@pytest.mark.slow
def test_a_filament_that_leaves_the_box_has_the_copies_inside_it():
    helix = Helix(41, 14, 3)
    target, atoms_xyz = planted(maps.filament_xyz(helix, 38, 350), box=170)
    found, centres_xyz = find_symmetry(target, "helical"), subunit_centres(atoms_xyz)
    assert maps.is_right(found, helix)
    index_zyx = target.density.to_index_zyx(centres_xyz)
    depths = np.minimum(index_zyx, np.subtract(target.density.values_zyx.shape, 1) - index_zyx).min(1)
    copies_xyz = found.orbit(pose_at(centres_xyz[depths.argmax()])).centres_xyz
    assert KDTree(copies_xyz).query(centres_xyz[depths > 0.5])[0].max() < 1.5
    assert KDTree(centres_xyz[depths > -0.5]).query(copies_xyz)[0].max() < 1.5

    # The first copies are whole rings in a row, clear of the faces, even from a subunit that the box cuts.
    cut_xyz = centres_xyz[np.where(depths > 0, depths, np.inf).argmin()]
    first = KDTree(centres_xyz).query(found.orbit(pose_at(cut_xyz)).centres_xyz[:9])[1]
    assert sorted(first) == list(range(first.min() // 3 * 3, first.min() + 9))
    assert depths[first].min() * target.density.voxel_size > np.linalg.norm(maps.subunit_xyz(), axis=1).max()


@pytest.mark.slow
@pytest.mark.parametrize("swelling", [-1, 0, 1])
@pytest.mark.parametrize(
    ("helix", "radius", "length", "resolution", "noise", "seed"),
    [
        (ACTIN, ACTIN_RADIUS, 220, 10, 1.2, 0),
        (ACTIN, ACTIN_RADIUS, 220, 10, 0.6, 1),
        (Helix(60, 18), 26, 160, 10, 0.6, 2),
        (Helix(87.3, 10.4), 22, 130, 8, 1.2, 0),
    ],
)
def test_a_short_noisy_filament_keeps_its_step(helix, radius, length, resolution, noise, seed, swelling):
    """Whether the envelope is a voxel too tight or too loose."""
    atoms_xyz = maps.filament_xyz(helix, radius, length, seed)
    density, rotation, centre_xyz = maps.simulate(atoms_xyz, resolution, seed, noise=noise)
    target = make_target(density, resolution)
    if swelling:
        change = ndimage.binary_dilation if swelling > 0 else ndimage.binary_erosion
        values = change(target.envelope.values_zyx > 0).astype(np.float32)
        target = replace(target, envelope=replace(target.envelope, values_zyx=values))
    found = find_symmetry(target, "auto")
    assert found.twist_deg == pytest.approx(helix.twist_deg, abs=1.5)
    assert found.rise == pytest.approx(helix.rise, rel=0.02)
    assert np.linalg.norm(np.cross(found.centre_xyz - centre_xyz, rotation[:, 2])) < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        case
        for case in maps.simulated_cases(seed=2)
        if case.name.startswith(("smooth", "TMV-like, short", "amyloid-like with", "actin-like, noise"))
    ],
    ids=lambda case: case.name,
)
def test_hard_simulated_maps(case):
    assert maps.is_right(find_symmetry(make_target(case.make(), case.resolution), "auto"), case.truth)


@pytest.mark.slow
def test_a_fine_lattice_is_found_on_a_tube_that_is_smooth_when_blurred():
    rng, steps = np.random.default_rng(0), np.arange(-165, 165)
    angles, centre = np.radians(13.6 * steps), 72
    lattice_xyz = centre + np.column_stack([42 * np.cos(angles), 42 * np.sin(angles), 0.42 * steps])
    grid = DensityMap(np.zeros((72,) * 3, np.float32), 2.0)
    lattice = point_density(lattice_xyz, np.ones(len(steps)), 11.5, like=grid).values_zyx
    _, y, x = 2 * np.indices(lattice.shape) - centre
    lumps = ndimage.gaussian_filter(rng.normal(size=lattice.shape), 5)
    wall = np.exp(-(((np.hypot(y, x) - 42) / 7) ** 2)) * (1 + 0.1 * lumps / lumps.std())
    values = lattice / lattice.max() + wall + 0.02 * rng.normal(size=lattice.shape)
    found = find_symmetry(make_target(replace(grid, values_zyx=values.astype(np.float32)), 8.0), "auto")
    assert maps.is_right(found, Helix(13.6, 0.42))


@pytest.mark.slow
def test_a_ring_of_two_kinds_of_subunit_has_half_the_order():
    turns = point_group("C6")[np.argsort(Rotation.from_matrix(point_group("C6")).as_rotvec()[:, 2])]
    atoms_xyz = [(maps.subunit_xyz(k % 2) + np.array([30, 0, 0])) @ turn.T for k, turn in enumerate(turns)]
    assert find_symmetry(planted(np.concatenate(atoms_xyz))[0], "auto").name == "C3"


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 8, 8), (4, 30, 30)])
def test_pure_noise_has_no_symmetry(shape):
    density = DensityMap(np.random.default_rng(0).standard_normal(shape, np.float32), 2.0)
    target = make_target(density, 6.0)
    assert find_symmetry(target, "auto").name == "C1"
    assert find_symmetry(target, "helical").correlation < 0.5


@pytest.mark.data
@pytest.mark.parametrize("path", maps.KNOWN_MAPS)
def test_known_maps(data_dir, path):
    resolution, truth = maps.KNOWN_MAPS[path]
    assert find_symmetry(make_target(read_map(data_dir / path), resolution), "auto").name == truth


@pytest.mark.data
@pytest.mark.parametrize(("entry", "resolution", "truth"), maps.KNOWN_MODELS)
def test_pseudo_symmetry_does_not_count(data_dir, entry, resolution, truth):
    atoms_xyz = read_model(data_dir / "models" / f"{entry}.pdb.gz").positions_xyz
    assert find_symmetry(planted(atoms_xyz, resolution)[0], "auto").name == truth


@pytest.mark.slow
def test_noise_that_a_mask_hides_from_the_solvent_is_no_asymmetry():
    atoms_xyz = maps.oligomer_xyz("C7")
    noisy, clean = (maps.simulate(atoms_xyz, 5.0, noise=noise).density for noise in (0.3, 0))
    inside = ndimage.binary_dilation(clean.values_zyx > 0.1 * clean.values_zyx.max(), iterations=2)
    masked = replace(noisy, values_zyx=noisy.values_zyx * inside)
    assert find_symmetry(make_target(masked, 5.0), "auto").name == "C7"
