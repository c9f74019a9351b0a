"""A command's devices start on other threads, while it imports its modules and reads its files.

CUDA takes as long to start as JAX does to be imported, and most of that time it spends outside Python.
"""

import os
import sys
import time
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from jaxfit.errors import InputError, is_out_of_memory
from jaxfit.parallel import cublas, gpus, internals
from jaxfit.parallel.watch import in_background

# After each call outside Python, a thread waits this long for the interpreter's lock; by default 5 ms.
SWITCH_SECONDS = 0.0005
POLL_SECONDS = 0.005  # a hundredth of the time that JAX takes to be imported
# From the host to a GPU. Each of the default eight costs time at start and exit, and our work is one queue.
WORK_QUEUES = 1

_starting: Future | None = None
_warming: Future | None = None


def wake_gpu(*, for_search: bool) -> None:
    """Before JAX is imported, and only if it is going to take the first GPU."""
    global _warming
    platforms = os.environ.get("JAX_PLATFORMS") or "gpu"
    has_plugin = any(any(Path(folder).glob("jax_plugins/xla_cuda*")) for folder in sys.path)
    if has_plugin and platforms.startswith(("gpu", "cuda")) and "JAX_CUDA_VISIBLE_DEVICES" not in os.environ:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(WORK_QUEUES))
        sys.setswitchinterval(SWITCH_SECONDS)
        in_background(gpus.wake_first_gpu)
        _warming = in_background(partial(_prepare_cublas, warm_up=for_search))


def _prepare_cublas(*, warm_up: bool) -> None:
    """No extension module can be loaded while it loads, so this waits until JAX's import needs none."""
    while not internals.import_is_past_extensions():
        time.sleep(POLL_SECONDS)
    if (library := cublas.load()) and warm_up:
        cublas.warm_up(library)


def require_devices() -> None:
    """Start them, or say in one line why they do not start."""
    import jax

    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:  # the latter, without a word, if CUDA finds no card
        if is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0].partition(" (")[0] or "JAX finds none"
        chosen = os.environ.get("JAX_PLATFORMS")
        advice = f"JAX_PLATFORMS is {chosen}, so change or unset it" if chosen else "try JAX_PLATFORMS=cpu"
        raise InputError(f"no device starts ({cause}); {advice}") from None


def start_devices() -> None:
    """Start them, and then load programs. Any question about the devices waits until they have started."""
    global _starting
    _starting = in_background(require_devices)
    from jaxfit.parallel import programs  # only now, so that the devices start during this import too

    programs.load_ahead(_starting)


def wait_for_devices() -> None:
    """Raise the error with which they failed to start. Asked a second time, JAX would quietly use the CPU."""
    if _warming:
        wait([_warming])  # if that failed, JAX will say why
    if _starting:
        _starting.result()
