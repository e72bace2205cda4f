"""What a new task starts with. `tvec init` writes these settings, and `pipelines.train` uses them."""

from collections.abc import Mapping
from typing import Any

from pipelines.project.params import Task, overlaid
from registry.rows.settings import valid
from registry.rows.sources import Source
from registry.tasks import kind, kind_for, kind_name
from registry.tasks.base import Kind
from registry.values.names import DEFAULT_DOMAIN, LM, key
from registry.values.period import Period

MAX_ROWS = {"train": 2000, "validation": 200, "test": 400}
ENCODER_MAX_ROWS = {"train": None, "validation": 1000, "test": 1000}
"""An encoder that classifies is quick enough to train on every row."""


def chosen_kind(keys: Mapping[str, Any], source: Source | None) -> Kind:
    """The kind that a user named, or else the one that the task's name or its data suggests."""
    if keys.get("kind"):
        return kind(kind_name(keys["kind"]))
    return kind_for(source) if source and key(keys.get("name") or "main") != LM else kind(LM)


def default_keys(task_kind: Kind, encoder: bool) -> dict[str, Any]:
    """The keys of a new task in `params.yaml`. An encoder's training settings are its own defaults."""
    steps: dict[str, Any] = {} if encoder else {"epochs": 1, "batch_size": 8, "accumulation": 1, "learning_rate": 0.001}
    # An analogy subtracts one encoder's `lm` vector from another. From one start, all that they share cancels.
    classifies, steps = (
        encoder and task_kind.problem_type,
        steps | ({"start": "base", "epochs": 1} if encoder and not task_kind.answer else {}),
    )
    return {
        "domain": DEFAULT_DOMAIN,
        "base": task_kind.default_base,
        "kind": task_kind.name,
        "prompt": "",
        "input_tokens": 128,
        "target_tokens": 64,
        "promote": "baseline",
        "data": {"max_rows": dict(ENCODER_MAX_ROWS if classifies else MAX_ROWS), "repeats": "correct"},
        "training": {"start": "previous", "method": "lora", "edition": 2, **steps},
        **task_kind.defaults,
    }


def task_with(defaults: Mapping[str, Any], keys: Mapping[str, Any]) -> Task:
    """A task from a user's keys, over some defaults. It has no periods if they list none."""
    periods = [Period.parse(period).name for period in keys.get("periods", ())]
    task = valid(Task, overlaid(dict(defaults), dict(keys)) | {"periods": periods or ["2000"]})
    return task.model_copy(update={"periods": tuple(periods)})
