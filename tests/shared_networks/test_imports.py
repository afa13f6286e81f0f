"""Tests of the package's import structure."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import shared_networks

PACKAGE_DIR = Path(shared_networks.__file__).parent
NETWORK_MODULE_PATHS = sorted(path for path in PACKAGE_DIR.glob("*.py") if path.name != "__init__.py")


def list_imported_names(path):
    """Return the absolute dotted name of everything that a top-level module of the package imports."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_name = resolve_name("." * node.level + (node.module or ""), "shared_networks")
            names += [f"{module_name}.{alias.name}" for alias in node.names]
    return names


def test_test_package_does_not_shadow_source_package():
    assert PACKAGE_DIR / "fif_unet.py" in NETWORK_MODULE_PATHS


@pytest.mark.parametrize("path", NETWORK_MODULE_PATHS, ids=lambda path: path.name)
def test_network_module_does_not_import_accelerate(path):
    forbidden_prefixes = ("shared_networks.accelerate", "shared_networks.freeze")

    assert [name for name in list_imported_names(path) if name.startswith(forbidden_prefixes)] == []
