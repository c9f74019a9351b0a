"""How well the side chains tell a protein from its relatives, and what that costs.

    python -m experiments.sequences SHARED deposited --cases 5NI1 6YYT cmg_3A
    python -m experiments.sequences SHARED ranking --cases 5NI1 6YYT
    python -m experiments.sequences SHARED relatives --cases 6GYN
    python -m experiments.sequences SHARED builds --cases hemoglobin_3A
    python -m experiments.sequences SHARED haemoglobin --cases A:4 B:4 A:auto

SHARED holds buildcases.py and its folder data/. A case is an entry of `ENTRIES`, or one of buildcases.py.

deposited    The verdicts on the deposited chains, and on their backbones with sequences of 45 % identity.
ranking      The rank of each chain's own sequence among 20,000, when its residues have no names.
relatives    Such a mutant goes through `build --in-place`, which bends it to suit its wrong side chains;
             without the 20,000 sequences, and with them.
builds       The verdicts on a right build, and the share of its time that they take, once all is compiled.
haemoglobin  EMD-3488 is built from one chain of 4HHB, without the 20,000 sequences and with them.

Mutations follow BLOSUM62. The sequences are those of all models in data/, and shuffled copies of them.
"""

import argparse
import json
import sys
import tarfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import gemmi
import numpy as np
from scipy.spatial import KDTree

import jaxfit
from experiments import loops
from experiments.atoms import prepared
from experiments.benchmarking import Table, timed
from jaxfit.api.calls import RunLog
from jaxfit.api.targets import load_target
from jaxfit.chemistry.completion import with_side_chains
from jaxfit.chemistry.residues import AMINO_ACIDS, COMPOSITION
from jaxfit.chemistry.results import ChainSequence
from jaxfit.models.model import AtomicModel
from jaxfit.models.reading import model_from_structure
from jaxfit.sequences.alignment import read_proteins
from jaxfit.sequences.checks import check_sequences

ENTRIES = loops.ENTRIES | {"3J9S": ("maps/emd_1461_trimer.mrc.gz", "models/3j9s_in_emd_1461.pdb.gz", 3.8)}
SEQUENCES, IDENTITY, MUTANTS = 20_000, 0.45, 5
RIGHT = 2.0  # Å within which a Cα of the right name must lie
Rows = Iterator[dict[str, object]]


class Deposited(NamedTuple):
    map: Path
    structure: gemmi.Structure
    resolution: float


def polymers(structure: gemmi.Structure) -> list[gemmi.ResidueSpan]:
    spans = (chain.get_polymer() for chain in structure[0])
    return [span for span in spans if span and span.check_polymer_type() == gemmi.PolymerType.PeptideL]


def sequence_of(structure: gemmi.Structure, polymer: gemmi.ResidueSpan) -> str:
    return gemmi.one_letter_code(structure.get_entity_of(polymer).full_sequence or polymer.extract_sequence())


@cache
def proteome(data: Path) -> dict[str, str]:
    structures = [gemmi.read_structure(str(path)) for path in sorted(data.glob("models/*"))]
    with tarfile.open(data / "library/afdb_sample.tar.xz") as archive:
        structures += [
            gemmi.read_structure_string(archive.extractfile(one).read()) for one in archive if one.isfile()
        ]
    real = {}
    for structure in structures:
        structure.setup_entities()
        real |= dict.fromkeys(sequence_of(structure, one) for one in polymers(structure))
    rng, texts = np.random.default_rng(0), list(real)
    shuffled = ("".join(rng.permutation(list(texts[n % len(texts)]))) for n in range(SEQUENCES - len(texts)))
    return {f"real_{n}": text for n, text in enumerate(texts)} | {
        f"shuffled_{n}": t for n, t in enumerate(shuffled)
    }


@cache
def substitutions() -> np.ndarray:
    """The chance of each change of amino acid. gemmi gives BLOSUM62 only through alignments."""
    scoring, flank = gemmi.AlignmentScoring("b"), ["TRP"] * 3

    def score(a: str, b: str) -> int:
        return gemmi.align_string_sequences([*flank, a, *flank], [*flank, b, *flank], [], scoring).score

    half_bits = np.array([[score(a, b) for b in AMINO_ACIDS] for a in AMINO_ACIDS])
    chances = COMPOSITION * 2 ** (half_bits / 2) * (1 - np.eye(len(AMINO_ACIDS)))
    return chances / chances.sum(1)[:, None]


def changed(structure: gemmi.Structure, seed: int | None) -> AtomicModel:
    """Mutated, or with no seed all UNK. A residue that changes keeps only its main chain."""
    structure, rng = structure.clone(), np.random.default_rng(seed)
    for polymer in polymers(structure):
        structure.get_entity_of(polymer).full_sequence = []
        for residue, draw in zip(polymer, rng.permutation(len(polymer)), strict=True):
            if seed is None:
                residue.name = "UNK"
            elif draw >= IDENTITY * len(polymer) and residue.name in AMINO_ACIDS:
                residue.name = rng.choice(AMINO_ACIDS, p=substitutions()[AMINO_ACIDS.index(residue.name)])
            else:
                continue
            for index in reversed(range(len(residue))):
                if residue[index].name not in loops.BACKBONE:
                    del residue[index]
    return model_from_structure(structure)


def share_right(models: Sequence[AtomicModel], true: Sequence[gemmi.ResidueSpan]) -> float:
    def alphas(spans: Sequence[gemmi.ResidueSpan]) -> list[list[float]]:
        """A fourth coordinate keeps the amino acids apart."""
        residues = (
            one for span in spans for one in span if one.name in AMINO_ACIDS and one.find_atom("CA", "*")
        )
        return [[*one["CA"][0].pos.tolist(), 100 * AMINO_ACIDS.index(one.name)] for one in residues]

    built = alphas([span for model in models for span in polymers(model.structure)])
    return float(np.mean(KDTree(built).query(alphas(true))[0] < RIGHT))


def tally(chains: Sequence[ChainSequence], prefix: str = "") -> dict[str, int]:
    counts = Counter(chain.verdict for chain in chains)
    return {prefix + verdict: counts[verdict] for verdict in ("agrees", "disagrees", "untested")}


class Benchmark(NamedTuple):
    data: Path
    folder: Path

    def case(self, name: str) -> dict:
        return json.loads((self.data / "builds.json").read_text())[name]

    def entry(self, name: str) -> Deposited:
        if name in ENTRIES:
            map_path, model_path, resolution = ENTRIES[name]
            return Deposited(self.data / map_path, loops.deposited(self.data / model_path), resolution)
        case = self.case(name)
        map_path = prepared(name, case, self.data, self.folder / name)["map"]
        return Deposited(map_path, loops.deposited(self.data / case["reference"]), case["resolution"])

    def deposited(self, name: str) -> Rows:
        map_path, structure, resolution = self.entry(name)
        check = partial(check_sequences, load_target(map_path, resolution, RunLog()))
        own = check([model_from_structure(structure)])
        mutants = [chain for seed in range(MUTANTS) for chain in check([changed(structure, seed)])]
        shifts = " ".join(f"{one.residues}{one.shift:+}" for chain in own for one in chain.out_of_register)
        yield {"resolution": resolution, **tally(own), **tally(mutants, "mutant_"), "out_of_register": shifts}

    def ranking(self, name: str) -> Rows:
        """The time is that of each chain by itself, from the prepared map and the sequences in memory."""
        (map_path, structure, resolution), given = self.entry(name), proteome(self.data)
        target, proteins = load_target(map_path, resolution, RunLog()), read_proteins(given)
        unnamed = changed(structure, None)
        for chain in structure[0]:
            if (
                polymer := chain.get_polymer()
            ) and polymer.check_polymer_type() == gemmi.PolymerType.PeptideL:
                alone = model_from_structure(unnamed.structure, chains=[chain.name])
                ask = partial(check_sequences, target, [alone], proteins)
                (first_s, _), (seconds, (found,)) = timed(ask), timed(ask)
                own = polymer.extract_sequence()
                is_true = [_identity(own, given[one.name]) > 0.95 for one in found.matches]
                yield {
                    "chain": chain.name,
                    "residues": found.residues,
                    "rank": is_true.index(True) + 1 if any(is_true) else None,
                    "nats": found.matches[0].nats,
                    "best_shuffled": max(
                        (m.nats for m in found.matches if "shuffled" in m.name), default=None
                    ),
                    "first_s": first_s,
                    "seconds": seconds,
                }

    def relatives(self, name: str) -> Rows:
        map_path, structure, resolution = self.entry(name)
        start = with_side_chains(changed(structure, 0))[0]
        yield from self._both_ways(
            partial(jaxfit.build, map_path, [start], resolution, in_place=True), polymers(structure)
        )

    def haemoglobin(self, name: str) -> Rows:
        """`right` is of the chains that the start is not."""
        (chain, copies), (map_path, structure, resolution) = name.split(":"), self.entry("5NI1")
        start = f"{self.data / 'models/4hhb.pdb.gz'}:{chain}", int(copies) if copies.isdigit() else copies
        others = polymers(structure)[chain == "A" :: 2]
        yield from self._both_ways(partial(jaxfit.build, map_path, [start], resolution), others)

    def _both_ways(self, build: partial, true: Sequence[gemmi.ResidueSpan]) -> Rows:
        for sequences in (None, proteome(self.data)):
            result = build(sequences=sequences)
            right = share_right([copy.model for copy in result.copies if copy.model], true)
            yield {"fasta": bool(sequences), **tally(result.validation.sequences), "right": right}

    def builds(self, name: str) -> Rows:
        arguments = prepared(name, self.case(name), self.data, self.folder / name)
        jaxfit.build(**arguments)
        seconds, result = timed(partial(jaxfit.build, **arguments))
        target = load_target(arguments["map"], result.resolution, RunLog())
        models = [copy.model for copy in result.copies if copy.model]
        asking_s, chains = timed(partial(check_sequences, target, models, for_nats=False), 3)
        yield {
            **tally(chains),
            "seconds": seconds,
            "asking_s": asking_s,
            "added": asking_s / (seconds - asking_s),
        }


def _identity(names: list[str], text: str) -> float:
    """The share of a chain's residues that a sequence has. Other entries of one protein count as true."""
    others = gemmi.expand_one_letter_sequence(text, gemmi.ResidueKind.AA)
    return gemmi.align_string_sequences(names, others, []).match_count / len(names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("part", choices=("deposited", "ranking", "relatives", "builds", "haemoglobin"))
    parser.add_argument("--cases", nargs="+", required=True)
    parser.add_argument("-d", "--directory", type=Path, default=Path("sequences"))
    options = parser.parse_args()
    sys.path.append(str(options.shared))
    warnings.simplefilter("ignore", jaxfit.InputWarning)
    benchmark = Benchmark(options.shared / "data", options.directory)
    table = Table(options.directory / f"sequences_{options.part}.csv")
    for name in options.cases:
        for row in getattr(benchmark, options.part)(name):
            table.add({"case": name, **row})


if __name__ == "__main__":
    main()
