"""`jaxfit.inspect`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfit.api.common import announce
from jaxfit.api.half_maps import load_half_maps
from jaxfit.api.inputs import MapSource, load_map, load_scene
from jaxfit.io.maps import read_mask
from jaxfit.maps.boxes import bounding_box
from jaxfit.maps.envelope import make_target
from jaxfit.maps.mass import molecule_mass
from jaxfit.maps.resolution import contradiction, half_map_resolution, target_resolution
from jaxfit.maps.symmetry import find_symmetry
from jaxfit.parallel import runtime
from jaxfit.parallel.monitor import Monitor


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
    axes: list[dict[str, Any]]
    operators: list[dict[str, Any]]
    twist_deg: float | None
    rise: float | None
    voxel_size: float
    warnings: tuple[str, ...]


def inspect(
    map: MapSource,
    *,
    resolution: float | None = None,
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
    runtime.configure()
    density, region = load_map(map), None if mask is None else read_mask(mask)
    halves = None if half_maps is None else load_half_maps(half_maps, density)
    first = make_target(density, 2 * density.voxel_size, mask=region)
    measured = half_map_resolution(*halves, first) if halves else target_resolution(first)
    measured = min(measured, max(density.values_zyx.shape) * density.voxel_size)
    scene = load_scene(density, measured if resolution is None else resolution, region)
    target = scene.whole

    notes = scene.warnings + target.warnings + tuple(note for half in halves or () for note in half.warnings)
    if resolution is not None and contradiction(resolution, measured):
        notes += (
            f"{density.name} shows a resolution of about {measured:.1f} Å, not {resolution:g} Å; "
            "check the resolution and the voxel size",
        )
    inside = target.envelope.values_zyx > 0
    symmetry = find_symmetry(target, "auto").describe()
    return Inspection(
        centre_xyz=target.envelope.to_xyz(np.argwhere(inside).mean(0)).tolist(),
        box_xyz=target.envelope.to_xyz(bounding_box(inside) + np.array([[-0.5], [0.5]])).tolist(),
        mass_kda=molecule_mass(target) / 1000,
        contour=float(target.contour),
        resolution=float(measured),
        symmetry=symmetry["name"],
        axes=symmetry["axes"],
        operators=symmetry["operators"],
        twist_deg=symmetry["twist_deg"],
        rise=symmetry["rise"],
        voxel_size=float(density.voxel_size),
        warnings=announce(_monitor or Monitor(), notes),
    )
