"""`train`: a table says what its periods' rows are. Only what is new or changed is trained."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipelines.data.periods import length_of
from pipelines.data.samples import Splits
from pipelines.gate import Gate, rejected
from pipelines.project.bases import fetch_base, is_encoder, settled
from pipelines.project.defaults import chosen_kind, default_keys, task_with
from pipelines.project.first_look import looked_at
from pipelines.project.params import Base, Task
from pipelines.project.record import overrides, settling_version
from pipelines.project.splitting import split_task
from pipelines.publishing import Publisher
from pipelines.scoring.scorer import Scorer
from pipelines.training.jobs import Job
from pipelines.training.trainer import Finetune, Trainer
from pipelines.upkeep.rows import RowKeys
from pipelines.upkeep.series import Upkeep, base_config, inherited_keys, versions_of
from registry.backend import Backend
from registry.errors import say, some, warn
from registry.files import cache_folder, read_json
from registry.history import History
from registry.planning.query import Query
from registry.rows.inherited import READING, inherited_source
from registry.rows.sources import Source
from registry.tables.memory import Table
from registry.tasks import kind, kind_name
from registry.values.names import DEFAULT_DOMAIN
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Series, Version, Versions
from registry.weights.ingest.checkpoint import config_of
from registry.weights.ingest.draft import draft_base

_UNMIXABLE = ("kind", "prompt", "input_tokens", "target_tokens")
"""Vectors that differ in one of these are not summed."""


def train(
    backend: Backend, query: Query, rows: Table, base: Base | None, by: str | None, keys: dict[str, Any], folder: Path
) -> Versions:
    """Train each period of the table that the registry lacks, and return the versions of all of them."""
    known = _inherited_from(backend, query, base, folder)
    task, source, recorded = _settings(backend, query, known, base, rows, keys)
    # An override of `promote` to `always` or `never` is a decision about this call's vectors, so it is not recorded.
    rule, insists = task.promote, keys.get("promote") == "always"
    task = task.model_copy(update={"promote": recorded.promote}) if recorded and rule in ("always", "never") else task
    upkeep, grid = Upkeep(backend, task, folder, known), length_of(known.span) if known else "year"
    if recorded:
        _announce(recorded.recorded() | {"by": grid}, task.recorded() | {"by": (by or grid).strip().lower()})
    first_year, source = known.span.start.year if known else 0, source._replace(changes=upkeep.changes)
    summary = split_task(
        task, source, upkeep.splits, task.name, by or grid, first_year, upkeep.labels() if recorded else ()
    )
    if not recorded:
        upkeep.task = looked_at(task, summary, upkeep.splits, "input_tokens" not in keys)
    periods = sorted(task.periods or summary.counts, key=Period.parse)
    trainer = upkeep.trainer(periods, read_json(upkeep.splits / "labels.json")["labels"])
    gate = Gate(backend, rule, insists, before=backend.index())
    publisher, versions = (
        Publisher(backend, trainer, gate, Scorer(trainer.drafts, cache_folder() / "scores")),
        Versions(),
    )
    for period in periods:
        # Under `never` nothing is current yet, and the chain goes on from what this call has staged.
        versions.append(
            _brought_up_to_date(publisher, period, [v for v in versions if rule == "never" and not v.retired])
        )
    return versions


def _inherited_from(backend: Backend, query: Query, base: Base | None, folder: Path) -> Version | None:
    """The version that settles the series. With a base, that is the series on those very weights."""
    if not base:
        return settling_version(versions) if (versions := versions_of(backend, query)) else None
    others = [v for v in backend.index().versions if v.task == query.task and query.domain in (None, v.domain)]
    if not others:
        return None
    fetch_base(base, folder / "base", link=True)
    versions = versions_of(
        backend, Query(query.task, domain=query.domain, base=draft_base(folder / "base").manifest.id)
    )
    if not versions and (current := {v.base_name for v in others if v.current}):
        say(
            f"{query.task} has a series on {some(current)}. This starts another, so queries will have to name the base."
        )
    return settling_version(versions) if versions else None


def _settings(
    backend: Backend, query: Query, known: Version | None, base: Base | None, rows: Table, keys: dict[str, Any]
) -> tuple[Task, Source, Task | None]:
    """The task of this call, its rows, and the task as the series recorded it."""
    config, past = None, dict[str, Any]()
    if known:
        config = base_config(backend, known)
        past = inherited_keys(backend, known, config)
        past = past if kind_name(keys.get("kind") or past["kind"]) == past["kind"] else {}
    recorded = settled(task_with(past, {}), config) if past and config else None
    source = inherited_source(rows, keys.get("data"), past.get("data", {}))
    keys = keys | {"name": query.task, "domain": known.domain if known else query.domain or DEFAULT_DOMAIN}
    task_kind = kind(past["kind"]) if past else chosen_kind(keys, source)
    model = base or (recorded.base if recorded else Base(model=task_kind.default_base))
    config = config or config_of(model.model, model.revision)
    past = {name: value for name, value in past.items() if name != "labels" or "labels" not in keys}
    method = keys["training"].get("method") if isinstance(keys.get("training"), dict) else None
    if recorded and method not in (None, recorded.training.method) and is_encoder(config):
        past["training"] = {name: value for name, value in past["training"].items() if name != "learning_rate"}
    task = settled(
        task_with(past or default_keys(task_kind, is_encoder(config)), keys | {"base": model, "kind": task_kind.name}),
        config,
    )
    reading = {name: getattr(source.data, name) for name in READING}
    task = task.model_copy(update={"data": task.data.model_copy(update=reading)})
    if not recorded:
        columns = [(role, getattr(source.data.columns, role)) for role in ("text", task_kind.answer) if role]
        say(
            f"{task.name} is {task.kind} on {model.model}, "
            f"from {' and '.join(f'the {role} in {name!r}' for role, name in columns)}."
        )
    return task, source.but(max_rows=task.data.max_rows, balance=task.data.balance, repeats=task.data.repeats), recorded


def _announce(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name, old, new in overrides(recorded, wanted):
        message = (
            f"{name} changes from {json.dumps(old):.80} to {json.dumps(new):.80}, for these periods and later ones."
        )
        if name in _UNMIXABLE:
            warn(f"{message} Periods that are not trained again cannot be averaged with them.")
        elif not name.startswith("base."):
            say(message)


def _brought_up_to_date(publisher: Publisher, period: str, staged: list[Version]) -> Version:
    """The version that has a period's rows and the chain's present start: one that exists, or else a new one."""
    backend, trainer, task = publisher.backend, publisher.trainer, publisher.trainer.task
    history, series = backend.history(), Series(domain=task.domain, task=task.name, base=trainer.base.manifest.id)
    chain = Timeline.of(
        {v.period: v for v in (*history.index.current(series), *staged)}.values() if task.chained else ()
    )
    job, others = trainer.job(period, after=chain), history.index.slots.get((series, period), [])
    starts = next((version.ids for version in chain if version.vector == job.parent), {None})
    changes = {
        v.vector: _change(trainer, job, v, history)
        or (v.link not in starts and "the vector that it starts from has changed")
        for v in others
    }
    if same := max(
        (v for v in others if not changes[v.vector]), key=lambda v: (v.current, not v.retired), default=None
    ):
        last = max(others, key=lambda version: version.origin.registered or "")
        again = not same.current and not rejected(same, history.index) and (last != same or publisher.gate.insists)
        if same.retired or (same.origin.fingerprints and not again):
            return same
        return publisher.publish([Finetune(None, [same])], lambda _: "another" if again else None)[0]
    if current := next((version for version in others if version.current), None):
        say(f"Training {period} again: {changes[current.vector]}.")
    return trained(publisher, job)


def trained(publisher: Publisher, job: Job) -> Version:
    """Train a job, register its vector, and clear away its checkpoint."""
    if job.parent and job.training.replay and not (job.earlier or job.amends):
        warn(f"`training.replay` does nothing for {job.name}, since no earlier period's rows were given.")
    (version,) = publisher.publish([publisher.trainer.finish(job)])
    publisher.trainer.discard(job)
    publisher.trainer.drafts.held.pop(version.vector, None)
    return version


def _change(trainer: Trainer, job: Job, version: Version, history: History) -> str | None:
    """Why a version is not what a job would give, apart from its start."""
    incidental = {
        "base",
        "base_revision",
        "parent",
        "start",
        *([] if trainer.task.labels and not trainer.changes else ["labels"]),
    }
    ours, theirs = (
        {n: v for n, v in flat.items() if n not in incidental} for flat in (job.parameters, version.origin.parameters)
    )
    if version.origin.data_hash != job.data[job.name]:
        keys, record = RowKeys(kind(job.spec.kind), trainer.changes), history.fingerprints(version)
        if not record or keys.trained(record) != keys.trained(Splits(trainer.splits).fingerprints([job.name])):
            return "its data has changed"
    return None if ours == theirs else "its settings have changed"
