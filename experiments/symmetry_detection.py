"""Does `find_symmetry(target, "auto")` name the right symmetry?

    python -m experiments.symmetry_detection DATA [--only REGEX] [--resolution-factor 1.4] [--seed 1]

DATA is the folder of public test data. This prints a row for each map of docs/maps.md. The simulated maps are
tilted, off-centre and noisy, in another way for each seed. tests/symmetry/test_symmetry.py uses them too.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

import jaxfit
from jaxfit.maps.envelope import make_target
from jaxfit.maps.simulation import grid_around, point_density
from jaxfit.ops.density_map import DensityMap
from jaxfit.studies.synthetic import synthetic_chain
from jaxfit.symmetry import Symmetry, find_symmetry

NOISE = 0.15  # white, as a share of the density at a typical atom
TWIST_TOLERANCE_DEG, RISE_TOLERANCE = 0.3, 0.01  # the latter as a share
KNOWN_MAPS = {
    "maps/emd_1997.map.gz": (7, "D7"),
    "maps/emd_1080.map.gz": (11.5, "D7"),
    "maps/emd_6824.map.gz": (5.8, "C4"),
    "maps/emd_0093_masked.mrc.gz": (3.4, "C4"),
    "maps/emd_1461_trimer.mrc.gz": (3.8, "C3"),
    "maps/emd_3488.map.gz": (3.2, "C2"),
    "maps/emd_1883.map.gz": (20.9, "C1"),
    "maps/emd_11007_8bit.map.gz": (2.9, "C1"),
    "maps/emd_3240_boxed.ccp4.gz": (4.3, "C1"),
    "faults/ring.mrc.gz": (12, "C6"),
    "faults/ring_noisy.mrc.gz": (12, "C6"),
    "faults/ring_mirrored.mrc.gz": (12, "C6"),
    "faults/ring_voxel_lost.mrc.gz": (12, "C6"),
    "faults/ring_with_bead.mrc.gz": (12, "C6"),
}
KNOWN_MODELS = [
    *(("7pbl", resolution, "C1") for resolution in (6, 10, 15, 23)),
    *(("5u8s", resolution, "C1") for resolution in (6, 15)),
    *(("1gru", resolution, "C7") for resolution in (8, 23)),
    *(("4hhb", resolution, "C2") for resolution in (6, 10)),
]


class Helix(NamedTuple):
    twist_deg: float
    rise: float
    cyclic_order: int = 1


class Simulated(NamedTuple):
    """A map, in which a point p of the structure lies at `rotation @ p + centre_xyz`."""

    density: DensityMap
    rotation: np.ndarray
    centre_xyz: np.ndarray


class Case(NamedTuple):
    name: str
    resolution: float
    truth: str | Helix
    make: Callable[[], DensityMap]


@cache
def subunit_xyz(seed: int = 0) -> np.ndarray:
    """The atoms of a chain about 35 Å across, centred and turned at random."""
    atoms_xyz = np.array([site.atom.pos.tolist() for site in synthetic_chain(100, seed=seed)[0].all()])
    return Rotation.random(rng=seed).apply(atoms_xyz - atoms_xyz.mean(0))


def oligomer_xyz(name: str, seed: int = 0) -> np.ndarray:
    """Copies of the subunit under a point group, as near the centre as leaves 28 Å between theirs."""
    group = Rotation.create_group(name).as_matrix()
    directions_xyz = Rotation.random(256, rng=seed).apply([1, 0, 0])
    gaps = np.sort(np.linalg.norm(directions_xyz @ group.mT - directions_xyz, axis=2), axis=0)[1]
    return np.concatenate((subunit_xyz(seed) + directions_xyz[gaps.argmax()] * 28 / gaps.max()) @ group.mT)


def capsid_xyz(radius: float, seed: int = 0) -> np.ndarray:
    """An icosahedral shell of many subunits, which is nearly a sphere."""
    group, kept_xyz = Rotation.create_group("I").as_matrix(), np.full((1, 3), np.inf)
    atoms_xyz = []
    for turn in Rotation.random(400, rng=seed):
        centres_xyz = group @ turn.apply([radius, 0, 0])
        gaps = np.linalg.norm(np.vstack([kept_xyz, centres_xyz]) - centres_xyz[0], axis=1)
        if np.sort(gaps)[1] > 22:
            kept_xyz = np.vstack([kept_xyz, centres_xyz])
            atoms_xyz += list(turn.apply(subunit_xyz(seed) + np.array([radius, 0, 0])) @ group.mT)
    return np.concatenate(atoms_xyz)


def filament_xyz(helix: Helix, radius: float, length: float, seed: int = 0, flat: bool = False) -> np.ndarray:
    """Subunits along z. A `flat` one is a single layer, like a strand of an amyloid."""
    atoms_xyz = subunit_xyz(seed)
    if flat:
        atoms_xyz = atoms_xyz[abs(atoms_xyz[:, 2]) < 4] * [1.6, 1.1, 0.15]
    count = round(length / helix.rise)
    steps = np.repeat(np.arange(count) - (count - 1) / 2, helix.cyclic_order)
    angles_deg = steps * helix.twist_deg + np.arange(len(steps)) * 360 / helix.cyclic_order
    turns = Rotation.from_rotvec(np.outer(angles_deg, [0, 0, 1]), degrees=True).as_matrix()
    shifts_xyz = np.outer(steps, [0, 0, helix.rise])[:, None]
    return np.concatenate((atoms_xyz + np.array([radius, 0, 0])) @ turns.mT + shifts_xyz)


def smooth_xyz(shape: str, seed: int = 0) -> np.ndarray:
    """A fine lattice that fills a shell, a tube, a rod, or a micelle with a subunit in it."""
    points_xyz = np.stack(np.meshgrid(*[np.arange(-100, 100.1, 2)] * 3), axis=-1).reshape(-1, 3)
    radii, heights = np.hypot(*points_xyz.T[:2]), points_xyz[:, 2]
    inside = {
        "shell": abs(np.hypot(radii, heights) - 45) < 10,
        "tube": abs(radii - 30) < 9,
        "rod": (radii < 25) & (abs(heights) < 50),
        "micelle": np.hypot(radii / 50, heights / 25) < 1,
    }[shape]
    # The steps of the lattice's surface have cubic symmetry, which the jitter hides.
    points_xyz = points_xyz[inside] + np.random.default_rng(seed).normal(0, 0.4, (inside.sum(), 3))
    return np.vstack([points_xyz, subunit_xyz(seed) + 8]) if shape == "micelle" else points_xyz


def simulate(
    atoms_xyz: np.ndarray, resolution: float, seed: int = 0, *, box: float | None = None, noise: float = NOISE
) -> Simulated:
    """Tilted and off-centre, in a cube of side `box` Å, or else in a box that holds it all."""
    rng, voxel_size = np.random.default_rng(seed), resolution / 3
    rotation, centre_xyz = Rotation.random(rng=rng).as_matrix(), rng.uniform(-50, 50, 3)
    atoms_xyz = atoms_xyz @ rotation.T + centre_xyz
    if box:
        corners_xyz = centre_xyz + box * (rng.uniform(-0.06, 0.06, 3) + np.array([[-0.5], [0.5]]))
        grid = grid_around(corners_xyz, voxel_size, 0)
    else:
        corners_xyz = np.stack([atoms_xyz.min(0), atoms_xyz.max(0) + rng.uniform(0, 25, 3)])
        grid = grid_around(corners_xyz, voxel_size, 2 * resolution)
    density = point_density(atoms_xyz, np.ones(len(atoms_xyz)), resolution, like=grid)
    values = density.values_zyx
    sigma = noise * np.sum(values**2) / values.sum()
    noisy = values + sigma * rng.standard_normal(values.shape, np.float32)
    return Simulated(replace(density, values_zyx=noisy), rotation, centre_xyz)


def simulated_cases(seed: int) -> Iterator[Case]:
    def case(
        name: str, resolution: float, truth: str | Helix, atoms: Callable[[], np.ndarray], **options: float
    ) -> Case:
        return Case(name, resolution, truth, lambda: simulate(atoms(), resolution, seed, **options).density)

    for name in (
        *(f"C{order}" for order in (2, 3, 4, 5, 7, 8, 11, 13, 17, 24)),
        "D2",
        "D3",
        "D6",
        "D11",
        *"TOI",
    ):
        yield case(f"oligomer {name}", 8, name, partial(oligomer_xyz, name, seed))
    for name in ("C3", "D2", "T", "I"):
        yield case(f"oligomer {name}, noise 1", 8, name, partial(oligomer_xyz, name, seed), noise=1)
    yield case("capsid, 300³ voxels", 4, "I", partial(capsid_xyz, 150, seed), box=398)
    yield case("capsid", 15, "I", partial(capsid_xyz, 150, seed))
    actin = Helix(-166.6, 27.5)
    for name, resolution, helix, radius, length, options in (
        ("actin-like", 8, actin, 16, 500, {"box": 220}),
        ("actin-like, noise 1", 8, actin, 16, 500, {"box": 220, "noise": 1}),
        ("actin-like, 7 subunits", 8, actin, 16, 190, {}),
        ("actin-like, other hand", 15, Helix(166.6, 27.5), 16, 500, {"box": 260}),
        ("TMV-like", 6, Helix(22.03, 1.408), 65, 450, {"box": 230}),
        ("TMV-like, short", 8, Helix(-22.03, 1.408), 65, 140, {}),
        ("pilus-like", 8, Helix(87.3, 10.4), 22, 400, {"box": 180}),
        ("sheath with C6", 10, Helix(18.3, 32, 6), 40, 450, {"box": 230}),
        ("tube with C3, short", 8, Helix(-41, 14, 3), 38, 170, {}),
    ):
        yield case(name, resolution, helix, partial(filament_xyz, helix, radius, length, seed), **options)
    for name, helix, length, options in (
        ("amyloid-like", Helix(-1.2, 4.8), 320, {"box": 160}),
        ("amyloid-like with C2, short", Helix(0.8, 4.75, 2), 120, {}),
        ("amyloid-like, staggered pair", Helix(179.4, 2.4), 320, {"box": 160}),
    ):
        yield case(name, 3.5, helix, partial(filament_xyz, helix, 24, length, seed, flat=True), **options)
    for shape in ("shell", "tube", "rod", "micelle"):
        yield case(f"smooth {shape}", 10, "C1", partial(smooth_xyz, shape, seed), box=130)


def real_cases(data: Path, seed: int) -> Iterator[Case]:
    def of_model(entry: str, resolution: float) -> DensityMap:
        model = jaxfit.read_model(data / "models" / f"{entry}.pdb.gz")
        return simulate(model.positions_xyz, resolution, seed).density

    for path, (resolution, truth) in KNOWN_MAPS.items():
        yield Case(Path(path).name.split(".")[0], resolution, truth, partial(jaxfit.read_map, data / path))
    for entry, resolution, truth in KNOWN_MODELS:
        yield Case(f"model {entry}", resolution, truth, partial(of_model, entry, resolution))


def is_right(found: Symmetry, truth: str | Helix) -> bool:
    if isinstance(truth, str) or found.twist_deg is None or found.rise is None:
        return found.name == truth
    return (
        abs(found.twist_deg - truth.twist_deg) < TWIST_TOLERANCE_DEG
        and abs(found.rise / truth.rise - 1) < RISE_TOLERANCE
        and found.cyclic_order == truth.cyclic_order
    )


def in_words(symmetry: str | Helix) -> str:
    if isinstance(symmetry, str):
        return symmetry
    cyclic = f", C{symmetry.cyclic_order}" if symmetry.cyclic_order > 1 else ""
    return f"{symmetry.twist_deg:.2f}°, {symmetry.rise:.3f} Å{cyclic}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="", help="the maps whose names match this")
    parser.add_argument("--resolution-factor", type=float, default=1.0, help="misstate each resolution")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    print("| Map | Å | Truth | Found | Correlation |\n|---|---|---|---|---|")
    outcomes = []
    for case in (*real_cases(options.data, options.seed), *simulated_cases(options.seed)):
        if re.search(options.only, case.name):
            found = find_symmetry(
                make_target(case.make(), case.resolution * options.resolution_factor), "auto"
            )
            outcomes.append(is_right(found, case.truth))
            words = in_words(
                Helix(found.twist_deg, found.rise, found.cyclic_order) if found.rise else found.name
            )
            words += "" if outcomes[-1] else " (wrong)"
            correlation = "" if found.name == "C1" else f"{found.correlation:.2f}"
            cells = case.name, f"{case.resolution:g}", in_words(case.truth), words, correlation
            print("|", " | ".join(cells), "|", flush=True)
    print(f"\n{sum(outcomes)} of {len(outcomes)} are right.")


if __name__ == "__main__":
    main()
