"""Which rows a model may be judged on, and when it is sure enough to answer."""

from collections.abc import Mapping, Sequence

import numpy as np

from registry.data.history import History, unseen
from registry.data.sampling import all_rows, sampled
from registry.data.sources import Source
from registry.errors import InputError, some, warn
from registry.tasks import kind
from registry.tasks.base import Kind, Row
from registry.tasks.labelled import Labelled
from registry.values.labels import LabelMap, same_label
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan
from registry.values.version import Version
from registry.weights.tensor import Array

ROWS_TO_CALIBRATE = 100


def rows_to_score(
    task: Kind,
    source: Source,
    changes: LabelMap,
    labels: Sequence[str],
    versions: Sequence[Version],
    mapped: Mapping[str, str],
) -> Sequence[Row]:
    """A table's distinct rows, with their labels as models with these `labels` call them."""
    listed = {raw: word for version in versions for raw, word in version.label_map.items()} | dict(mapped)
    words = listed | {label: label for label in labels} if listed else {}
    rows = sampled(all_rows(task.reader(source._replace(changes=changes), words)))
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
    """The rows that none of some models was trained on."""
    fresh = unseen(rows, np.concatenate([history.seen(versions) for history, versions in models]))
    who = "the model" if len(models) == 1 else "one of the models"
    if not fresh:
        raise InputError(f"Each of these rows is one that {who} was trained on. Give others.")
    if len(fresh) < len(rows):
        warn(f"Left out {len(rows) - len(fresh)} of {len(rows)} rows, which {who} was trained on.")
    if unknown := {version.period for history, versions in models for version in history.unrecorded(versions)}:
        warn(f"The rows that {some(sorted(unknown))} trained on are not kept here, so they cannot be left out.")
    return fresh


def check_accuracy(min_accuracy: object) -> float:
    """The accuracy that a user asked for."""
    if not isinstance(min_accuracy, int | float) or not 0 < min_accuracy < 1:
        raise InputError(f"The least accuracy is {min_accuracy!r:.40}. Give a share between 0 and 1, such as 0.95.")
    return min_accuracy


def least_confidence(history: History, plan: Plan, spec: TaskSpec, min_accuracy: float) -> float:
    """The least confidence at which a plan's answers had that accuracy, with a standard error to spare."""
    check_accuracy(min_accuracy)
    if not (isinstance(kind(spec.kind), Labelled) and spec.labels):
        raise InputError(f"Only a classifier can abstain, and this task's kind is {spec.kind}.")
    if not (bins := history.calibration(plan, ROWS_TO_CALIBRATE)):
        raise InputError(
            f"The model for {plan.period} has no held-out rows on record to fit a threshold on. Run `tvec update` with "
            "some labelled rows."
        )
    starts, rows, right = np.array(bins).T
    above = starts[:, None] <= starts
    given = above @ rows
    share = above @ right / given
    # Wilson's bound, which still doubts a few rows that are all right.
    least = (share + 0.5 / given - np.sqrt(share * (1 - share) / given + 0.25 / given**2)) / (1 + 1 / given)
    if least.max() < min_accuracy:
        warn(
            f"No text is answered: {rows.sum():.0f} held-out rows show no confidence at which the accuracy is "
            f"{min_accuracy:g}. The most that they show is {least.max():.2f}."
        )
    return float(starts[least >= min_accuracy].min(initial=np.inf))


class Answers(list[str | list[str] | None]):
    """An answer for each text, or None where the model abstained."""

    @staticmethod
    def of(spec: TaskSpec, logits: Array, least: float) -> "Answers":
        """A classifier's answers, where it has at least this confidence."""
        task = kind(spec.kind)
        assert isinstance(task, Labelled)
        pairs = zip(task.predictions(spec.labels, task.chosen(logits)), task.confidence(logits) >= least, strict=True)
        return Answers(answer if sure else None for answer, sure in pairs)

    @property
    def answered(self) -> float:
        """The share of texts that got an answer."""
        return 1 - self.count(None) / len(self) if self else 1
