"""How often `confident` is right, and how often right is `confident`.

    python experiments/verdict_calibration.py DATA --set held-out -o verdicts.csv

DATA holds the models/ and maps/ named below. The limits were chosen on the two calibration sets; the
held-out set is a fresh draw of simulated trials from the same structures. Half of the simulated trials
fit a chain into a map that holds it; the rest use a wrong protein, a mirrored map or pure noise.
Simulated maps hold a chain and its surroundings at 4-20 Å with noise, and their models are bent.
"""

import argparse
import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gemmi
import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit.parallel import runtime

runtime.claim_cores()

from jaxfit.io.maps import read_map  # noqa: E402
from jaxfit.io.tables import write_csv  # noqa: E402
from jaxfit.jobs.fit import fit_body  # noqa: E402
from jaxfit.jobs.verdict import Evidence  # noqa: E402
from jaxfit.maps.envelope import make_target  # noqa: E402
from jaxfit.maps.simulation import simulate_density  # noqa: E402
from jaxfit.maps.twins import blur  # noqa: E402
from jaxfit.models.body import make_body  # noqa: E402
from jaxfit.ops.density_map import DensityMap  # noqa: E402
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION  # noqa: E402
from jaxfit.settings import Settings  # noqa: E402

# Structures to simulate from, then (experimental map, its structure, resolution).
SETS = {
    "calibration-1": (
        ["5no2", "5no2", "1gru"],
        [("emd_1997.map", "1oel_in_emd_1997", 7), ("emd_1080.map", "1oel_in_emd_1080", 11.5)],
    ),
    "calibration-2": (
        ["1wcm_in_emd_1883", "1wcm_in_emd_1883", "7pbl", "6gyn"],
        [
            ("emd_1883.map", "1wcm_in_emd_1883", 20.9),
            ("emd_0093_masked.mrc", "6gyn", 3.4),
            ("emd_2566_chain9.mrc", "3j6b_9", 3.2),
        ],
    ),
    "held-out": (["5no2", "5no2", "1wcm_in_emd_1883", "1wcm_in_emd_1883", "1gru", "7pbl", "6gyn"], []),
}
KINDS = ("right", "wrong protein", "right", "mirrored", "right", "noise")
RESOLUTIONS, NOISES = (4, 6, 8, 10, 14, 20), (0.02, 0.05, 0.1, 0.2)
Chain = dict[tuple[int, str, str], tuple[float, ...]]  # (number, residue, atom): x, y, z, mass


def read_chains(data: Path, name: str) -> list[Chain]:
    structure = gemmi.read_structure(str(data / "models" / f"{name}.pdb.gz"))
    structure.remove_hydrogens()
    structure.remove_waters()
    return [
        {(r.seqid.num, r.name, a.name): (*a.pos.tolist(), a.element.weight) for r in chain for a in r}
        for chain in structure[0]
    ]


def proteins(chains: list[Chain]) -> list[Chain]:
    return [chain for chain in chains if sum(key[2] == "CA" for key in chain) >= 60]


def atoms(chain: Chain) -> np.ndarray:
    return np.array(list(chain.values()))


def alike(a: Chain, b: Chain) -> bool:
    return len(a.keys() & b.keys()) > 0.8 * len(a)


def surroundings(
    chain: Chain, chains: list[Chain], resolution: float, noise: float, rng: np.random.Generator
) -> tuple[DensityMap, np.ndarray]:
    """The map of all near the chain, where its own copies are whole or absent; and that map's noise."""
    own = atoms(chain)[:, :3]
    radius, parts = 1.5 * np.linalg.norm(own.std(0)) + 12, []
    for other in chains:
        near = np.linalg.norm(atoms(other)[:, :3] - own.mean(0), axis=1) < radius
        parts.append(atoms(other)[np.full_like(near, near.mean() > 0.15) if alike(chain, other) else near])
    every = np.concatenate(parts)
    density = simulate_density(every[:, :3], every[:, 3], resolution, resolution / 3)
    rough = blur(rng.standard_normal(density.values_zyx.shape, np.float32), 3 * SIGMA_PER_RESOLUTION)
    rough *= noise * density.values_zyx.max() / rough.std()
    return replace(density, values_zyx=density.values_zyx + rough), rough


def trials(
    data: Path, which: str, count: int
) -> Iterator[tuple[str, str, DensityMap, float, Chain, list[Chain], np.ndarray]]:
    """Source, kind, map, resolution, the chain, the chains that count as right, and the bend of each atom."""
    names, experimental = SETS[which]
    chains = {
        name: read_chains(data, name) for name in {*names, *(entry[1] for entry in experimental), "5no2"}
    }
    rng = np.random.default_rng(list(SETS).index(which))

    def pick(options: list) -> object:
        return options[rng.integers(len(options))]

    def stranger(name: str) -> Chain:
        return pick(
            proteins(
                chains[
                    pick(
                        [
                            other
                            for other in names
                            if other[:4] != name[:4] and {other[:4], name[:4]} != {"1gru", "1oel"}
                        ]
                    )
                ]
            )
        )

    for file, name, resolution in experimental:
        density, different = read_map(data / "maps" / f"{file}.gz"), []
        for chain in proteins(chains[name]):
            different += [] if any(alike(chain, other) for other in different) else [chain]
        for chain in different:
            yield file, "right", density, resolution, chain, chains[name], np.zeros(3)
        yield (
            file,
            "mirrored",
            replace(density, values_zyx=density.values_zyx[::-1].copy()),
            resolution,
            different[0],
            [],
            np.zeros(3),
        )
        yield file, "wrong protein", density, resolution, stranger(name), [], np.zeros(3)

    for number in range(count):
        name, kind, resolution = pick(names), KINDS[number % len(KINDS)], pick(RESOLUTIONS)
        chain = pick(proteins(chains[name]))
        density, noise = surroundings(chain, chains[name], resolution, pick(NOISES), rng)
        values = {"mirrored": density.values_zyx[::-1].copy(), "noise": noise}.get(kind, density.values_zyx)
        chain = stranger(name) if kind == "wrong protein" else chain
        # A smooth bend of up to 1.5 Å RMS stands for the errors of a real model.
        waves = atoms(chain)[:, :3] @ Rotation.random(rng=rng).as_matrix() * 2 * np.pi / 50 + rng.uniform(
            0, 7, 3
        )
        bend = np.sin(waves) * rng.uniform(0, 1.5) / np.sqrt(1.5)
        yield (
            name,
            kind,
            replace(density, values_zyx=values),
            resolution,
            chain,
            chains[name] if kind == "right" else [],
            bend,
        )


def rows_of(data: Path, which: str, count: int) -> Iterator[dict[str, object]]:
    for trial, (source, kind, density, resolution, chain, truths, bend) in enumerate(
        trials(data, which, count)
    ):
        body = make_body(atoms(chain)[:, :3] + bend, atoms(chain)[:, 3])
        found = fit_body(make_target(density, resolution), body, Settings(), second_look=False)
        for rank, (rotation, shift) in enumerate(
            zip(*body.input_transforms(found.poses.take(slice(16))), strict=True)
        ):
            errors = [np.inf]
            for truth in (truth for truth in truths if alike(chain, truth)):
                mine, theirs = (
                    np.array([c[key][:3] for key in chain if key in truth]) for c in (chain, truth)
                )
                errors.append(np.sqrt(((mine @ rotation.T + shift - theirs) ** 2).sum(1).mean()))
            right = min(errors) < max(4, 0.4 * resolution)
            evidence = {
                name: round(float(values[rank]), 2) for name, values in found.evidence._asdict().items()
            }
            yield {
                "trial": trial,
                "source": source,
                "kind": kind,
                "resolution": resolution,
                "rank": rank + 1,
                "right": int(right),
                **evidence,
            }


def report(path: Path) -> None:
    with path.open() as file:
        rows = list(csv.DictReader(file))
    evidence = Evidence(*(np.array([float(row[name]) for row in rows]) for name in Evidence._fields))
    verdicts, right = np.array(evidence.verdicts()), np.array([row["right"] == "1" for row in rows])
    print(f"{int(rows[-1]['trial']) + 1} trials, {len(rows)} solutions")
    for verdict in np.unique(verdicts):
        print(verdict, "(wrong, right):", np.bincount(right[verdicts == verdict], minlength=2))
    confident = verdicts == "confident"
    print(f"{right[confident].mean():.1%} of confident fits are right")
    print(f"{confident[right].mean():.1%} of right fits are confident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--set", choices=SETS, required=True)
    parser.add_argument("--trials", type=int, default=120, help="simulated ones")
    parser.add_argument("-o", "--output", type=Path, required=True, help="if it exists, it is only summed up")
    args = parser.parse_args()
    if not args.output.exists():
        runtime.configure()
        write_csv(args.output, list(rows_of(args.data, args.set, args.trials)))
    report(args.output)


if __name__ == "__main__":
    main()
