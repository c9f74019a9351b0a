"""Faulty maps, predictions and other conformations from the public test data."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import jaxfit

pytestmark = [pytest.mark.data, pytest.mark.filterwarnings("ignore::jaxfit.InputWarning")]


def numbers_in(ranges):
    ends = (word.partition(":")[2].split("-") for word in ranges.split())
    return {number for end in ends for number in range(int(end[0]), int(end[-1]) + 1)}


def fit_ring(data_dir, density, **options):
    density = data_dir / f"faults/{density}.mrc.gz" if isinstance(density, str) else density
    return jaxfit.fit(density, data_dir / "faults/subunit.pdb.gz", 12, **options)


def confident(result):
    return [solution for solution in result.solutions if solution.verdict == "confident"]


@pytest.mark.parametrize(
    ("name", "mask", "copies", "warning"),
    [
        ("ring_with_bead", None, 6, "bright spot"),
        ("ring_with_bead", "mask_without_bead", 6, None),
        ("ring_noisy", None, 6, None),
        ("ring_voxel_lost", None, 0, "voxel size"),
        ("ring_mirrored", None, 0, "the other hand fits far better"),
    ],
)
def test_the_faulty_rings(data_dir, name, mask, copies, warning):
    result = fit_ring(data_dir, name, mask=mask and data_dir / f"faults/{mask}.mrc.gz")
    assert len(confident(result)) == copies
    assert warning in result.warnings[0] if warning else result.warnings == ()
    if "bead" in name:
        assert [solution.score for solution in confident(result)] == pytest.approx([0.979] * 6, abs=0.01)


def test_a_large_noisy_box_is_searched_as_its_cropped_copy_is(data_dir):
    ring = jaxfit.read_map(data_dir / "faults/ring.mrc.gz")
    values = np.random.default_rng(0).normal(0, 0.1, (100,) * 3).astype(np.float32)
    inner = tuple(slice(25, 25 + size) for size in ring.values_zyx.shape)
    values[inner] += ring.values_zyx
    large, cropped = (fit_ring(data_dir, replace(ring, values_zyx=box)) for box in (values, values[inner]))
    assert len(confident(large)) == len(confident(cropped)) == 6
    assert large.details["search"]["positions"] == pytest.approx(cropped.details["search"]["positions"], 0.2)


def test_an_open_subunit_fits_fourteen_times_without_its_apical_domain(data_dir):
    result = jaxfit.fit(data_dir / "maps/emd_1997.map.gz", data_dir / "models/1sx4_A.pdb.gz", 7, solutions=16)
    assert len(confident(result)) == 14
    for solution in confident(result):
        unsupported = numbers_in(solution.unsupported)
        assert len(unsupported & set(range(191, 377))) > 150 and len(unsupported & set(range(410, 524))) < 15


def test_the_residues_of_a_prediction_that_are_far_off_are_listed(data_dir):
    def trace(model):
        sites = zip(model.structure[0].all(), model.positions_xyz, strict=True)
        return {site.residue.seqid.num: xyz for site, xyz in sites if site.atom.name == "CA"}

    answer = data_dir / "models/3j9s_in_emd_1461.pdb.gz"
    names = [chain.name for chain in jaxfit.read_model(answer).structure[0]]
    copies = [trace(jaxfit.read_model(answer, chains=[name])) for name in names]
    result = jaxfit.assemble(
        data_dir / "maps/emd_1461_trimer.mrc.gz", [(data_dir / "models/af2_vp6.pdb.gz", "auto")], 3.8
    )
    assert [body.solution.verdict for body in result.bodies] == ["ambiguous"] * 3
    for body in result.bodies:
        placed = {number: body.solution.move(xyz) for number, xyz in trace(body.model).items()}
        options = [{n: np.linalg.norm(placed[n] - xyz) for n, xyz in copy.items()} for copy in copies]
        errors = max(options, key=lambda errors: sum(error < 2 for error in errors.values()))
        listed = numbers_in(body.solution.unsupported)
        assert np.mean([number in listed for number, error in errors.items() if error > 10]) >= 0.8
        assert np.mean([number in listed for number, error in errors.items() if error < 2]) < 0.05


def test_assemble_finds_the_four_copies_that_only_a_finer_search_shows(data_dir):
    models = [(data_dir / "models/af_q99j21.pdb.gz", 4)]
    result = jaxfit.assemble(data_dir / "maps/emd_6824.map.gz", models, 5.8)
    assert [body.solution.verdict for body in result.bodies] == ["confident"] * 4


@pytest.mark.parametrize("factor", [0.97, 1.03])
@pytest.mark.parametrize(("judge", "name"), [("fitcases.py", "hcn4_3A"), ("buildcases.py", "hemoglobin_3A")])
def test_a_voxel_size_that_is_3_percent_off_is_corrected(data_dir, tmp_path, judge, name, factor):
    command = [sys.executable, "-B", data_dir.parent / judge, "prepare", name, tmp_path]
    case = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    true = jaxfit.read_map(case["map"]).voxel_size
    density = jaxfit.read_map(case["map"], voxel_size=factor * true)
    result = jaxfit.fit(density, case["models"][0]["path"], case["resolution"])
    assert result.details["refined_voxel_size"]["value"] == pytest.approx(true, rel=0.007)
    assert any("add --voxel-size" in warning for warning in result.warnings)
