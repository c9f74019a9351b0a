"""From the map that the user named, with its mask, half maps and resolution, to a checked `Target`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from jaxfit import cores
from jaxfit.api.calls import RunLog
from jaxfit.api.inputs import MapSource, body_of, load_map, load_model, load_model_or_map, require_inside
from jaxfit.api.listing import ModelSource
from jaxfit.errors import InputError
from jaxfit.io.maps import read_mask
from jaxfit.jobs.diagnosis import Diagnosis
from jaxfit.maps.envelope import make_target
from jaxfit.maps.filters import resample
from jaxfit.maps.grids import describe_grid
from jaxfit.maps.residual import without
from jaxfit.maps.resolution import contradiction, half_map_resolution, target_resolution
from jaxfit.maps.target import Target
from jaxfit.models.body import Body
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap
from jaxfit.settings import require_positive

Resolution = float | Literal["auto"]
Other = TypeVar("Other")

NEAR_NYQUIST = 1.8  # voxels; quoted resolutions are rounded, so a little under 2 is let through
GRID_TOLERANCE_VOXELS = 0.1  # at either end of the box; headers round the cell and the origin
SAME_MAP_CORRELATION = 1 - 1e-6  # what rounding leaves of a copy, even a rescaled one
SAME_MOLECULE_CORRELATION = 0.5  # low, since the map may have been masked and its halves not


def load_target(
    map: MapSource,
    resolution: Resolution,
    log: RunLog,
    mask: MapSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
) -> Target:
    """What "auto" gives depends on no model, whose errors would pass for blur. So all commands agree.

    A stated resolution is checked meanwhile, and `log.catch_up` waits for that.
    """
    return load_target_and(lambda: None, map, resolution, log, mask, half_maps)[0]


def load_target_and(
    read: Callable[[], Other],
    map: MapSource,
    resolution: Resolution,
    log: RunLog,
    mask: MapSource | None,
    half_maps: Sequence[MapSource] | None,
) -> tuple[Target, Other]:
    """`load_target`, and another input, which is read while other cores find the molecule."""
    stated = stated_resolution(resolution)
    with log.monitor.stage("read"):
        density = load_map(map)
        log.hold(density.warnings + (_check_resolution(density, stated) if stated else ()))
        region = None if mask is None else read_mask(mask)
        halves = None if half_maps is None else _load_half_maps(half_maps, density)
        log.hold(note for other in (region, *(halves or ())) if other for note in other.warnings)

        found = cores.begin(partial(make_target, density, stated or 2 * density.voxel_size, mask=region))
        other_input, whole = read(), found()
        if halves:
            _require_same_molecule(halves, whole)
        if stated is None:
            log.details["measured_resolution"] = measured = _measured_resolution(whole, halves)
            whole = make_target(density, measured, mask=region)
        else:
            log.begin(partial(_check_stated, whole, halves))
    log.hold(whole.warnings)
    log.details |= {
        "mask": region and region.name,
        "half_maps": halves and [half.name for half in halves],
        "resolution_from": "user" if stated else "half maps" if halves else "map",
    }
    whole = replace(whole, half_maps=halves)
    cores.begin(lambda: (whole.uncut, whole.contour))  # every job needs both
    return whole, other_input


def subtract_fixed(
    whole: Target, source: ModelSource | None, log: RunLog
) -> tuple[Target, AtomicModel | None]:
    """The map without the density of the model that is in place already, and that model."""
    with log.monitor.stage("read"):
        fixed = None if source is None else load_model(source)
        log.details["fixed"] = fixed and fixed.name
        log.monitor.add_inputs(fixed)
        if fixed is None:
            return whole, None
        log.hold(fixed.warnings + require_inside(fixed, whole.density))
        return without(whole, fixed.positions_xyz, fixed.masses), fixed


class OneBody(NamedTuple):
    """What a job on one rigid body has read."""

    whole: Target
    target: Target  # without the density of the fixed model
    fixed: AtomicModel | None
    model: AtomicModel | DensityMap
    body: Body


def load_one_body(
    map: MapSource,
    model: ModelSource | DensityMap,
    resolution: Resolution,
    log: RunLog,
    chains: Sequence[str] | None,
    min_plddt: float | None,
    mask: MapSource | None,
    fixed: ModelSource | None,
    half_maps: Sequence[MapSource] | None,
) -> OneBody:
    """The model may be a second map. All warnings so far are then shown."""
    read = partial(load_model_or_map, model, chains, min_plddt)
    whole, model = load_target_and(read, map, resolution, log, mask, half_maps)
    target, fixed = subtract_fixed(whole, fixed, log)
    with log.monitor.stage("read"):
        body = body_of(model, whole)
    log.monitor.add_inputs(model)
    log.details["model"] = model.name
    log.warn(model.warnings)
    return OneBody(whole, target, fixed, model, body)


def stated_resolution(resolution: Resolution) -> float | None:
    """None for "auto"."""
    if isinstance(resolution, str) and resolution.lower() == "auto":
        return None
    return float(require_positive("the resolution", resolution, "Å, or auto"))


def _measured_resolution(target: Target, halves: tuple[DensityMap, DensityMap] | None) -> float:
    """Within what the grid can hold, and rounded so that the printed number repeats the run."""
    density = target.density
    estimate = half_map_resolution(*halves, target) if halves else target_resolution(target)
    side = max(density.values_zyx.shape) * density.voxel_size
    return float(f"{np.clip(estimate, 2 * density.voxel_size, side):.3g}")


def _check_stated(target: Target, halves: tuple[DensityMap, DensityMap] | None) -> Diagnosis:
    density, stated, measured = target.density, target.resolution, _measured_resolution(target, halves)
    source = f"the half maps of {density.name} show" if halves else f"{density.name} shows"
    warning = (
        f"{source} a resolution of about {measured:.1f} Å, not {stated:g} Å; correct it or give auto, "
        f"or check the voxel size of {density.voxel_size:.4g} Å (--voxel-size)"
    )
    return Diagnosis({"measured_resolution": measured}, (warning,) * contradiction(stated, measured))


def _check_resolution(density: DensityMap, resolution: float) -> tuple[str, ...]:
    finest, side = 2 * density.voxel_size, max(density.values_zyx.shape) * density.voxel_size
    limit = f"{density.name} ({density.voxel_size:.3g} Å voxels) holds nothing finer than {finest:.3g} Å"
    if resolution < NEAR_NYQUIST * density.voxel_size:
        raise InputError(
            f"a resolution of {resolution:g} Å is impossible: {limit}; correct it, or --voxel-size"
        )
    if resolution > side:
        raise InputError(
            f"a resolution of {resolution:g} Å is wider than {density.name} ({side:.0f} Å); give it in Å"
        )
    return (f"{limit}; going on with {resolution:g} Å",) if resolution < finest else ()


def _load_half_maps(sources: Sequence[MapSource], density: DensityMap) -> tuple[DensityMap, DensityMap]:
    """Read two independent reconstructions that lie on the grid of `density`."""
    if isinstance(sources, str | os.PathLike) or not isinstance(sources, Sequence) or len(sources) != 2:
        raise InputError("half maps come as a pair; give exactly two")
    first, second = (load_map(source) for source in sources)
    for half in (first, second):
        if not _same_grid(half, density):
            raise InputError(
                f"the half map {half.name} ({describe_grid(half)}) is not on the grid of {density.name} "
                f"({describe_grid(density)}); give the half maps of this reconstruction"
            )
        if _are_copies(half.values_zyx, density.values_zyx):
            raise InputError(
                f"the half map {half.name} is {density.name} itself; give the two independent halves"
            )
    if _are_copies(first.values_zyx, second.values_zyx):
        raise InputError(
            f"the half maps {first.name} and {second.name} hold the same density; "
            "give the two independent halves"
        )
    return first, second


def _require_same_molecule(halves: Sequence[DensityMap], target: Target) -> None:
    """Compared blurred, and round the molecule, so that neither noise nor sharpening nor a mask matters."""
    voxel_size = target.envelope.voxel_size
    whole, first, second = (
        resample(one, voxel_size, sigma=voxel_size, box_zyx=target.box_zyx).values_zyx.ravel()
        for one in (target.density, *halves)
    )
    with np.errstate(invalid="ignore", divide="ignore"):  # a part of a map may be flat
        correlation = np.corrcoef(whole, first + second)[0, 1]
    if not correlation > SAME_MOLECULE_CORRELATION:
        raise InputError(
            f"the half maps {halves[0].name} and {halves[1].name} do not show the molecule of "
            f"{target.density.name} ({correlation:.0%} correlation); give the halves of this reconstruction"
        )


def _same_grid(half: DensityMap, density: DensityMap) -> bool:
    shape = density.values_zyx.shape
    ends_zyx = np.array([(0, 0, 0), shape])
    offsets_voxels = density.to_index_zyx(half.to_xyz(ends_zyx)) - ends_zyx
    return half.values_zyx.shape == shape and bool(abs(offsets_voxels).max() < GRID_TOLERANCE_VOXELS)


def _are_copies(first_zyx: np.ndarray, second_zyx: np.ndarray) -> bool:
    step = 1 + min(first_zyx.shape) // 128  # a sample is enough
    a, b = (values[::step, ::step, ::step].astype(float).ravel() for values in (first_zyx, second_zyx))
    a, b = a - a.mean(), b - b.mean()
    return bool(abs(a @ b) >= SAME_MAP_CORRELATION * np.sqrt((a @ a) * (b @ b)))
