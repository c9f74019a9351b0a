"""A symmetry as it lies in a map."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxfit.maps.symmetry.geometry import Axis, Frame, Operators, Screw, axes_of, frame_along, turns_about_z
from jaxfit.models.poses import Poses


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
