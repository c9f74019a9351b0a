"""`jaxfit.assemble` and `jaxfit.build`, which differ in whether the molecules may bend."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jaxfit.api.calls import RunLog, checked_seed, make_settings
from jaxfit.api.inputs import LinkSource, LocatedLinks, MapSource, load_links, require_inside
from jaxfit.api.listing import ModelSource
from jaxfit.api.molecules import (
    ModelEntry,
    PaeSource,
    PerModel,
    load_molecules,
    load_rigid_molecules,
    with_copies,
)
from jaxfit.api.targets import Resolution, load_target_and, subtract_fixed
from jaxfit.chemistry.monomers import DictionarySource, read_dictionary
from jaxfit.cores import one_blas_thread
from jaxfit.errors import InputError
from jaxfit.io.fasta import SequenceSource, file_of
from jaxfit.jobs.assemble import assemble_molecules
from jaxfit.jobs.atoms import without_plddt
from jaxfit.jobs.build import build_molecules
from jaxfit.jobs.diagnosis import Diagnosis
from jaxfit.jobs.job import Job
from jaxfit.jobs.links import carrier_in_place, rigid_carrier
from jaxfit.jobs.results import AssemblyResult, BuildResult, Run
from jaxfit.jobs.sampling import Sampling
from jaxfit.jobs.sequences import judged_bodies, judged_copies, sequence_warnings
from jaxfit.jobs.validate import validate_assembly, validate_models
from jaxfit.maps.target import Target
from jaxfit.models.links import Carrier
from jaxfit.models.molecule import Molecule
from jaxfit.models.placement import as_given
from jaxfit.runtime import threads
from jaxfit.runtime.monitor import Monitor
from jaxfit.sequences.alignment import read_proteins
from jaxfit.settings import Settings
from jaxfit.symmetry import Symmetry, check_symmetry_name
from jaxfit.symmetry.find import usable_symmetry

NOT_FOR_ASSEMBLE = ("hand", "solutions")
NOT_FOR_BUILD = (*NOT_FOR_ASSEMBLE, "refine", "precision")  # bending needs the defaults of these


@one_blas_thread()
def assemble(
    map: MapSource,
    models: Sequence[ModelEntry],
    resolution: Resolution,
    *,
    symmetry: str | None = None,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
    crosslinks: LinkSource | None = None,
    sample: bool = False,
    seed: int = 0,
    _monitor: Monitor | None = None,
    **settings: object,
) -> AssemblyResult:
    """Place all copies of several models in a map, without clashes.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        models: A list in which each entry is a model as `fit` takes it, a folder or archive of models, or
            (one of those, copies). With "auto" for the copies, as many are placed as the map shows.
            Of a predictor's job, the best-ranked sample is used.
        resolution: The map's, in Å, or "auto" to measure it.
        symmetry: A point group such as "C7" or "D2", "helical", "helical:TWIST,RISE" or "auto".
            Its axes are found in the map.
        chains: Use only these chains, or ranges such as "A:10-200", of every model.
        min_plddt: Leave residues below this pLDDT out of the template.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. Its density is subtracted.
        half_maps: Two independent reconstructions on the map's grid, which show where it is noise.
        crosslinks: A table of cross-links, as docs/crosslinks.md describes it. If the search leaves bodies
            unplaced, whole assemblies are then sampled against the map and the links.
        sample: Sample whole assemblies also without links, or with every body placed.
        seed: Of the sampling.
        **settings: The options in docs/fitting.md, but for `hand` and `solutions`.
    """
    chosen = make_settings(settings, half_maps, but=NOT_FOR_ASSEMBLE)
    entries, seed = with_copies(models, 1, "assemble"), _checked_options(symmetry, seed)
    log = RunLog(_monitor, map, models, mask, fixed, half_maps, crosslinks)
    read = partial(load_rigid_molecules, entries, chains, min_plddt)
    whole, molecules = load_target_and(read, map, resolution, log, mask, half_maps)
    job, links = _make_job(molecules, whole, fixed, crosslinks, symmetry, chosen, seed, log)

    assembly = assemble_molecules(job, sample=sample)
    rows = [(model, body) for model, molecule in enumerate(molecules) for body in assembly.bodies[molecule]]
    bodies = tuple(body for _, body in rows)
    with log.monitor.stage("validate"):
        validation = validate_assembly(whole, bodies, job.fixed, voxel_size=assembly.diagnosis.voxel_size)
    if validation:
        bodies = judged_bodies(bodies, validation, first=int(job.fixed is not None))
        log.hold(sequence_warnings(validation.sequences))
    carriers = [
        rigid_carrier(model, row, body.solution) for row, (model, body) in enumerate(rows) if body.solution
    ]
    if sample:
        log.details["sampling"] = None  # unless some was done
    run = _finish(job, links, carriers, assembly.diagnosis, assembly.sampling, log)
    return AssemblyResult(
        bodies=bodies, fixed=job.fixed, validation=validation, alternatives=assembly.alternatives, **vars(run)
    )


@one_blas_thread()
def build(
    map: MapSource,
    models: Sequence[ModelEntry],
    resolution: Resolution,
    *,
    symmetry: str | None = "auto",
    in_place: bool = False,
    keep_all: bool = False,
    pae: PerModel[PaeSource] = None,
    domains: PerModel[str] = None,
    chains: Sequence[str] | None = None,
    min_plddt: float | None = None,
    mask: MapSource | None = None,
    fixed: ModelSource | None = None,
    half_maps: Sequence[MapSource] | None = None,
    crosslinks: LinkSource | None = None,
    restraints: DictionarySource = None,
    sequences: SequenceSource | None = None,
    seed: int = 0,
    _monitor: Monitor | None = None,
    **settings: object,
) -> BuildResult:
    """Place predicted or differently shaped chains in a map, and refine them into one model of it.

    Args:
        map: A path, an accession such as "EMD-1080", or a `DensityMap`.
        models: A list in which each entry is a model as `fit` takes it, a folder or archive of models, or
            (one of those, copies). Without copies the map decides how many there are, which may be none.
            Of a predictor's job, the best-ranked sample is used.
        resolution: The map's, in Å, or "auto" to measure it.
        symmetry: As in `assemble`. None or "C1" builds every copy by itself.
        in_place: The models are docked already, so nothing is searched, and symmetry adds no copies.
        keep_all: Also write what the map does not bear out, such as loose residues.
        pae: A prediction's aligned errors, as a path or a matrix; for several models a list, or a dict by
            their names. By default a file beside the model is used, if there is one.
        domains: The domains to use instead of those found, as "A:1-135,A:410-525/A:136-409"; for several
            models a list or a dict.
        chains: Use only these chains, or ranges such as "A:10-200", of every model.
        min_plddt: The residues of a prediction are loose below this; by default 70, and 0 for none.
        mask: A map outside of which the density is ignored.
        fixed: A model that is in place already. Its density is subtracted, and it does not move.
        half_maps: Two independent reconstructions on the map's grid, which show where it is noise, and
            choose the map's weight in the refinement of atoms.
        crosslinks: A table of cross-links, as docs/crosslinks.md describes it. They act on the bending, and
            chains that the searches do not find are sampled against the map and the links.
        restraints: CIF files with the ideal geometry of ligands. Others are looked up in the folder that
            CLIBD_MON names, and failing that they keep the geometry that they have.
        sequences: A FASTA file, or a dict of letters by name. They are ranked for each chain, and a chain
            whose own sequence disagrees with the map takes the best.
        seed: Of the sampling.
        **settings: The options of the search in docs/fitting.md, but for `hand`, `solutions`, `refine`
            and `precision`.
    """
    chosen, seed = make_settings(settings, half_maps, but=NOT_FOR_BUILD), _checked_options(symmetry, seed)
    log = RunLog(
        _monitor, map, models, mask, fixed, half_maps, crosslinks, pae, restraints, file_of(sequences)
    )
    proteins = None if sequences is None else read_proteins(sequences)
    dictionary = read_dictionary(restraints)
    read = partial(load_molecules, models, chains=chains, min_plddt=min_plddt, pae=pae, domains=domains)
    whole, molecules = load_target_and(read, map, resolution, log, mask, half_maps)
    job, links = _make_job(
        molecules, whole, fixed, crosslinks, symmetry, chosen, seed, log, in_place=in_place
    )

    built, diagnose = build_molecules(job, dictionary, proteins, in_place=in_place, keep_all=keep_all)
    rows = [(model, copy) for model, molecule in enumerate(molecules) for copy in built.copies[molecule]]
    copies, validation = tuple(copy for _, copy in rows), None
    neighbour = job.fixed
    with threads.beside(diagnose) as diagnosed:
        if written := [copy.model for copy in copies if copy.model]:
            with log.monitor.stage("validate"):
                neighbour = neighbour and without_plddt(neighbour, written)
                together = [neighbour, *written] if neighbour else written
                validation = validate_models(
                    whole, together, dictionary=dictionary, proteins=proteins, refined=len(written)
                )
        diagnosis = diagnosed()
    if validation:
        validation = replace(validation, voxel_size=diagnosis.voxel_size or validation.voxel_size)
        copies = judged_copies(copies, validation, first=int(neighbour is not None))
        log.hold(sequence_warnings(validation.sequences, proteins))
    carriers = [
        carrier_in_place(model, row, copy.model, but=copy.renamed)
        for row, (model, copy) in enumerate(rows)
        if copy.model
    ]
    log.details |= built.details | {"inputs": [_describe(molecule) for molecule in molecules]}
    run = _finish(job, links, carriers, diagnosis, built.sampling, log)
    return BuildResult(copies=copies, fixed=neighbour, validation=validation, **vars(run))


def _checked_options(symmetry: str | None, seed: int) -> int:
    if symmetry is not None:
        check_symmetry_name(symmetry)
    return checked_seed(seed)


def _make_job(
    molecules: Sequence[Molecule],
    whole: Target,
    fixed: ModelSource | None,
    crosslinks: LinkSource | None,
    symmetry: str | None,
    settings: Settings,
    seed: int,
    log: RunLog,
    *,
    in_place: bool = False,
) -> tuple[Job, LocatedLinks | None]:
    """Take out the fixed model, check that the molecules fit, and read the links."""
    target, fixed = subtract_fixed(whole, fixed, log)
    monitor, models = log.monitor, [molecule.model for molecule in molecules]
    with monitor.stage("read"):
        for notes in threads.side_by_side(partial(_checked, whole=whole, in_place=in_place), molecules):
            log.hold(notes)
        table = None if crosslinks is None else load_links(crosslinks, models, fixed, log)
    log.catch_up()
    links = table.links if table else ()
    monitor.add_inputs(links, *(x for m in molecules for x in (m.model, m.copies, m.loose, m.pae)))
    # No mates would be placed if each molecule is wanted once.
    is_needless = str(symmetry).lower() == "auto" and all(molecule.copies == 1 for molecule in molecules)

    def find_symmetry() -> Symmetry | None:
        with monitor.stage("symmetry"):
            group, notes = usable_symmetry(whole, None if in_place or is_needless else symmetry)
        log.warn(notes)
        return group

    log.details["predictions"] = [molecule.origin for molecule in molecules if molecule.origin]
    return Job(molecules, whole, target, fixed, find_symmetry, links, settings, seed, monitor), table


def _finish(
    job: Job,
    links: LocatedLinks | None,
    carriers: Sequence[Carrier],
    diagnosis: Diagnosis,
    sampling: Sampling | None,
    log: RunLog,
) -> Run:
    """The fields that both results have. The links are measured in the carriers."""
    log.details["symmetry"] = job.symmetry and job.symmetry.describe()
    if sampling or links:
        log.details["sampling"] = sampling and sampling.details
    log.hold(sampling.warnings if sampling else ())
    log.add(diagnosis)
    return log.finish(job.whole, job.settings, links.measure(carriers, log) if links else ())


def _checked(molecule: Molecule, whole: Target, *, in_place: bool) -> tuple[str, ...]:
    """The warnings about a model, unless it must be refused."""
    model, given = molecule.model, as_given(molecule)
    if not in_place:
        # The map may hold only one domain of a long chain.
        smallest = min(molecule.tree.leaves, key=lambda leaf: len(leaf.residues))
        whole.room.require(given.body(smallest.residues), model.name)
        return model.warnings
    if (molecule.copies or 1) > 1:
        raise InputError(
            f"{model.name} can be in place only once; leave out its number of copies, or --in-place"
        )
    return model.warnings + require_inside(model, whole.density)


def _describe(molecule: Molecule) -> dict[str, str]:
    return {
        "name": molecule.name,
        "confidence": molecule.confidence,
        "loose": molecule.labels.ranges(molecule.loose),
        "domains_from": "user" if molecule.domains else "contacts" if molecule.pae is None else "PAE",
    }
