"""How often a `confident` body is the right protein, in assemblies of look-alikes.

    python -m experiments.paralogue_trials DATA --set unseen -o paralogues.csv

`--part 3/16` runs a sixteenth of the trials, and several outputs that exist already are only summed up.

A map is simulated from all the chains of a family, at 3-25 Å and with noise. The placer of `assemble` or of
`build` is then given every protein, with or without numbers of copies, or only one of them. The starting
models are other conformations where there are any, and are otherwise bent by smooth waves. Predicted
paralogues, which have no complex, are laid side by side in a ring of four.
"""

import argparse
import csv
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gemmi
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from experiments.verdict_trials import Chain, bent, chain_of, noisy_map, paired, read_chains
from jaxfit import DensityMap
from jaxfit.api.molecules import load_molecules, load_rigid_molecules, with_copies
from jaxfit.io.writing import write_csv
from jaxfit.jobs.job import Job
from jaxfit.jobs.place import place_molecules
from jaxfit.maps.envelope import make_target
from jaxfit.models.model import AtomicModel
from jaxfit.models.placement import untie
from jaxfit.models.reading import model_from_structure
from jaxfit.runtime import process
from jaxfit.runtime.monitor import Monitor
from jaxfit.settings import Settings

LIBRARY = "library/afdb_sample.tar.xz"


class Family(NamedTuple):
    reference: str  # the answer; or the library, if the chains are predictions
    start: str | None
    chains: tuple[str, ...]


FAMILIES = {
    "calibration": {
        "haemoglobin": Family("5ni1.cif", "4hhb.pdb", tuple("ABCD")),
        "MCM": Family("5u8s.pdb", "5u8t.pdb", tuple("234567")),
        "A0A1D1VA91": Family(LIBRARY, None, ("A0A1D1VA91", "A0A1D1VK98")),
        "A0A1D1UM97": Family(LIBRARY, None, ("A0A1D1UM97", "A0A1D1UPC3")),
    },
    "unseen": {
        "V1 head": Family("5vox.pdb", "5voz.pdb", tuple("ABCDEF")),
        "NMDA receptor": Family("5iou.pdb", "5iov.pdb", tuple("ABCD")),
        "tubulin": Family(LIBRARY, None, ("A0A1D1VWK4", "A0A1D1VIZ5")),
        "PACRG": Family(LIBRARY, None, ("I7M317_D1", "I7MLV6_D3")),
        "A0A1D1UFB4": Family(LIBRARY, None, ("A0A1D1UFB4", "A0A1D1VV90")),
        "A0A1D1VC31": Family(LIBRARY, None, ("A0A1D1VC31", "A0A1D1VJ87")),
        "A0A1D1UYN6": Family(LIBRARY, None, ("A0A1D1UYN6", "A0A1D1V9C3")),
        "A0A1D1UFP4": Family(LIBRARY, None, ("A0A1D1UFP4", "A0A1D1UGB4")),
    },
}
GIVEN = ("all, counted", "all, open", "all, counted", "one, open")
RESOLUTIONS, NOISES = (3, 4, 6, 8, 12, 16, 20, 25), (0.02, 0.05, 0.1)  # Å; shares of the highest density
SAME_PROTEIN, SURE_PLDDT, TOUCHING = 0.95, 70, 3.0  # an identity; and Å between atoms


class Trial(NamedTuple):
    family: str
    command: str
    given: str
    resolution: float
    noise: float
    seed: int
    answers: list[Chain]
    starts: list[tuple[Chain, int]]  # one of each protein, and its true number of copies

    def make_map(self) -> DensityMap:
        atoms = np.concatenate([np.c_[one.model.positions_xyz, one.model.masses] for one in self.answers])
        return noisy_map(atoms, self.resolution, self.noise, self.seed)

    def models(self) -> list[tuple[AtomicModel, int | str]]:
        chosen = self.starts if self.given.startswith("all") else [self.starts[self.seed % len(self.starts)]]
        return [(chain.model, count if "counted" in self.given else "auto") for chain, count in chosen]

    def rows(self) -> Iterator[dict[str, object]]:
        """One for each body that is placed, and one for each site that is left empty."""
        target = make_target(self.make_map(), self.resolution)
        if self.command == "build":
            molecules = load_molecules(self.models())
        else:
            molecules = load_rigid_molecules(with_copies(self.models(), 1, "assemble"), None, None)
        job = Job(molecules, target, target, None, lambda: None, (), Settings(), 0, Monitor())
        placements = untie(place_molecules(job).placements)
        facts = dict(zip(self._fields[:6], self, strict=False))
        for one in placements:
            placed = chain_of(one.model())
            yield facts | {
                "model": one.molecule.name,
                "verdict": one.finding.verdict,
                "truth": self.truth(placed),
            }
        for _ in self.answers[len(placements) :]:
            yield facts | {"model": "", "verdict": "unplaced", "truth": ""}

    def truth(self, placed: Chain) -> str:
        """It is right if most Cα atoms are near those of a true copy, and a look-alike in another's site."""
        for answer in self.answers:
            if pairs := paired(placed, answer, SAME_PROTEIN):
                errors = np.linalg.norm(placed.trace_xyz[pairs[0]] - answer.trace_xyz[pairs[1]], axis=1)
                if np.median(errors) < max(4, 0.4 * self.resolution):
                    return "right"
        nearest = min(self.answers, key=lambda one: KDTree(one.trace_xyz).query(placed.trace_xyz)[0].mean())
        return "wrong" if paired(placed, nearest, SAME_PROTEIN) else "look-alike"


@cache
def predictions(data: Path) -> dict[str, Chain]:
    """The sure residues of those that the families name."""
    wanted = {name for families in FAMILIES.values() for one in families.values() for name in one.chains}
    chains = {}
    with tarfile.open(data / LIBRARY) as archive:
        for member in archive:
            if (name := Path(member.name).stem) in wanted and (file := archive.extractfile(member)):
                structure = gemmi.read_structure_string(file.read(), format=gemmi.CoorFormat.Pdb)
                gemmi.Selection(f";b<{SURE_PLDDT}").remove_selected(structure)
                structure.remove_empty_chains()
                chains[name] = chain_of(model_from_structure(structure, name=name))
    return chains


def moved(chain: Chain, positions_xyz: np.ndarray) -> Chain:
    return replace(chain, model=replace(chain.model, positions_xyz=positions_xyz))


def side_by_side(chains: list[Chain], rng: np.random.Generator) -> list[Chain]:
    """Each is turned at random, and pushed out from the middle until it only touches those before it."""
    placed: list[Chain] = []
    for chain, angle in zip(chains, np.linspace(0, 2 * np.pi, len(chains), endpoint=False), strict=True):
        xyz = Rotation.random(rng=rng).apply(chain.model.positions_xyz - chain.trace_xyz.mean(0))
        others = KDTree(np.concatenate([np.zeros((1, 3)), *(one.model.positions_xyz for one in placed)]))
        while others.query(xyz, distance_upper_bound=TOUCHING)[0].min() < TOUCHING:
            xyz += (np.cos(angle), np.sin(angle), 0)
        placed.append(moved(chain, xyz))
    return placed


def chains_of(data: Path, family: Family, rng: np.random.Generator) -> tuple[list[Chain], list[Chain]]:
    """Of the answer, and those that the starting models are taken from."""
    if family.start is None:
        proteins = [predictions(data)[name] for name in family.chains]
        return side_by_side([bent(one, rng) for one in proteins * 2], rng), proteins
    answers, starts = (
        [one for one in read_chains(data, name) if one.model.name.rpartition("_")[2] in family.chains]
        for name in (family.reference, family.start)
    )
    return answers, starts


def trials(data: Path, which: str, count: int, seed: int) -> Iterator[Trial]:
    families, rng = FAMILIES[which], np.random.default_rng([zlib.crc32(which.encode()), seed])
    for number in range(count):
        name, given = list(families)[number % len(families)], GIVEN[rng.integers(len(GIVEN))]
        answers, candidates = chains_of(data, families[name], rng)
        starts: list[tuple[Chain, int]] = []
        for chain in candidates:
            if not any(paired(chain, other, SAME_PROTEIN) for other, _ in starts):
                starts.append((chain, sum(bool(paired(chain, one, SAME_PROTEIN)) for one in answers)))
        command = ("assemble", "build")[rng.integers(2)]
        resolution, noise = float(rng.choice(RESOLUTIONS)), float(rng.choice(NOISES))
        yield Trial(name, command, given, resolution, noise, number, answers, starts)


def report(title: str, rows: list[dict[str, str]]) -> None:
    counts = Counter((row["verdict"], row["truth"]) for row in rows)
    both = counts["confident", "right"]
    confident, right = (sum(word in key for key in counts.elements()) for word in ("confident", "right"))
    print(f"{title}: {len({row['seed'] for row in rows})} trials, {len(rows)} sites")
    print(f"  {both} of {confident} confident bodies are right; {both} of {right} right ones are confident")
    print("  " + ", ".join(f"{count} {' '.join(key).strip()}" for key, count in sorted(counts.items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--set", choices=FAMILIES, required=True)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--part", default="1/1", metavar="I/N")
    parser.add_argument("-o", "--output", type=Path, nargs="+", required=True)
    args = parser.parse_args()
    if not args.output[0].exists():
        process.claim_cores()
        process.configure()
        part, parts = map(int, args.part.split("/"))
        found: list[dict[str, object]] = []
        for trial in list(trials(args.data, args.set, args.trials, args.seed))[part - 1 :: parts]:
            process.make_room_for_programs()
            found += trial.rows()
            write_csv(args.output[0], found)
    if args.part == "1/1":
        rows = [row for path in args.output for row in csv.DictReader(path.read_text().splitlines())]
        report("Every protein given", [row for row in rows if row["given"].startswith("all")])
        alone = [row for row in rows if row["given"].startswith("one")]
        report("One given, at 3-8 Å", [row for row in alone if float(row["resolution"]) <= 8])
        report("One given, at 12-25 Å", [row for row in alone if float(row["resolution"]) > 8])


if __name__ == "__main__":
    main()
