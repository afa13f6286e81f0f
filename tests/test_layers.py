"""The dependencies between packages, as docs/architecture.md states them."""

import ast

import pytest

from bundles.config.catalog import BUNDLES_DIR

PACKAGE_DIR = BUNDLES_DIR / "bundles"
LAYERS = [
    *("utils", "io", "config", "models", "quality", "transforms", "inferers", "data", "metrics", "visualize"),
    *("reports", "engines", "handlers", "segmenter", "apps", "cli"),
]
MODULE_PATHS = sorted(set(PACKAGE_DIR.rglob("*.py")) - {PACKAGE_DIR / "__init__.py"})


def iterate_imports(path):
    """Yield the components of each dotted name that a file imports, at any nesting level."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = [node.module] if isinstance(node, ast.ImportFrom) else []
            yield from (".".join([*module, alias.name]).split(".") for alias in node.names)


def get_layer(path):
    return path.relative_to(PACKAGE_DIR).parts[0].removesuffix(".py")


def test_every_module_belongs_to_a_layer():
    assert {get_layer(path) for path in MODULE_PATHS} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_earlier_layers(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    violations = [
        (path.name, ".".join(name))
        for path in MODULE_PATHS
        if get_layer(path) == layer
        for name in iterate_imports(path)
        if name[0] == "bundles" and name[1] not in allowed
    ]
    assert violations == []


def test_shared_networks_import_neither_bundles_nor_monai():
    paths = (BUNDLES_DIR / "shared_networks").rglob("*.py")
    packages = {name[0] for path in paths for name in iterate_imports(path)}
    assert packages & {"torch", "bundles", "monai"} == {"torch"}


@pytest.mark.parametrize("attribute", ["currentframe", "_getframe", "ref_resolver"])
def test_only_the_context_module_reads_interpreter_or_parser_internals(attribute):
    paths = {path for path in MODULE_PATHS if attribute in path.read_text("utf-8")}
    assert paths <= {PACKAGE_DIR / "config" / "context.py"}
