"""Find the symmetry that a name asks for, and place a point group in a map."""

from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit.cores import one_blas_thread
from jaxfit.maps.target import Target
from jaxfit.runtime import threads
from jaxfit.symmetry import axes
from jaxfit.symmetry.helices import HelixSearch
from jaxfit.symmetry.operators import (
    Frame,
    Symmetry,
    axes_of,
    check_symmetry_name,
    frame_along,
    point_group,
    stated_screw,
    turns_about_z,
)
from jaxfit.symmetry.particle import (
    MOST_POINTS,
    SEARCH_VOXELS,
    Agreement,
    Particle,
    Trial,
    descent,
    judge,
    unit,
)
from jaxfit.symmetry.refining import Placed, refine_rotations

SCANNED_ORDERS = (2, 3, 5, 7)  # any other order is a multiple of one, or so high that its axis is round
POLYHEDRA = {"I": (2, 3, 5), "O": (2, 3, 4), "T": (2, 3)}  # and the orders of their axes
ROTATIONS_TESTED = 6
HOPELESS = 0.3  # of the best axis's correlation at the same level; a weaker axis is not followed further
SYMMETRIC = 0.5  # the least correlation of a map with its turned copies


class Start(NamedTuple):
    """A possible axis, and the level at which to begin refining it."""

    frame: Frame
    level: int


class FoundAxis(NamedTuple):
    frame: Frame
    orders: list[int]  # that it may have, highest first
    first_level: int
    correlation: float


class PlacedGroup(NamedTuple):
    name: str
    frame: Frame
    own_rotations: np.ndarray  # the whole group, in the frame


class PointGroupSearch:
    """The search in one particle."""

    def __init__(self, particle: Particle) -> None:
        self.particle, self.points_xyz = particle, particle.points_xyz[: axes.REFINED_POINTS]
        self.finest = particle.finest_level(SEARCH_VOXELS)
        self.quiet = particle.quiet_level(self.finest)
        self.middle = max(self.quiet, particle.level_near(axes.MIDDLE_RADII * particle.radius))
        self.coarsest = max(self.quiet, particle.level_near(axes.COARSE_RADII * particle.radius))
        self.roundest = axes.roundest_axis(particle, self.coarsest, self.middle)

    def highest(self) -> Symmetry:
        """The largest group that the map really has."""
        best = PlacedGroup("C1", Frame(np.eye(3), self.particle.centre_xyz), point_group("C1"))
        for axis in self._find_axes(SCANNED_ORDERS, None):
            order = next((n for n in axis.orders if self._is_real(self._place(f"C{n}", axis, n))), None)
            if order is None or self._has_axis(best, axis.frame, order):
                continue
            polyhedra = [name for name, orders in POLYHEDRA.items() if order in orders]
            for name in (*polyhedra, f"D{order}", f"C{order}"):
                larger = len(point_group(name)) > len(best.own_rotations)
                if larger and self._is_real(placed := self._place(name, axis, order)):
                    best = placed
        return self._result(best)

    def named(self, name: str) -> Symmetry:
        """The group where it fits best, however poorly."""
        if name == "C1":
            return self._result(
                PlacedGroup(name, Frame(np.eye(3), self.particle.centre_xyz), point_group(name))
            )
        orders = POLYHEDRA.get(name) or (max(2, int(name[1:])),)
        found = [
            self._result(self._place(name, axis, order))
            for order in orders
            for axis in self._find_axes((order,), order)[: 4 // len(orders)]
        ]
        return max(found, key=lambda symmetry: symmetry.correlation)

    def agreement(self, placed: PlacedGroup, finest: int) -> Agreement:
        """Each rotation is judged twice: on the relief about its own axis, and about the roundest.

        The second is for the half turns that lay a micelle or a tube on itself upside down.
        """
        trials = []
        for own in _tested(placed.own_rotations):
            operator = placed.frame.place(own[None])
            axis = frame_along(
                Rotation.from_matrix(operator.rotations[0]).as_rotvec(), placed.frame.centre_xyz
            )
            trials += [Trial(operator, about, self.particle.points_xyz) for about in (axis, self.roundest)]
        return judge(self.particle, trials, finest, max(self.coarsest, self.quiet + 1))

    def _is_real(self, placed: PlacedGroup) -> bool:
        threads.stop_if_abandoned()
        return self.agreement(placed, self.finest).real

    @staticmethod
    def _has_axis(placed: PlacedGroup, frame: Frame, order: int) -> bool:
        """Whether an axis is one of a dihedral or polyhedral group's, and so has been built on already."""
        return placed.name[0] != "C" and any(
            known.order % order == 0
            and abs(placed.frame.rotation @ known.direction_xyz @ frame.axis_xyz) > axes.DISTINCT
            for known in axes_of(placed.own_rotations)
        )

    def _find_axes(self, scanned_orders: tuple[int, ...], order: int | None) -> list[FoundAxis]:
        """Distinct axes of the given order, best first; or of any order, highest first."""
        starts, found = self._starts(scanned_orders, order), list[FoundAxis]()
        for level in sorted({*descent(self.coarsest, self.middle), *descent(self.middle, self.quiet)})[::-1]:
            found += [FoundAxis(frame, [], first, 0.0) for frame, first in starts if first == level]
            found = threads.side_by_side(partial(self._follow, level=level, order=order), found)
            found.sort(key=lambda axis: -axis.correlation)
            kept = axes.distinct([axis.frame for axis in found], len(found))
            least = found[0].correlation - (1 - HOPELESS) * abs(found[0].correlation)
            found = [a for a in found if a.correlation >= least and any(a.frame is frame for frame in kept)]
        found = [axis._replace(orders=self._orders(axis.frame, self.quiet, order)) for axis in found]
        return found if order else sorted(found, key=lambda axis: -axis.orders[0])

    def _starts(self, scanned_orders: tuple[int, ...], order: int | None) -> list[Start]:
        """The axes of inertia, the best few of a scan for each order, and the roundest."""
        particle = self.particle

        def scan(level: int, scanned: int, count: int) -> list[Start]:
            frames = axes.scan_axes(particle, particle.detail(level), 2 * np.pi / scanned, count)
            return [Start(frame, level) for frame in frames]

        scans = [(self.coarsest, scanned, 3 if order or scanned == 2 else 1) for scanned in scanned_orders]
        if self.middle < self.coarsest:
            scans.append((self.middle, scanned_orders[0], 2))
        known = [Start(frame, self.coarsest) for frame in axes.inertia_axes(particle)]
        scanned = threads.side_by_side(lambda one: scan(*one), scans)
        return list(chain(known, *scanned, [Start(self.roundest, self.middle)]))

    def _follow(self, axis: FoundAxis, level: int, order: int | None) -> FoundAxis:
        """The axis refined at one level. Its order is read anew, since a high one shows only in detail."""
        threads.stop_if_abandoned()
        turns = _tested(point_group(f"C{self._orders(axis.frame, level, order)[0]}"), 3)
        frame, correlation = refine_rotations(self.particle.detail(level), self.points_xyz, axis.frame, turns)
        return axis._replace(frame=frame, correlation=correlation)

    def _orders(self, frame: Frame, level: int, stated: int | None) -> list[int]:
        if stated:
            return [stated]
        return axes.likely_orders(axes.order_scores(self.particle.detail(level), self.points_xyz, frame))

    def _place(self, name: str, axis: FoundAxis, order: int) -> PlacedGroup:
        """The group with one of its axes of that order on the axis found."""
        group = point_group(name)
        own_axis_xyz = next(known.direction_xyz for known in axes_of(group) if known.order == order)
        upright = frame_along(own_axis_xyz, np.zeros(3)).rotation
        group = upright.T @ group @ upright
        tested, frame = _tested(group), axis.frame
        if len(group) > order:
            best: Placed | None = None
            for level in descent(axis.first_level, self.quiet):
                # A turn that was chosen before the detail showed may be wrong, so the search is repeated.
                starts = [self._best_turn(level, axis.frame, tested, order)]
                starts += [self._best_turn(level, best.frame, tested, order)] if best else []
                start = max(starts, key=lambda placed: placed.correlation).frame
                best = refine_rotations(self.particle.detail(level), self.points_xyz, start, tested)
                frame = best.frame
        return PlacedGroup(name, frame, group)

    def _best_turn(self, level: int, frame: Frame, own: np.ndarray, order: int) -> Placed:
        """The frame turned about its axis to where the rotations about other axes agree best."""
        detail, points_xyz = self.particle.detail(level), self.points_xyz[: 2 * axes.SCAN_POINTS]
        step_rad = axes.SCAN_STEP * detail.resolution / self.particle.radius / 2
        turns = turns_about_z(np.arange(0, 2 * np.pi / order, step_rad))
        others = own[own[:, 2, 2] < 1 - 1e-6][:2]
        operators = frame.place((turns[:, None] @ others @ turns[:, None].mT).reshape(-1, 3, 3))
        correlations = unit(detail.read_moved(operators, points_xyz).values) @ unit(detail.read(points_xyz))
        correlations = correlations.reshape(len(turns), -1).mean(1)
        return Placed(
            frame._replace(rotation=frame.rotation @ turns[correlations.argmax()]), correlations.max()
        )

    def _result(self, placed: PlacedGroup) -> Symmetry:
        name, frame, group = placed
        if name == "C1":
            return Symmetry(name, *frame.place(group), frame.centre_xyz, frame.axis_xyz, 1.0)
        points_xyz = self.particle.points_xyz[:MOST_POINTS]
        frame = refine_rotations(self.particle.detail(self.quiet), points_xyz, frame, _tested(group)).frame
        correlation = self.agreement(PlacedGroup(name, frame, group), self.middle).correlation
        operators = frame.place(group)
        axis_xyz = axes_of(operators.rotations)[0].direction_xyz
        return Symmetry(name, *operators, frame.centre_xyz, axis_xyz, correlation)


def _tested(group: np.ndarray, count: int = ROTATIONS_TESTED) -> np.ndarray:
    """A few rotations that generate the group: the smallest, and others evenly through the list."""
    return group[np.unique(np.linspace(1, len(group) - 1, count).round().astype(int))]


def find_symmetry(target: Target, name: str) -> Symmetry:
    """Where a symmetry lies in a map.

    Args:
        target: The map.
        name: In any case, "auto" for the highest symmetry that the map really has, which may be C1.
            Otherwise Cn, Dn, T, O, I, "helical" or "helical:TWIST,RISE" in degrees and Å. That symmetry
            is then placed where it fits best, and `correlation` says how well.
    """
    check_symmetry_name(name)
    with one_blas_thread():
        name, particle = name.upper(), Particle(target)
        point_groups = PointGroupSearch(particle)
        if name.startswith("HELICAL"):
            return (
                HelixSearch(particle, point_groups.roundest, is_stated=True)
                .helix(stated_screw(name))
                .symmetry
            )
        if name != "AUTO":
            return point_groups.named(name)
        with threads.beside(point_groups.highest) as highest:
            helices = HelixSearch(particle, point_groups.roundest, is_stated=False)
            if helices.is_helical() and (found := helices.helix()).agreement.real:
                return found.symmetry
            return highest()


def usable_symmetry(target: Target, name: str | None) -> tuple[Symmetry | None, tuple[str, ...]]:
    """The symmetry, if the map has it; and a warning if it has not."""
    if name is None or name.upper() == "C1" or (name.lower() == "auto" and target.looks_like_noise):
        return None, ()
    if (group := find_symmetry(target, name)).name == "C1":
        return None, ()
    if group.correlation >= SYMMETRIC or name.lower() == "auto":
        return group, ()
    lack = f"{target.density.name} shows no {group.name} symmetry ({group.correlation:.0%} correlation)"
    return None, (f"{lack}; ignoring it",)
