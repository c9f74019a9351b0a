"""What the public functions return."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxfit.chemistry.results import ChainSequence
from jaxfit.maps.validation.results import Validation
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap
from jaxfit.settings import Settings
from jaxfit.summaries import Summary, picked, summarised


@dataclass(frozen=True, eq=False)
class Solution:
    """One placement. The input's coordinates x go to `rotation @ x + translation_xyz`."""

    score: float
    rotation: np.ndarray
    translation_xyz: np.ndarray
    position_xyz: np.ndarray  # of the centre of mass
    z_score: float
    share_inside: float  # of the atoms, above the map's contour level
    verdict: str  # "confident", "ambiguous", "unreliable" or, after sampling, "undetermined"
    supported: float = math.nan  # the share of residues that the map bears out; NaN if it was not stored
    unsupported: str = ""  # the ranges of the others, as "A:191-376 B:5-20"
    precision: float = math.nan  # Å, over the ensemble; NaN unless the pose was sampled
    margin: float = math.nan  # nats by which a sampled pose beats the best one elsewhere
    sequence: str = ""  # "agrees", "disagrees" or "untested", where the side chains were asked

    def move(self, positions_xyz: Real[np.ndarray, "*points 3"]) -> Float[np.ndarray, "*points 3"]:
        """Where points of the input lie under this placement.

        Args:
            positions_xyz: In Å and in the input's frame, such as the model's `positions_xyz`.
        """
        return positions_xyz @ self.rotation.T + self.translation_xyz


@summarised
@dataclass(frozen=True, eq=False)
class PoseScore:
    """A model scored where it lies, or where local refinement took it."""

    score: float
    start_score: float
    rotation: np.ndarray
    translation_xyz: np.ndarray
    rmsd_moved: float
    share_inside: float
    supported: float = math.nan  # as in a `Solution`
    unsupported: str = ""
    significance: float = math.nan  # 1 is what a wrong model reaches at best; see docs/verdicts.md
    resolution: float = math.nan  # Å, as given or as measured
    sequences: tuple[ChainSequence, ...] = ()  # what the side chains say of each chain

    def _summary(self) -> Summary:
        return Summary(
            picked(self, "score", "share_inside", "supported", "significance", "rmsd_moved", "resolution")
        )


class LinkEnd(NamedTuple):
    row: int | None  # of the result's solutions, bodies or copies, from 0; None for the fixed model
    chain: str  # as in the input
    number: str
    position_xyz: np.ndarray


@dataclass(frozen=True, eq=False)
class MeasuredLink:
    """A cross-link in a result. The first five fields are the table's."""

    protein1: str
    res1: str
    protein2: str
    res2: str
    max_distance: float  # Å
    distance: float  # Å, between the nearest copies; NaN if there are none
    status: str  # "met", "violated", "unplaced", or "missing" if the models lack a residue
    ends: tuple[LinkEnd, LinkEnd] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """What every result says about how it came to be."""

    density: DensityMap  # the map that the solutions lie in
    resolution: float
    contour: float  # a level that outlines the molecule
    settings: Settings
    details: dict[str, Any]  # what was chosen and measured on the way, as in run.json
    seconds: dict[str, float]
    warnings: tuple[str, ...]
    links: tuple[MeasuredLink, ...] = ()  # one for each distinct row of the cross-links, if any were given
    input_paths: tuple[
        Path, ...
    ] = ()  # the files and folders that were named, which writing must not replace

    def _summary_with(
        self, facts: Mapping[str, object], rows: Iterable[Mapping[str, object]] = ()
    ) -> Summary:
        return Summary(
            {"map": self.density.name, "resolution": self.resolution, **facts}, rows, self.warnings
        )


@summarised
@dataclass(frozen=True, eq=False, kw_only=True)
class FitResult(Run):
    model: AtomicModel | DensityMap
    solutions: tuple[Solution, ...]  # best first
    score_map: DensityMap  # the search's best score with the model's centre at each voxel
    background_scores: np.ndarray  # of poses at arbitrary places, which z-scores are taken against
    hand: str  # "given", or "mirrored" if `density` is the input's mirror image
    fixed: AtomicModel | None = None

    def _summary(self) -> Summary:
        best = picked(next(iter(self.solutions), None), "score", "verdict")
        facts = {"model": self.model.name, "solutions": len(self.solutions)}
        facts |= {f"best {name}": value for name, value in best.items()}
        rows = ({"rank": rank, **_cells(solution)} for rank, solution in enumerate(self.solutions, 1))
        return self._summary_with(facts, rows)


@dataclass(frozen=True, eq=False)
class PlacedModel:
    """One copy of a model in an assembly, or a library's model with its best fit."""

    model: AtomicModel
    copy: int  # counted from 1
    solution: Solution | None  # None if it could not be placed
    reason: str = ""  # why not
    rejected: Solution | None = None  # the best pose that it was refused


@dataclass(frozen=True, eq=False)
class Alternative:
    """Another assembly that the map and the links allow."""

    transforms: tuple[tuple[np.ndarray, np.ndarray] | None, ...]  # each body's rotation and translation
    moved: tuple[int, ...]  # the bodies that lie elsewhere than in the best, counted from 0
    excess: float  # its energy above the best, in nats


@summarised
@dataclass(frozen=True, eq=False, kw_only=True)
class AssemblyResult(Run):
    bodies: tuple[PlacedModel, ...]  # in the order of the input
    fixed: AtomicModel | None
    validation: Validation | None = None  # of the fixed model and the placed bodies; None if none is placed
    alternatives: tuple[Alternative, ...] = ()  # best first

    def _summary(self) -> Summary:
        placed = sum(body.solution is not None for body in self.bodies)
        rows = (
            {"model": body.model.name, "copy": body.copy, **_cells(body.solution)} for body in self.bodies
        )
        facts = {"bodies": len(self.bodies), "placed": placed, **picked(self.validation, "cc_mask")}
        return self._summary_with(facts, rows)


@dataclass(frozen=True, eq=False)
class Ranked:
    """A library's model. It is named, not held, so that a large library fits in memory."""

    name: str
    merit: float  # what the ranking goes by
    solution: Solution
    q_value: float = math.nan  # the false-discovery rate at which it is accepted
    fully_fitted: bool = True  # otherwise its pose is from the first pass, and has no z-score or support
    nats: float = math.nan  # by which the side chains favour its sequence over a random one, if it was built


@summarised
@dataclass(frozen=True, eq=False, kw_only=True)
class ScreenResult(Run):
    ranking: tuple[Ranked, ...]  # best first
    best: tuple[PlacedModel, ...]  # the first `settings.solutions` of the ranking, with their atoms
    skipped: tuple[tuple[str, str], ...]  # (name, reason)
    answer: str = ""  # of the first site: "identified", "one of these" or "a relative of"; or "none of these"
    sites: tuple[tuple[str, ...], ...] = ()  # for each part of the map that is explained, its models
    margin: float = math.nan  # nats by which the side chains favour the first site's leader over the second
    fixed: AtomicModel | None = None

    @property
    def explanation(self) -> str:
        """How far the answer goes, in a sentence or two."""
        if not self.sites:
            return "No model fits better than a wrong one can by chance."
        leader = next(entry for entry in self.ranking if entry.name == self.sites[0][0])
        meaning = {
            "agrees": "Its sequence agrees with the side chains in the map.",
            "disagrees": "The map shows this fold, but its side chains are another protein's.",
        }.get(leader.solution.sequence, "Only the fold was identified, since the sequence is untested.")
        if math.isnan(self.margin):
            return meaning
        return f"The side chains put {leader.name} {self.margin:.0f} nats ahead of the next model. {meaning}"

    def _summary(self) -> Summary:
        facts = {
            "ranked": len(self.ranking),
            "answer": self.answer,
            "models": self.sites[0] if self.sites else None,
        }
        rows = (picked(one, "name", "merit", "q_value") | _cells(one.solution) for one in self.ranking)
        return self._summary_with(facts, rows)


def _cells(solution: Solution | None) -> dict[str, object]:
    return picked(solution, "verdict", "score", "z_score", "supported", "position_xyz") or {
        "verdict": "unplaced"
    }


@dataclass(frozen=True, eq=False)
class BuiltDomain:
    """One domain of a built chain."""

    residues: str  # by the input's chain ids and numbers, as "A:2-135 A:410-525"
    residue_count: int
    verdict: str  # "confident", "ambiguous" or "unreliable"
    supported: float  # the share of its residues that the map bears out
    turned_deg: float  # from the start to the result
    rmsd_moved: float  # Å, of its Cα or C4' atoms, from the start to the result
    position_xyz: np.ndarray  # of its centre

    @property
    def chains(self) -> set[str]:
        """Their ids in the input."""
        return {part.rpartition(":")[0] for part in self.residues.split()}


@dataclass(frozen=True, eq=False)
class BuiltCopy:
    """One copy of an input model. If it was not built, it has a reason and no atoms."""

    name: str  # the input's
    copy: int  # counted from 1
    model: AtomicModel | None = None  # refined in the map, without the residues that were left out
    start: AtomicModel | None = None  # the same atoms in the input's shape, placed as one rigid body
    domains: tuple[BuiltDomain, ...] = ()
    left_out: str = ""  # the input's residues that the map does not bear out, as ranges
    unsupported: str = ""  # residues that are written although the map does not bear them out
    reason: str = ""
    rebuilt: str = ""  # loops and ends that were built anew from the map
    sequence: str = ""  # "agrees", "disagrees" or "untested"
    renamed: Mapping[str, str] = field(default_factory=dict)  # the sequences that chains took, by chain id


@summarised
@dataclass(frozen=True, eq=False, kw_only=True)
class BuildResult(Run):
    copies: tuple[BuiltCopy, ...]  # in the order of the input
    fixed: AtomicModel | None
    validation: Validation | None = None  # of what model.cif holds; None if nothing is built

    def _summary(self) -> Summary:
        built = sum(copy.model is not None for copy in self.copies)
        rows = (
            {**picked(copy, "name", "copy"), "verdict": "unbuilt"}
            | picked(domain, "verdict", "residues", "supported", "rmsd_moved")
            | picked(copy, "sequence")
            for copy in self.copies
            for domain in copy.domains or (None,)
        )
        facts = {"copies": len(self.copies), "built": built, **picked(self.validation, "cc_mask")}
        return self._summary_with(facts, rows)


@summarised
@dataclass(frozen=True, eq=False, kw_only=True)
class ValidationResult(Run):
    model: AtomicModel  # as it was given; `pose` takes it to where it was measured
    fixed: AtomicModel | None
    pose: PoseScore
    validation: Validation

    @property
    def solution(self) -> Solution:
        """The pose as the other jobs give one. Nothing was searched, so it has no z-score and no verdict."""
        pose = self.pose
        centre_xyz = np.average(self.model.positions_xyz, axis=0, weights=self.model.masses)
        position_xyz = pose.rotation @ centre_xyz + pose.translation_xyz
        move = pose.rotation, pose.translation_xyz, position_xyz
        return Solution(pose.score, *move, np.nan, pose.share_inside, "", pose.supported, pose.unsupported)

    def _summary(self) -> Summary:
        measures = self.validation._summary()
        facts = {"model": self.model.name, "score": self.pose.score, **measures.facts}
        return self._summary_with(facts, measures.rows)


Result = FitResult | AssemblyResult | BuildResult | ScreenResult | ValidationResult


def validation_of(result: Result) -> Validation | None:
    return getattr(result, "validation", None)
