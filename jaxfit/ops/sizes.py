"""Array sizes rounded up to a few values, so that compiled programs can be reused."""

from functools import cache

import numpy as np


def round_up(size: float, *, per_octave: int = 2) -> int:
    """The next size among 2ᵏ × (1, 1 + 1/per_octave, ...): with two per octave, 64, 96, 128, 192, ..."""
    step = max(1, 2 ** int(np.log2(max(size, 1))) // per_octave)
    return max(1, int(np.ceil(size / step))) * step


def round_down_to_power_of_two(size: float) -> int:
    return 2 ** int(np.log2(max(size, 1)))


def pad_to(array: np.ndarray, size: int, *, axis: int = 0) -> np.ndarray:
    """Append zeros along one axis."""
    padded = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


@cache
def fft_size(size: int) -> int:
    """The next even size with no prime factor above 5."""
    return min(n for odd in (1, 3, 5, 9, 15, 25, 27, 45) for k in range(1, 14) if (n := odd << k) >= size)
