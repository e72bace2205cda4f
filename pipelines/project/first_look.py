"""What a new task's rows suggest: how long its texts and answers may be, and what may be wrong with its labels."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pandas import DataFrame

from pipelines.data.split import Summary
from pipelines.project.bases import is_encoder
from pipelines.project.params import Task
from registry.data.tables.messages import text_of, turns_in
from registry.errors import InputError, say, some, warn
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.weights.architecture import quietly
from registry.weights.ingest.checkpoint import config_of, locate
from registry.weights.tensor import Array

MISSING_LABELS = ("na", "n/a", "nan", "#n/a", "<na>")
_SAMPLE = 1000
_STEP = 32


class _Length(NamedTuple):
    """How the length of a text or of an answer follows from the rows."""

    percentile: int
    """The percentile of the rows' lengths that has to fit."""
    margin: float
    """What that is multiplied by, for later rows."""
    most: int


_TEXT = _Length(80, 1, 256)
_CONVERSATION = _Length(99, 1.5, 4096)
_ANSWER = _Length(99, 1.25, 2048)


def fitted_to_rows(task: Task, rows: DataFrame, given: Collection[str]) -> Task:
    """The task, with lengths that suit its rows unless those keys were `given`. What is doubtful is warned of."""
    task_kind = kind(task.kind)
    summary = Summary.of(rows, task_kind.cleaner)
    _warn_of_odd_labels(task, summary)
    if (cap := task.data.max_rows.train) and (capped := [p for p, n in summary.counts.items() if n["train"] == cap]):
        say(f"{some(capped)}: only {cap} rows are trained on. Time grows in proportion to `data.max_rows.train`.")
    sample = rows[rows["split"] == "train"].groupby("period").head(_SAMPLE // len(summary.counts) + 1)
    are_short = sample["text"].str.len().max() <= task.input_tokens // 2
    are_short &= sample["summary"].str.len().max() <= task.target_tokens // 2
    if not task_kind.answer or (are_short and not task.chat_template):
        return task
    from registry.tasks.loading import load_tokenizer

    with quietly():
        tokenizer = load_tokenizer(locate(task.base.model, task.base.revision))
        config = config_of(task.base.model, task.base.revision)
        room = min(
            tokenizer.model_max_length, config.get("max_position_embeddings") or config.get("n_positions") or math.inf
        )
        if task_kind.answer == "summary" and "target_tokens" not in given:
            task = _with_answer_length(task, _answer_lengths(task, tokenizer, sample), room / 2)
        if not (is_encoder(config) or config.get("is_encoder_decoder")):
            room -= task.target_tokens
        return _with_text_length(task, _text_lengths(task, tokenizer, sample), room, given)


def _text_lengths(task: Task, tokenizer: Any, rows: DataFrame) -> Array:
    texts = rows["text"].tolist()
    if not (task.chat_template and tokenizer.chat_template):
        return np.array(list(map(len, tokenizer([text[:20_000] for text in texts]).input_ids)))
    from registry.tasks.template import ChatTemplate

    template = ChatTemplate(tokenizer, task.prompt)
    lengths = []
    for text in texts:
        with suppress(InputError):  # Training counts the conversations that the template refuses.
            lengths.append(len(template.source(turns_in(text))))
    return np.array(lengths or [0])


def _answer_lengths(task: Task, tokenizer: Any, rows: DataFrame) -> Array:
    """The answers' lengths, each with its end token. A conversation may have earlier answers too."""
    answers = rows["summary"].tolist()
    if kind(task.kind).converses:
        turns = (turn for text in rows["text"] for turn in turns_in(text) if turn["role"] == "assistant")
        answers += [text_of([turn], "assistant") for turn in turns]
    return np.array([len(ids) + 1 for ids in tokenizer(answers, add_special_tokens=False).input_ids])


def _wanted(lengths: Array, rule: _Length, room: float) -> int:
    return int(min(math.ceil(rule.margin * np.percentile(lengths, rule.percentile) / _STEP) * _STEP, rule.most, room))


def _with_answer_length(task: Task, lengths: Array, room: float) -> Task:
    wanted = int(min(max(_wanted(lengths, _ANSWER, room), task.target_tokens), room))
    if wanted > task.target_tokens:
        say(f"To fit the answers, `target_tokens` is {wanted}.")
    return task.model_copy(update={"target_tokens": wanted})


def _with_text_length(task: Task, lengths: Array, room: float, given: Collection[str]) -> Task:
    converses = kind(task.kind).converses
    wanted = _wanted(lengths, _CONVERSATION if converses else _TEXT, room)
    if "input_tokens" not in given and wanted > task.input_tokens:
        cost = np.minimum(lengths, wanted).sum() / np.minimum(lengths, task.input_tokens).sum()
        if converses:
            say(f"To fit the conversations, `input_tokens` is {wanted}.")
        else:
            warn(
                f"The texts are long, so `input_tokens` is {wanted}. "
                f"That takes {cost:.1f} times as long as {task.input_tokens}."
            )
        task = task.model_copy(update={"input_tokens": wanted})
    elif "input_tokens" not in given and converses:
        task = task.model_copy(update={"input_tokens": int(min(task.input_tokens, room))})
    if (cut := np.mean(lengths > task.input_tokens)) > (0.05 if converses else 0.5):
        warn(
            f"{cut:.0%} of the texts are cut at {task.input_tokens} tokens; a typical one has "
            f"{np.median(lengths):.0f}. "
            "If what matters comes later, raise `input_tokens`, or remove what all texts start with."
        )
    return task


def joined_labels(labels: Collection[str], known: Collection[str]) -> list[str]:
    """The labels that look like a list, or like several known ones in one cell."""
    parts = {label: re.split(r"\s*[#;|,]\s*", label) for label in sorted(labels)}
    are_known = [label for label, own in parts.items() if len(own) > 1 and set(own) <= set(known)]
    return are_known or [label for label in parts if re.fullmatch(r"\[.*,.*\]", label)]


def _warn_of_odd_labels(task: Task, summary: Summary) -> None:
    if not isinstance(kind(task.kind), Labelled) or task.labels:
        return
    labels = set(summary.labels)
    rows = sum(sum(counts.values()) for counts in summary.counts.values())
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
    if joined := joined_labels(labels, labels):
        warn(
            f"Labels such as {joined[0]!r} look like several in one cell, and each mixture becomes a class of its own. "
            "To give a text several labels, choose the kind `multilabel`."
        )
    if missing := [label for label in sorted(labels) if label.lower() in MISSING_LABELS]:
        warn(
            f"The label {some(missing)} may stand for a missing one, and is trained as a class. If so, leave it blank."
        )
