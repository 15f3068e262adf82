"""Rules for the source as a whole, beside the layers that import-linter checks."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import tokenmill as tm

TREES = [ast.parse(path.read_bytes()) for path in Path(tm.__file__).parent.rglob("*.py")]


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("tokenmill", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tokenmill.train.loop" in imports["tokenmill.train.run"]
    TopologicalSorter(imports).prepare()  # Raises CycleError, which lists the circle.


def test_no_two_classes_share_a_name():
    names = Counter(x.name for tree in TREES for x in tree.body if isinstance(x, ast.ClassDef))
    assert names["Loader"] == 1
    assert [name for name, count in names.items() if count > 1] == []
