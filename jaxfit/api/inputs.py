"""One map, one model or one table of cross-links, read and checked against what it must go with."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxfit.api.calls import RunLog
from jaxfit.api.listing import ModelSource, is_collection, opened_inputs, origins
from jaxfit.errors import InputError
from jaxfit.io.crosslinks import LinkTable, read_link_table
from jaxfit.io.kinds import file_kind
from jaxfit.io.maps import checked_map, read_map
from jaxfit.io.predictors import describe_origin
from jaxfit.io.streams import one_line
from jaxfit.jobs.links import carrier_in_place, disagreement, measure_links, tally
from jaxfit.jobs.results import MeasuredLink
from jaxfit.maps.envelope import make_target
from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.simulation import typical_density
from jaxfit.maps.target import Target
from jaxfit.models.body import PROTEIN_DENSITY, Body, body_of_atoms, make_body
from jaxfit.models.links import Carrier, Link, locate_links, model_names
from jaxfit.models.model import AtomicModel
from jaxfit.models.reading import open_model
from jaxfit.models.selection import split_selection
from jaxfit.ops.density_map import DensityMap

MapSource = str | os.PathLike[str] | DensityMap
LinkSource = str | os.PathLike[str]

STRAY_GAP = 20.0  # Å of empty space beyond which up to 2 % of the atoms count as strays


def load_map(source: MapSource) -> DensityMap:
    if isinstance(source, DensityMap):
        return checked_map(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"the map is of type {type(source).__name__}; give a path or DensityMap(values_zyx, voxel_size)"
        )
    return read_map(source)


def load_model(
    source: ModelSource, chains: Sequence[str] | None = None, min_plddt: float | None = None
) -> AtomicModel:
    path, selection = split_selection(source)
    if is_collection(path):
        return _only_molecule(source, chains, min_plddt)
    if isinstance(source, AtomicModel) and chains is None and min_plddt is None:
        return without_strays(source)
    return without_strays(open_model(path, selection, chains).model(min_plddt))


def _only_molecule(source: ModelSource, chains: Sequence[str] | None, min_plddt: float | None) -> AtomicModel:
    """That of a folder or archive, with a warning that says which of its files it is from."""
    with opened_inputs([(source, None)]) as inputs:
        if len(inputs) > 1:
            names = one_line(", ".join(one.name for one in inputs))
            raise InputError(
                f"{one_line(source)} holds {len(inputs)} molecules ({names}); "
                "give one of them, or use build, assemble or screen"
            )
        (one,) = inputs
        model = without_strays(open_model(one.source, one.selection, chains).model(min_plddt))
    return replace(model, warnings=(*map(describe_origin, origins(inputs)), *model.warnings))


def without_strays(model: AtomicModel) -> AtomicModel:
    """A few atoms far from the rest would blow up the template. They are still moved and written."""
    shaping = model.positions_xyz[model.masses > 0]
    distances = np.linalg.norm(model.positions_xyz - np.median(shaping, axis=0), axis=1) * (model.masses > 0)
    outermost = np.sort(distances)[-1 - len(shaping) // 50 :]
    gaps = np.flatnonzero(np.diff(outermost) > STRAY_GAP)
    if not len(gaps):
        return model
    stray = distances > outermost[gaps[0]]
    note = f"{stray.sum()} of the atoms of {model.name} lie far from the rest and do not shape the template"
    return replace(model, masses=np.where(stray, 0, model.masses), warnings=(*model.warnings, note))


def load_model_or_map(
    source: ModelSource | DensityMap, chains: Sequence[str] | None, min_plddt: float | None
) -> AtomicModel | DensityMap:
    if isinstance(source, DensityMap) or (
        isinstance(source, str | os.PathLike) and file_kind(source) == "map"
    ):
        if chains is not None or min_plddt is not None:
            raise InputError(
                "the search object is a map, which has no chains or pLDDT; leave those options out"
            )
        return load_map(source)
    return load_model(source, chains, min_plddt)


def body_of(model: AtomicModel | DensityMap, target: Target) -> Body:
    body = body_of_map(model, target.resolution) if isinstance(model, DensityMap) else body_of_atoms(model)
    target.room.require(body, model.name)
    return body


def body_of_map(density: DensityMap, resolution: float) -> Body:
    """The density in and near the envelope, on a grid that is fine enough to interpolate."""
    own = make_target(density, resolution)
    fine = resample(density, resolution / 6, box_zyx=own.box_zyx)
    near = regrid(resample(own.envelope, own.envelope.voxel_size, sigma=resolution / 2), fine) > 0.05
    above = np.maximum(fine.values_zyx - own.solvent, 0) * near
    above *= PROTEIN_DENSITY / typical_density(above.astype(float))
    kept = above > 0.02 * PROTEIN_DENSITY
    body = make_body(fine.to_xyz(np.argwhere(kept)), above[kept] * fine.voxel_size**3)
    return replace(body, own_density=replace(fine, values_zyx=above), own_resolution=resolution)


def require_inside(model: AtomicModel, density: DensityMap) -> tuple[str, ...]:
    """For a model that should be in place already: refuse it outside the box, and warn if part of it is."""
    index_zyx = density.to_index_zyx(model.positions_xyz[model.masses > 0])
    outside = ((index_zyx < -1) | (index_zyx > density.values_zyx.shape)).any(1).mean()
    if outside == 1:
        raise InputError(f"{model.name} lies outside {density.name}; place it first, with jaxfit fit")
    return (
        (f"{outside:.0%} of {model.name} lies outside the box of {density.name}",) if outside > 0.05 else ()
    )


class LocatedLinks(NamedTuple):
    """A table of cross-links, with the residues that its rows stand for."""

    table: LinkTable
    links: tuple[Link, ...]  # their sites count the fixed model after the others
    fixed: list[Carrier]  # none or one

    def measure(self, carriers: Sequence[Carrier], log: RunLog) -> tuple[MeasuredLink, ...]:
        """Their lengths among the placed models. The log gets the tally, and a warning if that is poor."""
        links = measure_links(self.links, [*self.fixed, *carriers])
        left_out = dict(self.table.left_out)
        left_out["repeats"] += len(self.table.rows) - len(links)  # the same residues under other names
        log.details["crosslinks"] = {"file": self.table.name, **tally(links), "left_out": left_out}
        log.warn(disagreement(links))
        return links


def load_links(
    source: LinkSource, models: Sequence[AtomicModel], fixed: AtomicModel | None, log: RunLog
) -> LocatedLinks:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"the cross-links are of type {type(source).__name__}; give the path of a table")
    everything = [*models, fixed] if fixed else models
    table = read_link_table(source, model_names(everything))
    links, warnings = locate_links(table, everything)
    log.warn(warnings)
    return LocatedLinks(table, links, [carrier_in_place(len(models), None, fixed)] if fixed else [])
