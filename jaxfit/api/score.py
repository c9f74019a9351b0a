"""A model where it lies: `jaxfit.score`, `jaxfit.validate`, and its score as a differentiable function."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfit.api.calls import RunLog, make_settings
from jaxfit.api.inputs import MapSource, require_inside
from jaxfit.api.listing import ModelSource
from jaxfit.api.targets import Resolution, load_one_body
from jaxfit.chemistry.monomers import DictionarySource, read_dictionary
from jaxfit.cores import one_blas_thread
from jaxfit.errors import InputError
from jaxfit.io.fasta import SequenceSource, file_of
from jaxfit.jobs.diagnosis import Placed, check_pose, check_voxel_size, is_in_place
from jaxfit.jobs.fit import score_in_place
from jaxfit.jobs.results import PoseScore, ValidationResult
from jaxfit.jobs.sequences import sequence_warnings
from jaxfit.jobs.validate import moved_model, validate_models
from jaxfit.maps.packing import PackedMap
from jaxfit.maps.template import FINE_POINTS, Footprint, score_pose
from jaxfit.ops.arrays import Triple
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.scores import Score
from jaxfit.ops.so3 import apply_matrix, rotation_from_vector
from jaxfit.refine.poses import Ladder
from jaxfit.runtime.monitor import Monitor
from jaxfit.sequences.alignment import read_proteins
from jaxfit.sequences.checks import check_sequences
from jaxfit.settings import Settings


@one_blas_thread()
def score(
    map: MapSource,
    model: ModelSource | DensityMap,
    resolution: Resolution,
    *,
    refine: bool | str = False,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
    sequences: SequenceSource | None = None,
    _monitor: Monitor | None = None,
    **settings: object,
) -> PoseScore:
    """The score of a model as it lies in a map, or after it is moved to the nearest maximum.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        model: A path, an accession, a `gemmi.Structure`, what `read_model` or `make_model` gives, or a map.
        resolution: The map's, in Å, or "auto" to measure it.
        refine: Whether to move it; or how, by "gradient", "powell" or "none".
        chains: Use only these chains of the model, or ranges such as "A:10-200".
        min_plddt: Leave residues below this pLDDT out of the template.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. Its density is subtracted.
        half_maps: Two independent reconstructions on the map's grid, which show where it is noise.
        sequences: A FASTA file, or a dict of letters by name. They are ranked for each chain.
        **settings: The options in docs/fitting.md, such as `score` and `precision`.
    """
    chosen, log = _pose_settings(settings, half_maps, refine), RunLog(_monitor)
    proteins = None if sequences is None else read_proteins(sequences)
    whole, target, fixed, model, body = load_one_body(
        map, model, resolution, log, chains, min_plddt, mask, fixed, half_maps
    )
    log.catch_up()
    if not isinstance(model, DensityMap):
        log.warn(require_inside(model, whole.density))
    pose = score_in_place(target, whole, body, chosen)
    if chosen.refine != "none" and is_in_place(pose):
        log.add(check_voxel_size(target, [Placed(model.name, body, pose)]))
    if isinstance(model, DensityMap):
        return pose
    placed = model if chosen.refine == "none" else moved_model(model, pose)
    found = check_sequences(whole, [placed, fixed] if fixed else [placed], proteins, for_nats=False)
    log.warn(sequence_warnings(found, proteins))
    return replace(pose, sequences=tuple(one for one in found if one.model == 0))


@one_blas_thread()
def validate(
    map: MapSource,
    model: ModelSource,
    resolution: Resolution,
    *,
    refine: bool | str = False,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
    restraints: DictionarySource = None,
    sequences: SequenceSource | None = None,
    _monitor: Monitor | None = None,
    **settings: object,
) -> ValidationResult:
    """CC-mask, model-map FSC, Q-score, stereochemistry and unexplained density of a model in place.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        model: A path, an accession, a `gemmi.Structure`, or what `read_model` or `make_model` gives.
        resolution: The map's, in Å, or "auto" to measure it.
        refine: Whether to move it to the nearest maximum first; or how, by "gradient", "powell" or "none".
        chains: Use only these chains of the model, or ranges such as "A:10-200".
        min_plddt: Leave residues below this pLDDT out of every measure.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. It does not move, and the two are measured together.
        half_maps: Two independent reconstructions on the map's grid, which show where it is noise.
        restraints: CIF files with the ideal geometry of ligands, whose bonds and angles are then judged too.
        sequences: A FASTA file, or a dict of letters by name. They are ranked for each chain.
        **settings: The options in docs/fitting.md, such as `score` and `precision`.
    """
    chosen = _pose_settings(settings, half_maps, refine)
    log = RunLog(_monitor, map, model, mask, fixed, half_maps, restraints, file_of(sequences))
    proteins = None if sequences is None else read_proteins(sequences)
    dictionary = read_dictionary(restraints)
    whole, target, fixed, atoms, body = load_one_body(
        map, model, resolution, log, chains, min_plddt, mask, fixed, half_maps
    )
    if isinstance(atoms, DensityMap):
        raise InputError(f"{atoms.name} is a map, which has no atoms to validate; give a PDB or mmCIF file")
    log.catch_up()
    log.warn(require_inside(atoms, whole.density))
    with log.monitor.stage("refine"):
        pose = score_in_place(target, whole, body, chosen)
        log.add(diagnosis := check_pose(target, atoms.name, body))
    with log.monitor.stage("validate"):
        placed = atoms if chosen.refine == "none" else moved_model(atoms, pose)
        models = [fixed, placed] if fixed else [placed]
        validation = validate_models(
            whole,
            models,
            voxel_size=diagnosis.voxel_size,
            merged=fixed is not None,
            dictionary=dictionary,
            proteins=proteins,
        )
    log.warn(sequence_warnings(validation.sequences, proteins))
    pose = replace(pose, sequences=tuple(one for one in validation.sequences if one.model == len(models) - 1))
    run = log.finish(whole, chosen)
    return ValidationResult(model=atoms, fixed=fixed, pose=pose, validation=validation, **vars(run))


def _pose_settings(values: dict[str, object], half_maps: object, refine: bool | str) -> Settings:
    """Here `refine` is a flag, or the name of a method."""
    method = refine if isinstance(refine, str) else "gradient" if refine else "none"
    return make_settings(values | {"refine": method}, half_maps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ScoreInputs:
    """A map and a model made ready for `pose_score`. A pytree: pass it through `jax.jit` as an argument."""

    centre_xyz: np.ndarray  # the model's centre of mass, which rotations turn about
    _axes: np.ndarray
    _density: PackedMap
    _footprint: Footprint
    _score: Score = field(metadata={"static": True})


def prepare_score(
    map: MapSource,
    model: ModelSource | DensityMap,
    resolution: Resolution,
    *,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
    **settings: object,
) -> ScoreInputs:
    """Filter the map and sample the model once, for any number of calls of `pose_score`.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        model: A path, an accession, a `gemmi.Structure`, what `read_model` or `make_model` gives, or a map.
        resolution: The map's, in Å, or "auto" to measure it.
        chains: Use only these chains of the model, or ranges such as "A:10-200".
        min_plddt: Leave residues below this pLDDT out of the template.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. Its density is subtracted.
        half_maps: Two independent reconstructions on the map's grid, which show where it is noise.
        **settings: The options in docs/fitting.md, such as `score` and `precision`.
    """
    chosen, log = make_settings(settings, half_maps), RunLog()
    _, target, _, _, body = load_one_body(
        map, model, resolution, log, chains, min_plddt, mask, fixed, half_maps
    )
    log.catch_up()
    density = jax.device_get(target.packed(target.resolution, chosen))
    footprint = Ladder(target, body, [target.resolution], chosen).footprint(target.resolution, FINE_POINTS)
    return ScoreInputs(
        body.input_centre_xyz, body.input_axes, jax.device_put(density), footprint, chosen.scorer
    )


def pose_score(inputs: ScoreInputs, rotation_vector: Triple, shift_xyz: Triple) -> Float[Array, ""]:
    """The score that `fit` reports, as a pure function of the pose: `grad`, `vmap` and `jit` all apply.

    Args:
        inputs: What `prepare_score` returned.
        rotation_vector: A turn about the model's centre of mass, as the axis times the angle in radians.
        shift_xyz: The shift that follows, in Å.
    """
    rotation = apply_matrix(
        rotation_from_vector(jnp.asarray(rotation_vector, float)), jnp.asarray(inputs._axes)
    )
    centre_xyz = jnp.asarray(shift_xyz) + inputs.centre_xyz
    return score_pose(inputs._score, inputs._density, inputs._footprint, rotation, centre_xyz)
