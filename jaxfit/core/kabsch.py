"""The released path of the superposition functions."""

from jaxfit.models.assembly_rmsd import assembly_rmsd
from jaxfit.ops.superposition import kabsch, rmsd

__all__ = ["assembly_rmsd", "kabsch", "rmsd"]
