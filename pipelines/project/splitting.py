"""Split a task's data, and find its labels."""

from collections.abc import Sequence
from pathlib import Path

from pipelines.data.split import Summary, split
from pipelines.data.spool import MAX_LABELS
from pipelines.project.params import Task
from registry.errors import InputError, some, warn
from registry.files import write_json
from registry.rows.sources import Source
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.values.labels import LabelMap, label_key

LEAST_ROWS = 20
"""A period with fewer training rows, unless they were capped, is most likely some stray dates."""


def split_task(
    task: Task, source: Source, out: Path, where: str, by: str = "year", first_year: int = 0, known: Sequence[str] = ()
) -> Summary:
    """Write the splits and `labels.json` into a new folder. `where` names the task in messages.

    If the task lists no periods, it gets those of the length `by` that have enough rows. `known` are the labels
    that its series has already.
    """
    out.mkdir(parents=True)
    least = 0 if task.periods else min(LEAST_ROWS, source.data.max_rows.train or LEAST_ROWS)
    summary = split(
        kind(task.kind).reader(source, task.label_map), task.all_periods or by, out, least=least, first_year=first_year
    )
    needs = [(p, "train", "periods") for p in task.periods]
    needs += [(p.name, "test", "periods" if p.name in task.periods else "test_periods") for p in task.all_periods]
    for period, part, key in needs:
        if not summary.counts.get(period, {}).get(part):
            raise InputError(f"{where}.{key}: {period} has no {part} rows. Remove it, or add data.")
    if not known and (unseen := set(task.labels) - set(summary.labels)):
        warn(f"No row of {task.name} has the label {some(sorted(unseen))}.")
    write_json(out / "labels.json", {"labels": labels_found(task, summary, source.changes, known, where)})
    return summary


def labels_found(task: Task, summary: Summary, changes: LabelMap, known: Sequence[str], where: str) -> list[str]:
    """The task's labels: those that it lists, or else the `known` ones and the data's, in the order of their names."""
    found = [summary.spellings[label] for label in summary.labels] if task.label_case == "own" else summary.labels
    labels = sorted(changes.present([*known, *found]), key=label_key)
    if isinstance(kind(task.kind), Labelled) and not 2 <= len(labels) <= MAX_LABELS:
        raise InputError(
            f"{where} needs 2 to {MAX_LABELS} labels, and its data has: {some(labels)}. "
            "Check `data.columns.label` and `labels`."
        )
    return changes.present(task.labels) or labels
