"""`jaxfit.build` from end to end, on generated chains in maps that all have one grid."""

import csv
from dataclasses import replace
from functools import cache

import bendable
import gemmi
import numpy as np
import pytest
from bendable import (
    RESOLUTION,
    anchors,
    at,
    between,
    centred,
    chain,
    changed,
    density,
    error,
    keys,
    matching,
    model,
    moved,
    residue,
    swung,
)
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import jaxfit
from jaxfit.cli import main
from jaxfit.runtime import workers
from jaxfit.search import engines

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxfit.InputWarning")]

RIGHT = 1.5  # Å RMSD, which is a fifth of the resolution
HINGE = 102  # in the run of four residues between domains of 100 and 70
LIGAND, ION, WATERS, SPLIT = 301, 302, (401, 402), 150


def hinged():
    return chain(100, 4, 70, seed=1)


def ball(seed):
    return chain(75, seed=seed)


def elsewhere(atoms):
    """In a frame that has nothing to do with the map's."""
    return moved(atoms, (1.1, -0.6, 2.0), (210, -35, 80))


def built(result):
    return [bendable.records(copy.model.structure) for copy in result.copies if copy.model]


def errors(found, truths):
    return [min((error(atoms, truth) for atoms in found), default=np.inf) for truth in truths]


def numbers(ranges):
    """Of text such as "A:2-5 A:9"."""
    ends = [part.split(":")[1].split("-") for part in ranges.split()]
    return {n for own in ends for n in range(int(own[0]), int(own[-1]) + 1)}


def lengths(atoms, pairs):
    return np.linalg.norm(np.subtract(*atoms["xyz"][pairs.T]), axis=1)


def assert_geometry_of(given, atoms, *, is_ideal=True):
    """The hand of every atom that has three or more bonds; and if ideal, bonds to 0.05 Å and angles to 6°."""
    given = matching(given, atoms)
    pairs = KDTree(given["xyz"]).query_pairs(1.9, output_type="ndarray")
    first, second = given[pairs.T]
    is_bond = (first["altloc"] == second["altloc"]) | (first["altloc"] == "") | (second["altloc"] == "")
    is_bond &= (first["chain"] == second["chain"]) & (abs(first["number"] - second["number"]) <= 1)
    is_bond &= (lengths(given, pairs) < 1.2) | ((first["element"] != "H") & (second["element"] != "H"))
    bonds = pairs[is_bond]
    bends, flipped = [], []
    for centre in range(len(given)):
        ends = bonds[(bonds == centre).any(1)].sum(1) - centre
        arms = [own["xyz"][ends] - own["xyz"][centre] for own in (given, atoms)]
        old, new = (arm / np.linalg.norm(arm, axis=1, keepdims=True) for arm in arms)
        bends.append(abs(np.arccos((old @ old.T).clip(-1, 1)) - np.arccos((new @ new.T).clip(-1, 1))))
        if len(ends) >= 3 and abs(hand := np.linalg.det(old[:3])) > 0.4 and hand * np.linalg.det(new[:3]) < 0:
            flipped.append(keys(given)[centre])
    assert not flipped
    if is_ideal:
        assert abs(lengths(atoms, bonds) - lengths(given, bonds)).max() < 0.05
        assert np.degrees(max(bend.max(initial=0) for bend in bends)) < 6


def closest_anchors(*molecules):
    """Of those that are not neighbours in a chain."""
    own = [anchors(atoms) for atoms in molecules]
    atoms, owners = np.concatenate(own), np.repeat(range(len(own)), list(map(len, own)))
    i, j = np.triu_indices(len(atoms), 1)
    apart = (owners[i] != owners[j]) | (atoms["chain"][i] != atoms["chain"][j]) | (j - i > 1)
    return lengths(atoms, np.stack([i, j], 1)[apart]).min()


# Two copies of one chain, neither in the shape of the input.


def beside(atoms, number, distance):
    """A point on the surface of the second domain, near a residue."""
    points_xyz = at(atoms, number, "CA") + np.random.default_rng(number).normal(size=(4000, 3)) * 4
    distances, nearest = KDTree(atoms["xyz"]).query(points_xyz)
    return points_xyz[np.argmin(abs(distances - distance) + (atoms["number"][nearest] < 120))]


@cache
def furnished():
    """With hydrogens and a residue in two conformations; and a ligand, an ion and waters on domain two."""
    atoms = hinged()
    n, ca, c = (atoms[atoms["name"] == name] for name in ("N", "CA", "C"))
    alpha_xyz = bendable.attached(c["xyz"], n["xyz"], ca["xyz"], 1.09, 109.0, 118.0)
    atoms = np.concatenate([atoms, changed(ca, name="HA", element="H", xyz=alpha_xyz)])
    is_split = (atoms["number"] == SPLIT) & (atoms["name"] == "CB")
    first = changed(atoms[is_split], altloc="A", occupancy=0.6)
    second = moved(changed(first, altloc="B", occupancy=0.4), shift_xyz=(0.2, 0.1, 0))
    atoms = np.concatenate([atoms[~is_split], first, second])
    corners_xyz = 0.85 * np.array([[0, 0, 0], [1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    sulphate = dict(zip(("S", "O1", "O2", "O3", "O4"), beside(atoms, 140, 4.5) + corners_xyz, strict=True))
    atoms = np.concatenate([atoms, residue(LIGAND, "SO4", sulphate)])
    atoms = np.concatenate([atoms, residue(ION, "CA", {"CA": beside(atoms, 160, 2.6)}, element="Ca")])
    for number, near in zip(WATERS, (130, 170), strict=True):
        atoms = np.concatenate([atoms, residue(number, "HOH", {"O": beside(atoms, near, 2.9)})])
    return atoms


@cache
def pair():
    return (
        centred(moved(swung(furnished(), HINGE, 70), (0.3, 0, 0)), (0, -27, 0)),
        centred(moved(swung(furnished(), HINGE, -70), (2.0, 0.2, 0)), (2, 27, 3)),
    )


@pytest.fixture(scope="module")
def of_pair():
    return jaxfit.build(density(*pair()), [(model(elsewhere(furnished())), 2)], RESOLUTION)


def test_two_copies_are_bent_each_its_own_way(of_pair):
    assert max(errors(built(of_pair), pair())) < RIGHT


def test_a_rigid_assembly_of_the_same_map_is_far_off():
    given = model(elsewhere(furnished()))
    result = jaxfit.assemble(density(*pair()), [(given, 2)], RESOLUTION)
    atoms = bendable.records(given.structure)
    placed = [changed(atoms, xyz=body.solution.move(atoms["xyz"])) for body in result.bodies if body.solution]
    assert placed
    assert min(errors(placed, pair())) > 4 * RIGHT


def test_the_domains_say_which_one_swung_and_how_far(of_pair):
    for copy in of_pair.copies:
        still, swinging = copy.domains
        assert (still.verdict, swinging.verdict) == ("confident", "confident")
        assert numbers(still.residues) | numbers(swinging.residues) == set(range(1, 175))
        assert still.turned_deg < 5
        assert swinging.turned_deg == pytest.approx(70, abs=8)
        assert numbers(copy.left_out) == set(WATERS)  # which a map of 7 Å does not show


def test_a_copy_too_many_is_not_built_and_has_a_reason():
    result = jaxfit.build(density(*pair()), [(model(elsewhere(furnished())), 3)], RESOLUTION)
    assert [(copy.copy, bool(copy.model), bool(copy.reason)) for copy in result.copies] == [
        (1, True, False),
        (2, True, False),
        (3, False, True),
    ]
    assert max(errors(built(result), pair())) < RIGHT


def test_bonds_angles_and_hands_are_the_inputs(of_pair):
    for atoms in built(of_pair):
        assert_geometry_of(furnished(), atoms[atoms["altloc"] != "B"])  # the input has that one askew
    assert max(of_pair.validation.numbers()[name] for name in ("bond_rmsz", "angle_rmsz")) < 1
    assert closest_anchors(*built(of_pair)) > 3.5


def test_a_ligand_an_ion_and_waters_go_with_their_domain():
    result = jaxfit.build(density(*pair()), [(model(elsewhere(furnished())), 2)], RESOLUTION, keep_all=True)
    for truth in pair():
        atoms = min(built(result), key=lambda atoms: error(atoms, truth))
        others = truth[truth["number"] >= LIGAND]
        assert np.linalg.norm(matching(atoms, others)["xyz"] - others["xyz"], axis=1).max() < 2.5


def test_hydrogens_and_alternative_conformations_survive(of_pair):
    fields, atoms = ["residue", "element", "occupancy"], built(of_pair)[0]
    expected = furnished()[furnished()["residue"] != "HOH"]
    assert sorted(keys(atoms)) == sorted(keys(expected))
    expected = changed(expected, occupancy=expected["occupancy"].astype(np.float32))
    assert matching(atoms, expected)[fields].tolist() == expected[fields].tolist()


def test_the_command_counts_the_copies_and_gives_a_decoy_none(tmp_path, capsys):
    jaxfit.write_map(density(*pair()), tmp_path / "map.mrc")
    (models := tmp_path / "models").mkdir()
    bendable.structure(elsewhere(hinged())).write_pdb(str(models / "hinged.pdb"))
    bendable.structure(ball(7)).write_pdb(str(models / "decoy.pdb"))
    out = tmp_path / "out"
    assert not main(["build", str(tmp_path / "map.mrc"), str(RESOLUTION), str(models), "-d", str(out)])

    stored = jaxfit.read_result(out)
    assert stored.record["job"] == "build"
    assert [(row["model"], row["verdict"], bool(row["reason"])) for row in stored.rows] == [
        ("decoy.pdb", "unbuilt", True),
        *[("hinged.pdb", "confident", False)] * 2,
    ]
    written = gemmi.read_structure(str(out / "model.cif"))
    assert len(written.entities) == 1
    atoms = bendable.records(written)
    chains = [changed(atoms[atoms["chain"] == row["chains"]], chain="A") for row in stored.rows[1:]]
    assert max(errors(chains, pair())) < RIGHT
    with (out / "domains.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 4
    assert {"start.cif", "report.html", "view.cxc", "validation.json"} <= {p.name for p in out.iterdir()}
    assert "decoy.pdb" in capsys.readouterr().out


def test_a_fixed_model_stays_and_is_not_run_into():
    """It touches the copy that is built, and the half maps say where the noise is."""
    truth = single()
    neighbour = centred(changed(ball(7), chain="F"), (5, 60, 0))
    while KDTree(truth["xyz"]).query(neighbour["xyz"])[0].min() > 3.4:
        neighbour = moved(neighbour, shift_xyz=(0, -0.3, 0))
    halves = [density(truth, neighbour, noise=0.06, seed=seed) for seed in (1, 2)]
    whole = jaxfit.DensityMap(sum(h.values_zyx for h in halves) / 2, bendable.VOXEL, halves[0].origin_xyz)
    fixed = model(neighbour, "fixed.pdb")
    result = jaxfit.build(whole, [model(elsewhere(hinged()))], RESOLUTION, fixed=fixed, half_maps=halves)
    (atoms,) = built(result)
    assert error(atoms, truth) < RIGHT
    np.testing.assert_array_equal(result.fixed.positions_xyz, neighbour["xyz"])
    assert KDTree(neighbour["xyz"]).query(atoms["xyz"])[0].min() > 2.4


def test_nothing_is_built_outside_a_mask():
    whole, inside = density(*pair()), density(pair()[1], noise=0)
    mask = jaxfit.DensityMap((inside.values_zyx > 0.01).astype(np.float32), bendable.VOXEL, whole.origin_xyz)
    (atoms,) = built(jaxfit.build(whole, [(model(elsewhere(hinged())), 2)], RESOLUTION, mask=mask))
    assert error(atoms, pair()[1]) < RIGHT


# Symmetry.


def ring(*angles_deg):
    """The hinged chain three times about z, with its second domain outward and swung by these angles."""
    own = [moved(swung(hinged(), HINGE, angle), (0, 2.1, 0)) for angle in angles_deg]
    shift_xyz = (25, 0, -18) - between(own[0], 1, 100)["xyz"].mean(0)
    return [moved(moved(a, shift_xyz=shift_xyz), (0, 0, k * 2 * np.pi / 3)) for k, a in enumerate(own)]


def test_a_symmetric_ring_is_built_symmetric():
    truths = ring(70, 70, 70)
    result = jaxfit.build(density(*truths), [(model(elsewhere(hinged())), 3)], RESOLUTION)
    found = built(result)
    assert max(errors(found, truths)) < RIGHT
    assert result.details["symmetry_kept"]
    first_xyz, *others = (anchors(atoms)["xyz"] for atoms in found)
    for xyz in others:
        apart = [np.linalg.norm(own[:, None] - own, axis=2) for own in (first_xyz, xyz)]
        assert abs(apart[0] - apart[1]).max() < 0.3


@pytest.mark.parametrize("symmetry", ["auto", "C3"])
def test_a_copy_that_is_bent_differently_leaves_the_symmetry(symmetry):
    truths = ring(70, 70, 20)
    result = jaxfit.build(density(*truths), [(model(elsewhere(hinged())), 3)], RESOLUTION, symmetry=symmetry)
    assert max(errors(built(result), truths)) < RIGHT
    assert not result.details["symmetry_kept"]


# One copy.


@cache
def single():
    return centred(swung(hinged(), HINGE, 70), (0, -10, 0))


@pytest.mark.parametrize(("copies", "in_place"), [(1, False), ("auto", False), ("auto", True)])
def test_nothing_is_built_in_noise(copies, in_place):
    """In a small box, since all of it is searched."""
    noise = jaxfit.DensityMap(density().values_zyx[:32, :32, :32], bendable.VOXEL, (-32, -32, -32))
    result = jaxfit.build(noise, [(model(ball(7)), copies)], RESOLUTION, in_place=in_place)
    (copy,) = result.copies
    assert copy.model is None
    assert copy.reason
    assert result.validation is None


def test_a_large_box_of_noise_gets_one_search_and_says_so(monkeypatch):
    searches, search = [], engines.search
    monkeypatch.setattr(engines, "search", lambda *words: searches.append(words) or search(*words))
    result = jaxfit.build(density(), [(model(hinged()), 2)], RESOLUTION)
    assert [copy.reason for copy in result.copies] == ["the map cannot be told from noise"] * 2
    assert "cannot be told from noise" in result.warnings[-1]
    assert len(searches) == 1


def test_a_molecule_that_only_a_search_can_see_is_built(monkeypatch):
    monkeypatch.setattr("jaxfit.maps.target.looks_like_noise", lambda *_: True)
    (atoms,) = built(jaxfit.build(density(single()), [(model(elsewhere(hinged())), 1)], RESOLUTION))
    assert error(atoms, single()) < RIGHT


@pytest.mark.parametrize(("settings", "searches"), [({}, 0), ({"engine": "lowrank"}, 1)])
def test_a_glance_suffices_for_a_clear_fit_unless_the_user_chose_the_search(settings, searches, monkeypatch):
    made, search = [], engines.search
    monkeypatch.setattr(engines, "search", lambda *words: made.append(words) or search(*words))
    (body,) = jaxfit.assemble(density(single()), [model(elsewhere(single()))], RESOLUTION, **settings).bodies
    assert abs(body.solution.move(body.model.positions_xyz) - single()["xyz"]).max() < RIGHT
    assert len(made) == searches


def test_tasks_side_by_side_build_what_they_build_in_turn(monkeypatch):
    halves, positions = np.array_split(single(), 2), []
    for has_tasks in (False, True):
        monkeypatch.setattr("jaxfit.runtime.threads.has_tasks", lambda has_tasks=has_tasks: has_tasks)
        result = jaxfit.build(density(single()), [model(elsewhere(half)) for half in halves], RESOLUTION)
        positions.append([copy.model.positions_xyz for copy in result.copies])
    np.testing.assert_array_equal(*positions)
    assert abs(positions[0][1] - halves[1]["xyz"]).mean() < RIGHT


@pytest.mark.slow
def test_workers_change_no_file_of_a_build(start_workers, monkeypatch, tmp_path):
    models, handed, replies = (
        [model(elsewhere(half)) for half in np.array_split(single(), 2)],
        [],
        workers._replies,
    )
    jaxfit.write_result(jaxfit.build(density(single()), models, RESOLUTION), tmp_path / "here")
    start_workers()
    monkeypatch.setattr("jaxfit.runtime.threads.has_tasks", lambda: True)
    monkeypatch.setattr(workers, "_replies", lambda *words: handed.append(found := replies(*words)) or found)
    jaxfit.write_result(jaxfit.build(density(single()), models, RESOLUTION), tmp_path / "there")
    assert len(handed) > 20 and all(map(len, handed))  # none had to be run here after all
    for name in (
        "model.cif",
        "start.cif",
        "domains.csv",
        "residues.csv",
        "validation.json",
        "difference.mrc",
    ):
        here, there = ((tmp_path / folder / name).read_bytes() for folder in ("here", "there"))
        assert here[1024:] == there[1024:] if name.endswith("mrc") else here == there, name


def test_refined_b_factors_are_never_taken_for_plddt(monkeypatch):
    monkeypatch.setattr("jaxfit.maps.validation.scatterers._is_like_plddt", lambda *_: True)
    validation = jaxfit.build(density(single()), [model(single())], RESOLUTION, in_place=True).validation
    assert np.isnan(validation.fitted_b_factor) and "pLDDT" not in " ".join(validation.notes)
    fixed, moving = (
        replace(model(half), name=name) for half, name in zip(np.array_split(single(), 2), "ab", strict=True)
    )
    notes = jaxfit.build(density(single()), [moving], RESOLUTION, in_place=True, fixed=fixed).validation.notes
    assert [note[0] for note in notes if "pLDDT" in note] == ["a"]


def test_symmetry_is_not_looked_for_if_each_model_is_wanted_once(monkeypatch):
    asked = []
    monkeypatch.setattr("jaxfit.api.build.usable_symmetry", lambda _, name: asked.append(name) or (None, ()))
    for copies, symmetry in ((1, "auto"), ("auto", "auto"), (1, "C2")):
        jaxfit.assemble(density(single()), [(model(single()), copies)], RESOLUTION, symmetry=symmetry)
    assert asked == [None, "auto", "C2"]


def test_a_right_model_is_not_harmed_in_place():
    result = jaxfit.build(density(single(), noise=0.1), [model(single())], RESOLUTION, in_place=True)
    (atoms,) = built(result)
    assert error(atoms, single()) < 0.7
    assert_geometry_of(single(), atoms)
    assert [domain.verdict for domain in result.copies[0].domains] == ["confident"] * 2


def test_a_trace_is_bent_and_keeps_its_steps():
    (atoms,) = built(jaxfit.build(density(single()), [(model(elsewhere(anchors(hinged()))), 1)], RESOLUTION))
    assert error(atoms, single()) < RIGHT
    np.testing.assert_allclose(np.linalg.norm(np.diff(atoms["xyz"], axis=0), axis=1), 3.8, atol=0.1)
    assert closest_anchors(atoms) > 3.5


def test_a_duplex_bends():
    straight, radius = bendable.duplex(26), 90.0
    x, y, z = straight["xyz"].T
    arc_xyz = np.stack([(radius - y) * np.sin(x / radius), radius - (radius - y) * np.cos(x / radius), z], 1)
    truth = centred(changed(straight, xyz=arc_xyz))
    assert error(straight, truth) > 2 * RIGHT
    result = jaxfit.build(density(truth), [model(straight)], RESOLUTION, in_place=True)
    (atoms,) = built(result)
    assert error(atoms, truth) < RIGHT
    assert_geometry_of(straight, atoms, is_ideal=False)  # the input's bonds are up to 0.1 Å off
    assert max(result.validation.numbers()[name] for name in ("bond_rmsz", "angle_rmsz")) < 1


@pytest.mark.parametrize("in_place", [False, True])
def test_a_domain_with_no_density_is_unreliable_and_keeps_its_shape(in_place):
    given = model(single() if in_place else elsewhere(single()))
    result = jaxfit.build(density(between(single(), 1, 102)), [(given, 1)], RESOLUTION, in_place=in_place)
    (copy,), (atoms,) = result.copies, built(result)
    assert [domain.verdict for domain in copy.domains] == ["confident", "unreliable"]
    assert numbers(copy.unsupported) >= set(range(110, 175))
    assert error(between(atoms, 1, 100), single()) < RIGHT
    assert error(between(atoms, 105, 174), single()) < 2 * RIGHT


def domains_in_place(**options):
    result = jaxfit.build(density(single()), [model(single())], RESOLUTION, in_place=True, **options)
    assert error(built(result)[0], single()) < RIGHT
    return [numbers(domain.residues) for domain in result.copies[0].domains], result.details["inputs"][0]


def test_cross_links_bend_a_domain_that_the_map_does_not_hold(tmp_path):
    given = centred(hinged())
    truth = swung(given, HINGE, 50)
    pairs = np.random.default_rng(0).integers([1, 110], [95, 174], (400, 2))

    def lengths_in(atoms, pairs):
        return np.array([np.linalg.norm(at(atoms, a, "CA") - at(atoms, b, "CA")) for a, b in pairs])

    pairs = pairs[np.argsort(lengths_in(truth, pairs) - lengths_in(given, pairs))[:30]]
    rows = [
        f"A,{a},A,{b},{limit:.1f}" for (a, b), limit in zip(pairs, lengths_in(truth, pairs) + 1, strict=True)
    ]
    (tmp_path / "links.csv").write_text("\n".join(["chain1,res1,chain2,res2,max_distance", *rows]))
    inputs = density(between(given, 1, HINGE)), [model(given)], RESOLUTION
    (free,), (linked,) = (
        built(jaxfit.build(*inputs, in_place=True, crosslinks=table))
        for table in (None, tmp_path / "links.csv")
    )
    assert lengths_in(linked, pairs).mean() < lengths_in(free, pairs).mean() - 2
    assert error(between(linked, 1, 95), given) < RIGHT


def test_no_domains_make_one():
    domains, described = domains_in_place(domains="none")
    assert domains == [set(range(1, 175))]
    assert described["domains_from"] == "user"


def test_residues_that_the_domains_do_not_name_go_with_their_neighbours():
    given = model(elsewhere(hinged()))
    result = jaxfit.build(density(single()), [(given, 1)], RESOLUTION, domains="A:10-90/A:116-165")
    first, second = (numbers(domain.residues) for domain in result.copies[0].domains)
    assert first >= set(range(1, 101))
    assert second >= set(range(106, 175))
    assert error(built(result)[0], single()) < RIGHT


def test_a_pae_moves_the_split():
    side = np.arange(1, 175) > 50
    domains, described = domains_in_place(pae=np.where(side[:, None] == side, 2.0, 30.0))
    assert set(range(1, 51)) in domains
    assert described["domains_from"] == "PAE"


# Predictions.

LOOP, LINKER, TAIL = set(range(40, 52)), set(range(101, 115)), set(range(185, 201))


@cache
def predicted():
    """The prediction; and the truth, with its second domain swung, and no linker or tail."""
    atoms = chain(100, 14, 70, 16, seed=1)
    plddt = np.where(np.isin(atoms["number"], [*LOOP, *LINKER, *TAIL]), 40, 90) + 3 * np.sin(atoms["number"])
    truth = swung(atoms, 107, 70)
    return changed(atoms, b=plddt.round(2)), centred(truth[~np.isin(truth["number"], [*LINKER, *TAIL])])


def build_prediction(**options):
    atoms, truth = predicted()
    return jaxfit.build(density(truth), [model(elsewhere(atoms), predicted=True)], RESOLUTION, **options)


@pytest.fixture(scope="module")
def of_prediction():
    return build_prediction()


def test_loose_residues_with_no_density_are_left_out_and_listed(of_prediction):
    (copy,), (atoms,) = of_prediction.copies, built(of_prediction)
    left_out = numbers(copy.left_out)
    assert left_out == set(range(1, 201)) - set(atoms["number"].tolist())
    assert left_out >= {*range(104, 112), *range(188, 201)}  # the map is too coarse for the first three
    assert error(atoms[~np.isin(atoms["number"], [*LINKER, *TAIL])], predicted()[1]) < RIGHT


def test_a_loose_loop_with_density_is_kept(of_prediction):
    assert numbers(of_prediction.details["inputs"][0]["loose"]) == LOOP | LINKER | TAIL
    assert not LOOP & numbers(of_prediction.copies[0].left_out)


def test_keep_all_writes_one_connected_chain():
    result, (given, truth) = build_prediction(keep_all=True), predicted()
    (copy,), (atoms,) = result.copies, built(result)
    assert keys(atoms) == keys(given)
    assert copy.left_out == ""
    assert numbers(copy.unsupported) >= {*range(104, 112), *range(188, 201)}
    assert error(matching(atoms, truth), truth) < RIGHT
    assert_geometry_of(given, atoms)
    assert closest_anchors(atoms) > 3.5


def test_unsure_sugars_and_ions_are_written_where_the_map_has_them_and_listed_where_not():
    """Chain B is a tree of three sugars that the map has. It lacks sugar C:1, ion A:302 and chain D."""
    protein = centred(chain(100, seed=5))
    tip_xyz = protein["xyz"][protein["xyz"][:, 1].argmax()]
    angles = np.radians(60 * np.arange(6))
    ring_xyz = 1.45 * np.stack([np.sin(angles), 1 - np.cos(angles), 0 * angles], axis=1)
    ring_xyz = np.concatenate([ring_xyz, np.add(ring_xyz[[1, 2, 4, 5]], (0, 0, 1.43))])
    names = "C1", "C2", "C3", "C4", "C5", "O5", "O2", "O3", "C6", "O6"

    def sugar(chain_id, number, at_xyz):
        return residue(number, "MAN", dict(zip(names, ring_xyz + at_xyz, strict=True)), chain_id)

    tree = [sugar("B", n + 1, np.add(tip_xyz, (0, 1.43 + 4.33 * n, 0))) for n in range(3)]
    absent = moved(changed(ball(4), chain="D"), shift_xyz=(0, 0, 45))
    extras = [
        residue(ION, "ZN", {"ZN": (0, -32, 0)}, element="Zn"),
        sugar("C", 1, (0, -36, 14)),
        residue(LIGAND, "ZN", {"ZN": absent["xyz"].max(0)}, "D", "Zn"),
        residue(WATERS[0], "HOH", {"O": absent["xyz"].min(0)}, "D"),
    ]
    sure = np.concatenate([protein, absent])
    sure = changed(sure, b=90 + 3 * np.sin(sure["number"]))
    given = np.concatenate([sure, changed(np.concatenate(tree + extras), b=55)])
    result = jaxfit.build(density(protein, *tree), [(model(given, predicted=True), 1)], RESOLUTION)
    assert "B:1-3" in result.details["inputs"][0]["loose"]
    assert sorted(keys(built(result)[0])) == sorted(keys(np.concatenate([protein, *tree])))
    assert result.copies[0].left_out == "A:302 D:1-401 C:1"


@pytest.mark.data
@pytest.mark.parametrize("turn_rad", [(0, 0, 0), (0.4, 0.05, 2.1), (1.5, 0.4, -1.0), (-2.0, 1.1, 0.3)])
def test_a_glycan_with_density_is_built_whole_from_any_frame(fault, turn_rad, tmp_path):
    folder = fault("glycan.cif.gz").parent
    given = gemmi.read_structure(str(folder / "glycan.cif.gz"))
    turn = gemmi.Mat33(Rotation.from_rotvec(turn_rad).as_matrix().tolist())
    given[0].transform_pos_and_adp(gemmi.Transform(turn, gemmi.Vec3(0, 0, 0)))
    given.make_mmcif_document().write_file(str(tmp_path / "glycan.cif"))
    result = jaxfit.build(folder / "glycan.mrc.gz", [tmp_path / "glycan.cif"], 4.5)
    assert [sugar.name for sugar in result.copies[0].model.structure[0]["B"]] == ["NAG", "NAG", "BMA", "MAN"]
    assert result.copies[0].left_out == ""


@pytest.fixture(scope="module")
def of_complex():
    """Of three chains in a row, the second is on the other side in the map, and the third is absent."""
    a, b, c = changed(chain(100, seed=5), chain="A"), changed(ball(4), chain="B"), changed(ball(7), chain="C")
    given = np.concatenate([a, moved(b, shift_xyz=(0, 36, 0)), moved(c, shift_xyz=(0, 0, 36))])
    truth = np.concatenate([moved(a, shift_xyz=(0, 16, 0)), moved(b, (1.5, 0.4, -1.0), (0, -22, 0))])
    given = changed(elsewhere(given), b=90 + 3 * np.sin(given["number"]))
    return jaxfit.build(density(truth), [(model(given, predicted=True), 1)], RESOLUTION), truth


def test_the_chains_of_a_predicted_complex_are_placed_apart(of_complex):
    result, truth = of_complex
    (atoms,) = built(result)
    assert error(truth, atoms) < RIGHT


def test_a_chain_that_the_map_lacks_is_left_out(of_complex):
    result, _ = of_complex
    assert set(built(result)[0]["chain"]) == {"A", "B"}
    assert result.copies[0].left_out == "C:1-75"


@pytest.mark.parametrize("turn_rad", [(1.5, 0.4, -1.0), (0.189, -0.523, -0.413)])
def test_a_predicted_homodimer_is_built_once(turn_rad):
    """Each site of one chain would bring the whole dimer along."""
    a, b = changed(chain(100, seed=5), chain="A"), changed(chain(100, seed=5), chain="B")
    given = np.concatenate([a, moved(b, shift_xyz=(0, 0, 50))])
    truths = moved(a, shift_xyz=(0, 18, 0)), moved(b, turn_rad, (0, -20, 0))
    (atoms,) = built(jaxfit.build(density(*truths), [model(elsewhere(given))], RESOLUTION, symmetry=None))
    chains = [changed(atoms[atoms["chain"] == name], chain="A") for name in "AB"]
    assert max(errors(chains, [changed(truth, chain="A") for truth in truths])) < RIGHT


# Inputs that are hardly models.

TINY = {
    "peptide": lambda: model(between(single(), 6, 10)),
    "ligand": lambda: model(centred(furnished()[furnished()["number"] == LIGAND], at(single(), 50, "CA"))),
    "ion": lambda: model(residue(1, "ZN", {"ZN": at(single(), 50, "CA")}, element="Zn")),
    "beads": lambda: jaxfit.make_model(anchors(single())["xyz"][::6], np.full(29, 660.0)),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", TINY)
def test_a_tiny_model_gives_a_result_or_one_line(kind, in_place, tmp_path):
    given = TINY[kind]()
    try:
        result = jaxfit.build(density(single()), [(given, 1)], RESOLUTION, in_place=in_place)
    except jaxfit.InputError as refusal:
        assert len(str(refusal).splitlines()) == 1
        assert given.name in str(refusal)
        return
    (copy,) = result.copies
    assert bool(copy.model) != bool(copy.reason)
    jaxfit.write_result(result, tmp_path / "out")
    assert len(jaxfit.read_result(tmp_path / "out").rows) == 1
