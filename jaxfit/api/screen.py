"""`jaxfit.screen`: a library of models ranked against one map."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import cast

from jaxfit.api.calls import RunLog, make_settings
from jaxfit.api.inputs import MapSource
from jaxfit.api.library import Library, are_files
from jaxfit.api.listing import ModelSource, list_inputs, origins
from jaxfit.api.targets import Resolution, load_target, subtract_fixed
from jaxfit.cores import one_blas_thread
from jaxfit.errors import InputError
from jaxfit.io.packed import Files
from jaxfit.jobs.answer import NONE_OF_THESE, ask_side_chains, final_ranking, find_sites
from jaxfit.jobs.diagnosis import Diagnosis, Placed, check_voxel_size, explain_failure
from jaxfit.jobs.first_pass import Sketch
from jaxfit.jobs.ranking import is_match
from jaxfit.jobs.results import PlacedModel, Ranked, ScreenResult
from jaxfit.jobs.screen import Funnel, Screener
from jaxfit.maps.target import Target
from jaxfit.models.body import Body
from jaxfit.models.model import AtomicModel
from jaxfit.runtime import workers
from jaxfit.runtime.monitor import Monitor
from jaxfit.settings import Settings

FEWEST_FOR_WORKERS = 48  # files; threads read fewer predictions before the workers have started
KEPT_BYTES = 256 << 20  # of a tar, unpacked in the temporary folder: a thousand models are then read once
UNPACKED_LEADERS = 100  # seldom do more get a full fit
MIRRORED_MODELS = 10  # from the head of the ranking, where its outline puts a model even in the wrong hand


@one_blas_thread()
def screen(
    map: MapSource,
    models: ModelSource | Sequence[ModelSource],
    resolution: Resolution,
    *,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
    domains: bool | None = None,
    first_pass: bool = True,
    _monitor: Monitor | None = None,
    **settings: object,
) -> ScreenResult:
    """Rank models by how well each explains a map, and say whether any of them is in it.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        models: Models as `fit` takes them, or folders, zip or tar archives of model files; one, or a list.
            Of a predictor's job, the best-ranked sample is used.
        resolution: The map's, in Å, or "auto" to measure it.
        chains: Use only these chains, or ranges such as "A:10-200", of every model.
        min_plddt: Leave residues below this pLDDT out of the template.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. Its density is subtracted.
        half_maps: Two independent reconstructions on the map's grid, which show where it is noise.
        domains: Whether to split each model as `build` does, and to rank its domains as well as the whole.
            By default the predictions are split, and other models are not.
        first_pass: Whether a cheap search chooses the models that get a full fit.
        **settings: The options in docs/fitting.md, but for `hand`. The score must compare by NCC.
    """
    chosen = make_settings(settings, half_maps, but=("hand",))
    if not chosen.normalised:
        raise InputError(f"{chosen.score} cannot be compared between models; screen with an ncc score")
    log = RunLog(_monitor, map, models, mask, fixed, half_maps)
    # The first pass refines its poses, so its scores could not be compared with unrefined ones.
    first_pass = first_pass and chosen.refine != "none"

    def start_workers(file_count: int) -> None:
        if first_pass and chosen.is_plain and file_count >= FEWEST_FOR_WORKERS:
            workers.start()

    with closing(Files(KEPT_BYTES, start_workers)) as files, workers.ending_here():
        with log.monitor.stage("read"):
            given = models if isinstance(models, list | tuple) else [cast(ModelSource, models)]
            inputs = list_inputs([(source, None) for source in given], files, library=True)
            if are_files(inputs, files):
                start_workers(len(inputs))
        whole = load_target(map, resolution, log, mask, half_maps)
        target, fixed = subtract_fixed(whole, fixed, log)
        log.catch_up()
        library = Library(inputs, files, whole, chains, min_plddt, domains, log.monitor)
        return _screen(target, fixed, library, chosen, log, first_pass=first_pass)


def _screen(
    target: Target,
    fixed: AtomicModel | None,
    library: Library,
    settings: Settings,
    log: RunLog,
    *,
    first_pass: bool,
) -> ScreenResult:
    monitor = log.monitor
    screener = Screener(target, library.whole, settings, monitor)
    funnel = Funnel(screener, library.body, library.skip, monitor)
    if first_pass:
        sketches = library.prepared(screener.sketcher, here=not settings.is_plain)
        with monitor.stage("first pass"), closing(sketches):
            funnel.pass_first(_keeping_bodies(library, sketches))
    with monitor.stage("screen"):
        if first_pass:
            library.unpack(funnel.leaders(UNPACKED_LEADERS + settings.solutions))
            funnel.fit_survivors(settings.solutions)
        else:
            funnel.fit_fully(library.bodies())
    if not funnel.found:
        count, (_, reason) = len(library.inputs), library.skipped[0]
        raise InputError(f"none of the {count} models can be used; the first: {reason}")

    q_values, found = funnel.q_values(), {name: funnel.found[name] for name in funnel.ranked()}
    matches = {name: one for name, one in found.items() if is_match(one, q_values[name])}
    proteins = library.proteins()
    sites = ask_side_chains(find_sites(matches, library.body, proteins), library.molecule, target, monitor)
    by_merit = [
        Ranked(name, one.merit, one.solution, q_values[name], one.fully_fitted) for name, one in found.items()
    ]
    ranking = final_ranking(by_merit, sites, proteins)
    answer, margin = (sites[0].words, sites[0].margin) if sites else (NONE_OF_THESE, math.nan)
    names = tuple(site.names for site in sites)
    best_significance = max(one.significance for one in found.values())
    log.hold(library.warnings())
    log.add(
        _diagnose(target, library, by_merit, best_significance, settings, monitor, hand_is_open=not fixed)
    )
    log.details |= {
        "models": len(library.inputs),
        "domains": sum(map(library.is_domain, found)),
        "skipped": len(library.skipped),
        "fully_fitted": sum(entry.fully_fitted for entry in ranking),
        "answer": answer,
        "sites": names,
        "margin": None if math.isnan(margin) else round(margin, 1),
        "predictions": origins(library.inputs),
    }
    models = library.models([one.name for one in ranking[: settings.solutions]])
    return ScreenResult(
        ranking=tuple(ranking),
        best=tuple(PlacedModel(model, 1, one.solution) for model, one in zip(models, ranking, strict=False)),
        skipped=tuple(library.skipped),
        answer=answer,
        sites=names,
        margin=margin,
        fixed=fixed,
        **vars(log.finish(library.whole, settings)),
    )


def _keeping_bodies(library: Library, sketches: Iterable[tuple[str, Sketch]]) -> Iterator[tuple[str, Sketch]]:
    for name, sketch in sketches:
        library.keep(name, sketch.body)
        yield name, sketch


def _diagnose(
    target: Target,
    library: Library,
    ranking: Sequence[Ranked],
    best_significance: float,
    settings: Settings,
    monitor: Monitor,
    *,
    hand_is_open: bool,
) -> Diagnosis:
    surest = next((entry for entry in ranking if entry.solution.verdict == "confident"), None)
    if surest is None:
        leaders = {entry.name: library.body(entry.name) for entry in ranking[:MIRRORED_MODELS]}
        if hand_is_open and not all(entry.fully_fitted for entry in ranking):
            leaders = _worth_mirroring(library.whole, leaders, ranking, settings)
        return explain_failure(library.whole, leaders, best_significance, monitor, hand_is_open=hand_is_open)
    if settings.refine == "none":
        return Diagnosis({})
    return check_voxel_size(target, [Placed(surest.name, library.body(surest.name), surest.solution)])


def _worth_mirroring(
    whole: Target, leaders: dict[str, Body], ranking: Sequence[Ranked], settings: Settings
) -> dict[str, Body]:
    """The leader that gains most in a first pass over the other hand; and the lightest, to check the size."""
    mirrored = whole.mirrored()
    screener = Screener(mirrored, mirrored, settings, Monitor())
    batches = screener.first_pass(zip(leaders, screener.sketches(list(leaders.values())), strict=True))
    merits = {name: row.merit for batch in batches for name, row in batch.items()}
    gains = {entry.name: merits[entry.name] - entry.merit for entry in ranking[: len(leaders)]}
    chosen = max(gains, key=gains.__getitem__), min(leaders, key=lambda name: leaders[name].masses.sum())
    return {name: leaders[name] for name in chosen}
