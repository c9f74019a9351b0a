"""The score of one pose, as a differentiable function."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.api.common import announce, load_pair, make_settings
from jaxfit.api.inputs import MapSource, ModelSource, require_inside
from jaxfit.jobs.results import PoseScore
from jaxfit.jobs.score import score_in_place, score_inputs
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.turns import apply_matrix, rotation_from_vector
from jaxfit.parallel.monitor import Monitor
from jaxfit.refine.rigid import Footprint, PackedMap, score_pose


def score(
    map: MapSource,
    model: ModelSource | DensityMap,
    resolution: float,
    *,
    refine: bool = False,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    _monitor: Monitor | None = None,
    **settings: Any,
) -> PoseScore:
    """The score of `model` as it lies in `map`, or after it is moved to the nearest maximum."""
    chosen = make_settings(settings)
    monitor = _monitor or Monitor()
    scene, thing, body, _ = load_pair(map, model, resolution, chains, min_plddt, mask, fixed, monitor)
    if not isinstance(thing, DensityMap):
        announce(monitor, require_inside(thing, scene.whole.density))
    return score_in_place(scene.target, scene.whole, body, chosen, move=refine)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ScoreInputs:
    """A map and a model made ready for `pose_score`. A pytree: pass it through `jax.jit` as an argument."""

    centre_xyz: np.ndarray  # the model's centre of mass, which rotations turn about
    _axes: np.ndarray
    _grid: PackedMap
    _footprint: Footprint
    _normalised: bool = field(metadata={"static": True})


def prepare_score(
    map: MapSource,
    model: ModelSource | DensityMap,
    resolution: float,
    *,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    **settings: Any,
) -> ScoreInputs:
    """Filter the map and sample the model once, for any number of calls of `pose_score`."""
    chosen = make_settings(settings)
    scene, _, body, _ = load_pair(map, model, resolution, chains, min_plddt, mask, fixed, Monitor())
    grid, footprint = score_inputs(scene.target, body, scene.target.resolution, chosen)
    return ScoreInputs(
        body.input_centre_xyz, body.input_axes, jax.device_put(grid), footprint, chosen.normalised
    )


def pose_score(inputs: ScoreInputs, rotation_vector: jax.Array, shift_xyz: jax.Array) -> jax.Array:
    """The score of the model turned about its centre of mass (axis × radians), then shifted (Å).

    It is the score that `fit` reports, as a pure function: `jax.grad`, `jax.vmap` and `jax.jit` all apply.
    """
    rotation = apply_matrix(
        rotation_from_vector(jnp.asarray(rotation_vector, float)), jnp.asarray(inputs._axes)
    )
    centre_xyz = jnp.asarray(shift_xyz) + inputs.centre_xyz
    return score_pose(inputs._grid, inputs._footprint, rotation, centre_xyz, normalised=inputs._normalised)
