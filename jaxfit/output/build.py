"""A build as models and tables, and in words for the terminal and the report."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from jaxfit import cores
from jaxfit.io.streams import one_line
from jaxfit.io.writing import write_csv
from jaxfit.jobs.results import BuildResult, BuiltCopy, BuiltDomain
from jaxfit.models.model import AtomicModel, assembly_text
from jaxfit.output.columns import merged_chains, number_cell, own_chains
from jaxfit.output.validation import ABSENT
from jaxfit.runtime import workers

MODEL, START, COPIES, DOMAINS = BUILD_FILES = "model.cif", "start.cif", "copies.csv", "domains.csv"
COPY_COLUMNS = [
    *("model", "copy", "chains", "input_chains", "verdict"),
    *("left_out", "unsupported", "reason", "rebuilt", "sequence", "renamed"),
]
LEFT_OUT = "Left out, since no fit to the density was found"
RANGE_TITLES = {"rebuilt": "Rebuilt from the map", "left_out": LEFT_OUT}  # by the field of a `BuiltCopy`
DOMAIN_COLUMNS = [
    *("model", "copy", "chains", "residues", "count", "verdict", "supported", "turned_deg", "rmsd_moved"),
    *("x", "y", "z"),
]


def write_build_tables(result: BuildResult, folder: Path) -> None:
    copies, domains = [], []
    for copy, renamed in zip(result.copies, _renamed_chains(result), strict=True):
        named = {"model": copy.name, "copy": copy.copy}
        cells = [" ".join(renamed), " ".join(renamed.values()), copy_verdict(copy)]
        cells += [copy.left_out, copy.unsupported, copy.reason, copy.rebuilt, copy.sequence]
        cells += [" ".join(f"{chain}={name}" for chain, name in copy.renamed.items())]
        copies.append(named | dict(zip(COPY_COLUMNS[2:], cells, strict=True)))
        domains += [named | _domain_cells(domain, renamed) for domain in copy.domains]
    write_csv(folder / COPIES, copies, COPY_COLUMNS)
    write_csv(folder / DOMAINS, domains, DOMAIN_COLUMNS)


def begin_model_texts(result: BuildResult) -> dict[str, Callable[[], str]]:
    """By file name, for the models that a viewer should open. Other cores make them meanwhile."""

    def text_of(models: list[AtomicModel]) -> str:
        return workers.call(assembly_text, [(model, np.eye(3), np.zeros(3)) for model in models])[0]

    # The fixed model comes first, so that it keeps its chain ids; and in both files, so that they match.
    fixed = [result.fixed] if result.fixed else []
    files = {MODEL: fixed + [copy.model for copy in result.copies if copy.model]}
    if starts := [copy.start for copy in result.copies if copy.start]:
        files[START] = fixed + starts
    return {name: cores.begin(partial(text_of, models)) for name, models in files.items() if models}


def _renamed_chains(result: BuildResult) -> list[dict[str, str]]:
    """For each copy, its chain ids in model.cif, each with the input's id. A blank one is `_`."""
    models = [copy.model for copy in result.copies]
    merged = merged_chains([result.fixed, *models])[1:]
    return [dict(zip(new, own_chains(model), strict=True)) for model, new in zip(models, merged, strict=True)]


def copy_verdict(copy: BuiltCopy) -> str:
    """That of its least certain domain."""
    if not copy.model:
        return "unbuilt"
    verdicts = {domain.verdict for domain in copy.domains}
    return next((name for name in ("unreliable", "ambiguous", "confident") if name in verdicts), "")


def _domain_cells(domain: BuiltDomain, renamed: dict[str, str]) -> dict[str, object]:
    cells = [
        " ".join(new for new, old in renamed.items() if old in domain.chains),
        domain.residues,
        domain.residue_count,
        domain.verdict,
        number_cell(domain.supported, 3),
        number_cell(domain.turned_deg, 1),
        number_cell(domain.rmsd_moved, 2),
        *(number_cell(value, 3) for value in domain.position_xyz),
    ]
    return dict(zip(DOMAIN_COLUMNS[2:], cells, strict=True))


def describe_outcome(result: BuildResult) -> str:
    built = [copy for copy in result.copies if copy.model]
    if not built:
        return "Nothing was built."
    verdicts = Counter(domain.verdict for copy in built for domain in copy.domains)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    copies = f"{len(built)} of {len(result.copies)} {'copy' if len(result.copies) == 1 else 'copies'}"
    return f"Built {copies}. Domains: {tally}."


def describe_renamings(result: BuildResult) -> list[str]:
    found: dict[tuple[str, str, str], list[int]] = {}
    for copy in result.copies:
        for chain, sequence in copy.renamed.items():
            found.setdefault((copy.name, chain, sequence), []).append(copy.copy)
    return [
        f"Chain {chain} of {name}, {listed_copies(numbers)}, took the sequence {one_line(sequence)}."
        for (name, chain, sequence), numbers in found.items()
    ]


def describe_stiffness(result: BuildResult) -> str:
    """Empty if nothing was bent."""
    stiffness = result.details.get("stiffness")
    if stiffness is None:
        return ""
    for trial in result.details.get("cross_validation") or ():
        if trial["stiffness"] == stiffness:
            return (
                f"Stiffness {stiffness:.3g}, chosen by cross-validation: the mean FSC is "
                f"{trial['work_fsc']:.3f} in the fitted shells and {trial['free_fsc']:.3f} in those held out."
            )
    return f"Stiffness {stiffness:.3g}."


def describe_refinement(result: BuildResult) -> str:
    """Empty if no atoms were refined."""
    weight = result.details.get("map_weight")
    if weight is None:
        return ""
    trial = next(trial for trial in result.details["weight_trials"] if trial["weight"] == weight)
    fitted, free = (
        ("with the fitted half map", "with the other")
        if result.details.get("half_maps")
        else ("in the fitted shells", "in those held out")
    )
    sentence = (
        f"Atoms and B factors were refined with a weight of {weight:g} on the map: "
        f"the mean FSC is {trial['work_fsc']:.3f} {fitted} and {trial['free_fsc']:.3f} {free}."
    )
    if unknown := result.details["without_restraints"]:
        sentence += (
            f" No restraints name all atoms of {', '.join(unknown)}, so the input's geometry was kept."
        )
    return sentence


def describe_likeness(result: BuildResult) -> str:
    """Empty if the map has no symmetry."""
    if not result.details.get("symmetry"):
        return ""
    kept = result.details.get("symmetry_kept")
    return "Symmetric copies were kept alike." if kept else "Each copy was refined on its own."


def domain_measures(domains: Sequence[BuiltDomain]) -> dict[str, str]:
    """The cells of a table's row, for one domain or as the range over its copies."""

    def spread(values: list[float], digits: int, unit: str) -> str:
        if not (known := [value for value in values if math.isfinite(value)]):
            return ABSENT
        return "-".join(dict.fromkeys(f"{end:.{digits}f}" for end in (min(known), max(known)))) + unit

    return {
        "supported": spread([100 * domain.supported for domain in domains], 0, "%"),
        "turned": spread([domain.turned_deg for domain in domains], 0, "°"),
        "moved": spread([domain.rmsd_moved for domain in domains], 1, " Å"),
    }


def ranges_by_model(result: BuildResult, field: str) -> dict[str, dict[str, list[int]]]:
    """For each input, the ranges in one field of its copies, each with the copies that have just those."""
    found: dict[str, dict[str, list[int]]] = {}
    for copy in result.copies:
        if ranges := getattr(copy, field):
            found.setdefault(copy.name, {}).setdefault(ranges, []).append(copy.copy)
    return found


def listed_copies(numbers: list[int]) -> str:
    """As "copy 2" or "copies 1-7, 9"."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    runs = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"{'copy' if len(numbers) == 1 else 'copies'} {runs}"
