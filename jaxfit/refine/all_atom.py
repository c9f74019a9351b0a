"""Refining every atom: the terms that act on `FreeAtoms`, and one cycle of descent with them.

The loss, in nats, is weight × the map's misfit + stereochemistry + repulsion + the local shape. The
restraints of a model with symmetry mates count once for each mate.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.spatial import KDTree

from jaxfit import cores
from jaxfit.chemistry.contacts import TRACE, Contacts
from jaxfit.chemistry.monomers import read_dictionary
from jaxfit.chemistry.restraints import Restraints
from jaxfit.keeping import kept
from jaxfit.models.model import AtomicModel
from jaxfit.models.molecule import make_molecule
from jaxfit.ops import vectors
from jaxfit.ops.density_map import DensityMap
from jaxfit.refine.atoms import BLUR_SIGMA, AtomLikelihood, FreeAtoms, Images
from jaxfit.refine.bodies import checked_models, checked_target
from jaxfit.refine.drafts import draft_as_given
from jaxfit.refine.likelihood import Comparison
from jaxfit.refine.moves import Table
from jaxfit.refine.optimise import Term, lbfgs, minimise
from jaxfit.refine.parts import Parts, State
from jaxfit.refine.restraints import Distances, Tree, joined
from jaxfit.refine.stereochemistry import Ideals, LocalShape, Repulsion, Torsions
from jaxfit.runtime import devices
from jaxfit.runtime.devices import in_single_precision, same_on_all_hosts
from jaxfit.settings import require_positive

# The map and the priors count several times, or the stiff bonds and the repulsion would overrule them all.
USUAL_WEIGHT, OMEGA_WEIGHT, RAMA_WEIGHT, ROTAMER_WEIGHT = 3.0, 3.0, 4.0, 4.0
CHIRAL_WEIGHT = 4.0  # never softened, so that soft angles let a wrong hand turn over, and no right one
FLAT_VOLUME = 1.0  # Å³; that of a chiral carbon is 2.5
REPULSION = 100.0  # nats per Å² of overlap
SLACK, HYDROGEN_BOND_SLACK = 0.1, 0.55  # Å of overlap that cost nothing
SKIN = 0.8  # Å by which two atoms may approach each other in one cycle, and still be watched
LOCAL_REACH, TRACE_REACH = 5.0, 8.0  # Å: a turn of a helix, or the next strand of a sheet
LOCAL_WEIGHT = 0.5
BRIDGE_SIGMAS = 0.02, 0.04, 0.2  # Å between atoms that are one, two and three bonds apart

# Rows for each atom, which a protein does not exceed. So the number of atoms mostly decides the program.
BONDS, ANGLES, VOLUMES, TORSIONS, HYDROGENS, CONTACTS, LOCAL_PAIRS, HANDLES = (
    1.1,
    1.5,
    0.5,
    1 / 6,
    1,
    5,
    4,
    0.5,
)

# Curvatures, which only scale the steps. Each corner of a restraint feels its stiffness times about this:
LEVERS = (1 / 2, 1 / 2), (0.2, 0.6, 0.2), (6, 1, 1, 1)
LEAST_CURVATURE = 20.0  # nats per Å², of the torsions and contacts that hold any atom
BLUR_SHIFT = 0.55  # resolution lengths of a shift that changes an atom's density as much as a blur of 1


class Firmness(NamedTuple):
    """How one cycle weighs its terms. Soft bonds and atoms let a model move far in a few steps."""

    bonds: float  # angles and planes are softened by the root of this
    repulsion: float
    steps: int
    blurs_side_chains: bool = True  # whether each may have B factors of its own


class AtomTerms(NamedTuple):
    """Each is a function from `FreeAtoms` to nats."""

    map: AtomLikelihood
    bonds: Ideals
    angles: Ideals
    volumes: Ideals
    torsions: Torsions
    repulsion: Repulsion
    shape: LocalShape


class AtomRefinement(NamedTuple):
    """What `minimise` needs to refine every atom of some models in a map.

    Attributes:
        start: The move, with every model as it was given.
        terms: Seven functions of the move: `map`, `bonds`, `angles`, `volumes`, `torsions`, `repulsion` and
            `shape`.
        atoms: The numbers that each model's atoms have in the move.
    """

    start: FreeAtoms
    terms: AtomTerms
    atoms: tuple[np.ndarray, ...]

    def place(self, move: FreeAtoms, model: int) -> Float[Array, "atoms 3"]:
        """Where a model's atoms are now, in the order of its `positions_xyz`. Its hydrogens do not move.

        Args:
            move: As a term gets it or as `minimise` returns it.
            model: Its place in the list of models.
        """
        return move.at(self.atoms[model]).T


def prepare_atoms(
    map: DensityMap, models: Sequence[AtomicModel], resolution: float, *, weight: float = USUAL_WEIGHT
) -> AtomRefinement:
    """The move and the terms with which `build` refines the atoms of models that lie in place.

    The map's noise, and the pairs that may clash, are found round the models as they lie. After atoms have
    moved by half an Å, prepare again from the result.

    Args:
        map: The map, as `jaxfit.read_map` gives it.
        models: As `jaxfit.read_model` gives them.
        resolution: The map's, in Å.
        weight: Of the map against the stereochemistry. `build` chooses between 1.5 and 6.
    """
    target, dictionary = checked_target(map, resolution), read_dictionary()
    weight = require_positive("the weight", weight, "units of the map's likelihood")
    drafts = [draft_as_given(make_molecule(model), dictionary) for model in checked_models(models)]
    parts = Parts([draft.part(target.resolution) for draft in drafts], target.resolution)
    comparison = parts.compare(parts.start, parts.band(target))
    start, terms = jax.device_put(_objective(parts, parts.start, comparison, weight, Firmness(1, 1, steps=0)))
    return AtomRefinement(start, terms, tuple(np.split(np.arange(parts.firsts[-1]), parts.firsts[1:-1])))


def refine(parts: Parts, state: State, comparison: Comparison, weight: float, firmness: Firmness) -> State:
    """One cycle, for which the pairs that may clash are listed once."""
    start, own_terms = _objective(parts, state, comparison, weight, firmness)
    terms = (*own_terms, _bridges(parts, firmness.bonds)) if parts.spans else own_terms
    with jax.enable_x64(False):
        found = same_on_all_hosts(devices.jitted(_refine)(terms, start, np.int32(firmness.steps)))
    positions_xyz, blurs = (new[..., : old.shape[-1]] for old, new in zip(state, found, strict=True))
    return State(np.where(parts.is_movable, positions_xyz, state.positions_xyz), blurs)


def strain(parts: Parts, state: State) -> tuple[float, float]:
    """The RMSZ of the bond angles, and the clashscore; of the atoms that may move."""
    angles, parents = parts.topology.angles, parts.topology.spheres.parents
    angles = angles.take(np.flatnonzero(parts.is_movable[angles.atoms[1]]))
    deviations = (
        vectors.bond_angles(state.positions_xyz.take(angles.atoms, 1)) - angles.ideals
    ) / angles.sigmas
    contacts, lengths, _ = _contacts(parts, state)
    is_movable = parts.is_movable[parents]
    counts = np.append(is_movable, True).take(contacts.atoms, mode="clip").any(0)
    clashscore = 1000 * contacts.are_clashes(lengths)[counts].sum() / max(is_movable.sum(), 1)
    return float(np.sqrt(np.sum(deviations**2) / max(len(deviations), 1))), clashscore


def _contacts(parts: Parts, state: State) -> tuple[Contacts, np.ndarray, np.ndarray]:
    return kept(state.positions_xyz, "contacts", lambda: parts.contacts(state, SKIN - SLACK))


def _refine(terms: Sequence[Term[FreeAtoms]], start: FreeAtoms, steps: Array) -> tuple[Table, Table]:
    found = minimise(terms, start, optimiser=lbfgs(), steps=steps).parameters
    return found.positions_xyz, found.blurs


def _objective(
    parts: Parts, state: State, comparison: Comparison, weight: float, firmness: Firmness
) -> tuple[FreeAtoms, AtomTerms]:
    (handles, nodes), topology, softer = parts.handles, parts.topology, firmness.bonds**0.5
    shape = cores.begin(lambda: kept(parts, "shape", lambda: _local_shape(parts)))
    repulsion = cores.begin(partial(_repulsion, parts, state, firmness.repulsion))
    of_volumes = np.where(abs(topology.volumes.ideals) > FLAT_VOLUME, CHIRAL_WEIGHT, softer)
    tables = (topology.bonds, firmness.bonds), (topology.angles, softer), (topology.volumes, of_volumes)
    ideals = [
        Ideals(table.atoms, table.ideals, factor * _stiffnesses(parts, table)) for table, factor in tables
    ]

    of_map = weight * comparison.curvature * parts.masses * parts.copies
    curvatures = of_map + LEAST_CURVATURE * parts.copies
    for table, levers in zip(ideals, LEVERS, strict=True):
        curvatures += np.bincount(
            table.atoms.ravel(), np.outer(levers, table.stiffnesses).ravel(), len(of_map)
        )
    of_blurs = np.bincount(handles.holding.ravel(), (handles.shares * of_map).ravel())
    blur_scales = ((BLUR_SHIFT * parts.resolution) ** 2 * of_blurs + weight / BLUR_SIGMA**2) ** -0.5
    blur_scales[nodes:] *= firmness.blurs_side_chains

    positions_xyz, scales, masses, handles = joined(
        [(state.positions_xyz, parts.is_movable / np.sqrt(curvatures), parts.masses, handles)]
    )
    blurs, blur_scales = _padded(parts, (state.blurs, blur_scales), HANDLES)
    images, image_masses = _padded_images(parts.images, parts.masses[parts.images.sources])
    bonds, angles, volumes = map(_padded, [parts] * 3, ideals, (BONDS, ANGLES, VOLUMES))
    return FreeAtoms(positions_xyz, blurs, scales, blur_scales), AtomTerms(
        AtomLikelihood(
            comparison.weighted,
            np.array(weight, np.float32),
            np.append(masses, image_masses),
            handles,
            images,
        ),
        bonds,
        angles,
        volumes,
        _torsions(parts, softer),
        repulsion(),
        shape(),
    )


def _stiffnesses(parts: Parts, table: Restraints) -> np.ndarray:
    return parts.copies[table.atoms].max(0) / table.sigmas**2


def _size(parts: Parts) -> int:
    """The number of atoms, with their padding."""
    return len(kept(parts, "size", lambda: joined([parts.masses])))


def _padded(parts: Parts, table: Tree, rows_per_atom: float) -> Tree:
    return joined([table], at_least=int(rows_per_atom * _size(parts)), per_octave=8)


def _padded_images(images: Images, *columns: np.ndarray) -> tuple:
    """A model with no mates is spared the work of padding."""
    return joined([(images, *columns)]) if len(images.sources) else in_single_precision((images, *columns))


def _torsions(parts: Parts, flatness: float) -> Torsions:
    omegas, backbones, chains = parts.topology.omegas, parts.topology.backbones, parts.topology.side_chains
    columns = (
        (omegas.atoms[:, None], np.stack([backbones.atoms[:4], backbones.atoms[1:]], 1), chains.chi_atoms),
        (omegas.ideals, backbones.classes, chains.kinds),
        (
            flatness * OMEGA_WEIGHT * _stiffnesses(parts, omegas),
            RAMA_WEIGHT * parts.copies[backbones.atoms[2]],
            ROTAMER_WEIGHT * parts.copies[chains.atoms[1]] * chains.has_chis,
        ),
    )
    rows = max(TORSIONS * _size(parts), *map(len, columns[1]))
    atoms, (ideals, classes, kinds), weights = joined([columns], at_least=int(rows))
    return Torsions(np.concatenate(atoms, axis=1), ideals, classes, kinds, np.stack(weights))


def _repulsion(parts: Parts, state: State, factor: float) -> Repulsion:
    """There are always equally many pairs, so that the compiled program stays the same. The closest count."""
    contacts, lengths, copies = _contacts(parts, state)
    size = CONTACTS * _size(parts)
    closest = contacts.touching - np.where(contacts.is_hydrogen_bond, HYDROGEN_BOND_SLACK, SLACK)
    watched = np.sort(np.argpartition(lengths - closest, size)[:size]) if len(lengths) > size else slice(None)
    hydrogens, atoms = _padded(parts, parts.topology.hydrogens, HYDROGENS), len(parts.masses)
    points = atoms + parts.topology.hydrogens.atoms.shape[1]

    def renumbered(numbers: Table) -> Table:
        """Padding comes after the atoms, and after the hydrogens."""
        spare_atoms, spare_hydrogens = _size(parts) - atoms, hydrogens.atoms.shape[1] - (points - atoms)
        return numbers + (numbers >= atoms) * spare_atoms + (numbers >= points) * spare_hydrogens

    (images,) = _padded_images(parts.near_images._replace(sources=renumbered(parts.near_images.sources)))
    table = renumbered(contacts.atoms[:, watched]), closest[watched], factor * REPULSION * copies[watched]
    return Repulsion(hydrogens, images, *_padded(parts, table, CONTACTS))


def _bridges(parts: Parts, factor: float) -> Distances:
    """A link between two inputs keeps the shape that they show."""
    atoms, operators, bonds = parts.bridged
    lengths = vectors.distances(parts.column("input_xyz").T[:, atoms])
    stiffnesses = factor * np.isfinite(lengths) / np.take(BRIDGE_SIGMAS, bonds - 1) ** 2
    return joined([Distances(atoms, np.nan_to_num(lengths), stiffnesses, stiffnesses, None, operators)])


def _local_shape(parts: Parts) -> LocalShape:
    """As bending left it, of atoms that were as near in the input. Side chains are free from Cγ on."""
    topology, positions_xyz, input_xyz = (
        parts.topology,
        parts.start.positions_xyz,
        parts.column("input_xyz").T,
    )
    counts = topology.is_heavy & np.isfinite(input_xyz[0])
    counts &= ~np.isin(np.arange(len(counts)), topology.side_chains.atoms[5:])
    is_trace, owners = (
        topology.spheres.radii[: len(counts)] == TRACE,
        np.repeat(parts.firsts[:-1], np.diff(parts.firsts)),
    )
    found = []
    for chosen, reach in ((counts & ~is_trace, LOCAL_REACH), (counts & is_trace, TRACE_REACH)):
        tree = KDTree(positions_xyz.T[chosen], balanced_tree=False)
        found.append(np.flatnonzero(chosen)[tree.query_pairs(reach, output_type="ndarray").T])
    pairs = np.hstack(found)
    before, now = (vectors.distances(xyz.take(pairs, 1)) for xyz in (input_xyz, positions_xyz))
    holds = np.equal(*owners[pairs]) & (before < 1.3 * now) & parts.is_movable[pairs].any(0)
    if holds.any():
        holds &= topology.spheres.nearness[tuple(pairs)] < 2  # the angles hold those within two bonds
    shape = LocalShape(pairs[:, holds], now[holds], LOCAL_WEIGHT * np.minimum(*parts.copies[pairs[:, holds]]))
    return _padded(parts, shape, LOCAL_PAIRS)
