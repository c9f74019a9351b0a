"""Real processes, all on loopback."""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import planted
import psutil
import pytest
import tomograms

import jaxfit
from jaxfit.output.saved_state import has_state
from jaxfit.runtime import launchers

HANG_SECONDS = 240  # only a hang takes this long
# The start of a program that takes the flags of the command.
PROGRAM = """
import json, os, sys, time, jax, numpy as np, jaxfit.hosts
from jaxfit.errors import PeerError
from jaxfit.runtime import exchange, process, sharding
place, number = (sys.argv[2], int(sys.argv[4]), int(sys.argv[6])), int(sys.argv[6])
process.configure()
"""
# Shorter than in earnest, so that the tests need not wait.
HASTE = "jaxfit.hosts.SILENCE_SECONDS, jaxfit.hosts.LEAVE_SECONDS = 8, 1\n"
JOIN = "jaxfit.hosts.join_hosts(*place)\n"
OWN_START = """
jax.config.update("jax_enable_preemption_service", False)
jax.distributed.initialize(*place, cluster_detection_method="deactivate", coordinator_bind_address=place[0])
# What JAX would take, the address of the host's name, need not be loopback.
jaxfit.hosts._bind_cpu_collectives("127.0.0.1")
"""
EXCHANGING = """
exchange.gather(np.zeros(1))
print("joined", flush=True)
while True:
    exchange.gather(np.zeros(1))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return planted.write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start(tmp_path, port):
    """Starts one process of a job, with two devices and a working folder of its own."""
    started = []

    def start(number, *words, processes=2, **environment):
        (folder := tmp_path / str(number)).mkdir(exist_ok=True)
        place = ["--coordinator", f"127.0.0.1:{port}", "--processes", processes, "--process-id", number]
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        environment["PYTHONPATH"] = os.pathsep.join([str(Path(jaxfit.__file__).parents[1]), *sys.path])
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, [*words, *place])]
        started.append(subprocess.Popen(command, cwd=folder, env=os.environ | environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def fit_words(map_path, model_path):
    return "-m", "jaxfit", "fit", map_path, planted.RESOLUTION, model_path, "-d", "out", "--no-report"


def finish(process):
    output, errors = process.communicate(timeout=HANG_SECONDS)
    return process.returncode, output, errors


@pytest.mark.processes
@pytest.mark.parametrize(("engine", "refine"), [("lowrank", "gradient"), ("pruned", "none")])
def test_two_processes_give_the_single_device_result(inputs, start, tmp_path, engine, refine):
    settings = {"engine": engine, "refine": refine, "angle": 30, "candidates": 32, "solutions": 2}
    words = [f"--{key}={value}" for key, value in settings.items()]
    processes = [start(number, *fit_words(*inputs), *words) for number in range(2)]
    alone = jaxfit.fit(*inputs, planted.RESOLUTION, **settings)
    first, second = map(finish, processes)

    assert first[0] == 0, first[2]
    assert second == (0, "", "")
    assert not list((tmp_path / "1").iterdir())
    assert "427 rotations" in first[1]  # which four devices cannot share evenly
    scores = jaxfit.read_map(tmp_path / "0/out/score.mrc").values_zyx
    np.testing.assert_allclose(scores, alone.score_map.values_zyx, atol=1e-5)
    with (tmp_path / "0/out/solutions.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row, solution in zip(rows, alone.solutions, strict=True):
        assert float(row["score"]) == pytest.approx(solution.score, abs=1e-4)
        np.testing.assert_allclose([float(row[axis]) for axis in "xyz"], solution.position_xyz, atol=0.01)


@pytest.mark.processes
def test_two_processes_give_the_picks_of_one(start, tmp_path):
    """Each searches one tomogram alone, and they share the tiles of the third."""
    first_path, model_path, *tilts = tomograms.write_inputs(tmp_path)
    paths = [first_path, tmp_path / "second.mrc", tmp_path / "third.mrc"]
    for seed in (1, 2):
        jaxfit.write_map(tomograms.simulated(seed=seed).tomogram, paths[seed])
    program = (
        "from jaxfit.cli import main; from jaxfit.search import tiles; tiles.SIDES = (48,); exit(main())"
    )
    processes = [
        start(number, "-c", program, "pick", *paths, model_path, *tilts, "-d", "out") for number in range(2)
    ]
    first, second = map(finish, processes)
    assert (first[0], second) == (0, (0, "", "")), first[2]

    with patch("jaxfit.search.tiles.SIDES", (48,)):
        alone = jaxfit.pick(paths, model_path, tilts[1]).tomograms
    rows = jaxfit.read_result(tmp_path / "0/out").rows
    assert [row["tomogram"] for row in rows] == [one.name for one in alone for _ in one.scores]
    assert min(len(one.scores) for one in alone) > tomograms.COPIES / 2
    expected = np.concatenate([np.column_stack([one.positions_xyz, one.scores]) for one in alone])
    np.testing.assert_allclose(
        [[float(row[key]) for key in (*"xyz", "score")] for row in rows], expected, atol=0.01
    )


def run_program(start, text, processes=2, **environment):
    started = [start(n, "-c", PROGRAM + text, processes=processes, **environment) for n in range(processes)]
    return [finish(process) for process in started]


def local_addresses(processes):
    links = [link for process in processes for link in psutil.Process(process.pid).net_connections("tcp")]
    return {link.laddr.ip.removeprefix("::ffff:") for link in links}


@pytest.mark.processes
def test_three_processes_exchange_bit_for_bit_halve_batches_together_and_notice_different_work(start):
    text = """
def tree(n, size):
    doubles = np.random.default_rng(n).normal(size=(size, 3))
    return {"flag": np.array(n == 1), "big": np.array([2**63 + n], np.uint64), "doubles": doubles.T}
for size in (0, 1, 400_000, 400_000, 5):
    got = exchange.gather(tree(number, size))
    expected = jax.tree.map(lambda *parts: np.stack(parts), *(tree(n, size) for n in range(3)))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, expected)

def double(_, batch):
    if number == 1 and len(batch) > 2:
        raise ValueError("RESOURCE_EXHAUSTED")
    return 2 * batch
rounds = list(sharding.stream(double, np.zeros(1), np.arange(30), batch_size=4))
print([r.done for r in rounds], np.concatenate([r.rows() for r in rounds]).tolist())

for different in (
    lambda: exchange.gather(np.zeros(9000 * number)),
    lambda: sharding.map_items(lambda _, x: x, 0, np.zeros(7 + number), batch_size=2),
):
    try:
        different()
    except PeerError as error:
        print(str(error).partition(";")[0])
"""
    output = f"[12, 24, 30] {list(range(0, 60, 2))}\n" + "the processes are doing different work\n" * 2
    assert run_program(start, JOIN + text, processes=3) == [(0, output, "")] * 3


@pytest.mark.processes
@pytest.mark.parametrize("then", ["", JOIN], ids=["alone", "and join"])
def test_a_program_may_start_jax_distributed_itself(inputs, start, then):
    settings = {"angle": 30, "refine": "none", "engine": "fft"}
    text = f"""
result = jaxfit.fit(*{tuple(map(str, inputs))}, {planted.RESOLUTION}, **{settings})
print(json.dumps([jax.device_count(), result.solutions[0].score]))
{"jax.distributed.shutdown()" if then == JOIN else ""}
"""
    score = jaxfit.fit(*inputs, planted.RESOLUTION, **settings).solutions[0].score
    for status, output, errors in run_program(start, OWN_START + then + text):
        assert status == 0, errors
        assert json.loads(output) == [4, pytest.approx(score, abs=1e-5)]


@pytest.mark.processes
@pytest.mark.parametrize("launcher", ["slurm", "ompi"])
def test_jax_finds_the_first_of_several_nodes(start, port, launcher):
    def variables(number):
        bound = {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.2:{port}"}
        if launcher == "ompi":
            world = {"SIZE": 2, "RANK": number, "LOCAL_SIZE": 1, "LOCAL_RANK": 0}
            found = {f"OMPI_COMM_WORLD_{key}": value for key, value in world.items()}
            found["OMPI_MCA_orte_hnp_uri"] = "4096.0;tcp://127.0.0.2,127.0.0.3:9"
        else:
            step = {"JOB_ID": 81, "NTASKS": 2, "PROCID": number, "LOCALID": 0, "STEP_ID": 1, "PTY_PORT": 7}
            step |= {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "STEP_NODELIST": "127.0.0.[2-3]"}
            found = {f"SLURM_{key}": value for key, value in step.items()}
        return {key: str(value) for key, value in (bound | found).items()}

    text = """
os.environ["SLURM_TASK_PID"] = str(os.getpid())
jaxfit.hosts.join_hosts()
print(exchange.gather(np.array(number)), jax.config.values["jax_cuda_visible_devices"])
"""
    processes = [start(number, "-c", PROGRAM + text, **variables(number)) for number in range(2)]
    assert list(map(finish, processes)) == [(0, "[0 1] all\n", "")] * 2


@pytest.mark.processes
def test_processes_that_see_the_same_gpus_split_them(start):
    text = """
from jaxfit.runtime import launchers
launchers.visible_gpus = lambda: list("abcd")
jax.config.update("jax_platforms", "cuda")
jax.devices = lambda: None
jaxfit.hosts.join_hosts(*place)
print(*(jax.config.values[name] for name in ("jax_platforms", "jax_cuda_visible_devices")))
"""
    assert run_program(start, text) == [(0, "cuda,cpu 0,1\n", ""), (0, "cuda,cpu 2,3\n", "")]


@pytest.mark.processes
def test_a_proxy_is_not_used_between_processes_and_stays_set_for_downloads(start):
    names = ["https_proxy", "http_proxy", "HTTPS_PROXY", "HTTP_PROXY"]
    text = f"print(exchange.gather(np.array(number)), {{os.environ[name] for name in {names}}})"
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = dict.fromkeys([*names, "grpc_proxy"], address) | {"no_proxy": "", "no_grpc_proxy": ""}
        assert run_program(start, JOIN + text, **environment) == [(0, f"[0 1] { ({address}) }\n", "")] * 2
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody has called
            proxy.accept()


@pytest.mark.processes
@pytest.mark.parametrize(
    ("victim", "stop", "words"),
    [
        (1, signal.SIGKILL, "another process ended"),
        (0, signal.SIGKILL, "another process ended|coordination"),  # JAX may be the first to miss process 0
        (1, signal.SIGSTOP, "heartbeat"),
    ],
)
def test_a_peer_that_is_killed_or_frozen_ends_the_other(start, victim, stop, words):
    processes = [start(number, "-c", PROGRAM + HASTE + JOIN + EXCHANGING) for number in range(2)]
    assert [process.stdout.readline() for process in processes] == ["joined\n"] * 2
    assert local_addresses(processes) == {"127.0.0.1"}
    processes[victim].send_signal(stop)
    status, _, errors = finish(processes[1 - victim])
    assert status != 0
    assert re.search(words, errors, re.IGNORECASE)


@pytest.mark.processes
def test_input_that_all_refuse_gets_one_line_from_each(inputs, start):
    processes = [start(number, *fit_words("absent.mrc", inputs[1])) for number in range(2)]
    for status, _, errors in map(finish, processes):
        assert (status, len(errors.splitlines())) == (2, 1)
        assert "absent.mrc" in errors


@pytest.mark.processes
@pytest.mark.parametrize(("culprit", "end"), [(0, "raise KeyError"), (1, "sys.exit(3)")])
def test_a_process_that_leaves_early_fails_the_peer_that_waits_for_it(start, culprit, end):
    text = f"{JOIN}if number == {culprit}:\n    {end}\n{EXCHANGING}"
    status, _, errors = run_program(start, text)[1 - culprit]
    assert status == 1
    assert errors.endswith(f"(process {culprit} has left)\n")


@pytest.mark.processes
@pytest.mark.parametrize("other", ["time.sleep(9999)", "pass"])
def test_an_error_in_one_process_fails_a_peer_that_works_on_or_has_finished(start, other):
    first, second = run_program(start, f"{HASTE}{JOIN}if number == 1:\n    raise KeyError('lost')\n{other}")
    assert (second[0], second[2].splitlines()[-1]) == (1, "KeyError: 'lost'")
    assert first[0] != 0


@pytest.mark.processes
def test_the_first_process_may_work_on_and_shut_down_by_itself(start):
    text = "exchange.gather(0)\nif number == 0:\n    time.sleep(10)\n    jax.distributed.shutdown()"
    assert run_program(start, HASTE + JOIN + text) == [(0, "", "")] * 2


@pytest.mark.processes
@pytest.mark.parametrize(
    ("signalled", "statuses"), [((0, 1), [143, 143]), ((0,), [143, 1]), ((1,), [1, 143])], ids=str
)
def test_sigterm_saves_the_state_of_a_job_and_the_same_command_resumes(
    inputs, start, tmp_path, signalled, statuses
):
    words = [*fit_words(*inputs), "--engine=fft", "--angle=4", "--batch-size=1"]
    # The command itself, which says when it has state, and saves none until it is interrupted.
    text = """
from jaxfit import cli
from jaxfit.cli.terminal import TerminalMonitor
TerminalMonitor.advance = lambda _, what, done, total: done >= 128 and print("working", flush=True)
raise SystemExit(cli.main())
"""
    processes = [start(number, "-c", text, *words[2:], JAXFIT_SAVE_SECONDS="9999") for number in range(2)]
    assert "working\n" in processes[0].stdout
    assert not has_state(tmp_path / "0/out")
    for number in signalled:
        processes[number].terminate()
    ends = list(map(finish, processes))
    assert [status for status, _, _ in ends] == statuses, ends
    assert all(ends[number][2].endswith("jaxfit: interrupted\n") for number in signalled)
    assert has_state(tmp_path / "0/out")

    if len(signalled) == 1:  # the state is the same, and once is enough
        return
    (tmp_path / "1/out").symlink_to(tmp_path / "0/out")  # as on a shared file system
    processes = [start(number, *words) for number in range(2)]
    assert any("Resuming" in line for line in processes[0].stderr)


@pytest.mark.processes
@pytest.mark.parametrize(("number", "words"), [(0, "process 1 did not turn up"), (1, "could not join")])
def test_a_peer_that_never_comes_is_an_error(inputs, start, number, words):
    status, _, errors = finish(start(number, *fit_words(*inputs), JAXFIT_JOIN_SECONDS="0.2"))
    assert (status, len(errors.splitlines())) == (1, 1)
    assert words in errors


@pytest.mark.processes
def test_sigterm_ends_the_wait_for_a_peer(inputs, start, port):
    process = start(0, *fit_words(*inputs))
    while port not in launchers.listening_ports("127.0.0.1") and process.poll() is None:
        time.sleep(0.05)
    process.terminate()
    assert finish(process) == (143, "", "jaxfit: interrupted\n")


@pytest.mark.processes
def test_a_port_in_use_is_refused(inputs, start, port):
    with socket.create_server(("127.0.0.1", port)):
        status, _, errors = finish(start(0, *fit_words(*inputs)))
    assert (status, errors) == (2, f"jaxfit: port {port} is in use; choose another --coordinator\n")


@pytest.mark.processes
def test_processes_that_disagree_on_their_number_are_all_told(inputs, start):
    processes = [start(number, *fit_words(*inputs), processes=2 + number) for number in range(2)]
    for status, _, errors in map(finish, processes):
        assert status == 2
        assert "disagree on their number" in errors
