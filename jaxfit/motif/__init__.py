"""Motif discovery in DNA and protein sequences. The names in `__all__` are its public surface."""

from jaxfit.motif.find import find_motifs
from jaxfit.motif.results import Motif, MotifResult, Site

__all__ = ["Motif", "MotifResult", "Site", "find_motifs"]
