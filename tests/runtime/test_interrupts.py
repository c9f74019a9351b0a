"""A process that is interrupted, or fails, while XLA is at work must not crash as it exits."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import planted
import pytest

import jaxfit
from jaxfit.output.saved_state import has_state
from jaxfit.runtime import sharding

HANG_SECONDS = 240  # only a hang takes this long
REPEATS = int(os.environ.get("JAXFIT_TEST_INTERRUPTS", 4))
STOPS = (signal.SIGTERM, signal.SIGINT)
# A command whose work is the function `work`.
COMMAND = """
import os, signal, sys, time
from jaxfit.runtime import process
{work}
sys.exit(process.run_as_command(work, lambda status: print("interrupted") or status))
"""
# Its last act is to say whether XLA's threads still take CPU time, which they must not.
PROGRAM = """
import atexit, os, signal, sys, time
def look():
    before = time.process_time()
    time.sleep(0.3)
    print("busy" if time.process_time() - before > 0.01 else "idle")
atexit.register(look)
import jax, jax.numpy as jnp, numpy as np
from jaxfit.runtime import devices, process
process.configure()
jax.config.update("jax_enable_compilation_cache", False)
kept = jnp.ones(3)
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return planted.write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def start():
    started = []

    def start(*words, **environment):
        environment["PYTHONPATH"] = os.pathsep.join([str(Path(jaxfit.__file__).parents[1]), *sys.path])
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, words)]
        started.append(subprocess.Popen(command, env=os.environ | environment, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process):
    output, errors = process.communicate(timeout=HANG_SECONDS)
    return process.returncode, output, errors


@pytest.mark.parametrize(
    ("work", "output"),
    [
        (
            """
def work():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.raise_signal(signal.SIGINT)
        print("saved")
""",
            "saved\ninterrupted\n",
        ),
        (
            """
class Dying:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
def work():
    Dying()
    time.sleep(9999)
""",
            "interrupted\n",
        ),
        (
            """
def work():
    try:
        signal.raise_signal(signal.SIGTERM)
    except KeyboardInterrupt:
        pass
    raise ImportError("initialization failed")
""",
            "interrupted\n",
        ),
    ],
    ids=["a second signal", "dropped in a destructor", "turned into another error"],
)
def test_a_command_ends_by_its_first_signal(start, work, output):
    assert finish(start("-c", COMMAND.format(work=work))) == (143, output, "")


def _slow(_, batch):
    return jax.lax.fori_loop(0, 200, lambda _, cube: jnp.fft.ifftn(jnp.fft.fftn(cube)).real, batch)


def test_a_stream_that_is_left_waits_for_the_round_that_it_started_ahead():
    items = np.ones((2 * jax.device_count(), 24, 24, 24), np.float32)
    rounds = sharding.stream(_slow, np.zeros(1), items, batch_size=1)
    next(rounds)
    ahead = rounds.gi_frame.f_locals["running"].outputs
    rounds.close()
    assert ahead.is_ready()


@pytest.mark.processes
@pytest.mark.parametrize("spread", ["jit", "pmap"])
def test_a_program_waits_at_exit_for_work_whose_result_it_dropped(start, spread):
    text = f"""
slow = jax.{spread}(lambda x: jax.lax.fori_loop(0, 300, lambda _, x: jnp.fft.ifftn(jnp.fft.fftn(x)).real, x))
jax.jit(slow, compiler_options=devices.compiler_options())(np.ones((2, 48, 48, 48), np.float32))
raise KeyError
"""
    assert finish(start("-c", PROGRAM + text, JAX_NUM_CPU_DEVICES="2"))[:2] == (1, "idle\n")


@pytest.mark.processes
def test_a_program_that_is_interrupted_while_compiling_leaves_no_compiler_running(start):
    text = """
import threading
def long(x):
    for step in range(120):
        x = jnp.sin(x @ x + step)[::-1]
    return x
lowered = jax.jit(long).lower(np.ones((9, 9), np.float32))
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    lowered.compile()
    time.sleep(9999)
except KeyboardInterrupt:
    look()
    sys.exit(7)
"""
    assert finish(start("-c", PROGRAM + text)) == (7, "idle\nidle\n", "")


@pytest.mark.processes
@pytest.mark.parametrize("repeat", range(REPEATS))
def test_an_interrupted_search_exits_cleanly(start, inputs, tmp_path, repeat):
    words = ["fit", inputs[0], planted.RESOLUTION, inputs[1], "-d", tmp_path / "out", "--engine=fft"]
    process = start("-m", "jaxfit", *words, "--angle=5", "--batch-size=8", JAXFIT_SAVE_SECONDS="0")
    while not has_state(tmp_path / "out") and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(stop := STOPS[repeat % 2])
    for _ in range(20 if repeat % 4 > 1 else 0):  # an impatient user
        time.sleep(0.005)
        process.send_signal(stop)
    status, _, errors = finish(process)
    lines = [line for line in errors.splitlines() if "work so far is saved" not in line]
    assert (status, lines) == (128 + stop, ["jaxfit: interrupted"])
    assert has_state(tmp_path / "out")


@pytest.mark.processes
@pytest.mark.parametrize("repeat", range(REPEATS // 2))
def test_a_program_that_is_interrupted_in_a_fit_exits_cleanly(start, inputs, repeat):
    text = f"""
import sys, jaxfit
from jaxfit.runtime.monitor import Monitor
Monitor.advance = lambda *_: print("working", flush=True)
try:
    jaxfit.fit(*{tuple(map(str, inputs))}, {planted.RESOLUTION}, engine="fft", angle=5, batch_size=8)
except KeyboardInterrupt:
    sys.exit(7)
"""
    process = start("-c", text, JAX_NUM_CPU_DEVICES=str(1 + repeat % 2))
    assert process.stdout.readline() == "working\n"
    process.send_signal(signal.SIGINT)
    assert finish(process)[::2] == (7, "")


@pytest.mark.processes
@pytest.mark.parametrize("stop", STOPS)
def test_an_interrupted_experiment_exits_cleanly(start, tmp_path, stop):
    process = start("-m", "jaxfit.run", "experiment=recA_noise", f"output={tmp_path}")
    assert any(line.startswith("[1/") for line in process.stdout)
    process.send_signal(stop)
    status, _, errors = finish(process)
    assert (status, errors.partition(";")[0], errors.count("\n")) == (128 + stop, "jaxfit: interrupted", 1)
