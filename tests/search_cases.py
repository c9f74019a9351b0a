"""The planted map as the engines take it."""

import planted

from jaxfit.jobs.candidates import make_problem
from jaxfit.maps.target import make_target
from jaxfit.models.body import make_body


def body():
    return make_body(planted.model().positions_xyz, planted.model().masses)


def dense_problem(settings, density=None):
    target = make_target(density or planted.density(), planted.RESOLUTION)
    return make_problem(target, body(), planted.RESOLUTION, settings.voxel, settings)
