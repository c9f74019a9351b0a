"""What saved state knows a score by."""

import numpy as np

from jaxfit import ops
from jaxfit.parallel import devices
from jaxfit.parallel.monitor import digest
from jaxfit.settings import CHOICES, Settings


def score_identity(settings: Settings, voxel_size: float, resolution: float) -> str:
    """The paper's scores go by name. One's own may be edited between runs, so it goes by what it gives."""
    if settings.score in CHOICES["score"]:
        return str(settings.score)
    rng = np.random.default_rng(0)
    volume, template, mask = rng.normal(size=(12,) * 3), rng.random((7,) * 3), rng.random((7,) * 3)
    probe = devices.jitted(ops.correlate, score=settings.scorer, voxel_size=voxel_size, resolution=resolution)
    return digest(str(settings.score), np.asarray(probe(volume, template, mask)))
