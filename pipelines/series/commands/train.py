"""`train`: a table says what its periods' rows are. Only what is new or changed is trained."""

import json
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pandas import DataFrame

from pipelines.data.periods import length_of
from pipelines.data.split import Summary, assign_splits, warn_of_oddities
from pipelines.data.table import latest_rows, read_rows
from pipelines.project.bases import described, fetch_base, is_encoder, with_base_defaults
from pipelines.project.defaults import chosen_kind, task_with
from pipelines.project.duration import announcement, training_seconds
from pipelines.project.first_look import fitted_to_rows
from pipelines.project.params import Base, Task
from pipelines.project.readability import better_base
from pipelines.project.record import keys_in, overrides
from pipelines.project.splitting import check_listed, labels_found
from pipelines.series.commands.labels import remarks_on_labels
from pipelines.series.intake.batches import take_in
from pipelines.series.intake.identities import unread_rows
from pipelines.series.journal.entries import Called
from pipelines.series.journal.steps import last_tried
from pipelines.series.opened import OpenSeries, reader_for
from pipelines.series.opening import changing, enter, find_series
from pipelines.series.running import rest, settle
from registry.backend import Backend
from registry.data.settings import READING
from registry.data.sources import Source
from registry.data.tables.memory import Table
from registry.errors import InputError, say, some, warn
from registry.planning.query import Query
from registry.tasks import kind, kind_name
from registry.values.documents import overlaid
from registry.values.labels import LabelMap
from registry.values.names import DEFAULT_DOMAIN
from registry.values.period import Period
from registry.values.version import Series, Versions
from registry.weights.ingest.checkpoint import config_of
from registry.weights.ingest.draft import Drafts

_UNMIXABLE = ("kind", "prompt", "input_tokens", "target_tokens", "chat_template")
"""Vectors that differ in one of these are not summed."""


def train(
    backend: Backend, query: Query, table: Table, base: Base | None, by: str | None, keys: dict[str, Any], folder: Path
) -> Versions:
    """Train each period of the table that the registry lacks, and return the versions of all of them."""
    drafts = Drafts()
    known = _existing(backend, query, base, folder, drafts)
    with ExitStack() as stack:
        series = stack.enter_context(changing(OpenSeries(backend, known, folder, True, drafts))) if known else None
        task, source, recorded = _settings(query, series, base, table, keys)
        usual = length_of(series.usual_period) if series else "year"
        if recorded:
            _announce(recorded.recorded() | {"by": usual}, task.recorded() | {"by": (by or usual).strip().lower()})
        reader = reader_for(task, series.changes if series else LabelMap(), source)
        first_year = series.usual_period.start.year if series else 0
        rows = latest_rows(reader, read_rows(reader, task.all_periods or by or usual, first_year))
        used = assign_splits(rows, task.data)
        if not recorded and (other := better_base(task, used, is_given=bool(base or known))):
            shutil.rmtree(folder / "base", ignore_errors=True)
            again = table if source.table is None else source.table
            return train(backend, query, again, Base(model=other), by, keys, folder)
        summary = Summary.of(used, kind(task.kind).cleaner)
        periods = _large_enough(task, summary)
        if not recorded:
            task = _introduced(task, used, summary, periods, keys)
        if not series:
            if not (folder / "base").exists():
                fetch_base(task.base, folder / "base", link=True)
            new = Series(domain=task.domain, task=task.name, base=drafts.base_in(folder / "base").manifest.id)
            series = stack.enter_context(changing(OpenSeries(backend, new, folder, True, drafts)))
        promote = task.promote
        if recorded and promote in ("always", "never"):  # That is a decision about this call's vectors.
            task = task.model_copy(update={"promote": recorded.promote})
        enter(series, *series.set_to(task, periods[-1]))
        unread = unread_rows(reader, rows, series.rows().table)
        intake = take_in(series, rows, "train", periods, unread, trusted=promote == "always")
        intake.refuse_held(series)
        later = [v.period for v in series.current if task.chained and v.span > Period.parse(periods[0])]
        settle(series, Called(command="train", exact=tuple({*periods, *later}), whole=tuple(periods), promote=promote))
        rest(series)
        for remark in remarks_on_labels(series):
            say(remark)
        tried = filter(None, (last_tried(series.state, series, period) for period in periods))
        return Versions(filter(None, map(series.version_of, tried)))


def _introduced(task: Task, used: DataFrame, summary: Summary, periods: list[str], given: Collection[str]) -> Task:
    """Say what was chosen for a new series, and return its task with the lengths that suit its rows."""
    task_kind = kind(task.kind)
    roles = [role for role in ("text", task_kind.answer) if role]
    columns = " and ".join(f"the {role} in {getattr(task.data.columns, role)!r}" for role in roles)
    say(f"{task.name} is {task.kind} on {task.base.model}{'' if task_kind.converses else f', from {columns}'}.")
    task = fitted_to_rows(task, used, given)
    labels_found(task, summary.labels, LabelMap(), (), task.name)
    to_train = task.model_copy(update={"periods": periods})
    config = config_of(task.base.model, task.base.revision)
    if seconds := training_seconds(to_train, config, summary, used.head(200).to_dict("records")):
        say(announcement(seconds))
    return task


def _large_enough(task: Task, summary: Summary) -> list[str]:
    """The periods to train: the listed ones, or those with enough rows."""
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


def _existing(backend: Backend, query: Query, base: Base | None, folder: Path, drafts: Drafts) -> Series | None:
    """The series that is meant, if there is one. With a base, that is the series on those very weights."""
    if not base:
        return find_series(backend, query)
    others = [v for v in backend.index().versions if v.task == query.task and query.domain in (None, v.domain)]
    if not (others or find_series(backend, query)):
        return None
    fetch_base(base, folder / "base", link=True)
    found = find_series(backend, replace(query, base=drafts.base_in(folder / "base").manifest.id))
    if not found and (current := {v.base_name for v in others if v.current}):
        say(
            f"{query.task} has a series on {some(current)}. This starts another, so queries will have to name the base."
        )
    return found


def _settings(
    query: Query, known: OpenSeries | None, base: Base | None, table: Table, keys: dict[str, Any]
) -> tuple[Task, Source, Task | None]:
    """The task of this call, its rows, and the task as the series recorded it."""
    past = keys_in(known.task.recorded()) if known else {}
    if past and kind_name(keys.get("kind") or past["kind"]) != past["kind"]:
        past = {"base": past["base"]}
    recorded = known.task if known and "kind" in past else None
    source = Source.inheriting(table, keys.get("data"), past.get("data", {}))
    keys = keys | {"name": query.task, "domain": known.key.domain if known else query.domain or DEFAULT_DOMAIN}
    task_kind = kind(recorded.kind) if recorded else chosen_kind(keys, source)
    past = {name: value for name, value in past.items() if name != "labels" or "labels" not in keys}
    task = task_with(overlaid(past, keys | {"kind": task_kind.name} | ({"base": base} if base else {})))
    config = config_of(str(known.base_folder)) if known else described(task.base.model, task.base.revision)
    if recorded and task.training.method != recorded.training.method and is_encoder(config):
        past["training"] = {name: value for name, value in past["training"].items() if name != "learning_rate"}
        task = task_with(overlaid(past, keys | {"base": task.base}))
    task = with_base_defaults(task, config)
    reading = {name: getattr(source.data, name) for name in READING}
    task = task.model_copy(update={"data": task.data.model_copy(update=reading)})
    return task, source.but(repeats=task.data.repeats), recorded


def _announce(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name, old, new in overrides(recorded, wanted):
        message = (
            f"{name} changes from {json.dumps(old):.80} to {json.dumps(new):.80}, for these periods and later ones."
        )
        if name in _UNMIXABLE:
            warn(f"{message} Periods that are not trained again cannot be averaged with them.")
        elif not name.startswith(("base.", "promote")):
            say(message)
