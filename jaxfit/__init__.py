"""jaxfit places atomic models in cryo-EM density maps. The names in `__all__` are its public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxfit.api.assemble import assemble
    from jaxfit.api.fit import fit
    from jaxfit.api.score import pose_score, prepare_score, score
    from jaxfit.api.screen import screen
    from jaxfit.api.simulate import simulate
    from jaxfit.errors import InputError, InputWarning
    from jaxfit.io.maps import read_map, write_map
    from jaxfit.models.reading import read_model
    from jaxfit.ops.density_map import DensityMap
    from jaxfit.ops.superposition import kabsch, rmsd
    from jaxfit.output.results import read_result, write_result

# Imported on first use, so that `jaxfit --help` needs neither JAX nor NumPy.
_HOMES = {
    "api.assemble": ["assemble"],
    "api.fit": ["fit"],
    "api.score": ["pose_score", "prepare_score", "score"],
    "api.screen": ["screen"],
    "api.simulate": ["simulate"],
    "ops.density_map": ["DensityMap"],
    "ops.superposition": ["kabsch", "rmsd"],
    "errors": ["InputError", "InputWarning"],
    "io.maps": ["read_map", "write_map"],
    "models.reading": ["read_model"],
    "output.results": ["read_result", "write_result"],
}
__all__ = [
    "DensityMap",
    "InputError",
    "InputWarning",
    "assemble",
    "fit",
    "kabsch",
    "pose_score",
    "prepare_score",
    "read_map",
    "read_model",
    "read_result",
    "rmsd",
    "score",
    "screen",
    "simulate",
    "write_map",
    "write_result",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"jaxfit.{home}"), name)
    raise AttributeError(f"module 'jaxfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
