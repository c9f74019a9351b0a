import csv
import json
import math
from dataclasses import replace
from functools import cache

import numpy as np
import planted
import pytest
from made_results import HOSTILE, Page, assembly_result, fit_result, screen_result, solution

import jaxfit
from jaxfit.chemistry.results import FIGURES
from jaxfit.cli import main
from jaxfit.errors import InputError
from jaxfit.jobs.results import PlacedModel
from jaxfit.jobs.validate import moved_model, validate_assembly
from jaxfit.maps.envelope import make_target
from jaxfit.models.model import write_model

NUMBERS = ("cc_mask", "fsc_05", "q_score", "explained", "clashes", "voxel_size", *FIGURES)
VALIDATION_FILES = {"validation.json", "fsc.csv", "residues.csv", "difference.mrc", "blobs.csv"}


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def names(folder):
    return {path.name for path in folder.iterdir()}


@cache
def validated(count):
    """An assembly of one or both of the planted copies, and a body that was refused."""
    bodies = [PlacedModel(planted.model(), n + 1, solution(n)) for n in range(count)]
    bodies.append(PlacedModel(planted.model(), 3, None, "it clashes with copy 1", solution(0, "ambiguous")))
    validation = validate_assembly(make_target(planted.density(), planted.RESOLUTION), bodies, None)
    return assembly_result(bodies=tuple(bodies), validation=validation)


def test_support_follows_the_released_columns_and_is_read_back(tmp_path):
    partly = replace(solution(0), supported=0.625, unsupported="A:5-20 A:70-91")
    screen = screen_result()
    results = {
        "fit": fit_result(solutions=(partly, solution(1))),
        "assemble": assembly_result(
            bodies=tuple(PlacedModel(planted.model(), 1, s) for s in (partly, solution(1)))
        ),
        "screen": replace(screen, ranking=(replace(screen.ranking[0], solution=partly), screen.ranking[1])),
    }
    for job, result in results.items():
        jaxfit.write_result(result, tmp_path / job)
        stored = jaxfit.read_result(tmp_path / job)
        columns = list(stored.rows[0])
        assert columns[columns.index("tz") + 1 :][:2] == ["supported", "unsupported"]
        assert (stored.solutions[0].supported, stored.solutions[0].unsupported) == (0.625, "A:5-20 A:70-91")
        assert stored.rows[1]["supported"] == "" and math.isnan(stored.solutions[1].supported)
        assert stored.validation is None and not VALIDATION_FILES & names(tmp_path / job)
        assert "confident 62%" in (text := Page(tmp_path / job / "report.html").text)
        assert "Unsupported: A:5-20 A:70-91" in text


@pytest.mark.parametrize("first_is_sampled", [False, True])
def test_the_columns_of_sampling_keep_their_place_whichever_body_was_sampled(first_is_sampled, tmp_path):
    solutions = [solution(0), replace(solution(1), precision=2.0, margin=5.0)][
        :: -1 if first_is_sampled else 1
    ]
    bodies = tuple(PlacedModel(planted.model(), 1, one) for one in solutions)
    jaxfit.write_result(assembly_result(bodies=bodies), tmp_path, report=False)
    assert list(jaxfit.read_result(tmp_path).rows[0])[-3:] == ["precision", "margin", "sequence"]


def test_an_unplaced_body_has_its_reason_and_its_rejected_pose_but_no_solution(tmp_path):
    jaxfit.write_result(validated(1), tmp_path)
    _, (placed, refused), solutions = jaxfit.read_result(tmp_path)
    assert solutions[1] is None and not placed["reason"] and not placed["rejected_file"]
    assert (refused["verdict"], refused["reason"]) == ("unplaced", "it clashes with copy 1")
    assert (refused["rejected_score"], refused["rejected_verdict"]) == ("0.9", "ambiguous")
    rejected_xyz = jaxfit.read_model(tmp_path / refused["rejected_file"]).positions_xyz
    assert planted.rmsd(rejected_xyz, planted.placed(planted.model(), 0)) < 0.01
    assert "it clashes with copy 1; its best pose is in rejected_2" in Page(tmp_path / "report.html").text


def test_an_assembly_gets_the_files_of_its_validation(tmp_path):
    validation = replace(validated(2).validation, notes=(HOSTILE,))
    jaxfit.write_result(replace(validated(2), validation=validation), tmp_path)
    numbers, stored = json.loads((tmp_path / "validation.json").read_bytes()), jaxfit.read_result(tmp_path)
    assert numbers["format_version"] == stored.record["format_version"] == 1
    assert all(
        type(numbers[key]) in (int, float) and numbers[key] == stored.validation[key] for key in NUMBERS
    )
    residues = table(tmp_path / "residues.csv")
    assert list(residues[0]) == ["chain", "number", "name", "cc", "q_score", "problems"]
    assert [row["chain"] for row in residues[::100]] == [row["chains"] for row in stored.rows[:2]]
    assert table(tmp_path / "blobs.csv") == []
    page = Page(tmp_path / "report.html")
    assert f"CC-mask {validation.cc_mask:.3f}" in page.text and HOSTILE in page.text
    curve = [float(row["fsc"]) for row in table(tmp_path / "fsc.csv")]
    np.testing.assert_allclose(page.data["validation"]["fsc"], curve, atol=1e-3)


def test_the_difference_overlays_the_map_and_holds_what_is_missing(tmp_path):
    jaxfit.write_result(validated(1), tmp_path, report=False)
    difference, density = jaxfit.read_map(tmp_path / "difference.mrc"), planted.density()
    assert (difference.voxel_size, difference.origin_xyz) == (density.voxel_size, density.origin_xyz)
    built, missing = (
        tuple(np.rint(density.to_index_zyx(planted.placed(planted.model(), n))).astype(int).T) for n in (0, 1)
    )
    assert abs(difference.values_zyx[built]).mean() < 0.1 * density.values_zyx[built].mean()
    np.testing.assert_allclose(difference.values_zyx[missing], density.values_zyx[missing], atol=0.06)
    assert 'open "difference.mrc"' in (tmp_path / "view.cxc").read_text("utf-8")


def test_overwrite_removes_stale_blobs(tmp_path):
    jaxfit.write_result(validated(1), tmp_path, report=False)
    assert {"blob_1.mrc", "rejected_2.pdb"} <= names(tmp_path)
    jaxfit.write_result(fit_result(), tmp_path, overwrite=True, report=False)
    assert not {"blob_1.mrc", "rejected_2.pdb", *VALIDATION_FILES} & names(tmp_path)


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planted.write_inputs(tmp_path)
    for site in (0, 1):
        write_model(moved_model(planted.model(), solution(site)), f"site_{site}.pdb")
    return tmp_path


@pytest.mark.slow
def test_score_writes_a_folder_only_if_asked_and_its_blob_can_be_screened(inputs, capsys):
    words, before = ["score", "map.mrc", "10", "site_0.pdb"], names(inputs)
    assert main(words) == 0
    assert names(inputs) == before and "CC-mask" not in capsys.readouterr().out
    assert main([*words, "-d", "out"]) == 0
    own = {"run.json", "pose.csv", "scored.pdb", "view.cxc", "report.html", "blob_1.mrc"}
    assert names(inputs / "out") == own | VALIDATION_FILES
    printed, stored = capsys.readouterr().out, jaxfit.read_result("out")
    assert f"{stored.validation['cc_mask']:.3f}" in printed and "--mask out/blob_1.mrc" in printed
    assert main([*words, "-d", "out"]) == 2

    screen = ["screen", "map.mrc", "10", "model.pdb", "--mask", "out/blob_1.mrc", "--no-report"]
    assert main([*screen, "-d", "out", "--overwrite"]) == 2
    assert main([*screen, "-d", "found"]) == 0
    assert planted.errors([jaxfit.read_model("found/fit_1.pdb").positions_xyz])[1] < 1


@pytest.mark.slow
def test_score_measures_the_refined_model_together_with_the_fixed_one(inputs):
    write_model(jaxfit.read_model("site_1.pdb"), "shifted.pdb", np.eye(3), np.array([2.0, -2, 1]))
    words = "score map.mrc 10 shifted.pdb --refine --fixed site_0.pdb -d out -o kept.pdb --no-report"
    assert main(words.split()) == 0
    stored = jaxfit.read_result("out")
    assert stored.validation["explained"] > 0.95 and "report.html" not in names(inputs / "out")
    assert float(stored.rows[0]["rmsd_moved"]) == pytest.approx(3, abs=0.4)
    refined_xyz = stored.solutions[0].move(jaxfit.read_model("shifted.pdb").positions_xyz)
    for path, chains in (("out/scored.pdb", None), ("kept.pdb", None), ("out/assembly.cif", ["B"])):
        assert planted.rmsd(jaxfit.read_model(path, chains=chains).positions_xyz, refined_xyz) < 0.01
    assert {row["chain"] for row in table(inputs / "out/residues.csv")} == {"A", "B"}


def test_a_map_cannot_be_validated_as_a_model():
    with pytest.raises(InputError, match="no atoms to validate"):
        jaxfit.validate(planted.density(), planted.density(), planted.RESOLUTION)
