"""Worker processes: they do the work, and nothing that befalls them stops it or leaves them behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest

from jaxfit.runtime.threads import in_order
from jaxfit.runtime.workers import Workers


@pytest.fixture
def workers():
    with closing(Workers([])) as started:
        started.start(2)
        yield started


def test_calls_run_elsewhere_without_a_gpu_and_come_back_in_order(workers):
    assert len({workers.call(os.getpid), workers.call(os.getpid), os.getpid()}) == 3
    assert workers.call(os.getenv, "JAX_PLATFORMS") == "cpu"
    sizes = [3_000_000, 1, 500_000, 7]  # more and less than a connection holds
    assert list(map(len, in_order(lambda size: workers.call(bytes, size), sizes, 2, ahead=3))) == sizes


def test_an_error_is_raised_here_and_the_work_goes_on(workers):
    with pytest.raises(ValueError, match="invalid literal"):
        workers.call(int, "one")
    os.kill(workers.call(os.getpid), signal.SIGKILL)
    assert [workers.call(int, "1") for _ in range(3)] == [1, 1, 1]


def test_none_is_left_once_they_are_closed(workers):
    started = [psutil.Process(workers.call(os.getpid)) for _ in range(2)]
    workers.close()
    assert not any(worker.is_running() for worker in started)  # as a zombie would be


def test_there_are_none_if_python_cannot_be_run(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    (none := Workers([])).start(2)
    assert not none


def test_they_end_with_a_parent_that_is_killed():
    program = (
        "import os, jaxfit.runtime.workers as w; (a := w.Workers([])).start(1); "
        "print(a.call(os.getpid)); input()"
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
