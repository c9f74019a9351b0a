"""What the side chains change in `assemble` and `build`: verdicts, and with a FASTA file sequences."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from jaxfit.chemistry.monomers import Dictionary
from jaxfit.chemistry.results import COARSEST_TESTED, DISAGREES, ChainSequence, joint_verdict
from jaxfit.io.streams import listed
from jaxfit.jobs.atoms import refine_atoms
from jaxfit.jobs.contest import doubtful_copies, in_doubt, lesser_copies
from jaxfit.jobs.job import Job
from jaxfit.jobs.judge import doubted, with_sequence
from jaxfit.jobs.place import Placing, place_molecules
from jaxfit.jobs.results import BuiltCopy, PlacedModel
from jaxfit.maps.validation.results import Validation
from jaxfit.models.model import AtomicModel
from jaxfit.models.molecule import make_molecule
from jaxfit.models.placement import Placement, as_given
from jaxfit.models.splicing import spliced
from jaxfit.sequences.alignment import Proteins
from jaxfit.sequences.profiles import read_profiles
from jaxfit.sequences.renaming import better_sequence, renamed


def judged_bodies(
    bodies: Sequence[PlacedModel], validation: Validation, first: int
) -> tuple[PlacedModel, ...]:
    """With verdicts on their sequences. The placed ones are the validation's models from `first` on."""
    judged, numbers = [], count(first)
    for body in bodies:
        solution = body.solution and with_sequence(
            body.solution, joint_verdict(_chains_of(validation, next(numbers)))
        )
        judged.append(replace(body, solution=solution))
    return tuple(judged)


def judged_copies(copies: Sequence[BuiltCopy], validation: Validation, first: int) -> tuple[BuiltCopy, ...]:
    """Likewise. Of a copy with several chains, only the domains of those that disagree are doubted."""
    judged, numbers = [], count(first)
    for copy in copies:
        chains = _chains_of(validation, next(numbers)) if copy.model else []
        wrong = {chain.input_chain or "_" for chain in chains if chain.verdict == DISAGREES}
        domains = tuple(
            replace(domain, verdict=doubted(domain.verdict)) if wrong & domain.chains else domain
            for domain in copy.domains
        )
        judged.append(replace(copy, domains=domains, sequence=joint_verdict(chains)) if copy.model else copy)
    return tuple(judged)


def _chains_of(validation: Validation, model: int) -> list[ChainSequence]:
    return [chain for chain in validation.sequences if chain.model == model]


def sequence_warnings(chains: Sequence[ChainSequence], proteins: Proteins | None = None) -> Iterator[str]:
    if wrong := [chain.chain or "_" for chain in chains if chain.verdict == DISAGREES]:
        remedy = "" if proteins else "; --sequences, in build or score, can name it"
        ids = f"chain{'s' * (len(wrong) > 1)} {listed(wrong)}"
        yield f"the side chains in the map are not those of {ids}: the site holds a relative{remedy}"
    if proteins and not chains:
        yield "the sequences were not ranked, since no chain has amino acids with N, CA and C atoms"


def place_for_renaming(job: Job) -> Placing:
    """Also in the sites of relatives, if the map can name them. Such a copy is in doubt until renamed."""
    if job.target.resolution > COARSEST_TESTED:
        return place_molecules(job)
    placing = place_molecules(job, fills_relatives=True)
    lesser = lesser_copies(job, placing.placements) + doubtful_copies(job, placing.placements)
    placements = [in_doubt(one) if one in lesser else one for one in placing.placements]
    return placing._replace(placements=placements)


class Renamed(NamedTuple):
    placement: Placement  # with any names, of a new molecule whose input is the built model
    names: dict[str, str]  # of the sequences that its chains took, by their ids

    def completed(self, first: Sequence[BuiltCopy], second: Sequence[BuiltCopy]) -> list[BuiltCopy]:
        """The mates' second build, with what the first left out and rebuilt of their other chains."""

        def both(old: str, new: str) -> str:
            others = (one for one in old.split() if one.rpartition(":")[0] not in self.names)
            return " ".join(dict.fromkeys([*others, *new.split()])) if self.names else new

        return [
            replace(
                new,
                left_out=both(old.left_out, new.left_out),
                rebuilt=both(old.rebuilt, new.rebuilt),
                renamed=self.names,
            )
            for old, new in zip(first, second, strict=True)
        ]


def with_better_sequences(
    job: Job,
    placements: Sequence[Placement],
    built: Sequence[Sequence[BuiltCopy]],
    proteins: Proteins,
    dictionary: Dictionary,
) -> list[Renamed]:
    """One for each placement, or none if no chain is renamed. `built` has the mates of each.

    The chains get their new side chains and are refined, since a loop is found only between right anchors.
    """
    models = [copy.model for mates in built for copy in mates if copy.model]
    firsts = np.cumsum([0, *(one.copies for one in placements[:-1])]).tolist()
    with job.monitor.stage("sequence"):
        everything = [*models, job.fixed] if job.fixed else models
        profiles = [one for one in read_profiles(job.whole, everything) if one.model in firsts]
        found = list(
            filter(None, (better_sequence(one, proteins, job.target.resolution) for one in profiles))
        )
    if not found:
        return []

    def in_place(model: AtomicModel, index: int) -> Placement:
        """No wrong placement spells a sequence, so whatever the search doubted is settled."""
        return replace(as_given(make_molecule(model)), mates=placements[index].mates)

    renamings = [[one for one in found if one.profile.model == first] for first in firsts]
    starts = [
        in_place(renamed(models[first], own) if own else models[first], index)
        for index, (first, own) in enumerate(zip(firsts, renamings, strict=True))
    ]
    with job.monitor.stage("atoms"):
        whole = [spliced(one.molecule, one.molecule.atoms.positions_xyz, one.is_seen, {}) for one in starts]
        copies = refine_atoms(job, starts, whole, dictionary).copies
    return [
        Renamed(
            in_place(copies[first].model, index) if own else placements[index],
            {one.chain_id: one.name for one in own},
        )
        for index, (first, own) in enumerate(zip(firsts, renamings, strict=True))
    ]
