"""Restraints, hydrogens and contacts, for models as users have them."""

import tarfile
from itertools import combinations

import bendable
import fine_maps
import gemmi
import numpy as np
import pytest
from peptides import ETHANOL, chemistry, peptide, with_ethanol, with_residue
from scipy.sparse.csgraph import shortest_path
from scipy.spatial import KDTree

import jaxfit
from jaxfit.chemistry.completion import with_side_chains
from jaxfit.chemistry.contacts import close_contacts
from jaxfit.chemistry.hydrogens import with_hydrogens
from jaxfit.chemistry.monomers import read_dictionary
from jaxfit.chemistry.restraints import bond_graph
from jaxfit.chemistry.topology import join_topologies
from jaxfit.chemistry.torsions import RAMA_CLASSES
from jaxfit.models.reading import model_from_structure
from jaxfit.ops.vectors import bond_angles, distances


def by_names(atoms, table, residue_name):
    """The ideals of the rows that touch residues of one name."""
    rows = np.flatnonzero((atoms.residue_names[table.atoms] == residue_name.encode()).any(0))
    return {b" ".join(atoms.names[table.atoms[:, row]]).decode(): table.ideals[row] for row in rows}


def without(structure, is_dropped):
    for residue in structure[0][0]:
        for index in reversed(range(len(residue))):
            if is_dropped(residue, residue[index].name):
                del residue[index]
    return structure


def test_a_peptide_has_a_tabulated_restraint_for_each_bond_and_angle():
    atoms, topology = chemistry(peptide())
    close = KDTree(atoms.positions_xyz).query_pairs(1.9)
    assert {tuple(sorted(pair)) for pair in topology.bonds.atoms.T.tolist()} == close
    degrees = np.bincount(topology.bonds.atoms.ravel())
    assert len(topology.angles.ideals) == (degrees * (degrees - 1) // 2).sum()
    assert topology.bonds.is_tabulated.all() and topology.angles.is_tabulated.all() and not topology.unknown
    assert np.count_nonzero(topology.volumes.ideals) == 19 + 4  # the Cα atoms, and Ile, Leu, Thr and Val


def test_cis_peptides_stay_cis_and_residues_get_their_classes():
    names = ("ALA", "SER", "PRO", "VAL", "GLY", "ILE", "PRO", "ALA", "ALA", "ALA")
    cis = {2: (5, -75, 160), 7: (-8, -110, 140), 8: (70, -110, 140)}
    atoms, topology = chemistry(peptide(names, cis))
    after = atoms.residue_index[topology.omegas.atoms[2]]
    assert sorted(after[topology.omegas.ideals == 0]) == [2, 7] and len(after) == 9
    order = np.argsort(topology.backbones.atoms[2])
    assert [RAMA_CLASSES[n] for n in topology.backbones.classes[order]] == [
        *("before proline", "cis proline", "isoleucine or valine", "glycine", "before proline"),
        *("trans proline", "general", "general"),
    ]


def test_a_cis_peptide_that_a_prediction_has_pulled_straight_is_taken_for_trans():
    structure = peptide(("ALA", "ALA"), {1: (0, -110, 140)})
    first, second = structure[0][0]
    along = second["N"][0].pos - first["C"][0].pos
    second["CA"][0].pos = second["N"][0].pos + along * 0.8 + (second["CA"][0].pos - second["N"][0].pos) * 0.3
    assert chemistry(structure)[1].omegas.ideals == pytest.approx([np.pi])


def test_riding_hydrogens_have_a_bonds_length_and_angles():
    atoms, topology = chemistry(peptide())
    all_xyz, parents = with_hydrogens(topology.hydrogens, atoms.positions_xyz.T), topology.hydrogens.atoms[0]
    counts = np.bincount(atoms.residue_index[parents])
    found = dict(zip(atoms.residue_names[atoms.first_atoms].astype(str), counts, strict=True))
    # Serine's hydroxyl, lysine's ammonium and the nitrogens of histidine's ring have none.
    expected = {"ALA": 5, "ARG": 13, "GLY": 3, "PRO": 7, "TRP": 10, "SER": 4, "LYS": 10, "HIS": 6}
    assert found.items() >= expected.items()
    bonds = np.hstack([topology.bonds.atoms, [parents, np.arange(topology.atom_count, all_xyz.shape[1])]])
    lengths = distances(all_xyz[:, bonds[:, -len(parents) :]])
    assert lengths.min() > 0.85 and lengths.max() < 1.0
    partners = bond_graph(bonds, all_xyz.shape[1]).tolil().rows
    corners = np.array(
        [(a, b, c) for b in set(parents) for a, c in combinations(partners[b], 2) if c >= topology.atom_count]
    )
    angles = np.degrees(bond_angles(all_xyz[:, corners.T]))
    assert angles.min() > 104 and angles.max() < 128


@pytest.mark.parametrize("margin", [-0.4, 1.5])
@pytest.mark.parametrize("slab_atoms", [20, 1000])
def test_the_contacts_are_all_close_pairs_that_are_enough_bonds_apart(margin, slab_atoms, monkeypatch):
    monkeypatch.setattr("jaxfit.chemistry.contacts.SLAB_ATOMS", slab_atoms)
    atoms, topology = chemistry(peptide(torsions=dict.fromkeys(range(22), (180, -60, -30))))
    all_xyz, spheres = with_hydrogens(topology.hydrogens, atoms.positions_xyz.T), topology.spheres
    count = all_xyz.shape[1]
    bonds = np.hstack([topology.bonds.atoms, [spheres.parents, np.arange(count)]])
    apart = shortest_path(bond_graph(bonds, count), unweighted=True)
    pairs = np.array(np.triu_indices(count, 1))
    is_wanted = apart[tuple(pairs)] > 3 + (pairs[1] >= topology.atom_count)
    is_wanted &= distances(all_xyz[:, pairs]) < spheres.radii[pairs].sum(0) + margin
    found = close_contacts(spheres, all_xyz, margin)
    assert sorted(np.sort(found.atoms, axis=0).T.tolist()) == pairs.T[is_wanted].tolist() != []
    is_polar = np.isin(atoms.elements[spheres.parents[found.atoms]], [b"N", b"O", b"S"]).all(0)
    assert found.is_hydrogen_bond.any() and is_polar[found.is_hydrogen_bond].all()


def test_a_force_fields_names_and_hydrogens_change_no_restraint():
    plain, renamed = (peptide(("ALA", "HIS", "ILE", "CYS")) for _ in range(2))
    _, his, ile, cys = renamed[0][0]
    his.name, cys.name, ile["CD1"][0].name, cys["O"][0].name = "HSD", "CYX", "CD", "OT1"
    hydrogen = cys["SG"][0].clone()
    hydrogen.name, hydrogen.element, hydrogen.pos = (
        "HG",
        gemmi.Element("H"),
        hydrogen.pos + gemmi.Position(1.3, 0, 0),
    )
    cys.add_atom(hydrogen)
    (atoms, found), expected = chemistry(renamed), chemistry(plain)[1]
    for name in ("bonds", "angles", "volumes"):
        assert sorted(getattr(found, name).ideals) == sorted(getattr(expected, name).ideals)
    assert found.spheres.radii[len(atoms.names) - 1] == 0 and not found.is_heavy[-1]


def test_each_conformer_is_restrained_once_and_never_against_another():
    structure, other = (
        peptide(("ALA", "SER", "ALA")),
        peptide(("ALA", "SER", "ALA"), chis={1: [-60, 0, 0, 0]}),
    )
    serine = structure[0][0][1]
    for name in ("CB", "OG"):
        second = other[0][0][1][name][0]
        serine[name][0].altloc, second.altloc = "A", "B"
        serine.add_atom(second)
    (atoms, found), plain = chemistry(structure), chemistry(peptide(("ALA", "SER", "ALA")))[1]
    assert [len(a.ideals) - len(b.ideals) for a, b in zip(found[3:7], plain[3:7], strict=True)] == [
        2,
        3,
        1,
        0,
    ]
    assert len(found.backbones.classes) == 1
    assert (found.side_chains.has_chis.sum(), found.side_chains.is_free.sum()) == (2, 0)
    pairs = close_contacts(found.spheres, with_hydrogens(found.hydrogens, atoms.positions_xyz.T), 5.0).atoms
    assert (found.spheres.altlocs[pairs].astype(int).sum(0) != ord("A") + ord("B")).all()


def test_a_disulfide_and_a_metal_site_are_bonds_and_their_side_chains_stay():
    structure, mate = peptide(("CYS", "HIS", "LEU")), peptide(("CYS",))[0][0][0]
    cys, his, _ = structure[0][0]
    beta, sulfur = (np.array(cys[name][0].pos.tolist()) for name in ("CB", "SG"))
    centre = sulfur + 1.1 * (sulfur - beta) / np.linalg.norm(sulfur - beta)
    shift = 2 * centre - sulfur + mate["SG"][0].pos.tolist()
    outward = his["NE2"][0].pos * 2 - his["CE1"][0].pos - his["CD2"][0].pos
    zinc = his["NE2"][0].pos + outward * (2.1 / outward.length())
    with_residue(structure, "CYS", {atom.name: shift - atom.pos.tolist() for atom in mate}, "B")
    atoms, topology = chemistry(with_residue(structure, "ZN", {"ZN": zinc.tolist()}))
    assert by_names(atoms, topology.bonds, "CYS")["SG SG"] == 2.031
    assert not topology.spheres.donates[np.flatnonzero(atoms.names == b"SG")].any()
    assert by_names(atoms, topology.bonds, "ZN") == pytest.approx({"NE2 ZN": 2.1})
    assert len(by_names(atoms, topology.angles, "ZN")) == 2


def test_a_trace_has_its_steps_and_nothing_else():
    atoms, topology = chemistry(without(peptide(), lambda _, name: name != "CA"))
    assert topology.bonds.ideals == pytest.approx([3.8] * 21, abs=0.05)
    assert [table.atoms.shape[1] for table in (*topology[4:7], topology.backbones, topology.hydrogens)] == [
        0
    ] * 5
    pairs = close_contacts(topology.spheres, atoms.positions_xyz.T, 4.0).atoms
    assert set(abs(pairs[1] - pairs[0])) == {2}


def test_missing_atoms_are_built_on_those_that_are_there():
    whole = model_from_structure(peptide(chis={2: [-177, 180, 180, 180]}))
    kept = ("N", "CA", "C", "O")
    cut = model_from_structure(
        without(
            whole.structure.clone(), lambda own, name: name not in kept + ("CB", "CG") * (own.name == "ARG")
        )
    )
    assert not chemistry(cut.structure)[1].side_chains.has_chis.any()
    completed, old = with_side_chains(cut)
    np.testing.assert_array_equal(completed.positions_xyz[old >= 0], cut.positions_xyz)
    np.testing.assert_allclose(completed.masses, whole.masses)
    atoms, topology = chemistry(completed.structure)
    is_arginine = atoms.residue_names == b"ARG"
    np.testing.assert_allclose(
        completed.positions_xyz[~is_arginine], whole.positions_xyz[~is_arginine], atol=1e-3
    )
    assert distances(completed.positions_xyz.T[:, topology.bonds.atoms]) == pytest.approx(
        topology.bonds.ideals, abs=0.06
    )
    only_alanine = np.arange(22) == 1
    assert (with_side_chains(cut, only_alanine)[1] < 0).sum() == 1


def test_joined_topologies_are_that_of_the_joined_models():
    first, second, both = (
        peptide(("ALA", "LYS", "PRO")),
        peptide(("TRP", "SER", "GLY")),
        peptide(("ALA", "LYS", "PRO")),
    )
    second[0].transform_pos_and_adp(gemmi.Transform(gemmi.Mat33(), gemmi.Vec3(0, 0, 4.5)))
    both[0].add_chain(second[0][0]).name = "B"
    joined, (atoms, whole) = join_topologies([chemistry(first)[1], chemistry(second)[1]]), chemistry(both)

    def rows(topology):
        contacts = close_contacts(
            topology.spheres, with_hydrogens(topology.hydrogens, atoms.positions_xyz.T), 1.0
        )
        tables = (*topology[3:7], topology.backbones, topology.side_chains, topology.hydrogens, contacts)
        return [sorted(np.vstack([f.reshape(-1, f.shape[-1]) for f in table]).T.tolist()) for table in tables]

    assert rows(joined) == rows(whole)
    np.testing.assert_array_equal(joined.residues, whole.residues)


@pytest.mark.parametrize("source", ["none", "file", "library", "other compound"])
def test_a_ligand_takes_its_dictionary_or_keeps_its_geometry(source, tmp_path, monkeypatch):
    (path := tmp_path / "e" / "EOH.cif").parent.mkdir()
    path.write_text(ETHANOL.replace("EOH O O", "EOH O S") if source == "other compound" else ETHANOL)
    monkeypatch.setenv("CLIBD_MON", str(tmp_path) if source == "library" else "")
    dictionary = read_dictionary(path if source in ("file", "other compound") else None)
    atoms, topology = chemistry(with_ethanol(peptide(("ALA", "ALA"))), dictionary)
    is_known = source in ("file", "library")
    assert by_names(atoms, topology.bonds, "EOH")["C1 O"] == pytest.approx(1.42 if is_known else 1.52)
    assert np.degrees(by_names(atoms, topology.angles, "EOH")["C2 C1 O"]) == pytest.approx(
        112 if is_known else 120
    )
    assert (atoms.residue_names[topology.hydrogens.atoms[0]] == b"EOH").sum() == 3 * is_known
    assert topology.unknown == (() if is_known else ("EOH",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "is not a file"),
        ("ATOM 1", "cannot be read"),
        ("data_x\n_cell.length_a 1", "no ideal bond lengths"),
    ],
)
def test_a_bad_dictionary_is_refused_in_one_line(text, cause, tmp_path):
    if text:
        (tmp_path / "ligand.cif").write_text(text)
    with pytest.raises(jaxfit.InputError, match=rf"^\S*ligand.cif [^\n]*{cause}[^\n]*$"):
        read_dictionary(tmp_path / "ligand.cif")


@pytest.mark.data
@pytest.mark.parametrize("name", ["6yyt.pdb.gz", "5ni1.cif.gz", "7pbl.pdb.gz"])
def test_bonds_and_hydrogens_of_rna_dna_and_ligands_are_those_of_gemmi(name, data_dir, tmp_path, monkeypatch):
    with tarfile.open(data_dir / "geometry/monomers.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("CLIBD_MON", str(tmp_path / "monomers"))
    structure = jaxfit.read_model(data_dir / "models" / name).structure.clone()
    structure.remove_hydrogens()
    gemmi.Selection("(!AGS,HOH)").remove_not_selected(structure)
    atoms, topology = chemistry(structure)
    library = gemmi.read_monomer_lib(str(tmp_path / "monomers"), structure[0].get_all_residue_names())
    theirs = gemmi.prepare_topology(
        structure, library, h_change=gemmi.HydrogenChange.ReAdd, ignore_unknown_links=True
    )
    heavy = [bond for bond in theirs.bonds if not any(atom.is_hydrogen() for atom in bond.atoms)]
    ends = KDTree(atoms.positions_xyz).query([[atom.pos.tolist() for atom in bond.atoms] for bond in heavy])[
        1
    ]
    ideals = dict(zip(map(frozenset, topology.bonds.atoms.T.tolist()), topology.bonds.ideals, strict=True))
    misfits = [
        ideals[frozenset(pair)] - bond.restr.value for pair, bond in zip(ends.tolist(), heavy, strict=True)
    ]
    assert np.mean(np.abs(misfits) < 0.001) > 0.99  # the others are at the ends of chains, and at metals
    placed = KDTree([site.atom.pos.tolist() for site in structure[0].all() if site.atom.is_hydrogen()])
    errors = placed.query(with_hydrogens(topology.hydrogens, atoms.positions_xyz.T).T[topology.atom_count :])[
        0
    ]
    assert np.median(errors) < 0.03 and np.mean(errors < 0.15) > 0.98  # a haem's methyls have no one place
    assert not topology.unknown


@pytest.mark.parametrize("name", ["UNK", "HSE"])
def test_a_ligand_is_not_taken_for_the_amino_acid_whose_name_it_has(name):
    ligand = {"C": (0, 9, 9), "C1": (1.5, 9, 9), "O": (2.2, 10.2, 9)}
    atoms, topology = chemistry(with_residue(peptide(("ALA", "ALA")), name, ligand))
    assert by_names(atoms, topology.bonds, name) == pytest.approx({"C C1": 1.5, "C1 O": 1.389}, abs=0.001)
    assert topology.unknown == (name,)


def test_a_link_that_is_declared_but_torn_gets_the_figures_of_a_bond():
    structure = peptide(("LYS", "ALA", "ASP"))
    chain, link = structure[0][0], gemmi.Connection()
    chain[0]["NZ"][0].pos = chain[2]["CG"][0].pos + gemmi.Position(0, 0, 5)
    del chain[2][-1]
    link.type, link.asu = gemmi.ConnectionType.Covale, gemmi.Asu.Same
    link.partner1, link.partner2 = (
        gemmi.make_address(chain, chain[n], chain[n][name][0]) for n, name in ((0, "NZ"), (2, "CG"))
    )
    structure.connections.append(link)
    _, topology = chemistry(structure)
    bonds, angles, volumes = (table.ideals[~table.is_tabulated] for table in topology[3:6])
    assert bonds == pytest.approx([1.4], abs=0.1) and not volumes.size
    assert sorted(np.degrees(angles)) == pytest.approx([109.5, 120, 120], abs=0.1)


def test_a_bond_that_one_conect_record_states_outlasts_the_completing_of_a_side_chain(tmp_path):
    atoms = fine_maps.peptide()
    structure = bendable.structure(atoms[atoms["name"] != "CE"])
    structure.assign_serial_numbers()
    first, *_, last = (site.atom.serial for site in structure[0].all() if site.atom.name == "SD")
    text = structure.make_pdb_string(gemmi.PdbWriteOptions(preserve_serial=True, end_record=False))
    (tmp_path / "linked.pdb").write_text(f"{text}CONECT{first:5}{last:5}\n")
    whole = with_side_chains(jaxfit.read_model(tmp_path / "linked.pdb"))[0].structure
    names = {site.atom.serial: site.atom.name for site in whole[0].all()}
    assert [names[serial] for serial in whole.conect_map] == ["SD", "SD"]
