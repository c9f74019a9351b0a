"""A model as a body that knows its residues."""

from dataclasses import replace

import numpy as np

from jaxfit.models.atoms import atom_table
from jaxfit.models.body import Body, make_body
from jaxfit.models.model import AtomicModel
from jaxfit.models.ranges import Residues


def body_of_atoms(model: AtomicModel) -> Body:
    table, chains, has_mass = atom_table(model.structure), model.structure[0], model.masses > 0
    chain_of_atom = np.repeat(
        [chain.name for chain in chains], [chain.count_atom_sites() for chain in chains]
    )
    _, first, residue = np.unique(table.residue_index[has_mass], return_index=True, return_inverse=True)
    body = make_body(model.positions_xyz, model.masses)
    moments_xyz = np.stack([np.bincount(residue, body.masses * along) for along in body.points_xyz.T], axis=1)
    centres_xyz = moments_xyz / np.bincount(residue, body.masses)[:, None]
    atoms = np.flatnonzero(has_mass)[first]
    return replace(body, residues=Residues(centres_xyz, chain_of_atom[atoms], table.residue_numbers[atoms]))
