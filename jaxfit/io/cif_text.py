"""Parsing mmCIF text with gemmi, after supplying the columns that some programs leave out."""

from __future__ import annotations

import re

import gemmi

from jaxfit.errors import InputError

# gemmi finds no atoms without these columns: each is copied from its twin, or else filled in.
_NEEDED = {
    "id": (None, "0"),
    "type_symbol": (None, "X"),
    "label_alt_id": (None, "."),
    "label_asym_id": ("auth_asym_id", "A"),
    "occupancy": (None, "1"),
    "B_iso_or_equiv": (None, "0"),
    "auth_seq_id": ("label_seq_id", "1"),
}


def parse_cif(text: bytes, name: str) -> gemmi.Structure:
    """The structure in the first block that has atoms."""
    if not re.search(rb"^[ \t]*data_", text, re.IGNORECASE | re.MULTILINE):
        text = b"data_model\n" + text
    document = gemmi.cif.read_string(text)
    block = next((block for block in document if block.find_values("_atom_site.Cartn_x")), None)
    if block is None:
        raise InputError(f"{name} has no atoms (no _atom_site.Cartn_x); give the entry's coordinate file.")
    if missing := [tag for tag in _NEEDED if not block.find_values(f"_atom_site.{tag}")]:
        columns = block.get_mmcif_category("_atom_site.", raw=True)
        count = len(next(iter(columns.values())))
        for tag in missing:
            twin, default = _NEEDED[tag]
            columns[tag] = columns.get(twin) or [default] * count
        block.set_mmcif_category("_atom_site.", columns, raw=True)
    return gemmi.make_structure_from_block(block)
