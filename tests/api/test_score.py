from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import planted
import pytest

import jaxfit
from jaxfit.api.inputs import load_map
from jaxfit.settings import Settings


@pytest.mark.parametrize(
    ("refine", "moves"), [(False, False), ("none", False), (True, True), ("gradient", True)]
)
def test_refine_takes_a_flag_or_a_method(refine, moves):
    near = replace(planted.model(), positions_xyz=planted.placed(planted.model(), 0) + 1)
    found = jaxfit.score(planted.density(), near, planted.RESOLUTION, refine=refine)
    assert found.rmsd_moved == pytest.approx(3**0.5 * moves, abs=0.3 * moves)


def test_an_unknown_method_is_refused():
    with pytest.raises(jaxfit.InputError, match="gradient, powell, none"):
        jaxfit.score(planted.density(), planted.model(), planted.RESOLUTION, refine="no")


def test_a_mistaken_invert_is_told_to_leave_it_out(tmp_path):
    map_path, _ = planted.write_inputs(tmp_path)
    model = replace(planted.model(), positions_xyz=planted.placed(planted.model(), 0))
    inverted = jaxfit.read_map(map_path, invert=True)
    with pytest.warns(jaxfit.InputWarning) as notes:
        jaxfit.score(inverted, model, planted.RESOLUTION)
    assert [str(note.message).split("if so, ")[1] for note in notes] == ["leave out --invert."]


def test_a_map_that_changed_since_it_was_read_is_checked_again(tmp_path):
    density = jaxfit.read_map(planted.write_inputs(tmp_path)[0])
    assert load_map(density) is density
    assert "add --invert" in load_map(replace(density, values_zyx=-density.values_zyx)).warnings[0]
    density.values_zyx[3, 4, 5] = np.nan
    assert np.isfinite(load_map(density).values_zyx).all()


def test_maps_and_numbers_that_have_been_through_jax_are_taken_like_any_other():
    model = replace(planted.model(), positions_xyz=planted.placed(planted.model(), 0))
    plain = jaxfit.simulate(model, 10, like=planted.density())
    found = jaxfit.simulate(model, jnp.float32(10), like=jax.device_put(planted.density()))
    np.testing.assert_array_equal(found.values_zyx, plain.values_zyx)
    assert jaxfit.simulate(model, 10, voxel_size=jnp.float32(2.5)).voxel_size == 2.5
    assert hash(Settings(voxel=jnp.float32(2.5))) == hash(Settings(voxel=2.5))
