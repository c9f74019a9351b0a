"""What a validation finds. A number that cannot be measured is NaN."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfit.chemistry.results import FIGURES, ChainSequence, Fault, Stereochemistry
from jaxfit.ops.density_map import DensityMap
from jaxfit.summaries import Summary, picked, summarised

POOR_FIT = 0.5  # of the median residue's correlation


class FscCurve(NamedTuple):
    frequencies: np.ndarray  # 1/Å, rising
    correlations: np.ndarray


class ResidueLabels(NamedTuple):
    """Every residue of every model, in the models' order. Waters and ligands are residues too."""

    chains: list[str]
    numbers: list[str]  # with the insertion code, if there is one
    names: list[str]
    first_atoms: np.ndarray  # indices into the models' atoms, laid end to end

    def of_atoms(self, atoms: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.first_atoms, atoms, side="right") - 1

    def name(self, index: int) -> str:
        """As in "A:HIS 87"."""
        return f"{self.chains[index]}:{self.names[index]} {self.numbers[index]}"


class Clashes(NamedTuple):
    pairs: int
    between_chains: int
    per_1000_atoms: float


class Place(NamedTuple):
    """A residue to look at."""

    residue: int  # an index into `Validation.residues`
    problems: tuple[str, ...]  # the gravest first


def poor_fits(labels: ResidueLabels, residue_ccs: np.ndarray) -> Iterator[Fault]:
    """One with no correlation at all is as grave as a wrong hand."""
    measured = residue_ccs[np.isfinite(residue_ccs)]
    if measured.size and (limit := POOR_FIT * np.median(measured)) > 0:
        for residue in np.flatnonzero(residue_ccs < limit):
            cc = residue_ccs[residue]
            yield Fault(
                labels.first_atoms[residue], 3 - 2 * max(cc / limit, 0), f"fits poorly, with CC {cc:z.2f}"
            )


def rank_places(labels: ResidueLabels, faults: Iterable[Fault]) -> tuple[Place, ...]:
    """By the sum of the gravities of a residue's faults."""
    ordered = sorted(faults, key=lambda fault: -fault.gravity)
    ends = np.array([(fault.atom, fault.other_atom or 0) for fault in ordered], int).reshape(-1, 2)
    sums, texts = defaultdict[int, float](float), defaultdict[int, list[str]](list)
    for fault, (residue, other) in zip(ordered, labels.of_atoms(ends).tolist(), strict=True):
        sums[residue] += fault.gravity
        texts[residue].append(
            fault.text if fault.other_atom is None else f"{fault.text} {labels.name(other)}"
        )
    return tuple(Place(residue, tuple(texts[residue])) for residue in sorted(sums, key=lambda n: -sums[n]))


@dataclass(frozen=True, eq=False)
class Blob:
    """A connected piece of density that the model does not explain."""

    mass_da: float
    volume: float  # Å³
    position_xyz: np.ndarray  # of its centre of mass
    peak_sigmas: float  # its highest smoothed density, in standard deviations of the noise
    nearest_residue: int  # an index into `Validation.residues`; that of the atom nearest to any part of it
    distance: float  # Å; from that atom to the blob
    mask: DensityMap  # 1 in and near the blob, in a small box


@summarised
@dataclass(frozen=True, eq=False, kw_only=True)
class Validation(Stereochemistry):
    """The agreement of placed models with a map, and their stereochemistry."""

    cc_mask: float
    fsc_05: float  # Å
    fsc_05_is_limit: bool  # the curve is still above 0.5 at its last shell, which `fsc_05` then gives
    q_score: float
    explained: float
    clashes: Clashes | None  # None if the model has no atoms but beads
    places: tuple[Place, ...]  # the worst first
    voxel_size: float  # Å; refined, where that was done
    header_voxel_size: float  # Å; that of the map as it was read, at which everything is measured
    fitted_b_factor: float  # Å²; given to the atoms whose file has none
    model_mass_da: float
    fsc: FscCurve
    residues: ResidueLabels
    residue_ccs: np.ndarray
    residue_q_scores: np.ndarray
    difference: DensityMap
    difference_level: float  # a contour for it
    blobs: tuple[Blob, ...]  # heaviest first
    notes: tuple[str, ...]  # where the numbers depart from their published definitions
    sequences: tuple[ChainSequence, ...] = ()  # one for each chain that has amino acids

    def residue_name(self, index: int) -> str:
        """As in "A:HIS 87"."""
        return self.residues.name(index)

    def numbers(self) -> dict[str, float | int | bool | None]:
        """The single numbers, as validation.json holds them: rounded, and None where there is none."""

        def plain(value: float, digits: int) -> float | None:
            return round(float(value), digits) if np.isfinite(value) else None

        return {
            "cc_mask": plain(self.cc_mask, 4),
            "fsc_05": plain(self.fsc_05, 2),
            "q_score": plain(self.q_score, 4),
            "explained": plain(self.explained, 3),
            "clashes": self.clashes.pairs if self.clashes else None,
            "voxel_size": plain(self.voxel_size, 5),
            "header_voxel_size": plain(self.header_voxel_size, 5),
            "fsc_05_is_limit": self.fsc_05_is_limit,
            "clashes_between_chains": self.clashes.between_chains if self.clashes else None,
            "clashes_per_1000_atoms": plain(self.clashes.per_1000_atoms, 2) if self.clashes else None,
            "fitted_b_factor": plain(self.fitted_b_factor, 1),
            "model_mass_da": round(self.model_mass_da),
            "unexplained_mass_da": round(sum(blob.mass_da for blob in self.blobs)),
            "blobs": len(self.blobs),
            **{name: plain(getattr(self, name), 2) for name in FIGURES},
        }

    def _summary(self) -> Summary:
        rows = (
            {
                "blob": number,
                **picked(blob, "mass_da", "position_xyz", "distance"),
                "nearest_residue": self.residue_name(blob.nearest_residue),
            }
            for number, blob in enumerate(self.blobs, 1)
        )
        facts = picked(self, "cc_mask", "fsc_05", "q_score", "explained", "clashscore")
        return Summary(facts | {"blobs": len(self.blobs)}, rows, self.notes)
