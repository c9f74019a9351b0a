"""The ChimeraX script that opens a result."""

import zlib
from pathlib import Path

from jaxfit.io.maps import write_map
from jaxfit.ops.density_map import DensityMap

MAP_COPY = "view_map.mrc"
# ChimeraX has no escapes in file names: it ends them at a quote, and expands variables and wildcards.
_SPECIAL = frozenset('";$%*?[]\\')


def write_script(
    density: DensityMap, contour: float, folder: Path, map_path: Path, model_files: list[str]
) -> None:
    """Write view.cxc, and a copy of the map if ChimeraX could misread the map's path."""
    path = map_path.as_posix()
    if not path.isprintable() or _SPECIAL.intersection(path):
        path = MAP_COPY
        write_map(density, folder / path)
    origin_index = ",".join(f"{0.0 - value / density.voxel_size:.4f}" for value in density.origin_xyz)
    # A name of its own, because model numbers depend on what is open already.
    name = f"jaxfit_map_{zlib.crc32(f'{path} {origin_index} {contour}'.encode()):08x}"
    lines = [
        "# Written by jaxfit. Open this file in ChimeraX.",
        f'open "{path}" format mrc name {name}',
        "# ChimeraX ignores the ORIGIN field of some files; this puts the map where it was fitted.",
        f'volume ##name="{name}" originIndex {origin_index}',
        f'volume ##name="{name}" style surface level {contour:.7g} color #b4bcc8 transparency 0.6',
        *(f'open "{file}"' for file in model_files),
        "view",
    ]
    (folder / "view.cxc").write_text("\n".join(lines) + "\n", encoding="utf-8")
