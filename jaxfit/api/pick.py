"""`pick`: every copy of a particle in tomograms."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.api.calls import RunLog, make_settings
from jaxfit.api.inputs import MapSource, body_of_map, load_model_or_map
from jaxfit.api.listing import ModelSource
from jaxfit.errors import InputError
from jaxfit.io.maps import read_mask, read_tomogram, without_contrast_warning
from jaxfit.io.streams import bare_name
from jaxfit.io.tilts import DoseSource, TiltSource, are_numbers, read_doses, read_tilts
from jaxfit.jobs.pick import Options, pick_tomogram, template_density
from jaxfit.jobs.pick_results import PARTS_OF_PICKS, PickResult, Picks
from jaxfit.jobs.tile_search import Particle, binning_for
from jaxfit.maps.simulation import density_of
from jaxfit.maps.tomogram import Imaging
from jaxfit.models.body import Body, body_of_atoms
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap
from jaxfit.runtime import exchange
from jaxfit.runtime.monitor import Monitor
from jaxfit.settings import require_positive

MOST_DEFOCUS_UM = 30.0  # more was meant in nm or Å
VOLTAGES_KV = (60.0, 3000.0)
ANGLES_DEG = (2.0, 60.0)
MASK_MISFIT = 2  # voxels by which a binned mask's box may differ from the tomogram's
WIDEST_TEMPLATE = 1000.0  # Å; a wider map that is over half as wide as the tomogram is another tomogram
SYMMETRY_DETAIL = 1 / 6  # the resolution at which a model's axes are found, as a share of its radius


class _Input(NamedTuple):
    """One tomogram, checked but not yet read."""

    source: MapSource
    header: DensityMap
    name: str
    imaging: Imaging
    mask: MapSource | None


def pick(
    tomograms: MapSource | Sequence[MapSource],
    model: ModelSource | DensityMap,
    tilts: TiltSource | Sequence[TiltSource],
    *,
    defocus: float | Sequence[float] | None = None,
    voltage: float = 300.0,
    dose: DoseSource | Sequence[DoseSource] | None = None,
    phase_flipped: bool = True,
    mask: MapSource | Sequence[MapSource] | None = None,
    voxel_size: float | None = None,
    contrast: str | None = None,
    symmetry: str | None = None,
    angle: float | None = None,
    particles: int | None = None,
    relion5: bool = False,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    _monitor: Monitor | None = None,
) -> PickResult:
    """Find every copy of a particle in tomograms, by template matching. See docs/tomograms.md.

    `tilts`, `defocus`, `dose` and `mask` take one value for all tomograms, or a list with one for each.

    Args:
        tomograms: A file or a `DensityMap`, or a list of them. Files are read one at a time.
        model: The particle: a model's file or accession, an `AtomicModel`, or a map.
        tilts: An IMOD .tlt or .rawtlt file, all the angles in degrees, or a range such as `(-60, 60)`.
        defocus: In µm, positive for underfocus. Without it, the CTF is taken to have no zeros.
        voltage: In kV.
        dose: The electrons per Å² of each tilt of a dose-symmetric series; or a file with the total so far
            at each tilt, in the order of `tilts`.
        phase_flipped: Whether the reconstruction corrected the signs of the CTF.
        mask: A map in the tomogram's box, at any binning. Particles are centred where it is above zero.
        voxel_size: In Å; overrides the tomograms' headers.
        contrast: "dark" or "bright", for protein. By default it is measured.
        symmetry: The model's point group, such as "D7", or "auto". Its axes are found in the model.
        angle: The step between rotations, in degrees. By default it follows from the particle's size.
        particles: How many to pick in each tomogram, in place of those above the cut-off.
        relion5: Whether `write_result` adds RELION 5's centred coordinates to particles.star.
        chains: Chains or residues of the model to use, such as `["A", "B:10-200"]`.
        min_plddt: Leave residues below this pLDDT out of the template.
    """
    make_settings({})
    log, options = RunLog(_monitor, tomograms, model, tilts, dose, mask), _checked(angle, contrast, particles)
    sources = list(tomograms) if isinstance(tomograms, list | tuple) else [tomograms]
    with log.monitor.stage("read"):
        imagings = _imagings(len(sources), tilts, defocus, voltage, dose, phase_flipped=phase_flipped)
        inputs = _checked_inputs(sources, imagings, _for_each(mask, len(sources), "masks"), voxel_size)
        finest = min(one.header.voxel_size for one in inputs)
        loaded = load_model_or_map(model, chains, min_plddt)
        body = _body_of(loaded, inputs[0].header, finest, log)
    particle = Particle(body, loaded.name, np.eye(3)[None])
    for one in inputs:
        particle.require_room(one.header)
    particle = _with_symmetry(particle, symmetry, log)
    template = template_density(particle, finest * binning_for(particle, finest))
    log.monitor.add_inputs("pick", options.angle_deg, symmetry)
    log.warn()

    def picks_of(one: _Input) -> tuple[Picks, list[str]]:
        with log.monitor.stage("read"):
            tomogram = read_tomogram(one.source, voxel_size=voxel_size)
            mask_zyx = None if one.mask is None else read_mask(one.mask, voxel_size=1.0).values_zyx > 0
        log.warn(tomogram.warnings)
        picks, warnings = pick_tomogram(
            tomogram, one.imaging, mask_zyx, particle, template, options, log.monitor
        )
        log.warn(warnings)
        named = replace(picks, name=one.name, details={"file": tomogram.name, **picks.details})
        return named, [*tomogram.warnings, *warnings]

    with jax.enable_x64(False):
        found, warnings = zip(*exchange.share_out(picks_of, inputs, PARTS_OF_PICKS), strict=True)
    log.warn(chain.from_iterable(warnings))  # those of the other processes
    counts = np.array([len(one.scores) for one in found])
    mean_zyx = np.tensordot(counts / max(counts.sum(), 1), [one.average.values_zyx for one in found], 1)
    average = replace(found[0].average, values_zyx=mean_zyx.astype(np.float32))
    log.details |= {
        "voltage_kv": float(voltage),
        "phase_flipped": bool(phase_flipped),
        "particles": options.particles,
    }
    seconds = dict(log.monitor.seconds)
    return PickResult(
        found, template, average, log.details, seconds, tuple(log.warnings), relion5, log.input_paths
    )


def _checked(angle: float | None, contrast: str | None, particles: int | None) -> Options:
    if contrast not in (None, "dark", "bright"):
        raise InputError(f"the contrast is {contrast!r}; give dark or bright, or leave it out")
    if particles is not None and not (isinstance(particles, Integral) and int(particles) > 0):
        raise InputError(f"the number of particles is {particles!r}; give a whole number of 1 or more")
    angle_deg = None if angle is None else _within("the angle", angle, ANGLES_DEG, "degrees")
    return Options(angle_deg, contrast, particles and int(particles))


def _within(name: str, value: object, limits: tuple[float, float], unit: str) -> float:
    if not limits[0] <= (number := float(require_positive(name, value, unit))) <= limits[1]:
        raise InputError(f"{name} is {number:g}; give {limits[0]:g} to {limits[1]:g}, in {unit}")
    return number


def _for_each(given: object, count: int, plural: str) -> list[Any]:
    """One value for each tomogram, from one for all or from a list."""
    values = list(given) if isinstance(given, list | tuple | np.ndarray) else [given]
    if len(values) not in (1, count):
        tomograms = "one tomogram" if count == 1 else f"{count} tomograms"
        raise InputError(
            f"there are {len(values)} {plural} for {tomograms}; give one for all, or one for each"
        )
    return values * (count // len(values))


def _imagings(
    count: int, tilts: object, defocus: object, voltage: float, dose: object, *, phase_flipped: bool
) -> list[Imaging]:
    if not count:
        raise InputError("there is no tomogram; give at least one")
    if isinstance(tilts, list | tuple | np.ndarray) and all(map(_is_number, tilts)):
        tilts = [tilts]  # the angles of one series
    voltage_kv = _within("the voltage", voltage, VOLTAGES_KV, "kV")

    def imaging(own_tilts: TiltSource, own_defocus: float | None, own_dose: DoseSource | None) -> Imaging:
        tilts_deg, doses = read_tilts(own_tilts), None
        if own_dose is not None:
            tilts_deg, doses = read_doses(own_dose, tilts_deg)
        if own_defocus is not None:
            own_defocus = _within("the defocus", own_defocus, (0, MOST_DEFOCUS_UM), "µm")
        order = np.argsort(tilts_deg)
        in_order = None if doses is None else tuple(doses[order].tolist())
        return Imaging(
            tuple(tilts_deg[order].tolist()), own_defocus, voltage_kv, in_order, bool(phase_flipped)
        )

    given = (tilts, "sets of tilts"), (defocus, "values of the defocus"), (dose, "doses")
    return list(map(imaging, *(_for_each(values, count, plural) for values, plural in given)))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (
        isinstance(value, str) and are_numbers(value) and not re.search("[,: ]", value)
    )


def _checked_inputs(
    sources: list[Any], imagings: list[Imaging], masks: list[Any], voxel_size: float | None
) -> list[_Input]:
    """Of the tomograms only the headers are read, so that a bad one is refused before any is searched."""
    for source in (*sources, *filter(None, masks)):
        if not isinstance(source, str | os.PathLike | DensityMap):
            kind = type(source).__name__
            raise InputError(
                f"a tomogram or mask is of type {kind}; give a path or DensityMap(values_zyx, voxel_size)"
            )
    headers = [read_tomogram(source, voxel_size=voxel_size, empty=True) for source in sources]
    for header, mask in zip(headers, masks, strict=True):
        if mask is not None:
            _check_mask(read_mask(mask, voxel_size=1.0), header)
    return list(map(_Input, sources, headers, tomogram_names(sources), imagings, masks))


def _check_mask(mask: DensityMap, tomogram: DensityMap) -> None:
    """Its box is judged by its shape alone, since programs that make masks seldom keep the header."""
    if not mask.values_zyx.any():
        raise InputError(f"the mask {mask.name} is nowhere above zero; give one that marks where to pick")
    own_zyx, shape_zyx = np.array(mask.values_zyx.shape), np.array(tomogram.values_zyx.shape)
    binning = shape_zyx.max() / own_zyx.max()
    if abs(own_zyx * binning - shape_zyx).max() > (0 if binning == 1 else MASK_MISFIT * max(binning, 1)):
        own, wanted = ("×".join(map(str, shape[::-1])) for shape in (own_zyx, shape_zyx))
        raise InputError(
            f"the mask {mask.name} has {own} voxels and {tomogram.name} has {wanted}; "
            "give a mask of the same box, at any binning"
        )


def tomogram_names(sources: Sequence[MapSource]) -> list[str]:
    """Each file's stem. Where those repeat, its folder goes in front, and if need be a number behind."""
    paths = [Path(one.name if isinstance(one, DensityMap) else one) for one in sources]
    stems = [re.sub(r"\.[A-Za-z]\w*$", "", bare_name(path.name)) for path in paths]
    if len(set(stems)) < len(stems) and len({path.parent for path in paths}) > 1:
        stems = [f"{path.absolute().parent.name}_{stem}" for path, stem in zip(paths, stems, strict=True)]
    names: list[str] = []
    taken = Counter[str]()
    for stem in stems:
        name = base = (
            re.sub(r"[^\w.+-]", "_", stem).lstrip("._") or "tomogram"
        )  # a word of STAR, and a file name
        while taken[name.lower()]:
            taken[base.lower()] += 1
            name = f"{base}_{taken[base.lower()]}"
        taken[name.lower()] += 1
        names.append(name)
    return names


def _body_of(model: AtomicModel | DensityMap, tomogram: DensityMap, voxel_size: float, log: RunLog) -> Body:
    log.monitor.add_inputs(model)
    log.details["model"] = model.name
    if not isinstance(model, DensityMap):
        log.hold(model.warnings)
        return body_of_atoms(model)
    own, searched = (max(one.values_zyx.shape) * one.voxel_size for one in (model, tomogram))
    if own > searched / 2 and own > WIDEST_TEMPLATE:
        raise InputError(
            f"{model.name} is {own:,.0f} Å wide, like a tomogram; name the particle's model or map last"
        )
    plain = without_contrast_warning(model)
    if plain.warnings != model.warnings:  # dark, as templates for other programs are
        plain = replace(plain, values_zyx=-plain.values_zyx)
    log.hold(plain.warnings)
    return body_of_map(plain, 2 * max(voxel_size, plain.voxel_size))


def _with_symmetry(particle: Particle, name: str | None, log: RunLog) -> Particle:
    log.details["symmetry"] = "C1"
    if name is None:
        return particle
    # These import SciPy's optimisers, which a search without symmetry need not wait for.
    from jaxfit.maps.envelope import make_target
    from jaxfit.symmetry.find import usable_symmetry
    from jaxfit.symmetry.operators import POINT_GROUP

    if not re.fullmatch(f"AUTO|{POINT_GROUP}", str(name).upper()):
        raise InputError(
            f"the symmetry {name!r} is no point group; use auto, C2, C3, ..., D2, D3, ..., T, O or I"
        )
    with log.monitor.stage("symmetry"):
        resolution = max(SYMMETRY_DETAIL * particle.radius, particle.body.own_resolution)
        density = density_of(particle.body, resolution, resolution / 3, margin=2 * resolution)
        group, warnings = usable_symmetry(make_target(replace(density, name=particle.name), resolution), name)
    log.hold(warnings)
    if group is None or group.filament:
        return particle
    log.details["symmetry"] = group.name
    return replace(particle, symmetry=group.rotations)
