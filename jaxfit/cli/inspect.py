"""`jaxfit inspect`."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from jaxfit.cli import options

if TYPE_CHECKING:
    from jaxfit.api.inspect import Inspection

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("map", metavar="MAP", help="MRC, CCP4 or Situs file, compressed or not, or EMD-1234")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    group = parser.add_argument_group("map")
    group.add_argument("--resolution", type=float, metavar="A", help="the stated one in Å, to be checked")
    group.add_argument("--half-maps", nargs=2, metavar=("A", "B"), help="take the resolution from their FSC")
    group.add_argument("--voxel-size", type=float, metavar="A", help="in Å; overrides the header")
    group.add_argument("--invert", action="store_true", help="the molecule is darker than the solvent")
    group.add_argument("--mask", metavar="MAP", help="look only where this map is not zero")


def run(args: argparse.Namespace) -> None:
    options.start_runtime(args)
    from jaxfit.api.inspect import inspect
    from jaxfit.cli.job import describe_map, open_mask
    from jaxfit.cli.terminal import TerminalMonitor
    from jaxfit.io.maps import read_map

    density, *halves = (
        read_map(source, voxel_size=args.voxel_size, invert=args.invert)
        for source in (args.map, *(args.half_maps or ()))
    )
    found = inspect(
        density,
        resolution=args.resolution,
        mask=open_mask(args, density),
        half_maps=halves or None,
        _monitor=TerminalMonitor(),
    )
    if args.json:
        print(json.dumps({"format_version": FORMAT_VERSION, **asdict(found)}))
        return
    print(f"{density.name}: {describe_map(density)}, placed by {density.placed_by}")
    for label, text in _rows(found, has_half_maps=bool(halves)).items():
        print(f"{label:<12}{text}")


def _rows(found: "Inspection", *, has_half_maps: bool) -> dict[str, str]:
    def triple(xyz: list[float], digits: int) -> str:
        return ", ".join(f"{value:z.{digits}f}" for value in xyz)

    low_xyz, high_xyz = found.box_xyz
    symmetry = found.symmetry
    if found.twist_deg is not None and found.rise is not None:
        symmetry += f", twist {found.twist_deg:.2f}°, rise {found.rise:.2f} Å"
    if found.axes:
        symmetry += f", main axis along {triple(found.axes[0]['direction_xyz'], 3)}"
    source = "where the half maps' FSC is 0.143" if has_half_maps else "from the map alone"
    return {
        "centre": f"{triple(found.centre_xyz, 1)} Å",
        "box": f"{triple(low_xyz, 0)} to {triple(high_xyz, 0)} Å",
        "mass": f"about {float(f'{found.mass_kda:.2g}'):,g} kDa",
        "contour": f"{found.contour:.3g}",
        "resolution": f"{found.resolution:.1f} Å, {source}",
        "symmetry": symmetry,
    }
