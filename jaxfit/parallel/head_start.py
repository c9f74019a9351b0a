"""A command's devices start on other threads, while it imports its modules and reads its files.

CUDA takes as long to start as JAX does to be imported, and most of that time it spends outside Python.
"""

import ctypes
import os
import sys
import time
from concurrent.futures import Future
from importlib.util import find_spec
from pathlib import Path

from jaxfit.parallel import gpus, internals
from jaxfit.parallel.watch import in_background

# After each call outside Python, a thread waits this long for the interpreter's lock; by default 5 ms.
SWITCH_SECONDS = 0.0005
POLL_SECONDS = 0.005  # a hundredth of the time that JAX takes to be imported
CUBLAS = "*/lib/libcublas.so.1[23]"  # in NVIDIA's wheels, for the versions of CUDA that JAX looks for

_starting: Future | None = None


def wake_gpu() -> None:
    """Before JAX is imported, and only if it is going to take the first GPU."""
    platforms = os.environ.get("JAX_PLATFORMS") or "gpu"
    has_plugin = any(any(Path(folder).glob("jax_plugins/xla_cuda*")) for folder in sys.path)
    if has_plugin and platforms.startswith(("gpu", "cuda")) and "JAX_CUDA_VISIBLE_DEVICES" not in os.environ:
        sys.setswitchinterval(SWITCH_SECONDS)
        in_background(gpus.wake_first_gpu)
        in_background(load_cublas)


def load_cublas() -> None:
    """Load what JAX is going to. It takes a tenth of a second, and JAX would hold the interpreter's lock.

    No extension module can be loaded meanwhile, so this waits until JAX's import has loaded most of its own.
    """
    while not internals.import_is_past_extensions():
        time.sleep(POLL_SECONDS)
    if (wheels := find_spec("nvidia")) and wheels.submodule_search_locations:
        for library in Path(wheels.submodule_search_locations[0]).glob(CUBLAS):
            ctypes.CDLL(None).dlopen(os.fsencode(library), os.RTLD_NOW)  # `CDLL(library)` holds the lock too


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
