"""Split a task's data, and find its labels."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipelines.data.split import Summary, split_into, warn_of_oddities
from pipelines.project.params import Task
from registry.data.sources import Source
from registry.errors import InputError, some, warn
from registry.store.files import write_json
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.values.labels import LabelMap, label_key

MAX_LABELS = 1000
ROWS_FOR_A_CLASS = 3
"""A label with fewer rows is kept, but no head learns it yet."""


def split_task(task: Task, source: Source, out: Path, where: str) -> Summary:
    """Write the splits of a task's periods, and `labels.json`, into a new folder. `where` names it in messages."""
    out.mkdir(parents=True)
    reader = kind(task.kind).reader(source, task.label_map)
    summary = split_into(out, reader, task.all_periods)
    warn_of_oddities(summary, task.all_periods, source.data)
    check_listed(task, summary, where)
    write_json(out / "labels.json", {"labels": labels_found(task, summary.labels, LabelMap(), (), where)})
    return summary


def check_listed(task: Task, summary: Summary, where: str) -> None:
    """Refuse a listed period that has no rows, and warn of a listed label that has none."""
    needs = [(p, "train", "periods") for p in task.periods]
    needs += [(p.name, "test", "periods" if p.name in task.periods else "test_periods") for p in task.all_periods]
    for period, part, key in needs:
        if not summary.counts.get(period, {}).get(part):
            raise InputError(f"{where}.{key}: {period} has no {part} rows. Remove it, or add data.")
    if unseen := set(task.labels) - set(summary.labels):
        warn(f"No row of {task.name} has the label {some(sorted(unseen))}.")


def labels_found(task: Task, rows: Counter[str], changes: LabelMap, known: Sequence[str], where: str) -> list[str]:
    """A task's labels: those that it lists, or else the `known` ones and those with enough `rows`, by name."""
    common = [label for label, count in rows.items() if count >= ROWS_FOR_A_CLASS]
    labels = sorted(changes.present([*known, *common]), key=label_key)
    if isinstance(kind(task.kind), Labelled) and not 2 <= len(labels) <= MAX_LABELS:
        raise InputError(
            f"{where} needs 2 to {MAX_LABELS} labels with {ROWS_FOR_A_CLASS} rows or more, and its data has "
            f"{len(labels)}, among {some(rows) or 'none'}. Check that `data.columns.label` names a column of classes."
        )
    return changes.present(task.labels) or labels
