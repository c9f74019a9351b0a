"""Bending models into a map: the terms that act on the elastic move, and one refinement with them.

The loss, in nats, is the map's misfit + the network's strain + stretched bonds + clashes + cross-links.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse
from scipy.spatial import KDTree

from jaxfit import cores
from jaxfit.keeping import kept
from jaxfit.models.body import NO_MATES, centres_of
from jaxfit.models.bridges import Bridge, spans_of
from jaxfit.models.links import Link, Site, nearest_ends
from jaxfit.models.model import AtomicModel
from jaxfit.models.molecule import Molecule, Points, make_molecule, per_molecule
from jaxfit.models.placement import Placement, as_given, untie
from jaxfit.models.shared_sites import shared_sites
from jaxfit.ops.arrays import pad_to, round_up
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.vectors import square
from jaxfit.refine.bodies import checked_models, checked_target
from jaxfit.refine.elastic import ElasticFrames, Frames, Handles, Hierarchy, Mates, hierarchy_of
from jaxfit.refine.likelihood import Band, Comparison, Likelihood, compare, make_band
from jaxfit.refine.moves import Table
from jaxfit.refine.optimise import Term, lbfgs, minimise
from jaxfit.refine.restraints import (
    FIXED,
    Crosslinks,
    Distances,
    Ends,
    columns,
    crosslinks_between,
    joined,
    starts_of,
)
from jaxfit.runtime import devices, workers
from jaxfit.runtime.devices import in_single_precision, same_on_all_hosts
from jaxfit.settings import require_positive

BEADS_FROM = 5.0  # Å of resolution; a finer map tells a side chain from a ball
TOLERANCE = 0.002  # nats for each residue; a refinement that gains less in several steps has converged
UNSEEN_CURVATURE = 0.1  # of the map's, as a stand-in for the clashes that hold an unseen residue
RESIDUE_LEVER = 3.0  # Å; a turn of even one residue moves its atoms this far for each radian

# The elastic network.
NEIGHBOURS = 12  # the first shell round a buried residue
REACH = 8.0  # Å between the centres of two residues, at which their weight has fallen to 1/e
YIELD = 1.4  # Å of strain, beyond which a contact holds less and less
LOCAL_YIELD = 2.8  # the same in secondary structure: within a turn of the chain, or between PAIRED bases
PAIRED = 7.5  # Å between the centres of two bases, within which they pair or stack
BETWEEN_DOMAINS = 0.3  # of the weight within one
NUCLEOTIDE_WEIGHT = 6.0  # the map pulls it thrice as hard as an amino acid, and half as many hold it
TURN = 4  # residues along the chain
LOOSE_WEIGHT, LOOSE_LOCAL_WEIGHT = 0.3, 0.8  # a predictor knows a loose residue's own turn best
# Nats per Å². A stiffer network yields sooner, and so pulls no harder: it is to keep out noise, and not to
# undo a real change.
USUAL_STIFFNESS = 1.4

# Bonds and clashes, in nats per Å². They are moderate, since all_atom.py makes both exact later.
BOND_STIFFNESS, CLASH_STIFFNESS = 30.0, 10.0
UNSEEN_CLASH_STIFFNESS = 0.2  # enough to move a part that the map does not hold, and not one that it does
ANCHOR_DIAMETER = 4.3  # Å; Cα atoms more than two residues apart are seldom closer
CLASH_PAIRS = 3  # for each residue; the closest are watched
CLASH_REACH = 9.0  # Å; one refinement seldom brings anchors together from further apart
LEAST_LINKS = 64  # rows of the table of cross-links, so that small tables share a program


class Softness(NamedTuple):
    """How freely one refinement bends."""

    stiffness: float  # of the network, in nats per Å²
    steps: int
    domains_only: bool = False  # whether they move as rigid bodies


class LinkedModels(NamedTuple):
    """What joins one model to another."""

    links: Sequence[Link] = ()  # cross-links
    molecules: Sequence[Molecule] = ()  # that their sites count; a site of any further model is fixed
    bridges: Sequence[Bridge] = ()
    fixed: Molecule | None = None  # in which a bridge may end


class Strain(NamedTuple):
    """The elastic network, which holds a molecule in its input's shape.

    Each residue i remembers where it saw its nearest neighbours j, at offsets d_ij. The strain is

        ½ Σ_ij w_ij ρ(|x_j − x_i − R_i d_ij|²),    ρ(e²) = e² / (1 + e² / yield²),

    with x the anchors and R the residues' rotations. Offsets have a direction, so a mirror image or an
    unwound helix is strained, and a Cα trace needs no other atoms. Geman and McClure's ρ lets a contact
    give way.
    """

    neighbours: Table  # (NEIGHBOURS, residues)
    offsets_xyz: Table  # (3, NEIGHBOURS, residues)
    weights: Table  # nats per Å²
    softening: Table  # 1 / yield²

    def __call__(self, frames: ElasticFrames) -> Array:
        expected_xyz = Frames(*(field[:, None] for field in frames.own)).place(self.offsets_xyz)
        squares = square(columns(frames.own.origins_xyz, self.neighbours) - expected_xyz)
        return jnp.sum(self.weights * squares / (1 + squares * self.softening)) / 2


class Terms(NamedTuple):
    """Each is a function from `ElasticFrames` to nats."""

    map: Likelihood
    strain: Strain
    bonds: Distances
    clashes: Distances


class Bending(NamedTuple):
    """What `minimise` needs to bend some models into a map.

    Attributes:
        start: The move, with every model as it was given.
        terms: Four functions of the move: `map`, `strain`, `bonds` and `clashes`.
        atoms: Each model's atoms, as points on the move's residues.
    """

    start: ElasticFrames
    terms: Terms
    atoms: tuple[Points, ...]

    def place(self, frames: ElasticFrames, model: int) -> Float[Array, "atoms 3"]:
        """Where a model's atoms are now, in the order of its `positions_xyz`.

        Args:
            frames: The move, as a term gets it or as `minimise` returns it.
            model: Its place in the list of models.
        """
        return frames.at(self.atoms[model].residues, self.atoms[model].offsets_xyz.T).T


def prepare_bending(
    map: DensityMap,
    models: Sequence[AtomicModel],
    resolution: float,
    *,
    stiffness: float = USUAL_STIFFNESS,
    blurred_to: float | None = None,
) -> Bending:
    """The move and the terms with which `build` bends models that lie roughly in place.

    The map's noise, and the pairs that may clash, are found round the models as they lie. After they have
    moved by several Å, prepare again from the result.

    Args:
        map: The map, as `jaxfit.read_map` gives it.
        models: As `jaxfit.read_model` or `jaxfit.make_model` gives them.
        resolution: The map's, in Å.
        stiffness: Of the elastic network, in nats per Å². `build` chooses between 0.16 and 4.
        blurred_to: A coarser resolution at which to compare, which draws a model in from further away.
    """
    target = checked_target(map, resolution)
    softness = Softness(require_positive("the stiffness", stiffness, "nats per Å²"), steps=0)
    placements = [as_given(make_molecule(model)) for model in checked_models(models)]
    band = make_band(target, target.density.to_xyz(target.box_zyx))
    start, terms = _objective(
        placements, compare_placements(band, placements, blurred_to=blurred_to or 0), softness
    )
    firsts = starts_of(placement.anchors_xyz for placement in placements)
    atoms = [placement.molecule.all_atoms for placement in placements]
    numbered = (
        own._replace(residues=first + own.residues) for first, own in zip(firsts, atoms, strict=False)
    )
    return Bending(jax.device_put(start), jax.device_put(terms), tuple(numbered))


def compare_placements(
    band: Band,
    placements: Sequence[Placement],
    mask_zyx: Table | None = None,
    *,
    hold_out: bool = False,
    blurred_to: float = 0.0,
) -> Comparison:
    positions_xyz, masses = _weighed_points(band, untie(placements))
    is_seen = masses > 0
    return compare(
        band, positions_xyz[is_seen], masses[is_seen], mask_zyx, hold_out=hold_out, blurred_to=blurred_to
    )


def misfit_of(comparison: Comparison, placements: Sequence[Placement]) -> float:
    """In nats. Those of two assemblies in one comparison differ by their log-likelihood ratio."""
    nothing = np.zeros((1, 3)), np.zeros(1)
    return comparison.misfit(
        *(_weighed_points(comparison.band, untie(placements)) if placements else nothing)
    )


def _weighed_points(band: Band, copies: Sequence[Placement]) -> tuple[np.ndarray, np.ndarray]:
    """Where the atoms or beads lie, and the masses with which the map is to show them.

    Copies share the mass of an ion that they all have on their axis, or they would push it off.
    """
    fine, weights = band.resolution < BEADS_FROM, []
    for copy, shared in zip(copies, shared_sites(copies, [copy.is_seen for copy in copies]), strict=True):
        points = copy.molecule.points(fine=fine)
        weights.append(points.masses * (copy.is_seen / shared.counts)[points.residues])
    places = [kept(copy, fine, partial(copy.place, copy.molecule.points(fine=fine))) for copy in copies]
    positions_xyz, masses = np.concatenate(places), np.concatenate(weights)
    return positions_xyz, masses * band.strengths(places, masses) if fine else masses


def bend(
    placements: Sequence[Placement], comparison: Comparison, softness: Softness, linked: LinkedModels
) -> list[Placement]:
    """One refinement of all placements together. Their symmetry mates follow them."""
    start, own_terms = _objective(placements, comparison, softness)
    terms = (*own_terms, *_crosslinks(untie(placements), linked), *_bridges(untie(placements), linked))
    tolerance = np.float32(TOLERANCE * sum(len(one.anchors_xyz) * one.copies for one in placements))
    with jax.enable_x64(False):
        found = same_on_all_hosts(devices.jitted(_bend)(terms, start, np.int32(softness.steps), tolerance))
    firsts = starts_of(placement.anchors_xyz for placement in placements)
    return [
        replace(placement, rotations=found.matrices(own), anchors_xyz=found.origins_xyz.T[own].astype(float))
        for placement, own in zip(placements, map(slice, firsts, firsts[1:]), strict=True)
    ]


def _bend(
    terms: Sequence[Term[ElasticFrames]], start: ElasticFrames, steps: Array, tolerance: Array
) -> Frames:
    return minimise(terms, start, optimiser=lbfgs(), steps=steps, tolerance=tolerance).parameters.own


def _objective(
    placements: Sequence[Placement], comparison: Comparison, softness: Softness
) -> tuple[ElasticFrames, Terms]:
    """The residues of all placements are numbered in a row; and likewise those of all their mates."""
    copies = untie(placements)
    firsts, copy_firsts = (starts_of(one.anchors_xyz for one in each) for each in (placements, copies))
    clashes = cores.begin(partial(_clashes, copies, copy_firsts))
    frames = {one: Frames.of(one.rotations, one.anchors_xyz) for one in dict.fromkeys([*placements, *copies])}
    own, placed = (joined([frames[one] for one in each]) for each in (placements, copies))
    handles = _handles(placements, comparison.curvature, softness)
    mates = joined(list(map(_mates, placements, firsts)))
    fine = comparison.band.resolution < BEADS_FROM
    points = joined([_points(copy, copy_firsts[n], fine=fine) for n, copy in enumerate(copies)])
    masses = joined([_weighed_points(comparison.band, copies)[1]])
    terms = Terms(
        Likelihood(comparison.weighted, *points, masses),
        joined([_strain(one, firsts[n], softness.stiffness) for n, one in enumerate(placements)]),
        joined(list(map(_bonds, copies, copy_firsts))),
        joined([clashes()]),
    )
    return ElasticFrames(own, placed, own, np.zeros_like(handles.scales), handles, mates), terms


def _handles(placements: Sequence[Placement], curvature: float, softness: Softness) -> Handles:
    """Each handle pivots about its centre, and its steps are scaled by 1 / sqrt(the loss's curvature).

    For a shift of a handle that moves residue i by a share s_i, that curvature is about

        curvature · Σ s_i² mass_i + Σ_ij stiffness_ij (s_i − s_j)²,

    where a bond counts a third, as it resists along one axis of three. A turn has that times its lever².
    """
    tables, first = [], 0
    for placement in placements:
        molecule, anchors_xyz = placement.molecule, placement.anchors_xyz
        hierarchy, squared, _, by_network, by_bonds = _elastic(molecule)
        masses = molecule.masses * np.maximum(placement.is_seen, UNSEEN_CURVATURE)
        sums = squared @ np.column_stack([anchors_xyz, square(anchors_xyz.T), masses, np.ones(len(masses))])
        sizes = sums[:, 5] + 1e-6
        pivots_xyz = sums[:, :3] / sizes[:, None]
        levers_sq = 2 / 3 * (sums[:, 3] / sizes - square(pivots_xyz.T))
        curvatures = curvature * sums[:, 4]
        curvatures += softness.stiffness * by_network + BOND_STIFFNESS / 3 * by_bonds + 1e-3
        shifts = (hierarchy.is_rigid | (not softness.domains_only)) / np.sqrt(curvatures * placement.copies)
        scales = np.repeat([shifts / np.sqrt(levers_sq + RESIDUE_LEVER**2), shifts], 3, axis=0)
        tables.append(Handles(first + hierarchy.holding.T, hierarchy.shares.T, pivots_xyz.T, scales))
        first += len(sizes)
    return joined(tables)


class _Elastic(NamedTuple):
    """All that bending knows of a molecule, wherever it lies."""

    hierarchy: Hierarchy
    squared_shares: sparse.csr_array  # (handles, residues)
    network: Strain
    by_network: np.ndarray  # (handles,): how much a shift of each strains it
    by_bonds: np.ndarray  # and how much the bonds


def begin_preparing(molecule: Molecule) -> None:
    """Let a worker make what bending will need of the molecule."""
    if workers.count():
        cores.begin(partial(_elastic, molecule))


@per_molecule
def _elastic(molecule: Molecule) -> _Elastic:
    return workers.call(_make_elastic, molecule)


def _make_elastic(molecule: Molecule) -> _Elastic:
    hierarchy, network = hierarchy_of(molecule), _network(molecule)
    residues, bonded = (
        np.indices(network.neighbours.shape)[1],
        molecule.atoms.residue_index[molecule.joints.atoms],
    )
    return _Elastic(
        hierarchy,
        hierarchy.members**2,
        network,
        hierarchy.stretching(residues.ravel(), network.neighbours.ravel(), network.weights.ravel()),
        hierarchy.stretching(bonded[:, 0], bonded[:, 1], np.ones(len(bonded))),
    )


def _mates(placement: Placement, first: int) -> Mates:
    count = len(placement.anchors_xyz)
    operators = Frames(*(np.repeat(field, count, axis=1) for field in Frames.of(*placement.mates)))
    return Mates(first + np.tile(np.arange(count), placement.copies), operators)


def _points(copy: Placement, first: int, *, fine: bool) -> tuple[np.ndarray, np.ndarray]:
    residues, offsets_xyz, _ = copy.molecule.points(fine=fine)
    return first + residues, offsets_xyz.T


def _strain(placement: Placement, first: int, stiffness: float) -> Strain:
    neighbours, offsets_xyz, weights, softening = _elastic(placement.molecule).network
    softening = softening * max(stiffness / USUAL_STIFFNESS, 1) ** 2
    return Strain(first + neighbours, offsets_xyz, stiffness * placement.copies * weights, softening)


def _network(molecule: Molecule) -> Strain:
    """At a stiffness of 1. A nucleotide touches others with its base, so that is its centre if it has one."""
    (residues, offsets_xyz, _), is_nucleotide = molecule.all_atoms, molecule.is_nucleotide
    is_sugar_phosphate = is_nucleotide[residues] & (molecule.is_sugar | molecule.is_main_chain)
    centres_xyz = molecule.anchors_xyz + centres_of(
        residues, offsets_xyz, np.where(is_sugar_phosphate, 1e-6, 1)
    )
    holds = molecule.is_polymer | molecule.is_core  # a ligand follows, but does not hold
    found = KDTree(centres_xyz[holds]).query(centres_xyz, NEIGHBOURS + 1)
    distances, nearest = (np.where(holds[:, None], column[:, 1:], column[:, :-1]) for column in found)
    neighbours = np.append(np.flatnonzero(holds), 0)[nearest]  # one that is lacking is infinitely far
    # A nucleotide or a bead is larger than an amino acid, so the reach is never less than past the nearest.
    reach = np.maximum(REACH, 1.5 * np.nan_to_num(distances[:, :1], posinf=0))
    weights, own = np.exp(-((distances / reach) ** 2)), np.arange(len(holds))[:, None]

    is_local = (abs(neighbours - own) <= TURN) & (
        molecule.chain_index[neighbours] == molecule.chain_index[own]
    )
    is_local |= is_nucleotide[own] & is_nucleotide[neighbours] & (distances < PAIRED)
    leaves = np.argmax([molecule.members(leaf) for leaf in molecule.tree.leaves], axis=0)
    weights *= np.where(is_local | (leaves[neighbours] == leaves[own]), 1, BETWEEN_DOMAINS)
    weights *= np.where(is_nucleotide[own], NUCLEOTIDE_WEIGHT, 1)
    is_loose = molecule.loose[neighbours] | molecule.loose[own]
    weights *= np.where(is_loose, np.where(is_local, LOOSE_LOCAL_WEIGHT, LOOSE_WEIGHT), 1)
    offsets_xyz = molecule.anchors_xyz[neighbours] - molecule.anchors_xyz[own]
    return Strain(neighbours.T, offsets_xyz.T, weights.T, np.where(is_local, LOCAL_YIELD, YIELD).T ** -2)


def _bonds(copy: Placement, first: int) -> Distances:
    """From each residue of a chain to the next, and every covalent link."""
    joints, atoms = copy.molecule.joints, copy.molecule.all_atoms
    ends, lengths = joints.atoms.T, joints.lengths
    stiffness = np.full(len(lengths), BOND_STIFFNESS)
    offsets_xyz = np.moveaxis(atoms.offsets_xyz[ends], -1, 0)
    return Distances(first + atoms.residues[ends], lengths, stiffness, stiffness, offsets_xyz)


def _bridges(copies: Sequence[Placement], linked: LinkedModels) -> list[Distances]:
    """The term, if any covalent link joins two copies, or one to the fixed model."""
    placed = [*copies, *([as_given(linked.fixed)] if linked.fixed and linked.bridges else [])]
    if not (spans := list(spans_of(linked.bridges, placed))):
        return []
    firsts = starts_of(copy.anchors_xyz for copy in copies)

    def end(copy: int, atom: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Its frame, offset and operator. That of a fixed atom takes any point to that atom."""
        molecule = placed[copy].molecule
        if molecule is linked.fixed:
            return 0, np.zeros(3), np.column_stack([np.zeros((3, 3)), molecule.atoms.positions_xyz[atom]])
        residues, offsets_xyz, _ = molecule.all_atoms
        return firsts[copy] + residues[atom], offsets_xyz[atom], np.eye(3, 4)

    ends = [end(span.placements[side], span.atoms[side]) for side in (0, 1) for span in spans]
    frames, offsets_xyz, operators = (
        np.stack(field, axis=-1).reshape(*np.shape(field[0]), 2, -1) for field in zip(*ends, strict=True)
    )
    lengths, stiffness = np.array([span.length for span in spans]), np.full(len(spans), BOND_STIFFNESS)
    return [joined([Distances(frames, lengths, stiffness, stiffness, offsets_xyz, operators)])]


def _clashes(copies: Sequence[Placement], firsts: np.ndarray) -> Distances:
    """Between anchors. There are always equally many, so that the compiled program stays the same."""
    anchors_xyz = np.concatenate([copy.anchors_xyz for copy in copies])
    is_seen = np.concatenate([copy.is_seen & copy.molecule.is_polymer for copy in copies])
    is_core = np.concatenate([copy.molecule.is_core & copy.molecule.is_polymer for copy in copies])
    chains = np.concatenate([firsts[n] + copy.molecule.chain_index for n, copy in enumerate(copies)])
    solid = np.flatnonzero(is_seen | is_core)
    close = solid[
        KDTree(anchors_xyz[solid], balanced_tree=False).query_pairs(CLASH_REACH, output_type="ndarray")
    ]
    close = close.compress((close[:, 1] - close[:, 0] > 2) | np.not_equal(*chains[close.T]), 0)
    distances, count = square(np.subtract(*anchors_xyz.take(close.T, 0)).T), CLASH_PAIRS * firsts[-1]
    close = close.take(np.argpartition(distances, count)[:count], 0) if len(close) > count else close
    pushing = pad_to(np.where(is_seen[close].all(1), CLASH_STIFFNESS, UNSEEN_CLASH_STIFFNESS), count)
    return Distances(pad_to(close, count).T, np.full(count, ANCHOR_DIAMETER), pushing, np.zeros(count))


def _crosslinks(copies: Sequence[Placement], linked: LinkedModels) -> list[Crosslinks]:
    """The term, if any link joins what is built. Each holds the nearest two residues that it may join."""
    firsts = starts_of(copy.anchors_xyz for copy in copies)

    def points(sites: Sequence[Site]) -> tuple[list[int], np.ndarray]:
        """The frame and the present place of each copy of the sites. A loose residue could be anywhere."""
        found = [(FIXED, np.array(site.input_xyz)) for site in sites if site.model >= len(linked.molecules)]
        for site in (site for site in sites if site.model < len(linked.molecules)):
            molecule = linked.molecules[site.model]
            if not molecule.loose[residue := molecule.residue_at(site.input_xyz)]:
                own = [n for n, copy in enumerate(copies) if copy.molecule is molecule]
                found += [(firsts[n] + residue, copies[n].anchors_xyz[residue]) for n in own]
        return [frame for frame, _ in found], np.reshape([place for _, place in found], (-1, 3))

    pairs = {}
    for link in linked.links:
        (a_frames, a_xyz), (b_frames, b_xyz) = points(link.first), points(link.second)
        if nearest := nearest_ends(a_xyz, b_xyz):
            a, b = nearest
            frames = a_frames[a], b_frames[b]
            pairs[link] = [Ends(frames, np.array([a_xyz[a], b_xyz[b]]) * np.equal(frames, FIXED)[:, None])]
    if not pairs:
        return []
    term, rows = crosslinks_between(pairs, NO_MATES), np.arange(round_up(max(len(linked.links), LEAST_LINKS)))
    padded = term.take(np.minimum(rows, len(pairs) - 1))
    return [in_single_precision(padded._replace(limits=np.where(rows < len(pairs), padded.limits, np.inf)))]
