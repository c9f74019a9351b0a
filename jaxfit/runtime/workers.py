"""Work on the host, spread over processes, for what holds Python's lock too much to gain from threads.

`multiprocessing` does not serve. A fork is unsafe once JAX has threads, and its other methods run the
caller's script again in every worker, which starts a second job unless that script guards against it.
Here one new interpreter imports what the work needs, and then forks, before it has any thread. A worker sees
no GPU and no Ctrl-C, and ends when its connection closes, so it cannot outlive even a parent that is killed.
"""

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from queue import SimpleQueue
from typing import TypeVar

from jaxfit import cores
from jaxfit.runtime import process, threads

Result = TypeVar("Result")

LENGTH_BYTES = 8  # before each message
_ONE_CORE = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} | dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


def free_cores() -> int:
    """Those that this process may use, but for one that is left to itself."""
    return cores.core_count() - 1


class Workers:
    """Processes that any thread can hand a call to. They import `modules` as soon as they start."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._modules = modules
        self._first: subprocess.Popen | None = None  # which leads the process group of them all
        self._connections: list[socket.socket] = []
        self._idle: SimpleQueue[socket.socket] = SimpleQueue()
        self._closed = False

    def start(self, count: int) -> None:
        """Unless they have started, or cannot: the caller then does without."""
        if self._first or not (count and sys.executable and hasattr(os, "fork")):
            return
        with suppress(OSError), ExitStack() as unless_started:
            pairs = [list(map(unless_started.enter_context, socket.socketpair())) for _ in range(count)]
            for end in chain.from_iterable(pairs):
                end.settimeout(None)  # whatever default the caller's program has set
            descriptors = [theirs.fileno() for _, theirs in pairs]
            program = f"import {', '.join([*self._modules, __name__])}; {__name__}._fork({descriptors})"
            self._first = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | _ONE_CORE | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )
            unless_started.pop_all()
            for ours, theirs in pairs:
                theirs.close()
                self._connections.append(ours)
                self._idle.put(ours)

    def __len__(self) -> int:
        return len(self._connections)

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(*arguments)`, all of which must pickle.

        If it fails in the worker, or the worker has died, it is run here. So an error has its own traceback.
        """
        connection = self._idle.get()
        try:
            _send(connection, (function, arguments))
            reply = _receive(connection)
            with threads.importing:
                return pickle.loads(reply)
        except (OSError, EOFError):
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
                os.killpg(self._first.pid, signal.SIGKILL)
            self._first.wait()
        for connection in self._connections:
            connection.close()


def _fork(descriptors: list[int]) -> None:
    """One worker for each connection. This process is the last of them."""
    process.reuse_memory()
    gc.freeze()  # what was imported is no garbage, and need not be searched again and again
    while len(descriptors) > 1:
        own = descriptors.pop()
        if not os.fork():
            for other in descriptors:
                os.close(other)
            descriptors = [own]
        else:
            os.close(own)
    _serve(socket.socket(fileno=descriptors[0]))


def _serve(connection: socket.socket) -> None:
    """A worker's whole life. Any error ends it, also that of a closed connection."""
    while True:
        function, arguments = pickle.loads(_receive(connection))
        _send(connection, function(*arguments))


def _send(connection: socket.socket, message: object) -> None:
    """Nothing is sent unless all of it pickles."""
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    connection.sendall(len(pickled).to_bytes(LENGTH_BYTES))
    connection.sendall(pickled)


def _receive(connection: socket.socket) -> bytes:
    def whole(size: int) -> bytes:
        """In one piece unless a signal comes, since after each piece a thread waits for Python's lock."""
        received = b""
        while len(received) < size:
            if not (piece := connection.recv(size - len(received), socket.MSG_WAITALL)):
                raise EOFError
            received += piece
        return received

    return whole(int.from_bytes(whole(LENGTH_BYTES)))
