"""`changes` on a registered series: its two models, and the rows of their dates."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipelines.evidence.changes import MOST_TEXTS, Side, changes, mixed
from pipelines.evidence.changes_result import Changes
from pipelines.evidence.inputs import registered
from pipelines.project.params import RESEEDED
from pipelines.series.opened import OpenSeries
from registry.data.file_names import SPLITS
from registry.data.history import unseen
from registry.data.sampling import rows_by_date, sampled
from registry.data.tables.memory import Table
from registry.planning.query import Query
from registry.tasks.base import Row
from registry.tasks.judging import fair_rows
from registry.values.period import Period
from registry.values.plan import Plan


def changes_between(
    series: OpenSeries, dates: Sequence[Query], table: Table, reading: Mapping[str, Any] | None
) -> Changes:
    """Words are counted in the table's rows of the two dates if it has both, and else in the kept rows."""
    study = registered(series.backend, dates[0])
    plans = series.backend.plans(dates)
    rows = [_kept(series, plan, *SPLITS) for plan in plans]
    if table is None:
        judged = mixed(*(unseen(_kept(series, plan, "test", "validation"), study.seen) for plan in plans))
    else:
        found = rows_by_date(study.reader(study.source(table, reading), optional=True))
        dated: list[list[Row]] = [
            sampled(row for day, own in found.items() if Period.parse(plan.period).contains(day) for row in own)
            for plan in plans
        ]
        rows = dated if all(dated) else rows
        judged = list(
            fair_rows(sampled(row for own in found.values() for row in own), [(study.history, study.vectors)])
        )
    twins = study.history.index.current(study.vectors[0].series.model_copy(update={"variant": RESEEDED}))
    before, after = map(Side, plans, rows)
    return changes(study, before, after, judged[:MOST_TEXTS], twins)


def _kept(series: OpenSeries, plan: Plan, *splits: str) -> list[Row]:
    """The kept rows of the periods that a plan's date touches, or if it touches none, of those of its vectors."""
    date = Period.parse(plan.period)
    touched = [p.name for p in map(Period.parse, series.state.in_order()) if p.start < date.end and date.start < p.end]
    periods = touched or [term.period for term in plan.terms if term.task == plan.task]
    return sampled(row for period in periods for row in series.rows().splits.rows(period, *splits))
