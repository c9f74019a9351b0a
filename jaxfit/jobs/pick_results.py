"""What `pick` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxfit.io.grids import SparseMap
from jaxfit.jobs.cut_off import CutOff
from jaxfit.ops.density_map import DensityMap
from jaxfit.summaries import Summary, summarised


class Slice(NamedTuple):
    """A picture of a slab across the beam, as thick as a particle."""

    label: str
    pixels: np.ndarray  # (rows, columns), of bytes
    marks: np.ndarray  # (picks in the slab, 2): their columns and rows
    mark_radius: float  # pixels


@summarised
@dataclass(frozen=True, eq=False)
class Picks:
    """The particles of one tomogram, best first.

    Attributes:
        name: What the tables call the tomogram.
        positions_xyz: The centres of mass, in the tomogram's voxels. Its first voxel is at 0, 0, 0.
        rotations: Each turns the model, about its centre of mass, as the particle lies.
        scores: In standard deviations of the noise.
        false_chances: For each pick, the estimated chance that it belongs to the background.
        cut_off: The score above which a peak is more likely a particle than not; infinite if none is.
        contrast: "dark" or "bright".
        details: What run.json says of this tomogram.
    """

    name: str
    positions_xyz: np.ndarray
    rotations: np.ndarray
    scores: np.ndarray
    false_chances: np.ndarray
    cut_off: float
    contrast: str
    details: dict[str, Any]
    # For the files and the report.
    shape_xyz: tuple[int, ...]
    voxel_size: float
    exact_scores: SparseMap
    peak_scores: np.ndarray
    populations: CutOff
    slices: list[Slice]
    average: DensityMap

    @property
    def false_share(self) -> float:
        """The estimated share of the picks that are false."""
        return float(self.false_chances.sum() / max(len(self.scores), 1))

    def score_map(self) -> DensityMap:
        """The best score of all rotations at each voxel that was scored exactly, and 0 at the others."""
        shape_zyx, voxel_size, origin_xyz, flat_voxels, scores = self.exact_scores
        values_zyx = np.zeros(shape_zyx, np.float32)
        values_zyx.flat[flat_voxels] = scores
        return DensityMap(values_zyx, voxel_size, origin_xyz, f"scores of {self.name}")

    def _summary(self) -> Summary:
        facts = {"name": self.name, "picks": len(self.scores), "cut_off": self.cut_off}
        rows = (
            {"score": score, "position_xyz": xyz}
            for score, xyz in zip(self.scores, self.positions_xyz, strict=True)
        )
        return Summary(facts | {"false_share": self.false_share, "contrast": self.contrast}, rows)


PARTS_OF_PICKS = Picks, SparseMap, CutOff, Slice, DensityMap  # the classes that travel between processes


@summarised
@dataclass(frozen=True, eq=False)
class PickResult:
    """What `jaxfit.pick` found.

    Attributes:
        tomograms: The picks of each, in the order given.
        template: The model's density, with its centre of mass on the voxel `shape // 2`.
        average: The picks, turned back and averaged on the same grid, with protein bright.
        details: What run.json says of the whole run.
        seconds: For each stage.
        warnings: Each as one line.
    """

    tomograms: Sequence[Picks]
    template: DensityMap
    average: DensityMap
    details: dict[str, Any]
    seconds: dict[str, float]
    warnings: tuple[str, ...]
    relion5: bool
    input_paths: tuple[Path, ...]

    def _summary(self) -> Summary:
        facts = {"tomograms": len(self.tomograms), "picks": sum(len(one.scores) for one in self.tomograms)}
        return Summary(facts, (one._summary().facts for one in self.tomograms), self.warnings)
