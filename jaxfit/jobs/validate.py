"""Measure how well placed models agree with a map, and with chemistry."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import fft

from jaxfit import cores, ops
from jaxfit.chemistry.figures import heavy_clashes, measure_stereochemistry, together
from jaxfit.chemistry.monomers import Dictionary
from jaxfit.chemistry.results import Stereochemistry
from jaxfit.errors import InputError
from jaxfit.io.streams import listed
from jaxfit.jobs.results import PlacedModel, PoseScore, Solution
from jaxfit.maps.filters import regrid
from jaxfit.maps.target import Target
from jaxfit.maps.validation import correlations, difference, model_map, scatterers
from jaxfit.maps.validation.correlations import q_scores, residue_ccs
from jaxfit.maps.validation.results import Clashes, ResidueLabels, Validation, poor_fits, rank_places
from jaxfit.models.model import AtomicModel
from jaxfit.ops.density_map import DensityMap
from jaxfit.runtime import threads, workers
from jaxfit.sequences.alignment import Proteins
from jaxfit.sequences.checks import check_sequences

Q_RESOLUTION = 10.0  # Å; beyond it a map has no feature as small as the 2 Å that a Q-score looks at
NOTED_SHARE = 0.01  # of the atoms; fewer cannot move a number in its second place


def moved_model(model: AtomicModel, pose: Solution | PoseScore) -> AtomicModel:
    return replace(model, positions_xyz=model.positions_xyz @ pose.rotation.T + pose.translation_xyz)


def validate_assembly(
    target: Target,
    bodies: Sequence[PlacedModel],
    fixed: AtomicModel | None,
    *,
    voxel_size: float | None = None,
) -> Validation | None:
    """The validation of what assembly.cif holds; None if no body is placed."""
    placed = [moved_model(body.model, body.solution) for body in bodies if body.solution]
    if not placed:
        return None
    return validate_models(target, [fixed, *placed] if fixed else placed, voxel_size=voxel_size)


def validate_models(
    target: Target,
    models: Sequence[AtomicModel],
    *,
    voxel_size: float | None = None,
    merged: bool = True,
    dictionary: Dictionary | None = None,
    proteins: Proteins | None = None,
    refined: int = 0,
) -> Validation:
    """Measure several models together, where they lie.

    Args:
        target: The whole map, with nothing subtracted.
        models: In the order in which they are written.
        voxel_size: The refined one, in Å. It is reported, and changes no measure.
        merged: Whether chains have the ids that `write_assembly` gives them, or else their own.
        dictionary: The ideal geometry of ligands. By default, that of the library that CLIBD_MON names.
        proteins: Sequences to rank for each chain.
        refined: How many of the last models have refined B factors, even if those look like pLDDT.
    """
    density = target.density
    residues = scatterers.label_residues(models, merged=merged)
    everything, notes = scatterers.gather_scatterers(models, residues, refined=refined)
    outside = model_map.distances_outside(density, everything.positions_xyz)
    atoms = everything.take(outside < target.resolution)  # those whose density reaches into the box
    if not atoms.masses.any():
        raise InputError(f"{models[-1].name} lies outside {density.name}; place it first, with jaxfit fit")
    seen = outside <= 0
    if target.mask is not None:
        seen &= (
            ops.interpolate(target.mask.values_zyx, target.mask.to_index_zyx(everything.positions_xyz), xp=np)
            > 0.5
        )
    if 1 - seen.mean() >= NOTED_SHARE:
        where = "the map's box" if target.mask is None else "the map's box or the mask"
        notes.append(
            f"{1 - seen.mean():.0%} of the atoms lie outside {where}, and count only for stereochemistry."
        )

    heavy, count = everything.is_heavy_atom, len(residues.names)
    judged = everything.numbers[heavy & (everything.occupancies > 0)]
    ask = partial(check_sequences, target, models, proteins, merged=merged, for_nats=False)
    with (
        threads.beside(partial(q_scores, density, everything.positions_xyz[heavy])) as resolved,
        threads.beside(partial(workers.call, _chemistry, models, judged, residues, dictionary)) as measured,
        threads.beside(ask) as asked,
        fft.set_workers(cores.core_count()),
    ):
        boxes = model_map.cut_region(target, atoms.positions_xyz)
        mask = cores.begin(partial(correlations.soft_mask, boxes, atoms.positions_xyz))
        matched = correlations.match_model_map(atoms, boxes)
        ccs = cores.begin(
            partial(residue_ccs, atoms.take(~atoms.is_hydrogen), boxes, matched.values_zyx, count)
        )
        shells = correlations.masked_shells(boxes, matched.spectrum, mask())
        modelled = difference.scaled_model_map(boxes, matched.spectrum, shells)
        left, modelled = _difference(target, boxes.molecule, modelled)
        unexplained = difference.find_unexplained(target, left, modelled, atoms)
        of_atoms, (chemistry, clashes, unknown), sequences = resolved()[seen[heavy]], measured(), asked()
    if of_atoms.size and target.resolution > Q_RESOLUTION:
        notes.append(f"At {target.resolution:g} Å no atom is resolved, so the Q-score says little.")
    if unknown and np.isfinite(chemistry.bond_rmsz):
        notes.append(f"The RMSZ leave out {listed(unknown)}, for lack of a dictionary; see --restraints.")
    of_residues = ccs()
    curve = correlations.fsc_curve(shells)
    crossing = correlations.first_crossing(curve, 0.5)
    return Validation(
        cc_mask=matched.cc_mask,
        fsc_05=float(crossing.resolution),
        fsc_05_is_limit=crossing.is_limit,
        q_score=float(of_atoms.mean()) if of_atoms.size else np.nan,
        explained=float(unexplained.explained),
        clashes=clashes,
        **vars(chemistry),
        places=rank_places(residues, [*chemistry.faults, *poor_fits(residues, of_residues)]),
        voxel_size=float(voxel_size or density.voxel_size),
        header_voxel_size=float(density.voxel_size),
        fitted_b_factor=float(matched.fitted_b_factor),
        model_mass_da=float(everything.masses.sum()),
        fsc=curve,
        residues=residues,
        residue_ccs=of_residues,
        residue_q_scores=_means(of_atoms, everything.residues[heavy & seen], count),
        difference=left,
        difference_level=target.contour - target.solvent,
        blobs=unexplained.blobs,
        notes=tuple(notes),
        sequences=sequences,
    )


class _Chemistry(NamedTuple):
    figures: Stereochemistry
    clashes: Clashes | None
    unknown: tuple[str, ...]  # the residues that no dictionary describes


def _chemistry(
    models: Sequence[AtomicModel], judged: np.ndarray, labels: ResidueLabels, dictionary: Dictionary | None
) -> _Chemistry:
    """`judged` are the numbers of the atoms that count."""
    counts = np.bincount(judged, minlength=sum(len(model.masses) for model in models)) > 0
    whole = together(models, counts, dictionary)
    pairs, tested = heavy_clashes(whole)
    between_chains = np.not_equal(*np.array(labels.chains)[labels.of_atoms(pairs)])
    clashes = (
        Clashes(pairs.shape[1], int(between_chains.sum()), 1000 * pairs.shape[1] / tested) if tested else None
    )
    return _Chemistry(measure_stereochemistry(whole), clashes, whole.topology.unknown)


def _difference(target: Target, molecule: DensityMap, modelled: DensityMap) -> tuple[DensityMap, DensityMap]:
    """The map minus the model's map, and the latter; both under the user's mask."""
    left_zyx = molecule.values_zyx - np.float32(target.solvent) - modelled.values_zyx
    if target.mask is not None:
        weights = regrid(target.mask, modelled)
        left_zyx, modelled = left_zyx * weights, replace(modelled, values_zyx=modelled.values_zyx * weights)
    return replace(modelled, values_zyx=left_zyx, name="difference map", warnings=()), modelled


def _means(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sizes = np.bincount(groups, minlength=count)
    return np.bincount(groups, values, count) / np.where(sizes > 0, sizes, np.nan)
