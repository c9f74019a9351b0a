"""Grow chains through density, residue by residue: a beam search in torsion space.

Each of the best chains so far is continued with many likely pairs of φ and ψ. A chain's score, in nats, is

    Σ_atoms mass · field(atom) + Σ_residues (log prior of the torsions + gain of the best rotamer) − overlaps.

Chains that end alike have the same future, so only the best of them is kept, as in Viterbi's algorithm. The
cost then grows with the length, where that of random starts grows exponentially. Between two anchors, a beam
starts from each, and the two are joined at every peptide. One compiled program serves all stretches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxfit.chemistry.residues import in_backbone_frame
from jaxfit.chemistry.torsions import rama_log_prior
from jaxfit.keeping import kept_table
from jaxfit.models.body import spread_by_weight
from jaxfit.ops.vectors import in_frame, length, square
from jaxfit.refine import peptides
from jaxfit.refine.moves import Table
from jaxfit.refine.peptides import CA, CIS, EITHER, NEXT_CA, TAU, Field, Homes, O, SideChains, Stretch
from jaxfit.runtime import devices
from jaxfit.runtime.devices import in_single_precision, same_on_all_hosts

BEAM, TURNS = 256, 160  # chains, and the ways in which each may go on
SHORTLIST = 512  # of all those ways are given side chains
EARLIER_AT_A_TIME = 6  # residues, a divisor of `LONGEST`; a GPU waits for the host in each round of a loop
NEW_MASSES = (13.0, 16.0, 13.0, 12.0)  # Da of the atoms that a turn adds; C and N are taken to be alike

# The turns.
TEMPER = 0.35  # the power of the prior by which they are drawn, so that rare regions get a few
RAREST = (1e-3, 1e-4)  # the percentiles that the first search reaches, and that later ones do
ROW_DEG, GRID_DEG = 20, 5  # about their spacing, and that of the grid that they are drawn from
TAU_JITTER, OMEGA_JITTER = np.radians([2.5, 5.0])
CIS_EVERY = 4  # one turn of so many tries a cis peptide, where it may be either

# Å: the sizes of the cells that hold the last O and the last Cα of two chains, if they end alike or near.
ALIKE, NEAR = (1.4, 0.9), (1e6, 2.5)
HASHES, _PRIMES = 1 << 16, np.array([[73856093, 19349663, 83492791], [2654435, 40503, 9176233]], np.int32)
OUT = 1e4  # nats that put a chain behind all others

# Closing.
STEP_REACH, SPARE_REACH = 3.5, 0.8  # Å that a straight chain spans for each residue, and beyond that
REACH_STIFFNESS = 10.0  # nats per Å², for straying further from the goal
JUNCTION_SIGMA = 0.7  # Å between the atoms of the peptide that two halves share
JOINED_RANKS = np.arange(5) ** 2  # of the first halves at each peptide, since the very best are much alike


class Steps(NamedTuple):
    """What each residue may do, in the order of growth. Residues are on the last axis, which is padded."""

    turns: Table  # (3, 4, TURNS, residues): the new atoms, in the frame of the last three
    log_priors: Table  # (TURNS, residues)
    side_chains: SideChains
    homes: Homes  # of the Cα that each step adds
    reach: Table  # (residues,): Å from the goal, beyond which that Cα cannot close the chain any more


class Beam(NamedTuple):
    """The chains after each step, from the start on."""

    peptides_xyz: np.ndarray  # (steps, 3, 5, chains): the last of each, with atoms in the order of growth
    scores: np.ndarray  # (steps, chains)
    parents: np.ndarray  # (steps, chains)

    def traced(self, step: int, chains: np.ndarray) -> np.ndarray:
        """All peptides (3, 5, chains, step + 1) of some chains."""
        found = []
        for earlier in range(step, -1, -1):
            found.append(self.peptides_xyz[earlier][..., chains])
            chains = self.parents[earlier][chains]
        return np.stack(found[::-1], axis=-1)


def grown_chains(field: Field, stretch: Stretch, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The scores and the peptides (3, 5, chains, residues + 1) of many whole chains, from N to C."""
    count = len(stretch.kinds)
    if stretch.before_xyz is None or stretch.after_xyz is None:
        order = -1 if stretch.before_xyz is None else 1
        beam = _beam(field, stretch, seeds, backward=order < 0)
        return beam.scores[count], beam.traced(count, np.arange(BEAM * len(seeds)))[:, ::order, :, ::order]

    forward, backward = (_beam(field, stretch, seeds, backward=way) for way in (False, True))
    scores, chains = [], []
    for step, back in zip(range(count + 1), range(count, -1, -1), strict=True):
        meeting = forward.peptides_xyz[step], backward.peptides_xyz[back, :, ::-1]
        first_rows, last_columns = _junction_factors(*meeting, backward.scores[back])
        closings = first_rows @ last_columns
        totals = forward.scores[step] + closings.max(1)
        firsts = np.argsort(-totals)[JOINED_RANKS]
        lasts_xyz = backward.traced(back, closings[firsts].argmax(1))[:, ::-1, :, -2::-1]
        scores.append(totals[firsts])
        chains.append(np.concatenate([forward.traced(step, firsts), lasts_xyz], axis=-1))
    return np.concatenate(scores), np.concatenate(chains, axis=2)


def _junction_factors(
    first_xyz: np.ndarray, last_xyz: np.ndarray, last_scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Two matrices whose product is, for each pair of peptides a and b, b's score − |a − b|² / 2σ²."""
    middle_xyz = first_xyz[:, :1, :1]  # the squares would lose digits far from the origin
    a, b = (
        (own_xyz[:, [CA, O, NEXT_CA]] - middle_xyz).reshape(9, -1) / JUNCTION_SIGMA
        for own_xyz in (first_xyz, last_xyz)
    )
    ones = np.ones_like(a[0])
    return np.vstack([a, -(a**2).sum(0) / 2, ones]).T, np.vstack([b, ones, last_scores - (b**2).sum(0) / 2])


def _beam(field: Field, stretch: Stretch, seeds: Sequence[int], *, backward: bool) -> Beam:
    """The beams of several searches as one."""
    order, count = -1 if backward else 1, len(stretch.kinds)
    anchor_xyz, goal_xyz = [stretch.before_xyz, stretch.after_xyz][::order]
    assert anchor_xyz is not None
    (first_omega, *omegas), classes = stretch.omegas[::order].tolist(), stretch.classes[::order].tolist()
    side_chains, homes = jax.tree.map(lambda table: table[..., ::order], (stretch.side_chains, stretch.homes))
    homes = jax.tree.map(lambda table: table[..., 1:], homes)
    reach = STEP_REACH * np.arange(count)[::-1] + (OUT if goal_xyz is None else SPARE_REACH)
    towards_xyz = (anchor_xyz if goal_xyz is None else goal_xyz)[:, 1]
    starts = _first_peptides(anchor_xyz[:, ::order], first_omega, backward=backward)

    def search(seed: int) -> tuple[Array, ...]:
        of_residues = [_turns(*key, seed, backward=backward) for key in zip(classes, omegas, strict=True)]
        turns, log_priors = (np.stack(table, axis=-1) for table in zip(*of_residues, strict=True))
        steps = peptides.padded(Steps(turns, log_priors, side_chains, homes, reach), peptides.LONGEST)
        arguments = in_single_precision((steps, count, *starts, towards_xyz))
        return devices.jitted(_grow)(field, *arguments, np.bool_(backward))

    with jax.enable_x64(False):
        found = same_on_all_hosts(list(map(search, seeds)))
    peptides_xyz, scores, parents = (np.concatenate(tables, axis=-1) for tables in zip(*found, strict=True))
    return Beam(peptides_xyz, scores, parents + BEAM * np.repeat(np.arange(len(seeds)), BEAM))


def _first_peptides(anchor_xyz: np.ndarray, omega: int, *, backward: bool) -> tuple[np.ndarray, np.ndarray]:
    """All round the anchor's last bond, with the anchor a little shaken; and their log priors."""
    rng = np.random.default_rng(0)
    shakes = rng.normal(size=(3, 3, BEAM)) * rng.random(BEAM)
    shaken_xyz = anchor_xyz[..., None] + peptides.ANCHOR_SIGMA * (shakes[:, :1] + shakes / 2)
    omegas, costs = _omegas(omega, BEAM)
    # With the bond's own atom in the place of the far one, a torsion of zero leads back to that atom.
    angles = np.array([np.zeros(BEAM), np.full(BEAM, TAU), np.linspace(0, 2 * np.pi, BEAM), omegas])
    peptides_xyz = peptides.next_peptide(shaken_xyz[:, [2, 0, 1]], angles, backward=backward)
    return peptides_xyz, -square(shakes[:, 0]) / 2 - costs


@kept_table
def _turns(rama_class: int, omega: int, seed: int, *, backward: bool) -> tuple[np.ndarray, np.ndarray]:
    """The `turns` and `log_priors` of one residue, whose next peptide is TRANS, CIS or EITHER."""
    rng, rows, grid = np.random.default_rng(seed), np.arange(0, 360, ROW_DEG), np.arange(0, 360, GRID_DEG)
    # The grid is run through in rows as wide as the draws lie apart, so that they are even along both axes.
    row, along, across = np.meshgrid(rows, grid, grid[grid < ROW_DEG], indexing="ij")
    phi_psi = np.radians(np.reshape([row + across, along], (2, -1)) + rng.uniform(0, ROW_DEG, (2, 1)))
    log_priors = rama_log_prior(np.array(rama_class), *phi_psi)
    drawn = spread_by_weight(np.exp(TEMPER * log_priors) * (log_priors > np.log(RAREST[seed > 0])), TURNS)
    (first, second), (omegas, costs) = phi_psi[:: -1 if backward else 1, drawn], _omegas(omega, TURNS)
    angles = np.array([first, rng.normal(TAU, TAU_JITTER, TURNS), second, rng.normal(omegas, OMEGA_JITTER)])
    frame_xyz = np.array([[-1.0, 1, 0], [-1, 0, 0], [0, 0, 0]]).T[..., None]
    return peptides.next_peptide(frame_xyz, angles, backward=backward)[:, 1:], log_priors[drawn] - costs


def _omegas(omega: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """In radians, and what each costs."""
    is_tried = (np.arange(count) % CIS_EVERY == 0) & (omega == EITHER)
    return np.pi * ~(is_tried | (omega == CIS)), peptides.CIS_COST * is_tried


class _State(NamedTuple):
    beam: tuple[Array, ...]
    beads_xyz: Array  # (3, 3, residues, BEAM): of each chain so far


def _grow(
    field: Field,
    steps: Steps,
    count: Array,
    starts_xyz: Array,
    start_scores: Array,
    goal_xyz: Array,
    backward: Array,
) -> tuple[Array, ...]:
    """The fields of a `Beam` of `count` residues, from the peptides (3, 5, BEAM) that leave the anchor."""
    size, bead_masses = len(steps.reach), steps.side_chains.bead_masses

    def gain(new_xyz: Array) -> Array:
        return sum((mass * field.near(new_xyz[:, n]) for n, mass in enumerate(NEW_MASSES)), jnp.zeros(()))

    def advance(step: Array, state: _State) -> _State:
        beam, beads_xyz = state
        last_xyz, scores = beam[0][step], beam[1][step]
        turns, log_priors, side_chains, homes, reach = jax.tree.map(
            lambda table: table[..., step, None], steps
        )

        # The main chain of every turn of every chain.
        far_xyz, near_xyz, ca_xyz = (last_xyz[:, atom, None, None] for atom in (1, 3, 4))
        tried_xyz = in_frame(ca_xyz, ca_xyz - near_xyz, far_xyz - near_xyz, turns).reshape(3, 4, -1)
        scores = (scores + log_priors).ravel() + gain(tried_xyz) - homes.costs(tried_xyz[:, 3])
        scores -= REACH_STIFFNESS * jnp.maximum(length(tried_xyz[:, 3] - goal_xyz[:, None]) - reach, 0) ** 2
        listed = _most_promising(scores, tried_xyz[:, 1::2], SHORTLIST)
        parents = listed % BEAM
        new_xyz = jnp.hstack([last_xyz[:, 4:, parents], tried_xyz[..., listed]])

        # The side chain, and the overlaps with the earlier residues.
        backbone_xyz = jnp.hstack([last_xyz[:, 3:4, parents], new_xyz[:, :2]])
        backbone_xyz = jnp.where(backward, backbone_xyz[:, ::-1], backbone_xyz)
        offsets, gains, _ = side_chains.best(field, backbone_xyz)
        own_xyz = jnp.stack(
            side_chains.beads(in_backbone_frame(backbone_xyz[:, :, None], offsets), new_xyz), axis=1
        )

        def less_overlaps(block: Array, scores: Array) -> Array:
            earlier = block * EARLIER_AT_A_TIME + jnp.arange(EARLIER_AT_A_TIME)
            others_xyz = beads_xyz[:, None, :, earlier][..., parents]
            products = bead_masses[:, step, None, None] * bead_masses[:, earlier] * (earlier < step)
            may_clash = earlier[:, None] + 1 < step
            costs = field.pair_costs(own_xyz[:, :, None, None], others_xyz, products[..., None], may_clash)
            return scores - costs.sum((0, 1, 2))

        scores = jax.lax.fori_loop(0, -(-step // EARLIER_AT_A_TIME), less_overlaps, scores[listed] + gains)
        kept = _most_promising(scores, new_xyz[:, O::2], BEAM)
        rows = zip(beam, (new_xyz, scores, parents), strict=True)
        beam = tuple(table.at[step + 1].set(row[..., kept]) for table, row in rows)
        beads_xyz = beads_xyz[..., parents[kept]].at[:, :, step].set(own_xyz[..., kept])
        return _State(beam, beads_xyz)

    first = starts_xyz, start_scores + gain(starts_xyz[:, 1:]), jnp.zeros(BEAM, np.int32)
    beam = tuple(jnp.broadcast_to(row, (size + 1, *row.shape)) for row in first)
    return jax.lax.fori_loop(0, count, advance, _State(beam, jnp.zeros((3, 3, size, BEAM)))).beam


def _most_promising(scores: Array, ends_xyz: Array, count: int) -> Array:
    """The indices of the best chains, no two of which end alike. `ends_xyz` is their last O and Cα.

    What a chain lacks to the best that ends near it counts twice, or all would soon take one path.
    """

    def behind_best(cells: tuple[float, float]) -> Array:
        places = jnp.round(ends_xyz / np.reshape(cells, (2, 1))).astype(np.int32)
        keys = sum(places[axis, atom] * _PRIMES[atom, axis] for atom, axis in np.ndindex(2, 3)) & (HASHES - 1)
        return jnp.full(HASHES, -jnp.inf).at[keys].max(scores)[keys] - scores

    return jax.lax.top_k(scores - behind_best(NEAR) - OUT * (behind_best(ALIKE) > 0), count)[1]
