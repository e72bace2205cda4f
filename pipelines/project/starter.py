"""A new project's `params.yaml`, and what a first look at its data found."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from pipelines.data.split import Summary, read_splits, warn_of_oddities
from pipelines.project.bases import described, is_encoder, with_base_defaults
from pipelines.project.defaults import chosen_kind, task_with
from pipelines.project.duration import announcement, training_seconds
from pipelines.project.first_look import fitted_to_rows
from pipelines.project.params import Task
from pipelines.project.readability import better_base
from pipelines.project.splitting import check_listed, labels_found
from registry.data.settings import Data
from registry.data.sources import Source
from registry.errors import InputError, WeightsError, say, some, warn
from registry.tasks import KINDS, classification
from registry.tasks.labelled import Labelled
from registry.values.display import Result
from registry.values.labels import LabelMap
from registry.values.names import LM, key


@dataclass(frozen=True, repr=False)
class DataSummary(Result):
    """The task that some data suggests, its rows by period, and how long training will take."""

    task: Task
    summary: Summary
    seconds: float | None

    def to_dict(self) -> dict[str, Any]:
        counts = {period: self.summary.counts[period] for period in self.task.periods}
        fields = {"kind": self.task.kind, "base": self.task.base.model, "rows": counts}
        return fields | {"labels": sorted(self.summary.labels), "training_seconds": self.seconds}

    def records(self) -> list[dict[str, Any]]:
        return [{"period": period, **self.summary.counts[period]} for period in self.task.periods]

    def notes(self) -> list[str]:
        notes = [f"The task {self.task.name} is {self.task.kind}, on {self.task.base.model}."]
        if labels := sorted(self.summary.labels):
            notes.append(f"It has {len(labels)} labels: {some(labels, 12)}.")
        if self.seconds is not None:
            notes.append(announcement(self.seconds))
        return notes


def starter(root: Path, source: Source | None, by: str, keys: dict[str, Any]) -> tuple[str, DataSummary | None]:
    """The text of a first `params.yaml`, with these keys for its task. With data, it lists the periods found there."""
    given = keys
    task_kind = chosen_kind(keys, source)
    base = keys.get("base") or task_kind.default_base
    base = str(Path(base).resolve()) if Path(base).is_dir() else base
    config = _config(base, named="base" in keys)
    encoder = is_encoder(config) if config else base == Labelled.default_base
    if encoder and not (source or "kind" in keys or key(keys.get("name", "main")) == LM):
        task_kind = classification.KIND
    keys = {"name": task_kind.task_name if source else "main"} | keys | {"base": base, "kind": task_kind.name}
    task = task_with(keys)
    task = with_base_defaults(task, config) if config else task
    findings = None
    where: dict[str, Any] = {"path": "data.csv"}
    if source:
        reader = task_kind.reader(source.but(max_rows=task.data.max_rows), task.label_map)
        rows = read_splits(reader, task.all_periods or by)
        if config and (other := better_base(task, rows, is_given="base" in given)):
            return starter(root, source, by, given | {"base": other})
        periods = task.periods or _large_enough(Summary.of(rows, task_kind.cleaner), task.data.least_rows)
        task = task.model_copy(update={"periods": periods})
        rows = rows[rows["period"].isin(periods)]
        summary = Summary.of(rows, task_kind.cleaner)
        check_listed(task, summary, task.name)
        warn_of_oddities(summary, task.all_periods, task.data)
        task = fitted_to_rows(task, rows, keys) if config else task
        labels_found(task, summary.labels, LabelMap(), (), task.name)
        seconds = training_seconds(task, config, summary, rows.head(200).to_dict("records")) if config else None
        findings = DataSummary(task, summary, seconds)
        where = source.data.model_dump(mode="json", exclude_defaults=True)
        path = Path(source.data.path or root).expanduser().resolve()
        where |= {"path": os.path.relpath(path, root.resolve())} if source.data.path else {}
        if not path.is_relative_to(root.resolve()):
            where["path"] = str(path)  # DVC runs an experiment in a copy of the project, somewhere else.
            say(
                f"The data is outside the project, where a clone will not find it. To share the project, copy the data "
                f"into {root}, set `data.path` in params.yaml, and run `dvc add` on it."
            )
    fields = task.model_dump() | {"periods": task.periods or ["2019", "2020", "2021"], "checked": bool(config)}
    templates = Environment(loader=PackageLoader(__package__, ""), keep_trailing_newline=True, trim_blocks=True)
    templates.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)
    columns = (source.data if source else Data()).columns.model_dump()
    text = templates.get_template("params.jinja").render(source=where | {"columns": columns}, kinds=KINDS, **fields)
    return text, findings


def _large_enough(summary: Summary, least: int) -> tuple[str, ...]:
    """The periods with enough rows to train on and some to test on. The others are most likely stray dates."""
    periods = tuple(period for period, n in summary.counts.items() if n["train"] >= least and n["test"])
    strays = [f"{period} ({sum(n.values())})" for period, n in summary.counts.items() if period not in periods]
    if not periods:
        raise InputError(
            f"No period has {least} rows to train on and some to test on, in {some(strays, 3)}. Add data, or choose "
            "longer periods. If this is a single split's file, give the whole period's folder."
        )
    if strays:
        warn(f"Left out, with under {least} training rows or no test row: {some(strays, 12)}.")
    return periods


def _config(base: str, named: bool) -> dict[str, Any] | None:
    """A project may be written on a machine that cannot reach the hub."""
    try:
        return described(base)
    except WeightsError as error:
        if named and Path(base).exists():
            raise
        warn(f"The base cannot be checked now. {error}")
        return None
