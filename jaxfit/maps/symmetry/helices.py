"""Find a helix: one long screw fixes the axis, and is then divided into the steps between subunits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxfit.maps.symmetry import axes
from jaxfit.maps.symmetry.agreement import Agreement, Trial, judge
from jaxfit.maps.symmetry.geometry import Frame, Screw, frame_along, turns_about_z, upward
from jaxfit.maps.symmetry.lattice import ON_LATTICE, WIDE_TWIST_RAD, ScrewTable, screw_table
from jaxfit.maps.symmetry.names import LEAST_RISE
from jaxfit.maps.symmetry.refinement import POLISHED_POINTS, PlacedScrew, refine_screw
from jaxfit.maps.symmetry.result import Filament, Symmetry
from jaxfit.maps.symmetry.specimen import Specimen, descent

SEARCH_VOXELS = 128**3  # of the finest level at which the axis is sought
MOST_VOXELS = 256**3  # and the lattice: an amyloid's 4.8 Å must show along a filament of 300 Å
END_SHARE = 0.15  # of the volume, left out at each end, where a filament is ragged or fades
COARSE_RADII = 1 / 2  # the resolution at which the search starts, in radii of the filament
AXES_FOLLOWED = 2
REFINED_POINTS = 1024
PARALLEL = np.cos(np.radians(10))
LEAST_REACH = 1.5  # resolution lengths; any map resembles itself after a shorter shift
MOST_REPEATS = 4  # of a screw that was refined alone, whose error grows with each
LEAST_PEAK = 0.3  # the correlation of the far screw from which the lattice can be read at a level


class FoundHelix(NamedTuple):
    symmetry: Symmetry
    agreement: Agreement


class HelixSearch:
    """The search in one specimen, given the axis about which it is roundest."""

    def __init__(self, specimen: Specimen, roundest: Frame) -> None:
        self.specimen, self.finest = specimen, specimen.finest_level(SEARCH_VOXELS)
        self.roundest = roundest
        starts = axes.inertia_axes(specimen)
        radius = min(float(frame.radii(specimen.points_xyz).mean()) for frame in starts)
        self.quiet = specimen.quiet_level(self.finest)
        self.coarsest = max(self.quiet, specimen.level_near(COARSE_RADII * radius))
        for level in descent(self.coarsest, self.quiet):
            # The roundest axis is tried at every level, since a tube is smooth at the coarse ones.
            found = [self._strongest(level, frame) for frame in (roundest, *starts)]
            found.sort(key=lambda placed: -placed.correlation)
            starts = [placed.frame for placed in found[:AXES_FOLLOWED]]
        self.far = found[0]

    def is_helical(self) -> bool:
        """Whether the long screw is real, which is known before the finest levels are made."""
        frame, screw, _ = self.far
        steps = self._steps_to_judge(screw)
        return self.agreement(frame, screw, steps if steps <= MOST_REPEATS else 1, 1).real

    def helix(self, stated: Screw | None = None) -> FoundHelix:
        """The helix that fits best, however poorly; near the stated screw, if there is one."""
        specimen, (frame, far, _) = self.specimen, self.far
        for level in range(specimen.finest_level(MOST_VOXELS), self.coarsest + 1):
            frame, far, _ = self._strongest(level, self.far.frame)
            table = screw_table(specimen.detail(level), frame, self._core_xyz(frame))
            if table.read(np.array([far.twist_rad]), np.array([far.rise]))[0] >= LEAST_PEAK:
                break
        order = table.cyclic_order(far)
        screw, steps = table.best_near(stated) if stated else table.generator(far, order)
        # The more steps, the smaller each one's error.
        longest = max(steps, int(table.length / 2 / screw.rise))
        frame, screw, _ = self._refine(level, frame, screw, _multiples(longest), POLISHED_POINTS, order)
        screw = screw._replace(rise=max(screw.rise, LEAST_RISE))

        low, high = self._ends(frame)
        frame = frame_along(upward(frame.axis_xyz), frame.centre_xyz + (low + high) / 2 * frame.axis_xyz)
        filament = Filament(screw, order, high - low, specimen.box_xyz)
        each_way = math.ceil(filament.length / 2 / screw.rise)
        operators = filament.operators(frame, -each_way, each_way)
        agreement = self.agreement(frame, screw, max(steps, min(longest, self._steps_to_judge(screw))), order)
        symmetry = Symmetry(
            "helical", *operators, frame.centre_xyz, frame.axis_xyz, agreement.correlation, filament
        )
        return FoundHelix(symmetry, agreement)

    def agreement(self, frame: Frame, screw: Screw, steps: int, cyclic_order: int) -> Agreement:
        """Under a few multiples of the screw, up to `steps`, and under the cyclic turn."""
        if steps * screw.rise < LEAST_REACH * self.specimen.resolution(self.finest):
            return Agreement(np.zeros(1), np.ones(1), np.zeros(1))
        # A shift along a smooth tube agrees about any parallel axis, and only the tube's own shows no relief.
        abouts = (
            [frame, self.roundest] if abs(frame.axis_xyz @ self.roundest.axis_xyz) > PARALLEL else [frame]
        )
        trials = [
            Trial(frame.repeat(screw, k[None]), about, self._staying_xyz(frame, k * screw.rise))
            for k in _multiples(steps)
            for about in abouts
        ]
        if cyclic_order > 1:
            turn = frame.place(turns_about_z(np.array([2 * np.pi / cyclic_order])))
            trials.append(Trial(turn, frame, self._core_xyz(frame)))
        coarsest = min(self.coarsest + 1, self.specimen.level_near(steps * screw.rise / LEAST_REACH))
        return judge(self.specimen, trials, self.finest, coarsest)

    def _steps_to_judge(self, screw: Screw) -> int:
        """The fewest that reach far enough to be judged at the quiet level."""
        return math.ceil(LEAST_REACH * self.specimen.resolution(self.quiet) / max(screw.rise, LEAST_RISE))

    def _strongest(self, level: int, frame: Frame) -> PlacedScrew:
        """A far screw and its axis, refined.

        While the axis is misplaced, the strongest screw is nearly a pure shift. That gives the axis its
        direction, but says little about where it lies. So a screw of wide twist decides, if there is one.
        """

        def refined(start: Frame, choose: Callable[[ScrewTable], Screw]) -> PlacedScrew:
            table = screw_table(self.specimen.detail(level), start, self._core_xyz(start))
            return self._refine(level, start, choose(table), np.ones(1), REFINED_POINTS)

        far = refined(frame, ScrewTable.strongest)
        if abs(far.screw.twist_rad) >= WIDE_TWIST_RAD:
            return far
        centred = far.frame._replace(centre_xyz=self._core_xyz(far.frame).mean(0))
        wide = max(
            (refined(start, ScrewTable.strongest_wide) for start in (far.frame, centred)),
            key=lambda placed: placed.correlation,
        )
        if wide.correlation < ON_LATTICE * far.correlation:
            return far
        return refined(wide.frame, ScrewTable.strongest)._replace(frame=wide.frame)

    def _refine(
        self, level: int, frame: Frame, screw: Screw, multiples: np.ndarray, count: int, cyclic_order: int = 1
    ) -> PlacedScrew:
        """At this level and those up to the quiet one, since noise alone can pull the axis Ångströms away."""
        details = [self.specimen.detail(k) for k in range(level, max(level, self.quiet) + 1)]
        points_xyz = self._staying_xyz(frame, multiples.max() * screw.rise)
        seen = details[-1].covers(frame.repeat(screw, np.append(0, multiples)).move(points_xyz)).all(0)
        points_xyz = points_xyz[seen][:count]
        if len(points_xyz) < axes.SCAN_POINTS:
            return PlacedScrew(frame, screw, 0.0)
        refined = refine_screw(details, points_xyz, frame, screw, multiples, cyclic_order)
        # With no helix to hold it, a screw slides towards the identity, which fits any map.
        held = refined.screw.rise > screw.rise / 2 or abs(refined.screw.twist_rad) > WIDE_TWIST_RAD
        return refined if held else PlacedScrew(frame, screw, 0.0)

    def _core_xyz(self, frame: Frame) -> np.ndarray:
        return self._staying_xyz(frame, 0.0)

    def _staying_xyz(self, frame: Frame, rise: float) -> np.ndarray:
        """The points that are clear of the filament's ends both before and after a rise."""
        heights = frame.heights(self.specimen.points_xyz)
        low, high = np.quantile(heights, [END_SHARE, 1 - END_SHARE])
        return self.specimen.points_xyz[(heights >= low) & (heights + rise <= high)]

    def _ends(self, frame: Frame) -> tuple[float, float]:
        """The heights between which subunits have their centres.

        The envelope reaches half a subunit further. So these are the ends of an even rod with the same
        quartiles, except at an end that the box cuts.
        """
        heights, cut = frame.heights(self.specimen.inside_xyz), frame.heights(self.specimen.cut_xyz)
        first, third = np.quantile(heights, [0.25, 0.75])
        low, high = first - (third - first) / 2, third + (third - first) / 2
        reach = self.specimen.target.envelope.voxel_size
        return (
            float(heights.min() - reach if (cut < first).any() else low),
            float(heights.max() + reach if (cut > third).any() else high),
        )


def _multiples(steps: int) -> np.ndarray:
    """One step, all of them, and a number between."""
    return np.unique([1, (steps + 1) // 2, steps])
