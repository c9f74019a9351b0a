"""Poses sorted into groups that can share one turned template."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.search.half_turns import Orbits

GROUP = 8  # poses; for more, XLA would not keep all their sums in registers


class Groups(NamedTuple):
    """The rotations of a group's poses are all images of one leader, as half_turns.py calls them."""

    numbers: Any  # (groups,): 0, 1, 2, ..., by which a device tells its groups from the copies that pad them
    ranks: Any  # (groups,): how many different leaders come before its own
    rotations: Any  # (groups, 3, 3): the leader
    flat_positions: Any  # (groups, GROUP)
    images: Any  # (groups, GROUP): each pose's half turn; None if the leaders have no other images


def group_poses(
    flat_positions: np.ndarray, rotation_indices: np.ndarray, orbits: Orbits, leaders: np.ndarray
) -> tuple[Groups, np.ndarray]:
    """The groups, and the slot that each pose has among them. `leaders` holds the leaders' matrices.

    For example, with groups of 2, poses a to e with the leaders 1, 0, 1, 1, 0 become (b, e), (a, c) and
    (d, spare). A spare slot holds the first position, and its score is never read.
    """
    leader_indices = orbits.leader_of.take(rotation_indices)
    pose_counts = np.bincount(leader_indices)
    used = np.flatnonzero(pose_counts)
    pose_counts = pose_counts[used]
    group_counts = -(-pose_counts // GROUP)
    spare_counts = GROUP * group_counts - pose_counts
    spares_before = np.cumsum(spare_counts) - spare_counts

    # A pose's slot is its place in the sorted list, plus the spare slots of all earlier leaders.
    slots = np.empty(len(flat_positions), np.intp)
    slots[_stable_order(leader_indices)] = np.arange(len(slots)) + np.repeat(spares_before, pose_counts)
    ranks = np.repeat(np.arange(len(used), dtype=np.int32), group_counts)

    def in_slots(values: np.ndarray) -> np.ndarray:
        filled = np.full(GROUP * len(ranks), values[0])
        filled[slots] = values
        return filled.reshape(-1, GROUP)

    groups = Groups(
        numbers=np.arange(len(ranks), dtype=np.int32),
        ranks=ranks,
        rotations=leaders.take(used[ranks], axis=0),
        flat_positions=in_slots(flat_positions),
        images=in_slots(orbits.image_of.take(rotation_indices)) if len(orbits.indices) > 1 else None,
    )
    return groups, slots


def group_on_device(
    flat_positions: jax.Array,
    rotation_indices: jax.Array,
    pose_count: jax.Array,
    orbits: Orbits,
    leaders: jax.Array,
) -> tuple[Groups, jax.Array]:
    """`group_poses` for a GPU, which sorts far sooner than its host. Only the first poses are real.

    There is room for the groups of any poses, and copies of the last group fill it up.
    """
    size, beyond = len(flat_positions), len(leaders)
    capacity = size // GROUP + min(size, beyond)
    places = jnp.arange(size, dtype=jnp.int32)
    keys = jnp.where(places < pose_count, orbits.leader_of[rotation_indices], beyond)
    keys, order = jax.lax.sort((keys, places), num_keys=1)

    # Going down the sorted poses, a group begins with each new leader, and after every GROUP of its poses.
    is_new = jnp.diff(keys, prepend=-1) > 0
    members = (places - jax.lax.cummax(jnp.where(is_new, places, 0))) % GROUP
    numbers, ranks = (jnp.cumsum(flags, dtype=jnp.int32) - 1 for flags in (members == 0, is_new))
    sorted_slots = jnp.where(keys < beyond, numbers * GROUP + members, capacity * GROUP)
    last = numbers[pose_count - 1]
    kept = jnp.minimum(jnp.arange(capacity, dtype=jnp.int32), last)

    def in_slots(values: jax.Array) -> jax.Array:
        filled = jnp.full(capacity * GROUP, values[0]).at[sorted_slots].set(values, mode="drop")
        return filled.reshape(capacity, GROUP)[kept]

    groups = Groups(
        numbers=kept,
        ranks=in_slots(ranks)[:, 0],
        rotations=leaders[in_slots(keys)[:, 0]],
        flat_positions=in_slots(flat_positions[order]),
        images=in_slots(orbits.image_of[rotation_indices[order]]) if len(orbits.indices) > 1 else None,
    )
    return groups, jnp.zeros_like(places).at[order].set(sorted_slots, unique_indices=True)


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """`np.argsort(keys, kind="stable")` for keys of 32 bits, but several times as fast.

    Each key goes into the high half of a 64-bit integer and its index into the low half. A plain sort
    then orders both.
    """
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF
