"""A loaded model with its task: the one place where predictions and scores are made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from registry.errors import InputError, some
from registry.tables.cells import column_key
from registry.tasks import kind, task_of
from registry.tasks.labelled import Labelled
from registry.values.documents import parse_json
from registry.values.manifest import TaskSpec
from registry.weights.architecture import quietly
from registry.weights.reader import StoredModel
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.base import Kind, Row
    from registry.tasks.runner import Runner

Texts: TypeAlias = str | Iterable[Any]
"""A text, a list of texts, or a table with the column `text`."""


class TaskModel(NamedTuple):
    """A model that is ready to answer. The labels of its `spec` are in the order of its outputs."""

    runner: "Runner"
    spec: TaskSpec

    @staticmethod
    def of(model: Any, tokenizer: Any, recorded: TaskSpec | None) -> "TaskModel":
        """From transformers' objects, and the task that their vector records."""
        from registry.tasks.runner import Runner

        head = {name: getattr(model.config, name, None) for name in ("id2label", "problem_type")}
        return TaskModel(Runner(model, tokenizer), task_of(head | {"architectures": [type(model).__name__]}, recorded))

    @property
    def kind(self) -> "Kind":
        """Its kind of task."""
        return kind(self.spec.kind)

    def sources(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text as the model reads it: prompted, cut and tokenised."""
        most = self.spec.input_tokens
        return self.runner.sources(self.spec.prompt, texts, min(most, self.runner.head_tokens or most))

    def predict(self, texts: Texts) -> list[str]:
        """An answer for each text."""
        with inferring():
            return self.kind.predict(self, texts_in(texts))

    def predict_proba(self, texts: Texts) -> list[dict[str, float]]:
        """Each label's probability, for each text."""
        with inferring():
            rows = self.kind.probabilities_for(self, texts_in(texts)).tolist()
        return [dict(zip(self.spec.labels, row, strict=True)) for row in rows]

    def logits(self, texts: Texts) -> Array:
        """A classifier's logits, with a row for each text."""
        assert isinstance(self.kind, Labelled)
        with inferring():
            return self.kind.logits(self, texts_in(texts))

    def measure(self, rows: Sequence["Row"]) -> dict[str, Array]:
        """The `counts` of each row, and a head's `logits`."""
        with inferring():
            return self.kind.measure(self, rows)


def spec_of(vector: StoredModel) -> TaskSpec:
    """The task of a stored vector, without loading it."""
    config = parse_json(vector.file("config.json"), "The config") if "config.json" in vector.manifest.files else {}
    return task_of(config, vector.manifest.task)


@contextmanager
def inferring() -> Iterator[None]:
    """A context without gradients, and without transformers' advice."""
    import torch

    with torch.no_grad(), quietly():
        yield


def texts_in(given: Texts) -> list[str]:
    """The texts of a string, of a list, or of a table with the column `text` or with one column."""
    source: Any = [given] if isinstance(given, str) else given
    columns = getattr(source, "column_names", None) or getattr(
        source, "columns", source if isinstance(source, Mapping) else None
    )
    if columns is not None:
        named = [name for name in columns if column_key(name) == "text"] or list(columns)
        if len(named) != 1:
            raise InputError(
                f"The table has the columns {some(named, 20)}. Name one of them `text`, or pass that column."
            )
        source = source[named[0]]
    texts = [source] if isinstance(source, str) else [t.get("text", t) if isinstance(t, Mapping) else t for t in source]
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Text {number} is {text!r:.40}, not a string.")
    return texts
