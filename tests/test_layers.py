"""Imports point down the list of packages in docs/python.md."""

import ast
from pathlib import Path

import pytest

import jaxfit

PACKAGE = Path(jaxfit.__file__).parent
LAYERS = [
    *("__main__", "run", "cli", "studies", "api", "output", "jobs", "search", "symmetry", "sequences"),
    *("refine", "maps", "chemistry", "models", "motif", "io", "hosts", "runtime", "settings", "ops"),
    *("cores", "keeping", "summaries", "errors", "lazy"),
]


def imported_names(source):
    """Each as a tuple of its parts after `jaxfit`, wherever in the file it is imported."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this test"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (tuple(name.split(".")[1:]) for name in names if name.startswith("jaxfit."))


def upward_imports(layer, source):
    def is_upward(name):
        if name == ("__version__",):
            return False
        if name[0] not in LAYERS:
            return True  # through a public alias, which may lead anywhere
        if (layer, name[0]) == ("runtime", "hosts"):  # one layer: the exchange waits for the other hosts
            return False
        if "motif" in (layer, name[0]) and layer not in (name[0], "cli"):
            return name[0] not in ("runtime", "summaries", "errors") and name[:2] != ("io", "fasta")
        return LAYERS.index(name[0]) < LAYERS.index(layer)

    return [".".join(name) for name in imported_names(source) if is_upward(name)]


def test_no_import_runs_upward():
    found = {
        str(path.relative_to(PACKAGE)): upward_imports(
            path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path.read_text(encoding="utf-8")
        )
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py"
    }
    assert len(found) > 100
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("layer", "source"),
    [
        ("io", "def f():\n    from jaxfit.models.model import AtomicModel"),
        ("ops", "import jaxfit.runtime.devices"),
        ("maps", "from jaxfit import fit"),
        ("motif", "from jaxfit.ops import blur"),
        ("motif", "from jaxfit.io.maps import read_map"),
    ],
)
def test_an_upward_import_would_be_seen(layer, source):
    assert len(upward_imports(layer, source)) == 1


def test_there_is_one_pmap():
    users = [path.name for path in PACKAGE.rglob("*.py") if "jax.pmap" in path.read_text(encoding="utf-8")]
    assert users == ["sharding.py"]
