"""What the names of symmetries stand for."""

import math
import re

import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit.errors import InputError
from jaxfit.maps.symmetry.geometry import Screw

POINT_GROUP = r"[CD][1-9]\d?|[TOI]"
HIGHEST_ORDER = 99  # that a name can have
LEAST_RISE = 0.25  # Å; below that of wide tubes, which have a hundred subunits to a turn


def check_symmetry_name(name: str) -> None:
    """Raise `InputError` unless `find_symmetry` knows the name."""
    if not isinstance(name, str) or not re.fullmatch(rf"AUTO|HELICAL(:.*)?|{POINT_GROUP}", name.upper()):
        raise InputError(
            f"the symmetry {name!r} is unknown; "
            "use auto, C2, C3, ..., D2, D3, ..., T, O, I, helical or helical:TWIST,RISE"
        )
    stated_screw(name)


def stated_screw(name: str) -> Screw | None:
    """The numbers of `helical:TWIST,RISE`, or None for a name that has none."""
    if ":" not in name:
        return None
    try:
        twist_deg, rise = map(float, name.partition(":")[2].split(","))
    except ValueError:
        twist_deg = rise = math.nan
    if not (math.isfinite(twist_deg) and LEAST_RISE <= rise < math.inf):
        raise InputError(
            f"the symmetry {name!r} needs a twist in degrees and a rise of at least {LEAST_RISE} Å; "
            "write it like helical:-166.6,27.5"
        )
    return Screw(math.radians(twist_deg), rise)


def point_group(name: str) -> np.ndarray:
    """The group's rotations (n, 3, 3) by increasing angle, so the identity is first."""
    if not re.fullmatch(POINT_GROUP, name.upper()):
        raise InputError(f"the symmetry {name!r} is unknown; use C2, C3, ..., D2, D3, ..., T, O or I")
    group = Rotation.create_group(name.upper())
    return group[np.argsort(group.magnitude().round(6), kind="stable")].as_matrix()
