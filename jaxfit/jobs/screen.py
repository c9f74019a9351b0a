"""Fit many bodies into one map, and measure each in a way that is fair across sizes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import jax
import numpy as np

from jaxfit.errors import InputError
from jaxfit.jobs.fit import fit_body
from jaxfit.jobs.results import Solution
from jaxfit.jobs.verdict import VERDICTS, significance
from jaxfit.maps.target import Target
from jaxfit.models.body import Body
from jaxfit.parallel import blas, devices
from jaxfit.parallel.monitor import Monitor, digest
from jaxfit.search.score_identity import score_identity
from jaxfit.settings import CHOICES, Settings

GPU_THREADS = 4  # one body's preparation on the host hides behind another's search

Row = tuple[str, np.ndarray | str]  # a body's digest, and its result as it is saved or its failure


def screen_bodies(
    target: Target, whole: Target, bodies: Iterable[Body], settings: Settings, monitor: Monitor
) -> Iterator[tuple[float, Solution] | str]:
    """In order, each body's merit and best solution, or why it has none. Few bodies are held at a time."""
    settings = replace(settings, solutions=1)
    grid = target.density.origin_xyz, target.density.voxel_size, target.resolution
    arrays = target.density.values_zyx, target.envelope.values_zyx, target.mask and target.mask.values_zyx

    @cache
    def key() -> str:
        if settings.score in CHOICES["score"]:
            return digest(*arrays, grid, replace(settings, batch_size=None))
        score = score_identity(settings, target.density.voxel_size, target.resolution)
        return digest(*arrays, grid, replace(settings, batch_size=None, score="ncc"), score)

    saved = monitor.restore(key)
    rows = dict(zip(saved["bodies"].tolist(), saved["rows"], strict=True)) if saved else {}

    def measure(body: Body) -> Row:
        name = digest(body.points_xyz, body.masses, body.input_axes, body.input_centre_xyz)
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
        state = {"bodies": list(rows), "rows": list(rows.values()), "done": len(rows)}
        monitor.offer(key, {field: np.array(value) for field, value in state.items()})
        yield _from_row(row)


def _fit_as_row(target: Target, whole: Target, body: Body, settings: Settings) -> np.ndarray:
    (best,) = fit_body(target, body, settings, second_look=False).solutions(1, whole)
    # Only what lies in density counts, or a large model would gain from its size alone.
    merit = significance(np.array(best.score), body.masses.sum() * best.share_inside, target.resolution)
    measures = [merit, best.score, best.z_score, best.share_inside, VERDICTS.index(best.verdict)]
    return np.concatenate([measures, best.rotation.ravel(), best.translation_xyz, best.position_xyz])


def _from_row(row: np.ndarray) -> tuple[float, Solution]:
    merit, score, z_score, share, verdict = row[:5].tolist()
    pose = row[5:14].reshape(3, 3), row[14:17], row[17:20]
    return merit, Solution(score, *pose, z_score, share, VERDICTS[int(verdict)])


def _in_order(function: Callable[[Body], Row], bodies: Iterable[Body], threads: int) -> Iterator[Row]:
    if threads == 1:
        yield from map(function, bodies)
        return
    with blas.one_thread(), ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Row]] = deque()
        for body in bodies:
            running.append(pool.submit(function, body))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
