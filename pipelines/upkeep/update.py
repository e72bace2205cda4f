"""`update`: take in whatever rows have arrived, train what they need, and check the rest for staleness."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from pipelines.data.partition import NO_ANSWER, TRAIN, Partition
from pipelines.data.periods import length_of
from pipelines.data.samples import Sample
from pipelines.data.split import write_splits
from pipelines.evidence.check_result import Check
from pipelines.evidence.inputs import registered
from pipelines.evidence.staleness import LEAST_ROWS, Checker, check_max_drop
from pipelines.gate import Gate
from pipelines.project.splitting import labels_found
from pipelines.publishing import Publisher, why_staged
from pipelines.scoring.scorer import Scorer
from pipelines.upkeep.labels import absences
from pipelines.upkeep.rows import RowKeys
from pipelines.upkeep.series import Upkeep, turn_at, versions_of
from pipelines.upkeep.steps import PeriodStep, StepPlanner
from pipelines.upkeep.summary import UpdatedPeriod, UpdateReport
from pipelines.upkeep.train import trained
from registry.backend import Backend
from registry.errors import NoRowsError, ResolveError, some
from registry.files import cache_folder
from registry.planning.query import Query
from registry.rows.inherited import READING, inherited_source
from registry.rows.sources import Source
from registry.tables.memory import Table
from registry.tasks import kind
from registry.tasks.base import Row
from registry.values.names import LM, suggestion
from registry.values.timeline import Timeline
from registry.weights.tensor import Array

_CHECKED_ROWS, _CHECKED_PERIODS, _RAW_ROWS = 1000, 3, 300


def update(
    backend: Backend, query: Query, rows: Table, data: Mapping[str, Any] | None, dry_run: bool, max_drop: float | None,
    folder: Path, only_new_periods: bool = False,
) -> UpdateReport:  # fmt: skip
    """Each step is registered before the next begins, so a call that is killed loses only the one under way."""
    if not (versions := versions_of(backend, query)):
        known = suggestion(str(query.task), {version.task for version in backend.index().versions})
        raise ResolveError(f"There is no series {query.task!r} to update. {known} To start one, run `tvec train`.")
    upkeep = Upkeep.of(backend, versions, folder)
    task, task_kind, known_version = upkeep.task, kind(upkeep.task.kind), upkeep.known
    assert known_version
    check_max_drop(max_drop, task_kind)
    source = inherited_source(rows, data, task.data.model_dump())._replace(changes=upkeep.changes)
    repeats = "keep" if task.data.repeats == "keep" else "correct"
    source = source.but(max_rows=task.data.max_rows, balance=task.data.balance, repeats=repeats)
    with TemporaryFile(dir=folder) as file:
        try:
            reader = task_kind.reader(source, task.label_map, optional=True)
            partition = Partition(reader, length_of(known_version.span), file, known_version.span.start.year)
        except NoRowsError:
            return UpdateReport(task.name, dry_run=dry_run)
        keys = RowKeys(task_kind, upkeep.changes)
        planner = StepPlanner(partition, backend.history(), known_version.series, keys, task_kind.answer)
        steps = [step for step in planner.steps(task.chained) if step.action == "train" or not only_new_periods]
        unlabelled = sum(map(len, partition.places.values())) - sum(map(len, planner.labelled.values()))
        report = UpdateReport(task.name, [_planned(step) for step in steps], unlabelled, dry_run=dry_run)
        if unlabelled and not planner.labelled:
            column = getattr(source.data.columns, str(task_kind.answer))
            report = replace(report, remarks=[f"No row has a {task_kind.answer} in the column {column!r}."])
        if dry_run:
            return report
        if any(step.action != "wait" for step in steps):
            report = replace(report, periods=list(_carried_out(upkeep, planner, steps)))
            report = replace(report, remarks=[*report.remarks, *absences(upkeep.current(), upkeep.changes)])
        if unlabelled and _analogy_is_confirmed(upkeep):
            report = replace(report, remarks=[*report.remarks, *_language_learnt(upkeep, source, rows)])
        return replace(report, check=_checked(upkeep, partition, max_drop)) if unlabelled else report


def _planned(step: PeriodStep) -> UpdatedPeriod:
    status = "waiting" if step.action == "wait" else "planned"
    return UpdatedPeriod(step.period.name, step.action, step.new, step.corrected, status, reason=step.hold)


def _carried_out(upkeep: Upkeep, planner: StepPlanner, steps: Sequence[PeriodStep]) -> Iterator[UpdatedPeriod]:
    task, partition, backend = upkeep.task, planner.partition, upkeep.backend
    splits = {step.period: step.splits for step in steps if step.action != "wait"}
    # The other periods in hand are for replay, and for the baselines.
    last = max(splits)
    others = {
        period: partition.splits(planner.labelled[period]) for period in sorted(planner.labelled) if period < last
    }
    splits = {period: parts for period, parts in others.items() if len(parts[TRAIN])} | splits
    summary = write_splits(partition, sorted(splits.items(), key=lambda pair: pair[0]), upkeep.splits)
    trainer = upkeep.trainer(
        list(summary.counts), labels_found(task, summary, upkeep.changes, upkeep.labels(), task.name)
    )
    gate = Gate(backend, task.promote, careful=True)
    publisher = Publisher(
        backend,
        trainer,
        gate,
        Scorer(trainer.drafts, cache_folder() / "scores"),
        raw=_raw(planner, steps),
        compared=last.name,
    )
    for step in steps:
        current = upkeep.current()
        own, earlier = current.containing(step.period), current.preceding(step.period)
        still_linked = own and earlier and earlier.leads_to(own) and not step.new + step.corrected
        if step.action == "wait":
            yield _planned(step)
        elif not still_linked:  # Or it was to follow a new vector that has not gone live.
            job = trainer.job(
                step.period.name, after=current if task.chained else (), amends=own if step.action == "amend" else None
            )
            if not step.passes_on and (link := _link_to_keep(current, step)):
                job = job.model_copy(update={"standing": job.standing | {"stands_for": [link]}})
            version = trained(replace(publisher, gate=replace(gate, hold=step.hold)), job)
            yield replace(
                _planned(step), status="promoted" if version.current else "staged", version=version.number,
                score=version.score, gain=gate.gains.get(version.period),
                reason=None if version.current else why_staged(version),
                baselines=version.origin.baselines,
            )  # fmt: skip


def _link_to_keep(current: Timeline, step: PeriodStep) -> str | None:
    """What the next period started from, if that was this period's vector or, for a new period, the one before."""
    following = next((version for version in current if version.span.start >= step.period.end), None)
    before = following and current.preceding(following.span)
    return following.link if following and before and before.leads_to(following) else None


def _analogy_is_confirmed(upkeep: Upkeep) -> bool:
    evidence = upkeep.backend.planner().evidence(upkeep.known.series) if upkeep.known else []
    return next((each.method for each in evidence if each.scope == "future"), None) == "analogy"


def _language_learnt(upkeep: Upkeep, source: Source, rows: Table) -> list[str]:
    """Train `lm` on the text of each period that it lacks. Changing an earlier one would void the backtest."""
    assert upkeep.known
    query, reading = (
        Query(LM, domain=upkeep.task.domain, base=upkeep.known.base),
        source.data.model_dump(include=set(READING)),
    )
    with turn_at(upkeep.backend, LM) as folder:
        done = update(
            upkeep.backend, query, rows if source.table is None else source.table, reading, False, None, folder, True
        )
    return [f"A backtest confirmed the analogy, so `lm` has learnt the text of {some(done.promoted)}."] * bool(
        done.promoted
    )


def _raw(planner: StepPlanner, steps: Sequence[PeriodStep]) -> dict[str, Sample]:
    """For each period of which most rows lack a label, a sample of those."""
    partition, found = planner.partition, {}
    for step in (step for step in steps if step.period in partition.places and planner.answer):
        rows = partition.rows(step.period)
        if len(raw := rows[rows[str(planner.answer)] == NO_ANSWER]) > len(rows) / 2:
            found[step.period.name] = Sample(_some(partition, raw, _RAW_ROWS))
    return found


def _checked(upkeep: Upkeep, partition: Partition, max_drop: float | None) -> Check | None:
    current, answer, texts = upkeep.current(), str(kind(upkeep.task.kind).answer), {}
    if not any(version.origin.profile for version in current):
        return None
    for period in (period for period in partition.places if period.end > current.newest.span.start):
        rows = partition.rows(period)
        if (raw := rows[answer] == NO_ANSWER).sum() >= LEAST_ROWS:
            texts[period] = (rows, rows[~raw])
    latest = {
        p: [row for rows in texts[p] for row in _some(partition, rows, _CHECKED_ROWS)]
        for p in list(texts)[-_CHECKED_PERIODS:]
    }
    series = current[0].series
    query = Query(series.task, domain=series.domain, base=series.base)
    return (
        Checker(upkeep.backend.planner(), query, registered(upkeep.backend, query), max_drop).check(latest)
        if latest
        else None
    )


def _some(partition: Partition, rows: Array, most: int) -> list[Row]:
    chosen = rows[np.argsort(rows["text"])[:most]]
    return [json.loads(line) for lines in partition.spool.lines(chosen) for line in lines]
