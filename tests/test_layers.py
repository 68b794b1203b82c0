"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent / "fastlife"


def module_name(file):
    return ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def imports():
    """Of each module, wherever in it they stand. A package's own __init__ only gathers its modules."""
    files = {module_name(file): file for file in ROOT.rglob("*.py")}
    graph = {}
    for name, file in files.items():
        graph[name] = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {member if member in files else node.module for member in members}
    return {name: used - {"fastlife"} for name, used in graph.items() if name != "fastlife"}


def test_no_module_is_in_a_cycle():
    graph = imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_no_package_is_in_a_cycle():
    graph = {}
    for name, used in imports().items():
        package = name.split(".")[1]
        graph.setdefault(package, set()).update({other.split(".")[1] for other in used} - {package})
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("ops") < order.index("memories") < order.index("methods") < order.index("learner")
