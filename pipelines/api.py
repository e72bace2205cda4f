"""The whole loop from Python. Nothing here needs DVC, git or a project folder, or reads the working directory."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict, Unpack, overload

from pipelines.data.examples import advisories as advisories
from pipelines.data.periods import length_of
from pipelines.data.samples import Splits
from pipelines.evidence import backtest as backtesting
from pipelines.evidence import staleness
from pipelines.evidence import tune as tuning
from pipelines.evidence.changes_result import Changes
from pipelines.evidence.check_result import Check
from pipelines.evidence.compacting import Compaction, compact_series
from pipelines.evidence.inputs import entry_of, registered, splits_of, trainer_of, with_splits
from pipelines.evidence.results import Backtest, Tuning
from pipelines.project import params
from pipelines.project.layout import Project
from pipelines.series.commands import decisions, forgetting, labels
from pipelines.series.commands import train as training
from pipelines.series.commands import update as updating
from pipelines.series.commands.changed import changes_between
from pipelines.series.opened import OpenSeries, scratch_of
from pipelines.series.opening import changing, existing, looking_at, start, turn_at
from pipelines.series.reporting.log import Log
from pipelines.series.reporting.publishing import publish
from pipelines.series.reporting.status import Status, Statuses
from pipelines.series.reporting.summary import Batches, UpdateReport
from pipelines.training.tracking import record_evidence
from registry.api import Registry, backend_of
from registry.backend import Backend
from registry.data.settings import Columns as ColumnNames
from registry.data.settings import valid
from registry.data.tables.memory import Table
from registry.errors import InputError
from registry.planning.query import Query
from registry.store.files import StrPath
from registry.values.documents import overlaid
from registry.values.names import suggestion
from registry.values.period import PeriodLike
from registry.values.version import Versions

Where = Registry | StrPath | None
_FOR_PROJECTS = ("name", "test_periods", "experiments", "backtest", "variants", "label_map")
Columns = Mapping[str, str | Sequence[str]] | None


class Place(TypedDict, total=False):
    """The keywords that say where a series is: in which registry, and if its task has several, which one."""

    registry: Where
    domain: str | None
    base: str | None


def train(
    rows: Table,
    *,
    task: str,
    base: StrPath | Mapping[str, str] | None = None,
    by: str | None = None,
    domain: str | None = None,
    columns: Columns = None,
    registry: Where = None,
    **keys: Any,
) -> Versions:
    """Finetune on each period of some dated rows, register the vectors, and return their versions.

    `rows` is a path, a DataFrame, a dataset or a list of dicts, with `date`, `text`, and `label` or `summary`;
    `columns` gives your names for those. `keys` are those of a task in `params.yaml`, such as `input_tokens=64` or
    `training={"method": "full"}`. What is left out is inherited from the series, or has its default. The rows are
    kept, and only what is new or changed is trained. To add a few rows to a period, use `update`.
    """
    if unused := [name for name in _FOR_PROJECTS if keys.get(name)]:
        raise InputError(f"`{unused[0]}` is for projects, and `train` does not take it.")
    if unknown := sorted(keys.keys() - params.Task.model_fields.keys()):
        known = [*params.Task.model_fields, "columns", "by", "registry"]
        hint = f"Write columns={{{unknown[0]!r}: ...}}." if unknown[0] in ColumnNames.model_fields else ""
        raise InputError(f"`train` has no keyword {unknown[0]!r}. {hint or suggestion(unknown[0], known)}")
    backend = backend_of(registry)
    asked = Query.of(task=task, domain=domain)
    model = valid(params.Base, dict(base) if isinstance(base, Mapping) else str(base)) if base else None
    keys |= {"data": data} if (data := _reading(keys.get("data"), columns)) else {}
    with turn_at(backend, task) as folder:
        return training.train(backend, asked, rows, model, by, keys, folder)


def update(
    task: str,
    rows: Table = None,
    *,
    whole: bool = False,
    dry_run: bool = False,
    max_drop: float | None = None,
    columns: Columns = None,
    data: Mapping[str, Any] | None = None,
    **series: Unpack[Place],
) -> UpdateReport:
    """Take in the whole table or only its new rows, with or without labels, and keep the task's model up to date.

    New, late and corrected rows are kept, unless they look wrong and are held. With `whole`, kept rows that the table
    lacks are deleted. What is trained goes live unless it is worse than the served model. Rows without labels are
    checked for a drop of more than `max_drop`. The result has `trained`, `promoted`, `held` and `stale`.
    Without rows it only does what is left to do, which rebuilds a lost registry.
    """
    options = (_reading(data, columns), whole, max_drop)
    key = updating.fingerprint(rows, *options)
    with _looking_at(task, series) as found:
        if dry_run:
            return updating.update(found, rows, *options, key)
        if report := updating.quiet_report(found, key):
            return report
    with _changing(task, series) as found:
        return updating.update(found, rows, *options, key)


@overload
def status(task: str, **series: Unpack[Place]) -> Status: ...
@overload
def status(task: None = None, **series: Unpack[Place]) -> Statuses: ...
def status(task: str | None = None, **series: Unpack[Place]) -> Status | Statuses:
    """Say what is live, its score on arrival, and what needs a person: for one task, or as a list for all."""
    if task:
        with _looking_at(task, series) as found:
            return Status.of(found)
    listed = (key for key in backend_of(series.get("registry")).index().series if not key.variant)
    keys = [key for key in listed if series.get("domain") in (None, key.domain)]
    return Statuses(status(key.task, registry=series.get("registry"), domain=key.domain, base=key.base) for key in keys)


def republish(task: str, **series: Unpack[Place]) -> None:
    """Bring a series' report and page up to date, if its journal is here."""
    with _looking_at(task, series) as found:
        if found.state.last_rest:
            publish(found)


def batches(task: str, **series: Unpack[Place]) -> Batches:
    """List what arrived when, what became of it, and the versions that it made."""
    with _looking_at(task, series) as found:
        return Batches.of(found)


def undo(task: str, batch: int | None = None, *, why: str | None = None, **series: Unpack[Place]) -> UpdateReport:
    """Leave out a batch or a change of labels, by default the last. What had learnt from it is replaced at once."""
    with _changing(task, series) as found:
        return decisions.undo(found, batch, why)


def accept(task: str, batch: int, *, why: str | None = None, **series: Unpack[Place]) -> UpdateReport:
    """Take in a batch that was held or undone, and train what it needs."""
    with _changing(task, series) as found:
        return decisions.accept(found, batch, why)


def pause(task: str, *, why: str | None = None, **series: Unpack[Place]) -> UpdateReport:
    """Stop training on new rows until `resume`. They are still kept. It does not wait for a call that is running."""
    backend, query = _located(task, **series)
    with TemporaryDirectory() as folder:
        start(found := OpenSeries(backend, existing(backend, query), Path(folder), writable=True), adopting=False)
        report = decisions.pause(found, why)
        publish(found)
        return report


def resume(
    task: str, period: PeriodLike | None = None, *, why: str | None = None, **series: Unpack[Place]
) -> UpdateReport:
    """Lift the pause and every rollback or retirement, or those of one period, and do what has waited."""
    with _changing(task, series) as found:
        return decisions.resume(found, period, why)


def adopt(task: str, **series: Unpack[Place]) -> UpdateReport:
    """Go on from the rows that are here, although the registry has followed a later journal, or another."""
    with _changing(task, series, adopting=True) as found:
        return decisions.after_decision(found, "adopt", f"{task} goes on from the rows in {found.journal.store}.")


def log(task: str, **series: Unpack[Place]) -> Log:
    """List what happened to a series, when, by whom and why."""
    with _looking_at(task, series) as found:
        return Log.of(found)


def forget(
    task: str,
    rows: Table,
    *,
    columns: Columns = None,
    data: Mapping[str, Any] | None = None,
    why: str | None = None,
    **series: Unpack[Place],
) -> UpdateReport:
    """Erase the kept rows that have these texts or ids, and train again every vector that has learnt from them."""
    with _changing(task, series) as found:
        return forgetting.forget(found, rows, _reading(data, columns), why)


def relabel(
    task: str,
    *,
    rename: Mapping[str, str] | None = None,
    retire: Sequence[str] | str = (),
    restore: Sequence[str] | str = (),
    file: StrPath | None = None,
    dry_run: bool = False,
    **series: Unpack[Place],
) -> labels.Labels:
    """List a classifier's labels, after renaming, retiring or restoring some. Two names that become one are merged.

    Every model of the series answers with the new names, and rows may go on using the old ones. A YAML `file` takes the
    same three keys, also for labels that no row has had yet.
    """
    retired, restored = ([given] if isinstance(given, str) else given for given in (retire, restore))
    typed = valid(labels.LabelRules, {"rename": rename or {}, "retire": retired, "restore": restored})
    filed = labels.LabelRules.in_file(Path(file)) if file else labels.LabelRules()
    changes = (rename or retire or restore or file) and not dry_run
    with (_changing if changes else _looking_at)(task, series) as found:
        return labels.relabel(found, typed, filed, dry_run)


def _located(
    task: str, registry: Where = None, domain: str | None = None, base: str | None = None
) -> tuple[Backend, Query]:
    return backend_of(registry), Query.of(task=task, domain=domain, base=base)


@contextmanager
def _changing(task: str, series: Place, adopting: bool = False) -> Iterator[OpenSeries]:
    backend, query = _located(task, **series)
    with (
        turn_at(backend, task) as folder,
        changing(OpenSeries(backend, existing(backend, query), folder, writable=True), adopting) as found,
    ):
        yield found


def _looking_at(task: str, series: Place) -> AbstractContextManager[OpenSeries]:
    return looking_at(*_located(task, **series))


def _reading(data: Any, columns: Columns) -> Any:
    return overlaid(data or {}, {"columns": dict(columns)}) if columns else data


def backtest(
    task: str,
    rows: Table = None,
    *,
    retrain: bool = False,
    max_rows: int = 1000,
    budget: int = 24,
    data: Mapping[str, Any] | None = None,
    project: StrPath | None = None,
    **series: Unpack[Place],
) -> Backtest:
    """Hide each trained period in turn, find which way of resolving it works best, and have `resolve` follow that.

    With `retrain`, one finetune on all earlier periods is set beside them. `max_rows` caps each split that is scored,
    and `data` takes the keys of `data` in `params.yaml`, such as `columns`. With the folder of a `project`, its cached
    scores are used. Without `rows`, it takes the project's splits, or else the series' kept rows.
    """
    backend, asked = _located(task, **series)
    folder = None if project is None else Project(Path(project))
    valid(params.BacktestSettings, {"rows": max_rows, "budget": budget, "retrain": retrain})
    known = registered(backend, asked, folder)
    with turn_at(backend, task, "backtest") as name, looking_at(backend, asked, name / "kept") as found_series:
        if rows is not None:
            splits = splits_of(known, known.source(rows, data), name / "given", max_rows)
        elif folder and (entry := entry_of(folder, known.vectors.newest.series)):
            splits = Splits(
                folder.splits(entry), relabel=partial(known.kind.relabelled, name=known.changes.served_name)
            )
        elif known.task and len(found_series.rows().table):
            splits = found_series.rows().splits
        else:
            if folder and (folder.root / "params.yaml").exists():
                folder.task(task)  # It says what is wrong with the project.
            raise InputError(f"Neither a project nor kept rows of {task} are here. Give its dated text with --data.")
        study = with_splits(known, splits, max_rows)
        # Finetunes are kept until the backtest is done, so that one which is interrupted can go on.
        scratch = scratch_of(backend, task, "backtest")
        trainer = partial(trainer_of, study, name / "base", scratch)
        found = backtesting.backtest(study, trainer, budget, retrain)
        shutil.rmtree(scratch, ignore_errors=True)
    record_evidence(backend, found)
    return Backtest.of(found)


def tune(
    query: str,
    rows: Table,
    *,
    max_rows: int = 1000,
    budget: int = 24,
    data: Mapping[str, Any] | None = None,
    project: StrPath | None = None,
    **series: Unpack[Place],
) -> Tuning:
    """Fit the weights for one period, such as "topic, 2027-Q1", to some of its rows.

    They are recorded only if held-out rows confirm that they beat the current plan.
    """
    asked = Query.of(query)
    backend, named = _located(str(asked.task), **series)
    asked = replace(asked, domain=named.domain, base=named.base)
    valid(params.BacktestSettings, {"rows": max_rows, "budget": budget})
    study = registered(backend, asked, None if project is None else Project(Path(project)))
    return tuning.tune(backend, asked, study, study.source(rows, data), max_rows, budget)


def check(
    task: str,
    rows: Table,
    *,
    reference: Table = None,
    max_drop: float | None = None,
    by: str | None = None,
    max_rows: int = 1000,
    to_label: int = 0,
    data: Mapping[str, Any] | None = None,
    **series: Unpack[Place],
) -> Check:
    """Say from raw text how far each of its periods has moved, what that has probably cost, and what to do.

    `reference` is labelled rows from the model's own time, for vectors that were not trained here. The result's `stale`
    is true if an estimated drop is over `max_drop`. Labels on a few random rows narrow the estimate; without any, it
    cannot see a change in what they mean. The result's `to_label` has that many rows to label next.
    """
    valid(params.BacktestSettings, {"rows": max_rows})
    backend, query = _located(task, **series)
    study = registered(backend, query)
    source = study.source(rows, data)
    known = None if reference is None else study.source(reference, data)
    texts = staleness.texts_by_period(study, source, by or length_of(study.vectors.newest.span))
    with looking_at(backend, query) as kept:
        checker = staleness.Checker(backend.planner(), query, study, kept.rows().splits, max_drop, max_rows, known)
        found = checker.check(texts)
    return replace(found, to_label=checker.to_label(source, texts, to_label)) if to_label > 0 else found


def changes(
    task: str,
    before: PeriodLike,
    after: PeriodLike,
    data: Table = None,
    *,
    columns: Columns = None,
    reading: Mapping[str, Any] | None = None,
    **series: Unpack[Place],
) -> Changes:
    """Say what changed between two dates: the texts that their models judge differently, the labels, and the words.

    The models judge the two dates' held-out rows, or else the texts in `data`, which need neither dates nor labels.
    `reading` takes the keys of `data` in `params.yaml`.
    """
    backend, query = _located(task, **series)
    dates = [replace(query, period=Query.of(task, period).needs_period()) for period in (before, after)]
    with looking_at(backend, query) as found:
        return changes_between(found, dates, data, _reading(reading, columns))


def compact(
    task: str,
    rows: Table,
    *,
    size: float = 0.1,
    tolerance: float = 0.5,
    max_rows: int = 1000,
    data: Mapping[str, Any] | None = None,
    **series: Unpack[Place],
) -> Compaction:
    """Derive from each dense vector a form of `size` times its bytes, as a new version.

    That becomes current if it loses at most `tolerance` percent of the score on these rows, alone and in a sum.
    """
    valid(params.BacktestSettings, {"rows": max_rows})
    backend, asked = _located(task, **series)
    with turn_at(backend, task):
        study = registered(backend, asked)
        return compact_series(backend, study, study.source(rows, data), size, tolerance, max_rows)
