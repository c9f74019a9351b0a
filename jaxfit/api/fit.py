"""`jaxfit.fit`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxfit.api.common import load_pair, make_settings, run_fields
from jaxfit.api.inputs import (
    MapSource,
    ModelSource,
)
from jaxfit.errors import InputError
from jaxfit.jobs.fit import best_score, fit_each_hand
from jaxfit.jobs.results import FitResult
from jaxfit.ops.density_map import DensityMap
from jaxfit.parallel.monitor import Monitor


def fit(
    map: MapSource,
    model: ModelSource | DensityMap,
    resolution: float,
    *,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    _monitor: Monitor | None = None,
    **settings: Any,
) -> FitResult:
    """Find where `model` (or a second map) lies in `map`. `settings` are the fields of `Settings`."""
    chosen, monitor = make_settings(settings), _monitor or Monitor()
    if chosen.hand == "both" and fixed is not None:
        raise InputError("a fixed model settles the map's hand; leave out --hand both or --fixed")
    scene, thing, body, notes = load_pair(map, model, resolution, chains, min_plddt, mask, fixed, monitor)

    fits = fit_each_hand(scene.target, body, chosen, monitor)
    hand = max(fits, key=lambda name: best_score(fits[name]))
    found = fits[hand]
    whole = scene.whole if hand == "given" else found.target
    details = {
        "model": thing.name,
        "search": found.describe(),
        "best_score_by_hand": {name: best_score(f) for name, f in fits.items()},
    }
    return FitResult(
        model=thing,
        solutions=found.solutions(chosen.solutions, whole),
        score_map=found.search.problem.score_map(found.search.winners.scores),
        background_scores=found.background,
        hand=hand,
        **run_fields(replace(scene, whole=whole), chosen, monitor, details, notes),
    )
