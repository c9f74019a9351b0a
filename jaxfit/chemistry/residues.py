"""The twenty amino acids: their atoms, their rotamers, and side chains built from χ angles.

An amino acid's kind is its place in `AMINO_ACIDS`, and an atom's slot is its place in `atom_names`.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxfit.chemistry.monomers import TABLES
from jaxfit.keeping import kept_table
from jaxfit.ops.arrays import XpArray, namespace_of
from jaxfit.ops.vectors import in_frame, turned, unit

# The atoms from Cβ on. Each of those before the bar ends one χ angle.
_SIDE_CHAINS = {
    "ALA": "|",
    "ARG": "CG CD NE CZ | NH1 NH2",
    "ASN": "CG OD1 | ND2",
    "ASP": "CG OD1 | OD2",
    "CYS": "SG |",
    "GLN": "CG CD OE1 | NE2",
    "GLU": "CG CD OE1 | OE2",
    "GLY": "|",
    "HIS": "CG ND1 | CD2 CE1 NE2",
    "ILE": "CG1 CD1 | CG2",
    "LEU": "CG CD1 | CD2",
    "LYS": "CG CD CE NZ |",
    "MET": "CG SD CE |",
    "PHE": "CG CD1 | CD2 CE1 CE2 CZ",
    "PRO": "CG CD |",
    "SER": "OG |",
    "THR": "OG1 | CG2",
    "TRP": "CG CD1 | CD2 NE1 CE2 CE3 CZ2 CZ3 CH2",
    "TYR": "CG CD1 | CD2 CE1 CE2 CZ OH",
    "VAL": "CG1 | CG2",
}
AMINO_ACIDS = tuple(_SIDE_CHAINS)
LETTERS = "ARNDCQEGHILKMFPSTWYV"  # their one-letter codes
# The share that each has in proteins, about as in Swiss-Prot
COMPOSITION = np.array([82, 55, 41, 55, 14, 39, 67, 71, 23, 59, 96, 58, 24, 39, 47, 66, 54, 11, 30, 69]) / 1e3
CHI_ENDS = {name: tuple(atoms.partition("|")[0].split()) for name, atoms in _SIDE_CHAINS.items()}
CHI_COUNTS = np.array([len(ends) for ends in CHI_ENDS.values()])
SLOTS, MOST_CHIS = 14, 4
CHI_CORNERS = sliding_window_view([0, 1, 4, 5, 6, 7, 8], MOST_CHIS)  # (corners, χ): their slots
GLYCINE, PROLINE = AMINO_ACIDS.index("GLY"), AMINO_ACIDS.index("PRO")


class Backbone(NamedTuple):
    """Bonds in Å, and angles in radians."""

    n_ca: float
    ca_c: float
    c_n: float
    c_o: float
    n_ca_c: float
    ca_c_n: float
    c_n_ca: float
    ca_c_o: float


BACKBONE = Backbone(
    1.453, 1.526, 1.337, 1.229, *np.radians([109.6, 115.9, 122.1, 120.6]).tolist()
)  # alanine's


class Rotamers(NamedTuple):
    """Of each amino acid, the most frequent first. Glycine and alanine have one; padding has no share."""

    chis: np.ndarray  # (kinds, rotamers, 4)
    sigmas: np.ndarray  # (kinds, rotamers, 4); 0 for a χ that the kind lacks
    shares: np.ndarray  # (kinds, rotamers)


@kept_table
def torsion_tables() -> dict[str, np.ndarray]:
    with np.load(TABLES / "torsions.npz") as arrays:
        return dict(arrays)


def rotamers() -> Rotamers:
    table = torsion_tables()["rotamers"]
    return Rotamers(table[..., 1 : 1 + MOST_CHIS], table[..., 1 + MOST_CHIS :], table[..., 0])


def atom_names(kind: int) -> tuple[str, ...]:
    """The first letter of each is its element."""
    side_chain = () if kind == GLYCINE else ("CB", *_SIDE_CHAINS[AMINO_ACIDS[kind]].replace("|", "").split())
    return "N", "CA", "C", "O", *side_chain


ATOM_COUNTS = np.array([len(atom_names(kind)) for kind in range(len(AMINO_ACIDS))])


def build_side_chains(kinds: XpArray, backbone_xyz: XpArray, chis: XpArray) -> XpArray:
    """Side chains of ideal geometry, in JAX or NumPy. The axes marked ... have one rank, and broadcast.

    Args:
        kinds: (...).
        backbone_xyz: (3, 3, ...): the positions of N, Cα and C.
        chis: (4, ...).

    Returns:
        (3, 10, ...): the atoms from Cβ on, by slot. Those that a kind lacks lie on Cα.
    """
    xp, tables = namespace_of(kinds, backbone_xyz, chis), torsion_tables()
    template_xyz = xp.take(tables["templates"].transpose(1, 2, 0), kinds, axis=-1)  # (3, 14, ...)
    own_chis, moved_by = (xp.take(tables[name].T, kinds, axis=-1) for name in ("template_chis", "moved_by"))
    side_xyz = template_xyz[:, 4:]
    for chi in reversed(range(MOST_CHIS)):  # from the tip inwards, so that no axis has moved yet
        start_xyz, pivot_xyz = (template_xyz[:, slot, None] for slot in CHI_CORNERS[1:3, chi])
        axis_xyz, arms_xyz = unit(pivot_xyz - start_xyz), side_xyz - pivot_xyz
        turns = (chis[chi] - own_chis[chi]) * (moved_by[4:] > chi)
        side_xyz = pivot_xyz + turned(arms_xyz, axis_xyz, turns)
    return in_backbone_frame(backbone_xyz[:, :, None], side_xyz)


def in_backbone_frame(backbone_xyz: XpArray, offsets: XpArray) -> XpArray:
    """The points at offsets from Cα: along the bond from N, across it towards C, and normal to both."""
    n_xyz, ca_xyz, c_xyz = (backbone_xyz[:, slot] for slot in range(3))
    return in_frame(ca_xyz, ca_xyz - n_xyz, c_xyz - n_xyz, offsets)
