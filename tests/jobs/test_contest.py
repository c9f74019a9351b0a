"""Look-alikes in one map: which of them a site goes to, and when it stays in doubt or empty."""

from dataclasses import replace
from functools import cache

import numpy as np
import planted
import pytest
from scipy.spatial.transform import Rotation

import jaxfit
from jaxfit.jobs.contest import contest, doubtful_copies, find_likenesses, lesser_copies
from jaxfit.jobs.job import Job
from jaxfit.maps.envelope import make_target
from jaxfit.maps.simulation import simulate_density
from jaxfit.models.atoms import atom_table
from jaxfit.models.molecule import make_molecule
from jaxfit.models.placement import as_given
from jaxfit.models.reading import model_from_structure
from jaxfit.models.relatives import align, laid_over
from jaxfit.runtime.monitor import Monitor
from jaxfit.settings import Settings
from jaxfit.studies.synthetic import synthetic_chain, synthetic_domains

RESOLUTION, SITES_XYZ = 6.0, np.array([[0.0, 0, 0], [42, 0, 0]])
quiet = pytest.mark.filterwarnings("ignore::jaxfit.InputWarning")


@cache
def paralogue(rmsd):
    """The fold of `planted.model`, with every third residue renamed, and warped by waves 15 Å long."""
    structure = synthetic_chain(100)
    for residue in structure[0][0][::3]:
        residue.name = "LEU"
    model = model_from_structure(structure, name="paralogue.pdb")
    waves_xyz = np.sin(2 * np.pi / 15 * np.roll(model.positions_xyz, 1, axis=1))
    return replace(model, positions_xyz=model.positions_xyz + rmsd / 1.5**0.5 * waves_xyz)


def map_of(*parts, heights=(1, 1)):
    """Of pairs of a model and its coordinates, with a little noise."""
    masses = np.concatenate(
        [model.masses * height for (model, _), height in zip(parts, heights, strict=True)]
    )
    density = simulate_density(np.concatenate([xyz for _, xyz in parts]), masses, RESOLUTION, 2.0)
    noise = np.random.default_rng(0).normal(size=density.values_zyx.shape) * 0.1 * density.values_zyx.max()
    return replace(density, values_zyx=(density.values_zyx + noise).astype(np.float32))


def job_with(true_models, given_models, copies, **options):
    parts = [(model, model.positions_xyz + xyz) for model, xyz in zip(true_models, SITES_XYZ, strict=True)]
    target = make_target(map_of(*parts, **options), RESOLUTION)
    molecules = [replace(make_molecule(model), copies=copies, is_rigid=True) for model in given_models]
    return Job(molecules, target, target, None, lambda: None, (), Settings(), 0, Monitor())


def at_sites(molecules):
    return [as_given(one).moved(np.eye(3), xyz) for one, xyz in zip(molecules, SITES_XYZ, strict=True)]


def test_a_paralogue_is_a_relative_and_another_model_of_one_protein_is_no_rival():
    own, again, relative, other, small = map(
        make_molecule,
        (planted.model(), planted.model(), paralogue(1), planted.model(1), planted.model(3, 40)),
    )
    found = find_likenesses([own, again, relative, other, small], {own, again})
    assert set(found.relatives) == {(own, relative), (relative, own), (again, relative), (relative, again)}
    assert (own, other) in found.strangers and (own, again) not in found.strangers
    assert not any(small in pair for pair in found.strangers)


def test_a_relative_is_laid_over_the_part_that_agrees():
    own, relative = make_molecule(planted.model()), make_molecule(paralogue(0))
    true = as_given(own).moved(Rotation.from_rotvec([1, -2, 0.5]).as_matrix(), np.array([30.0, 5, -8]))
    frayed = true.moved(np.eye(3), np.array([0, 15.0, 0]), np.arange(85, 100))
    laid = laid_over(replace(relative, is_rigid=True), frayed, align(relative, own))
    assert planted.rmsd(laid.anchors_xyz, true.anchors_xyz) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, None])
def test_look_alikes_in_each_others_sites_are_exchanged(copies):
    models = planted.model(), paralogue(2)
    job = job_with(models, models, copies)
    outcome = contest(job, at_sites(job.molecules[::-1]), [])
    assert [one.molecule for one in outcome.placements] == job.molecules and not outcome.rivals
    for placed, true in zip(outcome.placements, at_sites(job.molecules), strict=True):
        assert planted.rmsd(placed.anchors_xyz, true.anchors_xyz) < 1


@pytest.mark.slow
def test_look_alikes_that_the_map_does_not_tell_apart_are_in_doubt():
    models = planted.model(), paralogue(0.1)
    job = job_with(models, models, 1)
    outcome = contest(job, at_sites(job.molecules), [])
    assert {outcome.rivals[one] for one in outcome.placements} == set(job.molecules)


@pytest.mark.slow
@pytest.mark.parametrize(("rmsd", "height", "lesser"), [(2, 1, 1), (0, 1, 0), (0, 0.6, 0)])
def test_a_relatives_site_is_a_lesser_one_and_a_faint_copys_is_not(rmsd, height, lesser):
    job = job_with([planted.model(), paralogue(rmsd)], [planted.model()], None, heights=(1, height))
    placements = at_sites(job.molecules * 2)
    assert lesser_copies(job, placements) == placements[1:] * lesser


@pytest.mark.slow
@pytest.mark.parametrize(("rmsd", "doubtful"), [(3, 1), (0, 0)])
def test_a_copy_that_only_one_of_its_domains_saves_is_in_doubt(rmsd, doubtful):
    model, halves = planted.model(), (np.arange(50), np.arange(50, 100))
    is_warped = atom_table(model.structure).residue_index[:, None] >= 50
    other = replace(
        model, positions_xyz=np.where(is_warped, paralogue(rmsd).positions_xyz, model.positions_xyz)
    )
    job = job_with([model, other], [model], None)
    job = replace(job, molecules=[replace(job.molecules[0], is_rigid=False, domains=halves)])
    placements = at_sites(job.molecules * 2)
    assert not lesser_copies(job, placements)
    assert doubtful_copies(job, placements) == placements[1:] * doubtful
    half_seen = placements[0].hiding(np.arange(100) >= 50)
    assert doubtful_copies(job, [*placements, half_seen]) == placements[1:] * doubtful


@pytest.mark.slow
@quiet
@pytest.mark.parametrize(("sizes", "seed", "turn_deg"), [((130, 90), 2, 60), ((100, 100), 1, 90)])
def test_a_hinged_copy_is_counted_once(sizes, seed, turn_deg):
    model = model_from_structure(synthetic_domains(sizes, seed=seed), name="hinged.pdb")
    turns, bent_xyz = atom_table(model.structure).residue_index >= sizes[0] + 4, model.positions_xyz.copy()
    pivot_xyz = bent_xyz[turns][0]
    bent_xyz[turns] = (
        Rotation.from_euler("z", turn_deg, degrees=True).apply(bent_xyz[turns] - pivot_xyz) + pivot_xyz
    )
    density = map_of((model, model.positions_xyz), (model, bent_xyz + np.array([0, 0, 55])))
    assert len(jaxfit.assemble(density, [(model, "auto")], RESOLUTION).bodies) == 2


@pytest.mark.data
@quiet
def test_the_six_paralogues_of_a_ring_at_25_angstroms(data_dir, fault):
    chains = [f"{data_dir}/models/5u8s.pdb.gz:{chain}" for chain in "234567"]
    bodies = jaxfit.assemble(fault("cmg_25A.mrc.gz"), chains, 25).bodies
    sure = [body for body in bodies if body.solution.verdict == "confident"]
    errors = [
        planted.rmsd(one.solution.move(one.model.positions_xyz), one.model.positions_xyz) for one in sure
    ]
    assert len(sure) >= 5 and max(errors) < 6


@pytest.mark.data
@pytest.mark.parametrize(
    ("job", "resolution"), [(jaxfit.assemble, 8), (jaxfit.build, 7), (jaxfit.build, 6), (jaxfit.build, 3.2)]
)
def test_alpha_globin_leaves_the_sites_of_beta_empty(data_dir, fault, job, resolution):
    density = fault("hemoglobin_8A.mrc.gz") if resolution == 8 else data_dir / "maps/emd_3488.map.gz"
    with pytest.warns(jaxfit.InputWarning) as warned:
        result = job(density, [(f"{data_dir}/models/4hhb.pdb.gz:A", "auto")], resolution)
    assert len(result.bodies if job is jaxfit.assemble else result.copies) == 2
    assert any("2 more sites" in str(one.message) for one in warned)


@pytest.mark.data
@quiet
def test_a_library_of_two_wrong_models_names_neither(fault):
    models = [fault("random_chain.pdb.gz"), fault("subunit.pdb*")]
    result = jaxfit.screen(fault("alpha_cut_out.mrc.gz"), models, 6)
    assert result.answer == "none of these" and result.ranking[0].solution.verdict != "confident"


@pytest.mark.data
@quiet
def test_a_screen_finds_only_a_relative_where_the_side_chains_disagree(data_dir):
    density, deposited = data_dir / "maps/emd_3488.map.gz", data_dir / "models/5ni1.cif.gz"
    alphas, beta = jaxfit.read_model(deposited, chains=["A", "C"]), jaxfit.read_model(deposited, chains=["B"])
    alpha = f"{data_dir}/models/4hhb.pdb.gz:A"
    alone = jaxfit.screen(density, [alpha], 3.2, fixed=alphas)
    assert (alone.answer, alone.ranking[0].solution.sequence) == ("a relative of", "disagrees")
    both = jaxfit.screen(density, [alpha, beta], 3.2, fixed=alphas)
    assert (both.answer, both.sites[0], both.ranking[0].solution.sequence) == (
        "identified",
        (beta.name,),
        "agrees",
    )
