"""Test each chain's own sequence against its profile, and rank other sequences for it.

If a share f of the residues are what the model calls them, and the others anything, the map is likelier by

    L(f) = Π_i (f × odds_i(its own kind) + 1 − f)

than with no sequence at all. The test compares L for the protein itself with L for a relative.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxfit.chemistry.results import AGREES, COARSEST_TESTED, DISAGREES, UNTESTED, ChainSequence, Match, Shift
from jaxfit.io.records import merged_chain_ids
from jaxfit.maps.target import Target
from jaxfit.models.model import AtomicModel
from jaxfit.runtime import threads, workers
from jaxfit.sequences.alignment import Proteins, align, best_sequences
from jaxfit.sequences.profiles import UNKNOWN, Profile, blank_profiles, read_profiles

# The shares f. A refined relative of 45 % identity seems to have 60 to 70 %, since many changes are slight.
ITSELF, RELATIVE = 0.96, 0.68
DECISIVE = 3.0  # nats, which are odds of 20 to 1
FEWEST_TESTED, LEAST_TESTED_SHARE = 20, 0.5  # sound residues; and their share of those that have a name
OUT_OF_REGISTER = 15.0  # nats that a stretch must gain by a shift
RANKED = 10  # sequences for each chain


def check_sequences(
    target: Target,
    models: Sequence[AtomicModel],
    proteins: Proteins | None = None,
    *,
    merged: bool = False,
    for_nats: bool = True,
) -> tuple[ChainSequence, ...]:
    """Of every chain with amino acids.

    Args:
        target: The map.
        models: As they lie in it together.
        proteins: Sequences to rank for each chain.
        merged: Whether chains have the ids that `write_assembly` gives them, or else their own.
        for_nats: Whether to read even a map that is too coarse for a verdict, with nothing to rank.
    """
    is_read = for_nats or proteins or target.resolution <= COARSEST_TESTED
    profiles = read_profiles(target, models) if is_read else blank_profiles(models)
    ids = merged_chain_ids([model.structure for model in models]) if merged else None

    def of_chain(profile: Profile) -> ChainSequence:
        found = workers.call(
            check, profile, target.resolution, ids[profile.model][profile.chain] if ids else None
        )
        return found._replace(matches=_matches(profile, proteins)) if proteins else found

    return tuple(threads.side_by_side(of_chain, profiles))


def check(profile: Profile, resolution: float, chain_id: str | None = None) -> ChainSequence:
    kinds, rows, input_id = profile.kinds, np.arange(len(profile.kinds)), str(profile.labels.chains[0])
    labels = profile.labels._replace(chains=np.full(len(rows), chain_id or input_id))
    is_tested = profile.is_sound & (kinds != UNKNOWN)
    needed = max(FEWEST_TESTED, LEAST_TESTED_SHARE * (kinds != UNKNOWN).sum())
    is_testable = resolution <= COARSEST_TESTED and is_tested.sum() >= needed

    # A chain that is out of register is still the right protein.
    in_register, shifts = kinds.copy(), []
    for own, shift, gain in _shifts(profile) if is_testable else ():
        in_register[own] = kinds[own + shift]
        shifts.append(Shift(labels.ranges(np.isin(rows, own)), shift, gain))
    odds = np.column_stack([profile.odds, np.ones(len(rows))])[rows, in_register][is_tested]
    evidence = float(np.log((ITSELF * odds + 1 - ITSELF) / (RELATIVE * odds + 1 - RELATIVE)).sum())
    verdict = UNTESTED
    if is_testable and abs(evidence) >= DECISIVE:
        verdict = AGREES if evidence > 0 else DISAGREES
    return ChainSequence(
        model=profile.model,
        chain=chain_id or input_id,
        input_chain=input_id,
        verdict=verdict,
        nats=float(profile.scores[rows, kinds].sum()),
        evidence=evidence,
        residues=len(rows),
        tested=len(odds),
        out_of_register=() if verdict == DISAGREES else tuple(shifts),
    )


def _matches(profile: Profile, proteins: Proteins) -> tuple[Match, ...]:
    matches = []
    for index in best_sequences(profile, proteins.letters, RANKED):
        (name, description, _), letters = proteins.records[index], proteins.letters[index]
        nats, rows, places = align(profile, letters)
        if len(rows):
            identity = float(np.mean(profile.kinds[rows] == letters[places]))
            matches.append(
                Match(name, description, nats, int(places[0] + 1), int(places[-1] + 1), len(rows), identity)
            )
    return tuple(matches)


def _shifts(profile: Profile) -> Iterator[tuple[np.ndarray, int, float]]:
    """The stretches that the chain's own sequence explains far better elsewhere: rows, shift and gain."""
    kinds, scores = profile.kinds, profile.scores
    _, rows, places = align(profile, kinds)
    gains = (scores[rows, kinds[places]] - scores[rows, kinds[rows]]) * profile.is_sound[rows]
    for own in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(places - rows)) + 1):
        if gains[own].sum() > OUT_OF_REGISTER:
            yield rows[own], int(places[own[0]] - rows[own[0]]), float(gains[own].sum())
