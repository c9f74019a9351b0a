"""A command's devices start on other threads."""

import shutil
import sys
from pathlib import Path

import psutil
import pytest

from jaxfit.parallel import head_start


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
        head_start.wake_gpu()
    assert bool(started) == wakes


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
    head_start.load_cublas()
    mapped = Path("/proc/self/maps").read_text()
    assert [str(tmp_path / name) in mapped for name in names] == [True, False, False]


def test_devices_that_fail_to_start_stop_the_command(monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend")

    monkeypatch.setattr("jax.devices", fail)
    monkeypatch.setattr(head_start, "_starting", None)
    head_start.start_devices()
    with pytest.raises(RuntimeError, match="Unable to initialize"):
        head_start.wait_for_devices()
