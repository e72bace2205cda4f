"""A task from the keys that a user gave in Python or on the command line."""

from collections.abc import Mapping
from typing import Any

from pipelines.project.params import Task
from registry.data.settings import valid
from registry.data.sources import Source
from registry.tasks import kind, kind_for, kind_name
from registry.tasks.base import Kind
from registry.values.names import LM, key
from registry.values.period import Period


def chosen_kind(keys: Mapping[str, Any], source: Source | None) -> Kind:
    """The kind that a user named, or else the one that the task's name or its data suggests."""
    if keys.get("kind"):
        return kind(kind_name(keys["kind"]))
    return kind_for(source) if source and key(keys.get("name") or "main") != LM else kind(LM)


def task_with(keys: Mapping[str, Any]) -> Task:
    """A task whose periods may be spelt in any way."""
    return valid(Task, {**keys, "periods": [Period.parse(period).name for period in keys.get("periods", ())]})
