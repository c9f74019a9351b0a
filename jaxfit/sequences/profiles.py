"""What the map says of the twenty amino acids at each residue of a backbone, whatever its name.

The map is compared with the backbone and an average side chain on each residue. In the terms of
refine/difference.py, a conformer with the masses t, at the local scale c, then gains

    c tᵀ R − ½ c² tᵀ K t    nats,

where R is the map less the backbone and the other residues' side chains. The conformers are spread once onto
a *lattice* in the backbone's frame, so R is read at a few hundred points, and one matrix product scores them
all. The neighbours' side chains are not known either. So each round takes for them the means of the last.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import gemmi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.ndimage import binary_opening, uniform_filter1d
from scipy.spatial.distance import cdist

from jaxfit.chemistry.conformers import conformers_of
from jaxfit.chemistry.library import library, slot_masses
from jaxfit.chemistry.residues import (
    AMINO_ACIDS,
    COMPOSITION,
    GLYCINE,
    LETTERS,
    atom_names,
    in_backbone_frame,
)
from jaxfit.chemistry.results import COARSEST_TESTED
from jaxfit.keeping import kept_table
from jaxfit.maps.target import Target
from jaxfit.models.atoms import atom_table
from jaxfit.models.body import residue_labels
from jaxfit.models.model import AtomicModel
from jaxfit.models.molecule import LONGEST_BOND
from jaxfit.models.selection import Residues
from jaxfit.ops.arrays import pad_to, round_up
from jaxfit.ops.spreading import cell_corners
from jaxfit.ops.vectors import length
from jaxfit.refine.atoms import scattering
from jaxfit.refine.difference import Difference, difference_from
from jaxfit.refine.likelihood import WeightedMap, band_round, spline_gains
from jaxfit.refine.moves import Table
from jaxfit.runtime import devices, threads, workers
from jaxfit.runtime.devices import in_single_precision, same_on_all_hosts

UNKNOWN = len(AMINO_ACIDS)  # the kind of a residue that has no name, and the letter X
POLY_ALANINE = 8  # alanines and glycines in a row, which stand for residues that nobody has named

LATTICE_STEP = 1.4  # Å. It also blurs a conformer by about as much as a side chain strays from one.
LATTICE_SIDE = 16  # points, with Cα in the middle, which holds any side chain
HEAVIEST = 32  # points of the lattice that stand for a mean side chain
FADING = 0.06  # of an atom's mass, for each Å from Cα beyond Cβ, since the tips are the most mobile
CARBOXYLATE = 0.25  # of their mass is what these oxygens show; electrons destroy them first
ROUNDS = 4  # further ones change next to nothing
BIAS_SIGMA, BIAS_STEPS = 0.7, 50  # nats by which a map may favour an amino acid; and the steps of that fit
USUAL_RESIDUES = 100  # of the usual composition are added to the models' own, which may be a relative's

# A residue is sound if the fine detail round its main chain and its neighbours' correlates with the model's.
# Right ones have about 0.85, and those that are 1.5 Å off about 0.45.
SOUND_CORRELATION, SOUND_RUN = 0.6, 7
DETAIL, LEAST_DETAIL = 5.5, 1.4  # Å where that detail begins; and resolution lengths, in a coarser map
# A chain with less than this of the usual share of large, firm side chains lies in a map that shows none, as
# one that is simulated from a backbone does. That has about 0.2, and a real map 0.65 to 1.
LARGE, LEAST_LARGE = [LETTERS.index(letter) for letter in "FHILWY"], 0.5
TRUST, TRUST_IF_UNSOUND = 0.97, 0.6  # that a residue's odds are those of the amino acid that is there


class Profile(NamedTuple):
    """The amino acids of one chain that have N, Cα and C."""

    model: int  # its place in the list of models
    chain: int  # its place in that model
    labels: Residues
    kinds: np.ndarray  # as the model names them; UNKNOWN also in poly-alanine
    is_joined: np.ndarray  # to the next
    odds: np.ndarray  # (residues, kinds): how much likelier the map makes each kind than it is anyway
    is_sound: np.ndarray  # whether the backbone is seen to lie in the density

    @property
    def scores(self) -> Float[np.ndarray, "residues kinds+1"]:
        """The log odds in nats, with a floor. UNKNOWN scores 0."""
        trust = np.where(self.is_sound, TRUST, TRUST_IF_UNSOUND)[:, None]
        return pad_to(np.log(trust * self.odds + 1 - trust), UNKNOWN + 1, axis=1)


class _Backbone(NamedTuple):
    """The atoms of one model, or of several."""

    main_xyz: np.ndarray  # (residues, N Cα C O, 3); an O that is lacking lies on Cα
    rest_xyz: np.ndarray  # (atoms, 3): all but those residues' side chains
    rest_masses: np.ndarray  # Da of carbon that scatter as much


class _Lattice(NamedTuple):
    offsets: Table  # (3, points), for `in_backbone_frame`
    masses: Table  # (points, conformers)
    priors: Table  # (conformers, kinds): each one's share of all residues, in the column of its kind


class _Means(NamedTuple):
    """Each residue's mean side chain, by its heaviest points of the lattice: (residues, HEAVIEST)."""

    points: Table
    masses: Table


def blank_profiles(models: Sequence[AtomicModel]) -> list[Profile]:
    """Those of a map that says nothing."""
    return [one for own, _ in _chains_of_each(models, COARSEST_TESTED) for one in own]


def read_profiles(target: Target, models: Sequence[AtomicModel]) -> list[Profile]:
    """Of every chain with amino acids, as the models lie in the map. Their own side chains play no part."""
    found = _chains_of_each(models, target.resolution)
    if not (blanks := [one for own, _ in found for one in own]):
        return []
    backbone = _Backbone(*map(np.concatenate, zip(*(atoms for _, atoms in found), strict=True)))
    kinds, lattice = np.concatenate([one.kinds for one in blanks]), _lattice()
    of_one = _heaviest((lattice.masses @ lattice.priors.sum(1))[None])
    average = _Means(*(np.repeat(field, len(kinds), axis=0) for field in of_one))
    sides_xyz = _placed(backbone.main_xyz.T, lattice.offsets[:, average.points]).T
    points_xyz = np.vstack([backbone.rest_xyz, sides_xyz])
    band = band_round(target, points_xyz)
    difference = difference_from(band, points_xyz, np.append(backbone.rest_masses, average.masses))
    odds, large = _odds(difference, backbone, average, _composition(kinds))
    correlations = _detail_correlations(difference, backbone.main_xyz)

    profiles, ends = [], np.cumsum([len(one.kinds) for one in blanks])
    for blank, rows in zip(blanks, np.split(np.arange(len(kinds)), ends[:-1]), strict=True):
        is_sound = uniform_filter1d(correlations[rows], SOUND_RUN) > SOUND_CORRELATION
        telling = rows[is_sound] if is_sound.sum() >= SOUND_RUN else rows
        has_side_chains = large[telling].mean() > LEAST_LARGE * COMPOSITION[LARGE].sum()
        profiles.append(blank._replace(odds=odds[rows], is_sound=is_sound) if has_side_chains else blank)
    return profiles


def _chains_of_each(
    models: Sequence[AtomicModel], resolution: float
) -> list[tuple[list[Profile], _Backbone]]:
    return threads.side_by_side(lambda n: workers.call(_chains, models[n], n, resolution), range(len(models)))


def _chains(model: AtomicModel, index: int, resolution: float) -> tuple[list[Profile], _Backbone]:
    """A model's blank profiles, and its atoms."""
    atoms, xyz = atom_table(model.structure), model.positions_xyz
    conformers, labels = conformers_of(atoms), residue_labels(model, atoms)
    rows = np.unique(conformers.residues, return_index=True)[1]
    rows = rows[atoms.is_polymer[atoms.first_atoms]]
    main = conformers.named(rows, atom_names(GLYCINE))
    is_whole = (main[:3] >= 0).all(0) & (model.masses[main[1]] > 0)
    rows, main = rows[is_whole], np.where(main >= 0, main, main[1])[:, is_whole]

    # A modified amino acid, such as selenomethionine, counts as its parent.
    letters = [gemmi.find_tabulated_residue(name).one_letter_code.upper() for name in conformers.type_names]
    kinds = np.array([LETTERS.index(letter) if letter in LETTERS else UNKNOWN for letter in letters])
    kinds, residues = kinds[conformers.types[rows]], conformers.residues[rows]
    chain_ends = np.cumsum([one.count_atom_sites() for one in model.structure[0]])
    chains, profiles = np.searchsorted(chain_ends, main[1], "right"), []
    for chain in np.unique(chains).tolist():
        own = np.flatnonzero(chains == chain)
        is_plain = np.isin(kinds[own], (AMINO_ACIDS.index("ALA"), GLYCINE, UNKNOWN))
        bonds = length((xyz[main[0, own[1:]]] - xyz[main[2, own[:-1]]]).T)
        profiles.append(
            Profile(
                index,
                chain,
                Residues(*(field[residues[own]] for field in labels)),
                np.where(binary_opening(is_plain, np.ones(POLY_ALANINE)), UNKNOWN, kinds[own]),
                np.append(bonds < LONGEST_BOND, False),
                odds=np.ones((len(own), UNKNOWN)),
                is_sound=np.zeros(len(own), bool),
            )
        )
    masses = np.where(np.isin(atoms.residue_index, residues), 0, model.masses)
    masses[main] = atoms.weights[main]
    masses *= scattering(atoms.elements, resolution)
    return profiles, _Backbone(xyz[main.T], xyz[masses > 0], masses[masses > 0])


def _composition(kinds: np.ndarray) -> np.ndarray:
    """What to expect. With the usual one, a protein that is made of a few amino acids would be misread."""
    counts = np.bincount(kinds, minlength=UNKNOWN + 1)
    counts = counts[:UNKNOWN] + (counts[UNKNOWN] + USUAL_RESIDUES) * COMPOSITION
    return counts / counts.sum()


@kept_table
def _lattice() -> _Lattice:
    known, masses = library(), slot_masses().copy()
    for kind, name in enumerate(AMINO_ACIDS):
        elements = np.array([atom[0] for atom in atom_names(kind)], bytes)
        shown = np.where((elements == b"O") & (name in ("ASP", "GLU")), CARBOXYLATE, 1)
        masses[kind, : len(elements)] *= shown * scattering(elements, resolution=3.0)
    reaches = length(known.offsets)
    masses = masses[known.kinds, 4:].T * np.exp(-FADING * np.maximum(reaches - reaches[0], 0))

    shape, index = (LATTICE_SIDE,) * 3, known.offsets.reshape(3, -1).T / LATTICE_STEP + LATTICE_SIDE // 2
    corners, count = cell_corners(np, index, masses.ravel(), 1.0, shape), len(known.kinds)
    spread = np.zeros((LATTICE_SIDE**3, count))
    np.add.at(spread, (corners.voxels, np.arange(len(corners.voxels)) % count), corners.shares)
    used = np.flatnonzero(spread.any(1))
    offsets = LATTICE_STEP * (np.array(np.unravel_index(used, shape)) - LATTICE_SIDE // 2)
    return _Lattice(offsets, spread[used], np.diag(COMPOSITION)[known.kinds] * known.shares[:, None])


def _heaviest(means: Float[Table, "residues points"]) -> _Means:
    """They also take the masses of the other points."""
    points = (-means).argpartition(HEAVIEST, axis=1)[:, :HEAVIEST]
    masses = means[np.arange(len(means))[:, None], points]
    return _Means(points, masses * (means.sum(1) / (masses.sum(1) + 1e-9))[:, None])


def _placed(frames_xyz: Table, offsets: Table) -> Float[Table, "3 residues*points"]:
    return in_backbone_frame(frames_xyz[..., None], offsets).reshape(3, -1)


def _detail_correlations(difference: Difference, main_xyz: np.ndarray) -> np.ndarray:
    """Of each residue's main chain. An overstated resolution or a blurred region lowers them too."""
    detail = replace(difference, coarsest=max(DETAIL, LEAST_DETAIL * difference.resolution))
    residues = np.repeat(np.arange(len(main_xyz)), main_xyz.shape[1])
    return detail.agreement(main_xyz.reshape(-1, 3), residues, is_scaled=False).correlations


def _odds(
    difference: Difference, backbone: _Backbone, average: _Means, composition: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(residues, kinds); and at each, the chance of a large side chain if the map is taken at its word."""
    lattice, count = _lattice(), len(backbone.main_xyz)
    distances = cdist(lattice.offsets.T, lattice.offsets.T)
    distinct, places = np.unique(distances, return_inverse=True)
    overlaps = difference.comparison.overlaps(distinct, lambda cycles: spline_gains(cycles) ** 2)[places]

    size, atoms = (round_up(own, per_octave=1) for own in (count, len(backbone.rest_masses)))
    rest = backbone.rest_xyz, backbone.rest_masses * difference.scales_at(backbone.rest_xyz)
    of_residues = backbone.main_xyz[:, :3], difference.scales_at(backbone.main_xyz[:, 1]), average
    tables = (
        *(pad_to(column, atoms) for column in rest),
        *jax.tree.map(partial(pad_to, size=size), of_residues),
        lattice,
        overlaps,
        composition,
    )
    with jax.enable_x64(False):
        found = devices.jitted(_posteriors)(difference.comparison.weighted, *in_single_precision(tables))
    posteriors, biased = same_on_all_hosts(found)
    return posteriors[:count] / composition, biased[:count, LARGE].sum(1)


def _posteriors(
    weighted: WeightedMap,
    rest_xyz: Float[Array, "atoms 3"],
    rest_masses: Float[Array, " atoms"],
    main_xyz: Float[Array, "residues 3 3"],
    scales: Float[Array, " residues"],
    average: _Means,
    lattice: _Lattice,
    overlaps: Float[Array, "points points"],
    composition: Float[Array, " kinds"],
) -> tuple[Float[Array, "residues kinds"], Float[Array, "residues kinds"]]:
    """The chance of each kind, after the map's bias is taken out and before. Padding has no scale."""
    frames_xyz, priors = main_xyz.T, lattice.priors.sum(1)
    is_of_kind = (lattice.priors > 0).astype(scales.dtype)

    def chances(residual: Array, own: Array, scale: Array) -> Array:
        """Of every conformer at one residue, whose own mean side chain is given back to the residual."""
        linear = (residual + scale * own @ overlaps) @ lattice.masses
        return jax.nn.softmax(scale * linear - scale**2 * squares / 2 + jnp.log(priors))

    def one_round(means: _Means, _: None) -> tuple[_Means, tuple[Array, Array]]:
        points_xyz = jnp.hstack([rest_xyz.T, _placed(frames_xyz, lattice.offsets[:, means.points])])
        masses = jnp.append(rest_masses, means.masses * scales[:, None])
        slopes_zyx = weighted.misfit_and_slopes(points_xyz, masses[None])[1]
        residuals = -weighted.read(slopes_zyx, _placed(frames_xyz, lattice.offsets[:, None]))
        old = jax.vmap(partial(jnp.bincount, length=len(overlaps)))(*means)
        biased = jax.vmap(chances)(residuals.reshape(old.shape), old, scales)
        fair = _weighed(biased, is_of_kind @ _corrections(biased @ is_of_kind, scales > 0, composition))
        new = fair @ lattice.masses.T
        # Half a step, or two neighbours would both take and both leave the same density in turn.
        return _heaviest((old + new) / 2), (fair @ is_of_kind, biased @ is_of_kind)

    with jax.default_matmul_precision("highest"):
        squares = (overlaps @ lattice.masses * lattice.masses).sum(0)
        _, (posteriors, biased) = jax.lax.scan(one_round, average, length=ROUNDS)
    return posteriors[-1], biased[-1]


def _corrections(
    chances: Float[Array, "residues kinds"], counts: Array, composition: Array
) -> Float[Array, " kinds"]:
    """The factors with which the residues together have nearly this composition.

    A map shows long side chains less than their atoms say, and by how much differs from map to map.
    """
    expected = counts.sum() * composition

    def step(_: int, logs: Array) -> Array:
        found = counts @ _weighed(chances, jnp.exp(logs))
        return logs + (expected - found - logs / BIAS_SIGMA**2) / (expected + found + 1 / BIAS_SIGMA**2)

    return jnp.exp(jax.lax.fori_loop(0, BIAS_STEPS, step, jnp.zeros_like(expected)))


def _weighed(chances: Array, factors: Array) -> Array:
    return chances * factors / (chances @ factors)[:, None]
