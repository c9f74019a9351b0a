"""A map's point group or helical symmetry, and the copies of a pose that it implies.

docs/maps.md has the method and the conventions.
"""

from jaxfit.symmetry.find import find_symmetry
from jaxfit.symmetry.operators import Symmetry, check_symmetry_name, point_group

__all__ = ["Symmetry", "check_symmetry_name", "find_symmetry", "point_group"]
