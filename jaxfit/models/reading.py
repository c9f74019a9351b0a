"""From a file or a structure to a model: residues selected, elements mended, atoms weighed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import gemmi
import numpy as np

from jaxfit.errors import InputError
from jaxfit.io.archive import locate
from jaxfit.io.chains import adopt_structure
from jaxfit.io.elements import MD_IONS, infer_element, residue_kind
from jaxfit.io.models import read_structure, with_later_molecules
from jaxfit.io.records import keep_bonds, keep_residues
from jaxfit.io.sites import Parsed, check_atom_count
from jaxfit.io.streams import one_line
from jaxfit.models.atoms import AtomTable, atom_table
from jaxfit.models.confidence import read_confidence
from jaxfit.models.masses import template_masses
from jaxfit.models.model import AtomicModel, pdb_obstacle, require_possible_coordinates
from jaxfit.models.selection import selected_atoms, split_selection, with_selection

# What a left-justified CA, CD, NE, HG or SG, a bead or a virtual site turns into when taken for a symbol.
_SUSPECT_ELEMENTS = [b"X", *b"Ca Cd Ce Nd Ne Nh Og Sg He Hf Hg Ho B Sc Mn".split()]
_IONS = np.array(list(MD_IONS), "S")


def read_model(
    source: str | PathLike[str], *, chains: Sequence[str] | None = None, min_plddt: float | None = None
) -> AtomicModel:
    """Read the first model of a file, and weigh its atoms.

    Args:
        source: A PDB or mmCIF file, compressed or not, or an accession such as "pdb:1abc" or "af:P12345".
            A selection may follow it, as in "complex.cif:A".
        chains: The author chain ids to keep, with "_" for a blank one, or ranges such as "A:10-200".
        min_plddt: Residues below this pLDDT get no mass: they are moved and written, but not fitted.
    """
    return open_model(*split_selection(source), chains).model(min_plddt)


def model_from_structure(
    structure: gemmi.Structure,
    *,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    name: str = "model",
) -> AtomicModel:
    """What `read_model` makes of a file, made of a copy of a structure in memory."""
    return open_model(structure, "", chains, name=name).model(min_plddt)


def select_atoms(
    model: AtomicModel, *, chains: Sequence[str] | None = None, min_plddt: float | None = None
) -> AtomicModel:
    """A narrower selection. Atoms keep their places and masses, and none that was left out comes back."""
    return open_model(model, "", chains).model(min_plddt)


class Contents(NamedTuple):
    """The atoms of a source, and which of them are wanted. Masks have an entry for each atom."""

    name: str
    parsed: Parsed
    atoms: AtomTable
    members: np.ndarray  # all, unless the source holds several molecules and this is one of them
    selected: np.ndarray  # among the members
    given: AtomicModel | None  # the source, if it is a model already and so has masses of its own

    @property
    def is_prediction(self) -> bool:
        return read_confidence(self.parsed.structure, self.atoms, self.selected).is_prediction

    def model(self, min_plddt: float | None = None) -> AtomicModel:
        """The selected atoms, weighed."""
        if not (given := self.given):
            return _build_model(self, min_plddt)
        if self.selected.all() and min_plddt is None:
            return given if given.name == self.name else replace(given, name=self.name)
        chosen = _build_model(self, min_plddt or 0)
        masses = given.masses[self.selected] * (chosen.masses > 0 if min_plddt else 1)
        if not masses.any():
            raise InputError(f"none of the selected atoms of {self.name} has any mass left; select others.")
        notes = (*given.warnings, *(chosen.warnings if min_plddt or not self.members.all() else ()))
        return replace(chosen, masses=masses, warnings=tuple(dict.fromkeys(notes)))


def open_model(
    source: str | PathLike[str] | gemmi.Structure | AtomicModel,
    selection: str,
    chains: Sequence[str] | None,
    *,
    name: str | None = None,
    every_molecule: bool = False,
) -> Contents:
    """Parse a source, and select the atoms that both its own selection and `chains` name.

    Args:
        source: A path or an accession without a selection, or atoms in memory.
        selection: What followed the source's name, or "".
        chains: As in `read_model`.
        name: What messages call the selected atoms, in place of the source's name and selection.
        every_molecule: Whether later models are read too, where they hold other molecules than the first.
            They always are for a selection, so that it can name their chains.
    """
    given = source if isinstance(source, AtomicModel) else None
    if isinstance(source, str | PathLike):
        path, stem = locate(source, "model", _check_download)
        parsed = read_structure(path, stem)
    elif isinstance(source, AtomicModel | gemmi.Structure):
        stem = name or (given.name if given else "model")
        parsed = adopt_structure(
            source.located_structure() if isinstance(source, AtomicModel) else source, stem
        )
    else:
        raise InputError(
            f"the model is of type {type(source).__name__}; "
            "give a path, a gemmi.Structure or make_model(positions_xyz, masses)"
        )
    parsed = _checked(with_later_molecules(parsed, stem) if every_molecule or selection else parsed, stem)
    atoms = atom_table(parsed.structure)
    own, shared = (
        selected_atoms(atoms, one, stem, aliases=parsed.aliases) for one in (selection or None, chains)
    )
    name = name or with_selection(stem, selection)
    if not (selected := own & shared).any():
        raise InputError(
            f"{name} has none of the residues that --chain selects; select them in one way only."
        )
    return Contents(name, parsed, atoms, np.ones_like(selected), selected, given)


def chain_ids_in(source: str) -> set[str]:
    """Empty if it cannot be read as one model, as a folder or a name with a selection cannot."""
    try:
        return {chain.name for chain in open_model(source, "", None).parsed.structure[0]}
    except InputError:
        return set()


def _check_download(path: Path, name: str) -> None:
    model_from_structure(read_structure(path, name).structure, name=name)


def _checked(parsed: Parsed, name: str) -> Parsed:
    """With entities, and with a note on the models that are not used."""
    structure, models = parsed.structure, parsed.models
    count = structure[0].count_atom_sites() if len(structure) else 0
    if count == 0:
        raise InputError(f"{name} has no atoms; give a file with coordinates.")
    check_atom_count(count, name)
    structure.remove_empty_chains()
    structure.setup_entities()
    notes = [f"{name} holds {models:,} models; the first is used."] if models > 1 else []
    return parsed._replace(notes=[*notes, *parsed.notes], later=())


def _build_model(contents: Contents, min_plddt: float | None) -> AtomicModel:
    name, parsed, atoms, _, selected, _ = contents
    structure = parsed.structure.clone()
    require_possible_coordinates(atoms.positions_xyz[atoms.in_chains_of(selected)], name)
    notes = [*parsed.notes, *_operator_notes(structure, atoms, selected, name)]
    if _mend_elements(structure, atoms):
        atoms = atom_table(structure)
    confidence = read_confidence(structure, atoms, selected)
    if not selected.all():
        keep_residues(structure, selected)
        atoms = atom_table(structure)
    keep_bonds(structure, atoms.serials)
    masses, mass_notes = template_masses(atoms, confidence, name, min_plddt)
    from_cif = structure.input_format in (gemmi.CoorFormat.Mmcif, gemmi.CoorFormat.Mmjson)
    as_cif = from_cif or pdb_obstacle(structure, atoms) is not None
    return AtomicModel(
        structure, atoms.positions_xyz, masses, name, "cif" if as_cif else "pdb", (*notes, *mass_notes)
    )


def _mend_elements(structure: gemmi.Structure, atoms: AtomTable) -> bool:
    """Correct unknown elements, and metals in the place of a polymer's atoms; say whether any changed."""
    suspect = np.isin(atoms.elements, _SUSPECT_ELEMENTS)
    is_ion = atoms.names == atoms.residue_names  # programs that go by first letters make sulphur of SOD
    suspect[is_ion] |= np.isin(atoms.names[is_ion], _IONS)
    corrections = {}
    columns = (column[suspect].tolist() for column in (atoms.residue_names, atoms.names, atoms.elements))
    for residue, atom, element in {
        (r.decode(), a.decode(), e.decode()) for r, a, e in zip(*columns, strict=True)
    }:
        info = gemmi.find_tabulated_residue(residue)
        may_be_true = element in ("Hg", "B") and info and info.found() and not info.is_standard()
        if element == "X" or atom in MD_IONS or (residue_kind(residue) != "other" and not may_be_true):
            inferred = gemmi.Element(infer_element(atom, residue))
            if inferred.name != element:
                corrections[residue, atom, element] = inferred
    if corrections:
        for site in structure[0].all():
            key = (site.residue.name, site.atom.name, site.atom.element.name)
            site.atom.element = corrections.get(key, site.atom.element)
    return bool(corrections)


# Symmetry operators that a file states, and that are not applied


_STILL_ANGSTROM = 0.1  # an identity that is written with few digits moves no atom further
_LANDED_ANGSTROM = 2.0  # copies that were refined apart still agree this well in most residues
_PROBES = 200  # residues, so that each chain of a large complex has a few
_MOST_NAMED = 6


def _operator_notes(
    structure: gemmi.Structure, atoms: AtomTable, selected: np.ndarray, name: str
) -> list[str]:
    """A warning for each kind of operator that makes copies of the selection which the file lacks."""
    is_pdb = structure.input_format not in (gemmi.CoorFormat.Mmcif, gemmi.CoorFormat.Mmjson)
    notes = []
    stated = [(operator.id, operator.tr) for operator in structure.ncs if not operator.given]
    if lacking := _unapplied(stated, atoms):
        record = "MTRIX" if is_pdb else "_struct_ncs_oper"
        notes.append(_operator_note(name, record, lacking, "--expand-ncs=x"))
    chains = set(atoms.chains[atoms.first_atoms[selected[atoms.first_atoms]]].tolist())
    for assembly in structure.assemblies:  # a virus also lists parts of its first assembly
        stated = [
            (operator.name, operator.transform)
            for generator in assembly.generators
            if _applies_to(generator, structure, chains)
            for operator in generator.operators
        ]
        if lacking := _unapplied(stated, atoms):
            record = f"{'BIOMT' if is_pdb else '_pdbx_struct_assembly_gen'} of assembly {assembly.name}"
            return [
                *notes,
                _operator_note(name, one_line(record), lacking, f"--assembly={one_line(assembly.name)}"),
            ]
    return notes


def _applies_to(generator: gemmi.Assembly.Gen, structure: gemmi.Structure, chain_ids: set[str]) -> bool:
    """PDB files name chains here, and mmCIF files subchains. Some programs name neither, and mean all."""
    chains = [chain for chain in structure[0] if chain.name in chain_ids]
    subchains = {span.subchain_id() for chain in chains for span in chain.subchains()}
    names_none = not (generator.chains or generator.subchains)
    return names_none or bool(chain_ids & set(generator.chains) or subchains & set(generator.subchains))


def _unapplied(operators: Sequence[tuple[str, gemmi.Transform]], atoms: AtomTable) -> list[str]:
    """The names of those that move the atoms, and not onto a copy of their chain that the file has."""
    if not operators:
        return []
    firsts = atoms.first_atoms[atoms.is_polymer[atoms.first_atoms]]
    firsts = firsts if len(firsts) else atoms.first_atoms
    probes = firsts[:: 1 + len(firsts) // _PROBES]
    probe, other = np.nonzero(atoms.residue_numbers[probes, None] == atoms.residue_numbers[firsts])
    probe, other = probes[probe], firsts[other]
    is_copy = (atoms.residue_names[probe] == atoms.residue_names[other]) & (probe != other)
    lacking = []
    for name, transform in operators:
        moved_xyz = atoms.positions_xyz[probe] @ np.array(transform.mat.tolist()).T + transform.vec.tolist()
        distances = np.linalg.norm(moved_xyz - atoms.positions_xyz[other], axis=1)
        is_identity = (distances[probe == other] < _STILL_ANGSTROM).all()
        if not (is_identity or (distances[is_copy] < _LANDED_ANGSTROM).any()):
            lacking.append(name)
    return list(dict.fromkeys(lacking))


def _operator_note(name: str, record: str, operators: list[str], option: str) -> str:
    named = operators if len(operators) <= _MOST_NAMED else [*operators[:2], "...", operators[-1]]
    count = "an operator that is" if len(operators) == 1 else f"{len(operators):,} operators that are"
    return (
        f"{name} has {count} not applied ({record}: {one_line(', '.join(named))}), so only the atoms that "
        f"it lists are used; for all copies, first expand it, as with gemmi convert {option}."
    )
