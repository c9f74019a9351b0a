"""Names of archive entries: EMD-1234, pdb:1abc and af:P12345."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Accession:
    """One entry of EMDB, the PDB or AlphaFold DB."""

    archive: Literal["emdb", "pdb", "af"]
    code: str

    @property
    def kind(self) -> Literal["map", "model"]:
        return "map" if self.archive == "emdb" else "model"

    def __str__(self) -> str:
        return f"EMD-{self.code}" if self.archive == "emdb" else f"{self.archive}:{self.code}"


def parse_accession(source: str | os.PathLike[str]) -> Accession | None:
    """The entry that `source` names, unless a local file has that name."""
    text = os.fspath(source)
    if os.path.isfile(text):  # noqa: PTH113 - pathlib raises on names that are too long
        return None
    flags = re.IGNORECASE | re.ASCII
    if match := re.fullmatch(r"emdb?[-_:](\d{4,6})", text, flags):
        return Accession("emdb", match[1])
    if match := re.fullmatch(r"pdb:(?:pdb_0000)?(\d[a-z\d]{3})|pdb:(pdb_[a-z\d]{8})", text, flags):
        return Accession("pdb", (match[1] or match[2]).lower())
    if match := re.fullmatch(r"af:([a-z][a-z\d]{5,9}(?:-\d{1,3})?)", text, flags):
        return Accession("af", match[1].upper())
    return None
