"""Find the symmetry that a name asks for."""

from jaxfit.maps.symmetry.helices import HelixSearch
from jaxfit.maps.symmetry.names import check_symmetry_name, stated_screw
from jaxfit.maps.symmetry.point_groups import PointGroupSearch
from jaxfit.maps.symmetry.result import Symmetry
from jaxfit.maps.symmetry.specimen import Specimen
from jaxfit.maps.target import Target


def find_symmetry(target: Target, name: str) -> Symmetry:
    """Where a symmetry lies in a map.

    Args:
        target: The map.
        name: In any case, "auto" for the highest symmetry that the map really has, which may be C1.
            Otherwise Cn, Dn, T, O, I, "helical" or "helical:TWIST,RISE" in degrees and Å. That symmetry
            is then placed where it fits best, and `correlation` says how well.
    """
    check_symmetry_name(name)
    name, specimen = name.upper(), Specimen(target)
    point_groups = PointGroupSearch(specimen)
    if name.startswith("HELICAL"):
        return HelixSearch(specimen, point_groups.roundest).helix(stated_screw(name)).symmetry
    if name != "AUTO":
        return point_groups.named(name)
    helices = HelixSearch(specimen, point_groups.roundest)
    if helices.is_helical() and (found := helices.helix()).agreement.real:
        return found.symmetry
    return point_groups.highest()
