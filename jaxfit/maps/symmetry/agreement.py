"""Whether a map really has a symmetry."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfit.maps.symmetry.geometry import Frame, Operators, turns_about_z
from jaxfit.maps.symmetry.specimen import QUIET, Detail, Specimen

# The least correlation under every operator: about 0.9 or more if real, and 0.3 to 0.75 for unlike subunits.
REAL = 0.8
TOO_NOISY = 0.7  # noise's share of the variance from which nothing can be told
NOISE_LEFT = 0.125  # the most of a misfit that two levels of blur leave, if it was noise
LEAST_RELIEF = 0.01  # of the detail's variance; a smooth solid gets less than this from its voxels
LEAST_POINTS = 100  # below which a correlation may be chance
POINTS = 2048  # a correlation over them is good to about 0.02
# Turns over which a point's ring is averaged. They are uneven, so that no order looks like a smooth ring.
RING_TURNS = turns_about_z(2 * np.pi * (np.arange(9) + np.arange(9) * 0.618 % 1 * 0.8) / 9)


class Trial(NamedTuple):
    """One operator, and an axis about which the map's average counts for nothing."""

    operator: Operators
    about: Frame
    points_xyz: np.ndarray  # which the operator should keep in the molecule


class Agreement(NamedTuple):
    """For each trial, shape (n,)."""

    correlations: np.ndarray  # with the noise taken out
    noise_shares: np.ndarray  # of the variance that the average about the axis leaves
    reliefs: np.ndarray  # that variance without its noise, as a share of the whole

    @property
    def real(self) -> bool:
        return bool(self.correlations.min() >= REAL and self.reliefs.min() >= LEAST_RELIEF)

    @property
    def correlation(self) -> float:
        """The mean of the weaker half, since up to half of the operators may be a true subgroup's."""
        return float(np.sort(self.correlations)[: (len(self.correlations) + 1) // 2].mean())


def judge(specimen: Specimen, trials: Sequence[Trial], finest: int, coarsest: int) -> Agreement:
    """The agreement at the finest level that is quiet, or else at the least noisy.

    A masked map shows no noise in its solvent. There noise is told by how much two more levels of blur
    take from the misfit: nearly all of it, where a real difference between subunits keeps half or so.
    """

    def at(level: int) -> Agreement:
        return Agreement(*np.array([_compare(specimen.detail(level), trial) for trial in trials]).T)

    noisy = []
    for level in range(finest, max(finest, coarsest) + 1):
        found = at(level)
        if found.noise_shares.max() > QUIET:
            noisy.append(found)
            continue
        if not found.real and level + 2 <= coarsest:
            blurred = at(level + 2)
            if 1 - blurred.correlations.min() < NOISE_LEFT * (1 - found.correlations.min()):
                return blurred
        return found
    return min(noisy, key=lambda found: found.noise_shares.max())


def _compare(detail: Detail, trial: Trial) -> tuple[float, float, float]:
    """One row of an `Agreement`.

    A micelle or a tube is kept by any turn about its axis, so only the relief on it is compared:
    u(x) = f(x) - mean f(S x) over turns S about the axis, and v(x) = f(g x) - mean f(g S x). If noise of
    variance N is independent at the two places, the correlation of the signal is

        <u v> / (V - N),  V = (<u²> + <v²>) / 2.

    N is that of the solvent, but at most V - <u v>: noise that was symmetrised with the map is signal.
    """
    rings_xyz = trial.about.place(RING_TURNS).move(trial.points_xyz[:POINTS])  # (turns, points, 3)
    both_xyz = np.stack([rings_xyz, trial.operator.move(rings_xyz.reshape(-1, 3)).reshape(rings_xyz.shape)])
    seen = detail.covers(both_xyz[0]) & detail.covers(both_xyz[1])
    usable = seen[0] & (seen.sum(0) > 1)
    if usable.sum() < max(LEAST_POINTS, len(usable) / 3):
        return 0.0, 1.0, 0.0
    values, seen = detail.read(both_xyz[:, :, usable]), seen[:, usable]
    here, there = values[:, 0] - (values * seen).sum(1) / seen.sum(0)
    variance = float(here @ here + there @ there) / (2 * len(here))
    if variance == 0:
        return 0.0, 1.0, 0.0
    raw = float(np.mean(here * there)) / variance
    noise_share = min(1.0, 1 - raw, detail.noise_variance * float(np.mean(1 - 1 / seen.sum(0))) / variance)
    correlation = raw / (1 - min(noise_share, TOO_NOISY))
    relief = variance * (1 - noise_share) / float(np.mean(values[:, 0] ** 2) + variance * 1e-6)
    return float(np.clip(correlation, -1, 1)), noise_share, relief if noise_share < TOO_NOISY else 0.0
