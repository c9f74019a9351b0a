"""Rotations per second of each engine beside PowerFit 7's CUDA correlator, on one GPU.

    python experiments/search_speed.py 1gru.pdb.gz -o search_speed.csv

Chain A of PDB 1GRU is searched, by NCC + Laplacian, in a simulated map of the GroEL 14-mer. Times are
warm, and cover everything done for one template: its density, the choice of positions, and for lowrank
the basis, coefficients and rescoring. What is done once for a map is left out on both sides.
The slow sides (PowerFit, fft, pruned) are timed on the subset that the table states. Then lowrank's 20
best peaks are held to those of fft, over every `--check-step`th rotation. PowerFit needs a GPU.
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import numpy as np
from benchmarking import Table, timed

from jaxfit.jobs.candidates import Search, make_problem
from jaxfit.maps.boxes import cut_box
from jaxfit.maps.envelope import make_target
from jaxfit.maps.simulation import point_density
from jaxfit.maps.twins import blur
from jaxfit.models.body import make_body
from jaxfit.models.reading import read_model
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION
from jaxfit.ops.rotation_sets import icosahedral_rotations
from jaxfit.parallel import devices, runtime
from jaxfit.search import engines
from jaxfit.settings import Settings

CASES = {48: (5.9, 23.5), 96: (2.5, 10.0), 128: (2.8, 23.5), 256: (1.4, 20.0)}  # side: voxel, resolution
PEER_ROTATIONS = {48: 30720, 96: 6144, 128: 3072, 256: 384}  # about half a second of PowerFit
PEER_BATCHES = {48: (256, 1024), 96: (64, 256), 128: (32, 128), 256: (8, 32)}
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
    """At the better of two batch sizes, on the same grid, template and rotations."""
    import cupy
    from powerfit_em.correlators.cuda import CUDABatchedCorrelator

    shape, radius = density.values_zyx.shape, search.problem.radius
    template, mask = (
        np.roll(cut_box(c, np.zeros(3, int), shape), -radius, (0, 1, 2)) for c in search.problem.cubes
    )
    rotations = search.rotations[:: len(search.rotations) // count][:count].astype(np.float32)
    rates = []
    for batch_size in PEER_BATCHES[shape[0]]:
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
        abs(theirs.centres_xyz[:, None] - ours.centres_xyz).max(2) / found.problem.filtered.density.voxel_size
    )
    differences = abs(ours.scores[voxels.argmin(1)] - theirs.scores)
    return {"peak_voxels": float(voxels.min(1).max().round(2)), "peak_score": float(differences.max())}


def matrix_product_rate() -> float:
    """The machine's ceiling in operations per second, at the precision that lowrank's products use."""
    size, dtype = (8192, "float16") if devices.on_gpu() else (2048, "float32")
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return 2 * size**3 / timed(lambda: (matrix @ matrix).block_until_ready(), 7)[0]


def operations(search: Search) -> float:
    """For lowrank those of its products alone, which no implementation could avoid."""
    problem, count, details = search.problem, len(search.rotations), search.winners.details
    if search.engine != "lowrank":
        return engines.ENGINES[search.engine].operations(problem, count)
    return 2 * count * problem.position_count * (details["kernel_rank"] + 2 * details["weights_rank"])


def run_case(args: argparse.Namespace, side: int, table: Table, ceiling: float) -> None:
    voxel, resolution = CASES[side]
    density, chain = simulated_map(args.structure, side), read_model(args.structure, chains=["A"])
    target, settings = make_target(density, resolution), Settings(angle=args.angle, voxel=voxel)

    def search(engine: str, rotations: np.ndarray) -> Search:
        body = make_body(chain.positions_xyz, chain.masses)
        problem = make_problem(target, body, resolution, voxel, settings)
        return Search(body, problem, rotations, engine, engines.search(engine, problem, rotations, settings))

    every, peer = icosahedral_rotations(args.angle), None
    few = every[:: 1 + len(every) // (PEER_ROTATIONS[side] if devices.on_gpu() else 512)]
    for engine, rotations in (("lowrank", every), ("pruned", few), ("fft", few)):
        cold, _ = timed(partial(search, engine, rotations))
        warm, found = timed(partial(search, engine, rotations), 3 if engine == "lowrank" else 1)
        row = {"side": side, "voxel": voxel, "resolution": resolution, "engine": engine}
        row |= {"rotations": len(rotations), "positions": found.problem.position_count}
        row |= {"template_side": len(found.problem.cubes[0]), "cold_s": cold, "warm_s": warm}
        row |= {"per_s": len(rotations) / warm, "ceiling_per_s": ceiling}
        row |= {"over_floor": warm / (operations(found) / ceiling)}
        if devices.on_gpu():
            peer = peer or powerfit_rate(density, found, min(len(rotations), PEER_ROTATIONS[side]))
            row |= {"powerfit_per_s": peer, "ratio": row["per_s"] / peer}
        if engine == "lowrank" and args.check_step:
            checked = every[:: args.check_step]
            row |= {"checked_rotations": len(checked)}
            row |= peak_differences(search(engine, checked), search("fft", checked))
        table.add(row | found.winners.details)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("structure", type=Path, help="PDB 1GRU")
    parser.add_argument("-o", "--output", type=Path, default=Path("search_speed.csv"))
    parser.add_argument("--sides", type=int, nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--angle", type=float, default=5.0, help="5 gives 92,160 rotations")
    parser.add_argument("--check-step", type=int, default=1, help="0 leaves out the check of peaks")
    args = parser.parse_args()
    runtime.configure()
    table, ceiling = Table(args.output), matrix_product_rate()
    for side in args.sides:
        run_case(args, side, table, ceiling)


if __name__ == "__main__":
    main()
