"""How a process starts, and how it ends.

Settings for the whole process are made before JAX starts, and the user's own choices always stand. The
environment is changed only then, while no other thread could be reading it.

XLA runs programs on threads of its own, and neither JAX nor Python waits for them at exit. The C library
then destroys what those threads are using, such as the cached plans of FFTs, and the process crashes.
A command therefore skips that teardown, which is slow too. Any other program waits for XLA first.
"""

import atexit
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NoReturn

from jaxfit.cores import core_count
from jaxfit.errors import InputError, is_out_of_memory
from jaxfit.runtime.cache import use_jax_cache

MOST_CPU_DEVICES = 16  # each holds a copy of the map; beyond this, XLA's own threads use the cores
BLAS_SPIN = 18  # OpenBLAS's idle threads spin for 2 to this power of cycles; by default for a quarter billion
# From the host to a GPU. Each of the default eight costs time at start and exit, and our work is one queue.
WORK_QUEUES = 1
# By `mallopt`'s number: what is kept when freed, what is taken ahead, and from what size a block is mapped.
MALLOC_BYTES = {-1: 128 << 20, -2: 16 << 20, -3: 32 << 20}
MALLOC_ARENAS = -8  # each keeps what its threads have freed, and by default there are eight for each core
MAPPINGS, MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
MAPPED_SHARE = 0.5  # of that limit, which leaves the rest for the next job

SIGNALLED = 128  # as in shells, a process that a signal ended has this status plus the signal's number
INTERRUPTED = SIGNALLED + signal.SIGINT
REPEAT_SECONDS = 0.5  # an interrupt that was swallowed comes again, too soon for a user to notice
_STOPS = (signal.SIGINT, signal.SIGTERM)
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"

_command: "_Command | None" = None


# The start


def configure() -> None:
    """Prepare the process for a job. Every front end calls this first."""
    _take_gpu_memory_as_needed()
    use_jax_cache()
    wait_at_exit()


def make_room_for_programs() -> None:
    """Drop JAX's compiled programs before a job, if the process may soon be unable to load more.

    On a CPU each kernel takes memory mappings, and a `build` some thousands. When Linux grants no more, XLA
    crashes. What is dropped is loaded again from the cache, if it is needed.
    """
    import jax

    with suppress(OSError):  # other systems have no such limit
        if MAPPINGS.read_bytes().count(b"\n") > MAPPED_SHARE * int(MOST_MAPPINGS.read_text()):
            jax.clear_caches()
            gc.collect()


def _take_gpu_memory_as_needed() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def claim_cores() -> None:
    """One JAX device for each core. For programs that own their process, before JAX is imported."""
    _take_gpu_memory_as_needed()
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(WORK_QUEUES))
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", str(BLAS_SPIN))
    # Two thirds of the time to load a program onto a GPU go into labelling its kernels with their tracebacks.
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    if "device_count" not in os.environ.get("XLA_FLAGS", ""):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(core_count(), MOST_CPU_DEVICES)))


def import_jax_for_command() -> None:
    """Import JAX so that the command starts and ends quickly. A program that calls jaxfit is left alone."""
    if not _command:
        return
    reuse_memory()
    gc.disable()  # the import makes objects by the hundred thousand, and none for the collector
    try:
        import jax  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
    # Exit handlers run last first. So those that the job adds still run, and JAX's own does not.
    atexit.register(_command.exit)


def reuse_memory() -> None:
    """glibc hands NumPy's temporaries back to the system, and each new page costs a fault."""
    if sys.platform == "linux" and not any(name.startswith(("MALLOC_", "GLIBC_")) for name in os.environ):
        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
        for parameter, size in (*MALLOC_BYTES.items(), (MALLOC_ARENAS, core_count())):
            mallopt(parameter, size)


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


# The end of a command


def run_as_command(work: Callable[[], int], on_interrupt: Callable[[int], int]) -> int:
    """The exit status of `work`, which is all that this process does. SIGTERM interrupts it like Ctrl-C.

    `on_interrupt` gets the status for the signal, tells the user, and returns the status to end with.
    """
    global _command
    _command = command = _Command()
    try:
        command.status = work()
    except BaseException as error:
        command.status = 1
        # Not always a KeyboardInterrupt: an extension module that is being imported makes it an ImportError.
        if command.signal_number:
            command.status = on_interrupt(SIGNALLED + command.signal_number)
        elif isinstance(error, KeyboardInterrupt):
            command.status = on_interrupt(INTERRUPTED)
        elif isinstance(error, SystemExit) and not error.code:  # after --help
            command.status = 0
        else:
            raise
    finally:
        command.repeat_interrupt(0)
    return command.status


class _Command:
    """The signals and the exit of a process that does nothing but run one of jaxfit's commands."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.status: int | None = None
        atexit.register(self.exit)
        for number in _STOPS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as SIGINT is in a background job
                signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, _: object) -> None:
        if self.status == 0:  # all is written
            exit_now(SIGNALLED + number)
        if self.status is not None:
            return
        if self.signal_number is None:
            self.signal_number = number
            sys.unraisablehook = lambda _: None  # objects that were left half-made complain as they go
            # Python drops an exception that is raised in a destructor or a callback of the collector.
            self.repeat_interrupt(REPEAT_SECONDS)
        if not _is_interrupt(sys.exception()):  # a second signal must not cut short the saving of state
            raise KeyboardInterrupt

    def repeat_interrupt(self, every_seconds: float) -> None:
        """With 0, no more."""
        if hasattr(signal, "setitimer"):
            signal.signal(signal.SIGALRM, self._interrupt)
            signal.setitimer(signal.ITIMER_REAL, every_seconds, every_seconds)

    def exit(self) -> None:
        """The system frees memory and devices far sooner than Python and XLA do."""
        if self.status or flush_output():  # otherwise Python's own exit reports that output was lost
            exit_now(self.status or 0)


def is_command() -> bool:
    """Whether this process is one of jaxfit's commands, and not a program that uses the library."""
    return _command is not None


def _is_interrupt(error: BaseException | None) -> bool:
    """Whether it is one, or was raised while one was being handled."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_interrupt(error.__context__))


def report_failure(message: str, status: int) -> int:
    """Tell the user in one line why this process is about to end with `status`."""
    print("jaxfit:", " ".join(message.splitlines()), file=sys.stderr)
    return status


def exit_status() -> int:
    """For an exit handler: the command's status, or that of a program's uncaught error, or else 0."""
    if _command:
        return _command.status or 0
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)  # a prompt outlives errors
    return INTERRUPTED if isinstance(error, KeyboardInterrupt) else int(error is not None)


def exit_now(status: int) -> NoReturn:
    """End the process, whatever its threads are doing."""
    flush_output()
    os._exit(status)


def flush_output() -> bool:
    """Say whether all that was printed has been written."""
    written = True
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except (OSError, ValueError, RuntimeError):  # full, closed, or in use
            written = False
    return written


# The end of any other program


@cache
def wait_at_exit() -> None:
    """Let a Python program that is not one of our commands end safely after an interrupt or an error."""
    if _command:
        return
    import jax.monitoring

    has_compiled = threading.Event()  # if not, no work is running, and the devices may not even have started
    jax.monitoring.register_event_duration_secs_listener(_on_compiling(has_compiled.set))

    @atexit.register  # after JAX has registered its own, so that this comes before it
    def wait() -> None:
        if has_compiled.is_set():
            _wait_for_devices()

    if jax.__version_info__ < (0, 11):
        _finish_compiling_before_interrupts()


def _wait_for_devices() -> None:
    """Work whose result was dropped cannot be waited for, but a later program waits behind it."""
    import jax
    import numpy as np

    # Programs for one device and programs for all stand in separate queues.
    for devices in dict.fromkeys([tuple(jax.local_devices()[:1]), tuple(jax.local_devices())]):
        everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "devices"), jax.P())
        # An error means that the devices have failed, and that has been reported.
        with stops_handled_by(signal.SIG_DFL), suppress(RuntimeError, ValueError):
            jax.jit(jax.lax.neg)(jax.device_put(np.float32(1), everywhere)).block_until_ready()


def _finish_compiling_before_interrupts() -> None:
    """As later releases of JAX do. 0.10 leaves the compiler running, and gives no way to wait for it."""
    import jax.monitoring

    held, arrived = ExitStack(), list[int]()

    def hold() -> None:
        if threading.current_thread() is threading.main_thread():  # the only one that handles signals
            held.enter_context(stops_handled_by(lambda number, _: arrived.append(number)))

    def release() -> None:
        if threading.current_thread() is threading.main_thread():
            held.close()
            if arrived:
                first = arrived[0]
                arrived.clear()
                signal.raise_signal(first)

    jax.monitoring.register_scalar_listener(_on_compiling(hold))  # JAX reports the start as a scalar
    jax.monitoring.register_event_duration_secs_listener(_on_compiling(release))


def _on_compiling(action: Callable[[], None]) -> Callable[..., None]:
    return lambda event, *_, **__: action() if event == _COMPILE_EVENT else None


@contextmanager
def stops_handled_by(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> Iterator[None]:
    """Stand in for Python's handlers of SIGINT and SIGTERM.

    Those cannot run while the main thread waits inside XLA. With SIG_DFL, a signal ends such a wait, and
    the process, at once and without any teardown.
    """
    handled = [number for number in _STOPS if callable(signal.getsignal(number))]
    before = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
