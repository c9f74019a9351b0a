"""Parsing PDB text with gemmi, after mending what gemmi would misread without a word."""

from __future__ import annotations

import re

import gemmi
import numpy as np

from jaxfit.errors import InputError
from jaxfit.io import limits
from jaxfit.io.elements import infer_element, is_element
from jaxfit.io.streams import one_line

_BLANK = ord(" ")
_ATOM_RECORDS = (b"ATOM", b"HETA")
_DISPLACED_ATOM = re.compile(rb"(?!REMARK|USER|#).{1,12}(ATOM  |HETATM) *\d+ .*\d\.\d{3}")
# Records that gemmi does not model. They ride along with the remarks, which it writes back verbatim.
_CARRIED = (
    *(b"CAVEAT", b"COMPND", b"SOURCE", b"MDLTYP", b"AUTHOR", b"REVDAT", b"SPRSDE", b"JRNL"),
    *(b"REMARK", b"SEQADV", b"HETNAM", b"HETSYN", b"FORMUL", b"SITE"),
)


def parse_pdb(text: bytes, name: str) -> tuple[gemmi.Structure, int]:
    """The first model of PDB text with LF line ends, and the number of models that the text holds."""
    lines = text.split(b"\n")
    records = np.array(lines, dtype="S4")
    is_atom = np.isin(records, _ATOM_RECORDS)
    for i in np.flatnonzero(~is_atom & (records != b"ANIS") & (records != b"")).tolist():
        if _DISPLACED_ATOM.match(lines[i]):  # gemmi would skip the atom
            raise InputError(f"{name}: line {i + 1} has characters before its atom record; remove them.")
    atoms = np.flatnonzero(is_atom)
    ends = np.flatnonzero(np.isin(records, (b"END", b"END ", b"ENDM", b"MODE")))
    if len(atoms) == 0:
        return gemmi.Structure(), 0
    # A bare END separates the frames of a trajectory, but also different molecules joined with `cat`.
    blocks = np.flatnonzero(np.diff(np.searchsorted(ends, atoms))) + 1
    numbered = np.cumsum(np.isin(records, (b"ENDM", b"MODE")))
    opening = lines[atoms[0]][12:27]
    starts = [
        i for i in blocks if numbered[atoms[i]] > numbered[atoms[i - 1]] or lines[atoms[i]][12:27] == opening
    ]
    models, first = len(starts) + 1, atoms[: starts[0]] if starts else atoms
    if len(first) > limits.MAX_ATOMS:
        raise InputError(f"{name} has over {limits.MAX_ATOMS:,} atoms; save the part to fit in its own file.")

    rows = first.tolist()
    columns = np.array([lines[i] for i in rows], dtype="S80").view(np.uint8).reshape(-1, 80)
    columns[columns == 0] = _BLANK
    _check_coordinates(columns, first + 1, name)
    _mend(columns)
    for i, line in zip(rows, columns.view("S80").ravel().tolist(), strict=True):
        lines[i] = line

    keep = np.ones(len(lines), bool)
    keep[ends] = False
    for i in ends[(ends > first[0]) & (ends < first[-1])]:
        lines[i], keep[i] = b"TER", True
    if models > 1:
        later = atoms[len(first)]
        keep[later:] = records[later:] == b"CONE"
    kept = [lines[i] for i in np.flatnonzero(keep).tolist()]
    structure = gemmi.read_pdb_string(b"\n".join(kept) + b"\n", split_chain_on_ter=True)
    structure.raw_remarks = [line.decode().rstrip() for line in lines[: rows[0]] if line.startswith(_CARRIED)]
    _rejoin_chains(structure[0])
    return structure, models


def _field(columns: np.ndarray, start: int, stop: int) -> np.ndarray:
    return np.ascontiguousarray(columns[:, start:stop]).view(f"S{stop - start}").ravel()


def _check_coordinates(columns: np.ndarray, line_numbers: np.ndarray, name: str) -> None:
    """gemmi reads a shifted, cut or garbled number as far as it makes sense, or as zero."""
    fields = columns[:, 30:54].reshape(-1, 3, 8)
    digit = (fields >= ord("0")) & (fields <= ord("9"))
    usual = (fields[..., 4] == ord(".")) & digit[..., 3] & digit[..., 5] & digit[..., 6] & digit[..., 7]
    for i in range(3):
        usual &= (fields[..., i] == _BLANK) | (
            (digit[..., i] | (fields[..., i] == ord("-"))) & digit[..., i + 1]
        )
    for row in np.flatnonzero(~usual.all(axis=1)):
        line = columns[row].tobytes()
        try:
            for start in (30, 38, 46):
                float(line[start : start + 8].replace(b"_", b"?"))
            cut = row == len(columns) - 1 and not line[53:].strip() and row > 0 and usual[row - 1].all()
            shifted = line[54:55].isdigit() and line[53:54].isdigit() and line[57:58] != b"."
            if not (cut or shifted):
                continue
        except ValueError:
            pass
        short = len(line.rstrip()) < 54
        cause = (
            "is truncated"
            if short
            else f"has no x, y, z in columns 31-54 ('{one_line(line[30:54].decode())}')"
        )
        raise InputError(f"{name}: line {line_numbers[row]} {cause}; mend the line or copy the file again.")


def _mend(columns: np.ndarray) -> None:
    """Fill in occupancies and elements; clear old files' line numbers out of the charge's columns."""
    columns[(columns[:, 54:60] == _BLANK).all(axis=1), 54:60] = np.frombuffer(b"  1.00", np.uint8)
    digit, sign = np.isin(columns[:, 78:80], list(b"0123456789")), np.isin(columns[:, 78:80], list(b"+-"))
    columns[~((digit[:, 0] & sign[:, 1]) | (sign[:, 0] & digit[:, 1])), 78:80] = _BLANK
    symbols = np.ascontiguousarray(columns[:, 76:78]).view(np.uint16).ravel()
    invalid = [code for code in np.unique(symbols) if not is_element(code.tobytes().decode().strip())]
    if invalid:
        rows = np.isin(symbols, invalid)
        names, inverse = np.unique(_field(columns[rows], 12, 20), return_inverse=True)
        inferred = [infer_element(n[:4].decode().strip(), n[5:].decode().strip()).rjust(2) for n in names]
        columns[rows, 76:78] = np.array(inferred, dtype="S2").view(np.uint8).reshape(-1, 2)[inverse]


def _rejoin_chains(model: gemmi.Model) -> None:
    """Undo the split at a TER in mid-chain. Parts that number their residues anew stay apart."""
    index, seen = 0, None
    while index + 1 < len(model):
        chain, following = model[index], model[index + 1]
        if chain.name == following.name:
            seen = seen or {str(residue.seqid) for residue in chain}
            numbers = {str(residue.seqid) for residue in following}
            if seen.isdisjoint(numbers):
                seen |= numbers
                chain.append_residues(list(following))
                del model[index + 1]
                continue
        index, seen = index + 1, None
