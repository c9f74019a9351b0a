"""Chemical elements from atom names, for files that state none or a wrong one."""

from __future__ import annotations

import functools

import gemmi

# Names that molecular dynamics programs use and gemmi's table lacks.
_MD_AMINO_ACIDS = {"HID", "HIE", "HIP", "HSD", "HSE", "HSP", "CYX", "CYM", "ASH", "GLH", "LYN"}
_MD_WATERS = {"SOL", "TIP", "TIP3", "TIP4", "TP3", "T3P", "T4P", "SPC"}
_MD_IONS = {"SOD": "NA", "POT": "K", "CLA": "CL", "CAL": "CA", "CES": "CS"}
# Two-letter symbols with which no name of a carbon, nitrogen, oxygen or hydrogen usually starts.
_UNAMBIGUOUS = {
    "FE",
    "ZN",
    "MG",
    "MN",
    "CL",
    "BR",
    "SE",
    "CU",
    "NI",
    "MO",
    "AL",
    "BE",
    "AS",
    "RU",
    "PT",
    "AU",
}


@functools.lru_cache(maxsize=4096)
def residue_kind(residue_name: str) -> str:
    """One of "protein", "nucleic", "water" and "other"."""
    info = gemmi.find_tabulated_residue(residue_name)
    if residue_name in _MD_WATERS or (info and info.is_water()):
        return "water"
    if residue_name in _MD_AMINO_ACIDS or (info and info.is_amino_acid()):
        return "protein"
    return "nucleic" if info and info.is_nucleic_acid() else "other"


def infer_element(atom_name: str, residue_name: str) -> str:
    """The symbol in capitals, or "X". It goes by names, since programs justify them as they please."""
    letters = "".join(c for c in atom_name.upper() if "A" <= c <= "Z")
    if residue_kind(residue_name) == "other" and letters == residue_name.upper().strip("+-0123456789"):
        ion = _MD_IONS.get(letters, letters)
        if len(ion) <= 2 and is_element(ion):
            return ion
    if letters[:2] in _UNAMBIGUOUS or (letters, residue_name) == ("CO", "B12"):
        return letters[:2]
    return next((symbol for symbol in (letters[:1], letters[:2]) if is_element(symbol)), "X")


def is_element(symbol: str) -> bool:
    """Whether `symbol` is in the periodic table, in any letter case."""
    return symbol.isascii() and symbol.isalpha() and gemmi.Element(symbol).atomic_number > 0
