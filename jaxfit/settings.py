"""The one set of defaults behind Python, the command line and Hydra."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from jaxfit.errors import InputError

if TYPE_CHECKING:  # the commands' help needs the defaults, and must not wait for JAX
    from jaxfit.ops.scores import Score

CHOICES = {
    "score": ("ncc-laplacian", "ncc", "cc-laplacian", "cc", "ncc-weighted"),
    "rotation_set": ("uniform", "icosahedral"),
    "engine": ("auto", "lowrank", "pruned", "fft"),
    "rotation": ("trilinear", "texture", "texture-model"),
    "refine": ("gradient", "powell", "none"),
    "precision": ("single", "double"),
    "hand": ("given", "both"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to search and refine. docs/fitting.md explains each field; None means "choose for me"."""

    solutions: int = 10
    score: "str | Score" = "ncc-laplacian"  # or the import path of a Score, as my.module.my_score
    core_weighted: bool = False
    angle: float | None = None  # degrees between neighbouring rotations
    voxel: float | None = None  # Å between searched positions
    rotation_set: str = "uniform"
    engine: str = "auto"
    rotation: str = "trilinear"
    refine: str = "gradient"
    candidates: int = 256
    precision: str = "single"
    batch_size: int | None = None
    hand: str = "given"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if name != "score" and getattr(self, name) not in choices:
                raise InputError(
                    f"{name} {getattr(self, name)!r} is unknown; use one of {', '.join(choices)}"
                )
        for name in ("solutions", "candidates", "batch_size"):
            count = getattr(self, name)
            if not (isinstance(count, Integral) and int(count) > 0) and (name, count) != ("batch_size", None):
                raise InputError(f"{name} is {count!r}; give a whole number of 1 or more")
        if self.voxel is not None:
            object.__setattr__(self, "voxel", require_positive("voxel", self.voxel, "Å"))
        if self.angle is not None and not (isinstance(self.angle, Real) and 1 <= self.angle <= 90):
            raise InputError(f"angle is {self.angle!r}; give a step between 1 and 90 degrees")
        if self.score not in CHOICES["score"] and callable(self.scorer.compare):
            if self.engine not in ("auto", "fft"):
                raise InputError(f"{self.engine} cannot search with the comparison of {self.score}; use fft")
        elif self.core_weighted and not self.normalised:
            raise InputError(f"core weighting is an option of NCC, not of {self.score}; use an ncc score")
        if self.rotation != "trilinear" and self.engine == "lowrank":
            raise InputError(f"the lowrank engine has no use for {self.rotation} rotation; use pruned or fft")
        if self.rotation == "texture" and self.precision == "double":
            raise InputError("texture hardware is single precision; leave out one of the two options")

    @cached_property
    def scorer(self) -> "Score":
        """What `score` stands for."""
        from jaxfit.ops.scores import SCORES, Score

        found: object = self.score
        if isinstance(found, str):
            found = _imported(found) if "." in found or ":" in found else SCORES.get(found, found)
        if not isinstance(found, Score):
            raise InputError(
                f"score {self.score!r} is unknown; use one of {', '.join(CHOICES['score'])}, "
                "or a jaxfit.Score or its import path"
            )
        return found

    @property
    def normalised(self) -> bool:
        """Whether the score is a correlation coefficient."""
        return self.scorer.compare == "ncc"

    @property
    def of_templates(self) -> tuple["Score", bool, str]:
        """All of them that a template depends on."""
        return self.scorer, self.core_weighted, self.dtype

    @property
    def is_plain(self) -> bool:
        """Whether NumPy alone makes the templates, so that any core may."""
        return self.score in CHOICES["score"] and not self.core_weighted

    @property
    def allows_glances(self) -> bool:
        """Whether they leave the search open, so that a rough one may stand in for it."""
        is_usual = (self.engine, self.rotation, self.precision) == ("auto", "trilinear", "single")
        return is_usual and self.normalised and not self.dense

    @property
    def dense(self) -> bool:
        """Whether the search's own grid was asked for, rather than being a step towards refinement."""
        return self.angle is not None or self.voxel is not None or self.refine == "none"

    @property
    def dtype(self) -> str:
        return "float64" if self.precision == "double" else "float32"


def default_score(half_maps: object) -> "str | Score":
    """With half maps, the score that can use them."""
    return Settings.score if half_maps is None else "ncc-weighted"


def require_positive(name: str, value: object, unit: str) -> float:
    """The number, as one of Python's if it came as an array of one, as a refinement returns it."""
    if getattr(value, "shape", None) == () and hasattr(value, "item") and not isinstance(value, Real):
        value = value.item()
    if not (isinstance(value, Real) and math.isfinite(value) and float(value) > 0):
        raise InputError(f"{name} is {value!r}; give a positive number, in {unit}")
    return cast(float, value)


def _imported(path: str) -> object:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"the score {path} cannot be imported ({error}); give MODULE.NAME, and check PYTHONPATH"
        ) from None
