"""Which rows a model may be judged on, and when it is sure enough to answer."""

from collections.abc import Mapping, Sequence

import numpy as np

from registry.errors import InputError, some, warn
from registry.history import History, unseen
from registry.rows.sampling import all_rows, sampled
from registry.rows.sources import Source
from registry.tasks import kind
from registry.tasks.base import Kind, Row
from registry.tasks.labelled import Labelled
from registry.tasks.reference import check_accuracy, confidence, threshold_for
from registry.values.labels import LabelMap, same_label
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan
from registry.values.version import Version
from registry.weights.tensor import Array


def rows_to_score(
    task: Kind, source: Source, changes: LabelMap, labels: Sequence[str], versions: Sequence[Version],
    mapped: Mapping[str, str],
) -> Sequence[Row]:  # fmt: skip
    """A table's distinct rows, with their labels as models with these `labels` call them."""
    listed = {raw: word for version in versions for raw, word in version.label_map.items()} | dict(mapped)
    words = listed | {label: label for label in labels} if listed else {}
    rows = sampled(all_rows(task.reader(source._replace(changes=LabelMap(names=changes.names)), words)))
    found = {label for row in rows for label in task.cleaner.labels_in(row.get("label", ""))}
    if labels and found and not {*map(same_label, found)} & {*map(same_label, labels)}:
        if len(found) > 1:
            raise InputError(
                f"{source.data.origin} has the labels {some(sorted(found))}, and the model {some(labels)}. "
                "Name the right column, or map one to the other with `labels=`."
            )
        warn(f"The model has no label {some(found)}, so every row counts as an error.")
    return rows


def fair_rows(rows: Sequence[Row], models: Sequence[tuple[History, Sequence[Version]]]) -> Sequence[Row]:
    """Where models are compared, the rows that none of them was trained on. A lone model keeps all, with a warning."""
    fresh = unseen(rows, np.concatenate([history.seen(versions) for history, versions in models]))
    if len(models) == 1:
        if len(fresh) < len(rows):
            warn(
                f"The model was trained on {len(rows) - len(fresh)} of these {len(rows)} rows, "
                f"which flatters its score."
            )
        return rows
    if not fresh:
        raise InputError("One of the models was trained on each of these rows. Compare them on others.")
    if len(fresh) < len(rows):
        warn(f"Left out {len(rows) - len(fresh)} of {len(rows)} rows, which one of the models was trained on.")
    if blind := {
        v.period for _, versions in models for v in versions if v.origin.data_hash and not v.origin.fingerprints
    }:
        warn(
            f"The rows that {some(sorted(blind))} trained on are not on record, so none can be left out. "
            f"To record them, "
            "run `tvec train` or `dvc repro` on the same rows again: nothing is trained."
        )
    return fresh


def least_confidence(history: History, plan: Plan, spec: TaskSpec, min_accuracy: float) -> float:
    """How sure a plan's model has to be, for its answers to have that accuracy."""
    wanted, task = check_accuracy(min_accuracy), kind(spec.kind)
    if not (isinstance(task, Labelled) and spec.labels):
        raise InputError(f"Only a classifier can abstain, and this task's kind is {spec.kind}.")
    if not (held_out := history.held_out(plan, spec.labels)):
        raise InputError(
            f"The model for {plan.period} has no held-out rows on record to fit a threshold on. Run `tvec update` with "
            "some labelled rows, or `tvec train` on its own rows again."
        )
    return threshold_for(task, held_out, wanted)


class Answers(list[str | None]):
    """An answer for each text, or None where the model abstained."""

    @staticmethod
    def of(spec: TaskSpec, logits: Array, least: float) -> "Answers":
        """A classifier's answers, where it has at least this confidence."""
        task = kind(spec.kind)
        assert isinstance(task, Labelled)
        pairs = zip(task.answers(spec.labels, task.chosen(logits)), confidence(task, logits) >= least, strict=True)
        return Answers(answer if sure else None for answer, sure in pairs)

    @property
    def answered(self) -> float:
        """The share of texts that got an answer."""
        return 1 - self.count(None) / len(self) if self else 1
