import os
import signal
import tempfile
from pathlib import Path

import pytest

# Before JAX is imported; subprocesses inherit these too.
os.environ["JAXFIT_OFFLINE"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="jaxfit-tests-")
os.environ.setdefault("JAXFIT_CACHE_DIR", _cache.name)
os.environ["XDG_CACHE_HOME"] = _cache.name  # where compiled programs go if a test makes the other unusable


def pytest_configure():
    from jaxfit.runtime import process

    process.configure()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job and its children ignore it


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(scope="session")
def data_dir():
    """Tests marked `data` fail, and do not skip, without their files."""
    assert os.environ.get("JAXFIT_TEST_DATA"), "set JAXFIT_TEST_DATA to the folder of public test data"
    return Path(os.environ["JAXFIT_TEST_DATA"])


@pytest.fixture(scope="session")
def fault(data_dir):
    """The path of a file that a release got wrong, in whichever of their two folders it lies."""
    return lambda name: next(data_dir.glob(f"*faults/{name}"))


@pytest.fixture
def start_workers(monkeypatch):
    """A function that starts three, whatever the cores. They end with the test."""
    from jaxfit.runtime import workers

    monkeypatch.setattr(workers, "free_cores", lambda: 3)
    with workers.ending_here():
        yield workers.start
