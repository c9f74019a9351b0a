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
    """Find where a model, or a second map, lies in a map.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        model: A path, an accession, a `gemmi.Structure`, what `read_model` or `make_model` gives, or a map.
        resolution: The map's, in Å.
        chains: Use only these chains of the model.
        min_plddt: Leave residues below this pLDDT out of the template.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. Its density is subtracted.
        **settings: The options in docs/fitting.md, such as `solutions=14` or `score=` with a `Score`.
    """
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
