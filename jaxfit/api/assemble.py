"""`jaxfit.assemble`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from jaxfit.api.common import announce, make_settings, run_fields
from jaxfit.api.inputs import MapSource, ModelSource, body_of, load_model, load_scene
from jaxfit.errors import InputError
from jaxfit.jobs.assemble import assemble_bodies
from jaxfit.jobs.results import AssemblyResult, Placement
from jaxfit.jobs.validate import validate_assembly
from jaxfit.maps.symmetry import find_symmetry, point_group
from jaxfit.models.body import make_body
from jaxfit.parallel.monitor import Monitor

SYMMETRIC = 0.5  # the least correlation of a map with its turned copies
MOST_COPIES = 1000


def assemble(
    map: MapSource,
    models: Sequence[ModelSource | tuple[ModelSource, int]],
    resolution: float,
    *,
    symmetry: str | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    _monitor: Monitor | None = None,
    **settings: Any,
) -> AssemblyResult:
    """Place all copies of several models in a map, without clashes.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        models: A list in which each entry is a model, as `fit` takes it, or (model, copies).
        resolution: The map's, in Å.
        symmetry: A point group such as "C7" or "D2". Its axes are found in the map.
        min_plddt: Leave residues below this pLDDT out of the template.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. Its density is subtracted.
        **settings: The options in docs/fitting.md, but for `hand` and `solutions`.
    """
    chosen, monitor = make_settings(settings, but=("hand", "solutions")), _monitor or Monitor()
    if not isinstance(models, list | tuple) or not models:
        raise InputError("there are no models to assemble; give a list of models or of (model, copies)")
    entries = [entry if isinstance(entry, tuple) else (entry, 1) for entry in models]
    copies = [count for _, count in entries]
    if not all(isinstance(count, Integral) and 1 <= int(count) <= MOST_COPIES for count in copies):
        raise InputError(f"the numbers of copies are {copies}; give whole numbers from 1 to {MOST_COPIES}")
    symmetric = symmetry is not None and len(point_group(symmetry)) > 1
    with monitor.stage("read"):
        scene = load_scene(map, resolution, mask, fixed)
        atoms = [load_model(source, None, min_plddt) for source, _ in entries]
        bodies = [body_of(model, scene.whole) for model in atoms]
    notes = announce(monitor, sum((model.warnings for model in atoms), scene.warnings))

    details: dict[str, Any] = {"symmetry": None}
    group = find_symmetry(scene.whole, symmetry) if symmetry and symmetric else None
    if group and group.correlation < SYMMETRIC:
        name = scene.whole.density.name
        notes += announce(
            monitor,
            (f"{name} shows no {group.name} symmetry ({group.correlation:.0%} correlation); ignoring it",),
        )
        group = None
    if group:
        details["symmetry"] = {
            "name": group.name,
            "axis_xyz": group.axis_xyz.tolist(),
            "centre_xyz": group.centre_xyz.tolist(),
            "correlation": group.correlation,
        }

    built = make_body(scene.fixed.positions_xyz, scene.fixed.masses) if scene.fixed else None
    solutions = assemble_bodies(
        scene.target, scene.whole, bodies, copies, chosen, monitor, fixed=built, symmetry=group
    )
    placements = tuple(
        Placement(model, copy + 1, found[copy] if copy < len(found) else None)
        for model, count, found in zip(atoms, copies, solutions, strict=True)
        for copy in range(count)
    )
    with monitor.stage("validate"):
        validation = validate_assembly(scene.whole, placements, scene.fixed)
    return AssemblyResult(
        bodies=placements,
        fixed=scene.fixed,
        validation=validation,
        **run_fields(scene, chosen, monitor, details, notes),
    )
