"""Test each chain's own sequence against its profile, and rank other sequences for it.

If a share f of the residues are what the model calls them, and the others anything, the map is likelier by

    L(f) = Π_i (f × odds_i(its own kind) + 1 − f)

than with no sequence at all. The test compares L for the protein itself with L for a relative.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxfit.chemistry.results import AGREES, DISAGREES, UNTESTED, ChainSequence, Shift
from jaxfit.maps.target import Target
from jaxfit.models.atoms import atom_table
from jaxfit.models.body import residue_labels
from jaxfit.models.model import AtomicModel
from jaxfit.sequences.alignment import align
from jaxfit.sequences.profiles import UNKNOWN, Profile, read_profiles

# Å of resolution. In a coarser map a backbone vouches for the sequence that it was bent with.
COARSEST = 4.0
# The shares f. A refined relative of 45 % identity seems to have 60 to 70 %, since many changes are slight.
ITSELF, RELATIVE = 0.96, 0.68
DECISIVE = 3.0  # nats, which are odds of 20 to 1
FEWEST_TESTED, LEAST_TESTED_SHARE = 20, 0.5  # sound residues; and their share of those that have a name
OUT_OF_REGISTER = 15.0  # nats that a stretch must gain by a shift


def check_sequences(target: Target, models: Sequence[AtomicModel]) -> list[ChainSequence]:
    """Of every chain with amino acids, at any resolution. The models lie in the map together."""
    return [check(one, models[one.model], target.resolution) for one in read_profiles(target, models)]


def check(profile: Profile, model: AtomicModel, resolution: float) -> ChainSequence:
    atoms, kinds, scores = atom_table(model.structure), profile.kinds, profile.scores
    in_register, shifts, rows = kinds.copy(), list[Shift](), np.arange(len(kinds))
    for own, shift, gain in _shifts(profile, kinds):
        in_register[own] = kinds[own + shift]
        chosen = np.isin(np.arange(len(atoms.first_atoms)), atoms.residue_index[profile.alphas[own]])
        shifts.append(Shift(residue_labels(model, atoms).ranges(chosen), shift, gain))

    is_tested = profile.is_sound & (in_register != UNKNOWN)
    odds = profile.odds[is_tested, in_register[is_tested]]
    evidence = np.log((ITSELF * odds + 1 - ITSELF) / (RELATIVE * odds + 1 - RELATIVE)).sum()
    needed = max(FEWEST_TESTED, LEAST_TESTED_SHARE * (kinds != UNKNOWN).sum())
    is_testable = resolution <= COARSEST and len(odds) >= needed
    verdict = UNTESTED
    if is_testable and abs(evidence) >= DECISIVE:
        verdict = AGREES if evidence > 0 else DISAGREES
    return ChainSequence(
        model=profile.model,
        chain=str(atoms.chains[profile.alphas[0]]),
        verdict=verdict,
        nats=float(scores[rows, kinds].sum()),
        evidence=float(evidence),
        residues=len(kinds),
        tested=len(odds),
        out_of_register=tuple(shifts) if is_testable and verdict != DISAGREES else (),
    )


def _shifts(profile: Profile, kinds: np.ndarray) -> Iterator[tuple[np.ndarray, int, float]]:
    """The stretches that the chain's own sequence explains far better elsewhere: rows, shift and gain."""
    (_, rows, places), scores = align(profile, kinds), profile.scores
    gains = (scores[rows, kinds[places]] - scores[rows, kinds[rows]]) * profile.is_sound[rows]
    for own in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(places - rows)) + 1):
        if gains[own].sum() > OUT_OF_REGISTER:
            yield rows[own], int(places[own[0]] - rows[own[0]]), float(gains[own].sum())
