"""What every public function does before and after its job."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from jaxfit.api.inputs import (
    MapSource,
    ModelSource,
    Scene,
    body_of,
    load_scene,
    load_search_object,
)
from jaxfit.errors import InputWarning
from jaxfit.models.body import Body
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap
from jaxfit.parallel import runtime
from jaxfit.parallel.monitor import Monitor
from jaxfit.settings import Settings


def make_settings(values: dict[str, Any], *, but: tuple[str, ...] = ()) -> Settings:
    known = [setting.name for setting in fields(Settings) if setting.name not in but]
    if unknown := sorted(set(values) - set(known)):
        raise TypeError(f"{unknown[0]!r} is not a setting here; the settings are {', '.join(known)}")
    runtime.configure()
    return Settings(**values)


def load_pair(
    map: MapSource,
    model: ModelSource | DensityMap,
    resolution: float,
    chains: Sequence[str] | None,
    min_plddt: float | None,
    mask: MapSource | None,
    fixed: ModelSource | None,
    monitor: Monitor,
) -> tuple[Scene, AtomicModel | DensityMap, Body, tuple[str, ...]]:
    """One map and one search object, and the warnings that were given about them."""
    with monitor.stage("read"):
        scene = load_scene(map, resolution, mask, fixed)
        thing = load_search_object(model, chains, min_plddt)
        body = body_of(thing, scene.whole)
    return scene, thing, body, announce(monitor, scene.warnings + thing.warnings)


def announce(monitor: Monitor, notes: tuple[str, ...]) -> tuple[str, ...]:
    for note in dict.fromkeys(notes):
        if not monitor.warn(note):
            warnings.warn(note, InputWarning, stacklevel=3)
    return tuple(dict.fromkeys(notes))


def run_fields(
    scene: Scene, settings: Settings, monitor: Monitor, details: dict[str, Any], notes: tuple[str, ...]
) -> dict[str, Any]:
    """The fields of `results.Run`."""
    extras = {"mask": scene.whole.mask and scene.whole.mask.name, "fixed": scene.fixed and scene.fixed.name}
    return {
        "density": scene.whole.density,
        "resolution": scene.whole.resolution,
        "contour": scene.whole.contour,
        "settings": settings,
        "details": details | extras,
        "seconds": dict(monitor.seconds),
        "warnings": notes,
    }
