"""Whole commands of this checkout beside those of another version of jaxfit: seconds, and chains recovered.

    git archive b1d8109 --prefix=released/ | tar -x
    python experiments/two_versions.py FITCASES.py released -o two_versions_cpu.csv

Each version has its own compilation cache. In each turn it is emptied, and both versions run cold and then
warm. They alternate in going first, so that a drift of the machine falls on both. The median turn counts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarking import Table, ask, timed

OTHER_COMMANDS = ("score", "simulate", "screen", "rmsd")  # on the inputs of the first case


def command_for(name: str, case: dict[str, Any], out: Path, placed: Path) -> list[Any]:
    inputs, model = [case["map"], case["resolution"]], case["models"][0]
    folder = ["-d", out, "--overwrite"]
    if name.startswith("assembly"):
        return [
            "assemble",
            *inputs,
            *(f"{each['path']}:{each['copies']}" for each in case["models"]),
            *folder,
        ]
    return {
        "score": ["score", *inputs, placed, "--refine"],
        "simulate": ["simulate", placed, case["resolution"], "-o", out.with_suffix(".mrc"), "--overwrite"],
        "screen": ["screen", *inputs, model["path"], placed, *folder],
        "rmsd": ["rmsd", model["path"], placed],
    }.get(name, ["fit", *inputs, model["path"], "-n", max(model["copies"], 10), *folder])


def compare(name: str, case: dict[str, Any], placed: Path, scratch: Path, args: argparse.Namespace) -> dict:
    checkouts = {"other": args.other.resolve(), "this": Path(__file__).resolve().parents[1]}

    def seconds(version: str) -> float:
        words = [sys.executable, "-m", "jaxfit", *command_for(name, case, scratch / name / version, placed)]
        environment = os.environ | {"JAXFIT_CACHE_DIR": str(scratch / f"cache-{version}")}
        options: dict[str, Any] = {
            "cwd": checkouts[version],
            "env": environment,
            "stdout": subprocess.DEVNULL,
        }
        return timed(lambda: subprocess.run(list(map(str, words)), check=True, **options))[0]

    turns: dict[str, list[dict[str, float]]] = {"cold": [], "warm": []}
    for turn in range(args.repeats):
        for version in checkouts:
            shutil.rmtree(scratch / f"cache-{version}", ignore_errors=True)
        for runs in turns.values():
            runs.append({version: seconds(version) for version in sorted(checkouts, reverse=turn % 2 == 1)})
    row: dict[str, Any] = {"case": name}
    for state, runs in turns.items():
        times = {version: median(run[version] for run in runs) for version in checkouts}
        row |= {f"{version}_{state}_s": times[version] for version in checkouts}
        row[f"{state}_ratio"] = times["this"] / times["other"]
    for version in () if name in OTHER_COMMANDS else checkouts:
        files = [f"fit_{rank}.pdb" for rank in range(1, case["models"][0]["copies"] + 1)] + ["assembly.cif"]
        found = [path for file in files if (path := scratch / name / version / file).exists()]
        verdict = json.loads(ask(args.judge, "judge", name, *found))
        row |= {f"{version}_{key}": verdict[key] for key in ("recovered", "mean_rmsd")} | {
            "chains": verdict["of"]
        }
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("judge", type=Path, metavar="FITCASES.py")
    parser.add_argument("other", type=Path, metavar="CHECKOUT", help="a folder that holds the other jaxfit/")
    parser.add_argument("-o", "--output", type=Path, default=Path("two_versions.csv"))
    parser.add_argument(
        "--cases", nargs="+", help="a fit's case first (default: all, and the other commands)"
    )
    parser.add_argument("--repeats", type=int, default=5, help="turns, of which the median counts")
    args = parser.parse_args()
    listed = [line.split()[0] for line in ask(args.judge, "list").splitlines()]
    names, table = args.cases or [*listed, *OTHER_COMMANDS], Table(args.output)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name in names:
            source = names[0] if name in OTHER_COMMANDS else name
            case = json.loads(ask(args.judge, "prepare", source, scratch / name))
            table.add(compare(name, case, scratch / names[0] / "other/fit_1.pdb", scratch, args))
    for column in ("cold_ratio", "warm_ratio"):
        ratios = [row[column] for row in table.rows]
        print(f"{column}: geometric mean {geometric_mean(ratios):.3f}, highest {max(ratios):.3f}")


if __name__ == "__main__":
    main()
