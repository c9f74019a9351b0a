"""What the public functions accept, turned into what jobs work on, with the checks that need both inputs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import gemmi
import numpy as np

from jaxfit.containers import AtomicModel, DensityMap
from jaxfit.core.body import PROTEIN_DENSITY, Body, make_body, typical_density
from jaxfit.core.filters import regrid, resample
from jaxfit.core.residual import without
from jaxfit.core.target import Target, make_target
from jaxfit.errors import InputError
from jaxfit.io.maps import checked_map, file_kind, read_map
from jaxfit.io.models import model_from_structure, read_model
from jaxfit.settings import require_positive

MapSource = str | os.PathLike[str] | DensityMap
ModelSource = str | os.PathLike[str] | AtomicModel | gemmi.Structure

NEAR_NYQUIST = 1.8  # voxels; quoted resolutions are rounded, so a little under 2 is let through
OVERSIZE = 1.5  # a model's radius of gyration over that of the map's whole box


@dataclass(frozen=True, eq=False)
class Scene:
    """The map's side of a job."""

    whole: Target
    target: Target  # without the density of `fixed`
    fixed: AtomicModel | None
    warnings: tuple[str, ...]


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
    if isinstance(chains, str):
        chains = chains.split(",")
    if isinstance(source, AtomicModel):
        if chains is None and min_plddt is None:
            return source
        return model_from_structure(source.structure, chains=chains, min_plddt=min_plddt, name=source.name)
    if isinstance(source, gemmi.Structure):
        return model_from_structure(source, chains=chains, min_plddt=min_plddt)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"the model is of type {type(source).__name__}; give a path or a gemmi.Structure")
    return read_model(source, chains=chains, min_plddt=min_plddt)


def load_search_object(
    source: ModelSource | DensityMap, chains: Sequence[str] | None = None, min_plddt: float | None = None
) -> AtomicModel | DensityMap:
    """A model, or a second map."""
    if isinstance(source, DensityMap) or (
        isinstance(source, str | os.PathLike) and file_kind(source) == "map"
    ):
        if chains is not None or min_plddt is not None:
            raise InputError(
                "the search object is a map, which has no chains or pLDDT; leave those options out"
            )
        return load_map(source)
    return load_model(source, chains, min_plddt)


def load_scene(
    map: MapSource, resolution: float, mask: MapSource | None = None, fixed: ModelSource | None = None
) -> Scene:
    require_positive("the resolution", resolution, "Å")
    density = load_map(map)
    warnings = density.warnings + _check_resolution(density, resolution)
    region = None if mask is None else _load_mask(mask)
    whole = make_target(density, float(resolution), mask=region)
    if fixed is None:
        return Scene(whole, whole, None, warnings)
    built = load_model(fixed)
    target = without(whole, built.positions_xyz, built.masses)
    if target is whole:
        raise InputError(f"{built.name} lies outside {density.name}; --fixed takes a model that is in place")
    return Scene(whole, target, built, warnings + built.warnings)


def body_of(model: AtomicModel | DensityMap, target: Target) -> Body:
    body = (
        _body_of_map(model, target.resolution)
        if isinstance(model, DensityMap)
        else make_body(model.positions_xyz, model.masses)
    )
    sides = np.array(target.density.values_zyx.shape[::-1]) * target.density.voxel_size
    if body.gyration_radius > OVERSIZE * np.linalg.norm(sides) / np.sqrt(12):
        raise InputError(
            f"{model.name} ({np.ptp(body.points_xyz, axis=0).max():.0f} Å long) is far larger than "
            f"{target.density.name} ({' × '.join(f'{side:.0f}' for side in sides)} Å); "
            "select chains with --chain, or check the map's voxel size (--voxel-size)"
        )
    return body


def _body_of_map(density: DensityMap, resolution: float) -> Body:
    """The voxels in and near the envelope, finer than any grid that they will be spread on."""
    own = make_target(density, resolution)
    fine = resample(density, resolution / 6, box_zyx=own.box_zyx)
    above = np.maximum(fine.values_zyx - own.solvent, 0)
    near = regrid(resample(own.envelope, own.envelope.voxel_size, sigma=resolution / 2), fine) > 0.05
    kept = near & (above > 0.02 * typical_density(above[near]))
    masses = above[kept] / typical_density(above[kept]) * PROTEIN_DENSITY * fine.voxel_size**3
    return make_body(fine.to_xyz(np.argwhere(kept)), masses, own_resolution=resolution)


def _load_mask(source: MapSource) -> DensityMap:
    mask = load_map(source)
    values = np.clip(mask.values_zyx / max(float(mask.values_zyx.max()), 1e-30), 0, 1)
    return DensityMap(values, mask.voxel_size, mask.origin_xyz, mask.name)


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
