"""Commands keep their compiled programs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import planted
import pytest

import jaxfit
from jaxfit.ops.scores import SCORES
from jaxfit.runtime import programs

# Says how many programs are lowered, and whether what only tracing needs was imported.
COUNTING = """
import sys, jax.monitoring
from jaxfit.cli import main
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
assert main() == 0
print(sum("jaxpr_to_mlir" in event for event in events), "optax" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.lowering
def test_a_second_command_lowers_nothing_and_a_damaged_program_is_replaced(tmp_path):
    map_path, model_path = planted.write_inputs(tmp_path)
    environment = os.environ | {"JAXFIT_CACHE_DIR": str(tmp_path / "cache")}
    words = ["fit", map_path, "10", model_path, "-d", tmp_path / "out", "--overwrite", "-n2"]

    def run():
        done = subprocess.run([sys.executable, "-c", COUNTING, *words], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        lowered, has_optax = done.stdout.split()[-2:]
        return int(lowered), has_optax == b"True", (tmp_path / "out/solutions.csv").read_text()

    lowered, _, table = run()
    assert lowered >= 2
    assert run() == (0, False, table)
    for path in tmp_path.glob("cache/private-*/programs/*"):
        path.write_bytes(path.read_bytes()[:-100])
    assert run() == (lowered, True, table)


@pytest.fixture
def keep(tmp_path, monkeypatch):
    """`jit_and_keep` as in a new command each time. It notes every trace."""
    monkeypatch.setattr(programs, "_store", lambda: programs._Store(tmp_path))

    def kept(function, **options):
        def noting(*arguments, **keywords):
            kept.traces += 1
            return function(*arguments, **keywords)

        return programs.jit_and_keep(noting, programs.jit_and_keep, options, {})

    kept.traces = 0
    return kept


def scaled(x, *, by):
    return {"scaled": x * by}


def test_a_program_is_found_by_its_options_and_the_kinds_of_its_arguments(keep):
    for _ in range(2):
        assert keep(scaled)(np.ones(2, np.float32), by=3.0)["scaled"].tolist() == [3, 3]
        assert keep(scaled)(np.ones(3, np.float32), by=2.0)["scaled"].tolist() == [2, 2, 2]
        assert keep(lambda x, by: x - by, other=True)(np.ones(2, np.float32), by=3.0).tolist() == [-2, -2]
        assert keep.traces == 3
    assert jax.grad(lambda x: keep(scaled)(x, by=3.0)["scaled"])(1.0) == 3


def test_a_program_is_not_used_on_another_processor_or_release(keep, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(programs, "_circumstances", programs._circumstances.__wrapped__)
    monkeypatch.setattr(programs, "CPU_INFO", info := tmp_path_factory.mktemp("proc") / "cpuinfo")

    def traces(flags, megahertz):
        info.write_text(f"processor\t: 0\ncpu MHz\t\t: {megahertz}\nflags\t\t: {flags}\n\n")
        assert keep(scaled)(np.float32(2), by=3.0)["scaled"] == 6
        return keep.traces

    assert [traces("avx2 avx512f", 2300), traces("avx2 avx512f", 800), traces("avx2", 800)] == [1, 1, 2]
    monkeypatch.setattr(jax, "__version__", "99")
    assert traces("avx2", 800) == 3


def test_a_program_that_is_made_again_can_be_kept_again(keep, tmp_path):
    """It would not be, if it came from JAX's cache the second time."""
    for _ in range(2):
        for path in tmp_path.iterdir():
            path.unlink()
        assert [keep(scaled)(np.float32(2), by=3.0)["scaled"] for _ in range(2)] == [6, 6]
    assert keep.traces == 2


def test_threads_that_need_one_program_make_it_once(keep):
    kept = keep(scaled)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda by: float(kept(np.float32(2), by=by)["scaled"]), [1.0, 2.0, 3.0, 4.0]))
    assert found == [2, 4, 6, 8] and keep.traces == 1


def test_a_command_loads_ahead_what_the_likest_earlier_one_needed_next(tmp_path, monkeypatch):
    loaded = []
    monkeypatch.setattr(programs, "_circumstances", lambda: "here")
    monkeypatch.setattr(programs, "_load", lambda path: loaded.append(path.name[-1]) or path.name[-1])
    monkeypatch.setattr(programs.cores, "core_count", lambda: 2)
    monkeypatch.setattr(programs.cores, "begin", lambda work: work())

    def loads_for(job, needed):
        store = programs._Store(tmp_path)
        loaded.clear()
        store.note(job)
        assert "".join(store.load(f"here-{name}") for name in needed) == needed
        store.save_order()
        return "".join(loaded)

    assert loads_for("build", "suvw") == "suvw"
    assert loads_for("build", "sxyz") == "suvxyz"
    assert loads_for("fit", "s") == "s"
    assert loads_for("build", "su") == "sxyuvw"
    assert loads_for("build", "") == loads_for("build", "") == "sx"
    (tmp_path / "orders.txt").write_bytes(b"fit \xff")
    assert loads_for("fit", "s") == "s"


def test_the_programs_used_last_outlast_the_others(keep, tmp_path, monkeypatch):
    for size in (1, 2):
        keep(scaled)(np.ones(size, np.float32), by=3.0)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    keep(scaled)(np.ones(1, np.float32), by=3.0)
    last_used = max(tmp_path.iterdir(), key=os.path.getmtime)

    monkeypatch.setattr(programs, "MOST_BYTES", last_used.stat().st_size)
    programs._make_room(tmp_path)
    assert list(tmp_path.iterdir()) == [last_used]
    assert keep(scaled)(np.ones(1, np.float32), by=4.0)["scaled"] == 4 and keep.traces == 2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="LAPACK is the CPU's")
def test_a_program_that_calls_lapack_is_not_kept(keep, tmp_path):
    assert keep(jnp.linalg.cholesky)(np.full((1, 1), 4, np.float32)) == 2
    assert not any(tmp_path.iterdir())


def test_a_program_with_a_score_of_the_users_own_is_not_kept():
    assert all(map(programs._is_plain, [*SCORES.values(), (64, 64, 64), "float32", True, None]))
    namesake = jaxfit.Score("ncc", lambda template, mask, sum_with_map: sum_with_map(template))
    assert not any(map(programs._is_plain, [namesake, (abs,)]))


def test_equal_types_that_print_differently_name_one_program():
    as_read = np.zeros(12345, np.dtype("f4").newbyteorder("<"))  # as a map's file gives it
    assert repr(as_read.dtype) != repr(np.dtype("f4"))
    assert repr(programs._kind_of(as_read)[1]) == repr(programs._kind_of(np.zeros(54321, "f4"))[1])
