"""A library's models as bodies. They are read as they are needed, so few are in memory at a time."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxfit.api.inputs import without_strays
from jaxfit.api.listing import Input, fetch
from jaxfit.api.molecules import molecules_of, open_molecules
from jaxfit.errors import InputError
from jaxfit.io.packed import Files
from jaxfit.io.predictors import find_pae
from jaxfit.maps.target import Room, Target
from jaxfit.models.body import Body, body_of_atoms
from jaxfit.models.model import AtomicModel
from jaxfit.models.molecule import Molecule, make_molecule
from jaxfit.models.placement import as_given
from jaxfit.models.reading import Contents, select_atoms
from jaxfit.runtime import workers
from jaxfit.runtime.monitor import Monitor
from jaxfit.runtime.threads import in_order, side_by_side

MOST_READERS = 8  # threads; they wait for the disk and unpack side by side, but share Python's lock
FILES_PER_CALL, CALLS_AHEAD = 2, 6  # of each worker, so that it has work while a batch is on the devices
KEPT_POINTS = 2**22  # of bodies that stay in memory, at 40 bytes each: a few thousand bodies
OWN_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/")  # which are other files in another process
MOST_REMARKS = 10  # a library of predictions would give the same advice a thousand times

Prepared = TypeVar("Prepared")


def are_files(inputs: Sequence[Input], files: Files) -> bool:
    """Whether workers can read them all. A model in memory or an accession is left to this process."""

    def is_file(path: Path) -> bool:
        return files.is_packed(path) or (os.path.lexists(path) and not str(path).startswith(OWN_DESCRIPTORS))

    return all(one.path and is_file(one.path) for one in inputs)


@dataclass(eq=False)
class Library:
    """Each molecule gives one part, which has its name; and if it is split, one more for each domain."""

    inputs: Sequence[Input]
    files: Files
    whole: Target
    chains: Sequence[str] | None
    min_plddt: float | None
    domains: bool | None  # whether the molecules are split; None for the predictions alone
    monitor: Monitor
    # For each part that has been read, its input and the name of its molecule.
    _source_of: dict[str, tuple[Input, str]] = field(default_factory=dict, init=False)
    _kept: dict[str, Body] = field(default_factory=dict, init=False)
    _kept_points: int = field(default=0, init=False)
    skipped: list[tuple[str, str]] = field(default_factory=list, init=False)
    _remarks: dict[str, None] = field(default_factory=dict, init=False)  # each once, in order

    def bodies(self) -> Iterator[tuple[str, Body]]:
        """All the parts that can be used, in order and with their names."""
        return self.prepared(lambda body: body, here=True)

    def prepared(
        self, prepare: Callable[[Body], Prepared], *, here: bool = False
    ) -> Generator[tuple[str, Prepared], None, None]:
        """`bodies`, each passed through `prepare` where it is read: in the workers, or `here` in threads."""
        here = here or not (workers.count() and are_files(self.inputs, self.files))
        with TemporaryDirectory(prefix="jaxfit-") as scratch:
            fetched = (self._fetch(one, scratch) for one in self.inputs)
            with closing(self._read_ahead(fetched, prepare, here=here)) as groups:
                for done, reads in enumerate(chain.from_iterable(groups)):
                    self.monitor.advance("screening", done, len(self.inputs))
                    for read in reads:
                        yield from self._usable(self.inputs[done], read)

    def unpack(self, names: Sequence[str]) -> None:
        """Keep these parts' files at hand. For each by itself, a compressed tar is read from its start."""
        paths = [path for name in names if (path := self._source_of[name][0].path)]
        split = [] if self.domains is False else filter(self.files.is_packed, paths)
        with suppress(InputError):  # which is raised again if such a file is needed
            self.files.on_disk([*paths, *filter(None, (find_pae(path, self.files) for path in split))])

    def models(self, names: Sequence[str]) -> list[AtomicModel]:
        here = not are_files([self._source_of[name][0] for name in names], self.files)
        with TemporaryDirectory(prefix="jaxfit-") as scratch:
            places = [self._place_of(name, scratch) for name in names]
            return side_by_side(lambda place: workers.call(self._reader.model, *place, here=here), places)

    def molecule(self, name: str) -> Molecule:
        """The residues that the part was searched with, so that it can be bent."""
        return make_molecule(self._read_again(name).searched())

    def body(self, name: str) -> Body:
        """A new one each time, so that what a fit keeps with its body does not stay in memory too."""
        return replace(self._kept[name]) if name in self._kept else self._read_again(name).body

    def keep(self, name: str, body: Body) -> None:
        """While there is room, so that it need not be read and split again."""
        if (points := self._kept_points + len(body.masses)) <= KEPT_POINTS:
            self._kept[name], self._kept_points = body, points

    def proteins(self) -> dict[str, str]:
        """For each part that has been read, a key that the domains and fragments of one protein share."""
        return {
            name: fragment.protein if (fragment := one.fragment) else molecule
            for name, (one, molecule) in self._source_of.items()
        }

    def is_domain(self, name: str) -> bool:
        return name != self._source_of[name][1]

    def skip(self, name: str, reason: str) -> None:
        self.skipped.append((name, reason))
        if len(self.skipped) <= MOST_REMARKS:
            self.monitor.warn(f"skipped {name}: {reason}")

    def warnings(self) -> tuple[str, ...]:
        more = len(self._remarks) - MOST_REMARKS
        return (
            *islice(self._remarks, MOST_REMARKS),
            *[f"and {more} more warnings about models"] * (more > 0),
        )

    @property
    def _reader(self) -> _Reader:
        return _Reader(self.whole.room, self.chains, self.min_plddt, self.domains)

    def _read_again(self, name: str) -> _Part:
        with TemporaryDirectory(prefix="jaxfit-") as scratch:
            return self._reader.part(*self._place_of(name, scratch))

    def _place_of(self, name: str, scratch: str) -> tuple[Input, str, str]:
        one, molecule = self._source_of[name]
        return self._fetch(one, scratch).input, molecule, name

    def _fetch(self, one: Input, scratch: str) -> _Fetched:
        folder = Path(mkdtemp(dir=scratch)) if one.path and self.files.is_packed(one.path) else None
        try:
            return _Fetched(fetch(one, self.files, folder, with_pae=self.domains is not False), folder)
        except InputError as error:
            return _Fetched(one._replace(fault=str(error)), folder)

    def _read_ahead(
        self, fetched: Iterator[_Fetched], prepare: Callable[[Body], Prepared], *, here: bool
    ) -> Generator[list[list[_Read[Prepared]]], None, None]:
        read_all = self._reader.read_all

        def read(group: list[_Fetched]) -> list[list[_Read[Prepared]]]:
            found = workers.call(read_all, group, prepare, here=here)
            for folder in filter(None, (one.folder for one in group)):
                shutil.rmtree(folder)
            return found

        if here:
            return in_order(read, ([one] for one in fetched), min(workers.free_cores() + 1, MOST_READERS))
        groups = iter(lambda: list(islice(fetched, FILES_PER_CALL)), [])
        return in_order(read, groups, workers.count(), ahead=CALLS_AHEAD)

    def _usable(self, one: Input, read: _Read[Prepared]) -> Iterator[tuple[str, Prepared]]:
        self._remarks |= dict.fromkeys(read.warnings)
        for name, part in read.parts.items():
            if isinstance(part, str):
                self.skip(name, part)
            else:
                self._source_of[name] = one, read.molecule
                yield name, part


class _Fetched(NamedTuple):
    """A source that any thread or worker can read. One from an archive is now in a folder of its own."""

    input: Input
    folder: Path | None


class _Read(NamedTuple, Generic[Prepared]):
    """What one molecule gave."""

    molecule: str  # its name, which is the input's unless that holds several
    parts: dict[str, Prepared | str]  # by name, what was made of each body, or as text why nothing was
    warnings: tuple[str, ...]


class _Part(NamedTuple):
    """A molecule or one of its domains."""

    body: Body
    model: Callable[[], AtomicModel]  # only the few that are written need theirs
    searched: Callable[[], AtomicModel]  # without a prediction's loose residues
    has_domains: bool = False  # which are parts too


class _Reader(NamedTuple):
    """How each source is read. It is small, so that it can be sent to a worker."""

    room: Room
    chains: Sequence[str] | None
    min_plddt: float | None
    domains: bool | None

    def read_all(
        self, sources: Sequence[_Fetched], prepare: Callable[[Body], Prepared]
    ) -> list[list[_Read[Prepared]]]:
        return [self._read_source(fetched.input, prepare) for fetched in sources]

    def molecules(self, one: Input) -> list[tuple[Input, Contents]]:
        if one.fault:
            raise InputError(one.fault)
        return open_molecules([one], self.chains)

    def part(self, one: Input, molecule: str, name: str) -> _Part:
        return self.parts(*next(found for found in self.molecules(one) if found[0].name == molecule))[0][name]

    def model(self, one: Input, molecule: str, name: str) -> AtomicModel:
        return replace(self.part(one, molecule, name).model(), name=name)

    def parts(self, one: Input, contents: Contents) -> tuple[dict[str, _Part], tuple[str, ...]]:
        """The molecule, or every node of the tree that `build` would search with; and the warnings."""
        if not (contents.is_prediction if self.domains is None else self.domains):
            model = without_strays(contents.model(self.min_plddt))
            return {one.name: _Part(body_of_atoms(model), lambda: model, lambda: model)}, model.warnings
        (molecule,), parts = molecules_of([(one, contents)], min_plddt=self.min_plddt), {}
        for domain in molecule.tree.walk():
            ranges = molecule.labels.ranges(np.isin(np.arange(len(molecule.loose)), domain.residues))
            cut_out = partial(select_atoms, molecule.model, chains=ranges.split())
            name = f"{one.name} {ranges}"
            part = _Part(as_given(molecule).body(domain.residues), cut_out, cut_out, bool(domain.children))
            if domain is molecule.tree and not self.domains:  # the user gave a model, and gets all of it back
                name, part = one.name, part._replace(model=lambda: molecule.model)
            parts[name] = part
        return parts, molecule.model.warnings

    def _read_source(self, one: Input, prepare: Callable[[Body], Prepared]) -> list[_Read[Prepared]]:
        try:
            return [self._read(*molecule, prepare) for molecule in self.molecules(one)]
        except InputError as error:
            return [_Read(one.name, {one.name: str(error)}, ())]

    def _read(self, one: Input, contents: Contents, prepare: Callable[[Body], Prepared]) -> _Read[Prepared]:
        try:
            parts, warnings = self.parts(one, contents)
        except InputError as error:
            return _Read(one.name, {one.name: str(error)}, ())
        prepared = dict[str, Prepared | str]()
        for name, part in parts.items():
            if part.has_domains and not self.room.holds(part.body):
                continue
            try:
                self.room.require(part.body, name)
                prepared[name] = prepare(part.body)
            except (InputError, MemoryError) as error:
                prepared[name] = str(error) or "out of memory"
        return _Read(one.name, prepared, warnings)
