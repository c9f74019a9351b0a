"""Give a chain another sequence: the aligned backbone stays, and all else is left to be rebuilt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import gemmi
import numpy as np
from scipy.ndimage import binary_dilation

from jaxfit.chemistry.residues import AMINO_ACIDS, GLYCINE, atom_names
from jaxfit.chemistry.results import CHANCE_NATS, COARSEST_TESTED, DISAGREES
from jaxfit.io.records import keep_records_of
from jaxfit.models.model import AtomicModel
from jaxfit.models.reading import model_from_structure
from jaxfit.sequences.alignment import Alignment, Proteins, align, best_sequences
from jaxfit.sequences.checks import check
from jaxfit.sequences.profiles import UNKNOWN, Profile

NAMES = (*AMINO_ACIDS, "UNK")
WORTH_RENAMING = 15.0  # nats over the chain's own sequence
# Residues on either side of a gap, where the old backbone cannot suit the new sequence
CUT_BACK, MOST_CUT_BACK = 2, 8


class Renaming(NamedTuple):
    profile: Profile
    name: str  # of the sequence
    letters: np.ndarray
    alignment: Alignment

    @property
    def chain_id(self) -> str:
        """As ranges have it."""
        return str(self.profile.labels.chains[0]) or "_"


def better_sequence(profile: Profile, proteins: Proteins, resolution: float) -> Renaming | None:
    """For a chain that disagrees or is mostly unnamed, the best one, if that is clearly better."""
    is_unnamed = np.mean(profile.kinds == UNKNOWN) > 0.5 and resolution <= COARSEST_TESTED
    if not (is_unnamed or check(profile, resolution).verdict == DISAGREES):
        return None
    (best,) = best_sequences(profile, proteins.letters, 1)
    found = align(profile, proteins.letters[best])
    if found.nats < max(CHANCE_NATS, align(profile, profile.kinds).nats + WORTH_RENAMING):
        return None
    return Renaming(profile, proteins.records[best].name, proteins.letters[best], found)


def renamed(model: AtomicModel, renamings: Sequence[Renaming]) -> AtomicModel:
    """Residues are numbered along the new sequence. Those that change keep only their main chain."""
    structure = model.structure.clone()
    for one in renamings:
        chain = structure[0][one.profile.chain]
        own = {(chain.name, str(residue.seqid)) for residue in chain}
        keep_records_of(structure, {other.name: other.name for other in structure[0]}, own)
        _rename(chain, one)
        _state_sequence(structure, chain.get_polymer().subchain_id(), one.letters)
        _move_ligands_aside(structure, chain.name, len(one.letters))
    return replace(model_from_structure(structure, name=model.name), warnings=model.warnings)


def _rename(chain: gemmi.Chain, renaming: Renaming) -> None:
    profile, _, letters, (_, rows, places) = renaming
    is_kept = ~_is_near_gap(profile, rows, places)
    new_places = dict(
        zip(profile.labels.numbers[rows[is_kept]].tolist(), places[is_kept].tolist(), strict=True)
    )
    for index in reversed(range(len(chain))):
        residue = chain[index]
        if residue.entity_type != gemmi.EntityType.Polymer:
            continue
        if (place := new_places.pop(str(residue.seqid), None)) is None:
            del chain[index]
            continue
        if residue.name != (name := NAMES[letters[place]]):
            for atom in reversed(range(len(residue))):
                if residue[atom].name not in atom_names(GLYCINE):
                    del residue[atom]
        if place + 1 < len(letters) and residue.find_atom("OXT", "*"):
            residue.remove_atom("OXT", "*")
        residue.name, residue.het_flag = name, "A"
        residue.seqid, residue.label_seq = gemmi.SeqId(place + 1, " "), place + 1


def _is_near_gap(profile: Profile, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """For each aligned residue. A gap is widened until its anchors lie in the density."""
    is_before_gap = np.append((np.diff(rows) > 1) | (np.diff(places) > 1), False)
    is_new = is_before_gap & profile.is_joined[rows]
    is_near = binary_dilation(is_new | np.roll(is_new, 1), iterations=CUT_BACK - 1)
    return binary_dilation(is_near, iterations=MOST_CUT_BACK - CUT_BACK, mask=~profile.is_sound[rows])


def _state_sequence(structure: gemmi.Structure, subchain: str, letters: np.ndarray) -> None:
    """In an entity of its own, from which the missing residues are known."""
    for old in structure.entities:
        old.subchains = [name for name in old.subchains if name != subchain]
    entity = gemmi.Entity(f"{subchain}-renamed")
    entity.entity_type, entity.polymer_type = gemmi.EntityType.Polymer, gemmi.PolymerType.PeptideL
    entity.subchains, entity.full_sequence = [subchain], [NAMES[letter] for letter in letters]
    structure.entities.append(entity)


def _move_ligands_aside(structure: gemmi.Structure, chain_id: str, length: int) -> None:
    """Those whose numbers the new sequence needs get the next that are free."""
    others = [
        residue
        for chain in structure[0]
        for residue in chain
        if chain.name == chain_id and residue.entity_type != gemmi.EntityType.Polymer
    ]
    free = count(max([length, *(residue.seqid.num or 0 for residue in others)]) + 1)
    for residue in others:
        if (residue.seqid.num or 0) <= length:
            residue.seqid = gemmi.SeqId(next(free), " ")
