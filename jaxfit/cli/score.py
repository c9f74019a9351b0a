"""`jaxfit score`."""

import argparse
from pathlib import Path

from jaxfit.cli import options
from jaxfit.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_map(parser)
    parser.add_argument("model", metavar="MODEL", help="PDB or mmCIF file, already placed in the map")
    parser.add_argument(
        "--refine", dest="move", action="store_true", help="move it to the nearest maximum of the score"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="where to write the refined model (.pdb or .cif)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output file")
    options.add_selection(parser)
    options.add_settings(parser, only=("score", "core_weighted", "precision"))


def run(args: argparse.Namespace) -> None:
    if args.output and not (args.move and args.output.suffix.lower() in (".pdb", ".cif")):
        raise InputError("--output takes a .pdb or .cif file for the refined model, and needs --refine")
    options.start_runtime(args)
    from jaxfit.api.inputs import load_model
    from jaxfit.api.score import score
    from jaxfit.cli.job import open_map, open_mask, refuse_to_replace
    from jaxfit.cli.terminal import TerminalMonitor
    from jaxfit.models.writing import write_model

    if args.output:
        refuse_to_replace(args.output, args.overwrite)
    monitor = TerminalMonitor()
    density, model = open_map(args, monitor), load_model(args.model, args.chain, args.min_plddt)
    choices = {
        "mask": open_mask(args, density),
        "fixed": args.fixed,
        "_monitor": monitor,
        **options.settings_from(args),
    }
    found = score(density, model, args.resolution, refine=args.move, **choices)
    if args.move:
        print(f"Moved by {found.rmsd_moved:.2f} Å RMSD, from a score of {found.start_score:.4f}.")
        if args.output:
            write_model(model, args.output, found.rotation, found.translation_xyz)
        print(f"Wrote {args.output}" if args.output else "Add -o FILE to keep the refined model.")
    print(f"score {found.score:.4f} ({args.score}), {found.share_inside:.0%} of the atoms inside density")
