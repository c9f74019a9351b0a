"""Find a helix: one long screw fixes the axis, and is then divided into the steps between subunits."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from jaxfit.runtime import threads, workers
from jaxfit.symmetry import axes
from jaxfit.symmetry.operators import (
    HIGHEST_ORDER,
    LEAST_RISE,
    Filament,
    Frame,
    Screw,
    Symmetry,
    frame_along,
    turns_about_z,
    upward,
)
from jaxfit.symmetry.particle import (
    MOST_POINTS,
    SEARCH_VOXELS,
    Agreement,
    Detail,
    Particle,
    Trial,
    descent,
    judge,
)
from jaxfit.symmetry.refining import PlacedScrew, refine_screw

CYLINDERS = 8  # on which the filament is read; each holds an equal share of its volume
# The rises among which the strongest screw is sought, as shares of the length. They are far from the
# identity's peak, leave most of the filament overlapping itself, and hold a multiple of any shorter rise.
FAR_RISES = (0.2, 0.4)
WIDE_TWIST_RAD = np.pi / 3  # from which a misplaced axis moves a copy by at least as much as it is off
ON_LATTICE = 0.85  # of the strongest screw's correlation, which every other true screw has too
CHANCE_ERRORS = 3  # standard errors by which the weakest of a few equal peaks may lie below the strongest
CELL = 0.5  # resolution lengths between readings whose noise is independent
MOST_STEPS = 500  # into which the strongest screw is divided
STATED_TWIST_RAD, STATED_RISE_SHARE = np.radians(2), 0.06  # how far off a stated screw may be


class ScrewTable(NamedTuple):
    """Correlations by rise and twist, with row i at `i * rise_step` Å and the columns round a full turn."""

    correlations: np.ndarray  # (rises, twists)
    rise_step: float
    cells: float  # the independent readings behind the correlation of a far screw

    @property
    def length(self) -> float:
        return (len(self.correlations) - 1) * self.rise_step

    def read(self, twists_rad: np.ndarray, rises: np.ndarray) -> np.ndarray:
        columns = twists_rad / (2 * np.pi) * self.correlations.shape[1]
        index = np.broadcast_arrays(rises / self.rise_step, columns)
        return ndimage.map_coordinates(self.correlations, index, order=3, mode="grid-wrap")

    def strongest(self) -> Screw:
        """The best of the far screws."""
        return self._best(self.correlations, FAR_RISES[0], 0.0)

    def strongest_wide(self) -> Screw:
        """The best screw of wide twist, however short. The flank of a narrower one does not count."""
        crest = self.correlations == ndimage.maximum_filter1d(self.correlations, 3, axis=1, mode="wrap")
        return self._best(np.where(crest, self.correlations, -1.0), 0.0, WIDE_TWIST_RAD)

    def _best(self, scores: np.ndarray, least_rise_share: float, least_twist_rad: float) -> Screw:
        rows, columns = scores.shape
        first, last = round(least_rise_share * rows), round(FAR_RISES[1] * rows)
        twists_rad = 2 * np.pi * fft.fftfreq(columns)
        allowed = np.where(abs(twists_rad) >= least_twist_rad, scores[first : last + 1], -np.inf)
        row, column = np.unravel_index(allowed.argmax(), allowed.shape)
        return Screw(float(twists_rad[column]), float((first + row) * self.rise_step))

    def _least_on_lattice(self, peak: float) -> float:
        """What a true screw reaches if the strongest has this correlation; at least half of that."""
        error = (1 - peak**2) / self.cells**0.5
        return peak - min((1 - ON_LATTICE) * abs(peak) + CHANCE_ERRORS * error, abs(peak) / 2)

    def cyclic_order(self, far: Screw) -> int:
        """The highest n for which the screw is as good after any turn of Cn."""
        orders = np.arange(1, HIGHEST_ORDER + 1)
        turns_rad = 2 * np.pi * np.arange(HIGHEST_ORDER) / orders[:, None]
        scores = self.read(far.twist_rad + turns_rad, np.array(far.rise)).min(1)
        return int(orders[scores >= self._least_on_lattice(scores[0])].max())

    def generator(self, far: Screw, cyclic_order: int) -> tuple[Screw, int]:
        """The screw of smallest rise of which `far` is a multiple, and which multiple that is.

        If far = (A, Z) is k steps, then a step is ((A + 2π j / n) / k, Z / k) for a whole j < k, with n
        the cyclic order. Each is scored by its weakest multiples round `far`, where the noise's own
        correlation does not reach. Its twist is returned within ±π / n.
        """
        most = int(np.clip(far.rise / LEAST_RISE, 1, MOST_STEPS))
        rows, wraps = np.tril_indices(most)
        steps, sector_rad = rows + 1, 2 * np.pi / cyclic_order
        twists_rad, rises = (far.twist_rad + wraps * sector_rad) / steps, far.rise / steps
        # One step tells a lattice from a finer one, and uneven shares of the way tell it from a peak's flank.
        shares = np.array([[-0.5], [-0.37], [-0.19], [0.07], [0.29], [0.43]])
        multiples = np.vstack([np.rint(shares * steps), np.minimum(rows, 1), -np.minimum(rows, 1)])
        values = self.read(far.twist_rad + multiples * twists_rad, far.rise + multiples * rises)
        scores = np.sort(values, axis=0)[:2].mean(0)
        # The strands of an amyloid are only a ripple on a ridge of screws. The finest steps trace its floor.
        peak, floor = scores[0], scores[steps == most].max()
        least = min(peak, max(self._least_on_lattice(peak), (peak + floor) / 2))
        best = np.where(steps == steps[scores >= least].max(), scores, -np.inf).argmax()
        twist_rad = (twists_rad[best] + sector_rad / 2) % sector_rad - sector_rad / 2
        return Screw(float(twist_rad), float(rises[best])), int(steps[best])

    def best_near(self, stated: Screw) -> tuple[Screw, int]:
        """The screw near a stated one whose multiples agree best, and how many steps make a far screw."""
        steps = max(1, int(FAR_RISES[1] * self.length / stated.rise))
        multiples = np.unique(np.linspace(1, steps, 8).round())[:, None, None]
        # At the last multiple, neighbouring trials are half a cell of the table apart.
        twist_step_rad, rise_step = np.pi / self.correlations.shape[1] / steps, self.rise_step / 2 / steps
        twists_rad = stated.twist_rad + _either_side(STATED_TWIST_RAD, twist_step_rad)
        rises = stated.rise + _either_side(STATED_RISE_SHARE * stated.rise, rise_step)
        scores = self.read(multiples * twists_rad, multiples * rises[:, None]).mean(0)
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        return Screw(float(twists_rad[column]), float(rises[row])), steps


def screw_table(detail: Detail, frame: Frame, points_xyz: np.ndarray) -> ScrewTable:
    """For the stretch of the filament that the points fill.

    The detail f is read on cylinders, shape (radii, heights, angles), less its mean round each ring, and
    w is 1 where that is inside the box. With ⋆ for correlation over height and angle, summed over radii,

        table = (f ⋆ f) / sqrt((f² ⋆ w) (w ⋆ f²)).
    """
    step, heights = detail.density.voxel_size, frame.heights(points_xyz)
    radii = np.quantile(frame.radii(points_xyz), (np.arange(CYLINDERS) + 0.5) / CYLINDERS)
    rows = heights.min() + step * np.arange(max(4, int(np.ptp(heights) / step)))
    count = fft.next_fast_len(16 + int(2 * np.pi * radii[-1] / step), real=True)
    correlations = workers.call(_screw_correlations, *detail.read_rings(frame, radii[:, None], rows, count))
    overlap_volume = np.pi * (radii[-1] ** 2 - radii[0] ** 2) * np.ptp(heights) * (1 - FAR_RISES[1])
    return ScrewTable(correlations, step, 1 + overlap_volume / (CELL * detail.resolution) ** 3)


def _screw_correlations(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    values, (_, rows, count) = values.astype(float) * seen, values.shape
    values -= seen * values.sum(-1, keepdims=True) / np.maximum(seen.sum(-1, keepdims=True), 1)

    shape = (fft.next_fast_len(2 * rows), count)  # heights do not wrap round, and angles do
    relief, squares, weights = (fft.rfft2(part, shape) for part in (values, values**2, seen))
    products, lower, upper = (
        fft.irfft2((first.conj() * second).sum(0), shape)[:rows]
        for first, second in ((relief, relief), (squares, weights), (weights, squares))
    )
    slight = 1e-3 * lower[0, 0] + 1e-30  # keeps screws with no overlap at zero
    return products / np.sqrt(np.maximum(lower, slight) * np.maximum(upper, slight))


def _either_side(reach: float, step: float) -> np.ndarray:
    count = int(np.ceil(reach / step))
    return np.linspace(-reach, reach, 2 * count + 1)


MOST_VOXELS = 256**3  # of the level for the lattice: an amyloid's 4.8 Å must show along 300 Å
END_SHARE = 0.15  # of the volume, left out at each end, where a filament is ragged or fades
COARSE_RADII = 1 / 2  # the resolution at which the search starts, in radii of the filament
AXES_FOLLOWED = 2
HOPELESS = 0.45  # of what noise allows a far screw; a helix that shows reaches 0.9, and most globules 0.3
REFINED_POINTS = 1024
SPARE_POINTS = 4  # times as many are tried as are needed, since some will leave the box
PARALLEL = np.cos(np.radians(10))
LEAST_REACH = 1.5  # resolution lengths; any map resembles itself after a shorter shift
MOST_REPEATS = 4  # of a screw that was refined alone, whose error grows with each
LEAST_PEAK = 0.3  # the correlation of the far screw from which the lattice can be read at a level


class FoundHelix(NamedTuple):
    symmetry: Symmetry
    agreement: Agreement


class HelixSearch:
    """The search in one particle, given the axis about which it is roundest.

    Unless a helix `is_stated`, far screws that are all hopeless at one level are not followed to finer ones.
    One that found no hold, and so has a correlation of 0, may lie on a tube that is smooth at that level.
    """

    def __init__(self, particle: Particle, roundest: Frame, *, is_stated: bool) -> None:
        self.particle, self.finest = particle, particle.finest_level(SEARCH_VOXELS)
        self.roundest = roundest
        starts = axes.inertia_axes(particle)
        radius = min(float(frame.radii(particle.points_xyz).mean()) for frame in starts)
        self.quiet = particle.quiet_level(self.finest)
        self.coarsest = max(self.quiet, particle.level_near(COARSE_RADII * radius))
        for level in descent(self.coarsest, self.quiet):
            # The roundest axis is tried at every level, since a tube is smooth at the coarse ones.
            found = threads.side_by_side(partial(self._strongest, level), [roundest, *starts])
            found.sort(key=lambda placed: -placed.correlation)
            starts = [placed.frame for placed in found[:AXES_FOLLOWED]]
            signal = 1 - particle.detail(level).noise_share(particle.points_xyz[:MOST_POINTS])
            if not is_stated and all(0 < one.correlation < HOPELESS * signal for one in found):
                break
        self.far = found[0]

    def is_helical(self) -> bool:
        """Whether the long screw is real, which is known before the finest levels are made."""
        frame, screw, _ = self.far
        steps = self._steps_to_judge(screw)
        return self.agreement(frame, screw, steps if steps <= MOST_REPEATS else 1, 1).real

    def helix(self, stated: Screw | None = None) -> FoundHelix:
        """The helix that fits best, however poorly; near the stated screw, if there is one."""
        particle, (frame, far, _) = self.particle, self.far
        for level in range(particle.finest_level(MOST_VOXELS), self.coarsest + 1):
            frame, far, _ = self._strongest(level, self.far.frame)
            table = screw_table(particle.detail(level), frame, self._core_xyz(frame))
            if table.read(np.array([far.twist_rad]), np.array([far.rise]))[0] >= LEAST_PEAK:
                break
        order = table.cyclic_order(far)
        screw, steps = table.best_near(stated) if stated else table.generator(far, order)
        # The more steps, the smaller each one's error.
        longest = max(steps, int(table.length / 2 / screw.rise))
        frame, screw, _ = self._refine(level, frame, screw, _multiples(longest), MOST_POINTS, order)
        screw = screw._replace(rise=max(screw.rise, LEAST_RISE))

        low, high = self._ends(frame)
        frame = frame_along(upward(frame.axis_xyz), frame.centre_xyz + (low + high) / 2 * frame.axis_xyz)
        filament = Filament(screw, order, high - low, particle.box_xyz)
        each_way = math.ceil(filament.length / 2 / screw.rise)
        operators = filament.operators(frame, -each_way, each_way)
        agreement = self.agreement(frame, screw, max(steps, min(longest, self._steps_to_judge(screw))), order)
        symmetry = Symmetry(
            "helical", *operators, frame.centre_xyz, frame.axis_xyz, agreement.correlation, filament
        )
        return FoundHelix(symmetry, agreement)

    def agreement(self, frame: Frame, screw: Screw, steps: int, cyclic_order: int) -> Agreement:
        """Under a few multiples of the screw, up to `steps`, and under the cyclic turn."""
        if steps * screw.rise < LEAST_REACH * self.particle.resolution(self.finest):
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
        coarsest = min(self.coarsest + 1, self.particle.level_near(steps * screw.rise / LEAST_REACH))
        return judge(self.particle, trials, self.finest, coarsest)

    def _steps_to_judge(self, screw: Screw) -> int:
        """The fewest that reach far enough to be judged at the quiet level."""
        return math.ceil(LEAST_REACH * self.particle.resolution(self.quiet) / max(screw.rise, LEAST_RISE))

    def _strongest(self, level: int, frame: Frame) -> PlacedScrew:
        """A far screw and its axis, refined.

        While the axis is misplaced, the strongest screw is nearly a pure shift. That gives the axis its
        direction, but says little about where it lies. So a screw of wide twist decides, if there is one.
        """

        def refined(start: Frame, choose: Callable[[ScrewTable], Screw]) -> PlacedScrew:
            table = screw_table(self.particle.detail(level), start, self._core_xyz(start))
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
        details = [self.particle.detail(k) for k in range(level, max(level, self.quiet) + 1)]
        points_xyz = self._staying_xyz(frame, multiples.max() * screw.rise)[: SPARE_POINTS * count]
        seen = details[-1].covers(frame.repeat(screw, np.append(0, multiples)).move(points_xyz)).all(0)
        points_xyz = points_xyz[seen][:count]
        if len(points_xyz) < axes.SCAN_POINTS:
            return PlacedScrew(frame, screw, 0.0)
        # Each multiple is followed by another turn of the cyclic group, which holds the axis of a slow twist.
        turns = turns_about_z((1 + np.arange(len(multiples))) * 2 * np.pi / cyclic_order)
        refined = refine_screw(details, points_xyz, frame, screw, multiples, turns)
        # With no helix to hold it, a screw slides towards the identity, which fits any map.
        held = refined.screw.rise > screw.rise / 2 or abs(refined.screw.twist_rad) > WIDE_TWIST_RAD
        return refined if held else PlacedScrew(frame, screw, 0.0)

    def _core_xyz(self, frame: Frame) -> np.ndarray:
        return self._staying_xyz(frame, 0.0)

    def _staying_xyz(self, frame: Frame, rise: float) -> np.ndarray:
        """The points that are clear of the filament's ends both before and after a rise."""
        heights = frame.heights(self.particle.points_xyz)
        low, high = np.quantile(heights[:MOST_POINTS], [END_SHARE, 1 - END_SHARE])
        return self.particle.points_xyz.compress((heights >= low) & (heights + rise <= high), 0)

    def _ends(self, frame: Frame) -> tuple[float, float]:
        """The heights between which subunits have their centres.

        The envelope reaches half a subunit further. So these are the ends of an even rod with the same
        quartiles, except at an end that the box cuts.
        """
        heights, cut = frame.heights(self.particle.inside_xyz), frame.heights(self.particle.cut_xyz)
        first, third = np.quantile(heights, [0.25, 0.75])
        low, high = first - (third - first) / 2, third + (third - first) / 2
        reach = self.particle.target.envelope.voxel_size
        return (
            float(heights.min() - reach if (cut < first).any() else low),
            float(heights.max() + reach if (cut > third).any() else high),
        )


def _multiples(steps: int) -> np.ndarray:
    """One step, all of them, and a number between."""
    return np.unique([1, (steps + 1) // 2, steps])
