"""Read and write YAML as DVC does: YAML 1.2, where `no` is a word and a repeated key is an error."""

from collections.abc import Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from registry.errors import InputError

_MOST_VALUES = 300_000


def read_yaml(path: Path) -> Any:
    """A YAML file's value."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    if not path.is_file():
        raise InputError(f"There is no {path}. Run this in a project's folder, or make one with `tvec init`.")
    try:
        # Nodes are counted before values are built from them, since building writes out every merge key.
        root = YAML(typ="safe", pure=True).compose(path)
        if not any(islice(_nodes_under(root), _MOST_VALUES, None)):
            return YAML(typ="safe", pure=True).load(path)
    except (YAMLError, ValueError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", None)
        where = "" if line is None else f" at line {line + 1}"
        raise InputError(f"{path} is not valid YAML{where}: {getattr(error, 'problem', error)}.") from None
    raise InputError(f"With its aliases written out, {path} has more than the limit of {_MOST_VALUES:,} values.")


def to_yaml(value: object) -> str:
    """A value as YAML text."""
    from ruamel.yaml import YAML

    writer = YAML()
    writer.width = 120
    text = StringIO()
    writer.dump(value, text)
    return text.getvalue()


def _nodes_under(root: Any) -> Iterator[Any]:
    """Every node, once for each alias that leads to it."""
    waiting = [iter([root] if root else [])]
    while waiting:
        node = next(waiting[-1], None)
        if node is None:
            waiting.pop()
            continue
        yield node
        children = node if isinstance(node, tuple) else node.value
        if not isinstance(children, str):
            waiting.append(iter(children))
