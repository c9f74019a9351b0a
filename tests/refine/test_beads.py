"""The energy of bead assemblies, against sums that take none of its short cuts."""

import jax
import jax.numpy as jnp
import linked
import numpy as np
import pytest

from jaxfit.io.crosslinks import LinkRow
from jaxfit.maps.envelope import make_target
from jaxfit.maps.simulation import simulate_density
from jaxfit.models.body import NO_MATES, Operators, body_of_atoms
from jaxfit.models.links import Carrier, Link, Site
from jaxfit.refine.beads import Balance, pair_term, squared_distances, with_mates
from jaxfit.refine.moves import about_centres
from jaxfit.refine.rearrange import FINE, Member, make_bead_problem
from jaxfit.refine.restraints import crosslinks_between, ends_on_bodies
from jaxfit.symmetry.operators import turns_about_z

C3 = Operators(turns_about_z(np.arange(3) * 2 * np.pi / 3), np.zeros((3, 3)))


def sums_of(problem, rotations, centres_xyz):
    poses = about_centres(jnp.asarray(rotations), jnp.asarray(centres_xyz), np.eye(6))
    return jax.tree.map(np.asarray, jax.jit(type(problem.task.landscape).sums)(problem.task.landscape, poses))


@pytest.mark.parametrize("fixed", [0, 1])
def test_the_correlation_of_fine_beads_is_that_of_the_atoms_gradients(fixed):
    density = linked.density_of(linked.answer(), noise=0)
    bodies = [body_of_atoms(model) for model in linked.answer()]
    members = [Member(n, body, body.input_pose() if n < fixed else None) for n, body in enumerate(bodies)]
    problem = make_bead_problem(make_target(density, linked.RESOLUTION), members, [], NO_MATES, FINE)
    shifts_xyz = np.array([[0, 0, 0], [0, 12, 0], [5, 0, -9], [0, 0, 0]])
    moved_xyz = np.concatenate(
        [m.positions_xyz + s for m, s in zip(linked.answer(), shifts_xyz, strict=True)]
    )
    modelled = simulate_density(
        moved_xyz, np.concatenate([b.masses for b in bodies]), linked.RESOLUTION, density
    )
    cycles = np.linalg.norm(
        np.meshgrid(*map(np.fft.fftfreq, density.values_zyx.shape), indexing="ij"), axis=0
    )
    a, b = (cycles * np.fft.fftn(one.values_zyx) for one in (density, modelled))
    expected = np.vdot(a, b).real / np.linalg.norm(a) / np.linalg.norm(b)
    centres_xyz = [body.input_centre_xyz for body in bodies] + shifts_xyz
    found = sums_of(problem, np.array([body.input_axes for body in bodies])[fixed:], centres_xyz[fixed:])
    assert expected < 0.96
    assert found.correlations == pytest.approx(expected, abs=0.01)


@pytest.fixture(scope="module")
def ring():
    body = body_of_atoms(linked.answer()[1])
    centres_xyz = C3.move(np.array([[14.0, 0, 0]]))[:, 0]
    atoms_xyz = (body.points_xyz @ C3.rotations.mT + centres_xyz[:, None]).reshape(-1, 3)
    target = make_target(simulate_density(atoms_xyz, np.tile(body.masses, 3), 20, 4.0), 20)
    site = Site(0, "A", "1", tuple(body.input_centre_xyz))
    links = [Link(LinkRow((), (), 20.0), (site,), (site,))]
    tied = make_bead_problem(target, [Member(0, body)], links, C3)
    return tied, make_bead_problem(target, [Member(0, body)] * 3, links, NO_MATES), centres_xyz


def test_a_unit_under_symmetry_is_scored_as_its_whole_ring(ring):
    tied, untied, centres_xyz = ring
    for scale in (1.0, 0.3):  # at the second, the mates run into each other
        one, three = (
            sums_of(tied, C3.rotations[:1], scale * centres_xyz[:1]),
            sums_of(untied, C3.rotations, scale * centres_xyz),
        )
        link = np.log1p((6 * max(scale * 14 * 3**0.5 / 20 - 0.7, 0)) ** 2)
        assert one.correlations == pytest.approx(three.correlations, abs=1e-3)
        assert one.restraints - link == pytest.approx((three.restraints - link) / 3, rel=1e-3)
    assert tied.samples == pytest.approx(untied.samples / 3)


def test_the_pair_terms_slope_is_jaxs(ring):
    landscape, balance = jax.device_put(ring[0].task.landscape), Balance(0.0, 4e4)
    beads_xyz = jnp.asarray(np.random.default_rng(0).normal(4, 8, (3, len(landscape.weights))), jnp.float32)

    def plainly(beads_xyz):
        potentials = landscape.potential(
            balance, squared_distances(beads_xyz, with_mates(landscape.mates, beads_xyz))
        )
        return jnp.sum(landscape.weights[:, None] * jnp.tile(landscape.weights, 3) * potentials) / 2

    fused = jax.value_and_grad(
        lambda xyz: pair_term(landscape, balance, xyz, landscape.weights, landscape.mates)
    )
    for found, expected in zip(
        jax.jit(fused)(beads_xyz), jax.jit(jax.value_and_grad(plainly))(beads_xyz), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_a_link_pulls_on_the_nearest_copy_and_less_the_longer_it_is():
    link = Link(LinkRow((), (), 30.0), (Site(0, "A", "1", (0, 0, 0)),), (Site(1, "B", "1", (0, 0, 0)),))
    carriers = [Carrier(model, row, lambda _: np.zeros(3)) for model, row in [(0, None), (1, 0), (1, 1)]]
    term = crosslinks_between({link: ends_on_bodies(link, carriers, 1)}, NO_MATES)

    @jax.jit
    @jax.value_and_grad
    def cost(x):
        return term(about_centres(jnp.stack([jnp.eye(3)] * 2), jnp.outer(x, jnp.eye(3)[0]), np.eye(6)))

    (free, _), (near, pull), (_, weak) = (cost(jnp.array([500.0, x])) for x in (20, 30, 120))
    assert (free, near) == (0, pytest.approx(np.log(1 + 1.8**2)))
    assert pull[0] == 0 and 0 < 5 * weak[1] < pull[1]
    assert ends_on_bodies(link, [carrier._replace(row=None) for carrier in carriers], 1) == []
