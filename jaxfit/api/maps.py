"""`jaxfit.inspect` and `jaxfit.simulate`: what a map shows, and the map of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

import numpy as np

from jaxfit.api.calls import RunLog
from jaxfit.api.inputs import MapSource, load_model, require_inside
from jaxfit.api.listing import ModelSource
from jaxfit.api.targets import Resolution, load_target, stated_resolution
from jaxfit.cores import one_blas_thread
from jaxfit.errors import InputError
from jaxfit.io.maps import read_mask
from jaxfit.maps.grids import bounding_box
from jaxfit.maps.residual import molecule_mass
from jaxfit.maps.simulation import simulate_density
from jaxfit.ops.density_map import DensityMap
from jaxfit.runtime import process
from jaxfit.runtime.monitor import Monitor
from jaxfit.settings import require_positive
from jaxfit.summaries import Summary, picked, summarised
from jaxfit.symmetry import find_symmetry


class Axis(TypedDict):
    order: int
    direction_xyz: list[float]


class Operator(TypedDict):
    rotation: list[list[float]]
    translation_xyz: list[float]


@summarised
@dataclass(frozen=True)
class Inspection:
    """What a map shows of itself. Lengths are in Å, and all fields are plain numbers, text and lists.

    Attributes:
        centre_xyz: The centre of the molecule's envelope.
        box_xyz: The low and the high corner of the box round that envelope.
        mass_kda: The molecule's mass, from its volume.
        contour: A level that outlines the molecule.
        resolution: From the half maps if there are any, and otherwise from the map alone.
        symmetry: "C1", "C4", "D7" and so on, "T", "O", "I" or "helical".
        axes: The symmetry's axes, each with its `order` and `direction_xyz`.
        operators: The motions that carry the molecule onto itself, each a `rotation` and a `translation_xyz`.
        twist_deg: A helix's turn from one subunit to the next; otherwise None.
        rise: A helix's step along its axis; otherwise None.
        voxel_size: The edge of a voxel.
        warnings: What was repaired, guessed or contradicted.
    """

    centre_xyz: list[float]
    box_xyz: list[list[float]]
    mass_kda: float
    contour: float
    resolution: float
    symmetry: str
    axes: list[Axis]
    operators: list[Operator]
    twist_deg: float | None
    rise: float | None
    voxel_size: float
    warnings: tuple[str, ...]

    def _summary(self) -> Summary:
        facts = picked(
            self, "resolution", "mass_kda", "symmetry", "twist_deg", "rise", "contour", "voxel_size"
        )
        return Summary(facts, warnings=self.warnings)


@one_blas_thread()
def inspect(
    map: MapSource,
    *,
    resolution: Resolution | None = None,
    mask: MapSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
    _monitor: Monitor | None = None,
) -> Inspection:
    """Where a map's molecule is, its mass, a contour level, and the map's resolution and symmetry.

    Args:
        map: A path, an accession or a `DensityMap`.
        resolution: The stated one in Å, to prepare the map with and to check; by default the measured one.
        mask: A map; density where it is zero is ignored.
        half_maps: Two independent reconstructions on the map's grid, whose FSC then gives the resolution.
    """
    process.configure()
    log = RunLog(_monitor)
    target = load_target(map, "auto" if resolution is None else resolution, log, mask, half_maps)
    log.catch_up()
    inside = target.envelope.values_zyx > 0
    symmetry = find_symmetry(target, "auto").describe()
    return Inspection(
        centre_xyz=target.envelope.to_xyz(np.argwhere(inside).mean(0)).tolist(),
        box_xyz=target.envelope.to_xyz(bounding_box(inside) + np.array([[-0.5], [0.5]])).tolist(),
        mass_kda=molecule_mass(target) / 1000,
        contour=float(target.contour),
        resolution=cast(float, log.details["measured_resolution"]),
        symmetry=symmetry["name"],
        axes=symmetry["axes"],
        operators=symmetry["operators"],
        twist_deg=symmetry["twist_deg"],
        rise=symmetry["rise"],
        voxel_size=float(target.density.voxel_size),
        warnings=tuple(log.warnings),
    )


def simulate(
    model: ModelSource,
    resolution: Resolution,
    *,
    voxel_size: float | None = None,
    like: MapSource | None = None,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    _monitor: Monitor | None = None,
) -> DensityMap:
    """A model's density in Da/Å³, as a map. `jaxfit.ops.density` is the same with a gradient.

    Args:
        model: A path, an accession, a `gemmi.Structure`, or what `read_model` or `make_model` gives.
        resolution: In Å, or "auto" for that of `like`.
        voxel_size: In Å; by default a quarter of the resolution, in a box round the model.
        like: A map whose grid to use instead.
        chains: Use only these chains of the model, or ranges such as "A:10-200".
        min_plddt: Leave residues below this pLDDT out.
    """
    if stated := stated_resolution(resolution):
        resolution = stated
    elif like is None:
        raise InputError("auto takes the resolution from a map; give one as --like, or give a number in Å")
    else:
        resolution = load_target(like, "auto", RunLog()).resolution
    if voxel_size is not None and like is not None:
        raise InputError("the map given as --like has a voxel size of its own; leave one of the two out")
    atoms = load_model(model, chains, min_plddt)
    grid = require_positive("the voxel size", resolution / 4 if voxel_size is None else voxel_size, "Å")
    box = None if like is None else read_mask(like)
    RunLog(_monitor).warn(atoms.warnings + (require_inside(atoms, box) if box else ()))
    return simulate_density(atoms.positions_xyz, atoms.masses, resolution, box or grid)
