"""Rotations per second of each engine beside PowerFit 7's CUDA correlator, on one GPU.

    python experiments/search_speed.py 1gru.pdb.gz -o search_speed.csv

Chain A of PDB 1GRU is searched, by NCC + Laplacian, in a simulated map of the GroEL 14-mer. Times are
warm, and cover everything done for one template: its density, the choice of positions, and for lowrank
the basis, coefficients and rescoring. What is done once for a map is left out on both sides.
"""

import argparse
from pathlib import Path

import numpy as np
from benchmarking import Table, timed

from jaxfit import runtime
from jaxfit.containers import DensityMap
from jaxfit.core.body import make_body, point_density
from jaxfit.core.filters import SIGMA_PER_RESOLUTION, blur, cut_box
from jaxfit.core.rotations import icosahedral_rotations
from jaxfit.core.target import make_target
from jaxfit.io.models import read_model
from jaxfit.jobs.candidates import Search, make_problem
from jaxfit.search import engines, fft
from jaxfit.settings import Settings

CASES = {48: (5.9, 23.5), 96: (2.5, 10.0), 128: (2.8, 23.5), 256: (1.4, 20.0)}  # side: voxel, resolution
PEAKS, NOISE = 20, 0.02


def simulated_map(structure: Path, side: int) -> DensityMap:
    voxel, resolution = CASES[side]
    ring = read_model(structure, chains=list("ABCDEFGHIJKLMN"))
    origin = (ring.positions_xyz.min(0) + ring.positions_xyz.max(0) - voxel * side) / 2
    grid = DensityMap(np.empty((side,) * 3), voxel, tuple(origin))
    values = point_density(ring.positions_xyz, ring.masses, resolution, like=grid).values_zyx
    noise = np.random.default_rng(0).standard_normal(values.shape, np.float32)
    noise = blur(noise, SIGMA_PER_RESOLUTION * resolution / voxel)
    return DensityMap(values / values.max() + NOISE * noise / noise.std(), voxel, grid.origin_xyz)


def powerfit_rate(density: DensityMap, search: Search, count: int) -> float:
    """At the best of several batch sizes, on the same grid, template and rotations."""
    import cupy
    from powerfit_em.correlators.cuda import CUDABatchedCorrelator

    shape, radius = density.values_zyx.shape, search.problem.radius
    template, mask = (
        np.roll(cut_box(c, np.zeros(3, int), shape), -radius, (0, 1, 2)) for c in search.problem.cubes
    )
    rotations = search.rotations[:: len(search.rotations) // count][:count].astype(np.float32)
    rates = []
    for batch_size in (8, 32) if shape[0] > 128 else (32, 128, 512):
        stream = cupy.cuda.Stream()
        correlator = CUDABatchedCorrelator(
            density.values_zyx, template, rotations, mask, stream, True, batch_size
        )
        correlator.scan()
        rates.append(count / timed(correlator.scan)[0])
        del correlator
        cupy.get_default_memory_pool().free_all_blocks()
    return max(rates)


def peak_differences(found: Search, reference: Search) -> dict[str, float]:
    """Each of the reference's best peaks against the nearest of the other engine's best."""
    ours, theirs = (search.poses(search.peaks(PEAKS)) for search in (found, reference))
    voxels = (
        abs(theirs.centres_xyz[:, None] - ours.centres_xyz).max(2) / found.problem.level.density.voxel_size
    )
    differences = abs(ours.scores[voxels.argmin(1)] - theirs.scores)
    return {"peak_voxels": float(voxels.min(1).max().round(2)), "peak_score": float(differences.max())}


def run_case(structure: Path, side: int, table: Table, *, check: bool) -> None:
    voxel, resolution = CASES[side]
    density, chain = simulated_map(structure, side), read_model(structure, chains=["A"])
    target, settings = make_target(density, resolution), Settings(angle=5, voxel=voxel)

    def search(engine: str, rotations: np.ndarray) -> Search:
        body = make_body(chain.positions_xyz, chain.masses)
        problem = make_problem(target, body, resolution, voxel, settings)
        return Search(body, problem, rotations, engine, engines.search(engine, problem, rotations, settings))

    every = icosahedral_rotations(5.0)
    subset = {48: 30720, 96: 6144, 128: 3072, 256: 384}[side]  # about half a second of PowerFit
    counts = {
        "lowrank": len(every),
        "pruned": len(every) if side < 256 else 15360,
        "fft": min(len(every), 4 * subset),
    }
    peer = reference = None
    for engine, count in counts.items():
        rotations = every[np.linspace(0, len(every) - 1, count).astype(int)]
        first, _ = timed(lambda e=engine, r=rotations: search(e, r))
        warm, found = timed(lambda e=engine, r=rotations: search(e, r), 5 if engine == "lowrank" else 1)
        peer = peer or powerfit_rate(density, found, subset)
        row = {"side": side, "voxel": voxel, "resolution": resolution, "engine": engine, "rotations": count}
        row |= {"first_s": first, "warm_s": warm, "per_s": count / warm, "powerfit_per_s": peer}
        row |= {
            "ratio": count / warm / peer,
            "powerfit_rotations": subset,
            "positions": found.problem.position_count,
        }
        row |= {
            "template_side": len(found.problem.cubes[0]),
            "box_voxels": int(np.prod(fft.box_shape(found.problem))),
        }
        if check and count == len(every) and engine != "fft":
            reference = reference or search("fft", every)
            row |= peak_differences(found, reference)
        table.add(row | found.winners.details)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("structure", type=Path, help="PDB 1GRU")
    parser.add_argument("-o", "--output", type=Path, default=Path("search_speed.csv"))
    parser.add_argument("--sides", type=int, nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument(
        "--no-check", action="store_true", help="skip the full fft search that peaks are held to"
    )
    args = parser.parse_args()
    runtime.configure()
    table = Table(args.output)
    for side in args.sides:
        run_case(args.structure, side, table, check=not args.no_check)


if __name__ == "__main__":
    main()
