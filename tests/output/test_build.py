"""The folder, the report and the command of a build, from results that are made by hand."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import planted
import pytest
from made_results import HOSTILE, Page, run_fields, write
from output.test_results import VALIDATION_FILES, names, table

import jaxfit
from jaxfit.cli import main
from jaxfit.cli.build import print_build
from jaxfit.jobs.results import BuildResult, BuiltCopy, BuiltDomain
from jaxfit.jobs.validate import validate_models
from jaxfit.maps.envelope import make_target
from jaxfit.models.reading import model_from_structure

SWING_XYZ = np.array([0.0, 6.0, 8.0])  # of residues 61 and on, from the result to the start
DOMAINS = (
    BuiltDomain("A:1-60", 60, "confident", 0.95, 2.0, 0.0, np.array([1.0, 2.0, 3.0])),
    BuiltDomain("A:61-100", 40, "ambiguous", 0.7, 35.0, 10.0, np.array([4.0, 5.0, 6.0])),
)
TRIALS = [
    {"stiffness": stiffness, "work_fsc": work, "free_fsc": free}
    for stiffness, work, free in ((10.0, 0.7, 0.68), (3.0, 0.8, 0.75), (1.0, 0.85, 0.72))
]
UNBUILT = BuiltCopy("other.pdb", 1, reason="no pose stands out")


def built(site, left_out=0):
    """The planted chain at one of its sites, without its first `left_out` residues."""
    structure = replace(planted.model(), positions_xyz=planted.placed(planted.model(), site)).structure
    del structure[0][0][:left_out]
    model = model_from_structure(structure)
    swung = np.array([atom.residue.seqid.num > 60 for atom in structure[0].all()])
    start = replace(model, positions_xyz=model.positions_xyz + np.outer(swung, SWING_XYZ))
    return BuiltCopy("chain.pdb", site + 1, model, start, DOMAINS, f"A:1-{left_out}" if left_out else "")


def build_result(**changes):
    details = {"symmetry": None, "symmetry_kept": False, "in_place": False, "stiffness": 3.0}
    details |= {"cross_validation": TRIALS, "inputs": [{"name": "chain.pdb", "domains_from": "contacts"}]}
    own = {"copies": (built(0), UNBUILT, built(1, left_out=5)), "fixed": None, "details": details}
    return BuildResult(**run_fields() | own | changes)


def nothing_built(copies=(UNBUILT,)):
    return build_result(copies=copies, details={"symmetry": None, "stiffness": None, "cross_validation": []})


def test_the_models_the_tables_and_the_validation_name_the_same_chains(tmp_path):
    result = build_result(fixed=planted.model(1))
    models = [result.fixed, result.copies[0].model, result.copies[2].model]
    validation = validate_models(make_target(planted.density(), planted.RESOLUTION), models)
    jaxfit.write_result(replace(result, validation=validation), tmp_path, report=False)
    stored = jaxfit.read_result(tmp_path)
    assert (stored.record["job"], stored.record["cross_validation"]) == ("build", TRIALS)
    assert stored.solutions == [None] * 3 and stored.validation and names(tmp_path) >= VALIDATION_FILES
    assert [list(row.values()) for row in stored.rows] == [
        ["chain.pdb", "1", "B", "A", "ambiguous", "", "", "", "", "", ""],
        ["other.pdb", "1", "", "", "unbuilt", "", "", "no pose stands out", "", "", ""],
        ["chain.pdb", "2", "C", "A", "ambiguous", "A:1-5", "", "", "", "", ""],
    ]
    last = ",".join(table(tmp_path / "domains.csv")[3].values())
    assert last == "chain.pdb,2,C,A:61-100,40,ambiguous,0.7,35.0,10.0,4.0,5.0,6.0"
    for file, given in (("model.cif", result.copies[2].model), ("start.cif", result.copies[2].start)):
        found = jaxfit.read_model(tmp_path / file, chains=["C"])
        np.testing.assert_allclose(found.positions_xyz, given.positions_xyz, atol=1e-3)
        assert f'open "{file}"' in (tmp_path / "view.cxc").read_text("utf-8")
    structure = jaxfit.read_model(tmp_path / "model.cif").structure
    assert [entity.subchains for entity in structure.entities] == [["A"], ["B", "C"]]
    residues = [(chain.name, str(residue.seqid)) for chain in structure[0] for residue in chain]
    assert [(row["chain"], row["number"]) for row in table(tmp_path / "residues.csv")] == residues
    assert residues[200] == ("C", "6")


def test_a_domain_of_a_complex_names_only_its_own_chain(tmp_path):
    structure = planted.model().structure.clone()
    structure[0].add_chain(planted.model(1).structure[0][0], unique_name=True)
    structure.assign_subchains(force=True)
    pair = model_from_structure(structure)
    domains = (DOMAINS[0], replace(DOMAINS[1], residues="B:1-100"))
    copies = tuple(BuiltCopy("pair.pdb", number, pair, pair, domains) for number in (1, 2))
    jaxfit.write_result(build_result(copies=copies), tmp_path, report=False)
    assert [row["chains"] for row in table(tmp_path / "domains.csv")] == ["A", "B", "C", "D"]
    assert [(row["chains"], row["input_chains"]) for row in table(tmp_path / "copies.csv")][1] == (
        "C D",
        "A B",
    )


@pytest.mark.parametrize("copies", [(UNBUILT,), ()])
def test_a_folder_says_that_nothing_was_built_and_keeps_no_earlier_model(tmp_path, capsys, copies):
    jaxfit.write_result(build_result(), tmp_path, report=False)
    jaxfit.write_result(nothing_built(copies), tmp_path, overwrite=True)
    assert not {"model.cif", "start.cif"} & names(tmp_path) and table(tmp_path / "domains.csv") == []
    assert [row["verdict"] for row in jaxfit.read_result(tmp_path).rows] == ["unbuilt"] * len(copies)
    assert "Nothing was built." in Page(tmp_path / "report.html").text
    assert ".cif" not in (tmp_path / "view.cxc").read_text("utf-8")
    print_build(nothing_built(copies), Path("out"))
    assert capsys.readouterr().out.endswith("Nothing was built. Wrote out\n")


def test_the_report_has_domains_movement_stiffness_and_what_is_missing(tmp_path):
    page = Page(write(build_result(), tmp_path))
    for text in (
        "Built 2 of 3 copies. Domains: 2 confident, 2 ambiguous.",
        "chain.pdb, copy 2 (chain B)",
        "B:61-100 40 ambiguous 70% 35° 10.0 Å",
        "no pose stands out",
        "copy 2: A:1-5",
        "Stiffness 3, chosen by cross-validation",
        "domains from: contacts",
    ):
        assert text in page.text
    assert page.selectable == [0, 2] and page.data["rows"][2]["moved"] == [0] * 55 + [10] * 40


def test_names_in_a_build_stay_text(tmp_path):
    domains = (replace(DOMAINS[0], residues=HOSTILE),)
    copy = replace(built(0), name=HOSTILE, domains=domains, left_out=HOSTILE, unsupported=HOSTILE)
    page = Page(write(build_result(copies=(copy, BuiltCopy(HOSTILE, 2, reason=HOSTILE))), tmp_path))
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "a")] == ["script"] * 3
    assert f"Unsupported: {HOSTILE}" in page.text


def test_the_terminal_folds_copies_that_are_alike(capsys):
    first = built(0, left_out=5)
    turns_deg = [35 + number / 4 for number in range(13)]
    turns_deg.insert(7, 80)
    copies = [
        replace(first, copy=number, domains=(DOMAINS[0], replace(DOMAINS[1], turned_deg=turn_deg)))
        for number, turn_deg in enumerate(turns_deg, 1)
    ]
    result = build_result(copies=(*copies, UNBUILT, replace(UNBUILT, copy=2)))
    group = {"name": "D7", "axis_xyz": [0, 0, 1], "centre_xyz": [0, 0, 0], "rise": 0, "correlation": 0.98}
    print_build(replace(result, details=result.details | {"symmetry": group}), Path("out"))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("D7 axis (0.00, 0.00, 1.00)")
    assert lines[2:8] == [
        "chain.pdb 1-7, 9-14 A:1-60 confident 95% 2° 0.0 Å",
        "A:61-100 ambiguous 70% 35-38° 10.0 Å",
        "chain.pdb 8 A:1-60 confident 95% 2° 0.0 Å",
        "A:61-100 ambiguous 70% 80° 10.0 Å",
        "Not built: other.pdb, copies 1-2: no pose stands out.",
        "Left out, since no fit to the density was found: chain.pdb, copies 1-14: A:1-5.",
    ]
    assert "Stiffness 3," in lines[8] and "0.750 in those held out" in lines[8]
    assert lines[9] == "Each copy was refined on its own."


@pytest.mark.parametrize("in_place", [False, True])
def test_no_symmetry_is_reported_only_if_it_was_looked_for(in_place, capsys):
    result = build_result()
    print_build(replace(result, details=result.details | {"symmetry": None, "in_place": in_place}), Path())
    assert ("No symmetry was imposed" in capsys.readouterr().out) != in_place


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """What the command asks of `jaxfit.build`, which is replaced so that nothing is searched."""
    made = []

    def build(density, models, resolution, **options):
        made.append({"models": models, **options})
        return build_result()

    monkeypatch.setattr("jaxfit.cli.build.build", build)
    monkeypatch.chdir(tmp_path)
    planted.write_inputs(tmp_path)
    return made


def test_the_command_passes_on_its_words_and_writes_the_folder(calls, tmp_path, capsys):
    assert main(["build", "map.mrc", "10", "model.pdb", "b.pdb:3", "--no-report"]) == 0
    plain = {"models": [("model.pdb", "auto"), ("b.pdb", 3)], "symmetry": "auto", "in_place": False}
    assert calls[0].items() >= (plain | {"keep_all": False, "pae": None, "domains": None}).items()
    assert "model.cif" in names(tmp_path / "jaxfit-build") and "Wrote jaxfit-build" in capsys.readouterr().out
    words = "build map.mrc 10 model.pdb -d out --no-report --symmetry C1 --in-place --keep-all -c A"
    assert main(f"{words} --pae a.json --pae b=b.json --domains A:1-5/A:6-9 --candidates 7".split()) == 0
    asked = {"symmetry": "C1", "in_place": True, "keep_all": True, "chains": "A", "candidates": 7}
    assert calls[1].items() >= (asked | {"pae": ["a.json", "b=b.json"], "domains": ["A:1-5/A:6-9"]}).items()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("model.cif --overwrite", "overwrite the input model.cif"),
        ("model.pdb --fixed model.cif --overwrite", "overwrite the input model.cif"),
        ("model.pdb", "already holds model.cif"),
    ],
)
def test_a_model_cif_of_the_users_is_safe_before_any_work(calls, tmp_path, capsys, words, cause):
    (tmp_path / "model.cif").write_text("mine")
    assert main(f"build map.mrc 10 {words} -d .".split()) == 2
    assert cause in capsys.readouterr().err and not calls


@pytest.mark.browser
def test_the_view_switches_between_start_and_result(browser, tmp_path):
    browser.open(write(build_result(), tmp_path))
    results_xyz, starts_xyz = (np.array(browser.centres_xyz(name)) for name in ("fit", "start"))
    np.testing.assert_allclose(starts_xyz - results_xyz, [0.4 * SWING_XYZ] * 2, atol=1)
    for stage, counts in (("start", [0, 2]), ("result", [2, 0])):
        browser.click(f"[data-stage={stage}]")
        assert [len(browser.centres_xyz(name)) for name in ("fit", "start")] == counts
    browser.click("tr[data-row='2']")
    assert browser.evaluate("byId('scores').data[0].y") == [0] * 55 + [10] * 40
    assert browser.evaluate("byId('stiffness').data[1].y") == [0.68, 0.75, 0.72]
    assert browser.evaluate("byId('stiffness').layout.shapes[0].x0") == 1
    assert browser.problems() == []
    browser.open(write(nothing_built(), tmp_path))
    assert (len(browser.centres_xyz("map")), browser.problems()) == (1, [])
