"""The jumps that no descent makes: side chains into other rotamers, and peptides turned over.

Each group of atoms is tried in many conformers while all others stay. The misfit is quadratic in the model's
density, so its change needs no FFT. With D the slope of the misfit by a mass that is added, and K(r) the
overlap of the weighted densities of two unit masses r apart, a conformer costs

    Σ_i m_i D(new_i) + Σ_ij m_i m_j (½ K(|new_i − new_j|) − K(|new_i − old_j|)) + a constant of its group.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.spatial import KDTree

from jaxfit import cores
from jaxfit.chemistry.library import RAREST, library
from jaxfit.chemistry.residues import BACKBONE, PROLINE, SLOTS, in_backbone_frame, rotamers
from jaxfit.chemistry.torsions import chi_folds
from jaxfit.ops import vectors
from jaxfit.ops.arrays import pad_to, round_up
from jaxfit.ops.sampling import take
from jaxfit.refine.likelihood import TONES, Comparison, WeightedMap, spline_gains, tone_shares
from jaxfit.refine.parts import Parts, State
from jaxfit.refine.stereochemistry import rama_costs
from jaxfit.runtime import devices
from jaxfit.runtime.devices import in_single_precision, same_on_all_hosts

GROUP = SLOTS - 4  # atoms, as in tryptophan's side chain
OVERLAP_STEP, OVERLAP_STEPS = 0.02, 1024  # Å; the table of K spans twice the longest side chain
BATCH, GPU_BATCH = 2048, 65536  # conformers
MAP_WEIGHT = 3.0  # of the misfit against the priors, which count once here

WELL, LEAST_WELL = 3.0, np.radians(30)  # σ within which a side chain has a rotamer, and their least
FINALISTS, OF_ONE_ROTAMER = 8, 2  # conformers of each side chain whose bumps are counted
WORTH_A_JUMP = 0.5  # nats; without a map, as much as the loyalty
# Nats for keeping the input's χ₁, by the resolution. In a coarser map, errors of the main chain mislead.
LOYALTY = (3.0, 4.5), (1.0, 7.0)
SAME_CHI = np.radians(50)
CLOSEST, CLOSEST_POLAR = 3.6, 2.7  # Å between atoms whose hydrogens are not placed
BUMPING, BUMPED = 3.0, 12  # nats per Å² of overlap; and the nearest atoms that are looked at

FLIPS_DEG = (0, *range(60, 301, 30))
WORTH_A_FLIP = 3.0  # nats, since the input's peptides are nearly all right
WORTH_A_BLIND_FLIP = 8.0  # without a map: about as much as a residue in the favoured regions can gain
FLIP_RAMA_WEIGHT = 2.0
TAU_SIGMA = np.radians(10)  # of the angle N–Cα–C, which a flip strains until the next cycle

# From the groups' atoms (slots, groups), each conformer's group, and its positions (3, slots, conformers).
Misfits = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def misfits_in(comparison: Comparison, positions_xyz: np.ndarray, masses: np.ndarray) -> Misfits:
    """How to score conformers of a model with these masses (tones, atoms). An atom of −1 is none."""
    size, weighted = round_up(masses.shape[1] + 1, per_octave=1), comparison.weighted
    model = jax.device_put([pad_to(one.astype(np.float32), size, axis=1) for one in (positions_xyz, masses)])
    with jax.enable_x64(False):
        tables = weighted, devices.jitted(_slopes)(weighted, *model), _overlaps(comparison), *model
    batch = devices.padded_size(BATCH, on_gpu_at_least=GPU_BATCH)

    def misfits(atoms: np.ndarray, groups: np.ndarray, new_xyz: np.ndarray) -> np.ndarray:
        atoms, found = (pad_to(atoms + 1, GROUP) - 1) % size, []  # the last atom is padding, and has no mass
        for own in (slice(first, first + batch) for first in range(0, len(groups), batch)):
            rows = pad_to(atoms[:, groups[own]], batch, axis=1)
            rows_xyz = pad_to(pad_to(new_xyz[..., own], GROUP, axis=1), batch, axis=2)
            with jax.enable_x64(False):
                found.append(devices.jitted(_misfits)(*tables, *in_single_precision((rows, rows_xyz))))
        return np.concatenate(same_on_all_hosts(found))[: len(groups)]

    return misfits


def _slopes(weighted: WeightedMap, positions_xyz: Array, masses: Array) -> list[Array]:
    return weighted.misfit_and_slopes(positions_xyz, masses)[1]


def _overlaps(comparison: Comparison) -> Float[np.ndarray, "tones tones steps"]:
    def filters(cycles: np.ndarray) -> np.ndarray:
        gains = np.array(tone_shares(cycles, len(TONES))) * spline_gains(cycles)
        return gains[:, None] * gains

    return comparison.overlaps(OVERLAP_STEP * np.arange(OVERLAP_STEPS), filters).astype(np.float32)


def _misfits(
    weighted: WeightedMap,
    slopes_zyx: list[Array],
    overlaps: Array,
    positions_xyz: Array,
    all_masses: Array,
    atoms: Array,
    new_xyz: Array,
) -> Array:
    old_xyz, masses = positions_xyz[:, atoms], all_masses[:, atoms]
    linear = masses * weighted.read(slopes_zyx, new_xyz.reshape(3, -1)).reshape(masses.shape)

    def overlap_with(other_xyz: Array) -> Array:
        steps = vectors.length(new_xyz[:, :, None] - other_xyz[:, None]) / OVERLAP_STEP + 0.5
        steps = jnp.minimum(steps, OVERLAP_STEPS - 1).astype(jnp.int32)
        tones = product(range(len(masses)), repeat=2)
        return jnp.asarray(
            sum(masses[a, :, None] * masses[b] * take(overlaps[a, b], steps) for a, b in tones)
        )

    return linear.sum((0, 1)) + (overlap_with(new_xyz) / 2 - overlap_with(old_xyz)).sum((0, 1))


# Side chains


def with_best_rotamers(
    parts: Parts, state: State, comparison: Comparison | None, *, only_new: bool = False
) -> State:
    """Each side chain in the rotamer that best suits the map, if there is one, the prior and its neighbours.

    One whose own rotamer wins stays as it is. Its present atoms do not compete, since refinement has fitted
    them and not the others. With `only_new`, those whose χ₁ the input has are not tried.
    """
    chains, known, positions_xyz = parts.topology.side_chains, library(), state.positions_xyz
    input_chi1 = vectors.dihedrals(parts.column("input_xyz").T[:, chains.chi_atoms[:, 0]])
    is_free = chains.is_free & (chains.kinds != PROLINE) & parts.is_movable[chains.atoms[1]]
    is_free &= ~(parts.column("is_linked")[chains.atoms[4:]] & (chains.atoms[4:] >= 0)).any(0)
    if not len(free := np.flatnonzero(is_free & (np.isnan(input_chi1) | (not only_new)))):
        return state
    bumps = cores.begin(partial(_bumps_in, parts, state))
    kinds, atoms = chains.kinds[free], chains.atoms[4:, free]
    firsts, ends = (np.searchsorted(known.kinds, kinds, side) for side in ("left", "right"))
    groups = np.repeat(np.arange(len(free)), ends - firsts)
    tried = np.arange(len(groups)) + (ends - np.cumsum(ends - firsts))[groups]
    backbone_xyz = positions_xyz[:, chains.atoms[:3, free]].astype(np.float32)

    def placed(rows: slice) -> np.ndarray:
        return in_backbone_frame(
            backbone_xyz.take(groups[rows], 2)[:, :, None], known.offsets.take(tried[rows], 2)
        )

    new_xyz = np.concatenate(cores.for_slabs(placed, len(groups), GROUP), axis=2)

    present = _rotamers_of(kinds, vectors.dihedrals(positions_xyz[:, chains.chi_atoms[..., free]]))
    is_present = known.rotamers[tried] == present[groups]
    is_loyal = np.cos(known.chis[0, tried] - input_chi1[free[groups]]) > np.cos(SAME_CHI)
    loyalty = np.interp(parts.resolution, *LOYALTY)
    costs = (
        -known.log_priors[tried] - loyalty * is_loyal - (WORTH_A_JUMP if comparison else loyalty) * is_present
    )
    if comparison:
        costs += MAP_WEIGHT * misfits_in(comparison, *parts.points(state))(atoms, groups, new_xyz)

    finalists = _best(groups * rotamers().shares.shape[1] + known.rotamers[tried], costs, OF_ONE_ROTAMER)
    finalists = finalists[_best(groups[finalists], costs[finalists], FINALISTS)]
    costs[finalists] += bumps()(atoms[1:, groups[finalists]], new_xyz[:, 1:, finalists])
    winners = finalists[_best(groups[finalists], costs[finalists], 1)]
    winners = winners[~is_present[winners]]
    return _with_jumps(state, atoms[:, groups[winners]], new_xyz[..., winners])


def _rotamers_of(kinds: np.ndarray, chis: np.ndarray) -> np.ndarray:
    """The rotamer that each side chain's χ angles (4, residues) lie in, or −1 if they lie in none."""
    (means, sigmas, shares), folds = (table[kinds] for table in rotamers()), chi_folds()[kinds]
    rows, tried = np.nonzero(shares > RAREST)
    periods, widths = 2 * np.pi / folds[rows].T, sigmas[rows, tried].T
    offsets = abs((chis[:, rows] - means[rows, tried].T + periods / 2) % periods - periods / 2)
    furthest = np.full(shares.shape, np.inf)
    furthest[rows, tried] = (offsets * (widths > 0) / np.maximum(WELL * widths, LEAST_WELL)).max(0)
    return np.where(furthest.min(1) < 1, furthest.argmin(1), -1)


def _bumps_in(parts: Parts, state: State) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    solid = np.flatnonzero(parts.with_images(parts.is_present))
    tree = KDTree(parts.images.after(state.positions_xyz).T[solid], balanced_tree=False)
    return partial(_bumps, parts, solid, tree)


def _bumps(
    parts: Parts, solid: np.ndarray, tree: KDTree, atoms: np.ndarray, new_xyz: np.ndarray
) -> np.ndarray:
    """In nats, of groups of atoms (slots, groups) at new places with the other residues' `solid` atoms."""
    slots, groups = np.nonzero(atoms >= 0)
    distances, nearest = tree.query(
        new_xyz[:, slots, groups].T, BUMPED, distance_upper_bound=CLOSEST, workers=cores.core_count()
    )
    rows = np.flatnonzero(is_near := distances < CLOSEST) // BUMPED
    own, others, distances = atoms[slots, groups][rows], solid[nearest[is_near]], distances[is_near]
    is_polar = parts.with_images(parts.column("is_polar"))
    residues = np.append(parts.topology.residues, np.full(len(parts.images.sources), -1))
    closest = np.where(is_polar[own] & is_polar[others], CLOSEST_POLAR, CLOSEST)
    overlaps = np.maximum(closest - distances, 0) * (residues[own] != residues[others])
    return BUMPING * np.bincount(groups[rows], overlaps**2, atoms.shape[1])


def _best(groups: np.ndarray, costs: np.ndarray, count: int) -> np.ndarray:
    """The rows with the `count` least costs of each group."""
    fractions = (costs - costs.min()) / (np.ptp(costs) + 1)
    order = np.argsort(groups + fractions, kind="stable")  # quicker than `lexsort`
    in_order = groups[order]
    return order[np.append(np.full(count, -1), in_order)[: len(order)] != in_order]


# Peptides


def with_best_peptides(parts: Parts, state: State, comparison: Comparison | None) -> State:
    """Each peptide turned about its two Cα, if the Ramachandran plot and any map much prefer that."""
    backbones, peptides, positions_xyz = (
        parts.topology.backbones,
        parts.topology.peptides,
        state.positions_xyz,
    )
    rows = np.full(positions_xyz.shape[1], -1)  # of the backbones, by their Cα
    rows[backbones.atoms[2]] = np.arange(len(backbones.classes))
    is_free = (peptides[5] < 0) & (peptides[:5] >= 0).all(0) & parts.is_movable[peptides[:5]].all(0)
    is_free &= ~parts.column("is_linked")[peptides[1:4]].any(0)
    peptides = peptides[:, is_free & (rows[peptides[[0, 4]]] >= 0).any(0)]
    if not (count := peptides.shape[1]):
        return state
    turns = np.radians(FLIPS_DEG)[:, None]
    first_xyz, *turning_xyz, last_xyz = np.moveaxis(positions_xyz[:, peptides[:5], None].mT, 1, 0)
    axis_xyz = vectors.unit(last_xyz - first_xyz)[:, None]
    arms_xyz = np.stack(turning_xyz, 1) - first_xyz[:, None]
    new_xyz = first_xyz[:, None] + vectors.turned(arms_xyz, axis_xyz, turns)  # (3, C O N, turns, peptides)

    costs = np.repeat((WORTH_A_FLIP if comparison else WORTH_A_BLIND_FLIP) * (turns > 0), count, axis=1)
    for own, turned in ((rows[peptides[0]], slice(3, 5)), (rows[peptides[4]], slice(0, 2))):
        corners_xyz = np.repeat(positions_xyz[:, backbones.atoms[:, None, own]], len(turns), axis=2)
        corners_xyz[:, turned] = new_xyz[:, [0, 2]]
        phi, psi = vectors.dihedrals(corners_xyz[:, :4]), vectors.dihedrals(corners_xyz[:, 1:])
        strains = ((vectors.bond_angles(corners_xyz[:, 1:4]) - BACKBONE.n_ca_c) / TAU_SIGMA) ** 2 / 2
        costs += (own >= 0) * (strains + FLIP_RAMA_WEIGHT * rama_costs(backbones.classes[own], phi, psi))
    if comparison:
        groups, misfits = np.tile(np.arange(count), len(turns)), misfits_in(comparison, *parts.points(state))
        costs += misfits(peptides[1:4], groups, new_xyz.reshape(3, 3, -1)).reshape(costs.shape)
    best = costs.argmin(0)
    winners = np.argsort(costs.min(0) - costs[0], kind="stable")[: np.count_nonzero(best)]
    return _with_jumps(state, peptides[1:4, winners], new_xyz[:, :, best[winners], winners])


def _with_jumps(state: State, atoms: np.ndarray, new_xyz: np.ndarray) -> State:
    """Groups of atoms (slots, groups) go to new places, but for one that would meet an earlier one there."""
    if not atoms.size:
        return state
    slots, groups = np.nonzero(atoms >= 0)
    meeting = groups[KDTree(new_xyz[:, slots, groups].T).query_pairs(CLOSEST_POLAR, output_type="ndarray")]
    goes = ~np.isin(groups, meeting.max(1)[meeting[:, 0] != meeting[:, 1]])
    positions_xyz = state.positions_xyz.copy()
    positions_xyz[:, atoms[slots, groups][goes]] = new_xyz[:, slots, groups][:, goes]
    return state._replace(positions_xyz=positions_xyz)
