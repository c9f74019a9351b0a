"""Refinement of many bodies at once, against the map and against each other."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.maps.of_body import solid_of
from jaxfit.maps.template import Template
from jaxfit.models.body import Body
from jaxfit.models.poses import Poses
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.sampling import PackedVolume
from jaxfit.ops.scores import kernel_and_weights, score_values
from jaxfit.ops.sizes import pad_to, round_up
from jaxfit.ops.turns import apply_matrix
from jaxfit.refine.rigid import (
    Footprint,
    PackedMap,
    PoseArrays,
    climb,
    displace,
    make_footprint,
    pack_map,
    sample_map,
)

POINTS, STEPS = 4096, 30
CLASH_WEIGHT = 2.0  # the score that a body would lose if it lay wholly inside another
TOUCHING = 0.5  # `solid_of` has this value where two bodies merely touch


class _Assembly(NamedTuple):
    """`templates`, `solids`, `footprints` and `landmarks_xyz` have a leading axis over the models."""

    map: PackedMap
    obstacle: PackedMap  # the solid of what is fixed
    templates: PackedMap
    solids: PackedMap
    footprints: Footprint
    landmarks_xyz: np.ndarray
    models: np.ndarray  # (bodies,)
    weights: np.ndarray  # (bodies,), of mean 1
    neighbours: np.ndarray  # (bodies, slots); -1 for an empty slot


def refine_jointly(
    level: DensityMap,
    obstacle: DensityMap | None,
    bodies: Sequence[Body],
    templates: Sequence[Template],
    models: np.ndarray,
    poses: Poses,
) -> Poses:
    """Pose i is of `bodies[models[i]]`. Returned scores compare the map with the whole assembly's density
    under each body, so a neighbour's density explains the map there and no longer pulls the body in."""
    dtype = level.values_zyx.dtype
    sizes = np.sqrt([bodies[model].masses.sum() for model in models])
    radii = np.array([np.linalg.norm(bodies[model].landmarks_xyz, axis=1).max() for model in models])
    apart = np.linalg.norm(poses.centres_xyz[:, None] - poses.centres_xyz, axis=2)
    near = (apart < radii[:, None] + radii) & ~np.eye(len(models), dtype=bool)
    slots = min(len(models), round_up(near.sum(1).max()))
    order = np.argsort(~near, axis=1, kind="stable")[:, :slots]
    assembly = _Assembly(
        pack_map(level),
        pack_map(obstacle or DensityMap(np.zeros((1, 1, 1), dtype), 1.0), at_least=0),
        _stack([template.density for template in templates]),
        _stack([solid_of(body) for body in bodies]),
        jax.tree.map(
            lambda *parts: np.stack(parts), *(make_footprint(template, POINTS) for template in templates)
        ),
        np.stack([body.landmarks_xyz.T for body in bodies]).astype(dtype),
        models,
        (sizes / sizes.mean()).astype(dtype),
        np.where(np.take_along_axis(near, order, axis=1), order, -1),
    )
    found = _refine(
        assembly, poses.rotations.astype(dtype), poses.centres_xyz.astype(dtype), templates[0].normalised
    )
    return Poses(*(np.array(field, float) for field in found))


def _stack(maps: Sequence[DensityMap]) -> PackedMap:
    grids = [pack_map(density, at_least=0) for density in maps]
    size = max(len(grid.volume.flat) for grid in grids)
    grids = [
        grid._replace(volume=PackedVolume(pad_to(np.asarray(grid.volume.flat), size), grid.volume.shape_zyx))
        for grid in grids
    ]
    return jax.tree.map(lambda *parts: np.stack(parts), *grids)


@partial(jax.jit, static_argnames="normalised")
def _refine(
    assembly: _Assembly, rotations: jax.Array, centres_xyz: jax.Array, normalised: bool
) -> tuple[jax.Array, ...]:
    footprints = jax.tree.map(lambda field: field[assembly.models], assembly.footprints)
    whitening = footprints.whitening / jnp.sqrt(assembly.weights)[:, None, None]

    def measure(turns: jax.Array, centres: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each body's score and clash."""

        def total(grids: PackedMap, others: jax.Array, points_xyz: jax.Array) -> jax.Array:
            def one(other: jax.Array) -> jax.Array:
                model = assembly.models[other]
                volume = PackedVolume(
                    grids.volume.flat.ravel(),
                    grids.volume.shape_zyx[model],
                    model * grids.volume.flat.shape[1],
                )
                grid = PackedMap(volume, grids.origin_xyz[model], grids.voxel_size[model])
                return (other >= 0) * sample_map(
                    grid, apply_matrix(turns[other].T, points_xyz - centres[other, :, None])
                )

            return jax.vmap(one)(others)

        def of_body(
            body: jax.Array, footprint: Footprint, neighbours: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            points_xyz, landmarks_xyz = (
                apply_matrix(turns[body], own) + centres[body, :, None]
                for own in (jnp.asarray(footprint.points_xyz), assembly.landmarks_xyz[assembly.models[body]])
            )
            modelled = total(assembly.templates, jnp.append(neighbours, body), points_xyz).sum(0) * (
                footprint.weights > 0
            )
            kernel, weights = kernel_and_weights(
                modelled, jnp.asarray(footprint.weights), normalised=normalised
            )
            score = score_values(kernel, weights, sample_map(assembly.map, points_xyz), normalised=normalised)
            depth = total(assembly.solids, neighbours, landmarks_xyz).sum(0) + sample_map(
                assembly.obstacle, landmarks_xyz
            )
            return score, jnp.mean((jnp.maximum(depth - TOUCHING, 0) / (1 - TOUCHING)) ** 2)

        return jax.vmap(of_body)(jnp.arange(len(turns)), footprints, jnp.asarray(assembly.neighbours))

    def score_and_slope(poses: PoseArrays) -> tuple[jax.Array, jax.Array]:
        def objective(steps: jax.Array) -> jax.Array:
            scores, clashes = measure(*jax.vmap(displace)(whitening, *poses, steps))
            return jnp.sum(assembly.weights * (scores - CLASH_WEIGHT * clashes))

        score, slopes = jax.value_and_grad(objective)(jnp.zeros((len(rotations), 6), rotations.dtype))
        # Every body gets the one shared score, so that all keep the same step as their best.
        return jnp.full(len(slopes), score / len(slopes)), slopes

    best = climb(score_and_slope, whitening, (rotations, centres_xyz), jnp.int32(STEPS))[:2]
    return *best, measure(*best)[0]
