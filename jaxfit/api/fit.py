"""`jaxfit.fit`: one rigid body in one map."""

from collections.abc import Sequence

from jaxfit.api.calls import RunLog, checked_seed, make_settings
from jaxfit.api.inputs import LinkSource, LocatedLinks, MapSource, load_links
from jaxfit.api.listing import ModelSource
from jaxfit.api.targets import Resolution, load_one_body
from jaxfit.cores import one_blas_thread
from jaxfit.errors import InputError
from jaxfit.jobs.diagnosis import Placed, begin_voxel_check, check_hand, check_voxel_size, explain_failure
from jaxfit.jobs.fit import Fit, fit_each_hand
from jaxfit.jobs.links import rigid_carrier
from jaxfit.jobs.results import FitResult, MeasuredLink, Solution
from jaxfit.maps.target import Target
from jaxfit.models.body import body_of_atoms
from jaxfit.models.links import linked_models
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap
from jaxfit.runtime.monitor import Monitor
from jaxfit.settings import Settings

NARROW_LEAD = 1 / 3  # of the z-score; the confident fits of wrong hands in the trials led by less


@one_blas_thread()
def fit(
    map: MapSource,
    model: ModelSource | DensityMap,
    resolution: Resolution,
    *,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
    crosslinks: LinkSource | None = None,
    seed: int = 0,
    _monitor: Monitor | None = None,
    **settings: object,
) -> FitResult:
    """Find where a model, or a second map, lies in a map.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        model: A path, an accession, a `gemmi.Structure`, what `read_model` or `make_model` gives, or a map.
        resolution: The map's, in Å, or "auto" to measure it.
        chains: Use only these chains of the model, or ranges such as "A:10-200".
        min_plddt: Leave residues below this pLDDT out of the template.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. Its density is subtracted.
        half_maps: Two independent reconstructions on the map's grid, which show where it is noise.
        crosslinks: A table of cross-links, as docs/crosslinks.md describes it. Those that lead to the fixed
            model order the confident fits, or place the model by sampling if it has none.
        seed: Of the sampling.
        **settings: The options in docs/fitting.md, such as `solutions=14` or `score=` with a `Score`.
    """
    chosen, seed = make_settings(settings, half_maps), checked_seed(seed)
    if chosen.hand == "both" and fixed is not None:
        raise InputError("a fixed model settles the map's hand; leave out --hand both or --fixed")
    log = RunLog(_monitor, map, model, mask, fixed, half_maps, crosslinks)
    whole, target, fixed, model, body = load_one_body(
        map, model, resolution, log, chains, min_plddt, mask, fixed, half_maps
    )
    links = None
    if crosslinks is not None:
        if isinstance(model, DensityMap):
            raise InputError("the search object is a map, which has no residues; leave out the cross-links")
        links = load_links(crosslinks, [model], fixed, log)

    if chosen.dense:  # such a search may take minutes, and a warning should not come only then
        log.catch_up()
    if chosen.refine != "none":
        begin_voxel_check(target, body)
    fits = fit_each_hand(target, body, chosen, log.monitor)
    log.catch_up()
    hand = max(fits, key=lambda name: fits[name].best_score)
    found = fits[hand]
    whole = whole if hand == "given" else found.target
    solutions = found.solutions(whole)
    log.details["search"] = found.describe()
    log.details["best_score_by_hand"] = {name: one.best_score for name, one in fits.items()}

    hand_is_open = chosen.hand == "given" and fixed is None
    _diagnose(model.name, found, solutions, whole, chosen, log, hand_is_open=hand_is_open)
    if links:
        solutions = _with_links(links, found, solutions, whole, fixed, chosen, seed, log)
    return FitResult(
        model=model,
        solutions=solutions,
        score_map=found.search.problem.score_map(found.search.winners.scores),
        background_scores=found.background,
        hand=hand,
        fixed=fixed,
        **vars(log.finish(whole, chosen, _measure_links(links, solutions, log) if links else ())),
    )


def _diagnose(
    name: str,
    found: Fit,
    solutions: tuple[Solution, ...],
    whole: Target,
    settings: Settings,
    log: RunLog,
    *,
    hand_is_open: bool,
) -> None:
    """Say why nothing fits; or else whether the map's hand or its voxel size seems wrong."""
    body, significance = found.search.body, found.evidence.significances[0]
    if not found.has_confident:
        log.add(explain_failure(whole, {name: body}, significance, log.monitor, hand_is_open=hand_is_open))
        return
    if hand_is_open and found.evidence.relative_leads.max() < NARROW_LEAD:
        log.add(hand := check_hand(whole, {name: body}, significance, log.monitor))
        if hand.warnings:
            return
    if settings.refine != "none":
        best = next(solution for solution in solutions if solution.verdict == "confident")
        log.add(check_voxel_size(found.target, [Placed(name, body, best)]))


def _with_links(
    links: LocatedLinks,
    found: Fit,
    solutions: tuple[Solution, ...],
    whole: Target,
    fixed: AtomicModel | None,
    settings: Settings,
    seed: int,
    log: RunLog,
) -> tuple[Solution, ...]:
    """Links to the fixed model order the confident fits; or, if there are none, guide a sampling."""
    from jaxfit.jobs.sampling import ordered_by_links, sample_poses  # these need SciPy, a slow import

    log.details["sampling"] = None
    if not (fixed and linked_models(links.links)):
        return solutions
    if found.has_confident:
        return ordered_by_links(solutions, links.links, links.fixed[0])
    sampled, sampling = sample_poses(
        found, whole, body_of_atoms(fixed), links.links, settings, seed, log.monitor
    )
    log.details["sampling"] = sampling.details
    log.warn(sampling.warnings)
    return (sampled + solutions)[: settings.solutions]


def _measure_links(
    links: LocatedLinks, solutions: tuple[Solution, ...], log: RunLog
) -> tuple[MeasuredLink, ...]:
    """Among the confident fits, which are taken for copies of the only model; or else in the first fit."""
    rows = [row for row, solution in enumerate(solutions) if solution.verdict == "confident"] or [0]
    return links.measure([rigid_carrier(0, row, solutions[row]) for row in rows], log)
