"""Results from every process, for every process, by one all-gather of JAX's.

Processes that enter a collective with different sizes hang or crash, and each new size is compiled. So
arrays travel as bytes, in a frame whose size all processes know: that of the last exchange, rounded up.
The frame's header says what the sender has. If that does not fit, all see so and send a larger frame.
The rounds of a search, which are alike, thus take one collective each. Bytes also keep 64-bit arrays whole.
"""

import io
import os
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np

from jaxfit import hosts
from jaxfit.errors import PeerError
from jaxfit.ops.arrays import pad_to, round_up

SMALLEST_FRAME_BYTES = 4096  # all small exchanges share one program; at this size only latency counts
FRAME_SIZES_PER_OCTAVE = 4  # so padding adds a quarter at most
_HEADER = np.dtype([("present", "<u8"), ("work", "<u8"), ("layout", "<u8"), ("length", "<u8")])
_is_alone = ContextVar("is_alone", default=False)

Item = TypeVar("Item")
Result = TypeVar("Result")


def gather(tree: Any) -> Any:
    """Host arrays from all processes, stacked along a new first axis. All must call this equally often."""
    return gather_if_all_have(tree, work="")


def gather_if_all_have(tree: Any | None, *, work: str) -> Any | None:
    """`gather`, but None in all processes if `tree` is None in any. All must describe the same `work`."""
    if jax.process_count() == 1 or _is_alone.get():
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)
    leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, tree))
    layout = repr([(leaf.dtype.str, leaf.shape) for leaf in leaves])
    body = b"".join(leaf.tobytes() for leaf in leaves)
    header = tree is not None, zlib.crc32(work.encode()), zlib.crc32(layout.encode()), len(body)
    bodies = _channel().all_gather(np.array(header, _HEADER).tobytes() + body)
    if bodies is None:
        return None
    parts = np.split(bodies, np.cumsum([leaf.nbytes for leaf in leaves], dtype=int), axis=1)
    stacked = [
        part.copy().view(leaf.dtype).reshape(len(part), *leaf.shape)
        for part, leaf in zip(parts, leaves, strict=False)  # the last part is the padding
    ]
    return jax.tree.unflatten(structure, stacked)


def share_out(
    function: Callable[[Item], Result], items: Sequence[Item], kinds: Sequence[type]
) -> list[Result]:
    """`map`, for items that each are a job for the devices. All processes get all the results.

    Each process does an equal number of items alone, on its own devices. All then do the rest together.
    The results may hold plain values, NumPy's arrays, and objects of these `kinds`.
    """
    count = jax.process_count()
    dealt = len(items) - len(items) % count if count > 1 else 0
    results: list[Any] = [None] * dealt
    if dealt:
        token = _is_alone.set(True)
        try:
            own = pickle.dumps(list(map(function, items[jax.process_index() : dealt : count])), 4)
        finally:
            _is_alone.reset(token)
        longest = int(gather(np.array(len(own))).max())
        for number, message in enumerate(gather(pad_to(np.frombuffer(own, np.uint8), longest))):
            results[number::count] = _Unpickler(io.BytesIO(message.tobytes()), kinds).load()
    return results + list(map(function, items[dealt:]))


class _Unpickler(pickle.Unpickler):
    """The network is not authenticated, so a message must not be able to call anything else."""

    def __init__(self, file: io.BytesIO, kinds: Sequence[type]) -> None:
        super().__init__(file)
        of_numpy = np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
        self.known = {(one.__module__, one.__name__): one for one in (*kinds, *of_numpy)}  # type: ignore[union-attr]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self.known:
            raise PeerError(f"another process sent a {name}; give all the same version of jaxfit and NumPy")
        return self.known[module, name]


def working_devices() -> list[jax.Device]:
    """Those that share the present work."""
    return jax.local_devices() if _is_alone.get() else jax.devices()


def bytes_sent() -> int:
    """By this process so far, padding included: an all-gather sends a frame for each other process."""
    return _channel().bytes_sent if jax.process_count() > 1 else 0


class _Channel:
    """One device of each process, and the size of frame that they have agreed on."""

    def __init__(self) -> None:
        self.bytes_sent, self._frame_bytes = 0, SMALLEST_FRAME_BYTES
        firsts = {device.process_index: device for device in reversed(_host_devices())}
        mesh = jax.sharding.Mesh(np.array([firsts[number] for number in sorted(firsts)]), "processes")
        self._by_process = jax.NamedSharding(mesh, jax.P("processes"))
        self._replicate = jax.jit(_all_gather, out_shardings=jax.NamedSharding(mesh, jax.P()))
        # Gloo connects in the first collective, and gives up if the processes begin it far apart.
        hosts.meet("first_exchange", None)
        with gloo_silenced():
            self._send_frame(b"")

    def all_gather(self, message: bytes) -> np.ndarray | None:
        """What follows the header in each process's message, as rows of bytes with padding at their ends."""
        frames = self._send_frame(message)
        headers = frames[:, : _HEADER.itemsize].copy().view(_HEADER)[:, 0]
        if len(set(headers["work"])) > 1 or len(set(headers["layout"][headers["present"] > 0])) > 1:
            raise PeerError("the processes are doing different work; give all the same inputs and options")
        if not headers["present"].all():
            return None
        self._frame_bytes = round_up(
            max(len(message), SMALLEST_FRAME_BYTES), per_octave=FRAME_SIZES_PER_OCTAVE
        )
        if len(message) > frames.shape[1]:
            frames = self._send_frame(message)
        return frames[:, _HEADER.itemsize :]

    def _send_frame(self, message: bytes) -> np.ndarray:
        frame = pad_to(np.frombuffer(message, np.uint8)[: self._frame_bytes], self._frame_bytes)
        self.bytes_sent += frame.nbytes * (jax.process_count() - 1)

        def send() -> np.ndarray:
            frames = jax.make_array_from_process_local_data(self._by_process, frame[None])
            return np.asarray(self._replicate(frames).block_until_ready())

        return hosts.wait_for_all(send)


@cache
def _channel() -> _Channel:
    return _Channel()


def _all_gather(frames: jax.Array) -> jax.Array:
    """XLA makes the collective from the shardings of the argument and the result."""
    return frames


@contextmanager
def gloo_silenced() -> Iterator[None]:
    """For the first collective of a group of CPU devices, which Gloo announces on standard output."""
    kept, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)


def _host_devices() -> list[jax.Device]:
    """CPUs even in a job on GPUs, where a collective would queue behind the next round of work.

    NCCL also refuses processes that share a GPU. This is why `process_allgather` is not used.
    """
    try:
        return jax.devices("cpu")
    except RuntimeError:  # the program started jax.distributed itself, and left them out of JAX_PLATFORMS
        return jax.devices()
