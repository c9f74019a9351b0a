"""The arguments of every command. Nothing heavy is imported, so that help and usage errors come at once."""

import argparse
import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import jaxfit
from jaxfit.errors import InputError
from jaxfit.runtime import process, workers
from jaxfit.settings import CHOICES, Settings

_Table = dict[str, tuple[str, dict[str, Any]]]  # for each option, its help and the keywords of `add_argument`

_MAP_HELP = "MRC, CCP4 or Situs file, compressed or not, or EMD-1234"
_SETTINGS: _Table = {
    "score": (
        f"what to maximise: {', '.join(CHOICES['score'])}, or the import path of a jaxfit.Score; "
        "with --half-maps, ncc-weighted unless another is named",
        {"metavar": "SCORE"},
    ),
    "core_weighted": ("weight NCC by depth below the model's surface", {"action": "store_true"}),
    "angle": (
        "step between rotations (default: from resolution and model size)",
        {"type": float, "metavar": "DEG"},
    ),
    "voxel": ("step between positions, in Å (default: likewise)", {"type": float, "metavar": "A"}),
    "rotation_set": ("icosahedral is the paper's", {}),
    "engine": ("how to correlate; all give the same peaks", {}),
    "rotation": ("what turns the template in the fft and pruned engines", {}),
    "refine": ("how to leave the grid", {}),
    "candidates": ("poses to refine", {"type": int, "metavar": "N"}),
    "precision": ("of floating-point numbers", {}),
    "batch_size": ("work per device and step (default: from free memory)", {"type": int, "metavar": "N"}),
    "hand": ("'both' also searches the map's mirror image", {}),
}
_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
MOTIF_OPTIONS: _Table = {
    "mod": ("one site in each sequence, or at most one (default: zoops)", {"choices": ("oops", "zoops")}),
    "revcomp": ("search both strands of DNA", {"action": "store_true"}),
    "nmotifs": ("motifs to find (default: 1)", _NUMBER),
    "w": ("the exact width", _NUMBER),
    "minw": ("the least width (default: 8)", _NUMBER),
    "maxw": ("the greatest width (default: 50)", _NUMBER),
    "minsites": ("the fewest sites of a motif (default: 2)", _NUMBER),
    "psp": ("position-specific priors, in MEME's format", {"metavar": "FILE"}),
    "bfile": (
        "background of any order, in MEME's format (default: the input's letters)",
        {"metavar": "FILE"},
    ),
}


class _Unnamed(str):
    """A default that the user did not type, and that another option may therefore change."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see '{self.prog} --help'")


def make_parser() -> argparse.ArgumentParser:
    """The parsed arguments have the command's name as `job`, and the module of its `run_JOB` as `module`."""
    parser = _Parser(prog="jaxfit", description="Place atomic models in cryo-EM density maps.")
    parser.add_argument("--version", action="version", version=f"jaxfit {jaxfit.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="job", required=True)

    def command(name: str, summary: str, module: str = "commands") -> argparse.ArgumentParser:
        # An abbreviation that works today would break when an option is added.
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(module=f"jaxfit.cli.{module}")
        return own

    _fit_arguments(command("fit", "find where a model lies in a map"))
    _assemble_arguments(command("assemble", "place all copies of several models, without clashes", "build"))
    _build_arguments(
        command("build", "place predicted or differently shaped chains, and bend them into the map", "build")
    )
    _screen_arguments(command("screen", "rank a library of models by how well each explains a map"))
    _pick_arguments(command("pick", "find every copy of a particle in tomograms", "pick"))
    _score_arguments(command("score", "score, or refine locally, a model as it lies"))
    _inspect_arguments(command("inspect", "say where a map's molecule is, its mass, resolution and symmetry"))
    _simulate_arguments(command("simulate", "write the density of a model"))
    _rmsd_arguments(command("rmsd", "compare two models, superposed or as they lie"))
    _motif_arguments(command("motif", "discover motifs in DNA or protein sequences", "motif"))
    return parser


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    return {
        setting.name: getattr(args, setting.name)
        for setting in fields(Settings)
        if hasattr(args, setting.name) and not isinstance(getattr(args, setting.name), _Unnamed)
    }


def start_runtime(args: argparse.Namespace) -> None:
    """Claim the cores, set up the compilation cache, join the other processes and start the devices."""
    if args.job in ("rmsd", "simulate"):  # a GPU takes longer to start than a CPU to finish
        if "jax" not in sys.modules:
            os.environ.setdefault("JAX_PLATFORMS", "cpu")
        return
    process.claim_cores()
    if process.is_command() and args.job in ("assemble", "build", "screen"):
        workers.start()
    process.import_jax_for_command()
    process.configure()
    if "coordinator" in args:
        from jaxfit.hosts import join_hosts

        join_hosts(args.coordinator, args.processes, args.process_id)
    process.require_devices()


def _fit_arguments(parser: argparse.ArgumentParser) -> None:
    _add_map(parser)
    parser.add_argument(
        "model", metavar="MODEL", help="PDB or mmCIF file, pdb:1abc, af:P12345, or a second map"
    )
    _add_selection(parser)
    _add_crosslinks(parser)
    _add_output(parser, "jaxfit-fit", count="fits to write")
    _add_settings(parser)
    _add_hosts(parser)


def _assemble_arguments(parser: argparse.ArgumentParser) -> None:
    _add_map(parser)
    parser.add_argument(
        "models",
        metavar="MODEL[:CHAINS][:COPIES]",
        nargs="+",
        help="PDB or mmCIF file, folder, zip or accession; which chains; and how many, or auto",
    )
    parser.add_argument(
        "--symmetry",
        metavar="GROUP",
        help="auto, C7, D7, T, O, I, helical or helical:TWIST,RISE; its axes are found in the map",
    )
    _add_selection(parser)
    _add_crosslinks(parser).add_argument(
        "--sample", action="store_true", help="sample whole assemblies, also without cross-links"
    )
    _add_output(parser, "jaxfit-assemble")
    _add_settings(parser, but=("hand",))
    _add_hosts(parser)


def _build_arguments(parser: argparse.ArgumentParser) -> None:
    _add_map(parser)
    parser.add_argument(
        "models",
        metavar="MODEL[:CHAINS][:COPIES]",
        nargs="+",
        help="PDB or mmCIF file, folder, zip or accession; which chains; how many (default: the map decides)",
    )
    group = parser.add_argument_group("building")
    group.add_argument(
        "--symmetry",
        metavar="GROUP",
        default="auto",
        help="C7, D7, T, O, I, helical or helical:TWIST,RISE; C1 for none (default: %(default)s)",
    )
    group.add_argument(
        "--in-place", action="store_true", help="the models are docked already: only refine them"
    )
    group.add_argument("--keep-all", action="store_true", help="also write what the map does not bear out")
    group.add_argument(
        "--pae",
        metavar="[MODEL=]FILE",
        action="append",
        help="a prediction's aligned errors, which give its domains; once for each model",
    )
    group.add_argument(
        "--domains",
        metavar="[MODEL=]RANGES",
        action="append",
        help="a model's domains, as A:1-135,A:410-525/A:136-409; once for each model",
    )
    _add_restraints(group)
    group.add_argument(
        "--sequences", metavar="FASTA", help="rank these for each chain; one that disagrees takes the best"
    )
    _add_selection(parser)
    _add_crosslinks(parser)
    _add_output(parser, "jaxfit-build")
    _add_settings(parser, only=("score", "engine", "batch_size", "candidates"))
    _add_hosts(parser)


def _screen_arguments(parser: argparse.ArgumentParser) -> None:
    _add_map(parser)
    parser.add_argument(
        "models",
        metavar="FOLDER_OR_FILE",
        nargs="+",
        help="PDB or mmCIF files, folders, zip or tar archives of them, or accessions",
    )
    _add_selection(parser)
    group = parser.add_argument_group("library")
    group.add_argument(
        "--domains",
        action=argparse.BooleanOptionalAction,
        help="trim and split each model as build does, and rank every domain (default: only predictions)",
    )
    group.add_argument("--no-first-pass", action="store_true", help="give every model a full fit")
    _add_output(parser, "jaxfit-screen", count="of the best models to write fits for")
    _add_settings(parser, but=("hand",))
    _add_hosts(parser)


def _pick_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tomograms", metavar="TOMOGRAM", nargs="+", help="MRC or REC file, of either contrast"
    )
    parser.add_argument("model", metavar="MODEL", help="PDB or mmCIF file, pdb:1abc, af:P12345, or a map")
    group = parser.add_argument_group("tomograms (give one file or value for all, or one for each)")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    group.add_argument(
        "--tilts", required=True, metavar="FILE", **several, help=".tlt or .rawtlt file, or a range as -60 60"
    )
    group.add_argument("--defocus", type=float, metavar="UM", **several, help="in µm; underfocus is positive")
    group.add_argument(
        "--dose",
        metavar="E",
        **several,
        help="e/Å² of each tilt, or a file with the total so far at each tilt",
    )
    group.add_argument("--mask", metavar="MAP", **several, help="pick only where this map is above zero")
    group.add_argument("--voltage", type=float, default=300.0, metavar="KV", help="(default: %(default)g)")
    group.add_argument("--no-phase-flip", action="store_true", help="the CTF was not corrected")
    group.add_argument("--voxel-size", type=float, metavar="A", help="in Å; overrides the headers")
    group.add_argument("--contrast", choices=("dark", "bright"), help="of protein (default: measured)")
    _add_selection(parser)
    group = parser.add_argument_group("method")
    group.add_argument("--symmetry", metavar="GROUP", help="of the model: C7, D7, T, O, I or auto")
    group.add_argument("--angle", help=_SETTINGS["angle"][0], **_SETTINGS["angle"][1])
    group = _add_output(parser, "jaxfit-pick")
    group.add_argument("-n", "--particles", **_NUMBER, help="picks in each tomogram (default: by a cut-off)")
    group.add_argument("--relion5", action="store_true", help="add RELION 5's centred coordinates")
    _add_hosts(parser)


def _score_arguments(parser: argparse.ArgumentParser) -> None:
    _add_map(parser)
    parser.add_argument("model", metavar="MODEL", help="PDB or mmCIF file, already placed in the map")
    parser.add_argument(
        "--refine", dest="move", action="store_true", help="move it to the nearest maximum of the score"
    )
    group = parser.add_argument_group("output")
    group.add_argument(
        "-d",
        "--directory",
        type=Path,
        metavar="DIR",
        help="validate it too, and write CC-mask, FSC, Q-scores, a difference map and a report there",
    )
    group.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="where to write the refined model (.pdb or .cif)"
    )
    group.add_argument("--overwrite", action="store_true", help="replace FILE, or an earlier result in DIR")
    group.add_argument("--no-report", action="store_true", help="leave report.html out of DIR")
    _add_restraints(parser)
    parser.add_argument(
        "--sequences", metavar="FASTA", help="rank these, such as a proteome's, for each chain"
    )
    _add_selection(parser)
    _add_settings(parser, only=("score", "core_weighted", "precision"))


def _inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("map", metavar="MAP", help=_MAP_HELP)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    _add_map_options(parser).add_argument(
        "--resolution", type=_resolution, metavar="A", help="the stated one in Å, to be checked"
    )


def _simulate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="PDB or mmCIF file, pdb:1abc or af:P12345")
    parser.add_argument(
        "resolution", metavar="RESOLUTION", type=_resolution, help="in Å, or auto with --like"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="MAP", help="the MRC file to write"
    )
    parser.add_argument(
        "--voxel-size", type=float, metavar="A", help="in Å (default: a quarter of the resolution)"
    )
    parser.add_argument("--like", metavar="MAP", help="use the grid of this map")
    parser.add_argument("--overwrite", action="store_true", help="replace the output file")
    _add_selection(parser)


def _rmsd_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="PDB or mmCIF file, pdb:1abc or af:P12345")
    parser.add_argument("b", metavar="B", help="likewise; atoms pair by chain, residue number and name")
    parser.add_argument(
        "--no-superpose", dest="superpose", action="store_false", help="compare the models as they lie"
    )
    parser.add_argument(
        "--atoms", choices=("ca", "all"), default="ca", help="which atoms to compare (default: %(default)s)"
    )


def _motif_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sequences", metavar="SEQUENCES", help="FASTA file, compressed or not")
    group = parser.add_argument_group("output")
    where = group.add_mutually_exclusive_group()
    where.add_argument(
        "-d",
        "-o",
        "--directory",
        type=Path,
        default="jaxfit-motif",
        metavar="DIR",
        help="(default: %(default)s)",
    )
    where.add_argument("-oc", type=Path, metavar="DIR", help="short for -d DIR --overwrite")
    group.add_argument("--overwrite", action="store_true", help="replace an earlier result in DIR")
    group = parser.add_argument_group("search")
    for name, (summary, details) in MOTIF_OPTIONS.items():
        group.add_argument(f"--{name}", f"-{name}", default=None, help=summary, **details)
    kinds = group.add_mutually_exclusive_group()
    for name, summary in (("dna", "DNA or RNA"), ("protein", "protein (default: told from the letters)")):
        kinds.add_argument(
            f"--{name}", f"-{name}", dest="alphabet", action="store_const", const=name, help=summary
        )
    _add_hosts(parser)


def _resolution(word: str) -> float | str:
    if word.lower() == "auto":
        return "auto"
    try:
        return float(word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{word!r} is neither a number of Å nor auto") from None


def _add_map(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("map", metavar="MAP", help=_MAP_HELP)
    parser.add_argument(
        "resolution", metavar="RESOLUTION", type=_resolution, help="of the map, in Å, or auto"
    )
    group = _add_map_options(parser)
    group.add_argument("--fixed", metavar="MODEL", help="what is already built; its density is taken out")


def _add_map_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("map")
    group.add_argument("--voxel-size", type=float, metavar="A", help="in Å; overrides the header")
    group.add_argument("--invert", action="store_true", help="the molecule is darker than the solvent")
    group.add_argument("--mask", metavar="MAP", help="look only where this map is not zero")
    group.add_argument(
        "--half-maps",
        nargs=2,
        metavar=("A", "B"),
        help="they give the resolution, and the noise by direction",
    )
    return group


def _add_selection(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("-c", "--chain", metavar="A,B:10-200", help="use these chains or residues only")
    group.add_argument(
        "--min-plddt", type=float, metavar="P", help="leave residues below this pLDDT out of the template"
    )


def _add_restraints(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--restraints",
        metavar="FILE",
        action="append",
        help="a ligand's ideal geometry, in CIF; once for each file (default: the library in CLIBD_MON)",
    )


def _add_crosslinks(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("cross-links and sampling")
    group.add_argument(
        "--crosslinks", metavar="FILE", help="a table with chain1,res1,chain2,res2[,max_distance], or xiNET's"
    )
    group.add_argument(
        "--seed", type=int, default=0, metavar="N", help="of the sampling (default: %(default)s)"
    )
    return group


def _add_output(
    parser: argparse.ArgumentParser, default: str, *, count: str | None = None
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("output")
    group.add_argument(
        "-d", "--directory", type=Path, default=Path(default), metavar="DIR", help="(default: %(default)s)"
    )
    if count:
        group.add_argument(
            "-n",
            "--solutions",
            type=int,
            default=Settings.solutions,
            metavar="N",
            help=f"{count} (default: %(default)s)",
        )
    group.add_argument("--overwrite", action="store_true", help="replace an earlier result in DIR")
    group.add_argument("--no-report", action="store_true", help="leave out report.html")
    return group


def _add_settings(
    parser: argparse.ArgumentParser, *, only: tuple[str, ...] = tuple(_SETTINGS), but: tuple[str, ...] = ()
) -> None:
    group = parser.add_argument_group("method")
    for name in (name for name in only if name not in but):
        summary, details = _SETTINGS[name]
        default = _Unnamed(Settings.score) if name == "score" else getattr(Settings, name)
        if name in CHOICES and name != "score":  # a score may also be an import path
            details = details | {"choices": CHOICES[name]}
        summary += " (default: %(default)s)" if default else ""
        group.add_argument("--" + name.replace("_", "-"), default=default, help=summary, **details)


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several processes (found by themselves under Slurm and Open MPI)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--processes", type=int, metavar="N", help="how many there are; 1 to work alone")
    group.add_argument("--process-id", type=int, metavar="I", help="which one this is, from 0")
