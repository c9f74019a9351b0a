"""The slowest fits beside a usual one, as warm whole commands on two cores.

    python experiments/slow_tail.py FITCASES.py -o slow_tail.csv

A model that fits poorly takes longest, since finer searches and the other hand follow its first search.
The slow cases are a flexible prediction in its own map, and an unrelated small chain in each experimental
map. FITCASES.py prepares the usual case, and the maps and models lie in the folder `data` beside it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarking import Table, ask, command_environment, timed

from jaxfit import read_result

USUAL = "groel_7A"
STRANGER, STRANGERS_CHAIN = "5no2.pdb.gz", "I"  # the ribosome's S9, of 127 residues, is in none of the maps
RESOLUTIONS = {
    "emd_0093_masked.mrc.gz": 3.4,
    "emd_1080.map.gz": 11.5,
    "emd_11007_8bit.map.gz": 2.9,
    "emd_1461_trimer.mrc.gz": 3.8,
    "emd_1883.map.gz": 20.9,
    "emd_1997.map.gz": 7.0,
    "emd_2566_chain9.mrc.gz": 3.2,
    "emd_3240_boxed.ccp4.gz": 4.3,
    "emd_3488.map.gz": 3.2,
    "emd_6824.map.gz": 5.8,
}


def slow_cases(data: Path) -> dict[str, list[object]]:
    """The arguments of `jaxfit fit`, by the name of the case."""
    maps, models, own_map = data / "maps", data / "models", "emd_6824.map.gz"
    cases = {"af_q99j21": [maps / own_map, RESOLUTIONS[own_map], models / "af_q99j21.pdb.gz"]}
    for name, resolution in RESOLUTIONS.items():
        entry = name.replace(".", "_").split("_")[1]
        cases[f"stranger_{entry}"] = [maps / name, resolution, models / STRANGER, "--chain", STRANGERS_CHAIN]
    return cases


def measure(arguments: list[object], scratch: Path, repeats: int) -> dict[str, Any]:
    """The first run fills the cache, and is not timed."""
    words = [sys.executable, "-m", "jaxfit", "fit", *arguments, "-d", scratch / "result", "--overwrite"]
    environment = command_environment(scratch / "cache", "cpu")

    def run() -> None:
        done = subprocess.run(list(map(str, words)), env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)

    run()
    seconds, _ = timed(run, repeats)
    result = read_result(scratch / "result")
    return {
        "warm_s": seconds,
        "search_A": result.record["search"]["resolution"],
        "best_score": float(result.rows[0]["score"]),
        "confident": sum(row["verdict"] == "confident" for row in result.rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("judge", type=Path, metavar="FITCASES.py")
    parser.add_argument("-o", "--output", type=Path, default=Path("slow_tail.csv"))
    parser.add_argument("--cases", nargs="+", help="(default: all the slow ones)")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    cases, table = slow_cases(args.judge.parent / "data"), Table(args.output)

    with tempfile.TemporaryDirectory() as scratch:
        usual = json.loads(ask(args.judge, "prepare", USUAL, Path(scratch, USUAL)))
        model = usual["models"][0]
        arguments = [usual["map"], usual["resolution"], model["path"], "-n", model["copies"]]
        reference = measure(arguments, Path(scratch), repeats=3)
        table.add({"case": USUAL, **reference, "ratio": 1.0})
        for name in args.cases or cases:
            row = measure(cases[name], Path(scratch), repeats=1)
            table.add({"case": name, **row, "ratio": row["warm_s"] / reference["warm_s"]})
    slowest = max(table.rows, key=lambda row: row["ratio"])
    print(f"{slowest['case']} is the slowest, and takes {slowest['ratio']:.1f} times as long as {USUAL}")


if __name__ == "__main__":
    main()
