"""Rules about the source that no linter checks."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
NODES = [
    (path.relative_to(ROOT).as_posix(), node)
    for package in ("registry", "pipelines")
    for path in (ROOT / package).rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
]


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_code_asks_a_kind_for_its_name():
    names = {"classification", "multilabel", "summarization"}
    compared = ((path, part) for path, node in NODES if isinstance(node, ast.Compare) for part in ast.walk(node))
    assert [path for path, part in compared if isinstance(part, ast.Constant) and part.value in names] == []
