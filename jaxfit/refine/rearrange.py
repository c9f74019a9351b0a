"""One proposal of the annealing: take a few units out of an assembly, put each back, and relax them all.

To put a unit back, the beads that are present are spread on a grid and convolved with the pair potential.
That gives the energy of one more bead anywhere, so a thousand poses cost only a few readings each. The best
of them are refined, and one is drawn by Boltzmann's law.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit.maps.target import Target
from jaxfit.models.body import PROTEIN_DENSITY, Body, Operators, Poses, spread_by_weight
from jaxfit.models.links import Carrier, Link, Site
from jaxfit.ops.arrays import Number, pad_to, round_up
from jaxfit.ops.sampling import PackedVolume, sample
from jaxfit.ops.spreading import cell_corners
from jaxfit.refine.beads import (
    Balance,
    Landscape,
    Sums,
    field_term,
    make_beads,
    make_surroundings,
    packed,
    pair_term,
    to_index_zyx,
    with_mates,
)
from jaxfit.refine.moves import RigidPoses, Table, about_centres, steps_in_angstroms
from jaxfit.refine.optimise import Term, minimise
from jaxfit.refine.restraints import crosslinks_between, ends_on_bodies
from jaxfit.runtime.devices import in_single_precision

if TYPE_CHECKING:
    import optax

TRIALS, REFINED = 1024, 32  # poses of each insertion
TRIAL_STEPS, TRIAL_STEP_SIZE = 10, 3.0  # the size is in Å, at first; it then falls
NEAR_THE_GAP = 0.5  # of the trials go to where a unit was taken out; the others go anywhere
GAP_SPREAD = 0.4  # radii of gyration

CONTACT = 0.9  # of the edge of a cube that a bead fills; the beads of true neighbours are seldom closer
TRIAL_BEADS = 16
PLACES = 4096


class Grain(NamedTuple):
    """How finely the bodies are divided."""

    bead_mass: float  # Da
    most_beads: int  # beyond this, or as many pairs with the mates, the beads grow to bound the time


COARSE = Grain(1320.0, 320)  # twelve residues; finer beads make a rougher landscape, which anneals worse
FINE = Grain(550.0, 1000)  # five residues, which follow a single helix


class Member(NamedTuple):
    """A body of the assembly."""

    model: int  # as the links' sites count the models
    body: Body
    pose: Poses | None = None  # if it is fixed
    position_of: Callable[[Site], np.ndarray | None] = lambda site: np.array(site.input_xyz)  # in its input

    def carrier(self, row: int | None) -> Carrier:
        """With the ends of its links under its pose, or in its own frame if it has none."""
        pose = self.pose or Poses(np.eye(3)[None], np.zeros((1, 3)), np.zeros(1))
        (rotation,), (translation_xyz,) = self.body.input_transforms(pose)

        def position_of(site: Site) -> np.ndarray | None:
            input_xyz = self.position_of(site)
            return None if input_xyz is None else rotation @ input_xyz + translation_xyz

        return Carrier(self.model, row, position_of)


class TrialBeads(NamedTuple):
    """Each unit as the same number of points, for its trial poses."""

    points_xyz: Table  # (units, 3, points)
    weights: Table  # (units, points)
    gyration_radii: Table  # (units,)
    links: Table  # (units, slots): the cross-links that each has a part in; -1 in an empty slot


class Task(NamedTuple):
    landscape: Landscape
    trial_beads: TrialBeads
    places_xyz: Table  # (n, 3): a sample of the vacant density
    rotations: Table  # (TRIALS, 3, 3), spread evenly


class BeadProblem(NamedTuple):
    task: Task
    units: list[Member]
    mates: Operators
    links: list[Link]  # those whose cost a move can change
    samples: float  # independent ones, in the asymmetric unit
    resolution: float  # Å, at which the map is compared


class Round(NamedTuple):
    """What changes as the annealing goes on."""

    balance: Balance
    temperature: Number  # in nats
    taken: Number  # how many units each assembly has put back
    steps: Number  # of the relaxation
    step_size: Number  # Å, at first
    least_move: Number = 0.0  # Å RMSD from where it was, for the first unit that comes back


class Proposal(NamedTuple):
    """One assembly, and what is to be done to it."""

    rotations: Table  # (units, 3, 3)
    centres_xyz: Table  # (units, 3)
    order: Table  # (units,): the first `Round.taken` of these go out, and come back in this order
    seed: Table


def make_bead_problem(
    target: Target, members: Sequence[Member], links: Sequence[Link], mates: Operators, grain: Grain = COARSE
) -> BeadProblem:
    """A member with no pose is a unit, and stands for its mates too. The fixed ones are all listed."""
    units, order = [member for member in members if member.pose is None], len(mates.rotations)
    fixed = [(member, member.pose) for member in members if member.pose is not None]
    free_mass = sum(unit.body.masses.sum() for unit in units)
    bead_mass = max(grain.bead_mass, free_mass * np.sqrt(order) / grain.most_beads)
    beads = [make_beads(unit.body, max(3, round(unit.body.masses.sum() / bead_mass))) for unit in units]
    fixed_masses = np.concatenate([np.zeros(0), *(member.body.masses for member, _ in fixed)])
    fields, vacant, resolution = make_surroundings(
        target,
        np.concatenate(
            [np.zeros((0, 3)), *(pose.place(member.body.points_xyz)[0] for member, pose in fixed)]
        ),
        fixed_masses,
        bead_mass=bead_mass,
        bead_variance=float(
            np.average([own.variance for own in beads], 0, [own.masses.sum() for own in beads])
        ),
    )
    # The map is scaled anew, so that ⟨ρ, ρ⟩ is 1 for one asymmetric unit.
    fields = fields._replace(
        match_zyx=fields.match_zyx * order**0.5,
        fixed_products=fields.fixed_products / np.array([order**0.5, order]),
    )
    carriers = [member.carrier(None) for member, _ in fixed] + [
        unit.carrier(n) for n, unit in enumerate(units)
    ]
    ends = {link: own for link in links if (own := ends_on_bodies(link, carriers, order))}
    term = crosslinks_between(ends, mates)
    unit_of_bead = np.repeat(np.arange(len(units)), [len(own.masses) for own in beads])
    size = round_up(len(unit_of_bead), per_octave=8)
    landscape = Landscape(
        fields,
        own_xyz=pad_to(np.concatenate([own.centres_xyz for own in beads]), size).T,
        weights=pad_to(np.concatenate([own.masses for own in beads]), size) / bead_mass,
        membership=np.eye(len(units))[:, pad_to(unit_of_bead, size)],
        contact=CONTACT * (bead_mass / PROTEIN_DENSITY) ** (1 / 3),
        mates=mates,
        links=term,
    )
    places = spread_by_weight(vacant.values_zyx.ravel() ** 2 + 1e-30, PLACES)
    task = Task(
        landscape,
        _trial_beads(units, term.frames, bead_mass),
        vacant.to_xyz(np.transpose(np.unravel_index(places, vacant.values_zyx.shape))),
        Rotation.random(TRIALS, np.random.default_rng(0)).as_matrix(),
    )
    volume = (free_mass + fixed_masses.sum() / order) / PROTEIN_DENSITY
    return BeadProblem(
        in_single_precision(task), units, mates, list(ends), volume / (resolution / 2) ** 3, resolution
    )


def _trial_beads(units: Sequence[Member], units_of_ends: Table, bead_mass: float) -> TrialBeads:
    points = [make_beads(unit.body, TRIAL_BEADS) for unit in units]
    links = [np.flatnonzero((units_of_ends == index).any((0, 1))) for index in range(len(units))]
    slots = max(map(len, links))
    return TrialBeads(
        np.stack([own.centres_xyz.T for own in points]),
        np.stack([own.masses for own in points]) / bead_mass,
        np.maximum([unit.body.gyration_radius for unit in units], 1.0),
        np.stack([pad_to(own + 1, slots) - 1 for own in links]),
    )


def rearrange(
    shared: tuple[Task, Round], proposals: Proposal, *, at_once: int
) -> tuple[jax.Array, jax.Array, Sums]:
    """On one device, from a batch of proposals to the new rotations and centres, and their sums."""
    task, this = shared
    landscape = task.landscape
    field_zyx = landscape.field_zyx(this.balance)
    field, grid = packed(field_zyx), _Grid.of(landscape, this.balance, field_zyx)
    step_bases = steps_in_angstroms(task.trial_beads.gyration_radii)

    def one(proposal: Proposal) -> tuple[jax.Array, jax.Array, Sums]:
        def put_back(turn: jax.Array, poses: RigidPoses) -> RigidPoses:
            return _put_back(task, this, grid, proposal, poses, turn)

        def beads(poses: RigidPoses) -> jax.Array:
            beads_xyz, fields = landscape.beads_xyz(poses), landscape.fields
            alone = field_term(field, fields.origin_xyz, fields.voxel_size, beads_xyz)
            return jnp.sum(landscape.weights * alone) + pair_term(
                landscape, this.balance, beads_xyz, landscape.weights, landscape.mates
            )

        poses = about_centres(proposal.rotations, proposal.centres_xyz, step_bases)
        poses = jax.lax.fori_loop(0, this.taken, put_back, poses)
        terms = [beads, cast("Term[RigidPoses]", landscape.links)]  # mypy takes no tuple for a function
        poses, _ = minimise(terms, poses, optimiser=_adam(this.step_size, this.steps), steps=this.steps)
        return poses.rotations, poses.centres_xyz, landscape.sums(poses)

    return jax.lax.map(one, proposals, batch_size=at_once if at_once > 1 else None)


def _adam(step_size: Number, steps: Number) -> "optax.GradientTransformation":
    """With a short memory, since there are few steps, and a size that falls to a twentieth."""
    import optax  # slow to import, and needed only for tracing

    return optax.adam(lambda step: step_size * 20.0 ** (-step / jnp.maximum(steps, 1)), b1=0.6, b2=0.9)


class _Grid(NamedTuple):
    """Every second voxel of the fields."""

    field_zyx: Table
    potential_spectrum: Table
    voxel_size: Number

    @staticmethod
    def of(landscape: Landscape, balance: Balance, field_zyx: jax.Array) -> "_Grid":
        coarse_zyx, voxel_size = field_zyx[::2, ::2, ::2], 2 * landscape.fields.voxel_size
        z, y, x = (np.fft.fftfreq(size, 1 / size).astype(np.float32) ** 2 for size in coarse_zyx.shape)
        squares = (z[:, None, None] + y[:, None] + x) * voxel_size**2
        return _Grid(
            coarse_zyx, jnp.fft.rfftn(landscape.potential(balance, jnp.asarray(squares))).real, voxel_size
        )

    def among(self, origin_xyz: Table, beads_xyz: jax.Array, weights: jax.Array) -> PackedVolume:
        """The energy of one more bead among these."""
        shape = self.field_zyx.shape
        corners = cell_corners(jnp, to_index_zyx(beads_xyz, origin_xyz, self.voxel_size).T, weights, 1, shape)
        spread = jnp.zeros(self.field_zyx.size, weights.dtype).at[corners.voxels].add(corners.shares)
        spectrum = jnp.fft.rfftn(spread.reshape(shape)) * self.potential_spectrum
        return packed(self.field_zyx + jnp.fft.irfftn(spectrum, shape))


def _put_back(
    task: Task, this: Round, grid: _Grid, proposal: Proposal, poses: RigidPoses, turn: jax.Array
) -> RigidPoses:
    landscape, trial_beads, unit = task.landscape, task.trial_beads, proposal.order[turn]
    keys = jax.random.split(jax.random.fold_in(jax.random.key(proposal.seed), turn))
    ranks = jnp.argsort(proposal.order)
    is_present = (ranks < turn) | (ranks >= this.taken)
    weights = landscape.weights * (is_present.astype(landscape.weights.dtype) @ landscape.membership)
    field = grid.among(
        landscape.fields.origin_xyz,
        with_mates(landscape.mates, landscape.beads_xyz(poses)),
        jnp.tile(weights, len(landscape.mates.rotations)),
    )
    restraints = partial(_restraints, task, this.balance, poses, is_present, unit)

    def energies(trials: RigidPoses, *, with_slopes: bool = True) -> jax.Array:
        points_xyz = _placed(trials, trial_beads.points_xyz[unit])
        flat_xyz, origin_xyz = points_xyz.reshape(3, -1), landscape.fields.origin_xyz
        if with_slopes:
            values = field_term(field, origin_xyz, grid.voxel_size, flat_xyz)
        else:
            values = sample(field, to_index_zyx(flat_xyz, origin_xyz, grid.voxel_size))
        alone = jnp.sum(values.reshape(points_xyz.shape[1:]) * trial_beads.weights[unit, :, None], axis=0)
        return alone + restraints(trials, points_xyz if with_slopes else None)

    scattered = _random_trials(task, proposal, this.taken, unit, poses.step_bases[unit], keys[0])
    # The best of each group, which keeps more variety than the best of all would.
    groups = energies(scattered, with_slopes=False).reshape(REFINED, -1)
    trials = jax.tree.map(
        lambda leaf: leaf[groups.argmin(1) + np.arange(0, TRIALS, TRIALS // REFINED)], scattered
    )
    optimiser = _adam(TRIAL_STEP_SIZE, TRIAL_STEPS)
    trials, losses = minimise([energies], trials, optimiser=optimiser, steps=TRIAL_STEPS, independent=True)
    old_xyz = _placed(jax.tree.map(lambda leaf: leaf[unit, None], poses), trial_beads.points_xyz[unit])
    squares = jnp.sum((_placed(trials, trial_beads.points_xyz[unit]) - old_xyz) ** 2, axis=0).mean(0)
    losses = jnp.where((turn == 0) & (squares < this.least_move**2), np.inf, losses)
    drawn = jnp.argmin(losses - this.temperature * jax.random.gumbel(keys[1], losses.shape))
    return jax.tree.map(lambda old, new: old.at[unit].set(new[drawn]), poses, trials)


def _random_trials(
    task: Task, proposal: Proposal, taken: Number, unit: Table, step_basis: Table, key: jax.Array
) -> RigidPoses:
    """The even rotations, all turned by a random one of them, each at a random place."""
    draws = jax.random.uniform(key, (6, TRIALS))
    turn = task.rotations[(draws[0, 0] * TRIALS).astype(int)]
    rotations = jnp.matmul(task.rotations, turn, precision="highest")
    anywhere_xyz = task.places_xyz[(draws[1] * len(task.places_xyz)).astype(int)]
    gaps_xyz = proposal.centres_xyz[proposal.order[(draws[1] * taken).astype(int)]]
    near_xyz = gaps_xyz + (2 * draws[2:5].T - 1) * GAP_SPREAD * task.trial_beads.gyration_radii[unit]
    centres_xyz = jnp.where((np.arange(TRIALS) < NEAR_THE_GAP * TRIALS)[:, None], near_xyz, anywhere_xyz)
    return about_centres(rotations, centres_xyz, step_basis)


def _placed(trials: RigidPoses, points_xyz: Table) -> jax.Array:
    """Points (3, ...) under each trial pose, shape (3, ..., trials)."""
    columns = jnp.expand_dims(trials.rotations.T, range(2, 1 + points_xyz.ndim))
    centres_xyz = jnp.expand_dims(trials.centres_xyz.T, range(1, points_xyz.ndim))
    x, y, z = points_xyz[..., None]
    return columns[0] * x + columns[1] * y + columns[2] * z + centres_xyz


def _restraints(
    task: Task,
    balance: Balance,
    poses: RigidPoses,
    is_present: jax.Array,
    unit: Table,
    trials: RigidPoses,
    points_xyz: jax.Array | None,
) -> jax.Array:
    """For each trial, the cost of the unit's links; and, given its points, that of meeting its own mates."""
    landscape, slots = task.landscape, task.trial_beads.links[unit]
    total = jnp.zeros(len(trials.rotations), trials.rotations.dtype)
    if slots.size:
        links = landscape.links.take(slots)
        is_own = links.frames == unit
        counts = (jnp.append(is_present, True)[links.frames] | is_own).all(0)  # FIXED reads the last
        ends_xyz = jnp.where(
            is_own[..., None], _placed(trials, links.offsets_xyz), links.ends_xyz(poses)[..., None]
        )
        costs = links.take(None).costs(ends_xyz, counts[..., None])
        total += jnp.sum((slots >= 0)[:, None] * costs, axis=0)
    if points_xyz is not None and len(landscape.mates.rotations) > 1:
        others = jax.tree.map(lambda field: field[1:], landscape.mates)
        ring = partial(pair_term, landscape, balance, weights=task.trial_beads.weights[unit], mates=others)
        total += jax.vmap(ring, -1)(points_xyz)
    return total
