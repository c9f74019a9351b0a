"""A command's devices start on other threads."""

import sys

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


def test_devices_that_fail_to_start_stop_the_command(monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend")

    monkeypatch.setattr("jax.devices", fail)
    monkeypatch.setattr(head_start, "_starting", None)
    head_start.start_devices()
    with pytest.raises(RuntimeError, match="Unable to initialize"):
        head_start.wait_for_devices()
