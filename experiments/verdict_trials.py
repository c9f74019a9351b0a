"""Fits whose answers are known, for verdict_calibration.py.

The sets share no structure. Two have experimental maps, and all have maps simulated from a chain and its
surroundings at 4-20 Å with noise. Where a prediction or another conformation of a complex is at hand, its
chains are the search models; the others are bent by smooth waves. Half of the simulated trials fit a chain
into a map that holds it, and the rest use an unrelated protein, a mirrored map or pure noise.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import gemmi
import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit import DensityMap, ops, read_map
from jaxfit.maps.simulation import simulate_density
from jaxfit.models.model import AtomicModel
from jaxfit.models.reading import model_from_structure
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION


class Complex(NamedTuple):
    family: str  # chains of another family count as unrelated
    reference: str  # the answer
    start: str | None = None  # a prediction or another conformation
    map: str | None = None
    resolution: float = 0.0  # of that map, in Å


SETS = {
    "calibration": [
        Complex("GroEL", "1oel_in_emd_1997.pdb", "1sx4_A.pdb", "emd_1997.map", 7),
        Complex("GroEL", "1oel_in_emd_1080.pdb", None, "emd_1080.map", 11.5),
        Complex("Pol II", "1wcm_in_emd_1883.pdb", None, "emd_1883.map", 20.9),
        Complex("HCN4", "6gyn.pdb", None, "emd_0093_masked.mrc", 3.4),
        Complex("VP6", "3j9s_in_emd_1461.pdb", "af2_vp6.pdb", "emd_1461_trimer.mrc", 3.8),
        Complex("ribosome", "3j6b_9.pdb", None, "emd_2566_chain9.mrc", 3.2),
        Complex("ribosome", "5no2.pdb"),
        Complex("RuvB", "7pbl.pdb"),
        Complex("NMDA receptor", "5iou.pdb", "5iov.pdb"),
    ],
    "held-out": [
        Complex("haemoglobin", "5ni1.cif", "4hhb.pdb", "emd_3488.map", 3.2),
        Complex("viral polymerase", "6yyt.pdb", "7d4f.pdb", "emd_11007_8bit.map", 2.9),
        Complex("secretase", "5fn5_in_box.pdb", "5fn3.pdb", "emd_3240_boxed.ccp4", 4.3),
        Complex("CMG", "5u8s.pdb", "5u8t.pdb"),
        Complex("Pol III", "5fkw.pdb", "5fkv.pdb"),
        Complex("V-ATPase", "5vox.pdb", "5voz.pdb"),
    ],
    "unseen": [
        Complex("adenylate kinase", "../formats/1ake.pdb"),
        Complex("rhodopsin", "../formats/3pqr.pdb"),
        Complex("capsid", "../formats/1f2n.cif"),
        Complex("mitoribosome", "../formats/6ydw_chainBj.cif"),
        Complex("5KHE", "../formats/5khe.cif"),
        Complex("armadillo", "../predictions/unc45_colabfold.pdb"),
        Complex("armadillo", "../predictions/AF-Q99959-F1-model_v4.cif"),
    ],
}
KINDS = ("right", "unrelated", "right", "mirrored", "right", "noise")
RESOLUTIONS, NOISES = (4, 6, 8, 10, 14, 20), (0.02, 0.05, 0.1, 0.2)  # Å; shares of the highest density
SHORTEST_CHAIN, STRANGERS_PER_MAP = 60, 16
SAME_PROTEIN = 0.7  # the least identity over the shorter chain; paralogues lie below it


@dataclass(frozen=True, eq=False)
class Chain:
    model: AtomicModel
    names: list[str]  # of the residues that have a Cα
    alphas: np.ndarray  # the indices of those atoms

    @property
    def trace_xyz(self) -> np.ndarray:
        return self.model.positions_xyz[self.alphas]


class Trial(NamedTuple):
    source: str
    kind: str
    experimental: bool
    resolution: float
    chain: Chain
    make_map: Callable[[], DensityMap]
    answers: list[Chain]

    def truths(self, rotations: np.ndarray, translations_xyz: np.ndarray) -> Iterator[str]:
        """For poses, best first: "right" if most Cα atoms are near those of a true copy that no better pose
        has taken; "partly" if a third are within 4 Å, as on one side of a hinge; and otherwise "wrong".
        """
        copies = {answer: pairs for answer in self.answers if (pairs := paired(self.chain, answer))}
        free = list(copies)
        for placed_xyz in self.chain.trace_xyz @ rotations.mT + translations_xyz[:, None]:
            errors = {
                answer: np.linalg.norm(placed_xyz[own] - answer.trace_xyz[theirs], axis=1)
                for answer, (own, theirs) in copies.items()
            }
            if near := [
                answer for answer in free if np.median(errors[answer]) < max(4, 0.4 * self.resolution)
            ]:
                free.remove(near[0])
                yield "right"
            else:
                yield "partly" if any(np.mean(error < 4) >= 1 / 3 for error in errors.values()) else "wrong"


@cache
def read_chains(data: Path, name: str) -> list[Chain]:
    structure = gemmi.read_structure(str(data / "models" / f"{name}.gz"))
    structure.remove_hydrogens()
    structure.remove_alternative_conformations()
    structure.remove_waters()
    structure.remove_empty_chains()
    return [
        chain_of(model_from_structure(structure, chains=[chain], name=f"{Path(name).name[:4]}_{chain}"))
        for chain in dict.fromkeys(chain.name for chain in structure[0])
    ]


def chain_of(model: AtomicModel) -> Chain:
    sites = enumerate(model.structure[0].all())
    alphas = {i: s.residue.name for i, s in sites if s.atom.name == "CA" and s.atom.element.name == "C"}
    return Chain(model, list(alphas.values()), np.array(list(alphas), int))


@cache
def paired(a: Chain, b: Chain, identity: float = SAME_PROTEIN) -> tuple[np.ndarray, np.ndarray] | None:
    """The indices of the Cα atoms that correspond, if the chains are the same protein."""
    if not b.names:
        return None
    found = gemmi.align_string_sequences(a.names, b.names, [], gemmi.AlignmentScoring("b"))
    if found.match_count < identity * min(len(a.names), len(b.names)):
        return None
    filled = np.array([list(found.add_gaps("x" * len(c.names), side)) for side, c in ((1, a), (2, b))]) != "-"
    return tuple((filled.cumsum(1) - 1)[:, filled.all(0)])


@cache
def proteins(data: Path, name: str) -> list[Chain]:
    """One chain of each protein."""
    different: list[Chain] = []
    for chain in read_chains(data, name):
        if len(chain.names) >= SHORTEST_CHAIN and not any(paired(chain, other) for other in different):
            different.append(chain)
    return different


def surroundings(
    chain: Chain, chains: list[Chain], resolution: float, noise: float, seed: int, kind: str
) -> DensityMap:
    """The map of all that is near the chain, where its own copies are whole or absent."""
    own_xyz, parts = chain.model.positions_xyz, []
    radius = 1.5 * np.linalg.norm(own_xyz.std(0)) + 12
    for other in chains:
        near = np.linalg.norm(other.model.positions_xyz - own_xyz.mean(0), axis=1) < radius
        kept = np.full_like(near, near.mean() > 0.15) if near.any() and paired(chain, other) else near
        parts.append(np.column_stack([other.model.positions_xyz, other.model.masses])[kept])
    noisy = noisy_map(np.concatenate(parts), resolution, noise, seed, signal=kind != "noise")
    return mirrored(noisy) if kind == "mirrored" else noisy


def noisy_map(
    atoms: np.ndarray, resolution: float, noise: float, seed: int, *, signal: bool = True
) -> DensityMap:
    """Of atoms (n, 4): x, y, z and mass."""
    density = simulate_density(atoms[:, :3], atoms[:, 3], resolution, resolution / 3)
    white = np.random.default_rng(seed).standard_normal(density.values_zyx.shape, np.float32)
    rough = ops.blur(white, 3 * SIGMA_PER_RESOLUTION, xp=np)
    rough *= noise * density.values_zyx.max() / rough.std()
    return replace(density, values_zyx=rough + density.values_zyx * signal)


def mirrored(density: DensityMap) -> DensityMap:
    return replace(density, values_zyx=density.values_zyx[::-1].copy())


def bent(chain: Chain, rng: np.random.Generator) -> Chain:
    """By waves 50 Å long, and up to 1.5 Å RMS."""
    positions_xyz = chain.model.positions_xyz
    waves = positions_xyz @ Rotation.random(rng=rng).as_matrix() * 2 * np.pi / 50 + rng.uniform(0, 7, 3)
    bend_xyz = np.sin(waves) * rng.uniform(0, 1.5) / np.sqrt(1.5)
    return replace(chain, model=replace(chain.model, positions_xyz=positions_xyz + bend_xyz))


def trials(data: Path, which: str, simulated: int, seed: int) -> Iterator[Trial]:
    """Those on experimental maps, then `simulated` others."""
    complexes, rng = SETS[which], np.random.default_rng([zlib.crc32(which.encode()), seed])

    def pick(options: list | tuple) -> object:
        return options[rng.integers(len(options))]

    def stranger(to: Complex) -> Chain:
        return pick(proteins(data, pick([c for c in complexes if c.family != to.family]).reference))

    for entry in (entry for entry in complexes if entry.map):
        read, answers = (
            partial(read_map, data / "maps" / f"{entry.map}.gz"),
            read_chains(data, entry.reference),
        )
        trial = partial(Trial, entry.map, experimental=True, resolution=entry.resolution)
        own = [chain for name in (entry.reference, entry.start) if name for chain in proteins(data, name)]
        for chain in own:
            yield trial("right", chain=chain, make_map=read, answers=answers)
        yield trial("mirrored", chain=own[0], make_map=lambda read=read: mirrored(read()), answers=[])
        for _ in range(STRANGERS_PER_MAP):
            yield trial("unrelated", chain=stranger(entry), make_map=read, answers=[])

    for number in range(simulated):
        entry, kind, resolution = pick(complexes), KINDS[number % len(KINDS)], pick(RESOLUTIONS)
        site, answers = pick(proteins(data, entry.reference)), read_chains(data, entry.reference)
        others = [c for c in proteins(data, entry.start) if paired(c, site)] if entry.start else []
        chain = stranger(entry) if kind == "unrelated" else others[0] if others else bent(site, rng)
        make_map = partial(surroundings, site, answers, resolution, pick(NOISES), number, kind)
        yield Trial(entry.reference, kind, False, resolution, chain, make_map, answers * (kind == "right"))
