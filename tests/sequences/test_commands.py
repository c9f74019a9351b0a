"""What `score`, `assemble` and `build` make of a relative, with and without a FASTA file."""

import csv
import json
from pathlib import Path

import bendable
import numpy as np
import pytest
from fine_maps import RESOLUTION
from made_results import HOSTILE, Page
from proteins import LENGTH, density, mutated, protein, relative, renamed, sequence

import jaxfit
from jaxfit.chemistry.completion import with_side_chains
from jaxfit.cli import main
from jaxfit.models.model import write_model

pytestmark = pytest.mark.slow
LEADER = "MSTQ"  # which the map does not show


def proteome():
    true = sequence(protein())
    return {f"other_{seed}": mutated(true, 0.2, seed) for seed in range(1, 30)} | {"true": LEADER + true}


def whole(atoms):
    return with_side_chains(bendable.model(atoms))[0]


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def run(command, model, *options):
    jaxfit.write_map(density(), "map.mrc")
    write_model(model, "model.pdb")
    assert main([command, "map.mrc", str(RESOLUTION), "model.pdb", *options]) == 0


@pytest.fixture(autouse=True)
def fasta(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("all.fasta").write_text("".join(f">{name} a protein\n{text}\n" for name, text in proteome().items()))


def test_score_says_that_the_site_holds_a_relative_and_names_it(capsys):
    run("score", whole(relative()), "--sequences", "all.fasta", "-d", "out")
    said = capsys.readouterr().out
    assert "Sequence disagrees: A (the site holds a relative)" in said and "Best sequence for A: true" in said
    (chain,) = json.loads(Path("out/validation.json").read_text())["chains"]
    assert (chain["chain"], chain["sequence"], chain["residues"]) == ("A", "disagrees", LENGTH)
    best, second, *_ = table("out/sequences.csv")
    assert (best["name"], best["description"], best["first"], best["last"]) == (
        "true",
        "a protein",
        "5",
        "84",
    )
    assert float(best["identity"]) == 0.45 and float(best["nats"]) > float(second["nats"]) + 100
    assert "holds a relative" in Page(Path("out/report.html")).text


def test_score_names_a_stretch_out_of_register_without_a_folder(capsys):
    true = sequence(protein())
    run("score", whole(renamed(protein(), true[:20] + true[18:58] + true[60:])))
    assert "in the density of what comes 2 residues later" in capsys.readouterr().out


def test_sequences_that_cannot_be_ranked_are_not_passed_over_in_silence():
    trace = bendable.model(protein()[protein()["name"] == "CA"])
    with pytest.warns(jaxfit.InputWarning) as said:
        assert jaxfit.score(density(), trace, RESOLUTION, sequences="all.fasta").sequences == ()
    assert any("were not ranked" in str(one.message) for one in said)


def test_a_sequences_name_cannot_harm_the_report():
    result = jaxfit.validate(
        density(), whole(protein()), RESOLUTION, sequences={HOSTILE: sequence(protein())}
    )
    jaxfit.write_result(result, "out")
    page = Page(Path("out/report.html"))
    assert HOSTILE in page.text and "img" not in [tag for tag, _ in page.tags]


def test_assemble_is_not_confident_of_a_relative():
    for atoms, expected in ((protein(), ("confident", "agrees")), (None, ("ambiguous", "disagrees"))):
        run(
            "assemble",
            whole(relative()) if atoms is None else bendable.model(atoms),
            "-d",
            "out",
            "--overwrite",
        )
        (solution,) = jaxfit.read_result("out").solutions
        assert (solution.verdict, solution.sequence) == expected


def test_build_is_not_confident_of_a_relative(capsys):
    run("build", whole(relative()), "--in-place", "-d", "out")
    (row,) = table("out/copies.csv")
    assert (row["verdict"], row["sequence"], row["renamed"]) == ("ambiguous", "disagrees", "")
    assert "the site holds a relative" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["a relative that lacks a loop", "poly-alanine"])
def test_build_gives_a_chain_the_best_sequence(start):
    atoms = renamed(protein(), "A" * LENGTH)
    if start != "poly-alanine":
        atoms = relative()[~np.isin(relative()["number"], [30, 31, 32])]
    ion = bendable.residue(LENGTH + 1, "ZN", {"ZN": [25.0, 0, 0]}, element="Zn")
    run("build", whole(np.concatenate([atoms, ion])), "--in-place", "--keep-all", "--sequences", "all.fasta")
    (row,) = table("jaxfit-build/copies.csv")
    assert (row["verdict"], row["sequence"], row["renamed"]) == ("confident", "agrees", "A=true")
    built, true = bendable.records(jaxfit.read_model("jaxfit-build/model.cif").structure), protein()
    assert built["number"][built["residue"] == "ZN"] > len(LEADER) + LENGTH
    alphas = {
        (one["number"] - len(LEADER), one["residue"]): one["xyz"] for one in built[built["name"] == "CA"]
    }
    errors = [
        np.linalg.norm(alphas.get((one["number"], one["residue"]), np.inf) - one["xyz"])
        for one in true[true["name"] == "CA"]
    ]
    assert np.mean(np.less(errors, 1)) > 0.95 and max(errors[29:32]) < 1
