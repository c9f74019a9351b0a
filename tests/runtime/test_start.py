"""How a command starts: nothing in it races."""

import os
import subprocess
import sys

import planted
import pytest

from jaxfit.io.maps import write_map
from jaxfit.models.model import write_model

# Runs a command with the threads and workers that a GPU's host would get, and prints what could have raced.
WATCHING = """
import os, sys, threading
races = []

def watch(event, arguments):
    if event in ("import", "pickle.find_class"):
        # Other threads do not count: JAX cancels a timer as the devices start, and does not wait for its end.
        is_alone = not any(one.name.startswith("jaxfit.runtime.threads") for one in threading.enumerate())
        is_main = threading.current_thread() is threading.main_thread()
        if not ((is_main and is_alone) or sys.modules["jaxfit.runtime.threads"].importing._is_owned()):
            races.append(f"{arguments[0]} is imported beside another thread")
    if event in ("os.putenv", "os.unsetenv") and len(os.listdir("/proc/self/task")) > 1:
        caller = sys._getframe(1)
        while caller.f_globals["__name__"] in ("os", "collections.abc"):
            caller = caller.f_back
        if caller.f_globals["__name__"].startswith("jaxfit"):
            races.append(f"{arguments[0]} is changed beside another thread")

sys.addaudithook(watch)
from jaxfit.cli import main, options
options.workers.free_cores = lambda: 3
start = options.start_runtime

def start_with_threads(args):
    start(args)
    from jaxfit.runtime import threads
    threads.has_tasks = lambda: True

options.start_runtime = start_with_threads
assert main() == 0
print(races)
"""


@pytest.mark.slow
@pytest.mark.lowering
@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
@pytest.mark.parametrize(
    "words", [["fit", "model.pdb"], ["build", "model.pdb"], ["screen", "model.pdb", "other.pdb", "--domains"]]
)
def test_nothing_is_imported_unpickled_or_put_in_the_environment_beside_another_thread(words, tmp_path):
    planted.write_inputs(tmp_path)
    write_model(planted.model(1), tmp_path / "other.pdb")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON")}
    command = [sys.executable, "-c", WATCHING, words[0], "map.mrc", "10", *words[1:]]
    for _ in ("compiling", "with kept programs"):
        ended = subprocess.run(
            [*command, "--overwrite"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (ended.returncode, ended.stdout.splitlines()[-1:]) == (0, ["[]"]), ended.stderr


@pytest.mark.processes
@pytest.mark.parametrize("words", [["fit", "map.mrc", "10", "model.pdb"], ["inspect", "map.mrc"]])
@pytest.mark.parametrize("platform", ["cuda", "nonsense"])
def test_a_platform_that_is_not_there_gets_one_line(words, platform, tmp_path):
    write_map(planted.density(), tmp_path / "map.mrc")
    write_model(planted.model(), tmp_path / "model.pdb")
    environment = os.environ | {"JAX_PLATFORMS": platform, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "jaxfit", *words]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 2
    assert f"JAX_PLATFORMS is {platform}" in ended.stderr.splitlines()[-1]
    assert "AssertionError" not in ended.stderr


def test_no_job_imports_optax_until_it_traces():
    code = "import sys, jaxfit.cli.build, jaxfit.api.screen; sys.exit('optax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_plain_fit_imports_no_scipy():
    """That would add a fifth to a small command."""
    code = "import sys, jaxfit.api.fit, jaxfit.cli.job; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
