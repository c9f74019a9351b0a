"""A command's devices start on other threads, while it imports its modules and reads its files.

CUDA takes as long to start as JAX does to be imported, and most of that time it spends outside Python.
"""

import os
import sys
from concurrent.futures import Future
from pathlib import Path

from jaxfit.parallel import gpus
from jaxfit.parallel.watch import in_background

# After each call outside Python, a thread waits this long for the interpreter's lock; by default 5 ms.
SWITCH_SECONDS = 0.0005

_starting: Future | None = None


def wake_gpu() -> None:
    """Before JAX is imported, and only if it is going to take the first GPU."""
    platforms = os.environ.get("JAX_PLATFORMS") or "gpu"
    has_plugin = any(any(Path(folder).glob("jax_plugins/xla_cuda*")) for folder in sys.path)
    if has_plugin and platforms.startswith(("gpu", "cuda")) and "JAX_CUDA_VISIBLE_DEVICES" not in os.environ:
        sys.setswitchinterval(SWITCH_SECONDS)
        in_background(gpus.wake_first_gpu)


def start_devices() -> None:
    """Start them, and then load programs. Any question about the devices waits until they have started."""
    global _starting
    import jax

    _starting = in_background(jax.devices)
    from jaxfit.parallel import programs  # only now, so that the devices start during this import too

    programs.load_ahead(_starting)


def wait_for_devices() -> None:
    """Raise the error with which they failed to start. Asked a second time, JAX would quietly use the CPU."""
    if _starting:
        _starting.result()
