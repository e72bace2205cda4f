"""Whether a base can read a table's texts, and write its answers."""

import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path

from pandas import DataFrame

from pipelines.project.params import Task
from registry.errors import InputError, say, warn
from registry.tasks import kind
from registry.tasks.readability import Vocabulary
from registry.weights.ingest.checkpoint import locate

_SAMPLE = 500
_LOST_LETTERS = 0.03
"""A text counts as unreadable if it loses more than this share of its letters."""
_UNREADABLE_TEXTS = 0.05
_UNWRITABLE_ANSWERS = 0.1


def why_unreadable(task: Task, rows: DataFrame, base_folder: Callable[[], Path]) -> str | None:
    """What the base's tokenizer would lose of some rows, if that matters, and which base would not."""

    @cache
    def vocabulary() -> Vocabulary:
        from registry.tasks.loading import load_tokenizer

        return Vocabulary.of(load_tokenizer(base_folder()))

    task_kind = kind(task.kind)
    sample = rows.nsmallest(_SAMPLE, "text_hash")
    remedy = f"{task_kind.multilingual_base} has a vocabulary for more scripts: train with that as the base."
    measured = (vocabulary().unread(text) for text in sample["text"] if not text.isascii())
    lost = [letters for share, letters in measured if share > _LOST_LETTERS]
    if len(lost) > _UNREADABLE_TEXTS * len(sample):
        return (
            f"The base {task.base.model} cannot read {len(lost) / len(sample):.0%} of the texts: its vocabulary lacks "
            f"letters such as {_examples(lost)}. {remedy}"
        )
    answers = sample["summary"] if task_kind.answer == "summary" else ()
    lost = list(filter(None, (vocabulary().unwritten(answer) for answer in answers)))
    if len(lost) > _UNWRITABLE_ANSWERS * len(sample):
        return (
            f"The base {task.base.model} cannot write {len(lost) / len(sample):.0%} of the answers: its vocabulary "
            f"lacks characters such as {_examples(lost)}. {remedy}"
        )
    return None


def better_base(task: Task, rows: DataFrame, is_given: bool) -> str | None:
    """The base that a new task should have, if not its own. A given one that cannot read the rows is refused."""
    task_kind = kind(task.kind)
    problem = why_unreadable(task, rows, lambda: locate(task.base.model, task.base.revision))
    if not is_given and task.base.model != task_kind.multilingual_base and (problem or _has_other_scripts(rows)):
        say(f"{task.base.model} is not made for the characters of these rows, so another base is taken.")
        return task_kind.multilingual_base
    if problem and task.promote != "always":
        raise InputError(problem)
    if problem:
        warn(problem)
    return None


def _has_other_scripts(rows: DataFrame) -> bool:
    """Whether many texts are mostly not in Latin letters. An English vocabulary can at best spell those out."""

    def is_other(text: str) -> bool:
        letters = [letter for letter in text[:200] if letter.isalpha()]
        return sum("LATIN" not in unicodedata.name(letter, "") for letter in letters) > len(letters) / 2

    texts = rows.nsmallest(_SAMPLE, "text_hash")["text"]
    return sum(is_other(text) for text in texts if not text.isascii()) > _UNREADABLE_TEXTS * len(texts)


def _examples(lost: list[str]) -> str:
    return " ".join(list(dict.fromkeys("".join(lost)))[:6])
