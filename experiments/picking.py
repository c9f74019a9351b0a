"""`jaxfit pick` beside pytom-match-pick, and beside the plain FFT search, on a tomogram with known particles.

    python -m experiments.picking FOLDER --angle 7 --parts jaxfit pytom fft

FOLDER holds tomogram.mrc (protein dark), tilts.rawtlt, model.pdb and truth.csv, whose rows are x, y, z in Å
and a quaternion x, y, z, w. An empty folder is filled with a simulated tomogram of `--model`. The peer needs
`pip install pytom-match-pick` and an NVIDIA GPU.

A search is timed warm. jaxfit's takes in its templates, tiles and refinement, and pytom's runs from the first
to the last of its rotations, by its progress bar. `call_s` is a whole call of `jaxfit.pick` on a tomogram in
memory. A command is timed from start to end, with jaxfit's compiled programs kept from an earlier run.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gemmi
import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import jaxfit
from experiments.benchmarking import Table, timed
from jaxfit.io.maps import read_tomogram
from jaxfit.io.tilts import read_tilts
from jaxfit.jobs.pick import template_density
from jaxfit.jobs.pick_results import PickResult
from jaxfit.jobs.tile_search import Particle, make_plan
from jaxfit.maps.band import Band, as_kernel, ball, make_band, template_terms
from jaxfit.maps.tomogram import AMPLITUDE_CONTRAST, Imaging, whitening
from jaxfit.models.body import body_of_atoms
from jaxfit.ops.arrays import fft_size
from jaxfit.ops.correlation import sums_by_fft
from jaxfit.search.peaks import keep_many_apart
from jaxfit.studies.tomograms import USUAL_IMAGING, Simulated, agreement, simulate_tomogram

TOLERANCE = 50.0  # Å
COMPARED_VOXELS = 50_000  # the best of a score map, among which its best peaks lie


class Case:
    def __init__(self, folder: Path, defocus: float, angle: float | None) -> None:
        self.defocus, self.angle = defocus, angle
        self.path, self.tilts, self.model = (
            folder / name for name in ("tomogram.mrc", "tilts.rawtlt", "model.pdb")
        )
        self.tomogram, rows = read_tomogram(self.path), np.loadtxt(folder / "truth.csv", delimiter=",")
        self.voxel_size = self.tomogram.voxel_size
        self.truth = Simulated(
            self.tomogram, rows[:, :3] / self.voxel_size, Rotation.from_quat(rows[:, 3:]).as_matrix()
        )
        self.particle = Particle(body_of_atoms(jaxfit.read_model(self.model)), "model", np.eye(3)[None])

    def pick(self) -> PickResult:
        return jaxfit.pick(self.tomogram, self.model, self.tilts, defocus=self.defocus, angle=self.angle)

    def judged(self, star: Path) -> dict[str, float | None]:
        labels = [
            f"_rln{name}"
            for name in ("CoordinateX", "CoordinateY", "CoordinateZ", "AngleRot", "AngleTilt", "AnglePsi")
        ]
        rows = np.array([list(row) for row in gemmi.cif.read(str(star))[-1].find(labels)], float).reshape(
            -1, 6
        )
        rotations = Rotation.from_euler("ZYZ", rows[:, 3:], degrees=True).inv().as_matrix()
        return agreement(self.truth, rows[:, :3], rotations, TOLERANCE / self.voxel_size)


def simulate(folder: Path, model: str, defocus: float) -> None:
    atoms = jaxfit.read_model(model)
    imaging = Imaging(USUAL_IMAGING.tilts_deg, defocus)
    made = simulate_tomogram([atoms], 400, (250, 478, 462), 13.8, noise=0.5, imaging=imaging)
    folder.mkdir(parents=True, exist_ok=True)
    jaxfit.write_map(made.tomogram, folder / "tomogram.mrc")
    atoms.structure.write_minimal_pdb(str(folder / "model.pdb"))
    np.savetxt(folder / "tilts.rawtlt", imaging.tilts_deg, "%.2f")
    rows = np.hstack([made.positions_xyz * 13.8, Rotation.from_matrix(made.rotations).as_quat()])
    np.savetxt(folder / "truth.csv", rows, delimiter=",")


def run(*words: object) -> tuple[float, str]:
    """The seconds that a command takes, and what it prints."""
    seconds, done = timed(lambda: subprocess.run(list(map(str, words)), capture_output=True, text=True))
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return seconds, done.stdout + done.stderr


def jaxfit_row(case: Case, scratch: Path) -> dict[str, object]:
    words = [sys.executable, "-m", "jaxfit", "pick", case.path, case.model, "--tilts", case.tilts]
    words += ["--defocus", case.defocus, "-d", scratch / "jaxfit", "--overwrite"]
    first, command = (run(*words, *(["--angle", case.angle] if case.angle else []))[0] for _ in range(2))
    case.pick()
    search, result = timed(case.pick, repeats=3)
    memory = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9
    times = {
        "search_s": result.seconds["templates"] + result.seconds["search"],
        "call_s": search,
        "command_s": command,
        "first_command_s": first,
        "device_gb": memory,
    }
    return {
        "rotations": result.tomograms[0].details["rotations"],
        **times,
        **case.judged(scratch / "jaxfit/particles.star"),
    }


def pytom_rows(case: Case, scratch: Path, args: argparse.Namespace) -> list[dict[str, object]]:
    template, radius = template_density(case.particle, case.voxel_size), case.particle.radius
    # pytom turns an even box about the point between its middle voxels.
    dark = -jaxfit.ops.resample(template.values_zyx, template.values_zyx.shape, 1, (0.5,) * 3, xp=np)
    jaxfit.write_map(jaxfit.DensityMap(dark, case.voxel_size), scratch / "template.mrc")
    mask = "-b", len(template.values_zyx), "-r", round(radius / case.voxel_size), "-s", 1
    run("pytom_create_mask.py", *mask, "--voxel-size", case.voxel_size, "-o", scratch / "mask.mrc")
    files = "-v", case.path, "-t", scratch / "template.mrc", "-m", scratch / "mask.mrc"
    match, said = run(
        *("pytom_match_template.py", *files),
        *("-d", scratch, "-g", 0, "--angular-search", args.pytom_angle, "-a", case.tilts),
        *("--defocus", case.defocus, "--voltage", 300, "--spherical-aberration", 2.7),
        *("--amplitude-contrast", AMPLITUDE_CONTRAST, "--tomogram-ctf-model", "phase-flip"),
        *(f"--{option}" for option in args.pytom),
    )
    print(f"pytom matched in {match:.1f} s", flush=True)
    rotations, rate = re.findall(r"(\d+)/\1 \[[^\]]*?([\d.]+)it/s\]", said)[-1]
    rows = []
    for extra in [[], ["--tophat-filter"]][: 1 + args.tophat]:
        count = round(args.spare * len(case.truth.rotations))
        # Picks are kept half of this apart, which suits a particle that is not round.
        extraction, _ = run(
            *("pytom_extract_candidates.py", "-j", scratch / "tomogram_job.json", "-n", count, "-c", 0),
            *("--particle-diameter", 2 * radius, *extra),
        )
        times = {"search_s": int(rotations) / float(rate), "command_s": match + extraction, "match_s": match}
        row = {"options": " ".join([*args.pytom, *extra]), "rotations": int(rotations), **times}
        rows.append(row | case.judged(scratch / "tomogram_particles.star"))
    return rows


def plain_scores(
    tomogram: jaxfit.DensityMap, imaging: Imaging, particle: Particle, angle: float | None
) -> np.ndarray:
    """The score map by one FFT of the whole tomogram for each rotation: no tiles, and no estimates."""
    plan = make_plan(tomogram, imaging, particle, angle, "dark")
    if plan.grid.voxel_size != tomogram.voxel_size:
        sys.exit("this particle is searched on a coarser grid than the tomogram's; bin the tomogram first")
    box, noise, shape = plan.tiling.box, plan.noise, tomogram.values_zyx.shape
    band = jax.device_put(make_band(particle.body, noise, box, tomogram.voxel_size))
    borders = [(box // 2, fft_size(size + box) - size - box // 2) for size in shape]
    padded = jnp.pad(tomogram.values_zyx, borders, "symmetric")
    filtered = whitening(jnp.asarray(noise.power), plan.sign, shape_zyx=padded.shape, axes=noise.imaging.axes)
    terms = jnp.fft.rfftn(padded) * filtered

    @jax.jit
    def best_of_all(terms: jax.Array, band: Band, rotations: jax.Array) -> jax.Array:
        def improve(best: jax.Array, rotation: jax.Array) -> tuple[jax.Array, None]:
            kernel = as_kernel(band, template_terms(band, rotation), box)
            return jnp.maximum(best, sums_by_fft(terms[None], kernel, 0, shape_zyx=shape)), None

        return jax.lax.scan(improve, jnp.full(shape, -jnp.inf, np.float32), rotations)[0]

    weights, squares = ball(box) ** 2, jnp.fft.rfftn(jnp.fft.irfftn(terms, padded.shape) ** 2)
    variances = sums_by_fft(squares[None], weights / weights.sum(), 0, shape_zyx=shape) / noise.variance(1)
    best = best_of_all(terms, band, plan.rotations.astype(np.float32))
    return best / np.sqrt(np.maximum(variances, 1))


def best_peaks(scores_zyx: np.ndarray, particle: Particle, voxel_size: float, count: int) -> np.ndarray:
    """The best local maxima (count, 3), a radius apart and as far from the faces."""
    margin = int(np.ceil(particle.radius / voxel_size))
    inner = np.asarray(scores_zyx)[(slice(margin, -margin),) * 3]
    inner = np.where(inner < ndimage.maximum_filter(inner, 3), 0, inner)
    best = np.argpartition(-inner, min(COMPARED_VOXELS, inner.size - 1), axis=None)[:COMPARED_VOXELS]
    voxels = np.transpose(np.unravel_index(best[np.argsort(-inner.flat[best])], inner.shape))
    return margin + voxels[keep_many_apart(voxels, margin)[:count]]


def fft_row(case: Case) -> dict[str, object]:
    imaging, count = Imaging(tuple(sorted(read_tilts(case.tilts))), case.defocus), len(case.truth.rotations)
    seconds, plain = timed(
        lambda: np.asarray(plain_scores(case.tomogram, imaging, case.particle, case.angle))
    )
    scores = case.pick().tomograms[0].score_map().values_zyx
    theirs, ours = (best_peaks(one, case.particle, case.voxel_size, count) for one in (plain, scores))
    distances, errors = KDTree(ours).query(theirs)[0], abs(scores - plain)[tuple(ours.T)]
    same = {"same_voxel": np.mean(distances == 0), "within_two_voxels": np.mean(distances <= 2)}
    return {"search_s": seconds, "peaks": count, **same, "largest_score_difference": float(errors.max())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="to simulate a tomogram of, if the folder has none")
    parser.add_argument("--defocus", type=float, default=3.0)
    parser.add_argument("--angle", type=float, help="jaxfit's step between rotations")
    parser.add_argument("--pytom-angle", type=float, default=8, help="8° gives as many as jaxfit's 7°")
    parser.add_argument("--parts", nargs="+", choices=["jaxfit", "pytom", "fft"], default=["jaxfit", "pytom"])
    parser.add_argument("--pytom", nargs="*", default=["spectral-whitening"], help="its flags, without --")
    parser.add_argument("--tophat", action="store_true", help="also extract with pytom's top-hat filter")
    parser.add_argument("--spare", type=float, default=1.0, help="times the true number that pytom extracts")
    parser.add_argument("--output", type=Path, default=Path("outputs/picking.csv"))
    args = parser.parse_args()
    if not (args.folder / "tomogram.mrc").exists():
        simulate(
            args.folder, args.model or parser.error("the folder has no tomogram; give --model"), args.defocus
        )
    case, table = Case(args.folder, args.defocus, args.angle), Table(args.output)
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "jaxfit": lambda: [jaxfit_row(case, Path(scratch))],
            "pytom": lambda: pytom_rows(case, Path(scratch), args),
            "fft": lambda: [fft_row(case)],
        }
        for part in args.parts:
            for row in parts[part]():
                table.add({"case": args.folder.name, "program": part, **row})


if __name__ == "__main__":
    main()
