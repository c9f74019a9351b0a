"""A command imports JAX without reading what every installed package says of itself."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
from importlib import metadata
from jaxfit.parallel import runtime

opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
runtime.import_jax_for_good()
print(any("bystander" in name for name in opened), "jax_rocm7_plugin" in sys.modules)
print("bystander" in [package.name for package in metadata.distributions()])
"""


def install(name, folder):
    module = name.replace("-", "_")
    (folder / module).mkdir()
    (folder / module / "rocm_plugin_extension.py").touch()
    (folder / f"{module}-1.0.dist-info").mkdir()
    (folder / f"{module}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")


def import_jax_beside(names, folder):
    for name in names:
        install(name, folder)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True).split()


def test_other_packages_are_left_unread_and_can_be_listed_afterwards(tmp_path):
    was_read, _, is_listed = import_jax_beside(["bystander"], tmp_path)
    assert (was_read, is_listed) == ("False", "True")


@pytest.mark.slow
def test_amds_plugin_is_still_found(tmp_path):
    _, has_plugin, _ = import_jax_beside(["jax-rocm7-plugin"], tmp_path)
    assert has_plugin == "True"
