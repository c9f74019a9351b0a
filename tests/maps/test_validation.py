from dataclasses import replace
from functools import cache
from pathlib import Path

import gemmi
import numpy as np
import planted
import pytest
from scipy import ndimage
from scipy.spatial import KDTree

import jaxfit
from jaxfit.chemistry.results import FIGURES
from jaxfit.errors import InputError
from jaxfit.jobs.validate import validate_models
from jaxfit.maps.envelope import make_target
from jaxfit.maps.validation.correlations import first_crossing, q_scores
from jaxfit.maps.validation.difference import _widened
from jaxfit.maps.validation.model_map import cut_region, model_spectrum
from jaxfit.maps.validation.results import FscCurve
from jaxfit.maps.validation.scatterers import gather_scatterers, label_residues
from jaxfit.models.model import write_assembly
from jaxfit.models.reading import model_from_structure
from jaxfit.ops.density_map import DensityMap
from jaxfit.output.validation import describe_validation


def copy_at(site, b_factors=None, **selection):
    """The planted chain at one of its sites, perhaps with a B column of one value for each residue."""
    structure = replace(
        planted.model(), positions_xyz=planted.placed(planted.model(), site)
    ).structure.clone()
    for index, residue in enumerate(structure[0][0] if b_factors is not None else []):
        for atom in residue:
            atom.b_iso = b_factors[index]
    return model_from_structure(structure, **selection)


def target(noise=0.02):
    return make_target(planted.density(noise=noise), planted.RESOLUTION)


@cache
def complete():
    return validate_models(target(), [copy_at(0), copy_at(1)])


def model_of(*atoms):
    """From (atom, residue, chain, number, x, y) and perhaps an altloc, which halves the occupancy."""
    text = "".join(
        f"ATOM  {serial:5d}  {name:<3}{''.join(altloc):1}{residue:>3} {chain}{number:4d}    "
        f"{x:8.3f}{y:8.3f}{0:8.3f}{0.5 if altloc else 1:6.2f}{30:6.2f}"
        f"{residue if residue == 'ZN' else name[0]:>12}\n"
        for serial, (name, residue, chain, number, x, y, *altloc) in enumerate(atoms, 1)
    )
    return model_from_structure(gemmi.read_pdb_string(text))


def test_the_model_map_is_the_sum_of_electron_structure_factors():
    model = copy_at(0, np.linspace(5, 150, 100))
    atoms, _ = gather_scatterers([model], label_residues([model], merged=False))
    region = cut_region(replace(target(), resolution=6.0), atoms.positions_xyz)
    indices_zyx = np.array([[0, 0, 1], [2, -3, 1], [-5, 4, 6], [1, 9, 8], [-9, 2, 3]])
    expected = []
    for s_xyz in (indices_zyx / region.sides_zyx)[:, ::-1]:
        quarter = s_xyz @ s_xyz / 4
        factors = [site.atom.element.c4322.calculate_sf(quarter) for site in model.structure[0].all()]
        phases = -2j * np.pi * (model.positions_xyz - region.local.origin_xyz) @ s_xyz
        expected.append(np.sum(factors * np.exp(phases - atoms.b_factors * quarter)))
    found = model_spectrum(atoms, region)[tuple(indices_zyx.T)] * planted.VOXEL**3
    np.testing.assert_allclose(found, expected, rtol=0.03)


def mapq_score(density, tree, centre_xyz):
    """MapQ's recipe word for word, with every point tested against every atom."""
    points_xyz, radii = [centre_xyz] * 8, [0.0] * 8
    for radius in np.arange(1, 21) / 10:
        for count in range(8, 108, 2):
            z = np.linspace(-1, 1, count)
            turns = [0, *np.cumsum(3.6 / np.sqrt(count * (1 - z[1:-1] ** 2))), 0]
            xy = np.sqrt(1 - z**2) * np.exp(1j * np.array(turns))
            shell_xyz = centre_xyz + radius * np.column_stack([xy.real, xy.imag, z])
            if len(free_xyz := shell_xyz[tree.query(shell_xyz)[0] >= 0.9 * radius]) >= 8:
                points_xyz, radii = [*points_xyz, *free_xyz], radii + [radius] * len(free_xyz)
                break
    values = ndimage.map_coordinates(
        density.values_zyx, density.to_index_zyx(np.array(points_xyz)).T, order=1
    )
    return np.corrcoef(values, np.exp(-np.square(radii) / (2 * 0.6**2)))[0, 1]


def test_the_q_score_of_each_atom_is_that_of_mapqs_recipe():
    positions_xyz = planted.model().positions_xyz
    density, tree = jaxfit.simulate(planted.model(), 2.5, voxel_size=0.8), KDTree(positions_xyz)
    expected = [mapq_score(density, tree, centre_xyz) for centre_xyz in positions_xyz[::20]]
    np.testing.assert_allclose(q_scores(density, positions_xyz)[::20], expected, atol=0.005)


@pytest.mark.data
@pytest.mark.parametrize(
    ("map_name", "model_name", "resolution", "by_mapq"),
    [
        ("emd_3488.map.gz", "5ni1.cif.gz", 3.2, 0.674),
        ("emd_11007_8bit.map.gz", "6yyt.pdb.gz", 2.9, 0.615),
        ("emd_0093_masked.mrc.gz", "6gyn.pdb.gz", 3.4, 0.548),
    ],
)
def test_the_q_score_of_a_deposited_model_is_mapqs(data_dir, map_name, model_name, resolution, by_mapq):
    """The expected values are `mapq_score` over 400 atoms drawn at random, so they are good to 0.01."""
    found = jaxfit.validate(data_dir / "maps" / map_name, data_dir / "models" / model_name, resolution)
    assert found.validation.q_score == pytest.approx(by_mapq, abs=0.015)


def test_a_lone_gaussian_has_a_q_score_of_1_and_a_flat_map_of_0():
    squares = ((np.indices((41, 41, 41)) - 20) ** 2).sum(0) * 0.15**2
    density = DensityMap(7 + 3 * np.exp(-squares / (2 * 0.6**2)), 0.15, (-3.0, -3.0, -3.0))
    assert q_scores(density, np.zeros((1, 3))) > 0.999
    assert q_scores(replace(density, values_zyx=0 * squares), np.zeros((1, 3))) == 0


def test_the_fsc_falls_where_the_map_stops_holding_the_model():
    clean = jaxfit.simulate(planted.model(), 3.0, voxel_size=1.2)
    spectrum = np.fft.fftn(clean.values_zyx)
    axes = np.meshgrid(*(np.fft.fftfreq(n, 1.2) for n in spectrum.shape), indexing="ij")
    noise = np.fft.fftn(np.random.default_rng(0).normal(size=spectrum.shape))
    scrambled = np.where(np.linalg.norm(axes, axis=0) < 1 / 5, spectrum, spectrum * noise / abs(noise))
    density = replace(clean, values_zyx=np.fft.ifftn(scrambled).real.astype(np.float32))
    found = validate_models(make_target(density, 4.0), [planted.model()])
    assert found.fsc_05 == pytest.approx(5, abs=0.2) and not found.fsc_05_is_limit


def test_a_curve_that_never_crosses_says_so():
    frequencies = np.array([0.1, 0.2, 0.25])
    assert first_crossing(FscCurve(frequencies, np.array([0.9, 0.8, 0.6])), 0.5) == (4, True)
    assert np.isnan(first_crossing(FscCurve(frequencies, np.array([0.4, 0.8, 0.2])), 0.5).resolution)


PEPTIDE = [
    ("N", "GLY", "A", 1, 0.0, 0.0),
    ("CA", "GLY", "A", 1, 1.45, 0.0),
    ("C", "GLY", "A", 1, 2.0, 1.4),
    ("N", "GLY", "A", 2, 1.2, 2.45),  # three bonds and 2.7 Å from the first N
]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], (0, 0)),
        ([("CB", "ALA", "B", 9, -2.8, 0.0)], (1, 1)),
        ([("CB", "ALA", "B", 9, -2.9, 0.0)], (0, 0)),
        ([("O", "HOH", "A", 9, -2.5, 0.0)], (0, 0)),
        ([("O", "HOH", "A", 9, -2.0, 0.0)], (1, 0)),
        (
            [
                ("CA", "ALA", "B", 9, 18.5, 0.0),
                ("CB", "ALA", "B", 9, 20.0, 0.0),
                ("CB", "ALA", "B", 30, 21.6, 0.0),
                ("CA", "ALA", "B", 30, 23.1, 0.0),
            ],
            (1, 0),
        ),
        ([("SG", "CYS", "B", 9, 20.0, 0.0), ("SG", "CYS", "C", 30, 22.0, 0.0)], (0, 0)),
        ([("CB", "ALA", "B", 9, 20.0, 0.0, "A"), ("CB", "ALA", "B", 30, 22.0, 0.0, "B")], (0, 0)),
        ([("ZN", "ZN", "B", 9, -2.0, 0.0)], (0, 0)),
    ],
    ids=["bonds", "clash", "contact", "H bond", "too short", "no bond", "disulphide", "altlocs", "metal"],
)
def test_clashes_are_overlaps_that_no_bond_explains(more, expected):
    model = model_of(*PEPTIDE, *more)
    density = DensityMap(np.random.default_rng(0).random((16, 16, 32), np.float32), 1.0, (-6.0, -8.0, -8.0))
    density = jaxfit.simulate(model, 4.0, like=density)
    assert validate_models(make_target(density, 4.0), [model]).clashes[:2] == expected


def test_residues_have_the_chain_ids_of_the_assembly(tmp_path):
    parts = model_of(*PEPTIDE, ("CB", "ALA", "B", 9, 9.0, 0.0), ("O", "HOH", "A", 50, 15.0, 0.0))
    models = [parts, model_of(("CB", "ALA", " ", 1, 0.0, 0.0)), parts]
    write_assembly([(model, np.eye(3), np.zeros(3)) for model in models], tmp_path / "assembly.cif")
    written = gemmi.read_structure(str(tmp_path / "assembly.cif"))[0]
    labels = label_residues(models, merged=True)
    assert sorted(zip(labels.chains, labels.numbers, labels.names, strict=True)) == sorted(
        (chain.name, str(residue.seqid), residue.name) for chain in written for residue in chain
    )
    assert labels.first_atoms.tolist() == [0, 3, 4, 5, 6, 7, 10, 11, 12]


def test_a_complete_model_leaves_nothing_and_a_shifted_one_is_told_apart():
    found = complete()
    assert found.cc_mask > 0.7 and found.explained > 0.95 and not found.blobs
    assert found.difference.values_zyx.std() < 0.25 * planted.density().values_zyx.std()
    shifted = replace(copy_at(1), positions_xyz=copy_at(1).positions_xyz + np.array([0, 9, 0]))
    worse = validate_models(target(), [copy_at(0), shifted], voxel_size=2.45)
    assert worse.cc_mask < found.cc_mask - 0.2 and worse.explained < 0.85
    assert worse.residue_ccs[:100].mean() > worse.residue_ccs[100:].mean() + 0.3
    assert (worse.voxel_size, worse.header_voxel_size) == (2.45, planted.VOXEL)


@pytest.mark.parametrize(("noise", "scale", "offset"), [(0.0, 1, 0), (0.02, 1e-5, -3e-5), (0.08, 1, 0)])
def test_a_missing_chain_is_the_one_blob_and_has_its_mass(noise, scale, offset):
    density = planted.density(noise=noise)
    density = replace(density, values_zyx=density.values_zyx * scale + offset)
    found = validate_models(make_target(density, planted.RESOLUTION), [copy_at(0)])
    (blob,) = found.blobs
    assert blob.mass_da == pytest.approx(planted.model().masses.sum(), rel=0.15)
    assert np.linalg.norm(blob.position_xyz - planted.CENTRES_XYZ[1]) < 2
    assert found.explained == pytest.approx(0.5, abs=0.07)
    index_zyx = blob.mask.to_index_zyx(copy_at(1).positions_xyz).T
    assert ndimage.map_coordinates(blob.mask.values_zyx, index_zyx, order=1).mean() > 0.97


@pytest.mark.parametrize(("radius", "touches"), [(24.0, True), (38.0, False)])
def test_a_hollow_blob_is_placed_by_its_own_density_and_not_by_its_centre(radius, touches):
    """A belt round the model, as a micelle is."""
    model = planted.model()
    centre_xyz = model.positions_xyz.mean(0)
    grid = DensityMap(np.zeros((30, 44, 44), np.float32), 2.5, tuple(centre_xyz - [55, 55, 37.5]))
    own = jaxfit.simulate(model, 10, like=grid).values_zyx

    def from_belt(xyz):
        x, y, z = np.moveaxis(xyz - centre_xyz, -1, 0)
        return np.hypot(np.hypot(x, y) - radius, z)

    belt = np.exp(-((from_belt(grid.to_xyz(np.moveaxis(np.indices(own.shape), 0, -1))) / 6) ** 2))
    density = replace(grid, values_zyx=(own + 0.7 * own.max() * belt).astype(np.float32))
    found = validate_models(make_target(density, 10), [model])
    named_xyz = np.split(model.positions_xyz, found.residues.first_atoms[1:])[found.blobs[0].nearest_residue]
    assert from_belt(named_xyz).min() < from_belt(model.positions_xyz).min() + 3
    assert (" kDa near A:" if touches else " Å from A:") in describe_validation(found, Path())


@pytest.mark.parametrize("masked", [False, True])
def test_noise_makes_no_blob(masked):
    density = planted.density(noise=0.1)
    if masked:
        near = ndimage.binary_dilation(planted.density(noise=0.0).values_zyx > 0.1, iterations=2)
        density = replace(density, values_zyx=density.values_zyx * near)
    assert not validate_models(make_target(density, planted.RESOLUTION), [copy_at(0), copy_at(1)]).blobs


def test_what_a_mask_leaves_out_is_not_missed():
    half = np.zeros(planted.SHAPE_ZYX, np.float32)
    half[..., :21] = 1
    masked = make_target(
        planted.density(), planted.RESOLUTION, mask=replace(planted.density(), values_zyx=half)
    )
    found = validate_models(masked, [copy_at(0)])
    assert found.explained > 0.9 and not found.blobs and not found.difference.values_zyx[..., 22:].any()


def burial():
    first_xyz = np.array([residue[0].pos.tolist() for residue in planted.model().structure[0][0]])
    counts = KDTree(first_xyz).query_ball_point(first_xyz, 10, return_length=True)
    return (counts - counts.min()) / np.ptp(counts)


@pytest.mark.parametrize(
    ("column", "note"),
    [
        (lambda: np.zeros(100), "no B factors"),
        (lambda: 45 + 50 * burial(), "pLDDT"),
        (burial, "no B factors"),
    ],
)
def test_a_column_that_holds_no_b_factors_gives_way_to_a_fitted_one(column, note):
    found = validate_models(target(), [copy_at(site, column()) for site in (0, 1)])
    assert note in found.notes[0] and found.cc_mask > 0.95
    # The planted map is blurred by a Gaussian of variance resolution² / 12.
    assert found.fitted_b_factor == pytest.approx(8 * np.pi**2 * planted.RESOLUTION**2 / 12, rel=0.35)


def test_true_b_factors_in_the_range_of_plddt_are_used():
    found = validate_models(target(), [copy_at(0, 95 - 50 * burial())])
    assert not found.notes and np.isnan(found.fitted_b_factor)


def test_residues_left_out_by_plddt_have_no_values():
    found = validate_models(target(), [copy_at(0, [30] * 20 + [90] * 80, min_plddt=70)])
    for values in (found.residue_ccs, found.residue_q_scores):
        assert np.isnan(values).tolist() == [True] * 20 + [False] * 80
    assert "20 residues" in found.notes[0]


@pytest.mark.parametrize("kind", ["trace", "beads"])
def test_a_trace_or_beads_are_measured_but_for_q_and_clashes(kind):
    model = copy_at(0)
    if kind == "trace":
        model = model_from_structure(gemmi.Selection("//*/*/CA").copy_structure_selection(model.structure))
    else:
        model = jaxfit.make_model(model.positions_xyz[::2], 2 * model.masses[::2])
    found = validate_models(target(), [model])
    numbers = found.numbers()
    assert numbers["cc_mask"] > 0.85 and numbers["q_score"] is None and numbers["clashes"] is None
    assert [numbers[name] for name in FIGURES] == [None] * 6 and "MolProbity" not in describe_validation(
        found, Path()
    )
    assert found.blobs[0].mass_da == pytest.approx(model.masses.sum(), rel=0.25)


def test_only_the_part_of_a_model_that_is_in_the_box_is_measured():
    cut = replace(planted.density(), values_zyx=planted.density().values_zyx[..., :29])
    found = validate_models(make_target(cut, planted.RESOLUTION), [copy_at(0), copy_at(1)])
    assert found.cc_mask == pytest.approx(complete().cc_mask, abs=0.03) and not found.blobs
    assert "outside the map's box" in found.notes[0] and 20 < np.isnan(found.residue_ccs).sum() < 80
    with pytest.raises(InputError, match="lies outside"):
        validate_models(target(), [planted.model()])


@pytest.mark.slow
def test_a_large_box_is_cut_to_the_molecule_and_gives_the_same_numbers():
    density = planted.density(noise=0.0)
    origin_xyz = tuple(np.subtract(planted.ORIGIN_XYZ, 70 * planted.VOXEL))
    padded = DensityMap(np.pad(density.values_zyx, 70), planted.VOXEL, origin_xyz)
    small, large = (
        validate_models(make_target(d, planted.RESOLUTION), [copy_at(0)]) for d in (density, padded)
    )
    assert large.difference.values_zyx.size < padded.values_zyx.size / 10
    assert large.cc_mask == pytest.approx(small.cc_mask, abs=0.02)
    np.testing.assert_allclose(large.blobs[0].position_xyz, small.blobs[0].position_xyz, atol=0.5)


@pytest.mark.data
@pytest.mark.parametrize(
    ("map_name", "model_name", "resolution", "cc_mask", "fsc_05"),
    [
        ("emd_3488.map.gz", "5ni1.cif.gz", 3.2, 0.873, 3.22),
        ("emd_2566_chain9.mrc.gz", "3j6b_9.pdb.gz", 3.2, 0.699, 3.60),
        ("emd_0093_masked.mrc.gz", "6gyn.pdb.gz", 3.4, 0.826, 3.49),
        ("emd_1461_trimer.mrc.gz", "3j9s_in_emd_1461.pdb.gz", 3.8, 0.726, 4.31),
        ("emd_1997.map.gz", "1oel_in_emd_1997.pdb.gz", 7.0, 0.708, 7.96),
    ],
)
def test_experimental_maps_give_the_numbers_of_cctbx(
    data_dir, map_name, model_name, resolution, cc_mask, fsc_05
):
    whole = make_target(jaxfit.read_map(data_dir / "maps" / map_name), resolution)
    found = validate_models(whole, [jaxfit.read_model(data_dir / "models" / model_name)])
    assert found.cc_mask == pytest.approx(cc_mask, abs=0.01)
    assert found.fsc_05 == pytest.approx(fsc_05, rel=0.04)


@pytest.mark.data
def test_the_missing_chain_of_haemoglobin_is_found_by_screening_its_blob(data_dir):
    map_path, path = data_dir / "maps/emd_3488.map.gz", data_dir / "models/5ni1.cif.gz"
    missing = jaxfit.read_model(path, chains=["A"])
    (blob,) = jaxfit.validate(map_path, path, 3.2, chains=["B", "C", "D"]).validation.blobs
    assert blob.mass_da == pytest.approx(missing.masses.sum(), rel=0.15)
    best = jaxfit.screen(map_path, [jaxfit.read_model(path, chains=["C"])], 3.2, mask=blob.mask).ranking[0]
    centre_xyz = np.average(missing.positions_xyz, 0, missing.masses)
    assert np.linalg.norm(best.solution.position_xyz - centre_xyz) < 1


@pytest.mark.parametrize("reach", [0.5, 1.5, 2.0])
def test_a_blob_is_widened_to_the_voxels_that_lie_nearest_to_it(reach):
    labels = np.zeros((7, 8, 9), np.int32)
    labels[0, 0, 0], labels[3, 4, 3:5], labels[3, 4, 7] = 1, 2, 3
    distances, nearest = ndimage.distance_transform_edt(labels == 0, return_indices=True)
    assert np.array_equal(_widened(labels, reach), labels[tuple(nearest)] * (distances <= reach))
