"""The ideal geometry of each kind of residue: from the package's table, or from a restraint dictionary."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import gemmi
import numpy as np

from jaxfit.errors import InputError
from jaxfit.io.streams import one_line
from jaxfit.keeping import kept_table

TABLES = Path(__file__).parent / "tables"
LIBRARY_VARIABLE = "CLIBD_MON"
CHIRAL_SIGMA = 0.2  # Å³, as in Refmac and Phenix
FLAT_SIGMA = 0.08  # Å³: what four bonded atoms span when each is 0.02 Å off their plane
FLAT_TORSION_SIGMA_DEG = 5.0  # a dictionary's torsion of 0° or 180° that is held this tightly is a plane

DictionarySource: TypeAlias = str | PathLike[str] | Sequence[str | PathLike[str]] | None


class Atom(NamedTuple):
    element: str
    partners: int  # heavy atoms that it is bonded to, those of the chain's next and previous residues too
    hydrogens: int
    to_hydrogen: float  # Å, to the electrons, as MolProbity measures by default
    is_flat: bool  # whether its bonds lie in one plane
    accepts: bool  # hydrogen bonds


class Row(NamedTuple):
    atoms: tuple[str, ...]
    ideal: float  # Å, degrees or Å³
    sigma: float


class Monomer(NamedTuple):
    """Heavy atoms only. In a link between two residues, the names of the second's atoms begin with +."""

    atoms: dict[str, Atom]
    bonds: list[Row]
    angles: list[Row]
    volumes: list[Row]  # of chiral centres, and zero for four atoms of a plane


@kept_table
def standard_monomers() -> dict[str, Monomer]:
    """Amino acids and nucleotides as they are within a chain, their forms at its ends, and their links."""

    def parsed(entry: dict[str, Any]) -> Monomer:
        tables = (
            [Row(tuple(names.split()), *figures) for names, figures in entry[kind].items()]
            for kind in ("bonds", "angles", "volumes")
        )
        return Monomer({name: Atom(*facts) for name, facts in entry["atoms"].items()}, *tables)

    entries = json.loads((TABLES / "monomers.json").read_text("utf-8"))
    return {name: parsed(entry) for name, entry in entries.items()}


def standard_forms(name: str) -> list[Monomer]:
    """Within a chain, and at its end."""
    table = standard_monomers()
    return [table[form] for form in (name, f"{name} with OXT", f"{name} with OP3") if form in table]


def is_standard(name: str) -> bool:
    """Whether the name alone says what a residue is. UNK may be an amino acid, or any ligand."""
    return name in standard_monomers() and name != "UNK"


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Where restraints are looked up: the user's files, then the package's table, then the CCP4 library."""

    given: dict[str, Monomer] = field(default_factory=dict)
    library: Path | None = None

    def monomers(self, name: str) -> list[Monomer]:
        """All that a residue of this name may be."""
        found = [self.given.get(name), *standard_forms(name)]
        if self.library and name.isalnum() and name not in standard_monomers():
            path = self.library / gemmi.MonLib().path(name)
            found.append(_read_monomers(path).get(name) if path.is_file() else None)
        return [monomer for monomer in found if monomer]


def read_dictionary(paths: DictionarySource = None) -> Dictionary:
    """From CIF files as AceDRG, eLBOW and Grade write them, and from the folder that CLIBD_MON names."""
    given: dict[str, Monomer] = {}
    for path in [paths] if isinstance(paths, str | PathLike) else paths or ():
        if not (monomers := _read_monomers(Path(path))):
            raise InputError(
                f"{one_line(path)} has no ideal bond lengths; "
                "give a restraint dictionary, as AceDRG, eLBOW and Grade write."
            )
        given |= {name: monomer for name, monomer in monomers.items() if not is_standard(name)}
    library = os.environ.get(LIBRARY_VARIABLE)
    return Dictionary(given, Path(library) if library else None)


def _read_monomers(path: Path) -> dict[str, Monomer]:
    if not path.is_file():
        raise InputError(f"{one_line(path)} is not a file; give a restraint dictionary in CIF format.")
    try:
        blocks = [b for b in gemmi.cif.read(str(path)) if b.find_values("_chem_comp_bond.value_dist")]
        components = list(map(gemmi.make_chemcomp_from_block, blocks))
        return {component.name: monomer_from(component) for component in components}
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        raise InputError(
            f"{one_line(path)} cannot be read as a restraint dictionary ({one_line(str(error))}); "
            "give one in CIF format."
        ) from None


def monomer_from(component: gemmi.ChemComp) -> Monomer:
    restraints = component.rt
    elements = {atom.id: atom.el.name for atom in component.atoms if not atom.is_hydrogen()}
    bonds = [Row((b.id1.atom, b.id2.atom), b.value, b.esd) for b in restraints.bonds]
    angles = [Row((a.id1.atom, a.id2.atom, a.id3.atom), a.value, a.esd) for a in restraints.angles]
    atoms = {name: _atom(name, elements, bonds, angles) for name in elements}

    def heavy(rows: list[Row]) -> list[Row]:
        return [row for row in rows if elements.keys() >= set(row.atoms) and row.ideal > 0 and row.sigma > 0]

    bonds, angles = heavy(bonds), heavy(angles)
    volumes = [*_chiral_centres(restraints, bonds, angles), *_flat_sets(restraints, bonds)]
    return Monomer(atoms, bonds, angles, volumes)


def _atom(name: str, elements: dict[str, str], bonds: list[Row], angles: list[Row]) -> Atom:
    lengths = {row.atoms[row.atoms[0] == name]: row.ideal for row in bonds if name in row.atoms}
    to_hydrogens = [value for other, value in lengths.items() if other not in elements and value > 0]
    own_angles = [row.ideal for row in angles if row.atoms[1] == name]
    is_flat = len(lengths) == 3 and sum(own_angles) > 350  # 360° in a plane, and 328° in a pyramid
    element = elements[name]
    accepts = element in ("O", "S") or (element == "N" and len(lengths) < 3)
    return Atom(
        element,
        len(lengths) - len(to_hydrogens),
        len(to_hydrogens),
        max(to_hydrogens, default=0),
        is_flat,
        accepts,
    )


def _chiral_centres(restraints: gemmi.Restraints, bonds: list[Row], angles: list[Row]) -> Iterator[Row]:
    """Those that have a hand. The volume is abc·√det(cosines of the angles between the three bonds)."""
    lengths = {frozenset(row.atoms): row.ideal for row in bonds}
    cosines = {(row.atoms[1], frozenset(row.atoms)): np.cos(np.radians(row.ideal)) for row in angles}
    signs = {gemmi.ChiralityType.Positive: 1, gemmi.ChiralityType.Negative: -1}
    for chirality in restraints.chirs:
        centre, ends = chirality.id_ctr.atom, (chirality.id1.atom, chirality.id2.atom, chirality.id3.atom)
        edges = [lengths.get(frozenset((centre, end)), np.nan) for end in ends]
        a, b, c = (cosines.get((centre, frozenset((centre, *two))), np.nan) for two in combinations(ends, 2))
        volume = np.prod(edges) * np.sqrt(abs(1 + 2 * a * b * c - a * a - b * b - c * c))
        if chirality.sign in signs and np.isfinite(volume):
            yield Row((centre, *ends), float(signs[chirality.sign] * volume), CHIRAL_SIGMA)


def _flat_sets(restraints: gemmi.Restraints, bonds: list[Row]) -> Iterator[Row]:
    """A plane is flat if each of its atoms with three partners is, and a torsion about each bond."""
    planes = [{atom.atom for atom in plane.ids} for plane in restraints.planes]
    planes += [
        {t.id1.atom, t.id2.atom, t.id3.atom, t.id4.atom}
        for t in restraints.torsions
        if t.esd <= FLAT_TORSION_SIGMA_DEG and abs(np.sin(np.radians(t.value))) < 0.01 and t.period <= 2
    ]
    sets: dict[tuple[str, ...], tuple[str, ...]] = {}  # by the atom or the bond in the middle
    for plane in planes:
        within = [row.atoms for row in bonds if plane >= set(row.atoms)]
        partners = {
            name: [pair[pair[0] == name] for pair in within if name in pair] for name in sorted(plane)
        }
        sets |= {(name,): (name, *own) for name, own in partners.items() if len(own) == 3}
        for b, c in within:
            before, after = [a for a in partners[b] if a != c], [d for d in partners[c] if d != b]
            if before and after and before[0] != after[0]:
                sets.setdefault((b, c), (before[0], b, c, after[0]))
    return (Row(atoms, 0.0, FLAT_SIGMA) for atoms in sets.values())
