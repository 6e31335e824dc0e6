"""Imports point one way, and a module's name says what is inside."""

import ast
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import outheads

ROOT = Path(outheads.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in ROOT.rglob("*.py")
    if not path.name.startswith("_")
}
# Each part of `compat` lies just under what opens its kind of file.
LAYERS = (
    *(
        "utils",
        "plots",
        "recipes",
        "heads.decisions",
        "compat.states",
        "heads",
        "models",
        "tasks",
        "formats",
        "sources",
        "data",
    ),
    *("compat.readers", "compat.models", "training", "evaluation", "analysis", "compat.studies", "study"),
    *("paper", "widgets", "cli", "compat"),
)


def layer(module):
    return LAYERS.index(module if module in LAYERS else module.partition(".")[0])


def imported(module):
    package = f"outheads.{module}".rpartition(".")[0]
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = [source, *(f"{source}.{each.name}" for each in node.names)]
        else:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        yield from {name.removeprefix("outheads.") for name in names if name.startswith("outheads.")} & MODULES.keys()


@pytest.mark.parametrize("module", sorted(MODULES))
def test_a_module_imports_nothing_from_a_later_layer(module):
    assert [other for other in imported(module) if layer(other) > layer(module)] == []


def test_no_class_is_cut_into_private_bases():
    classes = [(name, node) for name, tree in MODULES.items() for node in tree.body if isinstance(node, ast.ClassDef)]
    children = Counter((module, ast.unparse(base)) for module, node in classes for base in node.bases)
    assert [base for base, count in children.items() if base[1].startswith("_") and count == 1] == []
