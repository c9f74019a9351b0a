"""Work on the host, spread over processes, for what holds Python's lock too much to gain from threads.

`call` hands a pure function to a worker, and runs it here if there is none. So the workers
change no result. A command starts them before it imports JAX. A Python program may have changed the functions
that they would import anew, and so gets them only for a large library.

`multiprocessing` does not serve. A fork is unsafe once JAX has threads, and its other methods run the
caller's script again in every worker, which starts a second job unless that script guards against it.
Here one new interpreter imports what the work needs, and then forks, before it has any thread. A worker sees
no GPU and no Ctrl-C, and ends when its pipes close, so even a killed parent is outlived by one call at most.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from queue import PriorityQueue
from typing import IO, NamedTuple, TypeVar

from jaxfit import cores
from jaxfit.runtime import process

Result = TypeVar("Result")

FEWEST, MOST = 3, 16  # fewer leave no core idle that they could use; more outrun a GPU
MODULES = (  # with what these import, all that holds a function which is handed to a worker
    *("jaxfit.api.build", "jaxfit.api.screen", "jaxfit.output.results"),
    *cores.LAZY_IN_NUMPY,
)
PIPE_BYTES = 1 << 20  # a message then passes at once; after each part, a thread waits for Python's lock
_ONE_CORE = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} | dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


class _Connection(NamedTuple):
    calls: IO[bytes]
    replies: IO[bytes]

    def close(self) -> None:
        for pipe in self:
            with suppress(OSError):  # it may hold a call that nobody will read
                pipe.close()


class _Workers(NamedTuple):
    first: subprocess.Popen  # which forks the others, and leads their process group
    connections: list[_Connection]
    # Whether each is lost, and its number. The first few thus get most calls, and the others stay small.
    idle: PriorityQueue[tuple[bool, int]]


_workers: _Workers | None = None


def free_cores() -> int:
    """Those that this process may use, but for one that is left to itself."""
    return cores.core_count() - 1


def count() -> int:
    return len(running.connections) if (running := _workers) else 0


def start() -> None:
    """One for each free core; unless they have started, would not repay it, or cannot."""
    global _workers
    number = min(free_cores(), MOST)
    if _workers or not (number >= FEWEST and sys.executable and hasattr(os, "fork")):
        return
    with suppress(OSError), ExitStack() as unless_started:
        pipes = [(_pipe(unless_started), _pipe(unless_started)) for _ in range(number)]
        theirs = [_Connection(calls[0], replies[1]) for calls, replies in pipes]
        descriptors = [(one.calls.fileno(), one.replies.fileno()) for one in theirs]
        imports = f"import gc; gc.disable(); import {', '.join([*MODULES, __name__])}"
        first = subprocess.Popen(
            [sys.executable, "-P", "-c", f"{imports}; {__name__}._fork({descriptors})"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=list(chain.from_iterable(descriptors)),
            env=os.environ | _ONE_CORE | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,
        )
        unless_started.pop_all()
        started = _Workers(
            first, [_Connection(calls[1], replies[0]) for calls, replies in pipes], PriorityQueue()
        )
        for index, connection in enumerate(theirs):
            connection.close()
            started.idle.put((False, index))
        _workers = started


@contextmanager
def ending_here() -> Iterator[None]:
    """Workers that are started in the block end with it."""
    global _workers
    before = _workers
    try:
        yield
    finally:
        if (started := _workers) and not before:
            _workers = None
            with suppress(OSError):  # all have ended
                os.killpg(started.first.pid, signal.SIGTERM)
            for connection in started.connections:
                connection.close()
            started.first.wait()


def call(function: Callable[..., Result], *arguments: object, here: bool = False) -> Result:
    """`function(*arguments)`, all of which must pickle. `here` keeps it from the workers.

    If it fails in the worker, or the worker has died, it is run here. So an error has its own traceback.
    """
    if (running := _workers) and not here:
        with suppress(RuntimeError):  # another thread gave an argument a cached property while it was pickled
            for result in _replies(running, pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)):
                return result
    return function(*arguments)


def _replies(running: _Workers, message: bytes) -> list:
    """The result, or none."""
    _, index = running.idle.get()
    connection, is_lost = running.connections[index], True
    try:
        _send(connection.calls, message)
        reply, is_lost = pickle.load(connection.replies), False
        return cores.unpickled(reply)
    except (OSError, ValueError, EOFError, KeyError, pickle.UnpicklingError):
        return []
    finally:
        if is_lost:  # after an interrupt too, or the next call would get this one's reply
            connection.close()
        running.idle.put((is_lost, index))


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
    gc.enable()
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
    """A worker's whole life, which a closed pipe ends."""
    while True:
        function, arguments = pickle.load(connection.calls)
        replies = []
        with suppress(Exception):
            replies.append(function(*arguments))
        # As bytes, so that a reply which cannot be unpickled still leaves the pipe empty.
        _send(connection.replies, pickle.dumps(pickle.dumps(replies, pickle.HIGHEST_PROTOCOL)))


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(message)
    pipe.flush()
