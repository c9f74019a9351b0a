"""The commands `fit`, `screen`, `score`, `inspect`, `simulate` and `rmsd`.

They call the public functions as `jaxfit.NAME`, which imports only the one that is used.
"""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING

import jax

import jaxfit
from jaxfit.api.inputs import load_model
from jaxfit.cli.job import check_output_file, describe_map, open_companions, open_map, run_job
from jaxfit.cli.options import settings_from
from jaxfit.cli.terminal import (
    TerminalMonitor,
    print_measures,
    print_ranges,
    print_sequences,
    print_table,
    print_unsupported,
    solution_cells,
)
from jaxfit.errors import InputError
from jaxfit.io.maps import read_map, write_map
from jaxfit.io.mrc import on_lattice
from jaxfit.io.streams import listed
from jaxfit.jobs.judge import ABOVE_CHANCE
from jaxfit.jobs.results import PoseScore, Ranked, ScreenResult
from jaxfit.maps.grids import describe_grid
from jaxfit.models.model import AtomicModel, write_model
from jaxfit.settings import default_score

if TYPE_CHECKING:
    from jaxfit.api.maps import Inspection

SHOWN_ROWS, SHOWN_NAMES = 20, 8  # of a table, and of a screen's answer
INSPECTION_FORMAT_VERSION = 1


def run_fit(args: argparse.Namespace) -> None:
    result = run_job(args, jaxfit.fit, args.model)
    if result is None:
        return
    search = result.details["search"]
    print(
        f"Searched {search['rotations']:,} rotations at {search['positions']:,} positions "
        f"({search['angle']:.1f}°, {search['voxel']:.2f} Å) with the {search['engine']} engine."
    )
    shown = enumerate(result.solutions[:SHOWN_ROWS], 1)
    print_table([{"rank": rank, **solution_cells(solution)} for rank, solution in shown])
    print_unsupported((result.model.name, solution) for solution in result.solutions)
    print_measures(result, args.directory)
    if args.hand == "both":
        scores = result.details["best_score_by_hand"]
        remark = ": the fits lie in map_flipped.mrc" if result.hand == "mirrored" else ""
        outcome = "scores higher, but neither fits" if result.solutions[0].verdict == "unreliable" else "wins"
        print(
            f"The {result.hand} hand {outcome} "
            f"(given {scores['given']:.3f}, mirrored {scores['mirrored']:.3f}){remark}."
        )
    if len(result.solutions) < args.solutions:
        print(f"Only {len(result.solutions)} distinct fits were found.")
    print(f"Wrote {args.directory}")


def run_screen(args: argparse.Namespace) -> None:
    result = run_job(
        args, jaxfit.screen, args.models, domains=args.domains, first_pass=not args.no_first_pass
    )
    if result is None:
        return
    print_table([_ranking_cells(rank, entry) for rank, entry in enumerate(result.ranking[:SHOWN_ROWS], 1)])
    print_unsupported((entry.name, entry.solution) for entry in result.ranking[:1])
    _print_answer(result)
    skipped = f" and skipped {len(result.skipped)} (see skipped.csv)" if result.skipped else ""
    things = "models and domains" if result.details["domains"] else "models"
    print(f"Ranked {len(result.ranking)} {things}{skipped}. Wrote {args.directory}")


def _ranking_cells(rank: int, entry: Ranked) -> dict[str, object]:
    unjudged = {} if entry.fully_fitted else {"z-score": "", "supported": "", "verdict": "first pass"}
    asked = {"q-value": f"{entry.q_value:.1g}", "sequence": entry.solution.sequence}
    asked["nats"] = "" if math.isnan(entry.nats) else f"{entry.nats:.0f}"
    cells = {"rank": rank, "model": entry.name, "merit": f"{entry.merit:.1f}"}
    return {**cells, **solution_cells(entry.solution), **unjudged, **asked}


def _print_answer(result: ScreenResult) -> None:
    first, *others = [listed(site, SHOWN_NAMES, " or ") for site in result.sites] or [""]
    print(f"Answer: {result.answer}: {first}".removesuffix(": "))
    print(result.explanation)
    if others:
        print(f"Elsewhere in the map: {listed(others, SHOWN_NAMES, '; ')}")


def run_score(args: argparse.Namespace) -> None:
    if args.output:
        if not (args.move and args.output.suffix.lower() in (".pdb", ".cif")):
            raise InputError("--output takes a .pdb or .cif file for the refined model, and needs --refine")
        check_output_file(args)
    if args.directory is None:
        if args.restraints:
            raise InputError("--restraints serves the validation, which needs -d DIR")
        _score_only(args)
    elif result := run_job(
        args,
        jaxfit.validate,
        args.model,
        refine=args.move,
        restraints=args.restraints,
        sequences=args.sequences,
    ):
        _finish_pose(args, result.model, result.pose)
        print_measures(result, args.directory)
        print(f"Wrote {args.directory}")


def _score_only(args: argparse.Namespace) -> None:
    monitor = TerminalMonitor()
    density, model = open_map(args, monitor), load_model(args.model, args.chain, args.min_plddt)
    options = {
        "refine": args.move,
        "fixed": args.fixed,
        "sequences": args.sequences,
        **open_companions(args, density),
        **settings_from(args),
    }
    found = jaxfit.score(density, model, args.resolution, **options, _monitor=monitor)
    if args.resolution == "auto":
        print(f"Resolution {found.resolution:g} Å.")
    print_sequences(found.sequences, found.resolution)
    _finish_pose(args, model, found)


def _finish_pose(args: argparse.Namespace, model: AtomicModel, found: PoseScore) -> None:
    """Print the score, and write the refined model if a file is named for it."""
    if args.move:
        print(f"Moved by {found.rmsd_moved:.2f} Å RMSD, from a score of {found.start_score:.4f}.")
        if args.output:
            write_model(model, args.output, found.rotation, found.translation_xyz)
            print(f"Wrote {args.output}")
        elif args.directory is None:
            print("Add -o FILE to keep the refined model.")
    name = settings_from(args).get("score", default_score(args.half_maps))
    if found.significance < ABOVE_CHANCE:
        remedy = "jaxfit fit" if args.move else "--refine, or jaxfit fit,"
        print(f"A wrong model can fit this map as well as this pose does; {remedy} may find a better one.")
    else:
        print_ranges(model.name, found.supported, found.unsupported)
    print(f"score {found.score:.4f} ({name}), {found.share_inside:.0%} of the atoms inside density")


def run_inspect(args: argparse.Namespace) -> None:
    density = read_map(args.map, voxel_size=args.voxel_size, invert=args.invert)
    found = jaxfit.inspect(
        density, resolution=args.resolution, **open_companions(args, density), _monitor=TerminalMonitor()
    )
    if args.json:
        print(json.dumps({"format_version": INSPECTION_FORMAT_VERSION, **asdict(found)}))
        return
    print(describe_map(density))
    for label, text in _inspection_rows(found, has_half_maps=bool(args.half_maps)).items():
        print(f"{label:<12}{text}")


def _inspection_rows(found: Inspection, *, has_half_maps: bool) -> dict[str, str]:
    def triple(xyz: list[float], digits: int) -> str:
        return ", ".join(f"{value:z.{digits}f}" for value in xyz)

    low_xyz, high_xyz = found.box_xyz
    symmetry = found.symmetry
    if found.twist_deg is not None and found.rise is not None:
        symmetry += f", twist {found.twist_deg:.2f}°, rise {found.rise:.2f} Å"
    if found.axes:
        symmetry += f", main axis along {triple(found.axes[0]['direction_xyz'], 3)}"
    source = "where the half maps' FSC is 0.143" if has_half_maps else "from the map alone"
    return {
        "centre": f"{triple(found.centre_xyz, 1)} Å",
        "box": f"{triple(low_xyz, 0)} to {triple(high_xyz, 0)} Å",
        "mass": f"about {float(f'{found.mass_kda:.2g}'):,g} kDa",
        "contour": f"{found.contour:.3g}",
        "resolution": f"{found.resolution:.1f} Å, {source}",
        "symmetry": symmetry,
    }


def run_simulate(args: argparse.Namespace) -> None:
    if args.output.suffix.lower() in (".pdb", ".cif", ".ent"):
        raise InputError(f"{args.output} would hold a map; end its name in .mrc")
    check_output_file(args)
    grid = {"voxel_size": args.voxel_size, "like": args.like}
    monitor = TerminalMonitor()
    density = jaxfit.simulate(
        args.model, args.resolution, **grid, chains=args.chain, min_plddt=args.min_plddt, _monitor=monitor
    )
    if (written := on_lattice(density)) is not density:
        monitor.warn(
            f"the origin of {args.like} is not a whole number of voxels, which many programs cannot read; "
            "the simulated map overlays it, on a grid that is offset by up to half a voxel."
        )
    write_map(written, args.output)
    print(f"Wrote {args.output}: {describe_grid(written)}")


def run_rmsd(args: argparse.Namespace) -> None:
    from jaxfit.models.comparison import pair_atoms

    a, b = load_model(args.a), load_model(args.b)
    pairs = pair_atoms(a, b, only_ca=args.atoms == "ca")
    count = len(pairs.a_xyz)
    notes, monitor = [*a.warnings, *b.warnings], TerminalMonitor()
    if pairs.other_residue_type:
        notes.append(
            f"{pairs.other_residue_type:,} of the {count:,} pairs are in residues of different types; "
            "check that both models are numbered alike."
        )
    for note in notes:
        monitor.warn(note)

    with jax.enable_x64():
        value = float(jaxfit.rmsd(pairs.a_xyz, pairs.b_xyz, superpose=args.superpose))
    kind = "Cα atoms" if args.atoms == "ca" else "atoms"
    print(f"Paired {count:,} {kind}, of {pairs.counts[0]:,} in {a.name} and {pairs.counts[1]:,} in {b.name}.")
    print(f"RMSD {value:.4f} Å {'after superposition' if args.superpose else 'in place'}")
