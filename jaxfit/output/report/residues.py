"""A model residue by residue: its backbone trace, and how each residue lies in the map."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from jaxfit.io.elements import residue_kind
from jaxfit.jobs.results import Solution
from jaxfit.models.atoms import atom_table
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap

_LONGEST_ALPHA_STEP, _LONGEST_PHOSPHORUS_STEP = 4.5, 8.5  # Å
_MAX_LOOSE_ATOMS = 5000


@dataclass(frozen=True, eq=False)
class Residues:
    """Waters and hydrogens are left out."""

    labels: list[str]
    chains: list[str]
    atoms_xyz: np.ndarray
    residue_of_atom: np.ndarray
    strands: list[np.ndarray]  # runs of Cα or P atoms with no break, as indices into the atoms
    loose_atoms: np.ndarray  # of residues that lie on no strand, such as ligands


def residues_of(model: AtomicModel) -> Residues:
    table = atom_table(model.structure)
    found = [(chain.name, residue) for chain in model.structure[0] for residue in chain]
    kinds = np.array([residue_kind(residue.name) for _, residue in found])
    index = np.repeat(np.arange(len(found)), [len(residue) for _, residue in found])
    kept = (kinds != "water")[index] & (table.elements != b"H") & (table.elements != b"D")
    present, residue_of_atom = np.unique(index[kept], return_inverse=True)
    found, kinds = [found[i] for i in present], kinds[present]
    chains = [chain for chain, _ in found]
    atoms_xyz, names = model.positions_xyz[kept], table.names[kept]

    is_alpha = (names == b"CA") & (table.elements[kept] == b"C")
    markers = np.flatnonzero(is_alpha | ((names == b"P") & (kinds == "nucleic")[residue_of_atom]))
    traced, first = np.unique(residue_of_atom[markers], return_index=True)
    markers = markers[first]
    longest = np.where(is_alpha[markers], _LONGEST_ALPHA_STEP, _LONGEST_PHOSPHORUS_STEP)
    chain_of_marker = np.array(chains)[traced]
    breaks = np.linalg.norm(np.diff(atoms_xyz[markers], axis=0), axis=1) > longest[1:]
    breaks |= chain_of_marker[1:] != chain_of_marker[:-1]
    strands = [run for run in np.split(markers, np.flatnonzero(breaks) + 1) if len(run) > 1]
    on_strand = residue_of_atom[np.concatenate([markers[:0], *strands])]
    loose = np.flatnonzero(~np.isin(residue_of_atom, on_strand))
    return Residues(
        labels=[f"{residue.name} {residue.seqid}" for _, residue in found],
        chains=chains,
        atoms_xyz=atoms_xyz,
        residue_of_atom=residue_of_atom,
        strands=strands,
        loose_atoms=loose[:: 1 + len(loose) // _MAX_LOOSE_ATOMS],
    )


def residue_densities(
    residues: Residues, solution: Solution, density: DensityMap, contour: float, solvent: float
) -> np.ndarray:
    """The map's mean at each residue's atoms, where solvent is 0 and the contour is 1."""
    index_zyx = density.to_index_zyx(solution.move(residues.atoms_xyz)).T
    # Not `twins.interpolate`, whose padded copy of a large map costs more than the report.
    neighbours = []
    for index, size in zip(index_zyx, density.values_zyx.shape, strict=True):
        pair = np.floor(index).astype(np.intp) + np.array([[0], [1]])
        weights = (1 - np.abs(pair - index)) * ((pair >= 0) & (pair < size))
        neighbours.append(list(zip(pair.clip(0, size - 1), weights, strict=True)))
    at_atoms = np.zeros(len(residues.atoms_xyz))
    for (z, along_z), (y, along_y), (x, along_x) in product(*neighbours):
        at_atoms += along_z * along_y * along_x * (density.values_zyx[z, y, x] - solvent)
    means = np.bincount(residues.residue_of_atom, at_atoms) / np.bincount(residues.residue_of_atom)
    return means / (contour - solvent)
