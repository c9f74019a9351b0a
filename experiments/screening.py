"""Does `jaxfit screen` name the right protein, and how fast is it beside PowerFit's `powerfit_many`?

    python experiments/screening.py FITCASES.py ranks -o screen_ranks.csv
    python experiments/screening.py FITCASES.py speed -o screen_speed.csv     (needs a GPU)

The library is every chain of every model in the data folder beside FITCASES.py, each turned at random.
`ranks` cuts the density within 6 Å of each protein out of the simulated 30S ribosome (10 Å). `speed`
screens the whole of that map with both programs' defaults, each in a process of its own.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import gemmi
import numpy as np
from benchmarking import Table, ask, timed
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import jaxfit
from jaxfit.models.reading import model_from_structure
from jaxfit.models.writing import write_model
from jaxfit.parallel import runtime

RESOLUTION, ZONE = 10.0, 6.0
POWERFIT_MANY = """
import sys
from pathlib import Path
from powerfit_em.powerfit import powerfit_many
models = sorted(Path(sys.argv[3]).iterdir())
powerfit_many(Path(sys.argv[1]), float(sys.argv[2]), models, laplace=True, core_weighted=True, gpu="cuda:0")
"""


def write_library(data: Path, folder: Path, *, distinct: bool) -> int:
    folder.mkdir()
    rng, sequences = np.random.default_rng(0), set()
    for path in sorted((data / "models").iterdir()):
        structure = gemmi.read_structure(str(path))
        for chain in structure[0]:
            sequence = tuple(residue.name for residue in chain if residue.het_flag == "A")
            if sequence and not (distinct and sequence in sequences):
                sequences.add(sequence)
                model = model_from_structure(structure, chains=[chain.name])
                name = f"{path.name.split('.')[0]}_{chain.name}.pdb"
                write_model(model, folder / name, Rotation.random(rng=rng).as_matrix(), np.zeros(3))
    return len(list(folder.iterdir()))


def cut_out(density: jaxfit.DensityMap, positions_xyz: np.ndarray) -> jaxfit.DensityMap:
    corners = density.to_index_zyx(
        np.array([positions_xyz.min(0) - 2 * ZONE, positions_xyz.max(0) + 2 * ZONE])
    )
    first, last = np.maximum(corners, 0).astype(int)
    values = density.values_zyx[tuple(map(slice, first, last + 1))]
    distances, _ = KDTree(positions_xyz).query(
        density.to_xyz(np.moveaxis(np.indices(values.shape), 0, -1) + first)
    )
    return replace(density, values_zyx=values * (distances < ZONE), origin_xyz=tuple(density.to_xyz(first)))


def ranks(data: Path, scratch: Path, table: Table) -> None:
    runtime.claim_cores()
    density, library = (
        jaxfit.read_map(scratch / "map.mrc"),
        [jaxfit.read_model(p) for p in sorted((scratch / "library").iterdir())],
    )
    for chain in "DEFGHIJKMNOPQRSTZ":
        zone = cut_out(density, jaxfit.read_model(data / "models/5no2.pdb.gz", chains=[chain]).positions_xyz)
        ranking = jaxfit.screen(zone, library, RESOLUTION, solutions=1).ranking
        rank = [entry.name for entry in ranking].index(f"5no2_{chain}.pdb")
        rival = ranking[rank == 0]
        table.add(
            {
                "chain": chain,
                "models": len(library),
                "rank": rank + 1,
                "merit": ranking[rank].merit,
                "best_other": rival.name,
                "its_merit": rival.merit,
            }
        )
    print(sum(row["rank"] == 1 for row in table.rows), "of", len(table.rows), "rank first")


def speed(scratch: Path, count: int, limit: float, table: Table) -> None:
    inputs = [str(scratch / "map.mrc"), str(RESOLUTION), str(scratch / "library")]
    ours = [sys.executable, "-m", "jaxfit", "screen", *inputs, "-d", str(scratch / "out"), "--overwrite"]
    commands = {
        "jaxfit, first run": ours,
        "jaxfit": ours,
        "powerfit_many": [sys.executable, "-c", POWERFIT_MANY, *inputs],
    }
    for name, command in commands.items():
        row = {"program": name, "models": count}
        try:
            seconds, _ = timed(
                partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True, timeout=limit)
            )
            table.add(row | {"seconds": seconds, "models_per_s": count / seconds})
        except subprocess.TimeoutExpired:
            table.add(row | {"seconds": limit, "note": "stopped here, unfinished"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("judge", type=Path, metavar="FITCASES.py")
    parser.add_argument("what", choices=["ranks", "speed"])
    parser.add_argument("--distinct", action="store_true", help="keep one chain of each sequence")
    parser.add_argument("--limit", type=float, default=3600, help="seconds after which a program is stopped")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    data = args.judge.parent / "data"
    with tempfile.TemporaryDirectory() as scratch:
        ask(args.judge, "prepare", "ribo_s5", scratch)
        count = write_library(data, Path(scratch, "library"), distinct=args.distinct)
        if args.what == "ranks":
            ranks(data, Path(scratch), Table(args.output))
        else:
            speed(Path(scratch), count, args.limit, Table(args.output))


if __name__ == "__main__":
    main()
