"""The figures for a paper: from a model with planted faults to its files, the terminal and the report."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from peptides import ETHANOL, NAMES, faulty, peptide, with_residue

import jaxfit
from jaxfit.chemistry.figures import measure_stereochemistry, together
from jaxfit.chemistry.results import FIGURES
from jaxfit.cli import main
from jaxfit.models.model import write_model
from jaxfit.models.reading import model_from_structure

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.InputWarning")


def figures(*structures):
    models = list(map(model_from_structure, structures))
    return measure_stereochemistry(together(models, np.concatenate([m.masses > 0 for m in models]), None))


def test_an_ideal_strand_has_no_fault():
    found = figures(peptide(NAMES))
    assert (*(getattr(found, name) for name in FIGURES[:4]), found.faults) == (0, 0, 100, 0, ())
    assert found.bond_rmsz < 0.5 and found.angle_rmsz < 0.5
    np.testing.assert_allclose(
        [found.ramachandran.phi_deg, found.ramachandran.psi_deg], [[-110] * 10, [140] * 10], atol=0.01
    )


def test_a_mirror_image_has_the_wrong_hands():
    model = model_from_structure(peptide(NAMES))
    found = figures(replace(model, positions_xyz=-model.positions_xyz).structure)
    assert sum(fault.text == "CA has the wrong hand" for fault in found.faults) == 10
    assert found.rama_outliers == 100


@pytest.mark.parametrize(
    ("name", "distance", "clashes"), [("N", 2.3, 0), ("N", 2.1, 1), ("C", 2.7, 0), ("C", 2.6, 1)]
)
def test_a_clash_is_an_overlap_of_04_or_in_a_hydrogen_bond_08(name, distance, clashes):
    structure, other = peptide(("ALA",)), peptide(("GLY",))
    carbon, oxygen = (np.array(structure[0][0][0][atom][0].pos.tolist()) for atom in "CO")
    del other[0][0]
    with_residue(
        other, "LIG", {name: oxygen + distance * (oxygen - carbon) / np.linalg.norm(oxygen - carbon)}
    )
    assert figures(structure, other).clashscore == pytest.approx(1000 * clashes / (5 + 5 + 1))


def test_a_disulfide_between_two_models_is_no_clash():
    model = model_from_structure(peptide(("CYS",)))
    beta, sulfur = model.positions_xyz[-2:]
    centre = sulfur + (sulfur - beta) / np.linalg.norm(sulfur - beta)
    scores = [
        figures(
            model.structure, replace(model, positions_xyz=2 * middle - model.positions_xyz).structure
        ).clashscore
        for middle in (centre, sulfur + 1.3 * (centre - sulfur))
    ]
    assert scores[0] == 0 < scores[1]


def test_score_prints_and_writes_the_figures_and_the_places(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("CLIBD_MON", raising=False)
    monkeypatch.chdir(tmp_path)
    write_model(faulty(), "model.pdb")
    jaxfit.write_map(jaxfit.simulate(faulty(), 4.0), "map.mrc")
    (tmp_path / "EOH.cif").write_text(ETHANOL)
    words = ["score", "map.mrc", "4", "model.pdb"]
    assert main([*words, "-d", "plain"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Rama outliers 10.00%" in shown and "Rotamer outliers 25.00%" in shown
    assert "imitate MolProbity's" in shown and "The RMSZ leave out EOH" in shown
    numbers = json.loads((tmp_path / "plain/validation.json").read_bytes())
    assert [numbers[name] for name in FIGURES[1:4]] == [10, 90, 25]
    assert jaxfit.read_result("plain").validation["bond_rmsz"] == numbers["bond_rmsz"]

    assert main([*words, "-d", "known", "--restraints", "EOH.cif"]) == 0
    assert "The RMSZ leave out" not in capsys.readouterr().out
    with (tmp_path / "known/residues.csv").open(encoding="utf-8") as file:
        problems = {f"{row['name']} {row['number']}": row["problems"] for row in csv.DictReader(file)}
    assert "Ramachandran outlier" in problems["ALA 6"] and "rotamer outlier" in problems["SER 5"]
    assert problems["ALA 11"] == "bond CA–CB is 10 σ off" and "bond C1–O is 10 σ off" in problems["EOH 1"]
    assert problems["LEU 3"] == ""

    assert main([*words, "--restraints", "EOH.cif"]) != 0
    assert "needs -d DIR" in capsys.readouterr().err


def test_a_residue_without_density_heads_the_places():
    model = model_from_structure(peptide(NAMES))
    shown = replace(
        model, masses=np.where(np.arange(len(model.masses)) < len(model.masses) - 9, model.masses, 0)
    )
    found = jaxfit.validate(
        jaxfit.simulate(shown, 3.0, like=jaxfit.simulate(model, 3.0)), model, 3.0
    ).validation
    assert found.residue_name(found.places[0].residue) == "A:GLY 12"
    assert found.places[0].problems[0].startswith("fits poorly")


@pytest.mark.data
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("6yyt.pdb.gz", (3.79, 0.0, 97.12, 0.41, 0.57, 0.76)),
        ("5fn5_in_box.pdb.gz", (14.79, 4.3, 84.28, 13.96, 1.24, 1.08)),
        ("af_q99j21.pdb.gz", (1.62, 3.11, 91.7, 2.18, 1.19, 1.3)),
    ],
)
def test_the_figures_are_those_from_gemmis_topology_and_the_whole_top8000_grids(name, expected, data_dir):
    """The expected figures are of the protein alone, and count no rotamer of Arg or Lys."""
    found = figures(jaxfit.read_model(data_dir / "models" / name).structure)
    assert (
        abs(np.subtract([getattr(found, name) for name in FIGURES], expected))
        <= [0.5, 0.01, 0.1, 0.4, 0.04, 0.04]
    ).all()
