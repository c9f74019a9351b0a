"""The conformers of side chains that every search tries: for refinement, for loops, and for sequences."""

from itertools import product
from typing import NamedTuple

import gemmi
import numpy as np

from jaxfit.chemistry.residues import (
    AMINO_ACIDS,
    BACKBONE,
    CHI_COUNTS,
    MOST_CHIS,
    SLOTS,
    atom_names,
    build_side_chains,
    rotamers,
)
from jaxfit.chemistry.torsions import rotamer_log_prior
from jaxfit.keeping import kept_table
from jaxfit.ops.arrays import pad_to

RAREST = 0.006  # the share of a rotamer that is still tried; one of half that is an outlier
JITTER = 1.2  # of a χ's σ, to either side


class Library(NamedTuple):
    """Each rotamer of each amino acid, and the same with its first χ angles a little off; sorted by kind."""

    kinds: np.ndarray
    rotamers: np.ndarray
    chis: np.ndarray  # (4, conformers)
    log_priors: np.ndarray  # the density at its χ angles, by `rotamer_log_prior`
    shares: np.ndarray  # of the residues of its kind that it stands for
    offsets: np.ndarray  # (3, atoms from Cβ on, conformers), for `in_backbone_frame`


@kept_table
def library() -> Library:
    (chis, sigmas, shares), rows = rotamers(), []
    for kind, rotamer in np.argwhere(shares > RAREST):
        jittered = 2 if CHI_COUNTS[kind] == 2 else 1  # a longer side chain has rotamers enough
        for signs in product((0, -1, 1), repeat=jittered):
            steps = JITTER * pad_to(np.array(signs), MOST_CHIS)
            share = shares[kind, rotamer] * np.exp(-(steps @ steps) / 2)
            rows.append((kind, rotamer, chis[kind, rotamer] + steps * sigmas[kind, rotamer], share))
    kinds, numbers, tried, weights = (np.array(column).T for column in zip(*rows, strict=True))
    c_xyz = BACKBONE.ca_c * np.array([-np.cos(BACKBONE.n_ca_c), np.sin(BACKBONE.n_ca_c), 0])
    backbone_xyz = np.array([[-BACKBONE.n_ca, 0, 0], [0, 0, 0], c_xyz]).T[..., None]  # its frame is the axes
    offsets = build_side_chains(kinds, backbone_xyz, tried).astype(np.float32)
    weights /= np.bincount(kinds, weights)[kinds]
    return Library(kinds, numbers, tried, rotamer_log_prior(kinds, tried), weights, offsets)


@kept_table
def commonest_conformers(count: int) -> tuple[np.ndarray, np.ndarray]:
    """For a search that can afford few: offsets (3, atoms, count, kinds), and the nats that each is rarer.

    They differ from their rotamers in χ₁ alone. A kind that has fewer repeats its own.
    """
    known = library()
    is_usable = known.chis[1] == rotamers().chis[known.kinds, known.rotamers, 1]
    order = np.flatnonzero(is_usable)[np.argsort(-known.shares[is_usable], kind="stable")]
    chosen = np.column_stack(
        [np.resize(order[known.kinds[order] == kind], count) for kind in range(len(AMINO_ACIDS))]
    )
    return known.offsets[..., chosen], np.log(known.shares[chosen[0]] / known.shares[chosen])


@kept_table
def slot_masses() -> np.ndarray:
    """(kinds, slots), in Da."""
    masses = np.zeros((len(AMINO_ACIDS), SLOTS))
    for kind, row in enumerate(masses):
        row[: len(atom_names(kind))] = [gemmi.Element(name[0]).weight for name in atom_names(kind)]
    return masses
