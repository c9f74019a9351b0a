"""Place all copies of several bodies: the confident first, the rest in what density they leave."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jaxfit.jobs.fit import fit_body, make_solutions
from jaxfit.jobs.results import Solution
from jaxfit.jobs.selection import CLASH, Candidate, best_set, clash, overlap_shares
from jaxfit.jobs.verdict import SAME_SHAPE, shares_in_density
from jaxfit.maps.moving import moved_map
from jaxfit.maps.of_body import share_within, solid_of
from jaxfit.maps.residual import without
from jaxfit.maps.symmetry import Symmetry
from jaxfit.maps.target import Target
from jaxfit.models.body import Body
from jaxfit.models.poses import Poses, join_poses
from jaxfit.ops.density_map import DensityMap
from jaxfit.parallel.monitor import Monitor
from jaxfit.refine.joint import refine_jointly
from jaxfit.settings import Settings

IN_DENSITY = 0.5  # of the share inside density that the bodies placed so far have
LEAST_LEAD = 1.0  # a pose with an equal rival is a guess, and a guess is not placed


@dataclass
class _Assembler:
    target: Target
    bodies: Sequence[Body]
    copies: Sequence[int]
    fixed: list[Candidate]
    symmetry: Symmetry | None
    settings: Settings
    monitor: Monitor
    placed: list[Candidate] = field(default_factory=list)

    def left(self) -> list[int]:
        return [
            count - sum(c.copies for c in self.placed if c.model == model)
            for model, count in enumerate(self.copies)
        ]

    def residual(self) -> Target:
        if not self.placed:
            return self.target
        positions_xyz = np.concatenate([c.poses.place(c.body.points_xyz).reshape(-1, 3) for c in self.placed])
        return without(
            self.target,
            positions_xyz,
            np.concatenate([np.tile(c.body.masses, c.copies) for c in self.placed]),
        )

    def search(self, model: int, residual: Target) -> list[Candidate]:
        """Believable poses of one model that clash with nothing in place."""
        body, wanted = self.bodies[model], self.left()[model]
        settings = replace(self.settings, solutions=max(10, wanted + 4))
        found = fit_body(residual, body, settings, self.monitor, second_look=False)
        inside = shares_in_density(self.target, body, found.poses)
        usual = np.median(
            [shares_in_density(self.target, c.body, c.poses).mean() for c in self.placed] or [0]
        )
        candidates = []
        for index, verdict in enumerate(found.evidence.verdicts()[: settings.solutions]):
            poses = self.with_copies(body, found.poses.take([index]))
            stands_out = verdict != "unreliable" and found.evidence.leads[index] >= LEAST_LEAD
            if stands_out and inside[index] >= IN_DENSITY * usual and poses is not None:
                z_score = float(found.evidence.z_scores[index])
                candidates.append(Candidate(model, body, poses.take(slice(wanted)), z_score, verdict))
        return [c for c in candidates if not any(clash(c, other) for other in self.fixed + self.placed)]

    def with_copies(self, body: Body, pose: Poses) -> Poses | None:
        """The pose and its symmetry mates; None if they run into each other."""
        if self.symmetry is None:
            return pose
        orbit = self.symmetry.orbit(pose)
        shares = np.tril(overlap_shares(body, orbit, body, orbit), -1)
        # A symmetric body on the axis is its own mate.
        separate = np.flatnonzero(shares.max(1) < SAME_SHAPE**2 * share_within(body, body.landmarks_xyz))
        return None if (shares[np.ix_(separate, separate)] > CLASH).any() else orbit.take(separate)

    def place_some(self) -> bool:
        """One pass over the models that have copies left, large ones first. Says whether it placed any."""
        residual, doubtful, before = self.residual(), [], len(self.placed)
        for model in sorted(
            np.flatnonzero(self.left()).tolist(), key=lambda model: -self.bodies[model].masses.sum()
        ):
            candidates = self.search(model, residual)
            confident = [candidate for candidate in candidates if candidate.verdict == "confident"]
            doubtful += candidates
            if confident:
                self.placed += best_set(confident, self.left())
                residual = self.residual()
            self.monitor.advance("placing", sum(self.copies) - sum(self.left()), sum(self.copies))
        if len(self.placed) == before and (chosen := best_set(doubtful, self.left())):
            # Nothing is certain: commit to the best-supported model only, and look again.
            self.placed += [
                c for c in chosen if c.model == max(chosen, key=lambda c: c.explained / c.copies).model
            ]
        return len(self.placed) > before


def assemble_bodies(
    target: Target,
    whole: Target,
    bodies: Sequence[Body],
    copies: Sequence[int],
    settings: Settings,
    monitor: Monitor,
    *,
    fixed: Body | None = None,
    symmetry: Symmetry | None = None,
) -> list[list[Solution]]:
    """For each body, the solutions of the copies that could be placed."""
    built = [Candidate(-1, fixed, fixed.input_pose(), 0, "fixed")] if fixed else []
    assembler = _Assembler(target, bodies, copies, built, symmetry, settings, monitor)
    while any(assembler.left()) and assembler.place_some():
        pass
    placed = [replace(c, poses=c.poses.take([copy])) for c in assembler.placed for copy in range(c.copies)]
    if not placed:
        return [[] for _ in bodies]

    poses = join_poses(*(candidate.poses for candidate in placed))
    if settings.refine != "none":
        with monitor.stage("joint refinement"), jax.enable_x64(settings.precision == "double"):
            models = np.array([candidate.model for candidate in placed])
            obstacle = _solid_in_place(fixed) if fixed else None
            poses = refine_jointly(target, obstacle, bodies, models, poses, settings)

    solutions: list[list[Solution]] = [[] for _ in bodies]
    for index in np.argsort(-poses.scores, kind="stable"):
        c = placed[index]
        solutions[c.model] += make_solutions(
            whole, c.body, poses.take([index]), np.array([c.z_score]), [c.verdict]
        )
    return solutions


def _solid_in_place(body: Body) -> DensityMap:
    return moved_map(solid_of(body), body.input_axes, body.input_centre_xyz)
