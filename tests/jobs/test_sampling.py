"""Cross-links and sampling in whole jobs, on a map that does not place its small chains."""

import csv
from dataclasses import replace

import gemmi
import linked
import numpy as np
import planted
import pytest

import jaxfit
from jaxfit.cli import main
from jaxfit.cli.terminal import TerminalMonitor
from jaxfit.jobs import annealing
from jaxfit.jobs.judge import sampled_verdict
from jaxfit.jobs.sampling import sample_members
from jaxfit.maps.envelope import make_target
from jaxfit.models.body import NO_MATES, body_of_atoms
from jaxfit.models.model import write_model
from jaxfit.refine.rearrange import Member, make_bead_problem
from jaxfit.runtime.monitor import Monitor
from jaxfit.symmetry import Symmetry
from jaxfit.symmetry.operators import turns_about_z

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.InputWarning")


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    ("precision", "margin", "verdict"),
    [(2, 40, "confident"), (2, 3, "ambiguous"), (8, 40, "ambiguous"), (25, 40, "undetermined")],
)
def test_agreement_alone_does_not_earn_confidence(precision, margin, verdict):
    assert sampled_verdict(precision, margin) == verdict


@pytest.mark.parametrize("job", [jaxfit.fit, jaxfit.assemble, jaxfit.build])
def test_bad_links_and_seeds_are_refused_before_any_search(job, tmp_path):
    model = planted.model() if job is jaxfit.fit else [planted.model()]
    table = linked.write_links([("X", 1, "Y", 2)], tmp_path / "links.csv")
    with pytest.raises(jaxfit.InputError, match=r"these names would match: A, chain_0\.pdb"):
        job(planted.density(), model, 10, crosslinks=table)
    with pytest.raises(jaxfit.InputError, match="the seed is -1"):
        job(planted.density(), model, 10, seed=-1)


def test_a_table_that_the_result_would_replace_is_refused(tmp_path, capsys):
    table = linked.write_links([("A", 1, "A", 9)], tmp_path / "links.csv")
    words = ["fit", *planted.write_inputs(tmp_path), "--crosslinks", table, "-d", tmp_path, "--overwrite"]
    assert main(list(map(str, [*words[:2], 10, *words[2:]]))) == 2
    assert "would overwrite the input" in capsys.readouterr().err


@pytest.mark.slow
def test_links_place_what_the_map_does_not(tmp_path, capsys):
    jaxfit.write_map(linked.density(), tmp_path / "map.mrc")
    table, out = linked.write_links(linked.links(), tmp_path / "table.csv"), tmp_path / "out"
    words = ["assemble", tmp_path / "map.mrc", linked.RESOLUTION, *linked.write_inputs(tmp_path), "-d", out]
    assert main(list(map(str, [*words, "--crosslinks", table]))) == 0
    assert "Cross-links: 27 of 30 between bodies are met" in capsys.readouterr().out
    record, rows, solutions = jaxfit.read_result(out)
    assert record["sampling"]["bodies"] >= 2
    assert max(linked.error(index, solution) for index, solution in enumerate(solutions)) < 10
    assert sum(solution.precision > 0 for solution in solutions) == record["sampling"]["bodies"]

    # The table's lengths are those in the file, by the file's own chain ids.
    model, links = gemmi.read_structure(str(out / "assembly.cif"))[0], rows_of(out / "links.csv")
    for link in links:
        a, b = (
            model[chain][number][0]["CA"][0].pos
            for chain, number in (link[k].split(":") for k in ("site1", "site2"))
        )
        assert a.dist(b) == pytest.approx(float(link["distance"]), abs=0.06)
    assert [link["status"] for link in links] == (["met"] * 9 + ["violated"]) * 3
    script = (out / "view.cxc").read_text()
    for status, count in (("met", 27), ("violated", 3)):
        assert f'open "links_{status}.bild"' in script
        assert (out / f"links_{status}.bild").read_text().count(".cylinder") == count
    assert (out / "report.html").read_text().count('class="badge violated"') == 3
    assert list(rows[0])[-3:] == ["precision", "margin", "sequence"]


@pytest.mark.slow
def test_what_the_data_do_not_decide_is_undetermined_and_has_alternatives(tmp_path):
    core, *small = linked.answer()
    rng = np.random.default_rng(0)
    # These chains are so small that random links of the usual length can nearly all be met.
    false = [(a, rng.integers(1, 60), b, rng.integers(1, 260), 12) for a, _, b, _ in linked.links()]
    for options in ({"sample": True}, {"crosslinks": linked.write_links(false, tmp_path / "false.csv")}):
        result = jaxfit.assemble(
            linked.density(), linked.inputs()[1:], linked.RESOLUTION, fixed=core, **options
        )
        for index, body in enumerate(result.bodies, 1):
            assert linked.error(index, body.solution) < 15 or body.solution.verdict != "confident"
        if "sample" in options:
            assert "undetermined" in [body.solution.verdict for body in result.bodies]
            jaxfit.write_result(result, tmp_path / "out")
    assert any("links between bodies are violated" in warning for warning in result.warnings)

    best = jaxfit.read_model(tmp_path / "out/assembly.cif").positions_xyz
    starts = np.cumsum([len(model.masses) for model in (core, *small)])[:-1]
    others = rows_of(tmp_path / "out/alternatives.csv")
    assert others
    for row in others:
        shifts_xyz = jaxfit.read_model(tmp_path / "out" / row["file"]).positions_xyz - best
        moves = [planted.rmsd(part, 0) for part in np.split(shifts_xyz, starts)]
        assert moves[0] == 0 and min(moves[int(body)] for body in row["moved_bodies"].split()) > 11


@pytest.mark.slow
def test_the_seed_fixes_the_course_even_through_an_interruption(tmp_path, monkeypatch):
    core, *small = map(body_of_atoms, linked.answer())
    members = [Member(0, core, core.input_pose()), *(Member(n, body) for n, body in enumerate(small, 1))]
    problem = make_bead_problem(make_target(linked.density(), linked.RESOLUTION), members, [], NO_MATES)
    monkeypatch.setattr(annealing, "MOST_ROUNDS", 4)
    whole, other = (annealing.anneal(problem, seed, Monitor()) for seed in (1, 2))
    assert not np.allclose(whole.centres_xyz, other.centres_xyz)

    class Interrupted(TerminalMonitor):
        def advance(self, what, done, total):
            self.save()
            if done == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        annealing.anneal(problem, 1, Interrupted(tmp_path))
    resumed, rounds = TerminalMonitor(tmp_path), []
    monkeypatch.setattr(resumed, "advance", lambda what, done, total: rounds.append(done))
    np.testing.assert_array_equal(annealing.anneal(problem, 1, resumed).centres_xyz, whole.centres_xyz)
    annealing.anneal(problem, 2, resumed)
    assert rounds == [2, 3, 0, 1, 2, 3]


@pytest.mark.slow
def test_a_ring_is_sampled_as_one_and_a_part_of_the_map_is_never_confident():
    model, turns = planted.model(3, 200), turns_about_z(np.arange(4) * np.pi / 2)
    answer = [
        replace(model, positions_xyz=(model.positions_xyz + np.array([30, 0, 0])) @ turn.T) for turn in turns
    ]
    symmetry = Symmetry("C4", turns, np.zeros((4, 3)), np.zeros(3), np.eye(3)[2], 1.0)
    target, body = make_target(linked.density_of(answer, noise=0.01), linked.RESOLUTION), body_of_atoms(model)
    sampling = sample_members(target, [Member(0, body)] * 4, [], symmetry, 0, Monitor())
    placed = [copy.member.pose.place(body.points_xyz)[0] for copy in sampling.copies]
    assert (sampling.details["symmetry_mates"], sampling.warnings) == (4, ())
    assert max(min(planted.rmsd(xyz, true.positions_xyz) for xyz in placed) for true in answer) < 5

    alone = sample_members(target, [Member(0, body)], [], symmetry, 0, Monitor())
    assert "not multiples of 4" in alone.warnings[0] and "the models weigh only" in alone.warnings[1]
    assert alone.copies[0].verdict == "undetermined"


@pytest.mark.slow
def test_fit_takes_the_site_that_the_links_name(tmp_path):
    """Both sites are confident, and the fixed model is a marker beside one of them."""
    for site in range(2):
        side_xyz = planted.CENTRES_XYZ[site] + [(-30, 30)[site], 0, 0]
        marker = jaxfit.make_model(side_xyz + np.eye(3), np.full(3, 100.0), name="marker")
        table = linked.write_links(
            [("marker", 1, "chain_0", n) for n in range(5, 100, 5)], tmp_path / "t.csv"
        )
        result = jaxfit.fit(
            planted.density(), planted.model(), 10, fixed=marker, crosslinks=table, solutions=2
        )
        assert result.details["sampling"] is None
        assert np.linalg.norm(result.solutions[0].position_xyz - planted.CENTRES_XYZ[site]) < 1
        assert {link.ends[1].row for link in result.links} == {0}


@pytest.mark.slow
def test_fit_and_build_sample_a_chain_that_their_searches_miss(tmp_path):
    core, one, two, three = linked.answer()
    table = linked.write_links(linked.links(), tmp_path / "table.csv")
    write_model(core, tmp_path / "core.pdb")
    given = linked.density_of([core, three]), linked.RESOLUTION
    options = {"fixed": tmp_path / "core.pdb", "crosslinks": table}
    fitted = jaxfit.fit(given[0], linked.inputs()[3], given[1], **options)
    assert fitted.details["sampling"]["links_used"] == 10
    assert linked.error(3, fitted.solutions[0]) < 10
    assert fitted.details["crosslinks"]["missing"] == 20
    jaxfit.write_result(fitted, tmp_path / "fit")
    assert jaxfit.read_result(tmp_path / "fit").solutions[0].precision == round(
        fitted.solutions[0].precision, 1
    )

    built = jaxfit.build(linked.density(), linked.inputs()[1:], given[1], symmetry=None, **options)
    assert built.details["sampling"]["bodies"] >= 1
    for copy, true in zip(built.copies, (one, two, three), strict=True):
        if copy.model:
            assert np.linalg.norm(copy.model.positions_xyz.mean(0) - true.positions_xyz.mean(0)) < 8
        else:
            assert "leave it undetermined" in copy.reason
    assert built.details["crosslinks"]["met_between_bodies"] >= 9
    jaxfit.write_result(built, tmp_path / "build")
    assert len(rows_of(tmp_path / "build/links.csv")) == 30
