"""Results from every process, for every process."""

from typing import Any

import jax
import numpy as np

from jaxfit.errors import PeerError
from jaxfit.parallel import cluster


def gather(tree: Any) -> Any:
    """Host arrays from all processes, stacked along a new first axis."""
    if jax.process_count() == 1:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)
    leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, tree))
    parts = cluster.joined_peers().exchange(b"".join(leaf.tobytes() for leaf in leaves))
    if len(set(map(len, parts))) > 1:
        raise PeerError("the processes are doing different work; give all the same inputs and options")
    stacked, offset = [], 0
    for leaf in leaves:
        rows = [np.frombuffer(part, leaf.dtype, leaf.size, offset).reshape(leaf.shape) for part in parts]
        stacked.append(np.stack(rows))
        offset += leaf.nbytes
    return jax.tree.unflatten(structure, stacked)
