"""Worker processes: they do the work, and nothing that befalls them stops it or leaves them behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from jaxfit.runtime import workers
from jaxfit.runtime.threads import in_order


@pytest.fixture
def started(start_workers, monkeypatch):
    monkeypatch.setattr(workers, "MODULES", ())
    start_workers()


def test_calls_run_elsewhere_without_a_gpu_and_come_back_in_order(started):
    assert workers.call(os.getpid) != os.getpid() == workers.call(os.getpid, here=True)
    assert workers.call(os.getenv, "JAX_PLATFORMS") == "cpu"
    sizes = [3_000_000, 1, 500_000, 7]  # more and less than a connection holds
    assert list(map(len, in_order(lambda size: workers.call(bytes, size), sizes, 2, ahead=3))) == sizes


def test_an_error_is_raised_here_and_the_work_goes_on(started):
    first = workers.call(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        workers.call(int, "one")
    assert workers.call(os.getpid) == first
    os.kill(first, signal.SIGKILL)
    assert workers.call(int, "1") == 1
    assert workers.call(os.getpid) not in (first, os.getpid())


def test_a_call_that_is_interrupted_leaves_its_reply_to_no_other(started):
    with pytest.raises(KeyboardInterrupt):
        workers.call(os.system, f"kill -INT {os.getpid()}; sleep 1")
    assert workers.call(int, "7") == 7


def test_a_result_that_would_need_an_import_is_made_here(started, monkeypatch):
    monkeypatch.delitem(sys.modules, "netrc", raising=False)
    assert workers.call(eval, "__import__('os').getpid(), __import__('netrc').netrc")[0] == os.getpid()


def test_none_is_left_after_the_block_that_started_them(start_workers, monkeypatch):
    monkeypatch.setattr(workers, "MODULES", ())
    with workers.ending_here():
        start_workers()
        with workers.ending_here():
            start_workers()
        others = psutil.Process(workers.call(os.getpid)).parent()
        processes = [others, *others.children()]
    assert len(processes) > 1 and not any(one.is_running() for one in processes)  # as a zombie would be
    assert workers.call(os.getpid) == os.getpid()


def test_there_are_none_on_few_cores_or_if_python_cannot_be_run(start_workers, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(workers, "free_cores", lambda: 2)
        start_workers()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    start_workers()
    assert workers.count() == 0


def test_they_end_with_a_parent_that_is_killed():
    program = (
        "import os, jaxfit.runtime.workers as w; w.MODULES, w.free_cores = (), lambda: 3; w.start(); "
        "print(w.call(os.getpid)); input()"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", program], env=environment, **pipes) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        assert worker.parent().ppid() == parent.pid
        parent.kill()
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while worker.status() != psutil.STATUS_ZOMBIE:  # as it stays in a container that reaps no orphans
            assert time.monotonic() < deadline
            time.sleep(0.01)
