"""A model as a body that knows its residues."""

from dataclasses import replace

import numpy as np

from jaxfit.models.atoms import atom_table
from jaxfit.models.body import Body, make_body
from jaxfit.models.model import AtomicModel
from jaxfit.models.ranges import Residues


def body_of_atoms(model: AtomicModel) -> Body:
    table, has_mass = atom_table(model.structure), model.masses > 0
    listed = [
        (chain.name, str(residue.seqid), len(residue)) for chain in model.structure[0] for residue in chain
    ]
    chains, numbers, sizes = map(np.array, zip(*listed, strict=True))
    _, first, residue = np.unique(table.residue_index[has_mass], return_index=True, return_inverse=True)
    body = make_body(model.positions_xyz, model.masses)
    moments_xyz = np.stack([np.bincount(residue, body.masses * along) for along in body.points_xyz.T], axis=1)
    centres_xyz = moments_xyz / np.bincount(residue, body.masses)[:, None]
    listed_at = np.repeat(np.arange(len(sizes)), sizes)[has_mass][first]
    return replace(body, residues=Residues(centres_xyz, chains[listed_at], numbers[listed_at]))
