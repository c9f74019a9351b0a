"""Fit many bodies into one map, and measure each in a way that is fair across sizes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import numpy as np

from jaxfit.errors import InputError
from jaxfit.jobs.fit import fit_body
from jaxfit.jobs.results import Solution
from jaxfit.jobs.verdict import VERDICTS, fisher_z
from jaxfit.maps.target import Target
from jaxfit.models.body import Body
from jaxfit.parallel import blas, devices
from jaxfit.parallel.monitor import Monitor, digest
from jaxfit.search.score_identity import score_identity
from jaxfit.settings import CHOICES, Settings

GPU_THREADS = 4  # one body's preparation on the host hides behind another's search

# Part of the key of saved state. Rows that were judged by other rules no longer apply, and are set aside.
JUDGING = "with support"


class Screened(NamedTuple):
    merit: float
    significance: float
    solution: Solution


class _Row(NamedTuple):
    """A `Screened` as it is saved."""

    numbers: np.ndarray
    unsupported: str


_Measured = tuple[str, _Row | str]  # a body's digest, and its result or its failure


def screen_bodies(
    target: Target, whole: Target, bodies: Iterable[Body], settings: Settings, monitor: Monitor
) -> Iterator[Screened | str]:
    """In order, each body's merit and best solution, or why it has none. Few bodies are held at a time."""
    settings = replace(settings, solutions=1)
    grid = target.density.origin_xyz, target.density.voxel_size, target.resolution, JUDGING
    maps = target.density, target.envelope, target.mask, *(target.half_maps or ())
    arrays = [one.values_zyx for one in maps if one]

    @cache
    def key() -> str:
        if settings.score in CHOICES["score"]:
            return digest(*arrays, grid, replace(settings, batch_size=None))
        score = score_identity(settings, target.density.voxel_size, target.resolution)
        return digest(*arrays, grid, replace(settings, batch_size=None, score="ncc"), score)

    saved = monitor.restore(key)
    rows: dict[str, _Row] = {}
    if saved:
        kept = map(_Row, saved["rows"], saved["unsupported"].tolist())
        rows = dict(zip(saved["bodies"].tolist(), kept, strict=True))

    def measure(body: Body) -> _Measured:
        name = digest(
            body.points_xyz, body.masses, body.input_axes, body.input_centre_xyz, *(body.residues or ())
        )
        try:
            return name, rows[name] if name in rows else _fit_as_row(target, whole, body, settings)
        except (InputError, MemoryError) as error:
            return name, str(error) or "out of memory"

    # Processes must all make their calls in the same order, which threads would not keep.
    threads = GPU_THREADS if devices.on_gpu() and jax.process_count() == 1 else 1
    for name, row in _in_order(measure, bodies, threads):
        if isinstance(row, str):
            yield row
            continue
        rows[name] = row
        numbers, unsupported = zip(*rows.values(), strict=True)
        state = {"bodies": list(rows), "rows": numbers, "unsupported": unsupported, "done": len(rows)}
        monitor.offer(key, {field: np.array(value) for field, value in state.items()})
        yield _from_row(row)


def _fit_as_row(target: Target, whole: Target, body: Body, settings: Settings) -> _Row:
    found = fit_body(target, body, settings)
    (best,) = found.solutions(whole)
    # Only what lies in density counts, or a large model would gain from its size alone.
    merit = fisher_z(np.array(best.score), body.masses.sum() * best.share_inside, target.resolution)
    measures = [merit, best.score, best.z_score, best.share_inside, VERDICTS.index(best.verdict)]
    measures += [best.supported, found.evidence.significances[0]]
    pose = best.rotation.ravel(), best.translation_xyz, best.position_xyz
    return _Row(np.concatenate([measures, *pose]), best.unsupported)


def _from_row(row: _Row) -> Screened:
    measures, rotation, translation_xyz, position_xyz = np.split(row.numbers, [7, 16, 19])
    merit, score, z_score, share, verdict, supported, significance = measures.tolist()
    pose = rotation.reshape(3, 3), translation_xyz, position_xyz
    solution = Solution(score, *pose, z_score, share, VERDICTS[int(verdict)], supported, row.unsupported)
    return Screened(merit, significance, solution)


def _in_order(
    function: Callable[[Body], _Measured], bodies: Iterable[Body], threads: int
) -> Iterator[_Measured]:
    if threads == 1:
        yield from map(function, bodies)
        return
    with blas.one_thread(), ThreadPoolExecutor(threads) as pool:
        running: deque[Future[_Measured]] = deque()
        for body in bodies:
            running.append(pool.submit(function, body))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
