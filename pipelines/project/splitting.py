"""Split a task's data, and find its labels."""

from pathlib import Path

from pipelines.data.split import Summary, split
from pipelines.data.spool import MAX_LABELS
from pipelines.project.params import Task
from registry.errors import InputError, some, warn
from registry.files import write_json
from registry.rows.sources import Source
from registry.tasks import kind
from registry.tasks.labelled import Labelled

LEAST_ROWS = 20
"""A period with fewer training rows, unless they were capped, is most likely some stray dates."""


def split_task(task: Task, source: Source, out: Path, where: str, by: str = "year") -> Summary:
    """Write the splits and `labels.json` into a new folder. `where` names the task in messages.

    If the task lists no periods, it gets those of the length `by` that have enough rows.
    """
    out.mkdir(parents=True)
    least = 0 if task.periods else min(LEAST_ROWS, source.data.max_rows.train or LEAST_ROWS)
    summary = split(kind(task.kind).reader(source, task.label_map), task.all_periods or by, out, least=least)
    needs = [(p, "train", "periods") for p in task.periods]
    needs += [(p.name, "test", "periods" if p.name in task.periods else "test_periods") for p in task.all_periods]
    for period, part, key in needs:
        if not summary.counts.get(period, {}).get(part):
            raise InputError(f"{where}.{key}: {period} has no {part} rows. Remove it, or add data.")
    if isinstance(kind(task.kind), Labelled) and not 2 <= len(summary.labels) <= MAX_LABELS:
        raise InputError(
            f"{where} needs 2 to {MAX_LABELS} labels, and its data has: {some(summary.labels)}. "
            "Check `data.columns.label` and `labels`."
        )
    if unseen := set(task.labels) - set(summary.labels):
        warn(f"No row of {task.name} has the label {some(sorted(unseen))}.")
    found = [summary.spellings[label] for label in summary.labels] if task.label_case == "own" else summary.labels
    write_json(out / "labels.json", {"labels": task.labels or found})
    return summary
