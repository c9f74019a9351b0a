"""A part of a structure as a body to search for, and the known places of its copies."""

import re
from dataclasses import dataclass

import numpy as np

from jaxfit.errors import InputError
from jaxfit.models.assembly_rmsd import assembly_rmsd
from jaxfit.models.body import Body, make_body
from jaxfit.models.model import AtomicModel
from jaxfit.models.poses import Poses
from jaxfit.models.reading import select_atoms

SHARED_RESIDUES = 0.8  # of the longest chain, for chains to count as copies


@dataclass(frozen=True, eq=False)
class Copies:
    body: Body
    traces_xyz: np.ndarray  # Cα atoms (chains, residues, 3) of the body, in its own frame
    reference_xyz: np.ndarray  # Cα atoms (chains, residues, 3) of all its copies, in the map's frame

    @property
    def count(self) -> int:
        return len(self.reference_xyz) // len(self.traces_xyz)

    def place(self, poses: Poses) -> np.ndarray:
        return poses.place(self.traces_xyz.reshape(-1, 3)).reshape(-1, *self.traces_xyz.shape[1:])

    def rmsd(self, poses: Poses) -> float:
        return assembly_rmsd(self.place(poses), self.reference_xyz)


def chain_ids(selection: object) -> list[str]:
    """From a list, one id, or a range of letters such as A-F."""
    if isinstance(selection, list):
        return list(dict.fromkeys(map(str, selection)))
    if ends := re.fullmatch(r"([A-Za-z])-([A-Za-z])", str(selection)):
        return [chr(code) for code in range(ord(ends[1]), ord(ends[2]) + 1)]
    return str(selection).split(",")


def make_copies(model: AtomicModel, searched: list[str], expected: list[str]) -> Copies:
    """RMSDs are over the residues that all these chains have."""
    part, whole = (select_atoms(model, chains=chains) for chains in (searched, expected))
    own, all_copies = _traces(part), _traces(whole)
    traces = own + all_copies
    shared = sorted(set.intersection(*map(set, traces)))
    if len(shared) < max(1, SHARED_RESIDUES * max(map(len, traces))) or len(all_copies) < len(own):
        raise InputError(
            f"chains {', '.join(expected)} of {model.name} are not copies of {', '.join(searched)}; "
            "select protein chains with the same residues and numbering, as in chains=A-F"
        )
    own_xyz, reference_xyz = (
        np.array([[trace[residue] for residue in shared] for trace in group]) for group in (own, all_copies)
    )
    body = make_body(part.positions_xyz, part.masses)
    return Copies(body, (own_xyz - body.input_centre_xyz) @ body.input_axes, reference_xyz)


def _traces(model: AtomicModel) -> list[dict[tuple[str, str], list[float]]]:
    traces: dict[str, dict[tuple[str, str], list[float]]] = {}
    for site in model.structure[0].all():
        trace = traces.setdefault(site.chain.name, {})
        if site.atom.name == "CA" and site.atom.element.name == "C":
            trace.setdefault((str(site.residue.seqid), site.residue.name), site.atom.pos.tolist())
    return list(traces.values())
