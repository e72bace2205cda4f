"""Score loaded models on a user's table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from registry.errors import InputError
from registry.tables.cells import same_label
from registry.tables.fields import Cleaner
from registry.tables.memory import IN_MEMORY, Table, batches_of, is_path
from registry.tasks import Row, classification, kind
from registry.tasks.runner import Runner
from registry.values.documents import digest
from registry.values.manifest import TaskSpec
from registry.weights.architecture import quietly
from registry.weights.tensor import Array


class Contender(NamedTuple):
    """A loaded model and its task."""

    runner: Runner
    spec: TaskSpec


def labels_among(contenders: Sequence[Contender]) -> list[str]:
    """Every label that any of the models can give. Other kinds of task have none."""
    if len({contender.spec.kind for contender in contenders}) > 1:
        raise InputError("The two models are for different kinds of task, so their scores cannot be compared.")
    for contender in contenders:
        classification.check_picks_one_label(contender.runner)
    listed = [label for c in contenders if c.spec.kind == "classification" for label in classification.labels_of(*c)]
    return list({same_label(label): label for label in listed}.values())


def rows_to_score(
    table: Table, spec: TaskSpec, labels: Mapping[str, str], columns: Mapping[str, str], encoding: str
) -> list[Row]:
    """The rows that have a text and its answer. They are sorted, so that the table's order changes no interval."""
    needs = ["text", *filter(None, [kind(spec.kind).ANSWER])]
    if unknown := columns.keys() - {"date", "text", "label", "summary"}:
        raise InputError(f"There is no field {min(unknown)!r}. Name the columns of `text`, `label` or `summary`.")
    cleaner = Cleaner({role: columns.get(role, role) for role in needs}, needs, labels=labels)
    origin = str(table) if is_path(table) else IN_MEMORY
    cleaned = cleaner.batches(batches_of(table, list(cleaner.columns.values()), encoding), origin)
    rows = [row for batch in cleaned for row in batch.rows()]
    cleaner.check_any_left(origin)
    cleaner.dropped.report()
    return sorted(rows, key=digest)


def measure(contender: Contender, rows: Sequence[Row], labels: Sequence[str]) -> Array:
    """The counts of each row. A label that only another model can give counts as missed."""
    with torch.no_grad(), quietly():
        if not labels:
            return kind(contender.spec.kind).measure(*contender, rows)
        answers = [{"label": label} for label in classification.predict(*contender, [row["text"] for row in rows])]
    return classification.tally(
        classification.numbered(labels, rows), classification.numbered(labels, answers), len(labels)
    )
