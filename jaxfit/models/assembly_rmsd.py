"""How far the copies of an assembly lie from their true places."""

import numpy as np
from jaxtyping import ArrayLike, Real

from jaxfit.errors import InputError


def assembly_rmsd(
    placed_xyz: Real[ArrayLike, "copies atoms 3"], reference_xyz: Real[ArrayLike, "true_copies atoms 3"]
) -> float:
    """The RMSD in place of copies of a chain, each assigned a reference copy so that it is least.

    If the counts differ, only the pairs of the smaller count are measured: a missing copy costs nothing,
    so report the counts too. With no copy at all, the RMSD is infinite.

    Args:
        placed_xyz: The copies to judge.
        reference_xyz: The true ones, with the same atoms.
    """
    from scipy.optimize import linear_sum_assignment

    placed, reference = np.asarray(placed_xyz, float), np.asarray(reference_xyz, float)
    if placed.shape[:1] == (0,) or reference.shape[:1] == (0,):
        return float("inf")
    if placed.ndim != 3 or placed.shape[1:] != reference.shape[1:] or placed.shape[2] != 3 or not placed.size:
        raise InputError(
            f"the assemblies have shapes {placed.shape} and {reference.shape}; "
            "give both as (copies, atoms, 3), with the same atoms"
        )
    mean_squares = np.array([((reference - copy) ** 2).sum(2).mean(1) for copy in placed])
    if not np.isfinite(mean_squares).all():
        raise InputError("an assembly has coordinates that are not finite; remove those atoms")
    return float(np.sqrt(mean_squares[linear_sum_assignment(mean_squares)].mean()))
