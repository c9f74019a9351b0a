"""A filament's correlation with itself under every screw about one axis, and the lattice of its peaks."""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from jaxfit.maps.symmetry.geometry import Frame, Screw
from jaxfit.maps.symmetry.names import HIGHEST_ORDER, LEAST_RISE
from jaxfit.maps.symmetry.specimen import Detail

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
    rings_xyz = frame.rings_xyz(radii[:, None], rows, count)
    seen = detail.covers(rings_xyz)
    values = detail.read(rings_xyz) * seen
    values -= seen * values.sum(-1, keepdims=True) / np.maximum(seen.sum(-1, keepdims=True), 1)

    shape = (fft.next_fast_len(2 * len(rows)), count)  # heights do not wrap round, and angles do
    relief, squares, weights = (fft.rfft2(part, shape) for part in (values, values**2, seen))
    products, lower, upper = (
        fft.irfft2((first.conj() * second).sum(0), shape)[: len(rows)]
        for first, second in ((relief, relief), (squares, weights), (weights, squares))
    )
    slight = 1e-3 * lower[0, 0] + 1e-30  # keeps screws with no overlap at zero
    correlations = products / np.sqrt(np.maximum(lower, slight) * np.maximum(upper, slight))
    overlap_volume = np.pi * (radii[-1] ** 2 - radii[0] ** 2) * np.ptp(heights) * (1 - FAR_RISES[1])
    return ScrewTable(correlations, step, 1 + overlap_volume / (CELL * detail.resolution) ** 3)


def _either_side(reach: float, step: float) -> np.ndarray:
    count = int(np.ceil(reach / step))
    return np.linspace(-reach, reach, 2 * count + 1)
