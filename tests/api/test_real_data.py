"""Public maps and models with known answers, judged by fitcases.py, which lies beside the data folder."""

import json
import subprocess
import sys

import numpy as np
import pytest

import jaxfit
from jaxfit.cli import main

pytestmark = pytest.mark.data

# The lower of PowerFit 7's mean RMSDs at its default and at 4.71°, in Å; None where it recovers nothing.
POWERFIT_RMSD = {
    "groel_7A": 2.4,
    "groel_11A": 2.0,
    "hcn4_3A": None,
    "mitoribo_3A": None,
    "pol2_whole": 2.4,
    "pol2_rpb1": 2.5,
    "pol2_rpb2": None,
    "groes_cis": 3.7,
    "groes_trans": 2.6,
    "groes_lid": 4.2,
    "groes_small": None,
    "ruvb_15A": 4.2,
    "ribo_s5": 1.7,
    "ribo_s17": 1.6,
}


def ask(data_dir, *words):
    command = [sys.executable, data_dir.parent / "fitcases.py", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_at_least_76_of_83_chains_and_closer_than_powerfit(data_dir, tmp_path):
    recovered = {}
    for name, peer_rmsd in POWERFIT_RMSD.items():
        case = ask(data_dir, "prepare", name, tmp_path / name)
        model, out = case["models"][0], tmp_path / name / "out"
        assert (
            main(
                [
                    "fit",
                    case["map"],
                    str(case["resolution"]),
                    model["path"],
                    "-d",
                    str(out),
                    "-n",
                    str(model["copies"]),
                ]
            )
            == 0
        )
        verdict = ask(data_dir, "judge", name, *out.glob("fit_*.pdb"))
        recovered[name] = verdict["recovered"]
        assert peer_rmsd is None or verdict["mean_rmsd"] < peer_rmsd, (name, verdict)
    assert sum(recovered.values()) >= 76, recovered


def test_groel_and_groes_assemble(data_dir, tmp_path):
    case = ask(data_dir, "prepare", "assembly_groes", tmp_path)
    models = [f"{model['path']}:{model['copies']}" for model in case["models"]]
    assert main(["assemble", case["map"], str(case["resolution"]), *models, "-d", str(tmp_path / "out")]) == 0
    assert ask(data_dir, "judge", "assembly_groes", tmp_path / "out/assembly.cif")["recovered"] >= 14


@pytest.mark.filterwarnings("ignore::jaxfit.InputWarning")
def test_a_predicted_monomer_finds_all_four_sites_of_its_tetramer(data_dir):
    result = jaxfit.fit(
        data_dir / "maps/emd_6824.map.gz", data_dir / "models/af_q99j21.pdb.gz", 5.8, solutions=4
    )
    assert [solution.verdict for solution in result.solutions] == ["confident"] * 4
    first, *others = (solution.rotation for solution in result.solutions)
    angles = [np.degrees(np.arccos(np.clip((np.trace(first.T @ other) - 1) / 2, -1, 1))) for other in others]
    np.testing.assert_allclose(sorted(angles), [90, 90, 180], atol=3)
