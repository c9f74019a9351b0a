"""Keeping a structure's records true when its parts are dropped, renamed, moved or merged with others."""

from __future__ import annotations

import itertools
import string
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import gemmi
import numpy as np

# Crystal symmetry, assembly operators and TLS groups are stated in the deposited frame.
_FRAME_REMARKS = ("REMARK 285", "REMARK 290", "REMARK 300", "REMARK 350")
_TLS_WORDS = ("ORIGIN FOR THE GROUP", "T TENSOR", "L TENSOR", "S TENSOR")
_TLS_TERMS = tuple(f" {tensor}{term}:" for tensor in "TLS" for term in ("11", "21", "31", "33", "13"))


# Moving


def moved(structure: gemmi.Structure, rotation: np.ndarray, translation_xyz: np.ndarray) -> gemmi.Structure:
    """A copy at x' = rotation @ x + translation, without the records that held only in the old frame."""
    structure = structure.clone()
    transform = gemmi.Transform(gemmi.Mat33(rotation.tolist()), gemmi.Vec3(*translation_xyz.tolist()))
    structure[0].transform_pos_and_adp(transform)
    structure.cell, structure.spacegroup_hm, structure.has_origx = gemmi.UnitCell(), "P 1", False
    for operator in structure.ncs:
        turned = transform.combine(operator.tr).combine(transform.inverse())
        operator.tr.mat.fromlist(turned.mat.tolist())
        operator.tr.vec.fromlist(turned.vec.tolist())
    # Bonds to crystal neighbours go with the cell.
    _filter(structure.connections, lambda link: link.asu != gemmi.Asu.Different)
    _drop_assemblies(structure)
    structure.raw_remarks = [line for line in structure.raw_remarks if not _is_tls(line)]
    if "_cell.Z_PDB" in structure.info:
        del structure.info["_cell.Z_PDB"]
    return structure


def _drop_assemblies(structure: gemmi.Structure) -> None:
    structure.assemblies.clear()
    structure.raw_remarks = [line for line in structure.raw_remarks if not line.startswith(_FRAME_REMARKS)]


def _is_tls(line: str) -> bool:
    return line.startswith("REMARK   3") and any(word in line for word in _TLS_WORDS + _TLS_TERMS)


# Dropping and renaming


def keep_residues(structure: gemmi.Structure, kept_atoms: np.ndarray) -> None:
    """Remove the residues of all other atoms, with the records that name them."""
    model, end, dropped = structure[0], len(kept_atoms), set()
    for chain in reversed(model):
        for index in reversed(range(len(chain))):
            end -= len(chain[index])
            if not kept_atoms[end : end + len(chain[index])].any():
                dropped.add((chain.name, str(chain[index].seqid)))
                del chain[index]
    structure.remove_empty_chains()
    keep_records_of(structure, {chain.name: chain.name for chain in model}, dropped)
    present = {span.subchain_id() for span in model.subchains()}
    for index in reversed(range(len(structure.entities))):
        entity = structure.entities[index]
        entity.subchains = [name for name in entity.subchains if name in present]
        if not entity.subchains:
            del structure.entities[index]
    _drop_assemblies(structure)


def keep_bonds(structure: gemmi.Structure, serials: np.ndarray) -> None:
    """Reduce CONECT to the atoms that are there. Atoms with ambiguous serial numbers get new ones."""
    bonds = structure.conect_map
    ordered = np.sort(serials)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    renumber = len(repeated) > 0 or ordered[0] <= 0
    if renumber:
        structure.assign_serial_numbers()
    if bonds:
        structure.clear_conect()
        rows = np.flatnonzero(
            np.isin(serials, [*bonds, *(one for others in bonds.values() for one in others)])
            & ~np.isin(serials, repeated)
        )
        new = {int(serials[row]): int(row + 1 if renumber else serials[row]) for row in rows}
        pairs = [(a, b) for a, others in bonds.items() for b in others if a in new and b in new]
        counts = Counter(pairs)  # a repeated partner states the bond's order
        for a, b in sorted({(min(pair), max(pair)) for pair in counts}):
            structure.add_conect(new[a], new[b], max(counts[a, b], counts[b, a]))


def keep_records_of(
    structure: gemmi.Structure, chain_ids: Mapping[str, str], dropped: Container[tuple[str, str]] = ()
) -> None:
    """Drop the records that name a chain outside `chain_ids`; rename the chains of the others by it.

    Records that name a `dropped` residue, given by chain id and number, go too.
    """

    def kept(*addresses: gemmi.AtomAddress | gemmi.ModRes) -> bool:
        places = [(address.chain_name, str(address.res_id.seqid)) for address in addresses]
        if any(place[0] not in chain_ids or place in dropped for place in places):
            return False
        for address in addresses:
            address.chain_name = chain_ids[address.chain_name]
        return True

    _keep_records(structure, kept)


def _keep_records(structure: gemmi.Structure, kept: Callable[..., bool]) -> None:
    """`kept` is given the addresses of each record, and may change them."""

    def sheet_kept(sheet: gemmi.Sheet) -> bool:
        for index in reversed(range(len(sheet.strands))):
            strand = sheet.strands[index]
            if not kept(strand.start, strand.end):
                del sheet.strands[index]
            elif not kept(strand.hbond_atom1, strand.hbond_atom2):
                strand.hbond_atom1 = strand.hbond_atom2 = gemmi.AtomAddress()
        return len(sheet.strands) > 0

    _filter(structure.helices, lambda helix: kept(helix.start, helix.end))
    _filter(structure.sheets, sheet_kept)
    _filter(structure.connections, lambda link: kept(link.partner1, link.partner2))
    structure.cispeps = [cis for cis in structure.cispeps if kept(cis.partner_c, cis.partner_n)]
    structure.mod_residues = [modified for modified in structure.mod_residues if kept(modified)]


def _filter(
    items: gemmi.HelixList | gemmi.SheetList | gemmi.ConnectionList, test: Callable[..., bool]
) -> None:
    for index in reversed(range(len(items))):
        if not test(items[index]):
            del items[index]


def trim_secondary_structure(structure: gemmi.Structure) -> None:
    """Shorten each helix and strand to the residues that are there, and drop those that have none.

    gemmi writes neither a helix nor a strand whose first or last residue is missing.
    """
    if not (structure.helices or structure.sheets):
        return
    residues: dict[str, dict[tuple[int, str], gemmi.Residue]] = {}
    for chain in structure[0]:
        polymer = {_number(residue): residue for residue in chain.get_polymer().first_conformer()}
        residues[chain.name] = polymer | residues.get(chain.name, {})

    def trimmed(element: gemmi.Helix | gemmi.Sheet.Strand) -> bool:
        present = residues.get(element.start.chain_name, {})
        first, last = _number(element.start.res_id), _number(element.end.res_id)
        if first not in present or last not in present:
            if not (inside := [number for number in present if first <= number <= last]):
                return False
            first, last = inside[0], inside[-1]
            if isinstance(element, gemmi.Helix):
                element.length = len(inside)
        for end, number in ((element.start, first), (element.end, last)):
            end.res_id.seqid, end.res_id.name = present[number].seqid, present[number].name
        return True

    _filter(structure.helices, trimmed)
    for sheet in structure.sheets:
        for index in reversed(range(len(sheet.strands))):
            if not trimmed(sheet.strands[index]):
                del sheet.strands[index]
                if index < len(sheet.strands):
                    _unpair(sheet.strands[index])
    _filter(structure.sheets, lambda sheet: len(sheet.strands) > 0)


def _unpair(strand: gemmi.Sheet.Strand) -> None:
    """A strand's sense and hydrogen bond are stated against the strand before it."""
    strand.sense = 0
    strand.hbond_atom1 = strand.hbond_atom2 = gemmi.AtomAddress()


def _number(residue: gemmi.ResidueId) -> tuple[int, str]:
    return residue.seqid.num or 0, residue.seqid.icode


# Splitting and merging


def share_records(structure: gemmi.Structure, parts: Mapping[str, list[str]]) -> None:
    """Give a record that names a shared chain id to each chain in `parts` that has the record's residues."""
    if not parts:
        return
    present = {(chain.name, str(r.seqid), r.name) for chain in structure[0] for r in chain}
    records = structure.clone()
    del records[:]
    _keep_records(structure, lambda *addresses: not any(a.chain_name in parts for a in addresses))
    for index in range(max(map(len, parts.values()))):
        ids = {written: new[index] for written, new in parts.items() if index < len(new)}

        def kept(*addresses: gemmi.AtomAddress | gemmi.ModRes, ids: Mapping[str, str] = ids) -> bool:
            is_shared = any(address.chain_name in ids for address in addresses)
            for address in addresses:
                address.chain_name = ids.get(address.chain_name, address.chain_name)
            return is_shared and all(
                (a.chain_name, str(a.res_id.seqid), a.res_id.name) in present for a in addresses
            )

        _keep_records(own := records.clone(), kept)
        _append_records(structure, own, str(index + 1))
    for written, new in parts.items():
        if entity := structure.get_entity(written):  # from SEQRES
            entity.name = new[0]
    if len({(r.subchain, chain.name) for chain in structure[0] for r in chain}) > len(
        {residue.subchain for chain in structure[0] for residue in chain}
    ):
        structure.add_entity_types()
        structure.assign_subchains(force=True)
        for entity in structure.entities:
            entity.subchains = []


def merge_structures(bodies: Sequence[gemmi.Structure]) -> tuple[gemmi.Structure, list[list[str]]]:
    """One structure, and each body's chain ids in it. The bodies are used up."""
    assembly = gemmi.Structure()
    assembly.name, assembly.spacegroup_hm = "assembly", "P 1"
    assembly.add_model(gemmi.Model(1))
    chain_ids = merged_chain_ids(bodies)
    for number, (body, new_ids) in enumerate(zip(bodies, chain_ids, strict=True), start=1):
        renamed: dict[str, str] = {}
        for chain, new_id in zip(body[0], new_ids, strict=True):
            renamed.setdefault(chain.name, new_id)
            chain.name = new_id
        keep_records_of(body, renamed)
        _append_body(assembly, body, number)
    assembly.assign_serial_numbers()
    return assembly, [list(dict.fromkeys(new_ids)) for new_ids in chain_ids]


def merged_chain_ids(bodies: Sequence[gemmi.Structure]) -> list[list[str]]:
    """The id that merging gives each chain of each body: its own, unless an earlier chain has that."""
    spare = spare_chain_ids({chain.name for body in bodies for chain in body[0]})
    taken = {""}
    result: list[list[str]] = []
    for body in bodies:
        joined = _parts_belong_together(body[0])
        latest: dict[str, str] = {}
        result.append([])
        for chain in body[0]:
            if not (joined and chain.name in latest):
                latest[chain.name] = next(spare) if chain.name in taken else chain.name
                taken.add(latest[chain.name])
            result[-1].append(latest[chain.name])
    return result


def _parts_belong_together(model: gemmi.Model) -> bool:
    """Ligands and waters go with their chain, unless parts of one name repeat residue numbers."""
    if len({chain.name for chain in model}) == len(model):
        return True
    places = [place for chain in model for place in {_place(chain, residue) for residue in chain}]
    return len(set(places)) == len(places)


def _place(chain: gemmi.Chain, residue: gemmi.Residue) -> tuple[str, str, str]:
    """A ligand may have the number of a residue of another name."""
    return chain.name, str(residue.seqid), residue.name if residue.het_flag == "H" else ""


def _append_body(assembly: gemmi.Structure, body: gemmi.Structure, number: int) -> None:
    labels: dict[str, list[str]] = {}
    counts = Counter[str]()
    for chain in body[0]:
        for span in chain.subchains():
            label = f"{chain.name}x{counts[chain.name]}" if counts[chain.name] else chain.name
            counts[chain.name] += 1
            labels.setdefault(span.subchain_id(), []).append(label)
            for residue in span:
                residue.subchain = label
        assembly[0].add_chain(chain)
    for entity in body.entities:
        entity.name = f"{number}.{entity.name}"
        entity.subchains = [label for old in entity.subchains for label in labels.get(old, [])]
        assembly.entities.append(entity)
    _append_records(assembly, body, str(number))


def _append_records(structure: gemmi.Structure, other: gemmi.Structure, suffix: str) -> None:
    """Add the other's records of residues, with a suffix that keeps their names apart."""
    for sheet in other.sheets:
        sheet.name = f"{sheet.name}-{suffix}"  # with an underscore, gemmi reads each sheet back twice
        structure.sheets.append(sheet)
    for link in other.connections:
        link.name = f"{link.name}_{suffix}"
        structure.connections.append(link)
    structure.helices.extend(other.helices)
    structure.cispeps = [*structure.cispeps, *other.cispeps]
    structure.mod_residues = [*structure.mod_residues, *other.mod_residues]


def spare_chain_ids(reserved: set[str]) -> Iterator[str]:
    """Without end, the shortest first."""
    singles = string.ascii_uppercase + string.ascii_lowercase + string.digits
    longer = ("".join(p) for n in itertools.count(2) for p in itertools.product(singles[:26], repeat=n))
    return (name for name in itertools.chain(singles, longer) if name not in reserved)
