"""The saved state of searches and of a screen that were interrupted under the release.

A state file's name is a digest of float arrays, whose last bits differ between machines.
So most tests give the released state the names that a run has here and now.
"""

from pathlib import Path

import numpy as np
import pytest
from released.runs import INTERRUPTED, arithmetic, interrupt

import jaxfit
from jaxfit.cli import main
from jaxfit.cli.terminal import TerminalMonitor

pytestmark = pytest.mark.usefixtures("stored")

RESUMED, SET_ASIDE = "Resuming", "starting afresh"
TOLERANCES = {"score": 2e-3, "share_inside": 0.02}
TOLERANCES |= dict.fromkeys(["merit", "z_score", "x", "y", "z", "tx", "ty", "tz"], 0.3)
TOLERANCES |= {f"r{row}{column}": 0.03 for row in "123" for column in "123"}
FINDINGS = {"lowrank": "winners", "fft": "scores", "screen": "rows"}
SEARCHES = ["lowrank", "fft"]  # the rows of a screen hold verdicts, which are now reached by other rules


def arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def released_file(name):
    (path,) = Path("interrupted", name).glob(".jaxfit-state/*.npz")
    return path


def plant(name, folder):
    """Leave the released state in a folder, as if the release had been interrupted on this machine.

    For a screen, it is the state of today.
    """
    path = interrupt(INTERRUPTED[name], folder)
    if name in SEARCHES:
        path.write_bytes(released_file(name).read_bytes())
    return path


def spoil(name, path, **changes):
    """Falsify what was found so far, so that any use of it shows in the result."""
    state = arrays(path)
    found = state[FINDINGS[name]]
    if name == "screen":
        found[:, 1] += 1  # the scores
    else:
        found[:] = 1
    np.savez(path, **state | changes)


def finish(words, folder, capsys):
    capsys.readouterr()
    assert main([*words, "-d", str(folder)]) == 0
    assert not Path(folder, ".jaxfit-state").exists()
    return capsys.readouterr().err


def agree(*folders):
    """Whether two results are the same, but for the rounding of the machine that saved the state."""
    results = [jaxfit.read_result(folder) for folder in folders]
    if results[0].record["job"] == "fit":
        a, b = (jaxfit.read_map(Path(folder, "score.mrc")).values_zyx for folder in folders)
        if np.quantile(abs(a - b)[b != 0], 0.99) > 1e-3:  # near ties may fall either way
            return False
    return len(results[0].rows) == len(results[1].rows) and all(
        abs(float(a[key]) - float(b[key])) <= TOLERANCES[key] if key in TOLERANCES else a[key] == b[key]
        for a, b in zip(results[0].rows, results[1].rows, strict=True)
        for key in b
    )


@pytest.mark.parametrize("name", SEARCHES)
def test_released_state_is_found_under_its_own_name(name, monkeypatch, capsys):
    """The names must not follow a module that has moved, or a setting that was added."""
    if Path("interrupted/arithmetic.txt").read_text() != arithmetic():
        pytest.skip("this machine rounds otherwise than the one that saved the state")
    restore = TerminalMonitor.restore

    def stop_after_looking(*args, **options):
        restore(*args, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(TerminalMonitor, "restore", stop_after_looking)
    assert main([*INTERRUPTED[name], "-d", f"interrupted/{name}"]) == 130
    assert RESUMED in capsys.readouterr().err


@pytest.mark.processes
@pytest.mark.parametrize("name", INTERRUPTED)
def test_released_state_is_resumed_to_the_result_of_a_fresh_run(name, capsys):
    words = INTERRUPTED[name]
    finish(words, "fresh", capsys)
    plant(name, "resumed")
    said = finish(words, "resumed", capsys)
    assert RESUMED in said
    assert SET_ASIDE not in said
    assert agree("resumed", "fresh")

    spoil(name, plant(name, "spoilt"))
    finish(words, "spoilt", capsys)
    assert not agree("spoilt", "fresh"), "the saved work was done again"


@pytest.mark.processes
@pytest.mark.parametrize("name", INTERRUPTED)
@pytest.mark.parametrize("cause", ["other settings", "other map", "unknown format"])
def test_released_state_that_does_not_apply_is_set_aside(name, cause, capsys):
    words, path = INTERRUPTED[name], plant(name, "out")
    spoil(name, path, **({"format_version": 1000} if cause == "unknown format" else {}))
    if cause == "other settings":
        words = [*words, "--score", "ncc"]
    elif cause == "other map":
        old = jaxfit.read_map("map.mrc.gz")
        jaxfit.write_map(jaxfit.DensityMap(old.values_zyx**1.1, old.voxel_size, old.origin_xyz), "other.mrc")
        Path("other.mrc").replace("map.mrc.gz")
    said = finish(words, "out", capsys)
    assert SET_ASIDE in said
    assert RESUMED not in said
    finish(words, "fresh", capsys)
    assert agree("out", "fresh")


@pytest.mark.slow
def test_a_released_screen_is_set_aside_since_its_verdicts_lack_support(capsys):
    spoil("screen", released_file("screen"))
    said = finish(INTERRUPTED["screen"], "interrupted/screen", capsys)
    assert SET_ASIDE in said
    assert RESUMED not in said
    finish(INTERRUPTED["screen"], "fresh", capsys)
    assert agree("interrupted/screen", "fresh")
