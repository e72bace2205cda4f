"""A new project's `params.yaml`, and what a first look at its data found."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader

from pipelines.data.settings import Data
from pipelines.data.sources import Source
from pipelines.data.survey import Survey, kind_of, survey
from pipelines.project import defaults
from pipelines.project.bases import is_encoder, settled
from pipelines.project.duration import training_seconds
from pipelines.project.params import Task, overlaid, valid
from registry.errors import InputError, WeightsError, some, warn
from registry.interface import config_of
from registry.tasks import kind_name
from registry.values.display import Result
from registry.values.names import DEFAULT_DOMAIN, LM, key
from registry.values.period import Period


class Wishes(NamedTuple):
    """What `tvec init` was told. The data and the defaults decide the rest."""

    task: str | None
    kind: str | None
    base: str | None
    domain: str | None
    by: str
    periods: Sequence[str]
    keys: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Findings(Result):
    """The task that some data suggests, its rows by period, and how long training will take."""

    task: Task
    survey: Survey
    seconds: float | None

    def to_dict(self) -> dict[str, Any]:
        counts = {period: self.survey.summary.counts[period] for period in self.task.periods}
        fields = {"kind": self.task.kind, "base": self.task.base.model, "rows": counts}
        return fields | {"labels": list(self.survey.summary.spellings.values()), "training_seconds": self.seconds}

    def records(self) -> list[dict[str, Any]]:
        return [{"period": period, **self.survey.summary.counts[period]} for period in self.task.periods]

    def notes(self) -> list[str]:
        notes = [f"The task {self.task.name} is {self.task.kind}, on {self.task.base.model}."]
        if labels := sorted(self.survey.summary.spellings.values()):
            notes.append(f"It has {len(labels)} labels: {some(labels, 12)}.")
        if self.seconds is not None:
            minutes = max(round(self.seconds / 60), 1)
            time = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{minutes} minute{'s' * (minutes > 1)}"
            notes.append(f"Training will take roughly {time} on this machine. Fewer rows or tokens make it shorter.")
        return notes


def starter(root: Path, source: Source | None, wishes: Wishes) -> tuple[str, Findings | None]:
    """The text of a first `params.yaml`. With data, it lists the periods found there."""
    named_lm = wishes.task is not None and key(wishes.task) == LM
    kind = kind_name(wishes.kind) if wishes.kind else kind_of(source) if source and not named_lm else LM
    base = wishes.base or defaults.default_base(kind)
    base = str(Path(base).resolve()) if Path(base).is_dir() else base
    config = _config(base, named=bool(wishes.base))
    encoder = is_encoder(config) if config else base == defaults.ENCODER
    kind = "classification" if encoder and not (wishes.kind or source or named_lm) else kind
    name = wishes.task or (defaults.NAMES[kind] if source else "main")
    periods = [Period.parse(period).name for period in wishes.periods]
    fields = overlaid(defaults.new_task(kind, encoder), wishes.keys)
    fields |= {"base": base, "domain": wishes.domain or DEFAULT_DOMAIN, "periods": periods or ["2019", "2020", "2021"]}
    task, findings, where = valid(Task, fields | {"name": name}), None, {"path": "data.csv"}
    task = settled(task, config) if config else task
    if source:
        asked = [Period.parse(period) for period in periods]
        found = survey(source.but(max_rows=task.data.max_rows), asked or wishes.by, kind)
        if thin := [period for period in periods if period not in found.periods]:
            raise InputError(f"--periods: {some(thin)} has too few rows to train and to test on. Leave it out.")
        fields["periods"], task = found.periods, task.model_copy(update={"periods": tuple(found.periods)})
        findings = Findings(task, found, training_seconds(task, config, found) if config else None)
        where = source.data.model_dump(mode="json", exclude_defaults=True)
        where |= {"path": os.path.relpath(source.data.path, root)} if source.data.path else {}
    templates = Environment(loader=PackageLoader(__package__, ""), keep_trailing_newline=True, trim_blocks=True)
    templates.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)
    columns = (source.data if source else Data()).columns.model_dump()
    text = templates.get_template("params.jinja").render(source=where | {"columns": columns}, task=name, **fields)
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
