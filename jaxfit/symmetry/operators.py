"""Axes, screws and operators in space, the names of symmetries, and a symmetry as it lies in a map."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit.errors import InputError
from jaxfit.models.body import Operators, Poses

GOLDEN_ANGLE_RAD = np.pi * (3 - np.sqrt(5))  # its multiples fall into step with no order of symmetry
POINT_GROUP = r"[CD][1-9]\d?|[TOI]"
HIGHEST_ORDER = 99  # that a name can have
LEAST_RISE = 0.25  # Å; below that of wide tubes, which have a hundred subunits to a turn


class Screw(NamedTuple):
    """A right-handed turn about an axis, with a shift along it."""

    twist_rad: float
    rise: float  # Å


class Axis(NamedTuple):
    order: int
    direction_xyz: np.ndarray


class Frame(NamedTuple):
    """Where a symmetry lies: its own point p is at `rotation @ p + centre_xyz`, and its axis is its own z."""

    rotation: np.ndarray  # (3, 3)
    centre_xyz: np.ndarray

    @property
    def axis_xyz(self) -> np.ndarray:
        return self.rotation[:, 2]

    def to_own(self, points_xyz: np.ndarray) -> np.ndarray:
        return (points_xyz - self.centre_xyz) @ self.rotation

    def heights(self, points_xyz: np.ndarray) -> np.ndarray:
        return points_xyz @ self.axis_xyz - self.centre_xyz @ self.axis_xyz

    def radii(self, points_xyz: np.ndarray) -> np.ndarray:
        return np.hypot(*(self.rotation.T[:2] @ points_xyz.T - (self.centre_xyz @ self.rotation)[:2, None]))

    def place(self, own_rotations: np.ndarray, rises: np.ndarray | float = 0.0) -> Operators:
        """Rotations (n, 3, 3) about the frame's centre, each followed by a shift along its axis."""
        rotations = self.rotation @ own_rotations @ self.rotation.T
        shifts_xyz = np.outer(rises, self.axis_xyz)
        return Operators(rotations, self.centre_xyz - rotations @ self.centre_xyz + shifts_xyz)

    def repeat(self, screw: Screw, multiples: np.ndarray) -> Operators:
        return self.place(turns_about_z(multiples * screw.twist_rad), multiples * screw.rise)

    def moved(self, own_turn_rad: np.ndarray, own_shift: np.ndarray) -> "Frame":
        """Turned by a rotation vector and shifted, both along the frame's own axes."""
        turn = Rotation.from_rotvec(own_turn_rad).as_matrix()
        return Frame(self.rotation @ turn, self.centre_xyz + self.rotation @ own_shift)


def frame_along(axis_xyz: np.ndarray, centre_xyz: np.ndarray) -> Frame:
    return Frame(Rotation.align_vectors(axis_xyz, [0.0, 0.0, 1.0])[0].as_matrix(), centre_xyz)


def turns_about_z(angles_rad: np.ndarray) -> np.ndarray:
    """Shape (..., 3, 3) for angles (...)."""
    cos, sin, zero = np.cos(angles_rad), np.sin(angles_rad), np.zeros(np.shape(angles_rad))
    return np.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], -1).reshape(*zero.shape, 3, 3)


def axes_of(group: np.ndarray) -> list[Axis]:
    """The axes of a point group's rotations (n, 3, 3), highest order first."""
    vectors = Rotation.from_matrix(group[1:]).as_rotvec() if len(group) > 1 else np.empty((0, 3))
    directions_xyz = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    shared = abs(directions_xyz @ directions_xyz.T) > 1 - 1e-8
    axes = [
        Axis(int(row.sum()) + 1, upward(directions_xyz[index]))
        for index, row in enumerate(shared)
        if not row[:index].any()
    ]
    return sorted(axes, key=lambda axis: -axis.order)


def upward(direction_xyz: np.ndarray) -> np.ndarray:
    """Of a line's two directions, the one whose largest component is positive."""
    return direction_xyz * np.sign(direction_xyz[np.argmax(abs(direction_xyz))])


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


class Filament(NamedTuple):
    """What a helical symmetry has that a point group has not."""

    screw: Screw
    cyclic_order: int  # of the rotation about the axis that has no rise
    length: float  # Å along the axis, half on each side of the symmetry's centre
    box_xyz: np.ndarray  # (2, 3): the map's lowest and highest corner

    def operators(self, frame: Frame, first: int, last: int) -> Operators:
        """The screw's multiples from `first` to `last`, smallest first, each with every cyclic turn."""
        return self._steps(frame, np.array(sorted({0, *range(first, last + 1)}, key=lambda k: (abs(k), -k))))

    def mates(self, frame: Frame, centre_xyz: np.ndarray) -> Operators:
        """The identity, and the operators that keep a subunit's centre in the box and in the filament.

        They start where the map shows the filament best, so that the first few, however many, are an
        unbroken stretch that is as far as can be from the box's faces and the filament's ends.
        """
        half = self.length / 2
        low, high = (np.array([-half, half]) - frame.heights(centre_xyz)) / self.screw.rise
        multiples = np.array(sorted({0, *range(math.ceil(low), math.floor(high) + 1)}))
        operators = self._steps(frame, multiples)
        centres_xyz = operators.move(centre_xyz[None])[:, 0]
        to_faces = np.minimum(centres_xyz - self.box_xyz[0], self.box_xyz[1] - centres_xyz).min(1)
        depths = np.minimum(to_faces, half - abs(frame.heights(centres_xyz))).reshape(len(multiples), -1)
        kept = depths >= 0
        kept[multiples == 0, 0] = True
        index = np.arange(depths.size).reshape(depths.shape)
        outward = _outward(depths.min(1))
        chosen = index[outward][kept[outward]]
        return Operators(operators.rotations[chosen], operators.translations_xyz[chosen])

    def _steps(self, frame: Frame, multiples: np.ndarray) -> Operators:
        turns_rad = np.arange(self.cyclic_order) * 2 * np.pi / self.cyclic_order
        angles_rad = np.add.outer(multiples * self.screw.twist_rad, turns_rad).ravel()
        return frame.place(turns_about_z(angles_rad), multiples.repeat(self.cyclic_order) * self.screw.rise)


def _outward(depths: np.ndarray) -> np.ndarray:
    """Indices from the deepest on, each time adding the deeper of the two neighbours of those so far."""
    start = int(depths.argmax())
    # A step is reached only through those before it on its side, so it ranks as the shallowest of them.
    ranks = np.append(np.minimum.accumulate(depths[start::-1])[:0:-1], np.minimum.accumulate(depths[start:]))
    return np.lexsort((abs(np.arange(len(depths)) - start), -ranks))


@dataclass(frozen=True, eq=False)
class Symmetry:
    """A point group or a helical symmetry, with operators x -> R x + t of which the first is the identity.

    Attributes:
        name: Such as "C1", "C4", "D7", "T", "O", "I" or "helical".
        rotations: R, shape (n, 3, 3). A helix has as many as span the molecule.
        translations_xyz: t, shape (n, 3), in Å.
        centre_xyz: Where the axes meet; if there is only one, its point at the molecule's middle.
        axis_xyz: The direction of an axis of the highest order.
        correlation: Of the map's detail with its moved copies, with the share of noise taken out.
        filament: None for a point group.
    """

    name: str
    rotations: np.ndarray
    translations_xyz: np.ndarray
    centre_xyz: np.ndarray
    axis_xyz: np.ndarray
    correlation: float
    filament: Filament | None = None

    @property
    def twist_deg(self) -> float | None:
        """From one subunit of a helix to the next: in (-180, 180], and positive if right-handed."""
        return 180 - (180 - math.degrees(self.filament.screw.twist_rad)) % 360 if self.filament else None

    @property
    def rise(self) -> float | None:
        """From one subunit of a helix to the next, in Å; always positive."""
        return float(self.filament.screw.rise) if self.filament else None

    @property
    def cyclic_order(self) -> int | None:
        """The n of the Cn that a helix has about its axis; 1 for most."""
        return self.filament.cyclic_order if self.filament else None

    @property
    def axes(self) -> list[Axis]:
        """The axes of pure rotation, highest order first. A helix lists its own, whatever its order."""
        return [Axis(self.filament.cyclic_order, self.axis_xyz)] if self.filament else axes_of(self.rotations)

    def orbit(self, pose: Poses) -> Poses:
        """The pose and its copies. A point group has the pose first; for a helix see `Filament.mates`."""
        start_xyz = np.asarray(pose.centres_xyz[0], float)
        operators = Operators(self.rotations, self.translations_xyz)
        if self.filament:
            operators = self.filament.mates(frame_along(self.axis_xyz, self.centre_xyz), start_xyz)
        centres_xyz = operators.move(start_xyz[None])[:, 0]
        return Poses(
            operators.rotations @ pose.rotations[0], centres_xyz, np.repeat(pose.scores[0], len(centres_xyz))
        )

    def describe(self) -> dict[str, Any]:
        """The same in plain lists and numbers, for JSON."""
        return {
            "name": self.name,
            "axis_xyz": self.axis_xyz.tolist(),
            "centre_xyz": self.centre_xyz.tolist(),
            "correlation": self.correlation,
            "axes": [{"order": order, "direction_xyz": xyz.tolist()} for order, xyz in self.axes],
            "operators": [
                {"rotation": rotation.tolist(), "translation_xyz": translation_xyz.tolist()}
                for rotation, translation_xyz in zip(self.rotations, self.translations_xyz, strict=True)
            ],
            "twist_deg": self.twist_deg,
            "rise": self.rise,
            "cyclic_order": self.cyclic_order,
        }
