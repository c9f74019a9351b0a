"""A model in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import gemmi
import numpy as np


@dataclass(frozen=True, eq=False)
class AtomicModel:
    """The selected atoms of one model; the arrays follow the order of `structure[0].all()`."""

    structure: gemmi.Structure
    positions_xyz: np.ndarray  # (atoms, 3), float64
    masses: np.ndarray  # (atoms,), in Da; 0 for atoms that are moved but do not shape the template
    name: str = "model"
    file_format: Literal["pdb", "cif"] = "pdb"  # what a fit of this model is written as
    warnings: tuple[str, ...] = ()
