"""What a kind of task decides: its columns, its model, its loss, its answers, its metric and its defaults."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from registry.data.reader import Reader
from registry.data.sources import Source
from registry.data.tables.cells import cell_text
from registry.data.tables.fields import Cleaner
from registry.errors import InputError
from registry.tasks.examples import Example
from registry.tasks.prompted import PromptedModel
from registry.values.labels import same_label
from registry.weights.tensor import Array

if TYPE_CHECKING:
    import torch
    from numpy.random import Generator

    from registry.tasks.encoded import Encoded
    from registry.tasks.runner import Batch, Runner


Row: TypeAlias = Mapping[str, str]


class Metric(NamedTuple):
    """What a kind of task is scored by."""

    name: str
    higher_is_better: bool

    @property
    def sign(self) -> int:
        """The factor that turns a difference of scores into a gain."""
        return 1 if self.higher_is_better else -1


class Kind(ABC):
    """A kind of task. Importing one does not import torch."""

    name: str
    metric: Metric
    answer: str | None = None
    """The field of a row that holds the right answer."""
    cleaner = Cleaner
    problem_type: str | None = None
    """transformers' name for the classification head that an encoder gets for it."""
    for_encoders = False
    """Whether a model that only reads text can do it."""
    generative = True
    """Whether a model that writes text can do it."""
    converses = False
    """Whether the kind's texts are conversations."""
    answers_with_lists = False
    reads_the_end = False
    """Whether a long text loses its start rather than its end."""
    checked_by: str | None = None
    """What `check` can tell from raw text."""
    pipeline = "text-generation"
    """The Hub's name for it."""
    card_answer = ""
    """Python for a model card, which turns one text's `scores` from `pipeline()` into its answer."""
    card_scores = "logits"
    """Python for a model card, which turns an array of `logits` into `pipeline()`'s scores."""
    task_name: str
    """What `tvec init` calls a task that was given no name."""
    default_base = "google-t5/t5-small"
    multilingual_base = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """The base for rows that the default one cannot read or write. This one's vocabulary has every byte."""
    defaults: Mapping[str, Any] = {}
    """The kind's own defaults for keys of `params.yaml`."""
    imported: Mapping[str, int] = {}
    """The lengths that an imported model gets, unless they are given."""

    def suits(self, cells: Mapping[str, Sequence[Any]]) -> bool:
        """Whether data with these cells under `label` and `summary` looks like a task of this kind."""
        return not self.converses and (self.answer is None or any(map(cell_text, cells[self.answer])))

    def uses_template(self, prompt: str) -> bool:
        """Whether a new task goes through a chat template. A prompt around `{text}` is a format of its own."""
        return self.converses or bool(self.answer and "{text}" not in prompt)

    def reader(self, source: Source, labels: Mapping[str, str] | None = None, optional: bool = False) -> Reader:
        """A reader of rows with their answers. With `optional`, a row without one is kept."""
        answers = [self.answer] if self.answer else []
        return Reader(source, [] if optional else answers, answers if optional else [], labels, self.cleaner)

    def relabelled(self, rows: Iterable[Row], name: Callable[[str], str | None]) -> list[Row]:
        """Rows with each label under its `name`. One without a name is left out, and so is a row that it answers."""
        answer = cache(lambda label: self.cleaner.renamed(label, name))
        renamed = ({**row, "label": answer(row["label"])} if "label" in row else row for row in rows)
        return [row for row in renamed if row.get("label") != ""]

    def label_counts(self, rows: Iterable[Row]) -> Counter[str]:
        """How many rows have each label, by `same_label`."""
        return Counter(same_label(label) for row in rows for label in self.cleaner.labels_in(row.get("label", "")))

    def rows_with(self, rows: Iterable[Row], label: str) -> list[Row]:
        """The rows that have a label."""
        return [row for row in rows if same_label(label) in map(same_label, self.cleaner.labels_in(row["label"]))]

    def check_labels(self, labels: Sequence[str]) -> None:
        """Refuse labels that the kind cannot answer with."""
        if labels:
            raise InputError(f"Labels are for classification, not for {self.name}. Leave them out.")

    @abstractmethod
    def examples(self, model: PromptedModel, rows: Sequence[Row]) -> list[Example]:
        """What to train on."""

    def losses(self, runner: "Runner", batch: "Batch") -> "torch.Tensor":
        """Each example's loss, summed over its target, in one pass."""
        return runner.losses(batch)

    def encoded(self, model: PromptedModel, rows: Sequence[Row]) -> "Encoded":
        """The tokens that `measure` needs. They hold for any model that reads as this one does."""
        return model.encoded([row["text"] for row in rows])

    def asked_on(self, text: str, day: date) -> str:
        """A text to answer, as it is asked on some day."""
        return text

    @abstractmethod
    def predict(self, model: PromptedModel, texts: Sequence[str]) -> list[Any]:
        """An answer for each text."""

    def probabilities_for(self, model: PromptedModel, texts: Sequence[str]) -> Array:
        """For each text, a row with what transformers' `pipeline` gives for each label."""
        raise InputError(f"Only a classifier has probabilities, and this task's kind is {self.name}.")

    @abstractmethod
    def measure(self, model: PromptedModel, rows: Sequence[Row], encoded: "Encoded") -> dict[str, Array]:
        """Under `counts`, some numbers for each row. They add up, so any resample is scored without the model."""

    @abstractmethod
    def score(self, totals: Array) -> Array:
        """The metric, from summed counts along the last axis."""

    def corrected(self, draws: Array, counts: Array, random: "Generator") -> Array:
        """A score's bootstrap, mended where that is known to mislead."""
        return draws
