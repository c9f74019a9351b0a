"""Compiled programs, kept between commands.

JAX's compilation cache is found by a digest of the lowered program, so every run must first trace and lower
it, which takes far longer than loading it. Here the executable is kept under a digest of what went into it:
the source, the devices, the options and the shapes. A warm command neither traces nor lowers.

Loading a program takes up to a tenth of a second, in which Python could go on. So each command notes
the order in which it needed its programs, and a later one loads the next few on another core while it works.

What such a digest cannot vouch for is left to JAX's cache: a closure, a score of the user's own, eager
operations, and all that a Python program or a job of several processes compiles.
"""

import atexit
import os
import pickle
import platform
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable

from jaxfit import cores
from jaxfit.keeping import made_once
from jaxfit.ops.scores import SCORES
from jaxfit.runtime import process, threads
from jaxfit.runtime.cache import jax_cache_paused, private_folder
from jaxfit.runtime.monitor import digest

MOST_BYTES = 1 << 30  # room for about a thousand programs; beyond it, those longest unused make room
MOST_AHEAD = 16  # programs; a wrong guess wastes a core's time, so with fewer cores there are fewer
MOST_ORDERS = 50  # of the latest commands that differed
_TRACED_UNDER = ("jax_enable_x64", "jax_default_matmul_precision")  # what a `with` block may have changed
CPU_INFO = Path("/proc/cpuinfo")
_CPU_FIELDS = ("model name", "flags", "CPU part", "Features")  # x86 has the first two, and Arm the others


class _Program(NamedTuple):
    """It takes and returns flat lists, so that an executable holds none of our classes."""

    executable: jax.stages.Compiled
    output_tree: jax.tree_util.PyTreeDef


def jit_and_keep(
    function: Callable[..., Any],
    source: Callable[..., Any],
    options: dict[str, Any],
    compiler_options: dict[str, Any],
) -> Callable[..., Any]:
    """`jax.jit` of a function that is made of nothing but the function `source` and its `options`."""
    jitted = jax.jit(function, compiler_options=compiler_options)
    name = f"{source.__module__}.{getattr(source, '__qualname__', '<')}"
    is_ours = name.startswith("jaxfit.") and "<" not in name  # a closure holds more than its name says
    store = _store() if is_ours and all(map(_is_plain, options.values())) else None
    if store is None:
        return partial(_in_turn, jitted)
    described = name, {key: str(value) for key, value in options.items()}, compiler_options
    programs: dict[Hashable, _Program] = {}

    def call(*arguments: Any, **keywords: Any) -> Any:
        leaves, tree = jax.tree.flatten((arguments, keywords))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jitted(*arguments, **keywords)
        signature = tree, *map(_kind_of, leaves), *(getattr(jax.config, key) for key in _TRACED_UNDER)

        def make() -> _Program:
            path = store.folder / f"{_circumstances()}-{digest(described, signature)}"
            return store.load(path.name) or _compile(path, function, tree, leaves, compiler_options)

        executable, output_tree = made_once(programs, signature, make)
        return jax.tree.unflatten(output_tree, executable(*leaves))

    return call


def _in_turn(jitted: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Any call may have to trace. The others only hand their work to a device, and so are brief."""
    with threads.importing:
        return jitted(*arguments, **keywords)


def expect(job: str) -> None:
    """Begin with the programs that the last such command needed. The command's imports must be over."""
    if store := _store():
        store.note(job)


class _Store:
    """The folder of programs, as one command reads it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._orders_path = folder, folder / "orders.txt"
        self._needed: list[str] = []  # the job, and then the programs
        self._loaded: dict[str, _Program | None] = {}
        self._is_guessing = threading.Lock()
        self._orders = self._read_orders()

    def load(self, name: str) -> _Program | None:
        """None if it is missing, damaged or of no use here, and then it is made anew."""
        with suppress(OSError):
            os.utime(self.folder / name)
        if not self._loaded.get(name, True):  # a guess may have lacked what only a later import brings
            del self._loaded[name]
        program = self._load_once(name)
        self.note(name)
        return program

    def note(self, needed: str) -> None:
        self._needed.append(needed)
        cores.begin(self._load_ahead)

    def _load_once(self, name: str) -> _Program | None:
        if name not in self._loaded:
            with threads.importing:  # as for all unpickling
                if name not in self._loaded:
                    self._loaded[name] = _load(self.folder / name)
        return self._loaded[name]

    def _load_ahead(self) -> None:
        """One at a time, so that a load that is needed now waits for one at most, and so does the exit."""
        if not self._is_guessing.acquire(blocking=False):
            return
        try:
            if guesses := [name for name in self._likely_next() if name not in self._loaded]:
                self._load_once(guesses[0])
        finally:
            self._is_guessing.release()
        if guesses:
            cores.begin(self._load_ahead)

    def _likely_next(self) -> list[str]:
        """By the earlier command of this job, and in these circumstances, that is likest to this one."""
        needed = set(self._needed)
        orders = [
            one
            for one in self._orders
            if one[1:] and one[0] in needed and one[-1].startswith(_circumstances())
        ]
        likest = max(orders, key=lambda order: len(needed.intersection(order)), default=[])
        return [name for name in likest if name not in needed][: min(cores.core_count(), MOST_AHEAD)]

    def _read_orders(self) -> list[list[str]]:
        """What earlier commands needed, the latest first."""
        try:
            return list(map(str.split, self._orders_path.read_text("ascii").splitlines()))
        except (OSError, ValueError):
            return []

    def save_order(self) -> None:
        """A file that is cut short, or that two commands write at once, only makes for poorer guesses."""
        orders, needed = self._read_orders(), set(self._needed)
        if not any(needed < set(order) for order in orders):  # as when the command was refused
            orders = [self._needed, *(order for order in orders if set(order) != needed)]
            with suppress(OSError):
                self._orders_path.write_text("\n".join(map(" ".join, orders[:MOST_ORDERS])))


@cache
def _store() -> _Store | None:
    """Only a command keeps programs, since a Python program may have changed what they are traced from."""
    if (
        process.is_command()
        and jax.process_count() == 1
        and jax.config.values["jax_enable_compilation_cache"]
        and (folder := private_folder("programs"))
    ):
        atexit.register((store := _Store(folder)).save_order)
        return store
    return None


def _is_plain(option: object) -> bool:
    """Whether the option's text says all about it, as that of a function does not."""
    if isinstance(option, tuple):
        return all(map(_is_plain, option))
    return isinstance(option, bool | int | float | str | None) or option in SCORES.values()


def _kind_of(leaf: Any) -> Hashable:
    """All that an executable demands of an argument."""
    if isinstance(leaf, np.ndarray):  # of which a call may have a hundred, and `jax.typeof` is slow with them
        return leaf.shape, _name_of(jax.dtypes.canonicalize_dtype(leaf.dtype)), False, None
    kind = jax.typeof(leaf)
    place = leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
    return kind.shape, _name_of(kind.dtype), kind.weak_type, place


@cache
def _name_of(dtype: np.dtype) -> str:
    """Equal types may print differently, and NumPy is slow to name them."""
    return dtype.name


@cache
def _source_digest() -> str:
    """Of each file's size and time, by which Python knows its own bytecode. Reading them takes far longer."""
    sources = list(_sources(str(Path(__file__).parents[1])))
    if (optax := find_spec("optax")) and optax.origin:  # it is slow to import, and so to ask its version
        sources.append(optax.origin)
    states = {source: os.stat(source) for source in sources}  # noqa: PTH116
    return digest(sorted((source, state.st_size, state.st_mtime_ns) for source, state in states.items()))


def _sources(folder: str) -> Iterator[str]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


@cache
def _circumstances() -> str:
    """A digest of all that a program depends on, but for its own function and arguments."""
    versions = jax.__version__, jax.lib.__version__, jax.devices()[0].client.platform_version
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_FLAGS")))
    return digest(_source_digest(), versions, variables, _hardware())


def _hardware() -> object:
    """The devices, and the host's processor, of which a `device_kind` of "cpu" says too little."""
    traits = ("platform", "device_kind", "compute_capability", "core_count")
    devices = [[getattr(device, trait, None) for trait in traits] for device in jax.devices()]
    processor = []
    with suppress(OSError), CPU_INFO.open() as lines:
        first_core = takewhile(str.strip, lines)
        processor = [line for line in first_core if line.startswith(_CPU_FIELDS)]
    return devices, platform.machine(), processor or platform.node()  # if it is unknown, this host alone


def _load(path: Path) -> _Program | None:
    """It imports nothing, since JAX's own part needs only the modules that `import jax` brings."""
    with suppress(Exception):
        (code, inputs, outputs), device_ids, output_tree = cores.unpickled(zlib.decompress(path.read_bytes()))
        devices = [{device.id: device for device in jax.devices()}[number] for number in device_ids]
        executable = serialize_executable.deserialize_and_load(
            code, inputs, outputs, execution_devices=devices
        )
        return _Program(executable, output_tree)
    return None


def _compile(
    path: Path, function: Callable[..., Any], tree: Any, leaves: list[Any], compiler_options: dict[str, Any]
) -> _Program:
    output_trees = []

    def of_leaves(*leaves: Any) -> list[Any]:
        arguments, keywords = jax.tree.unflatten(tree, leaves)
        outputs, output_tree = jax.tree.flatten(function(*arguments, **keywords))
        output_trees.append(output_tree)
        return outputs

    with threads.importing:
        lowered = jax.jit(of_leaves, compiler_options=compiler_options).lower(*leaves)
    if "@lapack_" in lowered.as_text():  # JAX links these routines only as it lowers a call of one
        return _Program(lowered.compile(), output_trees[0])
    # In 0.10.2, a program that came from JAX's cache loses its machine code when it is serialised again.
    with jax_cache_paused():
        program = _Program(lowered.compile(), output_trees[0])
    _save(path, program)
    return program


def _save(path: Path, program: _Program) -> None:
    """If this fails, the next run only has to compile again. zlib's checksum shows a file that was cut."""
    with suppress(Exception):  # a full disk, or a program of a kind that JAX cannot serialise
        devices = program.executable.runtime_executable().local_devices()  # type: ignore[union-attr]
        serialised = serialize_executable.serialize(program.executable)
        stored = serialised, [device.id for device in devices], program.output_tree
        path.write_bytes(zlib.compress(pickle.dumps(stored), 1))
        _make_room(path.parent)


def _make_room(folder: Path) -> None:
    total_bytes = 0
    for path in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
        total_bytes += path.stat().st_size
        if total_bytes > MOST_BYTES:
            path.unlink()
