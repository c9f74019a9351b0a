from dataclasses import replace

import gemmi
import jax
import numpy as np
import planted
import pytest
from scipy.spatial.transform import Rotation

import jaxfit
from jaxfit.cli import main
from jaxfit.cli.build import split_copies
from jaxfit.jobs.selection import Candidate, best_set, parts_of
from jaxfit.maps.envelope import make_target
from jaxfit.maps.simulation import simulate_density
from jaxfit.models.body import Poses, make_body
from jaxfit.models.model import write_model
from jaxfit.models.molecule import make_molecule
from jaxfit.models.placement import Finding
from jaxfit.ops.so3 import rotations_about
from jaxfit.refine.bodies import refine_together
from jaxfit.settings import Settings
from jaxfit.symmetry import find_symmetry

AXIS_XYZ = np.array([2, -1, 2]) / 3


def ring(copies=3):
    """Copies about a tilted axis that misses the origin, and their map."""
    atoms = planted.placed(planted.model(), 0) - planted.CENTRES_XYZ[0] + 23 * np.array([1, 2, 0]) / 5**0.5
    turns = rotations_about(AXIS_XYZ, 2 * np.pi * np.arange(copies) / copies)
    true_xyz = atoms @ turns.mT + [30, 40, -20]
    return true_xyz, simulate_density(
        true_xyz.reshape(-1, 3), np.tile(planted.model().masses, copies), planted.RESOLUTION, 2.5
    )


@pytest.mark.slow
def test_the_command_places_what_is_there_and_leaves_out_what_is_not(tmp_path, capsys):
    jaxfit.write_map(planted.density(seeds=(0, 1)), tmp_path / "map.mrc")
    for seed in (0, 1):
        write_model(planted.model(seed), tmp_path / f"{seed}.pdb")
    assert (
        main(
            [
                "assemble",
                str(tmp_path / "map.mrc"),
                "10",
                f"{tmp_path}/0.pdb:2",
                str(tmp_path / "1.pdb"),
                "--candidates=32",
                "-d",
                str(tmp_path / "out"),
            ]
        )
        == 0
    )
    assert "Placed 2 of 3" in capsys.readouterr().out
    assert [row["verdict"] for row in jaxfit.read_result(tmp_path / "out").rows] == [
        "confident",
        "unplaced",
        "confident",
    ]
    chains = gemmi.read_structure(str(tmp_path / "out/assembly.cif"))[0]
    assert len({chain.name for chain in chains}) == 2
    for seed, chain in enumerate(chains):
        xyz = np.array([atom.pos.tolist() for residue in chain for atom in residue])
        assert planted.rmsd(xyz, planted.placed(planted.model(seed), seed)) < 0.4


@pytest.mark.slow
def test_symmetry_is_found_and_used():
    true_xyz, density = ring()
    result = jaxfit.assemble(
        density, [(planted.model(), 3)], planted.RESOLUTION, symmetry="c3", candidates=32
    )
    found = result.details["symmetry"]
    assert abs(found["axis_xyz"] @ AXIS_XYZ) > np.cos(np.radians(1))
    assert np.linalg.norm(np.cross(np.subtract(found["centre_xyz"], [30, 40, -20]), AXIS_XYZ)) < 0.3
    moved = [body.solution.move(planted.model().positions_xyz) for body in result.bodies]
    assert max(min(planted.rmsd(xyz, true) for xyz in moved) for true in true_xyz) < 0.4


@pytest.mark.slow
def test_a_symmetry_that_the_map_lacks_scores_low():
    assert find_symmetry(make_target(ring()[1], planted.RESOLUTION), "D4").correlation < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["single", "double"])
def test_joint_refinement_pulls_bodies_home_and_out_of_each_other(precision):
    true_xyz, density = ring()
    body, settings = (
        make_body(planted.model().positions_xyz, planted.model().masses),
        Settings(precision=precision),
    )
    centres_xyz = np.average(true_xyz, 1, body.masses)
    rotations = np.array(
        [
            Rotation.align_vectors(xyz - centre, body.points_xyz)[0].as_matrix()
            for xyz, centre in zip(true_xyz, centres_xyz, strict=True)
        ]
    )
    squeezed = Poses(rotations, 0.85 * centres_xyz + 0.15 * centres_xyz.mean(0), np.zeros(3))
    target = make_target(density, planted.RESOLUTION)
    with jax.enable_x64(precision == "double"):
        refined = refine_together(target, None, [body], np.zeros(3, int), squeezed, settings)
    assert planted.rmsd(squeezed.place(body.points_xyz)[0], true_xyz[0]) > 2.5
    assert max(map(planted.rmsd, refined.place(body.points_xyz), true_xyz)) < 0.3


def test_the_best_set_is_not_the_greedy_one():
    molecule = make_molecule(planted.model())

    def at(z, score):
        poses = Poses(np.eye(3)[None], np.array([[0, 0, z]]), np.array([score]))
        return Candidate(parts_of(molecule)[0], poses, Finding())

    middle, left, right = at(0, 0.9), at(-13, 0.8), at(13, 0.8)
    assert best_set([middle, left, right], {molecule: 2}) == [left, right]
    assert best_set([middle, left, right], {molecule: 1}) == [middle]


@pytest.mark.slow
def test_what_is_fixed_is_kept_and_not_placed_again(tmp_path):
    built = replace(planted.model(), positions_xyz=planted.placed(planted.model(), 0))
    result = jaxfit.assemble(
        planted.density(), [(planted.model(), 2)], planted.RESOLUTION, fixed=built, candidates=32
    )
    assert planted.errors([result.bodies[0].solution.move(planted.model().positions_xyz)])[1] < 0.5
    assert result.bodies[1].solution is None
    jaxfit.write_result(result, tmp_path / "out", report=False)
    chains = gemmi.read_structure(str(tmp_path / "out/assembly.cif"))[0]
    fixed_xyz, placed_xyz = (
        np.array([atom.pos.tolist() for residue in chain for atom in residue]) for chain in chains
    )
    np.testing.assert_allclose(fixed_xyz, built.positions_xyz, atol=1e-3)
    assert planted.errors([placed_xyz])[1] < 0.5


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("a.pdb:7", ("a.pdb", 7)),
        ("pdb:1234", ("pdb:1234", 1)),
        ("pdb:1abc:2", ("pdb:1abc", 2)),
        ("C:a.pdb", ("C:a.pdb", 1)),
    ],
)
def test_copies_are_told_from_names(word, expected):
    assert split_copies(word) == expected


@pytest.mark.slow
def test_symmetry_fills_the_sites_that_a_fixed_model_leaves():
    true_xyz, density = ring()
    fixed = replace(planted.model(), positions_xyz=true_xyz[0])
    models = [(planted.model(), "auto")]
    result = jaxfit.assemble(density, models, planted.RESOLUTION, symmetry="C3", fixed=fixed, candidates=32)
    placed_xyz = [body.solution.move(body.model.positions_xyz) for body in result.bodies]
    assert len(placed_xyz) == 2
    assert max(min(planted.rmsd(xyz, site_xyz) for xyz in placed_xyz) for site_xyz in true_xyz[1:]) < 1
