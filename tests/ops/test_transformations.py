"""One walk over `jaxfit.ops`: every function under jit, vmap and grad, with its shapes checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError
from scipy.spatial.transform import Rotation
from shapes import checked

from jaxfit import DensityMap, InputError, ops

rng = np.random.default_rng(0)
VOLUME, OTHER, TEMPLATE, MASK = (rng.random(shape) for shape in [(4, 5, 6)] * 2 + [(3, 3, 2)] * 2)
POINTS, PARTNERS, WEIGHTS = rng.uniform(1, 5, (5, 3)), rng.uniform(1, 5, (5, 3)), rng.uniform(1, 2, 5)

# For each function, the arguments that may be traced and those that are static.
CALLS = {
    "blur": ({"volume_zyx": VOLUME, "sigma_voxels": 0.9}, {}),
    "correlate": ({"map_zyx": VOLUME, "template_zyx": TEMPLATE, "mask_zyx": MASK}, {"score": "ncc"}),
    "density": (
        {"positions_xyz": POINTS, "masses": WEIGHTS, "resolution": 5.0, "voxel_size": 1.3}
        | {"origin_xyz": np.array([0.2, -0.4, 0.6])},
        {"shape_zyx": (4, 5, 6)},
    ),
    "fsc": ({"a_zyx": VOLUME, "b_zyx": OTHER}, {}),
    "interpolate": ({"volume_zyx": VOLUME, "index_zyx": POINTS - 1}, {}),
    "kabsch": ({"mobile_xyz": POINTS, "reference_xyz": PARTNERS, "weights": WEIGHTS}, {}),
    "laplacian": ({"volume_zyx": VOLUME}, {}),
    "resample": (
        {
            "volume_zyx": VOLUME,
            "step_voxels": 1.4,
            "first_zyx": np.array([0.1, 0.2, 0.3]),
            "sigma_voxels": 0.5,
        },
        {"shape_zyx": (3, 3, 4)},
    ),
    "rmsd": ({"a_xyz": POINTS, "b_xyz": PARTNERS, "weights": WEIGHTS}, {"superpose": False}),
    "rotate": ({"volume_zyx": VOLUME, "rotation": Rotation.from_rotvec([0.3, -1.2, 2]).as_matrix()}, {}),
    "rotation_from_vector": ({"vector_xyz": np.array([0.3, -1.2, 2])}, {}),
    "rotations": ({}, {"angle_deg": 90}),
}


VARIANTS = [("correlate", {"score": "cc-laplacian"}), ("rmsd", {"superpose": True})]


@pytest.mark.parametrize(
    ("name", "variant"),
    [(name, {}) for name in ops.__all__] + [pytest.param(*case, marks=pytest.mark.slow) for case in VARIANTS],
    ids=str,
)
def test_it_is_pure_and_works_under_jit_vmap_and_grad(name, variant):
    traced, static = CALLS[name][0], CALLS[name][1] | variant
    traced = traced | {"scale": 1.0}  # so that a constant has something to be mapped over too

    def summary(arguments):
        arguments = dict(arguments)
        scale, outputs = arguments.pop("scale"), checked(getattr(ops, name))(**arguments, **static)
        flat = jnp.concatenate([jnp.ravel(output) for output in jax.tree.leaves(outputs)])
        return scale * jnp.sum(flat * jnp.cos(jnp.arange(len(flat))))

    # One nudge for each argument, forwards and backwards, all in one batch.
    directions = {key: np.random.default_rng(1).normal(size=np.shape(value)) for key, value in traced.items()}
    nudges = [(None, 0), *((key, step) for key in traced for step in (1e-6, -1e-6))]
    batch = {
        key: np.stack([value + (key == nudged) * step * directions[key] for nudged, step in nudges])
        for key, value in traced.items()
    }
    with jax.enable_x64():
        assert not jax.make_jaxpr(summary)(traced).effects
        values, slopes = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(summary)))(batch))
        assert float(jax.jit(summary)(traced)) == pytest.approx(values[0], rel=1e-9)
    for key, (ahead, behind) in zip(traced, values[1:].reshape(-1, 2), strict=True):
        assert abs(ahead - behind) > 1e-11, key
        assert np.vdot(slopes[key][0], directions[key]) == pytest.approx((ahead - behind) / 2e-6, rel=1e-4), (
            key
        )


def test_the_shapes_are_really_checked():
    with pytest.raises(TypeCheckError):
        checked(ops.density)(POINTS, WEIGHTS[:4], 5.0, (4, 5, 6), 1.0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.blur(VOLUME[0], 1),
        lambda: ops.correlate(VOLUME, TEMPLATE, MASK[:2]),
        lambda: ops.correlate(VOLUME, TEMPLATE, MASK, "lcc"),
        lambda: ops.density(POINTS.T, WEIGHTS, 5, (4, 5, 6), 1),
        lambda: ops.fsc(VOLUME, TEMPLATE),
        lambda: ops.interpolate(VOLUME, POINTS.T),
        lambda: ops.rotate(VOLUME, ops.rotations(90)),
        lambda: ops.rotations(0),
        lambda: ops.blur(DensityMap(VOLUME, 1.0), 1),
        lambda: ops.blur(VOLUME, (1, 2, 3)),
        lambda: ops.density(POINTS, WEIGHTS, 5, 6, 1),
        lambda: ops.density(POINTS, WEIGHTS, 5, (4, 5, 6), (1, 1, 1)),
        lambda: ops.resample(VOLUME, 8),
        lambda: ops.rotation_from_vector(POINTS),
    ],
)
def test_wrong_arguments_get_one_line(call):
    with pytest.raises(InputError, match=r"^[^\n]+; [^\n]+$"):
        call()
