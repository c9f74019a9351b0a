"""`jaxfit assemble` and `jaxfit build`: their lists of models, and what they print."""

import argparse
import os
import re
from itertools import compress
from pathlib import Path

from jaxfit.api.build import assemble, build
from jaxfit.cli.job import run_job
from jaxfit.cli.terminal import (
    TerminalMonitor,
    print_measures,
    print_table,
    print_unsupported,
    shortened,
    solution_cells,
)
from jaxfit.jobs.results import AssemblyResult, BuildResult, BuiltCopy, BuiltDomain, Result
from jaxfit.models.reading import chain_ids_in
from jaxfit.models.selection import split_selection
from jaxfit.output.build import (
    COPIES,
    DOMAINS,
    RANGE_TITLES,
    describe_likeness,
    describe_outcome,
    describe_refinement,
    describe_renamings,
    describe_stiffness,
    domain_measures,
    listed_copies,
    ranges_by_model,
)
from jaxfit.runtime import threads, workers

# Copies share their rows unless a domain differs by more than a loop that is left out, or a slight bend.
ALIKE_RESIDUE_SHARE, ALIKE_TURN_DEG = 0.1, 10.0
MOST_ROWS = 40  # about a screen
RANGES_WIDTH = 40  # characters, so that a row fits on a line


def run_assemble(args: argparse.Namespace) -> None:
    models = _models_with_copies(args, default=1)
    result = run_job(args, assemble, models, symmetry=args.symmetry, sample=args.sample)
    if result is None:
        return
    _print_symmetry(result, args.symmetry)
    rows = [
        {"model": body.model.name, "copy": body.copy}
        | (solution_cells(body.solution) if body.solution else {"verdict": "unplaced"})
        for body in result.bodies
    ]
    print_table(rows)
    reasons = {body.model.name: body.reason for body in reversed(result.bodies) if body.reason}
    for name, reason in reversed(reasons.items()):
        print(f"The best pose left for {name} was not placed: {reason}.")
    print_unsupported((body.model.name, body.solution) for body in result.bodies)
    _print_sampling(result, asked=args.sample)
    print_measures(result, args.directory)
    placed = sum(body.solution is not None for body in result.bodies)
    print(f"Placed {placed} of {len(result.bodies)} bodies. Wrote {args.directory}")


def run_build(args: argparse.Namespace) -> None:
    models = _models_with_copies(args, default="auto")
    names = "symmetry", "in_place", "keep_all", "pae", "domains", "restraints", "sequences"
    chosen = {name: getattr(args, name) for name in names}
    result = run_job(args, build, models, **chosen)
    if result is not None:
        print_build(result, args.directory, args.symmetry)


def _models_with_copies(args: argparse.Namespace, default: int | str) -> list[tuple[str, int | str]]:
    """With a warning for each MODEL:2 that could also mean chain 2."""
    models = [split_copies(word, default) for word in args.models]

    def is_ambiguous(word: str) -> bool:
        model, copies = split_copies(word, "auto")
        if copies == "auto" or args.chain:
            return False
        ids = workers.call(chain_ids_in, model, here=not os.path.lexists(model))
        return str(copies) in ids and len(ids) > 1

    for word in compress(args.models, threads.side_by_side(is_ambiguous, args.models)):
        TerminalMonitor().warn(
            f"{word} counts the copies of the whole model; for its chain {split_copies(word)[1]} alone, "
            f"write {word}:1 or {word}:auto"
        )
    return models


def split_copies(word: str, default: int | str = 1) -> tuple[str, int | str]:
    """The last part of MODEL[:CHAINS][:COPIES], if it is a number or auto, and what is before it.

    A file's own name, or an accession such as pdb:1234, may end in a colon and digits too.
    """
    match = re.fullmatch(r"(.+):(-?\d+|(?i:auto))", word, re.DOTALL)
    if not match or match[1].lower() in ("pdb", "af") or os.path.lexists(word):
        return word, default
    if match[2].startswith("-") and split_selection(match[1])[1]:  # an open range, as in a.pdb:A:-200
        return word, default
    return match[1], "auto" if match[2].isalpha() else int(match[2])


def _print_symmetry(result: Result, asked: str | None) -> None:
    """The symmetry that was used, as run.json has it; or that `auto` used none."""
    if group := result.details.get("symmetry"):
        axis, centre = (
            ", ".join(f"{value:.2f}" for value in group[key]) for key in ("axis_xyz", "centre_xyz")
        )
        screw = f", twist {group['twist_deg']:.2f}°, rise {group['rise']:.2f} Å" if group["rise"] else ""
        placing = f"axis ({axis}) through ({centre}) Å{screw}"
        print(f"{group['name']} {placing}; correlation {group['correlation']:.2f}")
    elif (asked or "").lower() == "auto":
        print("No symmetry was imposed.")


def _print_sampling(result: AssemblyResult, *, asked: bool) -> None:
    if asked and not result.details["sampling"]:
        print("Nothing was sampled, since the search left no body in doubt.")
    open_names = dict.fromkeys(
        body.model.name for body in result.bodies if body.solution and body.solution.verdict == "undetermined"
    )
    if open_names:
        data = "The map and the links do" if result.links else "The map does"
        print(f"{data} not determine {', '.join(open_names)}; assembly.cif has the best of several poses.")
    if result.alternatives:
        print(f"Other assemblies that fit nearly as well: {len(result.alternatives)}. See alternatives.csv.")


def print_build(result: BuildResult, folder: Path, asked_symmetry: str = "auto") -> None:
    if not result.details.get("in_place"):  # then no symmetry was looked for
        _print_symmetry(result, asked_symmetry)
    rows = [row for group in _alike_groups(result.copies) for row in _rows(group)]
    if rows:
        print_table(rows[:MOST_ROWS])
    if len(rows) > MOST_ROWS:
        print(f"{DOMAINS} lists the rest.")
    unbuilt: dict[tuple[str, str], list[int]] = {}
    for copy in result.copies:
        if not copy.model:
            unbuilt.setdefault((copy.name, copy.reason.rstrip(".")), []).append(copy.copy)
    for (name, reason), numbers in unbuilt.items():
        print(f"Not built: {name}, {listed_copies(numbers)}: {reason}.")
    for sentence in describe_renamings(result):
        print(sentence)
    for field, title in RANGE_TITLES.items():
        for name, by_ranges in ranges_by_model(result, field).items():
            ranges, numbers = max(by_ranges.items(), key=lambda item: len(item[1]))
            others = f"; {COPIES} has the other copies" if len(by_ranges) > 1 else ""
            print(
                f"{title}: {name}, {listed_copies(numbers)}: {shortened(ranges, 2 * RANGES_WIDTH)}{others}."
            )
    if rows:
        sentences = describe_stiffness(result), describe_refinement(result), describe_likeness(result)
        for sentence in filter(None, sentences):
            print(sentence)
    print_measures(result, folder)
    print(f"{describe_outcome(result)} Wrote {folder}")


def _alike_groups(copies: tuple[BuiltCopy, ...]) -> list[list[BuiltCopy]]:
    groups: list[list[BuiltCopy]] = []
    for copy in copies:
        if group := next((group for group in groups if _are_alike(group[0], copy)), None):
            group.append(copy)
        elif copy.model:
            groups.append([copy])
    return groups


def _are_alike(one: BuiltCopy, other: BuiltCopy) -> bool:
    def domains_match(a: BuiltDomain, b: BuiltDomain) -> bool:
        return (
            (a.verdict, a.chains) == (b.verdict, b.chains)
            and abs(a.residue_count - b.residue_count) <= ALIKE_RESIDUE_SHARE * a.residue_count
            and abs(a.turned_deg - b.turned_deg) <= ALIKE_TURN_DEG
        )

    same_parts = (one.name, one.renamed, len(one.domains)) == (other.name, other.renamed, len(other.domains))
    return same_parts and all(map(domains_match, one.domains, other.domains))


def _rows(group: list[BuiltCopy]) -> list[dict[str, object]]:
    """One for each domain. Only the first names the copies."""
    numbers = listed_copies([copy.copy for copy in group]).split(" ", 1)[1]
    return [
        {
            "model": "" if index else group[0].name,
            "copies": "" if index else numbers,
            "residues": shortened(domains[0].residues, RANGES_WIDTH),
            "verdict": domains[0].verdict,
            **domain_measures(domains),
        }
        for index, domains in enumerate(zip(*(copy.domains for copy in group), strict=True))
    ]
