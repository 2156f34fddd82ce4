"""Check the layout rules that import-linter contracts cannot express."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src" / "bidshade"


def test_import_graph_is_acyclic():
    graph = grimp.build_graph("bidshade", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*TopologicalSorter(imports).static_order()]) == len(graph.modules)


def test_class_names_are_unique():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE_DIRECTORY.rglob("*.py"))
    name_counts = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in name_counts.items() if count > 1] == []
