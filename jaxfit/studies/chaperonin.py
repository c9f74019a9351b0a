"""GroEL–GroES and its map: PDB 1GRU and EMD-1046, files, or stand-ins."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxfit import ops
from jaxfit.api.calls import RunLog
from jaxfit.api.targets import load_target
from jaxfit.errors import InputError
from jaxfit.io.downloads import DownloadError
from jaxfit.io.maps import read_map
from jaxfit.jobs.fit import fit_body
from jaxfit.maps.simulation import point_density
from jaxfit.maps.target import Target
from jaxfit.models.body import make_body
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION
from jaxfit.settings import Settings
from jaxfit.studies.placement import UNUSED_SETTINGS, Copies, chain_ids, make_copies
from jaxfit.studies.structures import load_structure
from jaxfit.studies.study import Options, digest, say
from jaxfit.studies.synthetic import synthetic_chaperonin

MAP_ENTRY = "EMD-1046"


@dataclass(frozen=True, eq=False)
class Chaperonin:
    model: AtomicModel
    target: Target
    label: str
    simulated: bool

    @property
    def inputs(self) -> dict[str, str]:
        atoms, density = digest(self.model.positions_xyz, self.model.masses), self.target.density
        if self.simulated:  # the config says it all, and the last bits differ between machines
            return {"atoms": atoms}
        place = np.array([density.voxel_size, *density.origin_xyz])
        return {"atoms": atoms, "map": digest(density.values_zyx, place)}

    def copies(self, searched: object, expected: object) -> Copies:
        """With the reference in the structure's own frame; `in_map` moves it."""
        return make_copies(self.model, chain_ids(searched), chain_ids(expected))

    def in_map(self, copies: Copies) -> Copies:
        if self.simulated:
            return copies
        rotation, translation_xyz = self._whole_fit
        return replace(copies, reference_xyz=copies.reference_xyz @ rotation.T + translation_xyz)

    @cached_property
    def _whole_fit(self) -> tuple[np.ndarray, np.ndarray]:
        """A map need not share the structure's frame, so the whole structure's fit is the reference."""
        body = make_body(self.model.positions_xyz, self.model.masses)
        rotations, translations_xyz = body.input_transforms(fit_body(self.target, body, Settings()).poses)
        return rotations[0], translations_xyz[0]


def load_chaperonin(options: Options) -> Chaperonin:
    options.refuse(**UNUSED_SETTINGS)
    resolution, source = options.number("resolution"), options.text("map")
    # A synthetic structure belongs in no given map.
    model, label, is_synthetic = load_structure(options, "1GRU", None if source else synthetic_chaperonin)
    density = read_map(source) if source else None
    if density is None and options["structure"] is None and not is_synthetic:
        try:
            density = read_map(MAP_ENTRY)
        except DownloadError as error:
            say(str(error))
    if density is None:
        say(f"Using a simulated map as a stand-in for {MAP_ENTRY}. map=FILE gives a real one.")
    log = RunLog()
    target = load_target(density or _simulate(model, resolution, options.group("simulated")), resolution, log)
    log.wait()
    for warning in log.warnings:
        say(warning)
    name = density.name if density else f"a simulated map (stand-in for {MAP_ENTRY})"
    return Chaperonin(model, target, f"{label} in {name}", simulated=density is None)


def _simulate(model: AtomicModel, resolution: float, options: Options) -> DensityMap:
    """The atoms in the middle of a cubic box, with noise of the signal's own bandwidth."""
    box, voxel, xyz = options.count("box"), options.number("voxel"), model.positions_xyz
    if np.ptp(xyz, axis=0).max() > box * voxel:
        raise InputError(f"{model.name} is wider than the map's {box * voxel:g} Å; raise simulated.box=")
    origin_xyz = tuple((xyz.min(0) + xyz.max(0) - voxel * box) / 2)
    like = DensityMap(np.empty((box,) * 3, np.float32), voxel, origin_xyz)
    values = point_density(xyz, model.masses, resolution, like=like).values_zyx
    white = np.random.default_rng(options.count("seed", least=0)).standard_normal(values.shape, np.float32)
    noise = ops.blur(white, resolution * SIGMA_PER_RESOLUTION / voxel, xp=np)
    level = options["noise"] and options.number("noise", "units of the peak density")
    return replace(
        like, values_zyx=values / values.max() + (level or 0) * noise / noise.std(), name="the map"
    )
