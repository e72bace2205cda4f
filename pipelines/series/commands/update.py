"""`update`: take in whatever rows have arrived, train what they need, and check the rest for staleness."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pandas import DataFrame

from pipelines.data.periods import length_of
from pipelines.data.table import frame_of, latest_rows, read_rows
from pipelines.evidence.check_result import Check
from pipelines.evidence.staleness import Checker, check_max_drop
from pipelines.project.first_look import MISSING_LABELS
from pipelines.series.commands.labels import remarks_on_labels
from pipelines.series.intake.batches import Intake, take_in
from pipelines.series.intake.identities import unread_rows
from pipelines.series.intake.vetting import known_labels
from pipelines.series.journal.entries import Batch, Called, Checked, Looked, Rested
from pipelines.series.journal.following import followed
from pipelines.series.journal.steps import last_tried, own_start, step_for
from pipelines.series.opened import OpenSeries, reader_for
from pipelines.series.opening import enter
from pipelines.series.recognising import NEARLY_ALL
from pipelines.series.reporting.summary import UpdatedPeriod, UpdateReport, listed
from pipelines.series.running import report_of, rest, settle
from registry.data.reader import Reader
from registry.data.sources import Source
from registry.data.tables.memory import Table, is_path
from registry.errors import InputError, NoRowsError, some, warn
from registry.store.files import file_digest
from registry.values.display import LEAST_TO_COMPARE
from registry.values.documents import digest
from registry.values.labels import same_label
from registry.values.period import Period

_CHECKED_ROWS = 1000
_CHECKED_PERIODS = 3


def fingerprint(table: Table, *options: object) -> str | None:
    """A hash of the files that `update` is given, and of how. A table in memory or on the hub has none."""
    if not is_path(table) or not (path := Source.of(table).data.path):
        return None
    root = Path(path).expanduser()
    files = sorted(filter(Path.is_file, [root, *root.rglob("*")]))
    return digest([str(table), repr(options), {str(file): file_digest(file) for file in files}])


def quiet_report(series: OpenSeries, table: str | None) -> UpdateReport | None:
    """The report, if the last call came to rest on the very same table and nothing has happened since."""
    state = series.state
    last = state.entries[-1]
    is_served = all(series.has(own.live) for own in state.periods.values() if own.live)
    if not (table and isinstance(last, Rested) and last.table == table and is_served) or followed(state, series.own):
        return None
    return report_of(series, [], batches=[listed(series, state.arrivals[number - 1]) for number in last.repeats])


def update(
    series: OpenSeries,
    table: Table,
    data: Mapping[str, Any] | None,
    whole: bool,
    max_drop: float | None,
    key: str | None,
) -> UpdateReport:
    """The rows are kept before anything is trained, so a call that is killed loses only the step under way.

    `key` is the table's fingerprint. For a series whose journal is not writable, this is a dry run.
    """
    task = series.task
    check_max_drop(max_drop, series.kind)
    source = Source.inheriting([] if table is None else table, data, task.data.model_dump())
    source = source.but(repeats="keep" if task.data.repeats == "keep" else "correct")
    reader = reader_for(task, series.changes, source, optional=True)
    given = _read(series, reader, whole)
    # Other names of columns hold for one call. An id is remembered, since it says what a row is.
    columns = task.data.columns.model_copy(update={"id": source.data.columns.id})
    task = task.model_copy(update={"data": task.data.model_copy(update={"columns": columns})})
    enter(series, *series.set_to(task, series.usual_period.name))
    has_answer = given[series.kind.answer or "text"] != ""
    rows = latest_rows(reader, given[has_answer])
    raw = given[~has_answer & ~given["text_hash"].isin(rows["text_hash"])].drop_duplicates("text_hash")
    kept = series.rows().table
    periods = {*series.state.periods, *rows["period"].unique()} if whole else ()
    covered = [period for period in periods if length_of(Period.parse(period)) == length_of(series.usual_period)]
    remarks = [] if whole else _lacking_rows(kept, rows)
    intake = take_in(series, rows, "update", covered, unread_rows(reader, rows, kept) if whole else None)
    complete = tuple(sorted(rows["period"].unique())) if whole and intake.is_complete else ()
    call = Called(command="update", whole=complete, promote=task.promote, max_drop=max_drop)
    dry_run = not series.journal.writable
    steps = _planned(series, call) if dry_run else settle(series, call)
    steps += _waiting(series, intake, {step.period for step in steps})
    remarks += intake.remarks(series)
    if len(raw) and rows.empty:
        column = getattr(source.data.columns, str(series.kind.answer))
        remarks.append(f"No row has a {series.kind.answer} in the column {column!r}.")
    if trained := [step.period for step in steps if step.action in ("train", "retrain")]:
        remarks += remarks_on_labels(series)
        if partial := [period for period in trained if own_start(series.state, period)]:
            remarks.append(
                f"The earlier rows of {some(partial)} are not kept here, so it goes on gently from its own vector. "
                "To do better, give the whole table once, with --whole."
            )
    max_drop = series.state.max_drop
    check = None if dry_run or raw.empty or not series.current else _checked(series, raw, rows, max_drop)
    if check:
        note = f"On rows without labels, the model has probably lost over {max_drop} points."
        if bool(check.exit_status) != any(not finding.on_arrival for finding in series.state.stale.values()):
            enter(series, Checked(stale=True, note=note) if check.exit_status else Checked(stale=False))
    if not dry_run:
        rest(series, key, [arrival.batch for arrival in intake.batches if arrival.status != "accepted"])
    batches = [listed(series, arrival) for arrival in intake.batches]
    return report_of(series, steps, batches=batches, unlabelled=len(raw), check=check, remarks=remarks, dry_run=dry_run)


def _read(series: OpenSeries, reader: Reader, whole: bool) -> DataFrame:
    """A table's rows. What stands for a missing label is one, unless the series has it as a class."""
    usual = series.usual_period
    try:
        given = read_rows(reader, length_of(usual), usual.start.year)
    except NoRowsError:
        if whole:
            raise InputError("The table is empty, and with --whole that would delete every row.") from None
        return frame_of({"text": []})
    odd = [label for label in given["label"].unique() if label.lower() in MISSING_LABELS]
    if odd := [label for label in odd if same_label(label) not in known_labels(series, series.rows().table)]:
        warn(f"The label {some(odd)} is taken for a missing one. To make it a class, give its rows to `tvec train`.")
    return given.assign(label=given["label"].mask(given["label"].isin(odd), ""))


def _planned(series: OpenSeries, call: Called) -> list[UpdatedPeriod]:
    state = series.state
    enter(series, call, *(Looked(period=period, verdict="close") for period in state.in_order()))
    planned = []
    for step in filter(None, (step_for(state, series, period) for period in state.in_order())):
        live = state.periods[step.period].live
        action = {"train": "retrain" if live else "train", "repair": "retrain", "judge": "restore"}.get(step.action)
        planned.append(
            UpdatedPeriod.of(step.period, action or step.action, series.difference(step.period, live), "planned")
        )
    return planned


def _waiting(series: OpenSeries, intake: Intake, done: set[str]) -> list[UpdatedPeriod]:
    """The periods that got rows, but too few for a step."""
    entries = (arrival.entry for arrival in intake.batches if arrival.status == "accepted")
    periods = {period for entry in entries if isinstance(entry, Batch) for period in entry.periods} - done
    waiting = []
    for period in sorted(periods, key=Period.parse):
        changed = series.difference(period, last_tried(series.state, series, period))
        missing = max(series.least_changes(period) - changed.new - changed.corrected, 1)
        missing = max(missing, series.shortfall(period, None, to_judge=True) if changed.matters else 0)
        if changed.new + changed.corrected:
            waiting.append(
                UpdatedPeriod.of(period, "wait", changed, "waiting", missing=None if series.state.paused else missing)
            )
    return waiting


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


def _checked(series: OpenSeries, raw: DataFrame, labelled: DataFrame, max_drop: float | None) -> Check | None:
    """Check the latest periods that have enough rows without labels, unless the model has nothing to go by."""
    if not any(version.origin.data_hash for version in series.current) or not series.kind.checked_by:
        return None
    newest = series.current.newest.span
    sizes = raw["period"].value_counts()
    periods = sorted(Period.parse(name) for name in sizes.index[sizes >= LEAST_TO_COMPARE])
    labelled = labelled.assign(label=series.kind.cleaner.renamed_column(labelled["label"], series.changes.served_name))
    texts = {
        period: [
            *_sample(raw, period, ["text"]),
            *_sample(labelled[labelled["label"] != ""], period, ["text", "label"]),
        ]
        for period in [period for period in periods if period.end > newest.start][-_CHECKED_PERIODS:]
    }
    study = series.served_scorer()
    return (
        Checker(series.backend.planner(), series.query, study, series.rows().splits, max_drop).check(texts)
        if texts
        else None
    )


def _sample(rows: DataFrame, period: Period, columns: Sequence[str]) -> list[dict[str, str]]:
    own = rows[rows["period"] == period.name].nsmallest(_CHECKED_ROWS, "text_hash")
    return list(own[list(columns)].to_dict("records"))
