"""A command's devices start on other threads."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import planted
import psutil
import pytest

from jaxfit.errors import InputError
from jaxfit.io.maps import write_map
from jaxfit.models.writing import write_model
from jaxfit.parallel import cublas, gpus, head_start, internals


@pytest.mark.parametrize(
    ("has_plugin", "variables", "wakes"),
    [
        (True, {}, True),
        (True, {"JAX_PLATFORMS": "cuda,cpu"}, True),
        (False, {}, False),
        (True, {"JAX_PLATFORMS": "cpu"}, False),
        (True, {"JAX_CUDA_VISIBLE_DEVICES": "1"}, False),
    ],
)
def test_a_gpu_is_woken_only_if_jax_will_take_it(has_plugin, variables, wakes, tmp_path, monkeypatch):
    (tmp_path / "jax_plugins" / ("xla_cuda13" if has_plugin else "other")).mkdir(parents=True)
    started = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        patch.setattr("os.environ", variables)
        patch.setattr(head_start, "in_background", started.append)
        patch.setattr(head_start, "_warming", None)
        head_start.wake_gpu(for_search=True)
    assert bool(started) == wakes
    assert ("CUDA_DEVICE_MAX_CONNECTIONS" in variables) == wakes


@pytest.mark.parametrize("for_search", [True, False])
def test_a_search_waits_until_cublas_is_warm_and_keeps_the_users_queues(for_search, tmp_path, monkeypatch):
    (tmp_path / "jax_plugins/xla_cuda13").mkdir(parents=True)
    variables, warmed = {"CUDA_DEVICE_MAX_CONNECTIONS": "4"}, []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    monkeypatch.setattr(gpus, "wake_first_gpu", lambda: None)
    monkeypatch.setattr(internals, "import_is_past_extensions", lambda: True)
    monkeypatch.setattr(cublas, "load", lambda: "library")
    monkeypatch.setattr(cublas, "warm_up", lambda library: time.sleep(0.05) or warmed.append(library))
    monkeypatch.setattr(head_start, "_warming", None)
    head_start.wake_gpu(for_search=for_search)
    head_start.wait_for_devices()
    assert warmed == (["library"] if for_search else [])
    assert variables["CUDA_DEVICE_MAX_CONNECTIONS"] == "4"


@pytest.mark.skipif(sys.platform != "linux", reason="JAX has CUDA only on Linux")
def test_only_the_cublas_that_jax_would_take_is_loaded_ahead(tmp_path, monkeypatch):
    """Any small library stands in for it."""
    names = ["first/nvidia/cu13/lib/libcublas.so.13", "first/nvidia/cublas/lib/libcublas.so.11"]
    names.append("second/nvidia/cu13/lib/libcublas.so.13")
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(psutil._psutil_linux.__file__, tmp_path / name)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "first"), str(tmp_path / "second")])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    assert cublas.load()
    mapped = Path("/proc/self/maps").read_text()
    assert [str(tmp_path / name) in mapped for name in names] == [True, False, False]


def test_devices_that_fail_to_start_stop_the_command(monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend")

    monkeypatch.setattr("jax.devices", fail)
    monkeypatch.setattr(head_start, "_starting", None)
    head_start.start_devices()
    with pytest.raises(InputError, match="Unable to initialize"):
        head_start.wait_for_devices()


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
