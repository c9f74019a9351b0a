"""The test of a chain's own sequence accuses a relative, and nothing else."""

from functools import cache

import bendable
import numpy as np
import pytest
from fine_maps import RESOLUTION, fine_density
from proteins import LENGTH, backbone, density, protein, relative, renamed, sequence

import jaxfit
from jaxfit.maps.envelope import make_target
from jaxfit.sequences.checks import check_sequences


@cache
def target():
    return make_target(density(), RESOLUTION)


def checked(atoms, within=None):
    (chain,) = check_sequences(within or target(), [bendable.model(atoms)])
    return chain


def test_the_protein_agrees_and_its_relative_does_not():
    own, other = checked(protein()), checked(relative())
    assert (own.verdict, own.residues, own.out_of_register) == ("agrees", LENGTH, ())
    assert (other.verdict, other.out_of_register) == ("disagrees", ())
    assert own.nats > other.nats + 100


def test_the_models_own_side_chains_play_no_part():
    assert checked(backbone(protein())).nats == pytest.approx(checked(protein()).nats, abs=0.1)


@pytest.mark.parametrize("shift", [-3, 1])
def test_a_stretch_out_of_register_is_named_and_accuses_nobody(shift):
    true = sequence(protein())
    chain = checked(renamed(protein(), true[:20] + true[20 - shift : 60 - shift] + true[60:]))
    ((residues, found, nats),) = chain.out_of_register
    first, last = map(int, residues.removeprefix("A:").split("-"))
    assert (chain.verdict, found) == ("agrees", shift)
    assert abs(first - 21) <= 4 and abs(last - 60) <= 4 and nats > 50


@pytest.mark.parametrize("error", [1.0, 2.0, 3.0])
def test_a_backbone_that_is_off_is_not_accused(error):
    xyz = protein()["xyz"]
    waves_xyz = np.sin(xyz[:, [1, 2, 0]] / 5)
    moved = bendable.changed(protein(), xyz=xyz + error * waves_xyz / np.sqrt(3 * (waves_xyz**2).mean()))
    assert checked(moved).verdict in (("agrees", "untested") if error < 2 else ("untested",))


def test_a_chain_without_a_sequence_is_untested():
    assert checked(renamed(protein(), "AAG" * 26 + "AA")).verdict == "untested"
    assert checked(bendable.changed(backbone(protein()), residue="UNK")).verdict == "untested"


def test_a_trace_and_a_nucleic_acid_have_no_entry():
    trace, duplex = protein()[protein()["name"] == "CA"], bendable.duplex(6)
    assert check_sequences(target(), [bendable.model(trace), bendable.model(duplex)]) == ()


@pytest.mark.parametrize("noise", [0.05, 0.3])
def test_a_map_without_side_chains_tests_nothing(noise):
    stumps = protein()[np.isin(protein()["name"], ["N", "CA", "C", "O", "CB"])]
    chain = checked(protein(), make_target(fine_density(stumps, noise=noise), RESOLUTION))
    assert (chain.verdict, chain.nats) == ("untested", 0)


@pytest.mark.slow
def test_a_protein_of_odd_composition_is_not_accused():
    methionines = bendable.changed(bendable.centred(bendable.chain(LENGTH, seed=2)), b=60.0)
    assert checked(methionines, make_target(fine_density(methionines), RESOLUTION)).verdict != "disagrees"


@pytest.mark.slow
def test_a_simulated_map_agrees():
    simulated = jaxfit.simulate(bendable.model(protein()), RESOLUTION)
    assert checked(protein(), make_target(simulated, RESOLUTION)).verdict == "agrees"


@pytest.mark.slow
def test_an_overstated_resolution_tests_nothing():
    blurred = make_target(fine_density(bendable.changed(protein(), b=900.0)), RESOLUTION)
    assert [checked(one, blurred).verdict for one in (protein(), relative())] == ["untested"] * 2


@pytest.mark.slow
def test_in_a_coarser_map_rivals_can_only_be_compared():
    own, other = (checked(one, make_target(density(), 5.0)) for one in (protein(), relative()))
    assert (own.verdict, other.verdict) == ("untested", "untested") and own.nats > other.nats + 20
