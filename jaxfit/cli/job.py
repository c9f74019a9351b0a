"""The steps that every command with a map and an output folder goes through."""

import argparse
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypedDict, TypeVar

from jaxfit.api.targets import stated_resolution
from jaxfit.cli.options import settings_from
from jaxfit.cli.terminal import TerminalMonitor, print_origins
from jaxfit.errors import InputError
from jaxfit.io.maps import read_map, read_mask
from jaxfit.jobs.pick_results import PickResult
from jaxfit.jobs.results import Result
from jaxfit.maps.grids import describe_grid
from jaxfit.ops.density_map import DensityMap
from jaxfit.output.build import BUILD_FILES
from jaxfit.output.folder import named_paths, refuse_to_lose_inputs, reserved_folder
from jaxfit.output.links import LINKS
from jaxfit.output.results import TABLES, write_result
from jaxfit.output.saved_state import clear_state
from jaxfit.output.sequences import SEQUENCES
from jaxfit.output.validation import VALIDATION_FILES
from jaxfit.runtime import devices, programs
from jaxfit.settings import Settings

AnyResult = TypeVar("AnyResult", bound=Result | PickResult)
MapResult = TypeVar("MapResult", bound=Result)
FILE_OPTIONS = ("mask", "half_maps", "fixed", "crosslinks", "pae", "restraints", "sequences")
OUTPUTS = {
    "fit": ("score.mrc",),
    "assemble": ("assembly.cif", *VALIDATION_FILES),
    "build": (*BUILD_FILES, *VALIDATION_FILES),
    "screen": (),
    "score": VALIDATION_FILES,
}


def run_job(
    args: argparse.Namespace,
    job: Callable[..., MapResult],
    models: object,
    **options: object,
) -> MapResult | None:
    """Check, read, run and write. Only the first process gets the result."""
    settings = settings_from(args)
    options |= {
        name: getattr(args, name) for name in ("fixed", "min_plddt", "crosslinks", "seed") if name in args
    }
    options["chains"] = args.chain
    checked = Settings(**settings)

    def run(monitor: TerminalMonitor) -> tuple[MapResult, Path | None]:
        density = open_map(args, monitor)
        companions = open_companions(args, density)
        # All that saved state depends on, but for the files that the job reads and adds itself.
        plain = {name: value for name, value in options.items() if name not in FILE_OPTIONS}
        maps = density, companions["mask"], *(companions["half_maps"] or ())
        monitor.add_inputs(args.job, args.resolution, checked, plain, *maps)

        result = job(density, models, args.resolution, **options, **companions, **settings, _monitor=monitor)
        monitor.close_bar()
        if monitor.speaks:
            print_origins(result.details.get("predictions", ()))
            if args.resolution == "auto":
                print(f"Resolution {result.resolution:g} Å, from the {result.details['resolution_from']}.")
        return result, _viewable_path(args, density)

    return run_into_folder(args, run, _outputs(args), _input_paths(args))


def run_into_folder(
    args: argparse.Namespace,
    run: Callable[[TerminalMonitor], tuple[AnyResult, Path | None]],
    outputs: Sequence[str],
    inputs: Sequence[Path],
    *,
    saves: bool = False,
) -> AnyResult | None:
    """`run` gives the result, and the map's file if a viewer can open that. Only the first process writes."""
    programs.expect(args.job)
    is_first, outputs = devices.is_first_process(), [*outputs, *["report.html"] * (not args.no_report)]
    reserved = reserved_folder(args.directory, overwrite=args.overwrite, outputs=outputs, inputs=inputs)
    with reserved if is_first else nullcontext(), _monitored(args, speaks=is_first, saves=saves) as monitor:
        result, map_path = run(monitor)
        monitor.close_bar()
        if not is_first:  # it leaves the state, which the first still needs if it fails to write
            return None
        write_result(
            result,
            args.directory,
            overwrite=args.overwrite,
            report=not args.no_report,
            _command=args.command,
            _map_path=map_path,
        )
        clear_state(args.directory)
    return result


@contextmanager
def _monitored(args: argparse.Namespace, *, speaks: bool, saves: bool) -> Iterator[TerminalMonitor]:
    """A monitor whose state is saved if the block is cut short."""
    monitor = TerminalMonitor(args.directory, speaks=speaks, saves=saves)
    try:
        yield monitor
    except InputError:  # the same command would only be refused again
        raise
    except BaseException:  # an interrupt may arrive as another error, or a peer may have died
        if monitor.save():
            monitor.say("The work so far is saved: the same command goes on from there.")
        raise
    finally:
        monitor.close_bar()


def _input_paths(args: argparse.Namespace) -> list[Path]:
    return named_paths(
        *(getattr(args, name, None) for name in ("map", "like", "model", "models", *FILE_OPTIONS))
    )


def _outputs(args: argparse.Namespace) -> list[str]:
    """The files that the run may write, so that one in their way is named before the work and not after."""
    names = [TABLES[args.job], "view.cxc", *OUTPUTS[args.job]]
    if args.job in ("fit", "screen"):
        names += [
            path.name
            for path in args.directory.glob("fit_*")
            if (match := re.fullmatch(r"fit_([1-9]\d*)\.(pdb|cif|mrc)", path.name))
            and int(match[1]) <= args.solutions
        ]
    if getattr(args, "sequences", None):
        names.append(SEQUENCES)
    return [*names, LINKS] if getattr(args, "crosslinks", None) else names


def open_map(args: argparse.Namespace, monitor: TerminalMonitor) -> DensityMap:
    stated_resolution(args.resolution)
    with monitor.stage("read"):
        density = read_map(args.map, voxel_size=args.voxel_size, invert=args.invert)
    if monitor.speaks:
        print(describe_map(density), flush=True)
    return density


class Companions(TypedDict):
    mask: DensityMap | None
    half_maps: list[DensityMap] | None


def open_companions(args: argparse.Namespace, density: DensityMap) -> Companions:
    """The mask and the half maps, as keywords. What corrects the map's header corrects theirs."""
    halves = [read_map(path, voxel_size=args.voxel_size, invert=args.invert) for path in args.half_maps or ()]
    return {"mask": _open_mask(args, density), "half_maps": halves or None}


def _open_mask(args: argparse.Namespace, density: DensityMap) -> DensityMap | None:
    """A mask with the map's box was made from it, so --voxel-size corrects its header too."""
    if args.mask is None:
        return None
    mask = read_mask(args.mask, voxel_size=args.voxel_size)
    is_own = not args.voxel_size or mask.values_zyx.shape == density.values_zyx.shape
    return mask if is_own else read_mask(args.mask)


def describe_map(density: DensityMap) -> str:
    return f"{density.name}: {describe_grid(density)}, placed by {density.placed_by}"


def check_output_file(args: argparse.Namespace) -> None:
    refuse_to_lose_inputs([args.output], _input_paths(args), "choose another name")
    if os.path.lexists(args.output) and not args.overwrite:
        raise InputError(f"{args.output} exists already; choose another name or add --overwrite")


def _viewable_path(args: argparse.Namespace, density: DensityMap) -> Path | None:
    """The input file, if a viewer would read it as it was read here. If not, the result gets a copy."""
    path = Path(args.map)
    plain = path.suffix.lower() in (".mrc", ".map", ".ccp4") and path.is_file()
    changed = args.invert or args.voxel_size or density.warnings
    return path.resolve() if plain and not changed and str(path.resolve()).isprintable() else None
