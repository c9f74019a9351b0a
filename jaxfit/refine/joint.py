"""Refinement of all bodies of an assembly at once, against the map and against each other.

It minimises Σ weight × (CLASH_WEIGHT × clash − score) over the bodies; body_terms.py has both measures.
Each device measures its own share of the bodies, and all take the same step.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.maps.target import Target
from jaxfit.maps.template import make_template
from jaxfit.models.body import Body
from jaxfit.models.poses import Poses
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.scores import Score
from jaxfit.parallel import sharding
from jaxfit.refine.body_terms import (
    CLASH_WEIGHT,
    Clashes,
    Crowd,
    MapFit,
    make_clashes,
    make_crowd,
    make_map_fit,
)
from jaxfit.refine.climber import climber
from jaxfit.refine.moves import RigidPoses, about_centres
from jaxfit.refine.optimise import Term, minimise
from jaxfit.refine.rungs import refinement_voxel
from jaxfit.settings import Settings

STEPS = 30


class _Task(NamedTuple):
    crowd: Crowd
    fit: MapFit
    clashes: Clashes
    rotations: np.ndarray
    centres_xyz: np.ndarray


def refine_jointly(
    target: Target,
    obstacle: DensityMap | None,
    shapes: Sequence[Body],
    models: np.ndarray,
    poses: Poses,
    settings: Settings,
) -> Poses:
    """At the map's own resolution. Pose i is of `shapes[models[i]]`; `obstacle` is a fixed solid."""
    rung = target.resolution, refinement_voxel(target, target.resolution)
    templates = [make_template(shape, *rung, settings) for shape in shapes]
    task = _Task(
        make_crowd(shapes, models, poses.centres_xyz),
        make_map_fit(target.filtered(*rung, settings).density, templates),
        make_clashes(shapes, obstacle, settings.dtype),
        poses.rotations.astype(settings.dtype),
        poses.centres_xyz.astype(settings.dtype),
    )
    found = sharding.together(_refine_together, task, len(models), score=settings.scorer)
    return Poses(*(np.array(field, float) for field in found))


def _refine_together(task: _Task, own: sharding.Deal, *, score: Score) -> tuple[jax.Array, ...]:
    """On each device, with its `own` bodies. Returns all rotations, centres and scores."""
    crowd = task.crowd
    bodies = jnp.asarray(own.indices)
    weights = crowd.weights[bodies] * own.real

    def own_scores(poses: RigidPoses) -> jax.Array:
        return jax.vmap(partial(task.fit.of_body, score, crowd, poses))(bodies)

    def misfit(poses: RigidPoses) -> jax.Array:
        return -jnp.sum(weights * own_scores(poses))

    def clash(poses: RigidPoses) -> jax.Array:
        return CLASH_WEIGHT * jnp.sum(weights * jax.vmap(partial(task.clashes.of_body, crowd, poses))(bodies))

    # A body that counts for more has a narrower peak in the sum, so it takes shorter steps.
    step_bases = task.fit.footprints.whitening[crowd.models] / jnp.sqrt(crowd.weights)[:, None, None]
    start = about_centres(task.rotations, task.centres_xyz, step_bases)
    best, _ = minimise([_over_devices([misfit, clash])], start, optimiser=climber(), steps=STEPS)
    scores = jnp.zeros(len(crowd.models), weights.dtype).at[bodies].add(own_scores(best) * own.real)
    return best.rotations, best.centres_xyz, sharding.sum_over_devices(scores)


def _over_devices(own_terms: Sequence[Term]) -> Term:
    """The sum of every device's terms, with the sum of their gradients."""

    def with_gradient(poses: RigidPoses) -> tuple[jax.Array, RigidPoses]:
        own = jax.value_and_grad(lambda poses: sum(term(poses) for term in own_terms))(poses)
        return sharding.sum_over_devices(own)

    total = jax.custom_vjp(lambda poses: with_gradient(poses)[0])
    total.defvjp(
        with_gradient, lambda gradient, weight: (jax.tree.map(lambda leaf: weight * leaf, gradient),)
    )
    return total
