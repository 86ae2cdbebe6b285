"""Every class says what it is for, and a name means one thing."""

import ast
from collections import Counter
from pathlib import Path

import preheat

ROOT = Path(preheat.__file__).parent
CLASSES = [
    (f"{path.relative_to(ROOT)}: {node.name}", node)
    for path in sorted(ROOT.rglob("*.py"))
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.ClassDef)
]


def test_every_class_has_a_docstring():
    assert [place for place, node in CLASSES if not ast.get_docstring(node)] == []


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for _, node in CLASSES)
    assert [place for place, node in CLASSES if counts[node.name.lstrip("_")] > 1] == []
