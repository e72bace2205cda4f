"""What a new task's rows suggest: how much of each text to read, and what may be wrong with its labels."""

import re
from collections.abc import Sequence

import numpy as np
from pandas import DataFrame

from pipelines.data.split import Summary
from pipelines.project.params import Task
from registry.errors import say, some, warn
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.weights.architecture import quietly
from registry.weights.ingest.checkpoint import locate

USUAL_TOKENS, MOST_TOKENS = 128, 256
_SAMPLE, _FITTING = 1000, 80
"""The length is that at which this percentage of the texts are read whole."""


def looked_at(task: Task, rows: DataFrame, choose_length: bool) -> Task:
    """The task, with a length that suits its texts if that is left to us. What is doubtful is warned of."""
    summary = Summary.of(rows, kind(task.kind).cleaner)
    _doubt_labels(task, summary)
    if (cap := task.data.max_rows.train) and (capped := [p for p, n in summary.counts.items() if n["train"] == cap]):
        say(f"{some(capped)}: only {cap} rows are trained on. Time grows in proportion to `data.max_rows.train`.")
    if not kind(task.kind).answer:
        return task
    texts = rows[rows["split"] == "train"].groupby("period").head(_SAMPLE // len(summary.counts) + 1)["text"].tolist()
    if max(map(len, texts), default=0) <= task.input_tokens // 2:
        return task
    lengths, limit = _lengths(task, texts)
    if (
        choose_length
        and (wanted := min(-(-int(np.percentile(lengths, _FITTING)) // 32) * 32, MOST_TOKENS, limit)) > USUAL_TOKENS
    ):
        cost = np.minimum(lengths, wanted).sum() / np.minimum(lengths, USUAL_TOKENS).sum()
        warn(
            f"The texts are long, so `input_tokens` is {wanted}. That takes {cost:.1f} times as long as {USUAL_TOKENS}."
        )
        task = task.model_copy(update={"input_tokens": wanted})
    if (cut := np.mean(np.array(lengths) > task.input_tokens)) > 0.5:
        warn(
            f"{cut:.0%} of the texts are cut at {task.input_tokens} tokens; a typical one has "
            f"{np.median(lengths):.0f}. "
            "If what matters comes later, raise `input_tokens`, or remove what all texts start with."
        )
    return task


def _lengths(task: Task, texts: Sequence[str]) -> tuple[list[int], int]:
    from registry.tasks.loading import load_tokenizer

    with quietly():
        tokenizer = load_tokenizer(locate(task.base.model, task.base.revision))
        return list(map(len, tokenizer([text[:20_000] for text in texts]).input_ids)), tokenizer.model_max_length


def _doubt_labels(task: Task, summary: Summary) -> None:
    if not isinstance(kind(task.kind), Labelled) or task.labels:
        return
    labels, rows = set(summary.labels), sum(sum(counts.values()) for counts in summary.counts.values())
    numbers = [label for label in labels if re.fullmatch(r"-?\d+([.,]\d+)?", label)]
    if len(numbers) == len(labels) > 10 and (
        any(not n.lstrip("-").isdigit() for n in numbers) or rows < 5 * len(labels)
    ):
        warn(
            f"The {len(labels)} labels look like numbers on a scale, and each becomes a class of its own. "
            "Round them to a few classes."
        )
    elif rows < 2 * len(labels):
        warn(f"There are {len(labels)} labels in {rows} rows. Check that the column holds classes, not names or ids.")
    joined = [
        label
        for label in sorted(labels)
        if len(parts := re.split(r"\s*[#;|,]\s*", label)) > 1 and labels.issuperset(parts)
    ]
    if joined or (joined := [label for label in sorted(labels) if re.fullmatch(r"\[.*,.*\]", label)]):
        warn(
            f"Labels such as {joined[0]!r} look like several in one cell, and each mixture becomes a class of its own. "
            "To give a text several labels, choose the kind `multilabel`."
        )
    if missing := [label for label in sorted(labels) if label.lower() in ("na", "n/a", "nan", "#n/a", "<na>")]:
        warn(
            f"The label {some(missing)} may stand for a missing one, and is trained as a class. If so, leave it blank."
        )
