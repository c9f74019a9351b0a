"""`jaxfit.fit` beside `flashvesper.fit`, both in this running program, on prepared rigid cases.

    python -m experiments.fit_in_program CASES [--cases NAME ...]

Each is called once to warm up, and then they take turns. Both read their files in every call. FlashVESPER
is given the contour level that jaxfit finds, and the map with its axes in the order x, y, z.
"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import jaxfit
from experiments.accuracy.folders import Prepared, read_folders
from experiments.benchmarking import Table, timed
from jaxfit.maps.envelope import make_target


def seconds_of_each(case: Prepared, turns: int) -> dict[str, float]:
    import flashvesper

    density, ((_, copies),), model = jaxfit.read_map(case.map), case.copies.items(), case.starts[0]
    contour = make_target(density, case.resolution_A).contour
    with tempfile.TemporaryDirectory() as folder:
        jaxfit.write_map(density, plain := Path(folder, "map.mrc"))
        calls = {
            "jaxfit_s": partial(jaxfit.fit, plain, model, case.resolution_A, solutions=copies or 1),
            "flashvesper_s": partial(flashvesper.fit, str(plain), str(model), threshold1=contour),
        }
        rounds = [{name: timed(call)[0] for name, call in calls.items()} for _ in range(1 + turns)]
    return {name: median(seconds[name] for seconds in rounds[1:]) for name in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prepared", type=Path, metavar="CASES", help="a folder of prepared cases")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="(default: all)")
    parser.add_argument("--turns", type=int, default=3, help="the median counts (default: 3)")
    parser.add_argument("-o", "--output", type=Path, default=Path("fit_in_program.csv"))
    args = parser.parse_args()
    warnings.simplefilter("ignore", jaxfit.InputWarning)
    table = Table(args.output)
    for case in read_folders(args.prepared, "fit", args.cases):
        seconds = seconds_of_each(case, args.turns)
        table.add(
            {"case": case.folder.name, **seconds, "ratio": seconds["flashvesper_s"] / seconds["jaxfit_s"]}
        )
    print(f"FlashVESPER's time over jaxfit's: {geometric_mean(row['ratio'] for row in table.rows):.3g}.")


if __name__ == "__main__":
    main()
