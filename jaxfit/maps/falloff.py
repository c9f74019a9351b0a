"""Where a curve over Fourier shells falls off."""

import numpy as np

from jaxfit.ops.filters import SIGMA_PER_RESOLUTION

# Decades of power that the Gaussian of a simulated map takes away at the frequency 1/R: 1.43.
GAUSSIAN_DROP = float((2 * np.pi * SIGMA_PER_RESOLUTION) ** 2 / np.log(10))
CLIFF_WIDTH = 1.15  # the ratio of frequencies across the edge of a low-pass filter
CLIFF_DROP = 0.8  # decades lost across it, beyond what the slope before it explains

# log₁₀ of a protein's power per Da, |Σ m exp(2πi f·x)|² / Σ m, at these lengths 1/f in Å. It is the median
# of fifteen structures of 19 to 780 kDa, most of which lie within 0.2 of it: Porod's law of the surface down
# to 20 Å, the packing of helices at 10 Å, and of strands at 4.7 Å.
_LENGTHS = np.array([3.2, 3.9, 4.5, 5.0, 5.6, 6.5, 7.7, 9.3, 11.5, 15.0, 20.0, 27.0, 40.0, 60.0, 100.0])
_LOG_POWERS = np.array(
    [1.13, 1.25, 1.34, 1.32, 1.18, 1.14, 1.24, 1.47, 1.67, 1.76, 1.91, 2.36, 2.92, 3.42, 4.08]
)
LONGEST_LENGTH = float(_LENGTHS[-1])  # Å; beyond it the power depends on the molecule's size


def protein_power(frequencies: np.ndarray) -> np.ndarray:
    """The power per Da of a typical protein that is not blurred at all, at frequencies in 1/Å."""
    return 10 ** np.interp(-np.log(frequencies), np.log(_LENGTHS), _LOG_POWERS)


def smoothed(curve: np.ndarray) -> np.ndarray:
    """Each shell averaged with its two neighbours, at half their weight."""
    return np.convolve(np.pad(curve, 1, mode="edge"), [0.25, 0.5, 0.25], "valid")


def crossing(frequencies: np.ndarray, curve: np.ndarray, level: float) -> float:
    """The frequency at which the curve falls below the level for two shells running; or else the last."""
    below = curve < level
    lasting = np.flatnonzero(below & np.append(below[1:], True))
    if not len(lasting) or lasting[0] == 0:
        return float(frequencies[0 if len(lasting) else -1])
    pair = [lasting[0], lasting[0] - 1]
    return float(np.interp(level, curve[pair], frequencies[pair]))


def falloff_frequency(frequencies: np.ndarray, gains: np.ndarray) -> float:
    """Where a map's power, as a multiple `gains` of an unblurred molecule's, has fallen as at 1/R.

    That is `GAUSSIAN_DROP` below the highest gain at any lower frequency, which serves Gaussian blurs and
    sharpened maps alike. An unsharpened map falls that far too soon; if the edge of its low-pass filter
    follows within an octave, that edge is the answer.

    Args:
        frequencies: Ascending, in 1/Å, shape (shells,).
        gains: Of the same shape, on any scale.
    """
    logs = smoothed(np.log10(np.maximum(gains, 1e-12 * gains.max() + np.finfo(float).tiny)))
    fallen = crossing(frequencies, logs - np.maximum.accumulate(logs), -GAUSSIAN_DROP)
    before, here, after = (
        np.interp(frequencies * CLIFF_WIDTH**step, frequencies, logs) for step in (-1, 0, 1)
    )
    # A Gaussian loses CLIFF_WIDTH² times as much in each such step as in the last.
    excess = (here - after) - CLIFF_WIDTH**2 * np.maximum(before - here, 0)
    cliffs = np.flatnonzero((frequencies > fallen) & (frequencies < 2 * fallen) & (excess > CLIFF_DROP))
    return float(frequencies[cliffs[0]] * CLIFF_WIDTH**0.5) if len(cliffs) else fallen
