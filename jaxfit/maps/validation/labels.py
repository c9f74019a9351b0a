"""The names of the residues of several models, as they are in the file that holds them all."""

from collections.abc import Sequence

import numpy as np

from jaxfit.io.merging import merge_structures
from jaxfit.maps.validation.results import ResidueLabels
from jaxfit.models.model import AtomicModel


def label_residues(models: Sequence[AtomicModel], *, merged: bool) -> ResidueLabels:
    """With the chain ids of `write_assembly` if `merged`, and otherwise with the models' own."""
    chain_ids = [[chain.name for chain in model.structure[0]] for model in models]
    if merged:
        _, new_ids = merge_structures([model.structure.clone() for model in models])
        chain_ids = [_of_each_part(old, new) for old, new in zip(chain_ids, new_ids, strict=True)]
    rows = [
        (chain_id, str(residue.seqid), residue.name, len(residue))
        for model, ids in zip(models, chain_ids, strict=True)
        for chain, chain_id in zip(model.structure[0], ids, strict=True)
        for residue in chain
        if len(residue)
    ]
    chains, numbers, names, sizes = map(list, zip(*rows, strict=True))
    return ResidueLabels(chains, numbers, names, np.cumsum(sizes) - sizes)


def _of_each_part(old_ids: list[str], new_ids: list[str]) -> list[str]:
    """Merging may join the parts of a chain, such as its polymer and its waters, under one new id."""
    if len(old_ids) == len(new_ids):
        return new_ids
    renamed = dict(zip(dict.fromkeys(old_ids), new_ids, strict=True))
    return [renamed[name] for name in old_ids]
