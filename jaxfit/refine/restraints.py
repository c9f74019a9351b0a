"""Terms that hold points at a distance, under any move: bonds, clashes and cross-links.

A point rides on one of the move's frames, which may be bodies, residues or atoms. On the device, a vector
has its three components on the first axis.
"""

from collections.abc import Iterable, Sequence, Sized
from itertools import product
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxfit.models.body import Operators
from jaxfit.models.links import Carrier, Link, Site
from jaxfit.ops.arrays import XpArray, round_up
from jaxfit.ops.vectors import square
from jaxfit.refine.moves import HasFrames, Table
from jaxfit.runtime.devices import single_type

Tree = TypeVar("Tree")

LEAST_ROWS = 1024  # all small tables have one size
LINK_SLACK = 0.7  # of a cross-link's limit; most true links are shorter than this, and cost nothing
LINK_SCALE = 1 / 6  # of the limit; a link at its limit then costs 1.4, and one of twice that length 4.1
FIXED = -1  # in place of a frame, for a point that does not move


class Distances(NamedTuple):
    """Springs between pairs of points. One that is e Å too long or too short costs

        stiffness × (√(1 + e²) − 1).

    That is stiffness × e²/2 near the right length, but linear far out, so that a bond across a gap draws its
    residues in without tearing their domain away. A clash is a spring that only pushes.
    """

    frames: Table  # (2, pairs)
    lengths: Table  # Å
    pushing: Table  # the stiffness where a pair is closer than that
    pulling: Table  # and where it is further apart
    offsets_xyz: Table | None = None  # (3, 2, pairs), for points that are not their frames' origins
    operators: Table | None = None  # (3, 4, 2, pairs), for points that are symmetry mates of those

    def __call__(self, move: HasFrames) -> Array:
        ends_xyz = move.at(self.frames, self.offsets_xyz)
        if self.operators is not None:
            ends_xyz = operated(self.operators, ends_xyz)
        excess = jnp.sqrt(square(ends_xyz[:, 0] - ends_xyz[:, 1]) + 1e-6) - self.lengths
        rounded = excess**2 / (jnp.sqrt(1 + excess**2) + 1)  # the same, without cancelling digits
        return jnp.sum(jnp.where(excess < 0, self.pushing, self.pulling) * rounded)


class Crosslinks(NamedTuple):
    """Cross-links as a term. One of length d and limit D costs, in nats,

        log(1 + (max(d − 0.7 D, 0) / (D / 6))²).

    That is minus the log of a Cauchy tail: a link that is far too long pulls less and less, so a false one
    cannot drag a body away. Each link has several pairs of ends, of which the nearest counts.
    """

    frames: Table  # (2, pairs, links); short lists of pairs repeat their first
    offsets_xyz: Table  # (3, 2, pairs, links); for a FIXED end, its place in the map
    mates: Table  # (3, 4, pairs, links): the symmetry operator that is applied to the second end
    limits: Table  # (links,), in Å

    def __call__(self, move: HasFrames) -> Array:
        return jnp.sum(self.costs(self.ends_xyz(move)))

    def take(self, links: ArrayLike | None) -> "Crosslinks":
        return jax.tree.map(lambda field: field[..., links], self)

    def ends_xyz(self, move: HasFrames) -> Array:
        """Shape (3, 2, pairs, links)."""
        moved_xyz = move.at(jnp.maximum(self.frames, 0), self.offsets_xyz)
        return jnp.where(self.frames == FIXED, self.offsets_xyz, moved_xyz)

    def costs(self, ends_xyz: Array, is_present: ArrayLike = True) -> Array:
        """Of each link, by the nearest of its pairs that are present; nothing if none is."""
        second_xyz = operated(self.mates, ends_xyz[:, 1])
        nearest = jnp.where(is_present, square(ends_xyz[:, 0] - second_xyz), np.inf).min(0)
        lengths = jnp.sqrt(jnp.where(nearest < np.inf, nearest, 0) + 1e-6)
        return jnp.log1p((jnp.maximum(lengths / self.limits - LINK_SLACK, 0) / LINK_SCALE) ** 2)


class Ends(NamedTuple):
    """One pair of points that a cross-link may join."""

    frames: tuple[int, int]
    offsets_xyz: np.ndarray  # (2, 3)
    mate: int = 0


def crosslinks_between(pairs: dict[Link, list[Ends]], mates: Operators) -> Crosslinks:
    width = round_up(max(map(len, pairs.values()), default=1))
    rows = [pair for own in pairs.values() for pair in own + own[:1] * (width - len(own))]
    shape = len(pairs), width
    return Crosslinks(
        np.reshape([pair.frames for pair in rows], (*shape, 2)).astype(np.int32).T,
        np.reshape([pair.offsets_xyz for pair in rows], (*shape, 2, 3)).T,
        mates.matrices[[pair.mate for pair in rows]].reshape(*shape, 3, 4).transpose(2, 3, 1, 0),
        np.array([link.row.max_distance for link in pairs]),
    )


def ends_on_bodies(link: Link, carriers: Sequence[Carrier], mate_count: int) -> list[Ends]:
    """For rigid bodies: all pairs that can move, and the nearest of those that cannot.

    There are none if that one is within the limit already. A carrier's row is its frame, in which it gives
    its positions; one with no row is fixed, and has all its mates among the carriers.
    """

    def points(sites: Sequence[Site]) -> list[tuple[int, np.ndarray]]:
        return [
            (FIXED if carrier.row is None else carrier.row, position_xyz)
            for site, carrier in product(sites, carriers)
            if carrier.model == site.model and (position_xyz := carrier.position_of(site)) is not None
        ]

    movable, rigid = [], []
    for (a, a_xyz), (b, b_xyz) in product(points(link.first), points(link.second)):
        for mate in range(1 if FIXED in (a, b) else mate_count):
            pair = Ends((a, b), np.array([a_xyz, b_xyz]), mate)
            if mate or a != b:
                movable.append(pair)
            elif length := np.linalg.norm(a_xyz - b_xyz):  # a residue is not linked to itself
                rigid.append((length, pair))
    if not (movable and rigid):
        return movable
    length, nearest = min(rigid, key=lambda entry: entry[0])
    return [*movable, nearest] if length > link.row.max_distance else []


def operated(operators: Table, points_xyz: XpArray) -> XpArray:
    """Each of the points (3, ...) under its own operator (3, 4, ...), in JAX or NumPy."""
    x, y, z = points_xyz
    return operators[:, 0] * x + operators[:, 1] * y + operators[:, 2] * z + operators[:, 3]


def joined(tables: Sequence[Tree], *, at_least: int = LEAST_ROWS, per_octave: int = 2) -> Tree:
    """Along the last axis, in 32 bits, and padded with zeros to one of a few sizes, which share programs."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        rows, dtype = sum(one.shape[-1] for one in arrays), single_type(np.result_type(*arrays))
        whole = np.zeros((*arrays[0].shape[:-1], round_up(max(rows, at_least), per_octave=per_octave)), dtype)
        np.concatenate(arrays, axis=-1, out=whole[..., :rows], casting="unsafe")
        return whole

    return jax.tree.map(join, *tables)


def starts_of(arrays: Iterable[Sized]) -> np.ndarray:
    """Where each would start if all were joined, and last where they would end."""
    return np.cumsum([0, *map(len, arrays)])


def columns(vectors: Table, index: Table) -> Array:
    """`vectors[:, index]`, read so that the components of each entry lie together in memory."""
    return jnp.moveaxis(jnp.asarray(vectors).T.at[index].get(mode="promise_in_bounds"), -1, 0)
