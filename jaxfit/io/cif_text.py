"""mmCIF text from and to gemmi's structures, with what some programs leave out supplied on the way.

Readers of mmCIF trace a polymer by `label_seq_id`, which counts along its entity's sequence. PDB files and
the output of prediction programs often state no sequence, so it is then taken from the residues.
"""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import gemmi
import numpy as np

from jaxfit.errors import InputError
from jaxfit.io.chains import Labels, label_apart
from jaxfit.io.records import share_records, trim_secondary_structure
from jaxfit.io.sites import NO_NUMBER, Parsed, Sites, flat_structure, residue_runs, sites_of

# Reading


_BLOCK = re.compile(rb"^[ \t]*data_", re.IGNORECASE | re.MULTILINE)
# gemmi finds no atoms without these columns: each is copied from its twin, or else filled in.
_NEEDED_COLUMNS = {
    "id": (None, "0"),
    "type_symbol": (None, "X"),
    "label_alt_id": (None, "."),
    "label_asym_id": ("auth_asym_id", "A"),
    "occupancy": (None, "1"),
    "B_iso_or_equiv": (None, "0"),
    "auth_seq_id": ("label_seq_id", "."),
}


# gemmi does not model this category, so its rows ride along in `Structure.info`, as JSON.
SEQUENCE_DIFFERENCES = "_struct_ref_seq_dif."
_DIFFERENCE_TAGS = [
    *("pdbx_pdb_strand_id", "pdbx_seq_db_accession_code"),
    *("pdbx_seq_db_seq_num", "?pdbx_auth_seq_num", "seq_num"),
]


def parse_cif(text: bytes, name: str) -> Parsed:
    """The first model of the first block that has atoms."""
    if not _BLOCK.search(text):
        text = b"data_model\n" + text
    try:
        document = gemmi.cif.read_string(text)
    except RuntimeError:  # files that were joined with `cat` may all have one name for their block
        numbers = itertools.count()
        document = gemmi.cif.read_string(_BLOCK.sub(lambda match: b"%s%d_" % (match[0], next(numbers)), text))
    blocks = [block for block in document if block.find_values("_atom_site.Cartn_x")]
    if not blocks:
        raise InputError(f"{name} has no atoms (no _atom_site.Cartn_x); give the entry's coordinate file.")
    first = _parse_block(blocks[0], name)
    if differences := blocks[0].find(SEQUENCE_DIFFERENCES, _DIFFERENCE_TAGS):
        rows = [[row.str(at) if row.has(at) else "" for at in range(len(row))] for row in differences]
        first.structure.info[SEQUENCE_DIFFERENCES] = json.dumps(rows)
    later = itertools.chain(first.later, (_parse_block(block, name).structure for block in blocks[1:]))
    return first._replace(models=first.models + len(blocks) - 1, later=later)


def _parse_block(block: gemmi.cif.Block, name: str) -> Parsed:
    if missing := [tag for tag in _NEEDED_COLUMNS if not block.find_values(f"_atom_site.{tag}")]:
        columns = block.get_mmcif_category("_atom_site.", raw=True)
        count = len(next(iter(columns.values())))
        for tag in missing:
            twin, default = _NEEDED_COLUMNS[tag]
            columns[tag] = columns.get(twin) or [default] * count
        block.set_mmcif_category("_atom_site.", columns, raw=True)
    structure = gemmi.make_structure_from_block(block)
    models, later = len(structure), _later_models(structure.clone()) if len(structure) > 1 else ()
    del structure[1:]
    if not len(structure) or _is_as_written(structure, name):
        return Parsed(structure, models, [], {}, later)

    columns = block.get_mmcif_category("_atom_site.", raw=True)
    table = {tag.lower(): np.array(values, object) for tag, values in columns.items()}
    if (numbers := table.get("pdbx_pdb_model_num")) is not None:
        table = {tag: values[numbers == numbers[0]] for tag, values in table.items()}
    sites = _read_sites(table)
    labels = label_apart(sites, residue_runs(sites), name)
    if labels.sites is not sites:
        block.set_mmcif_category("_atom_site.", _relabelled(table, labels), raw=True)
        structure = gemmi.make_structure_from_block(block)
        share_records(structure, labels.parts)
    return Parsed(structure, models, labels.notes, labels.aliases, later)


def _later_models(structure: gemmi.Structure) -> Iterator[gemmi.Structure]:
    """Each model but the first, as a structure of its own."""
    for index in range(1, len(structure)):
        own = gemmi.Structure()
        own.add_model(structure[index])
        yield own


def _is_as_written(structure: gemmi.Structure, name: str) -> bool:
    """Whether gemmi has gathered no atoms, and no labels are shared. That spares reading the text again."""
    flat = flat_structure(structure)
    if (np.diff(flat.serials) <= 0).any():
        return False
    sites = sites_of(structure, flat)
    labels = label_apart(sites, residue_runs(sites), name)
    return labels.sites is sites and not labels.notes


def _read_sites(table: dict[str, np.ndarray]) -> Sites:
    def column(*tags: str) -> np.ndarray:
        """For each atom, the first of these that it has."""
        result = np.zeros(len(table["cartn_x"]), "S1")
        for tag in (tag for tag in tags if tag in table):
            result = np.where(
                result == b"", np.array(list(map(gemmi.cif.as_string, table[tag])), "S"), result
            )
        return result

    # Old files have the insertion code in the number's column.
    numbers = [re.fullmatch(rb"(-?\d{1,9})(\D?)", text) for text in column("auth_seq_id", "label_seq_id")]
    codes = column("pdbx_pdb_ins_code")
    return Sites(
        chains=column("auth_asym_id" if "auth_asym_id" in table else "label_asym_id"),
        segments=column("label_asym_id"),
        numbers=np.array([int(number[1]) if number else NO_NUMBER for number in numbers]),
        insertion_codes=np.where(codes == b"", [number[2] if number else b"" for number in numbers], codes),
        residue_names=column("auth_comp_id", "label_comp_id"),
        names=column("auth_atom_id", "label_atom_id"),
        altlocs=column("label_alt_id"),
        is_hetero=column("group_pdb") == b"HETATM",
        after_ter=np.zeros(len(codes), bool),
        positions_xyz=np.array([list(map(gemmi.cif.as_number, table[f"cartn_{axis}"])) for axis in "xyz"]).T,
    )


def _relabelled(table: dict[str, np.ndarray], labels: Labels) -> dict[str, list[str]]:
    sites = labels.sites
    table = table | {
        "auth_asym_id": np.array([gemmi.cif.quote(chain.decode()) for chain in sites.chains]),
        "auth_seq_id": sites.numbers.astype(str),
        "pdbx_pdb_ins_code": np.array(
            [gemmi.cif.quote(c.decode()) if c else "?" for c in sites.insertion_codes]
        ),
    }
    order = slice(None) if labels.order is None else labels.order
    return {tag: values[order].tolist() for tag, values in table.items()}


# Writing, with an entity and a sequence for each molecule


# Unrelated nucleic acids agree on this many residues once in a million pairs; proteins far less often.
_LEAST_SHARED_RESIDUES = 10

# A residue's number and insertion code, and how often its chain has used the two before.
_Place = tuple[int, str, int]

_COMPONENT_TYPES = {
    gemmi.ResidueKind.AA: "L-peptide linking",
    gemmi.ResidueKind.PAA: "L-peptide linking",
    gemmi.ResidueKind.MAA: "L-peptide linking",
    gemmi.ResidueKind.AAD: "D-peptide linking",
    gemmi.ResidueKind.RNA: "RNA linking",
    gemmi.ResidueKind.DNA: "DNA linking",
    gemmi.ResidueKind.PYR: "saccharide",
    gemmi.ResidueKind.KET: "saccharide",
    gemmi.PolymerType.PeptideL: "L-peptide linking",
    gemmi.PolymerType.PeptideD: "D-peptide linking",
    gemmi.PolymerType.Rna: "RNA linking",
    gemmi.PolymerType.DnaRnaHybrid: "RNA linking",
    gemmi.PolymerType.Dna: "DNA linking",
}


def cif_text(structure: gemmi.Structure, *, unmoved: bool) -> str:
    """The structure as mmCIF, with all that readers need to trace its polymers. It is changed on the way."""
    structure.name = re.sub(r"[^\w.-]", "_", structure.name, flags=re.ASCII) or "model"
    complete_entities(structure)
    for chain in structure[0]:
        for residue in chain:
            residue.segment = ""  # mmCIF has none, and gemmi finds no helix or link in a residue with one
    trim_secondary_structure(structure)
    groups = gemmi.MmcifOutputGroups(True, auth_all=True, tls=unmoved, cell=unmoved, symmetry=unmoved)
    document, types = structure.make_mmcif_document(groups), _component_types(structure)
    document[0].set_mmcif_category("_chem_comp.", {"id": list(types), "type": list(types.values())})
    return document.as_string()


def complete_entities(structure: gemmi.Structure) -> None:
    """Give equal molecules one entity, every polymer a sequence, and each of its residues a label_seq_id."""
    structure.assign_label_seq_id(force=False)
    spans = list(structure[0].subchains())
    entities = {span.subchain_id(): _own_entity(structure, span) for span in spans}
    polymers = [span for span in spans if span[0].entity_type == gemmi.EntityType.Polymer]
    stated = [span for span in polymers if entities[span.subchain_id()].full_sequence]
    for family in _families([span for span in polymers if not entities[span.subchain_id()].full_sequence]):
        like = next((span for span in stated if family.overlaps(_names_by_place(span))), None)
        sequence = entities[like.subchain_id()].full_sequence if like else []
        if not all(_label_by_alignment(span, sequence) for span in family.chains):
            sequence = _label_by_number(family)
        for span in family.chains:
            entities[span.subchain_id()].full_sequence = sequence

    distinct: dict[tuple[object, ...], gemmi.Entity] = {}
    for span in sorted(spans, key=lambda span: span[0].entity_type.value):  # polymers first
        own = entities[span.subchain_id()]
        parts = ["HOH"] if own.entity_type == gemmi.EntityType.Water else [residue.name for residue in span]
        entity = distinct.setdefault((own.entity_type, *(own.full_sequence or parts)), own)
        entity.subchains = list(dict.fromkeys([*entity.subchains, span.subchain_id()]))
    for number, entity in enumerate(distinct.values(), 1):
        entity.name = str(number)
    structure.entities = gemmi.EntityList(distinct.values())
    structure.add_entity_ids(overwrite=True)


def _component_types(structure: gemmi.Structure) -> dict[str, str]:
    """`_chem_comp.type` by residue name. A residue that gemmi does not know links as its polymer does."""
    types = {residue.name: "non-polymer" for chain in structure[0] for residue in chain}
    for entity in structure.entities:
        names = {name for alternatives in entity.full_sequence for name in alternatives.split(",")}
        types |= dict.fromkeys(names, _COMPONENT_TYPES.get(entity.polymer_type, "other"))
    for name in types:
        if name == "GLY":  # neither L nor D
            types[name] = "peptide linking"
        elif known := gemmi.find_tabulated_residue(name):
            types[name] = _COMPONENT_TYPES.get(known.kind, types[name])
    return dict(sorted(types.items()))


def _own_entity(structure: gemmi.Structure, span: gemmi.ResidueSpan) -> gemmi.Entity:
    """An entity for this span alone. It has the stated sequence, unless the residues contradict that."""
    stated = structure.get_entity_of(span)
    is_polymer = span[0].entity_type == gemmi.EntityType.Polymer
    sequence = stated.full_sequence if stated and is_polymer else []
    if sequence and (_is_labelled(span, sequence) or _label_by_alignment(span, sequence)):
        entity = gemmi.EntityList([stated])[0]  # a copy, with its references to databases
        entity.subchains = []
        return entity
    entity = gemmi.Entity("")
    entity.entity_type = span[0].entity_type
    if is_polymer:
        entity.polymer_type = span.check_polymer_type()
    return entity


def _is_labelled(span: gemmi.ResidueSpan, sequence: list[str]) -> bool:
    names: dict[int | None, str] = dict(enumerate(sequence, 1))
    return all(
        residue.name in names.get(residue.label_seq, "").split(",") for residue in span.first_conformer()
    )


def _label_by_alignment(span: gemmi.ResidueSpan, sequence: list[str]) -> bool:
    """Number the residues along `sequence`, if it has every one of them, and say whether it has."""
    count = len(_names_by_place(span))
    found = gemmi.align_sequence_to_polymer(sequence, span, span.check_polymer_type()) if sequence else None
    if not found or found.match_count < count:
        return False
    _set_labels(span, [label for label, mark in enumerate(found.add_gaps("x" * count, 2), 1) if mark == "x"])
    return True


def _label_by_number(family: _Family) -> list[str]:
    """Number the residues along all that the family's chains have, and return that sequence."""
    labels = {place: label for label, place in enumerate(family.names, 1)}
    for span in family.chains:
        _set_labels(span, [labels[place] for place in _names_by_place(span)])
    return list(family.names.values())


def _set_labels(span: gemmi.ResidueSpan, labels: list[int]) -> None:
    # gemmi's groups are valid only until the next is taken, so they cannot be put in a list.
    for group, label in zip(span.residue_groups(), labels, strict=True):
        for residue in group:
            residue.label_seq = label


@dataclass
class _Family:
    """Chains that are numbered alike and have the same residue wherever two of them have one."""

    chains: list[gemmi.ResidueSpan]
    names: dict[_Place, str]  # of all their residues, in order

    def overlaps(self, names: dict[_Place, str]) -> bool:
        shared = [place for place in names if place in self.names]
        return (
            len(shared) >= _LEAST_SHARED_RESIDUES
            and len({names[place] for place in shared}) > 1  # one run of UNK is like any other
            and all(names[place] == self.names[place] for place in shared)
        )

    def admit(self, other: _Family) -> bool:
        """Take in the other's chains, if they are the same molecule, and say whether they are."""
        if not self.overlaps(other.names):
            return False
        union = dict(sorted((self.names | other.names).items(), key=lambda item: item[0][0]))
        if any([place for place in union if place in own] != list(own) for own in (self.names, other.names)):
            return False  # their numbers do not give their order
        self.chains, self.names = self.chains + other.chains, union
        return True


def _families(spans: list[gemmi.ResidueSpan]) -> list[_Family]:
    families: list[_Family] = []
    for span in spans:
        newest = _Family([span], _names_by_place(span))
        # A chain may join two families that had no residue in common.
        families = [*(family for family in families if not newest.admit(family)), newest]
    return families


def _names_by_place(span: gemmi.ResidueSpan) -> dict[_Place, str]:
    """Alternative residues at one place are joined with commas, as in gemmi's sequences."""
    names, used, last = dict[_Place, str](), Counter[tuple[int, str]](), None
    for residue in span:
        seqid = residue.seqid
        number = seqid.num or 0, seqid.icode
        if number == last:
            names[*number, used[number] - 1] += f",{residue.name}"
        else:
            names[*number, used[number]] = residue.name
            used[number] += 1
        last = number
    return names
