import os
import subprocess
import sys
from pathlib import Path

import planted
import pytest

import jaxfit
from jaxfit.cli import main
from jaxfit.jobs import screen
from jaxfit.models.model import write_model
from jaxfit.search import rough


@pytest.fixture
def library(tmp_path):
    jaxfit.write_map(planted.density(), tmp_path / "map.mrc")
    (tmp_path / "library").mkdir()
    for name, model in {
        "a small": planted.model(3, 40),
        "b=right": planted.model(),
        "c": planted.model(1),
    }.items():
        write_model(model, tmp_path / "library" / f"{name}.pdb")
    (tmp_path / "library/bad.pdb").write_text("<html>Not found</html>")
    return [
        "screen",
        str(tmp_path / "map.mrc"),
        "10",
        str(tmp_path / "library"),
        "-d",
        str(tmp_path / "out"),
        "-n",
        "2",
        "--candidates",
        "32",
    ]


@pytest.mark.slow
def test_the_right_model_ranks_first_and_a_bad_file_is_listed(library, tmp_path):
    assert main(library) == 0
    rows = jaxfit.read_result(tmp_path / "out").rows
    assert (rows[0]["model"], rows[0]["verdict"], len(rows)) == ("b=right.pdb", "confident", 3)
    assert [row["fit"] for row in rows] == ["fit_1.pdb", "fit_2.pdb", ""]
    assert min(planted.errors([jaxfit.read_model(tmp_path / "out/fit_1.pdb").positions_xyz])) < 0.4
    assert "bad.pdb" in (tmp_path / "out/skipped.csv").read_text()


@pytest.mark.slow
def test_an_interrupted_screen_fits_only_what_is_left_or_has_changed(library, tmp_path, monkeypatch):
    fitted, fit = [], screen.Screener._fit

    def counting(*arguments):
        fitted.append(arguments)
        if len(fitted) == 3:
            raise KeyboardInterrupt
        return fit(*arguments)

    monkeypatch.setattr(screen.Screener, "_fit", counting)
    assert main(library) == 130
    write_model(planted.model(2), tmp_path / "library/a small.pdb")
    assert main(library) == 0
    assert len(fitted) == 3 + 2
    assert jaxfit.read_result(tmp_path / "out").rows[0]["model"] == "b=right.pdb"


@pytest.fixture
def large_library(library, tmp_path):
    for seed in range(4, 30):
        write_model(planted.model(seed, 60 + 2 * seed), tmp_path / f"library/decoy_{seed}.pdb")
    return library


@pytest.mark.slow
def test_a_large_library_is_answered_with_few_full_fits(large_library, tmp_path, capsys):
    assert main(large_library) == 0
    assert "Answer: identified: b=right.pdb\n" in capsys.readouterr().out
    record, rows, solutions = jaxfit.read_result(tmp_path / "out")
    assert (len(rows), record["answer"], record["sites"]) == (29, "identified", [["b=right.pdb"]])
    assert float(rows[0]["q_value"]) < 0.001 < float(rows[1]["q_value"])
    assert [row["pass"] for row in rows[:2]] == ["full", "full"]
    assert 13 <= sum(row["pass"] == "full" for row in rows) == record["fully_fitted"] <= 15

    # What the first pass shows is the true score of its pose.
    row, solution = next(pair for pair in zip(rows, solutions, strict=True) if pair[0]["pass"] == "first")
    model = jaxfit.read_model(tmp_path / "library" / row["model"])
    placed = jaxfit.make_model(solution.move(model.positions_xyz), model.masses)
    assert jaxfit.score(planted.density(), placed, 10).score == pytest.approx(solution.score, abs=0.01)

    (tmp_path / "library/b=right.pdb").unlink()
    assert main([*large_library, "--overwrite"]) == 0
    assert "Answer: none of these" in capsys.readouterr().out


@pytest.mark.slow
def test_an_interrupted_screen_does_not_repeat_its_first_pass(large_library, tmp_path, monkeypatch):
    def interrupted(*args, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(screen, "fit_body", interrupted)
        assert main(large_library) == 130
    monkeypatch.setattr(rough, "best_poses", interrupted)
    assert main(large_library) == 0
    assert jaxfit.read_result(tmp_path / "out").record["answer"] == "identified"


@pytest.mark.slow
def test_workers_serve_a_script_that_has_no_main_guard(large_library, tmp_path):
    (tmp_path / "script.py").write_text(
        "import jaxfit, jaxfit.api.library, jaxfit.api.screen\n"
        "print('started')\n"
        "jaxfit.api.screen.FEWEST_FOR_WORKERS, jaxfit.runtime.workers.free_cores = 1, lambda: 3\n"
        "jaxfit.api.library._Reader._read = None  # so that only the workers can read the library\n"
        "print(jaxfit.screen('map.mrc', 'library', 10, solutions=1, candidates=32).sites)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(jaxfit.__file__).parents[1])}
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=environment, text=True)
    assert printed.splitlines() == ["started", "(('b=right.pdb',),)"]


@pytest.mark.slow
def test_two_copies_of_the_right_model_cannot_be_told_apart(library, tmp_path, capsys):
    write_model(planted.model(), tmp_path / "library/c.pdb")
    assert main(library) == 0
    assert "Answer: one of these: " in capsys.readouterr().out
    assert sorted(*jaxfit.read_result(tmp_path / "out").record["sites"]) == ["b=right.pdb", "c.pdb"]
