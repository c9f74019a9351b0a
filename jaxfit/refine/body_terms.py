"""What each body of an assembly adds to the objective: its fit to the map, and its clashes.

A *model* is a shape, and a *body* is one copy of it with a pose. Both measures read the neighbours'
volumes at points that move with the body, so no grid of the whole assembly is ever made, and the cost
grows with the number of contacts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.maps.of_body import solid_of
from jaxfit.maps.template import Template
from jaxfit.models.body import Body
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.scores import Score
from jaxfit.ops.sizes import round_up
from jaxfit.ops.turns import apply_matrix
from jaxfit.refine.footprint import Footprint, make_footprint
from jaxfit.refine.moves import RigidPoses
from jaxfit.refine.packed_map import PackedMap, pack_map, pack_maps, stacked

POINTS = 4096  # of each body's footprint
CLASH_WEIGHT = 2.0  # the score that a body would lose if it lay wholly inside another
TOUCHING = 0.5  # `solid_of` has this value where two bodies merely touch


class Crowd(NamedTuple):
    """The bodies of an assembly."""

    models: Any  # (bodies,): of which model each is a copy
    weights: Any  # (bodies,): the root of the mass, scaled to a mean of 1
    neighbours: Any  # (bodies, slots): those that each could touch; -1 in an empty slot


def make_crowd(
    shapes: Sequence[Body], models: np.ndarray, centres_xyz: np.ndarray, slack: float = 0.0
) -> Crowd:
    """Bodies are neighbours if the balls round them come within `slack` Å of each other."""
    sizes = np.sqrt([shapes[model].masses.sum() for model in models])
    radii = np.array([np.linalg.norm(shapes[model].landmarks_xyz, axis=1).max() for model in models])
    apart = np.linalg.norm(centres_xyz[:, None] - centres_xyz, axis=2)
    near = (apart < radii[:, None] + radii + slack) & ~np.eye(len(models), dtype=bool)
    nearest_first = np.argsort(~near, axis=1, kind="stable")[:, : round_up(near.sum(1).max())]
    neighbours = np.where(np.take_along_axis(near, nearest_first, axis=1), nearest_first, -1)
    return Crowd(models, sizes / sizes.mean(), neighbours)


class MapFit(NamedTuple):
    density: PackedMap
    templates: PackedMap  # one for each model
    footprints: Footprint  # likewise

    def of_body(self, score: Score, crowd: Crowd, poses: RigidPoses, body: jax.Array) -> jax.Array:
        """The score between the map and the density of the whole assembly, under this body's mask.

        So a neighbour's density explains the map where the two meet, and no longer pulls the body in.
        """
        model = crowd.models[body]
        points_xyz, mask = (
            _placed(poses, body, self.footprints.points_xyz[model]),
            self.footprints.mask[model],
        )
        modelled = _sum_at(self.templates, crowd, poses, jnp.append(crowd.neighbours[body], body), points_xyz)
        return score.of_values(modelled * (mask > 0), mask, self.density.at(points_xyz))


def make_map_fit(filtered: DensityMap, templates: Sequence[Template]) -> MapFit:
    footprints = stacked([make_footprint(template, POINTS) for template in templates])
    return MapFit(pack_map(filtered), pack_maps([template.density for template in templates]), footprints)


class Clashes(NamedTuple):
    obstacle: PackedMap  # the solid of what is fixed
    solids: PackedMap  # one for each model
    landmarks_xyz: Any  # (models, 3, landmarks)

    def of_body(self, crowd: Crowd, poses: RigidPoses, body: jax.Array) -> jax.Array:
        """The mean square depth of the body's landmarks in others: 0 if they touch, 1 if it is inside."""
        landmarks_xyz = _placed(poses, body, self.landmarks_xyz[crowd.models[body]])
        depths = _sum_at(self.solids, crowd, poses, crowd.neighbours[body], landmarks_xyz)
        depths += self.obstacle.at(landmarks_xyz)
        return jnp.mean((jnp.maximum(depths - TOUCHING, 0) / (1 - TOUCHING)) ** 2)


def make_clashes(shapes: Sequence[Body], obstacle: DensityMap | None, dtype: Any) -> Clashes:
    return Clashes(
        pack_map(obstacle or DensityMap(np.zeros((1, 1, 1), dtype), 1.0), at_least=0),
        pack_maps([solid_of(shape) for shape in shapes]),
        np.stack([shape.landmarks_xyz.T for shape in shapes]).astype(dtype),
    )


def _placed(poses: RigidPoses, body: jax.Array, points_xyz: jax.Array) -> jax.Array:
    """Points (3, n) from about the body's centre to the map's frame."""
    return apply_matrix(poses.rotations[body], points_xyz) + poses.centres_xyz[body, :, None]


def _sum_at(
    maps: PackedMap, crowd: Crowd, poses: RigidPoses, bodies: jax.Array, points_xyz: jax.Array
) -> jax.Array:
    """Σ over `bodies` b of maps[model of b](R_bᵀ (x − centre_b)), at points x (3, n) of the map's frame."""

    def of_body(body: jax.Array) -> jax.Array:
        own_xyz = apply_matrix(poses.rotations[body].T, points_xyz - poses.centres_xyz[body, :, None])
        return (body >= 0) * maps.member(crowd.models[body]).at(own_xyz)

    return jax.vmap(of_body)(bodies).sum(0)
