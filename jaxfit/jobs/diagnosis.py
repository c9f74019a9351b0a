"""What a finished search says about its map: the voxel size, the hand and the size of the molecule."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxfit import cores, ops
from jaxfit.io.records import merge_structures
from jaxfit.jobs.fit import fit_other_hand, score_in_place
from jaxfit.jobs.judge import ABOVE_CHANCE, MOSTLY
from jaxfit.jobs.results import BuiltCopy, PoseScore, Solution
from jaxfit.keeping import kept
from jaxfit.maps.packing import PackedMap
from jaxfit.maps.residual import molecule_mass
from jaxfit.maps.target import Target
from jaxfit.maps.template import make_template
from jaxfit.models.body import Body, Poses, body_of_atoms, spread_by_weight
from jaxfit.models.reading import model_from_structure
from jaxfit.ops.arrays import pad_to
from jaxfit.ops.so3 import apply_matrix, rotation_from_vector
from jaxfit.refine.optimise import minimise, with_slopes
from jaxfit.runtime import devices, workers
from jaxfit.runtime.devices import in_single_precision, on_first_device, same_on_all_hosts
from jaxfit.runtime.monitor import Monitor
from jaxfit.settings import Settings, default_score

MOST_POINTS = 2**16  # with a quarter of them, the draw alone moved a result by five standard errors
STEPS = 30
DAMPING = 0.7  # finite differences flatten ∇S, which makes a whole step too long
LARGEST_STEP = 0.25  # resolution lengths that a point may move at once; beyond it the slopes mean nothing


class VoxelSize(NamedTuple):
    value: float  # Å
    error: float  # one standard error, in Å, were the misfit all noise


def refine_voxel_size(target: Target, body: Body, pose: Poses) -> VoxelSize:
    """Refine the pose together with a scale of the body, by Gauss–Newton steps along the gradient.

    If the map T matches the template S after a small turn ω, shift t and growth g, then at each point p

        T ≈ a (S − ω·(p × ∇S) − t·∇S − g p·∇S) + b ∇²S + c,

    which is linear in a, aω, at and ag. The term in b takes up a difference in blur, which would otherwise
    pass for growth. A body that has to grow by some factor shows voxels that are too large by that factor.
    """
    settings, (points_xyz, design, solver, repeats) = _settings(target), _linearised(target, body)
    points = pad_to(points_xyz, MOST_POINTS, axis=1), pad_to(solver, MOST_POINTS, axis=1)
    sizes = body.gyration_radius, LARGEST_STEP * target.resolution
    with jax.enable_x64(False):
        density = on_first_device(target.packed(target.resolution, settings))
        arrays = in_single_precision((*points, pose.rotations[0], pose.centres_xyz[0], *sizes))
        growth, values = same_on_all_hosts(devices.jitted(_best_growth)(density, *arrays))
    values = values[: design.shape[1]]
    coefficients = solver @ values
    noise = np.std(values - coefficients @ design) * np.sqrt(repeats)
    refined = target.given.voxel_size / np.exp(float(growth))
    return VoxelSize(
        float(refined), float(refined * noise * np.linalg.norm(solver[7]) / abs(coefficients[0]))
    )


def begin_voxel_check(target: Target, body: Body) -> None:
    """Let another core do what `refine_voxel_size` needs no pose for."""
    cores.begin(partial(_linearised, target, body))


def _settings(target: Target) -> Settings:
    return Settings(score=default_score(target.half_maps))


class _Linearised(NamedTuple):
    points_xyz: np.ndarray  # (3, points)
    design: np.ndarray  # (10, points): what a, aω, at, ag, b and c multiply
    solver: np.ndarray  # (10, points): its pseudo-inverse
    repeats: float  # points for each that is independent of the others


def _linearised(target: Target, body: Body) -> _Linearised:
    where = target.resolution, target.refinement_voxel(target.resolution), _settings(target)
    return kept(body, ("linearised", *where), partial(workers.call, _linearise, body, *where))


def _linearise(body: Body, resolution: float, voxel_size: float, settings: Settings) -> _Linearised:
    template = make_template(body, resolution, voxel_size, settings)
    values_zyx, inside = template.density.values_zyx, np.flatnonzero(template.mask_zyx > 0)
    drawn = spread_by_weight(template.mask_zyx.ravel()[inside], MOST_POINTS)
    voxels = inside[drawn[np.diff(drawn, prepend=-1) > 0]]
    points_xyz, slopes_xyz = template.points_and_slopes(voxels)
    motions = *np.cross(points_xyz, slopes_xyz, axis=0), *slopes_xyz, (points_xyz * slopes_xyz).sum(0)
    nuisances = ops.laplacian(values_zyx, xp=np).ravel()[voxels], np.ones(len(voxels))
    design = np.vstack([values_zyx.ravel()[voxels], -np.array(motions), *nuisances])
    lengths = np.linalg.norm(design, axis=1, keepdims=True) + np.finfo(np.float32).tiny
    solver = np.linalg.pinv(np.inner(unit := design / lengths, unit), hermitian=True) @ unit / lengths
    # Points closer than half the resolution are not independent.
    repeats = max(len(voxels) / template.mask_zyx.sum() * (resolution / 2 / voxel_size) ** 3, 1)
    return _Linearised(points_xyz.astype(np.float32), design, solver, repeats)


def _best_growth(
    density: PackedMap,
    points_xyz: Array,
    solver: Array,
    rotation: Array,
    centre_xyz: Array,
    radius: Array,
    largest_step: Array,
) -> tuple[Array, Array]:
    """The logarithm of the body's best scale, and the map at its points (3, n) there.

    The parameters are ω, t and g, each scaled to how far it moves a point at the radius of gyration.
    """
    import optax  # slow to import, and needed only for tracing

    levers = jnp.array([radius, radius, radius, 1, 1, 1, radius])

    def values_at(motion: Array) -> Array:
        turn_xyz, shift_xyz, growth = jnp.split(motion / levers, [3, 6])
        own_xyz = (
            jnp.exp(growth) * apply_matrix(rotation_from_vector(turn_xyz), points_xyz) + shift_xyz[:, None]
        )
        return density.at(apply_matrix(rotation, own_xyz) + centre_xyz[:, None])

    def remaining(motion: Array) -> Array:
        """Half the square of the motion that is still needed. Its slope is taken to be minus that."""
        coefficients = jnp.matmul(solver, values_at(jax.lax.stop_gradient(motion)), precision="highest")
        needed = levers * coefficients[1:8] / coefficients[0]
        return with_slopes(jnp.sum(needed**2) / 2, motion, -needed, axis=None)

    optimiser = optax.chain(optax.clip_by_global_norm(largest_step), optax.sgd(DAMPING))
    best, _ = minimise([remaining], jnp.zeros_like(levers), optimiser=optimiser, steps=STEPS)
    return best[6] / radius, values_at(best)


FAR_BETTER = 1.3  # times the significance; so that chance alone does not prefer a hand
VOXEL_TOLERANCE, STANDARD_ERRORS = 0.01, 4.0  # a voxel size must be off by both to be worth a warning
DOMAIN_ERROR = 0.012  # by which the size of a domain differs between predictions and states, on average
OVERWEIGHT = 1.8  # a body's mass over the molecule's, which is good to about a third


class Diagnosis(NamedTuple):
    details: dict[str, Any]  # for run.json
    warnings: tuple[str, ...] = ()
    voxel_size: float | None = None  # Å, if it was refined


class Placed(NamedTuple):
    """A model that the map has shown to be in place."""

    name: str
    body: Body
    move: Solution | PoseScore


def check_voxel_size(target: Target, models: Sequence[Placed]) -> Diagnosis:
    """The models' own best voxel sizes are averaged, each by its precision."""
    sizes = _voxel_sizes(
        target, [(body, body.pose_of(move.rotation, move.translation_xyz)) for _, body, move in models]
    )
    return _judge_voxel_sizes(target, [model.name for model in models], sizes)


def check_domains(target: Target, domains: Sequence[tuple[str, Body]]) -> Diagnosis:
    """`check_voxel_size` for named domains as they lie. They come from another shape, so they say less."""
    sizes = _voxel_sizes(target, [(body, body.input_pose()) for _, body in domains])
    sizes = [size._replace(error=np.hypot(size.error, DOMAIN_ERROR * size.value)) for size in sizes]
    diagnosis = _judge_voxel_sizes(target, list(dict.fromkeys(name for name, _ in domains)), sizes)
    return diagnosis if diagnosis.warnings else diagnosis._replace(voxel_size=None)  # too rough to report


def check_starts(target: Target, copies: Sequence[BuiltCopy], of_domains: Diagnosis) -> Diagnosis:
    """The warning that `score` gives for a build's start.cif, if `check_domains` was too rough to give one.

    The bent model cannot tell, since it has taken on the map's scale. A hinge that has opened makes the
    whole look stretched but not its domains, so theirs must be nearer to the whole's value than to the map's.
    """
    header, by_domains = target.given.voxel_size, of_domains.details["refined_voxel_size"]["value"]
    starts = [copy.start for copy in copies if copy.start]
    if not starts or abs(by_domains - header) < VOXEL_TOLERANCE * header / 2:  # then it cannot be
        return of_domains
    names = ", ".join(dict.fromkeys(copy.name for copy in copies if copy.start))
    merged, _ = merge_structures([start.structure.clone() for start in starts])
    whole = check_pose(target, names, body_of_atoms(model_from_structure(merged)))
    agree = whole.voxel_size and abs(by_domains - whole.voxel_size) < abs(by_domains - header)
    return whole if whole.warnings and agree else of_domains


def _voxel_sizes(target: Target, posed: Sequence[tuple[Body, Poses]]) -> list[VoxelSize]:
    for body, _ in posed:
        begin_voxel_check(target, body)
    return [refine_voxel_size(target, body, pose) for body, pose in posed]


def _judge_voxel_sizes(target: Target, names: Sequence[str], sizes: Sequence[VoxelSize]) -> Diagnosis:
    values, errors = np.transpose(sizes)
    weights, header = 1 / errors**2, target.given.voxel_size
    refined = VoxelSize(float(np.average(values, weights=weights)), float(weights.sum() ** -0.5))
    details = {"refined_voxel_size": refined._asdict()}
    if abs(refined.value - header) <= max(VOXEL_TOLERANCE * header, STANDARD_ERRORS * refined.error):
        return Diagnosis(details, (), refined.value)
    warning = (
        f"{target.given.name} fits {', '.join(names)} best with a voxel size of "
        f"{refined.value:.4g} Å, not {header:.4g} Å ({refined.value / header - 1:+.1%}); unless a model is "
        f"stretched, add --voxel-size {refined.value:.4g}"
    )
    return Diagnosis(details, (warning,), refined.value)


def check_pose(target: Target, name: str, body: Body) -> Diagnosis:
    """`check_voxel_size` for a body as it lies, if that leads to a fit that the map supports.

    A wrong voxel size also shifts the molecule, so the body is first drawn to the nearest maximum.
    """
    nearest = score_in_place(target, target, body, Settings())
    return check_voxel_size(target, [Placed(name, body, nearest)]) if is_in_place(nearest) else Diagnosis({})


def is_in_place(pose: PoseScore) -> bool:
    """As near to `confident` as can be told without a search."""
    return pose.significance >= ABOVE_CHANCE and pose.supported >= MOSTLY


def explain_failure(
    target: Target, bodies: dict[str, Body], to_beat: float, monitor: Monitor, *, hand_is_open: bool
) -> Diagnosis:
    """When none of the named bodies is confident. `to_beat` is the highest significance that they reached."""
    with monitor.stage("diagnose"):
        if target.looks_like_noise:
            warning = f"{target.given.name} cannot be told from noise; check that it is the right file"
            return Diagnosis({}, (warning,))
        hand = check_hand(target, bodies, to_beat, monitor) if hand_is_open else Diagnosis({})
        return hand._replace(warnings=hand.warnings or _check_size(target, bodies, to_beat))


def check_hand(target: Target, bodies: dict[str, Body], to_beat: float, monitor: Monitor) -> Diagnosis:
    """Fit the named bodies into the mirror image by quick searches, until one does far better there."""
    mirrored, tried = target.mirrored(), []
    settings = replace(_settings(target), solutions=1)
    for name, body in bodies.items():
        found = fit_other_hand(mirrored, body, settings, monitor)
        verdict, significance = found.evidence.verdicts()[0], float(found.evidence.significances[0])
        far_better = bool(verdict != "unreliable" and significance > FAR_BETTER * to_beat)
        tried.append({"model": name, "score": found.best_score, "verdict": verdict, "far_better": far_better})
        if far_better:
            warning = (
                f"the other hand fits far better: {name} is {verdict} in the mirror image of "
                f"{target.given.name}; jaxfit fit --hand both writes that map and its fits"
            )
            return Diagnosis({"other_hand": tried}, (warning,))
    return Diagnosis({"other_hand": tried})


def _check_size(target: Target, bodies: dict[str, Body], significance: float) -> tuple[str, ...]:
    """A map may have lost its voxel size if that is exactly 1, or its molecule too small for any model."""
    if significance < ABOVE_CHANCE and target.given.voxel_size == 1:
        return (
            f"nothing fits, and the voxel size of 1 Å in {target.given.name} is what programs write when "
            "they do not know it; if it is wrong, add --voxel-size",
        )
    if target.mask is not None:  # it may hold only a part of the molecule
        return ()
    name = min(bodies, key=lambda name: bodies[name].masses.sum())
    mass, held = bodies[name].masses.sum(), molecule_mass(target)
    if mass < OVERWEIGHT * held:
        return ()
    return (
        f"{name} ({mass / 1000:.0f} kDa) is far heavier than the molecule in {target.given.name} "
        f"(about {held / 1000:.0f} kDa); select chains with --chain, or check the voxel size of "
        f"{target.given.voxel_size:.4g} Å (--voxel-size)",
    )
