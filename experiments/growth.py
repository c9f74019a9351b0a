"""How the cost grows with the length of a chain, and with the number of different chains.

    python -m experiments.growth -o growth.csv

The chains are synthetic. One of 500 or 5,000 residues is a block of domains, and is split into them. Ten or
a hundred of 120 residues lie side by side in a simulated map at 8 Å, and `jaxfit assemble` places them.
Each command runs twice, and the second run counts.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import jaxfit
from experiments.benchmarking import Table, timed
from jaxfit.maps.simulation import simulate_density
from jaxfit.models.domains import split_chain
from jaxfit.models.model import write_model
from jaxfit.models.molecule import make_molecule
from jaxfit.models.reading import model_from_structure
from jaxfit.studies.synthetic import synthetic_chain

DOMAIN_RESIDUES = 125
RESOLUTION, VOXEL, NOISE = 8.0, 2.0, 0.05  # Å, Å, and a share of the highest density
SPACING = 38.0  # Å between the chains, which then touch


def lattice_xyz(count: int) -> np.ndarray:
    """The first points of a cubic lattice."""
    return SPACING * np.array(list(np.ndindex(*[int(np.ceil(count ** (1 / 3)))] * 3))[:count])


def splitting(residues: int) -> dict[str, float]:
    count, anchors_xyz = residues // DOMAIN_RESIDUES, []
    for seed, place_xyz in enumerate(lattice_xyz(count)):
        domain = make_molecule(model_from_structure(synthetic_chain(DOMAIN_RESIDUES, seed=seed)))
        anchors_xyz.append(domain.anchors_xyz + place_xyz)
    seconds, tree = timed(partial(split_chain, np.arange(residues), np.concatenate(anchors_xyz), None), 7)
    return {"seconds": seconds, "found": len(tree.leaves)}


def assembling(count: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    models = [model_from_structure(synthetic_chain(seed=seed)) for seed in range(count)]
    placed_xyz = [
        Rotation.random(rng=rng).apply(model.positions_xyz) + place_xyz
        for model, place_xyz in zip(models, lattice_xyz(count), strict=True)
    ]
    masses = np.concatenate([model.masses for model in models])
    density = simulate_density(np.concatenate(placed_xyz), masses, RESOLUTION, VOXEL)
    noise = NOISE * density.values_zyx.max() * rng.standard_normal(density.values_zyx.shape, np.float32)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jaxfit.write_map(replace(density, values_zyx=density.values_zyx + noise), folder / "map.mrc")
        for number, model in enumerate(models):
            write_model(model, folder / f"{number}.pdb")
        words = ["assemble", "map.mrc", str(RESOLUTION), *(f"{n}.pdb" for n in range(count)), "-d", "out"]

        def run() -> "os.struct_rusage":
            command = [sys.executable, "-m", "jaxfit", *words, "--overwrite"]
            return os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)[2]

        seconds, usage = [timed(run) for _ in range(2)][-1]
        with (folder / "out/bodies.csv").open(encoding="utf-8") as file:
            confident = sum(row["verdict"] == "confident" for row in csv.DictReader(file))
    used = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
    return {"seconds": seconds, "found": confident, **used}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("growth.csv"))
    table = Table(parser.parse_args().output)
    for measure, sizes in ((assembling, (10, 100)), (splitting, (500, 5000))):
        for size in sizes:
            table.add({"work": measure.__name__, "size": size, **measure(size)})


if __name__ == "__main__":
    main()
