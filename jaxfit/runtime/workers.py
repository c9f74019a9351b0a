"""Work on the host, spread over processes, for what holds Python's lock too much to gain from threads.

`multiprocessing` does not serve. A fork is unsafe once JAX has threads, and its other methods run the
caller's script again in every worker, which starts a second job unless that script guards against it.
Here one new interpreter imports what the work needs, and then forks, before it has any thread. A worker sees
no GPU and no Ctrl-C, and ends when its pipes close, so it cannot outlive even a parent that is killed.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from queue import SimpleQueue
from typing import IO, NamedTuple, TypeVar

from jaxfit import cores
from jaxfit.runtime import process, threads

Result = TypeVar("Result")

PIPE_BYTES = 1 << 20  # a message then passes at once; after each part, a thread waits for Python's lock
_ONE_CORE = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} | dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


class _Connection(NamedTuple):
    calls: IO[bytes]
    replies: IO[bytes]


def free_cores() -> int:
    """Those that this process may use, but for one that is left to itself."""
    return cores.core_count() - 1


class Workers:
    """Processes that any thread can hand a call to. They import `modules` as soon as they start."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._modules = modules
        self._first: subprocess.Popen | None = None  # which forks the workers, and leads their process group
        self._connections: list[_Connection] = []
        self._idle: SimpleQueue[_Connection] = SimpleQueue()
        self._closed = False

    def start(self, count: int) -> None:
        """Unless they have started, or cannot: the caller then does without."""
        if self._first or not (count and sys.executable and hasattr(os, "fork")):
            return
        with suppress(OSError), ExitStack() as unless_started:
            pipes = [(_pipe(unless_started), _pipe(unless_started)) for _ in range(count)]
            theirs = [_Connection(calls[0], replies[1]) for calls, replies in pipes]
            descriptors = [(one.calls.fileno(), one.replies.fileno()) for one in theirs]
            program = f"import {', '.join([*self._modules, __name__])}; {__name__}._fork({descriptors})"
            self._first = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=list(chain.from_iterable(descriptors)),
                env=os.environ | _ONE_CORE | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )
            unless_started.pop_all()
            for pipe in chain.from_iterable(theirs):
                pipe.close()
            for calls, replies in pipes:
                self._connections.append(_Connection(calls[1], replies[0]))
                self._idle.put(self._connections[-1])

    def __len__(self) -> int:
        return len(self._connections)

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(*arguments)`, all of which must pickle.

        If it fails in the worker, or the worker has died, it is run here. So an error has its own traceback.
        """
        connection = self._idle.get()
        try:
            _send(connection.calls, (function, arguments))
            reply = pickle.load(connection.replies)  # as bytes, so that waiting for them holds no lock
            with threads.importing:
                return pickle.loads(reply)
        except (OSError, EOFError, pickle.UnpicklingError):
            if self._closed:
                raise
        finally:
            self._idle.put(connection)
        return function(*arguments)

    def close(self) -> None:
        """Calls that are under way fail at once."""
        self._closed = True
        if self._first and self._first.returncode is None:
            with suppress(OSError):  # all have ended
                os.killpg(self._first.pid, signal.SIGTERM)
            for pipe in chain.from_iterable(self._connections):
                with suppress(OSError):  # it may hold a call that nobody will read
                    pipe.close()
            self._first.wait()


def _pipe(closer: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    """The end to read from, and the end to write to."""
    import fcntl  # which only systems that can fork have

    ends = os.pipe()
    with suppress(AttributeError, OSError):  # only Linux can, and only within the user's quota
        fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    reader, writer = map(closer.enter_context, map(os.fdopen, ends, ("rb", "wb"), (PIPE_BYTES,) * 2))
    return reader, writer


def _fork(descriptors: list[tuple[int, int]]) -> None:
    """One worker for each pair of pipes. This process then waits for them all, so none stays a zombie."""
    process.reuse_memory()
    gc.freeze()  # what was imported is no garbage, and need not be searched again and again
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        while descriptors:
            calls, replies = descriptors.pop()
            if not os.fork():
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                for descriptor in chain.from_iterable(descriptors):
                    os.close(descriptor)
                descriptors.clear()
                _serve(_Connection(os.fdopen(calls, "rb"), os.fdopen(replies, "wb")))
            os.close(calls)
            os.close(replies)
    finally:
        for descriptor in chain.from_iterable(descriptors):  # of those that a limit on processes forbade
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.wait():
                pass
        os._exit(0)


def _serve(connection: _Connection) -> None:
    """A worker's whole life. Any error ends it, also that of a closed pipe."""
    while True:
        function, arguments = pickle.load(connection.calls)
        _send(connection.replies, pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL))


def _send(pipe: IO[bytes], message: object) -> None:
    """Nothing is written unless all of it pickles."""
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()
