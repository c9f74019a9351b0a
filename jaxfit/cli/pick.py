"""`jaxfit pick`."""

import argparse
import math
from contextlib import nullcontext

from jaxfit.api.pick import pick, tomogram_names
from jaxfit.cli.job import monitored
from jaxfit.cli.terminal import print_table
from jaxfit.output.folder import named_paths, reserved_folder
from jaxfit.output.picks import PICK_FILES, STAR, score_file
from jaxfit.output.results import write_result
from jaxfit.output.saved_state import clear_state
from jaxfit.runtime import devices

_PASSED_ON = (
    *("defocus", "voltage", "dose", "mask", "voxel_size", "contrast"),
    *("symmetry", "angle", "particles", "relion5", "min_plddt"),
)


def run_pick(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in _PASSED_ON}
    options |= {"chains": args.chain, "phase_flipped": not args.no_phase_flip}
    is_first, outputs = (
        devices.is_first_process(),
        [*PICK_FILES, *map(score_file, tomogram_names(args.tomograms))],
    )
    outputs += [] if args.no_report else ["report.html"]
    inputs = named_paths(args.tomograms, args.model, args.tilts, args.dose, args.mask)
    reserved = reserved_folder(args.directory, overwrite=args.overwrite, outputs=outputs, inputs=inputs)
    watched = monitored(args, speaks=is_first, saves=len(args.tomograms) > 1)
    with reserved if is_first else nullcontext(), watched as monitor:
        result = pick(args.tomograms, args.model, args.tilts, **options, _monitor=monitor)
        monitor.close_bar()
        if not is_first:  # it leaves the state, which the first still needs if it fails to write
            return
        write_result(
            result, args.directory, overwrite=args.overwrite, report=not args.no_report, _command=args.command
        )
        clear_state(args.directory)
    print_table(
        [
            {
                "tomogram": one.name,
                "contrast": one.contrast,
                "rotations": f"{one.details['rotations']:,} ({one.details['angle_deg']:g}°)",
                "cut-off": f"{one.cut_off:.1f}" if math.isfinite(one.cut_off) else "none",
                "picks": f"{len(one.scores):,}",
                "false": f"{one.false_share:.1%}" if len(one.scores) else "",
            }
            for one in result.tomograms
        ]
    )
    if not all(len(one.scores) for one in result.tomograms):
        print("Without a cut-off, nothing stands out from the background; -n picks the best peaks anyway.")
    print(f"Wrote {args.directory / STAR}")
