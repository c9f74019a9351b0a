"""The `jaxfit` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`.

Those modules import anything heavy inside `run`, so that help and usage errors come at once.
"""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import jaxfit
from jaxfit.errors import InputError, PeerError, is_out_of_memory

COMMANDS = {
    "fit": "find where a model lies in a map",
    "assemble": "place all copies of several models, without clashes",
    "screen": "rank a library of models by how well each explains a map",
    "score": "score, or refine locally, a model as it lies",
    "simulate": "write the density of a model",
    "rmsd": "compare two models, superposed or as they lie",
    "motif": "discover motifs in DNA or protein sequences",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see '{self.prog} --help'")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxfit", description="Place atomic models in cryo-EM density maps.")
    parser.add_argument("--version", action="version", version=f"jaxfit {jaxfit.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        module = import_module(f"jaxfit.cli.{name}")
        # An abbreviation that works today would break when an option is added.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        _own_the_process()
    try:
        args = make_parser().parse_args(words)
        args.command = ["jaxfit", *words]
        args.run(args)
    except InputError as error:
        return _fail(str(error), 2)
    except PeerError as error:
        return _fail(str(error), 1)
    except MemoryError as error:
        return _fail(f"out of memory: {error or 'use a smaller map, or a larger --voxel'}", 1)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return _fail("the device is out of memory; free some, or make the job coarser or smaller", 1)
    except KeyboardInterrupt as stop:
        return _fail("interrupted", 128 + (stop.args[0] if stop.args else signal.SIGINT))
    except BrokenPipeError:  # whoever read the output has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _own_the_process() -> None:
    def interrupt(number: int, _: object) -> NoReturn:
        raise KeyboardInterrupt(number)

    signal.signal(signal.SIGTERM, interrupt)
    # Importing JAX and tracing make many objects and little garbage, so collecting is mostly wasted time.
    gc.set_threshold(200_000, 50, 100)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can show Å


def _fail(message: str, status: int) -> int:
    from jaxfit.parallel.cluster import report_failure

    report_failure(message, status)
    print("jaxfit:", " ".join(message.splitlines()), file=sys.stderr)
    return status
