"""Imports point one way, as docs/architecture.md lists them."""

import ast
import functools
from pathlib import Path

import snaplight

PACKAGE = Path(snaplight.__file__).parent
# Each imports only later ones. Those that share a line are independent.
LAYERS = """
    __main__
    cli
    __init__
    tuning onnx_backend
    model
    saved
    graph
    schedule_rules
    tir_pipeline
    texture hexagon
    analysis
    device_target
    runtime
    targets records
    files
    errors
"""
DEPTHS = {name: depth for depth, line in enumerate(LAYERS.splitlines()) for name in line.split()}


@functools.cache
def imports():
    return list(find_imports())


def find_imports():
    """Each file of the package with each name that it imports, inside its functions too."""
    for path in PACKAGE.rglob("*.py"):
        file = path.relative_to(PACKAGE).with_suffix("")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_part_of_the_package_has_a_layer():
    assert {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")} == set(
        DEPTHS
    )


def test_each_layer_imports_only_lower_ones():
    upward = []
    for file, name in imports():
        package, layer, *_ = f"{name}.__init__".split(".")
        layer = layer if layer in DEPTHS else "__init__"  # a public name
        if package == "snaplight" and layer != file.parts[0] and DEPTHS[layer] <= DEPTHS[file.parts[0]]:
            upward.append(f"{file} imports {name}")
    assert upward == []


def test_the_runtime_imports_no_tvm():
    assert [file for file, name in imports() if file.parts[0] == "runtime" and name.startswith("tvm")] == []


def test_the_package_imports_nothing_else_of_the_checkout():
    assert [file for file, name in imports() if name.startswith(("benchmarks", "examples", "tests"))] == []
