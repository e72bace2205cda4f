"""`train`: a table says what its periods' rows are. Only what is new or changed is trained."""

import json
import shutil
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from pipelines.data.periods import length_of
from pipelines.data.split import Summary, assign_splits, warn_of_oddities
from pipelines.data.table import latest_rows, read_rows
from pipelines.project.bases import described, fetch_base, is_encoder, with_base_defaults
from pipelines.project.defaults import chosen_kind, task_with
from pipelines.project.duration import announcement, training_seconds
from pipelines.project.first_look import fitted_to_rows
from pipelines.project.params import Base, Task
from pipelines.project.readability import better_base
from pipelines.project.record import base_config, overrides, recorded_keys, recorded_task, settings_source
from pipelines.project.splitting import check_listed, labels_found
from pipelines.upkeep.batches import RowBatch
from pipelines.upkeep.intake import take_in
from pipelines.upkeep.labels import remarks_on_labels
from pipelines.upkeep.series import Upkeep, versions_of
from pipelines.upkeep.summary import Batches
from pipelines.upkeep.sync import Sync
from pipelines.upkeep.trying import try_sums
from registry.backend import Backend
from registry.errors import HeldError, InputError, say, some, warn
from registry.planning.query import Query
from registry.rows.settings import READING
from registry.rows.sources import Source
from registry.tables.memory import Table
from registry.tasks import kind, kind_name
from registry.values.documents import overlaid
from registry.values.names import DEFAULT_DOMAIN
from registry.values.period import Period
from registry.values.version import Series, Version, Versions
from registry.weights.ingest.checkpoint import config_of
from registry.weights.ingest.draft import Drafts

_UNMIXABLE = ("kind", "prompt", "input_tokens", "target_tokens", "chat_template")
"""Vectors that differ in one of these are not summed."""


def train(
    backend: Backend, query: Query, table: Table, base: Base | None, by: str | None, keys: dict[str, Any], folder: Path
) -> Versions:
    """Train each period of the table that the registry lacks, and return the versions of all of them."""
    drafts = Drafts()
    known = _inherited_from(backend, query, base, folder, drafts)
    task, source, recorded = _settings(backend, query, known, base, table, keys)
    usual = length_of(known.span) if known else "year"
    if recorded:
        _announce(recorded.recorded() | {"by": usual}, task.recorded() | {"by": (by or usual).strip().lower()})
    if not (known or (folder / "base").exists()):
        fetch_base(task.base, folder / "base", link=True)
    base_id = known.base if known else drafts.base_in(folder / "base").manifest.id
    upkeep = Upkeep(backend, task, Series(domain=task.domain, task=task.name, base=base_id), folder, drafts=drafts)
    if recorded and task.promote in ("always", "never"):
        # That is a decision about this call's vectors, so it is not recorded.
        upkeep.task = task.model_copy(update={"promote": recorded.promote})
    reader = upkeep.reader(source)
    rows = latest_rows(
        reader, read_rows(reader, task.all_periods or by or usual, known.span.start.year if known else 0)
    )
    used = assign_splits(rows, task.data)
    if not recorded and (other := better_base(task, used, is_given=bool(base or known))):
        shutil.rmtree(folder / "base")
        return train(
            backend, query, table if source.table is None else source.table, Base(model=other), by, keys, folder
        )
    summary = Summary.of(used, upkeep.kind.cleaner)
    periods = _large_enough(upkeep, summary)
    if not recorded:
        say(_introduction(task))
        upkeep.task = fitted_to_rows(task, used, keys)
        labels_found(task, summary.labels, upkeep.changes, (), task.name)
        to_train = upkeep.task.model_copy(update={"periods": periods})
        config = config_of(str(upkeep.base_folder()))
        if seconds := training_seconds(to_train, config, summary, used.head(200).to_dict("records")):
            say(announcement(seconds))
    whole = list(summary.counts if known else {*summary.counts, *upkeep.kept.log["period"].unique()})
    refuse_held(upkeep, take_in(upkeep, rows, "train", whole, save=True))
    first = Period.parse(periods[0])
    descendants = [v.period for v in upkeep.current if task.chained and v.span > first]
    sync = Sync(upkeep, whole=periods, exact=True)
    sync.periods(sorted({*periods, *descendants}, key=Period.parse))
    try_sums(upkeep)
    for remark in remarks_on_labels(upkeep):
        say(remark)
    return Versions(sync.version_of[period] for period in periods if period in sync.version_of)


def refuse_held(upkeep: Upkeep, batches: Sequence[RowBatch]) -> None:
    """Stop if a table's rows were held. Rows from the future are only warned of, as long as there are others."""
    ids = {batch.id for batch in batches if batch.state != "accepted"}
    log = upkeep.kept.log
    for batch in (batch for batch in Batches.of(upkeep).batches if batch.id in ids):
        is_stray = (log.loc[log["batch"] == batch.id, "day"] > date.today().toordinal()).all()
        if batch.status == "held" and (not is_stray or upkeep.table.empty):
            raise HeldError(batch.advice(upkeep.task.name))
        warn(batch.advice(upkeep.task.name))


def _large_enough(upkeep: Upkeep, summary: Summary) -> list[str]:
    """The periods to train: the listed ones, or those with enough rows."""
    task = upkeep.task
    least = 0 if task.periods else task.data.least_rows
    if task.periods:
        check_listed(task, summary, task.name)
    counts = {period: n for period, n in summary.counts.items() if sum(n.values()) >= least and n["train"]}
    strays = some((f"{p} ({sum(n.values())})" for p, n in summary.counts.items() if p not in counts), 12)
    if not counts:
        raise InputError(
            f"No period has {least} rows with some to train on, in {strays}. Add data, or choose longer periods. "
            "If this is a single split's file, give the whole period's folder."
        )
    if strays:
        warn(f"Left out until they have {least} rows: {strays}. Their rows are kept.")
    warn_of_oddities(Summary(counts, summary.labels), (), task.data)
    return list(counts)


def _inherited_from(backend: Backend, query: Query, base: Base | None, folder: Path, drafts: Drafts) -> Version | None:
    """The version that settles the series. With a base, that is the series on those very weights."""
    if not base:
        return settings_source(versions) if (versions := versions_of(backend, query)) else None
    others = [v for v in backend.index().versions if v.task == query.task and query.domain in (None, v.domain)]
    if not others:
        return None
    fetch_base(base, folder / "base", link=True)
    versions = versions_of(
        backend, Query(query.task, domain=query.domain, base=drafts.base_in(folder / "base").manifest.id)
    )
    if not versions and (current := {v.base_name for v in others if v.current}):
        say(
            f"{query.task} has a series on {some(current)}. This starts another, so queries will have to name the base."
        )
    return settings_source(versions) if versions else None


def _settings(
    backend: Backend, query: Query, known: Version | None, base: Base | None, table: Table, keys: dict[str, Any]
) -> tuple[Task, Source, Task | None]:
    """The task of this call, its rows, and the task as the series recorded it."""
    past = recorded_keys(known, backend.objects) if known else {}
    if past and kind_name(keys.get("kind") or past["kind"]) != past["kind"]:
        past = {"base": past["base"]}
    recorded = recorded_task(known, backend.objects) if known and "kind" in past else None
    source = Source.inheriting(table, keys.get("data"), past.get("data", {}))
    keys = keys | {"name": query.task, "domain": known.domain if known else query.domain or DEFAULT_DOMAIN}
    task_kind = kind(recorded.kind) if recorded else chosen_kind(keys, source)
    past = {name: value for name, value in past.items() if name != "labels" or "labels" not in keys}
    task = task_with(overlaid(past, keys | {"kind": task_kind.name} | ({"base": base} if base else {})))
    config = base_config(backend.objects, known.base) if known else described(task.base.model, task.base.revision)
    if recorded and task.training.method != recorded.training.method and is_encoder(config):
        past["training"] = {name: value for name, value in past["training"].items() if name != "learning_rate"}
        task = task_with(overlaid(past, keys | {"base": task.base}))
    task = with_base_defaults(task, config)
    reading = {name: getattr(source.data, name) for name in READING}
    task = task.model_copy(update={"data": task.data.model_copy(update=reading)})
    return task, source.but(repeats=task.data.repeats), recorded


def _introduction(task: Task) -> str:
    """What was chosen for a new series."""
    task_kind = kind(task.kind)
    roles = [role for role in ("text", task_kind.answer) if role]
    columns = " and ".join(f"the {role} in {getattr(task.data.columns, role)!r}" for role in roles)
    return f"{task.name} is {task.kind} on {task.base.model}{'' if task_kind.converses else f', from {columns}'}."


def _announce(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name, old, new in overrides(recorded, wanted):
        message = (
            f"{name} changes from {json.dumps(old):.80} to {json.dumps(new):.80}, for these periods and later ones."
        )
        if name in _UNMIXABLE:
            warn(f"{message} Periods that are not trained again cannot be averaged with them.")
        elif not name.startswith(("base.", "promote")):
            say(message)
