"""Several structures as one, with a chain id of its own for each chain."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator, Sequence

import gemmi

from jaxfit.io.records import keep_records_of


def merge_structures(bodies: Sequence[gemmi.Structure]) -> tuple[gemmi.Structure, list[list[str]]]:
    """One structure, and each body's chain ids in it. The bodies are used up."""
    assembly = gemmi.Structure()
    assembly.name, assembly.spacegroup_hm = "assembly", "P 1"
    assembly.add_model(gemmi.Model(1))
    spare = _spare_chain_ids({chain.name for body in bodies for chain in body[0]})
    taken = {""}
    result: list[list[str]] = []
    for number, body in enumerate(bodies, start=1):
        _join_parts(body)
        renamed: dict[str, str] = {}
        result.append([])
        for chain in body[0]:
            new_id = next(spare) if chain.name in taken else chain.name
            taken.add(new_id)
            renamed.setdefault(chain.name, new_id)
            chain.name = new_id
            result[-1].append(new_id)
        keep_records_of(body, renamed)
        _append_body(assembly, body, number)
    assembly.deduplicate_entities()
    for number, entity in enumerate(assembly.entities, start=1):
        entity.name = str(number)
    assembly.add_entity_ids(overwrite=True)
    assembly.assign_serial_numbers()
    return assembly, result


def _join_parts(structure: gemmi.Structure) -> None:
    """Put ligands and waters with their chain, unless parts of one name repeat residue numbers."""
    model = structure[0]
    if len({chain.name for chain in model}) < len(model):
        places = [place for chain in model for place in {(chain.name, str(r.seqid)) for r in chain}]
        if len(set(places)) == len(places):
            structure.merge_chain_parts()


def _append_body(assembly: gemmi.Structure, body: gemmi.Structure, number: int) -> None:
    labels: dict[str, list[str]] = {}
    for chain in body[0]:
        for index, span in enumerate(chain.subchains()):
            label = f"{chain.name}x{index}" if index else chain.name
            labels.setdefault(span.subchain_id(), []).append(label)
            for residue in span:
                residue.subchain = label
        assembly[0].add_chain(chain)
    for entity in body.entities:
        entity.name = f"{number}.{entity.name}"
        entity.subchains = [label for old in entity.subchains for label in labels.get(old, [])]
        assembly.entities.append(entity)
    for sheet in body.sheets:
        sheet.name = f"{sheet.name}_{number}"
        assembly.sheets.append(sheet)
    for link in body.connections:
        link.name = f"{link.name}_{number}"
        assembly.connections.append(link)
    assembly.helices.extend(body.helices)
    assembly.cispeps = [*assembly.cispeps, *body.cispeps]
    assembly.mod_residues = [*assembly.mod_residues, *body.mod_residues]


def _spare_chain_ids(reserved: set[str]) -> Iterator[str]:
    singles = string.ascii_uppercase + string.ascii_lowercase + string.digits
    longer = ("".join(p) for n in itertools.count(2) for p in itertools.product(singles[:26], repeat=n))
    return (name for name in itertools.chain(singles, longer) if name not in reserved)
