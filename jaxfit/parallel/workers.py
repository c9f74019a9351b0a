"""Work on the host, spread over processes, for what holds Python's lock too much to gain from threads.

`multiprocessing` does not serve. A fork is unsafe once JAX has threads, and its other methods run the
caller's script again in every worker, which starts a second job unless that script guards against it.
Here a worker is a new interpreter that imports only what it is sent. It sees no GPU and no Ctrl-C, and
ends when its connection closes, so it cannot outlive even a parent that is killed.
"""

import gc
import os
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from jaxfit.parallel import runtime

Result = TypeVar("Result")

_LENGTH = struct.Struct("<Q")
_ONE_CORE = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} | dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


def free_cores() -> int:
    """Those that this process may use, but for one that is left to itself."""
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


class Workers:
    """Processes that any thread can hand a call to. They start at once, and import `modules` meanwhile."""

    def __init__(self, count: int, modules: Sequence[str]) -> None:
        self._processes: list[subprocess.Popen] = []
        self._connections: list[socket.socket] = []
        self._idle: SimpleQueue[socket.socket] = SimpleQueue()
        self._closed = False
        with suppress(OSError):  # a limit on processes, or a Python that cannot be run: fewer will do
            for _ in range(count if sys.executable else 0):
                self._start(modules)

    def __len__(self) -> int:
        return len(self._processes)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, all of which must pickle.

        If it fails in the worker, or the worker has died, it is run here. So an error has its own traceback.
        """
        connection = self._idle.get()
        try:
            _send(connection, (function, arguments))
            return _receive(connection)
        except (OSError, EOFError):
            if self._closed:
                raise
        finally:
            self._idle.put(connection)
        return function(*arguments)

    def close(self) -> None:
        """Calls that are under way fail at once."""
        self._closed = True
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.wait()
            connection.close()

    def _start(self, modules: Sequence[str]) -> None:
        program = f"import {', '.join([*modules, __name__])}; {__name__}._serve()"
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | _ONE_CORE | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )
        ours.setblocking(True)  # whatever default the program has set
        self._connections.append(ours)
        self._processes.append(process)
        self._idle.put(ours)


def _serve() -> None:
    """A worker's whole life. Any error ends it, also that of a closed connection."""
    runtime.reuse_memory()
    gc.freeze()  # what was imported is no garbage, and need not be searched again and again
    connection = socket.socket(fileno=sys.stdin.fileno())
    connection.setblocking(True)
    while True:
        function, arguments = _receive(connection)
        _send(connection, function(*arguments))


def _send(connection: socket.socket, message: object) -> None:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    connection.sendall(_LENGTH.pack(len(payload)) + payload)


def _receive(connection: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    return pickle.loads(_read(connection, length))


def _read(connection: socket.socket, count: int) -> bytes:
    """In one call if no signal comes between. After each call, a thread must wait for Python's lock again."""
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data
