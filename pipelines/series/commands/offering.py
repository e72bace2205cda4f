"""A project's outputs as a series takes them: its table as a batch, and each new vector to the gate."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pandas import DataFrame

from pipelines.data.table import frame_of, keys_of
from pipelines.series.gate.trying import try_sums
from pipelines.series.intake.batches import take_in
from pipelines.series.journal.alerts import batch_alert
from pipelines.series.journal.entries import Batch, Called
from pipelines.series.journal.steps import Step, is_blocked, step_for
from pipelines.series.journal.storage import OvertakenError
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import changing, enter, follow
from pipelines.series.recognising import recognise
from pipelines.series.running import entry_for, offer, parents_of, rest, second_look
from pipelines.training.jobs import Job
from pipelines.training.trainer import Finetune, Trainer
from registry.data.file_names import SPLITS
from registry.errors import InputError
from registry.tasks import kind
from registry.values.labels import same_label
from registry.values.period import Period
from registry.values.version import Version


def offer_outputs(series: OpenSeries, trainer: Trainer, outputs: Sequence[tuple[Job, Finetune]]) -> None:
    """Nothing is trained here: DVC's lock says what the vectors are."""
    task = trainer.task
    # A journal with only a project's own rows has nothing that the table lacks, so any clone may go on from its own.
    entries = (arrival.entry for arrival in series.state.arrivals)
    with changing(series, adopting=all(entry.command == "project" for entry in entries if isinstance(entry, Batch))):
        enter(series, *series.set_to(task, outputs[-1][0].period))
        intake = take_in(series, _rows_in_splits(trainer), "project", task.periods, trusted=task.promote == "always")
        if intake.forgotten:
            raise InputError(
                f"The table of {task.name} still has {intake.forgotten} rows that were forgotten, so its vectors are "
                "not registered. Remove those rows from it."
            )
        intake.refuse_held(series)
        undone = [batch_alert(arrival, series.named) for arrival in intake.batches if arrival.status == "undone"]
        recognise(series)
        enter(series, Called(command="project", promote=task.promote))
        for period in series.state.in_order():
            while step_for(series.state, series, period) == Step("look", period):
                second_look(series, period)
                follow(series)
        opening = series.history.index
        changes = series.changes
        judge = replace(
            trainer,
            changes=changes,
            spec=task.spec(changes.present(trainer.spec.labels)),
            splits=replace(trainer.splits, relabel=partial(kind(task.kind).relabelled, name=changes.served_name)),
        )
        for job, (run, (version,)) in outputs:
            while _is_news(series, version):
                seen = series.history.seen(parents_of(series, job))
                series.records.put(version, series.rows(by_project=True).record_of_job(job, seen, trainer.splits))
                entry = entry_for(series, job).model_copy(update={"by_project": True})
                try:
                    offer(series, judge, version, entry, run, opening, next(map(str, undone), None))
                except OvertakenError:
                    continue
                break
        try_sums(series)
        rest(series)


def _is_news(series: OpenSeries, version: Version) -> bool:
    """Whether a vector has yet to meet the gate since it became its period's output."""
    state = series.state
    own = state.periods[version.period]
    if not (known := own.find(version.vector)) or not series.version_of(known):
        return True
    if any(later.by_project and later.number > known.number for later in own.versions):
        return True
    was_spared = known.outcome == "blocked" or (known.outcome == "staged" and state.call.promote == "always")
    is_waiting = known is not own.live and known.vector not in own.retired and state.is_sound(known)
    return was_spared and is_waiting and not is_blocked(state, version.period)


def _rows_in_splits(trainer: Trainer) -> DataFrame:
    """The rows of a project's trained periods, with their labels as the data spells them."""
    rows = [
        {"period": period, "split": split, "day": Period.parse(row["date"]).start.toordinal(), **row}
        for period in trainer.task.periods
        for split in SPLITS
        for row in trainer.splits.rows(period, split)
    ]
    frame = frame_of({name: [row.get(name, "") for row in rows] for name in {key for row in rows for key in row}})
    spellings = {same_label(label): label for label in trainer.spec.labels}
    labels = kind(trainer.task.kind).cleaner.renamed_column(frame["label"], lambda x: spellings.get(same_label(x), x))
    return frame.assign(label=labels, key=keys_of(frame))
