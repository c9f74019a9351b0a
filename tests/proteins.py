"""A small protein of all twenty amino acids, its relatives, and its map at 3 Å."""

from functools import cache

import bendable
import numpy as np
from fine_maps import fine_density
from scipy.spatial import KDTree

from jaxfit.chemistry.residues import (
    AMINO_ACIDS,
    ATOM_COUNTS,
    COMPOSITION,
    LETTERS,
    atom_names,
    build_side_chains,
    rotamers,
)

LENGTH = 80


def backbone(atoms):
    return atoms[np.isin(atoms["name"], ["N", "CA", "C", "O"])]


@cache
def protein():
    """Each residue is drawn again until its side chain runs into nothing."""
    main = backbone(bendable.centred(bendable.chain(LENGTH, seed=2)))
    rng, (chis, _, shares), residues = np.random.default_rng(0), rotamers(), []
    for number, own_xyz in enumerate(main["xyz"].reshape(-1, 4, 3), 1):
        others = KDTree(np.concatenate([main[main["number"] != number], *residues])["xyz"])
        while True:
            kind = rng.choice(len(AMINO_ACIDS), p=COMPOSITION)
            rotamer = rng.choice(shares.shape[1], p=shares[kind] / shares[kind].sum())
            side_xyz = build_side_chains(kind, own_xyz[:3].T, chis[kind, rotamer]).T[: ATOM_COUNTS[kind] - 4]
            if (others.query(side_xyz[1:])[0] > 3.0).all():
                break
        named_xyz = dict(zip(atom_names(kind), [*own_xyz, *side_xyz], strict=True))
        residues.append(bendable.residue(number, AMINO_ACIDS[kind], named_xyz))
    return bendable.changed(np.concatenate(residues), b=60.0)


@cache
def density():
    return fine_density(protein())


def sequence(atoms):
    return "".join(LETTERS[AMINO_ACIDS.index(name)] for name in atoms["residue"][atoms["name"] == "CA"])


def mutated(letters, identity, seed=0):
    rng = np.random.default_rng(seed)
    changed = rng.permutation(len(letters)) >= identity * len(letters)
    return "".join(
        rng.choice(list(LETTERS.replace(old, ""))) if change else old
        for old, change in zip(letters, changed, strict=True)
    )


def renamed(atoms, letters):
    """The backbone alone, with another sequence."""
    main = backbone(atoms)
    return bendable.changed(main, residue=np.repeat([AMINO_ACIDS[LETTERS.index(one)] for one in letters], 4))


def relative(identity=0.45):
    return renamed(protein(), mutated(sequence(protein()), identity))
