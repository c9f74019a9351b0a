"""jaxfit places atomic models in cryo-EM density maps. The names in `__all__` are its public surface."""

from typing import TYPE_CHECKING

from jaxfit.lazy import lazy_attributes

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxfit import hosts, motif, ops, refine
    from jaxfit.api.build import assemble, build
    from jaxfit.api.fit import fit
    from jaxfit.api.maps import inspect, simulate
    from jaxfit.api.pick import pick
    from jaxfit.api.score import pose_score, prepare_score, score, validate
    from jaxfit.api.screen import screen
    from jaxfit.errors import InputError, InputWarning
    from jaxfit.io.maps import read_map, write_map
    from jaxfit.models.comparison import assembly_rmsd
    from jaxfit.models.model import make_model
    from jaxfit.models.reading import read_model
    from jaxfit.ops.density_map import DensityMap
    from jaxfit.ops.scores import Score
    from jaxfit.ops.superposition import kabsch, rmsd
    from jaxfit.output.results import read_result, write_result
    from jaxfit.search.engines import exhaustive_search
    from jaxfit.search.loop import Engine
    from jaxfit.search.problem import template_matching

# Imported on first use, so that `jaxfit --help` needs neither JAX nor NumPy.
_HOMES = {
    "api.build": ["assemble", "build"],
    "api.fit": ["fit"],
    "api.maps": ["inspect", "simulate"],
    "api.pick": ["pick"],
    "api.score": ["pose_score", "prepare_score", "score", "validate"],
    "api.screen": ["screen"],
    "ops.density_map": ["DensityMap"],
    "ops.superposition": ["kabsch", "rmsd"],
    "errors": ["InputError", "InputWarning"],
    "io.maps": ["read_map", "write_map"],
    "models.reading": ["read_model"],
    "models.comparison": ["assembly_rmsd"],
    "models.model": ["make_model"],
    "ops.scores": ["Score"],
    "search.engines": ["exhaustive_search"],
    "search.loop": ["Engine"],
    "search.problem": ["template_matching"],
    "output.results": ["read_result", "write_result"],
}
__all__ = [
    "DensityMap",
    "Engine",
    "InputError",
    "InputWarning",
    "Score",
    "assemble",
    "assembly_rmsd",
    "build",
    "exhaustive_search",
    "fit",
    "hosts",
    "inspect",
    "kabsch",
    "make_model",
    "motif",
    "ops",
    "pick",
    "pose_score",
    "prepare_score",
    "read_map",
    "read_model",
    "read_result",
    "refine",
    "rmsd",
    "score",
    "screen",
    "simulate",
    "template_matching",
    "validate",
    "write_map",
    "write_result",
]
__getattr__ = lazy_attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
