"""Real processes, all on loopback."""

import csv
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import planted
import psutil
import pytest
from matplotlib.figure import Figure

import jaxfit
from jaxfit import run
from jaxfit.errors import InputError, PeerError
from jaxfit.parallel.cluster import own_gpus
from jaxfit.parallel.launchers import Place, find_place, first_node
from jaxfit.parallel.peers import Peers
from jaxfit.parallel.rendezvous import meet
from jaxfit.studies.scaling import cores_by_preference, report

HANG_SECONDS = 240  # only a hang takes this long
SRUN = {
    "SLURM_JOB_ID": "81",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "127.0.0.[2-3]",
}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}
# Joins, says so, and exchanges for as long as it can.
EXCHANGING = """
import sys, numpy
from jaxfit import hosts
from jaxfit.parallel import exchange
hosts.join_hosts(sys.argv[2], int(sys.argv[4]), int(sys.argv[6]))
print("joined", flush=True)
while True:
    exchange.gather(numpy.zeros(1))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return planted.write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def start(tmp_path):
    """Starts one process of two, with two devices and a working folder of its own."""
    port, started = free_port(), []

    def start(number, *words, **environment):
        (folder := tmp_path / str(number)).mkdir(exist_ok=True)
        place = ["--coordinator", f"127.0.0.1:{port}", "--processes", "2", "--process-id", str(number)]
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        environment["PYTHONPATH"] = str(Path(jaxfit.__file__).parents[1])
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, words), *place]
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
@pytest.mark.parametrize(("engine", "refine"), [("lowrank", "gradient"), ("fft", "none"), ("pruned", "none")])
def test_two_processes_give_the_single_device_result(inputs, start, tmp_path, engine, refine):
    settings = {"engine": engine, "refine": refine, "angle": 30, "candidates": 32, "solutions": 2}
    words = [f"--{key}={value}" for key, value in settings.items()]
    processes = [start(number, *fit_words(*inputs), *words) for number in range(2)]
    alone = jaxfit.fit(*inputs, planted.RESOLUTION, **settings)
    first, second = map(finish, processes)

    assert first[0] == 0, first[2]
    assert second[:2] == (0, ""), second[2]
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
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_peer_ends_the_other(start, victim):
    processes = [start(number, "-c", EXCHANGING) for number in range(2)]
    assert [process.stdout.readline() for process in processes] == ["joined\n"] * 2
    addresses = {link.laddr.ip for p in processes for link in psutil.Process(p.pid).net_connections("tcp")}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    processes[victim].kill()
    status, _, errors = finish(processes[1 - victim])
    assert status != 0
    # JAX may be the first to miss its coordinator, and then has the last word.
    assert f"process {victim} died" in errors or (victim == 0 and "coordination" in errors.lower())


@pytest.mark.processes
def test_a_peer_with_bad_input_ends_the_other_with_its_reason(inputs, start):
    processes = [start(0, *fit_words(*inputs)), start(1, *fit_words("absent.mrc", inputs[1]))]
    first, second = map(finish, processes)
    assert (first[0], second[0]) == (1, 2)
    assert first[2].splitlines()[-1].startswith("jaxfit: process 1 failed: ")
    assert "absent.mrc" in first[2]


@pytest.mark.processes
@pytest.mark.parametrize(("number", "words"), [(0, "process 1 did not turn up"), (1, "could not join")])
def test_a_peer_that_never_comes_is_an_error(inputs, start, number, words):
    status, _, errors = finish(start(number, *fit_words(*inputs), JAXFIT_JOIN_SECONDS="0.2"))
    assert (status, len(errors.splitlines())) == (1, 1)
    assert words in errors


@pytest.mark.processes
def test_a_busy_process_ends_without_waiting_for_its_next_exchange(start):
    script = """
import socket, threading
from jaxfit.parallel import peers
peers.GRACE_SECONDS = 0.01
own, other = socket.socketpair()
peers.Peers(0, {1: own})
other.close()
threading.Event().wait()
"""
    status, _, errors = finish(start(0, "-c", script))
    assert status == 1
    assert errors.startswith("jaxfit: process 1 died")


def test_four_peers_exchange_more_than_a_socket_buffers():
    port, messages = free_port(), [bytes([number]) * number * 3_000_000 for number in range(4)]

    def take_part(number):
        links, abouts = meet(Place("127.0.0.1", port, 4, number), f"about {number}", HANG_SECONDS)
        peers = Peers(number, links)
        parts = peers.exchange(messages[number])
        peers.leave(lambda: [link.close() for link in links.values()])
        return abouts, parts == messages

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(take_part, range(4))) == [([f"about {i}" for i in range(4)], True)] * 4


def test_processes_that_disagree_on_their_number_are_all_told():
    port = free_port()
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(meet, Place("127.0.0.1", port, 2 + i, i), None, HANG_SECONDS) for i in range(2)]
    for call in calls:
        with pytest.raises(PeerError, match="disagree"):
            call.result()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, ("127.0.0.2", 4, 3)),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, ("127.0.0.1", 4, 3)),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}, ("127.0.0.1", 6, 5)),
        (SRUN | MPIRUN | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.4,127.0.0.5:9"}, ("127.0.0.4", 6, 5)),
        (MPIRUN | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp6://[::1]:9"}, ("::1", 6, 5)),
        (MPIRUN | {"SLURM_JOB_NODELIST": "127.0.0.[6,8]"}, ("127.0.0.6", 6, 5)),
    ],
)
def test_launchers_are_detected(environment, expected):
    place = find_place(None, None, None, environment)
    assert (place.host, place.processes, place.process_id) == expected
    assert find_place("127.0.0.9:7", None, None, environment) == ("127.0.0.9", 7, *expected[1:])
    assert find_place(None, 1, None, environment) is None


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {key: value for key, value in SRUN.items() if "STEP" not in key},  # a batch script
        SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
        SRUN | {"SLURM_STEP_ID": "4294967290"},  # the shell of salloc
        SRUN | {"SLURM_PTY_PORT": "7"},
        SRUN | {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"},
    ],
)
def test_one_process_in_an_allocation_works_alone(environment):
    assert find_place(None, None, None, environment) is None


def test_the_tasks_of_a_step_share_a_port_that_the_next_step_does_not():
    changes = ({}, {"SLURM_PROCID": "0"}, {"SLURM_STEP_ID": "1"})
    own, peer, later = (find_place(None, None, None, SRUN | change).port for change in changes)
    assert own == peer != later
    assert first_node("127.0.[0-1].[07,09-12],127.0.0.1") == "127.0.0.07"


@pytest.mark.parametrize(
    "arguments",
    [
        ("127.0.0.1:7", None, None, {}),
        (None, None, 1, {}),
        ("127.0.0.1", 2, 0, {}),
        ("127.0.0.1:70000", 2, 0, {}),
        ("127.0.0.1:7", 2, 2, {}),
        (None, None, None, MPIRUN),
        (None, None, None, SRUN | {"SLURM_PROCID": "x"}),
    ],
)
def test_an_incomplete_or_impossible_place_is_refused(arguments):
    with pytest.raises(InputError):
        find_place(*arguments)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (["abcd", "efgh"], [[0, 1, 2, 3]] * 2),  # one process a node
        (["ab", "cd", "ab", "cd"], [[0], [0], [1], [1]]),  # one a GPU, dealt round the nodes
        (["abcd", "abcd"], [[0, 1], [2, 3]]),
        (["a", "b"], [[0], [0]]),  # bound by Slurm
        (["ab", "ab", "ab"], [[0], [1], [0]]),
        (["", ""], [[], []]),
    ],
)
def test_each_process_takes_its_own_gpus(seen, expected):
    assert [own_gpus(seen, number) for number in range(len(seen))] == expected


@pytest.mark.processes
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_scaling_study_leaves_out_what_the_machine_cannot_give(tmp_path):
    words = ["experiment=scaling", "counts=9999", "engines=fft", "rotations.fft=16", "residues=40"]
    assert run.main([*words, "least_seconds=0.001", f"output={tmp_path}"]) == 0
    with (tmp_path / "scaling_summary.csv").open() as file:
        rows = [(row["count"], row["speed_up"], row["left_out"][:10]) for row in csv.DictReader(file)]
    assert rows == [("1", "1.0", ""), ("9999", "", "needs 9999")] * 2


def test_second_hardware_threads_are_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    assert cores_by_preference(tmp_path) == ([0, 1, 2, 3], None)
    for core, siblings in enumerate(["0-1", "0-1", "2-3", "2-3"]):
        (folder := tmp_path / f"cpu{core}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    assert cores_by_preference(tmp_path) == ([0, 2, 1, 3], 2)


def test_the_scaling_figure_holds_the_highest_point_of_either_panel():
    same = {"engine": "fft", "rotations": 16, "cpu_seconds": 6, "sent_mb": 0, "mean_score": 0.5}
    times = [("none", 1, 6), ("devices", 2, 4), ("processes", 2, 2)]
    figure = Figure()
    summary = report([same | {"spread": s, "count": n, "seconds": t} for s, n, t in times], figure)
    assert [row["efficiency"] for row in summary] == [1, 0.75, 1, 1.5]
    assert figure.axes[1].get_ylim()[1] > 3
