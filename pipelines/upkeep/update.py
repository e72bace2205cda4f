"""`update`: take in whatever rows have arrived, train what they need, and check the rest for staleness."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pandas import DataFrame

from pipelines.data.periods import length_of
from pipelines.data.table import frame_of, latest_rows, read_rows
from pipelines.evidence.check_result import Check
from pipelines.evidence.staleness import Checker, check_max_drop
from pipelines.project.record import settings_source
from pipelines.upkeep.intake import take_in
from pipelines.upkeep.labels import remarks_on_labels
from pipelines.upkeep.needs import NEARLY_ALL
from pipelines.upkeep.series import Upkeep
from pipelines.upkeep.summary import Batches, UpdatedPeriod, UpdateReport
from pipelines.upkeep.sync import Sync
from pipelines.upkeep.trying import try_sums
from registry.errors import InputError, NoRowsError, some
from registry.rows.sources import Source
from registry.tables.memory import Table
from registry.values.display import LEAST_TO_COMPARE
from registry.values.period import Period

_CHECKED_ROWS = 1000
_CHECKED_PERIODS = 3


def update(
    upkeep: Upkeep, table: Table, data: Mapping[str, Any] | None, whole: bool, dry_run: bool, max_drop: float | None
) -> UpdateReport:
    """The rows are kept before anything is trained, so a call that is killed loses only the step under way."""
    task = upkeep.task
    check_max_drop(max_drop, upkeep.kind)
    source = Source.inheriting(table, data, task.data.model_dump())
    source = source.but(repeats="keep" if task.data.repeats == "keep" else "correct")
    upkeep.task = task.model_copy(update={"data": task.data.model_copy(update={"columns": _columns(upkeep, source)})})
    reader = upkeep.reader(source, optional=True)
    usual = settings_source(upkeep.versions).span
    try:
        given = read_rows(reader, length_of(usual), usual.start.year)
    except NoRowsError:
        if whole:
            raise InputError("The table is empty, and with --whole that would delete every row.") from None
        given = frame_of({"text": []})
    has_answer = given[upkeep.kind.answer or "text"] != ""
    rows = latest_rows(reader, given[has_answer])
    raw = given[~has_answer & ~given["text_hash"].isin(rows["text_hash"])].drop_duplicates("text_hash")
    periods = {*upkeep.kept.log["period"].unique(), *rows["period"].unique()} if whole else ()
    covered = [period for period in periods if length_of(Period.parse(period)) == length_of(usual)]
    remarks = [] if whole else _lacking_rows(upkeep.table, rows)
    batches = {batch.id for batch in take_in(upkeep, rows, "update", covered, save=not dry_run)}
    listed = [batch for batch in Batches.of(upkeep).batches if batch.id in batches]
    complete = all(batch.status == "accepted" for batch in listed)
    sync = Sync(upkeep, whole=set(rows["period"].unique()) if whole and complete else ())
    steps = _planned(sync) if dry_run else sync.periods(upkeep.periods)
    if not dry_run:
        try_sums(upkeep)
    arrived = set(upkeep.kept.log.loc[upkeep.kept.log["batch"].isin(batches), "period"].unique())
    steps = [s for s in steps if s.status != "waiting" or (s.period in arrived and complete and s.new + s.corrected)]
    report = UpdateReport(task.name, steps, listed, len(raw), dry_run=dry_run)
    if len(raw) and rows.empty:
        column = getattr(source.data.columns, str(upkeep.kind.answer))
        remarks.append(f"No row has a {upkeep.kind.answer} in the column {column!r}.")
    if report.trained:
        remarks += remarks_on_labels(upkeep)
    if dry_run or raw.empty or not upkeep.current:
        return replace(report, remarks=remarks)
    return replace(report, remarks=remarks, check=_checked(upkeep, raw, rows, max_drop))


def _columns(upkeep: Upkeep, source: Source) -> Any:
    """Other names of columns hold for one call. An id is remembered, since it says what a row is."""
    return upkeep.task.data.columns.model_copy(update={"id": source.data.columns.id})


def _planned(sync: Sync) -> list[UpdatedPeriod]:
    needs = {period: sync.needs.of(period, sync.chain()) for period in sync.upkeep.periods}
    return [
        sync.unchanged(need, period) if need.action == "wait" else UpdatedPeriod.of(period, need, "planned", None)
        for period, need in needs.items()
    ]


def _lacking_rows(kept: DataFrame, rows: DataFrame) -> list[str]:
    """A table with nearly all of the kept rows, or of some periods' rows, may be meant as the whole table."""
    is_given = kept["key"].isin(rows["key"])
    looks_whole = is_given.groupby(kept["period"]).transform("mean").clip(lower=is_given.mean()) >= NEARLY_ALL
    if (lacking := kept[looks_whole & ~is_given]).empty:
        return []
    return [
        f"The table looks whole, but lacks {len(lacking)} kept rows of {some(lacking['period'].unique())}. They stay. "
        "If they were deleted on purpose, give the whole table with --whole."
    ]


def _checked(upkeep: Upkeep, raw: DataFrame, labelled: DataFrame, max_drop: float | None) -> Check | None:
    """Check the latest periods that have enough rows without labels, unless the model has nothing to go by."""
    if not any(version.origin.data_hash for version in upkeep.current) or not upkeep.kind.checked_by:
        return None
    newest = upkeep.current.newest.span
    sizes = raw["period"].value_counts()
    periods = sorted(Period.parse(name) for name in sizes.index[sizes >= LEAST_TO_COMPARE])
    labelled = labelled.assign(label=upkeep.kind.cleaner.renamed_column(labelled["label"], upkeep.changes.served_name))
    texts = {
        period: [
            *_sample(raw, period, ["text"]),
            *_sample(labelled[labelled["label"] != ""], period, ["text", "label"]),
        ]
        for period in [period for period in periods if period.end > newest.start][-_CHECKED_PERIODS:]
    }
    study = upkeep.served_scorer()
    return (
        Checker(upkeep.backend.planner(), upkeep.query, study, upkeep.splits, max_drop).check(texts) if texts else None
    )


def _sample(rows: DataFrame, period: Period, columns: Sequence[str]) -> list[dict[str, str]]:
    own = rows[rows["period"] == period.name].nsmallest(_CHECKED_ROWS, "text_hash")
    return list(own[list(columns)].to_dict("records"))
