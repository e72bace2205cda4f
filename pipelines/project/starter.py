"""A new project's `params.yaml`, and what a first look at its data found."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import Environment, PackageLoader

from pipelines.data.samples import Splits
from pipelines.data.split import Summary
from pipelines.project.bases import is_encoder, settled
from pipelines.project.defaults import chosen_kind, default_keys, task_with
from pipelines.project.duration import training_seconds
from pipelines.project.first_look import looked_at
from pipelines.project.params import Task, overlaid
from pipelines.project.splitting import split_task
from registry.errors import WeightsError, some, warn
from registry.rows.settings import Data
from registry.rows.sources import Source
from registry.tasks import KINDS, classification
from registry.tasks.labelled import Labelled
from registry.values.display import Result
from registry.values.names import LM, key
from registry.weights.ingest.checkpoint import config_of


@dataclass(frozen=True, repr=False)
class DataSummary(Result):
    """The task that some data suggests, its rows by period, and how long training will take."""

    task: Task
    summary: Summary
    seconds: float | None

    def to_dict(self) -> dict[str, Any]:
        counts = {period: self.summary.counts[period] for period in self.task.periods}
        fields = {"kind": self.task.kind, "base": self.task.base.model, "rows": counts}
        return fields | {"labels": list(self.summary.spellings.values()), "training_seconds": self.seconds}

    def records(self) -> list[dict[str, Any]]:
        return [{"period": period, **self.summary.counts[period]} for period in self.task.periods]

    def notes(self) -> list[str]:
        notes = [f"The task {self.task.name} is {self.task.kind}, on {self.task.base.model}."]
        if labels := sorted(self.summary.spellings.values()):
            notes.append(f"It has {len(labels)} labels: {some(labels, 12)}.")
        if self.seconds is not None:
            minutes = max(round(self.seconds / 60), 1)
            time = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{minutes} minute{'s' * (minutes > 1)}"
            notes.append(f"Training will take roughly {time} on this machine. Fewer rows or tokens make it shorter.")
        return notes


def starter(root: Path, source: Source | None, by: str, keys: dict[str, Any]) -> tuple[str, DataSummary | None]:
    """The text of a first `params.yaml`, with these keys for its task. With data, it lists the periods found there."""
    task_kind = chosen_kind(keys, source)
    base = keys.get("base") or task_kind.default_base
    base = str(Path(base).resolve()) if Path(base).is_dir() else base
    config = _config(base, named="base" in keys)
    encoder = is_encoder(config) if config else base == Labelled.default_base
    if encoder and not (source or "kind" in keys or key(keys.get("name", "main")) == LM):
        task_kind = classification.KIND
    keys = {"name": task_kind.task_name if source else "main"} | keys | {"base": base, "kind": task_kind.name}
    task, findings, where = task_with(default_keys(task_kind, encoder), keys), None, {"path": "data.csv"}
    task = settled(task, config) if config else task
    if source:
        with TemporaryDirectory() as name:
            summary = split_task(
                task,
                source.but(max_rows=task.data.max_rows, repeats=task.data.repeats),
                Path(name) / "splits",
                task.name,
                by,
            )
            task = task.model_copy(update={"periods": tuple(summary.counts)})
            task = looked_at(task, summary, Path(name) / "splits", "input_tokens" not in keys) if config else task
            keys["input_tokens"] = task.input_tokens
            rows = Splits(Path(name) / "splits", {"train": 200}).sample(task.periods[-1], "train").rows
        findings = DataSummary(task, summary, training_seconds(task, config, summary, rows) if config else None)
        where = source.data.model_dump(mode="json", exclude_defaults=True)
        where |= {"path": os.path.relpath(source.data.path, root)} if source.data.path else {}
    fields = overlaid(default_keys(task_kind, encoder), keys) | {"periods": task.periods or ["2019", "2020", "2021"]}
    templates = Environment(loader=PackageLoader(__package__, ""), keep_trailing_newline=True, trim_blocks=True)
    templates.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)
    columns = (source.data if source else Data()).columns.model_dump()
    text = templates.get_template("params.jinja").render(source=where | {"columns": columns}, kinds=KINDS, **fields)
    return text, findings


def _config(base: str, named: bool) -> dict[str, Any] | None:
    """A project may be written on a machine that cannot reach the hub."""
    try:
        return config_of(base)
    except WeightsError as error:
        if named and Path(base).exists():
            raise
        warn(f"The base cannot be checked now. {error}")
        return None
