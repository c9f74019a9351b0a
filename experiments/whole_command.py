"""`jaxfit fit` beside PowerFit 7 as whole commands: seconds, and chains recovered.

    python experiments/whole_command.py FITCASES.py --device cpu -o whole_command_cpu.csv

FITCASES.py prepares and judges cases with known answers; it shares no code with jaxfit. On the CPU each
case has two cores to itself, and PowerFit runs with its defaults. On the GPU it runs at 4.71°, and only
its second run is timed, since the first may have to compile kernels.
"""

import argparse
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarking import POWERFIT, Table, ask, command_environment, timed

from jaxfit.io.maps import read_map, write_map

RUNNING_GROUPS: set[int] = set()


def run_as_group(words: list[str], environment: dict[str, str], limit_s: float) -> None:
    """Run a command in a process group of its own, since PowerFit's workers outlive it when it is stopped."""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=environment, process_group=0, **pipes) as process:
        RUNNING_GROUPS.add(process.pid)
        try:
            _, errors = process.communicate(timeout=limit_s)
        except subprocess.TimeoutExpired:
            end_group(process.pid)
            raise
        finally:
            RUNNING_GROUPS.discard(process.pid)
    if process.returncode:
        raise SystemExit(errors)


def end_group(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def interrupt(*_: object) -> None:
    """Ctrl-C reaches only the terminal's own process group."""
    for group in list(RUNNING_GROUPS):
        end_group(group)
    raise KeyboardInterrupt


def run_case(name: str, folder: Path, cores: list[int], args: argparse.Namespace) -> dict[str, Any]:
    case = json.loads((folder / "case.json").read_text())
    model, copies = case["models"][0]["path"], case["models"][0]["copies"]
    pinned = ["taskset", "-c", ",".join(map(str, cores))] if args.device == "cpu" else []
    environment = command_environment(args.cache or folder / "cache", args.device)

    def seconds(*command: object) -> float:
        words = pinned + list(map(str, command))
        return timed(lambda: run_as_group(words, environment, args.limit))[0]

    def judged(tool: str) -> dict[str, Any]:
        fits = [path for rank in range(1, copies + 1) if (path := folder / tool / f"fit_{rank}.pdb").exists()]
        verdict = json.loads(ask(args.judge, "judge", name, *fits))
        return {
            "chains": verdict["of"],
            f"{tool}_recovered": verdict["recovered"],
            f"{tool}_rmsd": verdict["mean_rmsd"],
        }

    ours = [sys.executable, "-m", "jaxfit", "fit", case["map"], case["resolution"], model, "--overwrite"]
    ours += ["-d", folder / "jaxfit", "-n", max(copies, 10)]
    row: dict[str, Any] = {"case": name} if args.cache else {"case": name, "cold_s": seconds(*ours)}
    row |= {"warm_s": seconds(*ours), **judged("jaxfit")}
    if args.no_peer:
        return row
    theirs = [
        *POWERFIT,
        folder / "by_origin.mrc",
        case["resolution"],
        model,
        "-d",
        folder / "powerfit",
        "-n",
        max(copies, 10),
    ]
    theirs += ["-p", 2] if args.device == "cpu" else ["--gpu", "cuda:0", "-a", 4.71]
    try:
        if args.device == "gpu":
            seconds(*theirs)
        row |= {"powerfit_s": seconds(*theirs), **judged("powerfit")}
    except subprocess.TimeoutExpired:
        row |= {"powerfit_s": args.limit, "note": "PowerFit was stopped here; the ratios are lower bounds"}
    return row | {
        f"{state}_ratio": row["powerfit_s"] / row[f"{state}_s"]
        for state in ("warm", "cold")
        if f"{state}_s" in row
    }


def prepare(name: str, folder: Path, judge: Path) -> None:
    case = ask(judge, "prepare", name, folder)
    (folder / "case.json").write_text(case)
    write_map(read_map(json.loads(case)["map"]), folder / "by_origin.mrc")  # PowerFit ignores NSTART


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("judge", type=Path, metavar="FITCASES.py")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("-o", "--output", type=Path, default=Path("whole_command.csv"))
    parser.add_argument("--cases", nargs="+", help="(default: every single-model case)")
    parser.add_argument(
        "--at-once", type=int, default=1, help="CPU cases to run side by side, each on its own two cores"
    )
    parser.add_argument(
        "--cache", type=Path, help="a compilation cache that is filled already; skips the cold runs"
    )
    parser.add_argument("--limit", type=float, default=3600, help="seconds after which a command is stopped")
    parser.add_argument("--no-peer", action="store_true", help="leave PowerFit out")
    args = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    listed = [line.split()[0] for line in ask(args.judge, "list").splitlines()]
    names = args.cases or [name for name in listed if not name.startswith("assembly")]
    table, free_cores = Table(args.output), queue.Queue()
    for pair in range(args.at_once):
        free_cores.put(sorted(os.sched_getaffinity(0))[2 * pair : 2 * pair + 2])

    with tempfile.TemporaryDirectory() as scratch:

        def run(name: str) -> dict[str, Any]:
            cores = free_cores.get()
            try:
                return run_case(name, Path(scratch, name), cores, args)
            finally:
                free_cores.put(cores)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda name: prepare(name, Path(scratch, name), args.judge), names))
        with ThreadPoolExecutor(args.at_once) as pool:
            for row in pool.map(run, names):
                table.add(row)
    print(
        sum(row["jaxfit_recovered"] for row in table.rows),
        "of",
        sum(row["chains"] for row in table.rows),
        "chains",
    )
    for column in ("warm_ratio", "cold_ratio"):
        if column in table.rows[0]:
            print(f"{column}: geometric mean {geometric_mean(row[column] for row in table.rows):.2f}")


if __name__ == "__main__":
    main()
